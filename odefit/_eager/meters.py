"""Where the norms of a trial step are taken. A meter is the namespace `xp` for its own kind of vector."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._ode import steps
from .._ode.steps import Scalar, Step, Vector
from .scalars import PerMember
from .stepper import Stepper
from .system import moved

_MOST_HOST_COMPONENTS = 4096


class Meter(Protocol):
    def vector(self, x: Tensor) -> Vector:
        """A tensor like the state, as a vector. Autograd must be off."""

    def tensor(self, x: Vector) -> Tensor: ...

    def constant(self, values: NDArray[np.float64]) -> Vector:
        """Host numbers, one for each component or one for all."""

    def factor(self, values: PerMember) -> Any:
        """Host numbers in a form that multiplies a vector."""

    def choose(self, mask: PerMember, yes: Vector, no: Vector) -> Vector: ...

    def rms(self, x: Vector) -> Scalar: ...

    def read(self, norms: Sequence[Scalar]) -> Sequence[PerMember]:
        """The one place where the host waits for the device."""

    def untracked(self) -> AbstractContextManager[Any]:
        """The cheapest mode for work whose only results are vectors."""


class DeviceMeter:
    """Vectors are tensors, and only their norms travel to the host."""

    maximum, minimum, where = staticmethod(torch.clamp_min), staticmethod(torch.clamp_max), staticmethod(torch.where)
    untracked = nullcontext

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._like = stepper, stepper.task.y0

    def vector(self, x: Tensor) -> Tensor:
        return x

    def tensor(self, x: Vector) -> Any:
        return x

    def constant(self, values: NDArray[np.float64]) -> Vector:
        return moved(torch.from_numpy(values), self._like)

    def factor(self, values: PerMember) -> Any:
        return moved(self._stepper.scalar(values), self._like)

    def choose(self, mask: PerMember, yes: Vector, no: Vector) -> Vector:
        return self._stepper.choose(mask, yes, no)

    def rms(self, x: Vector) -> Scalar:
        return torch.linalg.vector_norm(x, dim=-1) / math.sqrt(x.shape[-1])

    def read(self, norms: Sequence[Scalar]) -> Sequence[PerMember]:
        return list(torch.stack(list(norms)).cpu().numpy().astype(np.float64))


class HostMeter:
    """For one small system on the CPU, vectors are NumPy views, whose operations cost a third of torch's."""

    maximum, minimum = np.maximum, np.minimum
    vector, tensor = staticmethod(Tensor.numpy), staticmethod(torch.from_numpy)
    untracked = torch.inference_mode

    def __init__(self, stepper: Stepper) -> None:
        self._dtype = np.float32 if stepper.task.y0.dtype == torch.float32 else np.float64

    def constant(self, values: NDArray[np.float64]) -> Vector:
        return values.astype(self._dtype)

    def factor(self, values: PerMember) -> Any:
        return float(values)

    def choose(self, mask: PerMember, yes: Vector, no: Vector) -> Vector:
        return yes if mask else no

    def rms(self, x: Vector) -> Scalar:
        return np.float64(math.sqrt(float(x.dot(x)) / len(x)))

    def read(self, norms: Sequence[Scalar]) -> Sequence[PerMember]:
        return norms


def meter_for(stepper: Stepper) -> Meter:
    task = stepper.task
    is_small = task.y0.is_cpu and not stepper.ensemble and task.size <= _MOST_HOST_COMPONENTS
    return HostMeter(stepper) if is_small else DeviceMeter(stepper)


def largest_eigenvalue(meter: Meter, step: Step, allowed: Vector) -> Scalar:
    """An estimate for the Jacobian, from the last two stages of an explicit step. It is zero for an implicit one."""
    if not step.last_points:
        return meter.rms(0 * allowed)
    stages, points = [meter.vector(x) for x in step.stages[-2:]], tuple(map(meter.vector, step.last_points))
    change, plan = steps.stiffness_norms(meter, Step(step.end, stages, step.error, points), allowed)
    return change / plan
