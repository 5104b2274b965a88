"""The step transition: one trial step of every running member, and all that follows from it.

The torch engine calls `advance` in a loop. The native engine calls it once on graph nodes, which records it as the body
of a kernel. There a value is computed only when it is used, so one that must outlive an `update` goes through `keep`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from . import controller, gradient_control, tolerances
from .controller import Estimates, Limits, Progress, SolveStatus
from .gradient_control import Norms, OffsetSizes, Perturbation, Shadow
from .namespaces import Scalar, ScalarOps, Vector, VectorOps, is_finite
from .steps import Trial
from .tableaus import Method
from .tolerances import Accuracy, Scales

_ROUNDING_CHECKS = 4  # one rejection in this many is checked for rounding as its cause, at the cost of two calls of f
_NEAR_TIME_RESOLUTION = 1e-12  # a step, relative to the time


class Engine(Protocol):
    """What a step needs from an engine. Times are distances from t0, and `rhs` is the slope along them."""

    xp: ScalarOps
    vp: VectorOps
    method: Method
    limits: Limits
    accuracy: Accuracy
    offsets: OffsetSizes
    automatic: bool  # whether atol is
    pattern: Vector
    has_switches: Scalar  # whether the right-hand side itself changes at breakpoints

    # The state of the loop.
    horizon: Scalar  # the end of the solve
    last_segment: Scalar
    breakpoint: Scalar  # the end of the present segment
    y: Vector
    at: Progress
    scales: Scales
    shadow: Shadow
    perturbation: Perturbation

    @property
    def running(self) -> Scalar: ...

    @property
    def controls_gradient(self) -> Scalar: ...

    @property
    def restarts_shadow(self) -> Scalar:
        """Whether a gradient can enter at any breakpoint."""

    def update(self, members: Scalar, **state: Any) -> None:
        """Replace parts of the state, for the members where a condition holds."""

    def keep(self, *values: Any) -> Sequence[Any]:
        """The values as they are now."""

    def read_norms(self, *norms: Scalar) -> Sequence[Scalar]:
        """Norms as scalars that can steer. Only here does the host wait for a device."""

    def when(self, members: Scalar, body: Callable[[], Sequence[Any] | None], *otherwise: Scalar) -> Sequence[Any]:
        """Run the body, for all members, if the condition holds for any.

        Its first results are scalars, for which the other members get `otherwise`. The rest count only if it ran.
        """

    def when_any(self, components: Vector, body: Callable[[], None]) -> None:
        """Run the body if the condition holds for any component, or if asking would cost more."""

    def enter(self) -> None:
        """Begin the segment, for members that are entering one: add its impulse to `y`."""

    def rhs(self, time: Scalar, y: Vector) -> Vector: ...

    def attempt(self, target: Scalar, watched: Vector | None) -> Trial:
        """The step from `y`. See `steps.trial_of` for `watched`."""

    def attempt_shadow(self, y: Vector, gain: Scalar) -> Trial:
        """The same step from another state, with the inputs moved by `gain` times their offsets."""

    def rounding(self, offset: Vector) -> Vector:
        """See `steps.response`."""

    def calibrate(self, members: Scalar, time: Scalar, weights: Vector, additive: Vector) -> None:
        """Choose the inputs' offsets, from the gradient of `weights` times dy/dt. See `input_offset`."""

    def commit(self, accepted: Scalar) -> None:
        """Make the step's end the new `y`, and write the outputs that are due."""


