"""A differential equation with its measurements: the workings behind `Problem`."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .._fitting.residuals import Residuals
from .._fitting.restart import as_argument
from .._inputs import Batched, Dose, to_tensor
from .._solving.solve import solve
from .._trees import map_leaves
from .observations import read_observed, read_sigma, read_times, shape_error


class Model:
    """Takes `Problem`'s arguments, and is the same loss.

    Attributes:
        times: `(times,)`, or `(experiments, times)` if each has its own.
        observed: The measurements, with NaN for missing ones.
        sigma: Their noise levels in a shape that expands to theirs, or None.
        labels: The names of the columns, if the data had any.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        y0: Any,
        ts: Any,
        observed: Any,
        observe: Callable[[Tensor, Any], Any] | None,
        sigma: Any,
        options: dict[str, Any],
    ) -> None:
        times = read_times(ts)
        table = read_observed(observed, times)
        self.f, self.observe, self._takes_p = f, observe, _takes_three(f)
        self.times, self.observed = times.values, table.values
        self.sigma = None if sigma is None else read_sigma(sigma, table, times.values.shape[-1])
        self._experiments = None if table.lengths is None else len(table.lengths)
        given = {"y0": y0} | {name: value for name, value in options.items() if value is not None}
        self._given: dict[str, Any] = map_leaves(_copied, given)
        self._given.setdefault("t0", _batched_if(times.values.amin(-1), times.lengths is not None))
        first = observed.values[0] if isinstance(observed, Batched) and isinstance(observed.values, list) else observed
        self.labels = _labels(first) if hasattr(first, "iloc") else []
        self.time_label = str(getattr(ts, "name", None) or "time")
        if observe is None and not callable(y0):
            self._check_states(y0)

    def _check_states(self, y0: Any) -> None:
        """Refuse a wrong shape now, where that takes no solve. A signal in `f` may yet add the experiments' axis."""
        batched = isinstance(y0, Batched)
        if batched and y0._lengths:
            return  # solve says what is wrong with these
        state = tuple(to_tensor(y0.values if batched else y0, "y0").shape[batched:])
        shape, one = tuple(self.observed.shape), (self.times.shape[-1], *state)
        members = len(y0) if batched else len(self.times) if self.times.dim() == 2 else self._experiments
        if shape != (members, *one) and (members is not None or one not in (shape, shape[1:])):
            raise shape_error(one if members is None else (members, *one), shape, 1 + (members is not None), False)

    def __call__(self, p: Any) -> Residuals:
        p = as_argument(p)
        return self.residuals(self.states(p, self.times), p, self.observed)

    def read_times(self, ts: Any) -> Tensor:
        """The user's times, by default those of the data."""
        return self.times if ts is None else read_times(ts).values

    def arguments(self, p: Any) -> dict[str, Any]:
        """All that `solve` needs at `p`, but for `f` and the times."""
        own = not self._takes_p and (isinstance(self.f, nn.Module) or isinstance(p, nn.Module))
        return {"params": None if own else p} | {
            name: value(p) if callable(value) else value for name, value in self._given.items()
        }

    def states(self, p: Any, times: Tensor) -> Tensor:
        solution = solve(self.f, ts=_batched_if(times, times.dim() == 2), **self.arguments(p))
        if self._experiments is not None and not solution.ok.dim():
            return solution.ys.expand(self._experiments, *solution.ys.shape)  # replicates of one experiment
        return solution.ys

    def measure(self, ys: Tensor, p: Any) -> Tensor:
        if self.observe is None:
            return ys
        measured = self.observe(ys, p)
        if not isinstance(measured, Tensor):
            raise TypeError(
                f"observe must return a tensor, not a {type(measured).__name__}. Join several quantities with "
                "torch.stack([a, b], dim=-1)."
            )
        return measured

    def predict(self, p: Any, times: Tensor) -> Tensor:
        return self.measure(self.states(p, times), p)

    def residuals(self, ys: Tensor, p: Any, observed: Tensor) -> Residuals:
        predicted = self.measure(ys, p)
        if predicted.shape != observed.shape:
            axes = 1 if len(ys) == self.times.shape[-1] and self._experiments is None else 2
            raise shape_error(tuple(predicted.shape), tuple(observed.shape), axes, self.observe is not None)
        sigma = self.sigma
        return Residuals(predicted, observed, sigma if sigma is None or not sigma.dim() else sigma.expand_as(observed))

    def outline(self, p: Any) -> tuple[Tensor, Tensor, bool]:
        """The states at t0 `(experiments, *state)`, the t0 of each, and whether `ys` has an axis of experiments."""
        arguments = self.arguments(p)
        given = arguments["t0"]
        t0 = to_tensor(given.values if isinstance(given, Batched) else given, "t0").detach().cpu().reshape(-1, 1)
        solution = solve(self.f, ts=Batched(t0) if isinstance(given, Batched) else t0[0], **arguments)
        several = bool(solution.ok.dim()) or self.times.dim() == 2 or self._experiments is not None
        states = solution.ys.detach()[:, 0] if solution.ok.dim() else solution.ys.detach()
        count = max(len(states), len(self.observed)) if several else 1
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


def _labels(frame: Any) -> list[str]:
    return [str(label) for label in getattr(frame, "columns", [getattr(frame, "name", None)]) if label is not None]
