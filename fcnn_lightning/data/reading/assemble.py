"""Making a training set out of what the readers found: the splits, the classes and the name."""

from collections.abc import Sequence

import numpy as np
import torch

from ...console import notice
from ...errors import InputError
from ..images import FASHION_CLASSES, ImageSet, Rows, Split, class_positions, hold_out, plain_name
from .catalog import is_fashion_mnist
from .files import natural_order

TEST_SHARE = 0.15
MAX_CLASSES = 10_000


def join(parts: Sequence[Rows]) -> Rows:
    """Labelled parts, such as shards, as one."""
    for part in parts:
        if part.labels is None:
            raise InputError(f"{part.origin} has no labels: its label column or file is missing")
        check_same_size(part, parts[0].images.shape[1:], parts[0].origin)
    if len(parts) == 1:
        return parts[0]
    images, labels = (np.concatenate([getattr(part, key) for part in parts]) for key in ("images", "labels"))
    return Rows(", ".join(part.origin for part in parts), images, labels, parts[0].split, parts[0].names)


def check_same_size(rows: Rows, shape: Sequence[int], owner: str) -> None:
    if rows.images.shape[1:] != tuple(shape):
        _, height, width = rows.images.shape
        raise InputError(f"{rows.origin} has images of {width}x{height}, but {owner} has {shape[1]}x{shape[0]}")


def find_classes(rows: Rows) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The classes' names and numbers."""
    assert rows.labels is not None
    values = np.unique(rows.labels).tolist()
    if not 2 <= len(values) <= MAX_CLASSES:
        raise InputError(f"{rows.origin} has {len(values):,} distinct label(s); training needs 2 to {MAX_CLASSES:,}")
    if rows.labels.dtype.kind == "i":
        return tuple(rows.names[v] if 0 <= v < len(rows.names) else str(v) for v in values), tuple(values)
    is_fashion = set(map(plain_name, values)) == set(map(plain_name, FASHION_CLASSES))
    names = FASHION_CLASSES if is_fashion else tuple(sorted(values, key=natural_order))
    return names, tuple(range(len(names)))


def assemble(name: str, parts: Sequence[Rows], class_names: Sequence[str] = ()) -> ImageSet:
    train_parts = [part for part in parts if part.split in ("train", None)] or list(parts[:1])
    spare = [part for part in parts if all(part is not used for used in train_parts)]
    for part in spare:
        if part.labels is None:
            notice(f"Leaving {part.origin} aside: it has no labels. `predict` can classify it.")
    spare = [part for part in spare if part.labels is not None]
    test_parts = [part for part in spare if part.split == spare[0].split]
    for part in spare[len(test_parts) :]:
        notice(f"Leaving {part.origin} aside: validation rows are drawn from the training rows.")
    train = join(train_parts)
    names, numbers = find_classes(train)

    def as_split(rows: Rows) -> Split:
        assert rows.labels is not None
        return Split(torch.from_numpy(rows.images), class_positions(rows.labels, names, numbers, rows.origin))

    if test_parts:
        test = join(test_parts)
        check_same_size(test, train.images.shape[1:], train.origin)
        origin, splits = f"{train.origin}; {test.origin}", (as_split(train), as_split(test))
    else:
        kept, held = hold_out(len(train.images), max(1, round(TEST_SHARE * len(train.images))))
        notice(f"{train.origin} has no test split: a fixed {TEST_SHARE:.0%}, {len(held):,} images, is held out as one.")
        whole = as_split(train)
        origin, splits = train.origin, (whole[np.sort(kept)], whole[np.sort(held)])
    if is_fashion_mnist(*splits):
        name, class_names = "fashion-mnist", FASHION_CLASSES
    return ImageSet(name, origin, *splits, tuple(class_names) or names, numbers)
