"""Classifying pictures and data files, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from ..console import notice
from ..data.reading.detect import form_of, read_path, split_of
from ..data.reading.files import File, list_files
from ..data.reading.pictures import decode
from ..errors import InputError, check_range
from .trained import BATCH, Trained

OnError = Callable[[InputError], None]
MAX_DEPTH = 32


@dataclass(frozen=True)
class Prediction:
    input: str  # a file, or `file#row` counted from 0
    label: int
    class_name: str
    probability: float


def reraise(error: InputError) -> None:
    raise error


def predictions(
    trained: Trained, inputs: Iterable[str | Path], top_k: int, invert: bool | None, on_error: OnError = reraise
) -> Iterator[Prediction]:
    """`top_k` predictions for each image, in the order of the inputs."""
    check_range("top_k", top_k, 1, len(trained.class_names))
    return classify(trained, model_inputs(trained, inputs, invert, on_error), top_k)


def classify(trained: Trained, images: Iterator[tuple[str, np.ndarray]], top_k: int) -> Iterator[Prediction]:
    while batch := list(islice(images, BATCH)):
        best = trained.logits(torch.from_numpy(np.stack([image for _, image in batch]))).softmax(1).topk(top_k)
        for (name, _), chances, classes in zip(batch, best.values.tolist(), best.indices.tolist()):
            for chance, n in zip(chances, classes):
                yield Prediction(name, trained.class_labels[n], trained.class_names[n], round(chance, 6))


def model_inputs(
    trained: Trained, inputs: Iterable[str | Path], invert: bool | None, on_error: OnError
) -> Iterator[tuple[str, np.ndarray]]:
    inverted = 0
    for path in (Path(given).expanduser() for given in inputs):
        try:
            for name, grey, is_picture in read_input(path, on_error):
                flip = is_picture and trained.framing.needs_inverting(grey) if invert is None else invert
                if flip and invert is None and (inverted := inverted + 1) == 1:
                    notice(f"{name} has the opposite ground to the training images: inverted. Override: --invert no")
                yield name, trained.framing.apply(grey, trained.image_shape, flip)
        except InputError as error:
            on_error(error)
    if inverted > 1:
        notice(f"{inverted:,} pictures were inverted.")


def read_input(path: Path, on_error: OnError) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each image at a path: its name, its grey pixels, and whether it comes from a picture file."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.is_dir() or path.suffix.lower() == ".zip":
        found = {(form_of(file), split_of(file)) for file in list_files(path, MAX_DEPTH)}
        # A stray table, such as the predictions being written, does not outrank the pictures beside it.
        are_pictures = "pictures" in dict(found) and not any(
            split for form, split in found if form not in ("pictures", None)
        )
        files: Iterable[File] = (file for file in list_files(path, MAX_DEPTH) if form_of(file) == "pictures")
    else:
        are_pictures, files = form_of(File(path)) in ("pictures", None), [File(path)]
    if not are_pictures:
        for rows in read_path(path, other_splits=False):
            yield from ((f"{rows.origin}#{n}", image, False) for n, image in enumerate(rows.images))
        return
    for file in files:
        try:
            with file.open() as stream:
                grey = decode(stream, file, np.asarray)
        except InputError as error:
            on_error(error)
        else:
            yield str(file), grey, True
