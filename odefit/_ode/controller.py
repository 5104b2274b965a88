"""Step control for many members at once, written without branches.

The torch engine runs it on NumPy arrays and the native engine compiles it. Every value is a float64 scalar for each
member. Time here is the distance from t0, so it starts at zero and grows in either direction of integration. It is cut
into *segments* at the knots where the problem jumps, and no step crosses a knot.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from .steps import Scalar
from .tableaus import Method

_TIME_RESOLUTION = 8 * 2.0**-52
_MOST_FRUITLESS_TRIALS = 40


class Status(IntEnum):
    RUNNING = 0
    DONE = 1
    NOT_FINITE = 2
    STEP_UNDERFLOW = 3
    MAX_STEPS = 4
    STIFF = 5  # stopped so that the stiff method can take over


class Limits(NamedTuple):
    dt: Scalar  # the fixed step; for an adaptive method the first step, or zero to choose it
    max_dt: Scalar
    max_steps: Scalar
    slack: Scalar  # a fixed step that ends this close to a knot lands on it
    resolution: Scalar  # a step below this fraction of the time may not change the state at all
    stiff_level: Scalar  # h times the largest eigenvalue, above which stability and not accuracy limits the step
    stiff_steps: Scalar  # a stiff member with more steps than this ahead stops with the status STIFF


class Progress(NamedTuple):
    """Where a member stands. The defaults are those of its start."""

    status: Scalar = 0.0
    time: Scalar = 0.0
    step_size: Scalar = 0.0
    segment: Scalar = 0.0
    entering: Scalar = 1.0  # 1 until a step of this segment is accepted
    steps: Scalar = 0.0
    rejected: Scalar = 0.0
    evaluations: Scalar = 0.0
    log_error: Scalar = -9.0  # of the last accepted step
    cautious: Scalar = 0.0  # 1 after a rejection
    fruitless: Scalar = 0.0  # recent trials that were not finite; useful steps wear the count down
    stiffness: Scalar = 0.0  # running mean of h times the largest eigenvalue
    outputs: Scalar = 0.0  # how many are written


def is_finite(x: Scalar) -> Scalar:
    return abs(x) < float("inf")


def scouting_size(xp: Any, size: Scalar, slope: Scalar, horizon: Scalar) -> Scalar:
    """The Euler step that scouts for the first step size, from the norms of y and f in units of the tolerance."""
    known = (size > 1e-5) & (slope > 1e-5) & is_finite(slope) & is_finite(size)
    return xp.minimum(xp.where(known, 0.01 * size / slope, 1e-6 * horizon), horizon)


def first_size(xp: Any, method: Method, limits: Limits, scouted: Scalar, slope: Scalar, change: Scalar) -> Scalar:
    """Hairer, Nørsett and Wanner, Solving ODEs I, section II.4. `change` is the norm of f's change over `scouted`."""
    rate = xp.maximum(slope, change / scouted)
    size = xp.minimum(100 * scouted, xp.exp(xp.log(0.01 / (rate + 1e-300)) / method.order))
    return xp.where(limits.dt > 0, limits.dt, xp.where(is_finite(rate), size, scouted))


def next_time(xp: Any, method: Method, limits: Limits, at: Progress, knot: Scalar) -> Scalar:
    """Where the next step should end."""
    if not method.adaptive:
        on_grid = (xp.floor((at.time + limits.slack) / limits.dt) + 1) * limits.dt
        return xp.where(on_grid >= knot - limits.slack, knot, on_grid)
    reach = xp.minimum(1.02 * at.step_size, (1 + 1e-9) * limits.max_dt)  # stretch, rather than leave a sliver
    return xp.where(at.time + reach >= knot, knot, at.time + xp.minimum(at.step_size, limits.max_dt))


class Trial(NamedTuple):
    target: Scalar  # the time at which it ends
    knot: Scalar  # the end of its segment
    last: Scalar  # whether that segment is the last
    horizon: Scalar  # the end of the solve
    error: Scalar  # in units of the tolerance; not finite if the step is not
    eigenvalue: Scalar


