"""Robertson's stiff reactions: a loss over 25 log-spaced outputs to t = 1e4, and its gradient in the log rates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import Workload, complex_step, diffrax_gradient, torch_gradient, with_jax

POINT, START, TS = np.log([0.04, 3e7, 1e4]), [1.0, 0.0, 0.0], np.logspace(-4, 4, 25)
WEIGHTS, RTOL, ATOL = np.array([1.0, 1e4, 1.0]), 1e-6, 1e-10


def field(t: Any, y: Any, k: Any) -> Any:
    first, second, third = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [third - first, first - second - third, second]


def ours() -> Callable[[], Any]:
    import torch

    import odefit

    weights = torch.tensor(WEIGHTS)
    return torch_gradient(
        lambda p: ((odefit.solve(field, START, TS, p.exp(), t0=0, rtol=RTOL, atol=ATOL).ys * weights) ** 2).sum(), POINT
    )


def with_casadi(mode: str) -> Callable[[], Any]:
    import casadi

    y, p, given = casadi.SX.sym("y", 3), casadi.SX.sym("p", 3), casadi.MX.sym("p", 3)
    problem = {"x": y, "p": p, "ode": casadi.vertcat(*field(0, y, casadi.exp(p)))}
    integrator = casadi.integrator("robertson", "cvodes", problem, 0.0, TS, {"reltol": RTOL, "abstol": ATOL})
    loss = casadi.sumsqr(casadi.diag(WEIGHTS) @ integrator(x0=START, p=given)["xf"])
    gradient = casadi.jtimes(loss, given, casadi.DM.eye(3)).T if mode == "forward" else casadi.gradient(loss, given)
    both = casadi.Function("both", [given], [loss, gradient])
    return lambda: both(POINT)[1].full().ravel()


def with_diffrax(mode: str, looser: float = 1) -> Callable[[], Any]:
    jax, diffrax = with_jax()
    term = diffrax.ODETerm(lambda t, y, k: jax.numpy.stack(field(t, y, k)))
    controller = diffrax.PIDController(rtol=looser * RTOL, atol=looser * ATOL)
    settings = {"saveat": diffrax.SaveAt(ts=TS), "stepsize_controller": controller}

    def loss(p: Any, options: dict[str, Any]) -> Any:
        y0, rates = jax.numpy.asarray(START), jax.numpy.exp(p)
        ys = diffrax.diffeqsolve(term, diffrax.Kvaerno5(), 0.0, TS[-1], None, y0, rates, **settings, **options).ys
        return ((ys * WEIGHTS) ** 2).sum()

    return diffrax_gradient(loss, POINT, mode, steps=1024)


def reference() -> Any:
    from scipy.integrate import solve_ivp

    def loss(p: Any) -> Any:
        options = {"t_eval": TS, "args": (np.exp(p),), "rtol": 1e-11, "atol": 1e-16}
        return (
            (solve_ivp(field, (0, TS[-1]), np.array(START, dtype=complex), "BDF", **options).y.T * WEIGHTS) ** 2
        ).sum()

    return complex_step(loss, POINT)


WORKLOADS = {
    "robertson": Workload(
        "Robertson, loss and gradient",
        {
            "odefit": ours,
            **{f"CasADi: {mode}": partial(with_casadi, mode) for mode in ("forward", "reverse")},
            **{f"diffrax: {mode}": partial(with_diffrax, mode) for mode in ("forward", "reverse")},
        },
        reference,
        {"CasADi": 10, "diffrax": 40},
        {f"diffrax: forward, {x}x looser": partial(with_diffrax, "forward", x) for x in (3, 10, 30)},
    )
}
