"""The shadow trajectory that controls the gradient's error, in the torch engine. See `_methods.shadow`."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._methods import shadow, steps
from .._methods.control import Progress
from .._methods.shadow import Gauges, Path, Shadow
from .._methods.steps import Step, take_step
from .stepper import Indices, Start, Stepper
from .system import Vectors, moved

Scalars = TypeVar("Scalars", Progress, Shadow)
_MOST_ELEMENTS = 2**22  # in one parameter's copies for the members; beyond it they share one


def filled(kind: type[Scalars], members: int) -> Scalars:
    return kind._make(np.full(members, value) for value in kind())


def rows_of(scalars: Scalars, rows: Any) -> Scalars:
    return type(scalars)._make(array[rows] for array in scalars)


def largest_eigenvalue(step: Step, allowed: Tensor) -> Tensor:
    if not step.last_points:
        return allowed.new_zeros(allowed.shape[:-1])
    return torch.div(*steps.stiffness_norms(Vectors, step, allowed))


class ShadowPath:
    def __init__(self, stepper: Stepper, y: Tensor) -> None:
        self.stepper, task = stepper, stepper.task
        self.scalars = filled(Shadow, task.members or 1)
        self._precision = shadow.Precision.of(task.method, task.tolerances.rtol, torch.finfo(y.dtype).eps)
        self.floor = moved(torch.from_numpy(task.tolerances.floor), y)
        self._offset = self._activity = self._next_offset = self._next_activity = torch.zeros_like(y)
        self._pull = self.scalars.gain
        self._direction = moved(torch.from_numpy(shadow.pattern(task.size)), y)
        self._directions, start = {}, task.size
        for i, (x, batched) in enumerate(zip(task.field.inputs, task.field.batched, strict=True)):
            shape = x.shape[batched:]
            if x.requires_grad and x.layout == torch.strided:
                self._directions[i] = moved(torch.from_numpy(shadow.pattern(shape.numel(), start)), x).view(shape)
            start += shape.numel()
        self._moved: tuple[Any, list[Tensor], list[bool]] = None, [], []

    def _scalar(self, values: Any) -> Any:
        return moved(self.stepper.scalar(values), self._offset)

    def _inputs(self, start: Start, gain: NDArray[np.float64]) -> tuple[list[Tensor], list[bool]]:
        if not np.array_equal(gain, self._moved[0]):
            field, known = self.stepper.task.field, len(start.system.inputs)  # this step may have captured more
            inputs, batched = [*start.system.inputs, *field.inputs[known:]], list(field.batched)
            for i, direction in self._directions.items():
                x = inputs[i]
                offset = shadow.parameter_offset(Vectors, x, direction)
                if self.stepper.many and (batched[i] or len(gain) * x.numel() <= _MOST_ELEMENTS):
                    gains = moved(torch.from_numpy(gain), x).view(-1, *[1] * direction.ndim)
                    inputs[i], batched[i] = x + gains * offset, True
                else:
                    inputs[i] = x + float(gain[np.abs(gain).argmin()]) * offset
            self._moved = gain, inputs, batched
        return self._moved[1:]

    def step(self, at: Progress, start: Start, step: Step, estimate: Tensor, allowed: Tensor) -> list[Tensor]:
        """Take the state's trial step too. Returns the `Gauges`."""
        stepper, scalars, y = self.stepper, self.scalars, start.y
        reach, push = shadow.reach(scalars, self._precision), self._direction * (y.abs() + self.floor)
        afresh = (scalars.lost > 0) | ((at.entering > 0) & stepper.task.reseeds)
        if afresh.any():
            self._offset = stepper.choose(afresh, self._scalar(reach) * push, self._offset)
        beside = y + (self._offset + self._scalar(shadow.kick(np, scalars, self._precision)) * push)
        inputs, batched = self._inputs(start, scalars.gain * reach)
        with stepper.evaluator.again():
            its = take_step(
                stepper.method, replace(start.system, inputs=inputs, batched=batched), start.t, start.h, beside
            )
            paths = (
                Path(y, y, step.end, estimate, None),
                Path(beside, its.stages[0], its.end, its.error(), largest_eigenvalue(its, allowed)),
            )
        share, least = map(self._scalar, shadow.bounds(np, scalars, self._precision, at))
        gauges, self._next_activity = shadow.gauge(Vectors, *paths, allowed, self.floor, self._activity, share, least)
        self._next_offset = its.end - step.end
        return list(gauges)

    def weigh(self, at: Progress, target: NDArray[np.float64], gauges: Gauges, error: Any) -> NDArray[np.float64]:
        active = shadow.is_active(self.scalars)
        merged, self._pull, after = shadow.weigh(np, self.scalars, self._precision, gauges, error, at, target)
        self.scalars = after._replace(trust=np.where(active, after.trust, self.scalars.trust))
        return np.asarray(merged)

    def commit(self, accepted: NDArray[np.bool_]) -> None:
        self._offset = self.stepper.choose(accepted, self._scalar(self._pull) * self._next_offset, self._offset)
        self._activity = self.stepper.choose(accepted, self._next_activity, self._activity)

    def keep(self, rows: Indices) -> None:
        index = self.stepper.index(rows)
        self._offset = self._next_offset = self._offset[index]
        self._activity = self._next_activity = self._activity[index]
        self.scalars, self._pull, self._moved = rows_of(self.scalars, rows), self._pull[rows], (None, [], [])
