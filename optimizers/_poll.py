"""Decide from values alone whether a point is a minimum, for methods that use no gradient."""

from itertools import combinations

import torch
from torch import Tensor

from ._objective import Objective, Point
from ._optimizer import Finished, Status
from ._trail import Trail, rounding, scales
from ._vectors import largest

FARTHEST = 100.0  # the longest step that the model is trusted with, in probe lengths


def poll(objective: Objective, point: Point, trail: Trail) -> Point:
    """A point that is lower than `point` and not right beside it. Raises `Finished` with the verdict if there is none.

    In a narrow valley the loss rises along every parameter however far off the minimum is. So pairs of parameters are
    tried too, and then the step to the minimum of the quadratic that all these values determine.
    """
    length = 1e-4 if objective.eps < 1e-10 else 3e-3
    reach, precise = scales(trail, point.x).unbind()
    neighbours = _Neighbours(objective, point, length * torch.maximum(precise, 1e-2 * reach))
    if (lower := neighbours.search()) is not None:
        return lower
    if neighbours.blocked:
        raise Finished(Status.STALLED, f"The best point lies at the edge of a region where {objective.failure}.")
    if not neighbours.rose:
        raise Finished(Status.STALLED, "The loss is flat around the best point. Start nearer the data.")
    raise Finished(
        Status.CONVERGED,
        f"Changing the parameters by {length:.0e} of their size, singly, in pairs or along a valley, does not lower "
        "the loss.",
    )


class _Neighbours:
    """Trials around a point. Steps are host tensors in units of `lengths`."""

    def __init__(self, objective: Objective, point: Point, lengths: Tensor) -> None:
        self.objective, self.point, self.lengths = objective, point, lengths
        self.margin = 4 * rounding(objective, point.value)
        self.lower: Point | None = None
        self.rose = self.blocked = False

    def search(self) -> Point | None:
        x, box = self.point.x, self.objective.box
        axes = torch.eye(len(x), dtype=torch.float64, device="cpu")
        up, down = (axes.new_tensor([self._rise(sign * axis) for axis in axes]) for sign in (1, -1))
        if self.blocked:
            return self.lower
        room = torch.full_like(x, torch.inf) if box is None else torch.minimum(x - box.lower, box.upper - x)
        inside = (room >= self.lengths).cpu()
        if not inside.any():
            return self.lower
        axes, up, down = axes[inside], up[inside], down[inside]
        slopes, hessian = 0.5 * (up - down), torch.diag(up + down)
        for one, other in combinations(range(len(axes)), 2):
            # Both ways, since the third derivative would drown a valley's slight curvature.
            both = self._rise(axes[one] + axes[other]) + self._rise(-axes[one] - axes[other])
            hessian[one, other] = hessian[other, one] = 0.5 * (both - hessian[one, one] - hessian[other, other])
        if not self.blocked and self.rose:
            self._follow_model(axes, slopes, hessian)
        return self.lower

    def _follow_model(self, axes: Tensor, slopes: Tensor, hessian: Tensor) -> None:
        weights = hessian.diagonal().abs().clamp(min=self.margin).rsqrt()
        values, vectors = torch.linalg.eigh((weights[:, None] * hessian * weights).nan_to_num().clamp(-1e3, 1e3))
        ways = axes.T @ (weights[:, None] * vectors)
        newton = -ways.mv(vectors.T.mv(weights * slopes) / values.abs().clamp(min=1e-12))
        steps = [newton / (largest(newton) / FARTHEST).clamp(min=1)]
        if values[0] < 0:  # a saddle
            steps += [sign * FARTHEST * ways[:, 0] / largest(ways[:, 0]) for sign in (1, -1)]
        for step in steps:
            while largest(step) >= 1:
                # A long step may well fail, which says nothing against this point.
                fell, self.blocked = self._rise(step) < -self.margin, False
                if fell:
                    return
                step = step / 4

    def _rise(self, step: Tensor) -> float:
        """The change of the loss over `step`, or zero if the trial failed."""
        objective, x = self.objective, self.point.x
        trial = objective.visit(objective.clip(x + self.lengths * step.to(x.dtype).to(x.device)), "value")
        if trial is None:
            self.blocked = True
            return 0.0
        self.rose |= trial.value > self.point.value
        if trial.value < (self.point.value - self.margin if self.lower is None else self.lower.value):
            self.lower = trial
        return trial.value - self.point.value
