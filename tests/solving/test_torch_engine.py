"""The torch engine's short cuts for small systems change neither its steps nor its derivatives."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from odefit import Batched, solve
from odefit._eager.scalars import Scalars
from tests.problems import ADAPTIVE, close, double, gradient, leaf, predation

P = [1.5, 1.0, 3.0, 1.0]


class Census(TorchDispatchMode):
    """Counts torch's operations by name."""

    def __enter__(self):
        self.counts = Counter()
        super().__enter__()
        return self.counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_scalars_treat_nan_as_numpy_does(name):
    for a, b in itertools.product([-math.inf, 0.0, 2.0, math.nan], repeat=2):
        np.testing.assert_equal(getattr(Scalars, name)(a, b), getattr(np, name)(a, b))


@pytest.mark.parametrize("method", ADAPTIVE)
def test_one_system_an_ensemble_and_the_native_engine_take_the_same_steps(method):
    def f(t, y, p):  # long trial steps leave the logarithm's domain
        return [-p[0] * y[0] * (1 + 1e-3 * y[0].log()), p[1] * (t > 2) * (y[0] - y[1])]

    p, results = leaf([6.0, 0.7]), []
    for engine, y0 in ("native", [1.0, 0.0]), ("torch", [1.0, 0.0]), ("torch", Batched([[1.0, 0.0]])):
        solution = solve(f, y0, [0, 1, 3], p, method=method, rtol=1e-2, atol=1e-3, engine=engine)
        results.append(([int(count) for count in solution.stats[:3]], gradient(solution.ys.sum(), p)))
    assert results[0][0][1] > 0
    for counts, found in results[1:]:
        assert counts == results[0][0]
        close(found, results[0][1], rtol=1e-8)


def test_copies_of_a_system_take_its_steps():
    one, many = (solve(predation, torch.ones(2, n).double(), [0, 2], P, engine="torch").stats for n in (1, 3000))
    assert one == many


@pytest.mark.parametrize("members", [None, 3])
def test_work_on_the_parameters_alone_is_not_repeated(members):
    y0 = Batched(torch.ones(members, 1).double()) if members else [1.0]
    with Census() as counts:
        solution = solve(lambda t, y, k: -k.cosh() * y.sinh(), y0, [0, 9], double(0.3), engine="torch")
    assert counts["sinh"] > 100
    assert counts["cosh"] < 10
    close(solution.ys[..., -1, 0], 2 * math.atanh(math.tanh(0.5) * math.exp(-9 * math.cosh(0.3))), rtol=1e-4)


def test_second_derivatives_through_work_on_the_parameters_alone():
    def end(k):
        return solve(lambda t, y, k: -k.exp() * y, [1.0], [0, 2], k, sensitivity="backprop").ys[-1, 0]

    rate = 2 * math.exp(-0.5)
    close(torch.autograd.functional.hessian(end, double(-0.5)), (rate * rate - rate) * math.exp(-rate))


def test_a_tensor_made_from_the_parameters_and_then_written_to_starts_afresh():
    def f(t, y, k):
        out = k * k
        out -= y
        return out

    k = leaf([2.0])
    end = solve(f, [0.0], [0, 1], k, engine="torch").ys[-1, 0]
    close(end, 4 * (1 - math.exp(-1)))
    close(gradient(end, k), 4 * (1 - math.exp(-1)))
