"""Structures, Modules and `Param`."""

import copy
import math
from collections import OrderedDict, namedtuple

import lmfit
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import odefit
from odefit import Param, Residuals
from odefit.optimizers import Adam

X = torch.linspace(-1, 1, 12, dtype=torch.float64).reshape(6, 2) ** torch.tensor([1, 2])
Y = X @ torch.tensor([[2.0], [-3.0]], dtype=torch.float64) + 0.5
FOUR = pytest.mark.parametrize("optimizer", ["bfgs", "lbfgs", "lm", Adam(lambda i: 0.4 * 0.993**i, max_iter=900)])


@pytest.mark.parametrize(
    ("start", "shape", "dtype"),
    [
        (1, (), torch.float64),
        ([1, 2.5], (2,), torch.float64),
        (np.ones((2, 3)), (2, 3), torch.float64),
        (np.ones(2, dtype=np.float32), (2,), torch.float32),
        (np.arange(4)[::-1], (4,), torch.float64),
        (pd.Series([1.0, 2.0], index=["a", "b"]), (2,), torch.float64),
        (torch.tensor([1, 2]), (2,), torch.float64),
        (torch.ones(3, 2).T, (2, 3), torch.float32),
        (Param([[1, 2]]), (1, 2), torch.float64),
    ],
)
def test_one_leaf(start, shape, dtype):
    result = odefit.fit(lambda p: (p - 7).square().sum(), start)
    torch.testing.assert_close(result.params, torch.full(shape, 7, dtype=dtype))


def test_nesting_is_kept_and_numbers_follow_the_tensors():
    Pair = namedtuple("Pair", "left right")
    start = {"a": (1.0, [2.0, 3.0]), 5: [Pair(torch.ones(2), np.zeros(1))], "c": OrderedDict(d=Param(1.0, fixed=True))}

    def loss(p):
        pair = p[5][0]
        return sum((each - 4 * p["c"]["d"]).square().sum() for each in (*p["a"], pair.left, pair.right))

    found = odefit.fit(loss, start).params
    four = torch.tensor(4.0)
    expected = {"a": (four, four.expand(2)), 5: [Pair(four.expand(2), four.expand(1))], "c": {"d": four / 4}}
    torch.testing.assert_close(found, expected)
    assert (type(found["a"]), type(found[5][0]), type(found["c"])) == (tuple, Pair, OrderedDict)


def test_each_tensor_keeps_its_own_dtype():
    start = [torch.zeros(2), torch.zeros(2, dtype=torch.float64)]
    result = odefit.fit(lambda p: (p[0] - 1).cosh().sum() + (p[1] - 2).cosh().sum(), start)
    assert result.success
    torch.testing.assert_close(result.params, [start[0] + 1, start[1] + 2], atol=1e-3, rtol=0)


def test_the_callers_tensors_are_never_changed():
    start = {"leaf": torch.ones(2, requires_grad=True), "array": np.ones(2), "fixed": Param(torch.ones(1), fixed=True)}

    def loss(p):
        p["fixed"].mul_(3)
        return (p["leaf"] - p["fixed"]).square().sum() + p["array"].square().sum()

    result = odefit.fit(loss, start, callback=lambda state: state.params["leaf"].zero_())
    assert result.params["leaf"].tolist() == pytest.approx([3, 3], abs=1e-4)
    assert start["leaf"].grad is None
    assert [*start["leaf"].tolist(), *start["array"], start["fixed"].value.item()] == [1] * 5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_where_gradients_are_switched_off(mode):
    with mode():
        assert odefit.fit(lambda p: (p - 2) ** 2, torch.tensor(0.0)).params.item() == pytest.approx(2)


@FOUR
def test_a_module_is_trained_in_place(optimizer):
    model = nn.Linear(2, 1).double()
    weight, states = model.weight, []
    result = odefit.fit(lambda m: Residuals(m(X), Y), model, optimizer, callback=states.append)
    assert model.weight is weight
    assert weight.grad is None
    assert [*weight[0].tolist(), model.bias.item()] == pytest.approx([2, -3, 0.5], abs=1e-3)
    torch.testing.assert_close(result.params, dict(model.state_dict()), rtol=0, atol=0)
    model.reset_parameters()
    for found in (states[0], result):
        assert Residuals(X @ found.params["weight"].T + found.params["bias"], Y).value == pytest.approx(found.loss)


