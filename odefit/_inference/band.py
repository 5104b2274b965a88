"""Limits around a prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._fitting.residuals import Residuals
from .._fitting.result import FitResult
from .estimate import check_level, estimate
from .fitted import Fitted, host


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
    with Fitted(loss, result) as fitted:
        with torch.no_grad():
            predicted = predict(fitted.argument(), times)
        found = estimate(fitted, likelihood=False)
        _, slopes = fitted.linearize(lambda p: Residuals(predict(p, times)))
    errors, idle = found.errors(slopes), found.spectrum.idle
    # A parameter that the data do not feel can still move a prediction, such as one after the last measurement.
    effects = np.abs(slopes * np.where(fitted.center == 0, 1.0, fitted.center))
    errors[effects[:, idle].sum(1) > fitted.eps**0.4 * (np.abs(host(predicted)).ravel() + effects.sum(1))] = np.inf
    errors = errors.reshape(predicted.shape)
    if sigma is not None:
        errors = np.hypot(errors, found.noise * host(sigma))
    errors[errors > 0] *= found.quantile(level)
    width = torch.from_numpy(errors).to(predicted.dtype).to(predicted.device)
    return Band(times, predicted, predicted - width, predicted + width)
