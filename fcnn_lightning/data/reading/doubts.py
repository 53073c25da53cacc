"""Signs that data is not what this package takes it for: grey pictures, each of one class.

Each doubt is a sentence. It is said before training, and again if the result is useless.
"""

import numpy as np
from PIL import Image

OTHER_DATA = (
    "For a table, regression targets or colour, train a LightningModule of your own with FastTrainer "
    "(docs/fast-trainer.md)."
)
IN_COLOUR = "The pictures are in colour and are made grey, so classes that differ in colour are harder to tell apart."
ROUNDED = (
    "The floats are not 8-bit pixels divided by 255, and are rounded to 256 levels. "
    "That does pictures no harm, but it blurs measurements and erases small ones."
)
LOOKED_AT = 500
TINT = 4  # of 255, between a pixel's channels: more than compression leaves in a grey picture
FAINT = 32  # of 255, between a picture's darkest and lightest pixel
UNRELATED = 0.1  # a correlation; FashionMNIST's neighbouring pixels have 0.8
MANY_CLASSES = 20
FEW_IMAGES_A_CLASS = 10


def some_of(count: int) -> np.ndarray:
    """Row numbers from all over a set, which may be sorted by class."""
    return np.random.RandomState(0).permutation(count)[:LOOKED_AT]


def has_colour(picture: Image.Image) -> bool:
    if Image.getmodebase(picture.mode) == "L":
        return False
    small = picture.resize((64, 64), Image.Resampling.NEAREST) if max(picture.size) > 64 else picture
    red, green, blue, alpha = np.asarray(small.convert("RGBA"), np.int16).T
    return bool(alpha[np.maximum(abs(red - green), abs(green - blue)) > TINT].any())


def if_faint(images: np.ndarray, split: str) -> str | None:
    some = images[some_of(len(images))]
    if np.median(np.ptp(some, axis=(1, 2))) >= FAINT:
        return None
    low, high = np.median(some.min(axis=(1, 2))), np.median(some.max(axis=(1, 2)))
    return (
        f"The pixels of a usual {split} image run only from {low:.0f} to {high:.0f} of 255, so it is nearly blank. "
        "Scale them to fill 0-255 or 0-1, and divide by 255 at most once."
    )


def if_not_pictures(images: np.ndarray) -> str | None:
    """In a picture, a pixel is much like the one below it. In a table that happens to fill a square, it is not."""
    some = images[some_of(len(images))].astype(np.float32)
    some -= some.mean(axis=0)
    upper, lower = some[:, :-1], some[:, 1:]
    spread = np.sqrt(np.square(upper).sum() * np.square(lower).sum())
    if abs((upper * lower).sum()) >= UNRELATED * spread:
        return None
    _, height, width = images.shape
    return (
        f"Each sample is read as a {width}x{height} picture, but neighbouring pixels are unrelated, "
        "as in a table or in noise."
    )


def if_quantities(labels: np.ndarray) -> str | None:
    """Whole numbers such as ages or prices: many different ones, which are rare or leave gaps."""
    values = np.unique(labels)
    if labels.dtype.kind != "i" or len(values) <= MANY_CLASSES:
        return None
    has_gaps = values[-1] - values[0] >= len(values)
    if not has_gaps and len(labels) >= FEW_IMAGES_A_CLASS * len(values):
        return None
    return (
        f"The labels are {len(values):,} different numbers from {values[0]} to {values[-1]}. They look like "
        "regression targets, but each is taken for a class."
    )
