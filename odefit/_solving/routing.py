"""Chooses the engine, the sensitivity and the method, and runs a task with them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from .._eager.run import EagerRun
from .._errors import warn
from .._methods.control import Limits, Progress, Status
from .._methods.tableaus import RODAS5P
from .._native import program
from .._native.run import NativeRun
from .._recording.operations import describe
from .._sensitivities import continuous, forward
from .._sensitivities.attach import attach
from .._task import Derivatives, Outcome, Run, Task, Tolerances
from .clock import Timeline
from .options import Options

MOST_STIFF_COMPONENTS = 4000  # the dense Jacobian and its factors then take 256 MB
_MOST_FIXED_STEPS = 1e9
# An f with one of these is a deep network, which is at home in the torch engine and gets no warning.
_NETWORK_LAYERS = ("conv", "batch_norm", "group_norm", "instance_norm", "layer_norm")
# Arithmetic operations for each torch call of f, up to which compiled code is the faster (benchmarks/crossovers.py).
_NATIVE_WORK_PER_CALL = 150_000


class Plan(NamedTuple):
    engine: str
    sensitivity: str


def make_limits(options: Options, timeline: Timeline, tolerances: Tolerances, dtype: torch.dtype, size: int) -> Limits:
    method, slack = options.method, 0.0
    if method.implicit and size > MOST_STIFF_COMPONENTS:
        raise ValueError(
            f'method="stiff" factors a dense Jacobian, and takes at most {MOST_STIFF_COMPONENTS} components; y0 has '
            f"{size}. If they are independent systems, wrap y0 in Batched. Otherwise use a coarser model."
        )
    if not method.adaptive:
        if (count := timeline.horizon.max() / options.dt) > _MOST_FIXED_STEPS:
            raise ValueError(
                f"dt={options.dt:g} would take {count:.3g} steps, and the limit is {_MOST_FIXED_STEPS:.0e}. "
                "Use a larger dt."
            )
        slack = min(timeline.resolution + 1e-9 * options.dt, 0.1 * options.dt)
    # Accuracy alone keeps h times the eigenvalue near 4 rtol^(1/order); Tsit5's stability ends at 3.5.
    level = min(max(24 * tolerances.rtol ** (1 / method.order), 1.0), 2.6 if method.order == 5 else 1.8)
    # The stiff method takes a few hundred steps, each dearer as the Jacobian grows.
    worthwhile = 300 * (1 + size / 10 + size**2 / 2000)
    switching = worthwhile if options.switches and size <= MOST_STIFF_COMPONENTS else math.inf
    resolution = 64 * torch.finfo(dtype).eps
    return Limits(options.dt, options.max_dt, options.max_steps, slack, resolution, level, switching)


def choose(task: Task, options: Options) -> Plan:
    native = options.engine != "torch" and options.sensitivity != "backprop" and _can_compile(task, options)
    sensitivity = options.sensitivity
    if sensitivity == "auto":
        sensitivity = "adjoint" if native or task.checkpoints is not None else "backprop"
    return Plan("native" if native else "torch", sensitivity)


def _can_compile(task: Task, options: Options) -> bool:
    demanded, field = options.engine == "native", task.field
    if reason := program.beyond_reach(task):
        if demanded:
            raise ValueError(f'engine="native" cannot take this problem: {reason}. Use engine="torch" or "auto".')
        return False
    affordable = _NATIVE_WORK_PER_CALL * (len(field.recorder.calls) + 4)
    if not demanded and program.least_work(field) > affordable:
        return False  # torch's own kernels are faster, so nothing is lost
    site = program.obstacle(task)
    if site is None:
        return demanded or (field.tape is not None and program.analyse(field.tape).work <= affordable)
    remedy = (
        "Keep values as tensors: use torch.where in place of `if`, torch's functions in place of math's or NumPy's, "
        "and a list or torch.stack in place of torch.tensor."
        if site.what.startswith(("a read", "torch."))
        else "Write that line with arithmetic, indexing and elementary functions."
    )
    if demanded:
        raise ValueError(f'engine="native" cannot compile f, which uses {site}. {remedy} Or use engine="torch".')
    if not any(describe(call[0]).name.startswith(_NETWORK_LAYERS) for call in field.recorder.calls):
        warn(
            f"f uses {site}, which cannot be compiled, so this solve runs in the much slower torch engine. {remedy} "
            'Or pass engine="torch" to silence this.'
        )
    return False


def run(task: Task, plan: Plan) -> tuple[Outcome, str]:
    """Solve, and attach the gradient. Also returns the name of the method that finished."""
    outcome = _run_once(task, plan)
    at = outcome.progress
    if task.limits.stiff_steps == math.inf or at.status.max() < Status.STIFF:
        return outcome, task.method.name
    # Starting again wastes few steps, since stiffness shows early, and leaves one method in each gradient.
    stiff = np.flatnonzero(at.status == Status.STIFF)
    again = replace(task, method=RODAS5P, limits=task.limits._replace(stiff_steps=math.inf))
    members, everyone = torch.from_numpy(stiff), len(stiff) == len(at.status)
    if everyone:
        del outcome
    second = _run_once(again if everyone else again.select(members), plan)
    counts = {
        name: getattr(second.progress, name) + getattr(at, name)[stiff] for name in ("steps", "rejected", "evaluations")
    }
    progress = np.stack(at)
    progress[:, stiff] = second.progress._replace(**counts)
    if everyone:
        return second._replace(progress=Progress._make(progress)), RODAS5P.name
    members = members.to(task.y0.device)
    ys, ends = (
        torch.as_tensor(a).index_copy(0, members, torch.as_tensor(b))
        for a, b in ((outcome.ys, second.ys), (outcome.ends, second.ends))
    )
    return Outcome(ys, Progress._make(progress), ends), f"{task.method.name}+{RODAS5P.name}"


def _run_once(task: Task, plan: Plan) -> Outcome:
    # An f without a tape may meet a tensor with a gradient in a branch that it takes later.
    possible = task.differentiated or (task.field.tape is None and torch.is_grad_enabled())
    discrete = plan.sensitivity in ("adjoint", "forward", "backprop")
    if plan.sensitivity == "forward" and task.differentiated:
        forward.check_size(task)
    elif not discrete and task.differentiated:
        continuous.check_inputs(task, plan.sensitivity)
    engine: Run = NativeRun(task) if plan.engine == "native" else EagerRun(task)
    if not possible or plan.sensitivity == "backprop":
        return engine.forward(keep=False)
    with torch.no_grad():
        outcome = engine.forward(keep=plan.sensitivity != "backsolve")
    if not task.needs_gradient:
        return outcome
    derivatives: Derivatives = engine
    with torch.no_grad():
        if plan.sensitivity == "forward":
            derivatives = forward.Jacobian(engine)
        elif not discrete:
            derivatives = continuous.Adjoint(engine, outcome, plan.sensitivity == "backsolve")
    return outcome._replace(ys=attach(derivatives, outcome.ys, task.tensors))
