"""Runs compiled kernels on a task's memory.

Members are cut into *jobs* by their number alone, so results do not depend on how many threads share the jobs. A job
runs in *slices* of a bounded number of steps, between which Python can take Ctrl-C and checkpoints.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._checkpoints import Checkpoints
from .._methods.control import Progress, Status
from .._recording.tape import Tape
from .._task import STORAGE_BYTES, Outcome, Task
from .adjoint import AdjointSweep, TangentSweep
from .headers import TABLES, Headers, Layout
from .kernel import Compiled
from .memory import Records, Workspace
from .program import program_for

_CPU, _DENSE = torch.device("cpu"), torch.contiguous_format
_SLICE_WORK = 2e8  # arithmetic operations in a slice: some tens of milliseconds
_JOB_WORK = 2e5  # in one step of all of a job's members, at the least
_MOST_JOBS = 64
_MOST_COPIED = 2**16  # elements of a constant that is copied, in case NumPy changes it before the backward pass
_COLUMNS, _OUTPUTS = len(Progress._fields), Progress._fields.index("outputs")
_DONE, _STIFF = float(Status.DONE), float(Status.STIFF)
_ZEROS = {torch.float32: array("f", [0.0]), torch.float64: array("d", [0.0])}


@dataclass(slots=True)
class _Job:
    settings: bytes
    slices: list[Records]  # the first slices' tapes
    checkpoints: Checkpoints[bytes] | None = None  # the kernel's state before the later ones


class _Setup:
    """All that a run derives from its layout, which the thousands of solves of a fit share."""

    def __init__(self, tape: Tape, checkpoints: int | None, *fields: Any) -> None:
        self.layout = layout = Layout(*fields)
        self.program = program = program_for(tape, layout)
        lanes, record_bytes = program.shape.lanes, program.forward.record_bytes
        blocks = max(math.ceil(_JOB_WORK / program.step_work), math.ceil(layout.members / lanes / _MOST_JOBS))
        self.headers = Headers(layout, blocks * lanes)
        jobs = len(self.headers.jobs)
        self.room = STORAGE_BYTES // jobs if checkpoints is None else checkpoints * record_bytes  # for each job
        # The gradient of a tensor that the members share has a row for each lane of each job, so no two collide.
        self.rows = jobs * lanes
        # The steps in a job's first slice and in the later ones. Most solves are short.
        longest = min(_SLICE_WORK / program.step_work, math.inf if checkpoints is None else max(checkpoints, 16))
        sizes = (2**16 if lanes == 1 else 2**19, 2**19)
        self.lengths = [max(int(min(longest, max(size / record_bytes, 16))), 1) for size in sizes]
        self.copied = [
            i
            for i, (shape, need) in enumerate(zip(layout.shapes, layout.needs, strict=True))
            if i >= len(TABLES) and shape is not None and not need and shape.numel() <= _MOST_COPIED
        ]


_setup = lru_cache(maxsize=64)(_Setup)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


class NativeRun:
    def __init__(self, task: Task) -> None:
        self.task, self._stopped = task, False
        tensors, dtype, members = task.tensors, task.y0.dtype, task.members or 1
        self._setup = setup = _setup(
            task.field.tape, task.checkpoints, task.method, task.tolerances, task.limits, members, task.outputs, dtype,
            task.infused, task.shadowed, tuple([x if x is None else x.shape for x in tensors]),
            tuple([x is not None and x.requires_grad for x in tensors]),
            tuple(task.batched) if task.members else (False,) * len(tensors),
        )  # fmt: skip
        self._headers, self._forward = setup.headers, setup.program.forward
        self._jobs = [_Job(settings, []) for settings in self._headers.jobs]

        # The kernels read these through their addresses, so the run holds on to them.
        self._report = _ZEROS[torch.float64] * (_COLUMNS * members)
        self._numbers = array(_ZEROS[dtype].typecode, task.field.numbers or (0.0,))
        self._tensors = self._plain(tensors)
        for i in setup.copied if task.differentiated else ():
            self._tensors[i] = task.field.inputs[i - len(TABLES)].to(_CPU, dtype, False, True, memory_format=_DENSE)
        self._given = [self._numbers.buffer_info()[0], *self._headers.constants, *_addresses(self._tensors)]

    def _plain(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """`task.tensors`, or their tangents, as contiguous numbers of the dtypes that the kernels expect."""
        plain, state = list(tensors), self.task.y0.dtype
        for i, x in enumerate(plain):
            dtype = torch.float64 if i == 1 else state
            if x is not None and not (x.dtype is dtype and x.is_cpu and x.is_contiguous() and not x.is_neg()):
                plain[i] = x.detach().to(_CPU, dtype).resolve_neg().contiguous()
        return plain

    def _derivative_arrays(self, ys: Tensor, twins: Sequence[Tensor | None]) -> bytes:
        return self._headers.pack(ys.data_ptr(), self._report.buffer_info()[0], 0, *self._given, *_addresses(twins))

    def _each_job(self, work: Callable[[_Job], None]) -> None:
        if len(self._jobs) == 1:
            return work(self._jobs[0])
        threads, waiting = min(len(self._jobs), torch.get_num_threads()), iter(self._jobs)

        def drain() -> None:
            for job in waiting:
                work(job)

        if threads == 1:
            return drain()
        self._stopped = False
        with ThreadPoolExecutor(threads - 1) as pool:
            try:
                others = [pool.submit(drain) for _ in range(threads - 1)]
                drain()
                for other in others:
                    other.result()
            except BaseException:
                self._stopped = True
                raise

    def _call(self, kernel: Compiled, job: _Job, arrays: bytes, memory: Workspace, tape: int, count: int) -> int:
        if self._stopped:
            raise KeyboardInterrupt
        result: int = kernel.function(job.settings, arrays, memory.state, memory.scratch, tape, count)
        return result

    def forward(self, keep: bool) -> Outcome:
        task, kernel, report, members = self.task, self._forward, self._report, self.task.members or 1
        ys = torch.empty(task.output_shape, dtype=task.y0.dtype, device=_CPU)
        ends = _ZEROS[ys.dtype] * (members * task.size)
        written = ys.data_ptr(), report.buffer_info()[0], ends.buffer_info()[0]
        arrays = self._headers.pack(*written, *self._given, *self._headers.no_twins)
        room, lengths = self._setup.room, self._setup.lengths

        def solve(job: _Job) -> None:
            memory, left = Workspace(kernel), room
            index = records = 0
            while records >= 0:
                length, tape = lengths[index > 0], None
                size = length * kernel.record_bytes
                if keep and task.checkpoints is None and job.checkpoints is None and (left >= size or not index):
                    tape, left = Records(size), left - size
                elif keep:
                    job.checkpoints = job.checkpoints or Checkpoints(room // kernel.state_bytes)
                    job.checkpoints.offer(memory.save)
                records, index = self._call(kernel, job, arrays, memory, tape.address if tape else 0, length), index + 1
                if tape is not None:
                    tape.count = max(records, ~records)
                    job.slices.append(tape)

        self._each_job(solve)
        rows = np.ndarray((members, _COLUMNS), "d", report)
        complete = report[::_COLUMNS].count(_DONE) == members
        if not complete and report[::_COLUMNS].count(_STIFF) < members:  # else the stiff method will replace all of it
            ys.numpy().reshape(members, task.outputs, -1)[np.arange(task.outputs) >= rows[:, _OUTPUTS, None]] = np.nan
        return Outcome(ys, rows, np.ndarray((members, task.size), ends.typecode, ends), complete)

    def _slices(self, job: _Job, reverse: bool) -> Iterable[Records]:
        """A job's tapes. Those that were not kept are made again, by the same steps from a checkpoint."""
        if job.checkpoints is None:
            return reversed(job.slices) if reverse else job.slices
        kernel, checkpoints = self._forward, job.checkpoints
        arrays, memory = self._headers.pack(0, 0, 0, *self._given, *self._headers.no_twins), Workspace(kernel)

        def redo(index: int, state: bytes | None, keep: bool = True) -> Records:
            length = self._setup.lengths[len(job.slices) + index > 0]
            tape = Records(length * kernel.record_bytes * keep)
            if state is not None:
                memory.load(state)
            records = self._call(kernel, job, arrays, memory, tape.address if keep else 0, length)
            tape.count = max(records, ~records)
            return tape

        def advance(index: int, state: bytes) -> bytes:
            redo(index, state, keep=False)
            return memory.save()

        if reverse:
            return chain(starmap(redo, checkpoints.reverse(advance)), reversed(job.slices))
        return chain(job.slices, (redo(i, None if i else checkpoints.first()) for i in range(checkpoints.count)))

    def vjp(self, cotangent: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        kernel, cotangent = self._setup.program.derivative(AdjointSweep, needs), cotangent.resolve_neg().contiguous()
        rows, batched = self._setup.rows, self._setup.layout.batched
        sums = [
            None if x is None or not need else torch.zeros_like(x) if own or rows == 1 else x.new_zeros(rows, *x.shape)
            for x, need, own in zip(self._tensors, needs, batched, strict=True)
        ]
        arrays = self._derivative_arrays(cotangent, sums)

        def pull_back(job: _Job) -> None:
            memory = Workspace(kernel)
            for tape in self._slices(job, reverse=True):
                self._call(kernel, job, arrays, memory, tape.address, tape.count)

        self._each_job(pull_back)
        return (
            sums if rows == 1 else [x if x is None or own else x.sum(0) for x, own in zip(sums, batched, strict=True)]
        )

    def jvp(self, directions: Sequence[Sequence[Tensor | None]], needs: Sequence[bool]) -> list[Tensor]:
        task, kernel = self.task, self._setup.program.derivative(TangentSweep, needs)
        results = [torch.zeros(task.output_shape, dtype=task.y0.dtype, device=_CPU) for _ in directions]
        # One block of zeros stands for every missing tangent.
        largest = max(x.numel() for i, x in enumerate(self._tensors) if x is not None and (needs[i] or i == 0))
        nothing = torch.zeros(largest, dtype=torch.float64, device=_CPU)
        tangents = [[nothing if x is None else x for x in self._plain(given)] for given in directions]
        each = list(map(self._derivative_arrays, results, tangents))

        def push_forward(job: _Job) -> None:
            width = 1 if job.checkpoints is None else 16  # directions that share one recomputation
            for start in range(0, len(each), width):
                sweeps = [(arrays, Workspace(kernel)) for arrays in each[start : start + width]]
                for tape in self._slices(job, reverse=False):
                    for arrays, memory in sweeps:
                        self._call(kernel, job, arrays, memory, tape.address, tape.count)

        self._each_job(push_forward)
        return results
