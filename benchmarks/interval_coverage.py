"""How often 95% intervals and bands hold the truth, over many noisy copies of Lotka-Volterra data.

python benchmarks/interval_coverage.py [--repeats 300] [--seed 0]
"""

import argparse
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp

import odefit

TRUTH = np.array([1.5, 1.0, 3.0, 1.0])
TIMES = np.linspace(0, 10, 26)
NOISE = 0.2


def predation(t: Any, y: Any, p: Any) -> list[Any]:
    return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator = np.random.default_rng(options.seed)
    curve = solve_ivp(predation, (0, 10), [1, 1], "DOP853", TIMES, args=(TRUTH,), rtol=1e-12, atol=1e-12).y.T
    hits: dict[str, list[Any]] = {"uncertainty, each parameter": [], "profile of the first": [], "band, all times": []}
    for _ in range(options.repeats):
        problem = odefit.Problem(predation, [1.0, 1.0], TIMES, generator.normal(curve, NOISE))
        result = odefit.fit(problem, TRUTH, "lm", progress=False)
        lower, upper = (end.numpy() for end in odefit.uncertainty(problem, result).interval)
        first, last = odefit.profile(problem, result, "params[0]").interval
        band = problem.band(result, TIMES[1:])
        inside = (band.lower.numpy() <= curve[1:]) & (curve[1:] <= band.upper.numpy())
        covered = (lower <= TRUTH) & (upper >= TRUTH), [first <= TRUTH[0] <= last], [inside.mean()]
        for rows, row in zip(hits.values(), covered, strict=True):
            rows.append(row)
    for name, rows in hits.items():
        print(f"{name:30}", *(f"{share:.1%}" for share in np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
