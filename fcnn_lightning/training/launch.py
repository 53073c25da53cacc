"""From settings to a run folder: start the run, resume it, or find it finished."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..console import notice
from ..data.datamodule import FashionMNISTDataModule
from ..data.images import ImageSet
from ..data.sources import SAMPLE_WARNING
from ..errors import Diverged, FolderBusy, InputError, Interrupted, RunFailed
from ..runs.curves import EVENTS
from ..runs.folder import CHECKPOINT, CONFIG, DIVERGED, FORMAT, MANIFEST, METRICS, RESULT, RUN_KEY, read_checkpoint
from ..runs.lock import locked
from ..runs.run import Run
from ..storage import PARTIAL, write_atomically, write_json
from .checkpoints import OUT_OF_TIME, Paused
from .config import Settings, from_python
from .identity import Identity, check_folder, check_start, identity_of, short_hash
from .job import Job
from .progress import quiet_lightning


def train(
    config: str | Path | None = "a100",
    overrides: Mapping[str, Any] | None = None,
    *,
    run_dir: str | Path | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train with a preset or a YAML file, and dotted overrides such as `{"model.lr": 0.2}`.

    The same call again resumes the run, or returns it if it is finished. Raises InputError or RunFailed.
    """
    overrides = dict(overrides or {}) | ({"run_dir": str(run_dir)} if run_dir else {})
    listed = overrides.get("trainer.callbacks")
    if isinstance(listed, list) and all(isinstance(item, Callback) for item in listed):
        callbacks = [*overrides.pop("trainer.callbacks"), *callbacks]
    run = launch(replace(from_python(config, overrides), callbacks=callbacks))
    if is_main_process():
        print(run.summary())
    return run


def is_main_process() -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def launch(
    settings: Settings,
    images: ImageSet | None = None,
    verbose: bool = True,
    deadline: float = math.inf,
    claim: bool = False,
) -> Run:
    """`images` spares reading the data again. At `deadline`, on the monotonic clock, the run is saved and left.

    With `claim`, the caller wants to be the one who trains it: a run that is found finished raises FolderBusy.
    """
    data = FashionMNISTDataModule(**settings.section("data"), seed=settings["seed_everything"])
    if images is not None:
        data.images = images
    identity = identity_of(settings, data.images)
    folder = Path(settings["run_dir"] or f"runs/{settings.name}-{short_hash(identity)}").expanduser()
    check_folder(folder, identity, data.images.name)
    if (folder / RESULT).exists():
        if verbose:
            notice(
                f"{folder} is finished. To train afresh, delete it, or choose another --run_dir or --seed_everything."
            )
        return found_finished(folder, claim)

    start, batches_done, news = find_start(settings, folder, identity)
    with quiet_lightning():
        job = Job(settings, data, folder, identity, batches_done, verbose)
        job.checkpoints.deadline = min(deadline, job.checkpoints.deadline)
        writes = job.trainer.is_global_zero
        with locked(folder) if writes else nullcontext():
            if writes:
                check_folder(folder, identity, data.images.name)  # another process may have been here meanwhile
                if (folder / RESULT).exists():
                    return found_finished(folder, claim)
                prepare_folder(folder, settings, identity, data.images.name)
            if writes and verbose:
                news += [SAMPLE_WARNING] * (data.source == "sample")  # a stand-in has been announced already
                notice("\n".join(filter(None, [*job.opening(), f"run        {folder}", job.hardware.fallback, *news])))
            with explaining_failures(folder, writes):
                result = job.run(start)
                if writes:
                    write_json(folder / RESULT, result)
    if job.checkpoints.stop and (folder / RESULT).exists():
        raise Interrupted(f"Interrupted, but {folder} is finished.", job.checkpoints.stop)
    return Run(folder)


def found_finished(folder: Path, claim: bool) -> Run:
    if claim:
        raise FolderBusy(f"{folder} was finished by another process")
    return Run.open(folder)


def find_start(settings: Settings, folder: Path, identity: Identity) -> tuple[Path | None, int, list[str]]:
    """The checkpoint to go on from, the batches of its epoch that are done, and what to tell the user."""
    given = Path(settings["ckpt_path"]).expanduser() if settings["ckpt_path"] else None
    start = folder / CHECKPOINT if (folder / CHECKPOINT).exists() else given
    if start is None:
        return None, 0, []
    checkpoint = read_checkpoint(start)
    record, epochs = checkpoint[RUN_KEY], settings["trainer.max_epochs"]
    changes = check_start(start, record["identity"], identity)
    is_over = 0 <= epochs <= record["epoch"] or 0 <= settings["trainer.max_steps"] <= checkpoint["global_step"]
    if start == given and changes and is_over:
        raise InputError(f"{start} has no training left to apply changes to. Raise trainer.max_epochs or max_steps.")
    news = [f"Resuming from {start}, after update {checkpoint['global_step']:,}."]
    return start, record["batches"], news + [f"Changed from here on: {change}" for change in changes]


def prepare_folder(folder: Path, settings: Settings, identity: Identity, dataset: str) -> None:
    if not (folder / MANIFEST).exists():
        write_json(folder / MANIFEST, {"format": FORMAT, "dataset": dataset, "identity": identity})
    if dataset == "sample":  # also where it stood in for the full set
        settings = replace(settings, values=settings.values | {"data.source": "sample"})
    write_atomically(folder / CONFIG, settings.as_yaml())
    for leftover in (*folder.glob(f".*{PARTIAL}"), *folder.glob(DIVERGED)):
        leftover.unlink()


@contextmanager
def explaining_failures(folder: Path, writes: bool) -> Iterator[None]:
    try:
        yield
    except Paused as pause:
        if pause.reason != OUT_OF_TIME:
            raise Interrupted(f"Stopped, and saved in {folder}. Run it again to resume.", pause.reason) from None
    except Diverged as error:
        if writes:
            write_atomically(folder / DIVERGED, f"{error}\n")
        raise
    except (MisconfigurationException, ValueError, RuntimeError, MemoryError) as error:
        explained = explain(error)
        if writes and isinstance(explained, InputError | RunFailed) and not (folder / CHECKPOINT).exists():
            for path in (*folder.glob(f"{EVENTS}.*"), folder / METRICS, folder / CONFIG, folder / MANIFEST):
                with suppress(OSError):
                    path.unlink()  # nothing was saved, so the folder is free for the corrected command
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
