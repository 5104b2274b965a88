"""An f that is solved again and again is recognised without being computed, and yet every change in it is seen."""

import gc
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import DefaultDeviceType, checkpoint

from odefit import Batched, Dose, OdefitWarning, Signal, SolveError, solve
from odefit._cache import CACHE
from odefit._solving.prepared import CacheEntry
from odefit._tracing import front_end
from tests.problems import close, double, each_engine, gradient, leaf


@pytest.fixture(autouse=True)
def tracings(monkeypatch):
    """A list that grows whenever f is traced."""
    for key, item in list(CACHE._items.items()):  # the traces stay, which saves compiling
        if isinstance(item.value, CacheEntry):
            del CACHE._items[key]
    calls, trace_call = [], front_end.trace_call
    monkeypatch.setattr(front_end, "trace_call", lambda *args: calls.append(1) or trace_call(*args))
    return calls


def rate(f, *params, **options):
    """The k of an f that is -k y."""
    return -solve(f, double([1.0]), [0, 1], *params, **options).ys[..., -1, 0].log()


def settle(f, *params, **options):
    for _ in range(4):
        rate(f, *params, **options)


def assigned(t, y, k):
    slope = torch.zeros_like(y)
    slope[0] = -k * y[0]
    return slope


ONE = Signal([0.0, 1.0], [1.0, 1.0])
STYLES = {
    "operators": lambda t, y, k: -k * y**1,
    "list": lambda t, y, k: [-k * x for x in y],
    "assignment": assigned,
    "factory": lambda t, y, k: torch.tensor([[-1.0]]) @ y * k,
    "keywords": lambda t, y, k: -torch.cat([y[:1], y], dim=0).sum(dim=0, keepdim=True) * k / np.float64(2),
    "metadata": lambda t, y, k: -k.to(y.dtype) * y.reshape(y.shape) * len(y),
    "named tuple": lambda t, y, k: -k * y.max(dim=0, keepdim=True).values,
    "switch": lambda t, y, k: torch.where(t > 0.5, -1.5 * k, -0.5 * k) * y,
    "signal": lambda t, y, k: -k * ONE(t) * y,
}


@each_engine
@pytest.mark.parametrize("name", STYLES)
def test_common_styles_are_recognised(name, engine, tracings):
    settle(STYLES[name], leaf(1.0), engine=engine)
    tracings.clear()
    k = leaf(0.3)
    found = rate(STYLES[name], k, engine=engine)
    assert not tracings
    close(found, 0.3)
    close(gradient(found, k), 1.0)


def test_members_get_their_own_parameters(tracings):
    settle(STYLES["operators"], Batched(leaf([1.0, 1.0, 1.0])))
    tracings.clear()
    close(rate(STYLES["operators"], Batched(leaf([0.1, 0.2, 0.3]))), [0.1, 0.2, 0.3])
    assert not tracings


def test_the_gradient_goes_to_the_tensors_that_f_captures_now(tracings):
    nets = [torch.nn.Linear(1, 1, bias=False).double() for _ in range(2)]
    for net, weight in zip(nets, (0.5, 0.2), strict=True):
        torch.nn.init.constant_(net.weight, weight)
    fields = [lambda t, y, net=net: -net(y) * net.weight.to(y.dtype)[0] for net in nets]
    settle(fields[0])
    tracings.clear()
    found = rate(fields[1])
    assert not tracings
    close(found, 0.04)
    close(gradient(found, nets[0].weight, nets[1].weight), [0.0, 0.4])


