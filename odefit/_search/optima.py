"""Sorts the ends of many fits into distinct minima."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._fitting.objective import LossObjective
from .._fitting.restart import Array, flat_point, host, on_device
from .._fitting.result import FitResult
from ..optimizers._optimizer import Status

LINE_POINTS = (0.382, 0.8, 0.15)  # uneven, so that evenly spaced minima do not hide the ridges between them
MIN_STEADY_ITERATIONS = 5  # iterations


@dataclass(frozen=True, eq=False)
class Optimum:
    """One minimum that `multistart` found.

    Attributes:
        loss: The least loss reached there.
        params: The parameters that reached it.
        count: How many starts ended there.
    """

    loss: float
    params: Any
    count: int


class OptimumClustering:
    """Two fits share a minimum if they ended at one point, or at one loss with no ridge between them.

    Equal losses alone are not enough: a symmetric model has several minima of one depth.
    """

    def __init__(self, objective: LossObjective, results: list[FitResult], starts: list[Array], width: Array) -> None:
        """`results` come best first, and `width` is the size of the range that `starts` were drawn from."""
        self.objective, self.results, self.width = objective, results, width
        self.points = [host(flat_point(objective.layout, each)) for each in results]
        self.error: BaseException | None = None  # what kept the loss from being evaluated between two results
        # Losses that are all but zero can be compared only with the loss elsewhere.
        falls = [self._loss(start) - results[0].loss for start in starts[:5]]
        self.error = self.error if isinstance(self.error, KeyboardInterrupt) else None  # a start may well fail
        self._tolerance: float = objective.eps**0.7 * min((fall for fall in falls if 0 < fall < math.inf), default=0.0)

    def agree(self, first: float, second: float) -> bool:
        share = max(1e-6, 1e4 * self.objective.eps)
        return abs(first - second) <= share * min(abs(first), abs(second)) + self._tolerance

    def assign(self) -> list[int | None]:
        """The number of the minimum at which each result ended, counted from the lowest, or None."""
        representatives: list[int] = []
        found: list[int | None] = [None] * len(self.results)
        # A fit that did not converge can join a minimum, but is no evidence of one.
        settled = [self._has_settled(result) for result in self.results]
        for index, result in sorted(enumerate(self.results), key=lambda pair: not settled[pair[0]]):
            if math.isfinite(result.loss):
                found[index] = next(
                    (representative for representative in representatives if self._share(representative, index)), None
                )
                if found[index] is None and settled[index]:
                    found[index] = index
                    representatives.append(index)
        order = [representative for representative in dict.fromkeys(found) if representative is not None]
        return [None if representative is None else order.index(representative) for representative in found]

    def _has_settled(self, result: FitResult) -> bool:
        """A first-order method completes wherever its iterations run out, so its loss must have come to rest too."""
        if result.status != Status.COMPLETED:
            return result.success
        losses = result.history["loss"]
        if len(losses) < 2 * MIN_STEADY_ITERATIONS:
            return False
        last = losses[-max(len(losses) // 20, MIN_STEADY_ITERATIONS) :]
        return self.agree(min(last), max(last)) and max(last) - min(last) <= 1e-3 * (max(losses) - min(last))

    def _share(self, first: int, second: int) -> bool:
        a, b, losses = self.points[first], self.points[second], (self.results[first].loss, self.results[second].loss)
        level, size = self.agree(*losses), np.minimum(np.maximum(np.abs(a), 1e-4 * self.width), self.width)
        if (np.abs(a - b) <= (1e-3 if level else 1e-4) * size).all():
            return True
        between = (self._loss(a + part * (b - a)) for part in LINE_POINTS)
        return level and all(loss <= max(losses) or self.agree(loss, max(losses)) for loss in between)

    def _loss(self, point: Array) -> float:
        """NaN if it cannot be had: nothing that happens here may cost the finished fits."""
        found = None
        try:
            if not isinstance(self.error, KeyboardInterrupt):
                found = self.objective.compute(on_device(point, self.objective.layout), "value")
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
        return math.nan if found is None else found.loss.item()
