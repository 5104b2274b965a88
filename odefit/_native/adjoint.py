"""Compiled derivatives of the recorded steps: the discrete adjoint, and tangents for Jacobian columns."""

import contextlib
from collections.abc import Iterator, Sequence

from .._ir import graph as g
from .._ir.derivatives import jvp, vjp
from .._ir.graph import F64, Node, Operand
from .._ode.controller import Progress
from .._ode.steps import curve_of, take_step
from .._task import FIRST_INPUT, FIRST_KNOT, ORIGIN
from .._tracing.lowering import Lowered
from .kernel import Compiled
from .model import Shape, interpolate
from .sweep import Sweep


class _DerivativeSweep(Sweep):
    def __init__(self, lowered: Lowered, shape: Shape, needs: Sequence[bool]) -> None:
        """`needs` follows `Task.tensors`."""
        super().__init__(lowered, shape, needs[FIRST_INPUT:])
        _, self.timed, self.tabled, self.dosed = needs[:FIRST_INPUT]
        k, record, span = self.k, self.record, self.span
        self.written, self.output, self.time, self.pace = (k.variable() for _ in range(4))
        # The steps between a member's last output and its failure have no effect, and may have infinite slopes.
        self.live = record.accepted & (record.first_output < self.written)
        self.due = self.live & (self.output < record.stop_output)
        step = take_step(self.method, self.system, span.t, span.h, record.y)
        self.end_formula, self.curve_formula = step.end, curve_of(self.method, self.system, step.stages)
        self.curve = self.like(self.curve_formula)
        self.value = interpolate(span, span.pace if self.timed else self.pace, self.time, record.y, self.curve)
        self.times = [span.origin, span.start, span.stop] if self.timed else []

    @contextlib.contextmanager
    def each_new_block(self) -> Iterator[None]:
        k, loaded = self.k, self.k.variable()
        with k.when(g.apply("ne", loaded, self.record.member + 1)):
            self.load_block()
            place = self.member * len(Progress._fields) + Progress._fields.index("outputs")
            k.assign({loaded: self.record.member + 1, self.written: k.read("report", place, 1, F64)})
            yield
        self.load_row(self.record.segment)

    @contextlib.contextmanager
    def each_output(self) -> Iterator[None]:
        k = self.k
        k.assign({self.output: self.record.first_output, self.pace: self.span.pace})
        with k.repeat(self.due):
            time = self.read("clock", self.output_place(self.output), 1)
            k.assign({self.time: g.where(self.due, time, self.span.start)})
            yield
            k.assign({self.output: self.output + self.due})


