"""Getting a public data set: from the cache, from Debian's package, or by download."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...console import notice
from ...errors import InputError, RunFailed
from ...storage import write_atomically
from ..images import Rows
from . import idx
from .catalog import FILES, PublicSet, content_checksum
from .download import download
from .files import File

SYSTEM_FOLDER = Path("/usr/share/datasets")


class OtherData(InputError):
    """A sound IDX file, but not the one expected: MNIST, KMNIST and FashionMNIST share their file names."""


def default_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fcnn_lightning"


def read_checked(path: Path, wanted: PublicSet, name: str) -> np.ndarray:
    array = idx.read_array(File(path), 3 if "images" in name else 1)
    checksum = content_checksum(array) if wanted.of_content else hashlib.md5(path.read_bytes()).hexdigest()
    if checksum != wanted.checksums[FILES.index(name)]:
        raise OtherData(f"{path.name} has the wrong checksum for {wanted.name}")
    return array


def places(wanted: PublicSet, root: Path, names: Sequence[str] = FILES) -> Iterator[Path]:
    """Where a set's files are looked for, in order."""
    ours = root / wanted.folder
    for folder in (ours / "raw", ours / "verified", root / wanted.name, root, SYSTEM_FOLDER / wanted.name):
        for name in names:
            if wanted.of_content:  # other checksums are of the gzipped file
                yield folder / name
            yield folder / f"{name}.gz"


def obtain(name: str, wanted: PublicSet, root: Path, mirrors: list[str] | None) -> tuple[np.ndarray, Path]:
    """One file's content, and the folder that it is in."""
    ours = [root / wanted.folder / "raw", root / wanted.folder / "verified"]  # the second, if other data has the first
    for path in filter(os.path.isfile, places(wanted, root, [name])):
        try:
            return read_checked(path, wanted, name), path.parent
        except OtherData:
            notice(f"{path} is not {wanted.name}; it is left as it is.")
            ours = [other for other in ours if other != path.parent]
        except InputError as error:
            notice(f"Skipping a broken file: {error}")
    if mirrors is None:
        raise InputError(f"{name}.gz is not in {root}, and data.download is false")
    if not ours:
        raise InputError(f"other data fills {root / wanted.folder}; choose another data.root")

    def accept(content: bytes) -> np.ndarray:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"{name}.gz")
            path.write_bytes(content)
            array = read_checked(path, wanted, name)
        try:
            write_atomically(ours[0] / f"{name}.gz", content)  # so two first starts at once need no lock
        except (RunFailed, InputError) as error:
            notice(f"The download is used but not cached: {error}")
        return array

    return download(f"{name}.gz", mirrors, accept), ours[0]


def read_public(wanted: PublicSet, root: Path, may_download: bool, mirrors: Sequence[str] | None) -> list[Rows]:
    order = list(wanted.mirrors if mirrors is None else mirrors) if may_download else None
    parts = []
    for split, names in (("train", FILES[:2]), ("test", FILES[2:])):
        (images, folder), (labels, _) = (obtain(name, wanted, root, order) for name in names)
        parts.append(Rows(str(folder), images, labels.astype(np.int64), split))
    return parts
