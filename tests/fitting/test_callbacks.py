"""The ready-made callbacks, and `compare`."""

import copy
import csv
import sys
import types

import pytest
import torch
from PIL import Image
from torch import nn

import odefit
from odefit import Residuals
from odefit.callbacks import CSVLog, EarlyStopping, LivePlot, PrintEvery, TensorBoard
from odefit.optimizers import Adam

from ..optimizers.problems import rosenbrock

START = [-1.2, 1.0]
T = torch.linspace(0, 3, 8, dtype=torch.float64)


def decay(rate):
    prediction = (-rate * T).exp()
    return Residuals(prediction, (-2 * T).exp()), prediction


def test_early_stopping_on_the_training_loss():
    result = odefit.fit(lambda x: x**2, 1.0, Adam(0.1), callback=EarlyStopping(3, min_delta=10.0))
    assert (result.status, result.iterations) == ("stopped", 4)


def test_early_stopping_on_a_validation_loss_keeps_its_best_point():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    # On a linear loss each of Adam's steps is its learning rate.
    stopper = EarlyStopping(2, validation=lambda m: Residuals(m(torch.ones(1)), [0.6]), every=2)
    for _ in range(2):  # the second fit starts afresh
        result = odefit.fit(lambda m: -m.weight.sum(), copy.deepcopy(model), Adam(0.1), callback=stopper)
        assert (result.status, result.iterations, stopper.best_iteration) == ("stopped", 10, 6)
        assert stopper.best_params["weight"].item() == pytest.approx(0.6)


def test_print_every(capsys):
    result = odefit.fit(rosenbrock, START, max_iter=11, callback=PrintEvery(5))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [int(line[1]) for line in lines] == [1, 5, 10]
    assert float(lines[1][3]) == pytest.approx(result.history.loss[4], rel=1e-5)


def test_csv_log(tmp_path):
    (path := tmp_path / "log.csv").write_text("old\n")
    result = odefit.fit(lambda p: rosenbrock(p["x"]), {"x": START}, max_iter=6, callback=CSVLog(path, params=True))
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [float(row["loss"]) for row in rows] == result.history.loss
    assert [float(rows[-1][name]) for name in ("x[0]", "x[1]")] == result.params["x"].tolist()


def test_tensorboard_reads_the_log_back(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = odefit.fit(rosenbrock, START, max_iter=6, callback=TensorBoard(tmp_path, every=2))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.step for event in events] == [2, 4, 6]
    assert [event.value for event in events] == pytest.approx(result.history.loss[1::2], rel=1e-6)


def test_live_plot_ends_on_the_last_prediction_and_saves_an_animation(tmp_path):
    plot, states = LivePlot(T, (-2 * T).exp(), labels=["y"], max_frames=4), []
    odefit.fit(decay, 0.1, Adam(0.05), max_iter=21, callback=[plot, states.append])
    assert plot.figure.axes[0].lines[1].get_ydata().tolist() == states[-1].extras[0].tolist()
    plot.save(tmp_path / "fit.gif")
    with Image.open(tmp_path / "fit.gif") as animation:
        assert 3 <= animation.n_frames <= 5


def test_live_plot_updates_one_display_in_a_notebook(monkeypatch):
    plot, shown = LivePlot(T, T), []
    figure = plot.figure
    handle = types.SimpleNamespace(update=lambda figure: shown.append(("update", figure)))
    display = types.SimpleNamespace(display=lambda figure, display_id: shown.append(("new", figure)) or handle)
    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    odefit.fit(decay, 0.1, callback=plot, progress=False)
    assert shown[0] == ("new", figure)
    assert set(shown[1:]) == {("update", figure)}


@pytest.mark.parametrize(
    ("loss", "observed", "words"), [(lambda p: p**2, T, "return .loss, prediction."), (decay, T[:, None], r"\(8, 1\)")]
)
def test_live_plot_says_what_it_needs(loss, observed, words):
    with pytest.raises(ValueError, match=words):
        odefit.fit(loss, 1.0, callback=LivePlot(T, observed))


def test_compare_gives_each_the_same_start_and_limits_and_survives_a_failure():
    optimizers = ["bfgs", "lm", Adam(0.1), Adam(0.2), [Adam(max_iter=3), "lbfgs"]]
    comparison = odefit.compare(rosenbrock, START, optimizers, max_evals=80)
    assert list(comparison.results) == ["bfgs", "lm", "adam", "adam (2)", "adam+lbfgs"]
    for optimizer, result in zip(optimizers, comparison.results.values(), strict=True):
        if optimizer != "lm":
            assert result.history.loss == odefit.fit(rosenbrock, START, optimizer, max_evals=80).history.loss
    assert comparison.results["lm"].status == "failed"
    assert comparison.best.loss == min(result.loss for result in comparison.results.values())
    lines = str(comparison).splitlines()
    assert lines[0].split() == ["optimizer", "loss", "iterations", "evaluations", "time", "status"]
    assert "Residuals" in lines[-1]
    assert comparison._repr_html_().count("<tr>") == 6
    assert [(axes.get_xlabel(), len(axes.lines)) for axes in comparison.plot().axes] == [
        ("evaluations", 4),
        ("seconds", 4),
    ]


def test_compare_leaves_a_module_as_it_was_and_repeats_the_random_state():
    model = nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
    before = copy.deepcopy(model.state_dict())
    optimizers = {"a": "adam", "b": "adam"}
    results = odefit.compare(lambda m: m(T.float()[:, None]).sum(), model, optimizers, max_iter=5).results
    assert results["a"].history.loss == results["b"].history.loss
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_compare_charges_compiling_to_no_entry(monkeypatch):
    calls = []
    monkeypatch.setattr("time.perf_counter", lambda: 100.0 * bool(calls))
    comparison = odefit.compare(lambda x: calls.append(1) or rosenbrock(x), START, ["bfgs", "lbfgs"])
    assert [result.elapsed for result in comparison.results.values()] == [0, 0]


def test_ctrl_c_ends_the_comparison():
    def interrupt(state):
        if state.optimizer == "lbfgs":
            raise KeyboardInterrupt

    results = odefit.compare(rosenbrock, START, ["bfgs", "lbfgs", "adam"], callback=interrupt).results
    assert {name: result.status for name, result in results.items()} == {"bfgs": "converged", "lbfgs": "interrupted"}


@pytest.mark.parametrize(
    ("optimizers", "options", "words"),
    [
        ("bfgs", {}, "list"),
        (["bfgs", "newton"], {}, "newton"),
        (["bfgs"], {"maxiter": 3}, "maxiter"),
        (["bfgs", "adam"], {"max_iter": -1}, "max_iter"),
        (["bfgs"], {"checkpoint": "fit.pt"}, "checkpoint"),
    ],
)
def test_compare_raises_on_misuse(optimizers, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        odefit.compare(rosenbrock, START, optimizers, **options)
