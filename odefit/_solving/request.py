"""Takes one call of `solve` from its raw arguments to a `Solution`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import SolveError, warn
from .._inputs import Batched, Dose
from .._methods.control import Progress, Status
from .._recording.field import Field, needed_flags, refuse_cuts
from .._recording.tape import T_SLOT, Call, operand_slots, slots_in
from .._sensitivities.attach import without_autocast
from .._task import COUNTS, Task
from . import routing
from .accuracy import check_accuracy
from .clock import Array, Timeline, read_timeline
from .events import build_events
from .failure import explain
from .jumps import warn_of_missed_jumps
from .options import Options
from .solution import Solution, Stats
from .state import Builder, Start, record_field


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

    def member(self, i: int, start: Start, timeline: Timeline) -> "Request":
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


def answer(request: Request, options: Options) -> tuple[Solution, SolveError | None]:
    """The solution, and the error that describes its first failure."""
    if not torch._C._is_any_autocast_enabled():
        return _answer(request, options, None)
    if isinstance(request.y0, Tensor) and request.y0.dtype in (torch.float16, torch.bfloat16):
        request = request._replace(y0=request.y0.float())
    with without_autocast():
        return _answer(request, options, None)


def _answer(request: Request, options: Options, member: int | None) -> tuple[Solution, SolveError | None]:
    sizes = request.sizes()
    members = _count_members(sizes) if sizes else None
    timeline = read_timeline(request.ts, request.t0)
    start = record_field(request.f, request.y0, request.leaves, request.build, timeline.start, member)
    field, y0 = start.field, start.y0
    if True in field.batched[field.parameters :]:
        signals = {
            f"a Signal's array {i}": len(x)
            for i, x in enumerate(field.inputs)
            if field.batched[i] and i >= field.parameters
        }
        members = _count_members(sizes | signals)
    tolerances, limits = check_accuracy(options, y0.dtype, field.shape, timeline)
    if members is not None and field.tape is None:
        return _solve_singly(request, options, start, timeline, members)
    events = build_events(start, timeline, request.breakpoints, request.doses, options.method.adaptive)
    if y0.dtype is torch.float32:
        _check_time_resolution(events.field, timeline)
    task = Task(
        events.field, y0, isinstance(request.y0, Batched), events.clock, timeline.outputs.shape[1], events.table,
        events.jumps, events.infused, members, options.method, tolerances, limits, options.checkpoints,
    )  # fmt: skip
    if torch.is_grad_enabled():
        task.differentiated = task.needs_gradient
        if field.recorder.cuts:
            refuse_cuts(field.recorder.cuts, needed_flags(task.differentiated, timeline.needs_gradient))
    plan = routing.choose(task.field, y0.device, options)
    outcome, method = routing.run(task, plan)

    ys, error, ok = outcome.ys, None, [True] * (members or 1)
    if not outcome.complete:
        ok = (outcome.progress.status == Status.DONE).tolist()
        error = explain(task, outcome, ok.index(False))
        error, ys = _about_members(error, ok) if members else error, _with_start(task, timeline, outcome.progress, ys)
    if ys.requires_grad and (error is None or not options.raises):
        warn_of_missed_jumps(start, task, plan)
    field.recorder.release()
    if timeline.order is not None:
        ys = _in_given_order(ys, timeline, members)
    stats = partial(_stats, outcome.report, members, plan, method)
    return _solution(request, timeline, ys, ok if members else ok[0], stats, error), error


def _stats(report: Array, members: int | None, plan: routing.Plan, method: str) -> Stats:
    counts = report[:, COUNTS].T.astype(np.int64)
    steps, rejected, evaluations = torch.from_numpy(counts) if members else counts[:, 0].tolist()
    return Stats(steps, rejected, evaluations, plan.engine, method, plan.sensitivity)


def _check_time_resolution(field: Field, timeline: Timeline) -> None:
    """f sees t in the state's dtype, and float32 cannot tell the seconds of a Unix time apart."""
    if timeline.farthest <= 1000 * timeline.longest or timeline.longest == 0:
        return
    calls = field.tape.needed_for(slots_in(field.tape.result)) if field.tape else map(Call._make, field.recorder.calls)
    if any(T_SLOT in operand_slots(call) for call in calls):
        warn(
            f"f depends on t, which it sees in float32: near t={timeline.farthest:g} that resolves only "
            f"{timeline.farthest * 2**-23:.2g} of a span of {timeline.longest:g}. Use float64, or start time at zero."
        )


def _solution(
    request: Request,
    timeline: Timeline,
    ys: Tensor,
    ok: bool | list[bool],
    stats: Callable[[], Stats],
    error: SolveError | None,
) -> Solution:
    batched = isinstance(request.ts, Batched)
    message = "Reached the last output time." if error is None else str(error)
    return Solution(ys, message, stats, ok, timeline.ts, batched, request.ts._mask() if batched else None)


def _about_members(error: SolveError, ok: list[bool]) -> SolveError:
    member, count = ok.index(False), f'{ok.count(False)} of {len(ok)} members failed; on_failure="nan" keeps the others'
    return SolveError(f"Member {member}: {error} ({count}.)", error.reason, error.time)


def _with_start(task: Task, timeline: Timeline, at: Progress, ys: Tensor) -> Tensor:
    """A member that fails in its first step still has its outputs at t0."""
    lost = (at.outputs[:, None] == 0) & (timeline.outputs == 0)
    if not lost.any():
        return ys
    shape, rows = task.field.shape, len(lost)
    start = task.y0.reshape(-1, 1, task.size) + (0 if task.jumps is None else task.jumps[:, :1])
    flat = torch.where(torch.from_numpy(lost).to(ys.device)[..., None], start, ys.reshape(rows, -1, shape.numel()))
    return flat.view(ys.shape)


def _in_given_order(ys: Tensor, timeline: Timeline, members: int | None) -> Tensor:
    places = torch.from_numpy(np.argsort(np.asarray(timeline.order), axis=1)).to(ys.device)
    return ys[places[0]] if members is None else ys[torch.arange(members, device=ys.device)[:, None], places]


def _solve_singly(
    request: Request, options: Options, start: Start, timeline: Timeline, members: int
) -> tuple[Solution, SolveError | None]:
    """An f without a tape can only be called for one member at a time."""
    obstacle = f"f uses {start.field.obstacle}"
    if options.engine == "native":
        raise ValueError(f'engine="native" cannot compile f: {obstacle}. Rewrite that line, or use engine="torch".')
    if options.engine == "auto":
        warn(
            f"{obstacle}, so the {members} members are solved one by one, which is slow. Use torch.where in place of "
            '`if`, and keep values as tensors. Or pass engine="torch" to silence this.'
        )
    alone = options._replace(engine="torch")
    solutions, errors = zip(
        *(_answer(request.member(i, start, timeline), alone, i) for i in range(members)), strict=True
    )
    longest = timeline.outputs.shape[1]
    ys = torch.stack([torch.cat([s.ys, *[s.ys[-1:]] * (longest - len(s.ys))]) for s in solutions])
    ok = [error is None for error in errors]
    error = next((_about_members(error, ok) for error in errors if error is not None), None)
    counts: dict[str, Any] = {
        name: torch.tensor([getattr(s.stats, name) for s in solutions], device="cpu")
        for name in ("steps", "rejected", "f_evals")
    }
    method = "+".join(sorted({s.stats.method for s in solutions}, reverse=True))
    stats = partial(solutions[0].stats._replace, method=method, **counts)
    return _solution(request, timeline, ys, ok, stats, error), error
