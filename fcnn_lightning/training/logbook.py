"""One run's curves as they are made, and the Lightning logger that adds what modules and callbacks log."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch.loggers import Logger

from ..runs.curves import COLUMNS, CurveFiles
from ..runs.folder import DIVERGED, Point
from ..storage import write_atomically
from .home import Home

# The recorder writes these itself, as exact counts.
RECORDED = ("epoch", "val/acc", "val/loss", "test/acc", "test/loss")


class Logbook:
    def __init__(self, home: Home, writes: bool) -> None:
        self.home, self.writes, self.lr = home, writes, home.settings["model.lr"]
        self.failure: str | None = None
        self.files: CurveFiles | None = None
        self.points: list[Point] = []
        self.window: list[list[float]] = []  # loss, accuracy and image count of each batch since the last point

    def state_dict(self) -> dict[str, Any]:
        return {"points": self.points, "window": self.window}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.points, self.window = state["points"], state["window"]

    def write(self) -> None:
        if self.writes:
            self.files = self.files or CurveFiles(self.home.folder, self.points, self.home.settings.shown())
            self.files.update(self.points)

    def fail(self, message: str) -> None:
        if not self.failure and self.writes:
            self.write()
            write_atomically(self.home.folder / DIVERGED, f"{message}\n")
        self.failure = self.failure or message

    def add(self, step: int, epoch: int, values: Point) -> None:
        if not self.failure:
            self.points.append({"step": step, "epoch": epoch, "time": round(time.time(), 3), **values})

    def close_window(self) -> Point:
        window, self.window = self.window, []
        images = sum(row[2] for row in window)
        loss, accuracy = (sum(row[n] * row[2] for row in window) / images for n in (0, 1))
        return {"train/loss": loss, "train/acc": accuracy, "train/images": images}

    def epoch_loss(self, epoch: int) -> float:
        points = [point for point in self.points if point["epoch"] == epoch and "train/images" in point]
        images = sum(point["train/images"] for point in points)
        return sum(point["train/loss"] * point["train/images"] for point in points) / images if images else math.nan

    def validated(self, step: int) -> float | None:
        """The accuracy on all validation rows after this update, if it was measured."""
        whole = (p for p in reversed(self.points) if "val/acc" in p and "val/part" not in p)
        return next((point["val/acc"] for point in whole if point["step"] == step), None)


class FolderLogger(Logger):
    """Its empty name and version keep a ModelCheckpoint's files in the run folder."""

    name = version = ""

    def __init__(self, take: Callable[[Point], None]) -> None:
        super().__init__()
        self.take = take

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        others = {name: value for name, value in metrics.items() if name not in RECORDED}
        if others:
            self.take({f"logged/{name}" if name in COLUMNS else name: float(value) for name, value in others.items()})

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml, and in the events file's opening."""
