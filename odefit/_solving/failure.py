"""Explains why a member stopped early."""

from typing import NamedTuple

import numpy as np
import torch

from .._eager.stepper import Stepper, StepPlan
from .._eager.system import moved
from .._errors import SolveError
from .._ode.controller import Progress, Status
from .._ode.gradient_control import pattern
from .._ode.task import Outcome, Task
from .time_grid import Array


class _Scene(NamedTuple):
    """Where a member stopped."""

    first: Array  # its state at t0
    y: Array
    slope: Array
    eigenvalue: float  # the size of the largest one of the Jacobian


def _revisit(task: Task, outcome: Outcome, member: int, at: Progress) -> _Scene:
    stepper, time = Stepper(task, task.evaluator()), np.array([at.time])
    plan = StepPlan(np.array([member]), time, time, np.array([int(at.segment)]), np.array([at.entering > 0]), time < 0)
    with torch.no_grad(), stepper.evaluator.again():
        end = torch.as_tensor(outcome.ends[member], device=task.y0.device)
        system, t, _, y, (direction, *_) = stepper.start(plan, task.tensors, end[None] if stepper.ensemble else end)
        slope, eigenvalue = system(t, y), y.new_zeros(())
        scale = torch.finfo(y.dtype).eps ** 0.5 * (y.abs() + moved(torch.from_numpy(task.tolerances.floor), y))
        change, growths = moved(torch.from_numpy(pattern(task.size)), y), []
        for _ in range(8 * (at.status == Status.MAX_STEPS)):  # power iteration; a pair of rounds suits oscillators too
            change = (system(t, y + scale * change) - slope) / scale
            growths.append(change.abs().max())
            change, eigenvalue = change / growths[-1], torch.stack(growths[-2:]).sqrt().prod()
        parts = task.y0[member] if task.y0_batched else task.y0, y, slope, eigenvalue
        first, last, rate, largest = (x.detach().cpu().double().numpy().ravel() for x in parts)
    return _Scene(first, last, direction * rate, largest.item())


def _name(task: Task, component: int) -> str:
    return f"y{[int(i) for i in np.unravel_index(component, task.model.shape)] or ''}"


def explain(task: Task, outcome: Outcome, member: int) -> SolveError:
    at = Progress._make(float(column[member]) for column in outcome.progress)
    origin, direction = (x[member % len(x)].item() for x in (task.schedule.origin, task.schedule.direction))
    time = origin + direction * at.time
    with np.errstate(all="ignore"):
        reason, text = _diagnose(task, at, _revisit(task, outcome, member, at), f"t={time:.9g}")
    return SolveError(text, reason, time)


def _diagnose(task: Task, at: Progress, scene: _Scene, when: str) -> tuple[str, str]:
    method, limits, (first, y, slope, eigenvalue) = task.method, task.limits, scene
    if at.status == Status.MAX_STEPS:
        text = f"The solve used up its max_steps={limits.max_steps:.0f} steps at {when}. "
        if at.fruitless > 1e-3:
            return "max_steps", text + "f keeps returning NaN just ahead. " + _domain_hint(task, first, y)
        if not method.implicit and max(at.stiffness, at.step_size * eigenvalue) > limits.stiff_level:
            return (
                "max_steps",
                text + f'The problem looks stiff, so {method.name} needs tiny steps: use method="stiff".',
            )
        if at.step_size >= limits.max_dt:
            return "max_steps", text + f"max_dt={limits.max_dt:g} needs more. Raise one of the two."
        return "max_steps", text + "Raise max_steps, loosen rtol and atol, or check f for rapid switching."

    # A solution that blows up grows on a time scale far below the time already passed, or leaves the dtype's range.
    pace = np.where((np.abs(y) > np.abs(first)) & (y * slope > 0), np.abs(slope / y), 0.0)
    huge = np.abs(y).max() > torch.finfo(task.y0.dtype).max ** 0.4
    if at.time > 0 and (huge or pace.max() > (1e4 / at.time if method.adaptive else 1 / limits.dt)):
        worst = int(np.abs(y).argmax() if huge else pace.argmax())
        other = "" if method.adaptive else f", or dt={limits.dt:g} is too large for {method.name} to be stable"
        return "blow_up", (
            f"The solution blows up at {when}: {_name(task, worst)} has reached {y[worst]:.3g}{other}. "
            "Check the model's signs and parameters, or end ts before that time."
            + (
                " If it cannot truly be negative, lower atol."
                if y[worst] < 0 <= first[worst] and method.adaptive
                else ""
            )
        )
    if at.status == Status.NOT_FINITE:
        bad = np.flatnonzero(~np.isfinite(slope))
        found = (
            f"{'NaN' if np.isnan(slope[bad[0]]) else 'infinity'} for {_name(task, bad[0])} at"
            if len(bad)
            else "NaN or infinity just after"
        )
        start = ", the very start" if at.time == 0 else ""
        return "not_finite", f"f returned {found} {when}{start}. {_domain_hint(task, first, y)}"
    fastest = int(np.nan_to_num(np.abs(slope)).argmax())
    return "step_underflow", (
        f"The step size fell below the resolution of time at {when}, where {_name(task, fastest)} is {y[fastest]:.3g} "
        f"and its derivative {slope[fastest]:.3g}. f is singular there, changes too fast for so late a time, or "
        "jumps: if it does so at a known time, list that in breakpoints."
    )


def _domain_hint(task: Task, first: Array, y: Array) -> str:
    vanished = np.abs(y) <= 1e-6 * np.abs(first) + 100 * task.tolerances.atol
    vanished |= (y < 0) & (first >= 0)
    if task.model.has_roots() and vanished.any():
        component = int((vanished * (1 + np.abs(first))).argmax())
        return (
            f"{_name(task, component)} has reached zero ({y[component]:.3g}), and f takes a root, a fractional power "
            "or a logarithm, which is NaN below zero. Clamp its argument, as in y.clamp(min=0) ** 0.5."
        )
    return "Check the parameters for NaN, and f for a division by zero or a root or logarithm below zero."