RATES = double([0.5, 0.25])
# Each is (k as a function of a setting, its first value, its second value, k then).
CHANGES = {
    "a number": (lambda x, y: x * y, 0.5, 0.25, 0.25),
    "a NumPy number": (lambda x, y: y * x, np.float64(0.5), np.float64(0.25), 0.25),
    "the sign of zero": (lambda x, y: y * (2 + (1 / (torch.ones(1) * x)).tanh()), 0.0, -0.0, 1.0),
    "a branch": (lambda x, y: y / 2 if x else y * 2, True, False, 2.0),
    "one more call": (lambda x, y: y.clone() if x else y.clone() * 2, True, False, 2.0),
    "one call fewer": (lambda x, y: y * 2 * 3 if x else y * 2, True, False, 2.0),
    "which value is used": (lambda x, y: (y * 2, y * 3)[x], 0, 1, 3.0),
    "an index": (lambda x, y: RATES[x] * y, 0, 1, 0.25),
    "a slice": (lambda x, y: RATES[x : x + 1] * y, 0, 1, 0.25),
    "an index tensor": (lambda x, y: RATES[x] * y, torch.tensor([0]), torch.tensor([1]), 0.25),
    "an index array": (lambda x, y: RATES[x] * y, np.array([0]), np.array([1]), 0.25),
    "a keyword": (lambda x, y: torch.add(y, y, alpha=x), 1, 2, 3.0),
    "a list's items": (lambda x, y: torch.tensor(x) * y, [0.5], [0.25], 0.25),
    "an array's items": (lambda x, y: torch.as_tensor(x) * y, np.array([0.5]), np.array([0.25]), 0.25),
    "a tensor's shape": (lambda x, y: x.sum() * y, double([0.5]), double([0.5, 0.25]), 0.75),
    "a tensor's dtype": (lambda x, y: x * y, torch.tensor([1]), double([0.25]), 0.25),
    "a value that is read": (lambda x, y: float(x) * y, double(0.5), double(0.25), 0.25),
    "a value in a factory": (lambda x, y: torch.tensor([x]) * y, double(0.5), double(0.25), 0.25),
    "a constant left to torch": (lambda x, y: torch.linalg.inv(x) @ y, double([[1.0]]), double([[4.0]]), 0.25),
    "one tensor for two": (lambda x, y: x[0] * x[1] * y, [double(0.5)] * 2, [double(0.5), double(3.0)], 1.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    scaled, setting, later, expected = CHANGES[name]

    def f(t, y):
        return -scaled(setting, y)

    settle(f)
    setting = later
    close(rate(f), expected)


def test_changes_in_place_are_seen(tracings):
    items, index, tensor = [0.5], torch.tensor([0]), double(1.0)
    fields = [lambda t, y: -torch.tensor(items) * tensor * y, lambda t, y: -RATES[index] * y]
    for f in fields:
        settle(f)
    items[0], index[0] = 0.25, 1
    tensor.fill_(3.0)
    close(torch.stack([rate(f) for f in fields]), [0.75, 0.25])


def test_a_tensor_that_starts_to_need_a_gradient():
    k = double(0.5)
    f = lambda t, y: -k * y  # noqa: E731
    settle(f)
    k.requires_grad_()
    close(gradient(rate(f), k), 1.0)


def test_a_hook_that_is_added_later():
    net = torch.nn.Identity()
    f = lambda t, y: -net(y)  # noqa: E731
    settle(f)
    net.register_forward_hook(lambda module, args, result: 2 * result)
    close(rate(f), 2.0)


def test_a_custom_backward_pass_around_the_same_calls():
    class Steep(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, cotangent: 5 * cotangent)

    k, twice = leaf(0.5), lambda x: x * 2

    def f(t, y, k):
        return -twice(k) * y

    settle(f, k)
    twice = Steep.apply
    with pytest.warns(OdefitWarning, match="custom autograd"):
        close(gradient(rate(f, k), k), 5.0)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_tensor_that_f_keeps_is_real(from_the_start):
    kept, keeps = {}, from_the_start

    def f(t, y, k):
        penalty = k**2
        if keeps:
            kept["penalty"] = penalty
        return -penalty * y

    settle(f, leaf(1.0))
    k, keeps = leaf(0.5), True
    close(gradient(rate(f, k) + kept["penalty"], k), 2.0)
    close(kept["penalty"], 0.25)


@pytest.mark.parametrize("then_differs", [True, False])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_log_never_holds_a_placeholder(from_the_start, then_differs):
    log, logs = [], from_the_start

    def f(t, y, k):
        parts = (k * y).unbind()
        if logs:
            log.append((t, y, k, parts))
        return [-parts[0] * 1 if logs and then_differs else -parts[0]]

    settle(f, leaf(1.0), engine="torch")
    k, logs = leaf(0.5), True
    log.clear()
    close(rate(f, k, engine="torch"), 0.5)
    assert all(x.isfinite().all() for entry in log for x in (*entry[:3], *entry[3]))
    t, y, given, (product,) = log[0]
    close(torch.stack([t, y[0], given, product]), [0.0, 1.0, 0.5, 0.5])
    close(gradient(product + given, k), 2.0)


def test_an_attribute_of_a_parameter():
    k = double(0.5)
    k.factor = 1.0
    f = lambda t, y, k: -getattr(k, "factor", 1.0) * k * y  # noqa: E731
    settle(f, k)
    k.factor = 3.0
    close(rate(f, k), 1.5)


def test_an_error_in_f_reaches_the_user():
    settings = {"rate": 1.0}
    f = lambda t, y: -settings["rate"] * y  # noqa: E731
    settle(f)
    settings.clear()
    with pytest.raises(KeyError, match="rate"):
        rate(f)


def test_an_f_that_swallows_every_exception():
    k = 1.0

    def f(t, y):
        try:
            return y * -k
        except BaseException:
            return y

    settle(f)
    k = 0.5
    close(rate(f), 0.5)


def test_the_state_still_follows_the_captured_tensors():
    k = torch.tensor(1.0)
    f = lambda t, y: -k * y  # noqa: E731
    settle(f)
    for dtype in [torch.float32] * 4 + [torch.float64] * 4 + [torch.float32]:
        k = k.to(dtype)
        assert solve(f, [1.0], [0, 1]).ys.dtype == dtype


def test_activation_checkpointing(monkeypatch):
    monkeypatch.setattr(DefaultDeviceType, "_default_device_type", "cpu")  # and not the simulated device
    for _ in range(4):
        k = leaf(0.5)
        close(gradient(checkpoint(lambda k: rate(STYLES["operators"], k), k, use_reentrant=False), k), 1.0)


def test_nothing_of_the_users_is_kept_alive(tracings):
    net, k = torch.nn.Linear(1, 1).double(), leaf(0.0)
    settle(lambda t, y, k, net=net: k * net(y), k)
    assert len(tracings) < 4
    references = [weakref.ref(x) for x in (net, net.weight, k)]
    del net, k
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_closures_that_take_turns_are_traced_once_a_solve(tracings):
    fields = {k: lambda t, y, k=k: -k * y for k in (0.1, 0.2, 0.3)}
    for _ in range(3):
        tracings.clear()
        for k, f in fields.items():
            close(rate(f), k)
    assert len(tracings) == len(fields)


def test_a_guard_that_cannot_hold_is_given_up(tracings):
    k = double(0.5)
    f = lambda t, y, given: -(given + k) * y  # noqa: E731
    settle(f, k)
    tracings.clear()
    close(rate(f, k), 1.0)
    assert len(tracings) == 1
    close(rate(f, double(0.25)), 0.75)


def test_a_solution_can_be_pickled():
    settle(STYLES["operators"], 1.0)
    solution = solve(STYLES["operators"], double([1.0]), [0, 1], 1.0)
    assert pickle.loads(pickle.dumps(solution)).stats == solution.stats


def test_every_change_of_the_arguments_is_seen():
    def end(y0=(1.0,), ts=(0, 1), k=0.5, **options):
        return solve(STYLES["operators"], list(y0) if type(y0) is tuple else y0, ts, k, **options).ys[-1]

    for _ in range(5):
        end()
    close(end(y0=(2.0,), k=1.0), [2 / math.e])
    close(end(y0=(1.0, 2.0), k=1.0), [1 / math.e, 2 / math.e])
    close(end(ts=(0, 2)), [1 / math.e])
    close(end(t0=-1), [1 / math.e])
    close(end(method="euler", dt=1), [0.5])
    close(end(doses=[Dose(1.0, 1.0)], k=1.0), [1 + 1 / math.e])
    assert end(y0=torch.ones(1)).dtype == torch.float32
    with pytest.raises(ValueError, match=r"y0\[0\] is nan"):
        end(y0=(math.nan,))
    with pytest.raises(SolveError, match="NaN"):
        end(k=math.nan)


def test_gradients_can_be_switched_off_and_on():
    k = leaf(0.5)
    for enabled in [False] * 5 + [True] * 5 + [False, True]:
        with torch.set_grad_enabled(enabled):
            assert rate(STYLES["operators"], k).requires_grad == enabled
    with torch.inference_mode():
        close(rate(STYLES["operators"], k), 0.5)


def test_a_warning_comes_every_time():
    for _ in range(5):
        with pytest.warns(OdefitWarning, match="beyond what"):
            rate(STYLES["operators"], 1.0, rtol=1e-17)


def test_keywords_in_another_order():
    low, high = double(0.5), double(2.0)

    def clamped(**limits):
        return rate(lambda t, y: -torch.clamp(y / y, **limits) * y)

    for _ in range(4):
        clamped(min=low, max=high)
    close(clamped(max=high, min=low), 1.0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_constant_that_torchscript_makes_from_a_parameter(from_the_start):
    scripted, constant = torch.jit.trace(lambda k: 2 * k, double(1.0)), double(1.0)
    twice = scripted if from_the_start else lambda k: constant

    def f(t, y, k):
        return -twice(k) * y

    settle(f, 0.5)
    twice = scripted
    close(rate(f, 0.25), 0.5)


def test_cached_parametrizations():
    net = torch.nn.Linear(1, 1, bias=False).double()
    parametrize.register_parametrization(net, "weight", torch.nn.Softplus())
    f = lambda t, y: -net(y)  # noqa: E731
    settle(f)
    with parametrize.cached():
        close(rate(f, engine="torch"), net.weight.item())


def test_a_tensor_that_returns_from_a_cache_is_real():
    cache, caches = {}, False

    def f(t, y, k):
        square = cache["square"] if cache else k * k
        if caches:
            cache["square"] = square
        return -square * y

    settle(f, 0.5)
    caches = True
    close(rate(f, 0.25), 0.0625)
