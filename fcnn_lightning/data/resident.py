"""Batches cut from tensors that live on the device: no workers, no decoding, and only row numbers to copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from .images import Split
from .steps import EvaluationSteps, TrainingSteps


class Picks:
    """Each step's row numbers and moves, on the device. The fast path cuts its own batches from them."""

    def __init__(self, steps: TrainingSteps | EvaluationSteps, device: torch.device) -> None:
        self.steps, self.device = steps, device

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Any]:
        return (self.to_device(step.picks) for step in self.steps)

    def to_device(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.device.type == "cuda" and tensor.nbytes > 2**16:  # a larger copy makes the host wait, unless pinned
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)


class ResidentBatches(Picks):
    def __init__(self, split: Split, steps: TrainingSteps | EvaluationSteps, shift: int = 0) -> None:
        super().__init__(steps, split.images.device)
        self.split, self.shift = split, shift

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for picks, share in self.steps:
            batch = gather(self.split, self.to_device(picks), self.shift)
            yield batch if share is None else (*batch, share)


def gather(split: Split, picks: torch.Tensor, shift: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows, moves = picks[:, 0], picks[:, 1:]
    images, labels = split.images.index_select(0, rows), split.labels.index_select(0, rows)
    return augment(images, moves, shift) if moves.numel() else images, labels


def augment(images: torch.Tensor, moves: torch.Tensor, shift: int) -> torch.Tensor:
    count, height, width = images.shape
    flips, down, right = moves.unbind(1)
    images = torch.where(flips.bool()[:, None, None], images.flip(2), images)
    windows = F.pad(images, (shift,) * 4).unfold(1, height, 1).unfold(2, width, 1)  # a view of every shift
    return windows[torch.arange(count, device=images.device), down + shift, right + shift]
