"""Models and data that the tests of this folder share. The data come from closed forms or SciPy."""

import numpy as np
import torch
from scipy.integrate import solve_ivp

import odefit

PREDATION = np.array([1.5, 1.0, 3.0, 1.0])


def tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64)


def decay(t, y, p):
    return -p["k"] * y


def predation(t, y, p):
    return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]


def reference(f, y0, ts, p):
    return solve_ivp(f, (ts[0], ts[-1]), y0, "DOP853", ts, args=(p,), rtol=1e-12, atol=1e-12).y.T


def noisy(values, sigma, seed=0):
    return values + sigma * np.random.default_rng(seed).standard_normal(np.shape(values))


def linear_model(design, observed, sigma=None):
    return lambda b: odefit.Residuals(tensor(design) @ b, observed, sigma)


def ordinary_least_squares(design, observed):
    """The estimate, its covariance and the degrees of freedom, by the textbook."""
    inverse = np.linalg.pinv(design / np.linalg.norm(design, axis=0)) / np.linalg.norm(design, axis=0)[:, None]
    estimate, freedom = inverse @ observed, len(design) - design.shape[1]
    return estimate, np.sum((design @ estimate - observed) ** 2) / freedom * inverse @ inverse.T, freedom


def gaussian_nll(predicted, observed, sigma):
    return (0.5 * ((predicted - tensor(observed)) / sigma) ** 2 + torch.as_tensor(sigma).log()).sum()
