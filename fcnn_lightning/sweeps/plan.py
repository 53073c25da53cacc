"""From a sweep file to its trials, all checked before the first one runs."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..data.images import ImageSet
from ..errors import InputError, check_range
from ..model.assembly import make_preprocess
from ..settings.identity import INCIDENTAL, identity_of, short_hash
from ..settings.parsing import Settings, from_python
from ..settings.yaml_files import flatten
from ..training.home import Home
from ..training.launch import make_data
from ..training.plan import make_plan

MAX_TRIALS = 10_000
RESERVED = ("seed_everything", "run_dir", "ckpt_path")


@dataclass(frozen=True)
class Trial:
    point: dict[str, Any]  # its values of the grid's settings
    seed: int
    settings: Settings
    images: ImageSet
    folder: Path
    fallback: str | None  # hardware that was asked for and is not there


def check_spec(spec: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[Any]], list[int]]:
    """The fixed overrides, the grid and the seeds."""
    if unknown := [key for key in spec if key not in ("base", "set", "grid", "seeds")]:
        raise InputError(f"unknown key {unknown[0]}; a sweep has base, set, grid and seeds")
    for key in ("set", "grid"):
        if not isinstance(spec.get(key) or {}, Mapping):
            raise InputError(f"{key} must map settings to values, as in `{key}: {{model.lr: ...}}`")
    fixed, grid, seeds = flatten(spec.get("set") or {}), flatten(spec.get("grid") or {}), spec.get("seeds", [0])
    for key, values in (*grid.items(), ("seeds", seeds)):
        if not isinstance(values, list) or not values:
            raise InputError(f"{key} is {values!r}; it must be a list of at least one value")
    for seed in seeds:
        if type(seed) is not int or seeds.count(seed) > 1:
            raise InputError(f"seeds is {seeds}; they must be different whole numbers")
        check_range("a seed", seed, 0, 2**32 - 1)
    for key in (*fixed, *grid):
        if key in RESERVED:
            raise InputError(f"{key} is chosen by the sweep, and cannot be in set or grid")
        if key in fixed and key in grid:
            raise InputError(f"{key} is in both set and grid")
    count = len(seeds)
    for values in grid.values():
        count *= len(values)
    check_range("the number of trials", count, 1, MAX_TRIALS)
    return fixed, grid, seeds


def plan_trials(spec: Mapping[str, Any], beside: Path, folder: Path, card: int) -> list[Trial]:
    """Seed by seed, so that a sweep that is cut short has tried every setting equally often."""
    fixed, grid, seeds = check_spec(spec)
    base = str(spec.get("base") or "a100")
    base = str(beside / base) if (beside / base).is_file() else base
    loaded: dict[str, ImageSet] = {}
    trials: dict[str, Trial] = {}
    for values in itertools.product(*grid.values()):
        settings = from_python(base, fixed | dict(zip(grid, values)))
        point = {key: settings.values.get(key, value) for key, value in zip(grid, values)}
        data = make_data(settings, loaded.get(settings["data.source"]))
        loaded[data.source] = data.images
        if not len(data.rows.val):
            raise InputError("data.val_size is 0, but the winner is chosen on validation")
        plan = make_plan(settings, data)
        with torch.device("meta"):
            make_preprocess(settings.section("model") | {"image_shape": data.images.image_shape})
        if settings["trainer.limit_val_batches"] == 0:
            raise InputError("trainer.limit_val_batches is 0, but the winner is chosen on validation")
        if plan.hardware.ranks > 1:
            raise InputError("a trial runs on one device. To use several, start the sweep with torchrun.")
        for seed in seeds:
            seeded = replace(settings, values=settings.values | {"seed_everything": seed})
            identity = identity_of(seeded, data.images)
            key = short_hash(identity | {name: value for name, value in point.items() if name in INCIDENTAL})
            if key in trials:
                raise InputError(f"the grid has the same setting twice: {json.dumps(point)}")
            path = next(folder.glob(f"*-{key}"), folder / f"{slug(point)}seed={seed}-{key}")
            Home(path, seeded, identity, data.images.name).state()
            placed = {"run_dir": str(path)} | (
                {"trainer.devices": [card % torch.cuda.device_count()]}
                if card and plan.hardware.device.type == "cuda"
                else {}
            )
            trials[key] = Trial(
                point, seed, replace(seeded, values=seeded.values | placed), data.images, path, plan.hardware.fallback
            )
    return sorted(trials.values(), key=lambda trial: seeds.index(trial.seed))


def slug(point: Mapping[str, Any]) -> str:
    text = "".join(f"{key.rpartition('.')[2]}={str(value)[-24:]}," for key, value in point.items())
    return re.sub(r"[^A-Za-z0-9=,._+-]", "_", text)[:120]
