"""exp, log and their relatives as plain arithmetic, so that they run on whole SIMD registers.

Each reduces its argument to a short interval and sums a Taylor series there. They are right to a few ulps.
"""

import math
from collections.abc import Callable, Sequence

from . import graph as g
from .graph import F32, F64, Node, apply

# ln 2 in two parts; the first has so few bits that its product with an exponent is exact (Cody and Waite, 1980).
_LN2 = {F64: (0.6931471803691238, 1.9082149292705877e-10), F32: (0.693359375, -2.1219444005469057e-4)}
# The terms after which each series' remainder is below the rounding error, on the reduced interval.
_EXP_TERMS, _LOG_TERMS = {F64: 12, F32: 6}, {F64: 10, F32: 4}
_EXP_RANGE = {F64: (-746.0, 710.0), F32: (-104.0, 89.0)}  # beyond it, exp is zero or infinite
_MODERATE = 40.0  # beyond this, e^x and 1 are too far apart for either to change the other
_NEAR_SUBNORMAL = 1e-30  # a number below this is scaled up before its bits are read


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Horner's rule in x² on pairs of terms, which halves the chain of dependent operations."""
    square, total = x * x, None
    for i in reversed(range(0, len(coefficients), 2)):
        pair = apply("fma", x, coefficients[i + 1], coefficients[i])
        total = pair if total is None else apply("fma", total, square, pair)
    return total or x


def _reduce(x: Node) -> tuple[Node, Node]:
    """k and e^r - 1, where x = k ln 2 + r."""
    high, low = _LN2[x.dtype]
    k = apply("round", x * (1 / math.log(2)))
    r = apply("fma", k, -low, apply("fma", k, -high, x))
    series = [1 / math.factorial(i + 2) for i in range(_EXP_TERMS[x.dtype])]
    return k, apply("fma", r * r, _polynomial(r, series), r)


def _clip(x: Node, low: float, high: float) -> Node:
    return g.where(x < low, low, g.where(x > high, high, x))


def _exp(x: Node) -> Node:
    k, excess = _reduce(_clip(x, *_EXP_RANGE[x.dtype]))
    half = g.floor(0.5 * k)  # two factors reach the subnormal numbers and overflow
    return (1 + excess) * apply("power_of_two", half) * apply("power_of_two", k - half)


def _moderate_expm1(x: Node) -> Node:
    k, excess = _reduce(x)
    scale = apply("power_of_two", k)
    return apply("fma", scale, excess, scale - 1)


def _expm1(x: Node) -> Node:
    value = g.where(abs(x) < _MODERATE, _moderate_expm1(_clip(x, -_MODERATE, _MODERATE)), _exp(x) - 1)
    return apply("copysign", value, x)


def _tanh(x: Node) -> Node:
    grown = _moderate_expm1(g.minimum(2 * abs(x), _MODERATE))
    return apply("copysign", grown / (grown + 2), x)


def _log(x: Node) -> Node:
    high, low = _LN2[x.dtype]
    tiny = x < _NEAR_SUBNORMAL
    normal = g.where(tiny, x * 2.0**64, x)
    mantissa, k = apply("mantissa", normal), apply("exponent", normal) - g.where(tiny, 64.0, 0.0)
    upper = mantissa > math.sqrt(2)
    mantissa, k = g.where(upper, 0.5 * mantissa, mantissa), k + upper
    s = (mantissa - 1) / (mantissa + 1)  # log m = 2 atanh s
    series = [2 / (2 * i + 3) for i in range(_LOG_TERMS[x.dtype])]
    value = apply("fma", k, high, apply("fma", s * s * s, _polynomial(s * s, series), apply("fma", k, low, 2 * s)))
    return g.where(x > 0, g.where(x < math.inf, value, x), g.where(g.eq(x, 0), -math.inf, math.nan))


def _log1p(x: Node) -> Node:
    rounded = 1 + x  # the quotient undoes this rounding (Goldberg, 1991, theorem 4)
    return g.where(g.eq(rounded, 1) | g.eq(x, math.inf), x, _log(rounded) * (x / (rounded - 1)))


EXPANSIONS: dict[str, Callable[[Node], Node]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
}
