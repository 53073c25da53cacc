"""Running a user's script as `python script.py` would, also if it was exported from a notebook."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from ..console import notice
from .lines import runs_users_code

EXPORTED = re.compile(r"(?m)^([ \t]*)(get_ipython\(\)\.(?:run_line_magic|system|magic)\(.*\))$")
HIDDEN = "pass  # only for a notebook: "


def plain_python(text: str) -> str:
    """Lines that only a notebook understands become `pass`. One that starts with % may also be sound Python."""
    lines = EXPORTED.sub(rf"\1{HIDDEN}\2", text).split("\n")
    while True:
        try:
            compile("\n".join(lines), "script", "exec", dont_inherit=True)
        except SyntaxError as error:
            n = min(error.lineno or 1, len(lines)) - 1
            if match := re.match(r"(\s*)([!%].*)", lines[n]):
                lines[n] = match[1] + HIDDEN + match[2]
                continue
        return "\n".join(lines)


@contextmanager
def as_main(path: Path, arguments: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Gives a function that runs the script.

    The script stays `__main__` after it has ended, since that is where a spawned loader worker looks for its classes.
    """
    folder, module = os.getcwd(), ModuleType("__main__")
    module.__file__ = file = str(path.absolute())

    def run() -> None:
        text = plain_python(decode_source(Path(file).read_bytes()))
        if HIDDEN in text:
            notice(
                f"Passing over {text.count(HIDDEN)} line(s) with ! or % commands, which only a notebook understands."
            )
        threads = set(threading.enumerate())
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        for thread in set(threading.enumerate()) - threads:  # Python would wait for these before it exits
            while not thread.daemon and runs_users_code(thread):
                thread.join(0.1)

    ours, sys.modules["__main__"] = sys.modules["__main__"], module
    try:
        with (
            patch.object(sys, "argv", [str(path), *arguments]),
            patch.object(sys, "path", [os.path.dirname(file), *sys.path]),
        ):
            yield run
    finally:
        sys.modules["__main__"] = ours
        os.chdir(folder)
