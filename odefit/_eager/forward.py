"""The torch engine's step loop. The host steers all members from one packet of norms for each round."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._methods import control, shadow, steps
from .._methods.control import Progress, Status, Trial
from .._methods.shadow import Gauges
from .._methods.steps import Step
from .._task import FIRST_KNOT, LAST_SEGMENT, Outcome
from .shadow_path import ShadowPath, filled, largest_eigenvalue, rows_of
from .stepper import Carry, Indices, Move, Round, Start, Stepper
from .system import Vectors, moved

_LARGE_STATE = 4096  # from this size on, the shadow is kept only for a state that starts partly at rest


def _read(norms: list[Tensor]) -> NDArray[np.float64]:
    """The one place where the host waits for the device."""
    return torch.stack(norms).cpu().numpy().astype(np.float64).reshape(len(norms), -1)


class Forward:
    def __init__(self, stepper: Stepper, on_round: Callable[[Round, Carry], None] | None) -> None:
        """`on_round` is told of every accepted round, and of the carry before it."""
        self.stepper, self.on_round = stepper, on_round
        self.task = task = stepper.task
        self.members = np.arange(task.members or 1)  # those still running
        self.at = filled(Progress, len(self.members))
        self.carry = stepper.first_carry(task.tensors)
        self.atol = moved(torch.from_numpy(task.tolerances.atol), task.y0)
        self.shadow = ShadowPath(stepper, self.carry.y) if task.shadowed else None
        self._inputs = len(task.field.inputs)
        self._outputs: list[Tensor] = []
        self._places: list[Indices] = []
        self._ended: list[tuple[Indices, Progress, Tensor]] = []

    def run(self) -> Outcome:
        with np.errstate(all="ignore"):  # failed trials are NaN
            if self.task.method.adaptive:
                with torch.no_grad():
                    self._choose_first_step()
            while len(self.members):
                self._round()
        members, progress, ends = zip(*self._ended, strict=True)
        order = np.argsort(np.concatenate(members))
        report = np.concatenate([np.stack(at, axis=1) for at in progress])[order]
        ys = place_outputs(self.stepper, self._outputs, self._places)
        return Outcome(
            ys, report, torch.cat(ends)[self.stepper.index(order)], bool((report[:, 0] == Status.DONE).all())
        )

    def _clock(self, column: Any) -> NDArray[np.float64]:
        values: NDArray[np.float64] = self.stepper.clock[self.stepper.clock_rows(self.members), column]
        return values

    def _horizon(self) -> NDArray[np.float64]:
        return self._clock(self.stepper.clock.shape[1] - 1)

    def _move(self, target: NDArray[np.float64], landing: NDArray[np.bool_]) -> Move:
        return Move(self.members, self.at.time, target, self.at.segment.astype(np.int64), self.at.entering > 0, landing)

    def _choose_first_step(self) -> None:
        task, stepper, horizon = self.task, self.stepper, self._horizon()
        system, t, _, y, (direction, *_) = stepper.start(
            self._move(self.at.time, horizon < 0), task.tensors, self.carry.y
        )
        allowed, slope = self.atol + task.tolerances.rtol * y.abs(), system(t, y)
        norms = [Vectors.rms(y / allowed), Vectors.rms(slope / allowed)]
        if self.shadow and task.size >= _LARGE_STATE:
            resting = slope.abs() * moved(stepper.scalar(horizon), y) < 1e-3 * (y.abs() + self.shadow.floor)
            norms.append(resting.to(y.dtype).mean(-1))
        size, pace, *resting_share = _read(norms)
        if resting_share and resting_share[0].max() < 0.1:
            self.shadow = None
        scouted = control.scouting_size(np, size, pace, horizon)
        h = stepper.scalar(direction * scouted)
        [change] = _read([Vectors.rms((system(t + h, y + moved(h, y) * slope) - slope) / allowed)])
        first = control.first_size(np, task.method, task.limits, scouted, pace, change)
        self.at = self.at._replace(step_size=first, evaluations=self.at.evaluations + 2)

    def _round(self) -> None:
        task, stepper, at, evaluator = self.task, self.stepper, self.at, self.stepper.evaluator
        knot = self._clock(at.segment.astype(np.int64) + (FIRST_KNOT + 1))
        target = control.next_time(np, task.method, task.limits, at, knot)
        move, random = self._move(target, target >= knot), evaluator.random_state()
        evaluator.used()
        start = stepper.start(move, task.tensors, self.carry.y)
        step = stepper.step(move, start, self.carry.slope)
        used = evaluator.used()
        if evaluator.random:  # the shadow would measure only the noise
            self.shadow = None
        elif evaluator.grad_mode and task.method.adaptive and len(task.field.inputs) > self._inputs:
            self._inputs = len(task.field.inputs)  # f has taken a branch with new tensors that need a gradient
            self.shadow = ShadowPath(stepper, start.y)
        with torch.no_grad():
            error, eigenvalue = self._measure(move, start, step)
            trial = Trial(target, knot, at.segment >= self._clock(LAST_SEGMENT), self._horizon(), error, eigenvalue)
            accepted, self.at = control.judge(np, task.method, task.limits, at, trial)
            if self.shadow:
                self.shadow.commit(accepted)
        ended = self.at.status != Status.RUNNING
        running = np.flatnonzero(~ended) if ended.any() else None

        rows = None if accepted.all() else np.flatnonzero(accepted)
        owners, columns = self._due(accepted, rows)
        done = Round(move if rows is None else move.only(rows), rows, owners, columns, running, random, used)
        if self.on_round and (accepted.any() or (running is not None and len(running))):
            self.on_round(done, self.carry)
        if accepted.any():
            self._commit(done, start, step)
        if running is not None:
            ends = self.carry.y.detach().reshape(len(ended), -1)[stepper.index(np.flatnonzero(ended))]
            self._ended.append((self.members[ended], rows_of(self.at, ended), ends))
            self.members, self.at = self.members[running], rows_of(self.at, running)
            if len(running):
                self.carry = stepper.take(self.carry, running)
                if self.shadow:
                    self.shadow.keep(running)

    def _measure(self, move: Move, start: Start, step: Step) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        method = self.task.method
        if not method.adaptive:
            [error] = _read([(step.end - step.end).sum(-1)])
            return error, error
        allowed, estimate = (
            steps.tolerance(Vectors, start.y, step.end, self.task.tolerances.rtol, self.atol),
            step.error(),
        )
        norms = [steps.error_norm(Vectors, estimate, step.end, allowed), largest_eigenvalue(step, allowed)]
        if not (self.shadow and shadow.is_active(self.shadow.scalars).any()):
            error, eigenvalue = _read(norms)
            return error, eigenvalue
        error, eigenvalue, *gauges = _read(norms + self.shadow.step(self.at, start, step, estimate, allowed))
        merged = self.shadow.weigh(self.at, move.stop, Gauges(*gauges), error)
        return merged, np.where(merged > error, Gauges(*gauges).eigenvalue, eigenvalue)

    def _due(self, accepted: NDArray[np.bool_], rows: Indices | None) -> tuple[Indices, Indices]:
        """The outputs that the accepted steps pass. One at a knot waits for the step that starts there."""
        at, times = self.at, self.stepper.clock[:, self.stepper.first_output :]
        first, limit = at.outputs.astype(np.int64), np.where(at.status == Status.DONE, np.inf, at.time)
        if len(times) == 1:
            stop = np.searchsorted(times[0], limit)
        else:  # bisection in each member's own row
            stop, above = first, np.full_like(first, times.shape[1])
            while (undecided := stop < above).any():
                middle = (stop + above) // 2
                passed = undecided & (times[self.members, np.minimum(middle, times.shape[1] - 1)] < limit)
                stop, above = np.where(passed, middle + 1, stop), np.where(passed, above, middle)
        counts = np.where(accepted, stop - first, 0)
        self.at = at._replace(outputs=at.outputs + counts)
        if rows is not None:
            first, counts = first[rows], counts[rows]
        owners = np.repeat(np.arange(len(counts)), counts)
        return owners, np.arange(len(owners)) + (first + counts - np.cumsum(counts))[owners]

    def _commit(self, accepted: Round, start: Start, step: Step) -> None:
        stepper, sources = self.stepper, self.task.tensors
        if accepted.rows is not None and step.end.requires_grad:
            start, step = stepper.repeat(
                accepted, sources, self.carry
            )  # a rejected member's NaN must stay out of the graph
        elif accepted.rows is not None:
            rows = stepper.index(accepted.rows)
            start = start._replace(y=start.y[rows], times=tuple(x[accepted.rows] for x in start.times))
            step = step._replace(end=step.end[rows], stages=[stage[rows] for stage in step.stages])
        if len(accepted.owners):
            self._outputs.append(stepper.outputs(accepted, sources, start, step))
            self._places.append(output_places(stepper, accepted))
        self.carry = stepper.commit(accepted, self.carry, step)


def output_places(stepper: Stepper, accepted: Round) -> Indices:
    return accepted.move.members[accepted.owners] * stepper.task.outputs + accepted.columns


def place_outputs(stepper: Stepper, outputs: list[Tensor], places: list[Indices], missing: float = np.nan) -> Tensor:
    task = stepper.task
    count = (task.members or 1) * task.outputs
    if not stepper.many and sum(map(len, places)) == count:
        return torch.cat(outputs).view(task.output_shape)
    ys = task.y0.new_full((count, task.size), missing)
    if outputs:
        ys = ys.index_copy(0, stepper.index(np.concatenate(places)), torch.cat(outputs))
    return ys.view(task.output_shape)
