"""Small operations on vectors, and the one way to bring numbers to the host."""

from collections.abc import Callable

import torch
from torch import Tensor

norm: Callable[..., Tensor] = torch.linalg.vector_norm  # Tensor.norm spends longer in Python than in the sum


def read(*values: Tensor) -> list[float]:
    """Bring 0-d tensors and short vectors to the host, in one flat packet. The host waits for the device here."""
    if values[0].is_cpu:
        return read_cpu(values)
    return torch.cat([value.reshape(-1) for value in values]).tolist()


def read_cpu(values: tuple[Tensor, ...]) -> list[float]:
    """On the CPU there is nothing to wait for, and one value at a time is several times faster."""
    numbers: list[float] = []
    for value in values:
        if value.ndim:
            numbers += value.tolist()
        else:
            numbers.append(value.item())
    return numbers


def largest(vector: Tensor) -> Tensor:
    """The largest absolute entry."""
    return vector.abs().max()


def scattered(count: int, like: Tensor) -> Tensor:
    """Fixed numbers of size 0.5 to 1.5 and either sign with no pattern, drawn without touching any random state."""
    generator = torch.Generator().manual_seed(count)
    uniform = 2 * torch.rand(count, generator=generator, dtype=torch.float32, device="cpu") - 1
    return (uniform + 0.5 * uniform.sign()).to(like)
