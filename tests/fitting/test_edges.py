"""Less usual data, losses and ends of a fit."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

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
