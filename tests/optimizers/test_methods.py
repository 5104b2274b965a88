"""Each method's own steps and settings."""

import ast
import math
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import odefit
from odefit.optimizers import BFGS, LBFGS, Adam, LevenbergMarquardt, TorchOptimizer

from .problems import rosenbrock, rosenbrock_residuals

START = torch.tensor([-1.2, 1.0, 0.5, -0.3], dtype=torch.float64)


def torch_loop(kind, steps, clip=None, schedule=None, **options):
    x = START.clone().requires_grad_()
    optimizer = kind([x], **options)

    def closure():
        optimizer.zero_grad()
        loss = rosenbrock(x)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_([x], clip)
        return loss

    for step in range(1, steps + 1):
        if schedule:
            optimizer.param_groups[0]["lr"] = schedule(step)
        optimizer.step(closure)
    return x.detach()


def last_iterate(optimizer, steps):
    states = []
    result = odefit.fit(rosenbrock, START, optimizer, max_iter=steps, callback=states.append)
    assert (result.status, result.iterations) == ("completed", steps)
    return states[-1].params


def decay(iteration):
    return 0.1 * 0.9**iteration


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Adam(0.05), {"lr": 0.05}),
        (Adam(0.02, betas=(0.8, 0.9), eps=0.1), {"lr": 0.02, "betas": (0.8, 0.9), "eps": 0.1}),
        (Adam(0.05, clip_norm=3.0), {"lr": 0.05, "clip": 3.0}),
        (Adam(decay), {"schedule": decay}),
        (TorchOptimizer(torch.optim.Adam, lr=decay), {"schedule": decay}),
    ],
)
def test_adam_takes_torchs_steps(ours, theirs):
    torch.testing.assert_close(last_iterate(ours, 40), torch_loop(torch.optim.Adam, 40, **theirs), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"lr": 1e-4, "momentum": 0.9}),
        (torch.optim.AdamW, {"lr": 0.01}),
        (torch.optim.Rprop, {}),
        (torch.optim.LBFGS, {"line_search_fn": "strong_wolfe", "max_eval": 5}),
    ],
)
def test_a_torch_optimizer_takes_its_own_steps(kind, options):
    torch.testing.assert_close(last_iterate(TorchOptimizer(kind, **options), 8), torch_loop(kind, 8, **options))


@pytest.mark.parametrize(
    "optimizer",
    [Adam(lambda i: 0.9 ** (i - 1)), TorchOptimizer(torch.optim.SGD, lr=0.2), TorchOptimizer(torch.optim.LBFGS)],
    ids=lambda o: o.name,
)
def test_first_order_methods_back_off_from_a_failed_trial(optimizer):
    seen = []

    def loss(x):
        seen.append(x.item())
        return 10 * x - x.log()

    result = odefit.fit(loss, 0.5, optimizer, max_iter=60)
    assert min(seen) < 0
    assert all(map(math.isfinite, result.history.loss))
    assert result.params.item() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(
    "optimizer", [Adam(0.05), TorchOptimizer(torch.optim.SGD, lr=0.01, momentum=0.98)], ids=["adam", "sgd"]
)
def test_momentum_does_not_pin_a_fit_to_a_cliff_behind_the_minimum(optimizer):
    result = odefit.fit(lambda x: (x - 1) ** 2 if x < 1.001 else math.nan, -1.0, optimizer, max_iter=300)
    assert result.status == "completed"
    assert result.params.item() == pytest.approx(1, abs=1e-3)


def test_adam_survives_a_gradient_whose_square_overflows():
    result = odefit.fit(lambda x: 1e25 * (x - 1) ** 2, torch.tensor(0.0), Adam(0.05), max_iter=200)
    assert result.params.item() == pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize("kind", [BFGS, LBFGS])
@pytest.mark.parametrize("cap", [1e-4, 0.01])
def test_initial_stepnorm_caps_the_first_step(kind, cap):
    states = []
    result = odefit.fit(rosenbrock, START, kind(initial_stepnorm=cap), callback=states.append)
    assert (states[0].params - START).norm().item() == pytest.approx(cap, rel=1e-6)
    assert result.params.tolist() == pytest.approx([1] * 4, abs=1e-6)


