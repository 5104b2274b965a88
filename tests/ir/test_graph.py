"""The graph and its derivatives, run by the interpreter: values against NumPy, and slopes against differences."""

import math

import numpy as np
import pytest
import torch

from odefit._eager.interpreter import evaluate
from odefit._ir import graph as g
from odefit._ir import unrolled_lu
from odefit._ir.derivatives import forward_function, reverse_function
from odefit._ir.elementary import EXPANSIONS
from odefit._ir.graph import F32, F64, apply
from odefit._ir.printing import format_graph
from tests.problems import close, double

A, B = np.array([0.31, 0.82, 0.47, 0.66]), np.array([0.74, 0.23, 0.59, 0.12])
STEP = 1e-6
TWO_OPERANDS = {"add", "sub", "mul", "div", "pow", "atan2", "hypot", "fmod", "maximum", "minimum", "lt", "le", "eq",
                "ne", "scale", "product", "quotient", "xlogy"}  # fmt: skip


def function_of(body):
    return g.trace(lambda a, b: [body(a, b)], g.leaf(4, F64), g.leaf(4, F64))


def run(function, *arrays):
    return np.concatenate([x.numpy() for x in evaluate(function, *(double(x) for x in arrays))])


def solved(a, b, transposed):
    """Solves with the matrix I + a² bᵀ."""
    matrix = g.trace(lambda a, b, x: [x + a * a * g.total(b * x)], a, b, b)
    return g.solve(g.factor(matrix, a, b), g.exp(a) * b, transposed)


def called(a, b):
    first, second = g.trace(lambda a, b: [a * g.exp(b), g.total(a / b)], a, b).call(b, a * b)
    return first * second


# Each gives a graph of two vectors, and its value.
STRUCTURES = {
    "route": (
        lambda a, b: g.route([(a * b, np.array([0, 0, 3]), np.array([1, 2, 1])), (b, *np.array([[2], [1]]))], 3, F64),
        [0, A[0] * B[0] + A[3] * B[3] + B[2], A[0] * B[0]],
    ),
    "broadcast": (lambda a, b: a[1] * b + g.table([1, 2, 3, 4], F64), A[1] * B + [1, 2, 3, 4]),
    "contract": (
        lambda a, b: g.contract(a, b * a, g.Loops((2, 2, 2), (2, 1, 0), (0, 2, 1), (1, 0, 2)), 4),
        (A.reshape(2, 2) @ (B * A).reshape(2, 2)).T.ravel(),
    ),
    "call": (called, B * np.exp(A * B) * (1 / A).sum()),
    "solve": (lambda a, b: solved(a, b, False), np.linalg.solve(np.eye(4) + np.outer(A * A, B), np.exp(A) * B)),
    "transposed": (lambda a, b: solved(a, b, True), np.linalg.solve(np.eye(4) + np.outer(B, A * A), np.exp(A) * B)),
    "where": (lambda a, b: g.where(a < b, a * a, g.sqrt(a - b)), np.where(A < B, A * A, np.sqrt(abs(A - B)))),
    "fma": (lambda a, b: apply("fma", a, b, a), A * B + A),
    "whole powers": (lambda a, b: a**5 + b**-2 + a**0, A**5 + B**-2 + 1),
}
PRIMITIVES = {
    **{op: lambda a, b, op=op: apply(op, a * b) for op in g.STANDARD},
    **{op: lambda a, b, op=op: apply(op, a, b) for op in TWO_OPERANDS},
    "acosh": lambda a, b: apply("acosh", 1 + a * b),
    **{name: body for name, (body, _) in STRUCTURES.items()},
}


def jacobian_by_differences(function, *point):
    flat, cuts = np.concatenate(point), np.cumsum([len(x) for x in point])[:-1]
    moves = STEP * np.eye(len(flat))
    at = lambda x: run(function, *np.split(x, cuts))  # noqa: E731
    return np.stack([(at(flat + move) - at(flat - move)) / (2 * STEP) for move in moves], axis=1)


def check_derivatives(function, *point):
    random, mask = np.random.default_rng(0), (True,) * len(point)
    jacobian = jacobian_by_differences(function, *point)
    tangents, cotangents = ([random.normal(size=x.size) for x in side] for side in (function.inputs, function.outputs))
    forward, reverse = forward_function(function, mask), reverse_function(function, mask, tuple(range(len(cotangents))))
    close(run(forward, *point, *tangents), jacobian @ np.concatenate(tangents), atol=1e-7)
    close(run(reverse, *point, *cotangents), np.concatenate(cotangents) @ jacobian, atol=1e-7)
    return (forward, *point, *tangents), (reverse, *point, *cotangents)