def test_frozen_and_shared_parameters():
    first, second = nn.Linear(2, 1).double(), nn.Linear(2, 1).double()
    second.weight = first.weight
    first.bias.requires_grad_(False)
    frozen = first.bias.item()
    result = odefit.fit(lambda p: Residuals(first(X) + p["nets"][1](X), Y), {"nets": [first, second]})
    assert first.bias.item() == frozen
    assert [*first.weight[0].tolist(), second.bias.item()] == pytest.approx([1, -1.5, 0.5 - frozen], abs=1e-6)
    assert result.optimizer_state["inverse_hessian"].shape == (3, 3)


@pytest.mark.parametrize("culprit", ["loss", "callback"])
def test_a_module_holds_its_best_point_after_an_exception(culprit):
    model, seen = nn.Linear(2, 1).double(), []

    def loss(m):
        if culprit == "loss" and len(seen) == 6:
            raise KeyError("mine")
        value = Residuals(m(X), Y).value
        seen.append((value.item(), copy.deepcopy(m.state_dict())))
        return value

    def callback(state):
        if len(seen) == 6 and culprit == "callback":
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        odefit.fit(loss, model, Adam(3.0), callback=callback)
    torch.testing.assert_close(model.state_dict(), min(seen, key=lambda each: each[0])[1], rtol=0, atol=0)


@FOUR
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log_scale_bounds_are_met_exactly_and_never_crossed(optimizer, dtype):
    lower, upper = torch.tensor([0.3, 1e-5, 1e-9], dtype=dtype), torch.tensor([7.0, 1.1, 1e9], dtype=dtype)

    def loss(p):
        assert ((lower <= p["k"]) & (p["k"] <= upper)).all()
        return Residuals((p["k"] / p["k"].new_tensor([0.01, 50, 1e-4])).log())

    result = odefit.fit(loss, {"k": Param(torch.ones(3, dtype=dtype), lower, upper, scale="log")}, optimizer)
    assert result.success
    assert result.params["k"].tolist() == [lower[0], upper[1], pytest.approx(1e-4, rel=1e-3)]
    assert result.at_bounds == {"k[0]": "lower", "k[1]": "upper"}
    assert "[0] on the lower bound; [1] on the upper bound" in str(result)


@FOUR
def test_leaves_a_bound_that_it_starts_on(optimizer):
    start = {"a": Param(0.0, lower=0), "b": Param(5.0, upper=5), "held": Param(2.0, 2.0, 2.0)}
    result = odefit.fit(lambda p: Residuals([p["a"] - 1, p["b"] - p["a"], p["held"]]), start, optimizer)
    assert result.success
    assert [value.item() for value in result.params.values()] == pytest.approx([1, 1, 2], abs=1e-3)


def test_the_gradient_norm_is_in_natural_units():
    states = []
    odefit.fit(lambda k: (k - 50) ** 2, Param(20.0, scale="log"), "adam", max_iter=1, callback=states.append)
    assert states[0].grad_norm == pytest.approx(2 * (50 - states[0].params.item()))


@pytest.mark.parametrize(
    ("start", "error", "words"),
    [
        ({"rate": Param(2.0, upper=1)}, ValueError, r"rate starts at 2, outside its bounds \[-inf, 1\]"),
        ({"m": {"k": Param([1, -1], lower=0)}}, ValueError, r"m\.k\[1\] starts at -1"),
        ({"rate": Param(1.0, 2, 0)}, ValueError, "rate has the lower bound 2 and the upper bound 0"),
        ({"rate": Param(1.0, math.nan)}, ValueError, "rate has the lower bound nan"),
        ({"rate": Param(0.0, scale="log")}, ValueError, "rate.*positive"),
        ({"rate": Param([1, 2], [0, 0, 0])}, ValueError, r"rate has shape \(3,\)"),
        ({"rate": [1, math.nan]}, ValueError, r"rate\[1\] starts at nan"),
        ({"rate": Param(1.0, fixed=True)}, ValueError, "nothing to fit"),
        ({}, ValueError, "nothing to fit"),
        ({"rate": "fast"}, TypeError, "rate.*fast"),
        ({"rate": None}, TypeError, "rate.*None"),
        ({"rate": torch.ones(1, dtype=torch.float16)}, TypeError, "rate.*float16"),
        ({"rate": torch.ones(1, dtype=torch.complex64)}, TypeError, "rate.*complex"),
        (nn.Linear(1, 1).parameters(), TypeError, "Module itself"),
    ],
)
def test_a_bad_start_is_named(start, error, words):
    with pytest.raises(error, match=words):
        odefit.fit(lambda p: pytest.fail("evaluated"), start)


