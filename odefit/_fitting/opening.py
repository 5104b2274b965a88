"""Checks a fit's first evaluation, where a failure is an error and not a failed trial."""

import math
from dataclasses import dataclass, field
from typing import Any

from .._errors import FitError, SolveError, warn
from ..optimizers._objective import Point
from .display import summarize
from .layout import ParameterLayout
from .residuals import Residuals


@dataclass
class Opening:
    """What is gathered while the start is evaluated."""

    needs_residuals: bool
    used: set[int] = field(default_factory=set)  # the free leaves that the loss depends on
    outputs: list[Any] = field(default_factory=list)  # of the loss, on each batch
    error: SolveError | None = None

    def check_point(self, point: Point, layout: ParameterLayout, all_data: bool) -> None:
        """Raise if no fit can go on from `point`, which is the loss on `all_data` or on one minibatch."""
        if not math.isfinite(point.value):
            raise FitError(
                f"The loss is {point.value} at the start. Choose another start, or look for NaN in the data "
                "(odefit.Residuals skips missing observations) and for a log, root or division in the loss."
            )
        exact = point.value == 0 and all_data
        if exact and all(isinstance(output, Residuals) and not output.count for output in self.outputs):
            raise ValueError("There is nothing to fit: every observation is missing (NaN), or there are none.")
        if point.failed:
            bad = (~point.gradient.isfinite()).nonzero()[:, 0].tolist()
            names = [layout.name(index) for index in bad[:6]] + [""] * len(bad[6:])
            raise FitError(
                f"The gradient is {'NaN or infinite for ' + summarize(names) if bad else 'too large'} at the start. "
                "Look for a root, power, log or norm at zero, or a NaN in the unused branch of a torch.where."
            )

    def check_use(self, layout: ParameterLayout) -> None:
        """Raise if the gradient reached no parameter, and warn if it missed some."""
        if not self.used:
            raise ValueError(
                "The loss does not depend on the parameters. Compute it from its first argument with torch "
                "operations only: .item(), float(), .detach(), NumPy and torch.no_grad() all cut the gradient. To fit "
                'a Module, pass the Module itself. For a loss with no gradient, use optimizer="scipy:Nelder-Mead".'
            )
        if unused := [leaf.name for leaf in layout.free if leaf.index not in self.used]:
            warn(
                f"The loss does not depend on {summarize(unused)}, which will not be fitted. Check for a misspelt name "
                "or a detached value, or mark it Param(..., fixed=True)."
            )