def test_every_primitive_is_tested():
    apart = {"cast", "detach", "surrogate", "copysign", "power_of_two", "exponent", "mantissa"}
    assert g.ELEMENTWISE - set(PRIMITIVES) == apart


@pytest.mark.parametrize("name", STRUCTURES)
def test_values(name):
    body, expected = STRUCTURES[name]
    close(run(function_of(body), A, B), expected, rtol=1e-13)


@pytest.mark.parametrize("name", sorted(PRIMITIVES))
def test_first_derivatives(name):
    check_derivatives(function_of(PRIMITIVES[name]), A, B)


@pytest.mark.parametrize("name", ["solve", "transposed", "call", "contract", "div", "log", "pow", "hypot", "atan2"])
def test_second_derivatives_in_every_order_of_the_modes(name):
    for derivative in check_derivatives(function_of(PRIMITIVES[name]), A, B):
        check_derivatives(*derivative)


def test_operations_that_steer_derivatives():
    function = function_of(lambda a, b: apply("surrogate", a * a, 3 * b) + g.detach(a) + g.cast(g.cast(a, F32), F64))
    close(run(function, A, B), A * A + A + A.astype(np.float32), rtol=1e-15)
    close(run(reverse_function(function, (True, True), (0,)), A, B, np.ones(4)), [1] * 4 + [3] * 4)


def test_a_zero_tangent_times_an_infinite_slope_is_zero():
    forward = forward_function(function_of(lambda a, b: g.sqrt(a) + 1 / (1 + b / a)), (True, True))
    close(run(forward, np.zeros(4), B, np.zeros(4), np.ones(4)), np.zeros(4))


def test_the_interpreter_under_autograd_and_vmap():
    function = function_of(lambda a, b: g.concatenate([body(a, b) for body, _ in STRUCTURES.values()], F64))
    f = lambda a, b: evaluate(function, a, b)[0]  # noqa: E731
    a, b, expected = double(A), double(B), jacobian_by_differences(function, A, B)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        close(torch.cat(jacobian(f, (0, 1))(a, b), dim=1), expected, atol=1e-7)
    close(torch.vmap(f, (0, None))(torch.stack([a, a / 2]), b), [run(function, x, B) for x in (A, A / 2)])
    assert torch.autograd.gradgradcheck(f, (a.requires_grad_(), b.requires_grad_()), fast_mode=True)
    assert f(a.to("meta"), b.to("meta")).device.type == "meta"


@pytest.mark.parametrize("name", EXPANSIONS)
def test_elementary_functions_as_arithmetic(name):
    x = np.array([-30, -0.9, -1e-9, 0, 1e-310, 0.3, 1, 7, 700, math.inf, math.nan])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    close(run(g.trace(lambda x: [EXPANSIONS[name](x)], g.leaf(len(x), F64)), x), expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_unrolled_lu(n):
    matrix, right = np.random.default_rng(n).normal(size=(n, n)), B[:n]

    def solutions(entries, right):
        given = [right[i] for i in range(n)] + unrolled_lu.factor(n, [entries[i] for i in range(n * n)])
        return unrolled_lu.solve(n, given) + unrolled_lu.solve_transposed(n, given)

    found = run(g.trace(solutions, g.leaf(n * n, F64), g.leaf(n, F64)), matrix.T.ravel(), right)
    close(found, [*np.linalg.solve(matrix, right), *np.linalg.solve(matrix.T, right)], rtol=1e-12)


def test_a_graph_as_text():
    y, k, unused = g.leaf(2, F64), g.leaf(1, F64), g.leaf(1, F64)
    [rate] = g.trace(lambda x: [g.exp(x)], k).call(k)
    text = format_graph({y: "y", k: "k", unused: "t"}, {"dydt": g.concatenate([y[1] * 2, -y[0] * rate], F64)})
    assert text.splitlines() == [
        "input y: f64[2]",
        "input k: f64[1]",
        "v0: f64[1] = y[1] * 2.0",
        "v1: f64[1] = neg(y[0])",
        "v2: results = call(function0, k)",
        "v3: f64[1] = v2[0]",
        "v4: f64[1] = v1 * v3",
        "v5: f64[2] = route(v0 to [0], v4 to [1])",
        "output dydt = v5",
        "",
        "function0:",
        "  input argument0: f64[1]",
        "  v0: f64[1] = exp(argument0)",
        "  output result0 = v0",
    ]
