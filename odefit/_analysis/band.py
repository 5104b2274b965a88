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
from .model import Model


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
    loss: Callable[..., Any], model: Model, result: FitResult, ts: Any, level: float, noise: bool
) -> Band:
    """By the delta method. `loss` is the `Problem`, and the other arguments are those of its `band`."""
    check_level(level)
    times = model.read_times(ts)
    if noise and ts is not None and model.sigma is not None and model.sigma.shape == model.observed.shape:
        raise ValueError(
            "sigma was given for each value, so the noise at other times is unknown. Leave out ts or noise."
        )
    with Fitted(loss, result) as fitted:
        with torch.no_grad():
            predicted = model.predict(fitted.argument(), times)
        found = estimate(fitted, likelihood=False)
        _, slopes = fitted.linearize(lambda p: Residuals(model.predict(p, times)))
    errors, idle = found.errors(slopes), found.spectrum.idle
    # A parameter that the data do not feel can still move a prediction, such as one after the last measurement.
    effects = np.abs(slopes * np.where(fitted.center == 0, 1.0, fitted.center))
    errors[effects[:, idle].sum(1) > fitted.eps**0.4 * (np.abs(host(predicted)).ravel() + effects.sum(1))] = np.inf
    errors = errors.reshape(predicted.shape)
    if noise:
        errors = np.hypot(errors, found.noise * (1.0 if model.sigma is None else host(model.sigma)))
    errors[errors > 0] *= found.quantile(level)
    width = torch.from_numpy(errors).to(predicted.dtype).to(predicted.device)
    return Band(times, predicted, predicted - width, predicted + width)
