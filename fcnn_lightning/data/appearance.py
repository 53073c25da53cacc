"""Making a real picture look like the training images: the same background and contrast, centred and scaled alike."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from ..console import notice
from .images import Rows
from .reading.greyscale import GreyChoices
from .reading.names import EMNIST
from .reading.pictures import border, fit

LOOKED_AT = 50  # images that are enough to judge a set's background
NOISE = 0.03  # of full contrast: what JPEG and uneven light leave on a plain background
Box = tuple[slice, slice]  # rows and columns


@dataclass(frozen=True)
class Appearance:
    """How the training images show their subject."""

    background: int | None  # 0 or 255, or None if it is not plain black or white
    subject_size: float  # the share of the image that the subject's longer side takes
    grey_choices: GreyChoices = field(default_factory=dict)
    transposed: bool = False

    @classmethod
    def of(cls, images: np.ndarray, grey_choices: GreyChoices | None = None, transposed: bool = False) -> "Appearance":
        """Measured on uint8 images (n, height, width)."""
        for background in (0, 255):
            on_black = as_on_black(images, background)
            if np.mean(border(on_black) < 16) > 0.6:
                sizes = [relative_size(subject_box(image), image.shape) for image in on_black]
                return cls(background, float(np.median(sizes)), dict(grey_choices or {}), transposed)
        return cls(None, 1.0, dict(grey_choices or {}), transposed)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Appearance":
        return cls(stored["ground"], stored["extent"], stored.get("shading", {}), stored.get("transposed", False))

    def as_stored(self) -> dict[str, Any]:
        """With the keys of the checkpoint format."""
        return {
            "ground": self.background,
            "extent": self.subject_size,
            "shading": self.grey_choices,
            "transposed": self.transposed,
        }

    def needs_inverting(self, grey: np.ndarray) -> bool:
        if self.background is None:
            return False
        return has_light_background(as_on_black(without_edge(grey), self.background))

    def check_background(self, images: Any) -> None:
        """Only a warning: arrays and data files are taken as they are, unlike pictures."""
        some = images[:LOOKED_AT]
        if sum(map(self.needs_inverting, some)) > len(some) / 2:
            notice("WARNING: these images seem to have the opposite background to the training images. Invert them.")

    def upright(self, rows: Rows) -> np.ndarray:
        """The images of a data file, the way round that the model knows."""
        if self.transposed or not EMNIST.search(rows.origin):
            return rows.images
        notice(f"{rows.origin} is stored transposed, as EMNIST is: turned upright.")
        return rows.images.swapaxes(1, 2).copy()

    def prepare(self, picture: np.ndarray, shape: tuple[int, int], invert: bool | None = None) -> np.ndarray:
        """Like `apply`, for a picture: it is upright, and may have either background."""
        if invert is None:
            invert = self.needs_inverting(picture)
        return self.apply(picture.T if self.transposed else picture, shape, invert)

    def apply(self, grey: np.ndarray, shape: tuple[int, int], invert: bool) -> np.ndarray:
        """A uint8 image of any size as one of `shape`, with its subject centred and scaled."""
        if invert:
            grey = ~grey
        if grey.shape == shape or self.background is None:  # a picture of the model's own size is taken as it is
            return fit(grey, shape)
        subject = without_background(as_on_black(shrunk(grey, 16 * max(shape)), self.background))

        box = steady_box(subject)
        has_other_aspect = grey.shape[0] * shape[1] != grey.shape[1] * shape[0]
        is_small = relative_size(box, subject.shape) < 0.85 * self.subject_size
        if has_other_aspect or is_small:
            cropped = subject[box]
            margin = round(max(cropped.shape) * (1 / max(self.subject_size, 0.1) - 1) / 2)
            subject = np.pad(cropped, margin)

        small = fit(subject, shape, fill=0).astype(np.float32)
        small *= 255 / max(small.max(), 1)
        small[small < NOISE * 255] = 0
        return as_on_black(small.round().astype(np.uint8), self.background)


def as_on_black(grey: np.ndarray, background: int) -> np.ndarray:
    """Inverted if the background is white. Doing it again gives the image back."""
    return ~grey if background else grey


def has_light_background(grey: np.ndarray) -> bool:
    """Whether it is lighter than the subject. The corners count extra, as a garment can cover most of a border."""
    corners = grey[[0, 0, -1, -1], [0, -1, 0, -1]]
    background = np.median(np.concatenate([border(grey), np.repeat(corners, sum(grey.shape) // 2)]))
    return bool(background > grey.mean() and background > 64)


def without_edge(grey: np.ndarray) -> np.ndarray:
    """Without the outermost 2%, where a scan or a screenshot may have a line."""
    height, width = grey.shape
    inset = min(height, width) // 50
    return grey[inset : height - inset, inset : width - inset]


def shrunk(grey: np.ndarray, side: int) -> np.ndarray:
    picture = Image.fromarray(grey)
    picture.thumbnail((side, side), Image.Resampling.BOX)
    return np.array(picture)


def without_background(light_on_dark: np.ndarray) -> np.ndarray:
    """Subtract a tilted plane, as light is seldom even. It is fitted to the darker part of a ring near the border."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in light_on_dark.shape), indexing="ij")
    shades = border(without_edge(light_on_dark)).astype(float)
    terms = np.stack([np.ones(len(shades)), border(without_edge(y)), border(without_edge(x))], 1)
    weights = np.ones(len(shades))
    for _ in range(30):  # regression to the lower quartile, by reweighting: the subject may touch the border
        plane = np.linalg.lstsq(terms * weights[:, None], shades * weights, rcond=None)[0]
        errors = shades - terms @ plane
        weights = np.sqrt(np.where(errors > 0, 1, 3) / np.maximum(abs(errors), 0.1))
    background = plane[0] + plane[1] * y + plane[2] * x
    return (light_on_dark - background).round().clip(0, 255).astype(np.uint8)


def steady_box(subject: np.ndarray) -> Box:
    """The subject's box, whatever specks or thin frame the picture has."""
    coarse = shrunk(subject, 112)
    coarse[[0, -1]] = coarse[:, [0, -1]] = 0
    coarse = np.array(Image.fromarray(coarse).filter(ImageFilter.MedianFilter(3)))
    scales = np.divide(subject.shape, coarse.shape)
    rows, columns = (
        slice(int(side.start * scale), math.ceil(side.stop * scale)) for side, scale in zip(subject_box(coarse), scales)
    )
    return rows, columns


def subject_box(contrast: np.ndarray) -> Box:
    mask = contrast > 0.15 * contrast.max()
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        return slice(0, contrast.shape[0]), slice(0, contrast.shape[1])
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def relative_size(box: Box, shape: tuple[int, ...]) -> float:
    return max((side.stop - side.start) / size for side, size in zip(box, shape))
