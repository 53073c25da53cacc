"""Making a training set out of what the readers found: the splits, the classes and the name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ...console import notice
from ...errors import InputError
from ..images import (
    FASHION_CLASSES,
    TEST_SHARE,
    ImageSet,
    Rows,
    Split,
    class_positions,
    digests,
    hold_out_test,
    matched_by_name,
    plain_name,
    warn_of_copies,
)
from .catalog import is_fashion_mnist
from .doubts import OTHER_DATA, if_faint, if_not_pictures, if_quantities
from .files import natural_order
from .names import EMNIST

MAX_CLASSES = 10_000
WHERE_LABELS_GO = "They go in a column called label, an array or file called labels, or the names of pictures' folders."


def join(parts: Sequence[Rows]) -> Rows:
    """Labelled parts, such as shards, as one."""
    for part in parts:
        if part.labels is None:
            raise InputError(f"{part.origin} has no labels. {WHERE_LABELS_GO}")
        check_same_size(part, parts[0].images.shape[1:], parts[0].origin)
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0],
        origin=", ".join(part.origin for part in parts),
        images=np.concatenate([part.images for part in parts]),
        labels=np.concatenate([np.asarray(part.labels) for part in parts]),
        doubts=tuple(doubt for part in parts for doubt in part.doubts),
    )


def check_same_size(rows: Rows, shape: Sequence[int], owner: str) -> None:
    if rows.images.shape[1:] != tuple(shape):
        _, height, width = rows.images.shape
        raise InputError(f"{rows.origin} has images of {width}x{height}, but {owner} has {shape[1]}x{shape[0]}")


def find_classes(rows: Rows) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The classes' names and numbers."""
    assert rows.labels is not None
    values = np.unique(rows.labels).tolist()
    if not 2 <= len(values) <= MAX_CLASSES:
        needed = f"training needs 2 to {MAX_CLASSES:,}. {WHERE_LABELS_GO if len(values) < 2 else OTHER_DATA}"
        raise InputError(f"{rows.origin} has {len(values):,} distinct label(s); {needed}")
    if rows.labels.dtype.kind == "i":
        return tuple(rows.names[v] if 0 <= v < len(rows.names) else str(v) for v in values), tuple(values)
    is_fashion = set(map(plain_name, values)) == set(map(plain_name, FASHION_CLASSES))
    names = FASHION_CLASSES if is_fashion else tuple(sorted(values, key=natural_order))
    return names, tuple(range(len(names)))


def voice_doubts(train: Rows, test_parts: Sequence[Rows]) -> tuple[str, ...]:
    """Say what suggests that this is not a set of grey pictures with classes."""
    assert train.labels is not None
    found = [*train.doubts, if_faint(train.images, "training"), if_not_pictures(train.images)]
    if test_parts:
        found.append(if_faint(test_parts[0].images, "test"))
    if not train.names:
        found.append(if_quantities(train.labels))
    doubts = tuple(doubt for doubt in dict.fromkeys(found) if doubt)
    if doubts:
        notice("\n".join([*(f"WARNING: {doubt}" for doubt in doubts), OTHER_DATA]))
    return doubts


def choose_splits(parts: Sequence[Rows]) -> tuple[list[Rows], list[Rows]]:
    """The parts to train on and those to test on. Parts come in the order train, test, val."""
    train_parts = [part for part in parts if part.split in ("train", None)] or list(parts[:1])
    spare = [part for part in parts if all(part is not used for used in train_parts)]
    for part in spare:
        if part.labels is None:
            notice(f"Leaving {part.origin} aside: it has no labels. `predict` can classify it.")
    spare = [part for part in spare if part.labels is not None]
    test_parts = [part for part in spare if part.split == spare[0].split]
    for part in spare[len(test_parts) :]:
        notice(f"Leaving {part.origin} aside: validation images are drawn from the training images.")
    return train_parts, test_parts


def assemble(name: str, parts: Sequence[Rows], class_names: Sequence[str] = ()) -> ImageSet:
    train_parts, test_parts = choose_splits(parts)
    train = join(train_parts)
    names, numbers = find_classes(train)
    doubts = () if class_names else voice_doubts(train, test_parts)  # a named set is known to be sound

    def as_split(rows: Rows) -> Split:
        assert rows.labels is not None
        return Split(torch.from_numpy(rows.images), class_positions(rows.labels, names, numbers, rows.origin))

    if test_parts:
        test = matched_by_name(join(test_parts), names, numbers)
        check_same_size(test, train.images.shape[1:], train.origin)
        origin, splits = f"{train.origin}; {test.origin}", (as_split(train), as_split(test))
    else:
        origin, splits = train.origin, hold_out_test(as_split(train))
        notice(f"{origin} has no test split: a fixed {TEST_SHARE:.0%}, {len(splits[1]):,} images, is held out as one.")
    if not class_names and is_fashion_mnist(*splits):  # a named set has been checked already
        name, class_names = "fashion-mnist", FASHION_CLASSES
    elif not class_names:
        warn_of_copies(digests(splits[0].images), splits[1].images, name)
    transposed = bool(EMNIST.search(train.origin))
    if transposed:
        notice(
            "EMNIST is stored transposed, and is trained as it is. evaluate and predict turn upright pictures to "
            "match; transpose them yourself for run.model, for an export, and in arrays."
        )
    return ImageSet(name, origin, *splits, tuple(class_names) or names, numbers, train.grey_choices, transposed, doubts)
