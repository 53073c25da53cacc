"""Files on disk, in a zip or gzipped, behind one interface; and the size limits of every reader."""

import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ...errors import InputError

MAX_PIXELS = 2 * 2**30  # 2.7 million images of 28x28
MAX_FILE_BYTES = 8 * 2**30
MAX_DEPTH = 4


@dataclass(frozen=True)
class File:
    path: Path  # for a member of a zip: the zip's path, then the member's
    member: tuple[zipfile.ZipFile, zipfile.ZipInfo] | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        return self.member[1].file_size if self.member else self.path.stat().st_size

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, decompressed. A failure while it is read becomes an error that names the file."""
        try:
            if self.size > MAX_FILE_BYTES:
                raise InputError(f"{self} has {self.size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
            with ExitStack() as stack:
                stream: Any = self.member[0].open(self.member[1]) if self.member else self.path.open("rb")
                head = stack.enter_context(stream).peek(64)[:64]
                if not head:
                    raise InputError(f"{self} is empty. Fetch it again.")
                if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
                    raise InputError(f"{self} is a web page, not data: its download failed. Fetch it again.")
                if head.startswith(b"\x1f\x8b"):
                    stream = stack.enter_context(gzip.open(stream))
                yield stream
        except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
            raise InputError(f"{self} is cut off or damaged ({error}). Fetch it again.") from error
        except (OSError, RuntimeError, UnicodeError) as error:  # zipfile raises RuntimeError for a password
            raise InputError(f"{self} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def check_pixel_count(where: object, count: int) -> None:
    if count > MAX_PIXELS:
        raise InputError(f"{where}: {count:,} pixels or more; the limit is {MAX_PIXELS:,}")


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", text))]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_files(path: Path, depth: int = MAX_DEPTH) -> Iterator[File]:
    """The files at or under a path, in natural order, with those inside zips."""
    try:
        if path.is_dir():
            for name in sorted(os.listdir(path), key=natural_order) if depth else []:
                if not is_hidden(name):
                    yield from list_files(path / name, depth - 1)
        elif path.suffix.lower() == ".zip":
            archive = zipfile.ZipFile(path)
            for info in sorted(archive.infolist(), key=lambda info: natural_order(info.filename)):
                if not info.is_dir() and not any(map(is_hidden, Path(info.filename).parts)):
                    yield File(path / info.filename.lstrip("/"), (archive, info))
        else:
            yield File(path)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is cut off or not a zip file. Fetch it again.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
