"""The iteration that BFGS and L-BFGS share. They differ only in how they store curvature."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ._line_search import LineSearch, Step, aim
from ._objective import Objective, Point, largest, read
from ._optimizer import State, Stepper, check_positive
from ._survey import MAX_COORDINATES
from ._trail import ROUNDING_STEP, Trail, begin_trail, default_xtol, is_negligible, rounding, scales
from ._verdict import examine, has_vanished, lower_point_seen, small_step

Curvature = dict[str, Any]
FIRST_REACH = 0.4  # the first trial with no curvature to go by, relative to the parameters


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
        trail: Trail = state["trail"]
        curvature = state["curvature"]
        xtol = self.xtol or default_xtol(objective)
        if trail["quiet"] >= min(8 + point.x.shape[0] // 4, 50):
            return self._restart(objective, point, state, xtol, settled=False, keep=True)
        gradient = objective.project(point.x, point.gradient)
        if curvature is None:
            typical = trail["floors"][0]
            scaled = gradient * typical
            direction = scaled / largest(scaled) * -typical
        else:
            direction = self._direction(curvature, gradient)
        if objective.box is not None:
            direction = direction * objective.free(point.x, point.gradient)
        ray = aim(objective, point, direction, trail)
        gain = -0.5 * ray.slope
        if curvature is not None and is_negligible(
            objective, trail, point.value, ray.size, gain, xtol * trail["strictness"]
        ):
            # Steps that shrink only slowly also lead into an inflection.
            proven = ray.size <= 0.4 * trail["last_size"] and self._is_proven(objective, point, state)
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
        step = search.run()
        if step is None:
            state = {**state, "trail": {**trail, "noise": search.noise}}
            return self._restart(objective, point, state, xtol, settled=False, keep=False)
        return step.point, self._advance(objective, point, step, state)

    def _advance(self, objective: Objective, point: Point, step: Step, state: State) -> State:
        moved, change = step.point.x - point.x, step.point.gradient - point.gradient
        if objective.box is not None:
            change = change * (moved != 0)
        curvature, (before, after) = state["curvature"], step.slopes
        product = after - before
        # A step that is mostly rounding has left its ray, and a product that underflows cannot be divided by.
        measured = step.trail["last_size"] > ROUNDING_STEP * objective.eps and product > rounding(objective, 0.0)
        if measured and product > -1e-6 * before:
            if curvature is None:
                curvature = self._first_curvature(step.trail, change, product)
                expected = product
            else:
                expected = -before * step.bracket[1].step if step.wolfe else product
            curvature = self._learn(curvature, moved, change, product, expected)
        size = point.x.shape[0]
        near = step.wolfe and step.trail["last_reach"] < 0.1 and size <= MAX_COORDINATES
        low, high = step.bracket
        fell_short = after < 0.3 * before < 0 < product and high.step >= 1
        return {
            "trail": step.trail,
            "curvature": curvature,
            "shortfall": high.step * -before / product if fell_short else 1.0,
            "recent": (moved, *state["recent"][: 2 * size + 2]) if near else (),
            "search": {
                "bracket": (low.device_step, high.device_step),
                "slopes": (low.device_slope, high.device_slope),
            },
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
        return restart.point, {**state, "trail": restart.trail, "curvature": curvature, "recent": ()}
