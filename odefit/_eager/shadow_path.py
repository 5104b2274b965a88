"""The shadow trajectory that controls the gradient's error, in the torch engine."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._methods import shadow, steps
from .._methods.control import Progress
from .._methods.shadow import Gauges, Shadow
from .._methods.steps import Step, take_step
from .stepper import Indices, Move, Start, Stepper
from .system import Vectors, moved

Scalars = TypeVar("Scalars", Progress, Shadow)
_MOST_SHADOW_ELEMENTS = 2**22  # in one parameter's copies for the members; beyond it they share one


def filled(kind: type[Scalars], members: int) -> Scalars:
    return kind._make(np.full(members, value) for value in kind())


def rows_of(scalars: Scalars, rows: Any) -> Scalars:
    return type(scalars)._make(array[rows] for array in scalars)


def largest_eigenvalue(step: Step, allowed: Tensor) -> Tensor:
    if not step.last_points:
        return allowed.new_zeros(allowed.shape[:-1])
    change, move = steps.stiffness_norms(Vectors, step, allowed)
    quotient: Tensor = change / move
    return quotient


class ShadowPath:
    """The shadow trajectory of the running members (see `_methods.shadow`)."""

    def __init__(self, stepper: Stepper, y: Tensor) -> None:
        self.stepper, task = stepper, stepper.task
        self.scalars = filled(Shadow, task.members or 1)
        self.floor = moved(torch.from_numpy(task.tolerances.floor), y)
        self._offset = self._next_offset = torch.zeros_like(y)
        self._pull = self.scalars.gain
        self._direction = moved(torch.from_numpy(shadow.pattern(task.size)), y)
        starts = np.cumsum(
            [
                task.size,
                *(x[0].numel() if b else x.numel() for x, b in zip(task.field.inputs, task.field.batched, strict=True)),
            ]
        )
        self._directions = {
            i: moved(torch.from_numpy(shadow.pattern(int(starts[i + 1] - starts[i]), int(starts[i]))), y).view(
                x.shape[batched:]
            )
            for i, (x, batched) in enumerate(zip(task.field.inputs, task.field.batched, strict=True))
            if x.requires_grad
        }
        self._moved: tuple[Any, list[Tensor], list[bool]] = None, [], []

    def _inputs(self, start: Start) -> tuple[list[Tensor], list[bool]]:
        gain = self.scalars.gain * self.scalars.trust
        if len(self._moved[1]) != len(start.system.inputs) or not np.array_equal(gain, self._moved[0]):
            inputs, batched = list(start.system.inputs), list(start.system.batched)
            for i, direction in self._directions.items():
                x = inputs[i]
                offset = shadow.parameter_offset(Vectors, x, direction.to(x))
                if self.stepper.many and (batched[i] or len(gain) * x.numel() <= _MOST_SHADOW_ELEMENTS):
                    inputs[i], batched[i] = (
                        x + moved(torch.from_numpy(gain), x).view(-1, *[1] * direction.ndim) * offset,
                        True,
                    )
                else:
                    inputs[i] = x + float(gain[np.abs(gain).argmin()]) * offset
            self._moved = gain, inputs, batched
        return self._moved[1:]

    def step(self, move: Move, start: Start, step: Step, estimate: Tensor, allowed: Tensor) -> list[Tensor]:
        stepper = self.stepper
        afresh = (self.scalars.lost > 0) | (move.entering & stepper.task.reseeds)
        if afresh.any():
            trust = moved(stepper.scalar(self.scalars.trust), start.y)
            seed = trust * shadow.state_offset(start.y, self.floor, self._direction)
            self._offset = stepper.choose(afresh, seed, self._offset)
        inputs, batched = self._inputs(start)
        with stepper.evaluator.again():
            system = replace(start.system, inputs=inputs, batched=batched)
            its = take_step(stepper.method, system, start.t, start.h, start.y + self._offset)
            change = its.error() - estimate
        self._next_offset = its.end - step.end
        gauges = shadow.gauge(Vectors, change, allowed, step.end, self._next_offset, its.stages[0], self.floor)
        return [largest_eigenvalue(its, allowed), *gauges]

    def weigh(self, move: Move, gauges: Gauges, error: NDArray[np.float64]) -> NDArray[np.float64]:
        active, noise = shadow.is_active(self.scalars), self.stepper.task.shadow_noise
        merged, self._pull, after = shadow.weigh(np, self.scalars, gauges, error, noise, move.start, move.stop)
        self.scalars = (
            after if active.all() else after._replace(trust=np.where(active, after.trust, self.scalars.trust))
        )
        return np.asarray(merged)

    def commit(self, accepted: NDArray[np.bool_]) -> None:
        pulled = moved(self.stepper.scalar(self._pull), self._offset) * self._next_offset
        self._offset = self.stepper.choose(accepted, pulled, self._offset)
        self.scalars = self.scalars._replace(gain=np.where(accepted, self._pull * self.scalars.gain, self.scalars.gain))

    def keep(self, rows: Indices) -> None:
        self._offset = self._next_offset = self._offset[self.stepper.index(rows)]
        self.scalars, self._pull, self._moved = rows_of(self.scalars, rows), self._pull[rows], (None, [], [])
