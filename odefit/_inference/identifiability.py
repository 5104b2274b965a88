"""What the data say about each direction in parameter space, and the probes that test it.

No threshold on the condition number can tell a weakly determined direction from one that only rounding or the
solver's error has lifted above zero. So a weak direction counts only if the loss really changes along it as the
derivatives say.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .fitted import Array, Fitted

AGREEMENT = 0.25  # how far a probe may miss what the derivatives predict, as a share of that
_SHARES = (1e-4, 1e-2, 1e-3, 1e-5, 1e-6, 1e-1, 1e-8, 1e-10)
_COARSE_SHARES = (1e-2, 1e-3, 1e-1, 3e-2, 3e-3, 1e-4, 1e-5)


@dataclass
class Spectrum:
    """The inverse of the information matrix, where it has one.

    Attributes:
        spread: `(n, rank)`. Its product with its transpose is the covariance for noise of unit variance.
        blind: `(n, k)`. Directions along which the loss does not change.
        doubt: For each of those, the error of the scaled Jacobian along it.
        idle: Which parameters have no effect of their own that can be measured.
        scale: The effect on the loss of a unit of each parameter.
        pull: How far the minimum lies from the result along each column of `spread`.
        held: The idle parameters that a bound holds against a slope. They lack a curvature, not an effect.
        saddle: Whether the loss curves down along some direction.
    """

    spread: Array
    blind: Array
    doubt: Array
    idle: NDArray[np.bool_]
    scale: Array
    pull: Array
    held: list[int] = field(default_factory=list)
    saddle: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return int(self.spread.shape[1])

    @property
    def ineffective(self) -> list[int]:
        return [index for index in np.flatnonzero(self.idle).tolist() if index not in self.held]

    def undetermined(self, slopes: Array) -> NDArray[np.bool_]:
        """`(k, directions)`: which blind directions move each quantity that has these derivatives `(k, n)`.

        An error e in the Jacobian tilts a blind direction by up to e times the quantity's own spread.
        """
        size = np.linalg.norm(slopes / self.scale, axis=1, keepdims=True)
        tilt = 30 * self.doubt * np.linalg.norm(slopes @ self.spread, axis=1, keepdims=True)
        margin = np.minimum(tilt + self.doubt * size, 0.3 * size / len(self.scale))
        moved: NDArray[np.bool_] = np.abs(slopes @ self.blind) > margin
        return moved

    def groups(self) -> list[list[int]]:
        """The undetermined parameters, in sets that trade off against each other."""
        from scipy.sparse.csgraph import connected_components

        involved = np.flatnonzero(self.undetermined(np.diag(self.scale)).any(1) & ~self.idle)
        axes = self.blind[involved] * self.scale[involved, None]
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        count, labels = connected_components(np.abs(axes @ axes.T) > 1e-3) if len(involved) else (0, involved)
        return [involved[labels == label].tolist() for label in range(count)]


def assemble(
    scale: Array,
    idle: NDArray[np.bool_],
    axes: Array,
    strengths: Array,
    real: NDArray[np.bool_],
    pull: Array,
    eps: float,
) -> Spectrum:
    """From orthonormal `axes` (rows) over the scaled parameters that are not idle, and the singular value of each."""
    full = np.zeros((len(scale), len(axes)))
    full[~idle] = axes.T / scale[~idle, None]
    doubt = np.maximum(strengths[~real], 10 * eps)
    return Spectrum(full[:, real] / strengths[real], full[:, ~real], doubt, idle, scale, pull[real])


def probe_lengths(fitted: Fitted, direction: Array, reference: float) -> Iterator[float]:
    """Multiples of `direction` to probe at, the likeliest first.

    They are shares of the parameters' sizes. As a value near zero says nothing of its size, shares of `reference`
    follow.
    """
    shares = _SHARES if fitted.eps < 1e-10 else _COARSE_SHARES
    moving = direction != 0
    own = float(np.min(np.abs(fitted.center[moving] / direction[moving])))
    if own > 0:
        yield from (share * own for share in shares)
    for size in (reference, 1 / np.abs(direction).max()):
        if 10 * own < size < np.inf:
            yield from (share * size for share in shares if share * size > 0.1 * own)


def stencil(fitted: Fitted, step: Array) -> tuple[tuple[int, float], ...] | None:
    """Multiples of `step` and their weights in a derivative, on one side if a bound is in the way."""
    for points in (
        ((1, 2 / 3), (-1, -2 / 3), (2, -1 / 12), (-2, 1 / 12)),
        ((0, -11 / 6), (1, 3.0), (2, -3 / 2), (3, 1 / 3)),
        ((0, 11 / 6), (-1, -3.0), (-2, 3 / 2), (-3, -1 / 3)),
    ):
        if all(fitted.allows(fitted.center + multiple * step) for multiple, _ in points):
            return points
    return None
