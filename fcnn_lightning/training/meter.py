"""Where a run's time goes, and how fast it is."""

import time
from collections.abc import Mapping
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


class Meter:
    def __init__(self, device: torch.device, flops: float) -> None:
        """`flops` is the net's work for one image."""
        self.device, self.flops = device, flops
        self.started = self.mark = self.asked = time.perf_counter()
        self.totals = Totals()
        self.earlier = 0.0  # the seconds of other sittings
        self.readings: Point = {}

    @property
    def seconds(self) -> float:
        return self.earlier + time.perf_counter() - self.started

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.totals) | {"seconds": self.seconds}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.earlier = state["seconds"]
        self.totals = Totals(**{name: state[name] for name in vars(self.totals) if name in state})

    def begin(self) -> None:
        self.mark = self.asked = time.perf_counter()
        self.totals.setup_seconds += self.mark - self.started

    def skip(self) -> None:
        """The time since the last lap was not spent on updates."""
        self.mark = time.perf_counter()

    def lap(self, images: int, settling: bool) -> None:
        """Call when the device has finished these images."""
        elapsed, totals = time.perf_counter() - self.mark, self.totals
        self.mark += elapsed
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
        if images and self.device.type == "cuda" and self.mark - self.asked >= UTILIZATION_SECONDS:
            self.readings |= utilization(self.device)

    def end_epoch(self) -> None:
        self.totals.epoch_seconds.append(self.totals.epoch_so_far)
        self.totals.epoch_so_far = 0.0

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
        }
