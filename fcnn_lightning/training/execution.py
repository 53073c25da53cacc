"""Choosing between the fast path and stock Lightning, so that no Trainer flag changes its meaning."""

from typing import Any

from lightning import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, StochasticWeightAveraging

from ..errors import InputError
from .config import Settings
from .hardware import Hardware

MAX_CHUNK = 16
MAX_CHUNK_PIXELS = 2**22  # a chunk is gathered and augmented in one piece

# These count single batches or act between the parts of an update, and a chunk has no place for either.
PER_BATCH_FLAGS = (
    "max_steps",
    "min_steps",
    "limit_train_batches",
    "val_check_interval",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "fast_dev_run",
    "detect_anomaly",
    "profiler",
    "logger",
    "strategy",
    "plugins",
)
PER_BATCH_HOOKS = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)


def chunk_size(batch_size: int, pixels: int) -> int:
    """Updates in a chunk. On every path, checkpoints fall between chunks, so any path can resume them."""
    return max(1, min(MAX_CHUNK, MAX_CHUNK_PIXELS // (batch_size * pixels)))


def watches_batches(callback: Callback) -> bool:
    if type(callback) is ModelCheckpoint:
        return "'every_n_train_steps': 0" not in callback.state_key
    return any(getattr(type(callback), hook) is not getattr(Callback, hook) for hook in PER_BATCH_HOOKS)


def why_stock(
    settings: Settings, options: dict[str, Any], hardware: Hardware, ranks: int, resident: bool
) -> str | None:
    """The reason to make one update a Lightning step, or None if the fast path can be taken."""
    for callback in options["callbacks"]:
        if isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging):
            raise InputError(
                f"{type(callback).__name__} is not supported: it would upset the rate's schedule and resuming"
            )
    if settings["execution"] == "stock":
        return "execution is stock"
    if ranks > 1:
        return "DDP shares the gradients after each update"
    if hardware.precision == "16-mixed":
        return "fp16 checks its gradients after each update"
    if not resident:
        return "batches come from a DataLoader"
    for flag in PER_BATCH_FLAGS:
        if options.get(flag):
            return f"trainer.{flag} works on single batches"
    for callback in filter(watches_batches, options["callbacks"]):
        return f"{type(callback).__name__} works on single batches"
    return None
