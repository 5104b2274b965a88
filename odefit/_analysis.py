"""The module names under which pickles from odefit 0.1 look for public classes. Only unpickling imports this."""

import sys
from types import SimpleNamespace

from ._inference import band, profile, tolerance, uncertainty
from ._problem import problem
from ._search import multistart, optima

for _module in (band, multistart, optima, problem, profile, tolerance, uncertainty):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
sys.modules[f"{__name__}.model"] = SimpleNamespace(Model=SimpleNamespace)  # type: ignore[assignment]
