"""From the value of `data.source` to a data set in memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..console import notice
from ..errors import InputError
from . import catalog
from .assemble import assemble
from .cache import default_root, read_public
from .detect import read_path
from .images import FASHION_CLASSES, ImageSet

NAMED_SOURCES = (*catalog.NAMES, "sample")
SAMPLE = Path(__file__).parent / "sample" / "sample.npz"
SAMPLE_WARNING = (
    "WARNING: this run uses the bundled 4,000-image SAMPLE, not FashionMNIST, so its accuracy is far lower.\n"
    "For the full set: allow the download, or `apt-get install dataset-fashion-mnist`, or pass --data.source PATH."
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
