"""From settings to a run folder: start the run, resume it, or find it finished."""

import gc
import math
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..console import notice
from ..data.datamodule import FashionMNISTDataModule
from ..data.images import ImageSet
from ..data.sources import SAMPLE_WARNING, remembered_source
from ..errors import Diverged, FolderBusy, InputError, Interrupted, OutOfMemory, RunFailed
from ..runs.folder import CHECKPOINT, RUN_KEY, read_checkpoint
from ..runs.lock import locked
from ..runs.state import State
from ..settings.identity import check_start
from ..settings.parsing import Settings
from .advice import before_training
from .home import Home, find_home
from .plan import Plan, make_plan
from .progress import opening, quiet_lightning
from .sitting import sit
from .stopping import OUT_OF_TIME, Paused, Stopping


def make_data(settings: Settings, images: ImageSet | None = None) -> FashionMNISTDataModule:
    data = FashionMNISTDataModule(**settings.section("data"), seed=settings["seed_everything"])
    data.images = images or remembered_source(data.source, data.root, data.download, data.mirrors)
    return data


def launch(settings: Settings, images: ImageSet | None = None, verbose: bool = True) -> Path:
    """Returns the run's folder."""
    with leaving_nothing_behind(), quiet_lightning():
        return carry_on(settings.with_net(), images, verbose)


def carry_on(settings: Settings, images: ImageSet | None, verbose: bool) -> Path:
    data = make_data(settings, images)
    plan = make_plan(settings, data)
    home, writes = find_home(settings, data.images, plan.hardware), plan.hardware.is_first
    if home.images is not data.images:
        plan = make_plan(settings, data := make_data(settings, home.images))
    state = home.state()
    is_done = state.kind == "finished" and not state.faults
    with locked(home.folder) if writes and not is_done else nullcontext():
        state = state if is_done else home.state()  # another process may have been here meanwhile
        start, plan, news = (None, plan, []) if state.kind == "finished" else find_start(home, state, plan)
        if writes:
            home.mend(state)
        if writes and verbose and state.kind == "finished":
            notice(home.why_not_trained(state, plan.hardware))
        elif writes and verbose:
            news += [SAMPLE_WARNING] * (data.source == "sample")  # a stand-in has been announced already
            lines = [*opening(plan, data), f"run        {home.folder}", plan.hardware.fallback, *news]
            notice("\n".join(filter(None, [*lines, *before_training(settings, plan.timetable)])))
        if state.kind != "finished":
            train_in([home], plan, data, start, Stopping(math.inf), verbose)
    return home.folder


def launch_trials(homes: Sequence[Home], deadline: float) -> list[Home]:
    """Train a sweep's trials together, and return those that this process got to.

    Whoever holds the first has the stack. At `deadline`, on the monotonic clock, they are saved and left.
    """
    with leaving_nothing_behind(), quiet_lightning(), ExitStack() as locks:
        locks.enter_context(locked(homes[0].folder))
        together: dict[Any, list[tuple[Home, State]]] = {}
        for home in homes:
            with suppress(FolderBusy):
                if home is not homes[0]:
                    locks.enter_context(locked(home.folder))
                if (state := home.state()).kind in ("new", "unfinished"):
                    # Only those that were saved together go on together: a kill may fall between two of them.
                    saved = state.checkpoint and state.checkpoint["callbacks"]["Recorder"]["seconds"]
                    together.setdefault(saved, []).append((home, state))
        reached: list[Home] = []
        for group in together.values():
            if not reached or time.monotonic() < deadline:
                carry_on_together(group, Stopping(deadline))
                reached += [home for home, _ in group]
        return reached


def carry_on_together(group: list[tuple[Home, State]], stopping: Stopping) -> None:
    first, state = group[0]
    data = make_data(first.settings, first.images)
    start, plan, _ = find_start(first, state, make_plan(first.settings, data))
    for home, state in group:
        home.mend(state)
    with suppress(Diverged):
        train_in([home for home, _ in group], plan, data, start, stopping, verbose=False)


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


def train_in(
    homes: list[Home], plan: Plan, data: FashionMNISTDataModule, start: Path | None, stopping: Stopping, verbose: bool
) -> None:
    """One sitting, with its failures explained."""
    where = homes[0].folder if len(homes) == 1 else homes[0].folder.parent
    try:
        sit(plan, data, homes, start, stopping, verbose)
    except Paused as pause:
        if pause.reason != OUT_OF_TIME:
            raise Interrupted(f"Stopped, and saved in {where}. Run it again to resume.", pause.reason) from None
    except (MisconfigurationException, ValueError, RuntimeError, MemoryError) as error:
        explained = explain(error)
        if plan.hardware.is_first and isinstance(explained, InputError | RunFailed) and not isinstance(error, Diverged):
            for home in homes:
                with suppress(OSError):
                    home.vacate()
        if explained is error:
            raise
        traceback.clear_frames(error.__traceback__)  # which would keep the memory that ran out
        raise explained from error
    if stopping.signal:
        raise Interrupted(f"Interrupted, but what was training in {where} is finished.", stopping.signal)


def explain(error: Exception) -> Exception:
    """Turn the failures that a setting causes, but that show only once training starts, into advice."""
    text = str(error).strip()
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        advice = "Lower data.batch_size, model.hidden_size or model.members, or set data.resident to false."
        return OutOfMemory(f"out of memory. {advice} In a notebook, restarting the runtime frees memory too.")
    if isinstance(error, MisconfigurationException) or text.startswith(("`val_check_interval`", "Early stopping")):
        return InputError(f"trainer: {text}")
    return error
