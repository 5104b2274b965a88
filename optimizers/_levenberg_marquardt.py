"""Levenberg-Marquardt as a trust region scaled by the Jacobian's columns (More, 1978)."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from ._objective import Need, Objective, Point
from ._optimizer import Finished, State, Status, Stepper, check_positive
from ._trail import Trail, begin_trail, default_xtol, extend_trail, is_negligible, relative_sizes, rounding
from ._vectors import norm, read
from ._verdict import examine, lower_point_seen, small_step

MAX_TRIALS = 30
LARGE = 500  # parameters; beyond these, starting threads is the least of a factorisation


@dataclass(frozen=True)
class LevenbergMarquardt(Stepper):
    """Levenberg-Marquardt, for a loss that returns `Residuals`. It usually needs the fewest iterations.

    The Jacobian is exact, and takes at most one pass for each parameter or each residual, whichever are fewer.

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
        zeros, trail = torch.zeros_like(point.x), begin_trail(objective, point)
        model = _linearize(objective, point, zeros, trail, zeros)
        if model is None:
            raise Finished(Status.FAILED, f"The Jacobian cannot be computed at the start: {objective.failure}.")
        # Only now does the point have a gradient, which the parameters' typical sizes depend on.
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
            packet = _gain(state, moved), norm(moved * state["scale"]), moved.dot(point.gradient), sizes
            best = objective.best
            gain, length, slope, reach, size = objective.read(trial, *packet)
            fall = -math.inf if trial.failed else point.value - trial.value
            # A step cut down to a sliver of what the model promises is no progress, whatever the loss says.
            sliver = 0 < gain < 1e-4 * state["gain"] and state["size"] < 1e-2
            if gain > 0 and fall + noise > 1e-4 * gain and not sliver:
                model = _linearize(objective, trial, moved, trail, state["scale"])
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
        zeros = torch.zeros_like(point.x)
        model = None if again is None else _linearize(objective, again, zeros, restart.trail, zeros)
        if again is None or model is None:
            raise Finished(Status.STALLED, f"The Jacobian cannot be computed here: {objective.failure}.")
        return again, {**model, "trail": restart.trail, "radius": 0.1 * model["extent"] or math.sqrt(again.value)}


def _linearize(objective: Objective, point: Point, moved: Tensor, trail: Trail, scale: Tensor) -> State | None:
    """The linear model of the residuals at `point`, which also gets its gradient. None if it is not finite.

    Args:
        moved: The step that led to `point`.
        scale: The largest norm that each column has had so far.
    """
    for by_rows in (False, True):
        linear = objective.linearize(point, by_rows)
        if linear is None:
            return None
        residuals, jacobian = linear
        gradient = point.x.addmv(jacobian.t(), residuals, beta=0, alpha=2)
        residuals, jacobian = compress(residuals, jacobian)
        new_scale = scale.maximum(norm(jacobian, 2, 0))
        free = None if objective.box is None else objective.free(point.x, gradient)
        units = _units(new_scale, free)
        model = _factorize(jacobian, units, residuals)
        singular = model["singular"]
        # The Gauss-Newton step, without the axes that are lost in rounding.
        resolved = singular > singular[0] * (10 * objective.eps)
        along = model["along"] * resolved
        newton = along.div(singular).nan_to_num_(0.0)
        step = model["axes"].t().mv(newton).mul_(units)
        grad_norm, slope, gain, length, _, size, extent, weakest = read(
            objective.gradient_norm(point.x, gradient),
            moved.dot(gradient),
            along.dot(along),
            norm(newton),
            relative_sizes(trail, step),
            norm(point.x * new_scale),
            _weakest(singular, free, objective.size),
        )
        if math.isfinite(grad_norm) and math.isfinite(extent):
            point.known_gradient, point.grad_norm = gradient, grad_norm
            model.update(residuals=residuals, jacobian=jacobian, scale=new_scale, newton=step)
            model.update(slope=slope, gain=gain, length=length, size=size, extent=extent)
            model["regular"] = weakest > math.sqrt(objective.eps)
            return model
    objective.failure = "the Jacobian was not finite"
    return None


def compress(residuals: Tensor, jacobian: Tensor) -> tuple[Tensor, Tensor]:
    """A finite least-squares problem with the same steps and gains, and no more rows than columns."""
    count, size = jacobian.shape
    joined = torch.column_stack([jacobian, residuals]).nan_to_num_(0.0, 0.0, 0.0)  # or the SVD would raise
    if count > size:
        # qr, triu and the SVD of a tall matrix all start threads, which on busy cores costs many milliseconds.
        joined = torch.geqrf(joined)[0].narrow(0, 0, size)
        joined = joined.triu() if size > LARGE else joined * _upper_triangle(size, joined.device)
    return joined.select(1, size), joined.narrow(1, 0, size)


@lru_cache(maxsize=2)
def _upper_triangle(size: int, device: torch.device) -> Tensor:
    index = torch.arange(size + 1, device=device)
    return index[:size, None] <= index


def _units(scale: Tensor, free: Tensor | None) -> Tensor:
    """The change of each entry for a scaled step of 1: zero if it is not `free`, or has no effect."""
    units = scale.reciprocal().nan_to_num_(posinf=0.0)
    return units if free is None else units * free


def _factorize(jacobian: Tensor, units: Tensor, residuals: Tensor) -> State:
    """The SVD of the scaled columns, and the way down along its axes."""
    left, singular, axes = torch.linalg.svd(jacobian * units, full_matrices=False)
    return {"singular": singular, "axes": axes, "along": singular.addmv(left.t(), residuals, beta=0, alpha=-1)}


def _weakest(singular: Tensor, free: Tensor | None, size: int) -> Tensor:
    """The least of as many singular values as there are free entries."""
    if singular.shape[0] < size:
        singular = torch.constant_pad_nd(singular, (0, size - singular.shape[0]))
    if free is None:
        return singular[-1]
    return singular.where(torch.arange(size, device=free.device) < free.sum(), math.inf).min()


def _damped_step(model: State, radius: float) -> Tensor:
    """The step with the least damping that stays within `radius`.

    The damping is chosen from a grid, on the device: iterating for it would make the host wait each time.
    """
    singular, along = model["singular"], model["along"]
    pull = singular * along
    ample = norm(pull) / radius  # this much damping is always enough
    octaves = -2 * math.log2(torch.finfo(singular.dtype).eps)
    grid = torch.arange(0, -octaves, -0.25, dtype=singular.dtype, device=singular.device).exp2()
    steps = (pull / (singular.square() + ample * grid[:, None])).nan_to_num(0.0)
    last = (norm(steps, 2, 1) <= radius).sum().clamp(min=1) - 1
    scaled: Tensor = model["axes"].t().mv(steps.index_select(0, last[None])[0])
    return scaled * _units(model["scale"], None)


def _gain(model: State, step: Tensor) -> Tensor:
    """The fall of the loss that the linear model predicts."""
    change = model["jacobian"].mv(step)
    gain: Tensor = change.dot(change.add(model["residuals"], alpha=2)).neg_()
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
    left_over = model["residuals"].addmv(model["jacobian"], clipped * ~rest)
    reduced = model | _factorize(model["jacobian"], _units(model["scale"], rest), left_over)
    second = torch.where(rest, _damped_step(reduced, radius), step * free)
    better = _gain(model, objective.box.clip(point.x + second) - point.x) > _gain(model, clipped)
    return torch.where(better, second, step * free)
