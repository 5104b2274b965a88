"""Each private name is there in the tested release, and odefit is still right without it."""

from types import SimpleNamespace

import pytest
import torch

import odefit
from odefit import _torch_internals as internals
from odefit._fitting import tangents


def test_autograds_nodes_and_hooks_can_be_inspected():
    x = torch.ones(2, 3, requires_grad=True)
    node = (x * x).grad_fn
    assert type(node) is internals.backward_node_class("MulBackward0")
    assert [(tuple(each.shape), each.dtype) for each in internals.node_outputs(node)] == [((2, 3), torch.float32)]
    assert not internals.may_have_hooks(x)
    x.register_hook(torch.neg)
    assert internals.may_have_hooks(x)
    assert internals._run_backward is not None


@pytest.mark.parametrize("private", [internals._flatten_dense, None])
def test_tensors_are_joined_into_a_copy(private, monkeypatch):
    monkeypatch.setattr(internals, "_flatten_dense", private)
    matrix = torch.tensor([[1.0, 3.0], [2.0, 4.0]])
    assert internals.concatenate_flat([torch.tensor(0.0), matrix.T]).tolist() == [0, 1, 2, 3, 4]
    assert internals.concatenate_flat([matrix]).data_ptr() != matrix.data_ptr()


def test_what_torch_does_not_say_is_assumed_to_be_the_worst():
    assert internals.backward_node_class("NoSuchBackward0") is None
    assert internals.node_outputs(SimpleNamespace()) == ()
    assert internals.may_have_hooks(SimpleNamespace())


@pytest.mark.parametrize(
    "missing", [(internals, "_run_backward", None), (tangents, "_RULES", {}), (tangents, "node_outputs", lambda _: ())]
)
def test_a_fit_is_right_without(missing, monkeypatch):
    monkeypatch.setattr(*missing)
    ts = torch.linspace(0, 2, 5, dtype=torch.float64)
    result = odefit.fit(lambda k: odefit.Residuals((-k * ts).exp(), (-0.7 * ts).exp()), 2.0, "lm")
    assert result.params.item() == pytest.approx(0.7)
