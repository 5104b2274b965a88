"""One round of steps as a differentiable function of the carried state and the task's tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._ode.steps import Step, take_step
from .._randomness import RandomState
from .._task import DIRECTION, END, FIRST_KNOT, ORIGIN, Task
from .evaluation import Evaluator, changed
from .scalars import PerMember, Scalars
from .system import System

Indices = NDArray[np.int64]
Sources = Sequence[Any]  # `Task.tensors`, or stand-ins for them

_NO_INDICES = np.zeros(0, dtype=np.int64)


class Carry(NamedTuple):
    """What the running members take from one step to the next."""

    y: Tensor
    slope: Tensor  # f there, for methods that reuse it


class Move(NamedTuple):
    """The host's plan for one round, with an entry for each member that steps.

    `Stepper.start` also takes arrays of one for a single system.
    """

    members: PerMember
    start: PerMember
    stop: PerMember
    segment: PerMember
    entering: PerMember  # whether the step is the first of its segment
    landing: PerMember  # whether it is the last

    def only(self, rows: Indices) -> "Move":
        return Move._make(array[rows] for array in self)


class Round(NamedTuple):
    """The accepted part of a move: all that is needed to repeat it."""

    move: Move
    random: RandomState | None
    used: frozenset[int]  # see `Evaluator.used`
    columns: Indices = _NO_INDICES  # the outputs that it passes
    # Only for an ensemble:
    owners: Indices = _NO_INDICES  # for each of those outputs, which of the move's members it belongs to
    rows: Indices | None = None  # where the move's members are in the carry; None for all
    running: Indices | None = None  # the rows of the carry that go on afterwards; None for all

    @property
    def has_steps(self) -> bool:
        """False if members only leave."""
        return self.rows is None or len(self.rows) > 0


class Times(NamedTuple):
    """A step's place in time for each member: host numbers, or tensors if the clock needs a gradient."""

    direction: Any
    start: Any
    stop: Any

    def only(self, rows: Indices) -> "Times":
        return Times._make(array[rows] for array in self)


class Start(NamedTuple):
    system: System
    t: Any
    h: Any
    y: Tensor  # after any jump
    times: Times


def _as_tensor(values: PerMember) -> Tensor:
    return torch.from_numpy(np.asarray(values))


class Stepper:
    def __init__(self, task: Task, evaluator: Evaluator) -> None:
        self.task, self.evaluator, self.method = task, evaluator, task.method
        self.many = task.members is not None
        self.xp: Any = np if self.many else Scalars
        self.clock = task.clock.detach().numpy()
        self.first_output = self.clock.shape[1] - task.outputs
        self._ends = np.sort(self.clock[:, [ORIGIN, END]], axis=1)

    def index(self, rows: NDArray[Any]) -> Tensor:
        return torch.from_numpy(rows).to(self.task.y0.device)

    def clock_rows(self, members: PerMember) -> PerMember:
        return members if len(self.clock) > 1 else 0 * members

    def scalar(self, values: PerMember) -> Any:
        """A number for each member, as a scalar of `System`."""
        if isinstance(values, Tensor):
            return values[:, None] if self.many else values
        return torch.from_numpy(values)[:, None] if self.many else values.item()

    def choose(self, mask: PerMember, yes: Tensor, no: Tensor) -> Tensor:
        if self.xp.all(mask):
            return yes
        return torch.where(self.index(mask)[:, None], yes, no) if self.xp.any(mask) else no

    def first_carry(self, y0: Tensor) -> Carry:
        task, y = self.task, y0
        if task.members is not None:
            y = y.reshape(-1, task.size).expand(task.members, -1)
        y = (y if self.many or y.ndim == 1 else y.reshape(-1)).contiguous()
        return Carry(y, y.new_zeros(()).expand_as(y))

    def _segment_row(self, table: Tensor, move: Move) -> Tensor:
        if not self.many:
            return table[0, move.segment.item()]
        return table[self.index(move.members * (len(table) > 1)), self.index(move.segment)]

    def jump(self, y: Tensor, row: Tensor) -> Tensor:
        return y + row

    def _system(self, move: Move, table: Tensor | None, inputs: Sequence[Tensor]) -> System:
        batched = self.task.field.batched
        if self.many and any(batched) and len(move.members) != self.task.members:
            members = self.index(move.members)
            inputs = [x[members] if varies else x for x, varies in zip(inputs, batched, strict=True)]
        earliest, latest = map(self.scalar, self._ends[self.clock_rows(move.members)].T)
        row = None if table is None else self._segment_row(table, move)
        return System(self.evaluator, inputs, batched, row, (earliest, latest))

    def start(self, move: Move, sources: Sources, y: Tensor, system: System | None = None) -> Start:
        """Where the move begins. `system` may be that of an earlier move of the same members in the same segments."""
        _, clock, table, jumps, *inputs = sources
        if jumps is not None and self.xp.any(move.entering):
            y = self.choose(move.entering, self.jump(y, self._segment_row(jumps, move)), y)
        rows = self.clock_rows(move.members)
        origin, times = self.clock[rows, ORIGIN], Times(self.clock[rows, DIRECTION], move.start, move.stop)
        if clock.requires_grad and torch.is_grad_enabled():  # a step's end moves only if it is a knot
            ends = [
                clock[rows, FIRST_KNOT + move.segment + i].where(_as_tensor(on_knot), _as_tensor(time))
                for i, (on_knot, time) in enumerate([(move.entering, move.start), (move.landing, move.stop)])
            ]
            origin, times = clock[rows, ORIGIN], Times(_as_tensor(times.direction), *ends)
        t, h = origin + times.direction * times.start, times.direction * (times.stop - times.start)
        return Start(system or self._system(move, table, inputs), self.scalar(t), self.scalar(h), y, times)

    def step(self, move: Move, start: Start, slope: Tensor) -> Step:
        if not self.method.reuses_slope:
            return take_step(self.method, start.system, start.t, start.h, start.y)
        if self.xp.any(move.entering):
            slope = self.choose(move.entering, start.system(start.t, start.y), slope)
        return take_step(self.method, start.system, start.t, start.h, start.y, slope)

    def commit(self, accepted: Round, carry: Carry, step: Step) -> Carry:
        """The carry after a round, with the rows of members that have ended still in it."""
        new = Carry(step.end, step.stages[-1] if self.method.reuses_slope else carry.slope)
        if accepted.rows is None:
            return new
        rows = self.index(accepted.rows)
        return Carry._make(
            old if part is old else old.index_copy(0, rows, part) for old, part in zip(carry, new, strict=True)
        )

    def take(self, carry: Carry, rows: Indices | None) -> Carry:
        return carry if rows is None else Carry._make(part[self.index(rows)] for part in carry)

    def repeat(self, accepted: Round, sources: Sources, carry: Carry) -> tuple[Start, Step]:
        """The steps of the accepted members alone."""
        y, slope = self.take(carry, accepted.rows)
        start = self.start(accepted.move, sources, y)
        return start, self.step(accepted.move, start, slope)

    def redo(self, accepted: Round, sources: Sources, carry: Carry) -> tuple[Carry, tuple[Start, Step] | None]:
        """Do a round of a finished solve again: the next round's carry, and the steps if there were any."""
        taken = None
        if accepted.has_steps:
            with self.evaluator.again(accepted.random):
                self.evaluator.used()
                taken = self.repeat(accepted, sources, carry)
            if self.evaluator.used() != accepted.used:
                raise changed("used other tensors")
            carry = self.commit(accepted, carry, taken[1])
        return self.take(carry, accepted.running), taken
