"""Writing files so that a crash or a full disk never leaves half of one, and reading them as text."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from .errors import InputError, RunFailed

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the file."""
    try:
        yield
    except (IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another path.") from error
    except OSError as error:
        advice = "What was saved before is kept. Free some space or choose a writable folder, then run again."
        raise RunFailed(f"cannot write {path}: {error.strerror or error}. {advice}") from error


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    # A sibling, because a rename is atomic only within one file system, and Drive is not the one of /tmp.
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}"
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "wb") as file:
                file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def as_text(content: bytes) -> str:
    """By its byte order mark, or else as UTF-8, or else as Windows writes it."""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
