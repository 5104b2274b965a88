"""The host's numbers for each running member: NumPy arrays in an ensemble, and NumPy scalars for one system.

Arithmetic on a scalar is ten times cheaper than on an array of one. Unlike Python's own numbers, it still divides by
zero and inverts a truth value as an array does.
"""

from typing import Any, TypeVar

import numpy as np

from .._ode.controller import Progress
from .._ode.gradient_control import Shadow

PerMember = Any
Record = TypeVar("Record", Progress, Shadow)


class Scalars:
    """The namespace `xp` for one system, where an ensemble has NumPy itself."""

    exp, log, floor = np.exp, np.log, np.floor
    any = all = bool

    @staticmethod
    def where(condition: np.bool_, yes: float, no: float) -> np.float64:
        return np.float64(yes if condition else no)

    @staticmethod
    def minimum(a: float, b: float) -> np.float64:
        return np.float64(a if a < b or a != a else b)

    @staticmethod
    def maximum(a: float, b: float) -> np.float64:
        return np.float64(a if a > b or a != a else b)


def filled(kind: type[Record], members: int | None) -> Record:
    """Every member's record at the start."""
    return kind._make(np.float64(value) if members is None else np.full(members, value) for value in kind())


def rows_of(record: Record, rows: Any) -> Record:
    return type(record)._make(array[rows] for array in record)
