"""Finds where a trace jumps or bends at known times, and rewrites it to look those places up by segment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._signal import TERMS
from .operations import COMPARISONS, LIKE, SHAPED_AS, STEPS, Kind, describe, names
from .trace import DYNAMIC, MAX_TRACES, SLICE, T_SLOT, TIME, Call, Slot, Template, Trace, fill, literal, operand_slots

_ZERO = literal(0.0)
_LINEAR = names("add sub rsub neg positive to float double type_as mul div")
_BENDS_AT_ZERO = names("abs relu sign heaviside")
_CENTRED_AT_ZERO = names("sigmoid tanh erf square")
_JUMPS = COMPARISONS | STEPS | names("bucketize searchsorted argmax argmin signbit copysign threshold hardshrink")
_BENDS_AT_OPERANDS = names("maximum minimum max min clamp clamp_min clamp_max")


class Crossing(NamedTuple):
    """The times at which `left + sign * right` is zero. Both sides are affine in t, elementwise."""

    position: int  # of the call on the trace
    left: Template
    right: Template
    sign: float = -1.0
    decides: bool = False  # the call is this very comparison, so the segment can answer it
    smooth: bool = False  # only the centre of a smooth step or bump, which a long step could miss


class Sampling(NamedTuple):
    """A signal, read at an argument that is affine in t."""

    position: int
    kind: str
    times: int
    values: int
    argument: int


@dataclass
class Switches:
    crossings: list[Crossing]
    samplings: list[Sampling]
    calls: list[Call]  # those that compute their operands
    scanned: list[int]  # the positions of the other switches that depend on time alone
    scan_calls: list[Call]
    inputs: list[int]  # the positions, among the trace's inputs, of those that the crossings and samplings depend on
    scan_inputs: list[int]

    def __bool__(self) -> bool:
        return bool(self.crossings or self.samplings or self.scanned)


@lru_cache(maxsize=MAX_TRACES)
def find_switches(trace: Trace) -> Switches:
    affine = {T_SLOT}
    folded: dict[int, int] = {}  # the slot of |x| -> the slot of x
    unknown: set[int] = set()  # results that a replay would not reproduce
    crossings: list[Crossing] = []
    samplings: list[Sampling] = []

    def known(template: Template) -> bool:
        if type(template) is not int:
            return type(template[2]) in (int, float)
        return template not in unknown and (template in affine or not trace.slots[template].depends & DYNAMIC)

    for position, call in enumerate(trace.calls):
        name, kind, in_place = describe(call.function)
        operands, args = operand_slots(call), call.args
        operands = operands[1:] if name in LIKE else operands[:1] if name in SHAPED_AS else operands  # shapes are known
        timed = [slot for slot in operands if trace.slots[slot].depends & TIME]
        if in_place and trace.slots[args[0]].depends == TIME:
            affine -= {args[0], *trace.overwritten}
        if kind is Kind.OTHER or not all(map(known, operands)):
            unknown.update(call.outputs)
            sides = [side for side in args[:2] if name in COMPARISONS and len(args) == 2]
            for side, other in zip(sides, sides[::-1], strict=True):
                if side in folded and known(other):
                    crossings += [Crossing(position, folded[side], other, sign) for sign in (-1.0, 1.0)]
        elif not timed or in_place:
            continue
        elif name in COMPARISONS and len(args) == 2:
            crossings.append(Crossing(position, *args, decides=True))
        elif name in _BENDS_AT_ZERO:
            crossings.append(Crossing(position, args[0], _ZERO))
            folded |= {call.outputs[0]: args[0]} if name == "abs" else {}
        elif (name in _CENTRED_AT_ZERO or (name == "pow" and args[1] == literal(2))) and args[0] != T_SLOT:
            crossings.append(Crossing(position, args[0], _ZERO, smooth=True))
        elif name in _BENDS_AT_OPERANDS and len(call.outputs) == 1:
            crossings += [Crossing(position, args[0], slot) for slot in operands[1:]]
        elif name == "sample" and timed == [args[3]]:
            samplings.append(Sampling(position, args[0][2], *args[1:]))
        elif kind is Kind.MOVEMENT or (name in _LINEAR and _is_linear(name, call, timed, trace)):
            affine.update(call.outputs)
    wanted = [x for c in crossings for x in (c.left, c.right) if type(x) is int] + [x for s in samplings for x in s[2:]]
    solved = {c.position for c in crossings} | {s.position for s in samplings}
    scanned = [i for i, call in enumerate(trace.calls) if i not in solved and _is_scannable(trace, call)]
    scan_calls = trace.needed_for(trace.calls[i].outputs[0] for i in scanned)
    if not all(map(_is_repeatable, scan_calls)):
        scanned, scan_calls = [], []
    if not all(map(_is_repeatable, calls := trace.needed_for(wanted))):
        crossings, samplings, calls = [], [], []
    used = {*wanted, *(slot for call in calls for slot in operand_slots(call))}
    scan_used = {slot for call in scan_calls for slot in operand_slots(call)}
    inputs = ([i for i, slot in enumerate(trace.inputs) if slot in slots] for slots in (used, scan_used))
    return Switches(crossings, samplings, calls, scanned, scan_calls, *inputs)


def jumps(trace: Trace, call: Call) -> bool:
    """Whether the call's result is discontinuous in its operands."""
    name = describe(call.function).name
    if name in ("long", "int", "bool", "to", "type"):
        before, after = (trace.slots[slot].dtype for slot in (call.args[0], call.outputs[0]))
        return bool(before and after and before.is_floating_point and not after.is_floating_point)
    if name == "div":
        return any(key == "rounding_mode" and mode[2] for key, mode in call.kwargs)
    return name in _JUMPS or (name == "sample" and call.args[0][2] == "previous")


