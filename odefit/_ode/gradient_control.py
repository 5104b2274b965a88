"""Error control for gradients.

A state at rest has no error, so its steps grow without limit, and the derivative of those steps is then nonsense.
When a gradient is wanted, a *shadow* trajectory takes the same steps from a start and parameters that are slightly off.
The difference of the two error estimates is the error of one directional derivative, and it may shorten the step.
Where the state itself excites every mode, that difference is a small part of the state's error and changes nothing.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .controller import Progress, is_finite
from .steps import Scalar, Vector
from .tableaus import Method

OFFSET = 0.01  # the largest relative distance at which the shadow is held
_MOVED = 0.01  # a state whose relative path is shorter than this is at rest
_STABLE = 3.2  # h times the eigenvalue; Tsit5 is stable up to 3.5 and Dopri5 up to 3.3
_LEAST_TRUST = 1e-2
_MOST_STRIKES = 10


class Precision(NamedTuple):
    """What the dtype and the tolerance allow."""

    noise: Scalar  # the rounding error of an error estimate, in units of the tolerance
    closeness: Scalar  # scales the offset down, so that no nonlinearity saturates and no kink is smeared
    kick: Scalar  # relative; see `kick`
    least_kick: Scalar

    @classmethod
    def of(cls, method: Method, rtol: float, eps: float) -> "Precision":
        closeness = min(max(1e5 * eps / rtol, 1e-3), 1.0)
        explicit = float(not method.implicit)
        return cls(4 * eps / rtol, closeness, explicit * 1e-3 * rtol, explicit * 8 * eps)


class Shadow(NamedTuple):
    """The shadow's scalars for each member. The defaults are those of the start."""

    gain: Scalar = 1.0  # the share of the parameters' first offset that is still applied
    trust: Scalar = 1.0  # shrinks and changes sign whenever the shadow leaves f's domain
    travel: Scalar = 0.0  # the relative length of the state's path
    lost: Scalar = 1.0  # 1 if the shadow must start afresh beside the state
    strikes: Scalar = 0.0  # recent trials that the shadow failed by far, or with NaN


@lru_cache(maxsize=32)
def pattern(size: int, start: int = 0) -> NDArray[np.float64]:
    """Fixed, irregular numbers between 0.4 and 1, so that no symmetry of a model hides a mode from the shadow."""
    index = np.arange(start + 1.0, start + size + 1.0)
    return 0.4 + 0.6 * (index * index * 0.6180339887498949 % 1.0)


def is_active(shadow: Shadow) -> Scalar:
    return abs(shadow.trust) > _LEAST_TRUST


def reach(shadow: Shadow, precision: Precision) -> Scalar:
    """The signed relative size of a fresh offset."""
    return OFFSET * shadow.trust * precision.closeness


def kick(xp: Any, shadow: Shadow, precision: Precision) -> Scalar:
    """The relative size of what every step adds to the offset.

    Without it a damped mode dies out in rounding, and nothing then holds an explicit step inside its stability region.
    """
    size = xp.maximum(precision.kick * abs(reach(shadow, precision)) / OFFSET, precision.least_kick)
    return xp.where(shadow.trust < 0, -size, size)


def parameter_offset(xp: Any, value: Vector, direction: Vector) -> Vector:
    """Zeros move up, which keeps rates and amounts valid. All else moves towards zero, opposite to the state."""
    return xp.where(direction > 0, direction * xp.where(abs(value) > 0, -0.7 * value, 1.0), 0.0)


def _patience(xp: Any, at: Progress) -> Scalar:
    """Nears 1 after a thousand steps. Demands are relaxed by then, in case they only chase f's rounding errors."""
    return xp.minimum(1e-9 * at.steps * at.steps * at.steps, 1.0)


def bounds(xp: Any, shadow: Shadow, precision: Precision, at: Progress) -> tuple[Scalar, Scalar]:
    """The shadow's size as a share of the usual one, and the least error that it must allow."""
    share = abs(reach(shadow, precision)) / OFFSET
    return share, xp.maximum(share * xp.maximum(0.3 * OFFSET, 0.5 * _patience(xp, at)), precision.noise)


