"""A checked initial value problem, in the form that both engines take, and what they hand back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ._ode.controller import Limits, Progress, Status
from ._ode.tableaus import Method
from ._tracing.field import Field

# Columns of the clock. After these come the knots from 0 to the horizon, then the sorted output times.
# Knots and outputs are distances from the origin, t0.
# END is the last output time itself, past which rounding must not carry f.
ORIGIN, DIRECTION, END, LAST_SEGMENT, FIRST_KNOT = range(5)
# Columns of the event table: the times between which f is evaluated, and the segment's own number. After these come
# the coefficients of signals, then the infusion rates, if there are any.
EARLIEST, LATEST, POSITION = range(3)
FIRST_INPUT = 4  # the position of the field's first input in `Task.tensors`
# The columns of a report that count accepted steps, rejected steps and evaluations.
COUNTS = slice(Progress._fields.index("steps"), Progress._fields.index("evaluations") + 1)
# The memory that stored steps may take before an adjoint turns to checkpoints by itself.
STORAGE_BYTES = 256 * 2**20


@dataclass(frozen=True, eq=False)
class Tolerances:
    rtol: float
    atol: NDArray[np.float64]  # one number, or one for each component of the flat state

    @cached_property
    def floor(self) -> NDArray[np.float64]:
        """The size below which a component counts as zero."""
        return np.minimum(self.atol / (self.rtol + 1e-30), 1.0) + 1e-30


@dataclass(slots=True)
class Task:
    """`y0`, `clock`, `table` and `jumps` each hold one row, or one for each member."""

    field: Field
    y0: Tensor  # the state's shape, after a first axis of members if `y0_batched`
    y0_batched: bool
    clock: Tensor  # (rows, columns), float64, on the CPU
    outputs: int
    table: Tensor | None  # (rows, segments, columns)
    jumps: Tensor | None  # (rows, segments, state size): what is added to the state as each segment begins
    infused: bool  # whether the table ends with infusion rates
    members: int | None
    method: Method
    tolerances: Tolerances
    limits: Limits
    checkpoints: int | None = None
    differentiated: bool = False  # whether a gradient may be asked for

    @property
    def size(self) -> int:
        return self.field.shape.numel()

    @property
    def tensors(self) -> list[Tensor | None]:
        """Everything that a gradient can reach, in the order of a run's derivatives."""
        return [self.y0, self.clock, self.table, self.jumps, *self.field.inputs]

    @property
    def batched(self) -> list[bool]:
        """Which of `tensors` have a first axis of members."""
        rows = [x is not None and len(x) > 1 for x in (self.clock, self.table, self.jumps)]
        return [self.y0_batched, *rows, *self.field.batched]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*(() if self.members is None else (self.members,)), self.outputs, *self.field.shape)

    @property
    def needs_gradient(self) -> bool:
        return any(x.requires_grad for x in self.tensors if x is not None)

    @property
    def shadowed(self) -> bool:
        return self.differentiated and self.method.adaptive

    @property
    def reseeds(self) -> bool:
        """Whether the shadow starts afresh in every segment, because a gradient may enter at any knot."""
        return any(x is not None and x.requires_grad for x in (self.table, self.jumps))

    def select(self, members: Tensor) -> "Task":
        """The same task for some of the members."""
        y0, clock, table, jumps = (
            x[members.to(x.device)] if x is not None and varies else x
            for x, varies in zip(self.tensors[:FIRST_INPUT], self.batched, strict=False)
        )
        parts: dict[str, Any] = {"y0": y0, "clock": clock, "table": table, "jumps": jumps}
        return replace(self, field=self.field.select(members), members=len(members), **parts)


class Outcome(NamedTuple):
    ys: Tensor  # NaN from a member's failure on
    report: NDArray[np.float64]  # each member's last `Progress`, as a row
    ends: Any  # (members, state size): the last accepted states, as a tensor or an array
    complete: bool  # whether every member reached its end

    @property
    def progress(self) -> Progress:
        return Progress._make(self.report.T)

    def having(self, status: Status) -> list[int]:
        """The members that ended with a status."""
        return [member for member, found in enumerate(self.report[:, 0].tolist()) if found == status]


class Derivatives(Protocol):
    """The derivatives of a finished solve."""

    def vjp(self, cotangent: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """The gradient of the sum of `ys * cotangent` for each needed one of `task.tensors`."""

    def jvp(self, directions: Sequence[Sequence[Tensor | None]], needs: Sequence[bool]) -> list[Tensor]:
        """The change of `ys` in each direction, given as tangents of the needed `task.tensors` (None for zero)."""


class Run(Derivatives, Protocol):
    """One solve by an engine. Its derivatives are those of the accepted steps, with step control held fixed."""

    task: Task

    def forward(self, keep: bool) -> Outcome:
        """Solve. With `keep`, store what the derivatives need."""
