"""What `solve` returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Stats:
    """How a solve went. For an ensemble the counts are tensors with one entry for each member.

    Attributes:
        steps: Accepted steps.
        rejected: Rejected steps.
        f_evals: Evaluations of `f` for the solution itself, without those for Jacobians and gradients.
        engine: `"native"` or `"torch"`.
        method: The method that produced `ys`; `"tsit5+stiff"` if only some members turned stiff.
        sensitivity: How gradients of this solve are computed.
    """

    steps: int | Tensor
    rejected: int | Tensor
    f_evals: int | Tensor
    engine: str
    method: str
    sensitivity: str


@dataclass(frozen=True, repr=False)
class Solution:
    """The result of `solve`.

    Attributes:
        ts: The output times, of shape `(times,)`, or `(members, times)` if they were `Batched`.
        ys: The states, of shape `(times, *state)`, or `(members, times, *state)` for an ensemble.
        ok: A bool tensor: whether the solve, or each member, reached its last time.
        message: What happened, in words.
        stats: Counts, and the choices that `solve` made.
        mask: A bool tensor shaped like the axes of `ys` before the state's. False marks a short series' padding.
    """

    ts: Tensor
    ys: Tensor
    ok: Tensor
    message: str
    stats: Stats
    mask: Tensor

    def __repr__(self) -> str:
        ys, stats = self.ys, self.stats
        steps = f"{stats.steps}" if isinstance(stats.steps, int) else f"up to {int(stats.steps.max())}"
        return (
            f"Solution(ys of shape {tuple(ys.shape)}, {ys.dtype} on {ys.device}; {steps} steps of {stats.method} "
            f"in the {stats.engine} engine. {self.message})"
        )
