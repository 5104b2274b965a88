"""A whole least-squares fit to the lynx and hare records, at rtol 1e-7. The fitted parameters are checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from examples.lynx_hare import PELTS, START, YEARS, predation

from . import Workload, with_jax

TOLERANCES = {"rtol": 1e-7, "atol": 1e-9}


def ours() -> Callable[[], Any]:
    import odefit

    def loss(p: Any) -> odefit.Residuals:
        return odefit.Residuals(odefit.solve(predation, [30.0, 4.0], YEARS, p, **TOLERANCES).ys, PELTS)

    return lambda: [float(x) for x in odefit.fit(loss, START, "lm", progress=False).params.values()]


def _named(t: Any, y: Any, p: Any) -> Any:
    return predation(t, y, dict(zip(START, p, strict=True)))


def with_optimistix(looser: float = 1) -> Callable[[], Any]:
    import optimistix

    jax, diffrax = with_jax()
    term, years = diffrax.ODETerm(lambda t, y, p: jax.numpy.stack(_named(t, y, p))), YEARS.numpy()
    controller = diffrax.PIDController(**{name: looser * value for name, value in TOLERANCES.items()})
    settings = {"saveat": diffrax.SaveAt(ts=years), "stepsize_controller": controller}

    def residuals(p: Any, _: None) -> Any:
        y0, mode = jax.numpy.array([30.0, 4.0]), diffrax.ForwardMode()
        ys = diffrax.diffeqsolve(term, diffrax.Tsit5(), years[0], years[-1], None, y0, p, adjoint=mode, **settings).ys
        return ys - PELTS.numpy()

    fit = jax.jit(lambda p: optimistix.least_squares(residuals, optimistix.LevenbergMarquardt(1e-6, 1e-6), p).value)
    return lambda: np.asarray(fit(jax.numpy.array(list(START.values()))))


def scipy_fit(solver: dict[str, Any], **options: Any) -> Any:
    from scipy.integrate import solve_ivp
    from scipy.optimize import least_squares

    def residuals(p: Any) -> Any:
        ys = solve_ivp(_named, (1900, 1920), [30.0, 4.0], t_eval=YEARS.numpy(), args=(p,), **solver).y.T
        return (ys - PELTS.numpy()).ravel()

    return least_squares(residuals, list(START.values()), x_scale="jac", **options).x


def with_torchmin() -> Callable[[], Any]:
    import torch
    import torchmin
    from torchdiffeq import odeint

    def loss(p: Any) -> Any:
        ys = odeint(lambda t, y: torch.stack(_named(t, y, p * scale)), PELTS[0], YEARS, **TOLERANCES)
        return ((ys - PELTS) ** 2).sum() / 1e4  # unscaled, its first step leaves the region where the solve works

    scale = torch.tensor(list(START.values()), dtype=torch.float64)
    return lambda: torchmin.minimize(loss, torch.ones_like(scale), method="bfgs").x * scale


WORKLOADS = {
    "pelts": Workload(
        "Lynx and hare, the whole fit",
        {
            "odefit": ours,
            "diffrax": with_optimistix,
            "SciPy": lambda: lambda: scipy_fit({"method": "LSODA", **TOLERANCES}, method="lm"),
            "torchdiffeq": with_torchmin,
        },
        lambda: scipy_fit({"method": "DOP853", "rtol": 1e-12, "atol": 1e-12}, jac="3-point", ftol=1e-15, xtol=1e-15),
        {"diffrax": 1.5},
        {f"diffrax: {x}x looser": partial(with_optimistix, x) for x in (3, 10)},
    )
}
