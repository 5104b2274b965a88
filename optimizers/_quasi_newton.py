"""The iteration that BFGS and L-BFGS share. They differ only in how they store curvature."""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ._line_search import BOLD, DECREASE, FLATTENING, LineSearch, Ray, Step, Trial, aim, measure
from ._objective import Objective, Point
from ._optimizer import State, Stepper, check_positive
from ._survey import MAX_COORDINATES
from ._trail import (
    ROUNDING_STEP,
    Trail,
    begin_trail,
    default_xtol,
    extend_trail,
    is_negligible,
    rounding,
    scales,
)
from ._vectors import largest, read
from ._verdict import examine, has_vanished, lower_point_seen, small_step

Curvature = dict[str, Any]
Ahead = tuple[Tensor, Tensor] | None  # the next direction, as a vector and a column, where learning gives it for free
FIRST_REACH = 0.4  # the first trial with no curvature to go by, relative to the parameters
NEAR = 0.1  # a step of less reach than this tries the curvature of the place where it ends
SHORT_SLOPE = 0.3  # a step fell short if this share of the slope is left


@dataclass(frozen=True)
class QuasiNewton(Stepper):
    """A line search along minus an inverse Hessian, learnt from steps and changes of gradient, times the gradient.

    Entries pressed against a bound are left out of both the direction and what is learnt, so on each face of the box
    this is the plain method in the free entries.
    """

    _: KW_ONLY
    initial_stepnorm: float | None = None
    xtol: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("initial_stepnorm", "xtol"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))

    @abstractmethod
    def _diagonal(self, diagonal: Tensor) -> Curvature:
        """The curvature of a diagonal inverse Hessian."""

    @abstractmethod
    def _learn(self, curvature: Curvature, step: Tensor, change: Tensor, product: float, expected: float) -> Curvature:
        """Take in a step and its change of gradient, whose positive `product` was `expected` to be so large."""

    def _learn_whole(
        self, state: State, step: Tensor, first: Tensor, last: Tensor, before: float, after: float
    ) -> tuple[Curvature, Ahead]:
        """`_learn` for a step that was exactly the direction, given the gradients and slopes at its two ends."""
        return self._learn(state["curvature"], step, last.sub(first), after - before, -before), None

    @abstractmethod
    def _direction(self, curvature: Curvature, gradient: Tensor) -> Tensor:
        """Minus the inverse Hessian times `gradient`."""

    def _first_trial(self, state: State) -> float:
        """The first step to try. `state["shortfall"]` is the step at which the last search's slope would vanish."""
        return 1.0

    def _init(self, objective: Objective, point: Point) -> State:
        return {
            "trail": begin_trail(objective, point),
            "curvature": None,
            "recent": (),
            "search": None,
            "shortfall": 1.0,
        }

    def _step(self, objective: Objective, point: Point, state: State) -> tuple[Point, State]:
        """Take the whole step if nothing about it calls for care, and leave every other case to `_search`.

        Most iterations are of this kind, and on a small problem the general way costs more than their arithmetic.
        """
        trail, curvature = state["trail"], state["curvature"]
        stretched = state["shortfall"] != 1 and self._first_trial(state) != 1
        troubled = stretched or trail["quiet"] or trail["hemmed"] or trail["last_reach"] > BOLD
        if troubled or curvature is None or objective.box is not None:
            return self._search(objective, point, state)
        x, gradient, ahead = point.x, point.gradient, state.get("ahead")
        direction = ahead[0] if ahead else self._direction(curvature, gradient)
        device_slope = gradient.dot(direction)
        before, reach, size = measure(objective, trail, direction, device_slope)
        # These keep clear of convergence, and of steps that rounding or underflow would change.
        if not (
            0 < reach <= 1 and size > 1e-7 + 1e4 * objective.eps + (self.xtol or 0) and -math.inf < before < -1e-30
        ):
            return self._search(objective, point, state, Ray(direction, device_slope, before, reach, size))
        new, tried, bracket = objective.evaluate(x.add(direction)), None, objective.zero_and_one
        if new is not None:
            new_gradient = new.gradient
            end_slope = new_gradient.dot(direction)
            (after,) = objective.read(new, end_slope)
            if abs(after) <= -FLATTENING * before and new.value <= point.value + DECREASE * before and not new.failed:
                trail = extend_trail(objective, trail, point, new, (before, after), (reach, size), trail["noise"])
                curvature, ahead = self._learn_whole(state, direction, gradient, new_gradient, before, after)
                return new, {
                    "trail": trail,
                    "curvature": curvature,
                    "ahead": ahead,
                    "shortfall": before / (before - after) if after < SHORT_SLOPE * before else 1.0,
                    "recent": _remember(objective, state, direction) if reach < NEAR else (),
                    "search": {"bracket": bracket, "slopes": (device_slope, end_slope)},
                }
            if math.isfinite(after) and not new.failed:
                tried = Trial(bracket[1], 1.0, new, end_slope, after, new.value)
        ray = Ray(direction, device_slope, before, reach, size)
        return self._search(objective, point, state, ray, tried or Trial(bracket[1], 1.0, None, bracket[1]))

    def _aim(self, objective: Objective, point: Point, state: State) -> Ray:
        gradient, free = point.gradient, None
        if objective.box is not None:
            free = objective.free(point.x, gradient)
            gradient = gradient * free
        if state["curvature"] is None:
            typical = state["trail"]["floors"][0]
            scaled = gradient * typical
            direction = scaled.div(largest(scaled)).mul_(typical).neg_()
        else:
            direction = self._direction(state["curvature"], gradient)
        return aim(objective, point, direction if free is None else direction * free, state["trail"])

    def _search(
        self, objective: Objective, point: Point, state: State, ray: Ray | None = None, tried: Trial | None = None
    ) -> tuple[Point, State]:
        """An iteration in full, going on from the `ray` and the trial of its whole step if these are known."""
        trail: Trail = state["trail"]
        curvature = state["curvature"]
        xtol = self.xtol or default_xtol(objective)
        if trail["quiet"] >= min(8 + objective.size // 4, 50):
            return self._restart(objective, point, state, xtol, settled=False, keep=True)
        ray = ray or self._aim(objective, point, state)
        gain = -0.5 * ray.slope
        if curvature is not None and is_negligible(
            objective, trail, point.value, ray.size, gain, xtol * trail["strictness"]
        ):
            # Steps that shrink only slowly also lead into an inflection.
            proven = ray.size <= 0.4 * trail["last_size"] and gain >= 0 and self._is_proven(objective, point, state)
            if proven or (ray.descends and has_vanished(objective, point, trail, ray.direction, gain)):
                raise small_step(ray.size, xtol)
            return self._restart(objective, point, state, xtol, settled=True, keep=True)
        if not ray.descends:
            return self._restart(objective, point, state, xtol, settled=True, keep=False)
        if curvature is not None:
            search = LineSearch(objective, point, ray, trail, self._first_trial(state))
        elif state["search"] is None and self.initial_stepnorm is not None:
            longest = self.initial_stepnorm / read(ray.direction.norm())[0]
            search = LineSearch(objective, point, ray, trail, longest, longest, guessed=True)
        else:
            search = LineSearch(objective, point, ray, trail, FIRST_REACH / ray.reach, guessed=True)
        step = search.run(tried)
        if step is None:
            state = {**state, "trail": {**trail, "noise": search.noise}}
            return self._restart(objective, point, state, xtol, settled=False, keep=False)
        return step.point, self._advance(objective, point, step, state)

    def _advance(self, objective: Objective, point: Point, step: Step, state: State) -> State:
        moved, change = step.point.x.sub(point.x), step.point.gradient.sub(point.gradient)
        if objective.box is not None:
            change = change * ((moved != 0) & objective.free(point.x, point.gradient))
        curvature, trail, (before, after) = state["curvature"], step.trail, step.slopes
        product = after - before
        # A step that is mostly rounding has left its ray, and a product that underflows cannot be divided by.
        measured = trail["last_size"] > ROUNDING_STEP * objective.eps and product > rounding(objective, 0.0)
        if measured and product > -1e-6 * before:
            if curvature is None:
                curvature = self._first_curvature(trail, change, product)
                expected = product
            else:
                expected = -before * step.length if step.wolfe else product
            curvature = self._learn(curvature, moved, change, product, expected)
        fell_short = after < SHORT_SLOPE * before < 0 < product and step.length >= 1
        return {
            "trail": trail,
            "curvature": curvature,
            "shortfall": step.length * -before / product if fell_short else 1.0,
            "recent": _remember(objective, state, moved) if step.wolfe and trail["last_reach"] < NEAR else (),
            "search": step.search,
        }

    def _first_curvature(self, trail: Trail, change: Tensor, product: float) -> Curvature:
        """The typical sizes, scaled to fit one measurement (Shanno and Phua, 1978), with no overflow on the way."""
        typical = trail["floors"][0]
        scaled = change * typical / product
        return self._diagonal(typical * (typical / scaled.dot(scaled) / product))

    def _is_proven(self, objective: Objective, point: Point, state: State) -> bool:
        """Whether the last steps have tried the curvature in every free direction, so that a small step means much."""
        trail: Trail = state["trail"]
        if not (state["recent"] and trail["consistent"] and trail["last_size"] <= objective.eps**0.25):
            return False
        # In float32 a step of xtol is long enough to hide an everyday narrow valley.
        if objective.eps > 1e-10 or lower_point_seen(objective, point, trail) is not None:
            return False
        steps = torch.stack(state["recent"]) / scales(trail, point.x)[0]
        steps = steps / steps.abs().amax(1, keepdim=True)
        held = ~objective.free(point.x, point.gradient)
        coverage = steps.nan_to_num(0.0).T @ steps.nan_to_num(0.0) + torch.diag(held.to(steps.dtype))
        return read(torch.linalg.eigvalsh(coverage)[0])[0] > 1e-3

    def _restart(
        self, objective: Objective, point: Point, state: State, xtol: float, settled: bool, keep: bool
    ) -> tuple[Point, State]:
        """Have the point examined, and go on with the measured curvature if it is no minimum."""
        restart = examine(objective, point, state["trail"], xtol, settled)
        curvature = None
        if restart.survey is not None:
            # A survey of a few directions cannot replace what was learnt about all the others.
            curvature = state["curvature"] if keep and not restart.survey.by_coordinate else None
            for step, change in restart.survey.pairs():
                curvature = curvature or self._first_curvature(restart.trail, change, 1.0)
                curvature = self._learn(curvature, step, change, 1.0, 1.0)
        return restart.point, {**state, "trail": restart.trail, "curvature": curvature, "recent": (), "ahead": None}


def _remember(objective: Objective, state: State, step: Tensor) -> tuple[Tensor, ...]:
    """The latest steps, enough of them to try every direction of a small problem."""
    size = objective.size
    return (step, *state["recent"][: 2 * size + 2]) if size <= MAX_COORDINATES else ()
