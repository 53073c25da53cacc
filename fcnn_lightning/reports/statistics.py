"""Comparing settings over their seeds and folds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from ..model.assembly import widths
from ..runs.folder import Point
from ..runs.state import State
from .epochs import model_epoch, training_accuracy, updates_per_epoch

LEVEL = 0.05


@dataclass(frozen=True)
class Finished:
    folder: Path
    identity: dict[str, Any]
    result: dict[str, Any]
    points: list[Point]  # those of validation
    updates_per_epoch: float = 1.0
    maker: str | None = None  # the class or function that made the user's own net

    @property
    def seed(self) -> int:
        return self.identity.get("seed_everything", 0)

    @property
    def fold(self) -> int:
        return self.identity.get("data.fold", 0)


@dataclass
class Group:
    """The runs of one setting, which differ only in seed and fold."""

    point: dict[str, Any]  # what names it in a table
    runs: list[Finished] = field(default_factory=list)
    missing: Counter[str] = field(default_factory=Counter)  # how many are diverged, unfinished or failed
    differences: dict[str, Any] = field(default_factory=dict)  # its values of the settings in which the groups differ
    train_images: int | None = None  # known in a sweep over data.train_size

    @property
    def name(self) -> str:
        if "run" in self.point:
            return self.point["run"]
        named = [f"{key.rpartition('.')[2]}={shown_value(value)}" for key, value in self.point.items()]
        return ", ".join(named).removeprefix("variant=") or "the base"

    def add(self, folder: Path, state: State) -> None:
        assert state.identity is not None and state.result is not None
        result = state.result | {"train_accuracy": training_accuracy(state.points, model_epoch(state))}
        points = [point for point in state.points if "val/acc" in point]
        per_epoch = float(updates_per_epoch(state.points) or state.result["updates"])
        maker = maker_name(state.config.get("net"))
        self.runs.append(Finished(folder, state.identity, result, points, per_epoch, maker))

    @property
    def seeds(self) -> list[int]:
        return sorted({run.seed for run in self.runs})

    @property
    def folds(self) -> list[int]:
        return sorted({run.fold for run in self.runs})

    @property
    def is_cross_validated(self) -> bool:
        return len(self.folds) > 1

    @property
    def members(self) -> int:
        return self.runs[0].identity.get("model.members", 1) if self.runs else 1

    @property
    def shares_members(self) -> bool:
        return overlap(self.seeds, self.members)

    def values(self, key: str) -> list[Any]:
        return [run.result[key] for run in self.runs if run.result.get(key) is not None]

    def by_fold(self, key: str) -> list[float]:
        """For each fold, the mean over its seeds."""
        return [fmean(run.result[key] for run in self.runs if run.fold == fold) for fold in self.folds]

    def mean(self, key: str) -> float | None:
        return fmean(values) if (values := self.values(key)) else None

    def interval(self, key: str) -> float | None:
        """Half the width of the mean's 95% interval, if the runs are independent repeats."""
        return None if self.is_cross_validated or self.shares_members else margin(self.values(key))

    def spread(self, key: str) -> float | None:
        """The standard deviation between folds."""
        return stdev(self.by_fold(key)) if self.is_cross_validated and self.values(key) else None

    def error_bar(self, key: str) -> float:
        return self.interval(key) or self.spread(key) or 0.0

    def uncertainty(self, key: str) -> str:
        """What follows a mean in percent, in a table or a sentence."""
        if (spread := self.spread(key)) is not None:
            return f" (sd {100 * spread:.2f})"
        return "" if (half := self.interval(key)) is None else f" ± {100 * half:.2f}"


def maker_name(net: str | None) -> str | None:
    """The setting `net` in one spelling: `nets/mine.py:Small` is `mine:Small`."""
    module, colon, name = (net or "").rpartition(":")
    return f"{Path(module).name.removesuffix('.py')}:{name}" if colon else net


def overlap(seeds: Sequence[int], members: int) -> bool:
    """Whether ensembles of these seeds have nets in common: the one of seed s holds those of s, s + 1 and so on."""
    return any(later - earlier < members for earlier, later in pairwise(sorted(seeds)))


def overlap_warning(seeds: Sequence[int], members: int) -> str:
    apart = [(min(seeds) + n * members) % 2**32 for n in range(len(seeds))]
    return (
        f"WARNING: ensembles of {members} share members unless their seeds lie at least {members} apart, so these are "
        f"not independent repeats, and get no interval and no verdict. Use the seeds {apart}."
    )


