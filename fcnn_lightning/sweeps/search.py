"""Choosing a search's settings with Optuna, a round at a time so that they stack.

There is no database. Each round's study is rebuilt from the trial folders, which are named by their numbers.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any

from ..errors import InputError
from ..runs.state import state_of
from ..settings.parsing import defaults
from .plan import Planner, Trial
from .spec import Search

ROUND = 8
FRESH_SEEDS = 3


def distributions(search: Search) -> dict[str, Any]:
    try:
        from optuna import distributions as kinds
    except ImportError as error:
        raise InputError("a search needs the `search` extra. Run: pip install optuna") from error

    def kind(key: str, spec: Any) -> Any:
        if isinstance(spec, list):  # by position, since a choice may itself be a list
            return kinds.CategoricalDistribution(range(len(spec)))
        if isinstance(defaults().get(key), float) or float in (type(spec["low"]), type(spec["high"])):
            return kinds.FloatDistribution(float(spec["low"]), float(spec["high"]), spec.get("log", False))
        return kinds.IntDistribution(spec["low"], spec["high"], spec.get("log", False))

    return {key: kind(key, spec) for key, spec in search.space.items()}


class Searcher:
    def __init__(self, planner: Planner, search: Search) -> None:
        """Checks the ends of every range and every choice, and spells the choices as the parser does."""
        self.planner, self.search, self.kinds = planner, search, distributions(search)
        ends = {
            key: spec if isinstance(spec, list) else [spec["low"], spec["high"]] for key, spec in search.space.items()
        }
        first, self.space = {key: values[0] for key, values in ends.items()}, dict(search.space)
        for key, values in ends.items():
            each = [planner.settings(first | {key: value}) for value in values]
            for settings in each:
                planner.checked_plan(settings)
            if isinstance(self.space[key], list):
                self.space[key] = [settings.values.get(key, value) for settings, value in zip(each, values)]

    def as_params(self, point: dict[str, Any]) -> dict[str, Any]:
        """Raises ValueError for a point outside the space."""
        for key, spec in self.space.items():
            if not isinstance(spec, list) and not spec["low"] <= point[key] <= spec["high"]:
                raise ValueError(key)
        return {
            key: spec.index(point[key]) if isinstance(spec, list) else point[key] for key, spec in self.space.items()
        }

    def trials(self, number: int, point: dict[str, Any]) -> list[Trial]:
        return self.planner.trials(point, self.planner.spec.seeds, f"{number:03},")

    def known(self) -> dict[int, list[Trial]]:
        """The numbers that have a folder already, if this search could have made it."""
        found: dict[int, list[Trial]] = {}
        for folder in sorted(set(self.planner.existing.values())):
            if (match := re.match(r"(\d+),", folder.name)) and int(match[1]) not in found:
                with suppress(KeyError, ValueError, TypeError):
                    config = state_of(folder).config
                    self.as_params(point := {key: config[key] for key in self.space})
                    (its,) = self.planner.trials(point, [config["seed_everything"]], f"{int(match[1]):03},")
                    if its.home.folder == folder:
                        found[int(match[1])] = self.trials(int(match[1]), point)
        return found

    def rounds(self) -> Iterator[list[Trial]]:
        """Train each round's trials before asking for the next. The last round confirms the winner."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        known, scored = self.known(), list[tuple[dict[str, Any], float | None]]()
        for start in range(0, self.search.trials, ROUND):
            sampler: Any = optuna.samplers.RandomSampler(start)
            if self.search.sampler == "tpe":  # the constant liar keeps one round's settings apart
                sampler = optuna.samplers.TPESampler(n_startup_trials=ROUND, seed=start, constant_liar=True)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for point, score in scored:
                study.add_trial(
                    optuna.trial.create_trial(params=self.as_params(point), distributions=self.kinds, value=score or 0)
                )
            settings = []
            for number in range(start, min(start + ROUND, self.search.trials)):
                point = {key: self.as_value(key, value) for key, value in study.ask(self.kinds).params.items()}
                settings.append(known.get(number) or self.trials(number, point))
            yield [trial for trials in settings for trial in trials]
            scored += [(trials[0].point, validation(trials)) for trials in settings]
        if sound := [(score, point) for point, score in scored if score is not None]:
            seeds = [(max(self.planner.spec.seeds) + 1000 + n) % 2**32 for n in range(FRESH_SEEDS)]
            yield self.planner.trials(max(sound, key=lambda pair: pair[0])[1], seeds, "confirm,", confirms=True)

    def as_value(self, key: str, drawn: Any) -> Any:
        if isinstance(spec := self.space[key], list):
            return spec[drawn]
        return float(min(max(float(f"{drawn:.3g}"), spec["low"]), spec["high"])) if isinstance(drawn, float) else drawn


def validation(trials: list[Trial]) -> float | None:
    """The mean over a setting's seeds, or None if one of them diverged or failed."""
    results = [state_of(trial.home.folder).result for trial in trials]
    return fmean(result["val_accuracy"] for result in results if result) if all(results) else None
