"""Running a sweep's trials. Processes share them out by taking each trial's lock, so they need no other link."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from ..api import Run
from ..console import notice
from ..data.sources import SAMPLE_WARNING
from ..errors import Diverged, FolderBusy, InputError, check_range
from ..runs.folder import DIVERGED, FORMAT, MANIFEST, RESULT, read_record
from ..settings.yaml_files import PRESETS, find_config, read_yaml
from ..storage import write_json
from ..training.launch import launch
from ..training.progress import quiet_lightning
from .plan import Trial, plan_trials
from .results import SWEEP_MANIFEST, Sweep

TORCHRUN = ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")


def run_sweep(
    config: str | Path | Mapping[str, Any] = "depth",
    sweep_dir: str | Path | None = None,
    max_seconds: float | None = None,
) -> Sweep:
    """Run the trials that are still missing, for at most `max_seconds`, and write the comparison.

    `config` is a sweep file, the name of a shipped one, or a dict with the same keys.
    """
    if max_seconds is not None:
        check_range("max_seconds", max_seconds, 0)
    deadline = time.monotonic() + (math.inf if max_seconds is None else max_seconds)
    file = Path("sweep") if isinstance(config, Mapping) else find_config(config, PRESETS / "sweeps")
    spec = config if isinstance(config, Mapping) else read_yaml(file)
    folder = Path(sweep_dir or Path("sweeps", file.stem)).expanduser()
    if (folder / MANIFEST).exists():
        raise InputError(f"{folder} is a run folder. Choose another sweep_dir.")
    if (folder / SWEEP_MANIFEST).exists():
        read_record(folder / SWEEP_MANIFEST)
    with on_our_own() as (rank, card):
        try:
            with quiet_lightning():
                trials = plan_trials(spec, file.parent, folder, card)
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        listed = [{"folder": trial.folder.name, "setting": trial.point, "seed": trial.seed} for trial in trials]
        write_json(folder / SWEEP_MANIFEST, {"format": FORMAT, "trials": listed})
        if rank == 0:
            notice(f"{len(trials)} trials in {folder}, {len(remaining(trials))} to run.")
            for fallback in {trial.fallback for trial in trials if trial.fallback}:
                notice(fallback)
            if any(trial.images.name == "sample" for trial in trials):
                notice(SAMPLE_WARNING)
        while work_through(trials, deadline) and rank == 0:
            time.sleep(0.5)  # the first rank waits for the trials that others hold, and takes over if they die
    sweep = Sweep(folder)
    if rank == 0:
        sweep.write_summary()
    return sweep


@contextmanager
def on_our_own() -> Iterator[tuple[int, int]]:
    """Hide torchrun from Lightning, which would join the ranks in one run. Gives the rank and the local rank."""
    hidden = {name: os.environ.pop(name) for name in TORCHRUN if name in os.environ}
    try:
        yield int(hidden.get("RANK", 0)), int(hidden.get("LOCAL_RANK", 0))
    finally:
        os.environ.update(hidden)


def is_over(trial: Trial) -> bool:
    return (trial.folder / RESULT).exists() or (trial.folder / DIVERGED).exists()


def remaining(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if not is_over(trial)]


def work_through(trials: list[Trial], deadline: float) -> bool:
    """Run every open trial that nobody else holds. Returns whether some were held."""
    started, open_at_start, held = time.monotonic(), remaining(trials), False
    for trial in open_at_start:
        if time.monotonic() >= deadline:
            return False
        if is_over(trial):
            continue
        try:
            run = Run(launch(trial.settings, trial.images, verbose=False, deadline=deadline, claim=True))
            outcome = f"validation {run.result['val_accuracy']:.2%}" if run.finished else "out of time, saved"
        except FolderBusy:
            held = True
            continue
        except Diverged:
            outcome = "diverged"
        left = len(remaining(open_at_start))
        pace = (time.monotonic() - started) / max(1, len(open_at_start) - left)
        estimate = f", about {timedelta(seconds=round(pace * left))} left" if left else ""
        notice(f"[{len(trials) - left}/{len(trials)}] {trial.folder.name}: {outcome}{estimate}")
    return held
