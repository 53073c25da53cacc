"""A run folder, opened for reading. What is slow to import is imported by the method that needs it."""

import csv
import html
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

from ..console import counted
from ..data.sources import SAMPLE_WARNING
from ..errors import InputError
from ..yaml_files import flatten, read_yaml
from .folder import CHECKPOINT, CONFIG, MANIFEST, METRICS, RESULT, read_record
from .prediction import Prediction, predictions
from .trained import Trained

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .evaluation import Evaluation

RESULT_KEYS = ("dataset", "device", "precision", "execution", "epochs", "updates", "train_seconds", "test_accuracy")


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        folder = Path(path).expanduser()
        folder = folder.parent if folder.name == CHECKPOINT else folder
        if not (folder / MANIFEST).is_file():
            problem = f"is not a run folder: it has no {MANIFEST}" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {problem}")
        read_record(folder / MANIFEST)
        return cls(folder)

    @property
    def finished(self) -> bool:
        return (self.path / RESULT).exists()

    @property
    def result(self) -> dict[str, Any]:
        """result.json."""
        if not self.finished:
            raise InputError(f"{self.path} is not finished, so it has no result. Run it again to resume it.")
        return read_record(self.path / RESULT, *RESULT_KEYS)

    @property
    def config(self) -> dict[str, Any]:
        """config.yaml, with dotted keys."""
        return flatten(read_yaml(self.path / CONFIG))

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of metrics.csv, without their empty cells."""
        try:
            with (self.path / METRICS).open(newline="") as file:
                return [{tag: float(cell) for tag, cell in row.items() if cell} for row in csv.DictReader(file)]
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{self.path / METRICS} cannot be read: {error}") from error

    @cached_property
    def _trained(self) -> Trained:
        return Trained.load(self.path / CHECKPOINT)

    @property
    def model(self) -> Any:
        """An nn.Module on the CPU, from raw 0-255 pixels (batch, height, width) to logits."""
        return self._trained.model

    @property
    def class_names(self) -> list[str]:
        return self._trained.class_names

    def evaluate(self, data: str | Path | None = None) -> "Evaluation":
        """Score the run's own test set, or other labelled data."""
        from .evaluation import score, test_rows

        return score(self._trained, *test_rows(self._trained, self.config, data))

    def predict(
        self, inputs: str | Path | Iterable[str | Path], top_k: int = 1, invert: bool | None = None
    ) -> list[Prediction]:
        """Classify pictures, folders or data files. `invert` overrides the detection of a light ground."""
        paths = [inputs] if isinstance(inputs, str | Path) else inputs
        return list(predictions(self._trained, paths, top_k, invert))

    def export(self, output: str | Path, format: str | None = None) -> Path:
        """Write the model as one file, `onnx` or `pt2`; by default as the file's ending says."""
        from .exporting import write_model

        return write_model(self._trained, Path(output).expanduser(), format)

    def report(self, output: str | Path | None = None) -> Path:
        """Write the HTML page, and its figures beside it."""
        from .run_page import write_page

        return write_page(self, Path(output or self.path / "report.html").expanduser())

    def plot(self) -> "Figure":
        """The curves. As a notebook cell's value, the figure shows inline."""
        from .figures import curves

        return curves(self.metrics)

    def summary(self) -> str:
        if not self.finished:
            return f"{self.path} is not finished. The same command again resumes it."
        result = self.result
        validation = "" if result["val_accuracy"] is None else f", validation {result['val_accuracy']:.2%}"
        lines = [
            f"accuracy   test {result['test_accuracy']:.2%} of {result['test_count']:,} images{validation}",
            f"time       {result['train_seconds']:.1f} seconds for {counted(result['epochs'], 'epoch')}, "
            f"{result['updates']:,} updates",
            f"speed      {result['images_per_second']:,.0f} images/s on {result['device']}, "
            f"{result['precision']}, {result['execution']}",
            f"memory     {result['peak_memory_bytes'] / 1e6:,.0f} MB at the peak",
            f"run        {self.path}",
            f"curves     tensorboard --logdir {quote(str(self.path))}",
            result["fallback"],
            result["dataset"] == "sample" and SAMPLE_WARNING,
        ]
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        return f"Run.open({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.summary())}</pre>"
