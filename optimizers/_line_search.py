"""A strong Wolfe line search that backs off from failed trials and trusts slopes inside the loss's noise.

The step, the slopes and the bracket are tensors on the parameters' device, and each step is placed there.
The host reads one packet for each trial, from which it chooses the branch and how far into the bracket to go. The
conditions and the cubic are those of Nocedal and Wright, Numerical Optimization, chapter 3; the slack for noise follows
Hager and Zhang (2005).
"""

import math
from bisect import insort
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

import torch
from torch import Tensor

from ._objective import Objective, Point
from ._trail import Trail, check_runaway, extend_trail, noise_ceiling, relative_sizes, rounding, runaway, unexplained
from ._vectors import read

FLATTENING = 0.9  # the share of the first slope that may remain
DECREASE = 1e-4  # the share of the promised fall that must come true
BOLD = 0.5  # after a step of more reach than this, the parameters may be running off
MAX_TRIALS = 40
MAX_REACH = 1e4  # the longest step, relative to the parameters
_STEP = attrgetter("step")


@dataclass(slots=True)
class Ray:
    """A direction from a point, with the host's copy of what a unit step along it means."""

    direction: Tensor
    device_slope: Tensor
    slope: float
    reach: float
    size: float
    # The step at which each entry meets a bound, and the least of these.
    crossings: Tensor | None = None
    first_crossing: float = math.inf

    @property
    def descends(self) -> bool:
        return -math.inf < self.slope < 0 < self.reach < math.inf


@dataclass(slots=True)
class Trial:
    """One step along a ray. `point` is None if it failed."""

    device_step: Tensor
    step: float
    point: Point | None
    device_slope: Tensor
    slope: float = math.nan
    value: float = math.inf


@dataclass(slots=True)
class Step:
    """A search's accepted trial."""

    point: Point
    trail: Trail
    length: float  # in multiples of the ray's direction
    search: dict[str, tuple[Tensor, Tensor]]  # the last bracket and the slopes at its ends
    # The changes of the loss over the whole step that the slopes at its two ends predict.
    slopes: tuple[float, float]
    wolfe: bool  # whether the slope flattened, so that the step measures curvature


def measure(objective: Objective, trail: Trail, direction: Tensor, slope: Tensor) -> tuple[float, float, float]:
    """The host's copy of `slope`, and the reach and size of `direction`, in one packet."""
    if objective.is_short:
        bold, precise = direction.div(trail["scales"]).tolist()
        return slope.item(), max(map(abs, bold)), max(map(abs, precise))
    along, reach, size = read(slope, relative_sizes(trail, direction))
    return along, reach, size


def aim(objective: Objective, point: Point, direction: Tensor, trail: Trail) -> Ray:
    """Measure a direction. This is the one packet that the host reads for an iteration."""
    x, box = point.x, objective.box
    if box is not None:
        direction = direction * ~box.blocks(x, direction)
    slope = point.gradient.dot(direction)
    bold = trail["last_reach"] > BOLD
    if box is None and not bold:
        return Ray(direction, slope, *measure(objective, trail, direction, slope))
    packet = [slope, relative_sizes(trail, direction)]
    crossings = None
    if box is not None:
        crossings = ((torch.where(direction < 0, box.lower, box.upper) - x) / direction).abs()
        crossings = crossings.masked_fill(direction == 0, math.inf)
        packet.append(crossings.min())
    numbers = read(*packet, *(runaway(objective, trail, x) if bold else ()))
    if bold:
        check_runaway(objective, *numbers[-2:])
    return Ray(direction, slope, numbers[0], numbers[1], numbers[2], crossings, math.inf if box is None else numbers[3])


