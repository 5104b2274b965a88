"""What a descent has learnt about its problem: the sizes of the parameters and the noise of the loss.

Every test of progress is made against these, so none depends on the loss's scale or offset.
"""

import math
from functools import lru_cache
from typing import TypedDict

import torch
from torch import Tensor

from ._floors import ZERO_SHARE, first_floors
from ._objective import Objective, Point
from ._optimizer import Finished, Status
from ._vectors import norm

ROUNDING_STEP = 30  # a step of fewer rounding units than this is mostly rounding


class Trail(TypedDict):
    origin: Tensor  # the starting point
    start_loss: float
    # (2, n). Added to |x|, row 0 gives the reach of a bold step and row 1 the scale that precision is relative to.
    floors: Tensor
    scales: Tensor  # |x| + floors, brought up to date whenever `drift`, the relative way gone since, is large
    drift: float
    noise: float  # the recent size of changes in the loss that its gradient does not explain
    noise_since_lowest: float
    lowest: float
    quiet: int  # iterations since a real step took the loss below `lowest`
    last_reach: float  # the latest step relative to each row of the scales
    last_size: float
    hemmed: bool  # whether failed trials cut the latest step short
    strictness: float  # shrinks xtol each time that a small step turned out not to mean convergence
    consistent: bool  # whether the loss changed over the latest step as its gradient said
    # The loss and the predicted gain at the previous examination, and how many in a row have gained nothing.
    examined_loss: float
    examined_gain: float
    examinations: int


def begin_trail(objective: Objective, point: Point) -> Trail:
    floors = first_floors(objective, point)
    return Trail(
        origin=point.x,
        start_loss=point.value,
        floors=floors,
        scales=point.x.abs() + floors,
        drift=0.0,
        noise=0.0,
        noise_since_lowest=0.0,
        lowest=point.value,
        quiet=0,
        last_reach=0.0,
        last_size=math.inf,
        hemmed=False,
        strictness=1.0,
        consistent=False,
        examined_loss=math.inf,
        examined_gain=math.inf,
        examinations=0,
    )


def scales(trail: Trail, x: Tensor) -> Tensor:
    """(2, n): the reach of a bold step from `x`, and the scale that precision is relative to."""
    return x.abs() + trail["floors"]


def relative_sizes(trail: Trail, step: Tensor) -> Tensor:
    """(2,): the largest entry of `step` relative to each row of the scales."""
    return norm(step.div(trail["scales"]), math.inf, 1)


def moved_to(trail: Trail, point: Point) -> Trail:
    """The trail after a jump to `point`."""
    lowest = min(point.value, trail["lowest"])
    return {
        **trail,
        "scales": scales(trail, point.x),
        "drift": 0.0,
        "lowest": lowest,
        "quiet": 0,
        "last_size": math.inf,
    }


def default_xtol(objective: Objective) -> float:
    return 1e-8 if objective.eps < 1e-10 else 1e-5


def rounding(objective: Objective, value: float) -> float:
    """The noise that any loss of this size has."""
    underflow = 1e-290 if objective.eps < 1e-10 else 1e-36
    return 2 * objective.eps * abs(value) + underflow


def is_negligible(objective: Objective, trail: Trail, value: float, size: float, gain: float, xtol: float) -> bool:
    """Whether a step of this relative `size`, predicted to lower the loss from `value` by `gain`, is not worth taking.

    Its size alone would mislead for a parameter far from zero, such as a date.
    """
    if not size <= xtol:
        return False
    slight = gain <= max(xtol * (trail["start_loss"] - value), trail["noise"], rounding(objective, value))
    return slight or size <= 4 * objective.eps


def noise_ceiling(trail: Trail, value: float) -> float:
    """A jump that is large beside both the loss and its whole fall is a feature of the loss, not noise."""
    return 0.1 * max(abs(value), trail["start_loss"] - value)


def check_runaway(objective: Objective, index: float, growth: float) -> None:
    """Raise if a parameter has run off. The numbers are those of `runaway`."""
    if growth > 1:
        raise Finished(
            Status.FAILED,
            f"{objective.name(int(index))} has grown without limit as the loss fell, so the loss seems to have no "
            "minimum. Check its sign, or give the parameter bounds.",
        )


def runaway(objective: Objective, trail: Trail, x: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that has grown most, and its size relative to the most that a minimum could plausibly need."""
    typical = trail["floors"][0].clamp(min=1.0)  # a tiny start may be a stand-in for zero
    limit = (typical * (1e40 if objective.eps < 1e-10 else 1e18)).clamp(max=1e-6 * torch.finfo(x.dtype).max)
    growth, index = (x.abs() / limit).max(0)
    return index.to(x.dtype), growth


def unexplained(change: float, first: float, second: float) -> float:
    """How far a change of the loss over a step lies outside the two that the slopes at its ends predict."""
    return max(change - max(first, second), min(first, second) - change, 0.0)


def extend_trail(
    objective: Objective,
    trail: Trail,
    before: Point,
    after: Point,
    slopes: tuple[float, float],
    sizes: tuple[float, float],
    noise: float,
) -> Trail:
    """Record a step, given the changes that the slopes at its ends predict and its two relative sizes."""
    new = trail.copy()
    (first, last), (reach, size), value = slopes, sizes, after.value
    new["last_reach"], new["last_size"], new["hemmed"] = reach, size, False
    floor, change = rounding(objective, value), value - before.value
    if first <= change <= last:
        new["consistent"], new["noise"] = True, 0.9 * noise
    else:
        excess = unexplained(change, first, last)
        # A gradient that is off by a constant moves the minimum by about excess / curvature steps.
        new["consistent"] = excess <= 50 * floor or excess * size <= 1e-4 * abs(last - first)
        # The noise falls with the loss, so an estimate fades unless steps keep confirming it.
        new["noise"] = max(0.9 * noise, excess) if excess <= 3 * noise else 0.9 * noise
    if value < trail["lowest"] - floor:
        new["lowest"], new["noise_since_lowest"] = value, noise
        new["quiet"] = 0 if size > ROUNDING_STEP * objective.eps else trail["quiet"] + 1
    else:
        new["quiet"], new["noise_since_lowest"] = trail["quiet"] + 1, max(noise, trail["noise_since_lowest"])
    new["drift"] = drift = trail["drift"] + size
    # Amid steps that are long for the precision but short for the reach, nothing turns on the exact scales.
    if drift > 0.5 and not (reach < 0.1 * size and 0.05 < size < 3 and drift < 8):
        magnitude = after.x.abs()
        if size > 3:
            new["floors"] = trail["floors"].maximum(_floor_shares(magnitude.dtype, magnitude.device).mul(magnitude))
        new["scales"], new["drift"] = magnitude.add(new["floors"]), 0.0
    return new


@lru_cache(maxsize=16)
def _floor_shares(dtype: torch.dtype, device: torch.device) -> Tensor:
    """(2, 1): the share of a parameter's largest size that each row of the floors keeps up with."""
    return torch.tensor([[0.0], [ZERO_SHARE]], dtype=dtype, device="cpu").to(device)
