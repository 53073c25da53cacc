"""Arrays as images and labels, from IDX and .npy files or from memory."""

import math
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from PIL import Image

from ...errors import InputError
from ..images import Rows
from . import idx
from .doubts import OTHER_DATA
from .files import File, check_pixel_count
from .names import form_of
from .pictures import Undecoded
from .values import Pixels, parse_labels, square_side


def read(images: File, labels: File | None, split: str | None) -> Rows | Undecoded:
    pixels = read_array(images, 3)
    numbers = read_array(labels, 1) if labels else None
    if numbers is not None and numbers.shape[:1] != pixels.shape[:1]:
        raise InputError(
            f"{images} has {len(np.atleast_1d(pixels)):,} images, but {labels} has the shape {numbers.shape}"
        )
    return as_rows(str(images), pixels, None if numbers is None else as_labels(numbers, str(labels)), split)


def read_header(stream: IO[bytes], file: File) -> tuple[tuple[int, ...], np.dtype]:
    try:
        version = npy.read_magic(stream)
        read_rest = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_rest(stream)
    except ValueError as error:
        raise InputError(f"{file} cannot be read: {error}") from error
    return shape, dtype


def shape_of(file: File) -> tuple[int, ...]:
    if form_of(file) != "npy":
        return ()
    with file.open() as stream:
        return read_header(stream, file)[0]


def read_array(file: File, dimensions: int) -> np.ndarray:
    if form_of(file) == "IDX":
        return idx.read_array(file, dimensions)
    with file.open() as stream:
        shape, dtype = read_header(stream, file)
        check_pixel_count(file, math.prod(shape))
        if dtype.hasobject:
            advice = "Save numbers or plain text, as with array.astype(str)."
            raise InputError(f"{file} cannot be read: it holds Python objects, which could run code. {advice}")
        if math.prod(shape) * dtype.itemsize > file.size * (1000 if file.path.suffix == ".gz" else 1):
            raise InputError(f"{file}: its header announces the shape {shape}, more than it holds. Fetch it again.")
        stream.seek(0)
        try:
            return npy.read_array(stream, allow_pickle=False)
        except ValueError as error:
            raise InputError(f"{file} cannot be read: {error}") from error


def as_rows(where: str, array: np.ndarray, labels: np.ndarray | None, split: str | None) -> Rows | Undecoded:
    """Images as (n, pixels), (n, height, width), or with 1, 3 or 4 channels first or last."""
    array = with_channels_last(array)
    if array.ndim < 2 or array.shape[3:] not in ((), (3,), (4,)) or array.dtype.kind not in "buif" or not array.size:
        expected = "(n, height, width), (n, pixels), or with 1, 3 or 4 channels"
        raise InputError(
            f"{where} is {array.dtype} of shape {array.shape}; expected images as {expected}. {OTHER_DATA}"
        )
    check_pixel_count(where, array.size)
    shape = array.shape[1:] if array.ndim > 2 else (square_side(array.shape[1], where),) * 2
    doubts: tuple[str, ...] = ()
    if array.dtype != np.uint8 or array.max() <= 1:
        pixels = Pixels(lambda row: f"{where}[{row}]")
        for start in range(0, len(array), 1000):
            pixels.add(array[start : start + 1000].reshape(-1, math.prod(shape)))
        array, doubts = pixels.collected(), pixels.doubts()
    array = np.require(array.reshape(-1, *shape), requirements=["C", "W"])
    if array.ndim == 3:
        return Rows(where, array, labels, split, doubts=doubts)

    def picture(row: int) -> tuple[Image.Image, str]:
        return Image.fromarray(array[row]), f"{where}[{row}]"

    return Undecoded(where, len(array), picture, labels, split, doubts=doubts)


def with_channels_last(array: np.ndarray) -> np.ndarray:
    """A single channel loses its axis."""
    if array.ndim != 4:
        return array
    if array.shape[1] in (1, 3, 4) and array.shape[3] not in (1, 3, 4):
        array = np.moveaxis(array, 1, 3)
    if array.shape[3] == 1:
        return array[..., 0]
    return array[:, 0] if array.shape[1] == 1 else array


def as_labels(array: np.ndarray, where: str) -> np.ndarray | None:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.dtype.kind in "buif" and ((array != 0).sum(1) == 1).all():
        array = array.argmax(1)  # one-hot
    if array.ndim != 1:
        raise InputError(f"{where} has the shape {array.shape}; expected one class for each image. {OTHER_DATA}")
    if array.dtype.kind in "iu":
        return array.astype(np.int64)
    return parse_labels(array.astype(str).tolist(), lambda row: f"{where}[{row}]")


def as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_array(item, name) for item in value]
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"the items of {name} differ in shape; expected one size, or PIL images") from error