def judge(xp: Any, method: Method, limits: Limits, at: Progress, trial: Trial) -> tuple[Scalar, Progress]:
    """Whether a running member's trial step is accepted, and where the member then stands."""
    finite = is_finite(trial.error)
    accepted = trial.error <= 1 if method.adaptive else finite
    landed = accepted & (trial.target >= trial.knot)
    evaluations = at.evaluations + method.evaluations
    after = at._replace(
        time=xp.where(accepted, trial.target, at.time),
        segment=xp.where(landed & ~trial.last, at.segment + 1, at.segment),
        entering=xp.where(accepted, xp.where(landed, 1.0, 0.0), at.entering),
        steps=xp.where(accepted, at.steps + 1, at.steps),
        rejected=xp.where(accepted, at.rejected, at.rejected + 1),
        evaluations=evaluations + at.entering if method.reuses_slope else evaluations,
    )
    if method.adaptive:
        after = _adapt(xp, method, limits, at, after, trial, accepted, landed)
        status = _trouble(xp, limits, after, trial)
    else:
        status = xp.where(finite, float(Status.RUNNING), float(Status.NOT_FINITE))
    return accepted, after._replace(status=xp.where(landed & trial.last, float(Status.DONE), status))


def _adapt(
    xp: Any, method: Method, limits: Limits, at: Progress, after: Progress, trial: Trial, accepted: Any, landed: Any
) -> Progress:
    # The proportional-integral controller of Hairer and Wanner, Solving ODEs II, section IV.2.
    size, finite = trial.target - at.time, is_finite(trial.error)
    log_error = xp.log(trial.error + 1e-30)
    exponent = xp.where(accepted, 0.2 * at.log_error - 0.85 * log_error, -log_error) / method.order
    # Near a kink of f, step sizes depend chaotically on rounding. On a grid they do not, so both engines take the same
    # steps. Small changes get a fine grid, which keeps the solution nearly smooth in its parameters.
    grid = xp.where(abs(exponent) > 0.3, 2.0**5, 2.0**14)
    exponent = xp.floor(xp.minimum(exponent, 3.0) * grid) / grid
    factor = xp.minimum(xp.maximum(0.9 * xp.exp(exponent), 0.2), xp.where(at.cautious > 0, 1.0, 10.0))
    proposal = size * xp.where(finite, factor, 0.1)
    informative = accepted & ~landed  # a step cut short by a knot says little about the right size
    useful = accepted & (size > limits.resolution * at.time)
    stiffness = xp.where(is_finite(trial.eigenvalue), xp.minimum(size * trial.eigenvalue, 5.0), 0.0)
    return after._replace(
        step_size=xp.where(landed, xp.maximum(proposal, at.step_size), proposal),
        log_error=xp.where(informative, xp.maximum(log_error, -9.0), at.log_error),
        cautious=xp.where(accepted, 0.0, 1.0),
        fruitless=xp.where(useful, 0.8 * at.fruitless, xp.where(finite, at.fruitless, at.fruitless + 1)),
        stiffness=xp.where(informative, at.stiffness + 0.1 * (stiffness - at.stiffness), at.stiffness),
    )


def _trouble(xp: Any, limits: Limits, at: Progress, trial: Trial) -> Scalar:
    spent = at.steps + at.rejected - at.segment  # a step that lands on a knot is free
    ahead = (trial.horizon - at.time) / xp.minimum(at.step_size, limits.max_dt)
    too_long = (ahead > limits.stiff_steps) | ((spent + ahead > limits.max_steps) & is_finite(limits.stiff_steps))
    too_small = at.step_size <= _TIME_RESOLUTION * at.time + 1e-300
    status = xp.where(spent >= limits.max_steps, float(Status.MAX_STEPS), float(Status.RUNNING))
    status = xp.where(too_long & (at.stiffness > limits.stiff_level), float(Status.STIFF), status)
    cause = xp.where(at.fruitless >= 1, float(Status.NOT_FINITE), float(Status.STEP_UNDERFLOW))
    return xp.where(too_small | (at.fruitless >= _MOST_FRUITLESS_TRIALS), cause, status)
