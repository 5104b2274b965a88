"""Takes a request to its `Solution`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import SolveError, warn
from .._inputs import Batched
from .._ode.controller import Progress, Status
from .._ode.task import COUNTS, Task
from .._sensitivities.attach import without_autocast
from . import encore, routing, running
from .failure import explain
from .jump_warning import warn_of_missed_jumps
from .options import Options
from .request import Prepared, Request, Singly, prepare
from .solution import Solution, Stats
from .state import Start
from .time_grid import Array, TimeGrid

Answer = tuple[Solution, SolveError | None]


def answer(request: Request, options: Options) -> Answer:
    """The solution, and the error that describes its first failure."""
    if not torch._C._is_any_autocast_enabled():
        return _answer(request, options, None)
    if isinstance(request.y0, Tensor) and request.y0.dtype in (torch.float16, torch.bfloat16):
        request = request._replace(y0=request.y0.float())
    with without_autocast():
        return _answer(request, options, None)


def _answer(request: Request, options: Options, member: int | None) -> Answer:
    key = encore.key_of(request, options) if member is None else None
    if repeated := encore.repeat(key, request, options):
        return _run(request, options, repeated)
    prepared = prepare(request, options, member)
    if isinstance(prepared, Singly):
        return _solve_singly(request, options, *prepared)
    encore.keep(key, prepared)
    return _run(request, options, prepared)


def _run(request: Request, options: Options, prepared: Prepared) -> Answer:
    start, grid, task, plan, doubts = prepared
    for doubt in doubts:
        warn(doubt)
    if task.differentiated and not task.model.opaque and plan.sensitivity != "backprop":
        routing.copy_constants(task.model.inputs)
    members, (outcome, method) = task.members, running.run(task, plan)
    ys, error, ok = outcome.ys, None, [True] * (members or 1)
    if not outcome.complete:
        ok = (outcome.progress.status == Status.DONE).tolist()
        error = explain(task, outcome, ok.index(False))
        error, ys = _about_members(error, ok) if members else error, _with_start(task, grid, outcome.progress, ys)
    if ys.requires_grad and (error is None or not options.raises):
        warn_of_missed_jumps(start, task, plan)
    start.field.recorder.release()
    if grid.order is not None:
        ys = _in_given_order(ys, grid, members)
    stats = partial(_stats, outcome.report, members, plan, method)
    return _solution(request, grid, ys, ok if members else ok[0], stats, error), error


def _stats(report: Array, members: int | None, plan: running.Plan, method: str) -> Stats:
    counts = report[:, COUNTS].T.astype(np.int64)
    steps, rejected, evaluations = torch.from_numpy(counts) if members else counts[:, 0].tolist()
    return Stats(steps, rejected, evaluations, plan.engine, method, plan.sensitivity)


def _solution(
    request: Request,
    grid: TimeGrid,
    ys: Tensor,
    ok: bool | list[bool],
    stats: Callable[[], Stats],
    error: SolveError | None,
) -> Solution:
    batched = isinstance(request.ts, Batched)
    message = "Reached the last output time." if error is None else str(error)
    return Solution(ys, message, stats, ok, grid.ts, batched, request.ts._mask() if batched else None)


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


def _solve_singly(request: Request, options: Options, start: Start, grid: TimeGrid, members: int) -> Answer:
    obstacle = f"f uses {start.field.obstacle}"
    if options.engine == "native":
        raise ValueError(f'engine="native" cannot compile f: {obstacle}. Rewrite that line, or use engine="torch".')
    if options.engine == "auto":
        warn(
            f"{obstacle}, so the {members} members are solved one by one, which is slow. Use torch.where in place of "
            '`if`, and keep values as tensors. Or pass engine="torch" to silence this.'
        )
    alone = options._replace(engine="torch")
    solutions, errors = zip(*(_answer(request.member(i, start, grid), alone, i) for i in range(members)), strict=True)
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
    return _solution(request, grid, ys, ok, stats, error), error