class Gauges(NamedTuple):
    """Norms that compare the shadow's trial step with the state's."""

    gap: Scalar  # of the difference of the error estimates, in units of what is allowed
    apart: Scalar  # of the relative difference of the ends
    start: Scalar  # finite if the shadow starts inside f's domain
    move: Scalar  # of the state's relative change
    eigenvalue: Scalar  # the shadow's estimate of the Jacobian's largest


class Path(NamedTuple):
    """One trajectory's trial step."""

    y: Vector
    slope: Vector
    end: Vector
    estimate: Vector  # of the error
    eigenvalue: Scalar


def gauge(
    xp: Any, state: Path, shadow: Path, allowed: Vector, floor: Vector, activity: Vector, share: Scalar, least: Scalar
) -> tuple[Gauges, Vector]:
    """Also returns the new `activity`: each component's largest recent error, up to half the tolerance.

    A component at rest gets a derivative as accurate as its tolerance. One that moves gets 50 times that, since a
    tighter bound would cost many steps at every kink of f. `floor` is the size below which a component counts as zero.
    """
    activity = xp.minimum(xp.maximum(abs(state.estimate) / allowed, 0.9 * activity), 0.5)
    gap = (shadow.estimate - state.estimate) / (allowed * xp.maximum(share * activity, least))
    size = abs(state.end) + floor
    vectors = gap, (shadow.end - state.end) / size, shadow.slope - shadow.slope, (state.end - state.y) / size
    return Gauges._make([*map(xp.rms, vectors), shadow.eigenvalue]), activity


def weigh(
    xp: Any, shadow: Shadow, precision: Precision, gauges: Gauges, error: Scalar, at: Progress, target: Scalar
) -> tuple[Scalar, Scalar, Shadow]:
    """Merge the shadow's verdict on the step to `target` with the state's `error`.

    Returns the error to judge the step by, the factor that pulls the shadow back towards the state if the step is
    accepted, and the shadow's new scalars.
    """
    pull = xp.minimum(abs(reach(shadow, precision)) / (gauges.apart + 1e-300), 1.0)
    rounding = 0.5 * precision.noise / bounds(xp, shadow, precision, at)[1]
    verdict = gauges.gap * pull - xp.minimum(100 * error, 0.3) - rounding
    valid = is_finite(verdict) & is_finite(gauges.apart)
    # A state that barely moves is driven by something small, whose derivative is only as accurate as that movement.
    travel = shadow.travel + gauges.move
    moved = travel / _MOVED
    strictness = xp.maximum(xp.maximum(moved * (0.1 + moved), _patience(xp, at)), xp.maximum(4 * precision.noise, 1e-6))
    demand = xp.maximum(error / xp.minimum(strictness, 1.0), xp.where(valid, verdict, 1e6))
    # At the edge of stability errors neither grow nor decay, and their derivatives pile up. Stay inside it.
    edge = xp.minimum((target - at.time) * gauges.eigenvalue / _STABLE, 1.5)
    demand = xp.where((at.stiffness > 1) & (edge**5 > demand), edge**5, demand)
    # The shadow may shorten a step but never end a solve. When it keeps failing, at the edge of f's domain or at a
    # jump of f, it is placed anew with less trust, and in the end dropped.
    heard = is_active(shadow) & (target - at.time > 1e-11 * at.time)
    strike = ~(demand < 100) & (error <= 1)
    lost = strike & (~heard | ~is_finite(gauges.start) | (shadow.strikes >= _MOST_STRIKES))
    merged = xp.where(heard & ~lost, demand, error)
    accepted, pull = merged <= 1, xp.where(valid, pull, 1.0)
    after = Shadow(
        gain=xp.where(accepted, pull * shadow.gain, shadow.gain),
        trust=xp.where(lost, -0.5 * shadow.trust, shadow.trust),
        travel=xp.where(accepted, travel, shadow.travel),
        lost=xp.where(lost, 1.0, 0.0),
        strikes=xp.where(lost, 0.0, xp.where(strike, shadow.strikes + 1, 0.98 * shadow.strikes)),
    )
    return merged, pull, after
