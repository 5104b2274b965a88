"""One fit over the ranks of a `torch.distributed` group.

Every rank runs the same optimizer on the same sums. Each exchange opens with a meeting of one fixed shape, and a rank
that leaves the fit, for whatever reason, attends one more to say why. So whichever exchange the others are waiting in,
they hear of it, and none waits for ever.
"""

import math
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ..optimizers._levenberg_marquardt import compress
from ..optimizers._objective import Need, Point
from ..optimizers._optimizer import Finished, Status
from .layout import ParameterLayout
from .objective import LossObjective
from .result import FitResult, History

PRECEDENCE = (None, Status.INTERRUPTED, Status.STOPPED)  # None stands for an exception


class Purpose(IntEnum):
    START = 0
    PROPOSE = 1
    SUM = 2
    LINEARIZE = 3
    FINISH = 4
    LEAVE = 5


class Ranks:
    """The meetings of one fit. As a context, it tells the other ranks of an exception."""

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"process_group must be a torch.distributed group that this process is in, not {group!r}. After "
                "init_process_group, pass torch.distributed.group.WORLD."
            )
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.first = dist.get_global_rank(group, 0)
        on_host = "gloo" in str(dist.get_backend(group))
        accelerator = None if on_host else torch.accelerator.current_accelerator()
        self.device = accelerator or torch.device("cpu")
        self.least = 0  # of the counts brought to the latest meeting
        self._agreed: Finished | None = None  # an ending that all have heard of
        self._closed = self._interrupted = False
        self._defers = False

    def __enter__(self) -> Self:
        # Ctrl-C mostly lands inside an exchange, which must be seen through. So the next meeting takes it up.
        in_main = threading.current_thread() is threading.main_thread()
        self._defers = in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._defers:
            signal.signal(signal.SIGINT, self._defer)
        return self

    def _defer(self, *_: object) -> None:
        self._interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second one is not put off

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._defers:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if error is not None and not self._closed:
            with suppress(Exception):  # the rank's own error says more than a lost connection
                self._gather(Purpose.LEAVE, (None, f"{type(error).__name__}: {error}"))

    def _gather(self, purpose: Purpose, note: Any, count: int = 0) -> tuple[list[int], list[Any]]:
        """Every rank's purpose and note."""
        own = torch.tensor([purpose, note is not None, count], device=self.device)
        packets, notes = [torch.empty_like(own) for _ in range(self.size)], [None] * self.size
        self._closed = True  # and stays so if the connection fails
        dist.all_gather(packets, own, self.group)
        purposes, noted, counts = torch.stack(packets).T.tolist()
        if any(noted):
            dist.all_gather_object(notes, note, self.group)
        self._closed, self.least = False, min(counts)
        return purposes, notes

    def _ending(self, purposes: list[int], notes: list[Any]) -> Finished:
        """The weightiest reason that a rank has given for leaving. Raises if it is an exception."""
        reasons: list[Any] = [(*notes[rank], rank) for rank, purpose in enumerate(purposes) if purpose == Purpose.LEAVE]
        status, message, rank = min(reasons, key=lambda each: (*PRECEDENCE, each[0]).index(each[0]))
        if status is None:
            self._closed = True
            raise RuntimeError(f"Rank {rank} left the fit with {message}")
        return Finished(status, message)

    def meet(self, purpose: Purpose, note: Any = None, count: int = 0) -> list[Any]:
        """Exchange notes. If this returns, every rank has come for the same purpose; otherwise it ends the fit."""
        if self._interrupted and purpose in (Purpose.PROPOSE, Purpose.LINEARIZE):
            self._interrupted = False
            raise KeyboardInterrupt
        purposes, notes = self._gather(purpose, note, count)
        if Purpose.LEAVE in purposes:
            self._agreed = self._ending(purposes, notes)
            raise KeyboardInterrupt if self._agreed.status == Status.INTERRUPTED else self._agreed
        if len(set(purposes)) > 1:
            self._closed = True
            raise RuntimeError(
                "The ranks' optimizers have taken different turns. Run the same version of torch with the same number "
                "of threads on each."
            )
        return notes

    def conclude(self, outcome: Finished) -> Finished:
        """The ending of all ranks, given this one's."""
        agreed, self._agreed = self._agreed, None
        return agreed or self._ending(*self._gather(Purpose.LEAVE, (outcome.status, outcome.message)))

    def same_result(self, result: FitResult) -> FitResult:
        """With the first rank's clock and counts."""
        evals, elapsed, history = self.meet(Purpose.FINISH, (result.evals, result.elapsed, dict(result.history)))[0]
        return replace(result, evals=evals, elapsed=elapsed, history=History(history))

    def from_first(self, x: Tensor) -> Tensor:
        shared = x.to(self.device, copy=True).contiguous()
        dist.broadcast(shared, self.first, self.group)
        return shared.to(x.device)

    def total(self, values: Tensor) -> Tensor:
        shared = values.to(self.device)
        dist.all_reduce(shared, group=self.group)
        return shared.to(values.device)

    def stacked(self, rows: Tensor) -> Tensor:
        own = rows.to(self.device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, self.group)
        return torch.cat(parts).to(rows.device)


