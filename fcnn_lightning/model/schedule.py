"""The learning rate over a run. Only this file writes it into an optimizer.

Each parameter group's learning rate is a multiple of the schedule's. The multiple is kept in the group, so a
checkpoint stores it.
"""

import math
from collections.abc import Sequence
from typing import Any

MULTIPLE = "lr_multiple"
LAST_SET = "scheduled_lr"  # what we last wrote, to notice when somebody else has written since
Groups = list[dict[str, Any]]


def scheduled(peak: float, schedule: str, warmup: float, update: int, total_updates: float) -> float:
    """It rises from 0 to `peak` over the share `warmup` of the run. Then it stays there, or falls to 0."""
    progress = min(1.0, (update + 0.5) / total_updates)
    if progress < warmup:
        return peak * progress / warmup
    if schedule == "cosine":
        return peak * (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
    if schedule == "linear":
        return peak * (1 - progress) / (1 - warmup)
    return peak


def note_multiples(groups: Groups, peak: float) -> list[float]:
    """For an optimizer as it was made. A subclass's own learning rates follow the schedule in this way too."""
    for group in groups:
        if MULTIPLE not in group and peak:
            group[MULTIPLE] = float(group["lr"]) / peak
        group.setdefault(LAST_SET, group["lr"])
    return [group.get(MULTIPLE, 1.0) for group in groups]


def restore_multiples(groups: Groups, multiples: Sequence[float]) -> None:
    """The groups of an older checkpoint do not have them. In any checkpoint, LAST_SET has become a copy."""
    for group, multiple in zip(groups, multiples):
        if LAST_SET not in group:
            group[MULTIPLE], group[LAST_SET] = multiple, group["lr"]
    for group in groups:
        if group["lr"] == group.get(LAST_SET):
            group[LAST_SET] = group["lr"]


def overwrite_learning_rates(groups: Groups, rates: Sequence[float]) -> None:
    for group, rate in zip(groups, rates):
        group["lr"] = rate


def set_learning_rates(groups: Groups, rates: Sequence[float], scheduled_rate: float) -> None:
    """A learning rate that a callback has set is used for the next update, and the schedule goes on from there."""
    for group, rate in zip(groups, rates):
        if MULTIPLE in group and group["lr"] is group.get(LAST_SET):  # `==` would miss the same value, set again
            group["lr"] = group[LAST_SET] = rate
        elif scheduled_rate:
            group[MULTIPLE], group[LAST_SET] = float(group["lr"]) / scheduled_rate, group["lr"]
