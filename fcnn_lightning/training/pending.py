"""What batches leave on the device, and how it is scored later, many batches at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.predicting import image_scores

Scores = list[tuple[float, float | None]]  # for each trial: the loss and, if it is known, the accuracy


class Pending(NamedTuple):
    update: int  # the count after this batch
    batch_idx: int | None  # None for a point of the validation curves
    logits: Tensor | None = None
    labels: Tensor | None = None
    loss: Tensor | None = None  # from a training_step of the user's own that gives no logits
    share: float = 1.0  # this rank's weight
    rates: Sequence[float] = ()  # each trial's learning rate

    @property
    def images(self) -> int:
        return 0 if self.labels is None else self.labels.shape[-1]


def from_outputs(outputs: Any, batch_idx: int, update: int, share: float, rates: Sequence[float]) -> Pending:
    logits, labels, loss = (outputs.get(name) if outputs else None for name in ("logits", "labels", "loss"))
    can_score = isinstance(logits, Tensor) and isinstance(labels, Tensor) and labels.dtype == torch.int64
    if can_score and labels.shape[-1:] == logits.shape[-2:-1]:  # type: ignore[union-attr]
        return Pending(update, batch_idx, logits, labels, None, share, rates)
    return Pending(update, batch_idx, None, None, loss, 1.0, rates)


def read_scores(pending: Sequence[Pending], trials: int, trainer: Any) -> list[Scores]:
    """This makes the host wait for the device. A batch that gave nothing has no scores."""
    trained = [n for n, one in enumerate(pending) if one.images and one.batch_idx is not None]
    validated = [n for n, one in enumerate(pending) if one.images and one.batch_idx is None]
    losses = {n: one.loss for n, one in enumerate(pending) if one.loss is not None}

    scores: dict[int, Scores] = {}
    for numbers in filter(None, (trained, validated)):
        table = mean_scores([pending[n] for n in numbers], trials)
        scores |= zip(numbers, over_ranks(table, trainer).tolist())
    if losses:
        table = torch.stack([loss.reshape(()).float() for loss in losses.values()]) * trainer.accumulate_grad_batches
        scores |= {n: [(loss, None)] for n, loss in zip(losses, over_ranks(table, trainer).tolist())}
    return [scores.get(n, []) for n in range(len(pending))]


def mean_scores(batches: list[Any], trials: int) -> Tensor:
    """(batches, trials, loss and accuracy). The members of an ensemble are one trial, and are averaged."""
    logits = torch.cat([batch.logits.detach() for batch in batches], -2)
    labels = torch.cat([batch.labels for batch in batches], -1)
    each_image = image_scores(logits, labels).unflatten(1, (trials, -1)).mean(2)
    counts = np.array([batch.images for batch in batches])
    sums = np.add.reduceat(each_image.cpu().numpy(), counts.cumsum() - counts, axis=2, dtype=float)
    return torch.from_numpy(sums / counts * [batch.share for batch in batches]).permute(2, 1, 0)


def over_ranks(table: Tensor, trainer: Any) -> Tensor:
    if trainer.world_size == 1:
        return table
    return trainer.strategy.reduce(table.contiguous().to(trainer.strategy.root_device))
