"""Derivatives by finite differences. Applied to a gradient they give curvature, which a solve cannot differentiate."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

Value = TypeVar("Value")

# For each order of accuracy, the weight of each multiple of the step (Fornberg, 1988). The first stencil is preferred,
# and the others serve where a bound or a failure rules out one side.
STENCILS: dict[int, list[dict[int, float]]] = {
    1: [{1: 1.0, 0: -1.0}, {-1: -1.0, 0: 1.0}],
    2: [{1: 1 / 2, -1: -1 / 2}, {1: 2.0, 2: -1 / 2, 0: -3 / 2}, {-1: -2.0, -2: 1 / 2, 0: 3 / 2}],
    3: [
        {1: 2 / 3, -1: -2 / 3, 2: -1 / 12, -2: 1 / 12},
        {0: -11 / 6, 1: 3.0, 2: -3 / 2, 3: 1 / 3},
        {0: 11 / 6, -1: -3.0, -2: 3 / 2, -3: -1 / 3},
    ],
}


def difference(
    function: Callable[[Any], Value | None], x: Any, step: Any, order: int, allowed: Callable[[Any], bool] | None = None
) -> tuple[Value, dict[int, Value]] | None:
    """The derivative of `function` at `x` times `step`, and the values that it came from by their multiple of `step`.

    All of these may be numbers, arrays or tensors. `function` returns None where it fails, and is called only where
    `allowed`. If no stencil of at least this `order` has all its values, the result is None.
    """
    value: Callable[[int], Any] = cache(lambda multiple: function(x + multiple * step if multiple else x))
    for stencil in STENCILS[order]:
        fits = allowed is None or all(allowed(x + multiple * step) for multiple in stencil)
        if fits and all(value(multiple) is not None for multiple in stencil):
            derivative: Any = sum(weight * value(multiple) for multiple, weight in stencil.items())
            return derivative, {multiple: value(multiple) for multiple in stencil}
    return None
