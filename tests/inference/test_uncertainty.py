import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import odefit
from odefit import Param, Problem, Residuals, uncertainty
from tests.fit_models import (
    PREDATION,
    decay,
    gaussian_nll,
    linear_model,
    noisy,
    ordinary_least_squares,
    predation,
    reference,
    tensor,
)

TS = np.linspace(0, 4, 20)
DECAY = noisy(2 * np.exp(-0.5 * TS), 0.05)
LINE = np.stack([np.ones(20), TS], axis=1)


def analyse(loss, start, optimizer="lm", **options):
    return uncertainty(loss, odefit.fit(loss, start, optimizer), **options)


def exponential(p):
    return Residuals(p["a"] * torch.exp(-p["k"] * tensor(TS)), DECAY)


def test_linear_regression_matches_the_textbook():
    observed = np.where(np.arange(20) == 3, np.nan, DECAY)
    estimate, covariance, freedom = ordinary_least_squares(np.delete(LINE, 3, 0), np.delete(DECAY, 3))
    found, stderr = analyse(linear_model(LINE, observed), [0.0, 0.0], level=0.9), np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(found.covariance, covariance, rtol=1e-8)
    np.testing.assert_allclose(found.correlation, covariance / np.outer(stderr, stderr), rtol=1e-8)
    np.testing.assert_allclose(found.interval, stats.t.interval(0.9, freedom, estimate, stderr), rtol=1e-7)
    assert (found.names, found.unidentifiable) == (["params[0]", "params[1]"], [])
    assert all(word in str(found) for word in ("90% interval", "params[1]", f"{stderr[1]:.3g}"))
    assert "<table>" in found._repr_html_()


def test_known_noise_is_not_estimated_again():
    found = analyse(linear_model(LINE, DECAY, sigma=0.01), [0.0, 0.0])
    stderr = 0.01 * np.sqrt(np.linalg.inv(LINE.T @ LINE).diagonal())
    np.testing.assert_allclose(found.stderr, stderr, rtol=1e-8)
    np.testing.assert_allclose(found.interval[1] - found.interval[0], 2 * 1.959964 * stderr, rtol=1e-6)
    assert found.sigma is None
    assert "times as large as sigma says" in str(found)


@pytest.mark.parametrize("scale", ["linear", "log"])
def test_ode_errors_match_scipy_in_natural_units(scale):
    ts = np.linspace(0, 5, 26)
    data = noisy(reference(predation, [1, 1], ts, PREDATION), 0.2)
    model = lambda _, *p: reference(predation, [1, 1], ts, p).ravel()  # noqa: E731
    _, covariance = optimize.curve_fit(model, ts, data.ravel(), PREDATION, epsfcn=1e-12)
    found = analyse(Problem(predation, [1.0, 1.0], ts, data), Param(PREDATION, scale=scale))
    np.testing.assert_allclose(found.covariance, covariance, rtol=1e-3)


def test_intervals_cover_the_truth():
    ts, generator, covered = np.linspace(0, 4, 8), np.random.default_rng(0), []
    for _ in range(300):
        data = 2 * np.exp(-0.5 * ts) + 0.1 * generator.standard_normal(8)
        found = analyse(Problem(decay, lambda p: p["a"], ts, data), {"a": 2.0, "k": Param(0.5, scale="log")})
        covered.append(
            [found.interval[name][0] <= truth <= found.interval[name][1] for name, truth in (("a", 2), ("k", 0.5))]
        )
    assert all(0.92 <= share <= 0.98 for share in np.mean(covered, axis=0))


@pytest.mark.parametrize("noise", [0.05, 0.0])
@pytest.mark.parametrize("combine", [torch.mul, torch.add, torch.div, lambda a, b: a + 1e-6 * b])
def test_a_combination_is_named_and_the_rest_keep_their_errors(combine, noise):
    data = noisy(2 * np.exp(-0.5 * TS), noise)
    problem = Problem(lambda t, y, p: -combine(p["u"], p["v"]) * y, lambda p: p["a"], TS, data)
    found = analyse(problem, {"u": 0.4, "a": 1.0, "v": 0.7})
    assert found.unidentifiable == ["u", "v"]
    assert found.stderr["u"] == found.stderr["v"] == np.inf
    assert found.interval["u"] == (-np.inf, np.inf)
    assert "cannot determine u, v separately" in str(found)
    _, covariance = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), TS, noisy(2 * np.exp(-0.5 * TS), 0.05))
    assert float(found.stderr["a"]) == pytest.approx(covariance[0, 0] ** 0.5 * (noise > 0), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-3}, {"method": "rk4", "dt": 0.2}, {"method": "heun", "dt": 0.02}])
