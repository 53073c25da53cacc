"""Datasets, torch's and Hugging Face's: their images and labels, and the names of their classes."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset

from ...console import notice
from ...errors import InputError
from .arrays import as_array
from .doubts import OTHER_DATA
from .files import check_pixel_count
from .names import ROLES, VAGUE_ROLES, role_in

WITHHELD = -1  # Hugging Face's label in a test split whose labels are secret


def is_dataset(data: Any) -> bool:
    """A torch Dataset, a list of dicts, or anything else that gives its samples by index and is no array."""
    if isinstance(data, Dataset):
        return True
    if isinstance(data, Sequence):
        return bool(data) and isinstance(data[0], Mapping)
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return is_indexed and not isinstance(data, Mapping) and not hasattr(data, "__array__")


def read_dataset(data: Any, labelled: bool = True) -> tuple[list[Any], list[Any] | None]:
    """Its images, and its labels if it has some and they are wanted. Samples are pairs or dicts."""
    if isinstance(data, IterableDataset) or not isinstance(data, Sized) or not len(data):
        raise InputError("the Dataset must have a length of at least 1, and be read by index")
    samples: Any = data
    first = samples[0]
    if isinstance(first, Mapping):
        image = image_key(first)
        label = label_key(first) if labelled else None
    elif isinstance(first, tuple | list) and len(first) == 2:
        image, label = 0, 1
    else:
        raise InputError(
            f"the Dataset's items are of type {type(first).__name__}; expected pairs (image, label), or dicts"
        )
    check_pixel_count("the Dataset", len(data) * as_array(first[image], "x").size)
    x, y = [], []
    for row in range(len(data)):
        sample = samples[row]
        x.append(sample[image] if isinstance(sample[image], Image.Image) else as_array(sample[image], "x"))
        y.append(None if label is None else sample[label])
    if not all(np.array_equal(as_array(samples[n][image], "x"), x[n]) for n in range(min(32, len(x)))):
        notice("The Dataset has random transforms, and is read only once. To augment, use data.flip and data.shift.")
    if label is None or (isinstance(first, Mapping) and np.array_equal(as_array(y, "y"), [WITHHELD] * len(y))):
        return x, None
    return x, y


def image_key(sample: Mapping[Any, Any]) -> Any:
    pictures = [key for key, value in sample.items() if isinstance(value, Image.Image)]
    arrays = [key for key, value in sample.items() if isinstance(value, list) or len(getattr(value, "shape", ()))]
    found = [key for key in pictures + arrays if role_in(str(key)) != "labels"]
    named = [key for key in found if role_in(str(key)) == "images" or key == "pixel_values"]
    if not found:
        raise InputError(f"the Dataset's rows hold no picture or array, only {listed(sample)}. {OTHER_DATA}")
    if len(named or found) > 1:
        raise InputError(
            f"the Dataset may have its images in {listed(named or found)}. Keep only one of these columns."
        )
    return (named or found)[0]


def label_key(sample: Mapping[Any, Any]) -> Any:
    if "label" in sample:
        return "label"
    for roles in (ROLES, VAGUE_ROLES):
        found = [key for key in sample if role_in(str(key), roles) == "labels"]
        if len(found) > 1:
            raise InputError(f"the Dataset may have its labels in {listed(found)}. Call the column to use `label`.")
        if found:
            return found[0]
    return None


def listed(keys: Any) -> str:
    return ", ".join(map(str, list(keys)[:8]))


def class_names(data: Any, labels: np.ndarray | None) -> list[str]:
    """The names of the labels 0, 1, ..., unless the labels are no longer those that the names were given for."""
    whole, rows = data, np.arange(len(data))
    while isinstance(whole, Subset):
        rows = np.asarray(whole.indices)[rows]
        whole = whole.dataset
    names = stated_names(whole)
    if not names or labels is None or labels.dtype.kind != "i":
        return []
    targets = getattr(whole, "targets", None)
    if targets is not None:
        targets = as_array(targets, "targets")
    if targets is not None and targets.dtype.kind in "iu":
        changed = not np.array_equal(targets[rows].ravel(), labels) or seem_renumbered(targets, len(names))
    else:
        has_transform = getattr(whole, "target_transform", None) is not None
        changed = has_transform or seem_renumbered(labels, len(names))
    if changed:
        notice(f"The Dataset's labels seem to have been changed, so its {len(names)} class names are not used.")
    return [] if changed else names


def stated_names(data: Any) -> list[str]:
    """torchvision's `classes`, or the names of Hugging Face's ClassLabel."""
    features = getattr(data, "features", None)
    if isinstance(features, Mapping):
        names = getattr(features.get(label_key(features)), "names", ())
    else:
        names = getattr(data, "classes", ())
    return list(map(str, names)) if isinstance(names, Sized) else []  # type: ignore[call-overload]


def seem_renumbered(labels: np.ndarray, names: int) -> bool:
    """Whether some label has no name, or the labels count from 0 to fewer classes than there are names."""
    values = np.unique(labels)
    if values[0] < 0 or values[-1] >= names:
        return True
    return len(values) < names and values[-1] == len(values) - 1
