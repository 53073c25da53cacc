"""From settings to a run folder: start the run, resume it, or find it finished."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..console import notice
from ..data.datamodule import FashionMNISTDataModule
from ..data.images import ImageSet
from ..data.sources import SAMPLE_WARNING, remembered_source
from ..errors import Diverged, FolderBusy, InputError, Interrupted, RunFailed
from ..runs.folder import CHECKPOINT, DIVERGED, RESULT, RUN_KEY, read_checkpoint
from ..runs.lock import locked
from ..runs.state import State
from ..settings.identity import check_start
from ..settings.parsing import Settings
from ..storage import write_atomically, write_json
from .home import Home, find_home
from .plan import Plan, make_plan
from .progress import opening, quiet_lightning
from .sitting import sit
from .stopping import OUT_OF_TIME, Paused, Stopping


def make_data(settings: Settings, images: ImageSet | None = None) -> FashionMNISTDataModule:
    data = FashionMNISTDataModule(**settings.section("data"), seed=settings["seed_everything"])
    data.images = images or remembered_source(data.source, data.root, data.download, data.mirrors)
    return data


def launch(
    settings: Settings,
    images: ImageSet | None = None,
    verbose: bool = True,
    deadline: float = math.inf,
    claim: bool = False,
) -> Path:
    """Returns the folder. At `deadline`, on the monotonic clock, the run is saved and left.

    With `claim`, the caller wants to be the one who trains it: a run that is found finished raises FolderBusy.
    """
    with leaving_nothing_behind(), quiet_lightning():
        return carry_on(settings, images, verbose, Stopping(deadline), claim)


def carry_on(settings: Settings, images: ImageSet | None, verbose: bool, stopping: Stopping, claim: bool) -> Path:
    data = make_data(settings, images)
    plan = make_plan(settings, data)
    home, writes = find_home(settings, data.images, plan.hardware), plan.hardware.is_first
    state = home.state()
    is_done = state.kind == "finished" and not state.faults
    with locked(home.folder) if writes and not is_done else nullcontext():
        state = state if is_done else home.state()  # another process may have been here meanwhile
        if state.kind == "finished":
            if writes:
                home.mend(state)
            if claim:
                raise FolderBusy(f"{home.folder} was finished by another process")
            if verbose and writes:
                notice(home.why_not_trained(state, plan.hardware))
            return home.folder
        start, plan, news = find_start(home, state, plan)
        if writes:
            home.mend(state)
        if writes and verbose:
            news += [SAMPLE_WARNING] * (data.source == "sample")  # a stand-in has been announced already
            lines = [*opening(plan, data), f"run        {home.folder}", plan.hardware.fallback, *news]
            notice("\n".join(filter(None, lines)))
        with explaining_failures(home, writes):
            result = sit(plan, data, home, start, stopping, verbose)
            if writes:
                write_json(home.folder / RESULT, result)
            if stopping.signal:
                raise Interrupted(f"Interrupted, but {home.folder} is finished.", stopping.signal)
    return home.folder


def find_start(home: Home, state: State, plan: Plan) -> tuple[Path | None, Plan, list[str]]:
    """The checkpoint to go on from, the plan from there, and what to tell the user."""
    settings = home.settings
    if state.checkpoint:
        start = home.folder / CHECKPOINT
    elif settings["ckpt_path"]:
        start = Path(settings["ckpt_path"]).expanduser()
    else:
        return None, plan, []
    checkpoint = read_checkpoint(start)  # whole, so that damage shows before anything is written
    record, epochs = checkpoint[RUN_KEY], settings["trainer.max_epochs"]
    changes = check_start(start, record["identity"], home.identity)
    is_over = 0 <= epochs <= record["epoch"] or 0 <= settings["trainer.max_steps"] <= checkpoint["global_step"]
    if not state.checkpoint and changes and is_over:
        raise InputError(f"{start} has no training left to apply changes to. Raise trainer.max_epochs or max_steps.")
    news = [f"Resuming from {start}, after update {checkpoint['global_step']:,}."]
    return start, plan.after(record["batches"]), news + [f"Changed from here on: {change}" for change in changes]


@contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    """A Trainer is full of reference cycles, which keep its tensors alive until Python's rare full collection.

    Such a collection is slow because it walks all that was imported. So older objects are set aside meanwhile.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
        torch.cuda.empty_cache()


@contextmanager
def explaining_failures(home: Home, writes: bool) -> Iterator[None]:
    try:
        yield
    except Paused as pause:
        if pause.reason != OUT_OF_TIME:
            raise Interrupted(f"Stopped, and saved in {home.folder}. Run it again to resume.", pause.reason) from None
    except Diverged as error:
        if writes:
            write_atomically(home.folder / DIVERGED, f"{error}\n")
        raise
    except (MisconfigurationException, ValueError, RuntimeError, MemoryError) as error:
        explained = explain(error)
        if writes and isinstance(explained, InputError | RunFailed):
            with suppress(OSError):
                home.vacate()
        if explained is error:
            raise
        raise explained from error


def explain(error: Exception) -> Exception:
    """Turn the failures that a setting causes, but that show only once training starts, into advice."""
    text = str(error).strip()
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        advice = "Lower data.batch_size or model.hidden_size, or set data.resident to false."
        return RunFailed(f"out of memory. {advice} In a notebook, restarting the runtime frees memory too.")
    if isinstance(error, MisconfigurationException) or text.startswith(("`val_check_interval`", "Early stopping")):
        return InputError(f"trainer: {text}")
    return error
