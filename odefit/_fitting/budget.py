"""The limits on a fit's evaluations and time."""

import math
import time
from dataclasses import dataclass

from ..optimizers._optimizer import Finished, Status


@dataclass
class Budget:
    """The evaluations and seconds that a fit has used, and may."""

    max_evals: float = math.inf
    max_time: float = math.inf
    evals: int = 0
    began: float = 0.0
    reserved: int = 0  # evaluations set aside for the end

    def limit(self, max_evals: int | None, max_time: float | None) -> None:
        self.max_evals = math.inf if max_evals is None else max_evals
        self.max_time = math.inf if max_time is None else max_time

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    def check_time(self, overtime: float = 0.0) -> None:
        if self.max_time < math.inf and self.elapsed >= self.max_time + overtime:
            raise Finished(Status.MAX_TIME, f"Reached max_time = {self.max_time:g} s.")

    def spend(self) -> None:
        """Count an evaluation that is about to begin, or raise `Finished` if it may not."""
        if self.evals + self.reserved >= self.max_evals:
            raise Finished(Status.MAX_EVALS, f"Reached max_evals = {self.max_evals}.")
        if self.max_time < math.inf:
            self.check_time()
        self.evals += 1

    def overtime(self) -> float:
        """How far past `max_time` a sum over all batches that begins now may go: a tenth more, or half a second."""
        return max(self.elapsed - self.max_time, 0.0) + max(0.1 * self.max_time, 0.5)
