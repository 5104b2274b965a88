"""Remembers a solve's events by value, since most fits give the same doses, signals and switches to every solve."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._inputs import Batched, Dose
from .._ode.schedule import Schedule
from .._tracing.field import remember
from .._tracing.trace import Trace
from .options import Options
from .scheduling import Scheduled, build_schedule, schedule_dependencies
from .state import Start
from .time_grid import TimeGrid

_MOST_ELEMENTS = 2**15  # in an argument, and in each table that is kept


class _Kept(NamedTuple):
    trace: Trace | None
    inputs: list[Tensor]  # those that rewriting the trace added
    schedule: Schedule
    warnings: list[str]


_kept: dict[Hashable, _Kept] = {}


def _fingerprint(value: Any) -> Any:
    """Equal just for equal values. None for one that is large, is unusual or needs a gradient."""
    kind = type(value)
    if kind is float or kind is int:
        return kind, value
    if kind is Batched:
        inner = _fingerprint(value.values)
        return inner and (kind, inner)
    if kind is list or kind is tuple:
        items = list(map(_fingerprint, value)) if len(value) <= _MOST_ELEMENTS else [None]
        return None if None in items else (kind, *items)
    if kind is Tensor and value.is_cpu and not value.requires_grad and value.dtype is not torch.bfloat16:
        value = value.numpy(force=True)
    if type(value) in (np.ndarray, np.float64) and value.dtype.kind in "fiub" and value.size <= _MOST_ELEMENTS:
        return kind, value.dtype, value.shape, value.tobytes()
    return None


def events_for(start: Start, grid: TimeGrid, breakpoints: Any, doses: Sequence[Dose], options: Options) -> Scheduled:
    field, y0, trace = start.field, start.y0, start.field.trace
    if trace is None or not grid.remembered or torch.is_inference_mode_enabled():
        return build_schedule(start, grid, breakpoints, doses, options)
    schedules = [(dose.time, dose.amount, dose.index, dose.duration) for dose in doses]
    needed = schedule_dependencies(trace, grid)
    values = _fingerprint([breakpoints, schedules, [field.inputs[i] for i in needed.inputs], y0 if needed.y0 else 0])
    key = values, trace, grid, options, y0.device, field.member, *field.numbers
    if kept := _kept.get(key):
        if kept.trace is not trace and kept.trace is not None:
            field = replace(field, trace=kept.trace, inputs=field.inputs + kept.inputs, batched=kept.trace.batched)
        return Scheduled(field, kept.schedule, kept.warnings)
    events = build_schedule(start, grid, breakpoints, doses, options)
    added, tables = events.field.inputs[len(field.inputs) :], events.schedule.arrays.values()
    if values is not None and all(x.numel() <= _MOST_ELEMENTS for x in (*added, *tables) if isinstance(x, Tensor)):
        remember(_kept, key, _Kept(events.field.trace, added, events.schedule, events.warnings))
    return events
