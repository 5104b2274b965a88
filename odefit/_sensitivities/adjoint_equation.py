"""The adjoint equation, as a field and a stepper for the torch engine.

Its state joins λ and μ and, for backsolve, y and the largest drift of y so far. Time is the distance from t0. All that
it knows of the forward solve is in each segment's row of the event table and of the jumps.
"""

import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._eager.evaluation import Evaluator, Slope
from .._eager.graphs import add_to, keyed_gradients
from .._eager.stepper import Stepper
from .._eager.system import System, moved
from .._ode.steps import mean_slope
from .._task import LATEST, Task
from .._tracing.ledger import next_node
from .._tracing.trace import DYNAMIC

# Columns of the event table. After the engine's two come the forward solve's origin and direction, then the start and
# the size of the forward step, its curve, and the forward table's own row.
_ORIGIN, _DIRECTION, _START, _SIZE, _CURVE = range(LATEST + 1, LATEST + 6)
_STATE = -1  # the key of y among the numbered inputs


def table_rows(times: Sequence[NDArray[np.float64]], curves: Tensor, forward: Tensor | None) -> Tensor:
    """`times` are the origin, the direction and the starts. `curves` begin with the steps' sizes."""
    head = np.stack(np.broadcast_arrays(-math.inf, math.inf, *times), axis=-1)
    return torch.cat([moved(torch.from_numpy(head), curves), curves, *([] if forward is None else [forward])], dim=-1)


class Reset(NamedTuple):
    """What happens to backsolve's y as a segment begins."""

    saved: Tensor  # at an output it takes this value
    dose: Tensor  # elsewhere it loses this
    weight: Tensor  # 1 / the drift that is allowed


def jump_rows(is_output: Tensor, cotangent: Tensor, reset: Reset | None) -> Tensor:
    return torch.cat([is_output * cotangent, *(reset or ()), is_output], dim=-1)


def drift_of(y: Tensor, saved: Tensor, weight: Tensor) -> Tensor:
    """In units of what is allowed."""
    return ((y - saved).abs() * weight).amax(-1, keepdim=True)


def backsolved(z: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Backsolve's state as λ and μ together, y, and the drift."""
    return z[..., : -size - 1], z[..., -size - 1 : -1], z[..., -1:]


class AdjointField(Evaluator):
    """`forward` gives f, `needed` are the inputs in μ, and a curve has `curve_columns`: none for backsolve."""

    unseen = DYNAMIC

    def __init__(self, task: Task, forward: Evaluator, needed: Sequence[int], curve_columns: int) -> None:
        super().__init__(task)
        self._forward, self._needed, self._curve_columns = forward, needed, curve_columns

    def bind(self, inputs: Sequence[Tensor], batched: Sequence[bool], row: Tensor | None) -> tuple[Slope, bool]:
        return partial(self._slope, inputs, batched, row), True

    def again(self, random: Any = None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _slope(self, inputs: Sequence[Tensor], batched: Sequence[bool], row: Any, t: Tensor, z: Tensor) -> Tensor:
        forward, size, curve_end = self._forward, self._forward.task.size, _CURVE + self._curve_columns
        origin, direction, start, step_size = (row[..., i].reshape(t.shape) for i in range(_ORIGIN, _CURVE))
        if self._curve_columns:
            first, chord, *bends = row[..., _CURVE:curve_end].split(size, -1)
            y = first + direction * (t - start) * mean_slope((t - start) / step_size, chord, bends)
        else:
            y = backsolved(z, size)[1]
        first_node, y = next_node(), y.detach().requires_grad_()
        inputs, batched = self._stand_ins(inputs, batched, z)
        with torch.enable_grad(), forward.again():
            system = System(forward, inputs, batched, None if forward.task.table is None else row[..., curve_end:])
            slope = direction * system(origin + direction * t, y)
        leaves = [(_STATE, y), *((i, inputs[i]) for i in self._needed), *forward.bypassed([slope], first_node)]
        sums = {key: torch.zeros_like(leaf) for key, leaf in leaves}
        add_to(sums, keyed_gradients([(slope, -z[..., :size])], leaves).items())
        parts = [part.reshape(*z.shape[:-1], -1).to(z) for part in sums.values()]
        if not self._curve_columns:
            parts += [slope.detach(), torch.zeros_like(z[..., :1])]
        return torch.cat(parts, dim=-1)

    def _stand_ins(self, given: Sequence[Tensor], varies: Sequence[bool], z: Tensor) -> tuple[list[Tensor], list[bool]]:
        inputs, batched = [x.detach() for x in given], list(varies)
        for i in self._needed:
            if z.ndim > 1 and not batched[i]:  # each member integrates its own share
                inputs[i], batched[i] = inputs[i].expand(len(z), *inputs[i].shape), True
            inputs[i].requires_grad_()
        return inputs, batched


class BackwardStepper(Stepper):
    """Takes its jumps from `jump_rows`. `size` is that of the forward state."""

    def __init__(self, task: Task, field: AdjointField, size: int) -> None:
        super().__init__(task, field)
        self._size = size

    def jump(self, y: Tensor, row: Tensor) -> Tensor:
        size = self._size
        cotangent, *others = row[..., :-1].split(size, -1)
        z = torch.cat([y[..., :size] + cotangent, y[..., size:]], dim=-1)
        if not others:
            return z
        adjoints, state, drift = backsolved(z, size)
        reset, is_output = Reset(*others), row[..., -1:] > 0
        drift = torch.maximum(drift, is_output * drift_of(state, reset.saved, reset.weight))
        return torch.cat([adjoints, torch.where(is_output, reset.saved, state - reset.dose), drift], dim=-1)
