"""Data that is in memory already: arrays, tensors, PIL images and torch Datasets. The rules are those for files."""

from collections.abc import Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset, IterableDataset, Subset

from ...console import notice
from ...errors import InputError
from ..images import Rows
from .arrays import as_labels, as_rows
from .files import check_pixel_count
from .pictures import Undecoded

FORMS = "(x, y), ((x, y), (x_test, y_test)), a Dataset, or a pair of Datasets"


def read_splits(data: Any) -> list[Rows | Undecoded]:
    def is_labelled(part: Any) -> bool:
        is_pair = isinstance(part, tuple | list) and len(part) == 2
        return isinstance(part, Dataset) or (is_pair and as_array(part[1], "y").ndim > 0)

    if isinstance(data, tuple | list) and len(data) == 2 and all(map(is_labelled, data)):
        return [read_labelled(data[0], "train"), read_labelled(data[1], "test")]
    return [read_labelled(data, None)]


def read_labelled(data: Any, split: str | None) -> Rows | Undecoded:
    end = "_test" * (split == "test")
    if isinstance(data, Dataset):
        x, y = read_dataset(data)
        names = getattr(data.dataset if isinstance(data, Subset) else data, "classes", ())
    elif isinstance(data, tuple | list) and len(data) == 2:
        (x, y), names = data, ()
    else:
        hint = " Pass its .dataset." if hasattr(data, "dataset") else ""
        raise InputError(f"data is a {type(data).__name__}; expected {FORMS}.{hint}")
    rows = read_images(x, f"x{end}", as_labels(as_array(y, f"y{end}"), f"y{end}"), split)
    return replace(rows, names=list(map(str, names)))


def read_dataset(data: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(data, IterableDataset) or not isinstance(data, Sized) or not len(data):
        raise InputError("the Dataset must have a length of at least 1, and be read by index")
    if not (isinstance(first := data[0], tuple | list) and len(first) == 2):  # type: ignore[index]
        raise InputError(f"the Dataset's items are of type {type(first).__name__}; expected pairs (image, label)")
    check_pixel_count("the Dataset", len(data) * as_array(first[0], "x").size)
    x, y = map(list, zip(*(data[row] for row in range(len(data)))))  # type: ignore[index]
    if not all(np.array_equal(as_array(data[n][0], "x"), as_array(x[n], "x")) for n in range(min(32, len(x)))):  # type: ignore[index]
        notice("The Dataset has random transforms, and is read only once. To augment, use data.flip and data.shift.")
    return x, y


def read_images(x: Any, name: str, labels: np.ndarray | None, split: str | None) -> Rows | Undecoded:
    if isinstance(x, list | tuple) and x and all(isinstance(item, Image.Image) for item in x):
        return Undecoded(name, len(x), lambda row: (ImageOps.exif_transpose(x[row]), f"{name}[{row}]"), labels, split)
    array = as_array(x, name)
    if array.dtype.kind == "f" and array.size and array.min() < 0:
        advice = "Leave Normalize out: pass pixels 0-255 or 0-1, which the model scales itself."
        raise InputError(f"{name} has negative pixels, down to {array.min():.3g}. {advice}")
    return as_rows(name, array, labels, split)


def as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_array(item, name) for item in value]
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"the items of {name} differ in shape; expected one size, or PIL images") from error
