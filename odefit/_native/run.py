"""Runs compiled kernels on a task's memory.

Members are cut into *jobs* by their number alone, so results do not depend on how many threads share the jobs. A job
runs in *slices* of a bounded number of steps, between which Python can take Ctrl-C and checkpoints.
"""

import array
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._checkpoints import Checkpoints
from .._methods.control import Limits, Progress, Status
from .._methods.shadow import Precision, pattern
from .._task import STORAGE_BYTES, Outcome, Task, Tolerances
from .adjoint import AdjointSweep, TangentSweep
from .kernel import Compiled
from .memory import Records, Workspace, address_of
from .program import Program, program_for

_CPU = torch.device("cpu")
_NAMES = ("y0", "clock", "table", "jumps")
_SLICE_WORK = 2e8  # arithmetic operations in a slice: some tens of milliseconds
_JOB_WORK = 2e5  # in one step of all of a job's members, at the least
_MOST_JOBS = 64
_MOST_COPIED = 2**16  # elements of a constant that is copied, in case NumPy changes it before the backward pass
_OUTPUTS = Progress._fields.index("outputs")
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64}


@dataclass(slots=True)
class _Job:
    place: dict[str, float]  # its number, its first member and the one after its last
    slices: list[Records]  # the first slices' tapes
    checkpoints: Checkpoints[bytes] | None = None  # the kernel's state before the later ones


class _Setup:
    """All that a run derives from its settings, which the thousands of solves of a fit share."""

    def __init__(
        self, program: Program, members: int, tolerances: Tolerances, limits: Limits, dtype: torch.dtype, needs: Any
    ) -> None:
        lanes, n = program.shape.lanes, program.lowered.y.size
        blocks = max(math.ceil(_JOB_WORK / program.step_work), math.ceil(members / lanes / _MOST_JOBS))
        starts = range(0, members, blocks * lanes)
        self.jobs: list[dict[str, float]] = [
            {"job": i, "first": first, "stop": min(first + starts.step, members)} for i, first in enumerate(starts)
        ]
        self.names = [*_NAMES, *(f"input{i}" for i in range(len(program.sizes)))]
        self._atol = np.empty((2, n), dtype=_NUMPY[dtype])
        self._atol[0], self._atol[1] = tolerances.atol, tolerances.floor
        # The shadow's direction for the state, then for the inputs as they are packed.
        places = np.cumsum([n, *program.sizes])
        parts = [needs[i] * pattern(program.sizes[i], int(places[i])) for i in program.order]
        self._pattern = np.concatenate([pattern(n), *parts, [0.0]], dtype=_NUMPY[dtype])
        self.settings: dict[str, float] = {
            **limits._asdict(),
            **Precision.of(program.shape.method, tolerances.rtol, torch.finfo(dtype).eps)._asdict(),
            **dict.fromkeys(("writes", "ys", "ends", "shared_stride", *(name + "_stride" for name in _NAMES)), 0),
            "own_stride": 1,
            "atol": address_of(self._atol),
            "pattern": address_of(self._pattern),
            "rtol": tolerances.rtol,
        }


_setup = lru_cache(maxsize=32)(_Setup)


