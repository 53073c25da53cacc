"""Comparing settings over their seeds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from ..model.assembly import widths
from ..runs.folder import Point
from ..runs.state import State

LEVEL = 0.05


@dataclass(frozen=True)
class Finished:
    folder: Path
    identity: dict[str, Any]
    result: dict[str, Any]
    points: list[Point]  # those of validation


@dataclass
class Group:
    """The runs of one setting, which differ only in seed."""

    point: dict[str, Any]  # what names it in a table
    runs: list[Finished] = field(default_factory=list)
    missing: Counter[str] = field(default_factory=Counter)  # how many are diverged, unfinished or failed
    differences: dict[str, Any] = field(default_factory=dict)  # its values of the settings in which the groups differ

    @property
    def name(self) -> str:
        if "run" in self.point:
            return self.point["run"]
        named = [f"{key.rpartition('.')[2]}={shown_value(value)}" for key, value in self.point.items()]
        return ", ".join(named).removeprefix("variant=") or "the base"

    def add(self, folder: Path, state: State) -> None:
        assert state.identity is not None and state.result is not None
        points = [point for point in state.points if "val/acc" in point]
        self.runs.append(Finished(folder, state.identity, state.result, points))

    def values(self, key: str) -> list[Any]:
        return [run.result[key] for run in self.runs if run.result.get(key) is not None]

    def mean(self, key: str) -> float | None:
        return fmean(values) if (values := self.values(key)) else None


def shown_value(value: Any) -> str:
    return "-".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


def note_differences(groups: Sequence[Group]) -> None:
    from ..settings.parsing import defaults  # which takes Lightning's seconds to import

    def settings(run: Finished) -> dict[str, Any]:
        values = (
            defaults() | run.identity | {"trainer.precision": run.result["precision"], "device": run.result["device"]}
        )
        sizes = widths({name: values.pop(f"model.{name}") for name in ("num_layers", "hidden_size", "hidden_sizes")})
        values |= {"seed_everything": 0, "data": f"{run.result['dataset']} ({values['data'][:6]})"}
        return {"model.hidden_sizes": "-" if values["net"] else sizes} | values | {"net": values["net"] or "built-in"}

    each = [(group, settings(group.runs[0])) for group in groups if group.runs]
    keys = dict.fromkeys(key for _, values in each for key in values)
    differing = [key for key in keys if any(values.get(key) != each[0][1].get(key) for _, values in each)]
    for group, values in each:
        group.differences = {key: values.get(key) for key in differing}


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


def ranking(groups: Sequence[Group]) -> list[Group]:
    """Best on validation first. A setting that diverged on any seed is out: its mean would flatter it."""
    sound = [group for group in groups if group.values("val_accuracy") and not group.missing["diverged"]]
    return sorted(sound, key=lambda group: -fmean(group.values("val_accuracy")))


def verdict(groups: Sequence[Group]) -> str:
    open_trials = sum(group.missing["unfinished"] for group in groups)
    caveat = f" {open_trials} trial(s) are unfinished: run the sweep again to complete it." if open_trials else ""
    if not (ranked := [(group.name, group.values("val_accuracy")) for group in ranking(groups)]):
        return "There is no winner: no setting has finished, with validation, without diverging." + caveat
    (name, best), *others = ranked
    text = f"Best on validation: {name}, at {fmean(best):.2%}. "
    if not others:
        return text + "There is nothing to compare it with." + caveat
    (runner_up, second), *rest = others
    if min(len(best), len(second)) < 2:
        return text + "One seed cannot tell a lead from luck, so there is no verdict: add seeds." + caveat
    p = p_value(best, second)
    text += f"Its lead of {100 * (fmean(best) - fmean(second)):.2f} points over {runner_up} "
    text += (
        f"exceeds seed noise (p = {p:.2g})."
        if p < LEVEL
        else f"is within seed noise (p = {p:.2g}): either may be better."
    )
    if close := [name for name, values in rest if len(values) > 1 and p_value(best, values) >= LEVEL]:
        text += f" It cannot be told apart from: {'; '.join(close[:8])}{' and others' * (len(close) > 8)}."
    return text + caveat
