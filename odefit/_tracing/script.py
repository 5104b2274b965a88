"""Recognises an `f` that does just what it did in the last solves, at a fraction of a recording's cost.

A *script* lists f's torch calls with their arguments. To check it, f runs as usual, so everything that its Python code
reads is read again, but on placeholders: each call is compared with its line and answered without being computed. At
the first difference, f is recorded afresh. Placeholders hold NaN, and an f that keeps one is recorded too.
"""

import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from .field import Field, Leaves, Model, intern, point, record, watch
from .ledger import PLAIN, next_node
from .operations import describe

_MOST_KEPT = 2**16  # elements of a tensor that f makes from Python numbers, which the script has to keep
_LEAST_PATIENCE, _MOST_PATIENCE = 2, 1024
_MARK = "_odefit_placeholder"  # an attribute of those that f may have kept
_TENSORS = (Tensor, torch.nn.Parameter)
_CONSTANTS = frozenset({*PLAIN, torch.Size, range})
_UNANSWERABLE = frozenset({"repr", "format", "hash", "grad_fn", "is_leaf"})
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)


def _must_record() -> bool:
    return bool(
        torch.is_inference_mode_enabled()  # hides work from autograd
        or _saving_hooks(False)  # activation checkpointing needs two runs to save the same tensors
        or getattr(parametrize, "_cache_enabled", True)  # would keep placeholders
    )


class _Departure(BaseException):
    """Ends a call of f that leaves its script."""


class _Line(NamedTuple):
    function: Any
    forms: Any  # of the arguments
    ids: list[int] | None  # a quicker test, if the arguments can be the very same objects each time
    constants: list[Any]  # keeps those objects alive
    result: Any
    captured: int | None = None  # which captured tensor is the result, if the call hands one back unchanged


_END = _Line(None, None, None, [], None)


