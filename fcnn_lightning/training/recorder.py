"""Collecting the curves without making the device wait."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch.nn import functional as F

from ..errors import Diverged
from ..runs.folder import Point
from .logbook import FolderLogger, Logbook
from .meter import Meter
from .replay import Replay
from .timetable import Timetable

READ_SECONDS = 0.5


class Waiting(NamedTuple):
    """What one Lightning step has left on the device."""

    logits: torch.Tensor
    labels: torch.Tensor
    batches: range
    update: int  # the count after its last batch
    share: float  # this rank's weight


class Recorder(Callback):
    """Logits wait on the device, and are scored and read back together, about twice a second."""

    def __init__(self, timetable: Timetable, logbook: Logbook, meter: Meter) -> None:
        self.timetable, self.logbook, self.meter = timetable, logbook, meter
        self.waiting: list[Waiting] = []
        self.written = 0.0
        self.settling = False

    def state_dict(self) -> dict[str, Any]:
        return self.logbook.state_dict() | self.meter.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.logbook.load_state_dict(state_dict)
        self.meter.load_state_dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.trainer, pl_module.logs_batches = trainer, False

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.logbook.open()
        self.settling = pl_module.device.type == "cuda" or is_capturing(trainer)
        self.part: tuple[torch.Tensor, torch.Tensor] | None = None
        self.meter.begin()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        batches, share = self.timetable.batches_of(batch_idx), batch[2] if trainer.world_size > 1 else 1.0
        self.waiting.append(Waiting(outputs["logits"], outputs["labels"], batches, trainer.global_step, share))
        # Ranks must read together, so under DDP they go by the count of batches, not by their clocks.
        is_due = len(self.waiting) >= 32 if trainer.world_size > 1 else self.since(self.meter.mark) > READ_SECONDS
        if is_due or self.settling:
            self.read_back(trainer)
            self.settling = is_capturing(trainer)
        if batches.stop in self.timetable.val_points and trainer.global_step < self.timetable.updates:
            with self.aside(trainer):
                self.validate_part(trainer, pl_module)

    @staticmethod
    def since(moment: float) -> float:
        return time.perf_counter() - moment

    @contextmanager
    def aside(self, trainer: Trainer) -> Iterator[None]:
        """For work whose time does not count as the epoch's."""
        self.read_back(trainer)
        yield
        self.meter.skip()

    def read_back(self, trainer: Any, end_of_epoch: bool = False) -> None:
        waiting, self.waiting = self.waiting, []
        scores = self.scores_of(waiting, trainer) if waiting else []
        batches = [(batch, w.update - (w.batches.stop - 1 - batch)) for w in waiting for batch in w.batches]
        self.meter.lap(sum(self.timetable.size_of(batch) for batch, _ in batches), self.settling)
        for (loss, accuracy), (batch, update) in zip(scores, batches):
            if not math.isfinite(loss):
                raise diverged(f"the loss is {loss} at update {update:,}", trainer.lightning_module)
            self.logbook.window.append([loss, accuracy, self.timetable.size_of(batch)])
            if (batch + 1) % self.timetable.log_every == 0:
                self.close_window(trainer, update)
        if end_of_epoch and self.logbook.window:
            self.close_window(trainer, trainer.global_step)
        if self.since(self.written) > READ_SECONDS:
            self.logbook.write()
            self.written = time.perf_counter()

    def scores_of(self, waiting: list[Waiting], trainer: Trainer) -> list[list[float]]:
        """Each batch's plain cross-entropy and accuracy, over all ranks."""
        logits, labels = torch.cat([w.logits for w in waiting]).cpu(), torch.cat([w.labels for w in waiting]).cpu()
        size = self.timetable.batch_size
        sizes = [min(size, len(w.labels) - size * n) for w in waiting for n in range(len(w.batches))]
        sums = np.add.reduceat(image_scores(logits, labels), np.cumsum([0, *sizes[:-1]]), axis=1)
        table = torch.from_numpy(sums / sizes * [w.share for w in waiting for _ in w.batches]).T
        if trainer.world_size > 1:
            table = trainer.strategy.reduce(table.contiguous().to(trainer.strategy.root_device))
        return table.tolist()

    def close_window(self, trainer: Any, update: int) -> None:
        rate = trainer.lightning_module.learning_rate(update - 1)
        self.share(update, self.logbook.close_window() | {"lr": rate} | self.meter.readings)

    @torch.no_grad()
    def validate_part(self, trainer: Any, module: Any) -> None:
        """A point of the validation curves. No hook runs and no random number is drawn, so it changes nothing."""
        if self.part is None:
            data = trainer.datamodule
            part = data.images.train[data.rows.val[: self.timetable.val_rows]]
            self.part = module.preprocess(part.images.to(module.device)), part.labels
        modes = {layer: layer.training for layer in module.net.modules()}
        with trainer.precision_plugin.val_step_context():
            logits = module.net.eval()(self.part[0])
        for layer, training in modes.items():
            layer.training = training
        loss, accuracy = image_scores(logits.cpu(), self.part[1]).mean(1).tolist()
        self.share(trainer.global_step, {"val/loss": loss, "val/acc": accuracy, "val/part": len(logits)})

    def share(self, update: int, values: Point) -> None:
        """Note values that do not pass through Lightning, and hand them to the user's own loggers."""
        self.logbook.add(update, self.trainer.current_epoch, values)
        for logger in self.trainer.loggers:
            if not isinstance(logger, FolderLogger):
                logger.log_metrics(values, update)

    def note(self, values: Point) -> None:
        trainer, epochs = self.trainer, len(self.meter.totals.epoch_seconds)
        epoch = trainer.current_epoch if trainer.state.fn == "fit" else epochs - 1
        self.logbook.add(trainer.global_step, epoch, values)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.read_back(trainer, end_of_epoch=trainer.is_last_batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            loss = float(trainer.callback_metrics["val/loss"])
            self.note({"val/acc": exact_accuracy(trainer, "val"), "val/loss": loss})
            self.meter.skip()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.read_back(trainer, end_of_epoch=True)
        self.meter.end_epoch()

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.note({"test/acc": exact_accuracy(trainer, "test")})
        if trainer.is_global_zero:
            self.logbook.open()
            self.logbook.write()


def is_capturing(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, Replay) and trainer.strategy.graphed.settling


def image_scores(logits: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
    """Two rows: each image's loss, and whether it was classified correctly."""
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    return torch.stack([losses, logits.argmax(1) == labels]).double().numpy()


def exact_accuracy(trainer: Trainer, stage: str) -> float:
    """A count over a count, without float32's rounding."""
    count = int(trainer.callback_metrics[f"{stage}/count"])
    return round(float(trainer.callback_metrics[f"{stage}/acc"]) * count) / count


def diverged(what: str, module: Any) -> Diverged:
    return Diverged(
        f"training diverged: {what}. Lower model.lr (now {module.hparams.lr:g}), say to a tenth, in a new run folder. "
        "The last good checkpoint, if one was due, is kept."
    )
