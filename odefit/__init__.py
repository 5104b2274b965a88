"""Fit differential equations to data in PyTorch."""

from . import callbacks, compat, optimizers
from ._analysis.band import Band
from ._analysis.multistart import Multistart, multistart
from ._analysis.problem import Problem
from ._analysis.profile import Profile, profile
from ._analysis.shooting import fit_shooting
from ._analysis.tolerance import ToleranceCheck, check_tolerance
from ._analysis.uncertainty import Uncertainty, uncertainty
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
    "Band",
    "Batched",
    "Comparison",
    "Dose",
    "FitError",
    "FitResult",
    "Multistart",
    "NeuralODE",
    "OdefitError",
    "OdefitWarning",
    "Param",
    "Problem",
    "Profile",
    "Residuals",
    "Signal",
    "Solution",
    "SolveError",
    "Status",
    "ToleranceCheck",
    "Uncertainty",
    "callbacks",
    "check_tolerance",
    "compare",
    "compat",
    "fit",
    "fit_shooting",
    "load",
    "multistart",
    "optimizers",
    "profile",
    "sciml_train",
    "solve",
    "uncertainty",
]
