"""The shadow trajectory that controls the gradient's error, in the torch engine. See `_ode.gradient_control`."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._ode import gradient_control as shadow
from .._ode.controller import Progress
from .._ode.gradient_control import Gauges, Path, Shadow
from .._ode.steps import Scalar, Vector, take_step
from .meters import Meter, largest_eigenvalue
from .scalars import PerMember, filled, rows_of
from .stepper import Indices, Stepper, StepStart
from .system import TorchSystem, moved

_MOST_ELEMENTS = 2**22  # in one parameter's copies for the members; beyond it they share one


class ShadowPath:
    """Autograd must be off for all that it does."""

    def __init__(self, stepper: Stepper, meter: Meter, y: Tensor) -> None:
        self._stepper, self._meter, task = stepper, meter, stepper.task
        self._scalars = filled(Shadow, task.members)
        self._precision = shadow.Precision.of(
            task.method, task.tolerances.rtol, max(task.model.rounding(), torch.finfo(y.dtype).eps)
        )
        self._floor, self._direction = meter.constant(task.tolerances.floor), meter.constant(shadow.pattern(task.size))
        self._offset = self._activity = self._next_offset = self._next_activity = meter.vector(torch.zeros_like(y))
        self._pull = self._scalars.gain
        needs_autograd = stepper.task.model.opaque or task.method.implicit
        self._mode = nullcontext if needs_autograd else meter.untracked
        self._inputs, self._batched = list(task.model.inputs), task.model.batched
        self._input_offsets: dict[int, Tensor] = {}
        start = task.size
        for i, (x, batched) in enumerate(zip(self._inputs, self._batched, strict=True)):
            shape = x.shape[batched:]
            if x.requires_grad and x.layout == torch.strided:
                direction = moved(torch.from_numpy(shadow.pattern(shape.numel(), start)), x).view(shape)
                self._input_offsets[i] = shadow.parameter_offset(torch, x, direction)
            start += shape.numel()
        self._latest: tuple[TorchSystem, PerMember, TorchSystem] | None = None  # the arguments and result of `_system`

    @property
    def active(self) -> bool:
        return bool(self._stepper.xp.any(shadow.is_active(self._scalars)))

    def _system(self, original: TorchSystem, gain: PerMember) -> TorchSystem:
        """The state's system with its inputs moved by `gain` times their offsets."""
        if self._latest and self._latest[0] is original and self._stepper.xp.all(self._latest[1] == gain):
            return self._latest[2]
        inputs, batched = list(self._inputs), list(self._batched)
        for i, offset in self._input_offsets.items():
            x = inputs[i]
            if not self._stepper.ensemble:
                inputs[i] = x.add(offset, alpha=float(gain))
            elif batched[i] or len(gain) * x.numel() <= _MOST_ELEMENTS:
                gains = moved(torch.from_numpy(gain), x).view(-1, *[1] * (x.ndim - batched[i]))
                inputs[i], batched[i] = x + gains * offset, True
            else:
                inputs[i] = x.add(offset, alpha=float(gain[np.abs(gain).argmin()]))
        self._latest = original, gain, TorchSystem(original.task, original.evaluator, inputs, batched, original.segment)
        return self._latest[2]

    def step(self, at: Progress, start: StepStart, state: Path, allowed: Vector) -> list[Scalar]:
        """Take the state's trial step too. Returns the `Gauges`, for the meter to read."""
        stepper, meter, xp, scalars = self._stepper, self._meter, self._stepper.xp, self._scalars
        reach, push = shadow.reach(scalars, self._precision), self._direction * (abs(state.y) + self._floor)
        afresh = scalars.lost + at.entering > 0 if stepper.task.schedule.segments_need_gradient else scalars.lost > 0
        if xp.any(afresh):
            self._offset = meter.choose(afresh, meter.factor(reach) * push, self._offset)
        beside = state.y + (self._offset + meter.factor(shadow.kick(xp, scalars, self._precision)) * push)
        with stepper.evaluator.again(), self._mode():
            system = self._system(start.system, scalars.gain * reach)
            step = take_step(stepper.method, system, start.t, start.h, meter.tensor(beside))
            slope, end, estimate = map(meter.vector, (step.stages[0], step.end, step.error()))
            its = Path(beside, slope, end, estimate, largest_eigenvalue(meter, step, allowed))
        share, least = map(meter.factor, shadow.bounds(xp, scalars, self._precision, at))
        gauges, self._next_activity = shadow.gauge(
            meter, state, its, allowed, self._floor, self._activity, share, least
        )
        self._next_offset = its.end - state.end
        return list(gauges)

    def weigh(self, at: Progress, target: PerMember, gauges: Gauges, error: PerMember) -> Any:
        """The error to judge the step by."""
        xp, before = self._stepper.xp, self._scalars
        merged, self._pull, after = shadow.weigh(xp, before, self._precision, gauges, error, at, target)
        self._scalars = after._replace(trust=xp.where(shadow.is_active(before), after.trust, before.trust))
        return merged

    def commit(self, accepted: PerMember) -> None:
        meter = self._meter
        self._offset = meter.choose(accepted, meter.factor(self._pull) * self._next_offset, self._offset)
        self._activity = meter.choose(accepted, self._next_activity, self._activity)

    def keep(self, rows: Indices) -> None:
        """Go on with some of an ensemble's members."""
        index = self._stepper.index(rows)
        self._offset = self._next_offset = self._offset[index]
        self._activity = self._next_activity = self._activity[index]
        self._scalars, self._pull, self._latest = rows_of(self._scalars, rows), self._pull[rows], None
        self._inputs = [x[index] if varies else x for x, varies in zip(self._inputs, self._batched, strict=True)]
        self._input_offsets = {i: x[index] if self._batched[i] else x for i, x in self._input_offsets.items()}
