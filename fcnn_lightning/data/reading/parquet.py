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
from .files import File, check_pixel_count
from .pictures import Undecoded, open_picture
from .values import parse_labels


def read(file: File, split: str | None) -> Rows | Undecoded:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{file}: reading parquet needs the `parquet` extra. Run: pip install pyarrow") from error

    def locate(row: int) -> str:
        return f"{file}, row {row + 1}"

    def picture(row: int) -> Any:
        cell = table[chosen[0]][row].as_py()
        if not isinstance(content := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
            raise InputError(f"{locate(row)}: the image has no bytes. Save the set with its pictures embedded.")
        return open_picture(io.BytesIO(content), locate(row)), locate(row)

    try:
        with file.open() as stream:
            source = pyarrow.parquet.ParquetFile(stream)
            check_pixel_count(file, source.metadata.num_rows * source.metadata.num_columns)
            table = source.read()
    except pyarrow.ArrowException as error:
        raise InputError(f"{file} is cut off or not parquet ({error}). Fetch it again.") from error
    classes = class_names(table.schema.metadata)
    kinds = {field.name: str(field.type) for field in table.schema if not field.name.startswith("__index")}
    chosen = [name for name in kinds if "binary" in kinds[name]] or [name for name in kinds if "list<" in kinds[name]]
    chosen = ["image"] if "image" in chosen else chosen
    if len(chosen) > 1:
        raise InputError(f"{file} has pictures in the columns {' and '.join(chosen)}. Call the one to use `image`.")
    if chosen:
        rest = [name for name in kinds if name not in chosen and not INDEX.fullmatch(name.casefold())]
        named = [n for n in rest if n == "label"] or [n for n in rest if LABEL.fullmatch(n.casefold())] or list(classes)
        if len(named := named or [name for name in rest if "label" in name.casefold() or "int" in kinds[name]]) > 1:
            raise InputError(f"{file} may have labels in {' or '.join(named[:3])}. Call the column to use `label`.")
        label = next(iter(named), None)
    else:
        names, first = (
            list(kinds),
            [list(map(str, row.values())) for row in table.select(list(kinds))[:100].to_pylist()],
        )
        number, pixels = named_columns([name.casefold() for name in names], first, str(file))
        label, chosen = None if number is None else names[number], [names[n] for n in pixels]
    cells = table[label].to_pylist() if label else []
    labels = parse_labels(["" if cell in (None, -1) else str(cell) for cell in cells], locate)  # -1: withheld
    if "binary" in kinds[chosen[0]]:
        return Undecoded(str(file), len(table), picture, labels, split, classes.get(label or "", []))
    try:
        columns = [table[name].to_numpy() if len(chosen) > 1 else table[name].to_pylist() for name in chosen]
        array = np.stack(columns, 1) if len(chosen) > 1 else np.array(columns[0])
    except ValueError as error:
        raise InputError(f"{file}: the rows of {chosen[0]} differ in size; expected images of one size") from error
    return replace(as_rows(str(file), array, labels, split), names=classes.get(label or "", []))


def class_names(metadata: Any) -> dict[str, list[str]]:
    """By column, for those that Hugging Face marks as classes."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {column: list(map(str, about["names"])) for column, about in features.items() if "names" in about}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
