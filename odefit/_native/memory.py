"""The memory that kernels work in."""

import ctypes
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .kernel import Compiled

_CPU = torch.device("cpu")


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=_CPU)


def address_of(values: NDArray[Any]) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(values.data)) if values.size else 0


class Records:
    """A tape, and how many records it holds."""

    def __init__(self, size: int) -> None:
        self._memory, self.count = _allocate(size), 0
        self.address = self._memory.data_ptr()


class Workspace:
    """A kernel's state, at first zero, and its scratch memory."""

    def __init__(self, kernel: Compiled) -> None:
        self.size = -(-kernel.state_bytes // 64) * 64
        self._memory = _allocate(self.size + kernel.scratch_bytes)
        self.state = self._memory.data_ptr()
        self.scratch = self.state + self.size
        ctypes.memset(self.state, 0, self.size)

    def save(self) -> bytes:
        return ctypes.string_at(self.state, self.size)

    def load(self, state: bytes) -> None:
        ctypes.memmove(self.state, state, self.size)
