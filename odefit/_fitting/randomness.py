"""The state of every random number generator that a loss or a data loader may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


class Randomness:
    """The global generators of Python, NumPy, torch and the device, and those that `data` carries."""

    def __init__(self, device: torch.device, data: Any = None) -> None:
        self.device = device
        module = getattr(torch, device.type, None) if device.type in ("cuda", "mps", "xpu") else None
        self._device_module = module if hasattr(module, "get_rng_state") else None
        sampler = getattr(data, "sampler", None)
        batch_sampler = getattr(data, "batch_sampler", None)
        owners = data, sampler, getattr(sampler, "sampler", None), getattr(batch_sampler, "sampler", None)
        found = [getattr(owner, "generator", None) for owner in owners]
        self._generators = [torch.default_generator, *(each for each in found if isinstance(each, torch.Generator))]

    def get(self) -> RandomState:
        state: RandomState = {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),  # noqa: NPY002
            "torch": [generator.get_state() for generator in self._generators],
        }
        if self._device_module is not None:
            state[self.device.type] = self._device_module.get_rng_state(self.device)
        return state

    def set(self, state: RandomState) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])  # noqa: NPY002
        for generator, saved in zip(self._generators, state["torch"], strict=False):
            generator.set_state(saved)
        if self._device_module is not None and self.device.type in state:
            self._device_module.set_rng_state(state[self.device.type], self.device)

    @contextmanager
    def replaying(self, state: RandomState) -> Iterator[None]:
        """Draw from `state` for a while, then go on as if nothing had been drawn."""
        before = self.get()
        self.set(state)
        try:
            yield
        finally:
            self.set(before)
