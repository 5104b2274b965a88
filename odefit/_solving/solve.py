"""The entry point."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from .._inputs import Dose
from .._torch_internals import in_forward_ad, in_func_transform
from .dispatch import dispatch
from .doses import as_doses
from .options import check_options
from .prepared import Timing
from .solution import Solution

P = ParamSpec("P")
T = TypeVar("T")


def outside_torch_compile(function: Callable[P, T]) -> Callable[P, T]:
    """The solver does its own compiling. `torch.compiler.disable` as a decorator would import dynamo with odefit."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        chosen: Callable[P, T] = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*args, **kwargs)

    return call


@outside_torch_compile
def solve(
    f: Callable[..., Any],
    y0: Any,
    ts: Any,
    params: Any = None,
    *,
    t0: Any = None,
    method: str = "auto",
    rtol: float | None = None,
    atol: Any = None,
    dt: float | None = None,
    max_dt: float | None = None,
    max_steps: int = 100_000,
    breakpoints: Any = (),
    doses: Sequence[Dose] | Dose = (),
    sensitivity: str = "auto",
    checkpoints: int | None = None,
    engine: str = "auto",
    on_failure: str = "raise",
    cache: bool = True,
) -> Solution:
    """Solve dy/dt = f(t, y, params), differentiably.

    Gradients reach `y0`, `ts`, `t0`, the tensors in `params` and the tensors that `f` captures. The state has the
    device and the widest dtype of the floating tensors in `y0` and `params`, else of those that `f` captures, else it
    is float64 on the CPU. Wrap `y0`, `ts`, `t0` or a leaf of `params` in `Batched` to solve an ensemble.

    Args:
        f: Called as `f(t, y, params)`, or `f(t, y)` if `params` is None, with a 0-d tensor `t` and `y` shaped like
            `y0`. It returns a tensor of that shape, or a list of scalars.
        y0: The state at `t0`: a tensor, array, number or list, of any shape.
        ts: The output times, ascending or descending; they may repeat. With `t0`, any order on one side of it.
        params: Any nesting of dicts, lists and tuples. Floats and arrays in it reach `f` as tensors.
        t0: The time of `y0`; by default `ts[0]`.
        method: `"tsit5"`, `"dopri5"`, `"bosh3"` or `"stiff"` with step control; `"euler"`, `"heun"` or `"rk4"` at the
            fixed step `dt`; `"auto"` is Tsit5 until it meets stiffness.
        rtol: The relative tolerance of a step: by default 1e-7 in float64 and 1e-4 in float32.
        atol: The absolute tolerance, as a number or one for each component: by default 1e-9 or 1e-6.
        dt: The fixed step, or an adaptive method's first step.
        max_dt: The longest step.
        max_steps: How many steps, accepted or not, an adaptive method may take for each member.
        breakpoints: Times at which `f` jumps. Those where `f` compares `t` with a constant are found without this.
        doses: A list of `Dose`.
        sensitivity: `"adjoint"` (discrete), `"forward"`, `"backprop"` (the only one with second derivatives),
            `"interpolating"`, `"backsolve"` or `"auto"`.
        checkpoints: Roughly how many states the adjoint may store. It recomputes the others.
        engine: `"native"` (compiled for the CPU), `"torch"` (any device and any `f`) or `"auto"`.
        on_failure: `"raise"`, or `"nan"` to fill `ys` with NaN from the failure on and set `ok` to False.
        cache: False traces `f` and prepares the solve afresh, with the same result. Compiled kernels are still reused.

    Raises:
        SolveError: The solution blows up, `f` returns NaN, or the steps run out.

    Example:
        >>> k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
        >>> ys = odefit.solve(lambda t, y, k: -k * y, [1.0], [0.0, 2.0], k).ys
        >>> round(torch.autograd.grad(ys[-1, 0], k)[0].item(), 4)
        -0.7358
    """
    return _solve(**locals())


def _solve(f: Any, y0: Any, ts: Any, params: Any, t0: Any, breakpoints: Any, doses: Any, **settings: Any) -> Solution:
    options = check_options(**settings)
    if in_func_transform() or in_forward_ad():
        raise RuntimeError(
            "solve does not run under torch.func transforms or forward_ad. In place of vmap use odefit.Batched; for "
            "derivatives use torch.autograd.grad or torch.autograd.functional."
        )
    solution, error = dispatch(f, y0, params, Timing(ts, t0, breakpoints, as_doses(doses)), options)
    if error is not None and options.raises:
        raise error
    return solution
