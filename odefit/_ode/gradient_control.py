"""Error control for gradients. docs/gradients.md derives it, and each constant has a test that fails without it.

A state at rest has no error, so its steps grow without limit, and the derivative of those steps is then nonsense.
When a gradient is wanted, a *shadow* trajectory takes the same steps from a start and inputs that are slightly off.
The difference of the two error estimates is the error of one directional derivative, and it may shorten the step.
Where the state itself excites every mode, that difference is a small part of the state's error and changes nothing.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .controller import Progress
from .namespaces import Elementwise, Scalar, ScalarOps, Vector, VectorOps, is_finite
from .steps import Trial
from .tableaus import Method
from .tolerances import Accuracy, Scales

# The offset's size, relative to the state.
MAX_OFFSET = 1e-2
ROUNDING_HEADROOM = 1e5  # it shrinks while this many rounding errors fit in rtol, so that no nonlinearity saturates
PEAK_SHARE = 1e-2  # a component that passes through zero is measured against this share of its peak
SEED_SHARE = 1e-2  # one that rests at zero, against this share of the typical component
SEED_DECAY = 0.5  # in each step, once it has a size of its own
EXCITATION = 1e-3  # times rtol, added in each step: a damped mode would die out, and leave its stability unguarded

# What the derivative's error may be.
AT_REST = 0.3  # times the tolerance, for a component without an error of its own
MAX_ACTIVITY = 0.5  # one with an error may have 1 / MAX_OFFSET times that error, or every kink would cost many steps
ACTIVITY_DECAY = 0.9
ERROR_RELIEF, MAX_RELIEF = 100.0, 0.3
ROUNDING_ULPS = 4.0  # in an error estimate
STABILITY_MARGIN = 0.92  # of the method's limit. At the limit errors do not decay, and their derivatives pile up
MOVED = 0.01
PATIENCE = 1e-9

# The inputs' offsets.
WEAK_INPUT = 1e3  # one whose whole effect is this much below the wanted one is moved by more than its own size
CALIBRATION_SPACING = 8.0  # their effects are measured again when the number of steps has grown by this factor

# The shadow may shorten a step, but never end a solve.
FAR = 100.0  # an error that shortening hardly cures: a jump of f, or the edge of its domain
MAX_FAILURES, FAILURE_DECAY = 10, 0.98  # after these it is placed anew: nearer, and on the other side
SEED_RETREAT = 1e-10
MIN_TRUST = 1e-2  # below this it stops, and the solve says so
MIN_STEP = 1e-11  # relative to the time


class Shadow(NamedTuple):
    """The shadow's scalars for each member. The defaults are those of the start."""

    gain: Scalar = 1.0  # the share of the inputs' first offsets that is still applied
    trust: Scalar = 1.0  # scales the offsets; it halves and changes sign whenever the shadow is placed anew
    seed_share: Scalar = 1.0  # scales those that rest on a guess
    restart: Scalar = 1.0  # 1 if the shadow must be placed anew
    failures: Scalar = 0.0  # recent trials that it failed by far, or with NaN
    calibration: Scalar = 0.0  # the step at which the inputs' effects are next measured
    travel: Scalar = 0.0


class Perturbation(NamedTuple):
    """The shadow's vectors. All start at zero."""

    offset: Vector  # from the state
    seed: Vector  # stands for the size of a component that has none of its own
    activity: Vector  # the state's largest recent error, in units of the tolerance


class Norms(NamedTuple):
    """How the shadow's trial step compares with the state's."""

    error: Scalar  # the difference of the error estimates, in units of what is allowed
    distance: Scalar  # the relative difference of the ends
    start: Scalar  # finite if the shadow starts inside f's domain
    eigenvalue: Scalar  # the Jacobian's, for the mode that the difference is in


def pattern(size: int, start: int = 0) -> NDArray[np.float64]:
    """Fixed, irregular numbers between 0.4 and 1, so that no symmetry of a model hides a mode from the shadow."""
    index = np.arange(start + 1.0, start + size + 1.0)
    return 0.4 + 0.6 * (index * index * 0.6180339887498949 % 1.0)


def is_active(shadow: Shadow) -> Scalar:
    return abs(shadow.trust) > MIN_TRUST


def relative_offset(xp: ScalarOps, accuracy: Accuracy, shadow: Shadow) -> Scalar:
    """The signed size of a fresh offset."""
    return (
        MAX_OFFSET * shadow.trust * xp.minimum(xp.maximum(ROUNDING_HEADROOM * accuracy.eps / accuracy.rtol, 1e-3), 1.0)
    )


def excitation(xp: ScalarOps, accuracy: Accuracy, offset: Scalar) -> Scalar:
    """The signed relative size of what every explicit step adds to the offset. It must survive rounding."""
    size = EXCITATION * xp.maximum(accuracy.rtol * abs(offset) / MAX_OFFSET, 8e3 * accuracy.eps)
    return xp.where(offset < 0, -size, size)


def first_seed(vp: VectorOps, scales: Scales, moving: Vector) -> Vector:
    return vp.where(moving, 0.0, SEED_SHARE * scales.typical)


def component_sizes(vp: VectorOps, scales: Scales, perturbation: Perturbation, y: Vector, tiny: Scalar) -> Vector:
    return abs(y) + vp.maximum(PEAK_SHARE * scales.peak, perturbation.seed) + vp.factor(tiny)


def measured_effect(ops: Elementwise, gradient: Vector, before: Vector) -> Vector:
    """An input that has no effect at one time may have had one at another."""
    return ops.where(is_finite(gradient) & (abs(gradient) > 0), abs(gradient), before)


