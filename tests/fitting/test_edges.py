"""Less usual data, losses and ends of a fit."""

import time
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import odefit
from odefit import Param, Residuals
from odefit.optimizers import BFGS, TorchOptimizer

from ..optimizers.problems import rosenbrock
from ..simulated_device import DEVICE


def test_masked_observations_are_missing():
    observed = np.ma.masked_equal([1, -999, 3], -999)
    result = odefit.fit(lambda level: Residuals(level.expand(3), observed), 0.0)
    assert (result.params.item(), result.loss) == pytest.approx((2, 2))
    assert observed.data[1] == -999


def test_none_among_bounds_is_no_bound():
    result = odefit.fit(lambda x: (x - 2).square().sum(), Param([1.0, 1.0], lower=[None, 0], upper=[1.5, None]))
    assert result.params.tolist() == pytest.approx([1.5, 2])


def test_a_loss_without_gradient_may_be_a_numpy_array_of_no_dimensions():
    result = odefit.fit(lambda x: np.asarray((x.numpy() - 2) ** 2), 1.0, "scipy:Nelder-Mead")
    assert result.params.item() == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize(("lr", "diverges"), [(2.0, True), (0.1, False)])
def test_a_first_order_run_that_diverges_says_so(lr, diverges):
    result = odefit.fit(lambda x: x**2, 3.0, TorchOptimizer(torch.optim.SGD, lr=lr), max_iter=20)
    assert ("learning rate" in result.message) == diverges


def test_a_backward_pass_may_reuse_its_tensor():
    buffer = torch.zeros(2, dtype=torch.float64)

    class Reusing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return buffer.copy_(gradient)

    result = odefit.fit(lambda x: rosenbrock(Reusing.apply(x)), [-1.2, 1.0])
    assert result.history.loss == odefit.fit(rosenbrock, [-1.2, 1.0]).history.loss


@pytest.mark.parametrize("start", [[0.0, 3e-4, -700.0, 2.0], [0.0, 0.0, 0.0, 0.0], [1e-6, 1.0, 1e6, 5.0]])
def test_short_vectors_on_the_cpu_take_the_steps_of_any_other_device(start):
    def losses(device):
        units = torch.tensor([1e3, 1e2, 1e-3, 0.0], dtype=torch.float64).to(device)
        x = torch.tensor(start, dtype=torch.float64).to(device)
        return odefit.fit(lambda x: rosenbrock(units * x), x, max_iter=8).history.loss

    assert losses("cpu") == pytest.approx(losses(DEVICE), rel=1e-8)


