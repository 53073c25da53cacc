"""Picture files, and folders of them with one subfolder a class."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from ...console import notice
from ...errors import InputError
from ..images import Rows
from .files import File, check_pixel_count
from .values import parse_labels

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # not EPS, which Pillow hands to Ghostscript
# HEIC and AVIF cannot be read, but count as pictures so that they are named and not passed over.
SUFFIX = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[gp]m|heic|avif)")
Adapt = Callable[[np.ndarray], np.ndarray] | None  # brings a decoded picture to a given size
MAX_SIDE = 64  # pictures of mixed sizes, and photos, are brought down to this
PHOTO_SIDE = 256


def decode(stream: IO[bytes], where: object, adapt: Adapt) -> np.ndarray:
    """A picture as upright grey bytes."""
    try:
        picture = ImageOps.exif_transpose(Image.open(stream, formats=FORMATS))
        assert picture is not None
        if picture.mode.startswith("I"):  # 16 bits, which Pillow would clip
            wide = np.array(picture)
            grey = (wide >> 8 if wide.max() > 255 else wide).clip(0, 255).astype(np.uint8)
        else:
            grey = flatten_alpha(picture) if picture.has_transparency_data else np.array(picture.convert("L"))
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{where} is not a picture in one of these formats: {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{where} is a damaged or oversized picture: {error}") from error
    return (adapt or shrink_photo)(grey)


def flatten_alpha(picture: Image.Image) -> np.ndarray:
    """Put a cut-out on the ground, black or white, that it stands out from."""
    grey, alpha = picture.convert("RGBA").convert("LA").split()
    shown = np.array(grey)[np.array(alpha) > 0]
    ground = Image.new("L", picture.size, 255 if shown.size and shown.mean() < 128 else 0)
    return np.array(Image.composite(grey, ground, alpha))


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


def read(files: Sequence[File], origin: str, split: str | None, adapt: Adapt) -> Rows:
    pictures, pixels = [], 0
    for file in files:
        with file.open() as stream:
            pictures.append(decode(stream, file, adapt))
        check_pixel_count(origin, pixels := pixels + pictures[-1].size)
    labels = parse_labels([file.path.parent.name for file in files], lambda row: str(files[row]))
    return Rows(origin, stack(pictures, origin), labels, split)
