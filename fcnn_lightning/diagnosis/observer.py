"""Watching a training loop from outside. The wrappers call this a dozen times an update, so it must stay light."""

import os
import sys
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .lines import calling_line, first_users_line
from .timeline import Timeline

MAX_ACCUMULATION = 64  # after this many backward passes without torch.optim, each one counts as an update
SAMPLE_SECONDS = 0.01


class Stop(BaseException):
    """Ends the script. Not an Exception, so that the script's own handlers let it through."""


@dataclass
class Call:
    """A forward pass of a model that no other model called."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    with_grad: bool


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


class Observer:
    def __init__(self, max_updates: int, max_seconds: float) -> None:
        self.max_updates, self.max_seconds = max_updates, max_seconds
        self.timeline = Timeline()
        self.owner = os.getpid(), threading.get_ident()
        self.training_since: float | None = None
        self.stopped: str | None = None
        self.calls: list[Call] = []  # those that led to a backward pass of a whole batch
        self.new_calls: list[Call] = []
        self.batch: Any = None  # the last that a loader gave, until its backward pass
        self.batch_sizes = Counter[int]()
        self.optimizers: list[torch.optim.Optimizer] = []
        self.loader: DataLoader | None = None
        self.last_loader: DataLoader | None = None
        self.loader_lines: WeakKeyDictionary[DataLoader, str | None] = WeakKeyDictionary()
        self.weights: WeakKeyDictionary[nn.Module, Tensor | None] = WeakKeyDictionary()
        self.lines: dict[str, str | None] = {}
        self.busy_lines = Counter[str | None]()  # where the script was found while it did something else
        self.device = self.input_device = torch.device("cpu")
        self.autocast: torch.dtype | None = None
        self.evaluating = False

    def is_script(self) -> bool:
        """False in loader workers, which inherit the wrappers, in other threads, and while a graph is captured."""
        is_capturing = self.timeline.gpu and os.getpid() == self.owner[0] and torch.cuda.is_current_stream_capturing()
        return (os.getpid(), threading.get_ident()) == self.owner and not is_capturing

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason
        raise Stop

    def use(self, device: torch.device) -> None:
        self.device, self.timeline.gpu = device, device if device.type == "cuda" else None

    def before_forward(self, module: nn.Module, args: Any) -> bool:
        """Whether this is a model, and not a loss, a metric or a transform."""
        if self.stopped:  # a bare `except:` has swallowed the first one
            raise Stop
        if module not in self.weights:
            self.weights[module] = next(module.parameters(), None)
        if (weight := self.weights[module]) is None:
            return False
        self.use(weight.device)
        self.input_device = next((tensor.device for tensor in tensors_in(args)), self.device)
        self.evaluating = not torch.is_grad_enabled() or not module.training
        return True

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.new_calls = [*self.new_calls[-15:], Call(module, args, kwargs, torch.is_grad_enabled())]
        if not self.batch_sizes:
            self.lines["forward"], kind = calling_line(), self.device.type
            self.autocast = (
                torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
            )

    def before_batch(self, loader: DataLoader) -> None:
        if self.new_calls or (self.batch is not None and loader is not self.loader):
            # The last batch had no backward pass, so it was an evaluation.
            self.timeline.current.evaluated, self.new_calls = True, []
        self.last_loader = loader

    def after_backward(self, loss: Tensor) -> None:
        self.training_since = self.training_since or time.monotonic()
        # Without gradients, a model that is also trained was being evaluated; any other is a frozen part or a teacher.
        trained = [call.module for call in self.new_calls if call.with_grad]
        calls = [call for call in self.new_calls if call.with_grad or call.module not in trained]
        self.timeline.current.evaluated |= len(calls) < len(self.new_calls)
        inputs = tensors_in([calls[0].args, calls[0].kwargs] if calls else self.batch)
        size = len(inputs[0]) if inputs and inputs[0].ndim > 1 else 1 if inputs else self.batch_size or 1
        self.batch_sizes[size] += 1
        if calls and size == self.batch_size:
            self.calls = calls
        if not self.calls:
            self.use(loss.device)
        self.loader = self.loader if self.last_loader is None else self.last_loader
        self.new_calls, self.batch, self.last_loader = [], None, None
        self.timeline.current.images += size
        if not self.optimizers:
            is_late = time.monotonic() - self.training_since > self.max_seconds
            if self.batch_sizes.total() > MAX_ACCUMULATION or is_late:
                self.end_update()

    @property
    def batch_size(self) -> int:
        """The usual one: an epoch's last batch is smaller."""
        return max(self.batch_sizes, key=lambda size: (self.batch_sizes[size], size), default=0)

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if not self.is_script():
            return None
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        outer = self.timeline.stack[-1]
        self.timeline.enter("optimizer")
        if closure := kwargs.get("closure"):  # Lightning runs forward and backward inside the step
            return args, kwargs | {"closure": self.timeline.timed(outer, closure)}
        return None

    def after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if self.is_script():
            self.timeline.leave()
            if self.timeline.current.images:
                self.end_update()

    def end_update(self) -> None:
        self.timeline.end_update()
        count, seconds = len(self.timeline.updates), time.monotonic() - (self.training_since or 0)
        if count >= self.max_updates or (count > 1 and seconds > self.max_seconds):
            self.stop(f"was stopped after {count} updates")

    def sample_lines(self, done: threading.Event) -> None:
        """For a thread of its own."""
        while not done.wait(SAMPLE_SECONDS):
            if self.timeline.updates and self.timeline.stack[-1] == "other":
                self.busy_lines[first_users_line(traceback.walk_stack(sys._current_frames()[self.owner[1]]))] += 1
