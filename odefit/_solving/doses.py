"""Turns doses into jumps of the state and infusion rates, by segment."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import UnusableValue
from .._inputs import Batched, Dose
from .clock import Knots, Times, read_rows


class Schedule(NamedTuple):
    """One `Dose`, with a column for each administration."""

    begins: Times
    ends: Times | None  # None if all are boluses
    amounts: Tensor
    component: int


def as_doses(doses: Any) -> Sequence[Dose]:
    if doses is None or (type(doses) is tuple and not doses):
        return ()
    doses = [doses] if isinstance(doses, Dose) else doses
    if not isinstance(doses, Sequence) or not all(isinstance(dose, Dose) for dose in doses):
        raise TypeError(
            f"doses must be a list of odefit.Dose, such as [Dose(time=0.0, amount=100.0)], got {doses!r:.80}."
        )
    return doses


def _component(index: Any, shape: torch.Size, name: str) -> int:
    place = index if isinstance(index, tuple) else (index,) if len(shape) or index != 0 else ()
    whole = all(isinstance(i, int | np.integer) for i in place)
    if (
        not whole
        or len(place) != len(shape)
        or not all(-size <= i < size for i, size in zip(place, shape, strict=True))
    ):
        raise ValueError(
            f"{name}.index is {index!r}, which is not one component of a state of shape {tuple(shape)}. "
            "Give an integer for each axis; to dose the members of an ensemble, wrap y0 in Batched."
        )
    return int(np.ravel_multi_index(place, shape, mode="wrap")) if place else 0


def read_dose(dose: Dose, name: str, shape: torch.Size) -> Schedule:
    given = {"time": dose.time, "amount": dose.amount, "duration": dose.duration}
    time, _, duration = parts = [read_rows(value, f"{name}.{key}") for key, value in given.items()]
    counts = {part.values.shape[1] for part in parts}
    ragged = {tuple(x._lengths): x._mask() for x in given.values() if isinstance(x, Batched) and x._lengths}
    if len(counts - {1}) > 1 or len(ragged) > 1:
        found = ", ".join(f"{part.values.shape[1]} {key}s" for key, part in zip(given, parts, strict=True))
        raise ValueError(f"{name} has {found}. For each member, give one of each or equally many.")
    if (duration.values < 0).any():
        raise UnusableValue(f"{name}.duration is {duration.values.min():g}. It must be zero, for a bolus, or more.")
    count = max(counts - {1}, default=1)
    begins, amounts, durations = (part.tensor.expand(-1, count) for part in parts)
    for mask in ragged.values():  # padding repeats the last dose, which must not be given again
        amounts = amounts * mask  # type: ignore[operator]
    if not duration.values.any() and duration.tracked is None:
        return Schedule(Times.of(begins, time.eps), None, amounts, _component(dose.index, shape, name))
    # A bolus is the limit of short infusions, whose centre moves with half their duration.
    begins, ends = (
        begins + 0.5 * durations * (durations == 0) if duration.tracked is not None else begins,
        begins + durations,
    )
    return Schedule(Times.of(begins, time.eps), Times.of(ends, time.eps), amounts, _component(dose.index, shape, name))


def dose_tables(schedules: Sequence[Schedule], knots: Knots, size: int) -> tuple[Tensor, Tensor | None]:
    """Jumps and infusion rates, each `(rows, segments, size)`. The schedules' events are the knots' first columns."""
    rows = max(len(knots.ranks), *(len(schedule.amounts) for schedule in schedules))
    shape, column = (rows, knots.segments + 1, size), 0  # one segment more collects what never happens
    boluses, infusions = [], []
    for schedule in schedules:
        count = schedule.amounts.shape[1]
        on, off = slice(column, column + count), slice(column + count, column + 2 * count)
        column += count * (1 + (schedule.ends is not None))
        given = torch.from_numpy(knots.inside[:, on])
        if schedule.ends is not None:
            # The length between the knots, and not the duration, so that exactly the amount arrives.
            length = torch.from_numpy(knots.distances[:, off] - knots.distances[:, on])
            duration = schedule.ends.tensor - schedule.begins.tensor
            lasting = length > 0
            rate = lasting * schedule.amounts / (length + (duration - duration.detach())).where(lasting, 1.0)
            for part, sign in ((on, 1.0), (off, -1.0)):
                infusions.append(
                    (knots.ranks[:, part] * size + schedule.component, sign * rate, sign * lasting.double())
                )
            given = given & ~lasting
        boluses.append((knots.ranks[:, on] * size + schedule.component, schedule.amounts * given))

    def scatter(places: Sequence[Any], values: Sequence[Tensor]) -> Tensor:
        index = torch.cat([torch.from_numpy(x).expand(rows, -1) for x in places], dim=1)
        empty = torch.zeros(rows, math.prod(shape[1:]), dtype=torch.float64, device="cpu")
        return empty.scatter_add(1, index, torch.cat([x.expand(rows, -1) for x in values], dim=1)).view(shape)[:, :-1]

    jumps = scatter(*zip(*boluses, strict=True))
    if not infusions:
        return jumps, None
    places, rates, running = zip(*infusions, strict=True)
    return jumps, scatter(places, rates).cumsum(1) * (scatter(places, running).cumsum(1) > 0)  # off means exactly zero
