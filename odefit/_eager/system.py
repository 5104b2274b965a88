"""The field and the linear algebra that the methods need, in torch.

Scalars such as `t` and `h` are Python floats where they can be. For an ensemble, or when times need gradients, they are
float64 tensors on the CPU, of shape `(members, 1)` or `()`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._inputs import tensors_in
from .._task import EARLIEST, LATEST
from .._tracing.trace import STATE, TIME
from .evaluation import Evaluator, Slope


def moved(scalar: Any, like: Tensor) -> Any:
    """A scalar in the state's dtype and on its device."""
    return scalar.to(like.dtype).to(like.device) if isinstance(scalar, Tensor) else scalar


def _clamped(t: Tensor, earliest: Any, latest: Any) -> Tensor:
    """Moves a time by a few ulps at most, so its derivative stays one."""
    if not t.requires_grad:
        return t.clamp(earliest, latest)
    return t.detach().clamp(earliest, latest) + (t - t.detach())


class System:
    """`ends` are the earliest and the latest time of the solve. See `Evaluator.bind` for the other arguments."""

    def __init__(
        self,
        evaluator: Evaluator,
        inputs: Sequence[Tensor],
        batched: Sequence[bool],
        row: Tensor | None,
        ends: tuple[Any, Any] = (-math.inf, math.inf),
    ) -> None:
        self.evaluator, self.inputs, self.row, self.ends = evaluator, inputs, row, ends
        f, self._uses_time = evaluator.bind(inputs, batched, row)
        rates = row[..., -evaluator.task.size :] if row is not None and evaluator.task.infused else None
        self._slope: Slope = f if rates is None else lambda t, y: f(t, y) + rates

    def __call__(self, t: Any, y: Tensor) -> Tensor:
        return self._slope(self._time(t, y) if self._uses_time else None, y)

    def _time(self, t: Any, y: Tensor) -> Tensor:
        if isinstance(t, Tensor):
            time: Tensor = moved(_clamped(t, *self.ends), y)
        else:
            time = torch.scalar_tensor(min(max(t, self.ends[0]), self.ends[1]), dtype=y.dtype, device=y.device)
        return time if self._segment is None else _clamped(time, *self._segment)

    @cached_property
    def _segment(self) -> tuple[Tensor, Tensor] | None:
        """The times between which f is evaluated, so that each side of a knot sees its own side of f."""
        if self.row is None:
            return None
        row = self.row.detach() if self.row.ndim == 1 else self.row.detach()[:, None]
        return row[..., EARLIEST], row[..., LATEST]

    def blend(self, weights: Sequence[float], vectors: Sequence[Tensor], scale: Any = None) -> Tensor:
        factor = scale if isinstance(scale, float) else 1.0
        (weight, vector), *rest = [(w * factor, v) for w, v in zip(weights, vectors, strict=True) if w]
        total = vector * weight
        for weight, vector in rest:
            total = total.add_(vector, alpha=weight)
        return total * moved(scale, total) if isinstance(scale, Tensor) else total

    def linearise(self, t: Any, y: Tensor, shift: Any) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        time, unseen = self._time(t, y), self.evaluator.unseen
        if unseen & STATE or torch.is_inference_mode_enabled():
            slope, jacobian, by_time = self._slope(time, y), self._jacobian_by_differences(time, y), None
        else:
            slope, jacobian, by_time = self._derivatives(time, y)
        if by_time is None or unseen & TIME:
            # Second order and one-sided, so that it stays inside the step.
            gap = torch.finfo(y.dtype).eps ** (1 / 3) * (shift.detach() if isinstance(shift, Tensor) else shift) * 50
            gap = torch.as_tensor(gap, device="cpu").where(torch.as_tensor(gap, device="cpu") != 0, 1e-8).double()
            by_time = (4 * self(t + gap, y) - self(t + 2 * gap, y) - 3 * slope) / moved(2 * gap, y)
        scale = moved(shift, y)[..., None] if isinstance(shift, Tensor) else shift
        # Where f is finite but its slope is not, at a zero concentration, the slope counts as zero.
        jacobian, by_time = (x.nan_to_num(0.0, 0.0, 0.0) for x in (jacobian, by_time))
        identity = torch.eye(y.shape[-1], dtype=y.dtype, device=y.device)
        factors, pivots, _ = torch.linalg.lu_factor_ex(identity - scale * jacobian)
        return slope, by_time, lambda right: torch.linalg.lu_solve(factors, pivots, right[..., None])[..., 0]

    def _derivatives(self, time: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tracked = torch.is_grad_enabled() and any(
            x.requires_grad for x in tensors_in([y, time, self.row, *self.inputs])
        )
        size = y.shape[-1]
        with torch.enable_grad():
            point = [x.clone() if tracked and x.requires_grad else x.detach().requires_grad_() for x in (y, time)]
            slope = self._slope(point[1], point[0]) + 0 * point[0] + 0 * point[1]  # ties in what f does not use
            units = (
                torch.eye(size, dtype=y.dtype, device=y.device)
                .view(size, *[1] * (y.ndim - 1), size)
                .expand(size, *y.shape)
            )
            if size > 3 and not self.evaluator.opaque and y.device.type in ("cpu", "cuda"):
                rows = torch.autograd.grad(slope, point, units, True, tracked, is_grads_batched=True)
            else:
                each = [torch.autograd.grad(slope, point, unit, True, tracked) for unit in units]
                rows = tuple(torch.stack(parts) for parts in zip(*each, strict=True))
        return slope if tracked else slope.detach(), rows[0].movedim(0, -2), rows[1].movedim(0, -1).reshape(y.shape)

    def _jacobian_by_differences(self, time: Tensor, y: Tensor) -> Tensor:
        floor = moved(torch.from_numpy(self.evaluator.task.tolerances.floor), y)
        gaps = torch.finfo(y.dtype).eps ** (1 / 3) * (y.detach().abs() + floor) * torch.where(y < 0, -1, 1)
        slope, columns = self._slope(time, y), []
        for j, unit in enumerate(torch.eye(y.shape[-1], dtype=y.dtype, device=y.device)):
            near, far = (self._slope(time, y + multiple * gaps * unit) for multiple in (1, 2))  # away from zero
            columns.append((4 * near - far - 3 * slope) / (2 * gaps[..., j, None]))
        return torch.stack(columns, dim=-1)
