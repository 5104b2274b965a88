"""The solution at the output times, from the dense output of the steps that pass them."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._ode.steps import Step, mean_slope
from .._ode.tableaus import Method
from .stepper import Indices, Round, Stepper, StepStart
from .system import moved


@cache
def _curve(method: Method) -> NDArray[np.float64]:
    return np.array([method.b, *method.dense])


def _stage_weights(stepper: Stepper, accepted: Round, outputs: Tensor, start: StepStart) -> Any:
    """A row for each output: a tensor if times need a gradient, and otherwise an array."""
    members, times, curve = accepted.plan.members, start.times, _curve(stepper.method)
    timed = isinstance(times.start, Tensor)
    if stepper.ensemble:
        members, times = members[accepted.owners], times.only(accepted.owners[:, None])
    place = stepper.time_rows(members), accepted.columns
    elapsed = (outputs if timed else stepper.host_array("outputs"))[place][:, None] - times.start
    size = times.stop - times.start + (times.stop <= times.start)
    return times.direction * elapsed * mean_slope(elapsed / size, list(torch.from_numpy(curve) if timed else curve))


def dense_output(stepper: Stepper, accepted: Round, outputs: Tensor, start: StepStart, step: Step) -> Tensor:
    """The state at the round's output times, of shape `(outputs, size)`."""
    weights, slopes = _stage_weights(stepper, accepted, outputs, start), step.stages
    if not isinstance(weights, Tensor):
        if stepper.xp.all(accepted.plan.landing) and not weights[:, -1].any() and len(slopes) > 1:
            weights, slopes = weights[:, :-1], slopes[:-1]  # spares the backward pass f at the very end
        weights = torch.from_numpy(weights)
    weights, stages = moved(weights, start.y), torch.stack(slopes, dim=-2)
    if not stepper.ensemble:
        return torch.addmm(start.y, weights, stages)
    rows = stepper.index(accepted.owners)
    return torch.add(start.y[rows], (weights[:, :, None] * stages[rows]).sum(1))


def output_places(stepper: Stepper, accepted: Round) -> Indices:
    """Where the round's outputs go among those of all members."""
    if not stepper.ensemble:
        return accepted.columns
    places: Indices = accepted.plan.members[accepted.owners] * stepper.task.outputs + accepted.columns
    return places


def place_outputs(stepper: Stepper, outputs: list[Tensor], places: list[Indices], missing: float = np.nan) -> Tensor:
    task = stepper.task
    count = (task.members or 1) * task.outputs
    if not stepper.ensemble and sum(map(len, places)) == count:
        return torch.cat(outputs).view(task.output_shape)
    ys = task.y0.new_full((count, task.size), missing)
    if outputs:
        ys = ys.index_copy(0, stepper.index(np.concatenate(places)), torch.cat(outputs))
    return ys.view(task.output_shape)
