"""Chooses the engine, the sensitivity and the method, and runs a task with them."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._eager.bundles import bundle_length
from .._eager.run import EagerRun
from .._errors import warn
from .._inputs import tensors_in
from .._native import program
from .._native.run import NativeRun
from .._ode.controller import Status
from .._ode.tableaus import RODAS5P
from .._sensitivities import continuous, forward
from .._sensitivities.attach import attach
from .._task import COUNTS, Derivatives, Outcome, Run, Task
from .._tracing.field import Field
from .._tracing.operations import describe
from .._tracing.trace import MAX_TRACES, Trace
from .options import Options

# An f of a batch with one of these is a deep network, which is at home in the torch engine and gets no warning.
_NETWORK_LAYERS = ("conv", "batch_norm", "group_norm", "instance_norm", "layer_norm")
# Arithmetic operations for each torch call of f, up to which compiled code is the faster (benchmarks/crossovers.py).
_NATIVE_WORK_PER_CALL = 150_000
_MOST_COPIED = 2**16  # elements of a constant


_REMEDIES: dict[str | tuple[str, ...], str] = {
    ("a read", "torch."): (
        "Keep values as tensors: use torch.where in place of `if`, torch's functions in place of math's or NumPy's, "
        "and a list or torch.stack in place of torch.tensor. Switches hidden in Python numbers are not found."
    ),
    ("autograd", "set_grad"): "If that derivative has a formula, write it out.",
    "a sparse": "If it is small, convert it with .to_dense().",
    "sample": "A Signal compiles when its argument is t, shifted or scaled.",
    "": "Write that line with arithmetic, indexing and elementary functions.",
}


class Plan(NamedTuple):
    engine: str
    sensitivity: str


def choose(task: Task, options: Options) -> Plan:
    field, device = task.field, task.y0.device
    if field.trace is not None and device.type == "cpu" and (plan := _native_plan(field.trace, options)):
        return plan
    if options.engine != "torch" and options.sensitivity != "backprop":
        _report_obstacle(field, device, options.engine == "native")
    if options.sensitivity != "auto":
        return Plan("torch", options.sensitivity)
    return Plan("torch", "adjoint" if options.checkpoints is not None or bundle_length(task) else "backprop")


def _affordable(calls: int, demanded: bool) -> float:
    return math.inf if demanded else _NATIVE_WORK_PER_CALL * (calls + 4)


@lru_cache(maxsize=MAX_TRACES)
def _native_plan(trace: Trace, options: Options) -> Plan | None:
    if options.engine == "torch" or options.sensitivity == "backprop" or program.beyond_reach(trace):
        return None
    affordable = _affordable(len(trace.calls), options.engine == "native")
    if program.measure(trace).elements > affordable:
        return None
    lowered, _, work = program.analyse(trace)
    sensitivity = "adjoint" if options.sensitivity == "auto" else options.sensitivity
    return Plan("native", sensitivity) if lowered and work <= affordable else None


def _report_obstacle(field: Field, device: torch.device, demanded: bool) -> None:
    """Raise if the native engine was demanded. Otherwise warn, if a rewritten f would be much faster."""
    trace, site = field.trace, field.obstacle
    reason = f"the state is on {device}, and it compiles for the CPU" if device.type != "cpu" else None
    if reason := reason or (program.beyond_reach(trace) if trace else None):
        if demanded:
            raise ValueError(f'engine="native" cannot take this problem: {reason}. Use engine="torch" or "auto".')
        return
    elements = program.measure(trace).elements if trace else sum(x.numel() for x in tensors_in(field.recorder.values))
    if elements > _affordable(len(field.recorder.calls), demanded):
        return  # torch's own kernels are faster, so nothing is lost
    if trace and not (analysis := program.analyse(trace)).lowered:
        site = field.site(analysis.unsupported)
    if site is None:
        return
    remedy = next(remedy for start, remedy in _REMEDIES.items() if site.what.startswith(start))
    if demanded:
        raise ValueError(f'engine="native" cannot compile f, which uses {site}. {remedy} Or use engine="torch".')
    if len(field.shape) < 2 or not any(
        describe(call[0]).name.startswith(_NETWORK_LAYERS) for call in field.recorder.calls
    ):
        warn(
            f"f uses {site}, which cannot be compiled, so this solve runs in the much slower torch engine. {remedy} "
            'Or pass engine="torch" to silence this.'
        )


def run(task: Task, plan: Plan) -> tuple[Outcome, str]:
    """Solve, and attach the gradient. Also returns the name of the method that finished."""
    if task.differentiated and task.field.trace is not None and plan.sensitivity != "backprop":
        _copy_constants(task.field.inputs)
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


def _copy_constants(inputs: list[Tensor]) -> None:
    """A buffer may be refilled before the backward pass reads it, and through NumPy autograd would not even notice."""
    for i, x in enumerate(inputs):
        if not x.requires_grad and x.numel() <= _MOST_COPIED:
            inputs[i] = x.clone()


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
    possible = task.differentiated or (task.field.trace is None and torch.is_grad_enabled())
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
