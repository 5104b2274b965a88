"""Minimisers over one flat tensor, to pass to `odefit.fit` alone or in a list of stages."""

from ._adam import Adam
from ._bfgs import BFGS, LBFGS
from ._levenberg_marquardt import LevenbergMarquardt
from ._optimizer import Optimizer
from ._scipy import SciPy
from ._torch_optimizer import TorchOptimizer
from ._torchmin import Torchmin

__all__ = ["BFGS", "LBFGS", "Adam", "LevenbergMarquardt", "Optimizer", "SciPy", "TorchOptimizer", "Torchmin"]
