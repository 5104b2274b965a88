"""The torch engine's step loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._ode.controller import Progress, Status
from .._ode.steps import Step
from .._ode.task import Outcome
from .outputs import dense_output, output_places, place_outputs
from .scalars import PerMember, rows_of
from .steering import Steering
from .stepper import Carry, Indices, Round, Stepper, StepStart
from .system import TorchSystem

Listener = Callable[[Round, Carry], None]


def integrate(stepper: Stepper, on_round: Listener | None = None) -> Outcome:
    """Solve the stepper's task. `on_round` is told of every round that changes the carry, and of the carry before."""
    with np.errstate(all="ignore"):  # failed trials are NaN
        return (_EnsembleLoop if stepper.ensemble else _SingleLoop)(stepper, on_round).run()


class _Loop(ABC):
    def __init__(self, stepper: Stepper, on_round: Listener | None) -> None:
        self.stepper, self.on_round = stepper, on_round
        self.carry = stepper.first_carry(stepper.task.y0)
        self.steering = Steering(stepper, self.carry.y)
        self.system: TorchSystem | None = None  # kept while the members and their segments stay the same
        self.times = stepper.host_array("outputs")
        self._outputs: list[Tensor] = []
        self._places: list[Indices] = []

    @abstractmethod
    def run(self) -> Outcome: ...

    def attempt(self) -> tuple[PerMember, Round, StepStart, Step]:
        """A trial step of every running member: whether it is accepted, and the round as if all were."""
        stepper, evaluator, plan = self.stepper, self.stepper.evaluator, self.steering.plan()
        random = evaluator.random_state()
        evaluator.used()
        kept = None if stepper.xp.any(plan.entering) else self.system
        start = stepper.start(plan, stepper.task.tensors, self.carry.y, kept)
        step = stepper.step(plan, start, self.carry.dydt)
        self.system, tried = start.system, Round(plan, random, evaluator.used())
        return self.steering.judge(plan, start, step), tried, start, step

    def commit(self, accepted: Round, start: StepStart, step: Step) -> None:
        if len(accepted.columns):
            self._outputs.append(dense_output(self.stepper, accepted, self.stepper.task.schedule.outputs, start, step))
            self._places.append(output_places(self.stepper, accepted))
        self.carry = self.stepper.commit(accepted, self.carry, step)

    def outcome(self, report: NDArray[np.float64], ends: Tensor) -> Outcome:
        ys = place_outputs(self.stepper, self._outputs, self._places)
        return Outcome(ys, report, ends, bool((report[:, 0] == Status.DONE).all()))

    def output_limit(self) -> PerMember:
        """Outputs before this time are due. One at a knot waits for the step that starts there."""
        at = self.steering.at
        return self.stepper.xp.where(at.status == float(Status.DONE), np.inf, at.time)


class _SingleLoop(_Loop):
    def run(self) -> Outcome:
        steering = self.steering
        while steering.at.status == float(Status.RUNNING):
            self._round()
        return self.outcome(np.array([steering.at]), self.carry.y.detach()[None].clone())

    def _round(self) -> None:
        accepted, done, start, step = self.attempt()
        if not accepted:
            return
        at, stop = self.steering.at, self.times[0].searchsorted(self.output_limit())
        if stop > at.outputs:
            done = done._replace(columns=np.arange(int(at.outputs), stop))
            self.steering.at = at._replace(outputs=np.float64(stop))
        if self.on_round:
            self.on_round(done, self.carry)
        self.commit(done, start, step)


class _EnsembleLoop(_Loop):
    """Members that have ended leave the carry, so that they cost nothing more."""

    def run(self) -> Outcome:
        self._ended: list[tuple[Indices, Progress, Tensor]] = []
        while len(self.steering.members):
            self._round()
        members, progress, ends = zip(*self._ended, strict=True)
        order = np.argsort(np.concatenate(members))
        report = np.concatenate([np.stack(at, axis=1) for at in progress])
        return self.outcome(report[order], torch.cat(ends)[self.stepper.index(order)])

    def _round(self) -> None:
        accepted, done, start, step = self.attempt()
        ended = self.steering.at.status != Status.RUNNING
        owners, columns = self._due(accepted)
        done = done._replace(owners=owners, columns=columns, running=np.flatnonzero(~ended) if ended.any() else None)
        if not accepted.all():
            rows = np.flatnonzero(accepted)
            done = done._replace(plan=done.plan.only(rows), rows=rows)
        if self.on_round and (accepted.any() or (ended.any() and not ended.all())):
            self.on_round(done, self.carry)
        if accepted.any():
            self.commit(done, *self._accepted_part(done, start, step))
        if ended.any():
            self._retire(ended)

    def _due(self, accepted: NDArray[np.bool_]) -> tuple[Indices, Indices]:
        """The `owners` and `columns` of the outputs that the accepted steps pass, which then count as written."""
        at, times, limit = self.steering.at, self.times, self.output_limit()
        first = at.outputs.astype(np.int64)
        if len(times) == 1:
            stop: PerMember = np.searchsorted(times[0], limit)
        else:  # bisection in each member's own row
            stop, above = first, np.full_like(first, times.shape[1])
            while (undecided := stop < above).any():
                middle = (stop + above) // 2
                passed = undecided & (times[self.steering.members, np.minimum(middle, times.shape[1] - 1)] < limit)
                stop, above = np.where(passed, middle + 1, stop), np.where(passed, above, middle)
        self.steering.at = at._replace(outputs=np.where(accepted, stop, at.outputs))
        stop, counts = stop[accepted], (stop - first)[accepted]
        owners = np.repeat(np.arange(len(counts)), counts)
        return owners, np.arange(len(owners)) + (stop - np.cumsum(counts))[owners]

    def _accepted_part(self, accepted: Round, start: StepStart, step: Step) -> tuple[StepStart, Step]:
        if accepted.rows is None:
            return start, step
        if step.end.requires_grad:  # a rejected member's NaN must stay out of the graph
            return self.stepper.repeat(accepted, self.stepper.task.tensors, self.carry)
        rows = self.stepper.index(accepted.rows)
        start = start._replace(y=start.y[rows], times=start.times.only(accepted.rows))
        return start, step._replace(end=step.end[rows], stages=[stage[rows] for stage in step.stages])

    def _retire(self, ended: NDArray[np.bool_]) -> None:
        stepper, steering, running = self.stepper, self.steering, np.flatnonzero(~ended)
        ends = self.carry.y.detach()[stepper.index(np.flatnonzero(ended))]
        self._ended.append((steering.members[ended], rows_of(steering.at, ended), ends))
        steering.keep(running)
        self.carry, self.system = stepper.take(self.carry, running), None
