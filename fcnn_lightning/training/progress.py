"""What is shown while training: a bar where someone watches, and one line an epoch."""

import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from ..console import is_watched
from ..runs.curves import Point
from .recorder import Recorder

# Advice that does not apply here: our batches resume, our metrics are synchronised, workers and device are chosen.
MOOT_WARNINGS = (
    "You're resuming from a checkpoint that ended before",
    "It is recommended to use `self.log",
    ".*does not have many workers",
    "GPU available but not used",
    ".*have no `val_dataloader`",
    "Checkpoint directory .* exists and is not empty",
    "This DataLoader will create",
    ".*LeafSpec",
    "Total length of `list` across ranks is zero",  # no validation rows
    "`broadcast_buffers` is deprecated",  # older torch lacks its successor
)


class Progress(Callback):
    """Shows only what the recorder has read back anyway. Lightning's bars would read the loss on every step."""

    def __init__(self, recorder: Recorder, with_bar: bool) -> None:
        self.recorder, self.with_bar = recorder, with_bar
        self.bar = tqdm(disable=True)
        self.latest: Point = {}
        recorder.on_points = self.show

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.with_bar and is_watched() and trainer.is_global_zero:
            self.bar = tqdm(initial=trainer.global_step, unit=" updates", leave=False, dynamic_ncols=True)

    def show(self, points: list[Point]) -> None:
        for point in points:
            self.latest |= point
        if "train/loss" in self.latest:
            self.bar.set_postfix_str(f"loss {self.latest['train/loss']:.3f}", refresh=False)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self.bar.total = pl_module.total_updates if pl_module.total_updates < math.inf else None
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            total = f"/{trainer.max_epochs}" if trainer.max_epochs != -1 else ""
            line = f"epoch {trainer.current_epoch + 1}{total}  loss {self.latest.get('train/loss', math.nan):.3f}"
            if "val/acc" in self.latest:
                line += f"  validation {self.latest.pop('val/acc'):.2%}"
            tqdm.write(f"{line}  {self.recorder.epoch_seconds[-1]:.2f} s", file=sys.stderr)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.bar.close()


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hold back Lightning's banners and tips. Real warnings still show."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in MOOT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels):
                logger.setLevel(level)
