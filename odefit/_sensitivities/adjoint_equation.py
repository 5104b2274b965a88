"""The backward problem of the continuous adjoints, in the terms of the torch engine."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._eager.evaluation import Evaluator, Slope
from .._eager.stepper import Stepper
from .._eager.system import System
from .._methods.steps import mean_slope
from .._recording.ledger import next_node
from .._recording.tape import DYNAMIC
from .._task import Task

_HEAD = 6  # columns of a backward segment's row: two unused bounds, origin, direction, start and size of its piece


class AdjointField(Evaluator):
    """The augmented state is λ, μ and, for backsolve, y and its largest drift. Time is the distance from t0."""

    unseen = DYNAMIC

    def __init__(self, task: Task, inner: Evaluator, needed: Sequence[int], curves: int) -> None:
        super().__init__(task)
        self._inner, self._needed, self._curves = inner, needed, curves

    def bind(self, inputs: Sequence[Tensor], batched: Sequence[bool], row: Tensor | None) -> tuple[Slope, bool]:
        return lambda t, z: self._slope(t, z, row, inputs, batched), True

    def _slope(self, t: Tensor, z: Tensor, row: Any, inputs: Sequence[Tensor], batched: Sequence[bool]) -> Tensor:
        inner, n = self._inner, self._inner.task.size
        origin, direction, start, size = (row[..., column].reshape(t.shape) for column in range(2, _HEAD))
        y = z[..., -n - 1 : -1]
        if self._curves:
            first, chord, *bends = row[..., _HEAD : _HEAD + self._curves].split(n, -1)
            y = first + direction * (t - start) * mean_slope((t - start) / size, chord, bends)
        inputs, batched, first_node = [x.detach() for x in inputs], list(batched), next_node()
        for i in self._needed:
            if z.ndim > 1 and not batched[i]:  # each member integrates its own share
                inputs[i], batched[i] = inputs[i].expand(len(z), *inputs[i].shape), True
            inputs[i].requires_grad_()
        y = y.detach().requires_grad_()
        table_row = None if inner.task.table is None else row[..., _HEAD + self._curves :]
        with torch.enable_grad(), inner.again():
            slope = direction * System(inner, inputs, batched, table_row)(origin + direction * t, y)
        leaves = [(-1, y), *((i, inputs[i]) for i in self._needed), *inner.bypassed([slope], first_node)]
        pulled = {i: torch.zeros_like(x) for i, x in leaves}
        if slope.requires_grad:
            found = torch.autograd.grad(
                slope, [x for _, x in leaves], -z[..., :n], allow_unused=True, materialize_grads=True
            )
            for (i, _), part in zip(leaves, found, strict=True):
                pulled[i] = pulled[i] + part
        parts = [part.reshape(*z.shape[:-1], -1).to(z) for part in pulled.values()]
        return torch.cat(parts if self._curves else [*parts, slope.detach(), torch.zeros_like(z[..., :1])], dim=-1)

    def again(self, random: Any = None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class BackwardStepper(Stepper):
    """A row of jumps holds a cotangent and, for backsolve, a saved state, a dose, 1 / the allowed drift, and a flag."""

    def __init__(self, task: Task, field: AdjointField, size: int) -> None:
        super().__init__(task, field)
        self.size = size  # of the forward state

    def jump(self, y: Tensor, row: Tensor) -> Tensor:
        cotangent, *others = row[..., :-1].split(self.size, -1)
        parts = [y[..., : self.size] + cotangent, y[..., self.size :]]
        if others:
            saved, dose, weight = others
            state, is_output = y[..., -self.size - 1 : -1], row[..., -1:] > 0
            drift = torch.maximum(y[..., -1:], is_output * ((state - saved).abs() * weight).amax(-1, keepdim=True))
            parts[1:] = y[..., self.size : -self.size - 1], torch.where(is_output, saved, state - dose), drift
        return torch.cat(parts, dim=-1)
