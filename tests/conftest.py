import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

# One thread, here and in child processes: rounding then agrees between them, and a busy machine does not stall.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _figures_off_screen(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


@pytest.fixture(autouse=True)
def _distributions_check_their_arguments():
    """That is torch's default, but torch.compile in an earlier test turns it off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)
