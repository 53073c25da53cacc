"""The edge of every command: notices, text tables, and errors turned into exit statuses."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from .errors import InputError, RunFailed


def notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def is_watched() -> bool:
    """Whether a progress bar would be seen: on a terminal or in a notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def text_table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Align the first `left` columns to the left and the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ([c.ljust(w) if n < left else c.rjust(w) for n, (c, w) in enumerate(zip(row, widths))] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from reading a CSV cell as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def run_command(main: Callable[[], int | None]) -> NoReturn:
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
    sys.exit(status)


def counted(number: object, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
