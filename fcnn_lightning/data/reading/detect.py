"""Deciding which files under a path are the data, and in which form. Two forms are never mixed."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from ...console import notice
from ...errors import InputError
from ..images import Rows
from . import csv_table, idx, npz, parquet, pictures
from .files import File, list_files

FORMS = ("IDX", "CSV", "npz", "parquet", "pictures")  # in order of preference
SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|t10k|val(?:id|idation)?)(?=set|data|[^a-z]|$)")
SPLITS = {"tr": "train", "te": "test", "t1": "test", "va": "val"}


def form_of(file: File) -> str | None:
    if idx.NAME.fullmatch(file.path.name):
        return "IDX"
    suffix = Path(file.path.name.lower().removesuffix(".gz")).suffix
    if pictures.SUFFIX.fullmatch(suffix):
        return "pictures"
    return {".csv": "CSV", ".tsv": "CSV", ".npz": "npz", ".parquet": "parquet"}.get(suffix)


def split_of(file: File) -> str | None:
    """Which split a file belongs to, by its name or its folder's; for a picture, by the folder above its class's."""
    if form_of(file) == "pictures":
        matches = [SPLIT.fullmatch(file.path.parent.parent.name.lower())]
    else:
        matches = [*list(SPLIT.finditer(file.path.name.lower()))[::-1], SPLIT.fullmatch(file.path.parent.name.lower())]
    return next((SPLITS[match[1][:2]] for match in matches if match), None)


def companions(path: Path, other_splits: bool) -> list[File]:
    """A file, with its IDX labels and, if asked, the files whose names differ from it only in the split."""

    def family(name: str) -> str:
        if match := idx.NAME.fullmatch(name):
            name = match[1] + "idx"
        return SPLIT.sub("*", name.lower()) if other_splits else name

    names = [name for name in sorted(os.listdir(path.parent)) if family(name) == family(path.name)]
    return [file for name in names for file in list_files(path.parent / name)]


def choose_form(path: Path, files: Iterable[File]) -> tuple[str, list[File]]:
    found: dict[str, list[File]] = {}
    for file in files:
        if form := form_of(file):
            found.setdefault(form, []).append(file)
    if not found and path.is_file() and path.suffix.lower() in ("", ".txt"):
        return "CSV", [File(path)]
    if not found:
        raise InputError(f"{path} holds no data: expected IDX, CSV, .npz, parquet, or a folder of pictures a class")
    for form in found.keys() - {"pictures"}:
        found[form] = [file for file in found[form] if split_of(file)] or found[form]
        top = min(len(file.path.parts) - bool(file.member) for file in found[form])
        found[form] = [file for file in found[form] if len(file.path.parts) - bool(file.member) == top]

    def rank(form: str) -> tuple[int, int]:
        """A form with both splits beats one with a single split or classes, which beats stray files."""
        splits = {split_of(file) for file in found[form]} - {None}
        in_classes = form == "pictures" and len({file.path.parent for file in found[form]}) > 1
        return -(2 if form == "npz" or len(splits) > 1 else int(bool(splits) or in_classes)), FORMS.index(form)

    best, *rest = sorted(found, key=rank)
    if rest:
        notice(f"{path} holds several forms: using {best}, and leaving {' and '.join(rest)} aside.")
    return best, found[best]


def only(files: list[File]) -> File:
    """The one file of a role. x and x.gz count as one, and so do a zip and what was unpacked from it."""
    files = [file for file in files if not file.member] or files
    if len({file.path.with_name(re.sub(r"\.gz$|[-._]", "", file.path.name.lower())) for file in files}) > 1:
        raise InputError(f"cannot choose between {' and '.join(map(str, files[:3]))}. Give the path of one of them.")
    return min(files, key=lambda file: len(file.path.name))


def read_files(form: str, files: list[File], split: str | None, adapt: pictures.Adapt) -> Iterator[Rows]:
    if form == "IDX":
        images = [file for file in files if "labels" not in file.path.name.lower()]
        labels = [file for file in files if file not in images]
        if not images:
            raise InputError(f"{labels[0]} has no images file beside it")
        yield idx.read(only(images), only(labels) if labels else None, split)
    elif form == "CSV":
        yield csv_table.read(only(files), split)
    elif form == "npz":
        for rows in npz.read(only(files)):
            yield Rows(rows.origin, rows.images, rows.labels, rows.split or split)
    elif form == "parquet":
        only([File(file.path.with_name(re.sub(r"-\d+-of-\d+.*", "", file.path.name))) for file in files])
        yield from (parquet.read(file, split, adapt) for file in files)
    else:
        roots = sorted({str(file.path.parent.parent) for file in files})
        if len(roots) > 1:
            raise InputError(f"pictures lie under both {roots[0]} and {roots[1]}; expected one subfolder a class")
        yield pictures.read(files, f"{len(files):,} pictures in {roots[0]}", split, adapt)


def read_path(path: Path, *, other_splits: bool, adapt: pictures.Adapt = None) -> list[Rows]:
    """All the data at a path. Pictures go through `adapt`, or else are fitted to the size of the training rows."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    form, files = choose_form(path, list_files(path) if path.is_dir() else companions(path, other_splits))
    groups: dict[str | None, list[File]] = {}
    for file in files:
        groups.setdefault(split_of(file), []).append(file)
    if "train" in groups and (strays := groups.pop(None, None)):
        notice(f"Leaving {strays[0]}{' and others' * (len(strays) > 1)} aside: named neither train nor test.")
    parts: list[Rows] = []
    for split in ("train", None, "test", "val"):
        if split in groups:
            parts += read_files(form, groups[split], split, adapt)
            adapt = adapt or partial(pictures.fit, shape=parts[0].images.shape[1:])
    return parts


def neighbourhood(path: Path) -> list[Path]:
    """Every file on disk that reading a path could look at."""
    if path.is_dir():
        return [Path(folder, name) for folder, _, names in os.walk(path) for name in sorted(names)]
    return (
        sorted(
            {file.path if not file.member else Path(str(file.member[0].filename)) for file in companions(path, True)}
        )
        if path.exists()
        else []
    )
