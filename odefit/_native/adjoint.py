"""Compiled derivatives of the recorded steps: the discrete adjoint, and tangents for Jacobian columns."""

import contextlib
from collections.abc import Iterator, Sequence

from .._ir import graph as g
from .._ir.derivatives import jvp, vjp
from .._ir.graph import F64, Node, Operand
from .._ode.controller import Progress
from .._ode.model import Graph
from .._ode.steps import dense_coefficients, take_step
from .._ode.task import named
from .kernel import Compiled
from .sweep import Sweep
from .system import KernelVariant


class _DerivativeSweep(Sweep):
    def __init__(self, graph: Graph, variant: KernelVariant, needs: Sequence[bool]) -> None:
        """`needs` follows `Task.tensors`."""
        self.needs = wanted = named(needs)
        super().__init__(graph, variant, wanted.inputs)
        k, record, interval = self.k, self.record, self.interval
        self.timed = wanted.origin or wanted.breakpoints or wanted.outputs
        self.times = [interval.origin, interval.start, interval.stop] if self.timed else []
        self.rows = {name: x for name, x in self.by_segment.items() if getattr(wanted, name)}
        self.written, self.output, self.time, self.inverse_step = (k.variable() for _ in range(4))
        # The steps between a member's last output and its failure have no effect, and may have infinite slopes.
        self.live = record.accepted & (record.first_output < self.written)
        self.due = self.live & (self.output < record.stop_output)
        step = take_step(self.method, self.system, interval.t, interval.h, record.y)
        self.end_formula, self.dense_formula = step.end, dense_coefficients(self.method, self.system, step.stages)
        self.dense = self.like(self.dense_formula)
        inverse_step = interval.inverse_step if self.timed else self.inverse_step
        self.value = interval.interpolate(inverse_step, self.time, record.y, self.dense)

    @contextlib.contextmanager
    def each_new_block(self) -> Iterator[None]:
        k, loaded = self.k, self.k.variable()
        with k.when(g.apply("ne", loaded, self.record.member + 1)):
            self.load_block()
            place = self.member * len(Progress._fields) + Progress._fields.index("outputs")
            k.assign({loaded: self.record.member + 1, self.written: k.read("report", place, 1, F64)})
            yield
        self.load_segment(self.record.segment)

    @contextlib.contextmanager
    def each_output(self) -> Iterator[None]:
        k = self.k
        k.assign({self.output: self.record.first_output, self.inverse_step: self.interval.inverse_step})
        with k.repeat(self.due):
            time = self.read("outputs", self.held_output(self.output))
            k.assign({self.time: g.where(self.due, time, self.interval.start)})
            yield
            k.assign({self.output: self.output + self.due})