class _Reader(TorchFunctionMode):
    """Puts calls into a form that can be compared."""

    faithful = True

    def __init__(self, numbers: dict[int, int]) -> None:
        self.numbers = numbers  # by id: from 1 up for the tensors that f is given or makes, from -1 down for the rest
        self.captured: list[Tensor] = []

    def forms(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> list[Any]:
        found = [self.form(kwargs)] if kwargs else []
        for arg in args:
            found.append(self.numbers.get(id(arg)) or self.form(arg))
        return found

    def form(self, value: Any) -> Any:
        kind = type(value)
        if kind in _TENSORS:
            if number := self.numbers.get(id(value)):
                return number
            self.captured.append(value)
            self.numbers[id(value)] = -len(self.captured)
            return value.shape, value.dtype, value.requires_grad, value.is_cpu, value.layout
        if kind in _CONSTANTS:
            return kind, value.hex() if kind is float else value
        if kind is tuple or kind is list:
            return [kind, *map(self.form, value)]
        if kind is slice:
            return [kind, *map(self.form, (value.start, value.stop, value.step))]
        if kind is dict:
            return [kind, *map(self.form, value.items())]
        if isinstance(value, np.number | np.bool_):
            return kind, value.tobytes()
        self.faithful = False
        return None


class _Writer(_Reader):
    """Stands between f and a recorder, and writes the lines."""

    def __init__(self) -> None:
        super().__init__({})
        self.lines: list[_Line] = []
        self.originals: list[Tensor] = []
        self.placeholders: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            forms = self.forms(args, kwargs)
        constants = [x for x in args if type(x) in _CONSTANTS]
        given = [self.placeholders[n - 1] if (n := self.numbers.get(id(x), 0)) > 0 else x for x in args]
        lasting = len(constants) + sum(new is not old for new, old in zip(given, args, strict=True)) == len(args)
        result = function(*args, **kwargs or {})
        self.faithful &= describe(function).name not in _UNANSWERABLE
        number = self.numbers.get(id(result), 0)
        answer = (None, ~number) if number < 0 else (self.placeholder(result), None)
        ids = list(map(id, given)) if lasting and not kwargs else None
        self.lines.append(_Line(function, forms, ids, constants, *answer))
        return result

    def placeholder(self, value: Any) -> Any:
        if isinstance(value, tuple) and type(value) is not torch.Size:
            return type(value)(list(map(self.placeholder, value)))
        if not isinstance(value, Tensor):
            self.faithful &= type(value) in _CONSTANTS
            return value
        if id(value) not in self.numbers:
            with torch._C.DisableTorchFunction():
                blank = value.new_full((), math.nan if value.is_floating_point() else 0)
                self.placeholders.append(blank.expand(value.shape).detach().requires_grad_(blank.is_floating_point()))
            self.originals.append(value)
            self.numbers[id(value)] = len(self.originals)
        self.faithful &= self.numbers[id(value)] > 0
        return self.placeholders[max(self.numbers[id(value)] - 1, 0)]


class _Prompter(_Reader):
    """Checks each call against its line, and answers it."""

    lines: Iterator[_Line]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        expected, forms, ids, _, result, captured = next(self.lines, _END)
        if function is expected and not kwargs and ids == list(map(id, args)):
            return result if captured is None else self.captured[captured]
        if function != expected or forms != self.forms(args, kwargs):
            self.faithful = False
            raise _Departure
        return result if captured is None else self.captured[captured]


class Script:
    def __init__(self, writer: _Writer, result: Any, recorded: Field, inputs: Sequence[Tensor]) -> None:
        """`inputs` are those of the recording that the writer saw."""
        self.holds, self.uses = True, 0  # whether f has always kept to it, and how often
        self._idle = [True]  # empty while it is being followed
        self._default_dtype = torch.get_default_dtype()
        self._result = writer.form(result)
        self._lines, self._placeholders = [*writer.lines, _END], writer.placeholders
        self._numbers = {id(x): i for i, x in enumerate(self._placeholders, start=1)}
        self._field = recorded
        # After the parameters, each input is a captured tensor, given by its place, or a constant that f made.
        self._sources: list[Any] = [
            ~number if (number := writer.numbers.get(id(x), 0)) < 0 else x for x in inputs[recorded.parameters :]
        ]

    def follow(self, model: Model, leaves: Leaves) -> Field | None:
        """The field, if f keeps to the script. The leaves must be of the kinds that it was written for."""
        if not self.holds or _must_record():
            return None
        try:
            self._idle.pop()
        except IndexError:
            return None
        found = None
        try:
            if torch.is_grad_enabled():
                found = self._follow(model, leaves)
            else:
                with torch.enable_grad():
                    found = self._follow(model, leaves)
        finally:
            self.holds, self.uses = found is not None, self.uses + 1
            self._idle.append(True)
        return found

    def _follow(self, model: Model, leaves: Leaves) -> Field | None:
        inputs = [x for x, _ in leaves if not x.__dict__]  # a placeholder would lack the user's own attributes
        if len(inputs) < len(leaves) or torch.get_default_dtype() is not self._default_dtype:
            return None
        prompter, placeholders = _Prompter(self._numbers.copy()), self._placeholders
        prompter.lines = iter(self._lines)
        references, first_node = sum(map(sys.getrefcount, placeholders)), next_node()
        try:
            with prompter:
                result = model(placeholders[0], placeholders[1], placeholders[2 : 2 + len(leaves)])
            same = prompter.form(result) == self._result and next(prompter.lines, None) is _END
            del result
        except (_Departure, Exception):  # a recording will meet the error too, and explain it
            same = False
        # A new autograd node is work that went past the prompter.
        same = same and prompter.faithful and next_node() == first_node
        if not same or sum(map(sys.getrefcount, placeholders)) != references:
            for placeholder in placeholders:
                setattr(placeholder, _MARK, True)
            return None
        captured, old = prompter.captured, self._field
        for source in self._sources:
            inputs.append(captured[source] if type(source) is int else source)
        return Field(
            model, old.code, old.shape, old.parameters, inputs, old.batched, old.numbers, old.trace, None, old.recorder
        )


def _write(recorded: Field, time: float, state: Tensor, leaves: Leaves) -> Script | None:
    """Record f once more, for its script. It has none if the trace depends on values, or if f keeps a tensor."""
    writer = _Writer()

    def model(t: Tensor, y: Tensor, tensors: Sequence[Tensor]) -> Any:
        writer.placeholder((t, y, *tensors))
        with writer:
            return recorded.model(t, y, tensors)

    aliases = [(x.detach().requires_grad_(x.requires_grad), batched) for x, batched in leaves]
    try:
        recorder, result = watch(model, *point(time, state), aliases, hoists=True)
    except Exception:  # f knows its parameters by more than their values
        return None
    template, inputs = recorder.result(result), recorder.inputs
    if recorder.obstacle or recorder.by_value or recorder.numbers != recorded.numbers:
        return None
    if intern(recorder, template) is not recorded.trace:
        return None
    # A captured tensor that is new in each call may come from the parameters by a way that no mode sees.
    others = zip(inputs[len(leaves) :], recorded.inputs[len(leaves) :], strict=True)
    if not all(x is old if id(x) in writer.numbers else x.numel() <= _MOST_KEPT for x, old in others):
        return None
    bare = replace(recorded, model=_nothing, inputs=[], recorder=recorder)
    script, handed = Script(writer, result, bare, inputs), list(map(weakref.ref, writer.originals))
    recorder.release()
    writer.originals.clear()
    del result, aliases, inputs, others
    return script if writer.faithful and not any(tensor() is not None for tensor in handed) else None


def _nothing(*_: Any) -> None:
    """Takes the place of f, whose closure a script must not keep alive."""


@dataclass
class _Habit:
    """What one f has done lately, with arguments of one kind."""

    script: Script | None = None
    last: Any = None
    streak: int = 0  # recordings in a row that agreed
    patience: int = _LEAST_PATIENCE  # how many it takes before a script is written


@lru_cache(maxsize=128)
def _habit(*_: Any) -> _Habit:
    return _Habit()


def recognise_or_record(
    model: Model, code: Any, time: float, state: Tensor, leaves: Leaves, **options: Any
) -> tuple[Field, Script | None]:
    """The field that `record` gives. If a script stood in for that, it comes too, and the call's values are missing."""
    if not state.is_cpu or options["member"] is not None or _must_record():
        return record(model, code, time, state, leaves, **options), None
    kinds = [(x.shape, x.dtype, x.requires_grad, batched) for x, batched in leaves]
    habit = _habit(code, state.shape, state.dtype, options["adopts"] is None, *kinds)
    script = habit.script
    if script is not None and (found := script.follow(model, leaves)):
        return found, script
    found = record(model, code, time, state, leaves, **options)
    if any(hasattr(x, _MARK) for x in found.inputs):
        raise RuntimeError(
            "f has begun to keep a tensor from one call for the next, and what it kept is a placeholder from a check "
            "of f. Clear that cache, and compute the tensor outside f."
        )
    if script is not None and not script.holds:
        habit.script, habit.patience = None, max(habit.patience - script.uses + 1, _LEAST_PATIENCE)
    habit.streak = habit.streak + 1 if habit.last == (found.trace, found.numbers) else 1
    habit.last = found.trace, found.numbers
    if habit.script is None and found.trace is not None and habit.streak >= habit.patience:
        # Each script costs a recording, so an f whose scripts keep failing gets them ever more rarely.
        habit.streak, habit.patience = 0, min(2 * habit.patience, _MOST_PATIENCE)
        with torch.enable_grad():
            habit.script = _write(found, time, state, leaves)
    return found, None
