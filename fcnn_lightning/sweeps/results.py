"""A sweep folder, opened for reading: its table, verdict, plot and page."""

import csv
import html
import io
import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any

from ..api import Run
from ..console import spreadsheet_text, text_table
from ..data.sources import SAMPLE_WARNING
from ..errors import InputError
from ..reports import figures
from ..reports.page import Page
from ..reports.run_page import describe_run
from ..reports.statistics import Setting, margin, ranking, verdict
from ..runs.folder import DIVERGED, read_record
from ..storage import write_atomically

SWEEP_MANIFEST = "sweep.json"
METHOD = (
    "Each figure is a mean over seeds, with its 95% interval (Student's t). The winner is chosen on validation alone, "
    "and its lead is checked with Welch's test."
)


class Sweep:
    def __init__(self, path: Path) -> None:
        self.path = path
        grouped: dict[str, Setting] = {}
        self._warnings: set[str] = set()
        for trial in (read_record(path / SWEEP_MANIFEST, "trials") or {})["trials"]:
            setting = grouped.setdefault(json.dumps(trial["setting"]), Setting(trial["setting"]))
            run = Run(path / Path(trial["folder"]).name)
            if run.finished and (result := run.result)["val_accuracy"] is not None:
                setting.validation.append(result["val_accuracy"])
                setting.test.append(result["test_accuracy"])
                setting.seconds.append(result["train_seconds"])
                setting.folders.append(run.path.name)
                self._warnings |= set(
                    filter(None, [result["fallback"], result["dataset"] == "sample" and SAMPLE_WARNING])
                )
            elif (run.path / DIVERGED).exists():
                setting.diverged += 1
            else:
                setting.unfinished += 1
        self._settings = list(grouped.values())
        self._winner = next(iter(ranking(self._settings)), None)
        self.verdict = verdict(self._settings)

    @classmethod
    def open(cls, path: str | Path) -> "Sweep":
        return cls(Path(path).expanduser())

    @property
    def best_run(self) -> Run:
        """The winning setting's first seed."""
        if self._winner is None:
            raise InputError(f"{self.path}: {self.verdict}")
        return Run.open(self.path / self._winner.folders[0])

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of summary.csv."""
        rows = []
        for s in self._settings:
            row = s.point | {"seeds": len(s.validation), "diverged": s.diverged, "unfinished": s.unfinished}
            for name, values in (("val_accuracy", s.validation), ("test_accuracy", s.test)):
                row |= {name: fmean(values) if values else None, f"{name}_ci95": margin(values)}
            rows.append(row | {"train_seconds": fmean(s.seconds) if s.seconds else None, "winner": s is self._winner})
        return rows

    def _table(self) -> list[list[str]]:
        def shown(values: list[float]) -> str:
            half = margin(values)
            return (f"{100 * fmean(values):.2f}" + ("" if half is None else f" ± {100 * half:.2f}")) if values else "-"

        rows = [[*self._settings[0].point, "seeds", "validation %", "test %", "seconds", "note"]]
        for s in self._settings:
            notes = ["winner"] * (s is self._winner)
            notes += [
                f"{count} {what}" for count, what in ((s.diverged, "diverged"), (s.unfinished, "unfinished")) if count
            ]
            seconds = f"{fmean(s.seconds):.1f}" if s.seconds else "-"
            rows.append(
                [
                    *map(str, s.point.values()),
                    str(len(s.test)),
                    shown(s.validation),
                    shown(s.test),
                    seconds,
                    ", ".join(notes),
                ]
            )
        return rows

    def summary(self) -> str:
        table = text_table(self._table(), left=len(self._settings[0].point))
        return "\n\n".join([table, self.verdict, *sorted(self._warnings)])

    def plot(self) -> figures.Picture:
        """Validation accuracy of each setting: its seeds, their mean and its interval."""
        axes = (figure := figures.Picture(9, 1.3 + 0.4 * min(len(self._settings), 100))).subplots()
        for n, s in enumerate(self._settings):
            if s.validation:
                colour = figures.ORANGE if s is self._winner else figures.BLUE
                axes.plot(
                    [100 * value for value in s.validation], [n + 0.2] * len(s.validation), ".", color=figures.GREY
                )
                axes.errorbar(
                    100 * fmean(s.validation), n, xerr=100 * (margin(s.validation) or 0), fmt="o", color=colour
                )
        names = [figures.literal(s.name, 50) + " (diverged)" * bool(s.diverged) for s in self._settings]
        axes.set_yticks(range(len(names)), names)
        figures.tidy(
            axes, ylim=(len(names) - 0.4, -0.6), xlabel="validation accuracy, %: mean, 95% interval, and seeds in grey"
        )
        return figure

    def write_summary(self) -> None:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(self.rows[0])
        writer.writerows([spreadsheet_text(v) if isinstance(v, str) else v for v in row.values()] for row in self.rows)
        write_atomically(self.path / "summary.csv", text.getvalue())
        head, *body = ([markdown_text(cell) for cell in row] for row in self._table())
        table = "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
        paragraphs = [table, markdown_text(self.verdict), METHOD, *sorted(self._warnings)]
        write_atomically(self.path / "summary.md", "\n\n".join(paragraphs) + "\n")
        write_atomically(self.path / "summary.png", self.plot()._repr_png_())

    def report(self, output: str | Path | None = None) -> Path:
        """Write the HTML page: the comparison, then the winner in detail."""
        page = Page(Path(output or self.path / "report.html").expanduser(), f"Sweep {self.path.resolve().name}")
        page.text(self.verdict, "lead")
        page.table(self._table())
        page.text(METHOD)
        page.figure("comparison", self.plot())
        if self._winner:
            page.heading(f"The winner in detail: {self._winner.name}, first seed")
            describe_run(page, self.best_run)
        return page.write()

    def __repr__(self) -> str:
        return f"<sweep in {self.path}>"

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(self.summary())}</pre>'


def markdown_text(text: str) -> str:
    return re.sub(r"([\\|*`\[\]<>&])", r"\\\1", " ".join(text.split()))