class AdjointSweep(_DerivativeSweep):
    def _accumulate(self, mask: Node, array: str, index: Operand, value: Node) -> None:
        """Add to an entry of the gradient of one of the `ROW_ARRAYS`."""
        k = self.k
        row = g.where(k.setting(f"{array}_stride"), self.member, self._shared_row())
        k.write(mask, f"d_{array}", row * k.setting(f"{array}_size") + index * value.size, value, add=True)

    def _shared_row(self) -> Node:
        """The gradient of an array that the members share has a row for each lane of each job."""
        return self.k.setting("job") * self.variant.lanes + self.k.lane()

    def build(self) -> Compiled:
        k, record, live = self.k, self.record, self.live
        adjoint, [prepared_sum] = self.vector(), self.like(self.prepared[:1])
        direct = [record.y, *self.dense, *self.times]
        sums = dict(zip(direct, self.like(direct), strict=True))  # what this step's outputs add to their cotangents
        with k.reading_records(reverse=True):
            with self.each_new_block():
                k.assign({adjoint: 0.0, prepared_sum: 0.0})
            k.assign(dict.fromkeys(sums.values(), 0.0))
            if self.timed:
                k.assign(dict(zip(self.dense, self.dense_formula, strict=True)))
            with self.each_output():
                cotangent = k.read("ys", self.output_offset(self.output), self.n, self.dtype)
                *parts, by_time = vjp([(self.value, g.where(self.due, cotangent, 0.0))], [*direct, self.time])
                if self.timed:
                    self._accumulate(self.due, "outputs", self.held_output(self.output), by_time)
                k.assign({x: x + part for x, part in zip(sums.values(), parts, strict=True)})

            seeds = [(self.end_formula, adjoint), *zip(self.dense_formula, (sums[x] for x in self.dense), strict=True)]
            others = [*self.times, *self.rows.values()]
            by_state, by_prepared, *rest = vjp(seeds, [record.y, self.prepared[0], *others])
            kept = dict(zip(others, self.like(rest), strict=True))
            k.assign(
                {
                    adjoint: g.where(live, by_state + sums[record.y], adjoint),
                    prepared_sum: g.where(live, prepared_sum + by_prepared, prepared_sum),
                    **dict(zip(kept.values(), rest, strict=True)),
                }
            )
            if self.timed:
                origin, start, stop = (kept[x] + sums[x] for x in self.times)
                self._accumulate(live, "origin", 0, origin)
                self._accumulate(live & record.entering, "breakpoints", record.segment, start)
                self._accumulate(live & record.landing, "breakpoints", record.segment + 1, stop)
            for name, row in self.rows.items():
                self._accumulate(live, name, record.segment, kept[row])
            if self.needs.impulses:
                self._accumulate(live & record.entering, "impulses", record.segment, adjoint)
            first = live & record.entering & (record.segment < 1)
            with k.when(first):
                self._finish(first, adjoint, prepared_sum)
        return k.compile()

    def _finish(self, mask: Node, adjoint: Node, prepared_sum: Node) -> None:
        self._accumulate(mask, "y0", 0, adjoint)
        [gradient] = self.k.keep(*vjp([(self.model.inlined_prepare(self.inputs), prepared_sum)], self.inputs[:1]))
        start = 0
        for i in self.model.active:
            row, size = self.member if self.variant.batched[i] else self._shared_row(), self.graph.inputs[i].size
            self.k.write(mask, f"d_input{i}", row * size, gradient[start : start + size], add=True)
            start += size


class TangentSweep(_DerivativeSweep):
    def _tangent(self, array: str, index: Operand, like: Node | None = None) -> Node:
        return self.read(array, index, like, "d_")

    def build(self) -> Compiled:
        k, record, live = self.k, self.record, self.live
        moving = [record.y, self.prepared[0], *self.times, *self.rows.values()]
        tangents = dict(zip(moving, self.like(moving), strict=True))
        state, end, dense = tangents[record.y], self.vector(), self.like(self.dense)
        with k.reading_records(reverse=False):
            with self.each_new_block():
                given = g.concatenate(self.read_inputs(self.model.active, "d_"), self.dtype)
                [change] = jvp([self.model.inlined_prepare(self.inputs)], {self.inputs[0]: given})
                k.assign({state: self._tangent("y0", 0, state), tangents[self.prepared[0]]: change})
            if self.timed:
                start = g.where(record.entering, self._tangent("breakpoints", record.segment), 0.0)
                stop = g.where(record.landing, self._tangent("breakpoints", record.segment + 1), 0.0)
                times = self._tangent("origin", 0), start, stop
                k.assign({tangents[x]: value for x, value in zip(self.times, times, strict=True)})
            for name, row in self.rows.items():
                k.assign({tangents[row]: self._tangent(name, record.segment, row)})
            if self.needs.impulses:
                impulse = self._tangent("impulses", record.segment, state)
                k.assign({state: g.where(record.entering, state + impulse, state)})
            changes = dict(zip((end, *dense), jvp([self.end_formula, *self.dense_formula], tangents), strict=True))
            k.assign(changes | (dict(zip(self.dense, self.dense_formula, strict=True)) if self.timed else {}))
            with self.each_output():
                along = tangents | dict(zip(self.dense, dense, strict=True))
                along |= {self.time: self._tangent("outputs", self.held_output(self.output))} if self.timed else {}
                k.write(self.due, "ys", self.output_offset(self.output), jvp([self.value], along)[0])
            k.assign({state: g.where(live, end, state)})
        return k.compile()
