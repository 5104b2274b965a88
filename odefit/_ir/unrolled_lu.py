"""LU factors of a matrix with a few rows, and solves with them, as arithmetic without loops or branches.

The factors are n² entries by columns, with reciprocals on the diagonal. After them comes, for each pair of rows,
whether pivoting swapped the two. As in `linear_solver`, rows are swapped only to the right of the pivot.
"""

from collections.abc import Sequence
from itertools import combinations

from . import graph as g
from .graph import Node


def _swap(x: list[Node], k: int, i: int, flag: Node) -> None:
    x[k], x[i] = g.where(flag, x[i], x[k]), g.where(flag, x[k], x[i])


def _less(total: Node, a: Node, b: Node) -> Node:
    return g.apply("fma", -a, b, total)


def factor(n: int, entries: Sequence[Node]) -> list[Node]:
    columns, swaps = [list(entries[j * n : (j + 1) * n]) for j in range(n)], []
    for k, pivots in enumerate(columns):
        for i in range(k + 1, n):
            swaps.append(abs(pivots[i]) > abs(pivots[k]))
            for column in columns[k:]:
                _swap(column, k, i, swaps[-1])
        pivots[k] = 1 / pivots[k]
        for i in range(k + 1, n):
            pivots[i] = pivots[i] * pivots[k]
            for column in columns[k + 1 :]:
                column[i] = _less(column[i], pivots[i], column[k])
    return [entry for column in columns for entry in column] + swaps


def solve(n: int, given: Sequence[Node]) -> list[Node]:
    """`given` is the right-hand side, then the factors."""
    x, lu, swaps = list(given[:n]), given[n:], dict(zip(combinations(range(n), 2), given[n + n * n :], strict=False))
    for k in range(n):
        for i in range(k + 1, n):
            _swap(x, k, i, swaps[k, i])
        for i in range(k + 1, n):
            x[i] = _less(x[i], lu[k * n + i], x[k])
    for k in reversed(range(n)):
        x[k] = x[k] * lu[k * n + k]
        for i in range(k):
            x[i] = _less(x[i], lu[k * n + i], x[k])
    return x


def solve_transposed(n: int, given: Sequence[Node]) -> list[Node]:
    x, lu, swaps = list(given[:n]), given[n:], dict(zip(combinations(range(n), 2), given[n + n * n :], strict=False))
    for k in range(n):
        for i in range(k):
            x[k] = _less(x[k], lu[k * n + i], x[i])
        x[k] = x[k] * lu[k * n + k]
    for k in reversed(range(n)):
        for i in range(k + 1, n):
            x[k] = _less(x[k], lu[k * n + i], x[i])
        for i in reversed(range(k + 1, n)):
            _swap(x, k, i, swaps[k, i])
    return x
