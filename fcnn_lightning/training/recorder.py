"""Collecting the curves and the timings without making the device wait."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer

from ..errors import Diverged
from ..runs.curves import CurveFiles, Point

READ_SECONDS = 0.5
POINTS_PER_EPOCH = 25


class Waiting(NamedTuple):
    """What one Lightning step has left on the device."""

    losses: torch.Tensor  # one for each batch
    hits: torch.Tensor  # one for each image
    first: int  # the number of its first batch in the epoch
    step: int  # updates so far
    share: float = 1.0  # this rank's weight


class Recorder(Callback):
    """Losses wait on the device, and are read back together about twice a second."""

    def __init__(self, folder: Path, shown: Mapping[str, Any], every: int | None, started: float) -> None:
        self.folder, self.shown, self.every = folder, shown, every
        self.started = self.mark = started
        self.waiting: list[Waiting] = []
        self.speed = 0.0
        self.files: CurveFiles | None = None
        self.on_points: Callable[[list[Point]], None] = lambda points: None
        # What a checkpoint keeps:
        self.points: list[Point] = []
        self.window: list[list[float]] = []  # loss, accuracy and image count of each batch since the last point
        self.epoch_seconds: list[float] = []
        self.epoch_so_far = 0.0
        self.images = 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def state_dict(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("points", "window", "epoch_seconds", "epoch_so_far", "images")}
        return kept | {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.started -= state_dict["seconds"]
        for name in ("points", "window", "epoch_seconds", "epoch_so_far", "images"):
            setattr(self, name, state_dict[name])

    def open_files(self, trainer: Trainer) -> None:
        if trainer.is_global_zero and not self.files:
            self.files = CurveFiles(self.folder, self.points, self.shown)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self.batch_size = trainer.datamodule.batch_size
        self.rows = len(trainer.datamodule.rows[0])
        self.every = self.every or max(1, math.ceil(self.rows / self.batch_size) // POINTS_PER_EPOCH)
        self.open_files(trainer)
        self.mark = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        losses = outputs.get("losses")
        if losses is None:
            losses = outputs["loss"].reshape(1) * trainer.accumulate_grad_batches
        hits = outputs["logits"].argmax(1) == batch[1]
        first = batch_idx * trainer.datamodule.batches_per_step
        self.waiting.append(Waiting(losses, hits, first, trainer.global_step, *batch[2:]))
        # Ranks must read together, so under DDP they go by the count of batches, not by their clocks.
        if len(self.waiting) >= 32 if trainer.world_size > 1 else time.perf_counter() - self.mark > READ_SECONDS:
            self.read_back(trainer)

    def read_back(self, trainer: Any, end_of_epoch: bool = False) -> None:
        waiting, self.waiting = self.waiting, []
        scores = self.scores_of(waiting, trainer) if waiting else []
        batches = [(w.first + n, w.step - len(w.losses) + 1 + n) for w in waiting for n in range(len(w.losses))]
        sizes = [min(self.batch_size, self.rows - batch * self.batch_size) for batch, _ in batches]
        elapsed = time.perf_counter() - self.mark
        self.mark += elapsed
        self.epoch_so_far += elapsed
        self.images += sum(sizes)
        self.speed = sum(sizes) / elapsed or self.speed

        points = []
        for (loss, accuracy), (batch, step), size in zip(scores, batches, sizes):
            if not math.isfinite(loss):
                raise diverged(f"the loss is {loss} at update {step:,}", trainer.lightning_module)
            self.window.append([loss, accuracy, size])
            if (batch + 1) % (self.every * trainer.accumulate_grad_batches) == 0:
                points.append(self.close_window(trainer, step))
        if end_of_epoch and self.window:
            points.append(self.close_window(trainer, trainer.global_step))
        self.add(points)

    def scores_of(self, waiting: list[Waiting], trainer: Trainer) -> list[list[float]]:
        """Each batch's loss and accuracy, over all ranks."""
        losses = torch.cat([w.losses for w in waiting]).float().cpu()
        hits = torch.cat([w.hits for w in waiting]).float().cpu().split([len(w.hits) for w in waiting])
        accuracies = [part.mean() * w.share for w, chunk in zip(waiting, hits) for part in chunk.split(self.batch_size)]
        table = torch.stack([losses, torch.stack(accuracies)], 1)
        if trainer.world_size > 1:
            table = trainer.strategy.reduce(table.to(trainer.strategy.root_device))
        return table.tolist()

    def close_window(self, trainer: Any, step: int) -> Point:
        window, self.window = self.window, []
        loss, accuracy = (sum(row[n] * row[2] for row in window) / sum(row[2] for row in window) for n in (0, 1))
        rate = trainer.lightning_module.learning_rate(step - 1)
        values = {"train/loss": loss, "train/acc": accuracy, "lr": rate, "speed/images_per_s": round(self.speed)}
        return make_point(step, trainer.current_epoch, values)

    def add(self, points: list[Point]) -> None:
        self.points += points
        if self.files and points:
            self.files.append(points)
            self.on_points(points)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.read_back(trainer, end_of_epoch=trainer.is_last_batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            values = {
                "val/acc": exact_accuracy(trainer, "val"),
                "val/loss": float(trainer.callback_metrics["val/loss"]),
            }
            epoch = trainer.current_epoch if trainer.state.fn == "fit" else len(self.epoch_seconds) - 1
            self.add([make_point(trainer.global_step, epoch, values)])
            self.mark = time.perf_counter()  # epoch_seconds leaves validation out

    def validated(self, trainer: Trainer) -> float | None:
        """The validation accuracy of the present weights, if they have one."""
        return next((p["val/acc"] for p in self.points if "val/acc" in p and p["step"] == trainer.global_step), None)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.read_back(trainer, end_of_epoch=True)
        self.epoch_seconds.append(self.epoch_so_far)
        self.epoch_so_far = 0.0

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.open_files(trainer)
        epoch = len(self.epoch_seconds) - 1
        self.add([make_point(trainer.global_step, epoch, {"test/acc": exact_accuracy(trainer, "test")})])


def make_point(step: int, epoch: int, values: Point) -> Point:
    return {"step": step, "epoch": epoch, "time": round(time.time(), 3), **values}


def exact_accuracy(trainer: Trainer, stage: str) -> float:
    """A count over a count, without float32's rounding."""
    count = int(trainer.callback_metrics[f"{stage}/count"])
    return round(float(trainer.callback_metrics[f"{stage}/acc"]) * count) / count


def diverged(what: str, module: Any) -> Diverged:
    return Diverged(
        f"training diverged: {what}. Lower model.lr (now {module.hparams.lr:g}), say to a tenth, in a new run folder. "
        "The last good checkpoint, if one was due, is kept."
    )
