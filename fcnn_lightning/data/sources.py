"""From the value of `data.source` to a data set in memory."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..console import hushed, notice
from ..errors import InputError
from .images import FASHION_CLASSES, ImageSet
from .reading import catalog
from .reading.assemble import assemble
from .reading.cache import default_root, places, read_public
from .reading.detect import neighbourhood, read_path
from .reading.memory import read_splits
from .reading.pictures import decode_all

NAMED_SOURCES = (*catalog.NAMES, "sample")
IN_MEMORY = "<memory>"  # as data.source
SAMPLE = Path(__file__).parent / "sample" / "sample.npz"
TICK = 0.02  # seconds; file times are no finer than the kernel's clock
SAMPLE_WARNING = (
    "WARNING: this run uses the bundled 4,000-image SAMPLE, not FashionMNIST, so its accuracy is far lower.\n"
    "For the full set: allow the download, or `apt-get install dataset-fashion-mnist`, or set data.source to its path."
)


def load_source(
    source: str,
    root: str | None = None,
    download: bool = True,
    mirrors: Sequence[str] | None = None,
    fallback: bool = True,
) -> ImageSet:
    """With `fallback`, the sample stands in for a FashionMNIST that cannot be had."""
    if source == "sample":
        sample = assemble("sample", read_path(SAMPLE, other_splits=True), FASHION_CLASSES)
        return replace(sample, origin="the sample bundled with the package")
    if source == IN_MEMORY:
        raise InputError("this run's data came from memory. Pass it again: train(..., data=...)")
    if source not in catalog.NAMES:
        path = Path(source).expanduser().absolute()
        if not path.exists():
            raise InputError(
                f"data.source {source!r} is neither a path that exists nor one of {', '.join(NAMED_SOURCES)}"
            )
        # Named by its full path, so that a folder that is merely called fashion-mnist is not taken for it.
        return assemble(str(path), read_path(path, other_splits=True))
    wanted = catalog.public_set(source)
    try:
        parts = read_public(wanted, Path(root).expanduser() if root else default_root(), download, mirrors)
    except InputError as error:
        if source != "fashion-mnist" or not fallback:
            raise
        notice(f"FashionMNIST cannot be had: {error}\n{SAMPLE_WARNING}")
        return load_source("sample")
    origin = " and ".join(dict.fromkeys(part.origin for part in parts))
    return replace(assemble(source, parts, wanted.class_names), origin=f"IDX files in {origin}")


def from_memory(data: Any) -> ImageSet:
    parts = decode_all(read_splits(data), None, {})
    return replace(assemble("the data in memory", parts), origin="none: the data was passed in")


_last: dict[tuple[object, ...], tuple[ImageSet, list[str]]] = {}


def remembered_source(
    source: str, root: str | None, download: bool, mirrors: Sequence[str] | None, fallback: bool = True
) -> ImageSet:
    """Like `load_source`, but the last set is kept for as long as none of its files changes."""
    if source in catalog.NAMES:
        files = list(places(catalog.public_set(source), Path(root).expanduser() if root else default_root()))
    else:
        files = neighbourhood(SAMPLE if source == "sample" else Path(source).expanduser().absolute())
    found = {file: file.stat() for file in files if file.exists()}
    stamps = [
        (str(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in found.items()
    ]
    key = (source, *stamps)
    if key in _last:
        images, notices = _last[key]
    else:
        _last.clear()
        # On Windows, ctime is when a file was made and not when it was changed.
        last_change = max((max(stat.st_mtime, stat.st_ctime) for stat in found.values()), default=0)
        if time.time() - last_change < TICK:
            time.sleep(TICK)  # or a second write could get the time stamp of the first
        listener: Any = nullcontext([]) if source in catalog.NAMES else hushed()  # a download is shown as it goes
        with listener as notices:
            images = load_source(source, root, download, mirrors, fallback)
        if images.name != "sample" or source == "sample":  # in place of a stand-in, the real set is tried again
            _last[key] = images, notices
    for text in notices:
        notice(text)
    return images
