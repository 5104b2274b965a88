"""The picture of a fit: data, curve and residuals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._fitting.display import add_legend, pyplot, set_labels

MAX_PANELS = 24
PANELS_ACROSS = 3
COLOURS = 10  # in matplotlib's cycle; beyond these a legend could not tell experiments apart


def draw_fit(
    times: Tensor,
    observed: Tensor,
    sigma: Tensor | None,
    residuals: Tensor,
    grid: Tensor,
    curves: Sequence[Tensor],
    labels: list[str],
    time_label: str,
) -> Any:
    """A panel for each label. Returns the figure.

    Args:
        times: `(experiments, times)`, those of `observed`, `sigma` and `residuals`.
        grid: `(experiments, points)`, the times of the `curves`.
        curves: The prediction, and perhaps its lower and upper limits.
    """

    def by_column(values: Tensor) -> Any:
        return values.detach().cpu().numpy().reshape(len(times), -1, len(labels)).transpose(2, 0, 1)

    data = by_column(observed)
    misses = np.where(np.isnan(data), np.nan, -by_column(residuals))
    bars = None if sigma is None else np.abs(by_column(sigma.expand_as(observed)))
    figure, panels = _panels(len(labels))
    for column, (above, below) in enumerate(panels):
        lines = []
        for member, at in enumerate(times.numpy()):
            colour = f"C{member % COLOURS}"
            along, order = (each.numpy() for each in grid[member].sort(stable=True))
            curve, *limits = (by_column(each)[column, member, order] for each in curves)
            lines += above.plot(along, curve, color=colour)
            if limits:
                above.fill_between(along, *limits, color=colour, alpha=0.2, linewidth=0)
            style = {
                "marker": "o",
                "markersize": 3.5,
                "linestyle": "none",
                "color": colour if len(times) > 1 else "black",
            }
            above.errorbar(
                at, data[column, member], None if bars is None else bars[column, member], elinewidth=0.6, **style
            )
            below.plot(at, misses[column, member], **style)
        below.axhline(0, color="grey", linewidth=0.8)
        below.locator_params(axis="x", nbins=5)
        set_labels(above, ylabel=labels[column])
        set_labels(below, xlabel=time_label, ylabel="data − fit" if sigma is None else "(data − fit) / σ")
    if 1 < len(times) <= COLOURS:
        add_legend(figure, lines, [f"experiment {member}" for member in range(len(times))], "outside right upper")
    return figure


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
