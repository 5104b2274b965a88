"""Takes the checked arguments of `solve` to its `Solution`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import SolveError, warn
from .._inputs import Batched, Dose
from .._ode.controller import Progress, Status
from .._ode.task import COUNTS, Task
from .._sensitivities.attach import without_autocast
from .._torch_internals import may_autocast
from .._tracing.arguments import Arguments, read_arguments
from .._tracing.rhs import Rhs
from . import running
from .failure import explain
from .jump_warning import warn_of_missed_jumps
from .options import Options
from .prepared import Timing, count_members, entry_for
from .solution import Solution, Stats
from .time_grid import Array, TimeGrid

Solved = tuple[Solution, SolveError | None]


def dispatch(f: Any, y0: Any, params: Any, timing: Timing, options: Options) -> Solved:
    """The solution, and the error that describes its first failure."""
    if not may_autocast():
        return _solve(read_arguments(f, y0, params), timing, options)
    if isinstance(y0, Tensor) and y0.dtype in (torch.float16, torch.bfloat16):
        y0 = y0.float()
    with without_autocast():
        return _solve(read_arguments(f, y0, params), timing, options)


def _solve(arguments: Arguments, timing: Timing, options: Options) -> Solved:
    entry = entry_for(arguments, options)
    grid = entry.grid(timing)
    rhs = entry.front_end.rhs(arguments, grid.start)
    if rhs.trace is None and (members := count_members(rhs, timing)):
        return _solve_singly(rhs, timing, grid, options, members)
    prepared = entry.prepared(rhs, timing, grid, options)
    for warning in (*rhs.warnings, *prepared.warnings):
        warn(warning)
    task, plan = prepared.task_for(rhs), prepared.plan
    members, (outcome, method) = task.members, running.run(task, plan)
    ys, error, ok = outcome.ys, None, [True] * (members or 1)
    if not outcome.complete:
        ok = (outcome.progress.status == Status.DONE).tolist()
        error = explain(task, outcome, ok.index(False))
        error, ys = _about_members(error, ok) if members else error, _with_start(task, grid, outcome.progress, ys)
    if ys.requires_grad and (error is None or not options.raises):
        warn_of_missed_jumps(rhs, task, plan)
    if rhs.trace is None:
        rhs.tracer.release()
    if grid.order is not None:
        ys = _in_given_order(ys, grid, members)
    stats = partial(_stats, outcome.report, members, plan, method)
    return _solution(timing, grid, ys, ok if members else ok[0], stats, error), error


def _stats(report: Array, members: int | None, plan: running.Plan, method: str) -> Stats:
    counts = report[:, COUNTS].T.astype(np.int64)
    steps, rejected, evaluations = torch.from_numpy(counts) if members else counts[:, 0].tolist()
    return Stats(steps, rejected, evaluations, plan.engine, method, plan.sensitivity)


def _solution(
    timing: Timing,
    grid: TimeGrid,
    ys: Tensor,
    ok: bool | list[bool],
    stats: Callable[[], Stats],
    error: SolveError | None,
) -> Solution:
    batched = isinstance(timing.ts, Batched)
    message = "Reached the last output time." if error is None else str(error)
    return Solution(ys, message, stats, ok, grid.ts, batched, timing.ts._mask() if batched else None)


def _about_members(error: SolveError, ok: list[bool]) -> SolveError:
    member, count = ok.index(False), f'{ok.count(False)} of {len(ok)} members failed; on_failure="nan" keeps the others'
    return SolveError(f"Member {member}: {error} ({count}.)", error.reason, error.time)


def _with_start(task: Task, grid: TimeGrid, at: Progress, ys: Tensor) -> Tensor:
    """A member that fails in its first step still has its outputs at t0."""
    lost = (at.outputs[:, None] == 0) & (grid.outputs == 0)
    if not lost.any():
        return ys
    shape, rows = task.model.shape, len(lost)
    start = task.y0.reshape(-1, 1, task.size) + (0 if task.schedule.impulses is None else task.schedule.impulses[:, :1])
    flat = torch.where(torch.from_numpy(lost).to(ys.device)[..., None], start, ys.reshape(rows, -1, shape.numel()))
    return flat.view(ys.shape)


def _in_given_order(ys: Tensor, grid: TimeGrid, members: int | None) -> Tensor:
    places = torch.from_numpy(np.argsort(np.asarray(grid.order), axis=1)).to(ys.device)
    return ys[places[0]] if members is None else ys[torch.arange(members, device=ys.device)[:, None], places]


def _of_member(value: Any, member: int) -> Any:
    if not isinstance(value, Batched):
        return value
    return (value.values if isinstance(value.values, Tensor | list | tuple) else np.asarray(value.values))[member]


def _solve_singly(rhs: Rhs, timing: Timing, grid: TimeGrid, options: Options, members: int) -> Solved:
    """An f without a trace can only be called for one member at a time."""
    reason = f"f uses {rhs.tracer.graph_break}"
    if options.engine == "native":
        raise ValueError(f'engine="native" cannot compile f: {reason}. Rewrite that line, or use engine="torch".')
    if options.engine == "auto":
        warn(
            f"{reason}, so the {members} members are solved one by one, which is slow. Use torch.where in place of "
            '`if`, and keep values as tensors. Or pass engine="torch" to silence this.'
        )

    def solve_member(member: int) -> Solved:
        own = partial(_of_member, member=member)
        doses = [Dose(own(dose.time), own(dose.amount), dose.index, own(dose.duration)) for dose in timing.doses]
        times = Timing(own(timing.ts), own(timing.t0), own(timing.breakpoints), doses)
        return _solve(rhs.arguments.of_member(member), times, options._replace(engine="torch"))

    solutions, errors = zip(*map(solve_member, range(members)), strict=True)
    longest = grid.outputs.shape[1]
    ys = torch.stack([torch.cat([s.ys, *[s.ys[-1:]] * (longest - len(s.ys))]) for s in solutions])
    ok = [error is None for error in errors]
    error = next((_about_members(error, ok) for error in errors if error is not None), None)
    counts: dict[str, Any] = {
        name: torch.tensor([getattr(s.stats, name) for s in solutions], device="cpu")
        for name in ("steps", "rejected", "f_evals")
    }
    method = "+".join(sorted({s.stats.method for s in solutions}, reverse=True))
    stats = partial(solutions[0].stats._replace, method=method, **counts)
    return _solution(timing, grid, ys, ok, stats, error), error
