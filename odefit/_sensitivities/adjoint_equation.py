"""The adjoint equation, as an evaluator and a stepper for the torch engine.

Its state joins λ and μ and, for backsolve, y and the largest drift of y so far. Time is the distance from t0. All that
it knows of the forward solve is in each segment's row of the piecewise input and of the impulses.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._eager.graphs import add_to, keyed_gradients
from .._eager.stepper import Stepper
from .._eager.system import Segment, TorchSystem
from .._ode.model import Evaluator, TorchRhs
from .._ode.steps import mean_slope
from .._ode.task import Task
from .._torch_internals import next_node

_STATE = -1  # the key of y among the numbered inputs


class ForwardPiece(NamedTuple):
    """What the adjoint equation knows of the forward solve on one of its own segments. Joined, they are its input."""

    origin: Tensor
    direction: Tensor
    earliest: Tensor
    latest: Tensor
    start: Tensor
    size: Tensor
    dense: Tensor  # the first state and the dense output's coefficients; empty for backsolve
    piecewise: Tensor  # empty if the forward schedule has none
    infusions: Tensor


class Reset(NamedTuple):
    """What happens to backsolve's y as a segment begins."""

    saved: Tensor  # at an output it takes this value
    dose: Tensor  # elsewhere it loses this
    weight: Tensor  # 1 / the drift that is allowed


def impulse_rows(is_output: Tensor, cotangent: Tensor, reset: Reset | None) -> Tensor:
    return torch.cat([is_output * cotangent, *(reset or ()), is_output], dim=-1)


def drift_of(y: Tensor, saved: Tensor, weight: Tensor) -> Tensor:
    """In units of what is allowed."""
    return ((y - saved).abs() * weight).amax(-1, keepdim=True)


def backsolved(z: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Backsolve's state as λ and μ together, y, and the drift."""
    return z[..., : -size - 1], z[..., -size - 1 : -1], z[..., -1:]


class AdjointEvaluator(Evaluator):
    """`forward` is the stepper of the solve, `needed` are the inputs in μ, and `widths` those of a `ForwardPiece`."""

    hides_time = hides_state = True

    def __init__(self, forward: Stepper, needed: Sequence[int], widths: list[int]) -> None:
        self._forward, self._needed, self._widths = forward, needed, widths

    def bind(self, inputs: Sequence[Tensor], batched: Sequence[bool], piecewise: Any) -> tuple[TorchRhs, bool]:
        return partial(self._rhs, inputs, batched, ForwardPiece._make(piecewise.split(self._widths, -1))), True

    def _rhs(self, inputs: Sequence[Tensor], batched: Sequence[bool], piece: ForwardPiece, t: Any, z: Tensor) -> Tensor:
        task, forward, size = self._forward.task, self._forward.evaluator, self._forward.task.size
        times = piece.origin, piece.direction, piece.earliest, piece.latest, piece.start, piece.size
        origin, direction, earliest, latest, start, step_size = (x.reshape(t.shape) for x in times)
        if piece.dense.numel():
            first, *dense = piece.dense.split(size, -1)
            y = first + direction * (t - start) * mean_slope((t - start) / step_size, dense)
        else:
            y = backsolved(z, size)[1]
        first_node, y = next_node(), y.detach().requires_grad_()
        inputs, batched = self._stand_ins(inputs, batched, z)
        segment = Segment(earliest, latest, *(x if x.numel() else None for x in (piece.piecewise, piece.infusions)))
        with torch.enable_grad(), forward.again():
            slope = direction * TorchSystem(task, forward, inputs, batched, segment)(origin + direction * t, y)
        leaves = [(_STATE, y), *((i, inputs[i]) for i in self._needed), *forward.bypassed([slope], first_node)]
        sums = {key: torch.zeros_like(leaf) for key, leaf in leaves}
        add_to(sums, keyed_gradients([(slope, -z[..., :size])], leaves).items())
        parts = [part.reshape(*z.shape[:-1], -1).to(z) for part in sums.values()]
        if not piece.dense.numel():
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
    """Takes its impulses from `impulse_rows`. `size` is that of the forward state."""

    def __init__(self, task: Task, evaluator: AdjointEvaluator, size: int) -> None:
        super().__init__(task, evaluator)
        self._size = size

    def add_impulse(self, y: Tensor, row: Tensor) -> Tensor:
        size = self._size
        cotangent, *others = row[..., :-1].split(size, -1)
        z = torch.cat([y[..., :size] + cotangent, y[..., size:]], dim=-1)
        if not others:
            return z
        adjoints, state, drift = backsolved(z, size)
        reset, is_output = Reset(*others), row[..., -1:] > 0
        drift = torch.maximum(drift, is_output * drift_of(state, reset.saved, reset.weight))
        return torch.cat([adjoints, torch.where(is_output, reset.saved, state - reset.dose), drift], dim=-1)
