"""Error control for gradients.

A state at rest has no error, so its steps grow without limit, and the derivative of those steps is then nonsense.
When a gradient is wanted, a *shadow* trajectory takes the same steps from a start and parameters that are off by about
1%. The difference of the two error estimates is the error of one directional derivative, and it may shorten the step.
Where the state itself excites every mode, that difference is a few percent of the state's error and changes nothing.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .control import is_finite
from .steps import Scalar, Vector

OFFSET = 0.01  # the relative distance at which the shadow is held
_LEAST_TRUST = 1e-2
_MOST_STRIKES = 10


class Shadow(NamedTuple):
    """The shadow's scalars for each member. The defaults are those of the start."""

    gain: Scalar = 1.0  # the share of the first offset of the parameters that is still applied
    trust: Scalar = 1.0  # shrinks and changes sign whenever the shadow leaves f's domain
    activity: Scalar = 0.0  # the largest error of the state so far
    lost: Scalar = 1.0  # 1 if the shadow must start afresh beside the state
    strikes: Scalar = 0.0  # trials that the shadow failed by far, or with NaN


@lru_cache(maxsize=32)
def pattern(size: int, start: int = 0) -> NDArray[np.float64]:
    """Fixed, irregular numbers between 0.4 and 1, so that no symmetry of a model hides a mode from the shadow."""
    index = np.arange(start + 1.0, start + size + 1.0)
    return 0.4 + 0.6 * (index * index * 0.6180339887498949 % 1.0)


def parameter_offset(xp: Any, value: Vector, direction: Vector) -> Vector:
    """Zeros move up, which keeps rates and amounts valid. All else moves towards zero, opposite to the state."""
    return xp.where(direction > 0, OFFSET * direction * xp.where(abs(value) > 0, -0.7 * value, 1.0), 0.0)


def state_offset(y: Vector, floor: Vector, direction: Vector) -> Vector:
    """`floor` is the size below which a component counts as zero."""
    return OFFSET * direction * (abs(y) + floor)


def is_active(shadow: Shadow) -> Scalar:
    return abs(shadow.trust) > _LEAST_TRUST


class Gauges(NamedTuple):
    """Norms that compare the shadow's trial step with the state's."""

    gap: Scalar  # of the difference of the error estimates, in units of the tolerance
    apart: Scalar  # of the relative difference of the ends
    start: Scalar  # finite if the shadow starts inside f's domain


def gauge(
    xp: Any, error_change: Vector, allowed: Vector, end: Vector, offset: Vector, slope: Vector, floor: Vector
) -> Gauges:
    return Gauges(xp.rms(error_change / allowed), xp.rms(offset / (abs(end) + floor)), xp.rms(slope - slope))


def weigh(
    xp: Any, shadow: Shadow, gauges: Gauges, error: Scalar, noise: Scalar, time: Scalar, target: Scalar
) -> tuple[Scalar, Scalar, Shadow]:
    """Merge the shadow's verdict on the step from `time` to `target` with the state's `error`.

    `noise` is the rounding error of `gauges.gap`. Returns the error to judge the step by, the factor that pulls the
    shadow back towards the state if the step is accepted, and the shadow's scalars apart from that factor.
    """
    pull = xp.minimum(OFFSET / (gauges.apart + 1e-300), 1.0)
    activity = xp.where(error <= 1, xp.maximum(shadow.activity, error), shadow.activity)
    # A state at rest gets a derivative as accurate as its tolerance. One that moves gets 50 times that, since a
    # tighter bound would cost many steps at every kink of f.
    allowed = xp.maximum(xp.minimum(xp.maximum(activity, 0.3 * OFFSET), 0.5), noise)
    verdict = (gauges.gap * pull - 0.25 * error) / allowed
    valid = is_finite(verdict) & is_finite(gauges.apart)
    # The shadow may shorten a step but never end a solve. When it keeps failing, at the edge of f's domain or at a jump
    # of f, it is placed anew with less trust, and in the end dropped.
    heard = is_active(shadow) & (target - time > 1e-11 * time)
    strike = ~(valid & (verdict < 100)) & (error <= 1)
    lost = strike & (~heard | ~is_finite(gauges.start) | (shadow.strikes >= _MOST_STRIKES))
    merged = xp.where(heard & ~lost, xp.maximum(error, xp.where(valid, verdict, 1e6)), error)
    trust = xp.where(lost, -0.5 * shadow.trust, shadow.trust)
    strikes = xp.where(lost, 0.0, xp.where(strike, shadow.strikes + 1, 0.98 * shadow.strikes))
    return merged, xp.where(valid, pull, 1.0), Shadow(shadow.gain, trust, activity, xp.where(lost, 1.0, 0.0), strikes)
