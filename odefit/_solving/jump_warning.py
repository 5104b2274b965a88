"""Warns when a gradient misses a jump term.

Where f jumps at a time that moves with the parameters, the true gradient has a term for that movement. It is included
for a comparison of `t` itself. For a switch on the state, or a periodic one, it is not. Most such switches are harmless
(f is continuous across them, or the solution never gets there), so this looks along the solution for an actual jump.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._eager.run import EagerRun
from .._errors import warn
from .._ode.task import Task
from .._tracing.indicators import jump_indicators, sides_of
from .._tracing.operations import describe
from .._tracing.rhs import Rhs
from .._tracing.switches import find_switches
from .._tracing.trace import (
    DYNAMIC,
    GRADIENT,
    STATE,
    T_SLOT,
    Y_SLOT,
    Call,
    Site,
    Trace,
    assemble,
    fill,
    kept_on_trace,
    operand_slots,
)
from . import running

_POINTS, _MEMBERS, _CROSSINGS, _BISECTIONS = 1024, 128, 3, 14
_MOST_ELEMENTS = 2**22

# From a point (t, y): numbers that change just when a switch does, and f.
Probe = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass
class _Verdict:
    solves: int = 0
    site: Site | None = None


@lru_cache(maxsize=256)
def _verdict(key: Any) -> _Verdict:
    return _Verdict()


def _is_switch(trace: Trace, call: Call) -> bool:
    if describe(call.function).name != "abs":
        return bool(jump_indicators(trace, call))
    # v / |v| is a sign.
    return any(describe(other.function).name == "div" and other.args[1:] == call.outputs for other in trace.calls)


@kept_on_trace
def _unknown_switches(trace: Trace) -> list[int]:
    """The positions of the calls that jump at times which the solver does not know."""
    known = find_switches(trace)
    landed = {c.position for c in known.crossings} | {s.position for s in known.signals}
    varying = [
        i for i, call in enumerate(trace.calls) if call.outputs and trace.slots[call.outputs[0]].depends & DYNAMIC
    ]
    return [i for i in varying if i not in landed and _is_switch(trace, trace.calls[i])]


def _moving_switches(rhs: Rhs, trace: Trace) -> list[int]:
    """Those among them whose times the parameters may move."""
    unknown, depends = _unknown_switches(trace), rhs.tracer.depends
    return [i for i in unknown if any(depends[x] & (STATE | GRADIENT) for x in operand_slots(trace.calls[i]))]


def may_miss_jumps(rhs: Rhs) -> bool:
    return bool(_moving_switches(rhs, rhs.trace or rhs.tracer.to_trace()))


def warn_of_missed_jumps(rhs: Rhs, task: Task, plan: running.Plan) -> None:
    positions = _moving_switches(rhs, rhs.trace or rhs.tracer.to_trace())
    # The search costs milliseconds, so in a fit it runs on the first few solves and then ever more rarely.
    verdict = _verdict(
        (rhs.arguments.function.code, rhs.trace, tuple(rhs.numbers), task.output_shape, task.method, plan)
    )
    verdict.solves += 1
    if verdict.solves <= 4 or verdict.solves & (verdict.solves - 1) == 0:
        with torch.no_grad():
            verdict.site = next(_find_jumps(rhs, task, plan, positions), None)
    if verdict.site is not None:
        warn(
            f"f jumps where the solution crosses a switch ({verdict.site}), so the gradient "
            "misses the jump term from that crossing moving with the parameters. Smooth the switch, as in "
            "torch.sigmoid((y - threshold) / width), or write it as a comparison of t itself."
        )


def _paths(task: Task, plan: running.Plan) -> Iterator[tuple[int, Tensor]]:
    """Solve some members again, for rows (t, y) at irregular times that no period of f can hide between."""
    members = torch.linspace(0, (task.members or 1) - 1, min(task.members or 1, _MEMBERS), device="cpu").round().long()
    count = min(_POINTS if not task.model.opaque else _POINTS // 16, _MOST_ELEMENTS // (task.size * len(members)))
    task = task.select(members) if task.members else task
    schedule = task.schedule
    # Things happen soon after a dose, so the times crowd at the start of each segment.
    knots = schedule.breakpoints.detach()
    fractions = torch.linspace(0, 1, max(count // (knots.shape[1] - 1), 2), dtype=torch.float64, device="cpu") ** 2.1
    distances = torch.minimum(knots[:, :-1, None] + knots.diff()[..., None] * fractions, knots[:, 1:, None]).flatten(1)
    task = replace(task, schedule=replace(schedule, outputs=distances), differentiated=False, derived={})
    if task.model.opaque:
        run = EagerRun(task)
        with run.stepper.evaluator.again():
            ys = run.forward(keep=False).ys
    else:
        ys = running.run(task, plan)[0].ys
    times = (schedule.origin[:, None] + schedule.direction[:, None] * distances).expand(len(members), -1)
    paths = torch.cat([times[..., None], ys.reshape(*times.shape, -1).cpu().double()], dim=2)
    for member, path in zip(members.tolist(), paths, strict=True):
        yield member, path[path.isfinite().all(dim=1)]


def _find_jumps(rhs: Rhs, task: Task, plan: running.Plan, positions: list[int]) -> Iterator[Site]:
    budget = 4 * _CROSSINGS * len(positions)
    for member, path in _paths(task, plan):
        if budget <= 0:
            return
        if len(path) < 2 or path[0, 0] == path[-1, 0]:
            continue
        rtol, atol = task.tolerances.rtol, task.tolerances.atol
        least = (torch.from_numpy(atol) + rtol * path[:, 1:].abs().amax(0)) * 100 / (path[-1, 0] - path[0, 0]).abs()
        if rhs.trace is None:
            probes = [(partial(_call, rhs), rhs.tracer.graph_break)]
        else:
            probes = [(partial(_replay, rhs, rhs.trace, member, i), rhs.site(i)) for i in positions]
        for probe, site in probes:
            crossings = _crossings(probe, path, rhs.trace is not None)
            for i in crossings[:_CROSSINGS]:
                budget -= 1
                if site and _is_jump(probe, path[i], path[i + 1], least):
                    yield site


def _crossings(probe: Probe, path: Tensor, at_once: bool) -> list[int]:
    """The points of the path after which a switch changes sides."""
    if at_once:
        return list(torch.vmap(probe)(path)[0].diff(dim=0).any(dim=1).nonzero().flatten().tolist())
    return [i for i, pair in enumerate(pairwise(probe(point)[0] for point in path)) if not torch.equal(*pair)]


def _replay(rhs: Rhs, trace: Trace, member: int, position: int, point: Tensor) -> tuple[Tensor, Tensor]:
    point = point.to(rhs.y0.dtype)
    inputs = [(x[member] if varies else x).cpu() for x, varies in zip(rhs.inputs, rhs.batched, strict=True)]
    y = point[1:].view(rhs.shape)
    given = [*zip(trace.inputs, inputs, strict=True), *zip(trace.numbers, rhs.numbers, strict=True)]
    values = trace.run([*given, (T_SLOT, point[0]), (Y_SLOT, y)], lift=y)
    return sides_of(trace, trace.calls[position], values), assemble(fill(trace.result, values), y).reshape(-1)


def _call(rhs: Rhs, point: Tensor) -> tuple[Tensor, Tensor]:
    """For an f without a trace, whose switches may differ from call to call."""
    y = point[1:].to(rhs.y0.dtype).to(rhs.y0.device).view(rhs.shape)
    rhs = rhs.retrace(float(point[0]), y)
    trace = rhs.tracer.to_trace()
    sides = [sides_of(trace, trace.calls[i], rhs.tracer.values) for i in _moving_switches(rhs, trace)]
    return torch.cat([point[:0], *sides]), assemble(rhs.tracer.returned, y).detach().cpu().reshape(-1)


def _is_jump(probe: Probe, before: Tensor, after: Tensor, least: Tensor) -> bool:
    """Bisect between two sides of a switch. Where f is continuous, its change shrinks with the interval."""
    (side, low), (_, high) = probe(before), probe(after)
    changes = []
    for _ in range(_BISECTIONS):
        middle = (before + after) / 2
        found, slope = probe(middle)
        if torch.equal(found, side):
            before, low = middle, slope
        else:
            after, high = middle, slope
        changes.append((high - low).abs())
    return bool(((changes[-1] > 0.5 * changes[_BISECTIONS // 2]) & (changes[-1] > least)).any())
