"""Finds the right-hand side of a solve: by a guard if f does what it did before, and otherwise by tracing it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._cache import CACHE, Cache
from .arguments import Arguments, Placement
from .checks import NUMPY_REMEDY
from .effects import PythonState
from .guard import Guard, GuardTracer
from .lowering import precision
from .rhs import Rhs, trace_call, untraced
from .trace import DYNAMIC, Site, Trace
from .trace_state import Captured
from .tracer import Tracer

KEPT = "a tensor that it keeps after the call"
_MAX_VARIANTS = 64  # of one f, such as the closures that a loss makes for its experiments


class _Variant(NamedTuple):
    """A trace of f, with one set of Python numbers, which a second call has repeated."""

    key: Hashable
    trace: Trace
    numbers: list[float]
    tracer: Tracer
    placement: Placement
    guard: Guard | None
    warnings: list[str]

    def rhs(self, arguments: Arguments, inputs: list[Tensor]) -> Rhs:
        return Rhs(
            arguments, inputs, self.trace.batched, self.numbers, self.tracer, self.trace, self.key, self.warnings
        )


class FrontEnd:
    """Serves the calls whose arguments have one key.

    Args:
        must_trace: Whether an f with side effects is traced all the same, with a warning, and not called for real.
    """

    def __init__(self, must_trace: bool) -> None:
        self._must_trace = must_trace
        self._variants: Cache[_Variant] = Cache(_MAX_VARIANTS)
        self._latest: _Variant | None = None

    def rhs(self, arguments: Arguments, time: float) -> Rhs:
        latest = self._latest
        if latest is not None and latest.guard is not None:
            placed = arguments.placed(latest.placement)
            inputs = latest.guard.check(placed, time)
            if inputs is not None:
                return latest.rhs(placed, inputs)
        return self._trace(arguments, time, latest)

    def _trace(self, arguments: Arguments, time: float, latest: _Variant | None) -> Rhs:
        arguments, tracer = _first_call(arguments, time)
        if tracer.graph_break is not None:
            return untraced(arguments, tracer)
        inputs, numbers, structure = tracer.inputs, tracer.numbers, tracer.structure
        trace = CACHE.get(structure) or CACHE.put(structure, tracer.to_trace())
        if tracer.y.is_cpu and precision.needs_check(trace):
            tracer.by_value |= any(x.dtype != tracer.y.dtype for x in inputs)
            trace = precision.checked(trace, tracer.values, inputs)
        key = trace, tuple(x.requires_grad for x in inputs)
        first = _Variant(key, trace, numbers, tracer, arguments.placement, None, arguments.function.swapped_arguments())
        known, effect = self._variants.get((key, repr(numbers))), tracer.side_effect
        if any(flags & DYNAMIC for flags in tracer.release_and_find_kept()):
            effect = effect or arguments.function.site(KEPT)
        outdated = known is latest and known is not None and known.guard is not None and known.guard.failed
        if effect is None and known is not None and not outdated:
            self._latest = known
            return known.rhs(arguments, inputs)

        self._latest = None
        # A guard that fails at once, although f's trace is the same, would do so again.
        wants_guard = not (outdated and known is not None and known.guard is not None and known.guard.passes == 0)
        variant, effect = (
            (first, effect) if effect else self._repeat(arguments, time, first, structure, inputs, wants_guard)
        )
        if variant is not None and effect is None:
            return variant.rhs(arguments, inputs)
        if variant is not None and self._must_trace:
            return replace(variant.rhs(arguments, inputs), key=None, warnings=[*variant.warnings, _lost(effect)])
        tracer = trace_call(arguments, time, arguments.state)
        tracer.graph_break = tracer.side_effect = effect
        return untraced(arguments, tracer)

    def _repeat(
        self, arguments: Arguments, time: float, first: _Variant, structure: Hashable, inputs: Sequence[Tensor],
        wants_guard: bool,
    ) -> tuple[_Variant | None, Site | None]:  # fmt: skip
        """Call f again. The variant is None if the calls differ; the site names what a trace would lose."""
        function, second = arguments.function, GuardTracer()
        before = PythonState(function.f, function.form)
        trace_call(arguments, time, arguments.state, second)
        change = PythonState(function.f, function.form).change_since(before)
        if not (
            second.structure == structure
            and repr(second.numbers) == repr(first.numbers)
            and all(a is b or ((a == b) | (a != a)).all() for a, b in zip(inputs, second.inputs, strict=True))
        ):
            return None, function.site("values that change from call to call")
        second.by_value |= first.tracer.by_value
        guard = second.guard(first.trace, inputs)
        keeps_constants = second.release_and_find_kept()
        variant = first._replace(tracer=second, guard=guard if wants_guard and not keeps_constants else None)
        # A guard cannot see a draw that seldom matters, so an f that may begin to draw is checked in every solve.
        if change is None and not before.may_draw:
            self._latest = self._variants.put((first.key, repr(first.numbers)), variant)
        return variant, None if change is None else function.site(change)


def _lost(effect: Site | None) -> str:
    return (
        f'f uses {effect}, but with engine="native" it is only called at the start, so what would happen at every '
        'later stage is lost. Use engine="torch" to have f called at each.'
    )


def _first_call(arguments: Arguments, time: float) -> tuple[Arguments, Tracer]:
    """Trace f, and explain its errors. Without tensors in y0 or params, the state follows those that f captures."""
    function, adopted = arguments.function, None
    while True:
        tracer = Tracer()
        tracer.adopts, tracer.has_adopted = arguments.follows_captured, adopted is not None
        try:
            return arguments, trace_call(arguments, time, arguments.state, tracer)
        except Captured as captured:
            tensor = captured.tensor
            if is_lazy(tensor):  # a lazy module takes its shapes from its first call, which must not be traced
                first = arguments.of_member(0)
                function(first.y0.new_tensor(time), first.y0, first.parameters)
                if is_lazy(tensor):
                    raise ValueError("f uses an uninitialized parameter. Call its module once before solve.") from None
                continue
            dtype = torch.promote_types(torch.float32 if adopted is None else adopted.dtype, tensor.dtype)
            adopted = Placement(dtype, arguments.placement.device if tensor.is_cpu else tensor.device)
            arguments = arguments.placed(adopted)
        except Exception as error:
            if isinstance(error, TypeError):
                function.check_signature()
                if "numpy" in str(error).lower():
                    error.add_note(f"f is given tensors. {NUMPY_REMEDY}")
            if swapped := function.swapped_arguments():
                error.args = (f"{str(error).rstrip('.')}. {swapped[0]}",)
            raise
