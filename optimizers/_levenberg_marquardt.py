"""Levenberg-Marquardt as a trust region scaled by the Jacobian's columns (More, 1978)."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor

from ._objective import Need, Objective, Point, read
from ._optimizer import Finished, State, Status, Stepper, check_positive
from ._trail import Trail, begin_trail, default_xtol, extend_trail, is_negligible, relative_sizes, rounding
from ._verdict import examine, lower_point_seen, small_step

MAX_TRIALS = 30


@dataclass(frozen=True)
class LevenbergMarquardt(Stepper):
    """Levenberg-Marquardt, for a loss that returns `Residuals`. It usually needs the fewest iterations.

    The Jacobian is exact, and takes one backward pass for each parameter or each residual, whichever are fewer.

    Args:
        xtol: The relative size of a step to the minimum that counts as converged: 1e-8 in float64, 1e-5 in float32.
        max_iter: The most iterations.

    Example:
        >>> result = odefit.fit(lambda p: odefit.Residuals(model(p), data), start, LevenbergMarquardt())
    """

    _: KW_ONLY
    xtol: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.xtol is not None:
            check_positive("xtol", self.xtol)

    @property
    def name(self) -> str:
        return "lm"

    @property
    def _need(self) -> Need:
        return "residuals"

    def _init(self, objective: Objective, point: Point) -> State:
        model = _linearize(objective, point, point.x, None, torch.zeros_like(point.x))
        if model is None:
            raise Finished(Status.FAILED, f"The Jacobian cannot be computed at the start: {objective.failure}.")
        return {**model, "trail": begin_trail(objective, point), "radius": model["extent"] or math.sqrt(point.value)}

    def _step(self, objective: Objective, point: Point, state: State) -> tuple[Point, State]:
        trail: Trail = state["trail"]
        xtol = self.xtol or default_xtol(objective)
        if point.value == 0:
            raise Finished(Status.CONVERGED, "Every residual is zero.")
        # With residuals left the steps shrink only linearly, and stop mattering long before they reach xtol.
        enough = 10 * xtol if state["gain"] <= objective.eps**0.7 * point.value else xtol
        near = trail["consistent"] and trail["last_reach"] < 0.1
        proven = near and state["regular"] and lower_point_seen(objective, point, trail) is None
        negligible = partial(is_negligible, objective, trail, point.value, state["size"], state["gain"])
        # A sum of squares has no lower to go than zero, however many ways there are to get there.
        exact = point.value <= min(2 * state["gain"], objective.eps * trail["start_loss"])
        if (proven or exact) and negligible(enough):
            raise small_step(state["size"], enough)
        if negligible(xtol * trail["strictness"]) or trail["quiet"] >= 5:
            return self._restart(objective, point, state, xtol, settled=trail["quiet"] < 5)
        radius, noise = state["radius"], 4 * rounding(objective, point.value)
        for _ in range(MAX_TRIALS):
            step = _constrained_step(objective, point, state, radius)
            trial = objective.evaluate(objective.clip(point.x + step), "residuals")
            if trial is None:
                radius = 0.1 * min(radius, state["length"])
                continue
            moved = trial.x - point.x
            sizes = relative_sizes(trail, moved)
            packet = _gain(state, moved), (moved * state["scale"]).norm(), moved.dot(point.gradient), sizes
            best = objective.best
            gain, length, slope, reach, size = objective.read(trial, *packet)
            fall = -math.inf if trial.failed else point.value - trial.value
            # A step cut down to a sliver of what the model promises is no progress, whatever the loss says.
            sliver = 0 < gain < 1e-4 * state["gain"] and state["size"] < 1e-2
            if gain > 0 and fall + noise > 1e-4 * gain and not sliver:
                model = _linearize(objective, trial, point.x, trail, state["scale"])
                if model is not None:
                    ratio = fall / gain if gain > noise else 1.0
                    radius = 0.5 * length if ratio < 0.25 else max(radius, 2 * length) if ratio > 0.75 else radius
                    trail = extend_trail(objective, trail, point, trial, (slope, model["slope"]), (reach, size), 0.0)
                    return trial, {**model, "trail": trail, "radius": radius}
                objective.best, fall = best, -math.inf
            if proven and negligible(100 * xtol):
                raise small_step(state["size"], 100 * xtol)
            if sliver or not size > 4 * objective.eps or (size <= xtol and gain <= noise):
                break
            # The minimum of the parabola through the slope and the two values.
            shrink = 0.5 * slope / (slope + fall) if slope + fall < 0 and slope < 0 else 0.5
            radius = min(radius, length) * min(max(shrink, 0.1), 0.5)
        return self._restart(objective, point, state, xtol, settled=False)

    def _restart(
        self, objective: Objective, point: Point, state: State, xtol: float, settled: bool
    ) -> tuple[Point, State]:
        restart = examine(objective, point, state["trail"], xtol, settled)
        again = objective.visit(restart.point.x, "residuals")
        scale = torch.zeros_like(point.x)
        model = None if again is None else _linearize(objective, again, again.x, restart.trail, scale)
        if again is None or model is None:
            raise Finished(Status.STALLED, f"The Jacobian cannot be computed here: {objective.failure}.")
        return again, {**model, "trail": restart.trail, "radius": 0.1 * model["extent"] or math.sqrt(again.value)}


def _linearize(
    objective: Objective, point: Point, previous: Tensor, trail: Trail | None, scale: Tensor
) -> State | None:
    """The linear model of the residuals at `point`, which also gets its gradient. None if it is not finite."""
    for by_rows in (False, True):
        linear = objective.linearize(point, by_rows)
        if linear is None:
            return None
        residuals, jacobian = linear
        gradient = 2 * jacobian.T.mv(residuals)
        residuals, jacobian = _compress(residuals, jacobian)
        columns = jacobian.norm(dim=0)
        free = objective.free(point.x, gradient)
        model: State = {"residuals": residuals, "jacobian": jacobian, "scale": torch.maximum(scale, columns)}
        model |= _factorize(model, free, residuals)
        singular, along = model["singular"], model["along"]
        resolved = singular > singular[0] * objective.eps * 10
        newton = torch.where(resolved, along / singular, 0.0)
        step = _unscale(model, model["axes"].T.mv(newton)) * free
        floors = trail or begin_trail(objective, point)
        norm, slope, gain, length, size, extent, deficit = read(
            objective.gradient_norm(point.x, gradient),
            (point.x - previous).dot(gradient),
            (along * resolved).square().sum(),
            newton.norm(),
            relative_sizes(floors, step)[1],
            (point.x * model["scale"]).norm(),
            (free.sum() - (singular > math.sqrt(objective.eps)).sum()).to(step.dtype),
        )
        if math.isfinite(norm) and math.isfinite(extent):
            point.known_gradient, point.grad_norm = gradient, norm
            numbers = {"slope": slope, "gain": gain, "length": length, "size": size, "extent": extent}
            return {**model, **numbers, "newton": step, "regular": deficit <= 0}
    objective.failure = "the Jacobian was not finite"
    return None


def _compress(residuals: Tensor, jacobian: Tensor) -> tuple[Tensor, Tensor]:
    """A finite least-squares problem with the same steps and gains, and no more rows than columns."""
    count, size = jacobian.shape
    joined = torch.cat([jacobian, residuals[:, None]], dim=1).nan_to_num_(0.0, 0.0, 0.0)  # or the SVD would raise
    if count > size:
        # qr, triu and the SVD of a tall matrix all start threads, which on busy cores costs many milliseconds.
        index = torch.arange(size + 1, device=joined.device)
        joined = torch.geqrf(joined)[0][:size] * (index[:size, None] <= index)
    return joined[:, size], joined[:, :size]


def _unscale(model: State, values: Tensor) -> Tensor:
    return torch.where(model["scale"] > 0, values / model["scale"], 0.0)


def _factorize(model: State, free: Tensor, residuals: Tensor) -> State:
    """The SVD of the scaled free columns, and the way down along its axes."""
    left, singular, axes = torch.linalg.svd(_unscale(model, model["jacobian"]) * free, full_matrices=False)
    return {"singular": singular, "axes": axes, "along": -left.T.mv(residuals)}


def _damped_step(model: State, radius: float) -> Tensor:
    """The step with the least damping that stays within `radius`.

    The damping is chosen from a grid, on the device: iterating for it would make the host wait each time.
    """
    singular, along = model["singular"], model["along"]
    pull = singular * along
    ample = pull.norm() / radius  # this much damping is always enough
    octaves = -2 * math.log2(torch.finfo(singular.dtype).eps)
    grid = torch.arange(0, -octaves, -0.25, dtype=singular.dtype, device=singular.device).exp2()
    steps = (pull / (singular.square() + ample * grid[:, None])).nan_to_num(0.0)
    last = (steps.norm(dim=1) <= radius).sum().clamp(min=1) - 1
    return _unscale(model, model["axes"].T.mv(steps.index_select(0, last[None])[0]))


def _gain(model: State, step: Tensor) -> Tensor:
    """The fall of the loss that the linear model predicts."""
    change = model["jacobian"].mv(step)
    gain: Tensor = -change.dot(torch.add(change, model["residuals"], alpha=2))
    return gain


def _constrained_step(objective: Objective, point: Point, model: State, radius: float) -> Tensor:
    step: Tensor = model["newton"] if model["length"] <= radius else _damped_step(model, radius)
    if objective.box is None:
        return step
    # Entries that cross a bound stop there, and the others are solved for again.
    free = objective.free(point.x, point.gradient)
    target = point.x + step * free
    inside = objective.box.clip(target)
    clipped, rest = inside - point.x, free & (inside == target)
    reduced = model | _factorize(model, rest, model["residuals"] + model["jacobian"].mv(clipped * ~rest))
    second = torch.where(rest, _damped_step(reduced, radius), step * free)
    better = _gain(model, objective.box.clip(point.x + second) - point.x) > _gain(model, clipped)
    return torch.where(better, second, step * free)
