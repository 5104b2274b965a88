"""Seeded problems whose least loss is known, in awkward units and from awkward starts.

Each family is a sum of squares of variables z of size 1. The fit sees x = unit * (z + shift), and the loss scaled and
offset. A result is judged by the family's own loss at z, in float64.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

import odefit


class Family(NamedTuple):
    residuals: Callable
    start: np.ndarray
    solution: np.ndarray | None  # None if the loss only tends to its least value
    least: float = 0.0
    power: int = 2  # of the residuals in the loss


def mixing(rng, size, condition):
    left, right = (np.linalg.qr(rng.normal(size=(size, size)))[0] for _ in range(2))
    return torch.tensor(left * np.geomspace(1, 1 / condition, size) @ right)


def linear(rng, single):
    size = rng.integers(1, 7)
    matrix = mixing(rng, size, 10 ** rng.uniform(0, 1.3 if single else 3))
    return Family(lambda z: matrix.to(z) @ z, 3 * rng.normal(size=size), np.zeros(size))


def many(rng, single):
    size = rng.choice([40, 80, 300])
    return Family(lambda z: z.asinh() + 0.3 * z.roll(1).asinh(), rng.normal(size=size), np.zeros(size))


def heavy_tails(rng, single):
    size = rng.integers(1, 5)
    matrix = mixing(rng, size, 5)
    return Family(lambda z: (matrix.to(z) @ z).asinh(), 10 * rng.normal(size=size), np.zeros(size))


def curved_valley(rng, single):
    steep = 10 ** rng.uniform(0, 1 if single else 2)
    return Family(lambda z: torch.stack([steep * (z[1] - z[0] ** 2), 1 - z[0]]), rng.normal(size=2), np.ones(2))


def quartic(rng, single):
    size = rng.integers(1, 4)
    matrix = mixing(rng, size, 3)
    return Family(lambda z: (matrix.to(z) @ z) ** 2, rng.normal(size=size), np.zeros(size))


def decay_plateau(rng, single):
    t = torch.linspace(0, 4, 12, dtype=torch.float64)
    start = np.array([rng.uniform(0.5, 2), 10 ** rng.uniform(0, 6)])
    return Family(lambda z: z[0] * (-z[1] * t.to(z)).exp() - (-t.to(z)).exp(), start, np.ones(2))


def saturation(rng, single):
    size = rng.integers(2, 4)
    start = np.append(0.5, rng.uniform(-30, 30, size - 1))
    return Family(lambda z: z.tanh() - 0.2, start, np.full(size, math.atanh(0.2)))


def logistic_growth(rng, single):
    t = torch.linspace(0, 5, 11, dtype=torch.float64)

    def curve(z):
        return 1 / (z[1] / z[0] + (10 - z[1] / z[0]) * (-z[0] * t.to(z)).exp())

    data = curve(torch.ones(2, dtype=torch.float64))
    return Family(lambda z: 1 / data.to(z) / 10 - 0.1 / curve(z), np.array([rng.uniform(0.5, 2), 0.0]), np.ones(2))


def saddle(rng, single):
    """The second variable starts where the loss has no slope along it, and its Jacobian has full rank."""
    start = np.array([rng.normal(), 0.0])
    return Family(lambda z: torch.stack([z[0], z[1] ** 2 - 1, z[1]]), start, np.array([0, 0.5**0.5]), 0.75)


def product_saddle(rng, single):
    return Family(lambda z: torch.stack([z[0] * z[1] - 1, z[2]]), np.array([0, 0, rng.normal()]), np.array([1, 1, 0]))


def redundant(rng, single):
    join = torch.mul if rng.random() < 0.5 else torch.add
    solution = np.array([2.0, 2.0, 0.0])
    return Family(lambda z: torch.stack([join(z[0], z[1]) - 4, z[2].sinh()]), rng.uniform(0.5, 3, 3), solution)


def kinks(rng, single):
    size = rng.integers(1, 4)
    matrix = mixing(rng, size, 3)
    return Family(lambda z: matrix.to(z) @ z, rng.normal(size=size), np.zeros(size), power=1)


def asymptote(rng, single):
    return Family(lambda z: torch.stack([z[0], 1 + (-z[1]).exp()]), rng.normal(size=2), None, 1.0)


FAMILIES = [
    *(linear, many, heavy_tails, curved_valley, quartic, decay_plateau, saturation, logistic_growth),
    *(saddle, product_saddle, redundant, kinks, asymptote),
]


@dataclass
class Case:
    name: str
    family: Family
    dtype: torch.dtype
    unit: torch.Tensor
    origin: torch.Tensor  # x at z = 0
    start: torch.Tensor
    bounds: tuple
    scale: float
    offset: float

    def z(self, x):
        return (x - self.origin.to(x)) / self.unit.to(x)

    def loss(self, x):
        return self.scale * (self.family.residuals(self.z(x)).abs().pow(self.family.power).sum() + self.offset)

    def residuals(self, x):
        constant = x.new_full((1,), abs(self.offset) ** 0.5)
        return odefit.Residuals(self.scale**0.5 * torch.cat([self.family.residuals(self.z(x)), constant]))

    def excess(self, result):
        """The loss above its least value, as a multiple of what the precision excuses."""
        residuals = self.family.residuals(self.z(result.params.double()))
        eps, power = torch.finfo(self.dtype).eps, self.family.power
        grain = (100 * eps * (self.origin / self.unit).abs().max().item()) ** power
        excused = max(
            1e-3 if self.dtype == torch.float32 else 1e-6 if power == 2 else 1e-5, 1e3 * eps * abs(self.offset), grain
        )
        return (residuals.abs().pow(power).sum().item() - self.family.least) / excused

    def fit(self, optimizer, **options):
        loss = self.residuals if optimizer == "lm" else self.loss
        return odefit.fit(loss, odefit.Param(self.start, *self.bounds), optimizer, progress=False, **options)

    def judge(self, result):
        """One of "right", "false success", "false failure" and "honest failure"."""
        if self.family.solution is None:
            return "false success" if result.success else "right"
        if result.success:
            return "right" if self.excess(result) <= 1 else "false success"
        return "false failure" if self.excess(result) <= 1e-3 else "honest failure"


def generate(seed, with_bounds=True):
    rng = np.random.default_rng(seed)
    make, single = FAMILIES[seed % len(FAMILIES)], rng.random() < 0.25
    dtype, family = torch.float32 if single else torch.float64, make(rng, single)
    bounded = rng.random() < 0.3 and with_bounds and family.solution is not None
    if bounded:
        family = with_a_pressed_variable(family, rng)
    size = len(family.start)
    unit = 10 ** rng.uniform(-9, 9, size) * rng.choice([-1, 1], size)
    if size > 10:  # only a few of many are in units of their own
        unit[rng.permutation(size)[3:]] = unit[0]
    # Each variable keeps its own zero, starts at zero, or lies far from zero as a date does.
    kind, far = rng.choice(3, size, p=[0.5, 0.35, 0.15]), 10 ** rng.uniform(1, 2 if single else 9, size)
    shift = np.choose(kind, [np.zeros(size), -family.start * (np.abs(family.start) < 50), far])

    def placed(z):
        return torch.tensor(unit * (z + shift)).to(dtype)

    bounds = None, None
    if bounded:
        room = 10 ** rng.uniform(0, 2, (2, size)) * np.where(rng.random((2, size)) < 0.3, np.inf, 1)
        low = np.minimum(family.start, family.solution) - room[0]
        high = np.maximum(family.start, family.solution) + room[1]
        low[-1] = 0.0
        bounds = placed(low).minimum(placed(high)), placed(low).maximum(placed(high))
    offset = 0.0 if rng.random() < 0.4 else rng.choice([-1, 1]) * 10 ** rng.uniform(-2, 1 if single else 8)
    units, origin, scale = torch.tensor(unit).to(dtype), placed(np.zeros(size)), 10 ** rng.uniform(-9, 9)
    return Case(make.__name__, family, dtype, units, origin, placed(family.start), bounds, scale, offset)


def with_a_pressed_variable(family, rng):
    """One more variable, whose minimum lies beyond its bound at zero."""
    return Family(
        lambda z: torch.cat([family.residuals(z[:-1]), z[-1:] + 1]),
        np.append(family.start, rng.choice([0.0, 1.0])),
        np.append(family.solution, 0.0),
        family.least + 1,
        family.power,
    )
