"""One comparison for sweeps and for loose runs: a table, a verdict, a figure and a page."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ..console import csv_text, spreadsheet_text, text_table
from ..data.sources import SAMPLE_WARNING
from ..errors import InputError
from ..runs.folder import MANIFEST, SWEEP_MANIFEST
from ..storage import write_atomically
from . import comparison_figures
from .figures import Picture
from .page import Page
from .statistics import Group, margin, ranking, shown_value, verdict

METHOD = (
    "Each figure is a mean over seeds, with its 95% interval (Student's t). The winner is chosen on validation alone, "
    "and its lead is checked with Welch's test."
)
STACKED = "Seconds marked * are a trial's share of a stack's time: trials that train together split it evenly."
WARNINGS = {"commonest class": "no better than guessing", "shot up": "loss shot up"}  # by words of a run's own
MAX_COLUMNS = 5  # of settings; more are listed below the table


class Comparison:
    title = "Comparison of runs"

    def __init__(self, groups: Sequence[Group], notes: Sequence[str] = ()) -> None:
        self._groups, self._winner, self.verdict = groups, next(iter(ranking(groups)), None), verdict(groups)
        results = [run.result for group in groups for run in group.runs]
        said = [text for r in results for text in (r["fallback"], r["dataset"] == "sample" and SAMPLE_WARNING)]
        if len({(run.identity["data"], run.identity.get("data.val_size")) for g in groups for run in g.runs}) > 1:
            said.append("WARNING: these were validated on different images, so their accuracies cannot be compared.")
        if len({r["device_name"] for r in results}) > 1:
            said.append("These ran on different hardware, so their seconds cannot be compared.")
        stacked = [STACKED] * any(r.get("stacked", 1) > 1 for r in results)
        self._notes = [*stacked, *notes, *sorted(set(filter(None, said)))]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of summary.csv."""
        rows = []
        for g in self._groups:
            row = g.point | {
                "seeds": len(g.runs),
                "diverged": g.missing["diverged"],
                "unfinished": g.missing["unfinished"],
            }
            for name in ("val_accuracy", "test_accuracy"):
                row |= {name: g.mean(name), f"{name}_ci95": margin(g.values(name))}
            row |= {"train_seconds": g.mean("train_seconds"), "winner": g is self._winner}
            parameters, stacked = (max(g.values(name), default=None) for name in ("parameters", "stacked"))
            rows.append(row | {"parameters": parameters, "failed": g.missing["failed"], "stacked": stacked})
        return rows

    def _table(self) -> list[list[str]]:
        def percent(values: list[float]) -> str:
            half = margin(values)
            return (f"{100 * fmean(values):.2f}" + ("" if half is None else f" ± {100 * half:.2f}")) if values else "-"

        rows = [[*self._labels(), "seeds", "parameters", "validation %", "test %", "seconds", "note"]]
        for g, row in zip(self._groups, self.rows):
            notes = ["winner"] * row["winner"] + [f"{count} {what}" for what, count in g.missing.items() if count]
            notes += [note for words, note in WARNINGS.items() if any(words in text for text in g.values("warning"))]
            size = f"{row['parameters']:,}" if g.runs else "-"
            seconds = f"{row['train_seconds']:.{1 if row['train_seconds'] > 1 else 2}f}" if g.runs else "-"
            figures = [percent(g.values("val_accuracy")), percent(g.values("test_accuracy"))]
            labels = [shown_value(g.point[key]) for key in self._labels()]
            rows.append(
                [
                    *labels,
                    str(len(g.runs)),
                    size,
                    *figures,
                    seconds + "*" * ((row["stacked"] or 1) > 1),
                    ", ".join(notes),
                ]
            )
        return rows

    def _labels(self) -> list[str]:
        keys = list(self._groups[0].point)
        return keys[:1] if len(keys) > MAX_COLUMNS and keys[0] in ("run", "variant") else keys

    def _differences(self) -> list[list[str]]:
        """What the table's columns leave out: how each row's settings depart from the commonest ones."""
        described = [g for g in self._groups if g.differences]
        keys = [key for key in (described[0].differences if described else ()) if key not in self._labels()]
        if not keys:
            return []
        columns = {key: [shown_value(g.differences[key]) for g in described] for key in keys}
        usual = {key: max(values, key=values.count) for key, values in columns.items()}

        def listed(values: dict[str, str]) -> str:
            return ", ".join(f"{key.removeprefix('model.')}={value}" for key, value in values.items()) or "-"

        own = [{key: columns[key][n] for key in keys if columns[key][n] != usual[key]} for n in range(len(described))]
        rows = [[g.name, listed(values)] for g, values in zip(described, own)]
        return [["", "settings that differ"], ["unless stated", listed(usual)], *rows]

    def summary(self) -> str:
        differences = "\n".join(f"{name}: {text}" for name, text in self._differences()[1:])
        table = text_table(self._table(), left=len(self._labels()))
        return "\n\n".join(filter(None, [table, differences, self.verdict, *self._notes]))

    def plot(self) -> Picture:
        """Each setting's validation accuracy with its interval, and their validation curves overlaid."""
        return self._figure().shown()

    def _figure(self) -> Picture:
        return comparison_figures.overview(self._groups)

    def write(self, folder: str | Path) -> Path:
        """summary.csv, summary.md, summary.png and report.html. Returns the page."""
        folder = Path(folder).expanduser()
        if (folder / MANIFEST).exists() or (folder / SWEEP_MANIFEST).exists():
            raise InputError(f"{folder} is a run's or a sweep's own folder. Choose another for the comparison.")
        self._write_summary(folder)
        return self.report(folder / "report.html")

    def _write_summary(self, folder: Path) -> None:
        rows = self.rows
        cells = [[spreadsheet_text(v) if isinstance(v, str) else v for v in row.values()] for row in rows]
        write_atomically(folder / "summary.csv", csv_text([rows[0], *cells]))
        tables = [markdown_table(table) for table in (self._table(), self._differences()) if table]
        paragraphs = [*tables, *map(markdown_text, [self.verdict, METHOD, *self._notes])]
        write_atomically(folder / "summary.md", "\n\n".join(paragraphs) + "\n")
        write_atomically(folder / "summary.png", self._figure()._repr_png_())

    def report(self, output: str | Path | None = None) -> Path:
        """Write the HTML page."""
        return self._page(Path(output or "comparison.html").expanduser()).write()

    def _page(self, path: Path) -> Page:
        page = Page(path, self.title)
        page.text(self.verdict, "lead")
        page.table(self._table())
        for text in (METHOD, *self._notes):
            page.text(text, "warning" if text.startswith("WARNING") else "")
        page.figure("comparison", self._figure())
        if differences := self._differences():
            page.table(differences)
        return page

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        figure = self._figure().as_html("comparison")
        return f'<pre style="white-space: pre-wrap">{html.escape(self.summary())}</pre>{figure}'


def markdown_table(rows: list[list[str]]) -> str:
    head, *body = rows  # the heads are names of settings, in which nothing is live
    lines = (head, ["---"] * len(head), *([markdown_text(cell) for cell in row] for row in body))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\|*`\[\]<>&$_~#!])", r"\\\1", " ".join(text.split()))
