"""Warns when a gradient misses a jump term.

Where f jumps at a time that moves with the parameters, the true gradient has a term for that movement. It is included
for a comparison of `t` itself. For a switch on the state, or a periodic one, it is not. Most such switches are harmless
(f is continuous across them, or the solution never gets there), so this looks for an actual jump between outputs.
"""

from typing import Any

import torch
from torch import Tensor

from .._errors import warn
from .._inputs import to_tensor
from .._recording.field import make_tape
from .._recording.operations import COMPARISONS, STEPS, describe
from .._recording.switches import find_switches
from .._recording.tape import GRADIENT, STATE, T_SLOT, TIME, Y_SLOT, Call, Site, Tape, assemble, fill, operand_slots
from .._task import DIRECTION, ORIGIN, Task
from .state import Start

_MOST_POINTS, _MOST_CROSSINGS = 256, 4
_MOST_ELEMENTS = 2**20
_CPU = torch.device("cpu")


def _switches(tape: Tape) -> list[int]:
    """The positions of the calls whose results jump at times that the solver does not know."""
    if "jumps" not in tape.derived:
        known = find_switches(tape)
        landed = {c.position for c in known.crossings} | {s.position for s in known.samplings}
        tape.derived["jumps"] = [
            position
            for position, call in enumerate(tape.calls)
            if call.outputs
            and position not in landed
            and tape.slots[call.outputs[0]].depends & (TIME | STATE)
            and _jumps(call)
        ]
    positions: list[int] = tape.derived["jumps"]
    return positions


def _jumps(call: Call) -> bool:
    name = describe(call.function).name
    return name in COMPARISONS or name in STEPS or (name == "sample" and call.args[0][2] == "previous")


def _side(call: Call, values: list[Any]) -> Tensor:
    """A number that changes just when the call's result jumps."""
    name, result = describe(call.function).name, values[call.outputs[0]].double()
    if name in ("remainder", "fmod", "frac"):
        period = 1.0 if name == "frac" else fill(call.args[1], values)
        result = ((fill(call.args[0], values) - result) / period).round()
    side: Tensor = result.reshape(-1)
    return side


def warn_of_missed_jumps(start: Start, task: Task, ys: Tensor) -> None:
    field = start.field
    tape = field.tape or make_tape(field.recorder, None)
    depends = field.recorder.depends
    positions = [
        i for i in _switches(tape) if any(depends[slot] & (STATE | GRADIENT) for slot in operand_slots(tape.calls[i]))
    ]
    if not positions or task.outputs * task.size > 64 * _MOST_ELEMENTS:
        return
    if field.tape is not None:
        # The search costs milliseconds, so in a fit it runs on the 1st, 2nd, 4th, ... solve.
        key, last, count = (field.code, tuple(field.numbers)), *tape.derived.get("searches", (None, 0))
        count = count + 1 if key == last else 1
        tape.derived["searches"] = key, count
        if count > 8 and count & (count - 1):
            return
    with torch.no_grad():
        site = _find_jump(start, task, ys, positions) if field.tape else _find_branch(start, task, ys)
    if site is not None:
        warn(
            f"f jumps where the solution crosses a switch ({site}). The solution is accurate, but its gradient misses "
            "the jump term from that crossing moving with the parameters. Smooth the switch, as in "
            "torch.sigmoid((y - threshold) / width), or write it as a comparison of t itself."
        )


