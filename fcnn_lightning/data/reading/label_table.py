"""A CSV table that gives the labels of the pictures beside it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from ...errors import InputError
from .csv_layout import INDEX, LABEL, lower
from .csv_lines import filled_lines, find_head, parsing, read_bytes, split_cells
from .files import File

NARROW = 30  # a table with fewer columns, beside pictures, is about them and holds no pixels
WHOLE_NUMBER = re.compile(r"(\d{1,18})([.,]0+)?")


class PictureNames:
    """Finds pictures by what a table may call them: with up to two of their folders, or without their ending."""

    def __init__(self, files: Iterable[File]) -> None:
        self.by_name: dict[str, list[File]] = defaultdict(list)
        self.by_number: dict[int, list[File]] = defaultdict(list)  # a spreadsheet turns 007 into 7, pandas into 7.0
        for file in files:
            for name in {file.path.stem, *("/".join(file.path.parts[-n:]) for n in (1, 2, 3))}:
                self.by_name[unicodedata.normalize("NFC", name)].append(file)
            if number := WHOLE_NUMBER.fullmatch(file.path.stem):
                self.by_number[int(number[1])].append(file)

    def called(self, cell: str) -> list[File]:
        parts = PurePosixPath(cell.replace("\\", "/")).parts
        name = unicodedata.normalize("NFC", "/".join(parts[-3:]))  # macOS spells accents in file names otherwise
        if name not in self.by_name and (number := WHOLE_NUMBER.fullmatch(name)):
            return self.by_number.get(int(number[1]), [])
        return self.by_name.get(name, [])

    def count(self, cells: Iterable[str]) -> int:
        """How many different ones of these cells name a picture."""
        return sum(bool(self.called(cell)) for cell in set(cells))


def is_narrow(table: File) -> bool:
    if not table.size:
        return True
    with table.open() as stream, parsing(table):
        lines = filled_lines(stream.read(2**16))
        return not lines or find_head(lines[:-1] or lines).width < NARROW  # the last line may be cut off


def label_rows(table: File, pictures: PictureNames) -> Iterator[tuple[str, str, str]]:
    """Each row's place, picture and label. Nothing, for a table that names no pictures or holds guesses."""
    lines = filled_lines(read_bytes(table)) if table.size else []
    if not lines or "submission" in table.path.name.lower():
        return
    with parsing(table):
        head = find_head(lines)
        lines = lines[head.titles :]
        rows = [split_cells(line, head.delimiter) for _, line in lines]
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]

    start = rows_before_data(rows, pictures)
    header = lower(rows[start - 1]) if start else [""] * width
    lines, rows = lines[start:], rows[start:]
    filled = [n for n in range(width) if any(row[n] for row in rows)]
    labels = [n for n in range(width) if LABEL.fullmatch(header[n])]
    hits = {n: pictures.count(row[n] for row in rows) for n in filled if n not in labels}
    key = max(hits, key=lambda n: (hits[n], bool(header[n])), default=0)
    if not hits.get(key) or "probability" in header:
        return
    if "label" in header:
        labels = [n for n in labels if header[n] == "label"]
    elif not labels:
        labels = [n for n in filled if n != key and not (start and INDEX.fullmatch(header[n]))]
    if len(labels) > 1:
        raise InputError(f"{table} names pictures, but has several other columns. Call only the one to use `label`.")
    if labels and labels[0] in filled:
        for (number, _), row in zip(lines, rows):
            yield f"{table}, line {number}", row[key], row[labels[0]]


def rows_before_data(rows: list[list[str]], pictures: PictureNames) -> int:
    """The last of them is the header. In so narrow a table, a title may have as many cells as the rows below."""
    first_picture = next((n for n, row in enumerate(rows) if pictures.count(row)), 0)
    headers = [n for n, row in enumerate(rows[:first_picture]) if any(map(LABEL.fullmatch, lower(row)))]
    return headers[-1] + 1 if headers else min(first_picture, 1)
