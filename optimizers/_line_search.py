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
from ._progress import DescentProgress, check_runaway, record_step, rounding, runaway, step_lengths, unexplained
from ._vectors import read

DECREASE = 1e-4  # c1 of the Wolfe conditions: the share of the predicted decrease that must come true
GUESSED_DECREASE = 0.1  # for a guessed step, or one far too long could be accepted on a plateau beyond the minimum
CURVATURE = 0.9  # c2: the share of the first slope that may remain
LONG = 0.5  # after a scaled step longer than this, the parameters may be running off
SHORT = 0.1  # over a scaled step shorter than this, the loss has no features that could pass for noise
MAX_SCALED = 1e4  # the longest scaled step
GROWTH = 4.0  # the usual factor from one trial to a longer one, and from one iteration's step to the next's first
MAX_TRIALS = 40  # a search that finds nothing in these leaves the point to the convergence check
# At a kink the slope never flattens, and before a cliff it need not. A lower point is accepted after this many trials
# if the slope has changed sign, if the bracket ends in a failed trial, or else.
TRIALS_AT_KINK, TRIALS_AT_FAILURE, TRIALS_IN_BRACKET = 6, 4, 12
NOISE_SHARE = 0.1  # a jump of more than this share of both the loss and its whole fall is a feature, not noise
_STEP = attrgetter("step")


@dataclass(slots=True)
class SearchLine:
    """A search direction from a point, with the host's copy of what a unit step along it means."""

    direction: Tensor
    device_slope: Tensor
    slope: float
    scaled: float
    relative: float
    # The step at which each entry meets a bound, and the least of these.
    crossings: Tensor | None = None
    first_crossing: float = math.inf

    @property
    def descends(self) -> bool:
        return -math.inf < self.slope < 0 < self.scaled < math.inf


@dataclass(slots=True)
class TrialStep:
    """One step along a line. `point` is None if it failed."""

    device_step: Tensor
    step: float
    point: Point | None
    device_slope: Tensor
    slope: float = math.nan
    value: float = math.inf


@dataclass(slots=True)
class AcceptedStep:
    """A search's accepted trial."""

    point: Point
    progress: DescentProgress
    length: float  # in multiples of the search direction
    relative: float
    search: dict[str, tuple[Tensor, Tensor]]  # the last bracket and the slopes at its ends
    # The changes of the loss over the whole step that the slopes at its two ends predict.
    slopes: tuple[float, float]
    wolfe: bool  # whether the slope flattened, so that the step measures curvature


def measure(
    objective: Objective, progress: DescentProgress, direction: Tensor, slope: Tensor
) -> tuple[float, float, float]:
    """The host's copy of `slope`, and the two lengths of `direction`, in one packet."""
    if objective.is_short:
        scaled, relative = direction.div(progress["scales"]).tolist()
        return slope.item(), max(map(abs, scaled)), max(map(abs, relative))
    along, scaled, relative = read(slope, step_lengths(progress, direction))
    return along, scaled, relative


def line_along(objective: Objective, point: Point, direction: Tensor, progress: DescentProgress) -> SearchLine:
    """Measure a direction. This is the one packet that the host reads for an iteration."""
    x, box = point.x, objective.box
    if box is not None:
        direction = direction * ~box.blocks(x, direction)
    slope = point.gradient.dot(direction)
    long = progress["last_scaled"] > LONG
    if box is None and not long:
        return SearchLine(direction, slope, *measure(objective, progress, direction, slope))
    packet = [slope, step_lengths(progress, direction)]
    crossings = None
    if box is not None:
        crossings = ((torch.where(direction < 0, box.lower, box.upper) - x) / direction).abs()
        crossings = crossings.masked_fill(direction == 0, math.inf)
        packet.append(crossings.min())
    numbers = read(*packet, *(runaway(objective, progress["floors"][0], x) if long else ()))
    if long:
        check_runaway(objective, *numbers[-2:])
    return SearchLine(
        direction, slope, numbers[0], numbers[1], numbers[2], crossings, math.inf if box is None else numbers[3]
    )


