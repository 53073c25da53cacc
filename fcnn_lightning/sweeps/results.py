"""A sweep folder, opened for reading."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from ..api import Run
from ..errors import InputError
from ..model.own_net import NetMaker
from ..reports import comparison_figures
from ..reports.comparison import Comparison
from ..reports.run_page import describe_run
from ..reports.statistics import Group, margin, note_differences
from ..runs.folder import CHECKPOINT, FAILED, SWEEP_MANIFEST, read_record
from ..runs.state import has_content, state_of

COLLAPSE = 0.03  # a fresh seed that scores this much less than a search's winner did is more than unlucky


class Sweep(Comparison):
    def __init__(self, path: Path, manifest: Mapping[str, Any] | None = None, nets: Any = None) -> None:
        """The one who ran the sweep passes its `manifest`, as another grid in the folder may have replaced the file."""
        if not (manifest := manifest or read_record(path / SWEEP_MANIFEST, "trials")):
            problem = f"{SWEEP_MANIFEST} is missing, empty or cut off"
            raise InputError(
                f"In {path}, {problem}. Run the sweep again, which writes it and keeps every finished trial."
            )
        self.path, self.title = path, f"Sweep {path.resolve().name}"
        self._nets = nets  # the user's own: one for all trials that have one, or a dict by folder
        self._space, notes = manifest.get("space"), []
        groups, self._fresh = dict[str, Group](), Group({})
        for trial in manifest["trials"]:
            group = (
                self._fresh
                if trial.get("confirms")
                else groups.setdefault(json.dumps(trial["setting"]), Group(trial["setting"]))
            )
            folder = path / Path(trial["folder"]).name
            if (state := state_of(folder)).result:
                group.add(folder, state)
            elif (folder / FAILED).exists():
                group.missing["failed"] += 1
                notes.append(
                    f"{folder.name} failed, and is tried again next time: {(folder / FAILED).read_text().strip()}"
                )
            else:
                group.missing["diverged" if state.kind == "diverged" else "unfinished"] += 1
        if any("variant" in group.point for group in groups.values()):
            note_differences(list(groups.values()))
        super().__init__(list(groups.values()), notes)
        if self._space and self._winner:
            self.verdict = self._verdict_of_search(self._winner)

    def _verdict_of_search(self, winner: Group) -> str:
        tried = sum(not group.missing["unfinished"] for group in self._groups)
        text = (
            f"Best on validation of {tried} settings: {winner.name}, at {winner.mean('val_accuracy'):.2%}. "
            "That figure is flattered, since the best of many trials was also one of the luckiest. "
        )
        if not self._fresh.runs or self._fresh.missing["unfinished"]:  # they are trained after the last round
            if self._fresh.missing["diverged"]:
                return text + "It diverged on fresh seeds, so do not trust it."
            return text + "The search is unfinished: run it again, to complete it and confirm the winner."
        val, test = (
            f"{fmean(values):.2%} ± {100 * (margin(values) or 0):.2f}"
            for values in map(self._fresh.values, ("val_accuracy", "test_accuracy"))
        )
        lost = f" It diverged on {n} more, so do not trust it." if (n := self._fresh.missing["diverged"]) else ""
        if (worst := min(self._fresh.values("val_accuracy"))) < fmean(winner.values("val_accuracy")) - COLLAPSE:
            lost += f" One of them reached only {worst:.2%} on validation: it is unsteady, so do not trust it."
        return (
            text
            + f"On {len(self._fresh.runs)} fresh seeds it scores {test} on the test set ({val} on validation).{lost}"
        )

    @classmethod
    def open(cls, path: str | Path, net: NetMaker | str | None = None) -> "Sweep":
        return cls(Path(path).expanduser(), nets=net)

    @property
    def best_run(self) -> Run:
        """The winning setting's first seed."""
        if self._winner is None:
            raise InputError(f"{self.path}: {self.verdict}")
        first = self._winner.runs[0]
        net = self._nets.get(first.folder) if isinstance(self._nets, dict) else self._nets
        return Run.open(first.folder, net if "net" in first.identity else None)

    def _winning_folders(self) -> list[Path]:
        return [run.folder for run in (*(self._winner.runs if self._winner else ()), *self._fresh.runs)]

    def write_summary(self) -> None:
        self._write_summary(self.path)

    def report(self, output: str | Path | None = None) -> Path:
        """Write the HTML page: the comparison, then the winner in detail."""
        page = self._page(Path(output or self.path / "report.html").expanduser())
        if self._space:
            page.heading("Accuracy against each setting")
            page.text("Each dot is one setting that was tried, and the winner is orange. The other settings vary too.")
            page.figure("search", comparison_figures.against_settings(self._groups, self._space))
        if self._winner and has_content(self.best_run.path / CHECKPOINT):
            page.heading(f"The winner in detail: {self._winner.name}, first seed")
            describe_run(page, self.best_run)
        return page.write()

    def __repr__(self) -> str:
        return f"<sweep in {self.path}>"
