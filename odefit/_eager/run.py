"""A solve by the torch engine, and its derivatives by repeating one round at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._checkpoints import Checkpoints
from .._methods.steps import Step
from .._recording.ledger import next_node
from .._task import STORAGE_BYTES, Outcome, Task
from .evaluation import changed, evaluator_for
from .forward import integrate
from .outputs import dense_output, output_places, place_outputs
from .stepper import Carry, Move, Round, Sources, Start, Stepper


class EagerRun:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.stepper = Stepper(task, evaluator_for(task))
        self._rounds: list[Round] = []
        carry_bytes = 2 * (task.members or 1) * task.size * task.y0.element_size()
        self._checkpoints = Checkpoints[Carry](task.checkpoints or STORAGE_BYTES // carry_bytes)
        self._end: Tensor | None = None

    def forward(self, keep: bool) -> Outcome:
        """Without `keep`, autograd records the accepted steps if it is on."""

        def remember(accepted: Round, carry: Carry) -> None:
            self._rounds.append(accepted)
            self._checkpoints.offer(lambda: Carry(carry.y.detach(), carry.slope))

        with torch.set_grad_enabled(torch.is_grad_enabled() and not keep):
            outcome = integrate(self.stepper, remember if keep else None)
        self._end = _sample(outcome.ends[0]).clone()
        return outcome

    def _repeat(self, index: int, sources: Sources, carry: Carry) -> tuple[Carry, Tensor | None]:
        """Do a round again: the next carry, and the round's outputs."""
        stepper, accepted, outputs = self.stepper, self._rounds[index], None
        if accepted.has_steps:
            with stepper.evaluator.again(accepted.random):
                stepper.evaluator.used()
                start, step = stepper.repeat(accepted, sources, carry)
            if stepper.evaluator.used() != accepted.used:
                raise changed("used other tensors")
            if len(accepted.columns):
                outputs = dense_output(stepper, accepted, sources[1], start, step)
            carry = stepper.commit(accepted, carry, step)
        return stepper.take(carry, accepted.running), outputs

    def accepted_steps(self) -> Iterator[tuple[Move, Start, Step]]:
        """Take the accepted steps again, from the start."""
        stepper, sources = self.stepper, self._stand_ins([False] * len(self.task.tensors))
        carry = stepper.first_carry(self.task.y0.detach())
        for accepted in self._rounds:
            if accepted.has_steps:
                with stepper.evaluator.again(accepted.random):
                    start, step = stepper.repeat(accepted, sources, carry)
                yield accepted.move, start, step
                carry = stepper.commit(accepted, carry, step)
            carry = stepper.take(carry, accepted.running)

    def _stand_ins(self, needs: Sequence[bool]) -> list[Tensor | None]:
        """Fresh leaves, so that a tensor and something computed from it each count once."""
        return [
            x if x is None else x.detach().requires_grad_(need)
            for x, need in zip(self.task.tensors, needs, strict=True)
        ]

    def _graph(
        self, index: int, sources: Sources, carry: Carry
    ) -> tuple[list[tuple[int, Tensor]], Carry, Tensor | None]:
        """Repeat a round under autograd. Its leaves are numbered: the carry's two parts, then `task.tensors`."""
        first_node = next_node()
        carry = Carry._make(part.detach().requires_grad_() for part in carry)
        leaves = [(i, x) for i, x in enumerate((*carry, None, *sources[1:])) if x is not None and x.requires_grad]
        with torch.enable_grad():
            after, outputs = self._repeat(index, sources, carry)
        leaves += [(6 + i, x) for i, x in self.stepper.evaluator.bypassed(after, first_node)]
        return leaves, after, outputs

    def _deviation(self, found: Tensor, saved: Tensor) -> Tensor:
        eps, tolerances = torch.finfo(saved.dtype).eps, self.task.tolerances
        allowed = (64 * eps + 1e-3 * tolerances.rtol) * saved.abs().max() + 1e-3 * float(tolerances.atol.min())
        return ((_sample(found) - saved).abs() > allowed).any()

    def _check(self, deviations: list[Tensor]) -> None:
        if deviations and torch.stack(deviations).any():
            raise changed("gave other values")

    def vjp(self, cotangent: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        stepper, sources = self.stepper, self._stand_ins(needs)
        cotangent = cotangent.reshape(-1, self.task.size)
        sums: dict[int, Tensor] = {}
        saved, deviations = self._end, []
        for index, carry in self._checkpoints.reverse(lambda i, carry: self._repeat(i, sources, carry)[0]):
            leaves, after, outputs = self._graph(index, sources, carry)
            if saved is not None and not stepper.many:
                deviations.append(self._deviation(after.y, saved))
            seeds = [(part, sums.pop(i)) for i, part in enumerate(after) if i in sums]
            if outputs is not None:
                seeds.append((outputs, cotangent[stepper.index(output_places(stepper, self._rounds[index]))]))
            for i, part in _pull(seeds, leaves):
                sums[i] = sums[i] + part if i in sums else part
            saved = _sample(carry.y)
        self._check(deviations)
        if 0 in sums:
            y0 = self.task.y0
            sums[2] = (sums[0].sum(0) if stepper.many and not self.task.y0_batched else sums[0]).reshape(y0.shape)
        return [
            sums.get(2 + i, torch.zeros_like(x)) if need and x is not None else None
            for i, (x, need) in enumerate(zip(sources, needs, strict=True))
        ]

    def jvp(self, directions: Sequence[Sequence[Tensor | None]], needs: Sequence[bool]) -> list[Tensor]:
        # Each round's pullback is linear in its cotangent, and differentiating it there pushes tangents forward.
        stepper, sources = self.stepper, self._stand_ins(needs)
        tangents = [{2 + i: x for i, x in enumerate(given) if x is not None} for given in directions]
        for given in tangents:
            if 2 in given:
                given[0] = stepper.first_carry(given[2]).y
        results: list[list[Tensor]] = [[] for _ in directions]
        places, flaws = [], []
        carry = self._checkpoints.first() if self._rounds else None
        for index, accepted in enumerate(self._rounds):
            leaves, carry, outputs = self._graph(index, sources, carry or self._checkpoints.first())
            ends = [*carry, *([] if outputs is None else [outputs])]
            weights = [torch.ones_like(x, requires_grad=True) for x in ends]
            pulled = _pull(list(zip(ends, weights, strict=True)), leaves, differentiable=True)
            for given, collected in zip(tangents, results, strict=True):
                seeds = [(part, given[i].to(part)) for i, part in pulled if i in given]
                pushed = dict(_pull(seeds, list(enumerate(weights)), again=True))
                changes = [pushed.get(i, torch.zeros_like(x)) for i, x in enumerate(ends)]
                if stepper.evaluator.opaque:
                    flaws.append(_is_inconsistent([part.detach() * seed for part, seed in seeds], changes))
                given[0], given[1], *output = changes
                collected += output
            places += [] if outputs is None else [output_places(stepper, accepted)]
        if flaws and torch.stack(flaws).any():
            raise RuntimeError(
                "f uses an operation whose backward pass cannot be differentiated, such as a once_differentiable "
                'Function, so its Jacobian cannot be found column by column. Use sensitivity="adjoint" and a '
                "gradient-based optimizer."
            )
        if carry is not None and self._end is not None and not stepper.many:
            self._check([self._deviation(carry.y, self._end)])
        return [place_outputs(stepper, collected, places, 0.0) for collected in results]


def _sample(y: Tensor) -> Tensor:
    """Enough of a state to tell whether a step was repeated faithfully."""
    return y.detach()[..., :: y.shape[-1] // 1024 | 1]


def _pull(
    seeds: list[tuple[Tensor, Tensor]],
    leaves: list[tuple[int, Tensor]],
    differentiable: bool = False,
    again: bool = False,
) -> list[tuple[int, Tensor]]:
    """The gradients of the numbered leaves that the seeded tensors depend on."""
    seeds = [seed for seed in seeds if seed[0].requires_grad]
    if not seeds:
        return []
    results, cotangents = zip(*seeds, strict=True)
    found = torch.autograd.grad(
        results, [x for _, x in leaves], cotangents, differentiable or again, differentiable, allow_unused=True
    )
    return [(i, part) for (i, _), part in zip(leaves, found, strict=True) if part is not None]


def _is_inconsistent(backward: list[Tensor], forward: list[Tensor]) -> Tensor:
    """Whether the two sides of <1, J v> = <J^T 1, v> differ by more than rounding."""
    terms = torch.cat([x.reshape(-1).to(forward[0]) for x in (*backward, *(-x for x in forward))])
    return torch.gt(terms.sum().abs(), torch.finfo(terms.dtype).eps ** 0.5 * terms.abs().sum())
