"""Chooses the engine and the sensitivity."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from .._eager.bundles import bundle_length
from .._errors import warn
from .._inputs import tensors_in
from .._native.kernel import execution_refusal
from .._ode.task import Task
from .._tracing.field import Field
from .._tracing.model import analyse, beyond_reach, measure
from .._tracing.operations import describe
from .._tracing.trace import MAX_TRACES, Trace
from .options import Options
from .running import Plan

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


def choose(task: Task, field: Field, options: Options) -> Plan:
    device = task.y0.device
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
    if options.engine == "torch" or options.sensitivity == "backprop" or beyond_reach(trace) or execution_refusal():
        return None
    affordable = _affordable(len(trace.calls), options.engine == "native")
    if measure(trace).elements > affordable:
        return None
    graph, _ = analyse(trace)
    sensitivity = "adjoint" if options.sensitivity == "auto" else options.sensitivity
    return Plan("native", sensitivity) if graph and graph.work <= affordable else None


def _report_obstacle(field: Field, device: torch.device, demanded: bool) -> None:
    """Raise if the native engine was demanded. Otherwise warn, if a rewritten f would be much faster."""
    trace, site = field.trace, field.obstacle
    reason = f"the state is on {device}, and it compiles for the CPU" if device.type != "cpu" else None
    if reason := reason or (beyond_reach(trace) or execution_refusal() if trace else None):
        if demanded:
            raise ValueError(f'engine="native" cannot take this problem: {reason}. Use engine="torch" or "auto".')
        if trace and device.type == "cpu" and measure(trace).elements <= _affordable(len(trace.calls), False):
            warn(f'This solve runs in the much slower torch engine: {reason}. Pass engine="torch" to silence this.')
        return
    elements = measure(trace).elements if trace else sum(x.numel() for x in tensors_in(field.recorder.values))
    if elements > _affordable(len(field.recorder.calls), demanded):
        return  # torch's own kernels are faster, so nothing is lost
    if trace and not (analysis := analyse(trace)).graph:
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


def copy_constants(inputs: list[Tensor]) -> None:
    """A buffer may be refilled before the backward pass reads it, and through NumPy autograd would not even notice."""
    for i, x in enumerate(inputs):
        if not x.requires_grad and x.numel() <= _MOST_COPIED:
            inputs[i] = x.clone()
