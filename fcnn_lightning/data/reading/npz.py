"""Keras's .npz: x_train, y_train, x_test, y_test."""

import math
import zipfile

import numpy as np
from numpy.lib import format as npy

from ...errors import InputError
from ..images import Rows
from .files import File, check_pixel_count
from .values import Pixels, parse_labels, square_side

KEYS = {"x_train": ("y_train", "train"), "x_test": ("y_test", "test"), "x": ("y", None), "images": ("labels", None)}


def read(file: File) -> list[Rows]:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        members = {info.filename.lower().removesuffix(".npy"): info for info in archive.infolist()}
        parts = []
        for x, (y, split) in KEYS.items():
            if x in members:
                images = as_images(read_array(archive, members[x], f"{file}, {x}"), f"{file}, {x}")
                labels = None
                if y in members:
                    labels = as_labels(read_array(archive, members[y], f"{file}, {y}"), f"{file}, {y}")
                parts.append(Rows(f"{file} ({x})", images, labels, split))
    if not parts:
        raise InputError(f"{file} holds {', '.join(members) or 'nothing'}; expected x_train, y_train, x_test, y_test")
    return parts


def read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo, where: str) -> np.ndarray:
    with archive.open(info) as stream:
        try:
            version = npy.read_magic(stream)
            shape, _, dtype = (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(stream)
            check_pixel_count(where, math.prod(shape))
            if not dtype.hasobject and math.prod(shape) * dtype.itemsize > info.file_size:
                raise ValueError(f"its header announces the shape {shape}, more than it holds")
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{where} cannot be read: {error}") from error


def as_images(array: np.ndarray, where: str) -> np.ndarray:
    if array.ndim == 4 and 1 in (array.shape[1], array.shape[3]):
        array = array.squeeze(3 if array.shape[3] == 1 else 1)
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        found = f"{array.dtype} of shape {array.shape}"
        raise InputError(f"{where} is {found}; expected grey images, (n, height, width) or (n, pixels)")
    shape = array.shape[1:] if array.ndim == 3 else (square_side(array.shape[1], where),) * 2
    pixels = Pixels(lambda row: f"{where}[{row}]")
    for start in range(0, len(array), 1000):
        pixels.add(array[start : start + 1000].reshape(-1, math.prod(shape)))
    return pixels.collected().reshape(-1, *shape)


def as_labels(array: np.ndarray, where: str) -> np.ndarray | None:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.dtype.kind in "buif" and ((array != 0).sum(1) == 1).all():
        array = array.argmax(1)  # one-hot
    if array.ndim != 1:
        raise InputError(f"{where} has the shape {array.shape}; expected one label an image")
    return parse_labels(array.astype(str).tolist(), lambda row: f"{where}[{row}]")
