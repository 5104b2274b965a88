"""Fit differential equations to data in PyTorch."""

from ._errors import FitError, OdefitError, OdefitWarning, SolveError

__all__ = [
    "FitError",
    "OdefitError",
    "OdefitWarning",
    "SolveError",
]
