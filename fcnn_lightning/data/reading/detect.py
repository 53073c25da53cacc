"""Deciding which files under a path are the data, and giving each its split and role. Two forms are never mixed."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...console import notice
from ...errors import InputError
from ..images import Rows
from . import arrays, csv_table, folders, label_table, parquet
from .files import TAR, File, list_files, members, natural_order, walk
from .names import FORMS, ROLES, SPLIT, VAGUE_ROLES, form_of, names_under, one_set, role_in, spelled, split_in
from .pictures import Adapt, Undecoded, decode_all

EXPECTED = "IDX, CSV, .npz, .npy or parquet files, or a folder of pictures for each class"


def companions(path: Path, other_splits: bool) -> tuple[list[Path], list[Path]]:
    """A file, with its labels' file and, if asked, the files of its other splits; and like files that are not used."""

    def family(name: str) -> str:
        name = re.sub(r"[-._]idx\d.*", "idx", spelled(name))
        name = SPLIT.sub("*", name) if other_splits else name
        is_array = form_of(File(path)) in ("IDX", "npz", "npy")
        return re.sub(rf"(?<![a-z])({'|'.join(ROLES.values())})(?=idx|[^a-z])", "#", name) if is_array else name

    def start(name: str) -> str:
        return family(name).partition("*")[0]

    def splits(names: Sequence[str]) -> set[str | None]:
        return {split_in([name]) for name in names}

    alike = [
        n for n in sorted(os.listdir(path.parent), key=natural_order) if form_of(File(Path(n))) == form_of(File(path))
    ]
    names = [name for name in alike if family(name) == family(path.name)]
    others = [name for name in alike if splits([name]) - splits(names) - {None}]
    if not other_splits or len(splits(names)) > 1 or None in splits(names):
        others = []
    near = [name for name in others if start(name) == start(path.name)]
    if len({family(name) for name in near}) == 1:  # such as mnist_test beside mnist_train_small
        names, others = names + near, []
    return [path.parent / name for name in names], [path.parent / name for name in others]


def neighbourhood(path: Path) -> list[Path]:
    """Every file on disk that reading a path could look at."""
    return list(walk(path)) if path.is_dir() else companions(path, True)[0] if path.exists() else []


def find_files(path: Path, other_splits: bool) -> list[File]:
    named, unused = ([path], []) if path.is_dir() else companions(path, other_splits)
    if unused:
        notice(f"{unused[0]} is not used. If it belongs with {path.name}, give them a folder of their own.")
    files = [file for name in named for file in list_files(name)]
    if not any(map(form_of, files)):  # a tar is slow to look into, so other data goes first
        files += [member for file in files if TAR.fullmatch(file.path.name) for member in members(file)]
    return files


def choose_form(path: Path, files: Sequence[File]) -> tuple[str, list[File]]:
    found: dict[str, list[File]] = {}
    for file in files:
        if form := form_of(file):
            found.setdefault(form, []).append(file)
    if len(found.get("pictures", [])) > 3 and "CSV" in found:
        found["CSV"] = [file for file in found["CSV"] if not label_table.is_narrow(file)]
    found = {form: files for form, files in found.items() if files}
    if not found and path.is_file() and path.suffix.lower() in ("", ".txt"):
        return "CSV", [File(path)]
    if not found:
        there = f"{files[0].path.name} is in none of the forms that are read" if files else "it holds no files"
        raise InputError(f"{path} holds no data: {there}. Unpack or convert it; expected {EXPECTED}.")

    def split(file: File) -> str | None:
        return split_in(names_under(file, path)[: -1 if form_of(file) == "pictures" else None])

    for form in found.keys() - {"pictures"}:
        found[form] = [file for file in found[form] if split(file)] or found[form]
        top = min(len(file.path.parts) - bool(file.member) for file in found[form])
        found[form] = [file for file in found[form] if len(file.path.parts) - bool(file.member) == top]

    def rank(form: str) -> tuple[int, int]:
        """A form with both splits beats one with a single split or classes, which beats stray files."""
        splits = set(map(split, found[form])) - {None}
        in_classes = form == "pictures" and len({file.path.parent for file in found[form]}) > 1
        return -(2 if form == "npz" or len(splits) > 1 else int(bool(splits) or in_classes)), list(FORMS).index(form)

    best, *rest = sorted(found, key=rank)
    if rest:
        notice(f"{path} holds several forms: using {best}, and leaving {' and '.join(rest)} aside.")
    return best, [member for file in found[best] for member in (members(file) if best == "npz" else [file])]


def with_roles(files: Sequence[File]) -> dict[str, list[File]]:
    """Arrays as images and labels: by a plain word in their names, else by a vague one, else by their shapes."""

    def by_shape(file: File) -> str | None:
        shape = arrays.shape_of(file)
        if len(shape) > 2 or (len(shape) == 2 and shape[1] > 100):
            return "images"
        return "labels" if is_unnamed(file) and shape else None

    def is_unnamed(file: File) -> bool:
        return bool(re.fullmatch(r"arr_\d+", file.path.stem))

    def by_name(file: File) -> str | None:
        is_alone = sum(other.path.parent == file.path.parent for other in files) == 1
        return role_in(file.path.parent.stem if is_unnamed(file) and is_alone else file.path.name)

    roles: dict[str, list[File]] = {"images": [], "labels": []}
    for clue in (by_name, lambda file: role_in(file.path.name, VAGUE_ROLES), by_shape):
        for role in [role for role in roles if not roles[role]]:
            roles[role] = [
                file for file in files if clue(file) == role and file not in roles["images"] + roles["labels"]
            ]
    return roles


def read_arrays(files: Sequence[File], split: str | None) -> Iterator[Rows | Undecoded]:
    images, labels = (one_set(found) if found else [] for found in with_roles(files).values())
    if not images and split in ("train", "test") and labels:
        raise InputError(f"{labels[0]} has no images beside it. Put both in one folder, and give that.")
    if labels and images and len(labels) != len(images):
        raise InputError(f"{images[0]}: there are {len(images)} file(s) of images, but {len(labels)} of labels")
    for n, file in enumerate(images):
        yield arrays.read(file, labels[n] if labels else None, split)


def read_path(path: Path, *, other_splits: bool, adapt: Adapt = None, shading: dict | None = None) -> list[Rows]:
    """All the data at a path. `adapt` and `shading` are a trained model's ways with pictures."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    files = find_files(path, other_splits)
    form, chosen = choose_form(path, files)
    parts: list[Rows | Undecoded] = []
    if form == "pictures":
        parts += folders.read(chosen, [file for file in files if form_of(file) == "CSV"], path)
    for split in ("train", None, "test", "val") if form != "pictures" else ():
        if not (group := [file for file in chosen if split_in(names_under(file, path)) == split]):
            continue
        if split is None and parts:
            notice(f"Leaving {group[0]}{' and others' * (len(group) > 1)} aside: named neither train nor test.")
        elif form in ("CSV", "parquet"):
            parts += [(csv_table if form == "CSV" else parquet).read(file, split) for file in one_set(group)]
        else:
            parts += read_arrays(group, split)
    if not parts:
        held = ", ".join(file.path.stem for file in chosen[:8]) or "nothing"
        raise InputError(f"{path} holds {held}, and no array of images. Name them x_train, y_train, x_test and y_test.")
    return decode_all(parts, adapt, shading or {})
