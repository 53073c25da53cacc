"""How an epoch is cut up. An *update* is one optimizer step on one batch, and a *step* is one of Lightning's.

On the stock path a step is one batch. On the fast path it is a *chunk* of batches, made in *stretches* that are each
one replay of a graph. Checkpoints fall on the same batches on both paths, so either can resume the other's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..settings.parsing import Settings

MAX_CHUNK = 16
MAX_CHUNK_PIXELS = 2**22
STRETCH = 4  # a graph's updates go through Python three times: to warm up, to be captured, and to check it
POINTS_PER_EPOCH = 25
VALIDATED_SHARE = 0.14  # the points within epochs together score this many images for each one trained on
LEAST_VALIDATED = 250


@dataclass(frozen=True)
class Timetable:
    rows: int
    batch_size: int
    batches: int  # in an epoch
    accumulated: int  # batches in an update: 1, unless trainer.accumulate_grad_batches says otherwise
    updates: float  # in the whole run; infinite if it has no set end
    chunk: int
    log_every: int  # batches between points of the training curves
    val_points: tuple[int, ...]  # after these numbers of an epoch's batches, a part of the validation rows is scored
    val_rows: int  # the size of that part
    fast: bool = False

    @cached_property
    def edges(self) -> Sequence[int]:
        """The batches at which an epoch's steps begin, and its end."""
        if not self.fast:
            return range(self.batches + 1)
        return sorted({*range(0, self.batches, self.chunk), *self.val_points, self.batches})

    @property
    def stretch(self) -> int:
        return min(STRETCH, self.chunk)

    def batches_of(self, step: int) -> range:
        return range(self.edges[step], self.edges[step + 1])

    def size_of(self, batch: int) -> int:
        return min(self.batch_size, self.rows - batch * self.batch_size)

    def may_save_before(self, step: int) -> bool:
        return self.edges[step] % math.lcm(self.chunk, self.accumulated) == 0


def make_timetable(settings: Settings, rows: int, val_rows: int, pixels: int) -> Timetable:
    trainer, size = settings.section("trainer"), settings["data.batch_size"]
    batches, accumulated = math.ceil(rows / size), trainer["accumulate_grad_batches"]
    if (limit := trainer["limit_train_batches"]) is not None:
        batches = max(1, min(batches, limit if isinstance(limit, int) else int(limit * batches)))
    per_epoch = math.ceil(batches / accumulated)
    ends = (trainer["max_epochs"] * per_epoch, trainer["max_steps"])
    updates = min((end for end in ends if end > 0), default=math.inf)
    chunk = max(1, min(MAX_CHUNK, MAX_CHUNK_PIXELS // (size * pixels)))
    log_every = accumulated * (trainer["log_every_n_steps"] or max(1, math.ceil(rows / size) // POINTS_PER_EPOCH))

    points: list[int] = []
    if val_rows and trainer["limit_val_batches"] != 0 and not trainer["val_check_interval"] and updates < math.inf:
        epochs, grain = updates / per_epoch, math.lcm(min(STRETCH, chunk), accumulated)
        missing = settings["val_points"] - epochs // (trainer["check_val_every_n_epoch"] or 1)
        parts = min(batches, math.ceil(missing / epochs)) + 1
        points = sorted({round(batches * n / parts / grain) * grain for n in range(1, parts)} & {*range(1, batches)})
    affordable = round(VALIDATED_SHARE * batches * size / max(1, len(points)))
    part = min(val_rows, max(LEAST_VALIDATED, affordable))
    return Timetable(rows, size, batches, accumulated, updates, chunk, log_every, tuple(points), part)