def advance(engine: Engine) -> None:
    """Take one trial step."""
    xp, vp, method = engine.xp, engine.vp, engine.method
    engine.when(engine.running & (engine.at.entering > 0), lambda: _enter(engine))
    at, y = engine.at, engine.y
    [target] = engine.keep(
        xp.where(engine.running, controller.next_time(xp, method, engine.limits, at, engine.breakpoint), at.time)
    )
    if not method.adaptive:
        end = engine.attempt(target, None).end
        [error] = engine.read_norms(vp.rms(end - end))
        engine.commit(_accept_or_reject(engine, target, error, error, error))
        return

    atol = _absolute_tolerance(engine)
    trial = engine.attempt(target, tolerances.uncontrolled(vp, engine.scales, y, atol) if method.implicit else None)
    size = vp.maximum(abs(y), abs(trial.end))
    size, allowed, h = engine.keep(size, atol + vp.factor(engine.accuracy.rtol) * size, target - at.time)
    [weight] = engine.keep(1 / allowed)
    norms = (
        vp.rms(trial.error * weight + (trial.end - trial.end)),  # NaN if the end is not finite
        vp.norm_ratio(*(x * weight for x in trial.probe)),
        vp.rms((trial.end - y) * weight),
        vp.rms(vp.where(_is_by_atol(engine, size, allowed), engine.pattern, 0.0)),
    )
    error, eigenvalue, move, by_atol = _with_gradient_error(engine, trial, allowed, h, norms)

    accepted, rejected = engine.running & (error <= 1), engine.running & ~(error <= 1)
    engine.update(accepted, scales=engine.scales._replace(peak=vp.maximum(engine.scales.peak, size)))
    watched = accepted & (by_atol + at.by_atol > 0)
    engine.when(watched, lambda: _watch_atol(engine, trial, size, allowed, h, watched))
    if engine.automatic:
        engine.when(rejected, lambda: _allow_unavoidable_errors(engine, trial, allowed, h, rejected))
    engine.commit(_accept_or_reject(engine, target, error, eigenvalue, move))


def finish(engine: Engine, members: Scalar) -> None:
    """For members that have ended, sum up the evidence against the tolerances."""
    if not engine.method.adaptive:
        return
    xp, vp, at, scales = engine.xp, engine.vp, engine.at, engine.scales

    def read() -> Sequence[Scalar]:
        guess_error = tolerances.relative_guess_error(vp, engine.accuracy, scales)
        return engine.read_norms(vp.rms(guess_error), vp.rms(scales.regrowth * (1 / tolerances.MAX_REGROWTH)))

    guess_error, regrowth = engine.when(at.by_atol > 0, read, at.guess_error, at.regrowth)
    unchecked = xp.where(gradient_control.is_active(engine.shadow), 0.0, 1.0)
    doubtful = controller.is_at(at, SolveStatus.DONE) & ((guess_error > 1) | (regrowth > 1) | (unchecked > 0))
    status = xp.where(doubtful, float(SolveStatus.INACCURATE), at.status)
    found = at._replace(status=status, guess_error=guess_error, regrowth=regrowth, gradient_unchecked=unchecked)
    engine.update(members, at=found)


def _absolute_tolerance(engine: Engine) -> Vector:
    return tolerances.absolute(engine.vp, engine.accuracy, engine.scales) if engine.automatic else engine.scales.floor


def _enter(engine: Engine) -> None:
    engine.enter()
    if not engine.method.adaptive:
        return
    vp, entering = engine.vp, engine.running & (engine.at.entering > 0)

    def guess() -> None:
        engine.update(entering, scales=tolerances.after_impulse(vp, engine.accuracy, engine.scales, engine.y))

    engine.when_any(~(engine.scales.peak > 0), guess)
    engine.update(entering, scales=engine.scales._replace(peak=vp.maximum(engine.scales.peak, abs(engine.y))))
    starting = engine.running & (engine.at.evaluations < 1)
    engine.when(starting, lambda: _choose_first_step(engine))