def _is_scannable(trace: Trace, call: Call) -> bool:
    if not call.outputs or trace.slots[call.outputs[0]].depends != TIME:
        return False
    name = describe(call.function).name
    small = math.prod(trace.slots[call.outputs[0]].shape) <= 64  # a wide layer of rectifiers is no switch
    return jumps(trace, call) or (small and (name in _BENDS_AT_ZERO or name in _BENDS_AT_OPERANDS or name == "sample"))


def _is_repeatable(call: Call) -> bool:
    return describe(call.function).kind is not Kind.OTHER


def side_of(call: Call, values: list[Any]) -> Tensor:
    """Numbers, on the host, that change just when the call's result jumps or bends."""

    def host(template: Template) -> Tensor:
        return torch.as_tensor(fill(template, values), device="cpu").detach().cpu().double()

    name, side = describe(call.function).name, host(call.outputs[0])
    if name in ("remainder", "fmod", "frac"):
        side = ((host(call.args[0]) - side) / (1.0 if name == "frac" else host(call.args[1]))).round()
    elif name == "sample":
        side = (host(call.args[3])[..., None] >= host(call.args[1])).sum(-1)
    elif name in ("abs", "relu", "copysign"):
        side = side > 0 if name == "copysign" else host(call.args[0]) > 0
    elif name in _BENDS_AT_OPERANDS or name in ("threshold", "hardshrink"):
        side = host(call.args[0]) == side if len(call.outputs) == 1 else host(call.outputs[1])
    return side.reshape(-1).double()


def _is_linear(name: str, call: Call, timed: list[int], trace: Trace) -> bool:
    dtype = trace.slots[call.outputs[0]].dtype if call.outputs else None
    if dtype is None or not dtype.is_floating_point:
        return False
    if name == "div":
        return timed == [call.args[0]] and not call.kwargs
    return name != "mul" or len(timed) == 1


def evaluate(
    trace: Trace, switches: Switches, inputs: Sequence[Any], numbers: Sequence[float], reach: float
) -> list[Tensor]:
    """For one member: offset and slope in t of each crossing, then times, values, offset and slope of each signal."""
    given = [*zip(trace.inputs, inputs, strict=True), *zip(trace.numbers, numbers, strict=True)]
    state = torch.zeros(trace.slots[1].shape, dtype=torch.float64, device="cpu")  # only its shape can matter
    early, late = (
        trace.run(
            [*given, (T_SLOT, torch.scalar_tensor(t, dtype=torch.float64, device="cpu")), (1, state)], switches.calls
        )
        for t in (0.0, reach)
    )

    def line(template: Template) -> tuple[Tensor, Tensor]:
        offset, far = (
            torch.as_tensor(fill(template, values), dtype=torch.float64, device="cpu") for values in (early, late)
        )
        timed = type(template) is int and trace.slots[template].depends & TIME
        return offset, (far - offset) / reach if timed else torch.zeros_like(offset)

    results: list[Tensor] = []
    for crossing in switches.crossings:
        results += [a + crossing.sign * b for a, b in zip(line(crossing.left), line(crossing.right), strict=True)]
    for sampling in switches.samplings:
        results += [early[sampling.times].double(), early[sampling.values].double(), *line(sampling.argument)]
    return results


