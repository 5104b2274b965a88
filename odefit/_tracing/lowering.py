"""Turns a trace into a graph.

Each tensor is mirrored by a tensor of *element numbers*, which say where its elements are computed. Torch's own
indexing, reshaping and joining run on those mirrors, so views and writes in place mean just what they mean in torch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._ir import graph as g
from .._ir.graph import F32, F64, Node
from .._ode.model import Graph
from .arrays import Array, Elements
from .operations import CASTS, LIKE, Kind, describe
from .rules import ARRAY_RULES, ELEMENTWISE_RULES, TRUTH_VALUED, extreme_along
from .trace import T_SLOT, Y_SLOT, Call, Trace, fill, slots_in
from .zeros import GUARDS

DTYPES = {torch.float32: F32, torch.float64: F64}


class Unsupported(Exception):
    """The call at `position` on the trace has no native form."""

    def __init__(self, position: int) -> None:
        self.position = position


def lower(trace: Trace) -> Graph:
    lowering = _Lowering(trace)
    for position, call in enumerate(trace.calls):
        try:
            lowering.call(call)
        except (TypeError, KeyError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            # Torch has already accepted these arguments, so the rule does not cover them.
            raise Unsupported(position) from error
    slope = lowering.elements.node(lowering.stacked(fill(trace.result, lowering.values)))
    leaves = lowering.leaves
    row = g.leaf(1, slope.dtype) if trace.row is None else leaves[trace.row]
    return Graph(slope, leaves[T_SLOT], leaves[Y_SLOT], row, [leaves[slot] for slot in trace.inputs], lowering.numbers)


class _Lowering:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.dtype = DTYPES[trace.slots[Y_SLOT].dtype or torch.float64]
        self.elements = Elements(self.dtype)
        self.values: dict[int, Array] = {}
        self.leaves: dict[int, Node] = {}
        for slot in (T_SLOT, Y_SLOT, *trace.inputs, *([] if trace.row is None else [trace.row])):
            shape = trace.slots[slot].shape
            self.leaves[slot] = g.leaf(int(np.prod(shape)), self.dtype)
            self.values[slot] = self.elements.array(self.leaves[slot], shape)
        self.elements.mark_varying([self.leaves[slot] for slot in (T_SLOT, Y_SLOT, trace.row) if slot is not None])
        self.numbers = g.leaf(max(len(trace.numbers), 1), self.dtype)
        ids = self.elements.array(self.numbers, (self.numbers.size,)).ids
        self.values |= {slot: Array(self.elements, ids[i]) for i, slot in enumerate(trace.numbers)}

    def stacked(self, result: Any) -> Tensor:
        return result.ids if isinstance(result, Array) else torch.stack([self.stacked(item) for item in result])

    def call(self, call: Call) -> None:
        name, kind, in_place = describe(call.function)
        args = [fill(template, self.values) for template in call.args]
        kwargs = {key: fill(template, self.values) for key, template in call.kwargs}
        in_place = kwargs.pop("inplace", False) or in_place
        if not in_place and not call.outputs:
            return
        slots = call.outputs or call.args[:1]
        like = self.trace.slots[slots[0]]
        if kind is Kind.MOVEMENT:
            self._move(name, call, args, kwargs, like.dtype)
            return
        if name in ("max", "min") and len(args) == 2 and isinstance(args[1], Array):
            name, kind = name + "imum", Kind.ELEMENTWISE
        elif name in ("max", "min") and len(slots) == 2:
            for slot, array in zip(slots, extreme_along(name + "imum", *args, **kwargs), strict=True):
                self.values[slot] = Array(self.elements, array.ids.reshape(like.shape))
            return
        elif call.function is Tensor.where:
            name = "where_method"
        elif name.startswith("logical") and like.dtype != torch.bool:
            raise TypeError("bits of integers")
        if name in CASTS:
            if like.dtype == torch.float64 and self.dtype == F32:
                raise TypeError("float64 inside a float32 field")
            node = args[0].node
        elif name in LIKE:
            value: Any = (
                [*args, kwargs.get("fill_value")][1 + (name == "new_full")] if "full" in name else "ones" in name
            )
            node = value.node if isinstance(value, Array) else g.const(value, self.dtype)
        elif kind is Kind.ELEMENTWISE:
            node = self._elementwise(name, call.guarded, args, kwargs, like.shape)
        else:
            node = ARRAY_RULES[name](*args, **kwargs).node
        if name not in TRUTH_VALUED:
            node = self._convert(node, like.dtype)
        ids = self.elements.array(node, like.shape).ids
        if in_place:
            args[0].ids.copy_(ids)
        elif name in ("detach", "data") or 0 in like.strides or not ids.numel():
            self.values[slots[0]] = Array(self.elements, ids)
        else:  # the real strides decide whether a later reshape is a view
            self.values[slots[0]] = Array(self.elements, ids.new_empty_strided(like.shape, like.strides).copy_(ids))

    def _elementwise(
        self, name: str, guarded: bool, args: list[Any], kwargs: dict[str, Any], shape: Sequence[int]
    ) -> Node:
        def operand(value: Any) -> Any:
            return value.broadcast(shape) if isinstance(value, Array) else value

        operands = [operand(value) for value in args]
        if guarded:
            exponent = (
                operands[1:] if name != "pow" or isinstance(operands[1], Node) else [g.const(args[1], self.dtype)]
            )
            node: Node = (
                GUARDS["sqrt"](g, operands[0]) if args[1:] == [0.5] else GUARDS[name](g, operands[0], *exponent)
            )
            return node
        result = ELEMENTWISE_RULES[name](*operands, **{key: operand(value) for key, value in kwargs.items()})
        return result if isinstance(result, Node) else g.const(result, self.dtype)

    def _convert(self, node: Node, dtype: torch.dtype | None) -> Node:
        """Round as torch does for a result of another dtype than the state's."""
        if dtype == torch.bool:
            return g.apply("ne", node, 0.0)
        if dtype in (torch.int64, torch.int32):
            return g.apply("trunc", node)
        return g.apply("narrow", node) if (DTYPES[dtype or torch.float64], self.dtype) == (F32, F64) else node

    def _move(self, name: str, call: Call, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype | None) -> None:
        data = {"setitem": (0, 2), "broadcast_tensors": range(len(args))}.get(
            name, (0, 1) if name.endswith("_as") else (0,)
        )
        templates: list[tuple[Any, Any]] = [*enumerate(call.args), *call.kwargs]
        if any(key not in data and key not in ("input", "tensors") and list(slots_in(x)) for key, x in templates):
            raise TypeError("an index that is only known at run time")
        if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            raise TypeError("a view of another dtype")
        if name == "setitem":
            value = args[2] if isinstance(args[2], Array) else self.elements.array(g.const(args[2], self.dtype), ())
            args[2] = self.elements.array(self._convert(value.node, dtype), value.shape)
        elif name == "pad":
            filling = args.pop(3) if len(args) > 3 else kwargs.pop("value", None)
            if filling:
                kwargs["value"] = self.elements.array(g.const(filling, self.dtype), ()).ids.item()
        result = call.function(*_mirrors(args), **{key: _mirrors(value) for key, value in kwargs.items()})
        for slot, ids in zip(call.outputs, [result] if isinstance(result, Tensor) else result or (), strict=False):
            self.values[slot] = Array(self.elements, ids)


def _mirrors(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_mirrors(item) for item in value])
    return value.ids if isinstance(value, Array) else value
