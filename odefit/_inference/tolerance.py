"""Whether the solver's tolerance has moved a fit."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._fitting.display import Printable, Printout, abridged, summarize
from .._fitting.fit import fit
from .._fitting.residuals import Residuals
from .._fitting.restart import Array, host, natural_point, params_at
from .._fitting.result import FitResult
from ..optimizers._optimizer import Status, check_positive
from .error_analysis import analyse_errors
from .fitted import FittedLoss
from .likelihood import hessian_diagonal
from .tightening import tightened

HEADER = ("parameter", "value", "tighter", "shift", "")
SHARE_OF_ERROR = 0.1  # such a shift adds 1% to an estimate's mean square error
SHARE_OF_VALUE = 1e-3  # where there are no errors: the third digit


@dataclass(frozen=True, eq=False, repr=False)
class ToleranceCheck(Printable):
    """The outcome of `check_tolerance`. Printing it gives a table and the verdict.

    Attributes:
        moved: Whether the tolerance matters to the fit.
        message: The same in words.
        result: The fit at the tighter tolerance.
    """

    moved: bool
    message: str
    result: FitResult
    _rows: list[tuple[str, ...]]

    def _printout(self) -> Printout:
        return Printout([], [HEADER, *self._rows], [self.message])


def check_tolerance(
    loss: Callable[..., Any],
    result: FitResult,
    *,
    factor: float = 100.0,
    likelihood: bool = False,
    data: Iterable[Any] | None = None,
) -> ToleranceCheck:
    """Fit again from `result` with every solve made more exact, and say whether that moves the parameters.

    A parameter has moved if it shifts by over a tenth of its standard error and a millionth of its value. For a scalar
    loss that is no likelihood there are no errors, and the limit is a thousandth of its value.

    Args:
        loss: The loss that was fitted: a `Problem`, or any function that calls `solve`.
        result: The fit.
        factor: By how much `rtol` and `atol` are divided, as far as the dtype allows. A fixed step is shortened.
        likelihood: As for `uncertainty`.
        data: Likewise.

    Example:
        >>> print(odefit.check_tolerance(problem, result))
    """
    check_positive("factor", factor)
    if factor <= 1:
        raise ValueError(f"factor divides the tolerances, so it must be above 1, such as 100, not {factor}.")
    with FittedLoss(loss, result, data) as fitted:
        squares, layout = isinstance(fitted.evaluate(), Residuals), fitted.layout
        stderr = analyse_errors(fitted, likelihood, warns=False).stderr if squares or likelihood else None

        def refit(loss: Callable[..., Any]) -> FitResult:
            optimizer = "lm" if squares else "bfgs" if layout.size <= 2000 else "lbfgs"
            again = fit(loss, params_at(layout, layout.start), optimizer, data=data, progress=False)
            if again.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
            return again

        # An unfinished fit would move at any tolerance, so it is finished first.
        usual = result if result.status == Status.CONVERGED else refit(loss)
        tighter = refit(tightened(loss, 1 / factor))
        before, after = (host(natural_point(layout, each))[fitted.entries] for each in (usual, tighter))
        if stderr is None:
            floor = _least_sizes(fitted, tightened(loss, 1 / factor), after)
    shift, size = np.abs(after - before), np.maximum(np.abs(before), np.abs(after))
    if stderr is None:
        limit = SHARE_OF_VALUE * np.maximum(size, SHARE_OF_VALUE * floor)
        shown = [f"{share:.2g} of the value" for share in shift / np.where(size > 0, size, 1.0)]
    else:
        limit = np.maximum(SHARE_OF_ERROR * stderr, max(1e-6, 100 * fitted.eps) * size)
        shown = [
            f"{a / b:.2g} std. errors" if 0 < b < math.inf else f"{a:.2g}" for a, b in zip(shift, stderr, strict=True)
        ]
    columns = zip(fitted.names, before, after, shown, shift > limit, strict=True)
    rows = [(name, f"{a:.8g}", f"{b:.8g}", text, "moved" if over else "") for name, a, b, text, over in columns]
    moved = [row[0] for row in rows if row[-1]]
    change = f"A tighter one takes the loss from {usual.loss:.8g} to {tighter.loss:.8g}"
    if moved:
        message = (
            f"The solver's tolerance moved the fit. {change} and shifts {summarize(moved)}. Lower rtol, and "
            "lower or leave out any atol that you gave; for a fixed-step method, lower dt."
        )
    else:
        message = f"The solver's tolerance did not move the fit. {change}."
    if tighter.loss == usual.loss:
        message += " Nothing changed at all: the loss makes no solve, or its tolerance is already at the dtype's limit."
    if not tighter.success:
        message += f" The tighter fit ended as {tighter.status}, so it might move further: {tighter.message}"
    return ToleranceCheck(bool(moved), message, tighter, abridged(rows))


def _least_sizes(fitted: FittedLoss, loss: Callable[..., Any], values: Array) -> Array:
    """For each parameter, the size that would matter to the loss as much as the most important one's value does.

    A value near zero is compared with this. Units may differ, so it comes from the curvature along each parameter.
    """
    sizes = np.abs(values)
    if fitted.layout.modules:  # a network's weights share their units, and are too many
        return np.full_like(sizes, sizes.max())
    effects = np.sqrt(np.abs(hessian_diagonal(fitted, loss)))
    floor: Array = np.divide((effects * sizes).max(), effects, out=np.full_like(sizes, np.inf), where=effects > 0)
    return floor
