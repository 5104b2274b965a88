"""Powers and logarithms that are safe to differentiate at a concentration of exactly zero.

Their slope there is infinite, and a species that has not appeared yet has a zero tangent, so plain autograd gives NaN.
These have the same values and a slope of zero at that one point, which no integral over time can notice. Below zero
they are NaN with a slope of zero, so that a branch of `where` that is not taken does no harm.
`xp` is torch or the compiler's graph module.
"""

import math
from collections.abc import Callable
from typing import Any


def sqrt(xp: Any, x: Any) -> Any:
    inside = x > 0
    return xp.where(inside, xp.sqrt(xp.where(inside, x, 1.0)), xp.where(xp.eq(x, 0), 0.0, math.nan * xp.detach(x)))


def power(xp: Any, x: Any, exponent: Any) -> Any:
    zero, undefined = xp.eq(x, 0) & (exponent > 0), (x < 0) & (exponent % 1 > 0)
    at_zero = xp.where(undefined, math.nan, x * ((exponent >= 1) & (exponent <= 1)))
    return xp.where(zero | undefined, at_zero, xp.where(zero | undefined, 1.0, x) ** exponent)


def xlogy(xp: Any, x: Any, y: Any) -> Any:
    return xp.xlogy(x, xp.where(xp.eq(x, 0) & xp.eq(y, 0), 1.0, y))


GUARDS: dict[str, Callable[..., Any]] = {"sqrt": sqrt, "pow": power, "xlogy": xlogy}
