"""Each method converges at its published order, at the ends of its steps and inside them."""

import math

import numpy as np
import pytest

from odefit import solve
from tests.problems import ADAPTIVE, close, each_engine, predation, scipy_solution

ORDERS = {"euler": 1, "heun": 2, "bosh3": 3, "rk4": 4, "tsit5": 5, "dopri5": 5, "stiff": 5}
DENSE_ORDERS = {"euler": 1, "heun": 2, "bosh3": 3, "rk4": 3, "tsit5": 4, "dopri5": 4, "stiff": 4}


def riccati(t, y):
    return -2 * t * y * y


def errors(method, engine, step, ts):
    """Tolerances that any step meets leave the step size to dt and max_dt."""
    options = {"rtol": 1e3, "atol": 1e3, "dt": step, "max_dt": step}
    ts = np.asarray(ts)
    ys = solve(riccati, 1 / (1 + ts[0] ** 2), ts, method=method, engine=engine, **options).ys
    return np.abs(ys.numpy() - 1 / (1 + ts**2))


@each_engine
@pytest.mark.parametrize("method", ORDERS)
def test_global_order(method, engine):
    ts = np.linspace(0.5, 2.5, 5)
    coarse, fine = (errors(method, engine, step, ts).max() for step in (1 / 16, 1 / 32))
    assert ORDERS[method] - 0.25 < math.log2(coarse / fine) < ORDERS[method] + 1


@each_engine
@pytest.mark.parametrize("method", DENSE_ORDERS)
def test_order_of_dense_output_within_one_step(method, engine):
    coarse, fine = (errors(method, engine, h, 0.8 + h * np.array([0, 0.3, 0.6, 1]))[1:3].max() for h in (0.02, 0.01))
    assert math.log2(coarse / fine) == pytest.approx(DENSE_ORDERS[method] + 1, abs=0.35)


@pytest.mark.parametrize("method", ADAPTIVE)
@pytest.mark.parametrize("rtol", [1e-4, 1e-7, 1e-10])
def test_error_follows_the_tolerance(method, rtol):
    ts, p = np.linspace(0, 5, 41), [1.5, 1.0, 3.0, 1.0]
    ys = solve(predation, [1.0, 1.0], ts, p, method=method, rtol=rtol, atol=rtol / 100).ys
    close(ys, scipy_solution(predation, [1.0, 1.0], ts, p, rtol=1e-13), rtol=100 * rtol, atol=0)


@each_engine
def test_euler_takes_exactly_its_steps(engine):
    solution = solve(lambda t, y: -y, 1.0, np.float32([0, 0.3]), method="euler", dt=0.1, engine=engine)
    assert (solution.stats.steps, solution.stats.f_evals) == (3, 3)
    close(solution.ys[-1], 0.9**3, rtol=1e-7)


@each_engine
def test_a_last_short_step_lands_on_the_end(engine):
    solution = solve(lambda t, y: -y, 1.0, [0, 0.25], method="euler", dt=0.1, engine=engine)
    close(solution.ys[-1], 0.9 * 0.9 * 0.95, rtol=1e-14)


@each_engine
def test_max_dt_lets_the_solver_see_a_narrow_bump(engine):
    solution = solve(lambda t, y: (-(((t - 7) / 0.05) ** 2)).exp(), 0.0, [0, 10], max_dt=0.1, engine=engine)
    assert solution.stats.steps >= 100
    close(solution.ys[-1], 0.05 * math.sqrt(math.pi))
