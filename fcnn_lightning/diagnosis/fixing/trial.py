"""Running a script for a few seconds, to see how fast it trains and how its loss falls.

Each script gets a new process, so that neither inherits the other's imports, memory or half-trained model.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch

from ..guard import guarding_files
from ..observer import Observer
from ..script import as_main
from ..session import describe_fast_path, run_watched
from ..timeline import Update, steady

SHOWN_OUTPUT = 2000  # characters, of a process that died
GRACE = 120  # seconds for a process to start and to end, besides its own limits


@dataclass(frozen=True)
class Limits:
    updates: float
    seconds: float
    timeout: float


@dataclass
class Trial:
    ending: str
    crash: str | None = None
    crash_line: str | None = None
    batch_size: int = 0
    start_seconds: float = 0.0  # until the first update had ended
    rate: float | None = None  # samples a second, without the start and without evaluation
    has_evaluated: bool = False
    replayed_updates: int = 0
    why_not_replayed: str | None = None
    # For each update:
    samples: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # for one sample; empty if they could not be seen


def run_trial(script: Path, arguments: Sequence[str], limits: Limits, batch_size: int, home: Path) -> Trial:
    """In this process. `batch_size` serves where no DataLoader tells, and `home` has the modules that it imports."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):  # so that both scripts start from the same weights
        seed(0)
    with as_main(script, arguments) as run, guarding_files() as guard:
        sys.path.insert(1, str(home))
        seen = Observer(limits.updates, limits.seconds, counts_only=True)
        seen.usual_size = batch_size
        m = run_watched(run, seen, guard, limits.timeout)

    trial, updates = Trial(m.ending, m.crash, m.crash_line, seen.batch_size), seen.timeline.updates
    describe_fast_path(seen, m)
    trial.replayed_updates, trial.why_not_replayed = m.replayed_updates, m.why_not_replayed
    trial.has_evaluated = any(reading.samples for reading in seen.readings.values())
    if timed := steady(updates):
        trial.start_seconds = updates[0].total_seconds
        trial.rate = sum(update.images for update in timed) / sum(update.total_seconds for update in timed)
        trial.samples = [update.images for update in updates]
        if all(update.losses for update in updates):
            trial.losses = [loss_of_a_sample(update, seen) for update in updates]
    return trial


def loss_of_a_sample(update: Update, seen: Observer) -> float:
    total = sum(loss.item() for loss in update.losses)
    if seen.loss_is_summed:
        return total / update.images
    return total if seen.loss_is_divided else total / len(update.losses)


def trial_in_new_process(script: Path, arguments: Sequence[str], limits: Limits, batch_size: int, home: Path) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        result, output = Path(folder, "trial.json"), Path(folder, "output.txt")
        order = [str(script), list(arguments), asdict(limits), batch_size, str(home), str(result)]
        command = [sys.executable, "-m", __name__, json.dumps(order)]
        with output.open("wb") as file:
            try:
                subprocess.run(command, stdout=file, stderr=file, timeout=limits.seconds + limits.timeout + GRACE)
            except subprocess.TimeoutExpired:
                return Trial("hung", "It could not be stopped in time, and was killed.")
        if not result.exists():
            last_words = output.read_text(errors="replace")[-SHOWN_OUTPUT:].strip()
            return Trial("died", f"Its process ended without a result. {last_words}")
        return Trial(**json.loads(result.read_text()))


def main() -> None:
    script, arguments, limits, batch_size, home, result = json.loads(sys.argv[1])
    trial = run_trial(Path(script), arguments, Limits(**limits), batch_size, Path(home))
    Path(result).write_text(json.dumps(asdict(trial)))


if __name__ == "__main__":
    main()
