"""The entry point."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import SolveError, warn
from .._inputs import Batched, Dose, to_tensor
from .._methods.control import Progress, Status
from .._recording.field import needed_flags, refuse_cuts
from .._task import Task
from . import routing
from .clock import Timeline, read_timeline
from .doses import as_doses
from .events import build_events
from .failure import explain
from .jumps import warn_of_missed_jumps
from .options import Options, check_options, check_tolerances
from .solution import Solution, Stats
from .state import Builder, Start, flatten, record_field


def solve(
    f: Callable[..., Any],
    y0: Any,
    ts: Any,
    params: Any = None,
    *,
    t0: Any = None,
    method: str = "auto",
    rtol: float | None = None,
    atol: Any = None,
    dt: float | None = None,
    max_dt: float | None = None,
    max_steps: int = 100_000,
    breakpoints: Any = (),
    doses: Sequence[Dose] | Dose = (),
    sensitivity: str = "auto",
    checkpoints: int | None = None,
    engine: str = "auto",
    on_failure: str = "raise",
) -> Solution:
    """Solve dy/dt = f(t, y, params), differentiably.

    Gradients reach `y0`, `ts`, `t0`, the tensors in `params` and the tensors that `f` captures. The state has the
    device and the widest dtype of the floating tensors in `y0` and `params`, else of those that `f` captures, else it
    is float64 on the CPU. Wrap `y0`, `ts`, `t0` or a leaf of `params` in `Batched` to solve an ensemble.

    Args:
        f: Called as `f(t, y, params)`, or `f(t, y)` if `params` is None, with a 0-d tensor `t` and `y` shaped like
            `y0`. It returns a tensor of that shape, or a list of scalars.
        y0: The state at `t0`: a tensor, array, number or list, of any shape.
        ts: The output times, ascending or descending; they may repeat. With `t0`, any order on one side of it.
        params: Any nesting of dicts, lists and tuples. Floats and arrays in it reach `f` as tensors.
        t0: The time of `y0`; by default `ts[0]`.
        method: `"tsit5"`, `"dopri5"`, `"bosh3"` or `"stiff"` with step control; `"euler"`, `"heun"` or `"rk4"` at the
            fixed step `dt`; `"auto"` is Tsit5 until it meets stiffness.
        rtol: The relative tolerance of a step: by default 1e-7 in float64 and 1e-4 in float32.
        atol: The absolute tolerance, as a number or one for each component: by default 1e-9 or 1e-6.
        dt: The fixed step, or an adaptive method's first step.
        max_dt: The longest step.
        max_steps: How many steps, accepted or not, an adaptive method may take for each member.
        breakpoints: Times at which `f` jumps. Those where `f` compares `t` with a constant are found without this.
        doses: A list of `Dose`.
        sensitivity: `"adjoint"` (discrete), `"forward"`, `"backprop"` (the only one with second derivatives),
            `"interpolating"`, `"backsolve"` or `"auto"`.
        checkpoints: Roughly how many states the adjoint may store. It recomputes the others.
        engine: `"native"` (compiled for the CPU), `"torch"` (any device and any `f`) or `"auto"`.
        on_failure: `"raise"`, or `"nan"` to fill `ys` with NaN from the failure on and set `ok` to False.

    Raises:
        SolveError: The solution blows up, `f` returns NaN, or the steps run out.

    Example:
        >>> k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
        >>> ys = odefit.solve(lambda t, y, k: -k * y, [1.0], [0.0, 2.0], k).ys
        >>> round(torch.autograd.grad(ys[-1, 0], k)[0].item(), 4)
        -0.7358
    """
    options = check_options(method, rtol, atol, dt, max_dt, max_steps, sensitivity, checkpoints, engine, on_failure)
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise RuntimeError(
            "solve does not run under torch.func transforms or forward_ad. In place of vmap use odefit.Batched; for "
            "derivatives use torch.autograd.grad or torch.autograd.functional."
        )
    leaves: list[tuple[str, Any]] = []
    build = None if params is None else flatten(params, "params", leaves)
    problem = _Problem(f, y0, ts, t0, leaves, build, breakpoints, as_doses(doses) if doses != () else ())
    solution, error = _solve(problem, options, None)
    if error is not None and options.raises:
        raise error
    return solution


class _Problem(NamedTuple):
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
        named += [
            (f"doses[{i}].{key}", value) for i, dose in enumerate(self.doses) for key, value in vars(dose).items()
        ]
        return {name: len(value) for name, value in named if isinstance(value, Batched)}

    def member(self, i: int, start: Start, timeline: Timeline) -> "_Problem":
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
        return _Problem(self.f, y0, own(self.ts), own(self.t0), leaves, self.build, own(self.breakpoints), doses)


def _count_members(sizes: dict[str, int]) -> int | None:
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"Every Batched argument needs the same number of members, but {found}. Nothing is broadcast.")
    return next(iter(sizes.values()), None)


def _solve(problem: _Problem, options: Options, member: int | None) -> tuple[Solution, SolveError | None]:
    sizes = problem.sizes()
    members = _count_members(sizes)
    timeline = read_timeline(problem.ts, problem.t0)
    start = record_field(problem.f, problem.y0, problem.leaves, problem.build, float(timeline.origin[0, 0]), member)
    field, y0 = start.field, start.y0
    if True in field.batched[field.parameters :]:
        signals = {
            f"a Signal's array {i}": len(x)
            for i, x in enumerate(field.inputs)
            if field.batched[i] and i >= field.parameters
        }
        members = _count_members(sizes | signals)
    tolerances = check_tolerances(options, y0.dtype, field.shape)
    limits = routing.make_limits(options, timeline, tolerances, y0.dtype, field.shape.numel())
    if members is not None and field.tape is None:
        return _solve_singly(problem, options, start, timeline, members)
    events = build_events(start, timeline, problem.breakpoints, problem.doses)
    task = Task(
        events.field, y0, isinstance(problem.y0, Batched), events.clock, timeline.outputs.shape[1], events.table,
        events.jumps, events.infused, members, options.method, tolerances, limits, options.checkpoints,
    )  # fmt: skip
    if torch.is_grad_enabled():
        task.differentiated = task.needs_gradient
        refuse_cuts(field.recorder.cuts, needed_flags(task.differentiated, timeline.needs_gradient))
    plan = routing.choose(task, options)
    outcome, method = routing.run(task, plan)

    at, ys, error = outcome.progress, outcome.ys, None
    ok = at.status == Status.DONE
    if not ok.all():
        failed = int(ok.argmin())
        error = _about_members(explain(task, outcome, failed), failed, ok) if members else explain(task, outcome, 0)
        ys = _with_start(task, timeline, at, ys)
    if ys.requires_grad and (error is None or not options.raises):
        warn_of_missed_jumps(start, task, plan)
    field.recorder.release()
    if timeline.order is not None:
        ys = _in_given_order(ys, timeline, members)
    counts: list[Any] = [at.steps, at.rejected, at.evaluations]
    counts = [torch.from_numpy(x.astype(np.int64)) if members else int(x[0]) for x in counts]
    stats = Stats(counts[0], counts[1], counts[2], plan.engine, method, plan.sensitivity)
    return _solution(problem, timeline, ys, torch.from_numpy(ok if members else ok.reshape(())), stats, error), error


def _solution(
    problem: _Problem, timeline: Timeline, ys: Tensor, ok: Tensor, stats: Stats, error: SolveError | None
) -> Solution:
    ts, device, batched = timeline.ts.tensor, ys.device, isinstance(problem.ts, Batched)
    mask = problem.ts._mask() if batched else None
    mask = torch.ones(ys.shape[: ok.ndim + 1], dtype=torch.bool, device=device) if mask is None else mask.to(device)
    ts = to_tensor(ts if batched else ts[0], "ts", torch.float32 if device.type == "mps" else torch.float64, device)
    return Solution(ts, ys, ok.to(device), str(error or "Reached the last output time."), stats, mask)


def _about_members(error: SolveError, member: int, ok: Any) -> SolveError:
    count = f'{int((~ok).sum())} of {len(ok)} members failed; on_failure="nan" keeps the others'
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
    problem: _Problem, options: Options, start: Start, timeline: Timeline, members: int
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
        *(_solve(problem.member(i, start, timeline), alone, i) for i in range(members)), strict=True
    )
    longest = timeline.outputs.shape[1]
    ys = torch.stack([torch.cat([s.ys, *[s.ys[-1:]] * (longest - len(s.ys))]) for s in solutions])
    ok = torch.tensor([error is None for error in errors])
    error = next((_about_members(error, i, ok) for i, error in enumerate(errors) if error is not None), None)
    counts: dict[str, Any] = {
        name: torch.tensor([getattr(s.stats, name) for s in solutions]) for name in ("steps", "rejected", "f_evals")
    }
    method = "+".join(sorted({s.stats.method for s in solutions}, reverse=True))
    return _solution(problem, timeline, ys, ok, replace(solutions[0].stats, method=method, **counts), error), error