def _points(task: Task, ys: Tensor) -> tuple[Tensor, Tensor]:
    """Some members, and for each of them some outputs as rows (t, y), starting with t0."""
    members, size = task.members or 1, task.size
    count = min(task.outputs, max(min(_MOST_POINTS, _MOST_ELEMENTS // size), 1))
    columns = torch.linspace(task.outputs - 1, 0, count).round().long().flip(0)
    rows = torch.linspace(0, members - 1, min(members, 4)).round().long()
    clock = task.clock.detach().expand(members, -1)[rows]
    distances = torch.cat([0 * clock[:, :1], clock[:, -task.outputs :][:, columns]], dim=1)
    states = torch.cat(
        [task.y0.detach().reshape(-1, 1, size).expand(members, -1, -1), ys.detach().reshape(members, -1, size)], dim=1
    )
    states = states[rows.to(ys.device)][:, torch.cat([torch.tensor([0]), columns + 1]).to(ys.device)]
    times = clock[:, ORIGIN, None] + clock[:, DIRECTION, None] * distances
    return rows, torch.cat([times[..., None], to_tensor(states, "ys", torch.float64, _CPU)], dim=2)


def _locate(probe: Any, before: Tensor, after: Tensor, rounds: int) -> bool:
    """Bisect between two points on different sides of a switch, and tell whether f's change survives."""
    (side, low), (_, high) = probe(before), probe(after)
    changes = []
    for _ in range(rounds):
        middle = (before + after) / 2
        found, slope = probe(middle)
        if torch.equal(found, side):
            before, low = middle, slope
        else:
            after, high = middle, slope
        changes.append((high - low).abs())
    noise = 100 * torch.finfo(low.dtype).eps * (low.abs() + high.abs())
    return bool(((changes[-1] > 0.5 * changes[-7]) & (changes[-1] > noise)).any())


def _find_jump(start: Start, task: Task, ys: Tensor, positions: list[int]) -> Site | None:
    field = start.field
    tape: Any = field.tape
    like = start.y0.detach().reshape(-1)[:1].cpu()
    for member, points in zip(*_points(task, ys), strict=True):
        inputs = [
            (x[member] if varies else x).detach().cpu() for x, varies in zip(field.inputs, field.batched, strict=True)
        ]
        given = [*zip(tape.inputs, inputs, strict=True), *zip(tape.numbers, field.numbers, strict=True)]

        def evaluate(point: Tensor) -> tuple[list[Tensor], Tensor]:
            t, y = point[0].to(like), point[1:].to(like).view(field.shape)
            values = tape.run([*given, (T_SLOT, t), (Y_SLOT, y)], lift=y)  # noqa: B023
            return [_side(tape.calls[i], values) for i in positions], assemble(fill(tape.result, values), y)

        points = points[points.isfinite().all(dim=1)]
        for k, sides in enumerate(torch.vmap(evaluate)(points)[0]):

            def probe(point: Tensor, k: int = k) -> tuple[Tensor, Tensor]:
                sides, slope = evaluate(point)
                return sides[k], slope

            for i in (sides[1:] != sides[:-1]).any(dim=1).nonzero()[:_MOST_CROSSINGS, 0].tolist():
                if _locate(probe, points[i], points[i + 1], 14):
                    return field.site(positions[k])
    return None


def _find_branch(start: Start, task: Task, ys: Tensor) -> Site | None:
    """The same for an f without a tape, whose switches may differ from call to call."""

    def probe(point: Tensor) -> tuple[Tensor, Tensor]:
        state = point[1:].to(ys.dtype).to(ys.device).view(task.field.shape)
        field = start.record_at(float(point[0]), state)
        tape, values = make_tape(field.recorder, None), field.recorder.values
        moving = [
            i
            for i in _switches(tape)
            if any(field.recorder.depends[x] & (STATE | GRADIENT) for x in operand_slots(tape.calls[i]))
        ]
        sides = [_side(tape.calls[i], values).detach().cpu() for i in moving]
        return torch.cat([point[:0], *sides]), assemble(field.result, state).detach()

    points = _points(task, ys)[1][0]
    points = points[points.isfinite().all(dim=1)]
    points = points[torch.linspace(0, len(points) - 1, min(len(points), 32)).round().long()]
    sides = [probe(point)[0] for point in points]
    crossings = [i for i in range(len(sides) - 1) if not torch.equal(sides[i], sides[i + 1])]
    jumped = any(_locate(probe, points[i], points[i + 1], 14) for i in crossings[:_MOST_CROSSINGS])
    return start.field.obstacle if jumped else None
