"""CSV with one image a row, parsed by numpy a block at a time."""

import warnings
from contextlib import suppress

import numpy as np

from ...console import notice
from ...errors import InputError
from ..images import Rows
from .csv_layout import Layout, find_layout, settle_label
from .csv_lines import Line, filled_lines, parsing, read_bytes, split_cells
from .files import File, check_pixel_count
from .values import Pixels, as_number, parse_labels, square_side

BLOCK_PIXELS = 2**19


def read(file: File, split: str | None) -> Rows:
    lines = filled_lines(read_bytes(file))
    if not lines:
        raise InputError(f"{file} holds no images")

    def locate(row: int) -> str:
        return f"{file}, line {body[row][0]}"

    pixels, labels = Pixels(locate), []
    with parsing(file):
        layout = find_layout(lines, file)
        body = lines[layout.skip :]
        if layout.label_is_guessed:
            layout = settle_label(layout, (text for _, text in body))
            notice(f"{file} has no column names: column {(layout.label or 0) + 1} is taken as the label.")
        check_pixel_count(file, len(body) * len(layout.pixels))
        block_lines = 1 + BLOCK_PIXELS // layout.width
        for start in range(0, len(body), block_lines):
            block = body[start : start + block_lines]
            labels += [label_of(line, layout, file) for line in block]
            pixels.add(parse_pixels(block, layout, file))
    side = square_side(len(layout.pixels), file)
    images = pixels.collected().reshape(-1, side, side)
    return Rows(str(file), images, parse_labels(labels, locate), split, doubts=pixels.doubts())


def label_of(line: Line, layout: Layout, file: File) -> str:
    """Check a line's length, and return its label."""
    number, text = line
    if "\0" in text:
        raise InputError(f"{file}, line {number}: binary data, not CSV text")
    if '"' in text or text.count(layout.delimiter) != layout.width - 1:
        cells = split_cells(text, layout.delimiter)
        if len(cells) > layout.width or len(cells) <= max(layout.pixels):
            found = len(cells) - layout.width + len(layout.pixels)
            raise InputError(f"{file}, line {number}: {max(found, 0)} pixels, expected {len(layout.pixels)}")
        cells += [""] * (layout.width - len(cells))
    else:
        cells = text.split(layout.delimiter, (layout.label or 0) + 1)
    return "" if layout.label is None else cells[layout.label].strip()


def parse_pixels(block: list[Line], layout: Layout, file: File) -> np.ndarray:
    texts = [text if layout.delimiter == "," else text.replace(",", ".") for _, text in block]
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeprecationWarning)  # or older numpy would cut a float down to an int
        for kind in (np.int32, np.float32):  # whole numbers parse quicker
            with suppress(ValueError):
                return np.loadtxt(texts, kind, None, layout.delimiter, usecols=layout.pixels, ndmin=2, quotechar='"')
    return np.array([parse_slowly(line, layout, file) for line in block])


def parse_slowly(line: Line, layout: Layout, file: File) -> list[float]:
    """Cell by cell, to take the spellings that numpy does not, or to name the cell that is wrong."""
    cells = split_cells(line[1], layout.delimiter) + [""] * layout.width
    values = []
    for n, column in enumerate(layout.pixels, 1):
        value = as_number(cells[column])
        if value is None:
            raise InputError(f"{file}, line {line[0]}: pixel {n} is {cells[column][:20]!r}, not a number 0-255")
        values.append(value)
    return values
