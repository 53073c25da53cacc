"""Three small LightningModules as people write them, each with data of its kind. They know nothing of this package."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics import Accuracy

from ..data.images import Split


class SmallModule(LightningModule):
    """`loss` is apart from `training_step`, so that a loop without Lightning can do the same work."""

    def loss(self, *batch: Tensor) -> Tensor:
        raise NotImplementedError

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.loss(*batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)

    @staticmethod
    def dataset(split: Split) -> TensorDataset:
        return TensorDataset(split.images.flatten(1) / 255, split.labels)


class Regressor(SmallModule):
    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(30, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Linear(64, 1))

    def loss(self, *batch: Tensor) -> Tensor:
        features, target = batch
        return F.mse_loss(self.net(features), target)

    @staticmethod
    def dataset(split: Split) -> TensorDataset:
        """A made-up table with as many rows as there are images."""
        features = torch.randn(len(split), 30, generator=torch.Generator().manual_seed(0))
        return TensorDataset(features, features[:, :5].sin().sum(1, keepdim=True))


class Autoencoder(SmallModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 784))

    def loss(self, *batch: Tensor) -> Tensor:
        pixels, _ = batch
        return F.mse_loss(self.decoder(self.encoder(pixels)), pixels)


class Classifier(SmallModule):
    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(784, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1)
        self.net = nn.Sequential(*hidden, nn.Linear(64, 10))
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def loss(self, *batch: Tensor) -> Tensor:
        pixels, labels = batch
        logits = self.net(pixels)
        self.accuracy(logits, labels)
        return F.cross_entropy(logits, labels)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = super().training_step(batch, batch_idx)
        self.log("accuracy", self.accuracy)
        return loss


MODULES: dict[str, type[SmallModule]] = {
    "tabular regressor": Regressor,
    "autoencoder": Autoencoder,
    "classifier with torchmetrics": Classifier,
}
