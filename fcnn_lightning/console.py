"""The edge of every command: notices, text tables, and errors turned into exit statuses."""

import atexit
import csv
import gc
import io
import os
import re
import shlex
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
    heard = _heard.get()
    if heard is None:
        print(text, file=sys.stderr, flush=True)
    else:
        heard.append(text)


@contextmanager
def hushed() -> Iterator[list[str]]:
    """Collect notices in place of printing them."""
    heard: list[str] = []
    token = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(token)


def option(flag: str, argument: str) -> str:
    """How to name an option in advice: as a flag under one of our commands, and otherwise as Python."""
    return flag if _in_command.get() else argument


def shell_quoted(path: object) -> str:
    """A path as one word of a command that the user may paste."""
    text = str(path)
    if sys.platform == "win32":  # cmd.exe knows only double quotes, and no path there can hold one
        return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'
    return shlex.quote(text)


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may not fit the encoding: Windows gives a pipe a code page, and file names on Linux can be any bytes.
        sys.stdout.reconfigure(errors="backslashreplace")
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
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
