"""A model and its data, as a loss."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import warn
from .._fitting.display import entry_name
from .._fitting.residuals import Residuals
from .._fitting.restart import as_argument
from .._fitting.result import FitResult
from .._inference.band import Band, prediction_band
from .._inference.fitted import FittedLoss
from .._inputs import Batched, Dose, to_tensor
from .._solving.doses import doses_before_start
from .._solving.solve import as_doses, solve
from .._solving.time_grid import read_rows
from .._trees import map_leaves
from .forecast import TimesNotObservable, observe_at
from .observations import read_labels, read_observed, read_sigma, read_times, shape_error
from .plot import MAX_PANELS, draw_fit

CURVE_POINTS = 600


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
            value. It cannot depend on the parameters.
        **solve_options: Passed to `solve`. `t0`, `doses` and `breakpoints` may be functions of `p`. So may `params`,
            which is what `f` receives in place of `p`; use it to add `Batched` conditions of the experiments.

    Example:
        >>> problem = Problem(predation, lambda p: [p["hare0"], 4.0], df.year, df.hare, observe=lambda ys, p: ys[:, 0])
        >>> problem.plot(odefit.fit(problem, start, "lm"))
    """

    _checks_doses = False  # whether a dose may come before a start that the user did not choose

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
        self._f, self._observe, self._takes_p = f, observe, _takes_three(f)
        self._times = times.values  # (times,), or (experiments, times) if each has its own
        self._observed = table.values  # with NaN for missing values
        self._sigma = None if sigma is None else read_sigma(sigma, table, times.values.shape[-1])
        self._experiments = None if table.lengths is None else len(table.lengths)
        given = {"y0": y0} | {name: value for name, value in solve_options.items() if value is not None}
        self._given: dict[str, Any] = map_leaves(_copied, given)
        self._checks_doses = "doses" in given and "t0" not in given
        self._given.setdefault("t0", _batched_if(times.values.amin(-1), times.lengths is not None))
        self._labels, self._time_label = read_labels(observed), str(getattr(ts, "name", None) or "time")
        if observe is None and not callable(y0):
            self._check_states(y0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        older = vars(state.pop("_model")) if "_model" in state else {}  # where pickles from odefit 0.1 hold it all
        vars(self).update(state, **{f"_{name.lstrip('_')}": value for name, value in older.items()})

    def __call__(self, p: Any) -> Residuals:
        """The residuals at the parameters `p`."""
        p = as_argument(p)
        return self._residuals(self._states(p, self._times)[0], p, self._observed)

    def predict(self, p: Any, ts: Any = None) -> Tensor:
        """What would be measured without noise, with a row for each time.

        Args:
            p: Parameters, or a `FitResult`.
            ts: Times on one side of `t0`, in any order; by default those of the data.

        Raises:
            ValueError: If `observe` mixes times, as differences do, and so has no value at `ts`. It has one at the
                data's times, and where their even spacing continues.
        """
        with self._argument(p) as argument:
            return self._predict(argument, self._read_times(ts))

    def band(self, result: FitResult, ts: Any = None, *, level: float = 0.95, noise: bool = False) -> Band:
        """Pointwise limits around the prediction, by the delta method. They are infinite where the data set none.

        Args:
            result: A fit of this problem. That of another loss is refused, unless it has the same minimum.
            ts: As for `predict`.
            level: The probability that the limits at one time hold the truth.
            noise: Whether the limits are for a new measurement, rather than for the curve.

        Example:
            >>> band = problem.band(result, np.linspace(0, 25, 200))
            >>> plt.fill_between(band.ts, band.lower[:, 0], band.upper[:, 0])
        """
        if noise and ts is not None and self._sigma is not None and self._sigma.shape == self._observed.shape:
            raise ValueError(
                "sigma was given for each value, so the noise at other times is unknown. Leave out ts or noise."
            )
        sigma = torch.ones(()) if self._sigma is None else self._sigma
        return prediction_band(self, result, self._predict, self._read_times(ts), level, sigma if noise else None)

    def plot(self, result: Any, *, level: float | None = None) -> Any:
        """Draw the data and the fitted curve above the residuals, a panel for each column. Returns the figure.

        If `observe` is tied to the times of the data, as differences are, the curve is drawn through those alone.

        Args:
            result: A `FitResult`, or parameters such as a starting guess.
            level: If given, the curve's band at this level is shaded.
        """
        if level is not None and not isinstance(result, FitResult):
            raise TypeError(
                f"level={level} needs a FitResult, not a {type(result).__name__}. Fit first, or leave it out."
            )
        with self._argument(result, detach=True) as p, torch.no_grad():
            _, t0, several = self._initial_states(p)
            columns = self._observed.shape[2 if several else 1 :]
            if columns.numel() > MAX_PANELS:
                raise ValueError(
                    f"observed has {columns.numel()} columns, and plot draws at most {MAX_PANELS}. Draw those that "
                    "matter from problem.predict(result, ts)."
                )
            times = self._times.double().expand(len(t0), -1)
            first, last = torch.minimum(times.amin(1), t0)[:, None], torch.maximum(times.amax(1), t0)[:, None]
            grid = first.lerp(last, torch.linspace(0, 1, CURVE_POINTS, dtype=torch.float64))
            grid = torch.cat([grid, times], dim=1).sort().values  # sampling is densest where the curve is fastest
            ts: Any = Batched(grid) if several else grid[0]
            try:
                curves = [self.predict(p, ts)]
            except TimesNotObservable:
                curves, grid, ts = [self.predict(p)], times, None
            residuals = self(p).vector
        if level is not None:
            band = self.band(result, ts, level=level)
            curves += [band.lower, band.upper]
        labels = self._labels
        if len(labels) != columns.numel():
            labels = [entry_name("observed", columns, index) for index in range(columns.numel())]
        return draw_fit(times, self._observed, self._sigma, residuals, grid, curves, labels, self._time_label)

    def __repr__(self) -> str:
        observed = self._observed
        return f"Problem({int((~observed.isnan()).sum())} observations in an array of shape {tuple(observed.shape)})"

    @contextmanager
    def _argument(self, p: Any, detach: bool = False) -> Iterator[Any]:
        """What `f` receives for parameters or a result. A result's Modules hold its values meanwhile."""
        if isinstance(p, FitResult):
            with FittedLoss(self, p) as fitted, torch.no_grad():
                yield fitted.argument()
        else:
            yield as_argument(p, detach)

    def _check_states(self, y0: Any) -> None:
        """Refuse a wrong shape now, where that takes no solve. A signal in `f` may yet add the experiments' axis."""
        batched = isinstance(y0, Batched)
        if batched and y0._lengths:
            return  # solve says what is wrong with these
        state = tuple(to_tensor(y0.values if batched else y0, "y0").shape[1 if batched else 0 :])
        shape, one = tuple(self._observed.shape), (self._times.shape[-1], *state)
        members = len(y0) if batched else len(self._times) if self._times.dim() == 2 else self._experiments
        if shape != (members, *one) and (members is not None or one not in (shape, shape[1:])):
            expected, axes = (one, 1) if members is None else ((members, *one), 2)
            raise shape_error(expected, shape, axes, False)

    def _read_times(self, ts: Any) -> Tensor:
        """The user's times, by default those of the data."""
        return self._times if ts is None else read_times(ts).values

    def _arguments(self, p: Any) -> dict[str, Any]:
        """All that `solve` needs at `p`, but for `f` and the times."""
        own = not self._takes_p and (isinstance(self._f, nn.Module) or isinstance(p, nn.Module))
        given = {name: value(p) if callable(value) else value for name, value in self._given.items()}
        if self._checks_doses:
            messages = doses_before_start(as_doses(given["doses"]), read_rows(given["t0"], "t0", scalar=True))
            self._checks_doses = bool(messages) or callable(self._given["doses"])
            for message in messages:
                warn(message)
        return {"params": None if own else p} | given

    def _states(self, p: Any, times: Tensor) -> tuple[Tensor, int]:
        """Also returns the position of their time axis, which follows that of the experiments if there is one."""
        solution = solve(self._f, ts=_batched_if(times, times.dim() == 2), **self._arguments(p))
        if self._experiments is not None and not solution.ok.dim():
            return solution.ys.expand(self._experiments, *solution.ys.shape), 1  # replicates of one experiment
        return solution.ys, solution.ok.dim()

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

    def _predict(self, p: Any, times: Tensor) -> Tensor:
        if self._observe is None:
            return self._states(p, times)[0]
        return observe_at(times, self._times, partial(self._states, p), partial(self._measure, p=p))

    def _residuals(self, ys: Tensor, p: Any, observed: Tensor) -> Residuals:
        predicted = self._measure(ys, p)
        if predicted.shape != observed.shape:
            axes = 1 if len(ys) == self._times.shape[-1] and self._experiments is None else 2
            raise shape_error(tuple(predicted.shape), tuple(observed.shape), axes, self._observe is not None)
        sigma = self._sigma
        return Residuals(predicted, observed, sigma if sigma is None or not sigma.dim() else sigma.expand_as(observed))

    def _initial_states(self, p: Any) -> tuple[Tensor, Tensor, bool]:
        """The states at t0 `(experiments, *state)`, the t0 of each, and whether `ys` has an axis of experiments."""
        arguments = self._arguments(p)
        given = arguments["t0"]
        t0 = to_tensor(given.values if isinstance(given, Batched) else given, "t0").detach().cpu().reshape(-1, 1)
        solution = solve(self._f, ts=Batched(t0) if isinstance(given, Batched) else t0[0], **arguments)
        several = bool(solution.ok.dim()) or self._times.dim() == 2 or self._experiments is not None
        states = solution.ys.detach()[:, 0] if solution.ok.dim() else solution.ys.detach()
        count = max(len(states), len(self._observed)) if several else 1
        return states.expand(count, *states.shape[1:]), t0[:, 0].double().expand(count), several


def _copied(value: Any) -> Any:
    """A copy of data that the caller may go on to change. A tensor that can be trained stays itself."""
    if isinstance(value, Tensor):
        return value if value.requires_grad or isinstance(value, nn.Parameter) else value.clone()
    if isinstance(value, Batched):
        return Batched(map_leaves(_copied, value.values))
    if isinstance(value, Dose):
        return replace(value, **map_leaves(_copied, vars(value)))
    return copy.deepcopy(value) if hasattr(value, "__array__") else value


def _batched_if(values: Tensor, condition: bool) -> Any:
    return Batched(values) if condition else values


def _takes_three(f: Callable[..., Any]) -> bool:
    try:
        inspect.signature(f.forward if isinstance(f, nn.Module) else f).bind(None, None, None)
    except TypeError:
        return False
    except ValueError:  # it has no signature to read
        pass
    return True
