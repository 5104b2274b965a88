"""An f whose effects matter is called at every stage, and an ordinary one is compiled without a word."""

import itertools
import logging
import math
import random
from functools import partial

import numpy as np
import pytest
import torch

import odefit
from odefit import Batched, OdefitWarning, solve
from tests.problems import close, double, each_engine, gradient, leaf

STEPS = 40


def euler(f, **options):
    return solve(f, double(1.0), [0, 1], method="euler", dt=1 / STEPS, **options)


def burst(happens):
    return 11.0 if happens else 1.0


def python_draws():
    random.seed(0)
    return lambda t, y: -y * burst(random.random() < 0.1)


def numpy_draws():
    np.random.seed(0)  # noqa: NPY002
    return lambda t, y: -y * burst(np.random.rand() < 0.1)  # noqa: NPY002


def own_generator():
    generator = np.random.default_rng(1)
    return lambda t, y: -y * burst(generator.random() < 0.1)


def iterator():
    rates = itertools.chain([1.0] * 10, itertools.repeat(11.0))
    return lambda t, y: -y * next(rates)


def queue():
    rates = [1.0] * 10 + [11.0] * 100
    return lambda t, y: -y * rates.pop(0)


def closure_counter():
    calls = 0

    def f(t, y):
        nonlocal calls
        calls += 1
        return -y * burst(calls > 10)

    return f


def list_counter():
    calls = [0]

    def f(t, y):
        calls[0] += 1
        if calls[0] > 10:
            return -11.0 * y
        return -1.0 * y

    return f


class Scheduled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def rate(self):
        self.calls += 1
        return burst(self.calls > 10)

    def forward(self, t, y):
        return -y * self.rate()


CHANGING = {
    python_draws: "random numbers",
    numpy_draws: "random numbers",
    own_generator: "random numbers",
    iterator: r"an iterator \(rates\)",
    queue: r"state that it changes \(rates\)",
    closure_counter: r"a counter.*\(calls\)",
    list_counter: r"a counter.*\(calls\)",
    Scheduled: r"a counter.*\(calls\)",
}


@pytest.mark.parametrize("make", CHANGING)
def test_state_that_seldom_changes_the_result_is_not_frozen(make):
    with pytest.warns(OdefitWarning, match=CHANGING[make]):
        end = euler(make()).ys[-1].item()
    # Each step multiplies y by one of two factors, and the second must have had its turn.
    calm, fast = 1 - 1 / STEPS, 1 - 11 / STEPS
    bursts = math.log(end / calm**STEPS) / math.log(fast / calm)
    assert bursts == pytest.approx(round(bursts))
    assert 1 <= round(bursts) < STEPS


def test_draws_that_begin_after_several_solves():
    generator, chance = random.Random(0), None
    f = lambda t, y: -y * burst(chance is not None and generator.random() < chance)  # noqa: E731
    for _ in range(3):
        assert euler(f).stats.engine == "native"
    chance = 0.1
    with pytest.warns(OdefitWarning, match="random numbers"):
        assert euler(f).stats.engine == "torch"


@pytest.mark.parametrize(
    "read", [lambda t: float(f"{t:.6f}"), lambda t: float(str(t.detach()).split("(")[1].split(",")[0])]
)
def test_a_time_that_comes_back_from_text(read):
    with pytest.warns(OdefitWarning, match="torch engine"):
        end = euler(lambda t, y: -y * read(t)).ys[-1]
    close(end, np.prod(1 - np.arange(STEPS) / STEPS**2))


def test_a_state_that_comes_back_from_text_breaks_the_gradient():
    with pytest.raises(ValueError, match="cuts the gradient"):
        solve(lambda t, y, k: -k * y * float(f"{y}"), 1.0, [0, 1], leaf(1.0), engine="torch")


def test_a_penalty_that_f_gathers():
    k, kept = leaf(0.5), []

    def f(t, y):
        kept.append(y.square())
        return -k * y

    with pytest.warns(OdefitWarning, match="a tensor that it keeps"):
        euler(f)
    penalty, powers, factor = sum(kept[-STEPS:]), 2 * np.arange(STEPS), 1 - 0.5 / STEPS
    close(penalty, (factor**powers).sum())
    close(gradient(penalty, k), -(powers * factor ** (powers - 1)).sum() / STEPS)
    with pytest.warns(OdefitWarning, match="gradient does not pass through what it keeps"):
        euler(f, engine="torch", sensitivity="adjoint")
    with pytest.warns(OdefitWarning, match="keeps.*only called at the start"):
        close(euler(f, engine="native").ys[-1], factor**STEPS)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.nfe, self.stats, self.calls = 0, {"calls": 0, "rate": 1.0}, []
        self.batches = iter(range(5))  # which forward never touches

    def forward(self, t, y):
        self.nfe += 1
        self.stats["calls"] += 1
        self.calls.append(1)
        if self.nfe % 100 == 0:
            print(f"call {self.nfe}")
        if self.nfe > 10_000:
            raise RuntimeError("too stiff")
        return -y * self.stats["rate"]


