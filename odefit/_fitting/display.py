"""Tables for terminals and notebooks, and the way to matplotlib."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

Rows = Sequence[Sequence[str]]


def entry_name(name: str, shape: Sequence[int], index: int) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(index, shape)))}]" if shape else name


def summarize(names: Sequence[str], limit: int = 6, total: int | None = None) -> str:
    """The first names, and how many of `total` are left out. By default `names` holds them all."""
    rest = (len(names) if total is None else total) - limit
    return ", ".join(names[:limit]) + (f" and {rest} more" if rest > 0 else "")


def text_table(rows: Rows, indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join((indent + line).rstrip() for line in lines)


def html_table(header: Sequence[str], rows: Rows) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    return (
        f"<table><thead>{line('th', header)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    )


def seconds(elapsed: float) -> str:
    return (
        f"{1000 * elapsed:.3g} ms" if elapsed < 0.9995 else f"{elapsed:.3g} s" if elapsed < 999 else f"{elapsed:.0f} s"
    )


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('Plots need matplotlib: pip install "odefit[plot]".') from error
    return pyplot


def scale_loss_axis(axes: Any, losses: Sequence[float]) -> None:
    """A logarithmic axis where the losses allow one and span enough to need it."""
    positive = [loss for loss in losses if loss > 0]
    if positive and min(losses) >= 0 and max(positive) > 10 * min(positive):
        axes.set_yscale("log")
    axes.set_ylabel("loss")
    axes.grid(alpha=0.3)
