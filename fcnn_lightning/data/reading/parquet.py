"""Parquet: one column of pictures, as on Hugging Face, or of pixel lists, or a column for each pixel."""

import io
import json
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import InputError
from ..images import Rows
from .arrays import as_rows
from .csv_layout import INDEX, LABEL, named_columns
from .datasets import WITHHELD
from .files import File, check_pixel_count
from .pictures import Undecoded, open_picture
from .values import parse_labels


def read(file: File, split: str | None) -> Rows | Undecoded:
    table = read_table(file)
    classes = class_names(table.schema.metadata)
    kinds = {field.name: str(field.type) for field in table.schema if not field.name.startswith("__index")}
    image = image_column(kinds, file)
    if image:
        label = label_column(kinds, image, classes, file)
    else:
        label, pixel_columns = flat_columns(table, list(kinds), file)

    def locate(row: int) -> str:
        return f"{file}, row {row + 1}"

    def picture(row: int) -> Any:
        cell = table[image][row].as_py()
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise InputError(f"{locate(row)}: the image has no bytes. Save the set with its pictures embedded.")
        return open_picture(io.BytesIO(content), locate(row)), locate(row)

    cells = table[label].to_pylist() if label else []
    labels = parse_labels(["" if cell in (None, WITHHELD) else str(cell) for cell in cells], locate)
    names = classes.get(label or "", [])
    if image and "binary" in kinds[image]:
        return Undecoded(str(file), len(table), picture, labels, split, names)
    if image:
        try:
            array = np.array(table[image].to_pylist())
        except ValueError as error:
            raise InputError(f"{file}: the rows of {image} differ in size; expected images of one size") from error
    else:
        array = np.stack([table[name].to_numpy() for name in pixel_columns], axis=1)
    return replace(as_rows(str(file), array, labels, split), names=names)


def read_table(file: File) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{file}: reading parquet needs the `parquet` extra. Run: pip install pyarrow") from error
    try:
        with file.open() as stream:
            source = pyarrow.parquet.ParquetFile(stream)
            check_pixel_count(file, source.metadata.num_rows * source.metadata.num_columns)
            return source.read()
    except pyarrow.ArrowException as error:
        raise InputError(f"{file} is cut off or not parquet ({error}). Fetch it again.") from error


def image_column(kinds: dict[str, str], file: File) -> str | None:
    """The column that has a whole image in each cell, as a picture file or a list. `kinds` are the columns' types."""
    pictures = [name for name, kind in kinds.items() if "binary" in kind]
    lists = [name for name, kind in kinds.items() if "list<" in kind]
    found = pictures or lists
    if "image" in found:
        return "image"
    if len(found) > 1:
        raise InputError(f"{file} has pictures in the columns {' and '.join(found)}. Call the one to use `image`.")
    return found[0] if found else None


def label_column(kinds: dict[str, str], image: str, classes: dict[str, list[str]], file: File) -> str | None:
    rest = [name for name in kinds if name != image and not INDEX.fullmatch(name.casefold())]
    found = (  # the surest sign first
        [name for name in rest if name == "label"]
        or [name for name in rest if LABEL.fullmatch(name.casefold())]
        or list(classes)
        or [name for name in rest if "label" in name.casefold() or "int" in kinds[name]]
    )
    if len(found) > 1:
        raise InputError(f"{file} may have labels in {' or '.join(found[:3])}. Call the column to use `label`.")
    return found[0] if found else None


def flat_columns(table: Any, names: list[str], file: File) -> tuple[str | None, list[str]]:
    """The label's column and the pixels' columns, found as in a CSV file."""
    first_rows = [list(map(str, row.values())) for row in table.select(names)[:100].to_pylist()]
    label, pixels = named_columns([name.casefold() for name in names], first_rows, str(file))
    return None if label is None else names[label], [names[n] for n in pixels]


def class_names(metadata: Any) -> dict[str, list[str]]:
    """By column, for those that Hugging Face marks as classes."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {column: list(map(str, about["names"])) for column, about in features.items() if "names" in about}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
