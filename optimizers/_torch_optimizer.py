"""Any `torch.optim` optimizer, under odefit's rules for results, bounds and failed trials."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._first_order import LearningRate, back_off, rate_at
from ._objective import Objective, Point
from ._optimizer import Commit, Finished, Optimizer, State, Status
from ._vectors import read


class _FailedTrial(Exception):
    """Breaks out of an optimizer that evaluates the loss inside its step."""


@dataclass(frozen=True, init=False)
class TorchOptimizer(Optimizer):
    """A `torch.optim` optimizer, run as a first-order method: one call of its `step` an iteration.

    Args:
        optimizer: The class, not an instance. It is given one tensor for each of the fit's parameters.
        max_iter: The number of iterations.
        **options: Passed to the class. `lr` may also be a function of the iteration, counted from 1.

    Example:
        >>> result = odefit.fit(loss, model, TorchOptimizer(torch.optim.SGD, lr=0.1, momentum=0.9, max_iter=200))
    """

    optimizer: Callable[..., Any]
    options: dict[str, Any] = field(hash=False)

    _first_order: ClassVar[bool] = True

    def __init__(self, optimizer: Callable[..., Any], *, max_iter: int | None = None, **options: Any) -> None:
        if not callable(optimizer):
            raise TypeError(
                f"TorchOptimizer takes a class and its options, as in TorchOptimizer(torch.optim.SGD, lr=0.1), "
                f"not an instance of {type(optimizer).__name__}."
            )
        self._settle(optimizer=optimizer, options=options, max_iter=max_iter)

    @property
    def name(self) -> str:
        return f"torch:{getattr(self.optimizer, '__name__', type(self.optimizer).__name__)}"

    def init(self, objective: Objective, point: Point) -> State:
        return {"count": 0, "torch": None}

    def _run(self, objective: Objective, point: Point, state: State, commit: Commit) -> None:
        sizes = [shape.numel() for shape in objective.shapes]

        def split(flat: Tensor) -> list[Tensor]:
            return [part.view(shape) for part, shape in zip(flat.split(sizes), objective.shapes, strict=True)]

        def position() -> Tensor:
            return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])

        def set_gradients(here: Point) -> None:
            for tensor, gradient in zip(tensors, split(here.gradient.clone()), strict=True):
                tensor.grad = gradient

        calls = 0

        def closure() -> Tensor:
            nonlocal calls
            calls += 1
            here = point if calls == 1 else objective.visit(position().where(position().isfinite(), point.x))
            if here is None:
                raise _FailedTrial
            set_gradients(here)
            return here.loss

        tensors = [part.clone().requires_grad_() for part in split(point.x)]
        schedule: LearningRate | None = self.options["lr"] if callable(self.options.get("lr")) else None
        options = self.options if schedule is None else self.options | {"lr": rate_at(schedule, 1) or 1e-3}
        inner = self.optimizer(tensors, **options)
        fresh = deepcopy(inner.state_dict())
        if state["torch"] is not None:
            inner.load_state_dict(deepcopy(state["torch"]))
        while True:
            count, calls = state["count"] + 1, 0
            if schedule is not None:
                inner.param_groups[0]["lr"] = rate_at(schedule, count)
            for tensor, value in zip(tensors, split(point.x), strict=True):
                tensor.detach().copy_(value)
            set_gradients(point)  # for an optimizer that ignores its closure
            try:
                inner.step(closure)
            except _FailedTrial:
                inner.load_state_dict(deepcopy(fresh))  # it was broken off halfway through an update
            proposal = position()
            if not read(proposal.isfinite().all())[0]:
                raise Finished(Status.FAILED, f"{self.name} made a step that is not finite. Lower its learning rate.")
            if count == 1 and not calls and point.grad_norm and torch.equal(proposal, point.x):
                raise Finished(
                    Status.FAILED,
                    f"{self.name} neither called its closure nor moved the parameters. Check its step(closure).",
                )
            objective.next_batch()
            point, failures = back_off(objective, point, proposal)
            if failures > 2:
                inner.load_state_dict(deepcopy(fresh))  # its momentum would go on pushing into the region that failed
            state = {"count": count, "torch": deepcopy(inner.state_dict())}
            commit(point, state)
