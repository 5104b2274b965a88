import llvmlite.binding as llvm
import pytest
import torch

from odefit import Batched, Signal, debug


def test_the_graph_names_its_inputs():
    drive, weights = Signal([0, 1], [2.0, 3.0]), torch.ones(2, dtype=torch.float64)
    text = debug.graph(lambda t, y, p: drive(t) - 2 * p["rate"] * y * weights, [1.0, 2.0], [0, 1], {"rate": 0.5})
    inputs = {line.removeprefix("input ").split(":")[0] for line in text.splitlines() if line.startswith("input")}
    assert {"t", "y", "params['rate']", "numbers", "piecewise"} < inputs
    assert "= params['rate'] * numbers" in text


def test_the_ir_is_that_of_the_kernel_for_these_arguments():
    text = debug.llvm_ir(lambda t, y, k: k * y.erf(), [1.0], [0, 1], Batched([1.0, 2.0, 3.0]), method="euler", dt=0.5)
    assert {"kernel", "erf"} <= {function.name for function in llvm.parse_assembly(text).functions}
    assert "<8 x double>" in text


@pytest.mark.parametrize("show", [debug.graph, debug.llvm_ir])
def test_an_f_that_cannot_be_compiled_is_refused_by_its_line(show):
    with pytest.raises(ValueError, match=r"sort at .*test_debug.py:\d+"):
        show(lambda t, y: y.sort().values, [1.0, 2.0], [0, 1])
