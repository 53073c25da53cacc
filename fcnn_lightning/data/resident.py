"""Batches cut from tensors that live on the device: no workers, no decoding, and only row numbers to copy."""

from collections.abc import Iterator
from typing import Any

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
        return (to_device(torch.from_numpy(step.picks), self.device) for step in self.steps)


class ResidentBatches(Picks):
    def __init__(self, split: Split, steps: TrainingSteps | EvaluationSteps, shift: int = 0) -> None:
        super().__init__(steps, split.images.device)
        self.split, self.shift = split, shift

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for picks, share in self.steps:
            batch = gather(self.split, to_device(torch.from_numpy(picks), self.device), self.shift)
            yield batch if share is None else (*batch, share)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda" and tensor.nbytes > 2**16:  # a larger copy makes the host wait, unless it is pinned
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def gather(split: Split, picks: torch.Tensor, shift: int) -> tuple[torch.Tensor, torch.Tensor]:
    flat, shape = picks.flatten(0, -2), picks.shape[:-1]
    rows, moves = flat[:, 0], flat[:, 1:]
    images, labels = split.images.index_select(0, rows), split.labels.index_select(0, rows)
    return (augment(images, moves, shift) if moves.numel() else images).unflatten(0, shape), labels.view(shape)


def augment(images: torch.Tensor, moves: torch.Tensor, shift: int) -> torch.Tensor:
    count, height, width = images.shape
    flips, down, right = moves.unbind(1)
    images = torch.where(flips.bool()[:, None, None], images.flip(2), images)
    windows = F.pad(images, (shift,) * 4).unfold(1, height, 1).unfold(2, width, 1)  # a view of every shift
    return windows[torch.arange(count, device=images.device), down + shift, right + shift]
