import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import odefit
from odefit import Batched, Dose, Param, Problem
from tests.fit_models import decay, noisy, tensor

TS = np.array([0.0, 1.0, 2.0, 4.0])
P = {"k": tensor(0.5)}
CURVE = 2 * np.exp(-0.5 * TS)
PAIR = np.stack([CURVE, 2 * CURVE], axis=1)


@pytest.mark.parametrize(
    "observed",
    [
        [2.5, None, 1.0, 0.0],
        [2.5, pd.NA, 1, 0],
        (2.5, float("nan"), 1.0, 0.0),
        torch.tensor([2.5, torch.nan, 1.0, 0.0]),
        np.array([2.5, None, 1, 0], dtype=object),
        np.ma.masked_array([2.5, 99.0, 1.0, 0.0], [False, True, False, False]),
        pd.Series([2.5, None, 1.0, 0.0], index=[3, 2, 1, 0]),
        pd.Series([2.5, pd.NA, 1.0, 0.0], dtype="Float64"),
    ],
    ids=lambda observed: type(observed).__name__,
)
def test_observations_are_read_by_position_with_missing_values(observed):
    residuals = Problem(decay, 2.0, pd.Series(TS, index=list("abcd")), observed)(P)
    assert residuals.count == 3
    np.testing.assert_allclose(residuals.vector, np.nan_to_num(CURVE - [2.5, np.nan, 1.0, 0.0]), atol=1e-6)


def test_a_frame_may_mix_nullable_columns_and_is_copied():
    frame = pd.DataFrame({"a": pd.array([2, None, 1, 0], dtype="Int64"), "b": PAIR[:, 1]})
    problem = Problem(decay, [2.0, 4.0], TS, frame)
    frame.iloc[0, 1] = 100.0
    expected = (CURVE[2] - 1) ** 2 + CURVE[3] ** 2
    assert problem(P).value.item() == pytest.approx(expected, rel=1e-5)
    assert pickle.loads(pickle.dumps(problem))(P).value.item() == pytest.approx(expected, rel=1e-5)


@given(st.lists(st.sampled_from([1.0, 1.5, 2.0, 3.0, 7.0]), min_size=1, max_size=8))
def test_times_may_be_unsorted_and_repeated(times):
    times = np.array(times)
    residuals = Problem(decay, 2.0, times, np.ones(len(times)))(P)
    np.testing.assert_allclose(residuals.vector, 2 * np.exp(-0.5 * (times - times.min())) - 1, atol=1e-6)


def test_hidden_state_and_fitted_initial_state():
    ts = np.linspace(0.5, 8, 12)
    central = 3 * 1.2 / (1.2 - 0.3) * (np.exp(-0.3 * ts) - np.exp(-1.2 * ts))

    def absorption(t, y, p):
        return [-p["ka"] * y[0], p["ka"] * y[0] - p["ke"] * y[1]]

    problem = Problem(absorption, lambda p: [p["dose"], 0.0], ts, central, observe=lambda ys, p: ys[:, 1], t0=0.0)
    result = odefit.fit(problem, {"ka": 1.5, "ke": 0.2, "dose": 2.0}, "lm")
    assert [float(value) for value in result.params.values()] == pytest.approx([1.2, 0.3, 3.0], rel=1e-5)
    assert problem.predict(result, [20.0, 0.0]).tolist() == pytest.approx([4 * np.exp(-6.0), 0.0], rel=1e-4)


@pytest.mark.parametrize("sigma", [0.5, [0.5, 2.0], np.arange(1.0, 9.0).reshape(4, 2)])
def test_known_noise_levels_weight_the_residuals(sigma):
    residuals = Problem(decay, [2.0, 4.0], TS, PAIR - 1, sigma=sigma)(P)
    np.testing.assert_allclose(residuals.vector, (np.ones((4, 2)) / sigma).ravel(), atol=1e-5)