def _choose_first_step(engine: Engine) -> None:
    xp, vp, y, at, rtol = engine.xp, engine.vp, engine.y, engine.at, engine.accuracy.rtol
    # A component at or near zero says nothing about the time scale.
    least = gradient_control.SEED_SHARE * vp.factor(rtol) * engine.scales.typical if engine.automatic else 0.0
    allowed, dydt = engine.keep(engine.scales.floor + least + vp.factor(rtol) * abs(y), engine.rhs(at.time, y))
    size, slope = engine.read_norms(vp.rms(y / allowed), vp.rms(dydt / allowed))
    [probe] = engine.keep(controller.euler_step(xp, size, slope, engine.horizon))
    [ahead] = engine.keep(engine.rhs(probe, y + vp.factor(probe) * dydt))
    [change] = engine.read_norms(vp.rms((ahead - dydt) / allowed))
    first = controller.initial_step(xp, engine.method, rtol, probe, slope, change)
    seed = gradient_control.first_seed(vp, engine.scales, abs(y) + abs(dydt) + abs(ahead) > 0)
    engine.update(
        engine.running,
        at=at._replace(
            step_size=xp.where(engine.limits.dt > 0, engine.limits.dt, first), evaluations=at.evaluations + 2
        ),
        perturbation=engine.perturbation._replace(seed=seed),
    )


def _accept_or_reject(engine: Engine, target: Scalar, *norms: Scalar) -> Scalar:
    last = engine.at.segment >= engine.last_segment
    estimates = Estimates(target, engine.breakpoint, last, engine.horizon, *norms)
    accepted, after = controller.accept_or_reject(engine.xp, engine.method, engine.limits, engine.at, estimates)
    [accepted] = engine.keep(engine.running & accepted)
    engine.update(engine.running, at=after)
    return accepted


def _is_by_atol(engine: Engine, size: Vector, allowed: Vector) -> Vector:
    return allowed > 2 * engine.vp.factor(engine.accuracy.rtol) * size


def _watch_atol(engine: Engine, trial: Trial, size: Vector, allowed: Vector, h: Scalar, accepted: Scalar) -> None:
    """Keep the evidence of what the absolute tolerance has allowed."""
    vp = engine.vp
    engine.update(accepted, at=engine.at._replace(by_atol=0 * h + 1))
    if engine.automatic:
        engine.update(accepted, scales=tolerances.with_guess_error(vp, engine.scales, abs(trial.error), allowed))
    by_atol = tolerances.is_sunk(engine.scales, size) & _is_by_atol(engine, size, allowed)

    def follow_sunk_components() -> None:
        excess, rate = vp.where(by_atol, abs(trial.error), 0.0), abs(trial.end - engine.y) / vp.factor(h)
        scales = tolerances.with_regrowth(vp, engine.scales, size, rate, excess, allowed, trial.damped)
        engine.update(accepted, scales=scales)

    engine.when_any(by_atol | (engine.scales.error > 0), follow_sunk_components)


def _allow_unavoidable_errors(engine: Engine, trial: Trial, allowed: Vector, h: Scalar, rejected: Scalar) -> None:
    xp, vp, at, accuracy = engine.xp, engine.vp, engine.at, engine.accuracy
    turn = (at.rejected + 1) / _ROUNDING_CHECKS
    checked, short = rejected & (xp.floor(turn) >= turn), rejected & (h < _NEAR_TIME_RESOLUTION * at.time)

    def allow_rounding() -> None:
        rounding = engine.rounding(tolerances.rounding_offset(vp, accuracy, engine.y, engine.pattern))
        engine.update(
            checked, scales=tolerances.with_rounding(vp, accuracy, engine.scales, rounding, abs(trial.error), allowed)
        )

    def allow_lateness() -> None:
        rate = (abs(trial.end - engine.y) + abs(trial.error)) / vp.factor(h)
        engine.update(
            short, scales=tolerances.with_time_resolution(vp, accuracy, engine.scales, rate, at.time, allowed)
        )

    engine.when(checked, allow_rounding)
    engine.when(short, allow_lateness)


