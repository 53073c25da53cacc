"""One sitting of a run: the Trainer, the module and the callbacks, put together for this machine."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.strategies import DDPStrategy

from ..data.datamodule import FashionMNISTDataModule
from ..errors import InputError
from ..model.classifier import FCNNClassifier
from ..runs.folder import CHECKPOINT, FORMAT
from .checkpoints import AtomicIO, Checkpoints
from .config import Settings, defaults
from .cuda_graph import CudaGraph
from .execution import chunk_size, why_stock
from .hardware import choose_hardware, device_name, peak_memory, tf32, torchrun_layout, versions
from .identity import Identity
from .progress import Progress
from .recorder import Recorder, exact_accuracy
from .replay import Replay


class Job:
    def __init__(
        self,
        settings: Settings,
        data: FashionMNISTDataModule,
        folder: Path,
        identity: Identity,
        batches_done: int,
        verbose: bool,
    ) -> None:
        self.settings, self.data = settings, data
        options = settings.trainer_options()
        devices, nodes = torchrun_layout() or (settings["trainer.devices"], settings["trainer.num_nodes"])
        accelerator, precision = settings["trainer.accelerator"], settings["trainer.precision"]
        self.hardware = hardware = choose_hardware(accelerator, devices, precision, settings["strict"])
        self.ranks = hardware.count * nodes
        for name, rows in (("validation", len(data.rows[1])), ("test", len(data.images.test))):
            if 0 < rows < self.ranks:
                raise InputError(f"{rows} {name} image(s) cannot be shared among {self.ranks} processes")

        chunk = chunk_size(data.batch_size, math.prod(data.images.image_shape))
        self.stock_reason = why_stock(settings, options, hardware, self.ranks, data.is_resident(hardware.device))
        if batches_done % chunk and not self.stock_reason:
            self.stock_reason = "the checkpoint was saved in the middle of a chunk"
        self.with_graph = hardware.device.type == "cuda" and settings["execution"] == "auto"
        if not self.stock_reason:
            data.batches_per_step = chunk
            options["strategy"] = Replay(
                hardware.device, data.batch_size, chunk, CudaGraph if self.with_graph else None
            )
        elif self.ranks > 1 and options.get("strategy", "ddp") == "ddp":
            options["strategy"] = DDPStrategy(broadcast_buffers=False)  # the whitening matrix never changes
        elif self.ranks > 1 and isinstance(options["strategy"], str):
            raise InputError(f"trainer.strategy is {options['strategy']!r}; several devices need ddp")

        shown = {key: value for key, value in settings.values.items() if is_shown(key, value)}
        self.recorder = Recorder(folder, shown, settings["trainer.log_every_n_steps"], time.perf_counter())
        callbacks, plugins = options.pop("callbacks"), options.pop("plugins", [])
        own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        with_bar = options.pop("enable_progress_bar", True) and not own_bar
        try:
            # The budget is for this sitting. Lightning's Timer would count earlier ones, and so never let a run go on.
            budget = Timer(options.pop("max_time", None)).time_remaining()
            deadline = time.monotonic() + (math.inf if budget is None else budget)
            self.checkpoints = Checkpoints(
                folder / CHECKPOINT, identity, self.recorder, chunk, settings["checkpoint_seconds"], deadline
            )
            progress = [Progress(self.recorder, with_bar)] if verbose else []
            quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": own_bar, "enable_model_summary": False}
            usual = {
                "max_epochs": settings["trainer.max_epochs"],
                "num_sanity_val_steps": 0,
                "default_root_dir": folder,
            }
            usual["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
            placed = {"accelerator": hardware.device.type, "devices": hardware.devices, "num_nodes": nodes}
            flags: dict[str, Any] = quiet | usual | options | placed | {"precision": hardware.precision}
            self.trainer = Trainer(
                **flags,
                callbacks=[self.recorder, self.checkpoints, *progress, *callbacks],
                plugins=[AtomicIO(), *(plugins if isinstance(plugins, list) else [plugins])],
            )
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise InputError(f"trainer: {error}") from error

    def opening(self) -> list[str]:
        images, (train_rows, val_rows) = self.data.images, self.data.rows
        if self.stock_reason:
            path = f"stock Lightning, one update a step ({self.stock_reason})"
        else:
            path = f"fast: fused SGD, {self.data.batches_per_step} updates a step, "
            path += "replayed as a CUDA graph" if self.with_graph else "run eagerly"
        resident = self.data.is_resident(self.hardware.device)
        return [
            f"device     {self.hardware.device} ({device_name(self.hardware.device)})"
            + f" x {self.ranks}" * (self.ranks > 1),
            f"precision  {self.hardware.precision}",
            f"data       {images.name}: {len(train_rows):,} training, {len(val_rows):,} validation and "
            f"{len(images.test):,} test images, {len(images.class_names)} classes",
            f"files      {images.origin}",
            "batches    "
            + ("resident on the device" if resident else f"DataLoader, {self.data.workers(self.ranks)} worker(s)"),
            f"path       {path}",
        ]

    def make_model(self, on: str = "cpu") -> FCNNClassifier:
        images = self.data.images
        with torch.device(on):
            return FCNNClassifier(
                **self.settings.section("model"), image_shape=images.image_shape, num_classes=len(images.class_names)
            )

    def run(self, start: Path | None) -> dict[str, Any]:
        """Train, score the test set, and return the result."""
        trainer, recorder, device = self.trainer, self.recorder, self.hardware.device
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(device)
        torch.manual_seed(self.settings["seed_everything"])
        model = self.make_model()
        # Plain fp32 on the stock path stays plain: that is what the naive and baseline presets stand for.
        with (
            self.checkpoints.catching_signals(),
            tf32(on_gpu and (not self.stock_reason or self.hardware.precision != "32-true")),
        ):
            trainer.fit(model, datamodule=self.data, ckpt_path=start)
            # An interval or max_steps can end training between two validations.
            if recorder.validated(trainer) is None and len(self.data.rows[1]) and trainer.limit_val_batches:
                trainer.validate(model, datamodule=self.data, verbose=False)
            seconds = recorder.seconds
            trainer.test(model, datamodule=self.data, verbose=False)
        replayed = isinstance(trainer.strategy, Replay) and trainer.strategy.replayed
        return {
            "format": FORMAT,
            "dataset": self.data.images.name,
            "device": device.type,
            "device_name": device_name(device),
            "processes": self.ranks,
            "precision": self.hardware.precision,
            "execution": "stock" if self.stock_reason else "graph" if replayed else "eager",
            "fallback": self.hardware.fallback,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "epochs": len(recorder.epoch_seconds),
            "updates": trainer.global_step,
            "epoch_seconds": recorder.epoch_seconds,
            "train_seconds": seconds,
            "images_per_second": recorder.images / sum(recorder.epoch_seconds),
            "peak_memory_bytes": peak_memory(device),
            "val_accuracy": recorder.validated(trainer),
            "test_accuracy": exact_accuracy(trainer, "test"),
            "test_count": int(trainer.callback_metrics["test/count"]),
            "versions": versions(),
        }


def is_shown(key: str, value: Any) -> bool:
    """Whether a setting goes into TensorBoard's HParams tab."""
    always = key.startswith("model.") or key in ("seed_everything", "data.batch_size", "trainer.max_epochs")
    return always or (value != defaults()[key] and key not in ("run_dir", "trainer.max_time", "data.mirrors"))
