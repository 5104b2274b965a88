"""Classic least-squares problems, with the starts and minima of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize

import odefit


class Classic(NamedTuple):
    residuals: Callable
    start: list
    minimum: float = 0.0

    def loss(self, x):
        return self.residuals(x).square().sum()

    def value_and_gradient(self, x):
        x = torch.tensor(x, requires_grad=True)
        loss = self.loss(x)
        return loss.item(), torch.autograd.grad(loss, x)[0].numpy()


def count(n, x):
    return torch.arange(1, n + 1, dtype=x.dtype, device=x.device)


def rosenbrock_residuals(x):
    return torch.cat([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


def rosenbrock(x):
    return rosenbrock_residuals(x).square().sum()


def freudenstein_roth(x):
    return torch.stack([-13 + x[0] + ((5 - x[1]) * x[1] - 2) * x[1], -29 + x[0] + ((x[1] + 1) * x[1] - 14) * x[1]])


def beale(x):
    return x.new_tensor([1.5, 2.25, 2.625]) - x[0] * (1 - torch.stack([x[1], x[1] ** 2, x[1] ** 3]))


def jennrich_sampson(x):
    i = count(10, x)
    return 2 + 2 * i - (i * x[0]).exp() - (i * x[1]).exp()


def helical_valley(x):
    theta = torch.atan(x[1] / x[0]) / (2 * math.pi) + 0.5 * (x[0] < 0)
    return torch.stack([10 * (x[2] - 10 * theta), 10 * (x[:2].norm() - 1), x[2]])


def bard(x):
    y = [0.14, 0.18, 0.22, 0.25, 0.29, 0.32, 0.35, 0.39, 0.37, 0.58, 0.73, 0.96, 1.34, 2.10, 4.39]
    u = count(15, x)
    return x.new_tensor(y) - x[0] - u / ((16 - u) * x[1] + torch.minimum(u, 16 - u) * x[2])


def box_3d(x):
    t = 0.1 * count(10, x)
    return (-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp())


def powell_singular(x):
    a, b, c, d = x
    return torch.stack([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def wood(x):
    a, b, c, d = x
    terms = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5]
    return torch.stack(terms)


def brown_dennis(x):
    t = count(20, x) / 5
    return (x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2


def brown_badly_scaled(x):
    return torch.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def powell_badly_scaled(x):
    return torch.stack([1e4 * x[0] * x[1] - 1, (-x[0]).exp() + (-x[1]).exp() - 1.0001])


def watson(x):
    t, j = count(29, x)[:, None] / 29, count(len(x), x)
    body = ((j - 1) * x * t ** (j - 2)).sum(1) - (x * t ** (j - 1)).sum(1) ** 2 - 1
    return torch.cat([body, x[:1], x[1:2] - x[:1] ** 2 - 1])


def variably_dimensioned(x):
    total = (count(len(x), x) * (x - 1)).sum()[None]
    return torch.cat([x - 1, total, total**2])


def penalty(x):
    return torch.cat([1e-5**0.5 * (x - 1), x.square().sum()[None] - 0.25])


def broyden_tridiagonal(x):
    padded = torch.nn.functional.pad(x, (1, 1))
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


CLASSICS = {
    "rosenbrock": Classic(rosenbrock_residuals, [-1.2, 1.0]),
    "freudenstein_roth": Classic(freudenstein_roth, [0.5, -2.0], 48.9842),
    "powell_badly_scaled": Classic(powell_badly_scaled, [0.0, 1.0]),
    "brown_badly_scaled": Classic(brown_badly_scaled, [1.0, 1.0]),
    "beale": Classic(beale, [1.0, 1.0]),
    "jennrich_sampson": Classic(jennrich_sampson, [0.3, 0.4], 124.362),
    "helical_valley": Classic(helical_valley, [-1.0, 0.0, 0.0]),
    "bard": Classic(bard, [1.0, 1.0, 1.0], 8.21487e-3),
    "box_3d": Classic(box_3d, [0.0, 10.0, 20.0]),
    "powell_singular": Classic(powell_singular, [3.0, -1.0, 0.0, 1.0]),
    "wood": Classic(wood, [-3.0, -1.0, -3.0, -1.0]),
    "brown_dennis": Classic(brown_dennis, [25.0, 5.0, -5.0, -1.0], 85822.2),
    "watson": Classic(watson, [0.0] * 6, 2.28767e-3),
    "extended_rosenbrock": Classic(rosenbrock_residuals, [-1.2, 1.0] * 5),
    "penalty": Classic(penalty, [float(i) for i in range(1, 11)], 7.08765e-5),
    "variably_dimensioned": Classic(variably_dimensioned, [1 - i / 10 for i in range(1, 11)]),
    "broyden_tridiagonal": Classic(broyden_tridiagonal, [-1.0] * 10),
}

# SciPy's defaults stop short of the published minimum on several of these, so it is also run at tight tolerances.
SCIPY = {"bfgs": ("BFGS", {"gtol": 1e-8}), "lbfgs": ("L-BFGS-B", {"gtol": 1e-8, "ftol": 1e-15})}


def reached(problem, loss):
    return loss <= problem.minimum * (1 + 1e-5) + 1e-10


def our_losses(problem, optimizer):
    """The loss at every evaluation of a fit."""
    losses = []

    def loss(x):
        value = problem.loss(x)
        losses.append(value.item())
        return value

    odefit.fit(loss, problem.start, optimizer)
    return losses


def scipy_losses(problem, optimizer, tight=True):
    losses = []

    def loss(x):
        value, gradient = problem.value_and_gradient(x)
        losses.append(value)
        return value, gradient

    method, options = SCIPY[optimizer]
    minimize(loss, np.array(problem.start), jac=True, method=method, options=options if tight else {})
    return losses


def evaluations_to_reach(problem, losses):
    """How many evaluations it took to reach the published minimum, or None."""
    return next((index + 1 for index, loss in enumerate(losses) if reached(problem, loss)), None)
