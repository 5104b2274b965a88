"""Runs compiled kernels on a task's memory.

Members are cut into *jobs* by their number alone, so results do not depend on how many threads share the jobs. A job
runs in *slices* of a bounded number of steps, between which Python can take Ctrl-C and checkpoints.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._checkpoints import Checkpoints
from .._methods.control import Progress
from .._task import STORAGE_BYTES, Outcome, Task
from .adjoint import AdjointSweep, TangentSweep
from .kernel import Compiled
from .program import program_for

_NAMES = ("y0", "clock", "table", "jumps")
_SLICE_WORK = 2e8  # arithmetic operations in a slice: some tens of milliseconds
_JOB_WORK = 5e4  # in one step of all of a job's members, at the least
_MOST_JOBS = 64
_OUTPUTS = Progress._fields.index("outputs")

Slice = tuple[Tensor, int]  # a tape, and how many records it holds


def _memory(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _state(kernel: Compiled) -> Tensor:
    return torch.zeros(kernel.state_bytes, dtype=torch.uint8, device="cpu")


def _address(array: NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


@dataclass
class _Job:
    index: int
    first: int
    stop: int
    slices: list[Slice] = field(default_factory=list)  # the first slices' tapes
    checkpoints: Checkpoints[Tensor] | None = None  # the kernel's state before the later ones


class NativeRun:
    def __init__(self, task: Task) -> None:
        self.task, self._program = task, program_for(task)
        self._forward = self._program.forward()
        self._stopped = False
        self._members = members = task.members or 1
        lanes, dtype = self._program.shape.lanes, task.y0.dtype
        self._dtype = np.float64 if dtype == torch.float64 else np.float32
        blocks = max(math.ceil(_JOB_WORK / self._program.step_work), math.ceil(members / lanes / _MOST_JOBS))
        starts = range(0, members, blocks * lanes)
        self._jobs = [_Job(i, first, min(first + starts.step, members)) for i, first in enumerate(starts)]
        self._report = np.empty((members, len(Progress._fields)))

        # The kernels read these through their addresses, so the run holds on to them.
        self._batched = task.batched
        self._tensors = [self._plain(x, i) for i, x in enumerate(task.tensors)]
        self._numbers = np.array([*task.field.numbers, 0.0], dtype=self._dtype)
        self._atol = np.empty((2, task.size), dtype=self._dtype)
        self._atol[0], self._atol[1] = task.tolerances.atol, task.tolerances.floor
        self._pattern = self._program.pattern(tuple([x.requires_grad for x in task.field.inputs]))
        self._settings: dict[str, float] = {
            **task.limits._asdict(),
            **self._addresses(self._tensors, ""),
            "numbers": _address(self._numbers),
            "atol": _address(self._atol),
            "pattern": _address(self._pattern),
            "report": _address(self._report),
            "rtol": task.tolerances.rtol,
            "outputs": task.outputs,
            "first_output": task.clock.shape[1] - task.outputs,
            "shadowed": task.shadowed,
            "reseeds": task.reseeds,
            **task.precision._asdict(),
            "writes": 0,
            "ys": 0,
            "ends": 0,
        }
        for name, tensor, batched in zip(_NAMES, self._tensors, self._batched, strict=False):
            self._settings[name + "_stride"] = tensor.numel() // members if tensor is not None and batched else 0

    def _plain(self, tensor: Tensor | None, position: int) -> Tensor | None:
        """One of `task.tensors`, or its tangent, as contiguous numbers of the dtype that the kernels expect."""
        dtype = torch.float64 if position == 1 else self.task.y0.dtype
        if tensor is None or (
            tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
        ):
            return tensor
        return tensor.detach().to("cpu", dtype).resolve_neg().contiguous()

    @staticmethod
    def _addresses(tensors: Sequence[Tensor | None], suffix: str) -> dict[str, float]:
        return {
            (_NAMES[i] if i < 4 else f"input{i - 4}") + suffix: x.data_ptr()
            for i, x in enumerate(tensors)
            if x is not None
        }

    def _each_job(self, work: Callable[[_Job], None]) -> None:
        threads = min(len(self._jobs), torch.get_num_threads())
        waiting = iter(self._jobs)

        def drain() -> None:
            for job in waiting:
                work(job)

        if threads == 1:
            return drain()
        self._stopped = False
        with ThreadPoolExecutor(threads - 1) as pool:
            try:
                helpers = [pool.submit(drain) for _ in range(threads - 1)]
                drain()
                for helper in helpers:
                    helper.result()
            except BaseException:
                self._stopped = True
                raise

    def _caller(
        self, kernel: Compiled, job: _Job, settings: dict[str, float]
    ) -> Callable[[Tensor, Tensor | None, int], int]:
        header = kernel.header({**self._settings, **settings, "job": job.index, "first": job.first, "stop": job.stop})
        scratch = _memory(kernel.scratch_bytes)

        def call(state: Tensor, tape: Tensor | None, count: int) -> int:
            if self._stopped:
                raise KeyboardInterrupt
            address = None if tape is None else tape.data_ptr()
            result: int = kernel.function(header, state.data_ptr(), scratch.data_ptr(), address, count)
            return result

        return call

    def _slice_length(self, index: int) -> int:
        """The first tapes are small, since most solves are short."""
        longest = min(_SLICE_WORK / self._program.step_work, (2**16 << 2 * min(index, 3)) / self._forward.record_bytes)
        if self.task.checkpoints is not None:
            longest = min(longest, max(self.task.checkpoints, 16))
        return max(int(longest), 1)

    def forward(self, keep: bool) -> Outcome:
        task, kernel = self.task, self._forward
        ys = torch.empty(task.output_shape, dtype=task.y0.dtype, device="cpu")
        ends = np.empty((self._members, task.size), dtype=self._dtype)
        settings: dict[str, float] = {"writes": 1, "ys": ys.data_ptr(), "ends": _address(ends)}
        room = STORAGE_BYTES // len(self._jobs) if task.checkpoints is None else task.checkpoints * kernel.record_bytes

        def solve(job: _Job) -> None:
            call, state, left = self._caller(kernel, job, settings), _state(kernel), room
            index = records = 0
            while records >= 0:
                length, tape = self._slice_length(index), None
                if keep and task.checkpoints is None and left > 0:
                    tape, left = _memory(length * kernel.record_bytes), left - length * kernel.record_bytes
                elif keep:
                    job.checkpoints = job.checkpoints or Checkpoints(room // kernel.state_bytes)
                    job.checkpoints.offer(state.clone)
                records, index = call(state, tape, length), index + 1
                if tape is not None:
                    job.slices.append((tape, max(records, ~records)))

        self._each_job(solve)
        written = self._report[:, _OUTPUTS]
        if written.min() < task.outputs:
            ys.numpy().reshape(self._members, task.outputs, -1)[np.arange(task.outputs) >= written[:, None]] = np.nan
        return Outcome(ys, Progress._make(self._report.T), ends)

    def _slices(self, job: _Job, reverse: bool) -> Iterator[Slice]:
        """A job's tapes. Those that were not kept are made again, by the same steps from a checkpoint."""
        if not reverse:
            yield from job.slices
        if job.checkpoints is not None:
            call = self._caller(self._forward, job, {})

            def redo(index: int, state: Tensor) -> Slice:
                length = self._slice_length(len(job.slices) + index)
                tape = _memory(length * self._forward.record_bytes)
                records = call(state, tape, length)
                return tape, max(records, ~records)

            def advance(index: int, state: Tensor) -> Tensor:
                call(state := state.clone(), None, self._slice_length(len(job.slices) + index))
                return state

            if reverse:
                yield from (redo(index, state.clone()) for index, state in job.checkpoints.reverse(advance))
            else:
                running = job.checkpoints.first().clone()
                yield from (redo(index, running) for index in range(job.checkpoints.count))
        if reverse:
            yield from reversed(job.slices)

    def vjp(self, cotangent: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        program, tensors = self._program, self.task.tensors
        kernel = program.derivative(AdjointSweep, needs)
        cotangent = cotangent.resolve_neg().contiguous()
        groups = {name: [i] for i, name in enumerate(_NAMES) if needs[i] or i == 0}
        for i in program.order:
            if needs[4 + i]:
                groups.setdefault("own" if self._batched[4 + i] else "shared", []).append(4 + i)
        settings: dict[str, float] = {"cotangent": cotangent.data_ptr(), "own_stride": 1, "shared_stride": 0}
        shapes = [None if x is None else x.shape for x in tensors]
        sums = {}
        for name, group in groups.items():
            batched = self._batched[group[0]]
            size = sum(math.prod(shapes[i] or ()) for i in group) // (self._members if batched else 1)
            rows = self._members if batched else len(self._jobs) * program.shape.lanes
            sums[name] = np.zeros((rows, size), dtype=np.float64 if name == "clock" else self._dtype)
            settings |= {name + "_gradient": _address(sums[name]), name + "_size": size}

        def pull_back(job: _Job) -> None:
            call, state = self._caller(kernel, job, settings), _state(kernel)
            for tape, records in self._slices(job, reverse=True):
                call(state, tape, records)

        self._each_job(pull_back)
        gradients: list[Tensor | None] = [None] * len(tensors)
        for name, group in groups.items():
            total, start = sums[name], 0
            if not self._batched[group[0]] and len(total) > 1:
                total = total.sum(axis=0, keepdims=True)
            for i in group:
                stop = start + math.prod(shapes[i] or ()) // len(total)
                gradients[i], start = torch.from_numpy(total[:, start:stop].reshape(shapes[i] or ())), stop
        gradients[0] = gradients[0] if needs[0] else None
        return gradients

    def jvp(self, directions: Sequence[Sequence[Tensor | None]], needs: Sequence[bool]) -> list[Tensor]:
        task, kernel = self.task, self._program.derivative(TangentSweep, needs)
        results = [torch.zeros(task.output_shape, dtype=task.y0.dtype, device="cpu") for _ in directions]
        # One block of zeros stands for every missing tangent.
        largest = max(x.numel() for i, x in enumerate(self._tensors) if x is not None and (needs[i] or i == 0))
        nothing = torch.zeros(largest, dtype=torch.float64, device="cpu")
        tangents = [[nothing if x is None else self._plain(x, i) for i, x in enumerate(given)] for given in directions]
        settings = [
            {**self._addresses(given, "_tangent"), "ys": ys.data_ptr()}
            for given, ys in zip(tangents, results, strict=True)
        ]

        def push_forward(job: _Job) -> None:
            if job.checkpoints is None:  # one direction at a time needs the least memory
                batches = [[each] for each in settings]
            else:
                batches = [settings[start : start + 16] for start in range(0, len(settings), 16)]
            for batch in batches:
                sweeps = [(self._caller(kernel, job, each), _state(kernel)) for each in batch]
                for tape, records in self._slices(job, reverse=False):
                    for call, state in sweeps:
                        call(state, tape, records)

        self._each_job(push_forward)
        return results
