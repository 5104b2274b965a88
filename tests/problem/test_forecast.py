"""Predictions through an `observe` that mixes times, and bands for the results of other losses."""

import numpy as np
import pytest
import torch
from scipy import stats

import odefit
from odefit import Batched, Problem, Residuals
from tests.fit_models import decay, noisy, tensor

DAYS = np.arange(1.0, 9.0)
P = {"k": 0.3}


def level(t):
    return 5 * np.exp(-0.3 * np.asarray(t, dtype=float))


def observing(observe, ts=DAYS):
    return Problem(decay, 5.0, ts, np.ones(len(ts)), t0=0, observe=lambda ys, p: observe(ys))


def daily_loss(ys):
    return -ys.diff(prepend=torch.full_like(ys[..., :1], 5.0))


@pytest.mark.parametrize(
    ("observe", "ts", "expected"),
    [
        (daily_loss, [9, 10, 11], lambda t: level(t - 1) - level(t)),
        (lambda ys: daily_loss(ys).clamp(min=0), [20], lambda t: level(t - 1) - level(t)),
        (daily_loss, [12, 3, 3], lambda t: level(t - 1) - level(t)),
        (lambda ys: ys.cumsum(0), [4, 15], lambda t: (level(1) - level(t + 1)) / (1 - np.exp(-0.3))),
        (lambda ys: ys / ys[0], [2.5, 30], lambda t: level(t) / level(1)),
        (lambda ys: ys / ys.max(), [2.5, 30], lambda t: level(t) / level(1)),
        (lambda ys: ys - ys.mean(), [2, 3], lambda t: level(t) - level(DAYS).mean()),
        (lambda ys: ys * tensor(DAYS), [8, 2], lambda t: level(t) * t),
        (torch.log, [-1.5], lambda t: np.log(level(t))),
    ],
)
def test_a_prediction_means_what_it_means_for_the_data(observe, ts, expected):
    assert observing(observe).predict(P, ts).tolist() == pytest.approx(expected(np.array(ts)), rel=1e-5)


@pytest.mark.parametrize(
    ("observe", "data_times", "ts"),
    [
        (daily_loss, DAYS, [8.5]),
        (daily_loss, DAYS, [1e9]),
        (daily_loss, DAYS**2, [81]),
        (lambda ys: ys.cummin(0).values, DAYS, [2.5]),
        (lambda ys: ys / ys.max(), DAYS, [0.5]),
        (lambda ys: ys / ys[-1], DAYS, [9]),
        (lambda ys: ys - ys.mean(), DAYS, [9]),
        (lambda ys: ys * tensor(DAYS), DAYS, DAYS + 1),
    ],
)
def test_or_it_is_refused(observe, data_times, ts):
    with pytest.raises(ValueError, match="observe mixes the rows"):
        observing(observe, data_times).predict(P, ts)


def test_each_experiment_is_continued_at_its_own_spacing():
    ts = Batched([DAYS, 2 * DAYS])
    problem = Problem(decay, 5.0, ts, np.ones((2, 8)), t0=0, observe=lambda ys, p: daily_loss(ys))
    expected = [level([3, 17]) - level([4, 18]), level([2, 16]) - level([4, 18])]
    np.testing.assert_allclose(problem.predict(P, [4, 18]), expected, rtol=1e-5)


def test_a_small_column_that_mixes_times_is_not_hidden_by_a_large_one():
    problem = Problem(
        decay, 5.0, DAYS, np.ones((8, 2)), t0=0, observe=lambda ys, p: torch.stack([ys, 1e-12 * ys.cumsum(0)], -1)
    )
    assert problem.predict(P, [9])[0, 1].item() / 1e-12 == pytest.approx(level(np.arange(1, 10)).sum())


def test_the_band_of_a_forecast_of_differences_is_that_of_a_mean():
    cases = noisy(np.full(8, 10.0), 1.0)
    problem = Problem(lambda t, y, rate: -rate + 0 * y, 5.0, DAYS, cases, t0=0, observe=lambda ys, p: daily_loss(ys))
    band = problem.band(odefit.fit(problem, 5.0, "lm"), [12])
    assert (band.lower.item(), band.upper.item()) == pytest.approx(
        stats.t.interval(0.95, 7, cases.mean(), stats.sem(cases))
    )


def test_a_band_needs_the_problems_own_minimum():
    data = level(DAYS) * np.exp(noisy(np.zeros(8), 0.2))
    problem = Problem(decay, 5.0, DAYS, data, t0=0)
    own = problem.band(odefit.fit(problem, P, "lm"))
    torch.testing.assert_close(
        problem.band(odefit.fit(lambda p: problem(p).value / 8, P)).upper, own.upper, rtol=1e-5, atol=0
    )
    logged = odefit.fit(lambda p: Residuals(problem.predict(p).log(), np.log(data)), P, "lm")
    with pytest.raises(ValueError, match="not a fit of this problem"):
        problem.band(logged)
    with pytest.raises(ValueError, match="not a fit of this problem"):
        problem.plot(logged, level=0.9)
