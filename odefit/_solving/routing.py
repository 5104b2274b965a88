"""Chooses the engine, the sensitivity and the method, and runs a task with them."""

import math
from dataclasses import replace
from functools import lru_cache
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
from .._task import Derivatives, Outcome, Run, Task
from .options import Options

MOST_STIFF_COMPONENTS = 4000  # the dense Jacobian and its factors then take 256 MB
_MOST_FIXED_STEPS = 1e9
# An f of a batch with one of these is a deep network, which is at home in the torch engine and gets no warning.
_NETWORK_LAYERS = ("conv", "batch_norm", "group_norm", "instance_norm", "layer_norm")
# Arithmetic operations for each torch call of f, up to which compiled code is the faster (benchmarks/crossovers.py).
_NATIVE_WORK_PER_CALL = 150_000


_IS_COUNT = np.isin(Progress._fields, ("steps", "rejected", "evaluations"))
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


@lru_cache(maxsize=64)
def make_limits(
    options: Options, rtol: float, dtype: torch.dtype, size: int, horizon: float, resolution: float
) -> Limits:
    """`resolution` is how far apart two times can be and still coincide."""
    method, slack = options.method, 0.0
    if method.implicit and size > MOST_STIFF_COMPONENTS:
        raise ValueError(
            f'method="stiff" factors a dense Jacobian, and takes at most {MOST_STIFF_COMPONENTS} components; y0 has '
            f"{size}. If they are independent systems, wrap y0 in Batched. Otherwise use a coarser model."
        )
    if not method.adaptive:
        if (count := horizon / options.dt) > _MOST_FIXED_STEPS:
            raise ValueError(
                f"dt={options.dt:g} would take {count:.3g} steps, and the limit is {_MOST_FIXED_STEPS:.0e}. "
                "Use a larger dt."
            )
        slack = min(resolution + 1e-9 * options.dt, 0.1 * options.dt)
    # Accuracy alone keeps h times the eigenvalue near 4 rtol^(1/order); Tsit5's stability ends at 3.5.
    level = min(max(24 * rtol ** (1 / method.order), 1.0), 2.6 if method.order == 5 else 1.8)
    # The stiff method takes a few hundred steps, each dearer as the Jacobian grows.
    worthwhile = 300 * (1 + size / 30 + size**2 / 20_000)
    switching = worthwhile if options.switches and size <= MOST_STIFF_COMPONENTS else math.inf
    return Limits(options.dt, options.max_dt, options.max_steps, slack, 64 * torch.finfo(dtype).eps, level, switching)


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
    return False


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
        return second._replace(report=np.where(_IS_COUNT, second.report + first.report, second.report))
    members, report = torch.tensor(chosen, device="cpu"), first.report.copy()
    second = _run_once(task.select(members), plan)
    report[chosen] = np.where(_IS_COUNT, second.report + first.report[chosen], second.report)
    members = members.to(task.y0.device)
    ends = torch.as_tensor(first.ends, device=task.y0.device).index_copy(
        0, members, torch.as_tensor(second.ends, device=task.y0.device)
    )
    return Outcome(first.ys.index_copy(0, members, second.ys), report, ends, bool((report[:, 0] == Status.DONE).all()))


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
    return Outcome(attach(derivatives, outcome.ys, task.tensors), *outcome[1:])
