"""One call of `solve`, and the checks and choices that turn it into a task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._inputs import Batched, Dose
from .._ode.task import Task
from .._tracing.field import Field, needed_flags, refuse_cuts
from .._tracing.model import TracedModel
from .._tracing.trace import T_SLOT, Call, operand_slots, slots_in
from . import routing
from .accuracy import check_accuracy
from .event_memory import events_for
from .options import Options
from .running import Plan
from .state import Builder, Start, record_field
from .time_grid import TimeGrid, read_time_grid


class Request(NamedTuple):
    f: Any
    y0: Any
    ts: Any
    t0: Any
    leaves: list[tuple[str, Any]]
    build: Builder | None
    breakpoints: Any
    doses: Sequence[Dose]

    def sizes(self) -> dict[str, int]:
        """The number of members in each `Batched` argument."""
        named = [("y0", self.y0), ("ts", self.ts), ("t0", self.t0), ("breakpoints", self.breakpoints), *self.leaves]
        for i, dose in enumerate(self.doses):
            named += [(f"doses[{i}].{key}", value) for key, value in vars(dose).items()]
        return {name: len(value) for name, value in named if isinstance(value, Batched)}

    def member(self, i: int, start: Start, grid: TimeGrid) -> "Request":
        def own(value: Any) -> Any:
            if not isinstance(value, Batched):
                return value
            return value.values[i] if isinstance(value.values, Tensor | list | tuple) else np.asarray(value.values)[i]

        field = start.field
        leaves = [
            (name, x[i] if b else x) for (name, _), x, b in zip(self.leaves, field.inputs, field.batched, strict=False)
        ]
        y0 = start.y0[i] if isinstance(self.y0, Batched) else start.y0
        doses = [Dose(own(dose.time), own(dose.amount), dose.index, own(dose.duration)) for dose in self.doses]
        return Request(self.f, y0, own(self.ts), own(self.t0), leaves, self.build, own(self.breakpoints), doses)


def _count_members(sizes: dict[str, int]) -> int | None:
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"Every Batched argument needs the same number of members, but {found}. Nothing is broadcast.")
    return next(iter(sizes.values()), None)


class Prepared(NamedTuple):
    start: Start
    grid: TimeGrid
    task: Task
    plan: Plan
    doubts: list[str]  # to warn of


class Singly(NamedTuple):
    """An ensemble whose f has no trace, and can only be called for one member at a time."""

    start: Start
    grid: TimeGrid
    members: int


def prepare(request: Request, options: Options, member: int | None) -> Prepared | Singly:
    """`member` narrows the `Batched` signals that f reads to one member."""
    sizes = request.sizes()
    members = _count_members(sizes)
    grid = read_time_grid(request.ts, request.t0)
    start = record_field(request.f, request.y0, request.leaves, request.build, grid.start, member)
    field, y0 = start.field, start.y0
    if True in field.batched[field.parameters :]:
        signals = {
            f"a Signal's array {i}": len(x)
            for i, x in enumerate(field.inputs)
            if field.batched[i] and i >= field.parameters
        }
        members = _count_members(sizes | signals)
    tolerances, limits, doubts = check_accuracy(options, y0.dtype, field.shape, grid.longest, grid.resolution)
    if members is not None and field.trace is None:
        return Singly(start, grid, members)
    events = events_for(start, grid, request.breakpoints, request.doses, options)
    doubts = doubts + events.warnings
    if y0.dtype is torch.float32:
        doubts = doubts + _check_time_resolution(events.field, grid)
    task = Task(
        TracedModel(events.field), y0, isinstance(request.y0, Batched), events.schedule, members, options.method,
        tolerances, limits, options.checkpoints,
    )  # fmt: skip
    if torch.is_grad_enabled():
        task.differentiated = task.needs_gradient
        refuse_cuts(field.recorder.cuts, needed_flags(task.differentiated, grid.needs_gradient))
    return Prepared(start, grid, task, routing.choose(task, events.field, options), doubts)


def _check_time_resolution(field: Field, grid: TimeGrid) -> list[str]:
    """f sees t in the state's dtype, and float32 cannot tell the seconds of a Unix time apart."""
    if grid.farthest <= 1000 * grid.longest or grid.longest == 0:
        return []
    calls = (
        field.trace.needed_for(slots_in(field.trace.result)) if field.trace else map(Call._make, field.recorder.calls)
    )
    if not any(T_SLOT in operand_slots(call) for call in calls):
        return []
    return [
        f"f depends on t, which it sees in float32: near t={grid.farthest:g} that resolves only "
        f"{grid.farthest * 2**-23:.2g} of a span of {grid.longest:g}. Use float64, or start time at zero."
    ]
