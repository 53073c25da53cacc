"""Watching a training loop from outside, through torch's public hooks for modules, optimizers and tensor calls."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from .lines import calling_line, is_in_grad_scaler
from .timeline import Timeline

BACKWARD = {Tensor.backward, torch.autograd.backward}
TRANSFER = {Tensor.to, Tensor.cuda}
HOST_READS = {
    getattr(Tensor, name)
    for name in ("item", "cpu", "tolist", "__float__", "__int__", "__bool__", "__repr__", "__format__")
}
MAX_ACCUMULATION = 64  # after this many backward passes without torch.optim, each one counts as an update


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


class Observer(TorchFunctionMode):
    def __init__(self, max_updates: int, max_seconds: float) -> None:
        super().__init__()
        self.max_updates, self.max_seconds = max_updates, max_seconds
        self.timeline = Timeline()
        self.owner = os.getpid(), threading.get_ident()
        self.training_since: float | None = None
        self.stopped: str | None = None
        self.outermost: nn.Module | None = None
        self.calls: list[Call] = []  # those that led to the last backward pass
        self.new_calls: list[Call] = []
        self.backward_passes = 0
        self.optimizers: list[torch.optim.Optimizer] = []
        self.loader: DataLoader | None = None
        self.last_loader: DataLoader | None = None
        self.loader_lines: WeakKeyDictionary[DataLoader, str | None] = WeakKeyDictionary()
        self.lines: dict[str, str | None] = {}
        self.device = self.input_device = torch.device("cpu")
        self.autocast: torch.dtype | None = None
        self.evaluating = False

    def is_script(self) -> bool:
        """False in loader workers, which inherit the hooks, and in other threads."""
        return (os.getpid(), threading.get_ident()) == self.owner

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason
        raise Stop

    def before_forward(self, module: nn.Module, args: Any) -> None:
        if self.outermost is not None or self.timeline.stack[-1] != "other" or not self.is_script():
            return
        if self.stopped:  # a bare `except:` has swallowed the first one
            raise Stop
        if (parameter := next(module.parameters(), None)) is None:  # a loss, a metric or a transform
            return
        self.outermost, self.device = module, parameter.device
        self.input_device = next((tensor.device for tensor in tensors_in(args)), self.device)
        self.evaluating = not torch.is_grad_enabled() or not module.training
        self.timeline.gpu = self.device if self.device.type == "cuda" else None
        self.timeline.enter("forward")

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if module is not self.outermost or not self.is_script():
            return
        self.outermost = None
        self.timeline.leave()
        self.timeline.current.evaluated |= not torch.is_grad_enabled()
        self.new_calls = [*self.new_calls[-15:], Call(module, args, kwargs, torch.is_grad_enabled())]
        if not self.backward_passes:
            self.lines["forward"] = calling_line()
            kind = self.device.type
            self.autocast = (
                torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
            )

    def before_batch(self, loader: DataLoader) -> None:
        self.last_loader = loader
        if self.new_calls:  # the last batch had no backward pass, so it was an evaluation
            self.timeline.current.evaluated, self.new_calls = True, []

    def after_backward(self) -> None:
        self.training_since = self.training_since or time.monotonic()
        self.backward_passes += 1
        # Without gradients, a model that is also trained was being evaluated; any other is a frozen part or a teacher.
        trained = [call.module for call in self.new_calls if call.with_grad]
        calls = [call for call in self.new_calls if call.with_grad or call.module not in trained]
        self.calls, self.new_calls = calls or self.calls, []
        self.loader, self.last_loader = self.loader if self.last_loader is None else self.last_loader, None
        self.timeline.current.images += self.batch_size
        by_hand = self.backward_passes > MAX_ACCUMULATION or time.monotonic() - self.training_since > self.max_seconds
        if by_hand and not self.optimizers:
            self.end_update()

    @property
    def batch_size(self) -> int:
        inputs = tensors_in([self.calls[0].args, self.calls[0].kwargs]) if self.calls else []
        if not inputs:
            return getattr(self.loader, "batch_size", None) or 1
        return len(inputs[0]) if inputs[0].ndim > 1 else 1

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if not self.is_script():
            return None
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            self.lines.setdefault("optimizer", calling_line())
        self.timeline.enter("optimizer")
        if closure := kwargs.get("closure"):  # Lightning runs forward and backward inside the step
            return args, kwargs | {"closure": self.timeline.phase("other")(closure)}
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_watched = func in BACKWARD or func in TRANSFER or func in HOST_READS
        if not is_watched or self.timeline.stack[-1] not in ("other", "forward") or not self.is_script():
            return func(*args, **kwargs)
        if func in HOST_READS:
            started, result = time.perf_counter(), func(*args, **kwargs)
            if args[0].device.type == self.device.type and not is_in_grad_scaler():
                self.timeline.current.host_read_seconds += time.perf_counter() - started
                self.timeline.current.host_reads[calling_line()] += 1
            return result
        if func in TRANSFER and self.outermost is not None:
            return func(*args, **kwargs)
        with self.timeline.phase("backward" if func in BACKWARD else "transfer"):
            result = func(*args, **kwargs)
        if func in BACKWARD:
            self.after_backward()
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self.before_forward))
            stack.callback(remove_forward_hook, register_module_forward_hook(self.after_forward, with_kwargs=True))
            stack.enter_context(register_optimizer_step_pre_hook(self.before_step))
            stack.enter_context(register_optimizer_step_post_hook(self.after_step))
            stack.enter_context(self)
            yield


def remove_forward_hook(handle: Any) -> None:
    """torch's handle forgets its note that the hook takes keywords, which leaves torch thinking that one is set."""
    handle.remove()
    getattr(nn.modules.module, "_global_forward_hooks_with_kwargs", {}).pop(handle.id, None)
