"""From a sweep's settings to its trials, all checked before the first one runs, and from trials to stacks."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..console import is_watched, notice
from ..data.datamodule import FashionMNISTDataModule
from ..data.images import ImageSet
from ..errors import InputError
from ..model.assembly import make_preprocess
from ..settings.identity import INCIDENTAL, identity_of, short_hash
from ..settings.parsing import Base, Settings
from ..training.home import Home
from ..training.launch import make_data
from ..training.plan import Plan, make_plan
from ..training.sitting import budget, make_trainer
from ..training.stacking import OWN_SETTINGS, can_stack, largest_stack
from .spec import Spec


@dataclass(frozen=True)
class Trial:
    point: dict[str, Any]  # its variant, and its values of the grid's or the search's settings
    home: Home
    plan: Plan  # of the first trial of its shape: it differs only in what trials of one stack may
    confirms: bool = False  # it repeats a search's winner on a fresh seed

    def listed(self) -> dict[str, Any]:
        entry = {"folder": self.home.folder.name, "setting": self.point, "seed": self.home.settings["seed_everything"]}
        return entry | ({"confirms": True} if self.confirms else {})


class Planner:
    """Keeps what many trials share, so that each costs a fraction of a millisecond."""

    def __init__(self, spec: Spec, beside: Path, folder: Path, card: int) -> None:
        self.spec, self.folder, self.card = spec, folder, card
        self.base = cache(lambda name: Base(beside / name if (beside / name).is_file() else name))
        self.images: dict[str, ImageSet] = {}
        self.data: dict[str, FashionMNISTDataModule] = {}
        self.plans: dict[str, Plan] = {}
        self.identities: dict[str, dict[str, Any]] = {}
        self.trainers: set[str] = set()
        self.existing = {path.name.rpartition("-")[2]: path for path in sorted(folder.glob("*-*")) if path.is_dir()}

    def settings(self, point: Mapping[str, Any]) -> Settings:
        overrides = self.spec.fixed | self.spec.variants.get(point.get("variant", ""), {}) | dict(point)
        overrides.pop("variant", None)
        settings = self.base(str(overrides.pop("base", self.spec.base))).with_overrides(overrides).with_net()
        if self.card and settings["trainer.accelerator"] != "cpu" and torch.cuda.is_available():
            settings = settings.changed({"trainer.devices": [self.card % torch.cuda.device_count()]})
        return settings

    def checked_plan(self, settings: Settings) -> Plan:
        if (shape := repr([value for key, value in settings.values.items() if key not in OWN_SETTINGS])) in self.plans:
            return self.plans[shape]
        if (section := repr(settings.section("data"))) not in self.data:
            self.data[section] = make_data(settings, self.images.get(settings["data.source"]))
        data = self.data[section]
        self.images[data.source] = data.images
        plan = self.plans[shape] = make_plan(settings, data)
        if not len(data.rows.val) or settings["trainer.limit_val_batches"] == 0:
            key = "trainer.limit_val_batches" if len(data.rows.val) else "data.val_size"
            raise InputError(f"{key} is 0, but the winner is chosen on validation")
        if plan.hardware.ranks > 1:
            raise InputError("a trial runs on one device. To use several, start the sweep with torchrun.")
        flags = settings.section("trainer") | {"max_epochs": 0}
        if (
            key := repr([flags, data.source, bool(settings["model.whitening"]), settings["model.patterns"]])
        ) not in self.trainers:
            self.trainers.add(key)  # what only building can check is built once
            make_trainer(plan, self.folder)
            budget(plan)
            with torch.device("meta"):
                make_preprocess(settings.for_model(data.images))
        return plan

    def trials(
        self, point: Mapping[str, Any], seeds: Sequence[int], prefix: str = "", confirms: bool = False
    ) -> list[Trial]:
        settings = self.settings(point)
        plan, images = self.checked_plan(settings), self.data[repr(settings.section("data"))].images
        point = {key: settings.values.get(key, value) for key, value in point.items()}
        varied = [*point, *self.spec.variants.get(point.get("variant", ""), {})]
        apart = {key: settings[key] for key in varied if key in INCIDENTAL}  # or two trials would share a folder
        shared, trials = identity_of(settings.changed({"seed_everything": 0}), images), []
        for seed in seeds:
            identity = ({"seed_everything": seed} if seed else {}) | shared
            key = short_hash(identity | apart)
            while (
                self.identities.setdefault(key, identity) != identity
            ):  # among 10,000 short hashes, two may well be equal
                key = short_hash({"again": key})
            path = self.existing.get(key, self.folder / f"{prefix}{slug(point)}seed={seed}-{key}")
            self.existing[key] = path
            seeded = settings.changed({"seed_everything": seed, "run_dir": str(path)})
            trials.append(Trial(point, Home(path, seeded, identity, images), plan, confirms))
        return trials

    def grid(self) -> list[Trial]:
        """Seed by seed, so that a sweep that is cut short has tried every setting equally often."""
        axes = ({"variant": list(self.spec.variants)} if self.spec.variants else {}) | self.spec.grid
        count = math.prod(map(len, axes.values()))
        if count * len(self.spec.seeds) >= 1000:
            notice(f"Planning {count * len(self.spec.seeds):,} trials...")
        points = tqdm(itertools.product(*axes.values()), "planning", count, False, delay=1, disable=not is_watched())
        by_folder: dict[Path, list[Trial]] = {}
        for values in points:
            trials = self.trials(dict(zip(axes, values)), self.spec.seeds)
            if (twin := by_folder.setdefault(trials[0].home.folder, trials)) is not trials:
                both = dict.fromkeys(json.dumps(some[0].point) for some in (twin, trials))
                raise InputError(f"the sweep has the same setting twice: {' and '.join(both)}")
        return [trial for same_seed in zip(*by_folder.values()) for trial in same_seed]


def slug(point: Mapping[str, Any]) -> str:
    parts = {
        key.rpartition(".")[2]: f"{v:.4g}" if isinstance(v, float) and len(str(v)) > 8 else str(v)
        for key, v in point.items()
    }
    text = "".join(f"{name}={value.replace(', ', '-').strip('[]')[-24:]}," for name, value in parts.items())
    return re.sub(r"[^A-Za-z0-9=,._+-]", "_", text)[:120]


def stacks_of(trials: Sequence[Trial], most: int | None, ranks: int) -> list[list[Trial]]:
    """Even stacks of trials of one shape, enough of them for every rank, in the order of their first trials."""
    shapes: dict[int, list[Trial]] = {}
    for trial in trials:
        shapes.setdefault(id(trial.plan), []).append(trial)
    stacks = []
    for alike in shapes.values():
        size = largest_stack(alike[0].plan, alike[0].home.images, most) if can_stack(alike[0].plan) else 1
        count = min(len(alike), max(math.ceil(len(alike) / size), math.ceil(ranks / len(shapes))))
        stacks += [alike[n * len(alike) // count : (n + 1) * len(alike) // count] for n in range(count)]
    order = {id(trial): n for n, trial in enumerate(trials)}
    return sorted(stacks, key=lambda stack: order[id(stack[0])])