def _with_gradient_error(
    engine: Engine, trial: Trial, allowed: Vector, h: Scalar, norms: Sequence[Scalar]
) -> Sequence[Scalar]:
    """Reads the state's `norms`, and raises its error and its eigenvalue to the shadow's."""
    xp, vp, count = engine.xp, engine.vp, len(Norms._fields)
    [active] = engine.keep(engine.running & engine.controls_gradient & gradient_control.is_active(engine.shadow))
    measured = engine.when(active, lambda: _step_shadow(engine, trial, allowed, active))
    error, eigenvalue, move, by_atol, *compared = engine.read_norms(*norms, *measured[:count])

    def retreat() -> None:
        shadow, perturbation = gradient_control.retreated(engine.shadow, engine.perturbation)
        engine.update(active & (engine.shadow.restart > 0), shadow=shadow, perturbation=perturbation)

    def combine() -> Sequence[Scalar]:
        found, after = Norms._make(compared), Perturbation._make(measured[count:])
        combined, pull, shadow = gradient_control.combine(
            xp, engine.offsets, engine.shadow, found, error, engine.at, h, engine.horizon
        )
        combined, pull, *scalars = engine.keep(combined, pull, *shadow)
        engine.update(active, shadow=Shadow._make(scalars))
        engine.update(active & (combined <= 1), perturbation=after._replace(offset=vp.factor(pull) * after.offset))
        engine.when(active & (engine.shadow.restart > 0), retreat)
        larger = (found.eigenvalue > eigenvalue) | ~is_finite(eigenvalue)
        return combined, xp.where(larger, found.eigenvalue, eigenvalue)

    return [*engine.when(active, combine, error, eigenvalue), move, by_atol]


def _step_shadow(engine: Engine, trial: Trial, allowed: Vector, active: Scalar) -> Sequence[Any]:
    """Its `Norms`, and then its `Perturbation` as it will be if the step is accepted."""
    xp, vp, at, scales, tiny = engine.xp, engine.vp, engine.at, engine.scales, engine.accuracy.tiny
    offset = engine.offsets.offset * engine.shadow.trust
    [size] = engine.keep(gradient_control.component_sizes(vp, scales, engine.perturbation.seed, engine.y, tiny))
    entered = (at.entering > 0) & (at.after_rejection < 1)
    due = active & ((at.steps >= engine.shadow.calibration) | (entered & engine.has_switches))
    fresh = active & ((engine.shadow.restart > 0) | (entered & engine.restarts_shadow))

    def calibrate() -> None:
        # An irregular time ahead, which no period of f can hide from. The effect is that over a step of mean length.
        time, duration = at.time + 0.618 * (engine.breakpoint - at.time), engine.horizon / (at.steps + 1)
        additive = vp.factor(xp.where(engine.shadow.seed_share < 1, 0.0, 1 / duration)) * vp.total(size)
        weights = vp.where(size > 2 * vp.factor(tiny), vp.factor(duration) * engine.pattern / size, 0.0)
        engine.calibrate(due, time, weights, additive)
        engine.update(
            due, shadow=engine.shadow._replace(calibration=gradient_control.CALIBRATION_SPACING * at.steps + 1)
        )

    def place() -> None:
        engine.update(
            fresh, perturbation=engine.perturbation._replace(offset=vp.factor(offset) * engine.pattern * size)
        )

    engine.when(due, calibrate)
    engine.when(fresh, place)
    start = engine.y + engine.perturbation.offset
    if not engine.method.implicit:
        excitation = xp.where(offset < 0, -engine.offsets.excitation, engine.offsets.excitation)
        start = start + vp.factor(excitation * gradient_control.relaxation(xp, at)) * engine.pattern * size
    beside = engine.attempt_shadow(start, engine.shadow.gain * offset)
    difference, before = beside.end - trial.end, engine.perturbation
    seed = gradient_control.with_seeds(vp, scales, engine.shadow, before.seed, difference, abs(offset))
    size = gradient_control.component_sizes(vp, scales, seed, trial.end, tiny)
    allowed = vp.maximum(allowed, vp.factor(engine.accuracy.rtol) * size)
    norms, activity = gradient_control.compare(
        xp, vp, engine.offsets, engine.shadow, before.activity, trial, beside, size, allowed, at
    )
    return [*norms, difference, seed, activity]
