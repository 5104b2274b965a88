"""A user's `f` with everything that it reads, as found by recording it once at the start of a solve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._inputs import tensors_in
from . import precision
from .ledger import is_newer
from .recorder import Recorder
from .trace import GRADIENT, MAX_TRACES, STATE, TIME, Y_SLOT, Call, Sighting, Site, Slot, Trace

_traces: dict[Any, Trace] = {}

# The user's f, with the tensors in `params` as a flat list.
Model = Callable[[Tensor, Tensor, Sequence[Tensor]], Any]
Leaves = Sequence[tuple[Tensor, bool]]  # those tensors, and whether each is batched


@dataclass(slots=True)
class Field:
    model: Model
    code: Any  # identifies the source of f
    shape: torch.Size  # of one member's state
    parameters: int  # how many of the first inputs come from `params`
    inputs: list[Tensor]  # parameters, then captured tensors
    batched: tuple[bool, ...]
    numbers: list[float]
    trace: Trace | None  # None if f must be called each time
    obstacle: Site | None  # why there is no trace
    recorder: Recorder  # the recorded call, with its values until the solve returns

    member: int | None = None  # the member of an ensemble that this field is narrowed to

    def select(self, members: Tensor) -> "Field":
        inputs = [x[members.to(x.device)] if varies else x for x, varies in zip(self.inputs, self.batched, strict=True)]
        return replace(self, inputs=inputs)

    def site(self, position: int) -> Site:
        """The user's line that made a call of the trace."""
        sighting = self.trace.sightings.get(self.code) if self.trace else None
        if self.trace is None or sighting is None or sighting.sites is None:
            return Site("an operation", "f", 0)
        return sighting.sites[position if self.trace.origins is None else self.trace.origins[position]]


def watch(model: Model, t: Tensor, y: Tensor, leaves: Leaves, **options: Any) -> tuple[Recorder, Any]:
    """Call f under a recorder with the given options."""
    recorder = Recorder(t, y)
    recorder.__dict__.update(options)
    seen = [recorder.parameter(*leaf) for leaf in leaves]
    try:
        with recorder:
            result = model(t, y, seen)
    finally:
        recorder.undo()
    return recorder, result


def point(time: float, state: Tensor) -> tuple[Tensor, Tensor]:
    """Fresh `t` and `y`, which autograd follows: f may differentiate them, and work that the recorder misses shows."""
    tracked = not torch.is_inference_mode_enabled()
    t = torch.scalar_tensor(time, dtype=state.dtype, device=state.device).requires_grad_(tracked)
    y = state.detach().contiguous()
    return t, (y.clone() if tracked and y.is_inference() else y).requires_grad_(tracked)


def record(model: Model, code: Any, time: float, state: Tensor, leaves: Leaves, **options: Any) -> Field:
    """Record f at one point."""
    t, y = point(time, state)
    with torch.set_grad_enabled(t.requires_grad):
        recorder, result = watch(model, t, y, leaves, hoists=True, **options)
        check_result(result, y.shape)
        template, numbers = recorder.result(result), recorder.numbers
        trace, obstacle = None, recorder.obstacle
        if obstacle is None:
            trace = intern(recorder, template)
            sighting = trace.sightings.get(code)
            if sighting is None or sighting.numbers != numbers:
                with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):  # hides it from checkpoint
                    again = watch(model, t, y, leaves, **{**options, "hoists": True, "sites": [], "adopts": None})
                sighting = Sighting(numbers, again[0].sites if _repeats(recorder, template, *again) else None)
                remember(trace.sightings, code, sighting)
            if sighting.sites is None:
                place = getattr(code, "co_filename", "f"), getattr(code, "co_firstlineno", 0)
                trace, obstacle = None, Site("values that change from call to call", *place)
    batched = trace.batched if trace else _batched(recorder)
    inputs = list(recorder.inputs)
    if recorder.hidden:  # such as the weights of a TorchScript module
        known = {id(x) for x in (t, y, *inputs)}
        inputs += [x for x in origins(tensors_in(result), recorder.first_node)[0] if id(x) not in known]
        batched += (False,) * (len(inputs) - len(batched))
    member = options.get("member")
    return Field(model, code, y.shape, len(leaves), inputs, batched, numbers, trace, obstacle, recorder, member)


def _batched(recorder: Recorder) -> tuple[bool, ...]:
    return tuple(source[3] for source in recorder.sources if len(source) == 4)


