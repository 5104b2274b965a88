"""Gathers breakpoints, doses, signals and f's own switches into knots and the table of segments."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._inputs import Dose, to_tensor
from .._ode.schedule import Schedule
from .._signal import pieces
from .._tracing.field import Field, make_trace
from .._tracing.switches import Sampling, evaluate, find_switches, is_tabled, rewritten
from .._tracing.trace import Trace
from .clock import EPS64, Array, Knots, Timeline, Times, join, make_schedule, place_events, read_rows
from .doses import dose_tables, read_dose
from .scanning import scan
from .state import Start

_CPU = torch.device("cpu")
_MOST_ENTRIES = 2**28
_MOST_RECORDINGS = 200
_MOST_CENTRES = 16  # more are a layer of a network


class Events(NamedTuple):
    field: Field
    schedule: Schedule


class Roots(NamedTuple):
    """Where `offset + slope * t` is zero, with a column for each element."""

    times: Times
    slope: Array
    offset: Array
    shape: tuple[int, ...]
    position: int = -1  # of the call on the trace
    decides: bool = False
    signal: tuple[Sampling, Tensor, Tensor] | None = None  # with its times and values, if the table is to hold it


def _roots(offset: Tensor, slope: Tensor, eps: float, **details: Any) -> Roots:
    offset, slope = torch.broadcast_tensors(offset, slope)
    shape = tuple(offset.shape[1:])
    offset, slope = offset.reshape(len(offset), -1), slope.reshape(len(offset), -1)
    moving = (slope != 0) & offset.isfinite()
    never = torch.where(offset >= 0, -math.inf, math.inf).double()
    times = (-offset.where(moving, 0.0) / slope.where(moving, 1.0)).where(moving, never)
    return Roots(Times.of(times, eps), (slope * moving).detach().numpy(), offset.detach().numpy(), shape, **details)


def _find_roots(field: Field, trace: Trace, timeline: Timeline, adaptive: bool) -> list[Roots]:
    switches = find_switches(trace)
    if not switches:
        return []
    roots = _solve_for_roots(field, trace, timeline, adaptive) if switches.crossings or switches.samplings else []
    if switches.scanned:
        span = (float(extreme(np.append(timeline.origin, timeline.ends))) for extreme in (np.min, np.max))
        times = scan(field, trace, switches, *span)[None]
        roots.append(Roots(Times(times, None, EPS64), np.ones_like(times), -times, times.shape[1:]))
    return roots


def _solve_for_roots(field: Field, trace: Trace, timeline: Timeline, adaptive: bool) -> list[Roots]:
    switches = find_switches(trace)
    chosen = switches.inputs
    tensors = [field.inputs[i] for i in chosen]
    if field.member is not None:  # a Batched signal still holds every member
        shapes = [trace.slots[trace.inputs[i]].shape for i in chosen]
        tensors = [x if x.shape == shape else x[field.member] for x, shape in zip(tensors, shapes, strict=True)]
    tensors = [to_tensor(x, "f", torch.float64 if x.is_floating_point() else x.dtype, _CPU) for x in tensors]
    eps = max([EPS64, *(torch.finfo(x.dtype).eps for i in chosen if (x := field.inputs[i]).is_floating_point())])
    reach = 2.0 ** math.ceil(math.log2(timeline.farthest + 1))

    def one(*given: Tensor) -> list[Tensor]:
        known = dict(zip(chosen, given, strict=True))
        return evaluate(trace, switches, [known.get(i) for i in range(len(trace.inputs))], field.numbers, reach)

    axes = tuple(0 if trace.batched[i] else None for i in chosen)
    results = iter(torch.vmap(one, axes)(*tensors) if 0 in axes else [x[None] for x in one(*tensors)])
    roots = []
    for crossing in switches.crossings:
        offset, slope = next(results), next(results)
        if not crossing.smooth:
            roots.append(_roots(offset, slope, eps, position=crossing.position, decides=crossing.decides))
        elif adaptive and offset[0].numel() <= _MOST_CENTRES:
            roots.append(_roots(offset.detach(), slope.detach(), eps))
    for sampling in switches.samplings:
        times, values, offset, slope = (next(results) for _ in range(4))
        offset, slope = offset.reshape(len(offset), -1, 1), slope.reshape(len(offset), -1, 1)
        signal = (sampling, times, values) if is_tabled(trace, sampling) else None
        roots.append(_roots(offset - times[:, None], slope, eps, position=sampling.position, signal=signal))
    return roots


def _explore(start: Start, timeline: Timeline, adaptive: bool) -> list[Roots]:
    """The switches of an f without a trace. Each branch may hold more, so f is recorded again after each."""
    origin, direction, horizon = (float(x[0, 0]) for x in (timeline.origin, timeline.direction, timeline.horizon))
    found: dict[tuple[bytes, bool], Roots] = {}
    field, visited, waiting = start.field, {0.0}, set[float]()
    eps = torch.finfo(start.y0.dtype).eps
    for _ in range(_MOST_RECORDINGS):
        trace = make_trace(field.recorder, None)
        for roots in _find_roots(replace(field, inputs=field.recorder.inputs), trace, timeline, adaptive):
            key = roots.times.values.tobytes(), roots.times.tracked is None
            found.setdefault(key, roots._replace(decides=False, signal=None))
            if roots.decides:
                after = (roots.times.values.ravel() - origin) * direction + 16 * eps * (abs(origin) + horizon)
                waiting.update(after[(after > 0) & (after < horizon)].tolist())
        if not (waiting := waiting - visited) or any(trace.batched):
            break
        visited.add(distance := min(waiting))
        field = start.record_at(origin + direction * distance, start.y0)
    return list(found.values())


def build_events(start: Start, timeline: Timeline, breakpoints: Any, doses: Sequence[Dose], adaptive: bool) -> Events:
    field, y0 = start.field, start.y0
    roots = _find_roots(field, field.trace, timeline, adaptive) if field.trace else _explore(start, timeline, adaptive)
    declared = [] if type(breakpoints) is tuple and not breakpoints else [read_rows(breakpoints, "breakpoints")]
    if not (roots or declared or doses):
        return Events(field, timeline.plain_schedule)
    if doses and (timeline.direction < 0).any():
        raise ValueError("doses need time to run forward, but ts descends. Put the input into f, or reverse ts.")
    schedules = [read_dose(dose, f"doses[{i}]", field.shape) for i, dose in enumerate(doses)]
    events = [x for schedule in schedules for x in schedule[:2] if x is not None] + declared
    column = sum(event.values.shape[1] for event in events)
    events += [each.times for each in roots]
    rows = max(len(timeline.outputs), *(len(event.values) for event in events), *(len(x.amounts) for x in schedules))
    _check_size(rows, sum(event.values.shape[1] for event in events), 1)
    with np.errstate(invalid="ignore"):  # a switch that never happens is at infinity
        knots = place_events(timeline, events)
    _check_size(rows, knots.segments, field.shape.numel() if doses else 1)

    batched = len(knots.ranks) > 1
    columns = [torch.arange(knots.segments, dtype=torch.float64, device=_CPU).view(1, -1, 1)]
    answers: dict[int, list[Tensor]] = {}  # by position on the trace, the inputs that the rewritten call gains
    for each in roots:
        ranks = knots.ranks[:, column : column + each.slope.shape[1]]
        column += each.slope.shape[1]
        rising = np.broadcast_to(np.sign(each.slope * timeline.direction), ranks.shape)
        if each.decides:
            shift = np.where(rising == 0, np.sign(each.offset), rising * (0.5 - ranks))
            shape = (-1,) * batched + each.shape
            answers[each.position] = [to_tensor(x, "f", y0.dtype, y0.device).view(shape) for x in (rising, shift)]
        elif each.signal:
            ranks = np.where(rising == 0, knots.segments * (each.offset < 0), ranks)
            columns.append(_signal_columns(*each.signal, ranks, rising[:, :1] < 0, knots.segments))
            values = each.signal[2]
            scale = to_tensor(values.detach().abs().max(), "f", y0.dtype, y0.device)
            answers[each.position] = [scale.clone().requires_grad_(values.requires_grad), scale]
    earliest, latest = _windows(timeline, events, knots, torch.finfo(y0.dtype).eps)
    arrays = {"earliest": torch.from_numpy(earliest), "latest": torch.from_numpy(latest)}
    if doses:
        tables = zip(("impulses", "infusions"), dose_tables(schedules, knots, field.shape.numel()), strict=True)
        arrays |= {name: to_tensor(x, "doses", y0.dtype, y0.device) for name, x in tables if x is not None}
    if field.trace and answers:
        rows = max(map(len, columns))
        piecewise = torch.cat([x.expand(rows, -1, -1) for x in columns], dim=2)
        arrays["piecewise"] = to_tensor(piecewise, "f", y0.dtype, y0.device)
        trace = rewritten(field.trace, piecewise.shape[2], batched, 0)
        inputs = [*field.inputs, *(x for position in sorted(answers) for x in answers[position])]
        field = replace(field, trace=trace, inputs=inputs, batched=trace.batched)
    return Events(field, replace(make_schedule(timeline, events, knots), **arrays))


def _check_size(rows: int, events: int, width: int) -> None:
    if rows * events * width > _MOST_ENTRIES:
        raise ValueError(
            f"{events} doses, samples and breakpoints for {rows} member(s) need a table of {rows * events * width} "
            f"numbers, and the limit is {_MOST_ENTRIES}. Solve fewer members, or a shorter time, at once."
        )


def _windows(timeline: Timeline, events: Sequence[Times], knots: Knots, eps: float) -> tuple[Array, Array]:
    """For each segment: the earliest and the latest time that f may see."""
    rows, segments = len(knots.ranks), knots.segments
    row, event = np.nonzero(knots.inside)
    direction = np.broadcast_to(timeline.direction, (rows, 1))
    times = join([each.values for each in events], rows)[row, event] * direction[row, 0]
    margin, rank = 4 * eps * np.abs(times) + 1e-30, knots.ranks[row, event]
    after, before = np.full((rows, segments), -np.inf), np.full((rows, segments + 1), np.inf)
    np.maximum.at(after, (row, rank), times + margin)
    np.minimum.at(before, (row, rank), times - margin)
    after[:, :1] = np.maximum(after[:, :1], timeline.origin * direction)
    before = np.minimum(before, timeline.ends * direction)
    return np.where(direction > 0, after, -before[:, 1:]), np.where(direction > 0, before[:, 1:], -after)


def _signal_columns(
    sampling: Sampling, times: Tensor, values: Tensor, ranks: Any, falling: Any, segments: int
) -> Tensor:
    """The origin and the coefficients of the piece that each segment lies in."""
    counts = np.zeros((len(ranks), segments + 1), dtype=np.int64)
    np.add.at(counts, (np.arange(len(ranks))[:, None], ranks), 1)
    passed = np.cumsum(counts[:, :-1], axis=1)
    piece = torch.from_numpy(np.where(falling, ranks.shape[1] - passed, passed))

    def rows(x: Tensor, y: Tensor) -> Tensor:
        starts, coefficients = pieces(sampling.kind, x, y.reshape(len(y), -1))
        return torch.cat([starts[:, None], coefficients.flatten(1)], dim=1)

    if len(times) == 1:
        return rows(times[0], values[0])[piece]
    every: Tensor = torch.vmap(rows)(times, values)
    return every[torch.arange(len(times), device="cpu")[:, None], piece]
