"""Learn a spiral's dynamics with a neural ODE: Adam, then BFGS, with an animation of the fit."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import odefit
from odefit.callbacks import LivePlot, PrintEvery
from odefit.optimizers import BFGS, Adam


class Cube(nn.Module):
    def forward(self, u: Tensor) -> Tensor:
        return u**3


def make_data(device: torch.device) -> tuple[Tensor, Tensor]:
    """30 times, and the states of u' = u³ A there."""
    ts = torch.linspace(0, 1.5, 30)
    matrix = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]], dtype=torch.float64)
    return ts, odefit.solve(lambda t, u: u**3 @ matrix, [2.0, 0.0], ts).ys.float().to(device)


def main(argv: list[str] | None = None) -> odefit.FitResult:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--adam", type=int, default=300, help="iterations (default: %(default)s)")
    parser.add_argument("--bfgs", type=int, default=300, help="iterations (default: %(default)s)")
    parser.add_argument("--output", type=Path, default="spiral.gif", help="the animation (default: %(default)s)")
    arguments = parser.parse_args(argv)

    torch.manual_seed(arguments.seed)
    ts, observed = make_data(arguments.device)
    model = odefit.NeuralODE(nn.Sequential(Cube(), nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))).to(arguments.device)

    def loss(model: odefit.NeuralODE) -> tuple[odefit.Residuals, Tensor]:
        prediction = model(observed[0], ts)
        return odefit.Residuals(prediction, observed), prediction

    plot = LivePlot(ts, observed, labels=["u₁", "u₂"], every=20)
    stages = [Adam(0.05, max_iter=arguments.adam), BFGS(max_iter=arguments.bfgs)]
    result = odefit.fit(loss, model, stages, callback=[plot, PrintEvery(100)])
    print(f"Summed squared error {result.loss:.2g} after {result.iterations} iterations and {result.elapsed:.1f} s")
    plot.save(arguments.output)
    plt.close(plot.figure)
    print(f"Saved the animation to {arguments.output}")
    return result


if __name__ == "__main__":
    main()
