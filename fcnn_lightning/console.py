"""The edge of every command: notices, text tables, and errors turned into exit statuses."""

import atexit
import csv
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import NoReturn

from tabulate import tabulate

from .errors import InputError, RunFailed

_heard: ContextVar[list[str] | None] = ContextVar("heard", default=None)
_in_command = ContextVar("in_command", default=False)


def notice(text: str) -> None:
    if (heard := _heard.get()) is None:
        print(text, file=sys.stderr, flush=True)
    else:
        heard.append(text)


@contextmanager
def hushed() -> Iterator[list[str]]:
    """Collect notices in place of printing them."""
    token = _heard.set(heard := list[str]())
    try:
        yield heard
    finally:
        _heard.reset(token)


def option(flag: str, argument: str) -> str:
    """How to name an option in advice: as a flag under one of our commands, and otherwise as Python."""
    return flag if _in_command.get() else argument


def is_watched() -> bool:
    """Whether a progress bar would be seen: on a terminal or in a notebook."""
    return _heard.get() is None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def text_table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Align the first `left` columns to the left and the others to the right."""
    align = ["left" if n < left else "right" for n in range(len(rows[0]))]
    return tabulate([list(map(str, row)) for row in rows], tablefmt="plain", colalign=align, disable_numparse=True)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Rows that end in a bare newline. The writer is told of CRLF so that it quotes a cell with either character."""
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n").writerows(rows)
    return "".join(line[:-2] + "\n" for line in lines)


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from reading a CSV cell as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def run_command(main: Callable[[], int | None]) -> NoReturn:
    atexit.register(gc.freeze)  # spares the interpreter a slow last collection over all that torch imported
    token = _in_command.set(True)
    try:
        status = main() or 0
        sys.stdout.flush()
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except (InputError, RunFailed) as error:
        notice(f"error: {error}")
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        notice(str(stop) or "Interrupted.")
        status = 128 + getattr(stop, "signum", 2)
    finally:
        _in_command.reset(token)
    sys.exit(status)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)
