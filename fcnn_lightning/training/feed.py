"""From row numbers to what the net sees, on the device."""

from typing import Any

from torch import Tensor

from ..data.datamodule import FashionMNISTDataModule
from ..data.resident import gather


class Feed:
    def __init__(self, module: Any, data: FashionMNISTDataModule) -> None:
        self.preprocess, self.shift = module.preprocess, data.augmentation.shift
        self.split = data.on(module.device)

    def __call__(self, picks: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = gather(self.split, picks, self.shift)
        return self.preprocess(images), labels
