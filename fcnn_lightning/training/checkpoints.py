"""Saving by the clock, stopping in good order, and resuming in the middle of an epoch."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import CheckpointIO

from ..errors import InputError
from ..runs.folder import FORMAT, RUN_KEY, read_checkpoint, write_checkpoint
from .identity import Identity
from .recorder import Recorder, diverged

SIGNALS = (signal.SIGINT, signal.SIGTERM)
OUT_OF_TIME = 1  # in place of a signal's number


class AtomicIO(CheckpointIO):
    """Lightning's own writer goes through the temp folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Paused(Exception):
    """Leaves Trainer.fit once the state is saved. `should_stop` would validate and end the epoch first."""

    def __init__(self, reason: int) -> None:
        self.reason = reason


class Checkpoints(Callback):
    """Acts just before a chunk's first update, when all that belongs to earlier updates is done."""

    def __init__(
        self, path: Path, identity: Identity, recorder: Recorder, chunk: int, seconds: float, deadline: float
    ) -> None:
        self.path, self.identity, self.recorder, self.chunk = path, identity, recorder, chunk
        self.seconds, self.deadline = seconds, deadline
        self.stop = 0
        self.finished = False
        self.position = 0, 0  # the epoch, and how many of its batches are done

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Only note Ctrl-C and SIGTERM. Lightning would exit in the middle of a chunk, and save nothing."""
        before = {number: signal.getsignal(number) for number in SIGNALS}
        handle_signals(dict.fromkeys(SIGNALS, self.note_signal))
        try:
            yield
        finally:
            handle_signals(before)

    def note_signal(self, number: int, frame: Any) -> None:
        self.stop = number

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        handle_signals(dict.fromkeys(SIGNALS, self.note_signal))  # Lightning has just put in its own
        if self.on_any_rank(trainer, [trainer.global_step, -trainer.global_step]) != [
            trainer.global_step,
            -trainer.global_step,
        ]:
            raise InputError(f"the ranks do not all see the same {self.path}: put run_dir on a shared file system")
        self.last_save, self.first_step = time.monotonic(), trainer.global_step

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        done = batch_idx * trainer.datamodule.batches_per_step
        if done % math.lcm(self.chunk, trainer.accumulate_grad_batches):
            return
        now, advanced = time.monotonic(), trainer.global_step > self.first_step
        stop = self.stop or OUT_OF_TIME * (advanced and now >= self.deadline)
        stop, due = self.on_any_rank(trainer, [stop, advanced and now - self.last_save >= self.seconds])
        if stop or due:
            self.save(trainer)
        if stop:
            raise Paused(stop)
        if pl_module.hparams.dropout:  # seeded by position, so that no random state has to be stored
            torch.manual_seed(hash((trainer.datamodule.seed, trainer.global_rank, trainer.global_step)))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        last = batch_idx + 1 == trainer.num_training_batches
        done = (batch_idx + 1) * trainer.datamodule.batches_per_step
        self.position = (trainer.current_epoch + 1, 0) if last else (trainer.current_epoch, done)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finished = True
        self.save(trainer)

    def on_any_rank(self, trainer: Trainer, values: list[int]) -> list[int]:
        """The largest of each value over the ranks."""
        if trainer.world_size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.int64, device=trainer.strategy.root_device)
        return trainer.strategy.reduce(tensor, reduce_op="max").tolist()

    def save(self, trainer: Trainer) -> None:
        self.recorder.read_back(trainer)
        module = trainer.lightning_module
        if not torch.stack([parameter.isfinite().all() for parameter in module.parameters()]).all():
            raise diverged(f"the weights are not finite after update {trainer.global_step:,}", module)
        trainer.save_checkpoint(self.path, weights_only=False)
        self.last_save = time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        epoch, done = self.position
        record = {"format": FORMAT, "identity": self.identity, "epoch": epoch, "batches": done}
        checkpoint[RUN_KEY] = record | {"finished": self.finished}

    def on_load_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Set Lightning's loop counters from the position, in the steps of this sitting's path."""
        record = checkpoint[RUN_KEY]
        self.position = epoch, done = record["epoch"], record["batches"]
        if any(record["identity"].get(key) != self.identity.get(key) for key in ("callbacks", "trainer.callbacks")):
            # A callback's stored state includes its old settings, such as EarlyStopping's patience.
            for key in checkpoint["callbacks"].keys() - {self.recorder.state_key}:
                del checkpoint["callbacks"][key]
        data = trainer.datamodule
        steps = done // data.batches_per_step
        earlier = epoch * math.ceil(len(data.rows[0]) / (data.batch_size * data.batches_per_step))

        def counters(begun: int, ended: int) -> dict[str, int]:
            return {"ready": begun, "started": begun, "processed": ended, "completed": ended}

        loop = checkpoint["loops"]["fit_loop"]
        loop["epoch_progress"] = dict.fromkeys(("total", "current"), counters(epoch + bool(steps), epoch))
        batches = {"total": counters(earlier + steps, earlier + steps), "current": counters(steps, steps)}
        loop["epoch_loop.batch_progress"] = batches | {"is_last_batch": False}
        if record["finished"] and record["identity"] == self.identity:
            trainer.should_stop = True  # it was stopped early, and only its result is missing


def handle_signals(handlers: dict[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
