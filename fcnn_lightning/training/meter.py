"""Where a run's time goes, and how fast it is. Trials that train together each count an equal share of the time."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ..hardware import memory_in_use, utilization
from ..runs.folder import Point

UTILIZATION_SECONDS = 1.0  # the driver averages over up to this long, so it says nothing of a shorter run


@dataclass
class Totals:
    """Over all sittings."""

    epoch_seconds: list[float] = field(default_factory=list)
    epoch_so_far: float = 0.0
    images: int = 0
    setup_seconds: float = 0.0  # before the first update
    settling_seconds: float = 0.0  # in a GPU's first steps, which load kernels and capture the graph
    settling_images: int = 0
    stacked: int = 1  # the most trials that shared the time
    machine: dict[str, Any] = field(default_factory=dict)  # of the last sitting that trained
    devices: list[str] = field(default_factory=list)  # of all that did
    members: dict[str, list[float]] = field(default_factory=dict)  # an ensemble's last accuracies, by stage


class Meter:
    def __init__(self, device: torch.device, trials: int) -> None:
        self.device, self.trials = device, trials
        self.flops = 0.0  # the net's work for one image
        self.machine: Callable[[], dict[str, Any]] = dict
        self.started = self.mark = time.perf_counter()
        self.began: float | None = None
        self.totals = Totals()
        self.earlier = 0.0  # the seconds of other sittings
        self.readings: Point = {}

    @property
    def seconds(self) -> float:
        """A sitting that only writes a missing result adds nothing."""
        return self.earlier + (time.perf_counter() - self.started) / self.trials * (self.began is not None)

    @property
    def since_lap(self) -> float:
        return time.perf_counter() - self.mark

    def state_dict(self) -> dict[str, Any]:
        self.where()
        return asdict(self.totals) | {"seconds": self.seconds}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.earlier = state["seconds"]
        self.totals = Totals(**{name: state[name] for name in vars(self.totals) if name in state})

    def begin(self) -> None:
        if self.began is None:
            self.mark = self.began = time.perf_counter()
            self.totals.setup_seconds += (self.mark - self.started) / self.trials
            self.totals.stacked = max(self.totals.stacked, self.trials)
            self.totals.devices = sorted({*self.totals.devices, self.device.type})

    def skip(self) -> None:
        """The time since the last lap was not spent on updates."""
        self.mark = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Only on a CPU does that hold up the updates. A GPU works through its queue meanwhile."""
        before = time.perf_counter()
        yield
        self.mark += (time.perf_counter() - before) * (self.device.type == "cpu")

    def lap(self, images: int, settling: bool) -> None:
        """Call when the device has finished these images."""
        elapsed, totals = self.since_lap / self.trials, self.totals
        self.skip()
        totals.epoch_so_far += elapsed
        totals.images += images
        if settling:
            totals.settling_seconds += elapsed
            totals.settling_images += images
        if images:
            self.readings = {"system/memory_mb": round(memory_in_use(self.device) / 1e6, 1)}
        if images and not settling:
            speed = images / elapsed
            self.readings |= {"speed/images_per_s": round(speed), "system/gflops": speed * self.flops / 1e9}
        if images and self.device.type == "cuda" and self.began and self.mark - self.began >= UTILIZATION_SECONDS:
            self.readings |= utilization(self.device)

    def end_epoch(self) -> None:
        self.totals.epoch_seconds.append(self.totals.epoch_so_far)
        self.totals.epoch_so_far = 0.0

    def where(self) -> dict[str, Any]:
        """The hardware that the times belong to."""
        if self.began is not None or not self.totals.machine:
            self.totals.machine = self.machine()
        mixed = {"fallback": "Some sittings ran on the CPU and some on a GPU, so the times are neither's."}
        return self.totals.machine | (mixed if len(self.totals.devices) > 1 else {})

    def figures(self) -> dict[str, Any]:
        t = self.totals
        images, seconds, setup = t.images, sum(t.epoch_seconds), t.setup_seconds
        if images > t.settling_images:
            images, seconds, setup = (
                images - t.settling_images,
                seconds - t.settling_seconds,
                setup + t.settling_seconds,
            )
        return {
            "epochs": len(t.epoch_seconds),
            "epoch_seconds": t.epoch_seconds,
            "train_seconds": self.seconds,
            "setup_seconds": setup,
            "update_seconds": seconds,
            "images_per_second": images / seconds,
            "stacked": t.stacked,
        }
