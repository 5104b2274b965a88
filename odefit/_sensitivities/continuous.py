"""Continuous adjoints: the adjoint equation is solved backward in time, by the torch engine.

With the adjoint λ and the gradient μ of the inputs p, λ' = -λ ∂f/∂y and μ' = -λ ∂f/∂p, and λ jumps by the cotangent at
each output (Pontryagin et al., 1962). The state y that this needs comes from the forward solve's dense output
("interpolating"), or is solved backward beside λ and reset to the saved value at each output ("backsolve").
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._eager.evaluation import REMEDY, changed, evaluator_for
from .._eager.forward import integrate
from .._eager.run import EagerRun
from .._eager.stepper import Move, Stepper
from .._eager.system import moved
from .._errors import SolveError
from .._methods.control import Status
from .._task import DIRECTION, FIRST_KNOT, LAST_SEGMENT, ORIGIN, Outcome, Run, Task, Tolerances
from .adjoint_equation import AdjointField, BackwardStepper


def check_inputs(task: Task, name: str) -> None:
    events = [x for x in (task.table, task.jumps) if x is not None]
    if events and any(x.requires_grad for x in (task.clock, *events)):
        raise ValueError(
            f"sensitivity={name!r} gives no gradient for times, doses or signals in a problem with breakpoints, "
            'switches or doses. Use sensitivity="adjoint".'
        )


class _Pieces(NamedTuple):
    """The stretches of the forward solve: its steps, or its segments. Unused places start at infinity."""

    starts: NDArray[np.float64]  # (members, pieces)
    segments: NDArray[np.int64]
    curves: Tensor  # (members, pieces, columns): the size of a step, its first state, its chord and its bends


class Adjoint:
    def __init__(self, run: Run, outcome: Outcome, backsolve: bool) -> None:
        self._task = task = run.task
        self._run, self._backsolve = None if backsolve else run, backsolve
        self._members, self._written = task.members or 1, outcome.progress.outputs.astype(np.int64)
        self._ys = outcome.ys.detach().reshape(self._members, task.outputs, task.size).clone()
        self._stepper = run.stepper if isinstance(run, EagerRun) else Stepper(task, evaluator_for(task))
        self._clock = np.broadcast_to(self._stepper.clock, (self._members, task.clock.shape[1]))
        if self._stepper.evaluator.random:
            raise ValueError(
                f'f draws random numbers, so it has no continuous adjoint. Use sensitivity="adjoint". Or: {REMEDY}'
            )
        self._witness = self._first_slope() if self._stepper.evaluator.opaque else None

    def _slope(self, times: NDArray[np.float64], y: Tensor) -> Tensor:
        """f for every member, in a problem with one segment."""
        stepper, members = self._stepper, np.arange(self._members)
        sources = [x if x is None else x.detach() for x in self._task.tensors]
        with stepper.evaluator.again():
            start = stepper.start(Move(members, times, times, 0 * members, times < 0, times < 0), sources, y)
            return start.system(start.t, y if stepper.many else y.reshape(-1)).reshape(self._members, -1)

    def _first_slope(self) -> tuple[Tensor, frozenset[int]]:
        self._stepper.evaluator.used()
        slope = self._slope(np.zeros(1), self._task.y0.detach().reshape(-1))
        return slope.nan_to_num(), self._stepper.evaluator.used()

    def _eager_run(self) -> EagerRun:
        if not isinstance(self._run, EagerRun):
            self._run = EagerRun(self._task)
            with self._run.stepper.evaluator.again():
                self._run.forward(keep=True)
        return self._run

    def _pieces(self) -> _Pieces:
        members, like = self._members, self._ys
        if self._backsolve:
            starts = self._clock[:, FIRST_KNOT : self._stepper.first_output - 1]
            segments = np.broadcast_to(np.arange(starts.shape[1]), starts.shape)
            starts = np.where(segments <= self._clock[:, LAST_SEGMENT, None], starts, np.inf)
            return _Pieces(starts, segments, like.new_ones((*starts.shape, 1)))
        method, counts, found = self._task.method, np.zeros(members, dtype=np.int64), []
        for move, start, step in self._eager_run().accepted_steps():
            move = Move._make(map(np.atleast_1d, move))
            size = moved(torch.from_numpy(move.stop - move.start + (move.stop <= move.start)), like)[:, None]
            curve = [start.y, *(start.system.blend(weights, step.stages) for weights in (method.b, *method.bends))]
            found.append((move, counts[move.members], torch.cat([size, *(x.reshape(len(size), -1) for x in curve)], 1)))
            counts[move.members] += 1
        shape = (members, max(counts.max(), 1))
        pieces = _Pieces(
            np.full(shape, np.inf),
            np.zeros(shape, dtype=np.int64),
            like.new_ones((*shape, 1 + (2 + len(method.bends)) * self._task.size)),
        )
        pieces.starts[:, 0] = 0.0
        for move, place, rows in found:
            pieces.starts[move.members, place], pieces.segments[move.members, place] = move.start, move.segment
            pieces.curves[self._stepper.index(move.members), self._stepper.index(place)] = rows
        return pieces

    def _take(self, array: Tensor, columns: NDArray[np.int64]) -> Tensor:
        """Entries of each member's row, or of the one shared row."""
        rows = np.arange(self._members)[:, None] * (len(array) > 1)
        return array.detach()[self._stepper.index(rows), self._stepper.index(np.ascontiguousarray(columns))]

    def _backward_task(self, cotangent: Tensor, gradient_size: int, weight: Tensor) -> tuple[Task, int]:
        """The augmented problem: each output and each start of a piece opens a segment, the latest first."""
        task, pieces, like, n = self._task, self._pieces(), self._ys, self._task.size
        outputs = self._clock[:, self._stepper.first_output :]
        end = (
            np.take_along_axis(outputs, np.maximum(self._written - 1, 0)[:, None], axis=1)
            * (self._written > 0)[:, None]
        )
        reached = np.arange(task.outputs) < np.maximum(self._written, 1)[:, None]
        begun = pieces.starts <= end
        distances = np.concatenate(
            [np.where(reached, end - outputs, np.inf)[:, ::-1], np.where(begun, end - pieces.starts, np.inf)[:, ::-1]],
            axis=1,
        )
        order = np.argsort(np.maximum(distances, 0.0), axis=1, kind="stable")
        knots = np.clip(np.take_along_axis(distances, order, axis=1), 0.0, end)
        last_segment = (reached.sum(axis=1) + begun.sum(axis=1) - 2)[:, None]
        is_output, output = order[:, :-1] < task.outputs, np.maximum(task.outputs - 1 - order[:, :-1], 0)
        piece = np.maximum(begun.sum(axis=1, keepdims=True) - 1 - np.cumsum(~is_output, axis=1), 0)
        segment = np.take_along_axis(pieces.segments, piece, axis=1)

        head: list[Any] = [
            -math.inf,
            math.inf,
            self._clock[:, ORIGIN, None],
            self._clock[:, DIRECTION, None],
            np.take_along_axis(pieces.starts, piece, axis=1),
        ]
        columns = [
            moved(torch.from_numpy(np.stack(np.broadcast_arrays(*head), axis=2)), like),
            self._take(pieces.curves, piece),
        ]
        columns += [] if task.table is None else [self._take(task.table, segment)]
        flag = moved(torch.from_numpy(is_output[..., None]), like)
        jumps, start = [flag * self._take(cotangent, output)], like.new_zeros((self._members, n + gradient_size))
        atol = np.full(n + gradient_size, np.median(task.tolerances.atol))
        if self._backsolve:
            saved = self._take(like.nan_to_num(), output)
            dose = (
                0 * saved
                if task.jumps is None
                else self._take(task.jumps, np.minimum(segment + 1, task.jumps.shape[1] - 1))
            )
            jumps += [saved, dose, weight.expand_as(saved)]
            start, atol = (
                torch.cat([start, saved[:, 0], flag[:, 0] * 0], dim=1),
                np.concatenate([atol, np.broadcast_to(task.tolerances.atol, n), [1.0]]),
            )
        backward = replace(
            task,
            field=replace(task.field, shape=start.shape[1:]),
            y0=start if task.members else start[0],
            y0_batched=task.members is not None,
            clock=torch.from_numpy(
                np.concatenate([end, -np.ones_like(end), 0 * end, last_segment, knots, end], axis=1)
            ),
            outputs=1,
            table=torch.cat(columns, dim=2),
            jumps=torch.cat([*jumps, flag], dim=2),
            infused=False,
            tolerances=Tolerances(task.tolerances.rtol, atol),
            limits=task.limits._replace(stiff_steps=math.inf, max_steps=task.limits.max_steps + 2 * knots.shape[1]),
            differentiated=False,
        )
        return backward, pieces.curves.shape[2] - 1

    def vjp(self, cotangent: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        task, n, index = self._task, self._task.size, self._stepper.index
        if self._witness is not None:
            slope, used = self._first_slope()
            if used != self._witness[1] or not torch.allclose(slope, self._witness[0], rtol=1e-6, atol=0.0):
                raise changed("gave other values or used other tensors")
        reached = index(np.arange(task.outputs) < self._written[:, None])[..., None]
        cotangent = cotangent.reshape(self._ys.shape).where(reached, 0.0)
        scale = cotangent.abs().amax((1, 2), keepdim=True)  # the equation is linear, so atol can mean a share of this
        scale = scale.where(scale > 0, 1.0)
        rtol, atol = task.tolerances.rtol, moved(torch.from_numpy(task.tolerances.atol), scale)
        first = task.y0.detach().reshape(-1, 1, n) + (0 if task.jumps is None else task.jumps[:, :1])
        largest = torch.maximum(self._ys.nan_to_num().abs().amax(1, keepdim=True), first.abs())
        weight = 1 / (min(1e3 * rtol, 1e-2) * (largest + 1e-2 * largest.amax(2, keepdim=True)) + 1e3 * atol)

        needed = [i for i, need in enumerate(needs[4:]) if need]
        sizes = [task.field.inputs[i].numel() // (self._members if task.field.batched[i] else 1) for i in needed]
        backward, curves = self._backward_task(cotangent / scale, sum(sizes), weight)
        stepper = BackwardStepper(backward, AdjointField(backward, self._stepper.evaluator, needed, curves), n)
        with torch.no_grad():
            outcome = integrate(stepper)
        ends = outcome.ends
        drift = (
            torch.maximum(ends[:, -1], ((ends[:, None, -n - 1 : -1] - first).abs() * weight).amax((1, 2)))
            if self._backsolve
            else 0 * ends[:, 0]
        )
        self._check(outcome, drift.cpu().numpy())

        adjoint, *parts = (ends[:, : n + sum(sizes)] * scale[:, 0]).split([n, *sizes], dim=1)
        gradients: list[Tensor | None] = [None] * len(needs)
        found = {0: adjoint, **{4 + i: part for i, part in zip(needed, parts, strict=True)}}
        found |= {1: self._by_time(cotangent, adjoint)} if needs[1] else {}
        for i, (tensor, batched) in enumerate(zip(task.tensors, task.batched, strict=True)):
            if needs[i] and tensor is not None:
                gradients[i] = (
                    (found[i] if batched else found[i].sum(0)).reshape(tensor.shape).to(tensor.device).to(tensor.dtype)
                )
        return gradients

    def _check(self, outcome: Outcome, drift: NDArray[Any]) -> None:
        failed = outcome.progress.status != Status.DONE
        bad = (self._written > 0) & (failed | ~(drift <= 1))
        if not bad.any():
            return
        member = int(bad.argmax())
        whose = f" of member {member}" if self._task.members else ""
        if not self._backsolve:
            reason = Status(int(outcome.progress.status[member])).name.lower()
            raise SolveError(
                f'The adjoint equation{whose} could not be solved ({reason}). Use sensitivity="adjoint".', reason
            )
        raise SolveError(
            f'sensitivity="backsolve" lost the trajectory{whose}: solved backward, the state drifted away from the '
            'saved outputs, as it does in any dissipative or chaotic system. Use sensitivity="adjoint".',
            "drift",
        )

    def _by_time(self, cotangent: Tensor, adjoint: Tensor) -> Tensor:
        """Moving an output moves it along the solution; moving t0 moves the solution the other way."""
        task, first_output = self._task, self._stepper.first_output
        ys, y0 = self._ys.nan_to_num(), self._stepper.first_carry(task.y0.detach()).y
        rates = [
            (self._slope(self._clock[:, first_output + i], ys[:, i]) * cotangent[:, i]).sum(1)
            for i in range(task.outputs)
        ]
        start = (self._slope(self._clock[:, FIRST_KNOT], y0) * adjoint).sum(1, keepdim=True)
        by_output, by_start = (x.nan_to_num().cpu().double() for x in (torch.stack(rates, dim=1), start))
        gradient = torch.zeros(self._clock.shape, dtype=torch.float64, device="cpu")
        gradient[:, ORIGIN] = by_output.sum(1) - by_start[:, 0]
        gradient[:, first_output:] = by_output * torch.tensor(self._clock[:, DIRECTION, None], device="cpu")
        return gradient

    def jvp(self, directions: Sequence[Sequence[Tensor | None]], needs: Sequence[bool]) -> list[Tensor]:
        """Tangents run forward in time, so they come from the discrete steps."""
        return (self._run or self._eager_run()).jvp(directions, needs)