@pytest.mark.parametrize("noise", [0.01, 0.0])
def test_the_solvers_error_does_not_pass_for_information(options, noise):
    """y ** power decays at power * k, an identity that the solver keeps only to its tolerance."""
    data = noisy(np.exp(-TS), noise)
    problem = Problem(decay, 1.0, TS, data, observe=lambda ys, p: ys ** p["power"], sigma=0.01, **options)
    result = odefit.fit(problem, {"k": 0.5, "power": 2.0}, "lm", max_iter=0 if noise == 0 else 3)
    assert uncertainty(problem, result).unidentifiable == ["k", "power"]


def test_an_effect_that_cancels_is_no_effect():
    problem = Problem(decay, lambda p: 2 * p["unit"], TS, DECAY, observe=lambda ys, p: ys / p["unit"])
    result = odefit.fit(
        problem, {"k": odefit.fit(Problem(decay, 2.0, TS, DECAY), {"k": 1.0}).params["k"], "unit": 3.0}, max_iter=0
    )
    found = uncertainty(problem, result)
    assert found.unidentifiable == ["unit"]
    assert 0 < found.stderr["k"] < 0.1


def test_a_rate_that_has_run_off_to_zero_does_not_make_its_partner_determined():
    loss = lambda p: exponential({"a": p["a"], "k": p["u"] + p["v"].exp()})  # noqa: E731
    best = odefit.fit(exponential, {"a": 1.0, "k": 1.0}, "lm").params
    result = odefit.fit(loss, {"a": best["a"], "u": best["k"], "v": -60.0}, max_iter=0)
    assert uncertainty(loss, result).unidentifiable == ["u", "v"]


def test_separate_combinations_are_named_separately():
    loss = lambda p: exponential({"a": p["a"] * p["b"], "k": p["c"] + p["d"]})  # noqa: E731
    text = str(analyse(loss, dict.fromkeys("abcd", 0.7)))
    assert "determine a, b separately" in text
    assert "determine c, d separately" in text


@given(st.lists(st.integers(-12, 12), min_size=3, max_size=3), st.booleans())
def test_units_change_nothing(exponents, redundant):
    units = 10.0 ** np.array(exponents)
    design = np.column_stack([LINE, 3 * TS if redundant else TS**2])
    estimate, covariance, _ = ordinary_least_squares(design, DECAY)
    loss = linear_model(design * units, DECAY)
    found = uncertainty(loss, odefit.fit(loss, estimate / units, max_iter=0))
    assert found.unidentifiable == ["params[1]", "params[2]"] * redundant
    if not redundant:
        np.testing.assert_allclose(found.stderr, np.sqrt(covariance.diagonal()) / units, rtol=1e-8)


def test_ill_conditioned_is_not_unidentifiable():
    x = np.linspace(-9, -3, 80)
    design, observed = np.vander(x, 11), noisy(np.sin(x), 0.01)
    assert np.linalg.cond(design / np.linalg.norm(design, axis=0)) > 1e9
    estimate, covariance, _ = ordinary_least_squares(design, observed)
    loss = linear_model(design, observed)
    found = uncertainty(loss, odefit.fit(loss, estimate, max_iter=0))
    np.testing.assert_allclose(found.stderr, np.sqrt(covariance.diagonal()), rtol=1e-3)


def test_a_weak_direction_of_an_ode_is_kept():
    problem = Problem(lambda t, y, p: -(p[0] + p[1] * (1 + 1e-7 * t)) * y, 2.0, TS, 2 * np.exp(-0.5 * TS), sigma=0.1)
    found = uncertainty(problem, odefit.fit(problem, [0.25, 0.25], max_iter=0))
    jacobian = 2 * np.exp(-0.5 * TS)[:, None] * np.stack([TS, TS + 0.5e-7 * TS**2], axis=1) / 0.1
    np.testing.assert_allclose(found.stderr, np.linalg.norm(np.linalg.pinv(jacobian), axis=1), rtol=1e-3)


