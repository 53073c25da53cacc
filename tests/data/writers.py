"""Writing images in each form, independently of the readers."""

import gzip
import io
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image


def idx_bytes(array):
    return (
        bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype(np.uint8).tobytes()
    )


def put(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_idx(folder, train, test, dot="-", suffix=".gz"):
    for prefix, arrays in (("train", train), ("t10k", test)):
        for kind, array in zip(("images", "labels"), arrays):
            content = gzip.compress(idx_bytes(array)) if suffix else idx_bytes(array)
            put(f"{folder}/{prefix}-{kind}{dot}idx{array.ndim}-ubyte{suffix}", content)


def table(images, labels):
    header = ["label", *(f"pixel{n + 1}" for n in range(images[0].size))]
    return [header, *([str(label), *map(str, image.flatten())] for image, label in zip(images, labels))]


def as_text(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def png(image):
    Image.fromarray(image).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_parquet(path, images, labels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    columns = {"image": [{"bytes": png(image), "path": None} for image in images], "label": labels}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def write_pictures(folder, images, labels):
    for n, (image, label) in enumerate(zip(images, labels)):
        put(f"{folder}/{label}/{n}.png", png(image))
