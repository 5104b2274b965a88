"""The host's numbers for each running member: NumPy arrays in an ensemble, and NumPy scalars for one system.

Arithmetic on a scalar is ten times cheaper than on an array of one. Unlike Python's own numbers, it still divides by
zero and inverts a truth value as an array does.
"""

from typing import Any, TypeVar

import numpy as np

PerMember = Any
Record = TypeVar("Record", bound=Any)  # a named tuple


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
    record: Record = kind._make(np.float64(x) if members is None else np.full(members, x) for x in kind())
    return record


def rows_of(record: Record, rows: Any) -> Record:
    selected: Record = record._make(array[rows] for array in record)
    return selected
