"""Checks a fit's first evaluation, where a failure is an error and not a failed trial."""

import math
from dataclasses import dataclass, field

from .._errors import FitError, SolveError, warn
from ..optimizers._objective import Point
from .display import summarize
from .layout import ParameterLayout
from .trials import RejectedStart, RejectedTrial


@dataclass
class InitialChecks:
    """What is gathered while the start is evaluated."""

    needs_residuals: bool
    used: set[int] = field(default_factory=set)  # the free leaves that the loss depends on
    is_empty: bool = True  # whether every batch has given Residuals without an observation
    error: SolveError | None = None

    def failed_start(self, failure: str) -> FitError:
        kind = RejectedStart if isinstance(self.error, RejectedTrial) else FitError
        return kind(f"The loss cannot be evaluated at the start, as {failure}.")

    def check_point(self, point: Point, layout: ParameterLayout, all_data: bool) -> None:
        """Raise if no fit can go on from `point`, which is the loss on `all_data` or on one minibatch."""
        if not math.isfinite(point.value):
            raise FitError(
                f"The loss is {point.value} at the start. Choose another start, or look for NaN in the data "
                "(odefit.Residuals skips missing observations) and for a log, root or division in the loss."
            )
        if point.value == 0 and all_data and self.is_empty:
            raise ValueError("There is nothing to fit: every observation is missing (NaN), or there are none.")
        if point.failed:
            bad = (~point.gradient.isfinite()).nonzero()[:, 0].tolist()
            names = [layout.name(index) for index in bad[:6]]
            fault = f"NaN or infinite for {summarize(names, total=len(bad))}" if bad else "too large"
            raise FitError(
                f"The gradient is {fault} at the start. "
                "Look for a root, power, log or norm at zero, or a NaN in the unused branch of a torch.where."
            )

    def check_use(self, layout: ParameterLayout) -> None:
        """Raise if the gradient reached no parameter, and warn if it missed some."""
        if not self.used:
            module = "" if layout.modules else "To fit a Module, pass the Module itself. "
            raise ValueError(
                "The loss does not depend on the parameters. Compute it from its first argument with torch "
                f"operations only: .item(), float(), .detach(), NumPy and torch.no_grad() all cut the gradient. "
                f'{module}For a loss with no gradient, use optimizer="scipy:Nelder-Mead".'
            )
        if unused := [leaf for leaf in layout.free if leaf.index not in self.used]:
            mark = "Param(..., fixed=True)" if unused[0].parameter is None else "with requires_grad_(False)"
            warn(
                f"The loss does not depend on {summarize([leaf.name for leaf in unused])}, which will not be fitted. "
                f"Check for a misspelt name or a detached value, or mark it {mark}."
            )