def test_an_estimate_of_zero_keeps_its_error():
    design = np.stack([np.ones(20), TS - 2], axis=1)
    found = analyse(linear_model(design, 3 * (TS - 2), sigma=1.0), [1.0, 1.0])
    np.testing.assert_allclose(found.stderr, 1 / np.linalg.norm(design, axis=0), rtol=1e-8)


def test_a_detached_term_gets_no_small_error():
    loss = lambda p: exponential({"a": p["a"] + p["a"].detach(), "k": p["k"]})  # noqa: E731
    best = odefit.fit(exponential, {"a": 1.0, "k": 1.0}, "lm").params
    found = uncertainty(loss, odefit.fit(loss, {"a": best["a"] / 2, "k": best["k"]}, max_iter=0))
    assert found.stderr["a"] == np.inf
    assert "detached" in str(found)


def test_too_few_observations_give_infinite_errors():
    assert analyse(linear_model(LINE[:2], DECAY[:2]), [0.0, 0.0]).stderr.isinf().all()
    assert analyse(linear_model(LINE[1:2], DECAY[1:2], 0.1), [1.0, 1.0]).unidentifiable == ["params[0]", "params[1]"]


def test_bounds_are_flagged_and_never_crossed():
    def loss(p):
        assert p["k"] >= 0.6
        return exponential(p)

    found = analyse(loss, {"a": 1.0, "k": Param(1.0, lower=0.6)})
    assert found.at_bounds == {"k": "lower"}
    assert "on the lower bound" in str(found)
    assert found.interval["k"][0] == 0.6 < found.interval["k"][1] < 0.7


def test_a_bound_does_not_make_its_partner_determined():
    loss = lambda p: exponential({"a": p["a"], "k": p["u"] * p["v"]})  # noqa: E731
    best = odefit.fit(exponential, {"a": 1.0, "k": 1.0}, "lm").params
    result = odefit.fit(loss, {"a": best["a"], "u": Param(1.0, upper=1.0), "v": best["k"]}, max_iter=0)
    assert uncertainty(loss, result).unidentifiable == ["u", "v"]


def test_fixed_entries_have_no_error_and_cost_no_freedom():
    design = np.column_stack([LINE, TS**2])
    loss = lambda p: linear_model(design, DECAY)(p["b"] * p["one"])  # noqa: E731
    start = {"b": Param([1.0, 1.0, 0.0], [-9, -9, 0], [9, 9, 0]), "one": Param(1.0, fixed=True)}
    found = analyse(loss, start)
    assert found.names == ["b[0]", "b[1]"]
    assert (found.stderr["one"], found.interval["one"]) == (0, (1, 1))
    np.testing.assert_allclose(found.stderr["b"], [*np.sqrt(ordinary_least_squares(LINE, DECAY)[1].diagonal()), 0])


def test_a_module_with_batches_is_left_as_it_was():
    net = torch.nn.Linear(1, 1).double()
    batches = [(tensor(TS[part, None]), DECAY[part, None]) for part in (slice(7), slice(7, None))]
    loss = lambda p, x, y: (Residuals(p["net"](x), y), "extra")  # noqa: E731
    result = odefit.fit(loss, {"net": net}, "lm", data=batches)
    torch.nn.init.constant_(net.weight, 7.0)
    with torch.no_grad():
        found = uncertainty(loss, result, data=batches)
    stderr = [float(found.stderr["net"][name]) for name in ("bias", "weight")]
    np.testing.assert_allclose(stderr, np.sqrt(ordinary_least_squares(LINE, DECAY)[1].diagonal()))
    assert (net.weight.item(), net.weight.grad) == (7.0, None)


def test_a_saved_result_keeps_its_bounds_and_scales(tmp_path):
    result = odefit.fit(exponential, {"a": Param(1.0, scale="log"), "k": Param(1.0, lower=0.6)}, "lm")
    result.save(tmp_path / "fit.pt")
    for again in (odefit.load(tmp_path / "fit.pt"), pickle.loads(pickle.dumps(result))):
        assert uncertainty(exponential, again).interval == uncertainty(exponential, result).interval
    net = torch.nn.Linear(1, 1).double()
    loss = lambda net: Residuals(net(tensor(TS[:, None])), DECAY[:, None])  # noqa: E731
    odefit.fit(loss, net, "lm").save(tmp_path / "net.pt")
    with pytest.raises(ValueError, match="does not hold the Module"):
        uncertainty(loss, odefit.load(tmp_path / "net.pt"))


