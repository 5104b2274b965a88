"""What the kernels are told: settings that the solves of a fit share, and the addresses of one solve's arrays."""

import math
import struct
from typing import NamedTuple

import numpy as np
import torch

from .._ode.controller import Limits
from .._ode.gradient_control import Precision, pattern
from .._ode.tableaus import Method
from .._task import FIRST_INPUT, Tolerances
from .._tracing.trace import Y_SLOT, Trace

# The first of `Task.tensors`, whose sizes a kernel learns from its settings. The field's inputs come after them.
TABLES = ("y0", "clock", "table", "jumps")
SETTINGS = (
    *("job", "first", "stop"),  # the job's number, its first member, and the one after its last
    *Limits._fields,
    *Precision._fields,
    *("rtol", "outputs", "first_output", "shadowed", "reseeds"),
    *(f"{name}_size" for name in TABLES),  # of a row
    *(f"{name}_stride" for name in TABLES),  # from one member's row to the next one's; zero if they share it
)
_SETTINGS = struct.Struct(f"={len(SETTINGS)}d")


def array_names(inputs: int) -> list[str]:
    """The arrays in the order of their addresses. Each of `Task.tensors` has a twin for its tangent or gradient.

    `ys` holds the outputs, their tangents or their cotangents. Nothing is written to an array at the address zero.
    """
    tensors = [*TABLES, *(f"input{i}" for i in range(inputs))]
    return ["ys", "report", "ends", "numbers", "atol", "pattern", *tensors, *(f"{name}_twin" for name in tensors)]


class Layout(NamedTuple):
    """All of a task but its field and its values."""

    method: Method
    tolerances: Tolerances
    limits: Limits
    members: int | None
    outputs: int
    clock_columns: int
    table: tuple[int, ...] | None  # segments and columns
    dosed: bool
    infused: bool
    differentiated: bool
    needs: tuple[bool, ...]  # which of `Task.tensors` need a gradient
    batched: tuple[bool, ...]


class Headers:
    def __init__(self, trace: Trace, layout: Layout, job_size: int) -> None:
        """`job_size` is the number of members in a job."""
        method, tolerances, needs, members = layout.method, layout.tolerances, layout.needs, layout.members or 1
        n, *inputs = (math.prod(trace.slots[slot].shape) for slot in (Y_SLOT, *trace.inputs))
        (segments, columns), dtype = layout.table or (0, 0), trace.slots[Y_SLOT].dtype or torch.float64
        tables = [n, layout.clock_columns, segments * columns, segments * n]
        self.state_size = n
        shared = (
            *layout.limits,
            *Precision.of(method, tolerances.rtol, trace.rounding()),
            *(tolerances.rtol, layout.outputs, layout.clock_columns - layout.outputs),
            *(layout.differentiated, needs[2] or needs[3]),
            *tables,
            *(size * own for size, own in zip(tables, layout.batched, strict=False)),
        )
        self.jobs = [
            _SETTINGS.pack(job, first, min(first + job_size, members), *shared)
            for job, first in enumerate(range(0, members, job_size))
        ]
        # The shadow's direction for the state, then for the inputs, and one number in case there are none.
        directions = [np.repeat([True, *needs[FIRST_INPUT:]], [n, *inputs]) * pattern(n + sum(inputs)), [0.0]]
        floors = [np.broadcast_to(x, n) for x in (tolerances.atol, tolerances.floor)]
        self._constants = [torch.from_numpy(np.concatenate(parts)).to(dtype) for parts in (floors, directions)]
        self.constants = [x.data_ptr() for x in self._constants]
        self.no_twins = [0] * len(needs)
        self.pack = struct.Struct(f"={len(array_names(len(inputs)))}Q").pack
