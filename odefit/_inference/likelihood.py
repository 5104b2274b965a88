"""The information matrix of a negative log-likelihood, from differences of its gradient."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import FitError, SolveError
from .._fitting.display import summarize
from .._fitting.restart import Array
from ..optimizers._differences import difference
from .fitted import FittedLoss, tightened
from .identifiability import MAX_MISMATCH, Information, assemble, step_lengths

SMALL_EIGENVALUE = 1e-2  # eigenvalues of the scaled Hessian below this are measured again, along the valley's floor
MAX_NEWTON_STEPS = 8


def likelihood_information(fitted: FittedLoss) -> Information:
    loss: Callable[..., Any] | None = tightened(fitted.loss, 1e-3)  # differences magnify the solver's error
    try:
        gradient = fitted.gradient(fitted.center, loss)
    except SolveError:
        gradient, loss = fitted.gradient(fitted.center), None
    if gradient is None:
        raise FitError("The gradient is not finite at the result. Look for a root, power or log at zero in the loss.")
    columns, errors = zip(*(_column(fitted, loss, gradient, index) for index in range(len(gradient))), strict=True)
    hessian = np.array(columns)
    insensitive = ~(np.array(errors) < 0.05)
    on_bound = (fitted.center == fitted.lower) | (fitted.center == fitted.upper)
    information = _ScaledHessian(fitted, loss, gradient, hessian, insensitive, on_bound).information()
    for held in (on_bound & (hessian.diagonal() < 0), on_bound):  # a minimum on a bound need not be convex across it
        if information.saddle and (held & ~insensitive).any():
            insensitive = insensitive | held
            information = _ScaledHessian(fitted, loss, gradient, hessian, insensitive, on_bound).information()
    information.held = np.flatnonzero(insensitive & on_bound & (gradient != 0)).tolist()
    if information.held:
        names = summarize([fitted.names[index] for index in information.held])
        information.notes.append(
            f"The loss does not curve up at the bound of {names}, which the other errors take as fixed."
        )
    return information


def hessian_diagonal(fitted: FittedLoss, loss: Callable[..., Any]) -> Array:
    """Zero where it cannot be had."""
    if (gradient := fitted.gradient(fitted.center, loss)) is None:
        return np.zeros_like(fitted.center)
    return np.array([_column(fitted, loss, gradient, index)[0][index] for index in range(len(gradient))])


def _column(fitted: FittedLoss, loss: Callable[..., Any] | None, gradient: Array, index: int) -> tuple[Array, float]:
    """A column of the Hessian at the step that suits it best, and the relative error of its diagonal entry."""
    axis = np.eye(1, len(gradient), index)[0]
    best, least, failing = np.zeros_like(gradient), np.inf, np.inf
    for count, length in enumerate(step_lengths(fitted, axis, np.inf)):
        if least < fitted.eps**0.4 or (least < 1e-3 and count >= 4):
            break
        # A step that the parameter's dtype holds exactly.
        length = abs(fitted.rounded(fitted.center + length * axis)[index] - fitted.center[index])
        if not 0 < length < failing:
            continue
        found = difference(partial(fitted.gradient, loss=loss), fitted.center, length * axis, 3, fitted.allows)
        if found is None:
            failing = length
            continue
        column, multiples, slopes = found[0] / length, list(found[1]), np.array(list(found[1].values()))
        # A parabola through the same points is less exact, and shows the error. Its misfit shows the noise.
        nodes, values = np.append(multiples, 0.0), np.append(slopes[:, index], gradient[index]) - gradient[index]
        parabola = np.polyfit(nodes, values, 2)
        error = abs(parabola[1] - column[index] * length) + np.abs(np.polyval(parabola, nodes) - values).max()
        error += fitted.eps * abs(gradient[index])  # rounded slopes can lie on a line by chance
        if column[index] and (error := error / abs(column[index] * length)) < least:
            best, least = column, error
    return best, least


class _ScaledHessian:
    def __init__(
        self,
        fitted: FittedLoss,
        loss: Callable[..., Any] | None,
        gradient: Array,
        hessian: Array,
        insensitive: NDArray[np.bool_],
        on_bound: NDArray[np.bool_],
    ) -> None:
        self.fitted, self.loss, self.insensitive, self.gradient = fitted, loss, insensitive, gradient
        self.held = np.where(on_bound, gradient, 0.0)  # the bounds' share of the gradient
        self.scale = np.where(insensitive, 1.0, np.sqrt(np.abs(hessian.diagonal())))
        scaled = (hessian / self.scale / self.scale[:, None])[~insensitive][:, ~insensitive]
        self.values, vectors = np.linalg.eigh(0.5 * (scaled + scaled.T))
        self.axes = vectors.T
        self.directions = np.zeros((len(self.values), len(insensitive)))
        self.directions[:, ~insensitive] = self.axes / self.scale[~insensitive]

    def information(self) -> Information:
        values, significant = self.values.copy(), np.ones(len(self.values), dtype=bool)
        for k in np.flatnonzero(values < SMALL_EIGENVALUE)[::-1]:
            curvature = self._floor_curvature(k, significant & (values > 3 * abs(values[k])))
            significant[k], values[k] = curvature is not None, curvature or values[k]
        saddle = bool((significant & (values < 0)).any())
        significant &= values > 0
        singular_values = np.sqrt(np.abs(values))
        newton_step = -(self.directions @ (self.gradient - self.held)) / np.where(significant, singular_values, 1.0)
        # An error e of the Hessian tilts a null direction by e over the next eigenvalue, not over its root.
        blur = np.maximum(np.abs(values), self.fitted.eps**0.6) / np.min(singular_values[significant], initial=1.0)
        singular_values = np.where(significant, singular_values, blur)
        return replace(
            assemble(
                self.scale, self.insensitive, self.axes, singular_values, significant, newton_step, self.fitted.eps
            ),
            saddle=saddle,
        )

    def _floor_curvature(self, k: int, stronger: NDArray[np.bool_]) -> float | None:
        """The curvature along the floor of the valley, or None if it is not what the Hessian says.

        A hair off the floor of a curved valley that is perfectly flat, the Hessian is not singular. So the stronger
        directions are brought to their minimum before each slope is taken.
        """
        fitted, value, direction = self.fitted, self.values[k], self.directions[k]
        if abs(value) < 10 * fitted.eps:
            return None
        direction = np.where(np.abs(direction * self.scale) > 1e-3 * abs(value), direction, 0.0)
        tried = False
        for length in step_lengths(fitted, direction, 1 / np.sqrt(abs(value))):
            slope = partial(self._settled_slope, k=k, stronger=stronger, length=length)
            if (found := difference(slope, fitted.center, length * direction, 3, fitted.allows)) is None:
                continue
            tried, multiples, slopes = True, list(found[1]), np.array(list(found[1].values()))
            line = np.polyfit(multiples, slopes, 1)
            scatter = np.abs(np.polyval(line, multiples) - slopes).max()
            if abs(line[0] / length - value) + 4 * scatter / length <= MAX_MISMATCH * abs(value):
                return float(found[0] / length if scatter < 1e-4 * abs(line[0]) else value)
        return None if tried or abs(value) < fitted.eps**0.25 else float(value)

    def _settled_slope(self, point: Array, k: int, stronger: NDArray[np.bool_], length: float) -> float | None:
        previous = np.inf
        for _ in range(MAX_NEWTON_STEPS):
            gradient = self.fitted.gradient(point, self.loss)
            if gradient is None:
                return None
            slopes = self.directions @ (gradient - self.held)
            unsettled = np.abs(slopes[stronger]).max(initial=0.0)
            if unsettled > 1e3 * previous:
                return None
            if unsettled <= 1e-3 * abs(self.values[k]) * length or unsettled > 0.5 * previous:
                break
            newton = (slopes[stronger] / self.values[stronger]) @ self.directions[stronger]
            point, previous = np.clip(point - newton, self.fitted.lower, self.fitted.upper), float(unsettled)
        return float(slopes[k])
