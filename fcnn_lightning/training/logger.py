"""The Lightning logger that adds what modules and callbacks log to a run's own curves."""

import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from lightning.pytorch.loggers import Logger

from ..runs.curves import COLUMNS
from ..runs.folder import Point
from .history import MetricHistory

# The recorder writes these itself, as exact counts.
RECORDED = ("epoch", "val/acc", "val/loss", "test/acc", "test/loss")


class FolderLogger(Logger):
    """Its empty name and version keep a ModelCheckpoint's files in the run folder."""

    name = version = ""

    def __init__(self, history: MetricHistory, note: Callable[[Point], None], root: str | None = None) -> None:
        """`root` is the user's `trainer.default_root_dir`, if any."""
        super().__init__()
        self.folder, self.note = history.run_folder.path, note
        self.root = root or self.folder
        self.experiment = Experiment(history)

    @property
    def save_dir(self) -> str:
        """Which is also `trainer.log_dir`."""
        return str(self.root)

    @property
    def log_dir(self) -> str:
        return str(self.folder)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        others = {name: value for name, value in metrics.items() if name not in RECORDED}
        if others:
            self.note({f"logged/{name}" if name in COLUMNS else name: float(value) for name, value in others.items()})

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml, and in the events file's opening."""


class Experiment:
    """TensorBoard's SummaryWriter, writing to the run's one events file.

    It is made on first use, since importing it pulls in TensorFlow wherever that is installed, as on Colab.
    """

    def __init__(self, history: MetricHistory) -> None:
        self.history = history

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "history":
            raise AttributeError(name)
        return getattr(self.writer, name)

    @cached_property
    def writer(self) -> Any:
        from torch.utils.tensorboard import FileWriter, SummaryWriter

        history = self.history

        class ToHistory(FileWriter):
            def __init__(self) -> None:
                """No file and no thread of its own."""

            def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
                event.wall_time, event.step = walltime or time.time(), int(step or 0)
                history.events.append(event)

            def get_logdir(self) -> str:
                return str(history.run_folder.path)

            def flush(self) -> None:
                """The recorder writes about twice a second."""

            close = flush

        class Writer(SummaryWriter):
            def _get_file_writer(self) -> FileWriter:
                vars(self)["all_writers"] = self.all_writers or {}  # where add_scalars keeps those of its subfolders
                return ToHistory()

        return Writer(history.run_folder.path)
