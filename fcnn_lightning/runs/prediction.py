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
from ..data.appearance import LOOKED_AT
from ..data.reading.arrays import as_array
from ..data.reading.datasets import is_dataset, read_dataset
from ..data.reading.detect import read_path
from ..data.reading.files import TAR, File, list_files, members
from ..data.reading.greyscale import GreyConverter
from ..data.reading.label_table import is_narrow
from ..data.reading.memory import read_images
from ..data.reading.names import form_of, names_under, split_in
from ..data.reading.pictures import decode_all, open_file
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
    images = model_inputs(trained, as_list(inputs), INVERT[invert], on_error)
    return classify(trained, images, top_k)


def as_list(inputs: Any) -> list[Any]:
    """Each item is a path, a PIL image, or one or more images as arrays."""
    if is_dataset(inputs):
        inputs, _ = read_dataset(inputs, labelled=False)
    if isinstance(inputs, str | PathLike | Image.Image) or hasattr(inputs, "shape"):
        return [inputs]
    listed = list(inputs)
    are_arrays = all(hasattr(item, "shape") for item in listed)
    if are_arrays and len({tuple(item.shape) for item in listed}) == 1:
        return [listed]  # one set, so that all get the same pixel range
    return listed


def classify(trained: Trained, images: Iterator[tuple[str, np.ndarray]], top_k: int) -> Iterator[Prediction]:
    while batch := list(islice(images, BATCH)):
        pixels = torch.from_numpy(np.stack([image for _, image in batch]))
        best = trained.logits(pixels).softmax(1).topk(top_k)
        for (name, _), probabilities, classes in zip(batch, best.values.tolist(), best.indices.tolist()):
            for probability, n in zip(probabilities, classes):
                yield Prediction(name, trained.class_labels[n], trained.class_names[n], round(probability, 6))


def model_inputs(
    trained: Trained, inputs: list[Any], invert: bool | None, on_error: OnError
) -> Iterator[tuple[str, np.ndarray]]:
    """Each image with its name, as the model takes it. With `invert` None, a picture is inverted if it needs that."""

    def every_picture() -> Iterator[Image.Image]:
        return (item for _, item in items(trained, inputs, lambda error: None) if isinstance(item, Image.Image))

    appearance, shape = trained.appearance, trained.image_shape
    converter = GreyConverter(every_picture, appearance.grey_choices)
    first_arrays: list[np.ndarray] = []
    inverted = 0
    for name, item in items(trained, inputs, on_error):
        if isinstance(item, np.ndarray):
            if invert is None and len(first_arrays) < LOOKED_AT:
                first_arrays.append(item)
            yield name, appearance.apply(item, shape, bool(invert))
            continue
        try:
            grey = converter.convert(item, name)
        except InputError as error:
            on_error(error)
            continue
        is_opposite = invert is None and appearance.needs_inverting(grey)
        if is_opposite:
            inverted += 1
        if is_opposite and inverted == 1:
            override = option("--invert no", "invert=False")
            notice(f"{name} has the opposite background to the training images: inverted. Override: {override}")
        yield name, appearance.prepare(grey, shape, invert or is_opposite)
    appearance.check_background(first_arrays)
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
                batch = read_images(as_batch(given, trained), "x", labels=None, split=None)
                (rows,) = decode_all([batch], adapt=None, known=trained.appearance.grey_choices)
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
    pictures = picture_files(path)
    if pictures is None:
        for rows in read_path(path, other_splits=False, grey_choices=trained.appearance.grey_choices):
            yield from ((f"{rows.origin}#{n}", image) for n, image in enumerate(trained.appearance.upright(rows)))
        return
    for file in pictures:
        try:
            yield str(file), open_file(file)
        except InputError as error:
            on_error(error)


def picture_files(path: Path) -> Iterable[File] | None:
    """The pictures at a path, or None if it is to be read as a data set. A folder is listed as it is read."""
    in_tar = members(File(path)) if TAR.fullmatch(path.name) and path.is_file() else None

    def files() -> Iterable[File]:
        return list_files(path, MAX_DEPTH) if in_tar is None else in_tar

    def is_a_splits_data(file: File) -> bool:
        if form_of(file) in ("pictures", None) or not split_in(names_under(file, path)):
            return False
        # A narrow table, such as the labels or the predictions being written, is only about the pictures.
        return not (form_of(file) == "CSV" and is_narrow(file))

    is_single_file = not path.is_dir() and path.suffix.lower() != ".zip" and in_tar is None
    if is_single_file:
        return files() if form_of(File(path)) in ("pictures", None) else None
    if "pictures" not in map(form_of, files()) or any(map(is_a_splits_data, files())):
        return None
    return (file for file in files() if form_of(file) == "pictures")
