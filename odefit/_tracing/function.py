"""The user's `f` and `params`, as a function of the time, the state and a flat list of tensors."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs import Batched, tensors_in
from .._trees import flatten, map_leaves
from .trace import Site

_TIME_NAMES = frozenset({"t", "ts", "time", "times"})
_STATE_NAMES = frozenset({"y", "state", "states"})
_TENSOR = object()  # marks the place of a tensor in the form of `params`


def _is_numbers(value: list[Any]) -> bool:
    """Whether a list is a regular array of Python numbers."""
    if not value or not all(isinstance(item, int | float | list) for item in value) or tensors_in(value):
        return False
    try:
        return np.array(value).dtype.kind in "fi"
    except ValueError:
        return False


def _is_own_sequence(value: object) -> bool:
    """A subclass of list or tuple, such as `torch.Size`, reaches f as it is. Named tuples are rebuilt."""
    return isinstance(value, list | tuple) and type(value) not in (list, tuple) and not hasattr(value, "_fields")


def _is_leaf(value: Any) -> bool:
    return _is_numbers(value) if type(value) is list else _is_own_sequence(value)


def _becomes_tensor(leaf: Any) -> bool:
    """Integers, strings, modules and the like reach f as they are."""
    if isinstance(leaf, Tensor | float | Batched) or type(leaf) is list:
        return True
    if isinstance(leaf, np.integer | np.bool_) or not hasattr(leaf, "__array__"):
        return False
    return np.asarray(leaf).dtype.kind in ("fiub" if isinstance(leaf, np.ndarray) else "fiu")


class UserFunction:
    """`leaves` are the numeric leaves of `params` as they were given, and `form` is all the rest of it."""

    def __init__(self, f: Callable[..., Any], params: Any) -> None:
        if not callable(f):
            raise TypeError(f"f must be a function f(t, y) or f(t, y, p), got {f!r:.80}.")
        self.f = f
        self.leaves: list[Any] = []
        self.form = None if params is None else map_leaves(self._take, params, _is_leaf, keep_types=True)

    def _take(self, leaf: Any) -> Any:
        if not _becomes_tensor(leaf):
            return leaf
        is_mask = isinstance(leaf, np.ndarray) and leaf.dtype == np.bool_
        self.leaves.append(torch.tensor(leaf, device="cpu") if is_mask else leaf)
        return _TENSOR

    def __call__(self, t: Tensor, y: Tensor, tensors: Sequence[Tensor]) -> Any:
        if self.form is None:
            return self.f(t, y)
        if self.form is _TENSOR:
            return self.f(t, y, tensors[0])
        given = iter(tensors)
        return self.f(t, y, map_leaves(lambda x: next(given) if x is _TENSOR else x, self.form, _is_own_sequence, True))

    @cached_property
    def names(self) -> list[str]:
        """One for each leaf, such as `params['k']`."""
        paths = [path for path, leaf in flatten(self.form, _is_own_sequence) if leaf is _TENSOR]
        return ["params" + "".join(f"[{key!r}]" for key in path) for path in paths]

    @property
    def code(self) -> object:
        """What stays the same when a loss makes f anew for every solve."""
        f = self.f
        code = getattr(f, "__code__", None)
        return code or getattr(getattr(f, "forward", getattr(f, "func", None)), "__code__", type(f))

    def site(self, what: str) -> Site:
        """For something that f does on no known line."""
        return Site(what, getattr(self.code, "co_filename", "f"), getattr(self.code, "co_firstlineno", 0))

    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.f.forward if isinstance(self.f, torch.nn.Module) else self.f)
        except (TypeError, ValueError):  # built-in functions have none
            return None

    def check_signature(self) -> None:
        signature, has_params = self._signature(), self.form is not None
        try:
            if signature is not None:
                signature.bind(*[None] * (3 if has_params else 2))
        except TypeError:
            call = "f(t, y, p), because params was given" if has_params else "f(t, y), because params is None"
            raise TypeError(f"solve calls {call}, but f takes {signature}. Change f's arguments, or params.") from None

    def swapped_arguments(self) -> list[str]:
        """A warning, if the names of f's arguments say that the state comes before the time."""
        signature = self._signature()
        names = list(signature.parameters)[:2] if signature else []
        if len(names) < 2:
            return []
        first, second = (name.strip("_") for name in names)
        if first in _TIME_NAMES or not (second in _TIME_NAMES or (first in _STATE_NAMES and second in ("", "x"))):
            return []
        return [
            f"f takes ({names[0]}, {names[1]}), which is the order of SciPy's odeint, but it is called as f(t, y), "
            f"with the time first. Swap them to ({names[1]}, {names[0]}); if the time is first already, name it t."
        ]
