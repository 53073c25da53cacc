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
from .greyscale import GreyChoices
from .names import (
    FORMS,
    ROLES,
    SPLIT,
    VAGUE_ROLES,
    form_of,
    leave_aside,
    names_under,
    one_set,
    role_in,
    spelled,
    split_in,
)
from .pictures import Adapt, Undecoded, decode_all

EXPECTED = "IDX, CSV, .npz, .npy or parquet files, or a folder of pictures for each class"
ROLE_WORD = re.compile(rf"(?<![a-z])({'|'.join(ROLES.values())})(?=idx|[^a-z])")


def companions(path: Path, other_splits: bool) -> tuple[list[Path], list[Path]]:
    """The files to read when one is named, and the similar files beside it that are not read.

    To be read are the file itself, the file of its labels and, with `other_splits`, the files of its other splits.
    """
    form = form_of(File(path))

    def family(name: str) -> str:
        """The name with `*` for its split and `#` for its role: x_train.npy and y_test.npy are both #_*.npy."""
        name = re.sub(r"[-._]idx\d.*", "idx", spelled(name))
        if other_splits:
            name = SPLIT.sub("*", name)
        return ROLE_WORD.sub("#", name) if form in ("IDX", "npz", "npy") else name

    def before_the_split(name: str) -> str:
        return family(name).partition("*")[0]

    beside = sorted(os.listdir(path.parent), key=natural_order)
    alike = [name for name in beside if form_of(File(Path(name))) == form]
    used = [name for name in alike if family(name) == family(path.name)]
    splits = {split_in([name]) for name in used}
    unused = []
    if other_splits and len(splits) <= 1 and None not in splits:  # its other split may be named a little differently
        unused = [name for name in alike if split_in([name]) not in (*splits, None)]
    near = [name for name in unused if before_the_split(name) == before_the_split(path.name)]
    if len({family(name) for name in near}) == 1:  # such as mnist_test beside mnist_train_small
        used, unused = used + near, []
    return [path.parent / name for name in used], [path.parent / name for name in unused]


def neighbourhood(path: Path) -> list[Path]:
    """Every file on disk that reading a path could look at."""
    if path.is_dir():
        return list(walk(path))
    return companions(path, other_splits=True)[0] if path.exists() else []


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
        names = names_under(file, path)
        return split_in(names[:-1] if form_of(file) == "pictures" else names)  # a picture's own name says nothing

    def depth(file: File) -> int:
        """An archive does not count as a folder."""
        return len(file.path.parts) - 1 if file.member else len(file.path.parts)

    for form in found.keys() - {"pictures"}:
        candidates = [file for file in found[form] if split(file)] or found[form]
        top = min(map(depth, candidates))
        found[form] = [file for file in candidates if depth(file) == top]

    def rank(form: str) -> tuple[int, int]:
        """A form with both splits beats one with a single split or classes, which beats stray files."""
        splits = set(map(split, found[form])) - {None}
        in_classes = form == "pictures" and len({file.path.parent for file in found[form]}) > 1
        preference = list(FORMS).index(form)
        if form == "npz" or len(splits) > 1:
            return 0, preference
        return (1 if splits or in_classes else 2), preference

    best, *rest = sorted(found, key=rank)
    if rest:
        notice(f"{path} holds several forms: using {best}, and leaving {' and '.join(rest)} aside.")
    if best == "npz":
        return best, [member for file in found[best] for member in members(file)]
    return best, found[best]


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

    def by_vague_name(file: File) -> str | None:
        return role_in(file.path.name, VAGUE_ROLES)

    roles: dict[str, list[File]] = {"images": [], "labels": []}
    for clue in (by_name, by_vague_name, by_shape):
        for role in roles:
            if not roles[role]:
                taken = roles["images"] + roles["labels"]
                roles[role] = [file for file in files if clue(file) == role and file not in taken]
    return roles


def read_arrays(files: Sequence[File], split: str | None) -> Iterator[Rows | Undecoded]:
    images, labels = (one_set(found) if found else [] for found in with_roles(files).values())
    if not images and split in ("train", "test") and labels:
        raise InputError(f"{labels[0]} has no images beside it. Put both in one folder, and give that.")
    if labels and images and len(labels) != len(images):
        raise InputError(f"{images[0]}: there are {len(images)} file(s) of images, but {len(labels)} of labels")
    for n, file in enumerate(images):
        yield arrays.read(file, labels[n] if labels else None, split)


def read_by_split(files: Sequence[File], form: str, root: Path) -> list[Rows | Undecoded]:
    """For every form but pictures."""
    parts: list[Rows | Undecoded] = []
    for split in ("train", None, "test", "val"):
        group = [file for file in files if split_in(names_under(file, root)) == split]
        if not group:
            continue
        if split is None and parts:
            leave_aside(group)
        elif form == "CSV":
            parts += [csv_table.read(file, split) for file in one_set(group)]
        elif form == "parquet":
            parts += [parquet.read(file, split) for file in one_set(group)]
        else:
            parts += read_arrays(group, split)
    return parts


def read_path(
    path: Path, *, other_splits: bool, adapt: Adapt = None, grey_choices: GreyChoices | None = None
) -> list[Rows]:
    """All the data at a path. `adapt` and `grey_choices` make pictures like those that a model was trained on."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    files = find_files(path, other_splits)
    form, chosen = choose_form(path, files)
    parts: Sequence[Rows | Undecoded]
    if form == "pictures":
        tables = [file for file in files if form_of(file) == "CSV"]
        parts = list(folders.read(chosen, tables, path))
    else:
        parts = read_by_split(chosen, form, path)
    if not parts:
        held = ", ".join(file.path.stem for file in chosen[:8]) or "nothing"
        raise InputError(f"{path} holds {held}, and no array of images. Name them x_train, y_train, x_test and y_test.")
    return decode_all(parts, adapt, grey_choices or {})
