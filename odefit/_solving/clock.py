"""Reads the output times, and lays out the times of a solve as distances from t0."""

import ctypes
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import UnusableValue
from .._inputs import Batched, tensors_in, to_array, to_tensor
from .._ode.schedule import Schedule

Array = NDArray[np.float64]
_CPU = torch.device("cpu")
_DTYPES = {torch.float64: np.float64, torch.float32: np.float32, torch.int64: np.int64}
_MOST_REMEMBERED = 4096
_ULPS = 3  # times this close, in their own dtype, coincide
_EPS32, EPS64 = 2.0**-23, 2.0**-52


class Times(NamedTuple):
    """Times as rows: one for all members, or one for each."""

    values: Array
    tracked: Tensor | None  # the same, if they need a gradient
    eps: float  # of the dtype that they were given in

    @classmethod
    def of(cls, tensor: Tensor, eps: float) -> "Times":
        return cls(tensor.detach().numpy(), tensor if tensor.requires_grad else None, eps)

    @property
    def tensor(self) -> Tensor:
        return torch.from_numpy(self.values) if self.tracked is None else self.tracked


def read_rows(value: Any, name: str, scalar: bool | None = None) -> Times:
    """A number or a vector, perhaps `Batched`, on the host. `scalar` demands the one or the other."""
    batched = isinstance(value, Batched)
    raw = value.values if batched else value
    tensors, tracked = tensors_in(raw), None
    if tensors or batched:
        tensor = value._tensor(name, torch.float64, _CPU) if batched else to_tensor(value, name, torch.float64, _CPU)
        values, tracked = (
            tensor.detach().numpy().copy(),
            tensor if tensor.requires_grad and torch.is_grad_enabled() else None,
        )
        eps = max((torch.finfo(x.dtype).eps for x in tensors if x.is_floating_point()), default=EPS64)
        if batched and not tensors and any(getattr(x, "dtype", None) == np.float32 for x in (raw, next(iter(raw)))):
            eps = _EPS32
    else:
        given = to_array(value, name)
        values, eps = given.astype(np.float64, copy=False), _EPS32 if given.dtype == np.float32 else EPS64
    axes = values.ndim - batched
    if scalar and axes == 1 and values.shape[-1] == 1:
        axes = 0
    if axes > 1 or scalar not in (None, axes == 0):
        wanted = {None: "a number or a vector", True: "one number", False: "a vector of times, such as [0.0, 1.0]"}[
            scalar
        ]
        hint = (
            " for each member"
            if batched
            else ". To vary it by member, wrap it in Batched"
            if axes > (not scalar)
            else ""
        )
        raise ValueError(f"{name} has the shape {values.shape}, but must be {wanted}{hint}.")
    if not np.isfinite(values).all():
        where = np.argwhere(~np.isfinite(values))[0]
        raise UnusableValue(
            f"{name}{where.tolist() or ''} is {values[tuple(where)]}. It must be finite; drop missing entries.",
            "not_finite",
        )
    shape = (len(values) if batched else 1, values.size // len(values) if batched else values.size)
    return Times(values.reshape(shape), None if tracked is None else tracked.reshape(shape), eps)


@dataclass(frozen=True, eq=False)
class Timeline:
    ts: Times
    t0: Times | None
    origin: Array  # (rows, 1), as is the direction
    direction: Array
    outputs: Array  # sorted distances from the origin
    order: NDArray[np.int64] | None  # the positions in `ts` that they came from, if those were not sorted
    remembered: bool = False  # whether later solves with equal times get this very object

    @cached_property
    def start(self) -> float:
        """The first member's origin."""
        return float(self.origin[0, 0])

    @property
    def horizon(self) -> Array:
        return self.outputs[:, -1:]

    @cached_property
    def ends(self) -> Array:
        """The last output times, of shape (rows, 1)."""
        return np.asarray(self.direction * (self.direction * self.ts.values).max(axis=1, keepdims=True))

    @cached_property
    def plain_schedule(self) -> Schedule:
        """The schedule of a solve without events."""
        with torch.inference_mode(False):
            return make_schedule(self)

    @property
    def needs_gradient(self) -> bool:
        return self.ts.tracked is not None or (self.t0 is not None and self.t0.tracked is not None)

    @cached_property
    def longest(self) -> float:
        return float(self.horizon.max())

    @cached_property
    def farthest(self) -> float:
        """A bound on the size of every time."""
        return float(np.abs(self.origin).max()) + self.longest

    @cached_property
    def resolution(self) -> float:
        """How far apart two of these times can be and still coincide."""
        eps = max(self.ts.eps, self.t0.eps if self.t0 else 0.0)
        return _ULPS * eps * self.farthest


def read_timeline(ts: Any, t0: Any) -> Timeline:
    return remembered_timeline(ts, t0) or _read_timeline(ts, t0)


def remembered_timeline(ts: Any, t0: Any) -> Timeline | None:
    """A fit gives the same times to thousands of solves, so short, plain ones are remembered by value."""
    plain = _as_bytes(ts) if t0 is None or type(t0) in (float, int) else None
    return plain and _timeline_from_bytes(*plain, t0)


def _as_bytes(ts: Any) -> tuple[bytes, Any] | None:
    """The content and the NumPy dtype of a short vector of times that needs no gradient."""
    kind = type(ts)
    if kind is Tensor:
        plain = ts.is_cpu and ts.layout is torch.strided and not ts.requires_grad and not ts.is_neg()
        if plain and ts.dtype in _DTYPES and ts.ndim == 1 and 0 < ts.numel() <= _MOST_REMEMBERED:
            ts = ts.contiguous()
            return ctypes.string_at(ts.data_ptr(), ts.nbytes), _DTYPES[ts.dtype]
    elif kind is np.ndarray:
        if ts.ndim == 1 and ts.dtype.kind in "fi" and len(ts) <= _MOST_REMEMBERED:
            return ts.tobytes(), ts.dtype
    elif kind in (list, tuple, range) and len(ts) <= _MOST_REMEMBERED and {float, int}.issuperset(map(type, ts)):
        return array("d", ts).tobytes(), np.float64
    return None


@lru_cache(maxsize=64)
def _timeline_from_bytes(ts: bytes, dtype: Any, t0: float | None) -> Timeline:
    return replace(_read_timeline(np.frombuffer(ts, dtype), t0), remembered=True)


def _read_timeline(ts: Any, t0: Any) -> Timeline:
    times, start = read_rows(ts, "ts", scalar=False), None if t0 is None else read_rows(t0, "t0", scalar=True)
    if times.values.size == 0:
        raise ValueError("ts is empty. Give at least one output time.")
    origin = times.values[:, :1] if start is None else start.values
    offsets = times.values - origin
    direction = np.where(offsets.max(axis=1, keepdims=True) + offsets.min(axis=1, keepdims=True) < 0, -1.0, 1.0)
    outputs, order = offsets * direction, None
    if (outputs[:, 1:] < outputs[:, :-1]).any() or (start is not None and outputs.min() < 0):
        slack = _ULPS * max(times.eps, start.eps if start else 0.0) * np.maximum(np.abs(times.values), np.abs(origin))
        _check_order(np.broadcast_to(times.values, outputs.shape), origin, outputs, slack, start is not None)
        order = np.argsort(outputs, axis=1, kind="stable")
        outputs = np.maximum(np.take_along_axis(outputs, order, axis=1), 0.0)
    return Timeline(times, start, origin, direction, outputs, order)


def _check_order(ts: Array, origin: Array, distances: Array, slack: Array, any_order: bool) -> None:
    behind = distances < (0.0 if any_order else np.maximum.accumulate(distances, axis=1)) - slack
    if not behind.any():
        return
    row, column = np.argwhere(behind)[0]
    whose = f" of member {row}" if len(ts) > 1 else ""
    if any_order:
        raise ValueError(
            f"ts{whose} lies on both sides of t0={origin[row % len(origin), 0]:g}, from {ts[row].min():g} to "
            f"{ts[row].max():g}. Solve once for each side."
        )
    raise ValueError(
        f"ts{whose} is not sorted: ts[{column}] is {ts[row, column]:g}, after {ts[row, column - 1]:g}. "
        "Sort it, or give t0, which allows any order."
    )


class Knots(NamedTuple):
    """Where events fall. Each array has a row for all members or for each, and a column for each event."""

    distances: Array  # from the origin, after snapping to the outputs
    inside: NDArray[np.bool_]
    ranks: NDArray[np.int64]  # the first segment in which each event has happened; past the last if it never does
    last_segment: NDArray[np.int64]  # (rows, 1)

    @property
    def segments(self) -> int:
        return int(self.last_segment.max()) + 1


def place_events(timeline: Timeline, events: Sequence[Times]) -> Knots:
    times = join([event.values for event in events], len(timeline.outputs))
    counts = [event.values.shape[1] for event in events]
    eps = np.maximum(
        np.repeat([event.eps for event in events], counts), max(timeline.ts.eps, (timeline.t0 or timeline.ts).eps)
    )
    fitted = np.repeat([event.tracked is not None for event in events], counts)
    distances = (times - timeline.origin) * timeline.direction

    marks = np.concatenate([np.zeros_like(timeline.horizon), timeline.outputs], axis=1)
    slack = _ULPS * (eps * np.abs(np.where(np.isfinite(times), times, 0.0)) + EPS64 * np.abs(timeline.origin))
    found = torch.searchsorted(
        torch.from_numpy(marks if len(marks) > 1 else marks[0]).contiguous(),
        torch.from_numpy(distances - slack).contiguous(),
    )
    nearest = np.take_along_axis(marks, np.minimum(found.numpy(), marks.shape[1] - 1), axis=1)
    distances = np.where(np.abs(nearest - distances) <= slack, nearest, distances)

    # Events at one time share a knot, unless they can move apart: a step of length zero then carries the gradient.
    inside = (distances >= 0) & (distances <= timeline.horizon)
    order = np.lexsort((np.broadcast_to(fitted, distances.shape), distances), axis=1)
    ordered, within = np.take_along_axis(distances, order, axis=1), np.take_along_axis(inside, order, axis=1)
    opens = within & ((np.diff(np.maximum(ordered, 0.0), axis=1, prepend=0.0) > 0) | fitted[order])
    ranks, last_segment = np.empty_like(order), opens.sum(axis=1, keepdims=True)
    np.put_along_axis(ranks, order, np.cumsum(opens, axis=1), axis=1)
    return Knots(distances, inside, np.where(distances > timeline.horizon, last_segment.max() + 1, ranks), last_segment)


def join(parts: Sequence[Array], rows: int = 1) -> Array:
    rows = max(rows, *map(len, parts))
    return np.concatenate([np.broadcast_to(part, (rows, part.shape[1])) for part in parts], axis=1)


def make_schedule(timeline: Timeline, events: Sequence[Times] = (), knots: Knots | None = None) -> Schedule:
    """Its times alone, differentiable in every time that needs a gradient. f may see any time of the solve."""
    segments, rows = (knots.segments, len(knots.ranks)) if knots else (1, len(timeline.outputs))

    def filled(values: Any, *columns: int) -> Tensor:
        return torch.from_numpy(np.full((rows, *columns), values, dtype=np.float64))

    breakpoints, ends = np.full((rows, segments + 1), timeline.horizon), (timeline.origin, timeline.ends)
    breakpoints[:, 0] = 0.0
    if knots:
        row, event = np.nonzero(knots.inside & (knots.ranks > 0))
        breakpoints[row, knots.ranks[row, event]] = knots.distances[row, event]
    count = timeline.outputs.shape[1]
    schedule = Schedule(
        origin=filled(timeline.origin[:, 0]),
        direction=filled(timeline.direction[:, 0]),
        last_segment=filled(knots.last_segment[:, 0] if knots else 0.0),
        breakpoints=torch.from_numpy(breakpoints),
        outputs=filled(timeline.outputs, count),
        earliest=filled(np.minimum(*ends), segments),
        latest=filled(np.maximum(*ends), segments),
    )
    sources = [timeline.t0 or timeline.ts, timeline.ts, *events]
    if all(source.tracked is None for source in sources):
        return schedule

    # Which time each distance moves with: column 0 of `moves` is the origin, then come ts and the events.
    moves = torch.cat(
        [source.tensor[:, : None if i else 1].expand(rows, -1) for i, source in enumerate(sources)], dim=1
    )
    moves = (moves - moves.detach()).where(moves.isfinite(), 0.0)
    of_outputs = np.full((rows, count), 1 + (np.arange(count) if timeline.order is None else timeline.order))
    of_breakpoints = np.full(breakpoints.shape, of_outputs[:, -1:])
    of_breakpoints[:, 0] = 0
    if knots:
        of_breakpoints[row, knots.ranks[row, event]] = 1 + count + event
    distances = (moves - moves[:, :1]) * schedule.direction[:, None]
    return replace(
        schedule,
        origin=schedule.origin + moves[:, 0],
        breakpoints=schedule.breakpoints + distances.gather(1, torch.from_numpy(of_breakpoints)),
        outputs=schedule.outputs + distances.gather(1, torch.from_numpy(of_outputs)),
    )
