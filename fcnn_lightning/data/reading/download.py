"""Fetching one file from the first mirror that delivers it whole."""

import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from typing import TypeVar

from tqdm import tqdm

from ...console import is_watched, notice
from ...errors import InputError

STALL_SECONDS = 15.0
TOTAL_SECONDS = 600.0
MAX_BYTES = 2**27
T = TypeVar("T")


def fetch(url: str) -> bytes:
    deadline = time.monotonic() + TOTAL_SECONDS
    content = bytearray()
    with urllib.request.urlopen(url, timeout=STALL_SECONDS) as response:
        size = int(response.headers.get("Content-Length", 0))
        with tqdm(total=size or None, unit="B", unit_scale=True, leave=False, disable=not is_watched()) as bar:
            while block := response.read1(2**16):
                content += block
                bar.update(len(block))
                if len(content) > MAX_BYTES or time.monotonic() > deadline:
                    raise OSError("too large or too slow")
    if len(content) < size:
        raise OSError(f"cut off after {len(content):,} of {size:,} bytes")
    return bytes(content)


def download(name: str, mirrors: list[str], accept: Callable[[bytes], T]) -> T:
    """Return what `accept` makes of the file; it raises InputError for wrong content.

    A mirror that fails goes to the end of `mirrors`, so that the next file does not wait for it again.
    """
    failures = []
    for mirror in list(mirrors):
        url = f"{mirror.rstrip('/')}/{name}"
        notice(f"Downloading {url}")
        try:
            return accept(fetch(url))
        except (OSError, HTTPException, ValueError) as error:
            failures.append(f"{url}: {error}")
            mirrors.append(mirrors.pop(mirrors.index(mirror)))
    raise InputError(f"{name} could not be downloaded ({'; '.join(failures) or 'no mirrors'})")
