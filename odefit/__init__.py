"""Fit differential equations to data in PyTorch."""

import importlib as _importlib
import typing as _typing

from ._errors import FitError, OdefitError, OdefitWarning, SolveError
from ._inputs import Batched, Dose
from ._signal import Signal
from ._solving.solution import Solution
from ._solving.solve import solve

# All but the solver is imported when it is first used, which halves the cost of importing odefit.
_LAZY = {
    "Band": "_analysis.band",
    "Comparison": "_fitting.compare",
    "FitResult": "_fitting.result",
    "Multistart": "_analysis.multistart",
    "NeuralODE": "_neural",
    "Param": "_fitting.param",
    "Problem": "_analysis.problem",
    "Profile": "_analysis.profile",
    "Residuals": "_fitting.residuals",
    "Status": "optimizers._optimizer",
    "ToleranceCheck": "_analysis.tolerance",
    "Uncertainty": "_analysis.uncertainty",
    "callbacks": "callbacks",
    "check_tolerance": "_analysis.tolerance",
    "compare": "_fitting.compare",
    "compat": "compat",
    "fit": "_fitting.fit",
    "fit_shooting": "_analysis.shooting",
    "load": "_fitting.result",
    "multistart": "_analysis.multistart",
    "optimizers": "optimizers",
    "profile": "_analysis.profile",
    "sciml_train": "_fitting.fit",
    "uncertainty": "_analysis.uncertainty",
}

if _typing.TYPE_CHECKING:
    from . import callbacks, compat, optimizers
    from ._analysis.band import Band
    from ._analysis.multistart import Multistart, multistart
    from ._analysis.problem import Problem
    from ._analysis.profile import Profile, profile
    from ._analysis.shooting import fit_shooting
    from ._analysis.tolerance import ToleranceCheck, check_tolerance
    from ._analysis.uncertainty import Uncertainty, uncertainty
    from ._fitting.compare import Comparison, compare
    from ._fitting.fit import fit, sciml_train
    from ._fitting.param import Param
    from ._fitting.residuals import Residuals
    from ._fitting.result import FitResult, load
    from ._neural import NeuralODE
    from .optimizers._optimizer import Status
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f".{_LAZY[name]}", __name__)
        globals()[name] = found = module if _LAZY[name] == name else getattr(module, name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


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
