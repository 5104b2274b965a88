"""Keeps a bounded number of a long computation's states, and finds the others again by recomputing."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

State = TypeVar("State")


class Checkpoints(Generic[State]):
    """At most `limit` evenly spaced states. `reverse` holds up to `limit` + log2(count) more while it runs."""

    def __init__(self, limit: int) -> None:
        self.limit = max(limit, 1)
        self.count = 0
        self._stride = 1
        self._saved: dict[int, State] = {}

    def offer(self, make: Callable[[], State]) -> None:
        """Call before each unit of work. `make` returns a state that nothing changes later."""
        if self.count % self._stride == 0 and len(self._saved) == self.limit:
            self._stride *= 2
            self._saved = {index: state for index, state in self._saved.items() if index % self._stride == 0}
        if self.count % self._stride == 0 and len(self._saved) < self.limit:
            self._saved[self.count] = make()
        self.count += 1

    def first(self) -> State:
        return self._saved[0]

    def everything(self) -> list[State] | None:
        """The state before each unit, if none had to be dropped."""
        return list(self._saved.values()) if len(self._saved) == self.count else None

    def reverse(self, advance: Callable[[int, State], State]) -> Iterator[tuple[int, State]]:
        """The state before each unit, last first. `advance(i, state)` does unit i again and returns a new state.

        Long gaps are halved, which costs O(count log count) work at worst (Griewank, 1992).
        """
        stack = list(self._saved.items())
        for wanted in reversed(range(self.count)):
            while (gap := wanted - stack[-1][0]) > 0:
                index, state = stack[-1]
                stop = index + (1 if gap <= self.limit else (gap + 1) // 2)
                for unit in range(index, stop):
                    state = advance(unit, state)
                stack.append((stop, state))
                del state
            yield stack.pop()
