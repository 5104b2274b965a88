"""Torch's functions in terms of the graph's operations. Each rule takes torch's own arguments."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .._ir import graph as g
from .._ir.graph import Node, Operand, apply, exp, log, sqrt, where
from . import zeros
from .arrays import Array, contract
from .operations import names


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
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def _hardtanh(x: Node, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Node:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _remainder(a: Node, b: Node) -> Node:
    rest = apply("fmod", a, b)
    return where(rest * _sign(b) < 0, rest + b, rest)


def _floor_divide(a: Node, b: Node) -> Node:
    return apply("round", (a - _remainder(a, b)) / b)


def _divide(a: Node, other: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return a / other
    return _floor_divide(a, other) if rounding_mode == "floor" else apply("trunc", a / other)


def _logaddexp(a: Node, b: Node) -> Node:
    return a - _log_sigmoid(a - b)


def _where(condition: Node, input: Operand, other: Operand) -> Node:
    return where(condition, input, other)


def _truth(x: Operand) -> Operand:
    return apply("ne", x, 0.0) if isinstance(x, Node) else float(bool(x))


_SAME_NAME = names(
    """neg sqrt exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc abs floor
    ceil round trunc fmod maximum minimum lt le eq ne"""
)

ELEMENTWISE_RULES: dict[str, Callable[..., Operand]] = {
    **{name: partial(apply, name) for name in _SAME_NAME},
    "add": lambda a, other, alpha=1: a + other * alpha,
    "sub": lambda a, other, alpha=1: a - other * alpha,
    "rsub": lambda a, other, alpha=1: other - a * alpha,
    "mul": lambda a, other: a * other,
    "div": _divide,
    "rdiv": lambda a, b: b / a,
    "positive": lambda x: x,
    "pow": lambda a, exponent: sqrt(a) if exponent == 0.5 else a**exponent,
    "rpow": lambda a, b: b**a,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: apply("pow", 2.0, x),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "hypot": lambda a, b: zeros.sqrt(g, a * a + b * b),
    "xlogy": g.xlogy,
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
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "where": _where,
    "where_method": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "lerp": lambda a, end, weight: a + weight * (end - a),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "gt": lambda a, other: a > other,
    "ge": lambda a, other: a >= other,
    "logical_and": lambda a, b: where(a, _truth(b), 0.0),
    "logical_or": lambda a, b: where(a, 1.0, _truth(b)),
    "logical_xor": lambda a, b: apply("ne", _truth(a), _truth(b)),
    "logical_not": lambda x: ~x,
    "isnan": lambda x: apply("ne", x, x),
    "isfinite": lambda x: abs(x) < math.inf,
    "fill": lambda x, value: value,
    "zero": lambda x: 0.0,
    "copy": lambda x, source: source,
}
TRUTH_VALUED = names("gt ge lt le eq ne isnan isfinite logical_and logical_or logical_xor logical_not")


def _reduction(rule: Callable[[Array, Any], Array]) -> Callable[..., Array]:
    """The caller gives the result its shape, so `keepdim` needs no work."""

    def reduce(x: Array, dim: Any = None, keepdim: bool = False, axis: Any = None, keepdims: bool = False) -> Array:
        return rule(x, dim if axis is None else axis)

    return reduce


def _mean(x: Array, dim: Any) -> Array:
    count = math.prod(x.shape[axis] for axis in x.axes(dim))
    return x.sum(dim).map(lambda total: total / count)


def _extreme(op: str, x: Array, dim: Any) -> Array:
    """Ties share the gradient equally."""
    best = x.fold(partial(apply, op), dim)
    count = x.map(g.eq, best).sum(dim)
    tied = x.map(lambda value, top: where(g.eq(value, top), value, 0.0), best).sum(dim)
    return best.map(lambda top, total, ties: apply("surrogate", top, total / ties), tied, count)


def _shifted(x: Array, dim: Any) -> tuple[Array, Array, Array]:
    """The maximum, x less it, and the sum of the exponentials of that."""
    top = x.fold(g.maximum, dim).map(lambda value: g.detach(where(abs(value) < math.inf, value, 0.0)))
    shifted = x.map(Node.__sub__, top)
    return top, shifted, shifted.map(exp).sum(dim)


def _logsumexp(x: Array, dim: Any) -> Array:
    top, _, total = _shifted(x, dim)
    return top.map(lambda a, b: a + log(b), total)


def _softmax(rule: Callable[[Node, Node], Node], x: Array, dim: int, _stacklevel: int = 0, dtype: None = None) -> Array:
    _, shifted, total = _shifted(x, int(dim))
    return shifted.map(rule, total)


def _norm(
    x: Array,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    ord: Any = None,
    out: None = None,
    dtype: None = None,
) -> Array:
    power = p if ord is None else ord
    if power not in (None, "fro") and len(x.axes(dim)) > 1:
        raise ValueError("a matrix norm")
    if power in (None, "fro", 2):
        return x.map(lambda value: value * value).sum(dim).map(partial(zeros.sqrt, g))
    if power not in (1, math.inf):
        raise ValueError("another norm")
    return x.map(abs).sum(dim) if power == 1 else _extreme("maximum", x.map(abs), dim)


def _cumsum(x: Array, dim: int) -> Array:
    """Doubling: each round adds the running sums from further back."""
    reach, length = 1, x.shape[dim]
    while reach < length:
        head, tail = x.ids.split([reach, length - reach], dim)
        summed = Array(x.elements, tail).map(Node.__add__, Array(x.elements, x.ids.narrow(dim, 0, length - reach)))
        x, reach = Array(x.elements, torch.cat([head, summed.ids], dim)), 2 * reach
    return x


def _diff(x: Array, n: int = 1, dim: int = -1, prepend: Array | None = None, append: Array | None = None) -> Array:
    x = Array(x.elements, torch.cat([part.ids for part in (prepend, x, append) if part is not None], dim))
    for _ in range(n):
        later, earlier = (Array(x.elements, x.ids.narrow(dim, start, x.shape[dim] - 1)) for start in (1, 0))
        x = later.map(Node.__sub__, earlier)
    return x


def _matmul(a: Array, b: Array) -> Array:
    rows, columns = ["row"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    a_batch, b_batch = (list(range(2 - x.ndim, 0)) for x in (a, b))
    batch = max(a_batch, b_batch, key=len)
    return contract(a, [*a_batch, *rows, "inner"], b, [*b_batch, "inner", *columns], [*batch, *rows, *columns])


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = _matmul(x, weight.view(torch.t))
    return product if bias is None else product.map(Node.__add__, bias)


def _einsum(equation: str, *operands: Any) -> Array:
    arrays: list[Array] = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    left, arrow, out = equation.replace(" ", "").partition("->")
    if "." in equation:
        raise ValueError("an ellipsis")
    axes, *rest = left.split(",")
    out = out if arrow else "".join(sorted(c for c in left if c != "," and left.count(c) == 1))
    result = arrays[0]
    if not rest:
        return contract(result, axes, result.elements.array(g.const(1.0, result.elements.dtype), ()), "", out)
    for i, (array, labels) in enumerate(zip(arrays[1:], rest, strict=True)):
        later = "".join(rest[i + 1 :])
        kept = "".join(c for c in dict.fromkeys(axes + labels) if c in later + out) if i + 1 < len(rest) else out
        result, axes = contract(result, axes, array, labels, kept), kept
    return result


def _cross(a: Array, b: Array, dim: int | None = None) -> Array:
    if dim is None and a.shape[:-1].count(3):
        raise ValueError("torch.cross and torch.linalg.cross differ in their default axis")
    rolled = [Array(x.elements, x.ids.roll(shift, -1 if dim is None else dim)) for x in (a, b) for shift in (-1, 1)]
    return rolled[0].map(lambda a1, a2, b1, b2: a1 * b2 - a2 * b1, *rolled[1:])


def _index_add(x: Array, dim: int, index: torch.Tensor, source: Array) -> Array:
    node, places = source.node, torch.arange(x.ids.numel(), device="cpu").reshape(x.shape).index_select(dim, index)
    added = g.route([(node, np.arange(node.size), places.numpy().ravel())], x.ids.numel(), node.dtype)
    return x.elements.array(x.node + added, x.shape)


ARRAY_RULES: dict[str, Callable[..., Array]] = {
    "sum": _reduction(Array.sum),
    "mean": _reduction(_mean),
    "prod": _reduction(lambda x, dim: x.fold(Node.__mul__, dim)),
    "any": _reduction(lambda x, dim: x.map(abs).sum(dim)),
    "all": _reduction(lambda x, dim: x.map(Node.__invert__).sum(dim).map(Node.__invert__)),
    "amax": _reduction(partial(_extreme, "maximum")),
    "amin": _reduction(partial(_extreme, "minimum")),
    "max": lambda x: _extreme("maximum", x, None),
    "min": lambda x: _extreme("minimum", x, None),
    "logsumexp": _reduction(_logsumexp),
    "softmax": partial(_softmax, lambda x, total: exp(x) / total),
    "log_softmax": partial(_softmax, lambda x, total: x - log(total)),
    "norm": _norm,
    "vector_norm": _norm,
    "cumsum": _cumsum,
    "diff": _diff,
    **dict.fromkeys(("matmul", "mm", "mv", "bmm", "dot"), _matmul),
    "rmatmul": lambda a, b: _matmul(b, a),
    **dict.fromkeys(("addmm", "addmv"), lambda x, a, b: x.map(Node.__add__, _matmul(a, b))),
    "linear": _linear,
    "inner": lambda a, b: _matmul(a, b.view(torch.t)),
    "outer": lambda a, b: contract(a, "i", b, "j", "ij"),
    "einsum": _einsum,
    "cross": _cross,
    "trace": lambda x: x.view(torch.diagonal).sum(),
    "index_add": _index_add,
    **dict.fromkeys(("detach", "data"), lambda x: x.map(g.detach)),
}


def extreme_along(op: str, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    """`torch.max(x, dim)`: the values and the indices. The first of tied entries takes the gradient."""
    best, length = x.fold(partial(apply, op), dim), x.shape[dim]
    shape = [length if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    places = x.elements.array(g.table(np.arange(length), x.elements.dtype), shape)
    first = x.map(lambda value, top, place: where(g.eq(value, top), place, length), best, places).fold(g.minimum, dim)
    chosen = x.map(lambda value, place, index: where(g.eq(place, index), value, 0.0), places, first).sum(dim)
    return best.map(partial(apply, "surrogate"), chosen), first
