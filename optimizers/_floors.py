"""The sizes of the parameters, as far as the start shows them."""

import math
import sys

import torch
from torch import Tensor

from ._objective import Objective, Point

# A parameter that has shrunk below this share of its largest size is measured against that share, as it may be
# heading for zero, where relative steps never get small.
ZERO_SHARE = 1e-3


def first_floors(objective: Objective, point: Point) -> Tensor:
    """(2, n): each parameter's natural size, and the least size that its precision is measured against."""
    # In float32 the host's wider numbers would make the CPU's steps differ visibly from another device's.
    if objective.is_short and point.x.dtype == torch.float64 and point.known_gradient is not None:
        return point.x.new_tensor(_short_floors(point.x.tolist(), point.known_gradient.tolist()))
    magnitude = point.x.abs()
    if objective.logarithmic is not None:
        magnitude = magnitude.masked_fill(objective.logarithmic, 1.0)
    floor = ZERO_SHARE * magnitude
    if objective.logarithmic is not None:
        floor = floor.masked_fill(objective.logarithmic, 1.0)
    typical = _typical_sizes(magnitude, point.known_gradient)
    return torch.stack([typical, floor.clamp(min=torch.finfo(floor.dtype).tiny)])


def _typical_sizes(magnitude: Tensor, gradient: Tensor | None) -> Tensor:
    """The natural size of each parameter, as far as the start shows it.

    A start of (500, 1e-4) may state units, or be a random draw. If it states units, the gradient is large where the
    parameter is small. So the sizes are |x| to the power by which the gradient falls with |x|, from 0 to 1.
    """
    logs, known = magnitude.log().nan_to_num_(neginf=0.0), magnitude.sign()
    mean = _mean(logs, known)
    spread = logs.sub_(mean).mul_(known)
    if gradient is None:
        return spread.add_(mean).exp_()
    slopes = gradient.abs()
    known = known * slopes.sign()
    slopes = slopes.log_().nan_to_num_(neginf=0.0).mul_(known)
    power = spread.dot((_mean(slopes, known) - slopes).mul_(known)) / (spread.dot(spread) + 1)
    # Sizes within an order of magnitude of each other count as equal.
    return (mean + torch.nn.functional.softshrink(power.clamp(0, 1) * spread, 1.0)).exp()


def _mean(values: Tensor, known: Tensor) -> Tensor:
    """The mean of `values` over the entries where `known` is 1 and not 0."""
    return values.dot(known) / known.sum().clamp_(min=1)


def _short_floors(x: list[float], gradient: list[float]) -> list[list[float]]:
    """The same in Python, which for a few numbers takes a tenth of the time."""
    magnitudes = list(map(abs, x))
    logs = list(map(math.log, filter(None, magnitudes))) or [0.0]
    mean = sum(logs) / len(logs)
    typical = [math.exp(mean)] * len(x)
    if max(logs) - mean > 1 or mean - min(logs) > 1:
        spread = [math.log(each) - mean if each else 0.0 for each in magnitudes]
        known = [index for index, slope in enumerate(gradient) if slope and x[index]]
        slopes = {index: math.log(abs(gradient[index])) for index in known}
        level = sum(slopes.values()) / max(len(known), 1)
        power = sum(spread[index] * (level - slopes[index]) for index in known) / (math.hypot(*spread) ** 2 + 1)
        power = min(max(power, 0.0), 1.0)
        typical = [math.exp(mean + math.copysign(max(power * abs(off) - 1, 0.0), off)) for off in spread]
    return [typical, [ZERO_SHARE * each + sys.float_info.min for each in magnitudes]]
