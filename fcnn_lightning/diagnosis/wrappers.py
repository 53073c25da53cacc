"""The few calls that mark an update's phases are wrapped for as long as the script runs.

torch's general hooks would see more, but they slow every module and every operation, and so the loop that is timed.
"""

import builtins
import io
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from .lines import calling_line, is_in_grad_scaler
from .observer import Observer

HOST_READS = ("item", "cpu", "tolist", "__float__", "__int__", "__bool__", "__repr__", "__format__")
NAMED_UPDATES = 5  # finding a line takes time, so it is done in the updates that are not timed


class TimedBatches:
    def __init__(self, batches: Any, loader: DataLoader, seen: Observer) -> None:
        self.batches, self.loader, self.seen = batches, loader, seen

    def __iter__(self) -> "TimedBatches":
        return self

    def __len__(self) -> int:
        return len(self.batches)

    def __next__(self) -> Any:
        if not self.seen.is_script():
            return next(self.batches)
        self.seen.before_batch(self.loader)
        self.seen.batch = self.seen.timeline.timed("data", next)(self.batches)
        return self.seen.batch


class Wrappers(ExitStack):
    def __init__(self, seen: Observer) -> None:
        super().__init__()
        self.seen, self.timeline = seen, seen.timeline

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original, then its arguments."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.enter_context(patch.object(owner, name, wrapped))

    def is_watching(self, *phases: str) -> bool:
        return self.timeline.stack[-1] in phases and self.seen.is_script()

    def as_phase(self, phase: str, *within: str) -> Callable[..., Any]:
        def wrapper(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (self.timeline.timed(phase, original) if self.is_watching(*within) else original)(*args, **kwargs)

        return wrapper

    def forward(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.is_watching("other", "trainer") and self.seen.before_forward(module, args)):
            return original(module, *args, **kwargs)
        output = self.timeline.timed("forward", original)(module, *args, **kwargs)
        self.seen.after_forward(module, args, kwargs)
        return output

    def backward(self, original: Any, loss: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self.is_watching("other", "trainer", "forward"):
            return original(loss, *args, **kwargs)
        self.timeline.timed("backward", original)(loss, *args, **kwargs)
        if not self.seen.batch_sizes:
            self.look_for_lightning()
        return self.seen.after_backward(loss if isinstance(loss, Tensor) else loss[0])

    def host_read(self, original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_watching("other", "forward") or tensor.device.type != self.seen.device.type:
            return original(tensor, *args, **kwargs)
        started, result, update = time.perf_counter(), original(tensor, *args, **kwargs), self.timeline.current
        if not (self.timeline.gpu and is_in_grad_scaler()):
            update.host_read_seconds += time.perf_counter() - started
            update.host_reads += 1
            if 0 < len(self.timeline.updates) < NAMED_UPDATES:
                self.seen.lines["host-read"] = calling_line()
        return result

    def make_loader(self, original: Any, loader: DataLoader, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self.seen.loader_lines[loader] = calling_line()

    def iterate(self, original: Any, loader: DataLoader) -> Any:
        if not self.seen.is_script():
            return original(loader)
        self.seen.loader_lines.setdefault(loader, calling_line())
        return TimedBatches(self.timeline.timed("data", original)(loader), loader, self.seen)

    def make_optimizer(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self.seen.lines["optimizer"] = calling_line()

    def log(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(self.timeline.updates) < NAMED_UPDATES and self.timeline.stack[-1] == "other":
            self.seen.lines["log"] = calling_line()
        return self.as_phase("logging", "other", "trainer")(original, *args, **kwargs)

    def look_for_lightning(self) -> None:
        """Under a Trainer, what is not the user's training_step is Lightning's own work."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        loops = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_filename.endswith("fit_loop.py"))
        if trainer := getattr(next(loops, None), "trainer", None):
            self.timeline.stack[:] = ["trainer" if phase == "other" else phase for phase in self.timeline.stack]
            self.seen.lines["trainer"] = calling_line()
            self.wrap(trainer.strategy, "training_step", self.as_phase("other", "trainer"))
            self.wrap(trainer.lightning_module, "log", self.log)
            if trainer.progress_bar_callback:
                self.wrap(trainer.progress_bar_callback, "on_train_batch_end", self.as_phase("logging", "trainer"))

    def save(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        """Once training has begun, a half-trained model must not replace the user's real one."""
        if self.seen.training_since:
            self.seen.stop("was stopped at its first torch.save, which was not carried out")
        original(*args, **kwargs)

    def open(self, original: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_replacing = "w" in mode and "b" in mode and not isinstance(file, int) and os.path.isfile(file)
        if is_replacing and self.seen.training_since and self.seen.is_script() and os.path.getsize(file):
            self.seen.stop(f"was stopped before it could overwrite {file}")
        return original(file, mode, *args, **kwargs)


@contextmanager
def watching(seen: Observer) -> Iterator[None]:
    with Wrappers(seen) as w:
        w.wrap(nn.Module, "__call__", w.forward)
        w.wrap(torch.autograd, "backward", w.backward)  # which Tensor.backward calls
        for name in ("to", "cuda"):
            w.wrap(Tensor, name, w.as_phase("transfer", "other", "trainer"))
        for name in HOST_READS:
            w.wrap(Tensor, name, w.host_read)
        w.wrap(DataLoader, "__init__", w.make_loader)
        w.wrap(DataLoader, "__iter__", w.iterate)
        w.wrap(torch.optim.Optimizer, "__init__", w.make_optimizer)
        w.enter_context(register_optimizer_step_pre_hook(seen.before_step))
        w.enter_context(register_optimizer_step_post_hook(seen.after_step))
        w.wrap(torch, "save", w.save)
        for owner in (builtins, io):
            w.wrap(owner, "open", w.open)
        (sampler := threading.Thread(target=seen.sample_lines, args=(done := threading.Event(),), daemon=True)).start()
        w.callback(sampler.join)
        w.callback(done.set)
        yield
