"""Fit a rate and the spread of the initial states, so that a whole ensemble stays near 1."""

import argparse

import torch
from torch import Tensor

import odefit
from odefit.optimizers import Adam

TIMES = torch.linspace(0, 1, 11, dtype=torch.float64)


def growth(t: Tensor, u: Tensor, p: Tensor) -> Tensor:
    return 1.01 * p * u


def main(argv: list[str] | None = None) -> odefit.FitResult:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--members", type=int, default=100)
    parser.add_argument("--iterations", type=int, default=100)
    arguments = parser.parse_args(argv)

    shares = torch.arange(1, arguments.members + 1, device=arguments.device) / arguments.members

    def loss(params: dict[str, Tensor]) -> Tensor:
        starts = odefit.Batched(0.5 + shares * params["a"])
        return (1 - odefit.solve(growth, starts, TIMES, params["p"]).ys).square().sum()

    start = {"p": torch.tensor(1.0, device=arguments.device), "a": torch.tensor(3.0, device=arguments.device)}
    print(f"The loss starts at {loss(start):.6g}")
    result = odefit.fit(loss, start, Adam(0.1), max_iter=arguments.iterations)
    print(result)
    return result


if __name__ == "__main__":
    main()
