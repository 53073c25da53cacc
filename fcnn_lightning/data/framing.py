"""Making a real picture look like the training images: their ground, their contrast and their framing."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from ..console import notice
from .images import Rows
from .reading.names import EMNIST
from .reading.pictures import border, fit

LOOKED_AT = 50
NOISE = 0.03  # of full contrast: what JPEG and uneven light leave on a plain ground


@dataclass(frozen=True)
class Framing:
    """How the training images show their subject. `ground` is None if they have no plain black or white one."""

    ground: int | None
    extent: float  # how much of the frame the subject's longer side takes
    shading: dict[str, Any] = field(default_factory=dict)
    transposed: bool = False

    @classmethod
    def of(cls, images: np.ndarray) -> "Framing":
        for ground in (0, 255):
            contrast = images ^ np.uint8(ground)
            if np.mean(border(contrast) < 16) > 0.6:
                return cls(ground, float(np.median([extent(subject_box(image), image.shape) for image in contrast])))
        return cls(None, 1.0)

    def needs_inverting(self, grey: np.ndarray) -> bool:
        return self.ground is not None and has_light_ground(unframed(grey) ^ np.uint8(self.ground))

    def check_ground(self, images: Any) -> None:
        """Arrays and data files are taken as they are, unlike pictures."""
        if 2 * sum(map(self.needs_inverting, some := images[:LOOKED_AT])) > len(some):
            notice("WARNING: these images seem to have the opposite ground to the training images. Invert them.")

    def upright(self, rows: Rows) -> np.ndarray:
        """The images of a data file, the way round that the model knows."""
        if self.transposed or not EMNIST.search(rows.origin):
            return rows.images
        notice(f"{rows.origin} is stored transposed, as EMNIST is: turned upright.")
        return rows.images.swapaxes(1, 2).copy()

    def prepare(self, picture: np.ndarray, shape: tuple[int, int], invert: bool | None = None) -> np.ndarray:
        """For a picture, which is upright and may have either ground."""
        invert = self.needs_inverting(picture) if invert is None else invert
        return self.apply(picture.T if self.transposed else picture, shape, invert)

    def apply(self, grey: np.ndarray, shape: tuple[int, int], invert: bool) -> np.ndarray:
        grey = ~grey if invert else grey
        if grey.shape == shape or self.ground is None:  # a picture of the model's own size is taken as it is
            return fit(grey, shape)
        subject = without_ground(shrunk(grey, 16 * max(shape)) ^ np.uint8(self.ground))
        box = steady_box(subject)
        if grey.shape[0] * shape[1] != grey.shape[1] * shape[0] or extent(box, subject.shape) < 0.85 * self.extent:
            margin = round(max(subject[box].shape) * (1 / max(self.extent, 0.1) - 1) / 2)
            subject = np.pad(subject[box], margin)
        small = fit(subject, shape, fill=0).astype(np.float32)
        small *= 255 / max(small.max(), 1)
        small[small < NOISE * 255] = 0
        return small.round().astype(np.uint8) ^ np.uint8(self.ground)


def has_light_ground(grey: np.ndarray) -> bool:
    """Whether the ground is lighter than the subject. Corners count too, as a garment can cover most of a border."""
    corners = grey[[0, 0, -1, -1], [0, -1, 0, -1]]
    ground = np.median(np.concatenate([border(grey), np.repeat(corners, sum(grey.shape) // 2)]))
    return bool(ground > grey.mean() and ground > 64)


def unframed(grey: np.ndarray) -> np.ndarray:
    """Without the outermost 2%, where a scan or a screenshot may have a line."""
    inset = min(grey.shape) // 50
    return grey[inset : -inset or None, inset : -inset or None]


def shrunk(grey: np.ndarray, side: int) -> np.ndarray:
    (picture := Image.fromarray(grey)).thumbnail((side, side), Image.Resampling.BOX)
    return np.array(picture)


def without_ground(light_on_dark: np.ndarray) -> np.ndarray:
    """Subtract a tilted plane, as light is seldom even. It is fitted to the darker part of a ring near the border."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in light_on_dark.shape), indexing="ij")
    shades = border(unframed(light_on_dark)).astype(float)
    terms = np.stack([np.ones(len(shades)), border(unframed(y)), border(unframed(x))], 1)
    weights = np.ones(len(shades))
    for _ in range(30):  # regression to the lower quartile, by reweighting: the subject may touch the border
        plane = np.linalg.lstsq(terms * weights[:, None], shades * weights, rcond=None)[0]
        errors = shades - terms @ plane
        weights = np.sqrt(np.where(errors > 0, 1, 3) / np.maximum(abs(errors), 0.1))
    return (light_on_dark - (plane[0] + plane[1] * y + plane[2] * x)).round().clip(0, 255).astype(np.uint8)


def steady_box(subject: np.ndarray) -> tuple[slice, slice]:
    """The subject's box, whatever specks or thin frame the picture has."""
    coarse = shrunk(subject, 112)
    coarse[[0, -1]] = coarse[:, [0, -1]] = 0
    coarse = np.array(Image.fromarray(coarse).filter(ImageFilter.MedianFilter(3)))
    scales = np.divide(subject.shape, coarse.shape)
    rows, columns = (slice(int(s.start * k), math.ceil(s.stop * k)) for s, k in zip(subject_box(coarse), scales))
    return rows, columns


def subject_box(contrast: np.ndarray) -> tuple[slice, slice]:
    mask = contrast > 0.15 * contrast.max()
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        return slice(0, contrast.shape[0]), slice(0, contrast.shape[1])
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def extent(box: tuple[slice, slice], shape: tuple[int, ...]) -> float:
    return max((side.stop - side.start) / size for side, size in zip(box, shape))
