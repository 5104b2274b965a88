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
from .._tracing.switches import find_switches
from .._tracing.trace import Trace
from .clock import Timeline
from .events import Events, build_events
from .state import Start

_MOST_ELEMENTS = 2**15  # in an argument, and in each table that is kept


class _Kept(NamedTuple):
    trace: Trace | None
    inputs: list[Tensor]  # those that rewriting the trace added
    schedule: Schedule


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


def events_for(start: Start, timeline: Timeline, breakpoints: Any, doses: Sequence[Dose], adaptive: bool) -> Events:
    field, y0, trace = start.field, start.y0, start.field.trace
    if trace is None or not timeline.remembered or torch.is_inference_mode_enabled():
        return build_events(start, timeline, breakpoints, doses, adaptive)
    schedules = [(dose.time, dose.amount, dose.index, dose.duration) for dose in doses]
    switches = find_switches(trace)
    values = _fingerprint([breakpoints, schedules, [field.inputs[i] for i in switches.inputs + switches.scan_inputs]])
    key = values, trace, timeline, adaptive, y0.device, field.member, *field.numbers
    if kept := _kept.get(key):
        if kept.trace is not trace and kept.trace is not None:
            field = replace(field, trace=kept.trace, inputs=field.inputs + kept.inputs, batched=kept.trace.batched)
        return Events(field, kept.schedule)
    events = build_events(start, timeline, breakpoints, doses, adaptive)
    added, tables = events.field.inputs[len(field.inputs) :], events.schedule.arrays.values()
    if values is not None and all(x.numel() <= _MOST_ELEMENTS for x in (*added, *tables) if isinstance(x, Tensor)):
        remember(_kept, key, _Kept(events.field.trace, added, events.schedule))
    return events
