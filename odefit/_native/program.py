"""Measures and lowers a trace, and keeps its kernels."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .._ir import graph as g
from .._tracing.lowering import Lowered, Unsupported, lower
from .._tracing.trace import MAX_TRACES, Y_SLOT, Trace
from .adjoint import AdjointSweep, TangentSweep
from .forward import ForwardSweep
from .headers import Layout
from .kernel import Compiled
from .model import Shape

LANES = 8
MOST_CALLS = 20_000  # each takes about a millisecond to compile
_MOST_ELEMENTS = 2**22  # in one tensor; lowering mirrors each
_MOST_PROGRAMS, _MOST_DERIVATIVES = 64, 8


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
    lowered: Lowered | None
    unsupported: int = 0  # the position of the call that could not be lowered
    work: int = 0  # arithmetic operations in one call of f


@lru_cache(maxsize=MAX_TRACES)
def analyse(trace: Trace) -> Analysis:
    try:
        lowered = lower(trace)
    except Unsupported as error:
        return Analysis(None, error.position)
    nodes = [x for x in g.topological([lowered.slope]) if x.args]
    return Analysis(lowered, work=sum(math.prod(x.attr.extents) if x.op == "contract" else x.size for x in nodes))


class Program:
    """The kernels for one trace and shape. Those of derivatives are compiled when they are first needed."""

    def __init__(self, lowered: Lowered, shape: Shape, work: int) -> None:
        self.lowered, self.shape = lowered, shape
        n = lowered.y.size
        self.step_work = shape.lanes * (20 * (work + 8 * n) + shape.method.implicit * (n * work + n**3))
        self.forward = ForwardSweep(lowered, shape).build()
        self._derivatives: dict[Any, Compiled] = {}

    def derivative(self, sweep: type[AdjointSweep | TangentSweep], needs: Sequence[bool]) -> Compiled:
        key = sweep, *needs[1:]
        kernel = self._derivatives.get(key)
        if kernel is None:
            kernel = sweep(self.lowered, self.shape, needs).build()
            self._derivatives = dict([*self._derivatives.items(), (key, kernel)][-_MOST_DERIVATIVES:])
        return kernel


def program_for(trace: Trace, layout: Layout) -> Program:
    # Lanes pay when most are filled and their copies of the data still fit in the cache.
    footprint = measure(trace).elements + layout.method.implicit * math.prod(trace.slots[Y_SLOT].shape) ** 2
    lanes = LANES if (layout.members or 1) >= 3 and footprint <= 8192 else 1
    columns = layout.table[1] if layout.table else 0
    return _program(trace, Shape(layout.method, lanes, trace.batched, columns, layout.infused, layout.dosed))


@lru_cache(maxsize=_MOST_PROGRAMS)
def _program(trace: Trace, shape: Shape) -> Program:
    analysis = analyse(trace)
    if analysis.lowered is None:
        raise ValueError("Only a field without an obstacle can be compiled.")
    return Program(analysis.lowered, shape, analysis.work)
