"""What the three step loops share: the tape's record, and loading a block of members."""

from collections.abc import Sequence
from typing import NamedTuple

from .._ir import graph as g
from .._ir.graph import F64, Node, Operand
from .._task import DIRECTION, END, ORIGIN
from .._tracing.lowering import Lowered
from .headers import SETTINGS, array_names
from .kernel import Kernel
from .model import Model, Shape, Span, System


class Record(NamedTuple):
    """One round of the forward loop in which some lane's step was accepted."""

    member: Node
    start: Node
    stop: Node
    segment: Node
    first_output: Node
    stop_output: Node
    flags: Node  # 0 if the step was not accepted; else 1, plus 1 if it enters a segment, plus 2 if it lands on a knot
    y: Node  # at the start, after any jump

    @property
    def accepted(self) -> Node:
        return self.flags > 0

    @property
    def entering(self) -> Node:
        return g.eq(self.flags, 2) | g.eq(self.flags, 4)

    @property
    def landing(self) -> Node:
        return self.flags > 2


class Sweep:
    def __init__(self, lowered: Lowered, shape: Shape, needs: Sequence[bool]) -> None:
        self.shape, self.method = shape, shape.method
        self.model = model = Model(lowered, shape, needs)
        self.n, self.dtype = model.size, model.dtype
        self.k = k = Kernel(shape.lanes, SETTINGS, array_names(len(shape.batched)))
        self.record = Record._make([*(k.variable() for _ in Record._fields[1:]), self.vector()])
        k.end_record()
        self.member = g.minimum(self.record.member, k.setting("stop") - 1)  # spare lanes repeat the last member
        self.span = Span(k.variable(), k.variable(), self.record.start, self.record.stop)
        self.inputs = self.like(model.prepare.inputs)
        self.prepared = self.like(model.prepare.outputs)
        self.row = k.variable(max(shape.columns, 2), self.dtype)
        self.system = System(model, self.prepared[0], self.prepared[1], self.row)

    def vector(self) -> Node:
        return self.k.variable(self.n, self.dtype)

    def like(self, nodes: Sequence[Node]) -> list[Node]:
        return [self.k.variable(x.size, x.dtype) for x in nodes]

    def read(self, array: str, offset: Operand, size: int, suffix: str = "") -> Node:
        """Part of this member's row of one of the `TABLES`, or of its twin."""
        start = self.member * self.k.setting(f"{array}_stride") + offset
        return self.k.read(array + suffix, start, size, F64 if array == "clock" else self.dtype)

    def read_inputs(self, chosen: Sequence[int], suffix: str = "") -> list[Node]:
        sizes, batched = self.model.sizes, self.shape.batched
        return [
            self.k.read(f"input{i}{suffix}", self.member * sizes[i] if batched[i] else 0, sizes[i], self.dtype)
            for i in chosen
        ]

    def load_block(self) -> None:
        k, model = self.k, self.model
        numbers = k.read("numbers", 0, model.numbers, self.dtype)
        k.assign(
            {
                self.inputs[0]: g.concatenate(self.read_inputs(model.active), self.dtype),
                self.inputs[1]: g.concatenate([*self.read_inputs(model.passive), numbers], self.dtype),
                self.span.origin: self.read("clock", ORIGIN, 1),
                self.span.direction: self.read("clock", DIRECTION, 1),
            }
        )
        if not self.shape.columns:
            ends = self.span.origin, self.read("clock", END, 1)
            k.assign({self.row: g.concatenate([g.minimum(*ends), g.maximum(*ends)], F64)})
        k.assign(dict(zip(self.prepared, model.prepare.call(*self.inputs), strict=True)))

    def load_row(self, segment: Node) -> None:
        if self.shape.columns:
            self.k.assign({self.row: self.read("table", segment * self.shape.columns, self.shape.columns)})

    def output_place(self, output: Node) -> Node:
        """The column of an output time in the clock. Lanes that have none left get the last."""
        return self.k.setting("first_output") + g.minimum(output, self.k.setting("outputs") - 1)

    def output_offset(self, output: Node) -> Node:
        outputs = self.k.setting("outputs")
        return (self.member * outputs + g.minimum(output, outputs - 1)) * self.n
