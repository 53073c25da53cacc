"""CSV with one image a row, parsed by numpy a block at a time."""

import codecs
import csv
import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

import numpy as np

from ...console import notice
from ...errors import InputError
from ..images import Rows
from .csv_layout import Layout, find_layout, settle_label, split_cells
from .files import MAX_FILE_BYTES, File, check_pixel_count
from .values import Pixels, as_number, parse_labels, square_side

MAX_LINE = 2**24
BLOCK_PIXELS = 2**19
Line = tuple[int, str]


def read(file: File, split: str | None) -> Rows:
    labels: list[str] = []
    numbers: list[int] = []

    def locate(row: int) -> str:
        return f"{file}, line {numbers[row]}"

    pixels = Pixels(locate)
    try:
        with file.open() as stream:
            lines = filled_lines(stream, file)
            head = list(islice(lines, 100))
            if not head:
                raise InputError(f"{file} holds no images")
            layout = find_layout(head, file)
            if layout.label_is_guessed:
                with file.open() as again:
                    layout = settle_label(
                        layout, (text for _, text in islice(filled_lines(again, file), layout.skip, None))
                    )
                notice(f"{file} has no column names: column {(layout.label or 0) + 1} is taken as the label.")
            body = chain(head[layout.skip :], lines)
            while block := list(islice(body, 1 + BLOCK_PIXELS // layout.width)):
                numbers += [number for number, _ in block]
                check_pixel_count(file, len(numbers) * len(layout.pixels))
                labels += [label_of(line, layout, file) for line in block]
                pixels.add(parse_pixels(block, layout, file))
    except csv.Error as error:
        raise InputError(f"{file} is not a CSV table: {error}") from error
    side = square_side(len(layout.pixels), file)
    return Rows(str(file), pixels.collected().reshape(-1, side, side), parse_labels(labels, locate), split)


def filled_lines(stream: IO[bytes], file: File) -> Iterator[Line]:
    is_utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    stream.seek(0)
    text = io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")
    total = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
        total += len(line)
        if len(line) == MAX_LINE or total > MAX_FILE_BYTES:
            raise InputError(f"{file}, line {number}: past the limit of {MAX_LINE:,} a line, {MAX_FILE_BYTES:,} in all")
        if "\0" in line:
            raise InputError(f"{file}, line {number}: binary data, not CSV text")
        if line.lstrip(' \t\n,;|"\xa0\x1a'):
            yield number, line


def label_of(line: Line, layout: Layout, file: File) -> str:
    """Check a line's length, and return its label."""
    number, text = line
    if '"' in text or text.count(layout.delimiter) != layout.width - 1:
        cells = split_cells(text, layout.delimiter)
        if len(cells) > layout.width or len(cells) <= max(layout.pixels):
            found = len(cells) - layout.width + len(layout.pixels)
            raise InputError(f"{file}, line {number}: {max(found, 0)} pixels, expected {len(layout.pixels)}")
        cells += [""] * (layout.width - len(cells))
    else:
        cells = text.split(layout.delimiter, (layout.label or 0) + 1)
    label = "" if layout.label is None else cells[layout.label].strip()
    if not label.isascii():
        raw = label.encode(errors="surrogateescape")
        try:
            return raw.decode()
        except UnicodeDecodeError:  # what Excel on Windows writes
            return raw.decode("cp1252", errors="replace")
    return label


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
        if (value := as_number(cells[column])) is None:
            raise InputError(f"{file}, line {line[0]}: pixel {n} is {cells[column][:20]!r}, not a number 0-255")
        values.append(value)
    return values
