"""A data set in memory, whatever form it came in."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..console import notice
from ..errors import InputError

SPLIT_SEED = 0  # of the validation images, and of the test images where a source has none
TEST_SHARE = 0.15
COPIES_THAT_MATTER = 0.005
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


@dataclass(frozen=True)
class Rows:
    """What a reader returns: uint8 images (n, height, width), and labels as whole numbers, words or None."""

    origin: str
    images: np.ndarray
    labels: np.ndarray | None
    split: str | None = None  # "train", "test" or "val", where the source says so
    names: Sequence[str] = ()  # of the labels 0, 1, ..., where the source has them
    grey_choices: dict[str, Any] = field(default_factory=dict)  # how its pictures were made grey
    doubts: tuple[str, ...] = ()  # what reading it has lost, such as colour

    def __post_init__(self) -> None:
        if not self.images.size:
            raise InputError(f"{self.origin} holds no images")
        if self.labels is not None and len(self.labels) != len(self.images):
            raise InputError(f"{self.origin}: {len(self.images):,} images but {len(self.labels):,} labels")


@dataclass(frozen=True)
class Split:
    images: torch.Tensor  # uint8, (n, height, width)
    labels: torch.Tensor  # int64, positions in the list of classes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> "Split":
        return Split(self.images[rows], self.labels[rows])


@dataclass(frozen=True)
class ImageSet:
    name: str
    origin: str  # the files used, in words
    train: Split
    test: Split
    class_names: tuple[str, ...]
    class_labels: tuple[int, ...]  # each class's number in the source, such as 1 to 26
    grey_choices: dict[str, Any] = field(default_factory=dict)
    transposed: bool = False  # its rows are an upright picture's columns
    doubts: tuple[str, ...] = ()  # signs that it is not a set of grey pictures with classes
    whole: "ImageSet | None" = field(default=None, repr=False)  # the set of which this one keeps some classes
    fitted: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # the last preprocessing fitted to it

    @property
    def image_shape(self) -> tuple[int, int]:
        return self.train.images.shape[1], self.train.images.shape[2]

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.train.images.shape[0], *self.image_shape)).encode())
        for tensor in (self.train.images, self.train.labels, self.test.images, self.test.labels):
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def as_stored(self, fingerprint: object) -> "ImageSet":
        """The set as the run with this fingerprint saw it.

        An earlier release may not have recognised the set's test split, and so held one out of the training images.
        """
        if fingerprint in (None, self.fingerprint) or len(self.train) < 2:
            return self
        train, test = hold_out_test(self.train)
        earlier = replace(self, train=train, test=test)
        return earlier if earlier.fingerprint == fingerprint else self


def hold_out_test(whole: Split) -> tuple[Split, Split]:
    kept, held = hold_out(len(whole), max(1, round(TEST_SHARE * len(whole))))
    return whole[np.sort(kept)], whole[np.sort(held)]


def digests(images: torch.Tensor) -> np.ndarray:
    """A number for each image, equal only for exact copies."""
    hashes = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images.numpy())
    return np.frombuffer(b"".join(hashes), "<i8")


def warn_of_copies(trained_on: np.ndarray, images: torch.Tensor, origin: str) -> int:
    """Count the copies of training images, and speak up if they are enough to flatter a score."""
    copies = int(np.isin(digests(images), trained_on).sum())
    if copies >= COPIES_THAT_MATTER * len(images):
        notice(
            f"WARNING: {copies:,} of the {len(images):,} test images of {origin} ({copies / len(images):.0%}) are "
            "exact copies of training images, so the accuracy on them is too high."
        )
    return copies


def fixed_order(count: int) -> np.ndarray:
    """Row numbers in a random order that no seed changes."""
    random = np.random.RandomState(SPLIT_SEED)  # whose stream is frozen across NumPy's releases
    return random.permutation(count).astype(np.int64)  # it is int32 on Windows


def hold_out(count: int, held: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers (kept, held out)."""
    order = fixed_order(count)
    return order[held:], order[:held]


def plain_name(name: str) -> str:
    """A class name without what a folder name cannot keep: `T-shirt/top` and `t_shirt_top` are one class."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def matched_by_name(rows: Rows, names: Sequence[str], numbers: Sequence[int]) -> Rows:
    """Rows that number these classes otherwise get their names as labels.

    An ImageFolder numbers the folders that it finds, so in a test set that lacks one class, the later ones move up.
    """
    if rows.labels is None or rows.labels.dtype.kind != "i":
        return rows
    number_of = dict(zip(names, numbers))
    if all(number_of.get(name, number) == number for number, name in enumerate(rows.names)):
        return rows
    name_of = dict(enumerate(rows.names))
    return replace(rows, labels=np.array([name_of.get(label, str(label)) for label in rows.labels.tolist()]))


def find_labels(labels: np.ndarray, names: Sequence[str], numbers: Sequence[int]) -> np.ndarray:
    """Each label's position in a list of classes, found by name or by number, or -1 if it is none of them."""
    known = {plain_name(name): n for n, name in enumerate(names) if plain_name(name)}
    known |= {str(number): n for n, number in enumerate(numbers)} | {name: n for n, name in enumerate(names)}
    values, inverse = np.unique(labels, return_inverse=True)
    if labels.dtype.kind == "i":
        positions = [numbers.index(value) if value in numbers else -1 for value in values.tolist()]
    else:
        positions = [known.get(value, known.get(plain_name(value), -1)) for value in values.tolist()]
    return np.array(positions, dtype=np.int64)[inverse]


def class_positions(labels: np.ndarray, names: Sequence[str], numbers: Sequence[int], origin: str) -> torch.Tensor:
    """Like `find_labels`, but every label must be found."""
    positions = find_labels(labels, names, numbers)
    if (positions < 0).any():
        stranger = min(labels[positions < 0].tolist())
        listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
        raise InputError(f"{origin}: the label {stranger!r} is none of the training classes ({listed})")
    return torch.from_numpy(positions)
