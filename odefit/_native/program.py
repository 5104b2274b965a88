"""Decides whether a task can and should be compiled, and keeps its kernels."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from .._recording.field import Field
from .._recording.tape import Site, Tape
from .._task import Task
from . import graph as g
from .adjoint import AdjointSweep, TangentSweep
from .forward import ForwardSweep
from .kernel import Compiled
from .lowering import DTYPES, Lowered, Unsupported, lower
from .model import Shape

LANES = 8
MOST_CALLS = 20_000  # a longer tape would take minutes to compile
_MOST_ELEMENTS = 2**22  # in one tensor; lowering mirrors each
_MOST_PROGRAMS = 64


class Size(NamedTuple):
    """How large one call of f is."""

    calls: int
    elements: int  # in all tensors together
    largest: int


@dataclass
class Analysis:
    lowered: Lowered | None
    unsupported: int = 0  # the position of the call that could not be lowered
    work: int = 0  # arithmetic operations in one call of f


def measure(tape: Tape) -> Size:
    if "size" not in tape.derived:
        sizes = [math.prod(slot.shape) for slot in tape.slots]
        tape.derived["size"] = Size(len(tape.calls), sum(sizes), max(sizes))
    size: Size = tape.derived["size"]
    return size


def least_work(field: Field) -> int:
    """A cheap lower bound on the arithmetic in one call of f."""
    if field.tape is not None:
        return measure(field.tape).elements
    return sum(value.numel() for value in field.recorder.values if isinstance(value, Tensor))


def analyse(tape: Tape) -> Analysis:
    if "native" not in tape.derived:
        try:
            lowered = lower(tape)
        except Unsupported as error:
            tape.derived["native"] = Analysis(None, error.position)
        else:
            nodes = g.topological([lowered.slope])
            work = sum(math.prod(x.attr.extents) if x.op == "contract" else x.size for x in nodes if x.args)
            tape.derived["native"] = Analysis(lowered, work=work)
    analysis: Analysis = tape.derived["native"]
    return analysis


def beyond_reach(task: Task) -> str | None:
    """Why the native engine cannot take a task, however f is written."""
    if not task.y0.is_cpu:
        return f"the state is on {task.y0.device}, and it compiles for the CPU"
    if task.y0.dtype not in DTYPES:
        return f"the state is {task.y0.dtype}"
    size = measure(task.field.tape) if task.field.tape else Size(0, 0, 0)
    if size.calls > MOST_CALLS:
        return f"f makes {size.calls} torch calls, and the limit is {MOST_CALLS}"
    if size.largest > _MOST_ELEMENTS:
        return f"f uses a tensor of {size.largest} elements, and the limit is {_MOST_ELEMENTS}"
    return None


def obstacle(task: Task) -> Site | None:
    """The line of f that cannot be compiled."""
    if task.field.tape is None:
        return task.field.obstacle
    analysis = analyse(task.field.tape)
    return None if analysis.lowered else task.field.site(analysis.unsupported)


class Program:
    """The kernels for one tape and shape, each compiled when it is first needed."""

    def __init__(self, lowered: Lowered, shape: Shape, work: int) -> None:
        self.lowered, self.shape = lowered, shape
        n = lowered.y.size
        self.step_work = shape.lanes * (20 * (work + 8 * n) + shape.method.implicit * (n * work + n**3))
        self.sizes = [x.size for x in lowered.inputs]
        self.order = sorted(range(len(self.sizes)), key=lambda i: shape.batched[i])  # as `Model` packs them
        self._kernels: OrderedDict[Any, Compiled] = OrderedDict()

    def _kernel(self, key: Any, build: Callable[[], Compiled]) -> Compiled:
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = self._kernels[key] = build()
            if len(self._kernels) > 8:
                self._kernels.popitem(last=False)
        return kernel

    def forward(self) -> Compiled:
        return self._kernel(None, lambda: ForwardSweep(self.lowered, self.shape).build())

    def derivative(self, sweep: type[AdjointSweep | TangentSweep], needs: Sequence[bool]) -> Compiled:
        return self._kernel((sweep, *needs[1:]), lambda: sweep(self.lowered, self.shape, needs).build())


def program_for(task: Task) -> Program:
    tape = task.field.tape
    if tape is None:
        raise ValueError("Only a recorded field can be compiled.")
    # Lanes pay when most are filled and their copies of the data still fit in the cache.
    footprint = measure(tape).elements + task.method.implicit * task.size**2
    lanes = LANES if (task.members or 1) >= 3 and footprint <= 8192 else 1
    columns = 0 if task.table is None else task.table.shape[-1]
    return _program(tape, Shape(task.method, lanes, tape.batched, columns, task.infused, task.jumps is not None))


@lru_cache(maxsize=_MOST_PROGRAMS)
def _program(tape: Tape, shape: Shape) -> Program:
    analysis = analyse(tape)
    if analysis.lowered is None:
        raise ValueError("Only a field without an obstacle can be compiled.")
    return Program(analysis.lowered, shape, analysis.work)
