"""The derivatives of many steps of one small system at once.

Autograd costs about the same for a call on two numbers as on two thousand. Once the carry before every step is known,
the steps no longer wait for each other, so they are repeated side by side, as if they were an ensemble. What remains in
sequence is one product with a small Jacobian for each step.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .._task import Task
from .._tracing.operations import CASTS, COMPILED, LIKE, Kind, describe
from .._tracing.replay import replay_of
from .._tracing.trace import Call
from .evaluation import evaluator_for
from .graphs import OUTPUTS, SLOPE, Parts, RoundGraph, Y
from .stepper import Carry, Move, Round, Sources, Stepper

_MOST_STEP_ELEMENTS = 2048  # that one step adds to a call; beyond it the Jacobians cost more than the calls they save
_MOST_ELEMENTS = 2**18  # that all calls of one f make for a bundle, which bounds its graph's memory
_FEWEST_STEPS = 8  # a bundle of any length costs about as much as six single rounds
_MAPPED = CASTS | COMPILED | LIKE


def bundle_length(task: Task) -> int:
    """The most steps to take side by side, or zero if that does not pay."""
    trace = task.field.trace
    if trace is None or task.members is not None or task.checkpoints is not None or not all(map(_maps, trace.calls)):
        return 0
    copies = _carry_size(task) * (task.size if task.method.implicit else 1)
    elements = copies * replay_of(trace, task.field.batched).widest
    length = _MOST_ELEMENTS // (elements * (len(trace.calls) + 4))
    return length if elements <= _MOST_STEP_ELEMENTS and length >= _FEWEST_STEPS else 0


def stretches(task: Task, rounds: Sequence[Round]) -> list[slice]:
    """Which rounds to bundle, or nothing if they are better repeated one at a time."""
    length, outputs = bundle_length(task), np.array([len(accepted.columns) for accepted in rounds])
    # Steps after the last output only lead to a failure, and their Jacobians need not be finite.
    outputs = np.trim_zeros(outputs, "b")
    if min(length, len(outputs)) < _FEWEST_STEPS:
        return []
    shares = 1 / length + outputs * (task.size / _MOST_ELEMENTS)  # of a bundle's memory
    firsts = np.flatnonzero(np.diff(np.floor(np.cumsum(shares)), prepend=-1))
    return [slice(first, stop) for first, stop in pairwise([*firsts, len(outputs)])]


def _maps(call: Call) -> bool:
    """Whether vmap has a rule for the call. For others it may loop, with a warning."""
    name, kind, in_place = describe(call.function)
    if in_place:
        return name in ("setitem", "copy", "fill", "zero", "masked_fill", "add", "sub", "mul", "div", "relu")
    return name != "take" and (kind in (Kind.ELEMENTWISE, Kind.MOVEMENT) or name in _MAPPED)


def _carry_size(task: Task) -> int:
    return task.size * (1 + task.method.reuses_slope)


class Bundle:
    """Consecutive rounds with the carry before each. It pulls and pushes as one `RoundGraph` of them all would."""

    def __init__(self, task: Task, sources: Sources, rounds: Sequence[Round], carries: Sequence[Carry]) -> None:
        self._keys = (Y, SLOPE) if task.method.reuses_slope else (Y,)
        self._task = task = replace(task, members=len(rounds))
        self._stepper = Stepper(task, evaluator_for(task))
        move = Move._make(map(np.array, zip(*(each.move for each in rounds), strict=True)))
        self.columns = np.concatenate([each.columns for each in rounds])
        owners = np.repeat(np.arange(len(rounds)), [len(each.columns) for each in rounds])
        self._before = Carry._make(map(torch.stack, zip(*carries, strict=True)))
        jacobians = self._find_jacobians(move, sources)
        self._jacobians, self.is_finite = jacobians.unbind(), jacobians.isfinite().all()
        together = Round(move, None, frozenset(), self.columns, owners)
        self._graph = RoundGraph(self._stepper, together, sources, self._before)
        self.after = self._graph.after

    def _find_jacobians(self, move: Move, sources: Sources) -> Tensor:
        """Of the joined carry after each step by that before it. Each row takes its own copy of the step."""
        steps, size, like = len(move.start), _carry_size(self._task), self._before.y
        copies = np.repeat(np.arange(steps), size)
        fixed = [x if x is None else x.detach() for x in sources]
        carry = self._stepper.take(self._before, copies)
        graph = RoundGraph(self._stepper, Round(move.only(copies), None, frozenset()), fixed, carry)
        units = torch.eye(size, dtype=like.dtype, device=like.device).repeat(steps, 1)
        return self._joined(graph.pull(self._split(units)), carry.y).view(steps, size, size)

    def _joined(self, parts: Parts, like: Tensor) -> Tensor:
        return torch.cat([parts[key] if key in parts else torch.zeros_like(like) for key in self._keys], dim=-1)

    def _split(self, joined: Tensor) -> Parts:
        return dict(zip(self._keys, joined.split(self._task.size, dim=-1), strict=True))

    def pull(self, cotangents: Parts) -> Parts:
        outputs = {key: part for key, part in cotangents.items() if key == OUTPUTS}
        direct = self._joined(self._graph.pull_to_carry(outputs), self._before.y)
        chain = [self._joined(cotangents, self._before.y[0])]
        for jacobian, part in zip(reversed(self._jacobians), reversed(direct.unbind()), strict=True):
            chain.append(torch.addmv(part, jacobian.T, chain[-1]))
        pulled = self._graph.pull(outputs | self._split(torch.stack(chain[-2::-1])))
        return {key: part for key, part in pulled.items() if key not in (Y, SLOPE)} | self._split(chain[-1])

    def push(self, tangents: Parts) -> Parts:
        sources = {key: part for key, part in tangents.items() if key not in (Y, SLOPE)}
        direct = self._joined(self._graph.push(sources), self._before.y)
        chain = [self._joined(tangents, self._before.y[0])]
        for jacobian, part in zip(self._jacobians, direct.unbind(), strict=True):
            chain.append(torch.addmv(part, jacobian, chain[-1]))
        pushed = self._graph.push(sources | self._split(torch.stack(chain[:-1])))
        return {key: part for key, part in pushed.items() if key == OUTPUTS} | self._split(chain[-1])
