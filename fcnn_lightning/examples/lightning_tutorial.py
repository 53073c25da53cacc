"""A Lightning script as tutorials write it. Nothing in it is wrong, yet most of its time goes around the net."""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchmetrics.classification import MulticlassAccuracy

from fcnn_lightning.data.sources import load_source
from fcnn_lightning.examples.slow_script import Pictures

BATCH_SIZE = 32


class Classifier(L.LightningModule):
    def __init__(self, learning_rate: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.accuracy(self.net(images), labels)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams["learning_rate"])


def main(epochs: int, source: str) -> None:
    pictures = Pictures(load_source(source).train)
    border = len(pictures) * 11 // 12
    train_loader = DataLoader(Subset(pictures, range(border)), batch_size=BATCH_SIZE, shuffle=True)
    val_loader = DataLoader(Subset(pictures, range(border, len(pictures))), batch_size=BATCH_SIZE)

    trainer = L.Trainer(max_epochs=epochs, devices=1)
    trainer.fit(Classifier(), train_loader, val_loader)
    print(f"validation accuracy {trainer.callback_metrics['val_accuracy']:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--source", default="fashion-mnist")
    main(**vars(parser.parse_args()))
