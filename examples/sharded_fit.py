"""Fit a drug's absorption and elimination to subjects that are spread over several processes.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_fit.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import odefit

HOURS = torch.tensor([0.25, 0.5, 1, 2, 4, 8, 12, 24], dtype=torch.float64)
ABSORPTION, ELIMINATION = 1.2, 0.25


def one_compartment(t: Tensor, y: Tensor, p: dict[str, Tensor]) -> list[Tensor]:
    gut, blood = y
    return [-p["absorption"] * gut, p["absorption"] * gut - p["elimination"] * blood]


def simulate(subjects: int) -> tuple[Tensor, Tensor]:
    """Each subject's dose, and noisy amounts in the blood from Bateman's formula."""
    doses = torch.linspace(50, 400, subjects, dtype=torch.float64)
    shape = ABSORPTION / (ABSORPTION - ELIMINATION) * (torch.exp(-ELIMINATION * HOURS) - torch.exp(-ABSORPTION * HOURS))
    noise = torch.randn(subjects, len(HOURS), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return doses, doses[:, None] * shape + 5 * noise


def main(argv: list[str] | None = None) -> odefit.FitResult:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subjects", type=int, default=1000)
    parser.add_argument("--rendezvous", default="env://", help="where the ranks meet; by default, where torchrun says")
    arguments = parser.parse_args(argv)

    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size > 1:
        dist.init_process_group("gloo", arguments.rendezvous, rank=rank, world_size=size)
    doses, amounts = (values[rank::size] for values in simulate(arguments.subjects))
    y0 = odefit.Batched(torch.stack([doses, torch.zeros_like(doses)], dim=1))
    problem = odefit.Problem(one_compartment, y0, HOURS, amounts, observe=lambda ys, p: ys[..., 1], t0=0.0)

    start = {"absorption": odefit.Param(2.0, scale="log"), "elimination": odefit.Param(0.1, scale="log")}
    result = odefit.fit(problem, start, "lm", process_group=dist.group.WORLD if size > 1 else None)
    if rank == 0:
        print(result)
    if size > 1:
        dist.destroy_process_group()
    return result


if __name__ == "__main__":
    main()