@pytest.mark.parametrize("wrap", [Batched, list])
def test_ragged_experiments_share_parameters(wrap):
    times = [np.array([0.0, 3.0, 1.0]), np.array([2.0, 2.5, 3.0, 5.0, 5.0])]
    data = [y0 * np.exp(-0.5 * (t - t.min())) for y0, t in zip([1.0, 5.0], times, strict=True)]
    problem = Problem(
        decay, lambda p: Batched(p["y0"]), Batched(times), wrap(data), sigma=wrap([0.1 * d for d in data])
    )
    result = odefit.fit(problem, {"k": 1.0, "y0": [2.0, 2.0]}, "lm")
    assert problem(result.params).count == 8
    assert [float(result.params["k"]), *result.params["y0"].tolist()] == pytest.approx([0.5, 1.0, 5.0], rel=1e-5)


def test_a_wide_frame_with_a_row_for_each_experiment():
    starts = pd.Series([2.0, 4.0], index=[7, 3])
    problem = Problem(decay, Batched(starts), TS, pd.DataFrame(PAIR.T, index=starts.index))
    assert problem(P).vector.abs().max() < 1e-6
    assert len(problem.plot(P).axes) == 2


def test_replicates_as_batched_series():
    residuals = Problem(decay, 2.0, TS, Batched([CURVE - 1, CURVE + 2]))(P)
    np.testing.assert_allclose(residuals.vector, [1] * 4 + [-2] * 4, atol=1e-6)


def test_conditions_and_doses_may_depend_on_the_parameters():
    heat = np.array([1.0, 2.0])
    data = 3.0 * np.exp(-0.5 * heat[:, None] * (TS - 0.5)) * (TS > 0.5)
    options = {"params": lambda p: {"k": Batched(p["k"] * tensor(heat))}, "doses": lambda p: [Dose(0.5, p["amount"])]}
    result = odefit.fit(Problem(decay, 0.0, TS, data, **options), {"k": 1.0, "amount": 1.0}, "lm")
    assert [float(value) for value in result.params.values()] == pytest.approx([0.5, 3.0], rel=1e-5)


DATES = pd.date_range("2020-01-01", periods=4)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"observed": pd.DataFrame({"a": CURVE, "site": list("wxyz")})}, TypeError, "'site' of observed holds text"),
        ({"observed": pd.DataFrame({"a": CURVE, "b": ["1", "2", "3", "4"]})}, TypeError, "'b' of observed holds text"),
        ({"observed": pd.DataFrame({"day": DATES, "a": CURVE})}, TypeError, "'day' of observed holds dates"),
        ({"observed": [[1, 2], [1, "<LOQ"], [1, 2], [1, 2]]}, TypeError, "<LOQ"),
        ({"ts": pd.Series(DATES)}, TypeError, "ts holds dates"),
        ({"ts": pd.Series(DATES.tz_localize("UTC"))}, TypeError, "ts holds dates"),
        ({"ts": DATES - DATES[0]}, TypeError, "durations"),
        ({"ts": [datetime.date(2020, 1, day) for day in range(1, 5)]}, TypeError, "ts holds dates"),
        ({"ts": [0, None, 2, 3]}, ValueError, r"ts\[1\] is nan"),
        ({"ts": TS[:, None]}, ValueError, "vector of times"),
        ({"observed": PAIR.T}, ValueError, "transpose"),
        ({"observed": PAIR[:3]}, ValueError, "4 times"),
        ({"observed": CURVE}, ValueError, "observe="),
        ({"observed": PAIR[:, :1]}, ValueError, "observe="),
        ({"observed": PAIR[:, :1], "y0": 2.0}, ValueError, "Reshape"),
        ({"observed": np.stack([PAIR] * 3, axis=2)}, ValueError, "replicates"),
        ({"observed": np.stack([PAIR] * 3)}, ValueError, "replicates"),
        ({"observed": [[1, 2], [1], [1, 2], [1, 2]]}, ValueError, "rows of observed"),
        ({"observed": PAIR * np.nan}, ValueError, "all are missing"),
        ({"observed": PAIR * np.inf}, ValueError, "infinite"),
        ({"observed": {"a": CURVE}}, TypeError, "row for each time"),
        ({"ts": Batched([TS, TS[:3]]), "observed": [PAIR, PAIR]}, ValueError, r"\[4, 3\] times"),
        ({"observe": lambda ys, p: ys[:, 0]}, ValueError, "observe returns the shape"),
        ({"observe": lambda ys, p: [ys[:, 0], ys[:, 1]]}, TypeError, "torch.stack"),
        ({"sigma": CURVE}, ValueError, "sigma has the shape"),
        ({"sigma": [1.0, 0.0]}, ValueError, "sigma must be positive"),
        ({"rtoll": 1e-3}, TypeError, "rtoll"),
    ],
)
def test_bad_data_is_refused_with_its_cause(changes, error, words):
    with pytest.raises(error, match=words):
        Problem(**{"f": decay, "y0": [2.0, 4.0], "ts": TS, "observed": PAIR} | changes)(P)


