"""Applies `observe` at other times than the data's.

`observe` sees all times at once, so it may take differences, sums or ratios along them. Applied to other rows it then
means something else than what was fitted. So it is tested, and given the rows that it needs or refused.
"""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_EXTENSION = 1_000_000  # times by which the data's spacing is continued
AGREEMENT = 1e-5  # of a column's largest value; a float32 network rounds differently for other batch sizes


class TimesNotObservable(ValueError):
    """`observe` has no value at some of the times."""


def observe_at(
    times: Tensor,
    data_times: Tensor,
    states: Callable[[Tensor], tuple[Tensor, int]],
    observe: Callable[[Tensor], Tensor],
) -> Tensor:
    """What would be measured at `times`. `states(times)` gives the states and the position of their time axis."""
    ys, axis = states(times)
    if torch.equal(times, data_times.to(times)):
        return observe(ys)
    # Most functions treat each time alone, which made-up neighbours show without a second solve.
    neighbours = torch.cat([0.7 * ys.narrow(axis, 0, 1), 1.1 * ys.narrow(axis, -1, 1)], axis).detach()
    with torch.no_grad():
        alone, beside = _attempt(observe, ys, axis), _after(neighbours, ys, observe, axis)
        is_random = alone is not None and not _agree(alone, _attempt(observe, ys, axis), axis)
    if is_random or _agree(alone, beside, axis):
        return observe(ys)
    if times.dim() > data_times.dim():
        data_times = data_times.expand(len(times), -1)
    elif data_times.dim() > axis + 1:  # only their own times make the experiments an ensemble
        return observe_at(times.expand(len(data_times), -1), data_times, states, observe)
    # A ratio to the first value, say, needs the data's rows and no others.
    data_ys, _ = states(data_times)
    fitted = observe(data_ys.clone())
    if (found := _after(data_ys, ys, observe, axis)) is not None:
        return found
    # Differences and sums need every row up to the one asked for.
    grid = _continued(data_times.double(), times.double())
    rows = _rows(grid, times.double(), max(torch.finfo(each.dtype).eps for each in (times, data_times)))
    whole = None if rows is None else _attempt(observe, states(grid)[0], axis)
    if rows is None or whole is None or not _agree(fitted, whole.narrow(axis, 0, data_ys.shape[axis]), axis):
        raise TimesNotObservable(
            "observe mixes the rows of ys or is tied to their number, as differences, sums and normalisations are, so "
            "at these ts it would not mean what it means for the data. Ask for times of the data, or call solve and "
            "transform its states yourself."
        )
    rows = rows.to(whole.device)
    return (
        whole[(slice(None),) * axis + (rows,)]
        if rows.dim() == 1
        else torch.stack([*map(Tensor.__getitem__, whole, rows)])
    )


def _attempt(observe: Callable[[Tensor], Tensor], ys: Tensor, axis: int) -> Tensor | None:
    """None unless `observe` gives a row for each of these."""
    try:
        found = observe(ys.clone())
    except (RuntimeError, ValueError, IndexError):
        return None
    return found if found.shape[: axis + 1] == ys.shape[: axis + 1] else None


def _after(leading: Tensor, ys: Tensor, observe: Callable[[Tensor], Tensor], axis: int) -> Tensor | None:
    """The values of the rows `ys` when they follow `leading`, or None if any value depends on its neighbours."""
    parts = leading, ys, leading.flip(axis), ys.flip(axis)
    if (joined := _attempt(observe, torch.cat(parts, axis), axis)) is None:
        return None
    first, found, first_again, again = joined.split([part.shape[axis] for part in parts], axis)
    pairs = (first, _attempt(observe, leading, axis)), (first, first_again.flip(axis)), (found, again.flip(axis))
    return found if all(_agree(a, b, axis) for a, b in pairs) else None


def _agree(first: Tensor | None, second: Tensor | None, axis: int) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    size = first.nan_to_num(0.0, 0.0, 0.0).abs().amax(axis, keepdim=True)
    return bool((((first - second).abs() <= AGREEMENT * size) | first.isclose(second, 0.0, 0.0, equal_nan=True)).all())


def _continued(data_times: Tensor, times: Tensor) -> Tensor:
    """The data's times, and if they are evenly spaced, as many more as it takes to reach `times`."""
    steps = data_times.diff()
    step = steps.mean(-1, keepdim=True)
    if not (step != 0).all() or not torch.allclose(steps, step, rtol=1e-3, atol=0.0):
        return data_times
    count = ((times - data_times[..., -1:]) / step).max().round().item()
    if not 0 < count <= MAX_EXTENSION:
        return data_times
    return torch.cat([data_times, data_times[..., -1:] + step * torch.arange(1, count + 1, device="cpu")], dim=-1)


def _rows(grid: Tensor, times: Tensor, eps: float) -> Tensor | None:
    """The place of each time in `grid`, or None if one has none."""
    times = times.expand(*grid.shape[:-1], -1)
    ordered, order = grid.sort(stable=True)
    rounding = 4 * eps * grid.abs().max() + 1e-9 * (grid.max() - grid.min())
    places = torch.searchsorted(ordered, times - rounding).clamp(max=grid.shape[-1] - 1)
    return order.gather(-1, places) if ((ordered.gather(-1, places) - times).abs() <= rounding).all() else None