def make_trace(recorder: Recorder, result: Any) -> Trace:
    slots = [
        Slot(
            tuple(value.shape), value.stride() if value.layout == torch.strided else (), value.dtype, flags & ~GRADIENT
        )
        if isinstance(value, Tensor)
        else Slot((), (), None, 0)
        for value, flags in zip(recorder.values, recorder.depends, strict=True)
    ]
    calls, overwritten = [Call(*call) for call in recorder.calls], frozenset(recorder.overwritten)
    inputs, numbers = list(recorder.input_slots), recorder.number_slots
    return Trace(calls, slots, inputs, _batched(recorder), numbers, result, overwritten, recorder.altered)


def origins(results: Sequence[Tensor], first_node: int) -> tuple[list[Tensor], bool]:
    """The leaves that autograd reaches from the results, and whether it reaches work done before `first_node`."""
    leaves, older = [], False
    seen, stack = set(), [result.grad_fn for result in results]
    while stack:
        node: Any = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif not is_newer(node, first_node):
            older = True
        else:
            stack += [parent for parent, _ in node.next_functions]
    return leaves, older


def intern(recorder: Recorder, result: Any) -> Trace:
    """The one trace that all recordings of this structure share."""
    y = recorder.values[Y_SLOT]
    key: tuple[Any, ...] = (tuple(recorder.calls), tuple(recorder.sources), result, y.shape, y.dtype, recorder.altered)
    if recorder.overwritten:  # strides decide whether a write reaches a tensor through a reshape
        key += tuple(x.stride() for x in recorder.inputs)
    trace = _traces.get(key)
    if trace is None:
        trace = make_trace(recorder, result)
        remember(_traces, key, trace)
    if y.is_cpu and precision.needs_check(trace):
        recorder.by_value |= any(x.dtype != y.dtype for x in recorder.inputs)
        return precision.checked(trace, recorder.values, recorder.inputs)
    return trace


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    """Needs no lock, which a fork could leave held: each operation on the dict is atomic."""
    cache[key] = value
    for oldest in list(cache)[:-MAX_TRACES]:
        cache.pop(oldest, None)


def _repeats(first: Recorder, template: Any, second: Recorder, result: Any) -> bool:
    """Compare two recordings at one point: an f that keeps state or draws NumPy's random numbers has no one record."""
    return (
        second.result(result) == template
        and (first.calls, first.sources) == (second.calls, second.sources)
        and all(repr(first.values[slot]) == repr(second.values[slot]) for slot in first.number_slots)
        and all(a is b or _same_values(a, b) for a, b in zip(first.inputs, second.inputs, strict=True))
    )


def _same_values(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | (a != a)).all())


def _shape_of(result: Any) -> tuple[int, ...]:
    if isinstance(result, Tensor):
        if result.is_complex():
            raise TypeError(f"f returned {result.dtype}; only real states are supported. Use torch.view_as_real.")
        return result.shape
    if isinstance(result, list | tuple):
        shapes = {_shape_of(item) for item in result}
        if len(shapes) > 1:
            raise ValueError(
                f"f returned a list whose items have the shapes {sorted(map(tuple, shapes))}. "
                "Return one scalar for each component, or join the parts with torch.cat."
            )
        return (len(result), *(shapes.pop() if shapes else ()))
    if isinstance(result, int | float | np.number | np.ndarray):
        return np.shape(result)
    raise TypeError(f"f returned {result!r:.80}. It must return dy/dt, as a tensor or a list of scalars.")


def check_result(result: Any, shape: torch.Size) -> None:
    found = _shape_of(result)
    if found != shape:
        raise ValueError(
            f"f returned the shape {tuple(found)}, but y0 has the shape {tuple(shape)}. "
            "Return one derivative for each component of the state; nothing is broadcast."
        )


NUMPY_REMEDY = "Use torch's functions, and convert a NumPy array with torch.as_tensor or pass it in params."


def refuse_cuts(cuts: Sequence[tuple[int, Site]], needed: int) -> None:
    """Raise if f breaks autograd's chain for something that the gradient needs (`needed` has the trace's flags)."""
    for depends, site in cuts:
        if depends & needed:
            remedy = (
                "Differentiate with respect to y itself, which already requires a gradient, with create_graph=True."
                if "grad" in site.what
                else NUMPY_REMEDY
                if "(array)" in site.what
                else "Return a list, use torch.stack, and keep values as tensors (torch.exp, not math.exp or NumPy)."
            )
            raise ValueError(f"f cuts the gradient with {site}, so part of it would be silently missing. {remedy}")


def needed_flags(wanted: bool, timed: bool) -> int:
    """Which of f's arguments a gradient passes through."""
    return GRADIENT | STATE * wanted | TIME * timed