def shown_value(value: Any) -> str:
    if isinstance(value, list):
        return "-".join(map(str, value)) or "none"
    return str(value)


def note_differences(groups: Sequence[Group]) -> None:
    """Give each group its values of the settings in which the groups differ."""
    each = [(group, settings_of(group)) for group in groups if group.runs]
    nets = {values["net"] for _, values in each}
    if len({(values["net"], group.runs[0].maker) for group, values in each}) > len(nets):
        for group, values in each:  # nets that differ only in their initial weights are told apart by name
            values["net from"] = group.runs[0].maker or "-"
    shorten_callbacks([values for _, values in each])
    keys = dict.fromkeys(key for _, values in each for key in values)
    differing = [key for key in keys if any(values.get(key) != each[0][1].get(key) for _, values in each)]
    for group, values in each:
        group.differences = {key: values.get(key) for key in differing}


def shorten_callbacks(each: Sequence[dict[str, Any]]) -> None:
    """An identity has all of a callback's arguments. A table needs its class, and only those arguments that differ."""
    described = {text for values in each for text in values.get("callbacks") or ()}
    names = {text: re.split(r"\W", text)[0] for text in described}
    arguments = {text: re.findall(r"\w+=.*?(?= \w+=|$)", text) for text in described}

    def short(text: str) -> str:
        same_class = [other for other in described if names[other] == names[text]]
        own = [
            argument for argument in arguments[text] if any(argument not in arguments[other] for other in same_class)
        ]
        return f"{names[text]}({', '.join(own)})" if own else names[text]

    for values in each:
        values["callbacks"] = ", ".join(map(short, values.get("callbacks") or ())) or "none"
    lists = {values["callbacks"] for values in each}
    if len({(values["callbacks"], values.get("callback code")) for values in each}) == len(lists):
        for values in each:  # the hash of their code would tell nothing more apart
            values.pop("callback code", None)


def settings_of(group: Group) -> dict[str, Any]:
    """All that describes a group but its seeds, as a table shows it."""
    from ..settings.parsing import defaults  # which takes Lightning's seconds to import

    run = group.runs[0]
    values = defaults() | run.identity
    sizes = widths({name: values.pop(f"model.{name}") for name in ("num_layers", "hidden_size", "hidden_sizes")})
    values = {"model.hidden_sizes": "-" if values["net"] else sizes} | values
    values["net"] = values["net"] or "built-in"
    values["trainer.precision"], values["device"] = run.result["precision"], run.result["device"]
    values["data"] = f"{run.result['dataset']} ({values['data'][:6]})"
    values["seed_everything"] = 0
    if group.is_cross_validated:
        values["data.fold"] = "several"
    return values


def margin(values: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t."""
    if len(values) < 2:
        return None
    standard_error = stdev(values) / len(values) ** 0.5
    return float(stats.t.isf(LEVEL / 2, len(values) - 1) * standard_error)


def p_value(ones: Sequence[float], others: Sequence[float]) -> float:
    """Welch's two-sided test of equal means."""
    if stdev(ones) == stdev(others) == 0:
        return float(ones[0] == others[0])
    sides = [figure(side) for side in (ones, others) for figure in (fmean, stdev, len)]
    return float(stats.ttest_ind_from_stats(*sides, equal_var=False).pvalue)


def folds_p_value(differences: Sequence[float], folds: int) -> float:
    """A two-sided paired t-test of two settings' differences on the same folds, with Nadeau and Bengio's correction.

    Folds share most of their training images, so their scores agree more than independent ones would. The correction
    widens the variance of the mean by the ratio of validation to training images.
    """
    count, mean = len(differences), fmean(differences)
    error = stdev(differences) * (1 / count + 1 / (folds - 1)) ** 0.5
    return float(2 * stats.t.sf(abs(mean) / error, count - 1)) if error else float(mean == 0)


def ranking(groups: Sequence[Group]) -> list[Group]:
    """Best on validation first. A setting that diverged on any seed is out: its mean would flatter it."""
    sound = [group for group in groups if group.values("val_accuracy") and not group.missing["diverged"]]
    return sorted(sound, key=lambda group: -fmean(group.values("val_accuracy")))