class SharedObjective(LossObjective):
    """The sum of the ranks' losses, at the first rank's points."""

    def __init__(
        self,
        loss: Callable[..., Any],
        layout: ParameterLayout,
        data: Iterable[Any] | None,
        ranks: Ranks,
        optimizer: str,
    ) -> None:
        """`optimizer` describes the stages, which must be the same on every rank."""
        super().__init__(loss, layout, data)
        self.ranks, self._loss_dtype, self._plain = ranks, layout.dtype, False
        own = {
            "params": [(leaf.name, tuple(leaf.start.shape), leaf.start.dtype, leaf.spec.scale) for leaf in layout.free],
            "bounds": layout.box and (layout.box.lower.tolist(), layout.box.upper.tolist()),
            "optimizer": optimizer,
            "use of data": data is not None,
        }
        first, *others = ranks.meet(Purpose.START, own)
        for rank, other in enumerate(others, 1):
            for name in own:
                if other[name] != first[name]:
                    raise ValueError(
                        f"Every rank must pass the same {name}, but rank 0 has {first[name]!r:.150} and rank {rank} "
                        f"has {other[name]!r:.150}."
                    )
        self.start = layout.start = ranks.from_first(layout.start)  # each rank's Module has its own random weights

    @property
    def epochs(self) -> int:
        """Those of the rank with the most batches. The others begin theirs again meanwhile."""
        return self.ranks.least

    def conclude(self, outcome: Finished) -> Finished:
        return self.ranks.conclude(outcome)

    def compute(self, x: Tensor, need: Need, pause: Callable[[], None] = lambda: None) -> Point | None:
        ranks, opening, epochs = self.ranks, self._opening, super().epochs
        ranks.meet(Purpose.PROPOSE, count=epochs)
        x = ranks.from_first(x)  # machines of different makes round the same step differently
        point = super().compute(x, need, pause)
        if self._failed_anywhere(Purpose.SUM, point is None) or point is None:
            return None
        if opening is not None:
            for used, eps, dtype in ranks.meet(Purpose.START, (opening.used, self.eps, point.loss.dtype), epochs):
                opening.used |= used
                self.eps, self._loss_dtype = max(self.eps, eps), torch.promote_types(self._loss_dtype, dtype)
        gradient = point.known_gradient
        parts = [point.loss.reshape(1), *([] if gradient is None else [gradient])]
        total = ranks.total(torch.cat([part.to(self._loss_dtype) for part in parts]))
        return Point(x, total[0], None if gradient is None else total[1:].to(x.dtype), point.payload)

    def _failed_anywhere(self, purpose: Purpose, failed: bool) -> bool:
        failures = self.ranks.meet(purpose, self.failure if failed else None, super().epochs)
        for rank, failure in enumerate(failures):
            if failure is not None:
                self.failure = f"on rank {rank}, {failure}"
                return True
        return False

    def linearize(self, point: Point, by_rows: bool) -> tuple[Tensor, Tensor] | None:
        """A problem with the same steps as the whole one, from each rank's QR factor.

        Summing the normal equations instead would square the condition number.
        """
        linear = super().linearize(point, by_rows)
        if self._failed_anywhere(Purpose.LINEARIZE, linear is None) or linear is None:
            return None
        size = len(point.x)
        residuals, jacobian = compress(*linear)
        rows = torch.nn.functional.pad(
            torch.cat([jacobian, residuals[:, None]], dim=1), (0, 0, 0, size - len(jacobian))
        )
        rows = self.ranks.stacked(rows.where(linear[1].isfinite().all(), math.nan))
        return rows[:, size], rows[:, :size]
