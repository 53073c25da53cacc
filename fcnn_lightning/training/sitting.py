"""One sitting of a run: the Trainer, the module and the callbacks, built from a plan and run."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy

from ..data.datamodule import FashionMNISTDataModule
from ..errors import InputError
from ..hardware import device_name, peak_memory, reset_peak_memory, tf32, total_memory, versions
from ..model.classifier import FCNNClassifier
from ..model.net import training_flops
from ..runs.folder import CHECKPOINT, FORMAT, checksum
from .checkpoints import AtomicIO, Checkpoints
from .cuda_graph import CudaGraph
from .home import Home
from .logbook import FolderLogger, Logbook
from .meter import Meter
from .plan import Plan
from .progress import Progress
from .recorder import Recorder, exact_accuracy
from .replay import Replay
from .stopping import Stopping


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def make_trainer(plan: Plan, folder: Path, ours: list[Callback], logger: Logger | None = None) -> Trainer:
    hardware, options = plan.hardware, dict(plan.options)
    callbacks, plugins, loggers = (as_list(options.pop(name, None)) for name in ("callbacks", "plugins", "logger"))
    flags: dict[str, Any] = {
        "max_epochs": plan.settings["trainer.max_epochs"],
        "num_sanity_val_steps": 0,
        "default_root_dir": folder,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        "log_every_n_steps": plan.timetable.log_every // plan.timetable.accumulated,
    } | options
    flags |= {"accelerator": hardware.device.type, "devices": hardware.devices, "num_nodes": hardware.nodes}
    flags |= {"precision": hardware.precision, "max_time": None}
    flags["enable_progress_bar"] = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if not plan.stock_reason:
        flags["strategy"] = Replay(hardware.device, plan.timetable, CudaGraph if plan.with_graph else None)
        flags["log_every_n_steps"] = 1
    elif hardware.ranks > 1 and options.get("strategy", "ddp") == "ddp":
        flags["strategy"] = DDPStrategy(broadcast_buffers=False)  # the whitening matrix never changes
    loggers = [TensorBoardLogger(flags["default_root_dir"]) if given is True else given for given in loggers]
    try:
        return Trainer(
            **flags, callbacks=[*ours, *callbacks], plugins=[AtomicIO(), *plugins], logger=loggers + as_list(logger)
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {error}") from error


def budget(plan: Plan) -> float:
    """Seconds for this sitting. Lightning's Timer would count earlier ones too, and so never let a run go on."""
    try:
        seconds = Timer(plan.options.get("max_time")).time_remaining()
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {error}") from error
    return math.inf if seconds is None else seconds


def make_model(plan: Plan, data: FashionMNISTDataModule) -> FCNNClassifier:
    torch.manual_seed(plan.settings["seed_everything"])
    shape, classes = data.images.image_shape, len(data.images.class_names)
    return FCNNClassifier(**plan.settings.section("model"), image_shape=shape, num_classes=classes)


@contextmanager
def letting_go(trainer: Any, data: FashionMNISTDataModule) -> Iterator[None]:
    """What the user keeps, a callback or a traceback, must not keep the card's memory."""
    try:
        yield
    finally:
        data.release()
        for callback in trainer.callbacks:
            for name in ("log", "log_dict"):  # Lightning lends each callback these methods of the module
                vars(callback).pop(name, None)


def sit(
    plan: Plan,
    data: FashionMNISTDataModule,
    home: Home,
    start: Path | None,
    stopping: Stopping,
    verbose: bool,
) -> dict[str, Any]:
    """Train, score the test set, and return the result."""
    hardware, device, folder, identity = plan.hardware, plan.hardware.device, home.folder, home.identity
    stopping.deadline = min(stopping.deadline, time.monotonic() + budget(plan))
    meter, logbook = Meter(device, 0), Logbook(folder, plan.settings.shown())
    memory_before = reset_peak_memory(device)
    model = make_model(plan, data)
    meter.flops = training_flops(model.net)
    recorder = Recorder(plan.timetable, logbook, meter)
    ours = [
        recorder,
        Checkpoints(folder / CHECKPOINT, identity, recorder, plan.settings["checkpoint_seconds"], stopping),
    ]
    ours += [Progress(recorder, plan.options.get("enable_progress_bar", True))] if verbose else []
    trainer: Any = make_trainer(plan, folder, ours, FolderLogger(recorder.note))
    data.edges = plan.timetable.edges if plan.timetable.fast else None
    # Plain fp32 on the stock path stays plain: that is what the naive and baseline presets stand for.
    with (
        letting_go(trainer, data),
        stopping.listening(),
        tf32(device, wanted=not plan.stock_reason or hardware.precision != "32-true"),
    ):
        trainer.fit(model, datamodule=data, ckpt_path=start)
        # An interval or max_steps can end training between two validations.
        if logbook.validated(trainer.global_step) is None and len(data.rows.val) and trainer.limit_val_batches:
            trainer.validate(model, datamodule=data, verbose=False)
        figures = meter.figures()
        trainer.test(model, datamodule=data, verbose=False)
    replayed = not plan.stock_reason and trainer.strategy.graphed.trusted
    return {
        "format": FORMAT,
        "dataset": data.images.name,
        "device": device.type,
        "device_name": device_name(device),
        "processes": hardware.ranks,
        "precision": hardware.precision,
        "execution": "stock" if plan.stock_reason else "graph" if replayed else "eager",
        "fallback": hardware.fallback,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "updates": trainer.global_step,
        **figures,
        "peak_memory_bytes": peak_memory(device) - memory_before,
        "total_memory_bytes": total_memory(device),
        "val_accuracy": logbook.validated(trainer.global_step),
        "test_accuracy": exact_accuracy(trainer, "test"),
        "test_count": int(trainer.callback_metrics["test/count"]),
        "checksum": checksum(model.net.state_dict()),
        "versions": versions(),
    }
