"""Writing files so that a crash or a full disk never leaves half of one, and reading them as text."""

import errno
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from .errors import InputError, RunFailed

PARTIAL = ".partial"
BAD_PATH = (errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.EINVAL)  # the last: `?` on Windows
MAX_WINDOWS_PATH = 260  # characters; by default a longer path is "not found" there
RETRY_SECONDS = (0.01, 0.1, 0.4, 1.5)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names the file."""
    try:
        yield
    except OSError as error:
        problem = f"cannot write {path}: {error.strerror or error}."
        if error.errno in BAD_PATH:
            raise InputError(f"{problem} Choose another path.") from error
        if isinstance(error, FileNotFoundError) and len(os.path.abspath(error.filename or path)) >= MAX_WINDOWS_PATH:
            raise InputError(f"{problem} The path may be too long for this system. Choose a shorter one.") from error
        if isinstance(error, PermissionError):
            cure = "Close any program that has the file open, or choose a writable folder"
        else:
            cure = "Free some space or choose a writable folder"
        raise RunFailed(f"{problem} What was saved before is kept. {cure}, then run again.") from error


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
            replace_patiently(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_patiently(source: Path, target: Path) -> None:
    """Windows replaces no file that is open, and a virus scanner or a reader often has it open for a moment."""
    for seconds in RETRY_SECONDS:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(seconds)
    os.replace(source, target)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def as_text(content: bytes) -> str:
    """By its byte order mark, or else as UTF-8, or else as Windows writes it."""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
