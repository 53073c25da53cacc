"""Other ways to do the baseline's work, each written as its users would. Each returns the seconds of one epoch.

The work: the 784-1024-1024-10 net, batches of 128, SGD at 0.01 with momentum 0.9, pixels in [-1, 1], fp32.
On a GPU the tuned ones use TF32, as our fast path and JAX do.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose, Normalize, ToTensor

from ..data.images import Split
from ..errors import RunFailed
from ..hardware import synchronize, tf32
from ..training.progress import quiet_lightning

BATCH, LR, MOMENTUM, WORKERS = 128, 0.01, 0.9, 4
SIZES = (784, 1024, 1024, 10)


def last_epoch_seconds(epoch: Callable[[], object], device: torch.device, epochs: int) -> float:
    for _ in range(epochs):
        synchronize(device)
        started = time.perf_counter()
        epoch()
        synchronize(device)
    return time.perf_counter() - started


def make_net() -> nn.Module:
    layers = [layer for sizes in pairwise(SIZES) for layer in (nn.Linear(*sizes), nn.ReLU(inplace=True))]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


class Pictures(Dataset):
    """What torchvision's FashionMNIST does for each image."""

    def __init__(self, split: Split) -> None:
        self.split, self.transform = split, Compose([ToTensor(), Normalize(0.5, 0.5)])

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.split.images[row].numpy())), int(self.split.labels[row])


def usual_loader(split: Split, device: torch.device) -> DataLoader:
    pin = device.type == "cuda"
    return DataLoader(
        Pictures(split), BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True, pin_memory=pin
    )


def torch_loop(batches: Callable[[], Iterable[Any]], device: torch.device, epochs: int, fused: bool) -> float:
    net = make_net().to(device)
    optimizer = torch.optim.SGD(net.parameters(), LR, MOMENTUM, fused=fused or None)

    def epoch() -> None:
        for images, labels in batches():
            F.cross_entropy(net(images.to(device, non_blocking=True)), labels.to(device, non_blocking=True)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return last_epoch_seconds(epoch, device, epochs)


def loader_loop(split: Split, device: torch.device, epochs: int) -> float:
    with quiet_lightning():
        loader = usual_loader(split, device)
        return torch_loop(lambda: loader, device, epochs, fused=False)


def resident_loop(split: Split, device: torch.device, epochs: int) -> float:
    images, labels = split.images.to(device) / 127.5 - 1, split.labels.to(device)

    def batches() -> Iterable[Any]:
        return ((images[rows], labels[rows]) for rows in torch.randperm(len(labels), device=device).split(BATCH))

    with tf32(device):
        return torch_loop(batches, device, epochs, fused=True)


class UsualModule(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = make_net()

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), LR, MOMENTUM)

    def on_train_epoch_start(self) -> None:
        self.started = time.perf_counter()

    def on_train_epoch_end(self) -> None:
        synchronize(self.device)
        self.seconds = time.perf_counter() - self.started


def stock_lightning(split: Split, device: torch.device, epochs: int) -> float:
    off: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    with quiet_lightning():
        trainer = Trainer(accelerator=device.type, devices=1, max_epochs=epochs, **off)
        trainer.fit(module := UsualModule(), usual_loader(split, device))
    return module.seconds


def in_jax(name: str, split: Split, device: torch.device, test: Split | None = None, **arguments: Any) -> Any:
    """Call a function of jax_peers.py."""
    rows: dict[str, Any] = {"images": split.images, "labels": split.labels}
    rows |= {"test_images": test.images, "test_labels": test.labels} if test else {}
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(file := Path(scratch, "rows.npz"), **{key: tensor.numpy() for key, tensor in rows.items()})
        command: list[Any] = [Path(__file__).with_name("jax_peers.py"), file, device.type, name, json.dumps(arguments)]
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    if done.returncode:
        raise RunFailed(f"JAX failed: {done.stderr.strip().rpartition(chr(10))[2][:80]}")
    return json.loads(done.stdout)


def jax_scan(split: Split, device: torch.device, epochs: int, **changes: Any) -> float:
    work = {"epochs": epochs, "batch": BATCH, "lr": LR, "momentum": MOMENTUM, "sizes": SIZES, "members": 1}
    return in_jax("epoch_seconds", split, device, None, **work | changes)
