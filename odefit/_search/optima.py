"""Sorts the ends of many fits into distinct minima."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._fitting.objective import LossObjective
from .._fitting.restart import flat_point, on_device
from .._fitting.result import FitResult
from .._inference.fitted import Array, host
from ..optimizers._optimizer import Status

PROBES = (0.382, 0.8, 0.15)  # uneven, so that evenly spaced minima do not hide the ridges between them
LEAST_AT_REST = 5  # iterations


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


class Sorter:
    """Two fits share a minimum if they ended at one point, or at one loss with no ridge between them.

    Equal losses alone are not enough: a symmetric model has several minima of one depth.
    """

    def __init__(self, objective: LossObjective, results: list[FitResult], starts: list[Array], width: Array) -> None:
        """`results` come best first, and `width` is the size of the range that `starts` were drawn from."""
        self.objective, self.results, self.width = objective, results, width
        self.points = [host(flat_point(objective.layout, each._values)) for each in results]
        self._probing = True
        # Losses that are all but zero can be compared only with the loss elsewhere.
        falls = [self._loss(start) - results[0].loss for start in starts[:5]]
        self._tolerance: float = objective.eps**0.7 * min((fall for fall in falls if 0 < fall < math.inf), default=0.0)

    def agree(self, first: float, second: float) -> bool:
        share = max(1e-6, 1e4 * self.objective.eps)
        return abs(first - second) <= share * min(abs(first), abs(second)) + self._tolerance

    def assign(self) -> list[int | None]:
        """The number of the minimum at which each result ended, counted from the lowest, or None."""
        leaders: list[int] = []
        found: list[int | None] = [None] * len(self.results)
        # A fit that did not converge can join a minimum, but is no evidence of one.
        settled = [self._has_settled(result) for result in self.results]
        for index, result in sorted(enumerate(self.results), key=lambda pair: not settled[pair[0]]):
            if math.isfinite(result.loss):
                found[index] = next((leader for leader in leaders if self._share(leader, index)), None)
                if found[index] is None and settled[index]:
                    found[index] = index
                    leaders.append(index)
        order = [leader for leader in dict.fromkeys(found) if leader is not None]
        return [None if leader is None else order.index(leader) for leader in found]

    def _has_settled(self, result: FitResult) -> bool:
        """A first-order method completes wherever its iterations run out, so its loss must have come to rest too."""
        if result.status != Status.COMPLETED:
            return result.success
        losses = result.history["loss"]
        if len(losses) < 2 * LEAST_AT_REST:
            return False
        last = losses[-max(len(losses) // 20, LEAST_AT_REST) :]
        return self.agree(min(last), max(last)) and max(last) - min(last) <= 1e-3 * (max(losses) - min(last))

    def _share(self, first: int, second: int) -> bool:
        a, b, losses = self.points[first], self.points[second], (self.results[first].loss, self.results[second].loss)
        level, size = self.agree(*losses), np.minimum(np.maximum(np.abs(a), 1e-4 * self.width), self.width)
        if (np.abs(a - b) <= (1e-3 if level else 1e-4) * size).all():
            return True
        between = (self._loss(a + part * (b - a)) for part in PROBES)
        return level and all(loss <= max(losses) or self.agree(loss, max(losses)) for loss in between)

    def _loss(self, point: Array) -> float:
        """NaN if it cannot be had: nothing that happens here may cost the finished fits."""
        try:
            found = self.objective.compute(on_device(point, self.objective.layout), "value") if self._probing else None
        except KeyboardInterrupt:
            found, self._probing = None, False
        except Exception:
            found = None
        return math.nan if found is None else found.loss.item()
