"""What the kernels are told: settings that the solves of a fit share, and the addresses of one solve's arrays."""

import struct
from typing import NamedTuple

import numpy as np
import torch

from .._methods.control import Limits
from .._methods.shadow import Precision, pattern
from .._methods.tableaus import Method
from .._task import Tolerances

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
    members: int
    outputs: int
    dtype: torch.dtype
    infused: bool
    shadowed: bool
    shapes: tuple[torch.Size | None, ...]  # this and the rest follow `Task.tensors`
    needs: tuple[bool, ...]
    batched: tuple[bool, ...]


class Headers:
    def __init__(self, layout: Layout, job_size: int) -> None:
        """`job_size` is the number of members in a job."""
        method, tolerances, limits, members, outputs, dtype, _, shadowed, shapes, needs, batched = layout
        sizes = [
            0 if x is None else x.numel() // (members if own else 1) for x, own in zip(shapes, batched, strict=True)
        ]
        shared = (
            *limits,
            *Precision.of(method, tolerances.rtol, torch.finfo(dtype).eps),
            *(tolerances.rtol, outputs, sizes[1] - outputs, shadowed, needs[2] or needs[3]),
            *sizes[:4],
            *(size * own for size, own in zip(sizes[:4], batched, strict=False)),
        )
        self.jobs = [
            _SETTINGS.pack(job, first, min(first + job_size, members), *shared)
            for job, first in enumerate(range(0, members, job_size))
        ]
        n = sizes[0]
        # The shadow's direction for the state, then for the inputs, and one number in case there are none.
        directions = [np.repeat([True, *needs[4:]], [n, *sizes[4:]]) * pattern(n + sum(sizes[4:])), [0.0]]
        floors = [np.broadcast_to(x, n) for x in (tolerances.atol, tolerances.floor)]
        self._constants = [torch.from_numpy(np.concatenate(parts)).to(dtype) for parts in (floors, directions)]
        self.constants = [x.data_ptr() for x in self._constants]
        self.no_twins = [0] * len(shapes)
        self.pack = struct.Struct(f"={len(array_names(len(shapes) - len(TABLES)))}Q").pack
