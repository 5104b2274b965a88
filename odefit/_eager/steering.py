"""Step control in the torch engine. The host steers all members from one packet of norms for each round."""

import numpy as np
import torch
from torch import Tensor

from .._ode import controller as control
from .._ode import steps
from .._ode.controller import Progress, Trial
from .._ode.gradient_control import Gauges, Path
from .._ode.steps import Step
from .meters import largest_eigenvalue, meter_for
from .scalars import PerMember, filled, rows_of
from .shadow_path import ShadowPath
from .stepper import Indices, Stepper, StepPlan, StepStart

_LARGE_STATE = 4096  # from this size on, the shadow is kept only for a state that starts partly at rest


class Steering:
    """Plans each plan of the running `members`, and judges it. They stand `at` a place in their solves."""

    def __init__(self, stepper: Stepper, y: Tensor) -> None:
        self._stepper, self._task, self._xp = stepper, stepper.task, stepper.xp
        self.members: PerMember = np.arange(self._task.members) if self._task.members else np.int64(0)
        self.at = filled(Progress, self._task.members)
        self._meter = meter_for(stepper)
        self._atol = self._meter.constant(self._task.tolerances.atol)
        self._shadow: ShadowPath | None = None
        self._inputs, self._grad_mode = len(self._task.model.inputs), stepper.grad_mode
        if self._task.method.adaptive:
            with torch.no_grad():
                self._choose_first_step(y)

    def _horizon(self) -> PerMember:
        return self._stepper.host("outputs", self.members, -1)

    def _knot(self) -> PerMember:
        return self._stepper.host("breakpoints", self.members, np.int64(self.at.segment) + 1)

    def _move(self, target: PerMember, landing: PerMember) -> StepPlan:
        return StepPlan(self.members, self.at.time, target, np.int64(self.at.segment), self.at.entering > 0, landing)

    def _choose_first_step(self, y0: Tensor) -> None:
        task, stepper, meter, horizon = self._task, self._stepper, self._meter, self._horizon()
        start = stepper.start(self._move(self.at.time, horizon < 0), task.tensors, y0)
        y, slope = meter.vector(start.y), meter.vector(start.system(start.t, start.y))
        allowed = self._atol + task.tolerances.rtol * abs(y)
        norms = [meter.rms(y / allowed), meter.rms(slope / allowed)]
        if task.shadowed and task.size >= _LARGE_STATE:
            resting = abs(slope) * meter.factor(horizon) < 1e-3 * (abs(y) + meter.constant(task.tolerances.floor))
            norms.append(meter.rms(0 * allowed + resting) ** 2)  # their share of the components
        size, pace, *resting_share = meter.read(norms)
        if task.shadowed and not (resting_share and resting_share[0].max() < 0.1):
            self._shadow = ShadowPath(stepper, meter, y0)
        scouted = control.scouting_size(self._xp, size, pace, horizon)
        h = start.times.direction * scouted
        ahead = start.system(start.t + stepper.scalar(h), meter.tensor(y + meter.factor(h) * slope))
        [change] = meter.read([meter.rms((meter.vector(ahead) - slope) / allowed)])
        first = control.first_size(self._xp, task.method, task.limits, scouted, pace, change)
        self.at = self.at._replace(step_size=first, evaluations=self.at.evaluations + 2)

    def plan(self) -> StepPlan:
        knot = self._knot()
        target = control.next_time(self._xp, self._task.method, self._task.limits, self.at, knot)
        return self._move(target, target >= knot)

    def judge(self, plan: StepPlan, start: StepStart, step: Step) -> PerMember:
        """Whether each member's trial step is accepted. `at` moves on."""
        task, at = self._task, self.at
        with torch.no_grad():
            self._review_shadow(start.y)
            error, eigenvalue = self._measure(plan, start, step)
            last = at.segment >= self._stepper.host("last_segment", self.members)
            trial = Trial(plan.stop, self._knot(), last, self._horizon(), error, eigenvalue)
            accepted, self.at = control.judge(self._xp, task.method, task.limits, at, trial)
            if self._shadow:
                self._shadow.commit(accepted)
        return accepted

    def _review_shadow(self, y: Tensor) -> None:
        task, evaluator = self._task, self._stepper.evaluator
        if evaluator.random:  # the shadow would measure only the noise
            self._shadow = None
        elif task.model.opaque and self._grad_mode and task.method.adaptive and len(task.model.inputs) > self._inputs:
            self._inputs = len(task.model.inputs)  # f has taken a branch with new tensors that need a gradient
            self._shadow = ShadowPath(self._stepper, self._meter, y)

    def _measure(self, plan: StepPlan, start: StepStart, step: Step) -> tuple[PerMember, PerMember]:
        """The step's error in units of the tolerance, and the Jacobian's largest eigenvalue."""
        meter, end = self._meter, self._meter.vector(step.end)
        if not self._task.method.adaptive:
            [error] = meter.read([meter.rms(end - end)])
            return error, error
        y, estimate = meter.vector(start.y), meter.vector(step.error())
        allowed = steps.tolerance(meter, y, end, self._task.tolerances.rtol, self._atol)
        norms = [steps.error_norm(meter, estimate, end, allowed), largest_eigenvalue(meter, step, allowed)]
        if not (self._shadow and self._shadow.active):
            error, eigenvalue = meter.read(norms)
            return error, eigenvalue
        norms += self._shadow.step(self.at, start, Path(y, None, end, estimate, None), allowed)
        error, eigenvalue, *others = meter.read(norms)
        gauges = Gauges._make(others)
        merged = self._shadow.weigh(self.at, plan.stop, gauges, error)
        return merged, self._xp.where(merged > error, gauges.eigenvalue, eigenvalue)

    def keep(self, rows: Indices) -> None:
        """Go on with some of an ensemble's members."""
        self.members, self.at = self.members[rows], rows_of(self.at, rows)
        if self._shadow:
            with torch.no_grad():
                self._shadow.keep(rows)
