"""Running a sweep's trials. Processes share them out by taking their locks, so they need no other link."""

import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from ..console import counted, notice
from ..data.sources import SAMPLE_WARNING
from ..errors import FolderBusy, InputError, OutOfMemory, check_range
from ..runs.folder import DIVERGED, FAILED, FORMAT, MANIFEST, RESULT, SWEEP_MANIFEST, read_record
from ..runs.lock import locked
from ..settings.yaml_files import PRESETS, find_config, read_yaml
from ..storage import write_atomically, write_json
from ..training.advice import before_training
from ..training.home import is_stand_in
from ..training.launch import launch_trials
from ..training.progress import quiet_lightning
from .keeping import drop_weights, want_weights
from .plan import Planner, Trial, stacks_of
from .results import Sweep
from .search import ROUND, Searcher
from .spec import Spec, check_spec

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
    given = config if isinstance(config, Mapping) else read_yaml(file)
    folder = Path(sweep_dir or Path("sweeps", file.stem)).expanduser()
    if (folder / MANIFEST).exists():
        raise InputError(f"{folder} is a run folder. Choose another sweep_dir.")
    if not read_record(folder / SWEEP_MANIFEST) and any(folder.glob(f"*/{MANIFEST}")):
        notice(f"In {folder}, {SWEEP_MANIFEST} is missing, empty or cut off. Writing it again.")
    with on_our_own() as (rank, card, ranks), quiet_lightning():
        try:
            planner = Planner(spec := check_spec(given), file.parent, folder, card)
            searcher = spec.search and Searcher(planner, spec.search)
            rounds = searcher.rounds() if searcher else [planner.grid()]
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        about = {"space": searcher.space} if searcher else {}
        if searcher and rank == 0:
            notice(f"Trying {counted(searcher.search.trials, 'setting')}, {ROUND} a round, then confirming the best.")
        worker, trials = Worker(spec, deadline, rank, ranks), dict[Path, Trial]()
        for planned in rounds:
            new = [trials.setdefault(t.home.folder, t) for t in planned if t.home.folder not in trials]
            todo = worker.survey(new, folder)
            manifest = {"format": FORMAT, "trials": [trial.listed() for trial in trials.values()]} | about
            write_json(folder / SWEEP_MANIFEST, manifest)
            # The first rank waits for the trials that others hold, and takes over if they die. In a search, all do.
            if not worker.work_through(todo, wait=rank == 0 or bool(searcher)):
                break
            if spec.keep == "best" and rank == 0:
                winners = Sweep(folder, manifest)._winning_folders()
                drop_weights([trial for place, trial in trials.items() if place not in winners])
        sweep = Sweep(folder, manifest, nets={place: trial.home.settings.net for place, trial in trials.items()})
        if (
            rank == 0
            and time.monotonic() < deadline
            and (reopened := want_weights([trials[f] for f in sweep._winning_folders()]))
        ):
            notice("The winner's weights were dropped when it had not won, so it is trained again.")
            worker.work_through(reopened, wait=True)
            sweep = Sweep(folder, manifest, sweep._nets)
    if rank == 0:
        sweep.write_summary()
    return sweep


@contextmanager
def on_our_own() -> Iterator[tuple[int, int, int]]:
    """Hide torchrun from Lightning, which would join the ranks in one run. Gives rank, local rank and count."""
    hidden = {name: os.environ.pop(name) for name in TORCHRUN if name in os.environ}
    try:
        yield int(hidden.get("RANK", 0)), int(hidden.get("LOCAL_RANK", 0)), int(hidden.get("WORLD_SIZE", 1))
    finally:
        os.environ.update(hidden)


class Worker:
    def __init__(self, spec: Spec, deadline: float, rank: int, ranks: int) -> None:
        self.most, self.deadline, self.rank, self.ranks = spec.stack, deadline, rank, ranks
        self.said: set[str] = set()
        self.count = 0  # of the trials so far

    def survey(self, trials: Sequence[Trial], folder: Path) -> list[Trial]:
        """Refuse foreign folders, mend finished ones, say what there is to say, and return those still to run."""
        states = [trial.home.state() if trial.home.folder.exists() else None for trial in trials]
        todo = [t for t, state in zip(trials, states) if not state or state.kind in ("new", "unfinished")]
        self.count += len(trials)
        if self.rank or not trials:  # a search may draw only settings that it has tried
            return todo
        words = [f"{counted(len(trials), 'trial')} in {folder}, {len(todo):,} to run."]
        for trial, state in zip(trials, states):
            if state and state.kind == "finished" and state.faults:
                with suppress(FolderBusy), locked(trial.home.folder):
                    trial.home.mend(trial.home.state())
            words += [trial.plan.hardware.fallback or "", SAMPLE_WARNING * (trial.home.images.name == "sample")]
            if state and is_stand_in(state, trial.plan.hardware):
                words.append(
                    "WARNING: finished trials here were trained on the CPU. For the GPU's, choose another sweep_dir."
                )
        advice = {
            text[:9]: text for trial in todo for text in before_training(trial.home.settings, trial.plan.timetable)
        }
        for text in dict.fromkeys([*words, *advice.values()]):
            if text and (text is words[0] or text not in self.said):
                notice(text)
                self.said.add(text)
        return todo

    def work_through(self, todo: Sequence[Trial], wait: bool) -> bool:
        """Run every stack that nobody else holds. Returns whether the time sufficed."""
        queue, started, left = deque(stacks_of(todo, self.most, self.ranks)), time.monotonic(), len(todo)
        held = 0
        while queue and time.monotonic() < self.deadline:
            stack = queue.popleft()
            try:
                reached = {home.folder for home in launch_trials([trial.home for trial in stack], self.deadline)}
            except FolderBusy:
                queue += [stack] * wait
                if (held := held + 1) > len(queue) > 0:
                    time.sleep(0.5)
                continue
            except OutOfMemory as error:
                if (half := len(stack) // 2) > 0:
                    notice(f"A stack of {len(stack)} trials ran out of memory. Trying half as many at once.")
                    queue.extendleft([stack[half:], stack[:half]])
                    continue
                write_atomically(stack[0].home.folder / FAILED, f"{error}\n")
                reached = {stack[0].home.folder}
            held, outcomes = 0, [outcome_of(trial.home.folder) for trial in stack]
            if others := [t for t, outcome in zip(stack, outcomes) if not outcome and t.home.folder not in reached]:
                queue += [others] * wait
            left -= len(stack) - len(others)
            pace = (time.monotonic() - started) / max(1, len(todo) - left)
            estimate = f", about {timedelta(seconds=round(pace * left))} left" if left else ""
            for n, (trial, outcome) in enumerate(zip(stack, outcomes), self.count - left - len(stack) + 1):
                if trial.home.folder in reached:
                    notice(f"[{n}/{self.count}] {trial.home.folder.name}: {outcome or 'out of time, saved'}{estimate}")
        return time.monotonic() < self.deadline


def outcome_of(folder: Path) -> str | None:
    if result := read_record(folder / RESULT, "val_accuracy"):
        return f"validation {result['val_accuracy']:.2%}"
    return "diverged" if (folder / DIVERGED).exists() else "out of memory" if (folder / FAILED).exists() else None
