"""IDX, the format of MNIST and its relatives."""

import math
import struct

import numpy as np

from ...errors import InputError
from .files import File, check_pixel_count

UNSIGNED_BYTE, INTEGER = 8, 12


def header(shape: tuple[int, ...]) -> bytes:
    return struct.pack(f">HBB{len(shape)}I", 0, UNSIGNED_BYTE, len(shape), *shape)


def read_array(file: File, dimensions: int) -> np.ndarray:
    """Images have 3 dimensions and labels 1. QMNIST's labels are the first column of a table of integers."""
    with file.open() as stream:
        magic = stream.read(4)
        is_table = dimensions == 1 and magic == bytes([0, 0, INTEGER, 2])
        is_plain = magic == bytes([0, 0, UNSIGNED_BYTE, dimensions])
        axes = 2 if is_table else dimensions
        sides = stream.read(4 * axes)
        if len(sides) < 4 * axes or not (is_plain or is_table):
            kind = "labels" if dimensions == 1 else "images"
            raise InputError(f"{file} is not an IDX file of {kind}: it starts with {(magic + sides)[:8]!r}")
        shape = struct.unpack(f">{axes}I", sides)
        dtype = np.dtype(">i4" if is_table else "u1")
        claimed = math.prod(shape) * dtype.itemsize
        check_pixel_count(f"{file}, by its header", claimed)
        content = bytearray()  # grown as bytes arrive, so a false header allocates nothing
        while len(content) <= claimed and (block := stream.read(2**20)):
            content += block
    if len(content) != claimed or not claimed:
        held = "more" if len(content) > claimed else f"{len(content):,}"
        raise InputError(f"{file}: its header announces {claimed:,} bytes, but it holds {held}. Fetch it again.")
    array = np.frombuffer(content, dtype).reshape(shape)
    return array[:, 0] if is_table else array
