"""Powers and logarithms that are safe to differentiate at a concentration of exactly zero.

Their slope there is infinite, and a species that has not appeared yet has a zero tangent, so plain autograd gives NaN.
These have the same values and a slope of zero at that one point, which no integral over time can notice.
`xp` is torch or the compiler's graph module.
"""

from collections.abc import Callable
from typing import Any


def sqrt(xp: Any, x: Any) -> Any:
    zero = xp.eq(x, 0)
    return xp.where(zero, 0.0, xp.sqrt(xp.where(zero, 1.0, x)))


def power(xp: Any, x: Any, exponent: Any) -> Any:
    zero = xp.eq(x, 0) & (exponent > 0)
    at_zero = x * ((exponent >= 1) & (exponent <= 1))
    return xp.where(zero, at_zero, xp.where(zero, 1.0, x) ** exponent)


def xlogy(xp: Any, x: Any, y: Any) -> Any:
    return xp.xlogy(x, xp.where(xp.eq(x, 0) & xp.eq(y, 0), 1.0, y))


GUARDS: dict[str, Callable[..., Any]] = {"sqrt": sqrt, "pow": power, "xlogy": xlogy}
