"""Inference gives the same answers in any units. The expected values are those of linear least squares."""

import numpy as np
import pytest
import torch
from scipy import stats

import odefit
from odefit import Param, Problem, Residuals
from tests.fit_models import decay, noisy, ordinary_least_squares, tensor

TS = np.linspace(0, 4, 9)
DESIGN = np.column_stack([np.exp(-TS), np.ones(9)])
DATA = noisy(DESIGN @ [2.0, 0.5], 0.05)
UNITS = pytest.mark.parametrize("unit", [1e-15, 1e15])


@UNITS
def test_errors_profiles_and_bands(unit):
    problem = Problem(
        lambda t, y, p: (p[1] / unit**2 - y) * unit,
        lambda p: p[0] + p[1] / unit**2,
        TS / unit,
        DATA * unit,
        observe=lambda ys, p: ys * unit**2,
        atol=1e-9 / unit,
    )
    scale = np.array([1 / unit, unit])
    estimate, covariance, dof = ordinary_least_squares(DESIGN, DATA)
    errors, quantile = np.sqrt(covariance.diagonal()), stats.t.ppf(0.975, dof)
    result = odefit.fit_shooting(problem, scale)
    assert result.params.numpy() / scale == pytest.approx(estimate, rel=1e-5)
    assert odefit.uncertainty(problem, result).stderr.numpy() / scale == pytest.approx(errors, rel=1e-4)
    upper = odefit.profile(problem, result, "params[1]").interval[1]
    assert upper / unit == pytest.approx(estimate[1] + quantile * errors[1], rel=1e-4)
    band = problem.band(result, [0.0])
    assert (band.upper - band.predicted).item() / unit == pytest.approx(quantile * covariance.sum() ** 0.5, rel=1e-4)
    assert [each.count for each in odefit.multistart(problem, scale, "lm", starts=3, seed=0).optima] == [3]


@UNITS
def test_a_parameter_at_zero_has_its_own_size(unit):
    def likelihood(x):
        return (x / unit).exp()

    def squared(x):
        return Residuals((x / unit) ** 2, -1.0, sigma=1.0)

    start = Param(0.0, lower=0.0)
    errors = odefit.uncertainty(likelihood, odefit.fit(likelihood, start), likelihood=True)
    assert errors.stderr.item() / unit == pytest.approx(1.0, rel=1e-3)
    upper = odefit.profile(squared, odefit.fit(squared, start, "lm"), "params").interval[1]
    assert upper / unit == pytest.approx(((1 + stats.chi2.ppf(0.95, 1)) ** 0.5 - 1) ** 0.5, rel=1e-3)


def test_a_small_parameter_that_the_tolerance_moves_is_not_hidden_by_a_large_one():
    def loss(p):
        ys = odefit.solve(decay, 1.0, 1e12 * TS, p, method="euler", dt=5e11).ys
        return (ys - tensor(np.exp(-TS))).square().sum() + (p["other"] - 1) ** 2

    check = odefit.check_tolerance(
        loss, odefit.fit(loss, {"k": Param(1e-12, scale="log"), "other": torch.tensor(1.0).double()})
    )
    assert check.moved
    assert "shifts k." in check.message


@pytest.mark.parametrize(("unit", "moved"), [(1.0, False), (1e-9, True), (1e-15, True)])
def test_an_atol_that_is_too_large_for_the_states_is_exposed(unit, moved):
    problem = Problem(decay, unit, 3 * TS, unit * noisy(np.exp(-3 * TS), 0.002), atol=1e-9)
    check = odefit.check_tolerance(problem, odefit.fit(problem, {"k": 0.8}, "lm"))
    assert check.moved == ("atol" in check.message) == moved


def test_so_is_one_that_a_hundredth_of_it_does_not_cure():
    problem = Problem(decay, 1e-15, 3 * TS, 1e-15 * noisy(np.exp(-3 * TS), 0.002), atol=1e-3)
    result = odefit.fit(problem, {"k": 0.8}, "scipy:Nelder-Mead")
    assert odefit.check_tolerance(problem, result).moved
