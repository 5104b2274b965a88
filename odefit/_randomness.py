"""Saves and restores random number generators, so that a call can be repeated with the same draws."""

import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
import torch

Saved = dict[str, Any]  # tensors, arrays and numbers only, so that a checkpoint can hold it


class Randomness:
    """Torch's default generators on the CPU and on `device`, and `generators`.

    Args:
        beyond_torch: Whether the global generators of Python and NumPy count too.
    """

    def __init__(self, device: torch.device, generators: Iterable[torch.Generator], beyond_torch: bool) -> None:
        self._device, self._beyond_torch = device, beyond_torch
        self._device_module = getattr(torch, device.type) if device.type in ("cuda", "mps", "xpu") else None
        self._generators = [torch.default_generator, *generators]

    @classmethod
    def of_fit(cls, device: torch.device, data: Any) -> Self:
        """All that a loss, or a data loader `data`, may draw from."""
        sampler, batch_sampler = getattr(data, "sampler", None), getattr(data, "batch_sampler", None)
        owners = data, sampler, getattr(sampler, "sampler", None), getattr(batch_sampler, "sampler", None)
        found = [getattr(owner, "generator", None) for owner in owners]
        return cls(device, [each for each in found if isinstance(each, torch.Generator)], beyond_torch=True)

    def get(self) -> Saved:
        saved: Saved = {"torch": [generator.get_state() for generator in self._generators]}
        if self._device_module is not None:
            saved[self._device.type] = self._device_module.get_rng_state(self._device)
        if self._beyond_torch:
            saved["python"], saved["numpy"] = random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002
        return saved

    def set(self, saved: Saved) -> None:
        for generator, state in zip(self._generators, saved["torch"], strict=False):
            generator.set_state(state)
        if self._device_module is not None and self._device.type in saved:
            self._device_module.set_rng_state(saved[self._device.type], self._device)
        if self._beyond_torch:
            random.setstate(saved["python"])
            np.random.set_state(saved["numpy"])  # noqa: NPY002

    def seed(self, seed: int) -> None:
        """Seed the global generators. Unlike `torch.manual_seed`, this leaves those of other devices alone."""
        torch.default_generator.manual_seed(seed)
        if self._device_module is not None:
            self._device_module.set_rng_state(torch.Generator(self._device).manual_seed(seed).get_state(), self._device)
        if self._beyond_torch:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002

    @contextmanager
    def replaying(self, saved: Saved) -> Iterator[None]:
        """Draw from `saved` inside the block, then go on as if nothing had been drawn."""
        before = self.get()
        self.set(saved)
        try:
            yield
        finally:
            self.set(before)


class RandomState:
    """The present state of torch's generators, which are those that a solve follows."""

    def __init__(self, device: torch.device, generators: Iterable[torch.Generator] = ()) -> None:
        self._randomness = Randomness(device, generators, beyond_torch=False)
        self._saved = self._randomness.get()
        self._tensors = [*self._saved["torch"], *(state for key, state in self._saved.items() if key != "torch")]

    def matches(self, other: "RandomState") -> bool:
        return len(self._tensors) == len(other._tensors) and all(map(torch.equal, self._tensors, other._tensors))

    def revisited(self) -> AbstractContextManager[None]:
        """Draw from this state inside the block, and leave the present one as it is."""
        return self._randomness.replaying(self._saved)
