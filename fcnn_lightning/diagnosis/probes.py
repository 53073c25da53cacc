"""Trying the changes out, on copies, with the user's random state put back afterwards."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset
from torch.utils.flop_counter import FlopCounterMode

from ..errors import InputError
from ..model.own_net import make_own
from ..speed.reading import check_fit, read_once
from ..speed.resident import ResidentLoader
from .alarm import alarm
from .findings import findings_of
from .measurements import Measurements
from .observer import Observer, tensors_in
from .stand_in import Setup, StandIn, seconds_each

ROUNDS = 3
PROBE_LIMIT = 90
MAX_BATCH = 256  # twice that on a GPU. Larger ones are quicker still, but need more epochs for the same accuracy.
FLAT = 0.8  # a batch size is large enough at this share of the best rate


def stand_in_for(seen: Observer) -> StandIn:
    """Reading from an iterable data set could use it up, and a custom batch sampler cannot be resized."""
    loader = seen.loader
    can_copy = loader is not None and loader.batch_size and not isinstance(loader.dataset, IterableDataset)
    return StandIn(seen, loader if can_copy else None)


def as_it_is(loop: StandIn, m: Measurements) -> Setup:
    workers = None if loop.loader is None else m.workers
    return Setup(m.batch_size, workers, loop.seen.autocast, reads=m.host_reads >= 0.5)


def besides(loop: StandIn, m: Measurements, size: int) -> float:
    """The seconds of an update that the stand-in leaves out, as the script took them."""
    fixed = m.share("trainer", "logging", "other") - m.host_read_seconds / m.update_seconds * (m.device != "cpu")
    fixed = max(0.0, fixed) + m.share("forward", "backward", "optimizer") * (not loop.seen.calls)
    loading = m.share("data", "transfer") * (loop.loader is None)
    if m.workers is None and m.share("other") > 0.5:  # without a loader, the rest may be making every image
        fixed, loading = fixed - m.share("other"), loading + m.share("other")
    return m.update_seconds * m.batch_size / m.images_per_update * (fixed + loading * size / m.batch_size)


def probe_model(loop: StandIn, m: Measurements) -> None:
    if not loop.seen.calls:
        return
    now, device = as_it_is(loop, m), loop.seen.device
    with FlopCounterMode(display=False) as counter:
        loop.update(now)()
    m.flops_per_image = counter.get_total_flops() / m.batch_size
    # The model's rates, held back by the rest of the loop and by what the loader can deliver.
    most, item_seconds = max(MAX_BATCH * (1 + (device.type == "cuda")), 2 * m.batch_size), 0.0
    if loop.loader is not None:
        most = min(most, len(loop.loader.dataset))
        item_seconds = seconds_each(lambda: loop.loader.dataset[0], torch.device("cpu"), 0.1) / max(
            1, min(now.workers or 0, m.cores - 1)
        )
    rates: dict[int, float] = {}
    for size in [m.batch_size, *(size for size in (8, *(2**n for n in range(5, 13))) if m.batch_size < size <= most)]:
        try:
            seconds = seconds_each(loop.update(replace(now, batch_size=size, reads=False)), device)
        except torch.OutOfMemoryError:
            break
        m.model_rates[size], rates[size] = (
            size / seconds,
            size / (seconds + besides(loop, m, size) + size * item_seconds),
        )
        if seconds > 0.5 or (len(rates) > 2 and rates[size] < 1.15 * list(rates.values())[-3]):
            break
    if (best := next(size for size, rate in rates.items() if rate >= FLAT * max(rates.values()))) > m.batch_size:
        m.best_batch = best


def probe_loader(loop: StandIn, m: Measurements) -> None:
    if loop.loader is None:
        return
    now, device = as_it_is(loop, m), loop.seen.device
    try:
        check_fit(loop.loader, device)
        item_seconds = seconds_each(lambda: loop.loader.dataset[0], torch.device("cpu"), 0.1)
        count = min(len(loop.loader.dataset), 8192, max(2, int(1 / item_seconds)))
        loop.kept = ResidentLoader(loop.loader, read_once(loop.loader, count, device))
        m.resident_rate = m.batch_size / loop.seconds(replace(now, workers=None), with_model=False)
    except InputError as error:
        m.not_resident = str(error)
        counts = sorted({0, max(1, min(8, m.cores - 1)), min(8, m.cores), now.workers or 0})
        m.loader_rates = {n: m.batch_size / loop.seconds(replace(now, workers=n)) for n in counts}
        m.best_workers = max(m.loader_rates, key=m.loader_rates.__getitem__)


def changes_to_try(loop: StandIn, m: Measurements) -> dict[str, dict[str, Any]]:
    """By the id of the finding that advises each."""
    changes: dict[str, dict[str, Any]] = {"small-batch": {"batch_size": m.best_batch}} if m.best_batch else {}
    if loop.kept or m.best_workers not in (None, m.workers):
        changes["data-bound"] = {"workers": None if loop.kept else m.best_workers}
    if not loop.seen.calls:
        return changes
    groups = [group for optimizer in loop.seen.optimizers for group in optimizer.param_groups]
    if m.optimizer in ("SGD", "Adam", "AdamW") and not any(group.get("fused") for group in groups):
        changes["fused"] = {"fused": True}
    if m.dtype == "bfloat16" and not m.native_bf16:
        changes["precision"] = {"dtype": None}
    elif m.dtype == "float32" and m.tensor_cores and not m.tf32:
        changes["precision"] = {"dtype": torch.bfloat16}
    if m.host_reads >= 0.5 and m.device != "cpu":
        changes["host-sync"] = {"reads": False}
    return changes


def probe_gains(loop: StandIn, m: Measurements) -> None:
    """Each change is timed in turn with the loop as it is, so that a slow minute of the machine falls on both."""
    now, changes = as_it_is(loop, m), changes_to_try(loop, m)
    logging = m.phases.get("logging", 0) * m.batch_size / m.images_per_update

    def measure(setups: dict[str, Setup], saved: float = 0) -> dict[str, float]:
        rounds = []
        for _ in range(ROUNDS if setups else 0):
            before = m.batch_size / (loop.seconds(now) + besides(loop, m, m.batch_size))
            seconds = {name: loop.seconds(s) + besides(loop, m, s.batch_size) - saved for name, s in setups.items()}
            rounds.append({name: s.batch_size / seconds[name] / before for name, s in setups.items()})
        return {name: median(gains[name] for gains in rounds) for name in setups}

    m.gains = measure({name: replace(now, **change) for name, change in changes.items()})
    m.best_batch_rate = m.gains["small-batch"] * m.rate if m.best_batch else None
    m.other_precision_rate = m.gains["precision"] * m.rate if "precision" in m.gains else None
    advised = [finding.id for finding in findings_of(m) if finding.speedup]
    together = replace(now, **{key: value for name in advised for key, value in changes.get(name, {}).items()})
    if len(advised) > 1:
        m.gains |= measure({"all": together}, saved=logging * ("trainer" in advised))


def probe_net(loop: StandIn, m: Measurements) -> None:
    """Whether the script's model takes FashionMNIST's images, flat or not, and gives its ten logits."""
    inputs = [tensors_in([call.args, call.kwargs]) for call in loop.seen.calls]
    if len(inputs) == len(inputs[0] if inputs else ()) == 1 and inputs[0][0][0].numel() == 784:
        net = deepcopy(loop.seen.calls[0].module)
        for text, wrapped in (("model", net), ("nn.Sequential(nn.Flatten(), model)", nn.Sequential(nn.Flatten(), net))):
            with suppress(InputError):
                make_own(wrapped, (28, 28), 10)
                m.suited_net = m.suited_net or text


def probe_matmul(loop: StandIn, m: Measurements) -> None:
    seen = loop.seen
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
    probes = {"matrix products": probe_matmul, "batch sizes": probe_model, "loader": probe_loader}
    probes |= {"the changes' gains": probe_gains, "the net": probe_net}
    loop = stand_in_for(seen)
    with keeping_random_state(seen.device), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, probe in probes.items():
            try:
                with alarm(PROBE_LIMIT, give_up):
                    probe(loop, m)
            except Exception as error:  # any model may refuse to be copied or resized; the other figures still stand
                m.skipped.append(f"{name}: {type(error).__name__}: {str(error)[:120]}")
