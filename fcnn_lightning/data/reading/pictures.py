"""Pictures as grey bytes of one size."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from ...console import notice
from ...errors import InputError
from ..images import Rows
from .doubts import IN_COLOUR, has_colour
from .files import File, check_pixel_count
from .greyscale import GreyChoices, GreyConverter

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # not EPS, which Pillow hands to Ghostscript
Adapt = Callable[[np.ndarray], np.ndarray] | None  # brings a decoded picture to a given size
MAX_SIDE = 64  # pictures of mixed sizes, and photos, are brought down to this
PHOTO_SIDE = 256


@dataclass(frozen=True)
class Undecoded:
    """Rows whose pictures wait until those of all splits are known."""

    origin: str
    count: int
    picture: Callable[[int], tuple[Image.Image, object]]  # a row's picture, and its place for messages
    labels: np.ndarray | None
    split: str | None
    names: Sequence[str] = ()
    doubts: tuple[str, ...] = ()


def open_picture(stream: IO[bytes], where: object) -> Image.Image:
    """Upright, and fully read."""
    try:
        picture = Image.open(stream, formats=FORMATS)
        ImageOps.exif_transpose(picture, in_place=True)
        return picture
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{where} is not a picture in one of these formats: {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{where} is a damaged or oversized picture: {error}") from error


def open_file(file: File) -> Image.Image:
    with file.open() as stream:
        return open_picture(stream, file)


def decode_all(parts: Sequence[Rows | Undecoded], adapt: Adapt, known: GreyChoices) -> list[Rows]:
    """Pictures go through `adapt`, or else are fitted to the size of the first part, the training rows."""

    def every_picture() -> Iterator[Image.Image]:
        return (part.picture(row)[0] for part in parts if isinstance(part, Undecoded) for row in range(part.count))

    converter = GreyConverter(every_picture, known)
    decoded = []
    for part in parts:
        if isinstance(part, Undecoded):
            part = decode(part, adapt or shrink_photo, converter)
        decoded.append(part)
        adapt = adapt or partial(fit, shape=decoded[0].images.shape[1:])
    return decoded


def decode(part: Undecoded, adapt: Callable[[np.ndarray], np.ndarray], converter: GreyConverter) -> Rows:
    greys, pixels, in_colour = [], 0, False
    for row in range(part.count):
        picture, where = part.picture(row)
        in_colour = in_colour or has_colour(picture)
        greys.append(adapt(converter.convert(picture, where)))
        pixels += greys[-1].size
        check_pixel_count(part.origin, pixels)
    doubts = (IN_COLOUR, *part.doubts) if in_colour else part.doubts
    images = stack(greys, part.origin)
    return Rows(part.origin, images, part.labels, part.split, part.names, converter.choices, doubts)


def border(grey: np.ndarray) -> np.ndarray:
    return np.concatenate([grey[..., 0, :], grey[..., -1, :], grey[..., :, 0], grey[..., :, -1]], axis=-1)


def fit(grey: np.ndarray, shape: tuple[int, int], fill: int | None = None) -> np.ndarray:
    """Scale a picture to fit a shape, keep its aspect, and fill the rest with the shade of its border."""
    if grey.shape == shape:
        return grey
    scale = min(shape[0] / grey.shape[0], shape[1] / grey.shape[1])
    height, width = (max(1, round(side * scale)) for side in grey.shape)
    frame = np.full(shape, np.median(border(grey)) if fill is None else fill, np.uint8)
    top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
    scaled = Image.fromarray(grey).resize((width, height), Image.Resampling.LANCZOS)
    frame[top : top + height, left : left + width] = np.array(scaled)
    return frame


def capped(shape: tuple[int, ...]) -> tuple[int, int]:
    scale = min(1, MAX_SIDE / max(shape))
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def shrink_photo(grey: np.ndarray) -> np.ndarray:
    return fit(grey, capped(grey.shape)) if max(grey.shape) > PHOTO_SIDE else grey


def stack(pictures: list[np.ndarray], origin: str) -> np.ndarray:
    sizes = Counter(picture.shape for picture in pictures)
    if len(sizes) > 1:
        shape = capped(sizes.most_common(1)[0][0])
        notice(f"{origin}: the pictures have {len(sizes)} sizes; all are fitted into {shape[1]}x{shape[0]}.")
        pictures = [fit(picture, shape) for picture in pictures]
    return np.array(pictures, dtype=np.uint8)
