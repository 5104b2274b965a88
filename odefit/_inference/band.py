"""Limits around a prediction."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._fitting.residuals import Residuals
from .._fitting.restart import host
from .._fitting.result import FitResult
from .error_analysis import ErrorAnalysis, analyse_errors, check_level, check_minimum, distance_to_minimum
from .fitted import FittedLoss

SAME_LOSS = 1e-4  # relative; two solves at the default tolerances agree better than this
SAME_MINIMUM = 0.02  # standard errors


@dataclass(frozen=True, eq=False)
class Band:
    """What `Problem.band` returns.

    Attributes:
        ts: The times.
        predicted: The prediction at each, shaped as by `Problem.predict`.
        lower: Its lower limit, in the same shape.
        upper: Its upper limit.
    """

    ts: Tensor
    predicted: Tensor
    lower: Tensor
    upper: Tensor


def prediction_band(
    loss: Callable[..., Any],
    result: FitResult,
    predict: Callable[[Any, Tensor], Tensor],
    times: Tensor,
    level: float,
    sigma: Tensor | None = None,
) -> Band:
    """Limits around `predict(p, times)` by the delta method.

    With `sigma`, the weights of the residuals, they are for a new measurement and not for the curve.
    """
    check_level(level)
    with FittedLoss(loss, result) as fitted:
        with torch.no_grad():
            predicted = predict(fitted.argument(), times)
        found = analyse_errors(fitted, likelihood=False, warns=False)
        _check_same_loss(fitted, found)
        check_minimum(fitted, found)
        _, slopes = fitted.linearize(lambda p: Residuals(predict(p, times)))
    errors, insensitive = found.errors(slopes), found.information.insensitive
    # A parameter that the data do not feel can still move a prediction, such as one after the last measurement.
    effects = np.abs(slopes * fitted.center)
    moved = effects[:, insensitive].sum(1) > fitted.eps**0.4 * (np.abs(host(predicted)).ravel() + effects.sum(1))
    errors[moved | slopes[:, insensitive & (fitted.center == 0)].any(1)] = np.inf
    errors = errors.reshape(predicted.shape)
    if sigma is not None:
        errors = np.hypot(errors, found.noise * host(sigma))
    errors[errors > 0] *= found.quantile(level)
    width = torch.from_numpy(errors).to(predicted.dtype).to(predicted.device)
    return Band(times, predicted, predicted - width, predicted + width)


def _check_same_loss(fitted: FittedLoss, found: ErrorAnalysis) -> None:
    """Another loss implies another noise model, unless it has the same minimum, as a multiple of this one does."""
    reported = fitted.result.loss
    if math.isclose(found.loss, reported, rel_tol=SAME_LOSS):
        return
    residuals, _ = fitted.linearize()  # a solve takes other steps when a gradient is wanted
    if math.isclose(residuals @ residuals, reported, rel_tol=SAME_LOSS):
        return
    if (distance := distance_to_minimum(fitted, found, SAME_MINIMUM)[0]) is not None:
        raise ValueError(
            f"result is not a fit of this problem: its loss is {reported:.7g} where the problem's is {found.loss:.7g}, "
            f"and it lies {distance:.2g} standard errors from the problem's minimum. A band holds only for the "
            "problem's own residuals. Fit the problem itself; for noise on a log scale, take the log in observe."
        )