class LineSearch:
    """One search along a descent direction.

    Args:
        first: The first trial step.
        longest: A cap on the step.
        guessed: Whether `first` is only a guess.
    """

    def __init__(
        self,
        objective: Objective,
        point: Point,
        line: SearchLine,
        progress: DescentProgress,
        first: float = 1.0,
        longest: float = math.inf,
        guessed: bool = False,
    ) -> None:
        self.objective, self.point, self.line, self.progress = objective, point, line, progress
        # Failed trials can be the dearest of all, so after some the first step stays near the last good length.
        grown = GROWTH * progress["last_scaled"]
        self.first = min(
            first, longest, (grown if progress["trial_failed"] else min(max(grown, 1.0), MAX_SCALED)) / line.scaled
        )
        self.longest = min(longest, line.first_crossing, MAX_SCALED / line.scaled)
        self.decrease = GUESSED_DECREASE if guessed else DECREASE
        self.noise = progress["noise"]
        self.slack = 2 * self.noise + rounding(objective, point.value)
        self.trial_failed = False  # whether any trial failed

    def run(self, tried: TrialStep | None = None) -> AcceptedStep | None:
        """The accepted step, or None if no trial was acceptable. `tried` is the first trial, if it has been made."""
        point, line = self.point, self.line
        if self.first > line.first_crossing and (projected := self._projected_step()) is not None:
            return projected
        zero, one = self.objective.zero_and_one
        step = one if self.first == 1 <= self.longest else point.x.new_full((), min(self.first, self.longest))
        origin = TrialStep(zero, 0.0, point, line.device_slope, line.slope, point.value)
        trials = [origin]
        low, high, advances = origin, None, 0
        for count in range(1, MAX_TRIALS + 1):
            trial = tried if tried is not None and count == 1 else self._try(step)
            self.trial_failed |= trial.point is None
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
            if count >= TRIALS_AT_KINK and high.slope > 0 and high.value < min(low.value, point.value - self.slack):
                return self._accept(low, high)
            enough = TRIALS_AT_FAILURE if high.point is None else TRIALS_IN_BRACKET
            if low is not origin and count >= enough and low.value < point.value:
                break
            width = high.step - low.step
            if width * line.relative < self.objective.eps or width < 1e-3 * low.step:
                break
            step = self._interpolate(low, high, advances)
        on_limit = high is None or low.value < point.value - self.slack
        return self._accept(origin, low) if low is not origin and on_limit else None

    def _place(self, step: Tensor) -> Tensor:
        x, box, line = self.point.x.addcmul(step, self.line.direction), self.objective.box, self.line
        if box is None or line.crossings is None:
            return x
        # Land exactly on the bounds that are met, whatever the rounding.
        met = line.crossings <= step * (1 + 4 * self.objective.eps)
        return box.clip(torch.where(met, torch.where(line.direction < 0, box.lower, box.upper), x))

    def _try(self, step: Tensor, x: Tensor | None = None) -> TrialStep:
        point = self.objective.evaluate(self._place(step) if x is None else x)
        if point is None:
            return TrialStep(step, read(step)[0], None, step)
        slope = point.gradient.dot(self.line.direction)
        numbers = self.objective.read(point, step, slope)
        if not point.failed and math.isfinite(numbers[1]):
            return TrialStep(step, numbers[0], point, slope, numbers[1], point.value)
        if (beside := self.objective.beside_steep_bounds(point, self.point)) is not None:
            return self._try(step, beside)
        return TrialStep(step, numbers[0], None, step)

    def _projected_step(self) -> AcceptedStep | None:
        """Try the first step projected onto the bounds, which can make many of them active at once."""
        start, step = self.point, self.point.x.new_full((), self.first)
        point = self.objective.evaluate(self._place(step))
        if point is None:
            return None
        moved = point.x - start.x
        slopes = start.gradient.dot(moved), point.gradient.dot(moved)
        before, after, scaled, relative = self.objective.read(point, *slopes, step_lengths(self.progress, moved))
        if point.failed or before >= 0 or after > -before or point.value > start.value + self.decrease * before:
            return None
        progress = record_step(
            self.objective, self.progress, start, point, (before, after), (scaled, relative), self.noise
        )
        ends = {"bracket": (step.new_zeros(()), step), "slopes": (self.line.device_slope, slopes[1] / step)}
        return AcceptedStep(point, progress, self.first, relative, ends, (before, after), False)

    def _is_low_enough(self, trial: TrialStep) -> bool:
        return trial.value <= self.point.value + self.decrease * trial.step * self.line.slope + self.slack

    def _is_wolfe(self, trial: TrialStep) -> bool:
        return abs(trial.slope) <= -CURVATURE * self.line.slope and self._is_low_enough(trial)

    def _notice_noise(self, trials: list[TrialStep]) -> bool:
        """Raise the estimate of the noise if two close trials differ by far more than their slopes allow."""
        known = self.noise
        ceiling = NOISE_SHARE * max(abs(self.point.value), self.progress["start_loss"] - self.point.value)
        for near, far in pairwise(trials):
            if abs(far.slope - near.slope) <= -2 * self.line.slope:
                width = far.step - near.step
                excess = unexplained(far.value - near.value, width * near.slope, width * far.slope)
                steepest = max(abs(near.slope), abs(far.slope), -self.line.slope)
                if 4 * width * steepest < excess <= ceiling and width * self.line.scaled < SHORT:
                    self.noise = max(self.noise, excess)
        self.slack += 2 * (self.noise - known)
        return self.noise > known

    def _bracket(self, trials: list[TrialStep]) -> tuple[TrialStep, TrialStep | None]:
        """The last trial of the unbroken descent from the origin, and the one after it."""
        for low, high in pairwise(trials):
            if not (high.slope < 0 and self._is_low_enough(high) and high.value <= low.value + self.slack):
                return low, high
        return trials[-1], None

    def _extrapolate(self, origin: TrialStep, low: TrialStep) -> Tensor:
        """Where the slope would vanish if it kept its trend, within limits."""
        # A step that is still short for the parameters may grow much faster, unless the slope is steepening.
        growth = max(GROWTH, min(GROWTH**5, SHORT / (low.step * self.line.scaled)))
        factor: Tensor | float = GROWTH if low.slope < 1.01 * origin.slope else min(growth, 100.0)
        if low.slope > origin.slope:
            factor = (origin.device_slope / (origin.device_slope - low.device_slope)).clamp(2.0, growth)
        return (low.device_step * factor).clamp(max=self.longest)

    def _interpolate(self, low: TrialStep, high: TrialStep, advances: int) -> Tensor:
        if low.point is None or high.point is None:
            return torch.lerp(low.device_step, high.device_step, 0.5 if low.step else 0.1)
        if high.slope > 0 and abs(high.value - low.value) < 5 * self.slack:
            share = low.slope / (low.slope - high.slope)
        else:
            share = _cubic_minimum(low, high)
        # Safeguards that shrink the bracket, the more firmly the longer only its low end has moved.
        least = (0.01, 0.1, 0.5)[min(advances, 2)]
        return torch.lerp(low.device_step, high.device_step, min(max(share, least), 0.9))

    def _accept(self, other: TrialStep, trial: TrialStep) -> AcceptedStep | None:
        if trial.point is None:
            return None
        line, step = self.line, trial.step
        slopes = step * line.slope, step * trial.slope
        lengths = step * line.scaled, step * line.relative
        progress = record_step(self.objective, self.progress, self.point, trial.point, slopes, lengths, self.noise)
        wolfe = abs(trial.slope) <= -CURVATURE * line.slope
        progress["trial_failed"] = self.trial_failed and not wolfe
        ends = {"bracket": (other.device_step, trial.device_step), "slopes": (other.device_slope, trial.device_slope)}
        return AcceptedStep(trial.point, progress, step, lengths[1], ends, slopes, wolfe)


def _cubic_minimum(low: TrialStep, high: TrialStep) -> float:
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
        # Against a steep wall the cubic is too timid and the parabola too long (More and Thuente, 1994).
        share = min(share, math.sqrt(share * 0.5 / (rise + 1)))
    return 0.1 if math.isnan(share) else share