class LineSearch:
    """One search along a descending ray.

    Args:
        first: The first trial step.
        longest: A cap on the step.
        guessed: Whether `first` is only a guess. The loss must then keep a good part of what the slope promised,
            or a step far too long could be accepted on a plateau beyond the minimum.
    """

    def __init__(
        self,
        objective: Objective,
        point: Point,
        ray: Ray,
        trail: Trail,
        first: float = 1.0,
        longest: float = math.inf,
        guessed: bool = False,
    ) -> None:
        self.objective, self.point, self.ray, self.trail = objective, point, ray, trail
        # Failed trials can be the dearest of all, so after some the first step stays near the last good length.
        boldest = 4 * trail["last_reach"] if trail["hemmed"] else max(1.0, min(4 * trail["last_reach"], MAX_REACH))
        self.first = min(first, longest, boldest / ray.reach)
        self.longest = min(longest, ray.first_crossing, MAX_REACH / ray.reach)
        self.decrease = 0.1 if guessed else DECREASE
        self.noise = trail["noise"]
        self.slack = 2 * self.noise + rounding(objective, point.value)
        self.blocked = False  # whether any trial failed

    def run(self, tried: Trial | None = None) -> Step | None:
        """The accepted step, or None if no trial was acceptable. `tried` is the first trial, if it has been made."""
        point, ray = self.point, self.ray
        if self.first > ray.first_crossing and (bent := self._bend()) is not None:
            return bent
        zero, one = self.objective.zero_and_one
        step = one if self.first == 1 <= self.longest else point.x.new_full((), min(self.first, self.longest))
        origin = Trial(zero, 0.0, point, ray.device_slope, ray.slope, point.value)
        trials = [origin]
        low, high, advances = origin, None, 0
        for count in range(1, MAX_TRIALS + 1):
            trial = tried if tried is not None and count == 1 else self._try(step)
            self.blocked |= trial.point is None
            if self._is_wolfe(trial):
                return self._accept(low, trial)
            insort(trials, trial, key=_STEP)
            if self._notice_noise(trials):
                for earlier in reversed(trials):
                    if self._is_wolfe(earlier):
                        return self._accept(origin, earlier)
            low, high = self._bracket(trials)
            advances = advances + 1 if low is trial else 0
            if high is None:
                if low.step >= self.longest * (1 - 1e-6):
                    break
                step = self._extrapolate(origin, low)
                continue
            # At a kink the slope never flattens, and before a cliff it need not.
            if count >= 6 and high.slope > 0 and high.value < min(low.value, point.value - self.slack):
                return self._accept(low, high)
            if low is not origin and count >= (4 if high.point is None else 12) and low.value < point.value:
                break
            width = high.step - low.step
            if width * ray.size < self.objective.eps or width < 1e-3 * low.step:
                break
            step = self._interpolate(low, high, advances)
        on_limit = high is None or low.value < point.value - self.slack
        return self._accept(origin, low) if low is not origin and on_limit else None

    def _place(self, step: Tensor) -> Tensor:
        x, box, ray = self.point.x.addcmul(step, self.ray.direction), self.objective.box, self.ray
        if box is None or ray.crossings is None:
            return x
        # Land exactly on the bounds that are met, whatever the rounding.
        met = ray.crossings <= step * (1 + 4 * self.objective.eps)
        return box.clip(torch.where(met, torch.where(ray.direction < 0, box.lower, box.upper), x))

    def _try(self, step: Tensor, x: Tensor | None = None) -> Trial:
        point = self.objective.evaluate(self._place(step) if x is None else x)
        if point is None:
            return Trial(step, read(step)[0], None, step)
        slope = point.gradient.dot(self.ray.direction)
        numbers = self.objective.read(point, step, slope)
        if not point.failed and math.isfinite(numbers[1]):
            return Trial(step, numbers[0], point, slope, numbers[1], point.value)
        if (beside := self.objective.beside_steep_bounds(point, self.point)) is not None:
            return self._try(step, beside)
        return Trial(step, numbers[0], None, step)

    def _bend(self) -> Step | None:
        """Try the first step with its path bent along the bounds, which can make many of them active at once."""
        start, step = self.point, self.point.x.new_full((), self.first)
        point = self.objective.evaluate(self._place(step))
        if point is None:
            return None
        moved = point.x - start.x
        slopes = start.gradient.dot(moved), point.gradient.dot(moved)
        before, after, reach, size = self.objective.read(point, *slopes, relative_sizes(self.trail, moved))
        if point.failed or before >= 0 or after > -before or point.value > start.value + self.decrease * before:
            return None
        trail = extend_trail(self.objective, self.trail, start, point, (before, after), (reach, size), self.noise)
        ends = {"bracket": (step.new_zeros(()), step), "slopes": (self.ray.device_slope, slopes[1] / step)}
        return Step(point, trail, self.first, ends, (before, after), False)

    def _is_low_enough(self, trial: Trial) -> bool:
        return trial.value <= self.point.value + self.decrease * trial.step * self.ray.slope + self.slack

    def _is_wolfe(self, trial: Trial) -> bool:
        return abs(trial.slope) <= -FLATTENING * self.ray.slope and self._is_low_enough(trial)

    def _notice_noise(self, trials: list[Trial]) -> bool:
        """Raise the estimate of the noise if two close trials differ by far more than their slopes allow."""
        known = self.noise
        ceiling = noise_ceiling(self.trail, self.point.value)
        for near, far in pairwise(trials):
            if abs(far.slope - near.slope) <= -2 * self.ray.slope:
                width = far.step - near.step
                excess = unexplained(far.value - near.value, width * near.slope, width * far.slope)
                steepest = max(abs(near.slope), abs(far.slope), -self.ray.slope)
                if 4 * width * steepest < excess <= ceiling and width * self.ray.reach < 0.1:
                    self.noise = max(self.noise, excess)
        self.slack += 2 * (self.noise - known)
        return self.noise > known

    def _bracket(self, trials: list[Trial]) -> tuple[Trial, Trial | None]:
        """The last trial of the unbroken descent from the origin, and the one after it."""
        for low, high in pairwise(trials):
            if not (high.slope < 0 and self._is_low_enough(high) and high.value <= low.value + self.slack):
                return low, high
        return trials[-1], None

    def _extrapolate(self, origin: Trial, low: Trial) -> Tensor:
        """Where the slope would vanish if it kept its trend, within limits."""
        growth = max(4.0, min(1000.0, 0.1 / (low.step * self.ray.reach)))
        if low.slope > origin.slope:
            factor = (origin.device_slope / (origin.device_slope - low.device_slope)).clamp(2.0, growth)
            return (low.device_step * factor).clamp(max=self.longest)
        return (low.device_step * min(growth, 4.0 if low.slope < 1.01 * origin.slope else 100.0)).clamp(
            max=self.longest
        )

    def _interpolate(self, low: Trial, high: Trial, advances: int) -> Tensor:
        if low.point is None or high.point is None:
            return torch.lerp(low.device_step, high.device_step, 0.5 if low.step else 0.1)
        if high.slope > 0 and abs(high.value - low.value) < 5 * self.slack:
            share = low.slope / (low.slope - high.slope)
        else:
            share = _cubic_minimum(low, high)
        least = (0.01, 0.1, 0.5)[min(advances, 2)]
        return torch.lerp(low.device_step, high.device_step, min(max(share, least), 0.9))

    def _accept(self, other: Trial, trial: Trial) -> Step | None:
        if trial.point is None:
            return None
        ray, step = self.ray, trial.step
        slopes = step * ray.slope, step * trial.slope
        sizes = step * ray.reach, step * ray.size
        trail = extend_trail(self.objective, self.trail, self.point, trial.point, slopes, sizes, self.noise)
        wolfe = abs(trial.slope) <= -FLATTENING * ray.slope
        trail["hemmed"] = self.blocked and not wolfe
        ends = {"bracket": (other.device_step, trial.device_step), "slopes": (other.device_slope, trial.device_slope)}
        return Step(trial.point, trail, step, ends, slopes, wolfe)


def _cubic_minimum(low: Trial, high: Trial) -> float:
    """The share of the way from `low` to `high` at which the cubic through both is least, or 0.1 if it has none."""
    # On [0, 1] and divided by the low end's descent, so nothing overflows.
    descent = (low.step - high.step) * low.slope
    if not descent > 0:
        return 0.1
    rise, end_slope = (high.value - low.value) / descent, high.slope / -low.slope
    square, cube = 3 * rise + 2 - end_slope, end_slope - 1 - 2 * rise
    discriminant = square * square + 3 * cube
    if not discriminant >= 0 or not (denominator := square + math.sqrt(discriminant)):
        return 0.1
    share = 1 / denominator
    if rise > 0 and share > 0:
        # Against a steep wall the cubic is too timid and the parabola too bold (More and Thuente, 1994).
        share = min(share, math.sqrt(share * 0.5 / (rise + 1)))
    return 0.1 if math.isnan(share) else share
