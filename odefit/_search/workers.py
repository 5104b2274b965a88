"""Runs the starts of a search, here or on an executor, with the same results."""

import concurrent.futures as futures
import multiprocessing
import os
import pickle
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from .._fitting.fit import fit
from .._fitting.layout import ParameterLayout
from .._fitting.restart import Array, on_device, params_at
from .._fitting.result import FitResult
from .._fitting.stages import OptimizerSpec
from .._randomness import Randomness

StartOutcome = FitResult | Exception
StartOutcomes = Generator[tuple[int, StartOutcome], None, None]


@dataclass(frozen=True)
class MultistartJob:
    """All that the starts have in common. It is pickled whole, so the loss and `params` keep sharing their Modules."""

    loss: Callable[..., Any]
    params: Any
    optimizer: OptimizerSpec
    options: dict[str, Any]

    def run(self, point: Array | None, seed: int | None) -> StartOutcome:
        """Fit from a flat point, or from `params` themselves. `seed` is for a loss that draws random numbers."""
        layout = ParameterLayout(self.params)
        with layout.preserved(), ExitStack() as stack:
            if seed is not None:
                randomness = Randomness.of_fit(layout.device, self.options.get("data"))
                stack.enter_context(randomness.replaying(randomness.get()))
                randomness.seed(seed)
            try:
                start = self.params if point is None else params_at(layout, on_device(point, layout))
                return fit(self.loss, start, self.optimizer, **self.options, progress=False)
            except Exception as error:
                return error


def run_here(job: MultistartJob, starts: list[tuple[Array | None, int]]) -> StartOutcomes:
    for index, start in enumerate(starts):
        yield index, job.run(*start)


def run_on(
    executor: futures.Executor, job: MultistartJob, starts: list[tuple[Array | None, int]], modules: bool
) -> StartOutcomes:
    """Yields each start's index and outcome as it finishes. What is still queued is cancelled on closing."""
    task: Callable[..., Any]
    if isinstance(executor, futures.ThreadPoolExecutor) and not modules and job.options.get("callback") is None:
        task = lambda point, seed: job.run(point, None)  # noqa: E731  (threads share the generators)
    else:
        task = partial(_run_packed, _pack(job), os.getpid())
    lost = yield from _gather(executor, task, dict(enumerate(starts)))
    if lost and isinstance(executor, futures.ProcessPoolExecutor):
        # One death breaks the whole pool. The rest go to a new one, and if that breaks too, each to a process of its
        # own: a start that crashes then takes no other with it, and never the caller.
        context, workers = getattr(executor, "_mp_context", None), getattr(executor, "_max_workers", 1)
        lost = yield from _in_new_pool(workers, context, task, {index: starts[index] for index in lost})
        for index in list(lost):
            if not (yield from _in_new_pool(1, context, task, {index: starts[index]})):
                del lost[index]
    yield from lost.items()


def _in_new_pool(
    workers: int, context: Any, task: Callable[..., Any], starts: dict[int, Any]
) -> Generator[tuple[int, StartOutcome], None, dict[int, Exception]]:
    pool = futures.ProcessPoolExecutor(min(workers, len(starts)), mp_context=context)
    try:
        return (yield from _gather(pool, task, starts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _gather(
    executor: futures.Executor, task: Callable[..., Any], starts: dict[int, Any]
) -> Generator[tuple[int, StartOutcome], None, dict[int, Exception]]:
    """Returns the starts that were lost because the executor broke."""
    pending: dict[futures.Future[Any], int] = {}
    lost: dict[int, Exception] = {}
    try:
        for index, start in starts.items():
            try:
                pending[executor.submit(task, *start)] = index
            except futures.BrokenExecutor as error:
                lost[index] = error
        for future in futures.as_completed(list(pending)):
            index = pending.pop(future)
            try:
                outcome = future.result()
                outcome = pickle.loads(outcome) if isinstance(outcome, bytes) else outcome
            except futures.BrokenExecutor as error:
                lost[index] = error
                continue
            except Exception as error:
                outcome = error
            yield index, outcome
    finally:
        for future in pending:
            future.cancel()
    return lost


def _pack(job: MultistartJob) -> bytes:
    import cloudpickle

    try:
        packed: bytes = cloudpickle.dumps(job)
    except Exception as error:
        raise TypeError(
            f"The loss, params or options cannot be sent to a worker: {error}. Keep open files, locks and tensors "
            "that carry a graph out of what the loss captures, or leave out executor."
        ) from error
    return packed


def _run_packed(packed: bytes, caller: int, point: Array | None, seed: int) -> bytes:
    """Bytes go both ways: a process pool can pickle no closure, and would send tensors through shared memory."""
    import cloudpickle

    remote, threads = os.getpid() != caller, torch.get_num_threads()
    with ExitStack() as stack:
        if remote and multiprocessing.parent_process() is not None:
            # The workers already fill the cores, and OpenMP's threads do not survive a fork.
            torch.set_num_threads(1)
            stack.callback(torch.set_num_threads, threads)
        outcome = pickle.loads(packed).run(point, seed if remote else None)
    answer: bytes
    try:
        answer = cloudpickle.dumps(replace(outcome, _template=None) if isinstance(outcome, FitResult) else outcome)
        pickle.loads(answer)
    except Exception as error:
        what = f"{type(outcome).__name__}: {outcome}" if isinstance(outcome, Exception) else "The fit's extras"
        answer = pickle.dumps(RuntimeError(f"{what} (could not be sent back from the worker: {error})"))
    return answer