@pytest.mark.parametrize("redundant", [False, True])
def test_float32(redundant):
    problem = Problem(lambda t, y, p: -p[1:].prod() * y, lambda p: p[0], TS, DECAY)
    found = analyse(problem, torch.ones(2 + redundant))
    _, covariance = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), TS, DECAY)
    assert found.stderr.dtype == torch.float32
    expected = [covariance[0, 0] ** 0.5, *([np.inf] * 2 if redundant else [covariance[1, 1] ** 0.5])]
    np.testing.assert_allclose(found.stderr, expected, rtol=5e-3)


@pytest.mark.parametrize(("mean", "spread"), [(0.0, 1.0), (1e6, 1e-2), (3e-9, 1e-9), (0.0, 1e5)])
def test_likelihood_of_a_normal_sample(mean, spread):
    sample = noisy(np.zeros(50), spread)
    sample += mean - sample.mean()
    loss = lambda p: -torch.distributions.Normal(p["mean"], p["sd"]).log_prob(tensor(sample)).sum()  # noqa: E731
    result = odefit.fit(loss, {"mean": sample.mean(), "sd": sample.std()}, max_iter=0)
    found = uncertainty(loss, result, likelihood=True)
    assert [float(each) for each in found.stderr.values()] == pytest.approx(sample.std() / np.sqrt([50, 100]), rel=1e-4)


@pytest.mark.parametrize("redundant", [False, True])
def test_likelihood_through_a_solve(redundant):
    def nll(p):
        return gaussian_nll(odefit.solve(decay, 2.0, TS, {"k": p["k"] * p["twin"]}).ys, DECAY, p["sd"])

    start = {"k": 1.0, "twin": Param(1.0, fixed=not redundant), "sd": Param(1.0, scale="log")}
    result = odefit.fit(nll, start)
    found = uncertainty(nll, result, likelihood=True)
    rate, sd = float(result.params["k"] * result.params["twin"]), float(result.params["sd"])
    curve = 2 * np.exp(-rate * TS)
    expected = sd / np.sqrt(np.sum(TS**2 * curve * (2 * curve - DECAY)))
    assert float(found.stderr["k"]) == pytest.approx(np.inf if redundant else expected, rel=1e-4)
    assert float(found.stderr["sd"]) == pytest.approx(sd / np.sqrt(40), rel=1e-4)
    assert found.unidentifiable == ["k", "twin"] * redundant


@pytest.mark.parametrize("off", [0.0, 1e-4, -1e-4])
def test_a_point_just_off_a_flat_valley_is_still_unidentifiable(off):
    loss = lambda p: 50 * (p[0] * p[1] - 6) ** 2 + 0.5 * (p[2] - 1) ** 2  # noqa: E731
    found = uncertainty(loss, odefit.fit(loss, [2.0, 3.0 + off, 1.0], max_iter=0), likelihood=True)
    assert found.stderr.tolist() == pytest.approx([np.inf, np.inf, 1.0])


def test_an_ill_conditioned_likelihood_keeps_its_errors():
    design = np.vander(np.linspace(2000, 2020, 20), 3)
    estimate = ordinary_least_squares(design, DECAY)[0]
    loss = lambda b: gaussian_nll(tensor(design) @ b, DECAY, 0.1)  # noqa: E731
    found = uncertainty(loss, odefit.fit(loss, estimate, max_iter=0), likelihood=True)
    scale = np.linalg.norm(design, axis=0)
    np.testing.assert_allclose(
        found.stderr, 0.1 * np.linalg.norm(np.linalg.pinv(design / scale), axis=1) / scale, rtol=1e-2
    )


@pytest.mark.parametrize("rising", [torch.log1p, torch.clone])
def test_a_likelihood_that_is_not_convex_at_a_bound(rising):
    loss = lambda p: 100 * rising(p["share"]) + 2 * (p["mean"] - 1) ** 2  # noqa: E731
    found = analyse(loss, {"share": Param(0.5, lower=0.0), "mean": 0.0}, "bfgs", likelihood=True)
    assert (found.at_bounds, found.unidentifiable) == ({"share": "lower"}, [])
    assert float(found.stderr["mean"]) == pytest.approx(0.5)


