"""Giving picture files their split and their label, from their folders or from a table beside them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ...console import notice
from ...errors import InputError
from .csv_layout import INDEX, LABEL, find_delimiter, split_cells
from .csv_table import filled_lines
from .files import File
from .names import is_only_a_split, names_under, split_in
from .pictures import Undecoded, open_file
from .values import parse_labels

NARROW = 30  # a table with fewer columns, beside pictures, is about them and holds no pixels
LAYOUT = "Put each class in a folder of its own, as in train/cat/1.png, or add a CSV table with the columns file,label."
LIKE_A_SPLIT = re.compile(r"train|test|\b(e?val|dev\b|hold.?out|unlabel|unseen|pred)", re.IGNORECASE)
Place = tuple[str | None, str]  # a split and a label


def read(files: Sequence[File], tables: Sequence[File], root: Path) -> Iterator[Undecoded]:
    if empty := [file for file in files if not file.size]:
        listed = ", ".join(map(str, empty[:20])) + ", ..." * (len(empty) > 20)
        if len(empty) == len(files):
            raise InputError(f"every picture file is empty: {listed}. Fetch them again.")
        notice(f"Skipping {len(empty):,} empty picture file(s): {listed}")
    places = by_folders([file for file in files if file.size], root)
    main = {label for split, label in places.values() if split == "train"} or {label for _, label in places.values()}
    source = ""
    if len(main) < 2 and (used := by_tables(places, tables, root)):
        source = f", labelled by {' and '.join(table.path.name for table in used)}"
    elif len(main) > 1:
        for table in filter(is_narrow, tables):
            notice(
                f"Leaving {table} aside: folders give the classes. To use its labels, put the pictures in one folder."
            )
        if splits := sorted(filter(is_only_a_split, main)):
            notice(f"The folder {splits[0]} is taken for a class, like those beside it. If it is a split: {LAYOUT}")
    has_train = any(split == "train" for split, _ in places.values())
    for split in ("train", None, "test", "val"):
        if not (group := [file for file, place in places.items() if place[0] == split]):
            continue
        if split is None and has_train:
            notice(f"Leaving {group[0]}{' and others' * (len(group) > 1)} aside: named neither train nor test.")
            continue
        labels = [places[file][1] for file in group]
        homes = sorted({f.path.parent.parent if f.path.parent.name == places[f][1] else f.path.parent for f in group})
        if len(homes) > 1 and not source and group[0].path.parent.name == labels[0]:
            raise InputError(f"pictures lie under both {homes[0]} and {homes[1]}. Give one of these folders. {LAYOUT}")
        if not any(labels) and split != "test" and split != "val":
            raise InputError(f"the pictures in {homes[0]} have no labels: a split's folder is not a class. {LAYOUT}")
        origin = f"{len(group):,} pictures in {homes[0] if len(homes) == 1 else root}{source * any(labels)}"
        yield undecoded(origin, group, labels, split)


def undecoded(origin: str, files: list[File], labels: list[str], split: str | None) -> Undecoded:
    numbers = parse_labels(labels, lambda row: str(files[row]))
    return Undecoded(origin, len(files), lambda row: (open_file(files[row]), files[row]), numbers, split)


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

    places = {folder: place(folder) for folder in above}
    return {file: places[file.path.parent] for file in files}


def is_narrow(table: File) -> bool:
    if not table.size:
        return True
    with table.open() as stream:
        return max(sum(map(line.count, b",;\t|")) for line in stream.read(2**16).splitlines()) < NARROW


def by_tables(places: dict[File, Place], tables: Sequence[File], root: Path) -> list[File]:
    """Label the pictures that tables name, and return those tables. A table of one split labels no other."""
    named = defaultdict(list)
    for file in places:
        names = file.path.parts
        for key in {*("/".join(names[-n:]) for n in (1, 2, 3)), file.path.stem}:
            named[key].append(file)
    found: dict[File, Place] = {}
    used = []
    for table in (table for table in tables if table.size and is_narrow(table)):
        split, rows = split_in(names_under(table, root)), list(label_rows(table, named))
        if absent := [key for _, key, _ in rows[1:] if key not in named]:  # the first may be a header
            notice(f"{table} lists {len(absent):,} picture(s) that are not there, such as {absent[0]!r}.")
        for where, key, label in rows:
            fitting = [
                file for file in named.get(key, []) if None in (split, places[file][0]) or places[file][0] == split
            ]
            if len(fitting) > 1:
                advice = "Name the table for its split, as in train_labels.csv, or give each picture's folder too."
                raise InputError(f"{where}: {key!r} may be {fitting[0]} or {fitting[1]}. {advice}")
            for file in fitting:
                if found.setdefault(file, place := (places[file][0] or split, label)) != place:
                    raise InputError(f"{where}: {file} is listed a second time, with another label or split")
                used += [table] * (table not in used)
    if used:
        places |= {file: found.get(file, (split, "")) for file, (split, _) in places.items()}
    return used


def label_rows(table: File, pictures: Any) -> Iterator[tuple[str, str, str]]:
    """Each row's place, picture and label. Nothing, for a table that names no pictures or holds guesses."""
    lines = filled_lines(table)
    delimiter = find_delimiter(lines[:100])
    rows = [split_cells(line, delimiter) for _, line in lines]
    rows = [row + [""] * (NARROW - len(row)) for row in rows]
    keys = [["/".join(PurePosixPath(cell.replace("\\", "/")).parts[-3:]) for cell in row] for row in rows]
    header = [cell.casefold() for cell in rows[0]] if rows else []
    filled = [n for n in range(NARROW) if any(row[n] for row in rows)]
    labels = [n for n in filled if LABEL.fullmatch(header[n])]
    hits = {n: len({row[n] for row in keys if row[n] in pictures}) for n in filled if n not in labels}
    key = max(hits, key=lambda n: (hits[n], bool(header[n])), default=0)
    if not hits.get(key) or "submission" in table.path.name.lower() or "probability" in header:
        return
    labels = labels or [n for n in filled if n != key and not INDEX.fullmatch(header[n])]
    if len(labels) > 1 and "label" not in header:
        raise InputError(f"{table} names pictures, but has several other columns. Call the one to use `label`.")
    for (number, _), names, row in zip(lines, keys, rows) if labels else ():
        yield f"{table}, line {number}", names[key], row[header.index("label") if "label" in header else labels[0]]
