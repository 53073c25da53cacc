"""One sitting of a run, or of a stack of trials: the Trainer, the module and the callbacks, built and run."""

import math
import time
from collections.abc import Iterator, Sequence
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
from ..data.images import ImageSet
from ..errors import InputError
from ..hardware import device_name, peak_memory, reset_peak_memory, tf32, total_memory, versions
from ..model.assembly import layer_weights, training_flops
from ..model.classifier import FCNNClassifier
from ..model.trials import Trials
from ..runs.folder import FORMAT, RESULT, checksum
from ..storage import write_json
from .advice import after_training
from .checkpoints import AtomicIO, Checkpoints
from .cuda_graph import CudaGraph
from .home import Home
from .logbook import FolderLogger, Logbook
from .meter import Meter
from .onednn import OneDnn, onednn_pays
from .plan import Plan
from .progress import Progress
from .recorder import Recorder
from .replay import Replay
from .stacking import StackIO, member_of
from .stopping import Stopping


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def make_trainer(
    plan: Plan, folder: Path, ours: Sequence[Callback] = (), logger: Logger | None = None, io: AtomicIO | None = None
) -> Any:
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
        has_norms = plan.settings["model.batch_norm"] or plan.settings.net is not None
        flags["strategy"] = DDPStrategy(broadcast_buffers=has_norms)  # the whitening matrix never changes
    loggers = [TensorBoardLogger(flags["default_root_dir"]) if given is True else given for given in loggers]
    flags |= {"callbacks": [*ours, *callbacks], "plugins": [io or AtomicIO(), *plugins]}
    with blaming_the_flags():
        return Trainer(**flags, logger=loggers + as_list(logger))


@contextmanager
def blaming_the_flags() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {error}") from error


def budget(plan: Plan) -> float:
    """Seconds for this sitting. Lightning's Timer would count earlier ones too, and so never let a run go on."""
    with blaming_the_flags():
        seconds = Timer(plan.options.get("max_time")).time_remaining()
    return math.inf if seconds is None else seconds


def make_model(plan: Plan, homes: Sequence[Home], images: ImageSet) -> FCNNClassifier:
    each, seeds = [h.settings.for_model(images) for h in homes], [h.settings["seed_everything"] for h in homes]
    needed = 12 * sum(layer_weights(each[0])) * each[0]["members"] * len(homes)  # weights, gradients and momentum
    if plan.settings.net is None and needed > total_memory(plan.hardware.device):
        raise MemoryError  # before the system kills the process for trying
    torch.manual_seed(seeds[0])
    module = plan.settings.module or FCNNClassifier
    model = Trials(each, seeds) if len(homes) > 1 else module(**each[0], net=plan.settings.net)
    # `log` costs as much as a GPU's whole chunk, so it is only for callbacks that may monitor the batches' loss.
    model.batch_logging = {"logger": False} if plan.options["callbacks"] else None
    return model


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
    homes: Sequence[Home],
    start: Path | None,
    stopping: Stopping,
    verbose: bool,
) -> None:
    """Train, score the test set, and write each result."""
    hardware, device, is_stack = plan.hardware, plan.hardware.device, len(homes) > 1
    stopping.deadline = min(stopping.deadline, time.monotonic() + budget(plan))
    meter, memory_before = Meter(device, len(homes)), reset_peak_memory(device)
    model = make_model(plan, homes, data.images)
    meter.flops = training_flops(model.net, data.images.image_shape) / len(homes)
    logbooks = [Logbook(home, hardware.is_first) for home in homes]
    recorder = Recorder(plan.timetable, logbooks, meter)
    ours = [recorder, Checkpoints(homes[0], recorder, stopping)]
    ours += [Progress(recorder, plan.options.get("enable_progress_bar", True))] if verbose else []
    ours += [OneDnn()] if onednn_pays(plan, layer_weights(model.hparams)) else []
    logger, io = (None, StackIO(homes, logbooks)) if is_stack else (FolderLogger(recorder.note), None)
    trainer = make_trainer(plan, homes[0].folder, ours, logger, io)
    data.edges = plan.timetable.edges if plan.timetable.fast else None
    meter.machine = lambda: describe_machine(plan, trainer, memory_before)
    # Plain fp32 on the stock path stays plain: that is what the naive and baseline presets stand for.
    wants_tf32 = not plan.stock_reason or hardware.precision != "32-true"
    with letting_go(trainer, data), stopping.listening(), tf32(device, wants_tf32):
        trainer.fit(model, datamodule=data, ckpt_path=start)
        sound = next(logbook for logbook in logbooks if not logbook.failure)
        # An interval or max_steps can end training between two validations.
        if sound.validated(trainer.global_step) is None and len(data.rows.val) and trainer.limit_val_batches:
            trainer.validate(model, datamodule=data, verbose=False)
        figures = meter.figures()
        trainer.test(model, datamodule=data, verbose=False)
        figures |= meter.where()
    for n, (home, logbook) in enumerate(zip(homes, logbooks)):
        if hardware.is_first and not logbook.failure:
            weights, accuracy = model.net.state_dict(), logbook.points[-1]["test/acc"]
            result = {"format": FORMAT, "dataset": data.images.name, **figures, "updates": trainer.global_step}
            result |= {"parameters": sum(parameter.numel() for parameter in model.parameters()) // len(homes)}
            result |= {"val_accuracy": logbook.validated(trainer.global_step), "test_accuracy": accuracy}
            result |= {"test_count": int(trainer.callback_metrics["test/count"])}
            result |= {f"member_{stage}_accuracies": each for stage, each in meter.totals.members.items() if each}
            result |= {"warning": after_training(logbook.points, data.images), "versions": versions()}
            write_json(
                home.folder / RESULT, result | {"checksum": checksum(member_of(weights, n) if is_stack else weights)}
            )


def describe_machine(plan: Plan, trainer: Any, memory_before: int) -> dict[str, Any]:
    hardware, device = plan.hardware, plan.hardware.device
    return {
        "device": device.type,
        "device_name": device_name(device),
        "processes": hardware.ranks,
        "precision": hardware.precision,
        "execution": "stock" if plan.stock_reason else "graph" if trainer.strategy.graphed.trusted else "eager",
        "fallback": hardware.fallback,
        "peak_memory_bytes": peak_memory(device) - memory_before,
        "total_memory_bytes": total_memory(device),
    }
