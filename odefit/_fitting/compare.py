"""Run several optimizers on one problem, on equal terms."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from itertools import islice
from typing import Any

import numpy as np

from .._randomness import Randomness
from ..optimizers._optimizer import Optimizer, Status
from .display import html_table, pyplot, scale_loss_axis, seconds, text_table
from .fit import fit
from .layout import ParameterLayout
from .result import FitResult, unfinished
from .stages import OptimizerSpec, resolve_stages, stage_names

HEADER = ("optimizer", "loss", "iterations", "evaluations", "time", "status")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The results of `compare`. Printing it gives a table.

    Attributes:
        results: `{name: FitResult}`, in the order given. An entry that raised has the status `failed`, an infinite
            loss and the error as its message.
    """

    results: dict[str, FitResult]

    @property
    def best(self) -> FitResult:
        """The result with the lowest loss."""
        return min(self.results.values(), key=lambda result: result.loss)

    def plot(self) -> Any:
        """Draw the lowest loss so far against evaluations and against time. Returns the matplotlib figure."""
        figure, panels = pyplot().subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
        drawn = {name: result.history for name, result in self.results.items() if result.history.loss}
        for axes, column, label in zip(panels, ("evals", "elapsed"), ("evaluations", "seconds"), strict=True):
            for name, history in drawn.items():
                lowest = np.minimum.accumulate(history.loss)
                axes.plot(history[column], lowest, label=name, marker="o", markevery=[-1], drawstyle="steps-post")
            axes.set(xlabel=label, xscale="log" if drawn else "linear")
            scale_loss_axis(axes, [loss for history in drawn.values() for loss in history.loss])
            axes.label_outer()
        if drawn:
            figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
        return figure

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (name, f"{each.loss:.7g}", str(each.iterations), str(each.evals), seconds(each.elapsed), str(each.status))
            for name, each in self.results.items()
        ]

    def _notes(self) -> list[str]:
        troubled = (Status.FAILED, Status.STALLED)
        return [f"{name}: {each.message}" for name, each in self.results.items() if each.status in troubled]

    def __repr__(self) -> str:
        return "\n".join([text_table([HEADER, *self._rows()]), *self._notes()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._notes())
        return f"<div>{html_table(HEADER, self._rows())}{notes}</div>"


def compare(
    loss: Callable[..., Any],
    params: Any,
    optimizers: Sequence[OptimizerSpec] | Mapping[str, OptimizerSpec],
    **fit_options: Any,
) -> Comparison:
    """Fit with each optimizer from the same start and random state, under the same limits.

    Each entry first makes a few untimed evaluations, so that compiling and importing are charged to none. An entry that
    raises is recorded as failed and the rest go on; if all do, the first error is raised. Ctrl-C ends the whole
    comparison and returns what has been done. Modules are left as they were.

    Args:
        loss: As for `fit`.
        params: As for `fit`.
        optimizers: A list of what `fit` takes as its optimizer, or a dict that names each entry.
        **fit_options: Passed to every `fit`. `checkpoint` is not allowed.

    Example:
        >>> print(odefit.compare(loss, start, ["bfgs", "lm", Adam(0.01)], max_evals=500))
    """
    entries = _name_entries(optimizers)
    inspect.signature(fit).bind(loss, params, None, **fit_options)
    if fit_options.get("checkpoint") is not None:
        raise ValueError("compare takes no checkpoint, as its fits would share the file. Save each result instead.")
    layout = ParameterLayout(params)
    randomness = Randomness.of_fit(layout.device, fit_options.get("data"))
    random_state = randomness.get()

    def run(optimizer: OptimizerSpec, **options: Any) -> FitResult:
        with layout.preserved():
            randomness.set(random_state)
            return fit(loss, params, optimizer, **options)

    def warm_up(stages: list[Optimizer]) -> FitResult:
        data = fit_options.get("data")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="The loss does not depend on")  # the timed run says it
            for stage in stages:
                batches = list(islice(data, 2)) if data is not None and stage._first_order else data
                result = run(stage, data=batches, max_iter=1, max_evals=4, progress=False)
                if result.status == Status.INTERRUPTED:
                    break
        return result

    results, errors = {}, []
    for name, optimizer in entries.items():
        stages = resolve_stages(optimizer)
        not_run = partial(unfinished, layout, layout.start, stage_names(stages))
        # Epochs mean nothing to an entry that sums over all batches.
        options = fit_options if any(stage._first_order for stage in stages) else fit_options | {"epochs": None}
        try:
            result = warm_up(stages)
            results[name] = result if result.status == Status.INTERRUPTED else run(optimizer, **options)
        except KeyboardInterrupt:
            if not results:
                raise
            results[name] = not_run(Status.INTERRUPTED, "Interrupted at the start.")
        except Exception as error:
            errors.append(error)
            results[name] = not_run(Status.FAILED, f"{type(error).__name__}: {error}")
        if results[name].status == Status.INTERRUPTED:
            break
    if len(errors) == len(entries):
        raise errors[0]
    return Comparison(results)


def _name_entries(optimizers: Sequence[OptimizerSpec] | Mapping[str, OptimizerSpec]) -> dict[str, OptimizerSpec]:
    if not isinstance(optimizers, list | tuple | Mapping):
        raise TypeError(f'optimizers must be a list or a dict, such as ["bfgs", "lm"], not {optimizers!r}.')
    if not optimizers:
        raise ValueError("optimizers is empty. Give at least one.")
    if isinstance(optimizers, Mapping):
        for optimizer in optimizers.values():
            resolve_stages(optimizer)
        return dict(optimizers)
    entries: dict[str, OptimizerSpec] = {}
    for optimizer in optimizers:
        stages = resolve_stages(optimizer)
        name = base = optimizer if isinstance(optimizer, str) else stage_names(stages)
        count = 1
        while name in entries:
            count += 1
            name = f"{base} ({count})"
        entries[name] = optimizer
    return entries
