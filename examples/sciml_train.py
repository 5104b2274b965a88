"""DiffEqFlux's classic example: find Lotka-Volterra parameters that hold both populations at 1.

Any parameters with alpha = beta and delta = gamma do so.
"""

import argparse

import torch
from torch import Tensor

import odefit
from odefit.optimizers import BFGS

TIMES = torch.linspace(0, 10, 101, dtype=torch.float64)


def lotka_volterra(t: Tensor, u: Tensor, p: Tensor) -> list[Tensor]:
    x, y = u
    alpha, beta, delta, gamma = p
    return [alpha * x - beta * x * y, -delta * y + gamma * x * y]


def loss(p: Tensor) -> tuple[Tensor, Tensor]:
    prediction = odefit.solve(lotka_volterra, [1.0, 1.0], TIMES, p).ys
    return (prediction - 1).square().sum(), prediction


def report(p: Tensor, loss: float, prediction: Tensor) -> bool:
    print(f"loss {loss:10.4g}   populations from {prediction.min():.4f} to {prediction.max():.4f}")
    return False  # True would end the fit


def main(argv: list[str] | None = None) -> odefit.FitResult:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float64", "float32"), default="float64")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args(argv)

    p = torch.tensor([1.5, 1.0, 3.0, 1.0], dtype=getattr(torch, arguments.dtype), device=arguments.device)
    result = odefit.sciml_train(loss, p, BFGS(initial_stepnorm=1e-4), cb=report)
    print(result)
    return result


if __name__ == "__main__":
    main()
