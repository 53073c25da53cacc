"""What `--fix` did and what that gained, in words and as JSON."""

import difflib
import math
import shlex
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...console import counted, text_table
from ..answer import Diagnosis, wrap
from .draft import Note
from .learning import SLOW_START, Learning, compare_learning, loss_after
from .trial import Trial

NOISE = 1.15  # two runs of one script can differ by this factor
LATE_SECONDS = 2
UNTRIED = "The fixed script was stopped before it evaluated, so that part of it has not been tried."
UNCOMPARED = "The scores that the two scripts print were not compared. Run the fixed one to its end, and check them."


@dataclass(repr=False)
class Outcome:
    diagnosis: Diagnosis
    script: Path
    output: Path
    changes: list[str] = field(default_factory=list)  # if there are none, nothing was written
    notes: list[Note] = field(default_factory=list)
    old_text: str = ""
    new_text: str = ""
    arguments: list[str] = field(default_factory=list)  # for the fixed script
    original: Trial | None = None
    fixed: Trial | None = None

    @property
    def speedup(self) -> float | None:
        if self.original and self.fixed and self.original.rate and self.fixed.rate:
            return self.fixed.rate / self.original.rate
        return None

    @property
    def learning(self) -> Learning | None:
        return compare_learning(self.original, self.fixed) if self.original and self.fixed else None

    @property
    def has_crashed(self) -> bool:
        return bool(self.fixed and self.fixed.crash)

    @property
    def diff(self) -> str:
        old, new = self.old_text.split("\n"), self.new_text.split("\n")
        return "\n".join(difflib.unified_diff(old, new, str(self.script), str(self.output), n=1, lineterm=""))

    def as_dict(self) -> dict[str, Any]:
        return {
            "output": str(self.output) if self.changes else None,
            "arguments": self.arguments,
            "changes": self.changes,
            "left": [asdict(note) for note in self.notes],
            "diff": self.diff,
            "original": self.original and summary(self.original),
            "fixed": self.fixed and summary(self.fixed),
            "speedup": self.speedup,
            "learning": self.learning and summary(self.learning) | {"is_worse": self.learning.is_worse},
        }

    def __repr__(self) -> str:
        parts = self.diagnosis.overview()
        if self.changes:
            parts += ["\n".join([f"Wrote {self.output}:", *map(listed, self.changes)]), self.diff]
        elif self.diagnosis.measurements.phases and not self.notes:
            parts.append(f"Nothing was found that is worth a change, so {self.output} was not written.")
        else:
            parts.append(f"No change could be made, so {self.output} was not written.")
        if self.notes:
            parts.append("\n".join(["Left for you:", *map(described, self.notes)]))
        parts += self.diagnosis.remarks()
        if self.original and self.fixed:
            parts += self.results(self.original, self.fixed)
        return "\n\n".join(parts)

    def results(self, original: Trial, fixed: Trial) -> list[str]:
        parts = [table(original, fixed, self.learning)] if self.speedup else []
        for name, trial in (("original", original), ("fixed", fixed)):
            if trial.crash:
                place = f"\n  at {trial.crash_line}" if trial.crash_line else ""
                parts.append(wrap(f"The {name} script {trial.ending}: {trial.crash}") + place)
            elif not trial.rate:
                parts.append(wrap(f"The {name} script {trial.ending}, with too few updates to time one."))
        if self.has_crashed:
            return [*parts, f"Do not use {self.output} before you have fixed that."]
        if self.speedup:
            parts.append(wrap(f"{speed_verdict(self.speedup)} {late_start(original, fixed)}"))
            parts.append(wrap(learning_verdict(self.learning)))
        if fixed.why_not_replayed:
            parts.append(wrap(f"The fixed script's updates are not replayed: {fixed.why_not_replayed}"))
        if self.diagnosis.measurements.evaluations:
            parts.append(wrap(UNCOMPARED if fixed.has_evaluated else UNTRIED))
        return [*parts, f"Run it with: {shlex.join(['python', str(self.output), *self.arguments])}"]


def summary(value: Trial | Learning) -> dict[str, Any]:
    """Without the lists, and without NaN, which JSON does not have."""
    items = {name: item for name, item in asdict(value).items() if not isinstance(item, list)}
    return {name: None if isinstance(item, float) and not math.isfinite(item) else item for name, item in items.items()}


def listed(text: str) -> str:
    return f"- {wrap(text, '  ').lstrip()}"


def described(note: Note) -> str:
    lines = [listed(note.text)]
    if note.line:
        lines.append(f"  Where: {note.line}")
    if note.code:
        lines.append(textwrap.indent(note.code, " " * 6))
    return "\n".join(lines)


def table(original: Trial, fixed: Trial, learning: Learning | None) -> str:
    both = original, fixed
    rows: list[list[object]] = [
        ["Measured, each in a process of its own", "original", "fixed"],
        ["batch size", *(trial.batch_size for trial in both)],
        ["seconds until the first update", *(f"{trial.start_seconds:.1f}" for trial in both)],
        ["samples a second in training", *(f"{trial.rate:,.0f}" for trial in both)],
    ]
    if fixed.replayed_updates:
        rows.append(["updates that were replayed", *(f"{t.replayed_updates / len(t.samples):.0%}" for t in both)])
    if learning:
        rows += [
            [f"training loss after {learning.samples:,} samples", f"{learning.original:.3g}", f"{learning.fixed:.3g}"],
            ["samples in the whole run", *(f"{sum(trial.samples):,}" for trial in both)],
            ["training loss at its end", *(f"{loss_after(trial, sum(trial.samples))[0]:.3g}" for trial in both)],
        ]
    return text_table(rows)


def late_start(original: Trial, fixed: Trial) -> str:
    """`resident` reads the whole set before the first update, which a very short training does not win back."""
    assert original.rate and fixed.rate
    delay, saved = fixed.start_seconds - original.start_seconds, 1 / original.rate - 1 / fixed.rate
    if delay < LATE_SECONDS or saved <= 0:
        return ""
    return f"It starts {delay:.0f} s later, and has won that back after {round(delay / saved, -2):,.0f} samples."


def speed_verdict(speedup: float) -> str:
    if speedup >= NOISE:
        return f"The fixed script trains {speedup:.1f} times as fast."
    if speedup > 1 / NOISE:
        return f"The fixed script is about as fast as the original ({speedup:.2f} times)."
    return f"The fixed script is SLOWER: {speedup:.2f} times as fast. Keep the original."


def learning_verdict(learning: Learning | None) -> str:
    if learning is None:
        return "There were too few updates with a loss to compare how well they learn."
    if not math.isfinite(learning.original):
        return "The original's loss is not finite, so their learning cannot be compared."
    if learning.delay is None:
        return (
            "The fixed script LEARNS WORSE: its loss is higher than the original's after as many samples. "
            "If the loss jumps, halve its learning rate. Otherwise halve its batch size, or train for more epochs."
        )
    verdict = "After the same number of samples, its loss is no worse."
    if learning.delay:
        verdict = (
            "After the same number of samples its loss is higher, but it catches up within "
            f"{counted(learning.delay, 'update')}: large batches start slowly."
        )
    if learning.updates < SLOW_START:
        verdict += f" That is early, after {learning.updates} of its updates. For a surer answer, raise --seconds."
    return verdict
