"""Recognises an `f` whose smooth functions of time all have monotone operands, as in exp(-t / tau) or t / (K + t).

Such an operand stays between its values at the two ends of the span, so those tell whether there can be a pulse.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .indicators import operands_of
from .operations import Kind, describe, names
from .trace import STATE, T_SLOT, TIME, Call, Trace, operand_slots


class Feature(IntEnum):
    """Where a function of x changes the most."""

    TRANSITION = 0  # within a few units of zero
    GROWTH = 1  # there, and where x is largest
    POLE = 2  # the more, the nearer x is to zero


class Link(NamedTuple):
    """A smooth, monotone function in a chain."""

    operand: int
    feature: Feature
    is_affine: bool  # whether the operand is affine in t


_FEATURES = {
    **dict.fromkeys(names("sigmoid tanh erf erfc softplus atan"), Feature.TRANSITION),
    **dict.fromkeys(names("exp exp2 expm1"), Feature.GROWTH),
    **dict.fromkeys(names("div rdiv reciprocal sqrt rsqrt log log2 log10"), Feature.POLE),
}
_SUMS = names("add sub rsub neg positive to float double")
_MONOTONE_KINKS = names("relu clamp clamp_min clamp_max maximum minimum")


def monotone_links(trace: Trace, wanted: set[int]) -> list[Link] | None:
    """The links of the calls at the `wanted` positions, or None unless each has one.

    A signal counts as a variable of its own, which runs from its least to its greatest sample.
    """
    affine, monotone, links = {T_SLOT}, {T_SLOT}, {}
    for position, call in enumerate(trace.calls):
        name, kind, in_place = describe(call.function)
        timed = [slot for slot in operand_slots(call) if trace.slots[slot].depends & TIME]
        results = [trace.slots[slot] for slot in call.outputs]
        if in_place and any(trace.slots[slot].depends & (TIME | STATE) == TIME for slot in operand_slots(call)[:1]):
            return None
        is_real = all(x.dtype and x.dtype.is_floating_point and not x.depends & STATE for x in results)
        if not (timed and is_real and monotone.issuperset(timed) and trace.overwritten.isdisjoint(call.outputs)):
            continue
        is_affine, is_single = affine.issuperset(timed), len(timed) == 1
        is_quotient = name == "div" and not call.kwargs
        is_scaling = is_single and (name == "mul" or (is_quotient and timed == [call.args[0]]))
        if kind is Kind.MOVEMENT or is_scaling or (name in _SUMS and (is_affine or is_single)):
            monotone.update(call.outputs)
            affine.update(call.outputs if is_affine else ())
        elif name in _FEATURES and not call.kwargs and len(operands_of(call)) <= 1 + name.endswith("div"):
            operand = operands_of(call)[-1]
            if operand in timed:
                links[position] = Link(operand, _FEATURES[name], operand in affine)
                monotone.update(call.outputs if is_single else ())
        elif is_single and (name in _MONOTONE_KINKS or (_is_bounded_signal(call) and timed == [call.args[3]])):
            monotone.update(call.outputs)
    return [links[position] for position in sorted(wanted)] if wanted <= links.keys() else None


def _is_bounded_signal(call: Call) -> bool:
    return describe(call.function).name == "sample" and call.args[0][2] != "cubic"  # a spline overshoots its samples


def at_extreme(calls: list[Call], extreme: Callable[[Tensor, int], Tensor]) -> list[Call]:
    """The calls with each signal held at `torch.amin` or `torch.amax` of its samples."""

    def held(values: Tensor, argument: Tensor) -> Tensor:
        return extreme(values.to(torch.float64), 0).expand(argument.shape + values.shape[1:])

    return [call._replace(function=held, args=call.args[2:]) if _is_bounded_signal(call) else call for call in calls]
