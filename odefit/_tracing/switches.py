"""Finds the switches of a trace whose times have a formula, and rewrites it to look them up by segment."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._signal import TERMS
from .indicators import ZERO
from .operations import COMPARISONS, Kind, describe, names
from .time_dependence import Probe, TimeDependence, is_repeatable, make_probe, time_dependence, value_slots
from .trace import (
    DYNAMIC,
    SLICE,
    T_SLOT,
    TIME,
    Y_SLOT,
    Call,
    Slot,
    Template,
    Trace,
    fill,
    kept_on_trace,
    literal,
    operand_slots,
    slots_in,
)

_AFFINE = names("add sub rsub neg positive to float double type_as mul div")
_SWITCHES_AT_ZERO = names("abs relu sign heaviside")
_SWITCHES_AT_OPERANDS = names("maximum minimum max min clamp clamp_min clamp_max")


class Crossing(NamedTuple):
    """The times at which `left + sign * right` is zero. Both sides are affine in t, elementwise."""

    position: int  # of the call on the trace
    left: Template
    right: Template
    sign: float = -1.0
    decides: bool = False  # the call is this very comparison, so the segment can answer it


class SignalCall(NamedTuple):
    """A signal, read at an argument that is affine in t."""

    position: int
    kind: str
    times: int
    values: int
    argument: int


class Switches(NamedTuple):
    crossings: list[Crossing]
    signals: list[SignalCall]
    affine: Probe  # computes their operands
    in_time: TimeDependence  # all else that f does with time
    inputs: list[int]  # the positions of the inputs that `affine` and the indicators read
    numbers: list[int]


@kept_on_trace
def find_switches(trace: Trace) -> Switches:
    crossings, signals = _affine_switches(trace)
    wanted = [x for crossing in crossings for x in (crossing.left, crossing.right) if type(x) is int]
    wanted += [x for signal in signals for x in (signal.times, signal.values, signal.argument)]
    calls = trace.needed_for(wanted) if wanted else []
    if not all(is_repeatable(trace, call) for call in calls):
        crossings, signals, calls, wanted = [], [], [], []
    affine = make_probe(trace, calls, wanted)
    in_time = time_dependence(trace, {each.position for part in (crossings, signals) for each in part})
    searched = in_time.indicators or affine
    inputs, numbers = sorted({*affine.inputs, *searched.inputs}), sorted({*affine.numbers, *searched.numbers})
    return Switches(crossings, signals, affine, in_time, inputs, numbers)


def _affine_switches(trace: Trace) -> tuple[list[Crossing], list[SignalCall]]:
    affine = {T_SLOT}
    folded: dict[int, int] = {}  # the slot of |x| -> the slot of x
    unknown: set[int] = set()  # results that are not affine, or that a replay would not reproduce
    crossings: list[Crossing] = []
    signals: list[SignalCall] = []

    def known(template: Template) -> bool:
        if type(template) is not int:
            return type(template[2]) in (int, float)
        return template not in unknown and (template in affine or not trace.slots[template].depends & DYNAMIC)

    for position, call in enumerate(trace.calls):
        name, kind, in_place = describe(call.function)
        operands, args = value_slots(call), call.args
        timed = [slot for slot in operands if trace.slots[slot].depends & TIME]
        is_comparison = name in COMPARISONS and len(args) == 2
        if in_place and trace.slots[args[0]].depends & DYNAMIC == TIME:
            affine -= {args[0], *trace.overwritten}
        if not is_repeatable(trace, call) or not all(map(known, operands)):
            unknown.update(call.outputs)
            for side, other in (args, args[::-1]) if is_comparison else ():
                if side in folded and known(other):
                    crossings += [Crossing(position, folded[side], other, sign) for sign in (-1.0, 1.0)]
        elif not timed or in_place or not args:
            continue
        elif is_comparison:
            crossings.append(Crossing(position, args[0], args[1], decides=True))
        elif name in _SWITCHES_AT_ZERO:
            crossings.append(Crossing(position, args[0], ZERO))
            folded |= {call.outputs[0]: args[0]} if name == "abs" else {}
        elif name in _SWITCHES_AT_OPERANDS and len(operands) > 1:
            crossings += [Crossing(position, args[0], slot) for slot in operands[1:]]
        elif name == "sample" and timed == [args[3]]:
            signals.append(SignalCall(position, args[0][2], *args[1:]))
        elif kind is Kind.MOVEMENT or (name in _AFFINE and _is_affine(name, call, timed, trace)):
            affine.update(call.outputs)
    return crossings, signals


def _is_affine(name: str, call: Call, timed: list[int], trace: Trace) -> bool:
    dtype = trace.slots[call.outputs[0]].dtype if call.outputs else None
    if dtype is None or not dtype.is_floating_point:
        return False
    if name == "div":
        return timed == [call.args[0]] and not call.kwargs
    return name != "mul" or len(timed) == 1


def affine_parts(switches: Switches, inputs: Sequence[Tensor], numbers: Sequence[float], reach: float) -> list[Tensor]:
    """For one member: offset and slope in t of each crossing, then times, values, offset and slope of each signal.

    `inputs` are those of `switches.affine`. The slopes are taken between the times zero and `reach`.
    """
    trace = switches.affine.trace
    slots = [trace.inputs[i] for i in switches.affine.inputs]
    given = [*zip(slots, inputs, strict=True), *zip(trace.numbers, numbers, strict=True)]
    state = torch.zeros(trace.slots[Y_SLOT].shape, dtype=torch.float64, device="cpu")  # only its shape can matter
    early, late = (
        trace.run([*given, (T_SLOT, torch.scalar_tensor(t, dtype=torch.float64, device="cpu")), (Y_SLOT, state)])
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
    for signal in switches.signals:
        results += [early[signal.times].double(), early[signal.values].double(), *line(signal.argument)]
    return results


def is_tabulated(trace: Trace, signal: SignalCall) -> bool:
    """Whether the schedule can hold a signal's pieces. It holds one for each segment, so for a single argument."""
    return math.prod(trace.slots[signal.argument].shape) == 1


