"""Classifying pictures and data files, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ..console import notice, option
from ..data.framing import LOOKED_AT
from ..data.reading.arrays import as_array
from ..data.reading.datasets import is_dataset, read_dataset
from ..data.reading.detect import read_path
from ..data.reading.files import TAR, File, list_files, members
from ..data.reading.label_table import is_narrow
from ..data.reading.memory import read_images
from ..data.reading.names import form_of, names_under, split_in
from ..data.reading.pictures import decode_all, open_file
from ..data.reading.shading import Shading
from ..errors import InputError, check_range
from .trained import BATCH, Trained

OnError = Callable[[InputError], None]
MAX_DEPTH = 32
INVERT: dict[Any, bool | None] = {"auto": None, "yes": True, "no": False, None: None, True: True, False: False}


@dataclass(frozen=True)
class Prediction:
    input: str  # a file, `file#row`, or `#row` in memory, counted from 0
    label: int
    class_name: str
    probability: float


def reraise(error: InputError) -> None:
    raise error


def predictions(
    trained: Trained, inputs: Any, top_k: int, invert: bool | str | None, on_error: OnError = reraise
) -> Iterator[Prediction]:
    """`top_k` predictions for each image, in the order of the inputs."""
    check_range("top_k", top_k, 1, len(trained.class_names))
    if invert not in INVERT:
        raise InputError(f"invert is {invert!r}; it must be auto, yes or no")
    if is_dataset(inputs):
        inputs = read_dataset(inputs, labelled=False)[0]
    is_one = isinstance(inputs, str | PathLike | Image.Image) or hasattr(inputs, "shape")
    listed = [inputs] if is_one else list(inputs)
    if listed and all(hasattr(item, "shape") for item in listed) and not is_one:
        listed = [listed] if len({tuple(item.shape) for item in listed}) == 1 else listed  # one set, with one scale
    return classify(trained, model_inputs(trained, listed, INVERT[invert], on_error), top_k)


def classify(trained: Trained, images: Iterator[tuple[str, np.ndarray]], top_k: int) -> Iterator[Prediction]:
    while batch := list(islice(images, BATCH)):
        best = trained.logits(torch.from_numpy(np.stack([image for _, image in batch]))).softmax(1).topk(top_k)
        for (name, _), chances, classes in zip(batch, best.values.tolist(), best.indices.tolist()):
            for chance, n in zip(chances, classes):
                yield Prediction(name, trained.class_labels[n], trained.class_names[n], round(chance, 6))


def model_inputs(
    trained: Trained, inputs: list[Any], invert: bool | None, on_error: OnError
) -> Iterator[tuple[str, np.ndarray]]:
    framing, shape, inverted = trained.framing, trained.image_shape, 0

    def every_picture() -> Iterator[Image.Image]:
        return (item for _, item in items(trained, inputs, lambda error: None) if isinstance(item, Image.Image))

    shading, grounds = Shading(every_picture, framing.shading), list[np.ndarray]()
    for name, item in items(trained, inputs, on_error):
        if isinstance(item, np.ndarray):
            if invert is None and len(grounds) < LOOKED_AT:
                grounds.append(item)
            yield name, framing.apply(item, shape, bool(invert))
            continue
        try:
            grey = shading.grey(item, name)
        except InputError as error:
            on_error(error)
            continue
        flip = framing.needs_inverting(grey) if invert is None else invert
        if flip and invert is None and (inverted := inverted + 1) == 1:
            override = option("--invert no", "invert=False")
            notice(f"{name} has the opposite ground to the training images: inverted. Override: {override}")
        yield name, framing.prepare(grey, shape, flip)
    framing.check_ground(grounds)
    if inverted > 1:
        notice(f"{inverted:,} pictures were inverted.")


def items(trained: Trained, inputs: list[Any], on_error: OnError) -> Iterator[tuple[str, np.ndarray | Image.Image]]:
    """Each image with its name: pictures as they are, and the rows of arrays and data files as grey bytes."""
    for n, given in enumerate(inputs):
        try:
            if isinstance(given, Image.Image):
                yield f"#{n}", ImageOps.exif_transpose(given)
            elif isinstance(given, str | PathLike):
                yield from read_input(trained, Path(given).expanduser(), on_error)
            else:
                (rows,) = decode_all(
                    [read_images(as_batch(given, trained), "x", None, None)], None, trained.framing.shading
                )
                yield from ((f"#{n + row}", image) for row, image in enumerate(rows.images))
        except InputError as error:
            on_error(error)


def as_batch(given: Any, trained: Trained) -> np.ndarray:
    """An array of images, or of one image: flat, grey, or with its channels."""
    array, (height, width) = as_array(given, "x"), trained.image_shape
    is_one = array.ndim == 1 or (array.ndim == 2 and array.shape[1] != height * width)
    in_colour = array.ndim == 3 and array.shape[1:] != (height, width) and array.shape[2] in (1, 3, 4)
    return array[None] if is_one or in_colour else array


def read_input(trained: Trained, path: Path, on_error: OnError) -> Iterator[tuple[str, np.ndarray | Image.Image]]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    in_tar = members(File(path)) if TAR.fullmatch(path.name) and path.is_file() else None

    def files() -> Iterable[File]:
        return list_files(path, MAX_DEPTH) if in_tar is None else in_tar

    if path.is_dir() or path.suffix.lower() == ".zip" or in_tar is not None:
        # A table, such as their labels or the predictions being written, does not outrank the pictures beside it.
        data = (
            file for file in files() if form_of(file) not in ("pictures", None) and split_in(names_under(file, path))
        )
        are_pictures = "pictures" in map(form_of, files()) and all(
            form_of(file) == "CSV" and is_narrow(file) for file in data
        )
        pictures: Iterable[File] = (file for file in files() if form_of(file) == "pictures")
    else:
        are_pictures, pictures = form_of(File(path)) in ("pictures", None), files()
    if not are_pictures:
        for rows in read_path(path, other_splits=False, shading=trained.framing.shading):
            yield from ((f"{rows.origin}#{n}", image) for n, image in enumerate(trained.framing.upright(rows)))
        return
    for file in pictures:
        try:
            yield str(file), open_file(file)
        except InputError as error:
            on_error(error)
