"""Recover the three rates of Robertson's stiff reaction, nine orders of magnitude apart, from noisy measurements."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import odefit

# H. H. Robertson (1966): A -> B, B + B -> C + B, B + C -> A + C.
TRUTH = {"k1": 0.04, "k2": 3e7, "k3": 1e4}
GUESS = {"k1": 1.0, "k2": 1e6, "k3": 1e2}
TIMES = torch.logspace(-4, 4, 25, dtype=torch.float64)


def reaction(t: Tensor, y: Tensor, k: dict[str, Tensor]) -> list[Tensor]:
    a, b, c = y
    first, second, third = k["k1"] * a, k["k2"] * b**2, k["k3"] * b * c
    return [third - first, first - second - third, second]


def concentrations(rates: object, ts: Tensor) -> Tensor:
    # atol must lie well below the smallest concentration that matters, and C is only 1e-8 at the first time.
    return odefit.solve(reaction, [1.0, 0.0, 0.0], ts, rates, t0=0.0, method="stiff", atol=1e-14).ys


def plot(measured: Tensor, result: odefit.FitResult, path: Path) -> None:
    ts = torch.logspace(-4, 4, 300, dtype=torch.float64)
    guessed, fitted = concentrations(GUESS, ts), concentrations(result.params, ts)
    figure, panels = plt.subplots(1, 3, figsize=(9, 3.4), layout="constrained")
    for column, axes in enumerate(panels):
        axes.semilogx(ts, guessed[:, column], ":", color="gray", label="first guess")
        axes.semilogx(TIMES, measured[:, column], "o", markersize=4, label="measured")
        axes.semilogx(ts, fitted[:, column], label="fitted")
        top = float(measured[:, column].max())
        axes.set(xlabel="time", ylim=(-0.05 * top, 1.2 * top), title=f"[{'ABC'[column]}]")
        axes.ticklabel_format(axis="y", scilimits=(-2, 2))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)
    plt.close(figure)


def main(argv: list[str] | None = None) -> odefit.FitResult:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=0.02, help="relative (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--optimizer", default="lm", help="lm, bfgs, ... (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="robertson.png", help="the plot (default: %(default)s)")
    arguments = parser.parse_args(argv)

    torch.manual_seed(arguments.seed)
    exact = concentrations(TRUTH, TIMES)
    measured = exact * (arguments.noise * torch.randn_like(exact)).exp()

    def loss(rates: dict[str, Tensor]) -> odefit.Residuals:
        # On logarithms B counts as much as the others, although it never exceeds 4e-5.
        return odefit.Residuals(concentrations(rates, TIMES).log(), measured.log())

    result = odefit.fit(loss, {name: odefit.Param(k, scale="log") for name, k in GUESS.items()}, arguments.optimizer)
    print(result)
    print("The data came from", ", ".join(f"{name} = {k:g}" for name, k in TRUTH.items()))
    plot(measured, result, arguments.output)
    print(f"Saved the plot to {arguments.output}")
    return result


if __name__ == "__main__":
    main()
