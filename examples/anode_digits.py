"""Classify handwritten digits with convolutional ODE blocks, in little memory and with exact gradients.

Each block keeps only its input and solves again in the backward pass, the scheme of ANODE (Gholami, Keutzer and Biros,
2019). The images are E. Alpaydin and C. Kaynak's, from the UCI repository. Needs `pip install scikit-learn`.
"""

import argparse
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import odefit

SENSITIVITIES: dict[str, dict[str, Any]] = {
    "adjoint": {"sensitivity": "adjoint", "checkpoints": 1},
    "backprop": {"sensitivity": "backprop"},
}


def make_field(channels: int) -> nn.Module:
    # GroupNorm, since the states at all times would share one set of BatchNorm's running statistics.
    return nn.Sequential(
        nn.GroupNorm(4, channels),
        nn.Conv2d(channels, channels, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(channels, channels, 3, padding=1),
    )


class Classifier(nn.Module):
    """Maps images of shape `(batch, 1, 8, 8)` to ten logits each. Every block takes `steps` Euler steps."""

    def __init__(self, blocks: int = 2, steps: int = 8, channels: int = 16) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, channels, 3, padding=1)
        self.blocks = nn.ModuleList(
            odefit.NeuralODE(make_field(channels), t0=0.0, method="euler", dt=1 / steps) for _ in range(blocks)
        )
        self.head = nn.Sequential(nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16 * channels, 10))

    def forward(self, images: Tensor, sensitivity: str = "adjoint") -> Tensor:
        features = self.stem(images)
        for block in self.blocks:
            [features] = block(features, [1.0], **SENSITIVITIES[sensitivity])
        logits: Tensor = self.head(features)
        return logits


def load(device: torch.device) -> tuple[Tensor, Tensor]:
    """All 1,797 images and their labels, shuffled."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
    return images[order].to(device), torch.tensor(labels)[order].to(device)


def gradient_gap(model: Classifier, images: Tensor, labels: Tensor) -> float:
    """The distance between the adjoint's gradient and backprop's, relative to the latter."""
    losses = (nn.functional.cross_entropy(model(images, name), labels) for name in ("adjoint", "backprop"))
    adjoint, backprop = (nn.utils.parameters_to_vector(torch.autograd.grad(x, [*model.parameters()])) for x in losses)
    return float((adjoint - backprop).norm() / backprop.norm())


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8, help="in each block (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args(argv)

    torch.manual_seed(arguments.seed)
    images, labels = load(arguments.device)
    held_out = 360
    batches = DataLoader(TensorDataset(images[held_out:], labels[held_out:]), batch_size=64, shuffle=True)
    model = Classifier(arguments.blocks, arguments.steps).to(arguments.device)
    gap = gradient_gap(model, images[:64], labels[:64])
    print(f"The adjoint's gradient differs from backprop's by {gap:.1e} of its norm")

    optimizer, accuracy = torch.optim.Adam(model.parameters(), lr=0.005), float("nan")
    for epoch in range(1, arguments.epochs + 1):
        for batch, truth in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), truth).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = float((model(images[:held_out]).argmax(1) == labels[:held_out]).float().mean())
        print(f"Epoch {epoch}: {accuracy:.1%} of held-out images are right")
    return gap, accuracy


if __name__ == "__main__":
    main()
