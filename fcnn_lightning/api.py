"""`train`, and the `Run` that it returns. What is slow to import is imported by the call that needs it."""

import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .hardware import is_main_process
from .runs.stored import StoredRun

if TYPE_CHECKING:
    from lightning import Callback
    from matplotlib.figure import Figure


class Run(StoredRun):
    def summary(self) -> str:
        from .reports.summary import summary

        return summary(self)

    def report(self, output: str | Path | None = None) -> Path:
        """Write the HTML page, and its figures beside it."""
        from .reports.run_page import write_page

        return write_page(self, Path(output or self.path / "report.html").expanduser())

    def plot(self) -> "Figure":
        """The curves. As a notebook cell's value, the figure shows inline."""
        from .reports.figures import curves

        return curves(self.metrics)

    def __repr__(self) -> str:
        return f"Run.open({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.summary())}</pre>"


def train(
    config: str | Path | None = "a100",
    overrides: Mapping[str, Any] | None = None,
    *,
    run_dir: str | Path | None = None,
    callbacks: Sequence["Callback"] = (),
) -> Run:
    """Train with a preset or a YAML file, and dotted overrides such as `{"model.lr": 0.2}`.

    The same call again resumes the run, or returns it if it is finished. Raises InputError or RunFailed.
    """
    from .settings.parsing import from_python
    from .training.launch import launch

    overrides = dict(overrides or {}) | ({"run_dir": str(run_dir)} if run_dir else {})
    run = Run(launch(from_python(config, overrides, callbacks)))
    if is_main_process():
        print(run.summary())
    return run