def test_plot_draws_data_curve_and_residuals():
    frame = pd.DataFrame(noisy(PAIR, 0.05), columns=["low", "high"])
    problem = Problem(decay, [2.0, 4.0], TS, frame)
    result = odefit.fit(problem, {"k": Param(1.0, scale="log")}, "lm")
    rate = float(result.params["k"])
    _, _, above, below = problem.plot(result, level=0.9).axes
    curve, points = above.lines
    assert above.get_ylabel() == "high"
    np.testing.assert_allclose(curve.get_ydata(), 4 * np.exp(-rate * curve.get_xdata()), rtol=1e-5)
    np.testing.assert_array_equal(points.get_ydata(), frame.high)
    np.testing.assert_allclose(below.lines[0].get_ydata(), frame.high - 4 * np.exp(-rate * TS), atol=1e-5)
    guess = problem.plot({"k": Param(1.0, scale="log")}).axes[0].lines[0]
    np.testing.assert_allclose(guess.get_ydata(), 2 * np.exp(-guess.get_xdata()), rtol=1e-5)


@pytest.mark.parametrize(
    ("observe", "expected"),
    [
        (lambda ys, p: ys.diff(prepend=ys[:1]), np.diff(CURVE, prepend=2.0)),
        (lambda ys, p: ys * tensor(TS), CURVE * TS),
    ],
)
def test_plot_keeps_to_the_times_of_the_data_if_observe_is_tied_to_them(observe, expected):
    problem = Problem(decay, 2.0, TS, noisy(expected, 1e-6), observe=observe)
    curve = problem.plot(odefit.fit(problem, P, "lm"), level=0.9).axes[0].lines[0]
    np.testing.assert_allclose(curve.get_xydata().T, [TS, expected], atol=1e-4)


def test_plot_draws_a_pointwise_observation_between_the_data():
    problem = Problem(decay, Batched([2.0, 4.0]), TS, [CURVE**2, 4 * CURVE**2], observe=lambda ys, p: ys**2)
    ts, curve = problem.plot(P).axes[0].lines[0].get_data()
    assert len(ts) > 100
    np.testing.assert_allclose(curve, 4 * np.exp(-ts), rtol=1e-5)


@pytest.mark.parametrize("start", [{"k": 0.5, "log_a": 0.0}, {"k": Param(0.5, scale="log"), "log_a": tensor(0.0)}])
def test_a_start_is_read_as_fit_reads_it(start):
    problem = Problem(decay, lambda p: 2 * torch.exp(p["log_a"]), TS, CURVE + 1)
    np.testing.assert_allclose(problem.predict(start), CURVE, rtol=1e-6)
    assert float(problem(start).value) == pytest.approx(len(TS), rel=1e-6)