def printing(t, y):
    print(
        f"t={t:.2f}",
        y,
    )
    logging.getLogger(__name__).warning("y=%s", y)
    return -y * 1.0


def with_a_cycle(t, y):
    parts = [-y]
    parts.append(parts)
    return parts[0] * 1.0


@pytest.mark.parametrize("f", [Counting(), printing, with_a_cycle], ids=["counting", "printing", "cycle"])
def test_an_ordinary_f_is_compiled_without_a_warning(f, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(__name__), "handlers", [logging.StreamHandler()])
    monkeypatch.setattr(logging.getLogger(__name__), "propagate", False)  # pytest's handler keeps each record's tensors
    for _ in range(3):
        solution = euler(f)
        assert solution.stats.engine == "native"
        close(solution.ys[-1], (1 - 1 / STEPS) ** STEPS)
    assert "nan" not in "".join(capsys.readouterr())


@each_engine
def test_an_f_under_torch_compile(engine):
    f, k = torch.compile(lambda t, y, k: -k * y, backend="eager", fullgraph=True), leaf(0.5)
    for _ in range(2):
        close(gradient(solve(f, [1.0], [0, 1], k, engine=engine).ys[-1, 0], k), -math.exp(-0.5))
    seen = []
    torch.compile(torch.neg, backend=lambda graph, _: seen.append(graph) or graph)(k)
    assert seen  # compiling is on again


def test_a_read_that_breaks_the_gradient_only_briefly():
    def f(t, y, k):
        value = y.item()
        return -k * y + (value if 0.4 < value < 0.45 else 0.0)

    with pytest.raises(ValueError, match="cuts the gradient"):
        solve(f, 1.0, [0, 1], leaf(1.0), method="euler", dt=0.01, engine="torch")


def test_a_large_constant_that_numpy_refills_before_the_backward_pass():
    array, k = np.ones(2**17), leaf(1.0)
    rates = torch.from_numpy(array)
    end = solve(lambda t, y: -k * rates[0] * y, [1.0], [0, 1], engine="torch", sensitivity="adjoint").ys[-1, 0]
    array[:] = 2
    close(gradient(end, k), -math.exp(-1))


def in_odeints_order(y, t, k=1.0):
    return -k * y


class InOdeintsOrder(torch.nn.Module):
    def forward(self, state, time):
        return -1.0 * state


@pytest.mark.parametrize(
    "f", [in_odeints_order, partial(in_odeints_order, k=1.0), InOdeintsOrder(), InOdeintsOrder().forward]
)
def test_odeints_order_gets_a_warning_every_time(f):
    for _ in range(2):
        with pytest.warns(OdefitWarning, match=r"odeint.*Swap them to \((t, y|time, state)\)"):
            close(solve(f, 1.0, [0, 1], engine="torch").ys[-1], 0.5)


def test_odeints_order_in_a_problem_and_in_an_error():
    with pytest.warns(OdefitWarning, match="odeint"):
        odefit.Problem(in_odeints_order, 1.0, [0, 1], [1.0, 0.5], engine="torch")(0.3)
    with pytest.warns(OdefitWarning, match="Swap them"):
        odefit.compat.odeint(in_odeints_order, double(1.0), double([0, 1]), engine="torch")
    with pytest.raises(IndexError, match=r"odeint.*Swap them"):
        solve(lambda y, t: [y[1], -y[0]], [0.0, 1.0], [0, 1])


@pytest.mark.parametrize("f", [lambda x, y: -y, lambda z, T: -T, lambda _, y: -y, lambda time, t: -t])
def test_other_names_get_none(f):
    close(solve(f, 1.0, [0, 1], engine="torch").ys[-1], math.exp(-1))


@pytest.mark.parametrize("make", [float, np.float64, np.array, lambda x: Batched([x, x])])
def test_switch_times_keep_their_digits_beside_a_float32_state(make):
    def f(t, y, p):
        return torch.where((t > p["on"]) & (t < p["off"]), 1.0, 0.0) + 0 * y

    start = 1.7e9
    for length in (30, 31):  # which float32 cannot tell apart
        window = {"on": make(start + 3000), "off": make(start + 3000 + length)}
        close(
            solve(f, torch.tensor(0.0), [start, start + 86400], window, engine="torch").ys[..., -1], length, rtol=1e-4
        )
