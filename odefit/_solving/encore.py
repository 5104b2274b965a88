"""Skips the checks and choices of a small solve that repeats an earlier one with new values, as a fit's solves do."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._ode.controller import Limits
from .._ode.task import Task, Tolerances
from .._tracing.field import remember
from .._tracing.model import TracedModel
from .._tracing.script import Script
from .options import Options
from .request import Prepared, Request
from .running import Plan
from .state import Placement, Start, check_finite, code_of, convert, model_of
from .time_grid import TimeGrid, remembered_time_grid


class _Encore(NamedTuple):
    """What a solve's preparation found that no value has a part in."""

    script: Script
    place: Placement
    grid: TimeGrid
    tolerances: Tolerances
    limits: Limits
    differentiated: bool
    plan: Plan
    doubts: list[str]
    derived: dict[Hashable, Any]


_encores: dict[Hashable, _Encore] = {}


def _kind(value: Any) -> Any:
    """All about `y0` or a parameter but its values, or None if that is not quick to tell."""
    kind = type(value)
    if kind is Tensor or kind is torch.nn.Parameter:
        return value.shape, value.dtype, value.requires_grad, value.device
    if kind is list:
        return (len(value), *set(map(type, value))) if {float, int}.issuperset(map(type, value)) else None
    if kind is np.ndarray:
        return value.shape, value.dtype
    return kind if kind in (float, int, np.float64) else None


def key_of(request: Request, options: Options) -> Hashable:
    """Equal for requests that differ only in the values of `y0` and `params`. None for one with events or members."""
    f, y0, ts, t0, leaves, build, breakpoints, doses = request
    kinds = [_kind(y0)]
    for _, value in leaves:
        kinds.append(_kind(value))
    if doses or type(breakpoints) is not tuple or breakpoints or None in kinds:
        return None
    grid = remembered_time_grid(ts, t0)
    return grid and (code_of(f), options, grid, torch.is_grad_enabled(), build is None, *kinds)


def keep(key: Hashable, prepared: Prepared) -> None:
    start, grid, task, plan, doubts = prepared
    if (
        key is not None
        and start.script is not None
        and task.schedule is grid.plain_schedule
        and plan.engine == "native"
    ):
        place = Placement(task.y0.dtype, task.y0.device)
        found = task.tolerances, task.limits, task.differentiated
        remember(_encores, key, _Encore(start.script, place, grid, *found, plan, doubts, task.derived))


def repeat(key: Hashable, request: Request, options: Options) -> Prepared | None:
    """The request, prepared, if one with its key was kept and f still does the same."""
    encore = _encores.get(key)
    if encore is None:
        return None
    script, place, grid, tolerances, limits, differentiated, plan, doubts, derived = encore
    y0, leaves = convert(request.y0, "y0", place), []
    check_finite(y0)
    for name, value in request.leaves:
        leaves.append((convert(value, name, place), False))
    field = script.follow(model_of(request.f, request.build), leaves)
    if field is None:
        return None
    task = Task(
        TracedModel(field), y0, False, grid.plain_schedule, None, options.method, tolerances, limits,
        options.checkpoints, differentiated, derived,
    )  # fmt: skip
    return Prepared(Start(field, y0, leaves, script), grid, task, plan, doubts)
