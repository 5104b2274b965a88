"""One round of steps as a differentiable function of the carried state and the task's tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._methods.steps import Step, mean_slope, take_step
from .._randomness import RandomState
from .._task import DIRECTION, END, FIRST_KNOT, ORIGIN, Task
from .evaluation import Evaluator
from .system import System, moved

Indices = NDArray[np.int64]
Sources = Sequence[Any]  # `Task.tensors`, or stand-ins for them


class Carry(NamedTuple):
    """What the running members take from one step to the next."""

    y: Tensor
    slope: Tensor  # f there, for methods that reuse it


class Move(NamedTuple):
    """The host's plan for one round. Each array has an entry for each member that steps."""

    members: Indices
    start: NDArray[np.float64]
    stop: NDArray[np.float64]
    segment: Indices
    entering: NDArray[np.bool_]
    landing: NDArray[np.bool_]

    def only(self, rows: Indices) -> "Move":
        return Move._make(array[rows] for array in self)


class Round(NamedTuple):
    """The accepted part of a move: all that is needed to repeat it."""

    move: Move
    rows: Indices | None  # where its members are in the carry; None for all
    owners: Indices  # for each output that it passes, which of the move's members it belongs to
    columns: Indices  # and which output it is
    running: Indices | None  # the rows of the carry that go on afterwards; None for all
    random: RandomState | None
    used: frozenset[int]


class Start(NamedTuple):
    system: System
    t: Any
    h: Any
    y: Tensor  # after any jump
    times: tuple[Any, Any, Any]  # direction, start and stop


class Stepper:
    def __init__(self, task: Task, evaluator: Evaluator) -> None:
        self.task, self.evaluator, self.method = task, evaluator, task.method
        self.many = task.members is not None
        self.clock = task.clock.detach().numpy()
        self.first_output = self.clock.shape[1] - task.outputs
        self._ends = np.sort(self.clock[:, [ORIGIN, END]], axis=1)
        self._weights = np.array([self.method.b, *self.method.bends])

    def index(self, rows: NDArray[Any]) -> Tensor:
        return torch.from_numpy(rows).to(self.task.y0.device)

    def clock_rows(self, members: Indices) -> Indices:
        return members if len(self.clock) > 1 else np.zeros_like(members)

    def scalar(self, values: Any) -> Any:
        """Host numbers, one for each member, as a scalar of `System`."""
        if isinstance(values, Tensor):
            return values[:, None] if self.many else values[0]
        return torch.from_numpy(values)[:, None] if self.many else float(values[0])

    def choose(self, mask: NDArray[np.bool_], yes: Tensor, no: Tensor) -> Tensor:
        return yes if mask.all() else torch.where(self.index(mask)[:, None], yes, no) if mask.any() else no

    def first_carry(self, sources: Sources) -> Carry:
        task, y = self.task, sources[0]
        if task.members is not None:
            y = y.reshape(-1, task.size).expand(task.members, -1)
        y = (y if self.many or y.ndim == 1 else y.reshape(-1)).contiguous()
        return Carry(y, y.new_zeros(()).expand_as(y))

    def _segment_row(self, table: Tensor, move: Move) -> Tensor:
        if not self.many:
            return table[0, int(move.segment[0])]
        return table[self.index(move.members * (len(table) > 1)), self.index(move.segment)]

    def jump(self, y: Tensor, row: Tensor) -> Tensor:
        return y + row

    def start(self, move: Move, sources: Sources, y: Tensor) -> Start:
        _, clock, table, jumps, *inputs = sources
        batched, rows = self.task.field.batched, self.clock_rows(move.members)
        if self.many and any(batched) and len(move.members) != self.task.members:
            members = self.index(move.members)
            inputs = [x[members] if varies else x for x, varies in zip(inputs, batched, strict=True)]
        row, limits = None if table is None else self._segment_row(table, move), self._ends[rows]
        system = System(self.evaluator, inputs, batched, row, (self.scalar(limits[:, 0]), self.scalar(limits[:, 1])))
        if jumps is not None and move.entering.any():
            y = self.choose(move.entering, self.jump(y, self._segment_row(jumps, move)), y)
        times: Any = self.clock[rows, ORIGIN], self.clock[rows, DIRECTION], move.start, move.stop
        if clock.requires_grad and torch.is_grad_enabled():  # a step's end moves only if it is a knot
            ends = [
                clock[rows, FIRST_KNOT + move.segment + i].where(torch.from_numpy(on_knot), torch.from_numpy(time))
                for i, (on_knot, time) in enumerate([(move.entering, move.start), (move.landing, move.stop)])
            ]
            times = clock[rows, ORIGIN], torch.from_numpy(times[1]), *ends
        origin, direction, begin, end = times
        return Start(
            system, self.scalar(origin + direction * begin), self.scalar(direction * (end - begin)), y, times[1:]
        )

    def step(self, move: Move, start: Start, slope: Tensor) -> Step:
        if self.method.reuses_slope and move.entering.any():
            slope = self.choose(move.entering, start.system(start.t, start.y), slope)
        return take_step(
            self.method, start.system, start.t, start.h, start.y, slope if self.method.reuses_slope else None
        )

    def outputs(self, accepted: Round, sources: Sources, start: Start, step: Step) -> Tensor:
        """The dense output at the round's output times, of shape `(outputs, size)`."""
        owners = accepted.owners
        direction, begin, end = (x[owners][:, None] for x in start.times)
        timed = isinstance(begin, Tensor)
        place = self.clock_rows(accepted.move.members[owners]), self.first_output + accepted.columns
        elapsed = (sources[1] if timed else self.clock)[place][:, None] - begin
        chord, *bends = torch.from_numpy(self._weights) if timed else self._weights
        weights = direction * elapsed * mean_slope(elapsed / (end - begin + (end <= begin)), chord, bends)
        weights = moved(weights if timed else torch.from_numpy(weights), start.y)
        stages = torch.stack(step.stages, dim=-2)
        if not self.many:
            return torch.addmm(start.y, weights, stages)
        rows = self.index(owners)
        return torch.add(start.y[rows], (weights[:, :, None] * stages[rows]).sum(1))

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
        y, slope = self.take(carry, accepted.rows)
        start = self.start(accepted.move, sources, y)
        return start, self.step(accepted.move, start, slope)
