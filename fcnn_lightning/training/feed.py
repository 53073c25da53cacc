"""From row numbers to what the net sees, on the device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..data.resident import gather
from ..hardware import free_memory
from .timetable import Timetable

BLOCK = {"cpu": 500, "cuda": 2500}  # rows preprocessed at once: a CPU is slow to get fresh memory for more


class Feed:
    """Without augmentation an image's input never changes, so the whole set can be preprocessed once."""

    def __init__(self, module: Any, timetable: Timetable, dtype: torch.dtype) -> None:
        data, device = module.trainer.datamodule, module.device
        self.preprocess, self.size, self.dtype = module.preprocess, timetable.batch_size, dtype
        self.split, self.shift = data.on(device), data.augmentation.shift
        self.inputs: Tensor | None = None
        images = self.split.images
        # The whole run's epochs, not those left: the two ways can round differently, and a resumed run must not.
        members, epochs = getattr(module.net, "members", 1), timetable.updates / timetable.batches
        # On a GPU it saves kernels. On a CPU, plain scaling costs hardly more than reading floats in place of bytes.
        pays = device.type == "cuda" or members > 1 or (self.preprocess.whitening and epochs > 1.5)
        fits = images.numel() * dtype.itemsize < min(2**31, free_memory(device) / 4)
        if pays and fits and not (self.shift or data.augmentation.flip):
            self.inputs = images.new_empty(len(images), self.preprocess(images[:1]).shape[1], dtype=dtype)
            for block, part in zip(self.inputs.split(BLOCK[device.type]), images.split(BLOCK[device.type])):
                block.copy_(self.preprocess(part))

    def labels(self, picks: Tensor) -> Tensor:
        return self.split.labels[picks[..., 0]]

    def __call__(self, picks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The batches of a stretch. For a stack, each has the member axis first."""
        # A GPU wants few kernels, and a CPU wants a stack's large batch to be in its cache still when it is used.
        for part in picks.split(self.size, -2) if picks.ndim == 3 and not picks.is_cuda else [picks]:
            if self.inputs is None:
                images, labels = gather(self.split, part, self.shift)
                inputs = self.preprocess(images.flatten(0, -3)).to(self.dtype)
            else:
                inputs, labels = self.inputs.index_select(0, part[..., 0].flatten()), self.labels(part)
            yield from zip(inputs.view(*labels.shape, -1).split(self.size, -2), labels.split(self.size, -1))
