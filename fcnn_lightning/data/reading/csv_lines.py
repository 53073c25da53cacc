"""From a CSV file to its lines and cells, whether it holds pixels or the labels of pictures."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median_high

from ...errors import InputError
from ...storage import as_text
from .files import MAX_FILE_BYTES, File
from .values import as_number

MAX_LINE = 2**24
HEAD_LINES = 100
QUOTED = re.compile(r'"[^"]*"')
OPENS_A_CELL = re.compile(r'(^|[,;\t|]) *"[^"]*$')
CLOSES_A_CELL = re.compile(r'[^"]*" *([,;\t|]|$)')
Line = tuple[int, str]  # its number in the file, and its text


@dataclass(frozen=True)
class Head:
    """The start of a table."""

    delimiter: str
    width: int  # of a usual row
    titles: int  # the lines above the table
    rows: list[list[str]]  # from the header on, if there is one


@contextmanager
def parsing(file: File) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise InputError(f"{file} is not a CSV table: {error}") from error


def read_bytes(file: File) -> bytes:
    """A block at a time, so that what is not a table is refused before it is unpacked whole."""
    content = io.BytesIO()
    with file.open() as stream:
        while block := stream.read(MAX_LINE):
            if not content.tell() and "\0" in as_text(block[:1024]):
                raise InputError(f"{file}, line 1: binary data, not CSV text")
            content.write(block)
            if content.tell() > MAX_FILE_BYTES or (len(block) == MAX_LINE and not re.search(b"[\r\n]", block)):
                raise InputError(f"{file} is past the limit of {MAX_LINE:,} bytes a line, {MAX_FILE_BYTES:,} in all")
    return content.getvalue()


def filled_lines(content: bytes) -> list[Line]:
    """Those that are not blank."""
    lines = as_text(content).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [(number, line) for number, line in whole_rows(lines) if line.lstrip(' \t,;|"\xa0\x1a')]


def whole_rows(lines: list[str]) -> Iterator[Line]:
    """A line break inside a quoted cell becomes a space. The row keeps the number of its first line."""
    start = 0
    while start < len(lines):
        end = start
        is_open = opens_a_cell(lines[start])
        while is_open and (closing := closing_line(lines, end + 1)):
            end = closing
            _, _, rest = without_escaped_quotes(lines[end]).partition('"')
            is_open = opens_a_cell(rest)
        yield start + 1, " ".join(lines[start : end + 1])
        start = end + 1


def opens_a_cell(text: str) -> bool:
    """Whether it ends inside a quoted cell."""
    return text.count('"') % 2 == 1 and bool(OPENS_A_CELL.search(without_escaped_quotes(text)))


def closing_line(lines: list[str], first: int) -> int | None:
    """Where an open cell ends. None if its quote was a stray one, which must not swallow the rows below."""
    for index in range(first, len(lines)):
        if '"' in (line := without_escaped_quotes(lines[index])):
            return index if CLOSES_A_CELL.match(line) else None
    return None


def without_escaped_quotes(text: str) -> str:
    return text.replace('""', "")


def split_cells(line: str, delimiter: str) -> list[str]:
    """A line's cells, without the empty ones that spreadsheets add at the end."""
    reader = csv.reader([line.strip("\r\n")], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_delimiter(lines: Sequence[Line]) -> str:
    unquoted = [QUOTED.sub("", line) for _, line in lines]
    counts = {mark: sum(line.count(mark) for line in unquoted) for mark in ";\t|,"}
    # Commas come last: beside semicolons they are decimal commas.
    return next(mark for mark, count in counts.items() if 2 * count >= max(counts.values()))


def find_head(lines: Sequence[Line]) -> Head:
    """Titles are the first lines that have at most half as many cells as the rows below."""
    delimiter = find_delimiter(lines[:HEAD_LINES])
    rows = [split_cells(line, delimiter) for _, line in lines[:HEAD_LINES]]
    width = median_high(len(row) for row in rows[len(rows) // 2 :])
    titles = next(n for n, row in enumerate(rows) if 2 * len(row) > width or len(row) == width or is_numbers(row))
    return Head(delimiter, width, titles, rows[titles:])


def is_numbers(cells: list[str]) -> bool:
    return len(cells) > 2 and all(as_number(cell) is not None for cell in cells)
