"""Train a neural ODE with the adjoint under Lightning's Trainer: it untangles two moons for a linear classifier.

Needs `pip install lightning`.
"""

import argparse
import math

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import odefit


def make_moons(count: int) -> TensorDataset:
    """Points on two interlocking half circles, and which one each is on."""
    angle, label = math.pi * torch.rand(count), torch.arange(count) % 2
    arcs = torch.stack([angle.cos() - 0.5, angle.sin() - 0.25], dim=1) * (1 - 2 * label[:, None])
    return TensorDataset(arcs + 0.08 * torch.randn(count, 2), label)


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        field = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))
        self.flow = odefit.NeuralODE(field, sensitivity="adjoint")
        self.head = nn.Linear(2, 2)

    def forward(self, points: Tensor) -> Tensor:
        logits: Tensor = self.head(self.flow(points, [0.0, 1.0])[-1])
        return logits

    def training_step(self, batch: list[Tensor]) -> Tensor:
        points, labels = batch
        loss = nn.functional.cross_entropy(self(points), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        points, labels = batch
        self.log("accuracy", (self(points).argmax(1) == labels).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.03)


def main(argv: list[str] | None = None) -> lightning.Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--points", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args(argv)

    torch.manual_seed(arguments.seed)
    training = DataLoader(make_moons(arguments.points), batch_size=64, shuffle=True)
    held_out = DataLoader(make_moons(512), batch_size=512)
    trainer = lightning.Trainer(
        accelerator=arguments.device.type,
        devices=[arguments.device.index] if arguments.device.index else 1,
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), training, held_out)  # built on the CPU; the Trainer moves it
    print(f"Accuracy on held-out points: {trainer.callback_metrics['accuracy']:.1%}")
    return trainer


if __name__ == "__main__":
    main()
