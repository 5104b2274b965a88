"""A model and its data, as a loss."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._fitting.residuals import Residuals
from .._fitting.restart import as_argument
from .._fitting.result import FitResult
from .._inference.band import Band, prediction_band
from .._inference.fitted import Fitted
from .._solving.solve import solve
from .model import Model
from .plot import plot_fit


class Problem:
    """A differential equation and its measurements. `problem(p)` gives `Residuals`, so it is a loss for `fit`.

    Data may be tensors, arrays, lists or pandas objects. It is copied and read by position, and never broadcast or
    transposed. NaN, None and pandas' NA are missing values. `y0` and the options are copied too, but for tensors
    that can be trained.

    Args:
        f: `f(t, y, p)`, as for `solve`, or `f(t, y)` if it or `p` is a Module.
        y0: The initial state, or a function of `p` that gives it. It holds at `t0`, by default the earliest time
            of each experiment.
        ts: The times, in any order. Replicates repeat a time. `Batched([times_a, times_b])` gives each of several
            experiments its own.
        observed: The measurements, `(times, *columns)`. For several experiments, `(experiments, times, *columns)` or
            `Batched([data_a, data_b])`.
        observe: `observe(ys, p)` maps `solve`'s `ys` to what was measured. By default, all states were.
        sigma: The standard deviation of the noise, if it is known: one number, one for each column, or one for each
            value.
        **solve_options: Passed to `solve`. `t0`, `doses` and `breakpoints` may be functions of `p`. So may `params`,
            which is what `f` receives in place of `p`; use it to add `Batched` conditions of the experiments.

    Example:
        >>> problem = Problem(predation, lambda p: [p["hare0"], 4.0], df.year, df.hare, observe=lambda ys, p: ys[:, 0])
        >>> problem.plot(odefit.fit(problem, start, "lm"))
    """

    def __init__(
        self,
        f: Callable[..., Any],
        y0: Any,
        ts: Any,
        observed: Any,
        *,
        observe: Callable[[Tensor, Any], Any] | None = None,
        sigma: Any = None,
        **solve_options: Any,
    ) -> None:
        if not callable(f):
            raise TypeError(f"f must be a function f(t, y, p), not {f!r:.60}.")
        for name, value, form in (("observe", observe, "ys, p"), ("params", solve_options.get("params"), "p")):
            if value is not None and not callable(value):
                raise TypeError(f"{name} must be a function of ({form}), not {value!r:.60}.")
        known = list(inspect.signature(solve).parameters)[3:]
        if unknown := [name for name in solve_options if name not in known]:
            raise TypeError(f"Problem got {unknown[0]}=, which solve does not take. Its options are {known}.")
        self._model = Model(f, y0, ts, observed, observe, sigma, solve_options)

    def __call__(self, p: Any) -> Residuals:
        """The residuals at the parameters `p`."""
        return self._model(p)

    def predict(self, p: Any, ts: Any = None) -> Tensor:
        """What would be measured without noise, with a row for each time.

        Args:
            p: Parameters, or a `FitResult`.
            ts: Times on one side of `t0`, in any order; by default those of the data.
        """
        if isinstance(p, FitResult):
            with Fitted(self, p) as fitted, torch.no_grad():
                return self.predict(fitted.argument(), ts)
        return self._model.predict(as_argument(p), self._model.read_times(ts))

    def band(self, result: FitResult, ts: Any = None, *, level: float = 0.95, noise: bool = False) -> Band:
        """Pointwise limits around the prediction, by the delta method. They are infinite where the data set none.

        Args:
            result: A fit of this problem.
            ts: As for `predict`.
            level: The probability that the limits at one time hold the truth.
            noise: Whether the limits are for a new measurement, rather than for the curve.

        Example:
            >>> band = problem.band(result, np.linspace(0, 25, 200))
            >>> plt.fill_between(band.ts, band.lower[:, 0], band.upper[:, 0])
        """
        model = self._model
        if noise and ts is not None and model.sigma is not None and model.sigma.shape == model.observed.shape:
            raise ValueError(
                "sigma was given for each value, so the noise at other times is unknown. Leave out ts or noise."
            )
        sigma = torch.ones(()) if model.sigma is None else model.sigma
        return prediction_band(self, result, model.predict, model.read_times(ts), level, sigma if noise else None)

    def plot(self, result: Any, *, level: float | None = None) -> Any:
        """Draw the data and the fitted curve above the residuals, a panel for each column. Returns the figure.

        If `observe` is tied to the times of the data, as differences are, the curve is drawn through those alone.

        Args:
            result: A `FitResult`, or parameters such as a starting guess.
            level: If given, the curve's band at this level is shaded.
        """
        return plot_fit(self, self._model, result, level)

    def __repr__(self) -> str:
        observed = self._model.observed
        return f"Problem({int((~observed.isnan()).sum())} observations in an array of shape {tuple(observed.shape)})"
