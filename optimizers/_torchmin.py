"""The minimisers of pytorch-minimize."""

import warnings
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ._external import External, Oracle

WITH_PRODUCTS = ("newton-cg", "trust-ncg")
WITH_HESSIAN = ("newton-exact", "dogleg", "trust-exact")
METHODS = ("cg", "bfgs", "l-bfgs", *WITH_PRODUCTS, *WITH_HESSIAN)


@dataclass(frozen=True, init=False)
class Torchmin(External):
    """A method of `torchmin.minimize`; `"torchmin:NAME"` is short for `Torchmin("NAME")`. None takes bounds.

    Hessians and their products come from differences of gradients.

    Args:
        method: `"cg"`, `"bfgs"`, `"l-bfgs"`, `"newton-cg"`, `"newton-exact"`, `"trust-ncg"`, `"dogleg"` or
            `"trust-exact"`.
        max_iter: The most iterations.
        **options: torchmin's `options` for that method.

    Example:
        >>> result = odefit.fit(loss, start, Torchmin("trust-ncg", initial_trust_radius=0.1))
    """

    method: str
    options: dict[str, Any] = field(hash=False)

    def __init__(self, method: str, *, max_iter: int | None = None, **options: Any) -> None:
        chosen = str(method).lower()
        if chosen not in METHODS:
            problem = "fails on simple problems" if chosen == "trust-krylov" else "is unknown"
            raise ValueError(f"torchmin's method {method!r} {problem}. Choose from {', '.join(METHODS)}.")
        self._settle(method=chosen, options=options, max_iter=max_iter)

    @property
    def name(self) -> str:
        return f"torchmin:{self.method}"

    def _check(self, size: int, bounded: bool) -> None:
        if bounded:
            raise ValueError(f'{self.name} cannot keep to bounds. Use "bfgs", "lbfgs", "lm" or "scipy:L-BFGS-B".')
        if self.method in WITH_HESSIAN:
            self._check_hessian(size)

    def _minimize(self, oracle: Oracle) -> None:
        # A lasting filter, unlike catch_warnings, cannot undo another thread's filters.
        if self.method == "trust-exact":
            warnings.filterwarnings("ignore", "torch.triangular_solve is deprecated", module="torchmin")
        from torchmin import minimize

        tolerance = 1e-2 * oracle.objective.eps**0.5
        options = ({"xtol": 0.0, "gtd_tol": 0.0} if self.method in ("bfgs", "l-bfgs") else {}) | self.options
        # trust-exact calls LAPACK through NumPy, so it alone has to run on the host.
        start = oracle.start.cpu() if self.method == "trust-exact" else oracle.start
        minimize(
            _function_class()(oracle, self.method),
            start.clone(),
            self.method,
            max_iter=10**9,
            tol=tolerance,
            options=options,
            callback=lambda x: oracle.iterate(),
        )


@cache
def _function_class() -> Any:
    from torchmin.optim import Minimizer

    class FlatMinimizer(Minimizer):  # type: ignore[misc]
        """torchmin takes derivatives from a `Minimizer` as they are given, and from any other function by autograd."""

        nfev = 0

        def __init__(self, oracle: Oracle, method: str) -> None:
            self.oracle, self.method = oracle, method
            self._hessp, self._hess = method in WITH_PRODUCTS, method in WITH_HESSIAN

        def ask(self, question: Any, *tensors: Tensor) -> Any:
            return question(*(tensor.detach().to(self.oracle.start.device, copy=True) for tensor in tensors))

        def dir_evaluate(self, x: Tensor, step: float, direction: Tensor) -> tuple[float, Tensor]:
            value, gradient = self.ask(self.oracle.value_and_gradient, x + step * direction)
            return value, gradient.to(x.device)

        def closure(self, x: Tensor) -> tuple[Tensor, Tensor, Any, Tensor | None]:
            value, gradient = self.ask(self.oracle.value_and_gradient, x)
            product = SimpleNamespace(mv=partial(self.ask, self.oracle.hessian_product, x.clone(), gradient.clone()))
            hessian = None
            if self._hess:
                convex = self.method != "trust-exact"
                hessian = self.ask(partial(self.oracle.hessian, convex=convex), x, gradient).to(x.device)
            return x.new_full((), value), gradient.to(x.device), product, hessian

    return FlatMinimizer
