"""Evaluates a field in torch: by replaying its trace where it has one, and otherwise by calling f under watch."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._inputs import tensors_in
from .._randomness import RandomState
from .._task import Task
from .._tracing.field import check_result, needed_flags, origins, refuse_cuts, watch
from .._tracing.recorder import Recorder
from .._tracing.replay import replay_of
from .._tracing.trace import GRADIENT, Trace, assemble

# f of the time and the flat state: `(size,)` for one system, and `(members, size)` for an ensemble.
Slope = Callable[[Any, Tensor], Tensor]

REMEDY = 'Use sensitivity="backprop", which never calls f again.'
# Beyond this many elements in a tensor, a replay saves nothing, and f itself frees its temporaries sooner.
_MOST_REPLAYED_ELEMENTS = 4096


def changed(what: str) -> RuntimeError:
    return RuntimeError(
        f"f {what} when the backward pass called it again, so the gradient would be wrong. That happens when it closes "
        f"over a loop variable, ran under functional_call, or draws random numbers outside torch. {REMEDY}"
    )


class Evaluator(ABC):
    """Gives f on flat states."""

    opaque = False  # whether f has no trace
    grad_mode = False  # whether the solve began with autograd on, and f may yet meet tensors that need a gradient
    unseen = 0  # which of time and state f uses in a way that autograd cannot follow

    def __init__(self, task: Task) -> None:
        self.task, self.field = task, task.field

    @abstractmethod
    def bind(self, inputs: Sequence[Tensor], batched: Sequence[bool], row: Tensor | None) -> tuple[Slope, bool]:
        """f for these inputs and this row of the event table, and whether it needs the time, or may be given None.

        Work that depends on the inputs alone may be done now, so use the result in the present mode of autograd.
        """

    def _flattened(self, f: Callable[..., Tensor]) -> Callable[..., Tensor]:
        shape = self.field.shape
        return f if len(shape) == 1 else lambda t, y, *others: f(t, y.view(shape), *others).reshape(-1)

    @abstractmethod
    def again(self, random: RandomState | None = None) -> contextlib.AbstractContextManager[None]:
        """Calls in this block leave no trace, and draw the random numbers that followed `random`."""

    def random_state(self) -> RandomState | None:
        """What `again` needs to repeat the next calls."""
        return None

    def used(self) -> frozenset[int]:
        """Identifies the captured tensors with gradients that f has used since this was last asked."""
        return frozenset()

    @property
    def random(self) -> bool:
        return False

    def bypassed(self, results: Sequence[Tensor], first_node: int) -> list[tuple[int, Tensor]]:
        """The inputs, by position, that the results reach directly and not through the stand-ins given for them."""
        return []


class Replayed(Evaluator):
    def __init__(self, task: Task, trace: Trace) -> None:
        super().__init__(task)
        self._trace = trace
        self._callable = task.members is None and not trace.altered  # whether f itself may stand in for its trace

    def bind(self, inputs: Sequence[Tensor], batched: Sequence[bool], row: Tensor | None) -> tuple[Slope, bool]:
        field, replay, many = self.field, replay_of(self._trace, tuple(batched)), self.task.members is not None
        is_large = replay.widest > _MOST_REPLAYED_ELEMENTS
        if is_large and self._callable and all(a is b for a, b in zip(inputs, field.inputs, strict=True)):
            return self._flattened(lambda t, y: assemble(field.model(t, y, inputs[: field.parameters]), y)), True
        f = self._flattened(replay.bind(inputs, field.numbers, many))
        others = [None if self._trace.row is None else row, *(x for x, own in zip(inputs, batched, strict=True) if own)]
        if not many:
            return lambda t, y: f(t, y, *others), replay.uses_time
        axes = [None if x is None else 0 for x in others]
        if replay.uses_time:
            return lambda t, y: torch.vmap(f, (0, 0, *axes))(t.reshape(-1), y, *others), True
        return lambda t, y: torch.vmap(f, (None, 0, *axes))(None, y, *others), False

    @contextlib.contextmanager
    def again(self, random: RandomState | None = None) -> Iterator[None]:
        before, self._callable = self._callable, False  # what f's closure holds may have changed since
        try:
            yield
        finally:
            self._callable = before


class Watched(Evaluator):
    """Every call is recorded, since a branch that is taken later may capture other tensors or cut the gradient."""

    opaque = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._known = {id(x) for x in self.field.inputs}
        self._generators = self.field.recorder.generators
        self.grad_mode = torch.is_grad_enabled()
        self._repeating = self._random = False
        self._state: RandomState | None = None
        self._used: set[int] = set()
        self._reading_calls: dict[Any, int] = {}
        self._learn(self.field.recorder)

    def _learn(self, recorder: Recorder) -> None:
        self.unseen |= recorder.detached
        for depends, _ in (*recorder.reads, *recorder.cuts):
            self.unseen |= depends
        self._generators += [g for g in recorder.generators if g not in self._generators]

    def _call(self, t: Tensor, y: Tensor, inputs: Sequence[Tensor], **options: Any) -> tuple[Recorder, Tensor]:
        field = self.field
        stand_ins = {id(old): new for old, new in zip(field.inputs, inputs, strict=False) if new is not old}
        leaves = [(x, False) for x in inputs[: field.parameters]]
        tracked = y.requires_grad and torch.is_grad_enabled()
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
            y = y if tracked else y.detach().requires_grad_(torch.is_grad_enabled())
            recorder, result = watch(field.model, t, y, leaves, stand_ins=stand_ins, member=field.member, **options)
            check_result(result, field.shape)
            recorder.result(result)
            result = assemble(recorder.substitute(result), y)
            return recorder, result.clone() if recorder.overwritten else result  # f may return a buffer that it reuses

    def bind(self, inputs: Sequence[Tensor], batched: Sequence[bool], row: Tensor | None) -> tuple[Slope, bool]:
        return self._flattened(lambda t, y: self._evaluate(t, y, row, inputs)), True

    def _evaluate(self, t: Tensor, y: Tensor, row: Tensor | None, inputs: Sequence[Tensor]) -> Tensor:
        field = self.field
        recorder, result = self._call(t, y, inputs, undoes=self._repeating)
        captured = [x for x in recorder.inputs[field.parameters :] if x.requires_grad]
        self._used.update(id(x) for x in captured if not any(x is p for p in field.inputs[: field.parameters]))
        if not self._repeating:
            self._learn(recorder)
            for tensor in captured:
                if id(tensor) not in self._known:
                    self._known.add(id(tensor))
                    field.inputs.append(tensor)
                    field.batched += (False,)
            if self.grad_mode and (recorder.cuts or recorder.reads):
                self._check_gradient(recorder, t, y, inputs)
        tracked = y.requires_grad or t.requires_grad or any(x.requires_grad for x in (*field.inputs, *tensors_in(row)))
        return result if tracked and torch.is_grad_enabled() else result.detach()

    def _check_gradient(self, recorder: Recorder, t: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> None:
        needed = needed_flags(self.task.needs_gradient, self.task.clock.requires_grad)
        refuse_cuts(recorder.cuts, needed)
        # A value that f reads may only steer a branch or go to a log. If nudging it moves the result, it cuts the
        # gradient. That test takes four calls, so each place is tested on its 1st, 2nd, 4th, ... visit.
        sites = tuple(dict.fromkeys(site for depends, site in recorder.reads if depends & needed))
        count = self._reading_calls[sites] = self._reading_calls.get(sites, 0) + 1
        if not sites or count & (count - 1):
            return
        size, state = torch.finfo(y.dtype).eps ** 0.5, RandomState(y.device, self._generators)
        for nudge in (size, -size):
            results = []
            for multiple in (1, 2):
                with state.revisited(), contextlib.suppress(ValueError):  # a nudge may leave the domain of math.sqrt
                    results.append(self._call(t, y, inputs, nudge=multiple * nudge, nudged=needed)[1].nan_to_num())
            if len(results) == 2 and not torch.equal(*results):
                refuse_cuts([(GRADIENT, sites[0])], needed)

    @contextlib.contextmanager
    def again(self, random: RandomState | None = None) -> Iterator[None]:
        before, self._repeating = self._repeating, True
        try:
            with (random or RandomState(self.task.y0.device, self._generators)).revisited():
                yield
        finally:
            self._repeating = before

    def random_state(self) -> RandomState | None:
        state = RandomState(self.task.y0.device, self._generators)
        if self._state is None or not state.matches(self._state):
            self._random, self._state = self._state is not None, state
        return self._state

    def used(self) -> frozenset[int]:
        used, self._used = frozenset(self._used), set()
        return used

    @property
    def random(self) -> bool:
        return self._random

    def bypassed(self, results: Sequence[Tensor], first_node: int) -> list[tuple[int, Tensor]]:
        reached, older = origins(results, first_node)
        places = {id(x): i for i, x in enumerate(self.field.inputs)}
        if older or any(isinstance(x, torch.nn.Parameter) and id(x) not in places for x in reached):
            raise RuntimeError(
                "f hands a captured tensor to a custom autograd.Function or to TorchScript, where this sensitivity "
                f"cannot follow it. Pass that tensor in params. Or: {REMEDY}"
            )
        return [(places[id(x)], x) for x in reached if id(x) in places]


def evaluator_for(task: Task) -> Evaluator:
    return Watched(task) if task.field.trace is None else Replayed(task, task.field.trace)
