"""`Residuals`, and the Jacobian that Levenberg-Marquardt takes of them."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.autograd.function import once_differentiable

import odefit
from odefit import Residuals

T = torch.linspace(0, 2, 30, dtype=torch.float64)


def test_value_and_gradient_skip_missing_observations():
    predicted = torch.tensor([1.0, math.nan, 4.0], requires_grad=True)
    residuals = Residuals(predicted, [3.0, math.nan, 1.0], sigma=[2.0, math.nan, 1.0])
    assert (residuals.value.item(), residuals.count) == (10, 2)
    assert torch.autograd.grad(residuals.value, predicted)[0].tolist() == [-1, 0, 6]


@pytest.mark.parametrize("observed", [[1, None], pd.Series([1, pd.NA], dtype="Int64"), pd.Series([1, pd.NA])])
def test_other_spellings_of_missing(observed):
    assert Residuals(torch.tensor([3.0, 5.0]), observed).value == 4


def test_nan_predicted_at_an_observation_is_not_hidden():
    assert Residuals(torch.tensor([math.nan, 1.0]), [1.0, math.nan]).value.isnan()


def test_joining():
    parts = [Residuals(torch.ones(2, 2)), Residuals(torch.tensor(5.0), 1.0, sigma=2)]
    assert (parts[0] + parts[1]).value == sum(parts).value == 8
    with pytest.raises(TypeError, match="penalty"):
        parts[0] + torch.tensor(1.0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((np.ones(3),), r"\(3, 1\).*\(3,\)"),
        ((1.0,), "broadcast"),
        ((np.ones((3, 1)), np.ones(3)), "sigma has shape"),
        ((None, 0.0), "sigma must be positive"),
        ((None, [[1], [-1], [1]]), "sigma must be positive"),
        (([["a"], ["b"], ["c"]],), "observed must be real numbers"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Residuals(torch.ones(3, 1), *arguments)


class OnceExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.exp())
        return x.exp()

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0]


class NumpyExp(OnceExp):
    @staticmethod
    def backward(ctx, cotangent):
        return torch.from_numpy(cotangent.numpy() * ctx.saved_tensors[0].numpy())


class DetachingExp(OnceExp):
    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.detach() * ctx.saved_tensors[0]


def masked_exp(x):
    return torch.where(x > -math.inf, x.exp(), 0.0)


def cdist_exp(x):
    return torch.cdist(x.exp()[:, None], x.new_zeros(1, 1))[:, 0]  # has no double backward


@pytest.mark.parametrize("exp", [torch.exp, OnceExp.apply, NumpyExp.apply, DetachingExp.apply, masked_exp, cdist_exp])
def test_the_jacobian_is_exact_whatever_the_backward_pass(exp):
    def loss(p):
        return Residuals(p[0] * exp(-p[1] * T) + p[1] * T, 2 * (-0.7 * T).exp() + 0.7 * T)

    states = []
    result = odefit.fit(loss, [1.0, 1.0], "lm", callback=states.append)
    a, k = states[0].params
    expected = torch.stack([(-k * T).exp(), T - a * T * (-k * T).exp()], dim=1)
    triangle = states[0].optimizer_state["jacobian"]  # R of its QR factors
    torch.testing.assert_close(triangle.T @ triangle, expected.T @ expected)
    assert result.params.tolist() == pytest.approx([2, 0.7])


@pytest.mark.parametrize(("parameters", "residuals"), [(3, 2000), (2000, 3)])
def test_the_jacobian_takes_passes_for_the_smaller_side(parameters, residuals, monkeypatch):
    passes, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *args, **kwargs: passes.append(1) or grad(*args, **kwargs))
    matrix = torch.randn(residuals, parameters, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    result = odefit.fit(lambda p: Residuals(matrix @ p, matrix.sum(1)), np.full(parameters, 2.0), "lm", max_iter=1)
    assert result.loss < 1e-18
    assert 0 < len(passes) <= 2 * (3 + 1) + 1


@pytest.mark.parametrize("optimizer", ["lm", ["adam", "lm"]])
def test_lm_on_a_scalar_says_what_to_return(optimizer):
    with pytest.raises(TypeError, match=r"Residuals\(predicted, observed\)"):
        odefit.fit(lambda p: p**2, 1.0, optimizer, callback=lambda state: pytest.fail("iterated"))


def test_a_jacobian_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"20,000 residuals.*lbfgs"):
        odefit.fit(Residuals, torch.ones(20_000), "lm")


@pytest.mark.parametrize(
    "read",
    [lambda values: Residuals(values).vector, lambda values: odefit.solve(lambda t, y: 0 * y, values, [0, 1]).ys[0]],
    ids=["Residuals", "solve"],
)
def test_the_solver_and_the_fit_read_numbers_alike(read):
    entry = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    found = read([[1, entry], [3 * entry, np.float32(4)]])
    assert found.flatten().tolist() == [1, 2, 6, 4]
    assert torch.autograd.grad(found.sum(), entry)[0] == 4
    assert read(pd.DataFrame({"a": pd.array([1, 2], "Int64"), "b": [3.0, 4.0]})).flatten().tolist() == [1, 3, 2, 4]
    for text in (["1", "2"], pd.Series(["1", 2.0])):
        with pytest.raises(TypeError, match="must be real numbers"):
            read(text)
    with pytest.raises(TypeError, match="rectangular"):
        read([[1.0], [2.0, 3.0]])
