"""Runs a task with the chosen engine and sensitivity."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from .._eager.run import EagerRun
from .._native.run import NativeRun
from .._ode.controller import Status
from .._ode.tableaus import RODAS5P
from .._ode.task import COUNTS, Derivatives, Outcome, Run, Task
from .._sensitivities import continuous, forward
from .._sensitivities.attach import attach


class Plan(NamedTuple):
    engine: str
    sensitivity: str


def run(task: Task, plan: Plan) -> tuple[Outcome, str]:
    """Solve, and attach the gradient. Also returns the name of the method that finished."""
    outcome = _run_once(task, plan)
    if outcome.complete or not (stiff := outcome.having(Status.STIFF)):
        return outcome, task.method.name
    # Starting again wastes few steps, since stiffness shows early, and leaves one method in each gradient.
    limits = task.limits._replace(stiff_steps=math.inf)
    outcome = _redo(replace(task, method=RODAS5P, limits=limits), plan, outcome, stiff)
    # The stiff method's stages can leave f's domain where the explicit method's do not.
    retreats = [] if outcome.complete else sorted(set(stiff).intersection(outcome.having(Status.NOT_FINITE)))
    if retreats:
        outcome = _redo(replace(task, limits=limits), plan, outcome, retreats)
    count = len(stiff) - len(retreats)
    return outcome, "+".join([task.method.name] * (count < len(outcome.report)) + [RODAS5P.name] * (count > 0))


def _redo(task: Task, plan: Plan, first: Outcome, chosen: list[int]) -> Outcome:
    """Replace some members' outcomes by new ones. Their counts add up."""
    if len(chosen) == len(first.report):
        second = _run_once(task, plan)
        second.report[:, COUNTS] += first.report[:, COUNTS]
        return second
    members, report = torch.tensor(chosen, device="cpu"), first.report.copy()
    second = _run_once(task.select(members), plan)
    report[chosen] = second.report
    report[chosen, COUNTS] += first.report[chosen, COUNTS]
    members = members.to(task.y0.device)
    ends = torch.as_tensor(first.ends, device=task.y0.device).index_copy(
        0, members, torch.as_tensor(second.ends, device=task.y0.device)
    )
    return Outcome(first.ys.index_copy(0, members, second.ys), report, ends, bool((report[:, 0] == Status.DONE).all()))


def _run_once(task: Task, plan: Plan) -> Outcome:
    # An f without a trace may meet a tensor with a gradient in a branch that it takes later.
    possible = task.differentiated or (task.model.opaque and torch.is_grad_enabled())
    discrete = plan.sensitivity in ("adjoint", "forward", "backprop")
    if plan.sensitivity == "forward" and task.differentiated:
        forward.check_size(task)
    elif not discrete and task.differentiated:
        continuous.check_inputs(task, plan.sensitivity)
    engine: Run = NativeRun(task) if plan.engine == "native" else EagerRun(task)
    if not possible or plan.sensitivity == "backprop":
        return engine.forward(keep=False)
    if discrete:
        outcome = engine.forward(keep=True)
    else:
        with torch.no_grad():
            outcome = engine.forward(keep=plan.sensitivity == "interpolating")
    superseded = not outcome.complete and len(outcome.having(Status.STIFF)) == len(outcome.report)
    if superseded or not (task.differentiated or task.needs_gradient):
        return outcome
    derivatives: Derivatives = engine
    if plan.sensitivity != "adjoint":
        with torch.no_grad():
            backsolve = plan.sensitivity == "backsolve"
            derivatives = forward.Jacobian(engine) if discrete else continuous.Adjoint(engine, outcome, backsolve)
    return Outcome(attach(derivatives, outcome.ys, task.tensors), outcome.report, outcome.ends, outcome.complete)
