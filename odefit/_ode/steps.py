"""One step of each kind of method, as plain arithmetic that torch runs and the compiler records.

A *vector* is a member's flat state and a *scalar* is one number for each member. Both are tensors or numbers in the
torch engine and graph nodes in the native one. `xp` is the engine's namespace of elementwise functions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .tableaus import Method

Vector = Any
Scalar = Any

# Where a Rosenbrock step checks its dense output. On Prothero and Robinson's problem, Rodas5P's error peaks here.
_CHECKED_FRACTION = 0.45


class System(Protocol):
    """A vector field, and the linear algebra that a step needs."""

    def __call__(self, t: Scalar, y: Vector) -> Vector: ...

    def blend(self, weights: Sequence[float], vectors: Sequence[Vector], scale: Scalar = None) -> Vector:
        """`scale` times the weighted sum of the vectors."""

    def linearise(self, t: Scalar, y: Vector, shift: Scalar) -> tuple[Vector, Vector, Callable[[Vector], Vector]]:
        """f, its time derivative, and a solver for the matrix I - `shift` * Jacobian."""


class Step(NamedTuple):
    end: Vector
    stages: list[Vector]
    error: Callable[[], Vector]  # deferred, so that it stays out of the gradient's graph
    last_points: tuple[Vector, ...] = ()  # where the last two stages were evaluated, to estimate stiffness


def take_step(method: Method, system: System, t: Scalar, h: Scalar, y: Vector, slope: Vector = None) -> Step:
    """Advance `y` from `t` by the signed size `h`. `slope` is f(t, y), if it is known."""
    if method.implicit:
        return _rosenbrock_step(method, system, t, h, y)
    stages = [system(t, y) if slope is None else slope]
    previous = point = y
    for c, weights in zip(method.c, method.a, strict=True):
        previous, point = point, y + system.blend(weights, stages, h)
        stages.append(system(t + c * h, point))
    end = point if method.reuses_slope else y + system.blend(method.b, stages, h)
    return Step(end, stages, lambda: system.blend(method.error, stages, h), (previous, point))


def _rosenbrock_step(method: Method, system: System, t: Scalar, h: Scalar, y: Vector) -> Step:
    # Hairer and Wanner, Solving ODEs II, (IV.7.25), with the stages divided by h so that h may be zero.
    gamma = method.gamma
    slope, time_derivative, solve = system.linearise(t, y, gamma * h)
    drift = system.blend((gamma,), (time_derivative,), h)
    stages = [solve(system.blend((gamma, method.drift[0]), (slope, drift)))]
    for c, weights, coupling, d in zip(method.c, method.a, method.coupling, method.drift[1:], strict=True):
        slope = system(t + c * h, y + system.blend(weights, stages, h))
        stages.append(solve(system.blend((gamma, d, *(gamma * w for w in coupling)), (slope, drift, *stages))))

    def error() -> Vector:
        # On a stiff component the end of a step is accurate for any h, but its inside is not. The defect of the
        # dense output, damped by the step's own matrix, estimates the error there.
        value, derivative = _dense_weights(method, _CHECKED_FRACTION)
        slope = system(t + _CHECKED_FRACTION * h, y + system.blend(value, stages, h))
        defect = system.blend((1.0, *(-w for w in derivative)), (slope, *stages), gamma * h)
        return abs(system.blend(method.error, stages, h)) + abs(solve(defect))

    return Step(y + system.blend(method.b, stages, h), stages, error)


def _dense_weights(method: Method, fraction: float) -> tuple[list[float], list[float]]:
    """The stages' weights in the dense output and in its time derivative."""
    value = [fraction * b for b in method.b]
    derivative = list(method.b)
    for power, bend in enumerate(method.bends, start=1):
        for i, weight in enumerate(bend):
            value[i] += weight * fraction**power * (1 - fraction)
            derivative[i] += weight * fraction ** (power - 1) * (power - (power + 1) * fraction)
    return value, derivative


def curve_of(method: Method, system: System, stages: Sequence[Vector]) -> list[Vector]:
    """The chord and the bends of a step's dense output."""
    return [system.blend(weights, stages) for weights in (method.b, *method.bends)]


def mean_slope(fraction: Scalar, chord: Vector, bends: Sequence[Vector]) -> Vector:
    """The dense output's mean slope over the first `fraction` of a step. It is linear in `chord` and `bends`."""
    if not bends:
        return chord
    curve = bends[-1]
    for bend in bends[-2::-1]:
        curve = bend + fraction * curve
    return chord + (1 - fraction) * curve


def tolerance(xp: Any, y: Vector, end: Vector, rtol: Scalar, atol: Vector) -> Vector:
    return atol + rtol * xp.maximum(abs(y), abs(end))


def error_norm(xp: Any, error: Vector, end: Vector, allowed: Vector) -> Scalar:
    """The error in units of the tolerance; NaN if the step's end is not finite."""
    return xp.rms(error / allowed + (end - end))


def stiffness_norms(xp: Any, step: Step, allowed: Vector) -> tuple[Scalar, Scalar]:
    """Changes of f and of y between the last two stages. Their ratio estimates the Jacobian's largest eigenvalue.

    Hairer and Wanner, Solving ODEs II, (IV.2.26).
    """
    before, after = step.last_points
    return xp.rms((step.stages[-1] - step.stages[-2]) / allowed), xp.rms((after - before) / allowed)
