"""Batches cut from tensors that live on the device: no workers, no decoding, and only row numbers to copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from .images import Split
from .steps import EvaluationSteps, TrainingSteps


class ResidentBatches:
    def __init__(self, split: Split, steps: TrainingSteps | EvaluationSteps, shift: int = 0) -> None:
        self.split, self.steps, self.shift = split, steps, shift

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for rows, moves, share in self.steps:
            index = self.to_device(rows)
            images, labels = self.split.images.index_select(0, index), self.split.labels.index_select(0, index)
            if moves is not None:
                images = augment(images, self.to_device(moves), self.shift)
            yield (images, labels) if share is None else (images, labels, share)

    def to_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.split.images.device, non_blocking=True)


def augment(images: torch.Tensor, moves: torch.Tensor, shift: int) -> torch.Tensor:
    count, height, width = images.shape
    flips, down, right = moves.unbind(1)
    images = torch.where(flips.bool()[:, None, None], images.flip(2), images)
    windows = F.pad(images, (shift,) * 4).unfold(1, height, 1).unfold(2, width, 1)  # a view of every shift
    return windows[torch.arange(count, device=images.device), down + shift, right + shift]
