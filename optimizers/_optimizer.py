"""The contract between an optimizer and the driver that runs it."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Any, ClassVar, NoReturn

from ._objective import Need, Objective, Point

# Tensors, numbers, strings and None in dicts, lists and tuples, so that it can be saved without pickling code.
# It is replaced and never changed, so whoever holds an old one holds a consistent one.
State = dict[str, Any]


class Status(StrEnum):
    """Why a fit ended. Each member equals its own name in lower case, so `result.status == "converged"` works."""

    CONVERGED = "converged"
    COMPLETED = "completed"
    STALLED = "stalled"
    MAX_ITER = "max_iter"
    MAX_EVALS = "max_evals"
    MAX_TIME = "max_time"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


class Finished(Exception):
    """Ends an optimizer's run, from however deep in a search."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


@dataclass(frozen=True)
class Optimizer(ABC):
    """The base of all optimizers: frozen settings with no state, so one object can serve any number of fits.

    Args:
        max_iter: The most iterations that this optimizer may take, as one stage of a fit or as the whole.
    """

    _: KW_ONLY
    max_iter: int | None = None

    # A first-order method has no test of convergence: it runs as long as asked, one minibatch an iteration.
    _first_order: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.max_iter is not None:
            check_count("max_iter", self.max_iter, least=0)

    def _settle(self, **settings: Any) -> None:
        """Set and check the frozen fields, for a subclass with an `__init__` of its own."""
        vars(self).update(settings)
        self.__post_init__()

    @property
    @abstractmethod
    def name(self) -> str:
        """The name that results, tables and `state.optimizer` show."""

    @property
    def _need(self) -> Need:
        """What must be known about the starting point."""
        return "gradient"

    def _check(self, size: int, bounded: bool) -> None:  # noqa: B027
        """Refuse a problem that this method cannot take, before any work is done."""

    @abstractmethod
    def _init(self, objective: Objective, point: Point) -> State:
        """The state at the start, made from `point.x` so that it has the same device and dtype."""

    @abstractmethod
    def _run(
        self, objective: Objective, point: Point, state: State, commit: Callable[[Point, State], None]
    ) -> NoReturn:
        """Call `commit` after each iteration, until it, the objective or the method raises `Finished`."""


@dataclass(frozen=True)
class Stepper(Optimizer):
    """An optimizer that can be advanced one iteration at a time."""

    @abstractmethod
    def _step(self, objective: Objective, point: Point, state: State) -> tuple[Point, State]:
        """The next finite point and its state. Raises `Finished` if there is none."""

    def _run(
        self, objective: Objective, point: Point, state: State, commit: Callable[[Point, State], None]
    ) -> NoReturn:
        while True:
            point, state = self._step(objective, point, state)
            commit(point, state)


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raise unless `value` is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def check_positive(name: str, value: object, or_zero: bool = False) -> None:
    """Raise unless `value` is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not (0 < float(value) < math.inf or (or_zero and value == 0)):
        raise ValueError(f"{name} must be finite and {'at least' if or_zero else 'above'} zero, not {value}.")
