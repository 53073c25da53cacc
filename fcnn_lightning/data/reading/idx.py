"""IDX, the format of MNIST and its relatives."""

import math
import re
import struct

import numpy as np

from ...errors import InputError
from ..images import Rows
from .files import File, check_pixel_count

NAME = re.compile(r"(.*?)(images|labels)[-._]idx[13][-._]ubyte(\.gz)?", re.IGNORECASE)
UNSIGNED_BYTE = 8


def header(shape: tuple[int, ...]) -> bytes:
    return struct.pack(f">HBB{len(shape)}I", 0, UNSIGNED_BYTE, len(shape), *shape)


def read_array(file: File, dimensions: int) -> np.ndarray:
    with file.open() as stream:
        head = stream.read(4 + 4 * dimensions)
        if len(head) < 4 + 4 * dimensions or head[:4] != bytes([0, 0, UNSIGNED_BYTE, dimensions]):
            kind = "labels" if dimensions == 1 else "images"
            raise InputError(f"{file} is not an IDX file of {kind}: it starts with {head[:8]!r}")
        shape = struct.unpack(f">{dimensions}I", head[4:])
        claimed = math.prod(shape)
        check_pixel_count(f"{file}, by its header", claimed)
        content = bytearray()  # grown as bytes arrive, so a false header allocates nothing
        while len(content) <= claimed and (block := stream.read(2**20)):
            content += block
    if len(content) != claimed or not claimed:
        held = "more" if len(content) > claimed else f"{len(content):,}"
        raise InputError(f"{file}: its header announces {claimed:,} bytes, but it holds {held}. Fetch it again.")
    return np.frombuffer(content, np.uint8).reshape(shape)


def read(images: File, labels: File | None, split: str | None) -> Rows:
    pixels = read_array(images, 3)
    numbers = read_array(labels, 1).astype(np.int64) if labels else None
    if numbers is not None and len(numbers) != len(pixels):
        raise InputError(f"{images} has {len(pixels):,} images, but {labels} has {len(numbers):,} labels")
    return Rows(str(images), pixels, numbers, split)
