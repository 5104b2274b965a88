"""From the `optimizer` argument to a list of stages."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ..optimizers import BFGS, LBFGS, Adam, LevenbergMarquardt, Optimizer, SciPy, Torchmin

OptimizerSpec = str | Optimizer | Sequence[str | Optimizer]

NAMED: dict[str, Callable[[], Optimizer]] = {
    "adam": Adam,
    "bfgs": BFGS,
    "lbfgs": LBFGS,
    "l-bfgs": LBFGS,
    "lm": LevenbergMarquardt,
    "levenberg-marquardt": LevenbergMarquardt,
}
LIBRARIES: dict[str, Callable[[str], Optimizer]] = {"scipy": SciPy, "torchmin": Torchmin}
CHOICES = '"adam", "bfgs", "lbfgs", "lm", "scipy:NAME", "torchmin:NAME" or an object from odefit.optimizers'


def resolve_stages(optimizer: OptimizerSpec) -> list[Optimizer]:
    if not isinstance(optimizer, list | tuple):
        return [_resolve(optimizer)]
    if not optimizer:
        raise ValueError(f"optimizer is an empty list. Give at least one of {CHOICES}.")
    return [_resolve(stage) for stage in optimizer]


def _resolve(stage: object) -> Optimizer:
    if isinstance(stage, Optimizer):
        return stage
    if isinstance(stage, str):
        library, _, method = stage.partition(":")
        if stage.lower() in NAMED:
            return NAMED[stage.lower()]()
        if library.lower() in LIBRARIES:
            return LIBRARIES[library.lower()](method)
        raise ValueError(f"Unknown optimizer {stage!r}. Choose {CHOICES}.")
    kind = stage if isinstance(stage, type) else type(stage)
    if issubclass(kind, Optimizer):
        raise TypeError(f"optimizer is the class {kind.__name__}. Pass an object: {kind.__name__}().")
    if kind.__module__.startswith("torch.optim"):
        raise TypeError(
            f"Wrap a torch optimizer: odefit.optimizers.TorchOptimizer(torch.optim.{kind.__name__}, lr=...)."
        )
    raise TypeError(f"optimizer must be {CHOICES}, or a list of these, not {stage!r}.")


def describe(stage: Optimizer) -> str:
    """The settings that shape a stage's steps, in a form that is the same in every process."""

    def show(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key}: {show(entry)}" for key, entry in sorted(value.items())) + "}"
        if isinstance(value, list | tuple):
            return "(" + ", ".join(map(show, value)) + ")"
        return "function" if callable(value) else str(value)

    skipped = ("max_iter", "optimizer", "method")
    settings = [(field.name, getattr(stage, field.name)) for field in dataclasses.fields(stage)]
    shown = [f"{name}={show(value)}" for name, value in settings if name not in skipped and value not in (None, {})]
    return f"{stage.name}({', '.join(shown)})"


def stage_names(stages: list[Optimizer]) -> str:
    return "+".join(stage.name for stage in stages)
