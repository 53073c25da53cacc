"""Hugging Face's parquet: `image` as {bytes, path}, and `label`."""

import io
import json
from typing import Any

from ...errors import InputError
from ..images import Rows
from .files import File, check_pixel_count
from .pictures import Adapt, decode, stack
from .values import parse_labels


def read(file: File, split: str | None, adapt: Adapt) -> Rows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{file}: reading parquet needs the `parquet` extra. Run: pip install pyarrow") from error

    def locate(row: int) -> str:
        return f"{file}, row {row + 1}"

    pictures: list[Any] = []
    labels: list[str] = []
    pixels = 0
    try:
        with file.open() as stream:
            table = pyarrow.parquet.ParquetFile(stream)
            columns = table.schema_arrow.names
            if "image" not in columns:
                raise InputError(f"{file} has the columns {', '.join(columns[:8])}; expected image and label")
            for batch in table.iter_batches(1000, columns=[name for name in ("image", "label") if name in columns]):
                for row in batch.to_pylist():
                    content = row["image"].get("bytes") if isinstance(row["image"], dict) else row["image"]
                    if not isinstance(content, bytes):
                        raise InputError(f"{locate(len(pictures))}: the image has no bytes")
                    pictures.append(decode(io.BytesIO(content), locate(len(pictures)), adapt))
                    check_pixel_count(file, pixels := pixels + pictures[-1].size)
                    labels.append("" if row.get("label") in (None, -1) else str(row["label"]))  # -1: withheld
    except pyarrow.ArrowException as error:
        raise InputError(f"{file} is cut off or not parquet ({error}). Fetch it again.") from error
    names = class_names(table.schema_arrow.metadata)
    return Rows(str(file), stack(pictures, str(file)), parse_labels(labels, locate), split, names)


def class_names(metadata: Any) -> list[str]:
    try:
        return [str(name) for name in json.loads(metadata[b"huggingface"])["info"]["features"]["label"]["names"]]
    except (TypeError, KeyError, ValueError):
        return []
