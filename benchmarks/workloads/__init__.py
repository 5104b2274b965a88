"""The workloads of `benchmarks.peers`. Each contender imports its own library, so a new process pays only for that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Sets a contender up, and returns the call to time. That call returns a vector to check against the reference.
Setup = Callable[[], Callable[[], Any]]


@dataclass(frozen=True)
class Workload:
    title: str
    contenders: dict[str, Setup]  # ours first; "library: mode" gives a library several modes, of which the best counts
    reference: Callable[[], Any]
    targets: dict[str, float] = field(default_factory=dict)  # how many times faster than a library we mean to be
    # Modes at looser tolerances, for a peer that is more accurate than we are. Each counts if it is still as accurate.
    loosened: dict[str, Setup] = field(default_factory=dict)

    @property
    def setups(self) -> dict[str, Setup]:
        return self.contenders | self.loosened


def with_jax() -> tuple[Any, Any]:
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax, diffrax


def diffrax_gradient(
    loss: Callable[[Any, dict[str, Any]], Any], point: Any, mode: str, steps: int
) -> Callable[[], Any]:
    """The jitted loss and gradient of `loss(point, options of diffeqsolve)`, which takes at most `steps` steps."""
    jax, diffrax = with_jax()
    if mode == "forward":
        options = {"adjoint": diffrax.ForwardMode()}
        both = jax.jacfwd(lambda p: (loss(p, options),) * 2, has_aux=True)
    else:
        options = {"adjoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=steps), "max_steps": steps}
        both = lambda p: jax.value_and_grad(loss)(p, options)[::-1]  # noqa: E731
    compiled, point = jax.jit(both), jax.numpy.asarray(point)
    return lambda: np.asarray(compiled(point)[0])


def torch_gradient(loss: Callable[[Any], Any], point: Any) -> Callable[[], Any]:
    import torch

    p = torch.tensor(point, dtype=torch.float64, requires_grad=True)
    return lambda: torch.autograd.grad(loss(p), p)[0]


def complex_step(loss: Callable[[Any], Any], point: Any) -> Any:
    """A gradient with no cancellation, from a loss that takes complex numbers (Squire and Trapp, 1998)."""
    return np.array([loss(np.asarray(point) + 1e-30j * unit).imag / 1e-30 for unit in np.eye(len(point))])
