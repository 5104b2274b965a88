"""Fit the Lotka-Volterra model to the Hudson's Bay Company's pelt records, print the result and save a plot."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import odefit

# Thousands of pelts, 1900-1920: Hudson's Bay Company records (Hewitt 1921), as tabulated by P. Howard (2009).
# fmt: off
HARE = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1,
        40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNX = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4,
        8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
# fmt: on
YEARS = torch.arange(1900, 1921, dtype=torch.float64)
PELTS = torch.tensor([HARE, LYNX], dtype=torch.float64).T
START = {"alpha": 0.5, "beta": 0.025, "gamma": 0.8, "delta": 0.025}


def predation(t: Tensor, y: Tensor, p: dict[str, Tensor]) -> list[Tensor]:
    hare, lynx = y
    return [(p["alpha"] - p["beta"] * lynx) * hare, (p["delta"] * hare - p["gamma"]) * lynx]


def loss(p: dict[str, Tensor]) -> odefit.Residuals:
    return odefit.Residuals(odefit.solve(predation, [30.0, 4.0], YEARS, p).ys, PELTS)


def plot(result: odefit.FitResult, path: Path) -> None:
    years = torch.linspace(1900, 1920, 401, dtype=torch.float64)
    curves = odefit.solve(predation, [30.0, 4.0], years, result.params).ys
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for column, animal in enumerate(("hare", "lynx")):
        axes.plot(YEARS, PELTS[:, column], "o", color=f"C{column}", label=f"{animal}, recorded")
        axes.plot(years, curves[:, column], color=f"C{column}", label=f"{animal}, fitted")
    axes.set(xlabel="year", ylabel="thousands of pelts", xticks=range(1900, 1921, 5), ylim=(0, None))
    axes.set_title("Lotka–Volterra fitted to the Hudson's Bay Company's records")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)
    plt.close(figure)


def main(argv: list[str] | None = None) -> odefit.FitResult:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="bfgs", help="bfgs, lbfgs, lm, ... (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="lynx_hare.png", help="the plot (default: %(default)s)")
    arguments = parser.parse_args(argv)

    result = odefit.fit(loss, START, arguments.optimizer)
    print(result)
    plot(result, arguments.output)
    print(f"Saved the plot to {arguments.output}")
    return result


if __name__ == "__main__":
    main()
