"""Race six optimizers on one problem: recover Lotka-Volterra's parameters from a trajectory that they made."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import odefit
from odefit.optimizers import Adam

TIMES = torch.linspace(0, 10, 101, dtype=torch.float64)
TRUTH = torch.tensor([1.5, 1.0, 3.0, 1.0], dtype=torch.float64)
START = [1.3, 0.9, 3.3, 1.2]


def lotka_volterra(t: Tensor, u: Tensor, p: Tensor) -> list[Tensor]:
    return [(p[0] - p[1] * u[1]) * u[0], (p[3] * u[0] - p[2]) * u[1]]


def main(argv: list[str] | None = None) -> odefit.Comparison:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-evals", type=int, default=1000, help="for each optimizer (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="compare_optimizers.png", help="default: %(default)s")
    arguments = parser.parse_args(argv)

    data = odefit.solve(lotka_volterra, [1.0, 1.0], TIMES, TRUTH).ys

    def loss(p: Tensor) -> odefit.Residuals:
        return odefit.Residuals(odefit.solve(lotka_volterra, [1.0, 1.0], TIMES, p).ys, data)

    optimizers = ["lm", "bfgs", "lbfgs", "torchmin:trust-ncg", "scipy:Nelder-Mead", Adam(0.02)]
    comparison = odefit.compare(loss, START, optimizers, max_evals=arguments.max_evals)
    print(comparison)
    figure = comparison.plot()
    figure.suptitle("Recovering four Lotka–Volterra parameters")
    figure.savefig(arguments.output, dpi=110)
    plt.close(figure)
    print(f"Saved the plot to {arguments.output}")
    return comparison


if __name__ == "__main__":
    main()
