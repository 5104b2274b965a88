"""The spectrum of a sum of squares, from its exact Jacobian."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from .._errors import SolveError
from .fitted import Array, Fitted
from .identifiability import AGREEMENT, Spectrum, assemble, probe_lengths, stencil
from .tightening import tightened

WEAK = 3e-3  # no solver's error lifts a singular value of the scaled Jacobian above this
TIGHTER = 1e-2


def least_squares_spectrum(fitted: Fitted) -> Spectrum:
    residuals, jacobian = fitted.linearize()
    spectrum, rejected = _examine(fitted, residuals, jacobian, tightened(fitted.loss, TIGHTER))
    if not rejected:
        return spectrum
    # The solver's error may be hiding a direction that is only weak. A second look needs a witness that is more exact
    # again, which there is not once the tolerance or the fixed step has reached its floor.
    with suppress(SolveError):
        values, sharper = fitted.linearize(tightened(fitted.loss, TIGHTER**2))
        witness = tightened(fitted.loss, TIGHTER**3)
        tightest = fitted.residuals(fitted.center, witness)
        if tightest is not None and not np.array_equal(values, tightest):
            second, _ = _examine(fitted, residuals, sharper, witness)
            return max(spectrum, second, key=lambda each: (each.rank, -each.doubt.sum()))
    return spectrum


def _examine(fitted: Fitted, residuals: Array, jacobian: Array, witness: Callable[..., Any]) -> tuple[Spectrum, bool]:
    """Also returns whether a probe of `witness`, the loss solved more exactly, contradicted the Jacobian."""
    jacobian = np.where(np.isfinite(jacobian).all(0), jacobian, 0.0)
    peak = np.abs(jacobian).max(0, initial=0.0)
    effect = peak * np.linalg.norm(jacobian / np.where(peak > 0, peak, 1.0), axis=0)
    probe = _Probe(
        fitted, witness, jacobian, max(float(np.linalg.norm(residuals)), np.abs(effect * fitted.center).max())
    )
    size, nothing = len(effect), np.zeros((len(jacobian), 0))
    idle = np.array(
        [not (effect[i] and probe.confirms(np.eye(1, size, i)[0] / effect[i], nothing)) for i in range(size)]
    )
    faint = np.flatnonzero(idle & (effect > 0))
    rejected = bool(len(faint))
    if rejected and not idle.all():
        # A column too faint to probe that others match exactly is no noise: it is a rate that has run off to zero in
        # a sum, say. Leaving it out would give its partners small errors.
        columns, others = jacobian[:, faint] / effect[faint], jacobian[:, ~idle] / effect[~idle]
        unmatched = np.linalg.norm(columns - others @ np.linalg.lstsq(others, columns)[0], axis=0)
        idle[faint] = unmatched > 1e3 * fitted.eps
    scale = np.where(idle, 1.0, effect)
    scaled = jacobian[:, ~idle] / scale[~idle]
    shortfall = max(scaled.shape[1] - len(scaled), 0)
    left, singular, axes = np.linalg.svd(np.pad(scaled, ((0, shortfall), (0, 0))), full_matrices=False)
    left = left[: len(scaled)]
    real = singular > 10 * fitted.eps * singular.max(initial=0.0)
    for k in np.flatnonzero(real & (singular < WEAK)):
        direction = np.zeros(size)
        direction[~idle] = axes[k] / scale[~idle]
        real[k] = probe.confirms(direction, left[:, singular > 3 * singular[k]])
        rejected |= not real[k]
    return assemble(scale, idle, axes, singular, real, -left.T @ residuals, fitted.eps), rejected


class _Probe:
    def __init__(self, fitted: Fitted, witness: Callable[..., Any], jacobian: Array, reference: float) -> None:
        self.fitted, self.jacobian, self.reference = fitted, jacobian, reference
        self.peaks = np.abs(jacobian).max(0, initial=0.0)
        try:
            self.witness: Callable[..., Any] | None = witness
            fitted.residuals(fitted.center, witness)
        except SolveError:
            self.witness = None

    def confirms(self, direction: Array, stronger: Array) -> bool:
        """Whether the residuals change along `direction` as predicted, apart from what `stronger` axes can absorb."""
        fitted, tried = self.fitted, False
        # Entries that are only the SVD's rounding must not set the length, or lead through a bound.
        effects = np.abs(direction) * self.peaks
        weak = np.linalg.norm(self.jacobian @ direction)
        direction = np.where(effects > 1e-3 * min(weak, effects.max()), direction, 0.0)
        predicted = self.jacobian @ direction
        predicted -= stronger @ (stronger.T @ predicted)
        for length in probe_lengths(fitted, direction, self.reference):
            if (points := stencil(fitted, length * direction)) is None:
                continue
            miss = self._unexplained([(length * multiple * direction, weight) for multiple, weight in points])
            if miss is not None:
                tried = True
                miss -= stronger @ (stronger.T @ miss)
                if np.linalg.norm(miss) <= AGREEMENT * length * np.linalg.norm(predicted):
                    return True
        # In a corner of the bounds nothing can be probed, and the usual threshold has to do.
        return not tried and bool(weak > np.sqrt(fitted.eps))

    def _unexplained(self, steps: list[tuple[Array, float]]) -> Array | None:
        fitted, total = self.fitted, np.zeros(len(self.jacobian))
        for step, weight in steps:
            point = fitted.rounded(fitted.center + step)
            lost = np.abs(point - fitted.center - step).max() > 0.5 * np.abs(step).max()
            if lost or (values := fitted.residuals(point, self.witness)) is None:
                return None
            total += weight * (values - self.jacobian @ (point - fitted.center))
        return total
