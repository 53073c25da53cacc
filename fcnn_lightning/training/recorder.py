"""Collecting the curves without making the device wait. A stack of trials has a logbook for each."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ..errors import Diverged
from ..model.optimizing import scheduled
from ..model.predicting import combined, image_scores, judge, views
from ..runs.folder import Point
from .logbook import FolderLogger, Logbook
from .meter import Meter
from .timetable import Timetable

READ_SECONDS = 0.5


class Waiting(NamedTuple):
    """What a Lightning step, or a validation point, has left on the device."""

    logits: Tensor
    labels: Tensor
    batches: range  # empty for a validation point
    update: int  # the count after its last batch
    share: float = 1.0  # this rank's weight


class Recorder(Callback):
    """Logits wait on the device, and are scored and read back together, about twice a second."""

    def __init__(self, timetable: Timetable, logbooks: Sequence[Logbook], meter: Meter) -> None:
        self.timetable, self.logbooks, self.meter = timetable, logbooks, meter
        self.waiting: list[Waiting] = []
        self.settling, self.written = False, 0.0
        self.part: tuple[list[Tensor], Tensor] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.logbooks[0].state_dict() | self.meter.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.logbooks[0].load_state_dict(state_dict)
        self.meter.load_state_dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer: Any = trainer

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self.write()
        self.settling = pl_module.device.type == "cuda" or self.is_capturing()

    def is_capturing(self) -> bool:
        return self.timetable.fast and self.trainer.strategy.graphed.settling

    def on_train_batch_start(self, *args: Any) -> None:
        self.meter.begin()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        batches, share = self.timetable.batches_of(batch_idx), batch[2] if trainer.world_size > 1 else 1.0
        self.waiting.append(Waiting(outputs["logits"], outputs["labels"], batches, trainer.global_step, share))
        if batches.stop in self.timetable.val_points and trainer.global_step < self.timetable.updates:
            with self.meter.paused():
                self.waiting.append(Waiting(*self.validate_part(pl_module), range(0), trainer.global_step))
        # Ranks must read together, so under DDP they go by the count of batches, not by their clocks.
        if self.settling or (
            len(self.waiting) >= 32 if trainer.world_size > 1 else self.meter.since_lap > READ_SECONDS
        ):
            self.read_back()
            self.settling = self.is_capturing()

    @torch.no_grad()
    def validate_part(self, module: Any) -> tuple[Tensor, Tensor]:
        """For a point of the validation curves. No hook runs and no random number is drawn, so nothing changes."""
        if self.part is None:
            data = self.trainer.datamodule
            part = data.images.train[data.rows.val[: self.timetable.val_rows]]
            shown = views(module.preprocess, part.images.to(module.device), module.hparams)
            self.part = shown, part.labels.to(module.device)
        modes = {layer: layer.training for layer in module.net.modules()}
        with self.trainer.precision_plugin.val_step_context():
            logits = judge(module.net.eval(), self.part[0])
        for layer, training in modes.items():
            layer.training = training
        return combined(logits) if len(self.logbooks) == 1 else logits, self.part[1]

    def read_back(self, end_of_epoch: bool = False) -> None:
        waiting, self.waiting = self.waiting, []
        trained = iter(self.scores_of([w for w in waiting if w.batches]))
        validated = iter(self.scores_of([w for w in waiting if not w.batches]))
        self.meter.lap(sum(self.timetable.size_of(batch) for w in waiting for batch in w.batches), self.settling)
        for w in waiting:
            for book, (loss, accuracy) in zip(self.logbooks, [] if w.batches else next(validated)):
                self.share(book, w.update, {"val/loss": loss, "val/acc": accuracy, "val/part": len(w.labels)})
            for batch in w.batches:
                update = w.update - (w.batches.stop - 1 - batch)
                for book, (loss, accuracy) in zip(self.logbooks, next(trained)):
                    book.window.append([loss, accuracy, self.timetable.size_of(batch)])
                    if not math.isfinite(loss):
                        self.fail(book, f"the loss is {loss} at update {update:,}")
                if (batch + 1) % self.timetable.log_every == 0:
                    self.close_windows(update)
        if end_of_epoch and self.logbooks[0].window:
            self.close_windows(self.trainer.global_step)
        if time.perf_counter() - self.written > READ_SECONDS * math.sqrt(len(self.logbooks)):
            self.write()

    def scores_of(self, waiting: list[Waiting]) -> list[Any]:
        """For each batch and each logbook: the plain cross-entropy and the accuracy, over all ranks."""
        if not waiting:
            return []
        logits, labels = torch.cat([w.logits for w in waiting], -2), torch.cat([w.labels for w in waiting], -1)
        scores = image_scores(logits, labels).view(2, len(self.logbooks), -1, labels.shape[-1]).mean(2)  # an ensemble's
        size, lengths = self.timetable.batch_size, [w.labels.shape[-1] for w in waiting]
        sizes = [
            min(size, n - size * b) if w.batches else n
            for w, n in zip(waiting, lengths)
            for b in range(len(w.batches) or 1)
        ]
        sums = np.add.reduceat(scores.cpu().numpy(), np.cumsum([0, *sizes[:-1]]), axis=2, dtype=float)
        table = torch.from_numpy(sums / sizes * [w.share for w in waiting for _ in w.batches or [0]])
        if self.trainer.world_size > 1:
            table = self.trainer.strategy.reduce(table.to(logits.device))
        return table.permute(2, 1, 0).tolist()

    def fail(self, book: Logbook, what: str) -> None:
        """The other trials of a stack go on."""
        book.fail(
            f"training diverged: {what}. Lower model.lr (now {book.lr:g}), say to a tenth, in a new run folder. "
            "The last good checkpoint, if one was due, is kept."
        )
        if all(book.failure for book in self.logbooks):
            raise Diverged(book.failure)

    def close_windows(self, update: int) -> None:
        module = self.trainer.lightning_module
        for book in self.logbooks:
            rate = scheduled(module.hparams, book.lr, update - 1, module.total_updates)
            self.share(book, update, book.close_window() | {"lr": rate} | self.meter.readings)

    def share(self, book: Logbook, update: int, values: Point) -> None:
        """Note values that do not pass through Lightning, and hand them to the user's own loggers."""
        book.add(update, self.trainer.current_epoch, values)
        for logger in self.trainer.loggers:
            if not isinstance(logger, FolderLogger):
                logger.log_metrics(values, update)

    def note(self, values: Point, member: int = 0) -> None:
        trainer, epochs = self.trainer, len(self.meter.totals.epoch_seconds)
        epoch = trainer.current_epoch if trainer.state.fn == "fit" else epochs - 1
        self.logbooks[member].add(trainer.global_step, epoch, values)

    def note_scores(self, stage: str) -> None:
        """Accuracies are a count over a count, without float32's rounding."""
        logged, module = self.trainer.callback_metrics, self.trainer.lightning_module
        count = int(logged[f"{stage}/count"])
        scores = [(float(logged[f"{stage}/loss"]), round(float(logged[f"{stage}/acc"]) * count) / count)]
        if hasattr(module.net, "members"):
            each = (module.member_sums.compute().double().sum(0).cpu() / count).T.tolist()
            self.meter.totals.members[stage] = [accuracy for _, accuracy in each] if len(self.logbooks) == 1 else []
            scores = scores if len(self.logbooks) == 1 else each
        for member, (loss, accuracy) in enumerate(scores):
            self.note({f"{stage}/acc": accuracy, f"{stage}/loss": loss}, member)

    def write(self) -> None:
        for book in self.logbooks:
            book.write()
        self.written = time.perf_counter()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and trainer.state.fn == "fit":
            self.read_back(end_of_epoch=trainer.is_last_batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.note_scores("val")
            self.meter.skip()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.read_back(end_of_epoch=True)
        self.meter.end_epoch()

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.note_scores("test")
        self.write()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.part = None
