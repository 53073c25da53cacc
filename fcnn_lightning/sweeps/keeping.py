"""`keep: best`: dropping the weights of trials that did not win."""

from collections.abc import Sequence
from contextlib import suppress

from ..errors import FolderBusy
from ..runs.folder import CHECKPOINT, RESULT, TEST_SET
from ..runs.lock import locked
from ..storage import write_json
from ..training.run_folder import set_aside
from .plan import Trial
from .results import Sweep


def keep_winners(trials: Sequence[Trial], sweep: Sweep) -> list[Trial]:
    """Drop the weights of the trials that lost in `sweep`, and return the others."""
    winning = set(sweep._winning_folders())
    drop_weights([trial for trial in trials if trial.run_folder.path not in winning])
    return [trial for trial in trials if trial.run_folder.path in winning]


def drop_weights(trials: Sequence[Trial]) -> None:
    """The result says so first, so that the folder is never taken for a damaged one."""
    for trial in trials:
        if (checkpoint := trial.run_folder.path / CHECKPOINT).exists():
            with suppress(FolderBusy), locked(trial.run_folder.path):
                if (state := trial.run_folder.state()).result:
                    trial.run_folder.repair(state)
                    write_json(trial.run_folder.path / RESULT, state.result | {"weights_dropped": True})
                if state.kind in ("finished", "diverged"):
                    checkpoint.unlink()
                    (trial.run_folder.path / TEST_SET).unlink(missing_ok=True)  # there is nothing left to score on it


def want_weights(trials: Sequence[Trial]) -> list[Trial]:
    """Open those again whose weights were dropped: with more seeds or another grid, a loser can become the winner."""
    reopened = []
    for trial in trials:
        if (state := trial.run_folder.state()).result and not state.checkpoint:
            set_aside(trial.run_folder.path / RESULT)
            reopened.append(trial)
    return reopened
