"""Fit differential equations to data in PyTorch."""

from . import callbacks, compat, optimizers
from ._errors import FitError, OdefitError, OdefitWarning, SolveError
from ._fitting.compare import Comparison, compare
from ._fitting.fit import fit, sciml_train
from ._fitting.param import Param
from ._fitting.residuals import Residuals
from ._fitting.result import FitResult, load
from ._inputs import Batched, Dose
from ._neural import NeuralODE
from ._signal import Signal
from ._solving.solution import Solution
from ._solving.solve import solve
from .optimizers._optimizer import Status

__all__ = [
    "Batched",
    "Comparison",
    "Dose",
    "FitError",
    "FitResult",
    "NeuralODE",
    "OdefitError",
    "OdefitWarning",
    "Param",
    "Residuals",
    "Signal",
    "Solution",
    "SolveError",
    "Status",
    "callbacks",
    "compare",
    "compat",
    "fit",
    "load",
    "optimizers",
    "sciml_train",
    "solve",
]
