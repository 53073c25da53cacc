"""Working out, from the first lines of a CSV file, its delimiter and what its columns mean."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ...errors import InputError
from .csv_lines import HEAD_LINES, Line, find_head
from .values import as_number, is_square, square_side

LABEL = re.compile(r"labels?|class(es)?|target|category|y")
INDEX = re.compile(r"|unnamed: ?\d+|id|index|row")
PIXEL = re.compile(r"(?:pixel|px|p)[ _-]?(\d+)")
SPACED_PIXELS = re.compile(r"( +\d[\d.]*){16}")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    skip: int  # lines of title and header
    width: int
    label: int | None
    pixels: list[int]  # column numbers, in the order of the image
    label_is_guessed: bool = False  # it may be the last column instead


def find_layout(lines: Sequence[Line], file: object) -> Layout:
    lines = lines[:HEAD_LINES]
    for number, line in lines:
        if SPACED_PIXELS.search(line[:2000]):
            advice = "Give each pixel a column of its own, and keep only the label's column besides."
            raise InputError(f"{file}, line {number}: the pixels are separated by spaces, in one cell. {advice}")
    head = find_head(lines)
    first, *body = head.rows
    where = f"{file}, line {lines[head.titles][0]}"

    is_mostly_words = sum(as_number(cell) is None for cell in first) > len(first) / 2
    if is_mostly_words or any(map(LABEL.fullmatch, lower(first))):
        label, pixels = named_columns(lower(first), body, where)
        is_guessed = label is not None and first[label].isdecimal()
        return Layout(head.delimiter, head.titles + 1, len(first), label, pixels, is_guessed)
    numbered = [cell for cell in first if cell]
    is_header = len(numbered) > 8 and numbered == [str(n) for n in range(len(numbered))]  # pandas' 0,1,2,...
    label, pixels = unnamed_columns(range(head.width), body if is_header else head.rows, where)
    return Layout(head.delimiter, head.titles + is_header, head.width, label, pixels, label is not None)


def lower(cells: list[str]) -> list[str]:
    return [cell.casefold() for cell in cells]


def named_columns(names: list[str], rows: list[list[str]], where: str) -> tuple[int | None, list[int]]:
    labels = [n for n, name in enumerate(names) if LABEL.fullmatch(name)]
    if len({names[n] for n in labels}) < len(labels):
        raise InputError(f"{where}: there are two label columns")
    label = names.index("label") if "label" in names else next(iter(labels), None)
    others = [n for n, name in enumerate(names) if n not in labels and not INDEX.fullmatch(name)]
    numbered = sorted((int(match[1]), n) for n in others if (match := PIXEL.fullmatch(names[n])))
    if any(a[0] == b[0] for a, b in pairwise(numbered)):
        raise InputError(f"{where}: two pixel columns have the same name")
    if not numbered and label is None:
        return unnamed_columns(others, rows, where)
    pixels = [n for _, n in numbered] or others
    square_side(len(pixels), where)
    rest = set(others) - set(pixels)
    if label is None and len(rest) == 1:
        label = rest.pop()
    return label, pixels


def unnamed_columns(columns: Sequence[int], rows: list[list[str]], where: str) -> tuple[int | None, list[int]]:
    """A square number of pixels, with a label before them, and perhaps an index before all."""
    columns = list(columns)
    rows = [row for row in rows if len(row) > max(columns, default=0)]

    if is_square(len(columns)):
        return None, columns
    if is_square(len(columns) - 2):
        distinct = len({row[columns[0]] for row in rows})
        if distinct in (len(rows), 1):  # an index, or an empty column
            columns = columns[1:]
    square_side(len(columns) - 1, where)
    return columns[0], columns[1:]


def settle_label(layout: Layout, lines: Iterable[str]) -> Layout:
    """Choose between the first and the last column, over all rows, since a file may be sorted by class.

    The other one is a corner pixel: nearly always one shade, or else with far more values than there are classes.
    """
    assert layout.label is not None
    first, last = Counter[str](), Counter[str]()
    for line in lines:
        up_to_label = line.split(layout.delimiter, layout.label + 1)[: layout.label + 1]
        _, _, last_cell = line.rstrip(f"{layout.delimiter} \n").rpartition(layout.delimiter)
        first[up_to_label[-1].strip()] += 1
        last[last_cell.strip()] += 1

    def is_plain(values: Counter[str]) -> bool:
        return max(values.values(), default=0) > 0.9 * values.total()

    def is_numeric(values: Counter[str]) -> bool:
        return all(as_number(value.strip('"')) is not None for value in values)

    if is_numeric(first) and not is_plain(last) and (is_plain(first) or len(first) > 3 * len(last)):
        return replace(layout, label=layout.pixels[-1], pixels=[layout.label, *layout.pixels[:-1]])
    return layout
