"""Places the pulses of monotone chains (`_tracing/monotony.py`) by formula, where the search would find them."""

import math

import numpy as np

from .._tracing.monotony import Feature, Link
from .discontinuity_search import FLANK, QUIET, Found, around_peaks
from .time_grid import Array


@np.errstate(all="ignore")
def pulses_of_chains(links: list[Link], operands: list[Array], spans: Array) -> Found | None:
    """Breakpoints at the top and the flanks of each pulse, or None if only the search can place one.

    Args:
        links: Those of the chains.
        operands: That of each link at the two ends of the span, with the shape `(members, 2, elements)`.
        spans: The earliest and the latest time, for all members or for each.
    """
    found = []
    for link, x in zip(links, operands, strict=True):
        first, last = x[:, 0], x[:, 1]
        low, high = np.minimum(first, last), np.maximum(first, last)
        top = np.minimum(np.maximum(low, 0.0), high)  # the value nearest to zero
        near, far = np.abs(top), np.maximum(high, -low)
        # The operand at each peak, how far its indicator falls, and how far the operand moves to reach the flank.
        peaks: list[tuple[Array, Array, Array | float]] = [(top, far - near, FLANK)]
        if link.feature is Feature.POLE:
            peaks = [(top, 2 * np.log(far / near), math.expm1(FLANK / 2) * near)]
        elif link.feature is Feature.GROWTH:
            peaks.append((high, high - low, FLANK))
        for value, fall, reach in peaks:
            if (deepest := fall.max(initial=0.0)) <= QUIET:
                continue
            if not (link.is_affine and math.isfinite(deepest)):
                return None
            is_pulse, pace = fall > QUIET, (spans[:, 1:] - spans[:, :1]) / (last - first)
            times, widths = spans[:, :1] + (value - first) * pace, np.abs(reach * pace)
            found.append(around_peaks(is_pulse.nonzero()[0], times[is_pulse], widths[is_pulse]))
    return Found.join(found)
