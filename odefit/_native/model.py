"""A lowered field, prepared for the step loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._ir import graph as g
from .._ir.derivatives import active_nodes, forward_function
from .._ir.graph import F64, Function, Node
from .._ode.steps import mean_slope
from .._ode.tableaus import Method
from .._task import EARLIEST, LATEST
from .._tracing.lowering import Lowered
from .linear_solver import storage


class Shape(NamedTuple):
    """What a kernel is specialised to, apart from the field."""

    method: Method
    lanes: int
    batched: tuple[bool, ...]  # which inputs vary by member
    columns: int  # of the event table; zero without one
    infused: bool
    jumps: bool


def _split(whole: Node, parts: Sequence[Node]) -> dict[Node, Node]:
    pieces, start = {}, 0
    for part in parts:
        pieces[part], start = whole[start : start + part.size], start + part.size
    return pieces


class Model:
    """f in two stages: `prepare` runs once a solve on the inputs, and `slope` at every stage of a step.

    Both keep the values that derivatives are taken with respect to (*active*) apart from the rest (*passive*).
    """

    def __init__(self, lowered: Lowered, shape: Shape, needs: Sequence[bool]) -> None:
        self.size, self.dtype, self.sizes = lowered.y.size, lowered.y.dtype, [x.size for x in lowered.inputs]
        present = [i for i, size in enumerate(self.sizes) if size]
        self.active = [i for i in present if needs[i]]
        self.passive = [i for i in present if not needs[i]]
        self.numbers = lowered.numbers.size
        raw = [[lowered.inputs[i] for i in self.active], [*(lowered.inputs[i] for i in self.passive), lowered.numbers]]
        derived = _hoisted(lowered, raw[0])
        packed = [g.leaf(g.concatenate(group, self.dtype).size, self.dtype) for group in raw]
        outputs = [g.concatenate(group, self.dtype) for group in derived]
        self.prepare = Function(packed, g.substitute(outputs, _split(packed[0], raw[0]) | _split(packed[1], raw[1])))

        time, row = g.leaf(1, F64), g.leaf(max(shape.columns, 2), self.dtype)
        active, passive = (g.leaf(x.size, self.dtype) for x in outputs)
        t = g.cast(time, self.dtype)
        # Each side of a knot sees its own side of f. Without a table, the row holds the solve's own ends.
        t = g.apply("surrogate", g.minimum(g.maximum(t, row[EARLIEST]), row[LATEST]), t)
        given = _split(active, derived[0]) | _split(passive, derived[1]) | {lowered.t: t, lowered.row: row}
        [slope] = g.substitute([lowered.slope], given)
        slope = slope + row[-self.size :] if shape.infused else slope
        self.slope = Function([time, lowered.y, active, passive, row], [slope])


def _hoisted(lowered: Lowered, active_inputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The active and the passive values that f needs and that stay the same throughout a solve."""
    order = g.topological([lowered.slope])
    varying, given = {lowered.t, lowered.y, lowered.row}, {*lowered.inputs, lowered.numbers}
    for node in order:
        for group in (varying, given):
            if not group.isdisjoint(node.args):
                group.add(node)
    used = [arg for node in order if node in varying for arg in node.args] + [lowered.slope]
    fixed = [node for node in dict.fromkeys(used) if node in given and node not in varying]
    active = active_nodes(order, active_inputs)
    return [node for node in fixed if node in active], [node for node in fixed if node not in active]


@dataclass
class System:
    """The field as the methods see it, for given prepared values and one row of the event table."""

    model: Model
    active: Node
    passive: Node
    row: Node

    def __call__(self, t: Node, y: Node) -> Node:
        return self.model.slope(t, y, self.active, self.passive, self.row)[0]

    def called(self, t: Node, y: Node) -> Node:
        """f without a copy of its code, for the places where speed does not matter."""
        return self.model.slope.call(t, y, self.active, self.passive, self.row)[0]

    def blend(self, weights: Sequence[float], vectors: Sequence[Node], scale: Node | None = None) -> Node:
        (weight, vector), *rest = [(w, v) for w, v in zip(weights, vectors, strict=True) if w]
        total = weight * vector
        for weight, vector in rest:
            total = g.apply("fma", weight, vector, total)
        return total if scale is None else scale * total

    def linearise(self, t: Node, y: Node, shift: Node) -> tuple[Node, Node, Callable[[Node], Node]]:
        slope, n = self.model.slope, y.size
        point = (t, y, self.active, self.passive, self.row)
        by_time = forward_function(slope, (True, False, False, False, False))
        by_state = forward_function(slope, (False, True, False, False, False))
        column = g.trace(lambda scale, *args: [args[-1] - scale * by_state(*args)[0]], shift, *point, y)
        factors = Node("factor", (shift, *point), storage(n), y.dtype, column)

        def solve(right: Node) -> Node:
            # x = right + shift * J x. Differentiating that at a fixed x needs no derivative of the factors.
            value = Node("solve", (factors, g.detach(right)), n, y.dtype, False)
            implicit = right + shift * by_state.call(*point, value)[0]
            return g.apply("surrogate", value, Node("solve", (factors, implicit), n, y.dtype, False))

        return self(t, y), by_time(*point, g.const(1.0, F64))[0], solve


class Span(NamedTuple):
    """A step's place in time. `start` and `stop` are distances from the origin."""

    origin: Node
    direction: Node
    start: Node
    stop: Node

    @property
    def t(self) -> Node:
        return self.origin + self.direction * self.start

    @property
    def h(self) -> Node:
        return self.direction * (self.stop - self.start)

    @property
    def pace(self) -> Node:
        """The share of the step in one unit of time."""
        return 1 / g.where(self.stop > self.start, self.stop - self.start, 1.0)


def interpolate(span: Span, pace: Node, time: Node, y: Node, curve: Sequence[Node]) -> Node:
    """`pace` is the span's, which is best found once for all outputs of a step."""
    elapsed = time - span.start
    return g.apply("fma", span.direction * elapsed, mean_slope(elapsed * pace, curve[0], curve[1:]), y)