@pytest.mark.parametrize("size", [4, 70])
def test_every_bfgs_update_is_the_textbooks_up_to_an_enlargement(size):
    states = []
    odefit.fit(rosenbrock, [-1.2, 1.0] * (size // 2), BFGS(), max_iter=15, callback=states.append)
    for before, after in pairwise(states):
        first, last = (torch.autograd.functional.jacobian(rosenbrock, each.params) for each in (before, after))
        step, change = after.params - before.params, last - first
        reflect = torch.eye(size) - step.outer(change) / step.dot(change)
        kept = reflect @ before.optimizer_state["inverse_hessian"] @ reflect.T
        found = after.optimizer_state["inverse_hessian"] - step.outer(step) / step.dot(change)
        growth = found.trace() / kept.trace()
        assert 1 - 1e-8 < growth < 10 + 1e-8
        torch.testing.assert_close(found, growth * kept, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize(("seed", "optimizer"), [(15, "lbfgs"), (21, "bfgs"), (22, "lbfgs"), (28, "lm")])
def test_a_loose_solvers_biased_slope_is_no_plateau(seed, optimizer):
    def predation(t, y, p):
        return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]

    ts, truth = torch.linspace(0, 6, 25, dtype=torch.float64), torch.tensor([1.5, 1, 3, 1], dtype=torch.float64)
    data = solve_ivp(predation, (0, 6), [1, 1], t_eval=ts.numpy(), args=(truth.tolist(),), rtol=1e-11, atol=1e-12).y.T
    spread = torch.randn(4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)

    def loss(p):
        return Residuals(odefit.solve(predation, [1.0, 1.0], ts, p, rtol=1e-3).ys, data)

    result = odefit.fit(loss, truth * (0.15 * spread).exp(), optimizer)
    assert result.params.tolist() == pytest.approx(truth.tolist(), rel=1e-2)
    assert "plateau" not in result.message


def rooted(side, share, dtype):
    """A loss whose last parameter has an infinite slope on its bound, and data that ask `share` of its root."""
    t = torch.linspace(0, 2, 30, dtype=dtype)
    data = 2 * (-0.7 * t).exp() + share * t**2 + 0.01 * (7 * t).cos()
    bound = 0.0 if side == "lower" else 1.0

    def loss(p):
        distance = p[2] - bound if side == "lower" else bound - p[2]
        return Residuals(p[0] * (-p[1] * t).exp() + distance.sqrt() * t**2, data)

    x, y = t.double().numpy(), data.double().numpy()
    expected = least_squares(
        lambda q: q[0] * np.exp(-q[1] * x) + q[2] * x**2 - y, [2, 1, 1], bounds=(0, np.inf), gtol=1e-14, ftol=1e-14
    )
    return loss, bound, expected


@pytest.mark.parametrize("optimizer", ["lm", "bfgs", "lbfgs"])
@pytest.mark.parametrize(("side", "dtype"), [("lower", torch.float32), ("upper", torch.float64)])
@pytest.mark.parametrize(("distance", "share"), [(0.3, -0.1), (0.0, -0.1), (0.0, 0.3)], ids=["to", "along", "off"])
def test_an_infinite_slope_on_a_bound_is_no_obstacle(optimizer, side, dtype, distance, share):
    loss, bound, expected = rooted(side, share, dtype)
    start = torch.tensor([3.0, 0.1, abs(bound - distance)], dtype=dtype)
    result = odefit.fit(loss, Param(start, **{side: [None, None, bound]}), optimizer)
    assert result.status == "converged"
    assert result.loss == pytest.approx(2 * expected.cost, rel=1e-4)
    assert result.at_bounds == ({"params[2]": side} if share < 0 else {})


def test_adam_leaves_a_bound_whose_infinite_slope_has_turned():
    loss, _, expected = rooted("lower", 0.3, torch.float64)
    result = odefit.fit(loss, Param([3.0, 0.1, 0.0], lower=[None, None, 0]), "adam")
    assert result.status == "completed"
    assert result.params[2].sqrt().item() == pytest.approx(expected.x[2], rel=0.05)


@pytest.mark.parametrize(("batches", "summed"), [(5, True), (500, False)])
def test_the_last_sum_over_batches_may_take_a_tenth_more_time(batches, summed, monkeypatch):
    calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(calls)))  # each call takes a second

    def loss(p, target):
        calls.append(1)
        return (p - target) ** 2

    result = odefit.fit(loss, 0.0, "adam", data=[9.0] * batches, max_time=100)
    assert (result.status, len(calls)) == ("max_time", 105 if summed else 110)
    assert result.loss == pytest.approx((batches if summed else 1) * (result.params.item() - 9) ** 2)
    assert ("one batch" in result.message) != summed


def test_compare_warms_up_on_few_minibatches():
    calls = []
    odefit.compare(lambda p, x: calls.append(1) or (p - x) ** 2, 0.0, ["adam"], data=[1.0] * 100, max_iter=3)
    assert 104 <= len(calls) <= 110


def test_a_gradient_hook_freezes_an_entry_for_least_squares_too():
    net = torch.nn.Linear(2, 1, bias=False).double()
    torch.nn.init.zeros_(net.weight)
    net.weight.register_hook(lambda gradient: gradient * torch.tensor([1.0, 0.0]))
    x = torch.eye(2).double().repeat(3, 1)
    odefit.fit(lambda net: odefit.Residuals(net(x)[:, 0], torch.ones(6)), net, "lm")
    fitted, frozen = net.weight[0].tolist()
    assert fitted == pytest.approx(1.0)
    assert abs(frozen) < 0.1  # the check of convergence probes it
