"""A zero tangent times an infinite slope is zero."""

import numpy as np
import pytest
import torch
from scipy.integrate import quad

from odefit import Batched, SolveError, solve
from tests.problems import close, differences, each_engine, each_mode, gradient, leaf

TERMS = {
    "hill": (lambda x, n: x**n / (0.5**n + x**n),) * 2,
    "root": (lambda x, n: n * x.sqrt() + x**0.5, lambda x, n: (n + 1) * x**0.5),
    "entropy": (lambda x, n: n * torch.xlogy(x, x), lambda x, n: n * x * np.log(x)),
}


def cascade(term):
    """The second species is exactly zero at the first two stages."""
    return lambda t, y, p: [p[0], y[0], term(y[1], p[1])]


def exact(term, p):
    return quad(lambda t: term(p[0] * t * t / 2, p[1]), 0, 1.5, epsabs=1e-13, epsrel=1e-13)[0]


@each_mode()
@pytest.mark.parametrize(("name", "n"), [("hill", 0.7), ("hill", 1.0), ("hill", 2.5), ("root", 1.0), ("entropy", 1.0)])
def test_gradients_from_zero(name, n, mode):
    p = leaf([0.8, n])
    end = solve(cascade(TERMS[name][0]), [0, 0, 0], [0, 1.5], p, rtol=1e-6, atol=1e-7, **mode).ys[-1, 2]
    close(gradient(end, p), differences(lambda x: exact(TERMS[name][1], x), [0.8, n], 1e-5), rtol=1e-4)


@each_engine
@pytest.mark.parametrize("name", TERMS)
def test_with_the_stiff_method_in_an_ensemble(name, engine):
    p = leaf([[0.8, 0.7], [0.8, 1.5], [0.3, 1.0]])
    options = {"method": "stiff", "rtol": 1e-4, "atol": 1e-5, "engine": engine}
    ends = solve(cascade(TERMS[name][0]), [0, 0, 0], [0, 1.5], Batched(p), **options).ys[:, -1, 2]
    expected = [differences(lambda x: exact(TERMS[name][1], x), x, 1e-5) for x in p.tolist()]
    close(gradient(ends.sum(), p), np.ravel(expected), rtol=2e-3)


@each_engine
def test_a_branch_that_is_not_taken_does_not_poison_the_gradient(engine):
    k = leaf(1.0)
    end = solve(lambda t, y, k: [0, torch.where(y[0] > 0, (k * y[0]).sqrt(), k)], [0, 0], [0, 1], k, engine=engine).ys[
        -1, 1
    ]
    close(gradient(end, k), 1.0)


@each_engine
def test_decay_to_zero_under_a_root_names_the_remedy_and_the_remedy_works(engine):
    with pytest.raises(SolveError, match=r"t=(2|1\.99).*y\[1\] has reached zero.*clamp\(min=0\)"):
        solve(lambda t, y: [0, -(y[1] ** 0.5)], [0.0, 1.0], [0, 3], engine=engine)
    k = leaf(1.0)
    ys = solve(lambda t, y, k: -k * y.clamp(min=0) ** 0.5, 1.0, [0, 1, 3], k, engine=engine).ys
    close(ys, [1, 0.25, 0], atol=1e-6)
    close(gradient(ys.sum(), k), -0.5, rtol=1e-3)


@each_mode()
def test_the_control_arm_of_a_dose_response(mode):
    p, dose = leaf([1.0, 0.6, 0.5]), torch.zeros(()).double()
    end = solve(lambda t, y, p: p[0] + (dose / p[2]) ** p[1] + (p[1] * dose).sqrt() + 0 * y, 0.0, [0, 2], p, **mode).ys[
        -1
    ]
    close(gradient(end, p), [2, 0, 0])


@pytest.mark.parametrize("options", [{}, {"sensitivity": "forward"}, {"method": "stiff"}])
@pytest.mark.parametrize(
    "hill",
    [
        lambda x, n: 1 / (1 + (0.5 / x) ** n),
        lambda x, n: (n * (2 * x).log()).sigmoid(),
        lambda x, n: 1 - 1 / (1 + (n * (2 * x).log()).exp()),
    ],
)
def test_the_native_engine_takes_infinite_intermediate_values(hill, options):
    p = leaf([0.8, 1.5])
    end = solve(lambda t, y, p: [p[0] * t, hill(y[0].clamp(min=0), p[1])], [0, 0], [0, 1.5], p, **options).ys[-1, 1]
    close(gradient(end, p), differences(lambda x: exact(TERMS["hill"][1], x), [0.8, 1.5], 1e-5), rtol=1e-4)


def test_a_washout_that_keeps_stepping_below_zero_names_the_remedy():
    with pytest.raises(SolveError, match=r"y\[0\] has reached zero.*clamp"):
        solve(lambda t, y: [-10 * y[0], y[0] ** 2.5 - y[1]], [1, 0], [0, 2000], max_steps=3000)