class NativeRun:
    def __init__(self, task: Task) -> None:
        self.task, self._program = task, program_for(task)
        self._forward, self._stopped = self._program.forward(), False
        self._members, dtype = task.members or 1, task.y0.dtype
        needs = tuple([x.requires_grad for x in task.field.inputs])
        self._setup = setup = _setup(self._program, self._members, task.tolerances, task.limits, dtype, needs)
        self._jobs = [_Job(place, []) for place in setup.jobs]

        # The kernels read these through their addresses, so the run holds on to them.
        self._report = np.empty((self._members, len(Progress._fields)))
        self._numbers = array.array("d" if dtype is torch.float64 else "f", task.field.numbers or (0.0,))
        self._tensors = self._plain(task.tensors)
        if task.differentiated:
            for i, x in enumerate(task.field.inputs, start=4):
                if not x.requires_grad and x.numel() <= _MOST_COPIED:
                    self._tensors[i] = x.to(_CPU, dtype, copy=True, memory_format=torch.contiguous_format)
        self._settings = settings = setup.settings | self._addresses(self._tensors, "")
        settings["numbers"], settings["report"] = self._numbers.buffer_info()[0], address_of(self._report)
        settings["outputs"], settings["first_output"] = task.outputs, task.clock.shape[1] - task.outputs
        settings["shadowed"], settings["reseeds"] = task.shadowed, task.table is not None and task.reseeds
        if task.members:
            for name, tensor, batched in zip(_NAMES, self._tensors, task.batched, strict=False):
                settings[name + "_stride"] = tensor.numel() // task.members if tensor is not None and batched else 0

    def _plain(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """`task.tensors`, or their tangents, as contiguous numbers of the dtypes that the kernels expect."""
        plain, state = list(tensors), self.task.y0.dtype
        for i, x in enumerate(plain):
            dtype = torch.float64 if i == 1 else state
            if x is not None and not (x.dtype is dtype and x.is_cpu and x.is_contiguous() and not x.is_neg()):
                plain[i] = x.detach().to(_CPU, dtype).resolve_neg().contiguous()
        return plain

    def _addresses(self, tensors: Sequence[Tensor | None], suffix: str) -> dict[str, float]:
        names = self._setup.names
        return {name + suffix: x.data_ptr() for name, x in zip(names, tensors, strict=True) if x is not None}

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

    def _call(self, kernel: Compiled, header: bytes, memory: Workspace, tape: Records | None, count: int) -> int:
        if self._stopped:
            raise KeyboardInterrupt
        address = None if tape is None else tape.address
        result: int = kernel.function(header, memory.state, memory.scratch, address, count)
        return result

    def _slice_length(self, index: int) -> int:
        program, checkpoints = self._program, self.task.checkpoints
        room = 2**16 if index == 0 and program.shape.lanes == 1 else 2**19  # bytes; most solves are short
        longest = min(_SLICE_WORK / program.step_work, max(room / self._forward.record_bytes, 16))
        return max(int(longest if checkpoints is None else min(longest, max(checkpoints, 16))), 1)

    def forward(self, keep: bool) -> Outcome:
        task, kernel = self.task, self._forward
        ys = torch.empty(task.output_shape, dtype=task.y0.dtype, device=_CPU)
        ends = np.empty((self._members, task.size), dtype=_NUMPY[ys.dtype])
        settings = {**self._settings, "writes": 1, "ys": ys.data_ptr(), "ends": address_of(ends)}
        room = STORAGE_BYTES // len(self._jobs) if task.checkpoints is None else task.checkpoints * kernel.record_bytes

        def solve(job: _Job) -> None:
            header, memory, left = kernel.header(settings | job.place), Workspace(kernel), room
            index = records = 0
            while records >= 0:
                length, tape = self._slice_length(index), None
                if (
                    keep
                    and task.checkpoints is None
                    and job.checkpoints is None
                    and (left >= length * kernel.record_bytes or not index)
                ):
                    tape, left = Records(length * kernel.record_bytes), left - length * kernel.record_bytes
                elif keep:
                    job.checkpoints = job.checkpoints or Checkpoints(room // kernel.state_bytes)
                    job.checkpoints.offer(memory.save)
                records, index = self._call(kernel, header, memory, tape, length), index + 1
                if tape is not None:
                    tape.count = max(records, ~records)
                    job.slices.append(tape)

        self._each_job(solve)
        statuses = self._report[:, 0]
        complete = bool((statuses == Status.DONE).all()) if task.members else statuses.item() == Status.DONE
        if not complete:
            unwritten = np.arange(task.outputs) >= self._report[:, _OUTPUTS, None]
            ys.numpy().reshape(self._members, task.outputs, -1)[unwritten] = np.nan
        return Outcome(ys, self._report, ends, complete)

    def _slices(self, job: _Job, reverse: bool) -> Iterable[Records]:
        """A job's tapes. Those that were not kept are made again, by the same steps from a checkpoint."""
        if job.checkpoints is None:
            return reversed(job.slices) if reverse else job.slices
        kernel, checkpoints = self._forward, job.checkpoints
        header, memory = kernel.header(self._settings | job.place), Workspace(kernel)

        def redo(index: int, state: bytes | None, keep: bool = True) -> Records:
            length = self._slice_length(len(job.slices) + index)
            tape = Records(length * kernel.record_bytes * keep)
            if state is not None:
                memory.load(state)
            records = self._call(kernel, header, memory, tape if keep else None, length)
            tape.count = max(records, ~records)
            return tape

        def advance(index: int, state: bytes) -> bytes:
            redo(index, state, keep=False)
            return memory.save()

        if reverse:
            return chain(starmap(redo, checkpoints.reverse(advance)), reversed(job.slices))
        return chain(job.slices, (redo(i, None if i else checkpoints.first()) for i in range(checkpoints.count)))

    def vjp(self, cotangent: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        task, program = self.task, self._program
        kernel, cotangent = program.derivative(AdjointSweep, needs), cotangent.resolve_neg().contiguous()
        shapes = tuple(
            [x.shape if x is not None and need else None for x, need in zip(self._tensors, needs, strict=True)]
        )
        batched = tuple(task.batched) if task.members else (False,) * len(shapes)
        settings = {**self._settings, "cotangent": cotangent.data_ptr()}
        sums, groups = [], _gradient_groups(program, shapes, batched, self._members)
        for name, own, size, _ in groups:
            rows = self._members if own else len(self._jobs) * program.shape.lanes
            sums.append(np.zeros((rows, size), np.float64 if name == "clock" else _NUMPY[cotangent.dtype]))
            settings[name + "_gradient"], settings[name + "_size"] = address_of(sums[-1]), size

        def pull_back(job: _Job) -> None:
            header, memory = kernel.header(settings | job.place), Workspace(kernel)
            for tape in self._slices(job, reverse=True):
                self._call(kernel, header, memory, tape, tape.count)

        self._each_job(pull_back)
        gradients: list[Tensor | None] = [None] * len(needs)
        for (_, own, _, parts), total in zip(groups, sums, strict=True):
            total = total if own or len(total) == 1 else total.sum(axis=0, keepdims=True)
            for i, columns, shape in parts:
                gradients[i] = torch.from_numpy(total[:, columns].reshape(shape))
        return gradients

    def jvp(self, directions: Sequence[Sequence[Tensor | None]], needs: Sequence[bool]) -> list[Tensor]:
        task, kernel = self.task, self._program.derivative(TangentSweep, needs)
        results = [torch.zeros(task.output_shape, dtype=task.y0.dtype, device=_CPU) for _ in directions]
        # One block of zeros stands for every missing tangent.
        largest = max(x.numel() for i, x in enumerate(self._tensors) if x is not None and (needs[i] or i == 0))
        nothing = torch.zeros(largest, dtype=torch.float64, device=_CPU)
        tangents = [[nothing if x is None else x for x in self._plain(given)] for given in directions]
        settings = [
            {**self._settings, **self._addresses(given, "_tangent"), "ys": ys.data_ptr()}
            for given, ys in zip(tangents, results, strict=True)
        ]

        def push_forward(job: _Job) -> None:
            width = 1 if job.checkpoints is None else 16  # directions that share one recomputation
            for start in range(0, len(settings), width):
                sweeps = [
                    (kernel.header(each | job.place), Workspace(kernel)) for each in settings[start : start + width]
                ]
                for tape in self._slices(job, reverse=False):
                    for header, memory in sweeps:
                        self._call(kernel, header, memory, tape, tape.count)

        self._each_job(push_forward)
        return results


class _Group(NamedTuple):
    """Gradients that the adjoint kernel adds into one array."""

    name: str
    own: bool  # whether the array has a row for each member, and not for each lane of each job
    size: int  # of a row
    parts: list[tuple[int, slice, torch.Size]]  # for each of `task.tensors` in it: position, columns and shape


@lru_cache(maxsize=32)
def _gradient_groups(
    program: Program, shapes: Sequence[torch.Size | None], batched: Sequence[bool], members: int
) -> list[_Group]:
    groups = {"y0": _Group("y0", batched[0], 0 if shapes[0] is not None else program.lowered.y.size, [])}
    for i in (*range(4), *(4 + i for i in program.order)):
        if (shape := shapes[i]) is not None:
            name = _NAMES[i] if i < 4 else "own" if batched[i] else "shared"
            _, own, start, parts = groups.get(name) or (name, batched[i], 0, [])
            stop = start + shape.numel() // (members if own else 1)
            groups[name] = _Group(name, own, stop, [*parts, (i, slice(start, stop), shape)])
    return list(groups.values())
