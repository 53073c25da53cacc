"""Finding runs under some paths, and grouping those that differ only in seed."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.reading.files import natural_order
from ..errors import InputError
from ..runs.folder import CHECKPOINT, MANIFEST
from ..runs.state import State, state_of
from ..settings.identity import file_digest
from .comparison import Comparison
from .statistics import Group, note_differences

MAX_DEPTH = 3


def run_folders(path: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    if (path / MANIFEST).exists() or (path / CHECKPOINT).exists():
        yield path
    elif depth and path.is_dir():
        for inner in sorted(path.iterdir(), key=lambda inner: natural_order(inner.name)):
            yield from run_folders(inner, depth - 1)


def without_seed(state: State) -> dict[str, Any]:
    """A run that extends a finished one of its own seed is known by that one's settings, not by its weights."""
    identity = dict(state.identity or {})
    seed, start = identity.pop("seed_everything", 0), Path(state.config.get("ckpt_path") or "").expanduser()
    with suppress(InputError, OSError):
        if start.name == CHECKPOINT and file_digest(start) == identity.get("ckpt_path"):
            earlier = state_of(start.parent)
            is_extended = earlier.result and (earlier.identity or {}).get("seed_everything", 0) == seed
            identity |= {"ckpt_path": without_seed(earlier)} if is_extended else {}
    return identity


def compare(paths: Sequence[Path]) -> Comparison:
    folders: dict[Path, Path] = {}
    for path in paths:
        if not (found := list(run_folders(path))):
            raise InputError(f"{path} {'holds no run folder' if path.exists() else 'does not exist'}")
        folders |= {folder.resolve(): folder for folder in found}
    names = Counter(folder.name for folder in folders)
    groups, seen, notes = dict[str, Group](), dict[tuple[str, int], Path](), []
    for place, folder in folders.items():
        try:
            state = state_of(folder)
        except InputError as error:
            notes.append(f"{folder} is left out: {error}")
            continue
        if not state.result:
            notes.append(f"{folder} is left out: it {'diverged' if state.kind == 'diverged' else 'is not finished'}.")
            continue
        identity, seed = without_seed(state), (state.identity or {}).get("seed_everything", 0)
        key = json.dumps([identity, state.result["device"], state.result["precision"]], sort_keys=True)
        if (twin := seen.setdefault((key, seed), folder)) != folder:
            notes.append(f"{folder} is left out: it repeats {twin}, with the same seed.")
            continue
        groups.setdefault(key, Group({"run": place.name if names[place.name] == 1 else str(folder)})).add(folder, state)
    if not groups:
        raise InputError(" ".join(["There is no finished run to compare.", *notes[:3]]))
    note_differences(list(groups.values()))
    for group in groups.values():
        group.point |= group.differences
    return Comparison(list(groups.values()), notes)
