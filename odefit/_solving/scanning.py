"""Finds the switches in time that have no formula, such as `t % 24 < 1` or `torch.sin(t) > 0`, by bisection."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._tracing.field import Field
from .._tracing.switches import Switches, find_switches, side_of
from .._tracing.trace import T_SLOT, Y_SLOT, Trace, operand_slots
from .clock import Array

_FIRST_POINTS, _POINTS_A_SWITCH, _MOST_ELEMENTS = 2**13, 512, 2**22
_MOST_SWITCHES = 20_000  # beyond this the switching is too fine to land on, and is left to step control


def scan(field: Field, trace: Trace, switches: Switches, start: float, stop: float) -> Array:
    """The times between `start` and `stop` at which one of `switches.scanned` changes sides."""
    given: list[tuple[int, Any]] = [(trace.inputs[i], _Constant(field.inputs[i])) for i in switches.scan_inputs]
    used = {slot for call in switches.scan_calls for slot in operand_slots(call)}
    given += [(slot, x) for slot, x in zip(trace.numbers, field.numbers, strict=True) if slot in used]
    return _scan(trace, tuple(given), start, stop)


class _Constant:
    """A tensor on the host that is compared by value, so that a fit scans once and not at every evaluation."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach().cpu()
        self.tensor = tensor.double() if tensor.is_floating_point() else tensor
        self._key = self.tensor.numpy().tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._key == other._key


@lru_cache(maxsize=16)
def _scan(trace: Trace, given: Sequence[tuple[int, Any]], start: float, stop: float) -> Array:
    switches = find_switches(trace)
    constants = [(slot, x.tensor if isinstance(x, _Constant) else x) for slot, x in given]
    constants.append((Y_SLOT, torch.zeros(trace.slots[Y_SLOT].shape, dtype=torch.float64, device="cpu")))

    def sides(t: Tensor) -> Tensor:
        values = trace.run([*constants, (T_SLOT, t)], switches.scan_calls, lift=t)
        return torch.cat([side_of(trace.calls[position], values) for position in switches.scanned]).nan_to_num()

    width = sum(torch.Size(trace.slots[slot].shape).numel() for call in switches.scan_calls for slot in call.outputs)
    points, most = _FIRST_POINTS, _MOST_ELEMENTS // width
    while True:
        grid = torch.linspace(start, stop, max(min(points, most), 2), dtype=torch.float64, device="cpu")
        found = torch.vmap(sides)(grid)
        cell, column = (found[1:] != found[:-1]).nonzero().unbind(1)
        if len(cell) > min(_MOST_SWITCHES, len(grid) // 2):
            return np.empty(0)
        if points >= min(_POINTS_A_SWITCH * len(cell), most):
            return _bisect(torch.vmap(sides), grid[cell], grid[cell + 1], column, found[cell, column])
        points = 2 * _POINTS_A_SWITCH * len(cell)  # a period that shows may hide a short pulse


def _bisect(sides: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, column: Tensor, side: Tensor) -> Array:
    for _ in range(60 * bool(len(low))):
        middle = (low + high) / 2
        before = sides(middle)[torch.arange(len(low), device="cpu"), column] == side
        low, high = middle.where(before, low), high.where(before, middle)
    times: Array = np.unique(high.numpy())
    return np.compress(np.diff(times, prepend=-np.inf) > 4 * np.spacing(np.abs(times)), times)
