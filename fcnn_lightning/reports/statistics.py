"""Comparing settings over their seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from scipy import stats

LEVEL = 0.05


@dataclass
class Setting:
    """One point of the grid, with a value for each of its finished trials."""

    point: dict[str, Any]
    validation: list[float] = field(default_factory=list)
    test: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    diverged: int = 0
    unfinished: int = 0

    @property
    def name(self) -> str:
        return ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in self.point.items()) or "the base"


def margin(values: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t."""
    return (
        float(stats.t.isf(LEVEL / 2, len(values) - 1) * stdev(values) / len(values) ** 0.5) if len(values) > 1 else None
    )


def p_value(ones: Sequence[float], others: Sequence[float]) -> float:
    """Welch's two-sided test of equal means."""
    if stdev(ones) == stdev(others) == 0:
        return float(ones[0] == others[0])
    sides = [figure(side) for side in (ones, others) for figure in (fmean, stdev, len)]
    return float(stats.ttest_ind_from_stats(*sides, equal_var=False).pvalue)


def ranking(settings: Sequence[Setting]) -> list[Setting]:
    """Best on validation first. A setting that diverged on any seed is out: its mean would flatter it."""
    return sorted((s for s in settings if s.validation and not s.diverged), key=lambda s: -fmean(s.validation))


def verdict(settings: Sequence[Setting]) -> str:
    open_trials = sum(setting.unfinished for setting in settings)
    caveat = f" {open_trials} trial(s) are unfinished: run the sweep again to complete it." if open_trials else ""
    if not (ranked := ranking(settings)):
        return "There is no winner: no setting has finished without diverging." + caveat
    best, *others = ranked
    text = f"Best on validation: {best.name}, at {fmean(best.validation):.2%}. "
    if not others:
        return text + "There is nothing to compare it with." + caveat
    if min(len(best.validation), len(others[0].validation)) < 2:
        return text + "One seed cannot tell a lead from luck, so there is no verdict: add seeds." + caveat
    second, *rest = others
    lead, p = 100 * (fmean(best.validation) - fmean(second.validation)), p_value(best.validation, second.validation)
    text += f"Its lead of {lead:.2f} points over {second.name} "
    text += (
        f"exceeds seed noise (p = {p:.2g})."
        if p < LEVEL
        else f"is within seed noise (p = {p:.2g}): either may be better."
    )
    if close := [s.name for s in rest if len(s.validation) > 1 and p_value(best.validation, s.validation) >= LEVEL]:
        text += f" It cannot be told apart from: {'; '.join(close)}."
    return text + caveat