def test_a_module_of_time_and_state_is_its_own_parameters():
    class Decay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.k = torch.nn.Parameter(tensor(2.0))

        def forward(self, t, y):
            return -self.k * y

    model = Decay()
    result = odefit.fit_shooting(Problem(model, 2.0, TS, CURVE), model)
    assert float(result.params["k"]) == pytest.approx(0.5, rel=1e-5)


def test_plot_draws_each_experiment_over_its_own_times():
    problem = Problem(decay, Batched([2.0, 4.0]), Batched([TS, TS[:3]]), [CURVE, 2 * CURVE[:3]])
    curves = [line for line in problem.plot(P).axes[0].lines if line.get_linestyle() == "-"]
    assert [(line.get_xdata()[-1], line.get_ydata()[0]) for line in curves] == [(4.0, 2.0), (2.0, 4.0)]


@pytest.mark.parametrize("noise", [False, True])
def test_band_of_a_straight_line_is_the_textbook_one(noise):
    ts, new = np.arange(10.0), np.array([0.0, 4.5, 15.0])
    data = noisy(1 + 0.5 * ts, 0.3)
    problem = Problem(lambda t, y, p: p["slope"] + 0 * y, lambda p: p["start"], ts, data)
    band = problem.band(odefit.fit(problem, {"slope": 1.0, "start": 0.0}, "lm"), new, level=0.9, noise=noise)
    line = np.polyfit(ts, data, 1)
    variance = np.sum((np.polyval(line, ts) - data) ** 2) / 8
    width = stats.t.ppf(0.95, 8) * np.sqrt(variance * (noise + 0.1 + (new - 4.5) ** 2 / np.sum((ts - 4.5) ** 2)))
    np.testing.assert_allclose([band.lower, band.upper], np.polyval(line, new) + np.outer([-1, 1], width), rtol=1e-6)


def test_band_is_finite_only_where_the_data_determine_the_prediction():
    ts = np.linspace(0, 4, 15)
    data = noisy(2 * np.exp(-0.5 * ts), 0.02)
    plain = Problem(decay, 2.0, ts, data)
    expected = plain.band(odefit.fit(plain, {"k": 1.0}, "lm"), [3.0])
    problem = Problem(lambda t, y, p: -p["a"] * p["b"] * y, 2.0, ts, data, doses=lambda p: [Dose(5.0, p["late"])])
    band = problem.band(odefit.fit(problem, {"a": 1.0, "b": 2.0, "late": 1.0}, "lm"), [3.0, 6.0])
    assert float(band.upper[0] - band.lower[0]) == pytest.approx(float(expected.upper - expected.lower), rel=1e-4)
    assert (band.lower[1], band.upper[1]) == (-np.inf, np.inf)


@pytest.mark.parametrize("kind", [list, np.array, tensor, pd.Series])
@pytest.mark.parametrize("batched", [False, True])
def test_later_changes_to_the_arguments_do_not_reach_it(kind, batched):
    y0, amount = kind([2.0, 4.0]), kind([1.0])
    observed = PAIR.T if batched else PAIR
    problem = Problem(decay, Batched(y0) if batched else y0, TS, observed, doses=[Dose([3.0], amount, ())][:batched])
    y0[0] = amount[0] = 100.0
    expected = observed + np.where(TS > 3, np.exp(-0.5 * (TS - 3)), 0.0) if batched else observed
    assert problem.predict(P).numpy() == pytest.approx(expected, rel=1e-5)


def test_a_start_that_is_trained_in_place_is_not_copied():
    module = torch.nn.ParameterDict({"y0": tensor(1.0), "k": tensor(1.0)})
    odefit.fit(Problem(decay, module["y0"], TS, CURVE, params=dict), module, "lm")
    assert [module["y0"].item(), module["k"].item()] == pytest.approx([2, 0.5], rel=1e-5)