class AdjointSweep(_DerivativeSweep):
    def _accumulate(self, mask: Node, array: str, offset: Operand, value: Node) -> None:
        """Add to the gradient of one of the `TABLES`."""
        k = self.k
        row = g.where(k.setting(f"{array}_stride"), self.member, self._shared_row())
        k.write(mask, f"{array}_twin", row * k.setting(f"{array}_size") + offset, value, add=True)

    def _shared_row(self) -> Node:
        """The gradient of an array that the members share has a row for each lane of each job."""
        return self.k.setting("job") * self.shape.lanes + self.k.lane()

    def build(self) -> Compiled:
        k, record, live = self.k, self.record, self.live
        adjoint, [prepared_sum] = self.vector(), self.like(self.prepared[:1])
        direct = [record.y, *self.curve, *self.times]
        sums = dict(zip(direct, self.like(direct), strict=True))  # what this step's outputs add to their cotangents
        with k.reading_records(reverse=True):
            with self.each_new_block():
                k.assign({adjoint: 0.0, prepared_sum: 0.0})
            k.assign(dict.fromkeys(sums.values(), 0.0))
            if self.timed:
                k.assign(dict(zip(self.curve, self.curve_formula, strict=True)))
            with self.each_output():
                cotangent = k.read("ys", self.output_offset(self.output), self.n, self.dtype)
                *parts, by_time = vjp([(self.value, g.where(self.due, cotangent, 0.0))], [*direct, self.time])
                if self.timed:
                    self._accumulate(self.due, "clock", self.output_place(self.output), by_time)
                k.assign({x: x + part for x, part in zip(sums.values(), parts, strict=True)})

            seeds = [(self.end_formula, adjoint), *zip(self.curve_formula, (sums[x] for x in self.curve), strict=True)]
            sources = [record.y, self.prepared[0], *self.times, *[self.row] * self.tabled]
            by_state, by_prepared, *rest = vjp(seeds, sources)
            others = self.like(rest)
            k.assign(
                {
                    adjoint: g.where(live, by_state + sums[record.y], adjoint),
                    prepared_sum: g.where(live, prepared_sum + by_prepared, prepared_sum),
                    **dict(zip(others, rest, strict=True)),
                }
            )
            if self.timed:
                origin, start, stop = (part + sums[x] for part, x in zip(others, self.times, strict=False))
                self._accumulate(live, "clock", ORIGIN, origin)
                self._accumulate(live & record.entering, "clock", record.segment + FIRST_KNOT, start)
                self._accumulate(live & record.landing, "clock", record.segment + (FIRST_KNOT + 1), stop)
            if self.tabled:
                self._accumulate(live, "table", record.segment * self.row.size, others[-1])
            if self.dosed:
                self._accumulate(live & record.entering, "jumps", record.segment * self.n, adjoint)
            opening = live & record.entering & (record.segment < 1)
            with k.when(opening):
                self._finish(opening, adjoint, prepared_sum)
        return k.compile()

    def _finish(self, mask: Node, adjoint: Node, prepared_sum: Node) -> None:
        model = self.model
        self._accumulate(mask, "y0", 0, adjoint)
        prepared = g.substitute(model.prepare.outputs, dict(zip(model.prepare.inputs, self.inputs, strict=True)))
        [gradient] = self.k.keep(*vjp([(prepared[0], prepared_sum)], self.inputs[:1]))
        start = 0
        for i in model.active:
            row, size = self.member if self.shape.batched[i] else self._shared_row(), model.sizes[i]
            self.k.write(mask, f"input{i}_twin", row * size, gradient[start : start + size], add=True)
            start += size


class TangentSweep(_DerivativeSweep):
    def build(self) -> Compiled:
        k, record, model, live = self.k, self.record, self.model, self.live
        moving = [record.y, self.prepared[0], *self.times, *[self.row] * self.tabled]
        tangents = dict(zip(moving, self.like(moving), strict=True))
        state, end, curve = tangents[record.y], self.vector(), self.like(self.curve)

        def clock(place: Operand) -> Node:
            return self.read("clock", place, 1, "_twin")

        with k.reading_records(reverse=False):
            with self.each_new_block():
                given = g.concatenate(self.read_inputs(model.active, "_twin"), self.dtype)
                prepared = g.substitute(
                    model.prepare.outputs, dict(zip(model.prepare.inputs, self.inputs, strict=True))
                )
                [change] = jvp(prepared[:1], {self.inputs[0]: given})
                k.assign({state: self.read("y0", 0, self.n, "_twin"), tangents[self.prepared[0]]: change})
            if self.timed:
                start = g.where(record.entering, clock(record.segment + FIRST_KNOT), 0.0)
                stop = g.where(record.landing, clock(record.segment + (FIRST_KNOT + 1)), 0.0)
                k.assign(
                    {tangents[x]: value for x, value in zip(self.times, (clock(ORIGIN), start, stop), strict=True)}
                )
            if self.tabled:
                width = self.row.size
                k.assign({tangents[self.row]: self.read("table", record.segment * width, width, "_twin")})
            if self.dosed:
                jump = self.read("jumps", record.segment * self.n, self.n, "_twin")
                k.assign({state: g.where(record.entering, state + jump, state)})
            changes = dict(zip((end, *curve), jvp([self.end_formula, *self.curve_formula], tangents), strict=True))
            k.assign(changes | (dict(zip(self.curve, self.curve_formula, strict=True)) if self.timed else {}))
            with self.each_output():
                along = tangents | dict(zip(self.curve, curve, strict=True))
                along |= {self.time: clock(self.output_place(self.output))} if self.timed else {}
                k.write(self.due, "ys", self.output_offset(self.output), jvp([self.value], along)[0])
            k.assign({state: g.where(live, end, state)})
        return k.compile()
