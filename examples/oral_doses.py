"""Fit absorption, clearance, volume and a lag time to blood samples after repeated oral doses, some of them missing."""

import argparse
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import odefit

TRUTH = {"absorption": 1.2, "clearance": 3.0, "volume": 30.0, "lag": 0.7}  # 1/h, L/h, L, h
DOSE = 250.0  # mg
DOSE_TIMES = torch.arange(0.0, 72.0, 12.0, dtype=torch.float64)
# A full profile after the first and the last dose, and between them one sample before each dose.
PROFILE = [0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0]
SAMPLE_TIMES = torch.tensor([*PROFILE, 12, 24, 36, 48, 60, *(60 + t for t in PROFILE), 72, 84], dtype=torch.float64)
MISSING = [4, 10, 15, 19]


def kinetics(t: Tensor, y: Tensor, p: dict[str, Tensor]) -> list[Tensor]:
    gut, body = y
    absorbed = p["absorption"] * gut
    return [-absorbed, absorbed - p["clearance"] / p["volume"] * body]


def concentration(p: Mapping[str, Any], ts: Tensor) -> Tensor:
    """In mg/L. The lag shifts every dose, and gets its gradient through their times."""
    tablets = odefit.Dose(DOSE_TIMES + p["lag"], DOSE, index=0)
    amounts = odefit.solve(kinetics, [0.0, 0.0], ts, p, t0=0.0, doses=[tablets]).ys
    in_plasma: Tensor = amounts[:, 1] / p["volume"]
    return in_plasma


def plot(samples: Tensor, result: odefit.FitResult, path: Path) -> None:
    ts = torch.linspace(0, 84, 1000, dtype=torch.float64)
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    axes.plot(SAMPLE_TIMES, samples, "o", markersize=4, zorder=3, label="sample")
    axes.plot(ts, concentration(result.params, ts), label="fitted")
    axes.plot(DOSE_TIMES, torch.full_like(DOSE_TIMES, -1.6), "^", color="black", label=f"{DOSE:g} mg")
    axes.plot(SAMPLE_TIMES[MISSING], [-1.0] * len(MISSING), "x", color="gray", label="missing sample")
    axes.set(xlabel="hours", ylabel="concentration, mg/L", xticks=range(0, 85, 12))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)
    plt.close(figure)


def main(argv: list[str] | None = None) -> odefit.FitResult:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=0.2, help="of the assay, in mg/L (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--optimizer", default="lm", help="lm, bfgs, ... (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="oral_doses.png", help="the plot (default: %(default)s)")
    arguments = parser.parse_args(argv)

    torch.manual_seed(arguments.seed)
    samples = concentration(TRUTH, SAMPLE_TIMES) + arguments.noise * torch.randn_like(SAMPLE_TIMES)
    samples[MISSING] = math.nan  # Residuals leaves these out

    # Absorption and elimination can swap rates without changing the curve. The guess picks faster absorption.
    start = {
        "absorption": odefit.Param(0.5, scale="log"),
        "clearance": odefit.Param(5.0, scale="log"),
        "volume": odefit.Param(50.0, scale="log"),
        "lag": odefit.Param(0.2, lower=0.0, upper=2.0),
    }
    result = odefit.fit(lambda p: odefit.Residuals(concentration(p, SAMPLE_TIMES), samples), start, arguments.optimizer)
    print(result)
    print("The data came from", ", ".join(f"{name} = {value:g}" for name, value in TRUTH.items()))
    plot(samples, result, arguments.output)
    print(f"Saved the plot to {arguments.output}")
    return result


if __name__ == "__main__":
    main()
