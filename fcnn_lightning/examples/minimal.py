"""The a100 recipe in one file: about 90% on FashionMNIST from one epoch of a 784-1024-1024-10 net.

    python -m fcnn_lightning.examples.minimal

It is plain Lightning. `fit` adds the run folder, the curves, resuming, mixed precision and replay to the same recipe.
"""

import math
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from fcnn_lightning.data.sources import load_source

WIDTH, BATCH, RATE, WARM_UP = 1024, 192, 0.18, 0.15


def brighten(images: Tensor) -> Tensor:
    """The square root brings out the dark detail of a garment."""
    return (images.flatten(1) / 255).sqrt() * 2


def fit_whitening(x: Tensor) -> tuple[Tensor, Tensor]:
    """Neighbouring pixels are so alike that a few directions dominate and cap the learning rate. Even them out."""
    variances, directions = torch.linalg.eigh(x.T.cov())
    gains = (variances + 1).rsqrt()  # the 1 keeps noise from being blown up
    gains /= (variances * gains**2).mean().sqrt()
    return x.mean(0), directions * gains @ directions.T


@torch.no_grad()
def start_as_stripes(layer: nn.Linear) -> None:
    """Start each unit as a small patch of stripes somewhere in the image. SGD is slow to find those from noise."""
    y, x, angle, phase, pace = torch.rand(5, WIDTH, 1, 1)
    rows, columns = torch.arange(28)[:, None] - 27 * y, torch.arange(28) - 27 * x
    across = rows * torch.cos(angle * math.pi) + columns * torch.sin(angle * math.pi)
    stripes = torch.cos(across * (0.25 + 2.75 * pace) + 2 * math.pi * phase)
    patch = torch.exp((-(rows**2 + columns**2) / 8).clamp(min=-20))  # tinier numbers would slow a CPU down
    layer.weight.copy_(F.normalize((stripes * patch).flatten(1)))
    layer.bias.sub_(0.3)  # silent on a weak match


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        start_as_stripes(first := nn.Linear(784, WIDTH))
        self.net = nn.Sequential(first, nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.1)

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), batch_size=len(batch[1]))

    def configure_optimizers(self) -> Any:
        def share_of_the_rate(update: int) -> float:
            """Up, then down to zero in a line: the end of the one epoch settles the weights."""
            progress = (update + 0.5) / updates
            return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))

        updates = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), RATE, 0.9, weight_decay=2e-4, nesterov=True, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_the_rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def batches(x: Tensor, y: Tensor, size: int) -> DataLoader:
    """A batch is one lookup in tensors that are on the device already: no workers, no decoding, no copies."""
    rows = BatchSampler(RandomSampler(range(len(y))), size, drop_last=False)
    return DataLoader(TensorDataset(x, y), sampler=rows, batch_size=None)


def main() -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")  # tensor cores
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = load_source("fashion-mnist")
    mean, matrix = fit_whitening(brighten(data.train.images[:10_000]))
    train, test = (
        ((brighten(split.images.to(device)) - mean.to(device)) @ matrix.to(device), split.labels.to(device))
        for split in (data.train, data.test)
    )
    trainer = Trainer(accelerator=device, devices=1, max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model := Classifier(), batches(*train, BATCH))
    accuracy = trainer.test(model, batches(*test, 2500), verbose=False)[0]["accuracy"]
    print(f"test accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
