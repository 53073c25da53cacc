"""One comparison for sweeps and for loose runs: a table, a verdict, a figure and a page."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..console import csv_text, spreadsheet_text, text_table
from ..errors import InputError
from ..runs.folder import MANIFEST, SWEEP_MANIFEST
from ..storage import write_atomically
from . import comparison_figures
from .caveats import SEEDS_METHOD, notes_on_method, warnings_about
from .figures import Picture
from .page import Page
from .statistics import Group, ranking, shown_value
from .trend import trend_of
from .verdict import verdict

MAX_COLUMNS = 5  # of settings; more are listed below the table


class Comparison:
    title = "Comparison of runs"

    def __init__(self, groups: Sequence[Group], notes: Sequence[str] = ()) -> None:
        self._groups, self.verdict = groups, verdict(groups)
        self._winner = next(iter(ranking(groups)), None)
        self._has_folds = any(group.is_cross_validated for group in groups)
        self._notes = [*notes_on_method(groups), *notes]
        self._warnings = warnings_about(groups)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of summary.csv."""
        rows = []
        for g in self._groups:
            row = g.point | {
                "seeds": len(g.seeds),
                "diverged": g.missing["diverged"],
                "unfinished": g.missing["unfinished"],
            }
            for name in ("val_accuracy", "test_accuracy"):
                row |= {name: g.mean(name), f"{name}_ci95": g.interval(name)}
            row |= {"train_seconds": g.mean("train_seconds"), "winner": g is self._winner}
            parameters, stacked = (max(g.values(name), default=None) for name in ("parameters", "stacked"))
            row |= {"parameters": parameters, "failed": g.missing["failed"], "stacked": stacked}
            if self._has_folds:
                row["folds"] = len(g.folds)
                row |= {f"{name}_sd": g.spread(name) for name in ("val_accuracy", "test_accuracy")}
            rows.append(row)
        return rows

    def _table(self) -> list[list[str]]:
        labels = self._labels()
        counts = ["folds", "seeds"] if self._has_folds else ["seeds"]
        table = [[*labels, *counts, "parameters", "validation %", "test %", "seconds", "note"]]
        for group, row in zip(self._groups, self.rows):
            cells = [shown_value(group.point[key]) for key in labels] + [str(row[key]) for key in counts]
            if group.runs:
                seconds = f"{row['train_seconds']:.{1 if row['train_seconds'] > 1 else 2}f}"
                cells += [f"{row['parameters']:,}", percent(group, "val_accuracy"), percent(group, "test_accuracy")]
                cells.append(f"{seconds}*" if (row["stacked"] or 1) > 1 else seconds)
            else:
                cells += ["-"] * 4
            table.append([*cells, ", ".join(remarks(group, row["winner"]))])
        return table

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
        return "\n\n".join(filter(None, [table, differences, self.verdict, *self._notes, *self._warnings]))

    def plot(self) -> Picture:
        """Each setting's validation accuracy and curves; above them, accuracy against a numeric setting that varies."""
        return self._figure().shown()

    def _figure(self) -> Picture:
        return comparison_figures.overview(self._groups, trend_of(self._groups))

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
        paragraphs = [*tables, *map(markdown_text, [self.verdict, *self._method_and_notes(), *self._warnings])]
        write_atomically(folder / "summary.md", "\n\n".join(paragraphs) + "\n")
        write_atomically(folder / "summary.png", self._figure()._repr_png_())

    def report(self, output: str | Path | None = None) -> Path:
        """Write the HTML page."""
        return self._page(Path(output or "comparison.html").expanduser()).write()

    def _page(self, path: Path) -> Page:
        page = Page(path, self.title)
        page.text(self.verdict, "lead")
        page.table(self._table())
        for text in self._method_and_notes():
            page.text(text)
        for text in self._warnings:
            page.text(text, "warning")
        page.figure("comparison", comparison_figures.overview(self._groups))
        if differences := self._differences():
            page.table(differences)
        self._describe_settings(page)
        return page

    def _describe_settings(self, page: Page) -> None:
        if trend := trend_of(self._groups):
            page.heading(f"Accuracy against {trend.key}")
            page.text(trend.caption)
            page.figure("setting", comparison_figures.against_setting(trend))

    def _method_and_notes(self) -> list[str]:
        """With folds, the method is one of the notes, which the terminal shows too."""
        has_seeds = any(len(group.runs) > 1 for group in self._groups) and not self._has_folds
        return [SEEDS_METHOD, *self._notes] if has_seeds else self._notes

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        figure = self._figure().as_html("comparison")
        return f'<pre style="white-space: pre-wrap">{html.escape(self.summary())}</pre>{figure}'


def percent(group: Group, key: str) -> str:
    return "-" if (mean := group.mean(key)) is None else f"{100 * mean:.2f}{group.uncertainty(key)}"


def remarks(group: Group, is_winner: bool) -> list[str]:
    found = ["winner"] if is_winner else []
    found += [f"{count} {what}" for what, count in group.missing.items() if count]
    if group.values("warning"):
        found.append("has a warning")
    if group.runs and not group.values("val_accuracy"):
        found.append("no validation")
    if group.shares_members:
        found.append("shared members")
    return found


def markdown_table(rows: list[list[str]]) -> str:
    head, *body = rows  # the heads are names of settings, in which nothing is live
    lines = (head, ["---"] * len(head), *([markdown_text(cell) for cell in row] for row in body))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\|*`\[\]<>&$_~#!])", r"\\\1", " ".join(text.split()))
