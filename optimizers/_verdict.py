"""Decide whether a point where an optimizer can get no further is a minimum.

An optimizer's own curvature can be wrong by many orders of magnitude, and a small step or a failed search happens on
plateaus, at cliffs, at saddles and with wrong gradients too. So the curvature is measured afresh, and the point is
called a minimum only if no way down can be found and the measurements explain why.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from ._floors import ZERO_SHARE
from ._line_search import LineSearch, Step, aim
from ._objective import Objective, Point
from ._optimizer import Finished, Status
from ._survey import Survey, narrowest
from ._trail import Trail, check_runaway, is_negligible, moved_to, noise_ceiling, rounding, runaway, scales
from ._vectors import largest, read


@dataclass
class Restart:
    """A point to go on from, with the curvature measured on the way there if that still applies."""

    point: Point
    trail: Trail
    survey: Survey | None = None


def lower_point_seen(objective: Objective, point: Point, trail: Trail) -> Point | None:
    """The best point so far, if it is lower than `point` by more than noise can explain."""
    noise = max(trail["noise"], trail["noise_since_lowest"]) + 50 * rounding(objective, point.value)
    best = objective.best
    scale = max(min(abs(point.value), trail["start_loss"] - point.value), 0.0)
    margin = 10 * noise + math.sqrt(objective.eps) * scale
    return best if best is not None and best.value < point.value - margin else None


def has_vanished(objective: Objective, point: Point, trail: Trail, direction: Tensor, gain: float) -> bool:
    """Whether the loss has all but reached zero, the model accounts for the rest, and it rises further along the way.

    This spares an exact fit the cost of a survey, which is greatest where the minimum is degenerate.
    """
    if not (0 <= point.value <= min(10 * gain, objective.eps * trail["start_loss"]) and trail["consistent"]):
        return False
    reach = scales(trail, point.x)[0]
    beyond = objective.evaluate(objective.clip(point.x + 1e-2 * direction / largest(direction / reach)))
    # A parameter that never moved may be sitting on a saddle.
    unmoved = ((point.x == trail["origin"]) & objective.free(point.x, point.gradient)).any()
    return beyond is not None and read(beyond.loss.masked_fill(unmoved, 0.0))[0] > point.value


def small_step(size: float, xtol: float) -> Finished:
    return Finished(Status.CONVERGED, f"The step to the minimum is {size:.1e} of the parameters, within {xtol:.0e}.")


def examine(objective: Objective, point: Point, trail: Trail, xtol: float, settled: bool) -> Restart:
    """Find a way on from `point`, or raise `Finished` with the verdict.

    Args:
        settled: Whether the optimizer came here by ever smaller steps, rather than by getting stuck.
    """
    best = lower_point_seen(objective, point, trail)
    if best is not None and best.value < trail["lowest"] and (again := objective.visit(best.x)) is not None:
        return Restart(again, moved_to(trail, again))
    return _Examination(objective, point, trail, xtol).run(settled)


class _Examination:
    def __init__(self, objective: Objective, point: Point, trail: Trail, xtol: float) -> None:
        self.objective, self.point, self.trail, self.xtol = objective, point, trail, xtol
        self.noise = max(trail["noise"], trail["noise_since_lowest"], rounding(objective, point.value))
        self.fall = trail["start_loss"] - point.value
        # An adaptive solver's loss has ripples far above its rounding, and chasing them would never end.
        self.ripple = 1e-6 * min(abs(point.value), self.fall)
        self.blocked = False

    def run(self, settled: bool) -> Restart:
        objective, point = self.objective, self.point
        free = objective.free(point.x, point.gradient)
        *growth, free_count = read(*runaway(objective, self.trail, point.x), free.sum().to(point.x.dtype))
        check_runaway(objective, *growth)
        count = len(free) if objective.box is None else int(free_count)
        if count < len(free):
            self._check_bounds(free)
        if count == 0:
            raise self._converged("Every parameter is pressed against a bound.")
        if settled:
            self.trail = {**self.trail, "strictness": 0.1 * self.trail["strictness"]}
            survey = Survey(objective, point, self.trail, count, thorough=False)
            # Noise or a kink would give a step about as long as the probes, so a much shorter one vouches for itself.
            if survey.convex and survey.complete and self._is_negligible(survey) and survey.excursion <= 0.1:
                self._check_gradient(survey)
                raise self._converged(small_step(survey.size, 10 * self.xtol).message)
            if survey.convex and self._progressed and (restart := self._descend(survey)) is not None:
                return restart
        return self._judge(Survey(objective, point, self.trail, count, thorough=True))

    @property
    def _progressed(self) -> bool:
        return self.trail["lowest"] < self.trail["examined_loss"] - max(self.noise, self.ripple)

    def _judge(self, survey: Survey) -> Restart:
        self._check_gradient(survey)
        self.noise = max(self.noise, self._noise_of(survey))
        self.blocked |= survey.hemmed
        flat = survey.flat(self.noise)
        if (lower := self._escape(survey, flat)) is not None:
            return Restart(lower, moved_to(self.trail, lower))
        precise = self._is_negligible(survey) or (survey.gain <= self.noise and survey.excursion <= 0.1)
        precise = precise and survey.linear and survey.complete
        if precise and survey.convex:
            raise self._converged(self._noise_floor(survey))
        # Slopes lead on below the loss's noise, while the predicted gain shrinks or they point clearly elsewhere.
        clear = survey.linear and survey.convex and survey.excursion > 10
        promising = (clear or survey.gain < 0.25 * self.trail["examined_gain"]) and self.trail["examinations"] < 4
        worthwhile = (self._progressed or promising) and not (precise and self._is_spent(survey))
        if worthwhile and (restart := self._descend(survey)) is not None:
            return restart
        raise self._verdict(survey, flat)

    def _verdict(self, survey: Survey, flat: Tensor) -> Finished:
        """Why there is no way on."""
        if self.blocked and not survey.gain <= 10 * self.noise:
            return self._stalled(survey)
        if self._is_exact(survey):
            return self._converged(
                f"The fit is exact: the loss has fallen to zero, as nearly as its noise of {self.noise:.1e} shows."
            )
        # A gradient that has underflowed is as good as zero only if nothing is left to gain, or a bound explains it.
        strayed = (self.point.x != self.trail["origin"]) & survey.free.all() & (self.point.value != 0)
        sloped = flat & ((self.point.gradient != 0) | strayed)
        indices = flat.int().argmax(), sloped.int().argmax(), (survey.newton / survey.reach).abs().argmax()
        flats, slopes, first_flat, first_sloped, boldest = map(int, read(flat.sum(), sloped.sum(), *indices))
        if (slopes and not (survey.linear and survey.bracketed)) or self._levels_off(survey):
            return Finished(
                Status.STALLED,
                f"The loss levels off without a minimum: {self.objective.name(first_sloped if slopes else boldest)} "
                "has reached a plateau where it no longer matters. Give it bounds or another start, or fix it.",
            )
        if flats == len(flat) and not self.fall > 0 and not (survey.linear and survey.convex):
            return Finished(
                Status.STALLED,
                "The loss is flat around the start, so there is no slope to follow. Start nearer the data, and check "
                "the loss for steps without a gradient, such as rounding, comparisons or saturation.",
            )
        if not self._at_noise_floor(survey):
            return self._stalled(survey)
        idle = f" The loss does not change with {self.objective.name(first_flat)} here." if flats > slopes else ""
        return self._converged(self._noise_floor(survey) + idle)

    def _is_exact(self, survey: Survey) -> bool:
        """Whether the loss is zero but for its measured noise. A network's spare weights are then free, not lost."""
        value = self.point.value
        measured = self.noise > 10 * rounding(self.objective, value)
        vanished = 0 <= value <= min(100 * self.noise, self.objective.eps * self.trail["start_loss"])
        return measured and vanished and survey.gain <= 10 * self.noise

    def _is_negligible(self, survey: Survey) -> bool:
        return is_negligible(self.objective, self.trail, self.point.value, survey.size, survey.gain, 10 * self.xtol)

    def _noise_of(self, survey: Survey) -> float:
        return survey.noise if survey.noise <= noise_ceiling(self.trail, self.point.value) else 0.0

    def _levels_off(self, survey: Survey) -> bool:
        """Whether the slope, though too slight to matter, keeps its sign far beyond the predicted minimum."""
        if survey.bracketed or not 0 < survey.gain <= 10 * self.noise:
            return False
        # A solver's error can bias the slope over a tiny step, so the loss must stay level over a real one too.
        far = [0.05 / survey.size] if 0 < 16 * survey.size < 0.05 else []
        for multiple in (4, 16, *far):
            point = self.objective.evaluate(self.objective.clip(self.point.x + multiple * survey.newton))
            if point is None:
                return False
            value, slope = read(point.loss, point.gradient.dot(survey.newton))
            if not (slope <= 0 and value <= self.point.value + 10 * self.noise):
                return False
        return True

    def _is_spent(self, survey: Survey) -> bool:
        """Whether little is left to gain: all that can be asked where some curvature is too weak to measure."""
        value, eps = abs(self.point.value), self.objective.eps
        return survey.gain <= max(0.02 * value, 10 * self.noise, 1e-11 * self.fall) or survey.size <= 30 * eps

    def _at_noise_floor(self, survey: Survey) -> bool:
        if survey.gain <= 10 * self.noise:
            return True
        if not (survey.linear and (survey.upward or self._is_spent(survey))):
            return False
        # An adaptive solver's gradient is off by about its tolerance, so the loss may refuse a last small step.
        slight = survey.gain <= 1e-3 * max(abs(self.point.value), self.fall) and not survey.saddle
        reach = read(largest(survey.newton / self._broad_scale))[0]
        return survey.bracketed or (slight and reach <= 1e-2)

    @property
    def _broad_scale(self) -> Tensor:
        return self.point.x.abs() + (0.1 / ZERO_SHARE) * self.trail["floors"][1]

    def _noise_floor(self, survey: Survey) -> str:
        caveat = "" if survey.convex else " Some combination of the parameters is not determined at this precision."
        return (
            f"The loss is at its minimum: a further step, of {survey.size:.1e} of the parameters, would gain "
            f"{survey.gain:.1e}, and the loss's noise is {self.noise:.1e}.{caveat}"
        )

    def _converged(self, message: str) -> Finished:
        trail: Trail = {**self.trail, "noise": self.noise}
        if lower_point_seen(self.objective, self.point, trail) is not None:
            return _disagreement()
        return Finished(Status.CONVERGED, message)

    def _stalled(self, survey: Survey) -> Finished:
        if self.blocked:
            cause = f"Steps downhill fail ({self.objective.failure}). Use bounds to keep out of that region."
        elif not survey.linear:
            cause = "The gradient jumps here. Look for a kink or jump in the loss, or tighten the solver's tolerances."
        elif not (survey.convex or survey.saddle):
            cause = "The valley is too narrow to resolve. Use float64 and tight tolerances, or fix a parameter."
        else:
            cause = "Check the gradient (a detached term, a custom backward), or tighten the solver's tolerances."
        return Finished(
            Status.STALLED,
            f"No step lowers the loss, though its gradient promises a gain of {survey.gain:.1e} and its noise is only "
            f"{self.noise:.1e}. {cause}",
        )

    def _descend(self, survey: Survey) -> Restart | None:
        """Search along the Newton step, and failing that along the gradient."""
        objective, point = self.objective, self.point
        trail: Trail = {
            **self.trail,
            "noise": max(self.trail["noise"], self._noise_of(survey)),
            "examined_loss": self.trail["lowest"],
            "examined_gain": survey.gain,
            "examinations": 0 if self._progressed else self.trail["examinations"] + 1,
        }
        step = self._search(survey.newton, trail, guessed=False)
        if step is None and survey.gain > self.noise:
            downhill = -objective.project(point.x, point.gradient) * survey.reach
            step = self._search(0.1 * survey.reach * (downhill / largest(downhill)), trail, guessed=True)
        if step is None:
            return None
        return Restart(step.point, {**step.trail, "quiet": 0}, survey)

    def _search(self, direction: Tensor, trail: Trail, guessed: bool) -> Step | None:
        ray = aim(self.objective, self.point, direction, trail)
        if not ray.descends:
            return None
        search = LineSearch(self.objective, self.point, ray, trail, guessed=guessed)
        step = search.run()
        self.blocked |= search.blocked
        self.noise = max(self.noise, search.noise)
        return step

    def _escape(self, survey: Survey, flat: Tensor) -> Point | None:
        """Look for a lower point where the gradient shows none: off a saddle, or back from a plateau."""
        steps = []
        if survey.lower is not None and survey.lower.value < self.point.value - 10 * self.noise:
            steps.append(survey.lower.x - self.point.x)
        back = (self.trail["origin"] - self.point.x) * flat
        if read(largest(back))[0] > 0:
            steps += [share * back for share in (1.0, 0.97, 0.9, 0.75, 0.5, 0.25)]
        margin = 10 * max(self.noise, self.ripple)
        lower = self._first_lower(steps, margin)
        if lower is None and not survey.convex:
            # Curvature that is negative, or too weak to measure beside the rest, says nothing of how far to go.
            weakest, newton = (
                (way / largest(way / survey.reach)).nan_to_num(0.0) for way in (survey.weakest, survey.newton)
            )
            steps = [length * way for length in (3e-2, 1e-3) for way in (weakest, -weakest, newton)]
            lower = self._first_lower(steps, margin, survey)
        return lower

    def _first_lower(self, steps: Iterable[Tensor], margin: float, survey: Survey | None = None) -> Point | None:
        """Try each step. With `survey`, also go on from it down to the floor of the valley, which may be curved."""
        objective, best = self.objective, self.objective.best
        for step in steps:
            x, previous = self.point.x + step, math.inf
            for _ in range(4):
                point = objective.visit(objective.clip(x))
                if point is not None and point.value < self.point.value - margin:
                    return point
                objective.best = best  # a far point that is lower only by noise is no better
                if point is None or survey is None:
                    break
                excess = point.value - self.point.value
                if not margin < excess < 0.5 * previous:
                    break
                x, previous = point.x + survey.settle(point.gradient), excess
        return None

    def _check_gradient(self, survey: Survey) -> None:
        """Raise if the loss falls where the probes' values said it would and the gradient said it would not.

        Noise in the values also calls for a step, but cannot deliver the fall over a step many probes long.
        """
        least = max(1e-6 * self.fall, 10 * rounding(self.objective, self.point.value))
        if not survey.correction_gain > least:
            return
        length = read(largest(survey.correction / self._broad_scale))[0]
        shortest = max(1e-2, 30 * narrowest(self.objective))
        if not shortest <= length < math.inf:
            return
        for reach in (0.1, shortest):
            share = min(1.0, reach / length)
            promised = survey.correction_gain * share * (2 - share)
            lower = self._first_lower([share * survey.correction], max(0.5 * promised, least, 5 * survey.noise))
            if lower is not None:
                moved, change = lower.x - self.point.x, lower.value - self.point.value
                slopes = read(moved.dot(self.point.gradient), moved.dot(lower.gradient))
                if change < 2 * min(*slopes, 0.0):
                    raise _disagreement()

    def _check_bounds(self, free: Tensor) -> None:
        """Raise if the loss falls away from the bounds that the gradient presses against."""
        inward = self.point.gradient.sign() * ~free * scales(self.trail, self.point.x)[0]
        step = narrowest(self.objective) * inward
        point = self.objective.evaluate(self.objective.clip(self.point.x + step))
        if point is None:
            return
        moved = point.x - self.point.x
        change, before, after = read(
            point.loss - self.point.loss, moved.dot(self.point.gradient), moved.dot(point.gradient)
        )
        falls = after > 0 and change < -max(0.1 * before, 100 * self.noise)
        if falls and self._first_lower([30 * step], -10 * change) is not None:
            raise _disagreement()


def _disagreement() -> Finished:
    return Finished(
        Status.STALLED,
        "The gradient disagrees with the loss, which falls where the gradient says it does not. Look for a detached "
        "term, a value taken through NumPy or a wrong custom backward, or tighten the solver's tolerances.",
    )
