"""A model that has a graph and no Python function solves in both engines, with gradients."""

from dataclasses import replace

import pytest
import torch

from odefit import Batched, debug
from odefit._eager.graph_model import GraphModel
from odefit._ir import graph as g
from odefit._ir.graph import F64
from odefit._ode.model import Graph
from odefit._sensitivities.strategies import ADJOINT, BACKPROP
from odefit._solving.retries import Plan, run
from tests.problems import close, double, each_engine, gradient, leaf

TS = double([0, 0.4, 1])


def conversion():
    """A turns into B at a rate that grows with time: a' = -k t a, b' = gain k t a."""
    t, y, k, gain = (g.leaf(size, F64) for size in (1, 2, 1, 1))
    flux = k * t * y[0]
    return Graph(g.concatenate([-flux, gain * flux], F64), t, y, g.leaf(1, F64), [k, gain], g.leaf(1, F64))


GRAPH = conversion()


def closed_form(y0, k, gain):
    left = y0[0] * (-k[..., None] * TS**2 / 2).exp()
    return torch.stack([left, y0[1] + gain * (y0[0] - left)], -1)


def task_with(model, y0, method):
    """Borrows the schedule and the tolerances of an ordinary solve."""
    k = model.inputs[0]
    options = {"method": method, "rtol": 1e-5, "atol": 1e-7}
    task = debug._task(lambda t, y, k: k * y, y0, TS, Batched(k) if k.ndim else k, options)
    return replace(task, model=model, derived={})


@each_engine
@pytest.mark.parametrize(("rates", "method"), [(0.7, "stiff"), ([0.7, 1.9, 0.2], "tsit5")])
def test_values_and_gradients(rates, method, engine):
    y0, k, gain = leaf([2.0, 0.5]), leaf(rates), leaf(3.0)
    model = GraphModel(GRAPH, {"k": k, "gain": gain}, batched=["k"] if k.ndim else [])
    outcome, _ = run(task_with(model, y0, method), Plan(engine, ADJOINT if engine == "native" else BACKPROP))
    expected = closed_form(y0, k, gain)
    close(outcome.ys, expected, rtol=1e-4)
    close(*(gradient(ys.square().sum(), y0, k, gain) for ys in (outcome.ys, expected)), rtol=1e-3)


def test_some_members_keep_their_names_and_values():
    model = GraphModel(GRAPH, {"k": double([1, 2, 3]), "gain": double(4)}, ["k"]).select(torch.tensor([2, 0]))
    assert {name: x.tolist() for name, x in zip(model.names, model.inputs, strict=True)} == {"k": [3, 1], "gain": 4}
