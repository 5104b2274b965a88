"""Whole fits through the solver, warm, and the memory of long fits: python -m benchmarks.optimizer_fits"""

import copy
import statistics
import tracemalloc
from collections.abc import Callable

import torch
from torch import Tensor, nn

import odefit
from examples import lynx_hare
from odefit.callbacks import FitState
from odefit.optimizers import Adam


def report(name: str, run: Callable[[], odefit.FitResult], repeats: int) -> None:
    results = [run() for _ in range(repeats + 1)][1:]
    times = [1000 * result.elapsed for result in results]
    outcome = f"{results[-1].evals} evaluations, loss {results[-1].loss:.6g}"
    print(f"{name:28}{statistics.median(times):8.1f} ms (least {min(times):.1f}), {outcome}")


def spiral() -> Callable[[], odefit.FitResult]:
    ts, u0, matrix = torch.linspace(0, 1.5, 30), torch.tensor([2.0, 0.0]), torch.tensor([[-0.1, 2], [-2, -0.1]])
    data = odefit.solve(lambda t, u: u**3 @ matrix, u0, ts).ys
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def loss(net: nn.Module) -> Tensor:
        return (odefit.solve(lambda t, u: net(u**3), u0, ts, rtol=1e-3).ys - data).square().sum()

    return lambda: odefit.fit(loss, copy.deepcopy(model), Adam(0.05), max_iter=300, progress=False)


def growth(optimizer: str) -> None:
    """Python's heap per iteration, from iteration 1,000 to 10,000. Each tensor that was kept would add 80 bytes."""
    marks = []

    def mark(state: FitState) -> None:
        if state.iteration in (1000, 10_000):
            marks.append(tracemalloc.get_traced_memory()[0])

    def loss(x: Tensor) -> tuple[odefit.Residuals, Tensor]:  # a spiral valley that takes long to descend
        radius, angle = x.norm(), torch.atan2(x[1], x[0])
        return odefit.Residuals([1e4 * (angle - radius).sin(), 1e-2 * radius]), x

    tracemalloc.start()
    start = 300 * torch.tensor([300.0, 300.0], dtype=torch.float64).sub(torch.tensor([0, torch.pi / 2])).cos()
    result = odefit.fit(loss, start, optimizer, max_iter=10_000, callback=mark, progress=False)
    tracemalloc.stop()
    each = (marks[1] - marks[0]) / 9000
    print(f"{optimizer:6}{result.iterations:7} iterations, {each:.0f} bytes each, history included")


def main() -> None:
    for optimizer in ("lm", "bfgs", "lbfgs"):
        run = lambda: odefit.fit(lynx_hare.loss, lynx_hare.START, optimizer, progress=False)  # noqa: B023, E731
        report(f"lynx and hare, {optimizer}", run, 20)
    report("spiral, 300 steps of Adam", spiral(), 7)
    for optimizer in ("adam", "bfgs", "lbfgs"):
        growth(optimizer)


if __name__ == "__main__":
    main()
