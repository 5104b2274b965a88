"""Measure the curvature around a point afresh, from differences of gradients."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ._objective import Objective, Point
from ._trail import Trail, scales, unexplained
from ._vectors import largest, read, scattered

# Up to this many free parameters each is probed. Beyond it the probes follow a Krylov sequence from the gradient.
MAX_COORDINATES = 32
KRYLOV_PROBES = 16
WIDEST = 0.05  # the longest probe, relative to the parameters' reach
# Probe lengths, as powers of the ratio of the longest to the usual shortest: wider for noise, then narrower for a
# parameter whose true scale is far below its apparent one.
WIDER = (0, 0.25, 0.5, 0.75, 1)
NARROWER = (-1, -2, -3)


def narrowest(objective: Objective) -> float:
    """The shortest probe, relative to the parameters."""
    return 1e-6 if objective.eps < 1e-10 else 1e-3


@dataclass
class Probe:
    step: Tensor
    change: Tensor  # of the gradient, over `step`
    error: Tensor  # the change of the loss over `step` that the gradient misses, extrapolated from the shortest probe
    length: float = 0.0  # signed, relative to the parameters' reach
    bend: float = 0.0  # the curvature in those units
    noise: float = 0.0
    linear: bool = True  # whether the gradient varied linearly
    lower: Point | None = None  # if not, the lowest point seen at which the loss was still falling
    hemmed: bool = False  # whether a trial failed at the usual shortest length
    blind: bool = False  # whether every trial failed


class _Side(NamedTuple):
    point: Point
    # The changes of the loss that the slopes at the centre and at `point` predict.
    before: float
    after: float
    length: float


class Survey:
    """A quadratic model of the loss around a point, within the directions that were probed.

    A quick survey takes one short probe a direction. A thorough one probes both sides, and widens each probe until
    the gradient's change stands clear of its noise.

    Attributes:
        newton: The step to the model's minimum, with negative curvature taken as positive.
        gain: The fall of the loss that the model predicts for that step.
        size: That step relative to the parameters.
        excursion: That step relative to the probes.
        hemmed: Whether a trial right beside the point failed.
        bracketed: Whether the slope changes sign within every probe.
        convex: Whether the curvature is clearly positive in all directions.
        upward: Whether it is at least more positive than the error of the measurement.
        complete: Whether the directions probed account for the gradient, so that the step is not a mere lower bound.
        saddle: Whether it is clearly negative in one, `weakest`.
        correction: The step that the loss's values call for and its gradient does not.
    """

    def __init__(self, objective: Objective, point: Point, trail: Trail, free_count: int, thorough: bool) -> None:
        self.objective, self.point = objective, point
        self.free = objective.free(point.x, point.gradient)
        self.reach, self._precise = scales(trail, point.x).unbind()
        # An entry that has only ever been zero has shown no size of its own.
        precise = torch.where(self._precise > torch.finfo(point.x.dtype).tiny, self._precise, self.reach)
        self.by_coordinate = free_count <= MAX_COORDINATES
        self.shortest = narrowest(objective) * (precise if self.by_coordinate else self.reach)
        self.longest = torch.maximum(WIDEST * self.reach, self.shortest)
        probe = self._probe_both_sides if thorough else self._probe_one_side
        probes = self._along_coordinates(probe, free_count) if self.by_coordinate else self._along_krylov(probe)
        self.noise = max(each.noise for each in probes)
        self.hemmed = any(each.hemmed for each in probes)
        self.linear = all(each.linear for each in probes)
        self.lower = _lowest(each.lower for each in probes)
        self.steps = torch.stack([each.step for each in probes])
        self.changes = torch.stack([each.change for each in probes]) * self.free
        self._model(torch.stack([each.error for each in probes]).to(point.x.dtype), thorough)
        if any(each.blind for each in probes):
            self.gain = math.inf

    def _along_coordinates(self, probe: Callable[[Tensor], Probe], count: int) -> list[Probe]:
        x, box = self.point.x, self.objective.box
        inward = torch.ones_like(x) if box is None else 1 - 2 * (box.upper - x < x - box.lower).to(x.dtype)
        rank = self.free.cumsum(0) * self.free
        return [probe(inward * (rank == index + 1)) for index in range(count)]

    def _along_krylov(self, probe: Callable[[Tensor], Probe]) -> list[Probe]:
        filler = scattered(len(self.free), self.point.x) * self.free
        basis = filler.new_zeros((0, len(filler)))
        vector, probes = -self.point.gradient * self.free, []
        for index in range(KRYLOV_PROBES):
            # The filler takes over where the sequence breaks down, as it does at once if the gradient is zero.
            vector = _unit(vector * self.reach) + 1e-5 * filler.roll(index) * self.free
            for _ in range(2):
                vector = _unit(vector - basis.T.mv(basis.mv(vector)))
            basis = torch.cat([basis, (vector / vector.norm()).nan_to_num(0.0)[None]])
            probes.append(probe(vector))
            vector = probes[-1].change * self.free
        return probes

    def _evaluate(self, step: Tensor) -> Point | None:
        return self.objective.evaluate(self.objective.clip(self.point.x + step))

    def _difference(self, first: Point, second: Point) -> Probe:
        step = second.x - first.x
        error = second.loss - first.loss - 0.5 * step.dot(first.gradient + second.gradient)
        return Probe(step, second.gradient - first.gradient, error)

    def _probe_one_side(self, direction: Tensor) -> Probe:
        # Nothing is read here: a failure leaves a zero or NaN in the model, which then is not convex.
        return self._difference(self.point, self._evaluate(direction * self.shortest) or self.point)

    def _probe_both_sides(self, direction: Tensor) -> Probe:
        """The first probe up the ladder over which the gradient is linear, or else the one that bends least."""
        wider = self._climb(direction, WIDER)
        if wider and wider[-1].linear:
            chosen, first, lower = wider[-1], wider[0], None
        else:
            narrower = self._climb(direction, NARROWER)
            if not wider + narrower:
                return replace(self._difference(self.point, self.point), linear=False, hemmed=True, blind=True)
            chosen, lower = min(wider + narrower, key=lambda each: each.bend), _lowest(each.lower for each in wider)
            first = min([chosen, *wider], key=lambda each: abs(each.length))
        error, hemmed = first.error * (chosen.length / first.length), not wider or wider[0].hemmed
        return replace(chosen, error=error, noise=first.noise, lower=lower, hemmed=hemmed)

    def _climb(self, direction: Tensor, rungs: Iterable[float]) -> list[Probe]:
        probes = []
        for rung in rungs:
            probe = self._pair(direction * self.shortest * (self.longest / self.shortest) ** rung)
            if probe is not None:
                probes.append(probe)
                if probe.linear:
                    break
        return probes

    def _pair(self, step: Tensor) -> Probe | None:
        """Probe at `step` and twice as far the other way, or on one side if a bound or a failure rules out the other.

        Unequal lengths tell a parabola from a kink or a higher power, which equal ones would not.
        """
        centre = self.point
        sides: list[_Side] = []
        hemmed = False
        for multiple in (1, -2, 2 / 5, -1):
            if (point := self._evaluate(multiple * step)) is None:
                hemmed = True
                continue
            moved = point.x - centre.x
            slopes = moved.dot(centre.gradient), moved.dot(point.gradient)
            point.value, before, after, length = packet = read(point.loss, *slopes, largest(moved / self.reach))
            length = math.copysign(length, multiple)
            distinct = length != 0 and all(abs(length - side.length) > 0.1 * abs(length) for side in sides)
            if not all(map(math.isfinite, packet)):
                hemmed, self.objective.failure = True, f"the loss was {point.value}, with a slope of {after}"
            elif distinct:
                sides.append(_Side(point, before, after, length))
            if len(sides) == 2:
                break
        else:
            return None
        # These weights cancel the second-order term of the gradient's change.
        (one, two), (near, far) = (self._difference(centre, side.point) for side in sides), sides
        ratio = near.length / far.length
        first, second = 1 / (1 - ratio), -(ratio**2) / (1 - ratio)
        bends = [(side.after - side.before) / side.length / side.length for side in sides]
        # Unlike noise, a wrong gradient misses in proportion to the length, and a kink within what the slopes allow.
        missed = [side.point.value - centre.value - 0.5 * (side.before + side.after) for side in sides]
        excess = max(unexplained(side.point.value - centre.value, side.before, side.after) for side in sides)
        return Probe(
            first * one.step + second * two.step,
            first * one.change + second * two.change,
            first * one.error + second * two.error,
            near.length,
            abs(bends[0] + bends[1]),
            min(excess, abs(missed[0] - ratio * missed[1])),
            abs(bends[0] - bends[1]) < 0.15 * abs(bends[0] + bends[1]),
            _lowest(side.point for side in sides if side.after < 0),
            hemmed,
        )

    def _mirror(self) -> Tensor:
        """The curvature on the other side of a quick survey's probes and twice as far, relative to theirs.

        It is 1 for a parabola, more at a flatter minimum, a half on a kink and negative at an inflection.
        """
        point = self._evaluate(-2 * self.steps.sum(0))
        if point is None:
            return self.steps.new_zeros(())
        moved = point.x - self.point.x
        lengths = self.steps / self.reach
        lengths = lengths / lengths.abs().amax(1, keepdim=True)
        shares = lengths.mv(moved / self.reach) / (lengths * self.steps / self.reach).sum(1)
        predicted = self._axes.mv(self.steps.mv(self.changes.T.mv(shares)))
        measured = self._axes.mv(self.steps.mv(point.gradient - self.point.gradient))
        return torch.dot(measured, predicted) / torch.dot(predicted, predicted)

    def _model(self, errors: Tensor, thorough: bool) -> None:
        x, eps = self.point.x, self.objective.eps
        slopes, hessian = self.steps.mv(self.point.gradient), self.steps @ self.changes.T
        finite = (hessian.sum() + errors.sum()).isfinite()
        slopes, hessian, errors = (each.nan_to_num(0.0, 0.0, 0.0) for each in (slopes, hessian, errors))
        # A unit diagonal keeps the weak directions of a badly scaled loss from drowning in the strong ones' rounding.
        bends = hessian.diagonal().abs()
        diagonal = torch.maximum(torch.where(bends > 0, bends, hessian.abs().amax(1)), math.sqrt(eps) * slopes.abs())
        diagonal = torch.where(diagonal > 0, diagonal, errors.abs())
        weights = torch.where(diagonal > 0, diagonal.rsqrt(), 0.0)
        hessian = (weights[:, None] * hessian * weights).clamp(-1e3, 1e3)
        # The true Hessian is symmetric, so the asymmetry shows how well it was measured.
        doubt = largest(hessian - hessian.T).clamp(max(10 * eps, 1e-12), 1e-2)
        values, vectors = torch.linalg.eigh(0.5 * (hessian + hessian.T))
        self._axes = vectors.T * weights / values.abs().clamp(min=doubt).sqrt()[:, None]
        self._stiff_axes = self._axes * (values > 10 * doubt)[:, None]
        along, missed = self._axes.mv(slopes), self._axes.mv(errors)
        coefficients = self._axes.T.mv(along)
        self.newton = -self.steps.T.mv(coefficients)
        self.correction = -self.steps.T.mv(self._axes.T.mv(missed))
        self.weakest = self.steps.T.mv(self._axes[0])
        # The change of the loss that a bold step along each probe would make.
        stretch = 1 / (self.steps / self.reach).abs().amax(1)
        self._effects = (slopes.abs() * stretch + bends * stretch**2).nan_to_num(0.0)
        residual = (self.point.gradient * self.free - self.changes.T.mv(coefficients)) * self.reach
        peak = largest(self.point.gradient * self.free * self.reach).clamp(min=torch.finfo(x.dtype).tiny)
        self.gain, self.correction_gain, self.size, self.excursion = read(
            torch.where(finite, 0.5 * along.dot(along), math.inf),
            0.5 * missed.dot(missed),
            largest(self.newton / self._precise),
            largest(coefficients),
        )
        slack, least, doubted, self._positive, unsolved, mirrored = read(
            (0.5 * hessian.diagonal() - weights**2 * slopes.abs()).min(),
            torch.where(finite, values[0], 0.0),
            doubt,
            (values > doubt).sum().to(x.dtype),
            largest(residual) / peak,
            doubt.new_ones(()) if thorough else self._mirror(),
        )
        self.bracketed, self.saddle = slack >= 0, least < -2 * doubted
        self.upward = least > doubted
        self.convex = least > max(10 * doubted, 0.0 if thorough else 3 * narrowest(self.objective)) and mirrored > 0.9
        self.complete = self.by_coordinate or unsolved < 0.3

    def flat(self, noise: float) -> Tensor:
        """The entries along which even a bold step would not change the loss by `noise`."""
        flat = self._effects <= noise
        if self.by_coordinate:
            return ((self.steps != 0) & flat[:, None]).any(0)
        return flat.all() & self.free

    def settle(self, gradient: Tensor) -> Tensor:
        """The Newton step for another gradient, within the directions whose curvature is clear."""
        return -self.steps.T.mv(self._stiff_axes.T.mv(self._stiff_axes.mv(self.steps.mv(gradient))))

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Conjugate steps and their changes of gradient, each with a product of about 1, the stiffest first."""
        axes = self._axes[len(self._axes) - int(self._positive) :].flip(0)
        return list(zip(axes @ self.steps, axes @ self.changes, strict=True))


def _lowest(points: Iterable[Point | None]) -> Point | None:
    return min((point for point in points if point is not None), key=lambda point: point.value, default=None)


def _unit(vector: Tensor) -> Tensor:
    return (vector / largest(vector)).nan_to_num(0.0, 0.0, 0.0)
