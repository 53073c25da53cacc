"""A run's folder, for the one who writes to it: choosing it, refusing another run's, and mending it."""

import glob
import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from ..console import notice, option, shell_quoted
from ..data.images import ImageSet
from ..data.sources import IN_MEMORY
from ..errors import InputError
from ..hardware import Hardware, device_name
from ..runs.curves import CurveFiles
from ..runs.folder import (
    CHECKPOINT,
    CONFIG,
    DIVERGED,
    EVENTS,
    FAILED,
    FORMAT,
    MANIFEST,
    METRICS,
    OTHER_EVENTS,
    RESULT,
    TEST_SET,
    read_record,
)
from ..runs.scored_data import keep_test_set
from ..runs.state import State, has_content, state_of
from ..settings.identity import Identity, differences, file_digest, identity_of, short_hash
from ..settings.parsing import Settings
from ..storage import PARTIAL, write_atomically, write_json, writing


@dataclass(frozen=True)
class Home:
    folder: Path
    settings: Settings
    identity: Identity
    images: ImageSet

    def state(self) -> State:
        """Refuses a folder that holds anything but this very run."""
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise InputError(f"run_dir {folder} is a file, not a folder")
        state = state_of(folder)
        if state.manifest:
            changed = differences(state.manifest["identity"], self.identity)
            if "data" in changed:
                changed["data"] = f"data: {state.manifest['dataset']} there, other images ({self.images.name}) here"
            if state.kind != "finished" or self.identity == state.identity:
                changed.pop("trainer.precision", None)  # a run may go on with whatever the next machine has
            if changed:
                listed = "".join(f"\n  {line}" for line in changed.values())
                advice = f"Choose another {option('--run_dir', 'run_dir')}." + self.how_to_extend(state, changed)
                raise InputError(f"{folder} holds another run, and is left as it is:{listed}\n{advice}")
        others = [path.name for path in folder.glob("*") if not path.name.startswith(".") and path.name != FAILED]
        is_ours = state.manifest or MANIFEST in others or state.points or (state.config and METRICS in others)
        if others and not is_ours:
            raise InputError(f"{folder} is not a run folder and is not empty: it holds {min(others)}. Choose another.")
        return state

    def how_to_extend(self, state: State, changed: dict[str, str]) -> str:
        more = self.settings["trainer.max_epochs"] - state.result["epochs"] if state.result else 0
        if list(changed) != ["trainer.max_epochs"] or more <= 0:
            return ""
        call, flag = (
            f"Run.open({str(self.folder)!r}).extend({more})",
            f"--ckpt_path {shell_quoted(self.folder / CHECKPOINT)}",
        )
        return f" To train this one for longer, {option(f'add {flag} too, or in Python call {call}', f'call {call}')}."

    def mend(self, state: State) -> None:
        """Write what is missing or wrong, and what the coming sitting needs. Call it with the lock held."""
        finished, folder = state.kind == "finished", self.folder
        if finished and not state.faults:
            return
        if state.faults:
            found = ", and ".join(f"{name} {fault}" for name, fault in state.faults.items())
            cure = "Repaired from it" if finished else "Going on from it" if state.checkpoint else "Training it again"
            notice(f"In {folder}, {found}. The checkpoint decides. {cure}.")
        for name in (MANIFEST, CONFIG, RESULT):
            if name in state.faults or not state.manifest:
                set_aside(folder / name)
        if MANIFEST in state.faults or not state.manifest:
            write_json(folder / MANIFEST, {"format": FORMAT, "dataset": self.images.name, "identity": self.identity})
        if CONFIG in state.faults or not finished:
            stand_in = {"data.source": "sample"} if self.images.name == "sample" else {}
            write_atomically(folder / CONFIG, self.settings.changed(stand_in).as_yaml())
        if self.settings["data.source"] == IN_MEMORY and (TEST_SET in state.faults or not state.checkpoint):
            keep_test_set(folder, self.images)
        if finished and state.faults.keys() & {METRICS, EVENTS}:
            CurveFiles(folder, state.points, self.settings.shown())
        for leftover in (*folder.glob(f".*{PARTIAL}"), *folder.glob(DIVERGED), *folder.glob(FAILED)):
            leftover.unlink()

    def vacate(self) -> None:
        """After a failure before anything was saved, free the folder for the corrected command."""
        if not (self.folder / CHECKPOINT).exists() and not any(self.folder.glob("*.old")):
            for path in (
                *self.folder.glob(f"{EVENTS}.*"),
                *(self.folder / name for name in (METRICS, OTHER_EVENTS, TEST_SET, CONFIG, MANIFEST)),
            ):
                path.unlink(missing_ok=True)

    def why_not_trained(self, state: State, hardware: Hardware) -> str:
        if is_stand_in(state, hardware):
            return (
                f"WARNING: {self.folder} was trained on the CPU, not on this {device_name(hardware.device)}, and the "
                "figures below are the CPU's. To train on the GPU, choose another run folder, or name none."
            )
        others = option("--run_dir or --seed_everything", "run_dir or seed_everything")
        note = " A net's first weights are not part of a run's identity." * (self.settings.net is not None)
        return f"{self.folder} is finished.{note} To train afresh, delete it, or choose another {others}."


def find_home(settings: Settings, images: ImageSet, hardware: Hardware) -> Home:
    if settings["run_dir"] and (manifest := read_record(Path(settings["run_dir"], MANIFEST).expanduser(), "identity")):
        images = images.as_stored(manifest["identity"].get("data"))
    identity = identity_of(settings, images)
    if settings["ckpt_path"]:
        identity |= starting_point(settings, identity)
    folder = Path(settings["run_dir"] or f"runs/{settings.name}-{short_hash(identity)}").expanduser()
    home = Home(folder, settings, identity, images)
    if not settings["run_dir"] and hardware.device.type == "cuda" and is_stand_in(home.state(), hardware):
        home = replace(home, folder=folder.with_name(f"{folder.name}-gpu"))
        notice(f"{folder} was trained on the CPU. Now that there is a GPU, the run is {home.folder}.")
    return home


def starting_point(settings: Settings, identity: Identity) -> Identity:
    """The content of ckpt_path is part of a run's identity. Once that file is gone, the run's folder remembers it."""
    start, named = Path(settings["ckpt_path"]).expanduser(), Path(settings["run_dir"] or "").expanduser()
    is_own = settings["run_dir"] and start.resolve() == (named / CHECKPOINT).resolve()
    if start.is_file() and not is_own:
        return {"ckpt_path": file_digest(start)}
    for folder in [named] if settings["run_dir"] else sorted(Path("runs").glob(f"{glob.escape(settings.name)}-*")):
        state = state_of(folder)
        known = {key: value for key, value in (state.identity or {}).items() if key == "ckpt_path"}
        is_it = settings["run_dir"] or state.identity == identity | known
        if state.checkpoint and (is_own or (is_it and state.config.get("ckpt_path") == settings["ckpt_path"])):
            return known
    raise InputError(f"ckpt_path: there is no checkpoint at {start}")


def is_stand_in(state: State, hardware: Hardware) -> bool:
    """Whether the CPU finished a run that would now get a GPU, as after changing a Colab runtime."""
    return hardware.device.type == "cuda" and state.result is not None and state.result["device"] == "cpu"


def set_aside(path: Path) -> None:
    """Keep a file that cannot be made again, under a name that is not read."""
    with writing(path):
        if has_content(path):
            names = (path.with_name(f"{path.name}.{n}.old") for n in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
        path.unlink(missing_ok=True)
