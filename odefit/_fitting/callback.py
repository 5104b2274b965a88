"""What a callback is given, and how it is called."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..optimizers._optimizer import State
from .layout import ParameterLayout


@dataclass(frozen=True, eq=False, repr=False)
class FitState:
    """A fit after one iteration. Its attributes belong to one point, and stay valid if the state is kept.

    Attributes:
        iteration: Counted from 1, over all stages.
        params: A copy of the parameters, with a Module as `{name: tensor}`.
        loss: The loss there. With minibatches it is that of the batch which the next step will use.
        extras: What the loss returned after its value, as a tuple.
        grad_norm: The Euclidean norm of the gradient in natural units, without the entries pressed against a bound;
            NaN for a method that uses no gradient.
        evals: Evaluations of the loss so far.
        elapsed: Seconds so far.
        optimizer: The name of the current stage's optimizer.
        optimizer_state: Its tensors, which are not copies and must not be changed.
    """

    iteration: int
    loss: float
    extras: tuple[Any, ...]
    grad_norm: float
    evals: int
    elapsed: float
    optimizer: str
    _x: Tensor
    _state: State
    _layout: ParameterLayout

    @cached_property
    def params(self) -> Any:
        return self._layout.snapshot(self._x)

    @cached_property
    def optimizer_state(self) -> dict[str, Tensor]:
        return state_tensors(self._state, self._x)

    def __repr__(self) -> str:
        return f"FitState(iteration={self.iteration}, loss={self.loss:.6g}, optimizer={self.optimizer!r})"


class Callback:
    """A base for callbacks that keep state or hold a resource. Any function of the state is a callback too."""

    def __call__(self, state: FitState) -> bool | None:
        """Called after each iteration. Return True to end the fit."""

    def start(self, iteration: int) -> None:
        """Called before a fit, with the number of iterations that its checkpoint has already done."""

    def finish(self) -> None:
        """Called when the fit ends, in whatever way."""

    def state_dict(self) -> dict[str, Any]:
        """The tensors, numbers and text that a checkpoint should keep. They must not be changed afterwards."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Called after `start`, when a fit continues."""


Callbacks = Callable[[FitState], object] | Sequence[Callable[[FitState], object]] | None


def resolve_callbacks(callback: Callbacks) -> list[Callable[[FitState], object]]:
    callbacks: list[Any] = [] if callback is None else [*callback] if isinstance(callback, list | tuple) else [callback]
    for each in callbacks:
        if not callable(each) or (isinstance(each, type) and issubclass(each, Callback)):
            raise TypeError(f"callback must be a function of the state, a callback object or a list, not {each!r}.")
    return callbacks


def asks_to_stop(answer: object) -> bool:
    """Only a boolean counts, so that a callback which happens to return a number or a figure ends nothing."""
    if isinstance(answer, Tensor | np.ndarray | np.bool_) and math.prod(answer.shape) == 1:
        answer = answer.item()
    return answer is True


def state_tensors(state: State | None, like: Tensor) -> dict[str, Tensor]:
    """The tensors in an optimizer's state by name, without its bookkeeping."""
    found: dict[str, Tensor] = {}

    def collect(node: Any, name: str) -> None:
        if isinstance(node, Tensor):
            found[name] = node if node.dtype is like.dtype and node.is_cpu and like.is_cpu else node.to(like)
        elif isinstance(node, dict):
            for key, value in node.items():
                if key not in ("progress", "recent", "ahead", "store", "answers", "param_groups"):
                    collect(value, str(key) if name in ("", "curvature") else f"{name}.{key}")
        elif isinstance(node, list | tuple):
            for index, value in enumerate(node):
                collect(value, f"{name}.{index}")

    collect(state, "")
    return found
