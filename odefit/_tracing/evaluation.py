"""Evaluates a field in torch: by replaying its trace where it has one, and otherwise by calling f under watch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._inputs import tensors_in
from .._ode.model import USE_BACKPROP, Evaluator, TorchRhs, Usage
from .._randomness import RandomState
from .._tracing.field import Field, check_result, needed_flags, origins, refuse_cuts, watch
from .._tracing.recorder import Recorder
from .._tracing.replay import replay_of
from .._tracing.trace import GRADIENT, STATE, TIME, Trace, assemble

# Beyond this many elements in a tensor, a replay saves nothing, and f itself frees its temporaries sooner.
_MOST_REPLAYED_ELEMENTS = 4096


def _flattened(f: Callable[..., Tensor], shape: torch.Size) -> Callable[..., Tensor]:
    return f if len(shape) == 1 else lambda t, y, *others: f(t, y.view(shape), *others).reshape(-1)


class Replayed(Evaluator):
    def __init__(self, field: Field, trace: Trace, ensemble: bool) -> None:
        self.field, self._trace, self._ensemble = field, trace, ensemble
        self._callable = not ensemble and not trace.altered  # whether f itself may stand in for its trace

    def bind(self, inputs: Sequence[Tensor], batched: Sequence[bool], row: Tensor | None) -> tuple[TorchRhs, bool]:
        field, replay, many = self.field, replay_of(self._trace, tuple(batched)), self._ensemble
        is_large = replay.widest > _MOST_REPLAYED_ELEMENTS
        if is_large and self._callable and all(a is b for a, b in zip(inputs, field.inputs, strict=True)):
            return _flattened(
                lambda t, y: assemble(field.model(t, y, inputs[: field.parameters]), y), field.shape
            ), True
        f = _flattened(replay.bind(inputs, field.numbers, many), field.shape)
        others = [None if self._trace.row is None else row, *(x for x, own in zip(inputs, batched, strict=True) if own)]
        if not many:
            return lambda t, y: f(t, y, *others), replay.uses_time
        axes = [None if x is None else 0 for x in others]
        if replay.uses_time:
            return lambda t, y: torch.vmap(f, (0, 0, *axes))(torch.as_tensor(t).reshape(-1), y, *others), True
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

    def __init__(self, field: Field, usage: Usage) -> None:
        self.field, self._usage = field, usage
        self._known = {id(x) for x in self.field.inputs}
        self._generators = self.field.recorder.generators
        self.grad_mode = torch.is_grad_enabled()
        self._repeating = False
        self._state: RandomState | None = None
        self._used: set[int] = set()
        self._reading_calls: dict[Any, int] = {}
        self._learn(self.field.recorder)

    def _learn(self, recorder: Recorder) -> None:
        for depends in (recorder.detached, *(depends for depends, _ in (*recorder.reads, *recorder.cuts))):
            self.hides_time |= bool(depends & TIME)
            self.hides_state |= bool(depends & STATE)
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

    def bind(self, inputs: Sequence[Tensor], batched: Sequence[bool], row: Tensor | None) -> tuple[TorchRhs, bool]:
        return _flattened(lambda t, y: self._evaluate(t, y, row, inputs), self.field.shape), True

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
        wanted = self._usage.differentiated or any(x.requires_grad for x in self.field.inputs)
        needed = needed_flags(wanted, self._usage.timed)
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
            with (random or RandomState(self._usage.device, self._generators)).revisited():
                yield
        finally:
            self._repeating = before

    def random_state(self) -> RandomState | None:
        state = RandomState(self._usage.device, self._generators)
        if self._state is None or not state.matches(self._state):
            self.random, self._state = self._state is not None, state
        return self._state

    def used(self) -> frozenset[int]:
        used, self._used = frozenset(self._used), set()
        return used

    def bypassed(self, results: Sequence[Tensor], first_node: int) -> list[tuple[int, Tensor]]:
        reached, older = origins(results, first_node)
        places = {id(x): i for i, x in enumerate(self.field.inputs)}
        if older or any(isinstance(x, torch.nn.Parameter) and id(x) not in places for x in reached):
            raise RuntimeError(
                "f hands a captured tensor to a custom autograd.Function or to TorchScript, where this sensitivity "
                f"cannot follow it. Pass that tensor in params. Or: {USE_BACKPROP}"
            )
        return [(places[id(x)], x) for x in reached if id(x) in places]