def _signal_columns(trace: Trace, signal: SignalCall) -> int:
    return 1 + TERMS[signal.kind] * math.prod(trace.slots[signal.values].shape[1:])


@kept_on_trace
def rewritten(trace: Trace, columns: int, batched: bool) -> Trace:
    """The trace with its switches answered from the schedule's `piecewise`, a row of `columns` for each segment.

    The row begins with the segment's number. Each deciding comparison gains two inputs, A and B, and compares
    `segment * A + B` with zero. Each tabulated signal becomes a polynomial whose origin and coefficients come next in
    the row. It gains two equal inputs whose difference is added to it, through which gradient error control moves it
    as it does a parameter. The inputs that held its samples become empty, so that no step's work grows with them.
    """
    return _Rewriter(trace, columns, batched).trace


class _Rewriter:
    def __init__(self, old: Trace, columns: int, batched: bool) -> None:
        switches = find_switches(old)
        self._origins: list[int] = []
        self.trace = new = replace(
            old, calls=[], slots=list(old.slots), inputs=list(old.inputs), altered=True, origins=self._origins
        )
        new.piecewise = row = self._slot((columns,), TIME)
        deciding = {crossing.position for crossing in switches.crossings if crossing.decides}
        tabulated = {signal.position: signal for signal in switches.signals if is_tabulated(old, signal)}
        column = 1
        for self._position, call in enumerate(old.calls):
            if self._position in deciding:
                shape = old.slots[call.outputs[0]].shape
                factor, shift = self._input(shape, batched), self._input(shape, batched)
                segment = self._call(Tensor.__getitem__, (), row, literal(0))
                call = call._replace(args=(self._call(torch.addcmul, shape, shift, segment, factor), ZERO))
            elif self._position in tabulated:
                call = self._polynomial(row, column, tabulated[self._position], call)
                column += _signal_columns(old, tabulated[self._position])
            new.calls.append(call)
            self._origins.append(self._position)
        self._drop_samples({slot for signal in tabulated.values() for slot in (signal.times, signal.values)})

    def _drop_samples(self, samples: set[int]) -> None:
        """Remove the calls that only made these slots, and empty the inputs that only they read."""
        trace, read = self.trace, set(slots_in(self.trace.result))
        for position in reversed(range(len(trace.calls))):
            call = trace.calls[position]
            if samples.isdisjoint(call.outputs) or not read.isdisjoint(call.outputs):
                read.update(operand_slots(call))
            else:
                samples.update(operand_slots(call))
                del trace.calls[position], self._origins[position]
        for slot in (samples - read).intersection(trace.inputs):
            trace.slots[slot] = trace.slots[slot]._replace(shape=(0,), strides=(1,))

    def _slot(self, shape: tuple[int, ...], depends: int) -> int:
        slots = self.trace.slots
        slots.append(Slot(shape, torch.empty(shape, device="meta").stride(), slots[T_SLOT].dtype, depends))
        return len(slots) - 1

    def _input(self, shape: tuple[int, ...], batched: bool) -> int:
        self.trace.inputs.append(self._slot(shape, 0))
        self.trace.batched += (batched,)
        return self.trace.inputs[-1]

    def _call(self, function: Callable[..., Tensor], shape: tuple[int, ...], *args: Template) -> int:
        slot = self._slot(shape, TIME)
        self.trace.calls.append(Call(function, args, (), (slot,), False))
        self._origins.append(self._position)
        return slot

    def _polynomial(self, row: int, column: int, signal: SignalCall, call: Call) -> Call:
        channels = math.prod(self.trace.slots[signal.values].shape[1:])

        def part(start: int, size: int) -> int:
            return self._call(
                Tensor.__getitem__, (size,), row, (SLICE, None, tuple(map(literal, (start, start + size, None))))
            )

        argument = self._call(torch.reshape, (1,), signal.argument, literal((1,)))
        offset = self._call(torch.sub, (1,), argument, part(column, 1))
        total, *lower = [part(column + 1 + i * channels, channels) for i in reversed(range(TERMS[signal.kind]))]
        for term in lower:
            total = self._call(torch.addcmul, (channels,), term, offset, total)
        total = self._call(
            torch.add, (channels,), total, self._call(torch.sub, (), self._input((), False), self._input((), False))
        )
        return Call(torch.reshape, (total, literal(self.trace.slots[call.outputs[0]].shape)), (), call.outputs, False)
