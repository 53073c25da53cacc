"""Trying the changes out, on copies, with the user's random state put back afterwards."""

import copy
import itertools
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.flop_counter import FlopCounterMode

from ..data.loader import usable_cores
from ..hardware import synchronize
from .alarm import alarm
from .findings import DATA_MINOR
from .measurements import Measurements
from .observer import Observer, tensors_in

SECONDS = 0.4  # for each figure
PROBE_LIMIT = 30
MAX_BATCH = 4096
FLAT = 0.8  # a batch size is large enough at this share of the best rate


def seconds_each(work: Callable[[], object], device: torch.device, seconds: float = SECONDS, least: int = 2) -> float:
    started = time.perf_counter()
    work()
    synchronize(device)
    if (first := time.perf_counter() - started) > 3:
        return first
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < (seconds if count >= least else 3):
        work()
        count += 1
        if count & (count - 1) == 0:  # now and then, so that a GPU's queue stays short
            synchronize(device)
    synchronize(device)
    return (time.perf_counter() - started) / count


class ModelCopy:
    """Repeats the script's forward passes, a backward pass and its optimizer's step, at any batch size."""

    def __init__(self, seen: Observer) -> None:
        self.modules, self.optimizers = copy.deepcopy(([call.module for call in seen.calls], seen.optimizers))
        self.inputs = [(call.args, call.kwargs) for call in seen.calls]
        self.with_grad = [call.with_grad for call in seen.calls]
        self.batch_size, self.device = seen.batch_size, seen.device
        for module in self.modules:
            module.to(self.device)  # Lightning moves a model to the CPU when it stops
        for optimizer in self.optimizers:
            optimizer.load_state_dict(optimizer.state_dict())  # which brings its state to the weights' device
            for group in optimizer.param_groups:
                group["lr"] = 0.0  # the stand-in loss must not drive the copy into overflow

    def resized(self, value: Any, size: int) -> Any:
        if isinstance(value, dict):
            return {key: self.resized(item, size) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return tuple(self.resized(item, size) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        rows = value.detach()
        rows = rows[None] if rows.ndim == 1 and self.batch_size == 1 and len(rows) > 1 else rows
        if rows.ndim and len(rows) == self.batch_size:
            rows = rows[torch.arange(size) % self.batch_size]
        return rows.clone().requires_grad_(value.requires_grad)

    def update(self, size: int, dtype: torch.dtype | None) -> Callable[[], None]:
        inputs = self.resized(self.inputs, size)

        def work() -> None:
            outputs = []
            for module, with_grad, (args, kwargs) in zip(self.modules, self.with_grad, inputs):
                with (
                    torch.autocast(self.device.type, dtype, enabled=dtype is not None),
                    torch.set_grad_enabled(with_grad),
                ):
                    outputs.append(module(*args, **kwargs))
            torch.stack(
                [out.float().square().mean() for out in tensors_in(outputs) if out.requires_grad]
            ).sum().backward()
            for optimizer in self.optimizers:
                optimizer.step()
            for module in self.modules:
                module.zero_grad()

        return work


def is_indexable(loader: DataLoader | None) -> bool:
    """Reading from an iterable data set could use it up, and a custom sampler cannot be resized."""
    return loader is not None and loader.batch_size is not None and not isinstance(loader.dataset, IterableDataset)


def rows_in(loader: DataLoader) -> int:
    assert isinstance(loader.dataset, Sized)
    return len(loader.dataset)


def endless_batches(like: DataLoader, size: int, workers: int) -> Iterator[Any]:
    sampler = torch.utils.data.RandomSampler(range(rows_in(like)), replacement=True, num_samples=2**40)
    options: dict[str, Any] = {name: getattr(like, name) for name in ("collate_fn", "pin_memory", "worker_init_fn")}
    return iter(DataLoader(like.dataset, size, sampler=sampler, num_workers=workers, **options))


def loop_rate(
    like: DataLoader, size: int, workers: int, device: torch.device, update: Callable[[], None] | None
) -> float:
    batches = endless_batches(like, size, workers)

    def work() -> None:
        for _ in range(max(workers, 1)):  # workers deliver in bursts, so time whole rounds of them
            for tensor in tensors_in(next(batches)):
                tensor.to(device)
            if update:
                update()

    return size * max(workers, 1) / seconds_each(work, device, 2.5 * SECONDS, least=4)


def fed_rates(loader: DataLoader, m: Measurements, device: torch.device) -> dict[int, float]:
    """The model's rates, held back by what the loader can deliver."""
    item_seconds = seconds_each(lambda: loader.dataset[0], torch.device("cpu"), SECONDS / 10)
    size = max(m.batch_size, min(256, int(0.2 / item_seconds)))  # large, yet loaded in a moment
    supply = loop_rate(loader, size, loader.num_workers, device, None)
    if loader.num_workers:
        return {size: min(rate, supply) for size, rate in m.model_rates.items()}
    return {size: 1 / (1 / rate + 1 / supply) for size, rate in m.model_rates.items()}


def probe_batch_sizes(seen: Observer, m: Measurements) -> None:
    model, loader = ModelCopy(seen), seen.loader if is_indexable(seen.loader) else None
    with FlopCounterMode(display=False) as counter:
        model.update(m.batch_size, seen.autocast)()
    m.flops_per_image = counter.get_total_flops() / m.batch_size
    most = min(MAX_BATCH, rows_in(loader) if loader else MAX_BATCH)
    for size in [
        m.batch_size,
        *(size for size in (8, 32, *(2**n for n in range(6, 13))) if m.batch_size < size <= most),
    ]:
        try:
            seconds = seconds_each(model.update(size, seen.autocast), seen.device)
        except torch.OutOfMemoryError:
            break
        m.model_rates[size] = size / seconds
        rates = list(m.model_rates.values())
        if seconds > 0.5 or (len(rates) > 2 and rates[-1] < 1.15 * rates[-3]):
            break
    rates_fed = fed_rates(loader, m, seen.device) if loader else m.model_rates
    best = next(size for size, rate in rates_fed.items() if rate >= FLAT * max(rates_fed.values()))
    if best > m.batch_size:
        if loader:
            rate = loop_rate(loader, best, loader.num_workers, seen.device, model.update(best, seen.autocast))
        else:
            rate = 1 / (1 / m.model_rates[best] + m.share("data", "transfer") / m.rate)
        m.best_batch, m.best_batch_rate = best, rate
    if m.dtype == "bfloat16" or (m.dtype == "float32" and m.native_bf16 and seen.device.type == "cuda"):
        other = None if m.dtype == "bfloat16" else torch.bfloat16
        m.other_precision_rate = m.batch_size / seconds_each(model.update(m.batch_size, other), seen.device)


def probe_loader(seen: Observer, m: Measurements) -> None:
    loader = seen.loader
    if loader is None or not loader.batch_size or not is_indexable(loader) or m.share("data") < DATA_MINOR:
        return
    for workers in sorted({0, min(2, usable_cores()), min(8, usable_cores()), loader.num_workers}):
        m.loader_rates[workers] = loop_rate(loader, loader.batch_size, workers, seen.device, None)
    batch = tensors_in(next(endless_batches(loader, loader.batch_size, 0)))
    row_bytes = sum(tensor.nbytes for tensor in batch) / loader.batch_size
    if batch and row_bytes * rows_in(loader) < (m.memory_total - m.memory_used) / 2:
        rows = max(1, min(rows_in(loader), int(2**27 / row_bytes)))
        resident = [tensor.to(seen.device)[torch.arange(rows) % len(tensor)] for tensor in batch if tensor.ndim]
        picks = itertools.cycle(torch.randint(rows, (64, loader.batch_size), device=seen.device))
        m.resident_rate = loader.batch_size / seconds_each(lambda: [t[next(picks)] for t in resident], seen.device)


def probe_matmul(seen: Observer, m: Measurements) -> None:
    side = 4096 if seen.device.type == "cuda" else 1024
    dtype = getattr(torch, m.dtype) if seen.device.type == "cuda" or m.native_bf16 else torch.float32
    matrix = torch.randn(side, side, device=seen.device, dtype=dtype)
    m.matmul_flops = 2 * side**3 / seconds_each(lambda: matrix @ matrix, seen.device)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def give_up() -> None:
    raise RuntimeError(f"it took more than {PROBE_LIMIT} seconds")


def run_probes(seen: Observer, m: Measurements) -> None:
    probes = {"matrix products": probe_matmul, "batch sizes": probe_batch_sizes, "loader": probe_loader}
    with keeping_random_state(seen.device), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, probe in probes.items():
            try:
                with alarm(PROBE_LIMIT, give_up):
                    probe(seen, m)
            except Exception as error:  # any model may refuse to be copied or resized; the other figures still stand
                m.skipped.append(f"{name}: {type(error).__name__}: {str(error)[:120]}")