def is_tabled(trace: Trace, sampling: Sampling) -> bool:
    """Whether the event table can hold a signal's pieces: it has one row a segment, so for one argument."""
    return math.prod(trace.slots[sampling.argument].shape) == 1


def _signal_columns(trace: Trace, sampling: Sampling) -> int:
    return 1 + TERMS[sampling.kind] * math.prod(trace.slots[sampling.values].shape[1:])


@lru_cache(maxsize=MAX_TRACES)
def rewritten(trace: Trace, columns: int, batched: bool, position_column: int) -> Trace:
    """The trace with its switches answered from a row of the event table.

    Each deciding comparison gains two inputs, A and B, and compares `segment * A + B` with zero. Each tabled signal
    becomes a polynomial whose origin and coefficients follow `position_column` in the row. It gains two equal inputs
    whose difference is added to it, through which the shadow trajectory moves it as it does a parameter.
    """
    return _Rewriter(trace, columns, batched, position_column).trace


class _Rewriter:
    def __init__(self, old: Trace, columns: int, batched: bool, position_column: int) -> None:
        switches = find_switches(old)
        self._origins: list[int] = []
        self.trace = new = replace(
            old, calls=[], slots=list(old.slots), inputs=list(old.inputs), altered=True, origins=self._origins
        )
        new.row = row = self._slot((columns,), TIME)
        deciding = {crossing.position for crossing in switches.crossings if crossing.decides}
        tabled = {sampling.position: sampling for sampling in switches.samplings if is_tabled(old, sampling)}
        column = position_column + 1
        for self._position, call in enumerate(old.calls):
            if self._position in deciding:
                shape = old.slots[call.outputs[0]].shape
                factor, shift = self._input(shape, batched), self._input(shape, batched)
                segment = self._call(Tensor.__getitem__, (), row, literal(position_column))
                call = call._replace(args=(self._call(torch.addcmul, shape, shift, segment, factor), _ZERO))
            elif self._position in tabled:
                call = self._polynomial(row, column, tabled[self._position], call)
                column += _signal_columns(old, tabled[self._position])
            new.calls.append(call)
            self._origins.append(self._position)

    def _slot(self, shape: tuple[int, ...], depends: int) -> int:
        slots = self.trace.slots
        slots.append(Slot(shape, torch.empty(shape, device="meta").stride(), slots[T_SLOT].dtype, depends))
        return len(slots) - 1

    def _input(self, shape: tuple[int, ...], batched: bool) -> int:
        self.trace.inputs.append(self._slot(shape, 0))
        self.trace.batched += (batched,)
        return self.trace.inputs[-1]

    def _call(self, function: Any, shape: tuple[int, ...], *args: Template) -> int:
        slot = self._slot(shape, TIME)
        self.trace.calls.append(Call(function, args, (), (slot,), False))
        self._origins.append(self._position)
        return slot

    def _polynomial(self, row: int, column: int, sampling: Sampling, call: Call) -> Call:
        channels = math.prod(self.trace.slots[sampling.values].shape[1:])

        def part(start: int, size: int) -> int:
            return self._call(
                Tensor.__getitem__, (size,), row, (SLICE, None, tuple(map(literal, (start, start + size, None))))
            )

        argument = self._call(torch.reshape, (1,), sampling.argument, literal((1,)))
        offset = self._call(torch.sub, (1,), argument, part(column, 1))
        total, *lower = [part(column + 1 + i * channels, channels) for i in reversed(range(TERMS[sampling.kind]))]
        for term in lower:
            total = self._call(torch.addcmul, (channels,), term, offset, total)
        total = self._call(
            torch.add, (channels,), total, self._call(torch.sub, (), self._input((), False), self._input((), False))
        )
        return Call(torch.reshape, (total, literal(self.trace.slots[call.outputs[0]].shape)), (), call.outputs, False)
