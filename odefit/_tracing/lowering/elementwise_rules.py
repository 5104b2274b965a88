"""Torch's elementwise functions in terms of the graph's operations. Each rule takes torch's own arguments.

A rule follows torch's formula wherever the formula matters: for overflow, cancellation, infinities, NaN and ties.
"""

import math
from collections.abc import Callable
from functools import partial

from ..._ir import graph as g
from ..._ir.graph import Node, Operand, apply, exp, log, sqrt, where
from ..safe_slopes import CLAMPS


def _sign(x: Node) -> Node:
    return (x > 0) - (x < 0)


def _sigmoid(x: Node) -> Node:
    small = exp(where(x < 0, x, -x))  # never overflows, so its slope stays finite
    return where(x < 0, small, 1.0) / (1 + small)


def _softplus(x: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    large = x * beta > threshold
    return where(large, x, apply("log1p", exp(where(large, 0.0, x * beta))) / beta)


def _log_sigmoid(x: Node) -> Node:
    return where(x < 0, x, 0.0) - apply("log1p", exp(where(x < 0, x, -x)))


def _elu(x: Node, alpha: Operand = 1.0) -> Node:
    return where(x > 0, x, alpha * apply("expm1", where(x > 0, 0.0, x)))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        held = _hardtanh(x, -20.0, 20.0)  # tanh is ±1 beyond, and the slope of the cube could overflow
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (held + 0.044715 * held**3)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def _hardtanh(x: Node, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Node:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _floor_divide(a: Node, b: Node) -> Node:
    """Python's algorithm, which agrees with the remainder where floor(a / b) does not, as for 1 // 0.1."""
    rest = apply("fmod", a, b)
    nearly = (a - rest) / b - (rest * _sign(b) < 0)
    whole = g.floor(nearly) + (nearly - g.floor(nearly) > 0.5)
    return g.detach(where(g.eq(b, 0), a / b, where(g.eq(nearly, 0), apply("copysign", 0.0, a / b), whole)))


def _remainder(a: Node, b: Node) -> Node:
    rest = apply("fmod", a, b)
    return apply("surrogate", where(rest * _sign(b) < 0, rest + b, rest), a - b * _floor_divide(a, b))


def _power(x: Node, exponent: Operand) -> Node:
    if isinstance(exponent, Node) or exponent >= 0:
        return sqrt(x) if exponent == 0.5 else x**exponent
    return apply("surrogate", x**exponent, (1 / x) ** -exponent)  # the slope of 1 / x**n would pass through x**-2n


def _lerp(start: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, so that both ends are met exactly."""
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start))


def _divide(a: Node, other: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return a / other
    return _floor_divide(a, other) if rounding_mode == "floor" else apply("trunc", a / other)


def _logaddexp(a: Node, b: Node) -> Node:
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    gap = where(g.eq(a, b) & g.eq(abs(a), math.inf), 0.0, smaller - larger)
    return larger + apply("log1p", exp(gap))


def _truth(x: Operand) -> Operand:
    return apply("ne", x, 0.0) if isinstance(x, Node) else float(bool(x))


ELEMENTWISE_RULES: dict[str, Callable[..., Operand]] = {
    **{name: partial(apply, name) for name in g.STANDARD},
    **{name: partial(rule, g) for name, rule in CLAMPS.items()},
    "add": lambda a, other, alpha=1: a + other * alpha,
    "sub": lambda a, other, alpha=1: a - other * alpha,
    "rsub": lambda a, other, alpha=1: other - a * alpha,
    "mul": lambda a, other: a * other,
    "div": _divide,
    "rdiv": lambda a, b: 1 / a * b,  # torch multiplies by the reciprocal
    "positive": lambda x: x,
    "pow": _power,
    "rpow": lambda a, b: b**a,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "logaddexp": _logaddexp,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "sign": _sign,
    "heaviside": lambda x, values: where(g.eq(x, 0), g.detach(values), x > 0),
    "frac": lambda x: x - apply("trunc", x),
    "remainder": _remainder,
    "rmod": lambda a, b: _remainder(b, a),
    "floor_divide": _floor_divide,
    "rfloordiv": lambda a, b: _floor_divide(b, a),
    "sigmoid": _sigmoid,
    "logit": lambda x: log(x / (1 - x)),
    "relu": lambda x: where(x <= 0, 0.0, x),
    "relu6": lambda x: _hardtanh(x, 0.0, 6.0),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "celu": lambda x, alpha=1.0: where(x > 0, x, alpha * apply("expm1", where(x > 0, 0.0, x) / alpha)),
    "gelu": _gelu,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * apply("tanh", _softplus(x, 1, 40)),
    "softplus": _softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "log_sigmoid": _log_sigmoid,
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0.0, 6.0) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0.0, 6.0) / 6,
    "tanhshrink": lambda x: x - apply("tanh", x),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "lerp": _lerp,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "gt": lambda a, other: a > other,
    "ge": lambda a, other: a >= other,
    "logical_and": lambda a, b: where(a, _truth(b), 0.0),
    "logical_or": lambda a, b: where(a, 1.0, _truth(b)),
    "logical_xor": lambda a, b: apply("ne", _truth(a), _truth(b)),
    "logical_not": lambda x: ~x,
    "isnan": g.isnan,
    "isfinite": lambda x: abs(x) < math.inf,
    "fill": lambda x, value: value,
    "zero": lambda x: 0.0,
    "copy": lambda x, source: source,
}