def test_a_point_that_is_no_minimum_is_warned_of():
    with pytest.warns(odefit.OdefitWarning, match="from the minimum"):
        uncertainty(exponential, odefit.fit(exponential, {"a": 1.0, "k": 1.0}, max_iter=0))
    saddle = lambda p: p[0] ** 2 + 4 * p[0] * p[1] + p[1] ** 2  # noqa: E731
    with pytest.warns(odefit.OdefitWarning, match="saddle"):
        assert uncertainty(saddle, odefit.fit(saddle, [0.0, 0.0], max_iter=0), likelihood=True).stderr.isinf().all()


@pytest.mark.parametrize(
    ("loss", "options", "words"),
    [
        (lambda p: exponential(p).value, {}, "likelihood=True"),
        (exponential, {"likelihood": True}, "returns Residuals"),
        (exponential, {"level": 95}, "level"),
        (lambda p: exponential(p) + Residuals(p["k"], 0.5, sigma=1.0), {}, "Some of the Residuals"),
    ],
)
def test_misuse(loss, options, words):
    with pytest.raises(ValueError, match=words):
        analyse(loss, {"a": 1.0, "k": 1.0}, "bfgs", **options)


def test_an_unfinished_fit_is_not_blamed_on_the_tolerance():
    problem = Problem(decay, 2.0, TS, DECAY)
    assert not odefit.check_tolerance(problem, odefit.fit(problem, {"k": 1.0}, "adam", max_iter=3)).moved


def test_too_many_parameters_are_refused_at_once():
    result = odefit.fit(Residuals, np.ones(2001), "lbfgs", max_iter=0)
    with pytest.raises(ValueError, match="2,001 free parameters"):
        uncertainty(Residuals, result)


@pytest.mark.parametrize(
    ("options", "moved"), [({}, False), ({"rtol": 3e-2, "atol": 1e-2}, True), ({"method": "heun", "dt": 0.1}, True)]
)
def test_tolerance_check(options, moved):
    ts = np.linspace(0, 10, 41)
    data = noisy(reference(predation, [1, 1], ts, PREDATION), 0.01)
    loss = lambda p: Residuals(odefit.solve(predation, [1.0, 1.0], ts, p, **options).ys, data)  # noqa: E731
    result = odefit.fit(loss, PREDATION, "lm")
    check = odefit.check_tolerance(loss, result)
    assert check.moved == moved
    assert ("did not move" in str(check)) != moved
    assert odefit.check_tolerance(lambda p: loss(p).value, result).moved == moved
    exact = optimize.least_squares(lambda p: (reference(predation, [1, 1], ts, p) - data).ravel(), PREDATION).x
    assert np.abs(check.result.params.numpy() - exact).max() < max(
        0.2 * np.abs(result.params.numpy() - exact).max(), 1e-6
    )


FOLDS = {
    "a square": lambda p: p[2] ** 2,
    "a cosine": lambda p: 1 - p[2].cos(),
    "a difference": lambda p: (p[2] - p[1]) ** 2,
}


@pytest.mark.parametrize("fold", FOLDS)
def test_a_minimum_where_a_column_vanishes_is_a_minimum(fold):
    t = tensor(TS)

    def loss(p):  # the data ask for a negative last term, which the model cannot give
        return Residuals(p[0] * (-p[1] * t).exp() + FOLDS[fold](p) * t**2, DECAY - 0.02 * TS**2)

    result = odefit.fit(loss, [1.0, 1.0, 0.3])
    expected = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), TS, DECAY - 0.02 * TS**2)[0]
    assert result.params[:2].tolist() == pytest.approx(expected, rel=1e-4)
    assert "params[2] turns back" in str(uncertainty(loss, result))  # and a warning would raise
    moved = odefit.fit(loss, result.params * tensor([1.1, 1, 1]), max_iter=0)
    with pytest.warns(odefit.OdefitWarning, match="from the minimum"):
        uncertainty(loss, moved)


def test_a_maximum_where_a_column_vanishes_is_not():
    t = tensor(TS)

    def loss(p):
        return Residuals(p[0] + p[1] ** 2 * t, 1 + TS + noisy(0 * TS, 0.05))

    with pytest.warns(odefit.OdefitWarning, match="from the minimum"):
        uncertainty(loss, odefit.fit(loss, [3.0, 1e-6], max_iter=0))
