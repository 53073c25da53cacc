"""Saving by the clock, and resuming in the middle of an epoch."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import CheckpointIO

from ..errors import InputError
from ..runs.folder import CHECKPOINT, FORMAT, RUN_KEY, checksum, read_checkpoint, write_checkpoint
from .home import Home
from .recorder import Recorder
from .stopping import Paused, Stopping


class AtomicIO(CheckpointIO):
    """Lightning's own writer goes through the temp folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Checkpoints(Callback):
    """Acts just before a chunk's first update, when all that belongs to earlier updates is done."""

    def __init__(self, home: Home, recorder: Recorder, stopping: Stopping) -> None:
        self.path, self.identity, self.settings = home.folder / CHECKPOINT, home.identity, home.settings
        self.recorder, self.timetable, self.stopping = recorder, recorder.timetable, stopping
        self.finished = False
        self.position = 0, 0  # the epoch, and how many of its batches are done

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stopping.listen()  # Lightning has just put in handlers of its own
        most, least = largest_on_any_rank(trainer, trainer.global_step, -trainer.global_step)
        if most != -least:
            raise InputError(f"the ranks do not all see the same {self.path}: put run_dir on a shared file system")
        self.last_save, self.first_update = time.monotonic(), trainer.global_step

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not self.timetable.may_save_before(batch_idx):
            return
        advanced = trainer.global_step > self.first_update
        is_due = advanced and time.monotonic() - self.last_save >= self.settings["checkpoint_seconds"]
        stop, due = largest_on_any_rank(trainer, self.stopping.reason(advanced), is_due)
        if stop or due:
            self.save(trainer)
        if stop:
            raise Paused(stop)
        if pl_module.hparams.dropout or self.settings.net is not None:
            # Seeded by position, so that no random state has to be stored.
            torch.manual_seed(hash((trainer.datamodule.seed, trainer.global_rank, trainer.global_step)))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        last = batch_idx + 1 == trainer.num_training_batches
        done = self.timetable.batches_of(batch_idx).stop
        self.position = (trainer.current_epoch + 1, 0) if last else (trainer.current_epoch, done)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finished = True
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        recorder, weights = self.recorder, trainer.lightning_module.parameters()
        recorder.read_back()
        sums = torch.stack([weight.detach().reshape(len(recorder.logbooks), -1).sum(1) for weight in weights])
        for logbook, is_finite in zip(recorder.logbooks, sums.isfinite().all(0).tolist()):
            if not is_finite:
                recorder.fail(logbook, f"the weights are not finite after update {trainer.global_step:,}")
        recorder.write()
        trainer.save_checkpoint(self.path, weights_only=False)
        recorder.meter.skip()
        self.last_save = time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        epoch, done = self.position
        record = {"format": FORMAT, "identity": self.identity, "epoch": epoch, "batches": done}
        checkpoint[RUN_KEY] = record | {"finished": self.finished}
        if self.finished:
            checkpoint[RUN_KEY]["checksum"] = checksum(pl_module.net.state_dict())

    def on_load_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Set Lightning's loop counters from the position, in the steps of this sitting's path."""
        record = checkpoint[RUN_KEY]
        self.position = epoch, done = record["epoch"], record["batches"]
        if any(record["identity"].get(key) != self.identity.get(key) for key in ("callbacks", "trainer.callbacks")):
            # A callback's stored state includes its old settings, such as EarlyStopping's patience.
            for key in checkpoint["callbacks"].keys() - {self.recorder.state_key}:
                del checkpoint["callbacks"][key]
        steps, earlier = self.timetable.edges.index(done), epoch * (len(self.timetable.edges) - 1)

        def counters(begun: int, ended: int) -> dict[str, int]:
            return {"ready": begun, "started": begun, "processed": ended, "completed": ended}

        loop = checkpoint["loops"]["fit_loop"]
        loop["epoch_progress"] = dict.fromkeys(("total", "current"), counters(epoch + bool(steps), epoch))
        batches = {"total": counters(earlier + steps, earlier + steps), "current": counters(steps, steps)}
        loop["epoch_loop.batch_progress"] = batches | {"is_last_batch": False}
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]
        if record["finished"] and record["identity"] == self.identity:
            trainer.should_stop = True  # it was stopped early, and only its result is missing


def largest_on_any_rank(trainer: Trainer, *values: int) -> list[int]:
    if trainer.world_size == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64, device=trainer.strategy.root_device)
    return trainer.strategy.reduce(tensor, reduce_op="max").tolist()
