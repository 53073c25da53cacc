"""Deciding how a run will go on this machine. Nothing is built or written here."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lightning import Callback
from lightning.pytorch import callbacks as stock

from ..data.datamodule import FashionMNISTDataModule
from ..errors import InputError
from ..hardware import Hardware, choose_hardware
from ..settings.parsing import Settings
from .timetable import Timetable, make_timetable

# These count single batches or act between the parts of an update, and a chunk has no place for either.
PER_BATCH_FLAGS = (
    *("max_steps", "min_steps", "limit_train_batches", "val_check_interval", "accumulate_grad_batches"),
    *("gradient_clip_val", "fast_dev_run", "detect_anomaly", "profiler", "strategy", "plugins"),
)
PER_BATCH_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_before_zero_grad"),
)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    options: dict[str, Any]  # the user's flags for the Trainer, as objects
    hardware: Hardware
    timetable: Timetable
    stock_reason: str | None  # why an update gets a Lightning step of its own; None on the fast path

    @property
    def with_graph(self) -> bool:
        return not self.stock_reason and self.hardware.device.type == "cuda" and self.settings["execution"] == "auto"

    def after(self, batches: int) -> "Plan":
        """The plan for a checkpoint that was saved after this many batches of an epoch."""
        if self.stock_reason or batches % self.timetable.chunk == 0:
            return self
        reason = "the checkpoint was saved in the middle of a chunk"
        return replace(self, timetable=replace(self.timetable, fast=False), stock_reason=reason)


def make_plan(settings: Settings, data: FashionMNISTDataModule) -> Plan:
    t = settings.section("trainer")
    hardware = choose_hardware(t["accelerator"], t["devices"], t["precision"], settings["strict"], t["num_nodes"])
    options = settings.trainer_options()
    for name, rows in (("validation", len(data.rows.val)), ("test", len(data.images.test))):
        if 0 < rows < hardware.ranks:
            raise InputError(f"{rows} {name} image(s) cannot be shared among {hardware.ranks} processes")
    if hardware.ranks > 1 and isinstance(strategy := options.get("strategy"), str) and strategy != "ddp":
        raise InputError(f"trainer.strategy is {strategy!r}; several devices need ddp")
    for callback in options["callbacks"]:
        if isinstance(callback, stock.GradientAccumulationScheduler | stock.StochasticWeightAveraging):
            name = type(callback).__name__
            raise InputError(f"{name} is not supported: it would upset the rate's schedule and resuming")

    if settings["model.batch_norm"] and settings["data.batch_size"] < 2 * hardware.ranks:
        raise InputError("model.batch_norm needs a data.batch_size of at least 2 for each device")
    timetable = make_timetable(settings, len(data.rows.train), len(data.rows.val), math.prod(data.images.image_shape))
    reason = why_stock(settings, options, hardware, data.is_resident(hardware.device))
    return Plan(settings, options, hardware, replace(timetable, fast=not reason), reason)


def why_stock(settings: Settings, options: dict[str, Any], hardware: Hardware, resident: bool) -> str | None:
    """The fast path is taken only where no Trainer flag would change its meaning."""
    if settings["execution"] == "stock":
        return "execution is stock"
    if hardware.ranks > 1:
        return "DDP shares the gradients after each update"
    if hardware.precision == "16-mixed":
        return "fp16 checks its gradients after each update"
    if not resident:
        return "batches come from a DataLoader"
    watchers = [f"trainer.{flag}" for flag in PER_BATCH_FLAGS if options.get(flag)]
    watchers += [type(callback).__name__ for callback in options["callbacks"] if watches_batches(callback)]
    return f"{watchers[0]} works on single batches" if watchers else None


def watches_batches(callback: Callback) -> bool:
    if type(callback) in (stock.LearningRateMonitor, stock.DeviceStatsMonitor):
        return False  # they only take readings, and can do so once a chunk
    if type(callback) is stock.ModelCheckpoint:
        return "'every_n_train_steps': 0" not in callback.state_key
    return any(getattr(type(callback), hook) is not getattr(Callback, hook) for hook in PER_BATCH_HOOKS)
