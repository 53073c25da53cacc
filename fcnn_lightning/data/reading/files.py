"""Files on disk, in archives or gzipped, behind one interface; and the size limits of every reader."""

import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from ...errors import InputError

MAX_PIXELS = 2 * 2**30  # 2.7 million images of 28x28
MAX_FILE_BYTES = 8 * 2**30
MAX_DEPTH = 4
TAR = re.compile(r".*\.(tar(\.(gz|bz2|xz))?|tgz)", re.IGNORECASE)
Member = tuple[Callable[[], IO[bytes]], int]  # of an archive: how to open it, and its size


@dataclass(frozen=True)
class File:
    path: Path  # for a member of an archive: the archive's path, then the member's
    member: Member | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        with reading(self):
            return self.member[1] if self.member else self.path.stat().st_size

    def raw(self) -> Any:
        if self.size > MAX_FILE_BYTES:
            raise InputError(f"{self} has {self.size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
        return self.member[0]() if self.member else self.path.open("rb")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, decompressed. A failure while it is read becomes an error that names the file."""
        with reading(self), ExitStack() as stack:
            stream = stack.enter_context(self.raw())
            head = stream.peek(64)[:64]
            if not head:
                raise InputError(f"{self} is empty. Fetch it again.")
            if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
                raise InputError(f"{self} is a web page, not data: its download failed. Fetch it again.")
            if head.startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            yield stream


@contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError) as error:
        raise InputError(f"{what} is cut off or damaged ({str(error).splitlines()[0]}). Fetch it again.") from error
    except (OSError, RuntimeError) as error:  # zipfile raises RuntimeError for a password
        raise InputError(f"{what} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def check_pixel_count(where: object, count: int) -> None:
    if count > MAX_PIXELS:
        raise InputError(f"{where}: {count:,} pixels or more; the limit is {MAX_PIXELS:,}")


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", text))]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def members(archive: File) -> list[File]:
    """Of a tar, or of a zip, which an .npz is too."""
    with archive.open() as stream:
        found = tar_members(archive, stream) if TAR.fullmatch(archive.path.name) else zip_members(archive)
    names = [name for name in sorted(found, key=natural_order) if not any(map(is_hidden, Path(name).parts))]
    return [File(archive.path / name.lstrip("/"), found[name]) for name in names]


def tar_members(archive: File, stream: IO[bytes]) -> dict[str, Member]:
    """They are all read at once, since a compressed tar has no quick way to one of them."""

    def as_stream(content: bytes) -> IO[bytes]:
        return io.BufferedReader(io.BytesIO(content))

    found: dict[str, Member] = {}
    total = 0
    with tarfile.open(fileobj=stream) as tar:
        for entry in filter(tarfile.TarInfo.isfile, tar):
            total += entry.size
            if total > MAX_FILE_BYTES:
                raise InputError(f"{archive} unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes")
            content = tar.extractfile(entry).read()  # type: ignore[union-attr]
            found[entry.name] = partial(as_stream, content), entry.size
    return found


def zip_members(archive: File) -> dict[str, Member]:
    zipped = zipfile.ZipFile(archive.raw() if archive.member else archive.path)
    found: dict[str, Member] = {}
    for entry in zipped.infolist():
        name = entry.filename.replace("\\", "/")  # Windows PowerShell writes backslashes
        if not name.endswith("/"):
            found[name] = partial(zipped.open, entry), entry.file_size
    return found


def walk(path: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """The files at or under a path, in natural order."""
    if not path.is_dir():
        yield path
    elif depth:
        with reading(path):
            names = sorted(os.listdir(path), key=natural_order)
        yield from (file for name in names if not is_hidden(name) for file in walk(path / name, depth - 1))


def list_files(path: Path, depth: int = MAX_DEPTH) -> Iterator[File]:
    """Likewise, with the files inside zips."""
    for file in map(File, walk(path, depth)):
        yield from members(file) if file.path.suffix.lower() == ".zip" else [file]
