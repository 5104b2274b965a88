"""The linear error analysis that standard errors, bands, profiles and the tolerance check share."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from .._errors import warn
from .._fitting.display import summarize
from .._fitting.residuals import Residuals
from ..optimizers._optimizer import Status
from .degenerate_minima import find_fold
from .fitted import Array, Fitted
from .identifiability import Spectrum
from .least_squares import least_squares_spectrum
from .likelihood import likelihood_spectrum

MAX_PARAMETERS = 2000
OFF_MINIMUM = 0.5  # standard errors between the result and the minimum, beyond which the errors are not to be trusted


@dataclass
class Estimate:
    """A loss's spectrum at the result, and the noise that scales it.

    Attributes:
        loss: The loss at the result.
        noise: The estimated standard deviation of the residuals, or 1 if it is known or the loss is a likelihood.
        freedom: The degrees of freedom of that estimate; infinite if there was nothing to estimate.
        count: The number of observations, or None for a likelihood.
    """

    spectrum: Spectrum
    loss: float
    noise: float
    freedom: float
    count: int | None

    def quantile(self, level: float) -> float:
        """The half-width of an interval, in standard errors."""
        from scipy.special import ndtri, stdtrit

        if self.freedom <= 0:
            return math.inf
        return float(ndtri((1 + level) / 2) if self.freedom == math.inf else stdtrit(self.freedom, (1 + level) / 2))

    def errors(self, slopes: Array) -> Array:
        """The standard errors of quantities with these derivatives `(k, n)`."""
        spectrum = self.spectrum
        if self.freedom <= 0:
            return np.where(slopes.any(1), np.inf, 0.0)
        blind = spectrum.undetermined(slopes).any(1) | ~np.isfinite(slopes).all(1)
        return np.where(blind, np.inf, self.noise * np.linalg.norm(slopes @ spectrum.spread, axis=1))

    @property
    def stderr(self) -> Array:
        return np.where(self.spectrum.idle, np.inf, self.errors(np.eye(len(self.spectrum.idle))))


def check_level(level: object) -> None:
    if isinstance(level, bool) or not isinstance(level, numbers.Real):
        raise TypeError(f"level must be a number, such as 0.95, not {level!r}.")
    if not 0 < float(level) < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")


def estimate(fitted: Fitted, likelihood: bool, warns: bool = True) -> Estimate:
    if not 0 < len(fitted.center) <= MAX_PARAMETERS:
        raise ValueError(
            f"The result has {len(fitted.center):,} free parameters, and errors are computed for 1 to "
            f"{MAX_PARAMETERS:,}. Use Param(..., fixed=...) or requires_grad_ to change their number."
        )
    output = fitted.first_look()
    if isinstance(output, Residuals) == bool(likelihood):
        raise ValueError(
            "likelihood=True is for a scalar loss, but this one returns Residuals. Leave it out."
            if likelihood
            else "The loss is a scalar, whose scale says nothing about the noise. Return odefit.Residuals(predicted, "
            "observed), or pass likelihood=True if it is a negative log-likelihood, summed over the data."
        )
    if isinstance(output, Residuals):
        found = _from_residuals(fitted, output)
    else:
        found = Estimate(likelihood_spectrum(fitted), output, 1.0, math.inf, None)
    if warns:
        check_minimum(fitted, found)
    return found


def _from_residuals(fitted: Fitted, residuals: Residuals) -> Estimate:
    known = {term.sigma is not None for term in residuals._terms if term.size}
    if len(known) > 1:
        raise ValueError(
            "Some of the Residuals have a sigma and some have none, so the noise is neither known nor free. Give each "
            "its sigma (1.0 for a penalty that is already weighted), or none of them."
        )
    spectrum, count = least_squares_spectrum(fitted), residuals.count
    loss = float(residuals.vector.cpu().double().square().sum())
    freedom = count - spectrum.rank
    if True in known:
        from scipy.special import chdtrc

        if freedom > 0 and chdtrc(freedom, loss) < 1e-3:
            spectrum.notes.append(
                f"The residuals are {math.sqrt(loss / freedom):.3g} times as large as sigma says, so these errors are "
                "too small. Check the model, or leave sigma out to have it estimated."
            )
        return Estimate(spectrum, loss, 1.0, math.inf, count)
    if freedom <= 0:
        spectrum.notes.append(f"{count} observations leave nothing to estimate the noise from. Give Residuals a sigma.")
    return Estimate(spectrum, loss, math.sqrt(loss / freedom) if freedom > 0 else math.inf, freedom, count)


def check_minimum(fitted: Fitted, found: Estimate) -> None:
    distance, degenerate = (None, []) if found.spectrum.saddle else distance_to_minimum(fitted, found, OFF_MINIMUM)
    if degenerate:
        found.spectrum.notes.append(
            f"The effect of {summarize(degenerate)} turns back at the result, as a square's does at "
            "zero. There a standard error is far too large; use profile for the interval."
        )
    if found.spectrum.saddle:
        note = "The result is a saddle, not a minimum: the loss curves down from it."
    elif distance is not None:
        note = f"The result lies {distance:.2g} standard errors from the minimum of this loss."
    else:
        return
    note += " These errors do not hold. Fit this loss and data to convergence; if you have, try check_tolerance."
    found.spectrum.notes.append(note)
    warn(note)


def distance_to_minimum(fitted: Fitted, found: Estimate, tolerance: float) -> tuple[float | None, list[str]]:
    """By the linear model, in standard errors; None if it is within `tolerance`.

    Bounds and degenerate minima hold what is on them. Also returns the parameters that are at the latter.
    """
    spectrum, noise = found.spectrum, found.noise
    scaled = spectrum.spread * spectrum.scale[:, None]
    # Along a valley that runs off to infinity, the linear model has a minimum where the loss has none.
    counted = (np.linalg.norm(scaled, axis=0) < 1e4) | (fitted.result.status != Status.CONVERGED)
    on_bound = (fitted.center == fitted.lower) | (fitted.center == fitted.upper)
    spread, barred = spectrum.spread[:, counted], scaled[on_bound][:, counted].T
    # An exact fit's errors are as small as the optimizer's last step.
    rounding = fitted.eps**0.4 * np.linalg.norm((spectrum.scale * fitted.center)[~spectrum.idle])
    slight = max(tolerance * noise, 0.0 if found.count is None else float(rounding))
    folded: list[str] = []
    while True:
        pull = spectrum.pull[counted]
        if barred.size:
            pull = pull - barred @ np.linalg.lstsq(barred, pull)[0]
        if not (distance := float(np.linalg.norm(pull))) > slight:
            break
        # A parabola that has risen again after this share of the way gains less than a slight distance would.
        step = np.where(on_bound, 0.0, spread @ pull) * min(2 * (slight / distance) ** 2, 1.0)
        may_fold = found.count is not None and barred.shape[1] < len(fitted.center)  # a Hessian knows its folds
        if (bend := find_fold(fitted, step, found.loss, noise**2) if may_fold else None) is None:
            return distance / noise, []
        folded.append(fitted.names[int(np.abs(bend * step).argmax())])
        barred = np.column_stack([barred, spread.T @ bend / np.linalg.norm(spread.T @ bend)])
    return None, list(dict.fromkeys(folded))
