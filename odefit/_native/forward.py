"""The compiled step loop. Lanes step together, each with its own time, step size and fate."""

import math
from dataclasses import replace
from typing import Any, TypeVar

from .._ir import graph as g
from .._ir.graph import F64, Node
from .._ode import controller as control
from .._ode import gradient_control as shadow
from .._ode import steps
from .._ode.controller import Limits, Progress, Status, Trial
from .._ode.gradient_control import Path, Precision, Shadow
from .._ode.model import Graph
from .._ode.steps import curve_of
from .kernel import Compiled
from .sweep import Sweep
from .system import GraphSystem, Variant

Scalars = TypeVar("Scalars", Progress, Shadow)


def _merged(mask: Node, variables: Scalars, values: Scalars) -> dict[Node, Node]:
    return {old: g.where(mask, new, old) for old, new in zip(variables, values, strict=True) if new is not old}


class ForwardSweep(Sweep):
    def __init__(self, graph: Graph, variant: Variant) -> None:
        super().__init__(graph, variant, [True] * len(variant.batched))
        k = self.k
        self.limits = Limits._make(k.setting(name) for name in Limits._fields)
        self.at = Progress._make(k.variable() for _ in Progress._fields)
        self.running = g.eq(self.at.status, Status.RUNNING)
        self.y, self.slope = self.vector(), self.vector()
        self.knot, self.horizon, self.last_segment, self.upcoming = (k.variable() for _ in range(4))
        self.atol, self.floor = self.vector(), self.vector()
        self.rtol = g.cast(k.setting("rtol"), self.dtype)
        self.shadow = Shadow._make(k.variable() for _ in Shadow._fields)
        self.offset, self.activity, self.applied_gain = self.vector(), self.vector(), k.variable()
        self.attempt = g.trace(
            self._attempt, self.knot, self.knot, self.y, self.y, self.rtol, self.atol, *self.system.values
        )

    def _attempt(self, t: Node, h: Node, y: Node, slope: Node, *given: Node) -> list[Node]:
        rtol, atol, *values = given
        system = GraphSystem(self.model.rhs, *values)
        step = steps.take_step(self.method, system, t, h, y, slope if self.method.reuses_slope else None)
        allowed = steps.tolerance(g, y, step.end, rtol, atol)
        estimate = step.error() if self.method.adaptive else y - y
        change, move = steps.stiffness_norms(g, step, allowed) if self.method.reuses_slope else (0.0, g.const(1.0, F64))
        error = steps.error_norm(g, estimate, step.end, allowed)
        return [step.end, estimate, allowed, error, change / move, *step.stages]

    def build(self) -> Compiled:
        k, record = self.k, self.record
        block, begun = k.variable(), k.variable()
        first = k.setting("first") + block
        with k.writing_records(first < k.setting("stop")):
            with k.when(~begun):
                k.assign({record.member: first + k.lane(), begun: 1.0})
                self._begin()
            self._step()
            with k.when(self.running):
                k.assign({begun: 2.0})
            with k.when(begun < 2):
                for array, value in (("report", g.concatenate(self.at, F64)), ("ends", self.y)):
                    k.write(record.member < k.setting("stop"), array, self.member * value.size, value)
                k.assign({block: block + self.variant.lanes})
            k.assign({begun: begun - 1})
        return k.compile()

    def _begin(self) -> None:
        k, at = self.k, self.at
        self.load_block()
        last_segment = self.read("last_segment", 0)
        k.assign(
            {
                **dict(zip((*at, *self.shadow), (*Progress(), *Shadow()), strict=True)),
                at.status: g.where(self.record.member < k.setting("stop"), Status.RUNNING, Status.DONE),
                self.y: self.read("y0", 0, self.y),
                self.atol: k.read("atol", 0, self.n, self.dtype),
                self.floor: k.read("atol", self.n, self.n, self.dtype),
                self.last_segment: last_segment,
                self.horizon: self.read("breakpoints", last_segment + 1),
                self.upcoming: self.read("outputs", 0),
                self.activity: 0.0,
                self.applied_gain: 0.0,
            }
        )
        if self.method.adaptive:
            self.load_segment(at.segment)
            y = self.y + self.read("impulses", 0, self.y) if self.variant.impulses else self.y
            allowed, origin, direction = self.atol + self.rtol * abs(y), self.interval.origin, self.interval.direction
            slope = self.system.called(origin, y)
            pace = g.rms(slope / allowed)
            scouted = control.scouting_size(g, g.rms(y / allowed), pace, self.horizon)
            change = self.system.called(origin + direction * scouted, y + (direction * scouted) * slope) - slope
            size = control.first_size(g, self.method, self.limits, scouted, pace, g.rms(change / allowed))
            k.assign({at.step_size: size, at.evaluations: 2.0})

    def _step(self) -> None:
        k, at, record, span = self.k, self.at, self.record, self.interval
        k.assign({record.y: self.y, record.start: at.time})
        with k.when(self.running & at.entering):
            self._enter()
        target = g.where(self.running, control.next_time(g, self.method, self.limits, at, self.knot), at.time)
        k.assign({record.stop: target})
        given = (self.rtol, self.atol, *self.system.values)
        trial = self.attempt.call(span.t, span.h, record.y, self.slope, *given)
        end, estimate, allowed, error, eigenvalue, *stages = k.keep(*trial)
        slope = stages[-1]
        if self.method.adaptive:
            with k.when(k.setting("shadowed") & self.running & shadow.is_active(self.shadow)):
                self._step_shadow(Path(record.y, slope, end, estimate, eigenvalue), allowed, error)

        last = at.segment >= self.last_segment
        accepted, after = control.judge(
            g, self.method, self.limits, at, Trial(span.stop, self.knot, last, self.horizon, error, eigenvalue)
        )
        accepted = self.running & accepted
        changes: dict[Node, Any] = {
            **_merged(self.running, at, after),
            record.accepted: accepted,
            record.entering: accepted & at.entering,
            record.landing: after.entering,
            record.segment: at.segment,
            record.first_output: at.outputs,
            self.y: g.where(accepted, end, self.y),
        }
        if self.method.adaptive:
            changes[self.slope] = g.where(accepted, slope, self.slope)
        k.assign(changes)
        with k.when(record.accepted):
            self._write_outputs(stages)
            k.assign({record.stop_output: at.outputs})
            k.push_record()

    def _enter(self) -> None:
        k, at, y = self.k, self.at, self.record.y
        self.load_segment(at.segment)
        k.assign({self.knot: self.read("breakpoints", at.segment + 1)})
        if self.variant.impulses:
            k.assign({y: g.where(at.entering, y + self.read("impulses", at.segment, y), y)})
        if self.method.reuses_slope:
            k.assign({self.slope: g.where(at.entering, self.system.called(self.interval.t, y), self.slope)})

    def _step_shadow(self, state: Path, allowed: Node, error: Node) -> None:
        """Take the trial step with the shadow too, and let it raise `error`."""
        k, span, y, inputs = self.k, self.interval, state.y, self.inputs[0]
        precision = Precision._make(k.setting(name) for name in Precision._fields)
        prepared, offset, activity = self.like(self.prepared), self.offset, self.activity
        reach = shadow.reach(self.shadow, precision)
        gain, push = self.shadow.gain * reach, k.read("pattern", 0, self.n, self.dtype) * (abs(y) + self.floor)
        with k.when(g.apply("ne", gain, self.applied_gain)):
            direction = k.read("pattern", self.n, inputs.size, self.dtype)
            moved = self.model.prepare.call(
                inputs + gain * shadow.parameter_offset(g, inputs, direction), self.inputs[1]
            )
            k.assign({**dict(zip(prepared, moved, strict=True)), self.applied_gain: gain})
        afresh = self.shadow.lost | (self.at.entering & k.setting("reseeds"))
        carried = g.where(afresh, reach * push, offset)
        beside = y + (carried + shadow.kick(g, self.shadow, precision) * push)
        system = replace(self.system, active=prepared[0], passive=prepared[1])
        slope = system.called(span.t, beside) if self.method.reuses_slope else y
        end, estimate, _, _, eigenvalue, slope, *_ = self.attempt.call(
            span.t, span.h, beside, slope, self.rtol, self.atol, *system.values
        )
        share, least = (g.cast(x, self.dtype) for x in shadow.bounds(g, self.shadow, precision, self.at))
        its = Path(beside, slope, end, estimate, eigenvalue)
        gauges, next_activity = shadow.gauge(g, state, its, allowed, self.floor, activity, share, least)
        merged, pull, after = shadow.weigh(g, self.shadow, precision, gauges, error, self.at, span.stop)
        k.assign(
            {
                **_merged(shadow.is_active(self.shadow), self.shadow, after),
                error: merged,
                state.eigenvalue: g.where(merged > error, eigenvalue, state.eigenvalue),
                offset: g.where(merged <= 1, pull * (end - state.end), carried),
                activity: g.where(merged <= 1, next_activity, activity),
            }
        )

    def _write_outputs(self, stages: list[Node]) -> None:
        """An output at a knot belongs to the step that starts there, so it comes after a dose."""
        k, at = self.k, self.at
        limit = g.where(g.eq(at.status, Status.DONE), math.inf, self.interval.stop)
        due = self.record.accepted & (self.upcoming < limit)
        with k.when(due):
            pace, *curve = k.keep(self.interval.inverse_step, *curve_of(self.method, self.system, stages))
        with k.repeat(due):
            value = self.interval.interpolate(pace, self.upcoming, self.record.y, curve)
            k.write(due, "ys", self.output_offset(at.outputs), value)
            written = at.outputs + due
            upcoming = g.where(
                written < k.setting("outputs_size"), self.read("outputs", self.held_output(written)), math.inf
            )
            k.assign({at.outputs: written, self.upcoming: upcoming})
