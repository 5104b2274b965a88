"""A traced `f` as the model that the engines take."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from .._ode.model import Evaluator, Graph, Model, TorchCost, Usage
from .evaluation import Replayed, Watched
from .field import Field, make_trace
from .lowering import Unsupported, lower
from .operations import CASTS, COMPILED, LIKE, Kind, describe
from .replay import replay_of
from .trace import MAX_TRACES, STATE, Call, Trace

MOST_CALLS = 20_000  # each takes about a millisecond to compile
_MOST_ELEMENTS = 2**22  # in one tensor; lowering mirrors each
_MAPPED = CASTS | COMPILED | LIKE
_ROOTS_AND_LOGS = frozenset({"sqrt", "rsqrt", "pow", "log", "log2", "log10", "xlogy"})


class TracedModel(Model):
    def __init__(self, field: Field) -> None:
        self.field, self.opaque = field, field.trace is None
        self.shape, self.inputs, self.numbers = field.shape, field.inputs, field.numbers

    @property
    def batched(self) -> tuple[bool, ...]:  # type: ignore[override]
        return self.field.batched  # an opaque f may add to them

    @property
    def names(self) -> Sequence[str]:
        return [f"input {i}" for i in range(len(self.inputs))]

    @property
    def graph(self) -> Graph | None:
        return None if self.field.trace is None else analyse(self.field.trace).graph

    def evaluator(self, usage: Usage) -> Evaluator:
        field = self.field
        return Watched(field, usage) if field.trace is None else Replayed(field, field.trace, usage.ensemble)

    def select(self, members: Tensor) -> "TracedModel":
        return TracedModel(self.field.select(members))

    def rounding(self) -> float:
        return (self.field.trace or make_trace(self.field.recorder, None)).rounding()

    def vmap_cost(self) -> TorchCost | None:
        trace = self.field.trace
        if trace is None or not all(map(_maps, trace.calls)):
            return None
        return TorchCost(len(trace.calls), replay_of(trace, self.batched).widest)

    def has_roots(self) -> bool:
        recorder = self.field.recorder
        return any(
            describe(call.function).name in _ROOTS_AND_LOGS
            and any(type(x) is int and recorder.depends[x] & STATE for x in call.args)
            for call in map(Call._make, recorder.calls)
        )


def _maps(call: Call) -> bool:
    """Whether vmap has a rule for the call. For others it may loop, with a warning."""
    name, kind, in_place = describe(call.function)
    if in_place:
        return name in ("setitem", "copy", "fill", "zero", "masked_fill", "add", "sub", "mul", "div", "relu")
    return name != "take" and (kind in (Kind.ELEMENTWISE, Kind.MOVEMENT) or name in _MAPPED)


class Size(NamedTuple):
    """How large one call of f is."""

    elements: int  # in all tensors together, which is also a lower bound on its arithmetic
    largest: int


@lru_cache(maxsize=MAX_TRACES)
def measure(trace: Trace) -> Size:
    sizes = [math.prod(slot.shape) for slot in trace.slots]
    return Size(sum(sizes), max(sizes))


def beyond_reach(trace: Trace) -> str | None:
    """Why a trace is too large to compile."""
    if len(trace.calls) > MOST_CALLS:
        return f"f makes {len(trace.calls)} torch calls, and the limit is {MOST_CALLS}"
    if (largest := measure(trace).largest) > _MOST_ELEMENTS:
        return f"f uses a tensor of {largest} elements, and the limit is {_MOST_ELEMENTS}"
    return None


class Analysis(NamedTuple):
    graph: Graph | None
    unsupported: int = 0  # the position of the call that could not be lowered


@lru_cache(maxsize=MAX_TRACES)
def analyse(trace: Trace) -> Analysis:
    try:
        return Analysis(lower(trace))
    except Unsupported as error:
        return Analysis(None, error.position)
