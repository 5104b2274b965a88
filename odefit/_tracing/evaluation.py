"""Evaluates f in torch: by replaying its trace where it has one, and otherwise by calling it under a tracer."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._inputs import tensors_in
from .._ode.model import USE_BACKPROP, Evaluator, TorchRhs, Usage
from .._randomness import RandomState
from .checks import Read, needed_flags, refuse_gradient_breaks
from .replay import replay_of
from .rhs import Rhs, reached_leaves
from .trace import GRADIENT, STATE, TIME, Trace, assemble
from .tracer import Tracer

# Beyond this many elements in a tensor, a replay saves nothing, and f itself frees its temporaries sooner.
_MAX_REPLAYED_ELEMENTS = 4096


def _flattened(f: Callable[..., Tensor], shape: torch.Size) -> Callable[..., Tensor]:
    return f if len(shape) == 1 else lambda t, y, *others: f(t, y.view(shape), *others).reshape(-1)


class Replayed(Evaluator):
    def __init__(self, rhs: Rhs, trace: Trace, ensemble: bool) -> None:
        self.rhs, self._trace, self._ensemble = rhs, trace, ensemble
        self._callable = not ensemble and not trace.altered  # whether f itself may stand in for its trace

    def bind(
        self, inputs: Sequence[Tensor], batched: Sequence[bool], piecewise: Tensor | None
    ) -> tuple[TorchRhs, bool]:
        rhs, replay, many = self.rhs, replay_of(self._trace, tuple(batched)), self._ensemble
        is_large = replay.widest > _MAX_REPLAYED_ELEMENTS
        if is_large and self._callable and all(a is b for a, b in zip(inputs, rhs.inputs, strict=True)):
            parameters = inputs[: len(rhs.arguments.parameters)]
            return _flattened(lambda t, y: assemble(rhs.arguments.function(t, y, parameters), y), rhs.shape), True
        f = _flattened(replay.bind(inputs, rhs.numbers, many), rhs.shape)
        others = [
            None if self._trace.piecewise is None else piecewise,
            *(x for x, own in zip(inputs, batched, strict=True) if own),
        ]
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


class Called(Evaluator):
    """Every call is traced, since a branch that is taken later may capture other tensors or cut the gradient."""

    def __init__(self, rhs: Rhs, usage: Usage) -> None:
        self.rhs, self._usage = rhs, usage
        self._known = {id(x) for x in self.rhs.inputs}
        self._generators = self.rhs.tracer.generators
        self.grad_mode = torch.is_grad_enabled()
        self._repeating = False
        self._state: RandomState | None = None
        self._used: set[int] = set()
        self._tested: set[int] = set()
        self._parameters = len(rhs.arguments.parameters)
        self._learn(self.rhs.tracer)

    def _learn(self, tracer: Tracer) -> None:
        for depends in (tracer.detached, *(read.depends for read in (*tracer.reads, *tracer.gradient_breaks))):
            self.hides_time |= bool(depends & TIME)
            self.hides_state |= bool(depends & STATE)
        self._generators += [g for g in tracer.generators if g not in self._generators]

    def _call(self, tracer: Tracer, t: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        rhs, count = self.rhs, self._parameters
        tracer.stand_ins = {id(old): new for old, new in zip(rhs.inputs, inputs, strict=False) if new is not old}
        tracer.member = rhs.member
        tracked = y.requires_grad and torch.is_grad_enabled()
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
            y = y if tracked else y.detach().requires_grad_(torch.is_grad_enabled())
            tracer.call(rhs.arguments.function, t, y, inputs[:count], [False] * count)
            result = assemble(tracer.substitute(tracer.returned), y)
            return result.clone() if tracer.overwritten else result  # f may return a buffer that it reuses

    def bind(
        self, inputs: Sequence[Tensor], batched: Sequence[bool], piecewise: Tensor | None
    ) -> tuple[TorchRhs, bool]:
        return _flattened(lambda t, y: self._evaluate(t, y, piecewise, inputs), self.rhs.shape), True

    def _evaluate(self, t: Tensor, y: Tensor, piecewise: Tensor | None, inputs: Sequence[Tensor]) -> Tensor:
        rhs, tracer = self.rhs, Tracer()
        tracer.undoes = self._repeating
        result = self._call(tracer, t, y, inputs)
        captured = [x for x in tracer.inputs[self._parameters :] if x.requires_grad]
        self._used.update(id(x) for x in captured if not any(x is p for p in rhs.inputs[: self._parameters]))
        if not self._repeating:
            self._learn(tracer)
            for tensor in captured:
                if id(tensor) not in self._known:
                    self._known.add(id(tensor))
                    rhs.inputs.append(tensor)
                    rhs.batched += (False,)
            if self.grad_mode and (tracer.gradient_breaks or tracer.reads):
                self._check_gradient(tracer, t, y, inputs)
        tracked = (
            y.requires_grad or t.requires_grad or any(x.requires_grad for x in (*rhs.inputs, *tensors_in(piecewise)))
        )
        return result if tracked and torch.is_grad_enabled() else result.detach()

    def _check_gradient(self, tracer: Tracer, t: Tensor, y: Tensor, inputs: Sequence[Tensor]) -> None:
        wanted = self._usage.differentiated or any(x.requires_grad for x in self.rhs.inputs)
        needed = needed_flags(wanted, self._usage.timed)
        refuse_gradient_breaks(tracer.gradient_breaks, needed)
        # A value that f reads may only steer a branch or go to a log. If nudging it moves the result, it breaks the
        # gradient. It can only come back as a number or a constant, so calls that agree in those need one test.
        sites = [read.site for read in tracer.reads if read.depends & needed]
        if not sites:
            return
        constants = [x for x in tracer.inputs[self._parameters :] if not x.requires_grad and x.layout is torch.strided]
        values = repr(tracer.numbers), *(tuple(x.flatten().tolist()) for x in constants)
        call = hash((*sites, tracer.structure, values))
        if call in self._tested and not tracer.missed_values:
            return
        self._tested.add(call)
        size, state = torch.finfo(y.dtype).eps ** 0.5, RandomState(y.device, self._generators)
        for nudge in (size, -size):
            results = []
            for multiple in (1, 2):
                nudging = Tracer()
                nudging.nudge, nudging.nudged = multiple * nudge, needed
                with state.revisited(), contextlib.suppress(ValueError):  # a nudge may leave the domain of math.sqrt
                    results.append(self._call(nudging, t, y, inputs).nan_to_num())
            if len(results) == 2 and not torch.equal(*results):
                refuse_gradient_breaks([Read(GRADIENT, sites[0])], needed)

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
        reached, older = reached_leaves(results, first_node)
        places = {id(x): i for i, x in enumerate(self.rhs.inputs)}
        if older or any(isinstance(x, torch.nn.Parameter) and id(x) not in places for x in reached):
            raise RuntimeError(
                "f hands a captured tensor to a custom autograd.Function or to TorchScript, where this sensitivity "
                f"cannot follow it. Pass that tensor in params. Or: {USE_BACKPROP}"
            )
        return [(places[id(x)], x) for x in reached if id(x) in places]
