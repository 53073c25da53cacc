"""Giving picture files their split and their label, from their folders or from a table beside them."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...console import notice
from ...errors import InputError
from .files import File
from .label_table import PictureNames, is_narrow, label_rows
from .names import is_only_a_split, leave_aside, names_under, split_in
from .pictures import Undecoded, open_file
from .values import parse_labels

LAYOUT = "Put each class in a folder of its own, as in train/cat/1.png, or add a CSV table with the columns file,label."
LIKE_A_SPLIT = re.compile(r"train|test|\b(e?val|dev\b|hold.?out|unlabel|unseen|pred)", re.IGNORECASE)
Place = tuple[str | None, str]  # a split and a label


def read(files: Sequence[File], tables: Sequence[File], root: Path) -> Iterator[Undecoded]:
    """The pictures of each split. The tables are used only where folders do not give two or more classes."""
    places = by_folders(without_empty(files), root)
    classes = {label for split, label in places.values() if split == "train"} or {label for _, label in places.values()}
    used_tables: list[File] = []
    listed_at: dict[File, str] = {}
    if len(classes) < 2:
        used_tables, listed_at = by_tables(places, tables, root)
    else:
        remark_on_folders(classes, tables)

    has_train = any(split == "train" for split, _ in places.values())
    for split in ("train", None, "test", "val"):
        group = [file for file, place in places.items() if place[0] == split]
        if not group:
            continue
        if split is None and has_train:
            leave_aside(group)
            continue
        labels = [places[file][1] for file in group]
        homes = sorted({folder_above_class(file, label) for file, label in zip(group, labels)})
        if len(homes) > 1 and not used_tables and group[0].path.parent.name == labels[0]:
            raise InputError(f"pictures lie under both {homes[0]} and {homes[1]}. Give one of these folders. {LAYOUT}")
        if not any(labels) and split not in ("test", "val"):
            raise InputError(f"the pictures in {homes[0]} have no labels: a split's folder is not a class. {LAYOUT}")
        origin = f"{len(group):,} pictures in {homes[0] if len(homes) == 1 else root}"
        if used_tables and any(labels):
            origin += f", labelled by {' and '.join(table.path.name for table in used_tables)}"
        yield undecoded(origin, group, parse_labels(labels, partial(place_of_label, group, listed_at)), split)


def without_empty(files: Sequence[File]) -> list[File]:
    empty = [file for file in files if not file.size]
    if empty:
        listed = ", ".join(map(str, empty[:20])) + (", ..." if len(empty) > 20 else "")
        if len(empty) == len(files):
            raise InputError(f"every picture file is empty: {listed}. Fetch them again.")
        notice(f"Skipping {len(empty):,} empty picture file(s): {listed}")
    return [file for file in files if file.size]


def remark_on_folders(classes: set[str], tables: Sequence[File]) -> None:
    """Say what may surprise a user whose folders give the classes."""
    for table in filter(is_narrow, tables):
        notice(f"Leaving {table} aside: folders give the classes. To use its labels, put the pictures in one folder.")
    like_splits = sorted(filter(is_only_a_split, classes))
    if like_splits:
        notice(f"The folder {like_splits[0]} is taken for a class, like those beside it. If it is a split: {LAYOUT}")


def folder_above_class(file: File, label: str) -> Path:
    folder = file.path.parent
    return folder.parent if folder.name == label else folder


def place_of_label(files: list[File], listed_at: dict[File, str], row: int) -> str:
    return listed_at.get(files[row], str(files[row]))


def undecoded(origin: str, files: list[File], labels: np.ndarray | None, split: str | None) -> Undecoded:
    return Undecoded(origin, len(files), lambda row: (open_file(files[row]), files[row]), labels, split)


def by_folders(files: Sequence[File], root: Path) -> dict[File, Place]:
    """A picture's folder is its class, unless it is a split's. `train` beside `car` and `bus` is a class."""
    above = {folder: names_under(File(folder / "_"), root)[:-1] for folder in {file.path.parent for file in files}}
    splits = {split_in(names if is_only_a_split(names[-1]) else names[:-1]) for names in above.values()} - {None}
    all_are_splits = all(split_in(names[-1:]) for names in above.values())
    seem_splits = len(splits) < 2 and len(above) > 1 and all(LIKE_A_SPLIT.search(folder.name) for folder in above)

    def place(folder: Path) -> Place:
        *outer, own = above[folder]
        siblings = [other for other in above if other.parent == folder.parent]
        is_class = split_in(outer) and not all(split_in([other.name]) for other in siblings)
        if seem_splits and not all_are_splits and not split_in(outer):  # such as train beside holdout
            return "train" if "train" in own.lower() else "test", ""
        if split_in([own]) and not is_class and (all_are_splits or len(splits) > 1):
            in_classes = len({other.parent for other in above if other.name == own}) > 1  # cat/train, dog/train
            return split_in([own]), folder.parent.name if in_classes else ""
        return split_in(outer), folder.name

    # By their text: Windows takes the paths a and A for one, but an archive may have both classes.
    folders = {str(file.path.parent): file.path.parent for file in files}
    places = {text: place(folder) for text, folder in folders.items()}
    return {file: places[str(file.path.parent)] for file in files}


def by_tables(places: dict[File, Place], tables: Sequence[File], root: Path) -> tuple[list[File], dict[File, str]]:
    """Label the pictures that tables name. Returns those tables, and the line that lists each picture.

    A table of one split labels no other.
    """
    pictures = PictureNames(places)
    found: dict[File, Place] = {}
    used, listed_at = [], {}
    for table in filter(is_narrow, tables):
        split = split_in(names_under(table, root))
        rows = list(label_rows(table, pictures))
        if not rows:
            notice(f"Leaving {table} aside: it gives no labels for the pictures beside it.")
        absent = [name for _, name, _ in rows if not pictures.called(name)]
        if absent:
            notice(f"{table} lists {len(absent):,} picture(s) that are not there, such as {absent[0]!r}.")
        for where, name, label in rows:
            fitting = [file for file in pictures.called(name) if split is None or places[file][0] in (None, split)]
            if len(fitting) > 1:
                advice = "Name the table for its split, as in train_labels.csv, or give each picture's folder too."
                raise InputError(f"{where}: {name!r} may be {fitting[0]} or {fitting[1]}. {advice}")
            for file in fitting:
                place = places[file][0] or split, label
                if found.setdefault(file, place) != place:
                    raise InputError(f"{where}: {file} is listed a second time, with another label or split")
                listed_at[file] = where
                if table not in used:
                    used.append(table)
    if used:
        places |= {file: found.get(file, (split, "")) for file, (split, _) in places.items()}
    return used, listed_at