def input_offset(ops: Elementwise, value: Vector, effect: Vector, additive: Vector) -> Vector:
    """How far an input moves for a relative offset of one.

    Most move towards zero by a part of their own size. One at or near zero has no size, so it moves up by what would
    change the state by its own size, 1 / `effect`. That is bounded by `additive`, what it takes if the input is simply
    added to dy/dt, since an input may also have little effect only for now.
    """
    needed = 1 / effect
    weak = (WEAK_INPUT * abs(value) < needed) & (needed < 100 * additive)
    return ops.where(abs(value) > 0, ops.where(weak, needed, -0.7 * value), ops.minimum(needed, additive + 1))


def _patience(xp: ScalarOps, at: Progress) -> Scalar:
    return xp.minimum(PATIENCE * at.steps * at.steps * at.steps, 1.0)


def _least_error(xp: ScalarOps, accuracy: Accuracy, offset: Scalar, at: Progress) -> Scalar:
    """What the difference of the error estimates may always be, in units of the tolerance."""
    share = abs(offset) / MAX_OFFSET
    return xp.maximum(
        xp.maximum(AT_REST * abs(offset), share * 0.5 * _patience(xp, at)), ROUNDING_ULPS * accuracy.eps / accuracy.rtol
    )


def compare(
    xp: ScalarOps, vp: VectorOps, accuracy: Accuracy, scales: Scales, shadow: Shadow, before: Perturbation,
    state: Trial, beside: Trial, allowed: Vector, at: Progress,
) -> tuple[Norms, Perturbation]:  # fmt: skip
    """Also returns the perturbation as it will be if the step is accepted, before it is pulled back."""
    offset, difference = relative_offset(xp, accuracy, shadow), beside.end - state.end
    # A shadow that is farther off than a component has ever been from zero gives that component its size.
    implied = vp.minimum(
        abs(difference) / vp.factor(abs(offset)),
        vp.factor(SEED_SHARE * shadow.seed_share) * vp.total(scales.peak + scales.typical),
    )
    seed = vp.where(scales.peak > 0, SEED_DECAY * before.seed, before.seed)
    seed = vp.where(abs(difference) > scales.peak + abs(state.end), vp.maximum(seed, implied), seed)
    activity = vp.minimum(vp.maximum(abs(state.error) / allowed, ACTIVITY_DECAY * before.activity), MAX_ACTIVITY)
    after = Perturbation(difference, seed, activity)

    size = component_sizes(vp, scales, after, state.end, accuracy.tiny)
    allowed = vp.maximum(allowed, vp.factor(accuracy.rtol) * size)
    share = vp.maximum(
        vp.factor(abs(offset) / MAX_OFFSET) * activity, vp.factor(_least_error(xp, accuracy, offset, at))
    )
    change, move = (vp.rms((a - b) / size) for a, b in zip(beside.probe, state.probe, strict=True))
    error = vp.rms((beside.error - state.error) / allowed / share)
    return Norms(error, vp.rms(difference / size), vp.rms(beside.dydt - beside.dydt), change / move), after


def combine(
    xp: ScalarOps, method: Method, accuracy: Accuracy, shadow: Shadow, norms: Norms, error: Scalar, move: Scalar,
    at: Progress, target: Scalar,
) -> tuple[Scalar, Scalar, Shadow]:  # fmt: skip
    """Combine the derivative's error in the step to `target` with the state's `error`.

    Returns the error to judge the step by, the factor that pulls the shadow back towards the state if the step is
    accepted, and the shadow's new scalars.
    """
    offset, h = relative_offset(xp, accuracy, shadow), target - at.time
    pull = xp.minimum(abs(offset) / (norms.distance + 1e-300), 1.0)
    noise = ROUNDING_ULPS * accuracy.eps / accuracy.rtol
    own = (
        norms.error * pull
        - xp.minimum(ERROR_RELIEF * error, MAX_RELIEF)
        - 0.5 * noise / _least_error(xp, accuracy, offset, at)
    )
    valid = is_finite(own) & is_finite(norms.distance)
    travel = shadow.travel + move
    moved = travel / MOVED
    strictness = xp.maximum(xp.maximum(moved * (0.1 + moved), _patience(xp, at)), xp.maximum(4 * noise, 1e-6))
    demand = xp.maximum(error / xp.minimum(strictness, 1.0), xp.where(valid, own, 1e6))
    if not method.implicit:
        edge = xp.minimum(h * norms.eigenvalue / (STABILITY_MARGIN * method.stability_limit), 1.5) ** method.order
        demand = xp.where((at.stiffness > 1) & (edge > demand), edge, demand)

    failed, heard = ~(demand < FAR) & (error <= 1), h > MIN_STEP * at.time
    restart = failed & (~heard | ~is_finite(norms.start) | (shadow.failures >= MAX_FAILURES))
    combined = xp.where(heard & ~restart, demand, error)
    accepted, pull = combined <= 1, xp.where(valid, pull, 1.0)
    after = Shadow(
        gain=xp.where(accepted, pull * shadow.gain, shadow.gain),
        trust=xp.where(restart, -0.5 * shadow.trust, shadow.trust),
        seed_share=xp.where(restart, SEED_RETREAT * shadow.seed_share, shadow.seed_share),
        restart=xp.where(restart, 1.0, 0.0),
        failures=xp.where(restart, 0.0, xp.where(failed, shadow.failures + 1, FAILURE_DECAY * shadow.failures)),
        calibration=xp.where(restart, 0.0, shadow.calibration),
        travel=xp.where(accepted, travel, shadow.travel),
    )
    return combined, pull, after
