"""A model and its data, as a loss."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._fitting.residuals import Residuals
from .._fitting.result import FitResult
from .._inputs import Batched, to_tensor
from .._solving.solve import solve
from .band import Band, delta_band
from .fitted import Fitted
from .observations import read_observed, read_sigma, read_times, shape_error
from .problem_plot import plot_fit
from .restart import as_argument


class Problem:
    """A differential equation and its measurements. `problem(p)` gives `Residuals`, so it is a loss for `fit`.

    Data may be tensors, arrays, lists or pandas objects. It is copied and read by position, and never broadcast or
    transposed. NaN, None and pandas' NA are missing values.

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
        times = read_times(ts)
        table = read_observed(observed, times)
        self._f, self._y0, self._observe = f, y0, observe
        self._takes_p = _takes_three(f)
        self._times, self._observed = times.values, table.values
        self._experiments = None if table.lengths is None else len(table.lengths)
        self._sigma = None if sigma is None else read_sigma(sigma, table, times.values.shape[-1])
        self._options = {name: value for name, value in solve_options.items() if value is not None}
        self._options.setdefault("t0", batched_if(times.values.amin(-1), times.lengths is not None))
        first = observed.values[0] if isinstance(observed, Batched) and isinstance(observed.values, list) else observed
        self._labels = _labels(first) if hasattr(first, "iloc") else []
        self._time_label = str(getattr(ts, "name", None) or "time")
        if observe is None and not callable(y0):
            self._check_states()

    def _check_states(self) -> None:
        """Refuse a wrong shape now, where that takes no solve. A signal in `f` may yet add the experiments' axis."""
        batched = isinstance(self._y0, Batched)
        if batched and self._y0._lengths:
            return  # solve says what is wrong with these
        state = tuple(to_tensor(self._y0.values if batched else self._y0, "y0").shape[batched:])
        shape, one = tuple(self._observed.shape), (self._times.shape[-1], *state)
        members = len(self._y0) if batched else len(self._times) if self._times.dim() == 2 else self._experiments
        if shape != (members, *one) and (members is not None or one not in (shape, shape[1:])):
            raise shape_error(one if members is None else (members, *one), shape, 1 + (members is not None), False)

    def __call__(self, p: Any) -> Residuals:
        """The residuals at the parameters `p`."""
        p = as_argument(p)
        return self._residuals(self._states(p, self._times), p, self._observed)

    def predict(self, p: Any, ts: Any = None) -> Tensor:
        """What would be measured without noise, with a row for each time.

        Args:
            p: Parameters, or a `FitResult`.
            ts: Times on one side of `t0`, in any order; by default those of the data.
        """
        if isinstance(p, FitResult):
            with Fitted(self, p) as fitted, torch.no_grad():
                return self.predict(fitted.argument(), ts)
        p = as_argument(p)
        return self._measure(self._states(p, self._times if ts is None else read_times(ts).values), p)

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
        times = self._times if ts is None else read_times(ts).values
        if noise and ts is not None and self._sigma is not None and self._sigma.shape == self._observed.shape:
            raise ValueError(
                "sigma was given for each value, so the noise at other times is unknown. Leave out ts or noise."
            )
        scatter = None if not noise else torch.ones(()) if self._sigma is None else self._sigma
        with Fitted(self, result) as fitted:
            return delta_band(fitted, lambda p: self._measure(self._states(p, times), p), times, level, scatter)

    def plot(self, result: Any, *, level: float | None = None) -> Any:
        """Draw the data and the fitted curve above the residuals, a panel for each column. Returns the figure.

        If `observe` is tied to the times of the data, as differences are, the curve is drawn through those alone.

        Args:
            result: A `FitResult`, or parameters such as a starting guess.
            level: If given, the curve's band at this level is shaded.
        """
        return plot_fit(self, result, level)

    def __repr__(self) -> str:
        present = int((~self._observed.isnan()).sum())
        return f"Problem({present} observations in an array of shape {tuple(self._observed.shape)})"

    def _arguments(self, p: Any) -> dict[str, Any]:
        """All that `solve` needs at `p`, but for `f` and the times."""
        given = {"y0": self._y0, **self._options}
        own = not self._takes_p and (isinstance(self._f, nn.Module) or isinstance(p, nn.Module))
        return {"params": None if own else p} | {
            name: value(p) if callable(value) else value for name, value in given.items()
        }

    def _states(self, p: Any, times: Tensor) -> Tensor:
        solution = solve(self._f, ts=batched_if(times, times.dim() == 2), **self._arguments(p))
        if self._experiments is not None and not solution.ok.dim():
            return solution.ys.expand(self._experiments, *solution.ys.shape)  # replicates of one experiment
        return solution.ys

    def _measure(self, ys: Tensor, p: Any) -> Tensor:
        if self._observe is None:
            return ys
        measured = self._observe(ys, p)
        if not isinstance(measured, Tensor):
            raise TypeError(
                f"observe must return a tensor, not a {type(measured).__name__}. Join several quantities with "
                "torch.stack([a, b], dim=-1)."
            )
        return measured

    def _residuals(self, ys: Tensor, p: Any, observed: Tensor) -> Residuals:
        predicted = self._measure(ys, p)
        if predicted.shape != observed.shape:
            axes = 1 if len(ys) == self._times.shape[-1] and self._experiments is None else 2
            raise shape_error(tuple(predicted.shape), tuple(observed.shape), axes, self._observe is not None)
        sigma = self._sigma
        return Residuals(predicted, observed, sigma if sigma is None or not sigma.dim() else sigma.expand_as(observed))

    def _outline(self, p: Any) -> tuple[Tensor, Tensor, bool]:
        """The states at t0 `(experiments, *state)`, the t0 of each, and whether `ys` has an axis of experiments."""
        arguments = self._arguments(p)
        given = arguments["t0"]
        t0 = to_tensor(given.values if isinstance(given, Batched) else given, "t0").detach().cpu().reshape(-1, 1)
        solution = solve(self._f, ts=Batched(t0) if isinstance(given, Batched) else t0[0], **arguments)
        several = bool(solution.ok.dim()) or self._times.dim() == 2 or self._experiments is not None
        states = solution.ys.detach()[:, 0] if solution.ok.dim() else solution.ys.detach()
        count = max(len(states), len(self._observed)) if several else 1
        return states.expand(count, *states.shape[1:]), t0[:, 0].double().expand(count), several


def batched_if(values: Tensor, condition: bool) -> Any:
    return Batched(values) if condition else values


def _takes_three(f: Callable[..., Any]) -> bool:
    try:
        inspect.signature(f.forward if isinstance(f, nn.Module) else f).bind(None, None, None)
    except TypeError:
        return False
    except ValueError:  # it has no signature to read
        pass
    return True


def _labels(frame: Any) -> list[str]:
    return [str(label) for label in getattr(frame, "columns", [getattr(frame, "name", None)]) if label is not None]
