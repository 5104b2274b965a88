"""The picture of a fit: data, curve and residuals."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._fitting.display import entry_name, pyplot
from .._fitting.restart import as_argument
from .._fitting.result import FitResult
from .._inference.band import prediction_band
from .._inference.fitted import Fitted
from .._inputs import Batched
from .model import Model

CURVE_POINTS = 600
MAX_PANELS = 24
PANELS_ACROSS = 3
MAX_IN_LEGEND = 10


def plot_fit(loss: Callable[..., Any], model: Model, result: Any, level: float | None) -> Any:
    is_result = isinstance(result, FitResult)
    if level is not None and not is_result:
        raise TypeError(f"level={level} needs a FitResult, not a {type(result).__name__}. Fit first, or leave it out.")
    with Fitted(loss, result) if is_result else nullcontext() as fitted, torch.no_grad():
        p = as_argument(result, detach=True) if fitted is None else fitted.argument()
        _, t0, several = model.outline(p)
        columns = model.observed.shape[1 + several :]
        if columns.numel() > MAX_PANELS:
            raise ValueError(
                f"observed has {columns.numel()} columns, and plot draws at most {MAX_PANELS}. Draw those that matter "
                "from problem.predict(result, ts)."
            )
        times = model.times.double().expand(len(t0), -1)
        first, last = torch.minimum(times.amin(1), t0)[:, None], torch.maximum(times.amax(1), t0)[:, None]
        grid = first.lerp(last, torch.linspace(0, 1, CURVE_POINTS, dtype=torch.float64))
        grid = torch.cat([grid, times], dim=1).sort().values  # sampling is densest where the curve is fastest
        dense: Any = Batched(grid) if several else grid[0]
        if not _is_pointwise(model, p, grid, times, several):
            grid, dense = times, None
        curves, residuals = [model.predict(p, model.read_times(dense))], -model(p).vector
    if level is not None:
        band = prediction_band(loss, result, model.predict, model.read_times(dense), level)
        curves += [band.lower, band.upper]

    def by_column(values: Tensor) -> Any:
        return values.detach().cpu().numpy().reshape(len(t0), -1, columns.numel()).transpose(2, 0, 1)

    observed = by_column(model.observed)
    misses = np.where(np.isnan(observed), np.nan, by_column(residuals))
    sigma = None if model.sigma is None else by_column(model.sigma.expand_as(model.observed))
    labels = [entry_name("observed", columns, index) for index in range(columns.numel())]
    labels = model.labels if len(model.labels) == len(labels) else labels
    figure, panels = _panels(len(labels))
    for column, (above, below) in enumerate(panels):
        for member in range(len(t0)):
            colour, at = f"C{member % 10}", times[member].numpy()
            along, order = (each.numpy() for each in grid[member].sort(stable=True))
            curve, *limits = (by_column(each)[column, member, order] for each in curves)
            above.plot(along, curve, color=colour, label=f"experiment {member}")
            if limits:
                above.fill_between(along, *limits, color=colour, alpha=0.2, linewidth=0)
            style = {"marker": "o", "markersize": 3.5, "linestyle": "none", "color": colour if several else "black"}
            bars = None if sigma is None else np.abs(sigma[column, member])
            above.errorbar(at, observed[column, member], bars, elinewidth=0.6, **style)
            below.plot(at, misses[column, member], **style)
        below.axhline(0, color="grey", linewidth=0.8)
        below.locator_params(axis="x", nbins=5)
        above.set_ylabel(labels[column])
        below.set(xlabel=model.time_label, ylabel="data − fit" if sigma is None else "(data − fit) / σ")
    if 1 < len(t0) <= MAX_IN_LEGEND:
        figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def _is_pointwise(model: Model, p: Any, grid: Tensor, times: Tensor, several: bool) -> bool:
    """Whether `observe` has a value between the data's times, which differences or a factor for each row lack."""
    if model.observe is None:
        return True
    states, rows = model.states(p, grid if several else grid[0]), torch.searchsorted(grid, times.contiguous())
    at_data = (torch.arange(len(rows))[:, None], rows) if several else rows[0]
    expected = model.measure(states[at_data], p)
    try:
        found = model.measure(states, p)[at_data]
    except (RuntimeError, ValueError, IndexError):
        return False
    rounding = 1e-5 * float(expected.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return found.shape == expected.shape and torch.allclose(found, expected, 0.0, rounding, equal_nan=True)


def _panels(count: int) -> tuple[Any, list[tuple[Any, Any]]]:
    across = min(count, PANELS_ACROSS)
    down = math.ceil(count / across)
    figure = pyplot().figure(figsize=(1.5 + 4.2 * across, 4.4 * down), layout="constrained")
    cells = figure.add_gridspec(2 * down, across, height_ratios=[3, 1] * down)
    panels = []
    for index in range(count):
        row, column = divmod(index, across)
        above = figure.add_subplot(cells[2 * row, column])
        above.tick_params(labelbottom=False)
        panels.append((above, figure.add_subplot(cells[2 * row + 1, column], sharex=above)))
    return figure, panels