def test_an_unknown_scale_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"linear.*log.*log10"):
        Param(1.0, scale="log10")


def test_a_tiny_start_on_a_log_scale_is_not_taken_for_a_huge_gradient():
    start = {"a": 2.0, "b": Param(1e-300, scale="log")}
    result = odefit.fit(lambda p: odefit.Residuals(p["a"] + p["b"], 1.0), start, "lm")
    assert float(result.params["a"] + result.params["b"]) == pytest.approx(1)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_module_of_one_matrix_in_either_memory_order(transposed):
    net, weight = nn.Linear(2, 3, bias=False).double(), torch.arange(6.0).double().view(3, 2)
    net.weight = nn.Parameter(torch.ones(2, 3).double().T if transposed else torch.ones(3, 2).double())
    states = []
    odefit.fit(lambda net: Residuals(net(X), X @ weight.T), net, callback=states.append)
    torch.testing.assert_close(net.weight.detach(), weight, rtol=0, atol=1e-6)
    first = states[0]
    assert first.loss == pytest.approx((X @ (first.params["weight"] - weight).T).square().sum().item())


def test_lmfits_bounds_and_fixed_values_are_honoured():
    start = lmfit.create_params(a={"value": 0, "max": 1}, b={"value": 5, "vary": False}, c={"value": 9, "min": -1})

    def loss(p):
        return odefit.Residuals(torch.stack(list(p.values())), [2.0, 2.0, 2.0], sigma=1.0)

    result = odefit.fit(loss, start, "lm")
    assert {name: value.item() for name, value in result.params.items()} == pytest.approx({"a": 1, "b": 5, "c": 2})
    assert result.at_bounds == {"a": "upper"}
    assert odefit.uncertainty(loss, result).names == ["a", "c"]
    assert start["c"].value == 9
    with pytest.raises(TypeError, match="lower_bounds"):
        odefit.sciml_train(loss, start, lower_bounds=0)


def test_lmfits_expressions_are_refused_in_a_fit_and_evaluated_in_a_prediction():
    start = lmfit.create_params(half={"value": 0.25, "vary": False}, rate={"expr": "2 * half"})
    problem = odefit.Problem(lambda t, y, p: -p["rate"] * y, 1.0, [0, 2], [1.0, 0.4])
    with pytest.raises(ValueError, match=r"rate has lmfit's expr='2 \* half'"):
        odefit.fit(problem, start)
    assert problem.predict(start)[1].item() == pytest.approx(math.exp(-1))


@pytest.mark.parametrize(
    ("start", "pick"),
    [
        ({"a.b": 0.0, "a": {"b": 0.0}}, lambda p: (p["a.b"], p["a"]["b"])),
        ({1: 0.0, "1": 0.0}, lambda p: (p[1], p["1"])),
        ({"x[0]": 0.0, "x": [0.0]}, lambda p: (p["x[0]"], p["x"][0])),
    ],
)
def test_parameters_whose_names_collide_stay_apart(start, pick, tmp_path):
    def loss(p):
        first, second = pick(p)
        return odefit.Residuals(torch.stack([first, 10 * second]), [1.0, 2.0], sigma=1.0)

    odefit.fit(loss, start, "lm").save(tmp_path / "fit.pt")
    result = odefit.load(tmp_path / "fit.pt")
    errors = odefit.uncertainty(loss, result)
    assert pick(errors.stderr) == pytest.approx((1.0, 0.1))
    uppers = [odefit.profile(loss, result, name).interval[1] for name in errors.names]
    assert uppers == pytest.approx([1 + 1.96, 0.2 + 0.196], rel=1e-3)