def test_the_inverse_hessian_meets_the_secant_equation():
    states = []
    odefit.fit(rosenbrock, START, "bfgs", max_iter=8, callback=states.append)
    before, after = (state.params.requires_grad_() for state in states[-2:])
    change = torch.autograd.grad(rosenbrock(after), after)[0] - torch.autograd.grad(rosenbrock(before), before)[0]
    inverse_hessian = states[-1].optimizer_state["inverse_hessian"]
    torch.testing.assert_close(inverse_hessian @ change, after - before)
    torch.testing.assert_close(inverse_hessian, inverse_hessian.T)
    assert torch.linalg.eigvalsh(inverse_hessian)[0] > 0


def test_lbfgs_steps_along_the_dense_formula_of_its_latest_pairs():
    states = []
    odefit.fit(rosenbrock, START, LBFGS(history=3), max_iter=16, callback=states.append)
    for state, following in pairwise(states[2:]):
        kept = state.optimizer_state
        assert len(kept["steps"]) == 3
        matrix = torch.diag(kept["diagonal"])
        for step, change in zip(kept["steps"], kept["changes"], strict=True):
            reflect = torch.eye(4) - torch.outer(step, change) / step.dot(change)
            matrix = reflect @ matrix @ reflect.T + torch.outer(step, step) / step.dot(change)
        direction = -matrix @ torch.autograd.functional.jacobian(rosenbrock, state.params)
        assert torch.cosine_similarity(direction, following.params - state.params, dim=0) > 1 - 1e-9


@pytest.mark.parametrize("optimizer", ["bfgs", "lbfgs"])
def test_accepted_steps_meet_the_strong_wolfe_conditions(optimizer):
    states = []
    odefit.fit(rosenbrock, START, optimizer, max_iter=20, callback=states.append)
    for before, after in pairwise(states):
        step = after.params - before.params
        first, last = (
            torch.autograd.functional.jacobian(rosenbrock, each.params).dot(step) for each in (before, after)
        )
        assert after.loss <= before.loss + 1e-4 * first
        assert abs(last) <= 0.9 * abs(first)


def test_lm_does_not_depend_on_the_parameters_units():
    units = torch.tensor([2.0**20, 2.0**-20, 1.0, 2.0**8], dtype=torch.float64)
    plain = odefit.fit(lambda x: odefit.Residuals(rosenbrock_residuals(x)), START, "lm", max_iter=6)
    scaled = odefit.fit(lambda x: odefit.Residuals(rosenbrock_residuals(x * units)), START / units, "lm", max_iter=6)
    assert scaled.history.loss == pytest.approx(plain.history.loss, rel=1e-9)


def test_dense_bfgs_refuses_a_large_problem_before_any_evaluation():
    with pytest.raises(ValueError, match=r"10,001.*L-BFGS"):
        odefit.fit(lambda x: pytest.fail("evaluated"), torch.zeros(10_001), ["adam", "bfgs"])


def test_lbfgs_takes_a_large_problem():
    target = torch.linspace(-1, 1, 50_000, dtype=torch.float64)
    result = odefit.fit(lambda x: (x - target).cosh().sum(), torch.zeros_like(target), LBFGS(5))
    assert result.success
    torch.testing.assert_close(result.params, target, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Adam(-1.0), "lr"),
        (lambda: Adam("fast"), "lr"),
        (lambda: Adam(betas=(0.9, 1.0)), "betas"),
        (lambda: Adam(clip_norm=0), "clip_norm"),
        (lambda: Adam(max_iter=2.5), "max_iter"),
        (lambda: BFGS(initial_stepnorm=math.nan), "initial_stepnorm"),
        (lambda: LBFGS(history=0), "history"),
        (lambda: LevenbergMarquardt(xtol=-1), "xtol"),
        (lambda: TorchOptimizer(torch.optim.SGD([START.clone()], lr=1)), "class"),
        (lambda: odefit.fit(rosenbrock, START, Adam(lambda i: math.nan)), r"lr\(1\)"),
    ],
)
def test_bad_settings_are_named(make, name):
    with pytest.raises((ValueError, TypeError), match=name):
        make()


def test_the_package_imports_nothing_of_odefit():
    files = list(Path(odefit.optimizers.__file__).parent.glob("*.py"))
    assert len(files) > 5
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level = getattr(node, "level", 0)
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert level == 1 or (level == 0 and not {"odefit", "optimizers"} & {n.split(".")[0] for n in names})
