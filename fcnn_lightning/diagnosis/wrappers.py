"""What torch has no hook for is wrapped for as long as the script runs: the DataLoader, and saving."""

import builtins
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from .lines import calling_line
from .observer import Observer


class TimedBatches:
    def __init__(self, batches: Any, loader: DataLoader, seen: Observer) -> None:
        self.batches, self.loader, self.seen = batches, loader, seen

    def __iter__(self) -> "TimedBatches":
        return self

    def __len__(self) -> int:
        return len(self.batches)

    def __next__(self) -> Any:
        if not self.seen.is_script():
            return next(self.batches)
        self.seen.before_batch(self.loader)
        with self.seen.timeline.phase("data"):
            return next(self.batches)


@contextmanager
def timing_loaders(seen: Observer) -> Iterator[None]:
    make, iterate = DataLoader.__init__, DataLoader.__iter__

    @wraps(make)
    def noted_init(loader: DataLoader, *args: Any, **kwargs: Any) -> None:
        make(loader, *args, **kwargs)
        seen.loader_lines[loader] = calling_line()

    def timed_iter(loader: DataLoader) -> Any:
        if not seen.is_script():
            return iterate(loader)
        seen.loader_lines.setdefault(loader, calling_line())
        with seen.timeline.phase("data"):
            return TimedBatches(iterate(loader), loader, seen)

    with patch.object(DataLoader, "__init__", noted_init), patch.object(DataLoader, "__iter__", timed_iter):
        yield


@contextmanager
def guarding_files(seen: Observer) -> Iterator[None]:
    """Once training has begun, a half-trained model must not replace the user's real one."""
    save, open_file = torch.save, io.open

    def guarded_save(*args: Any, **kwargs: Any) -> None:
        if seen.training_since:
            seen.stop("was stopped at its first torch.save, which was not carried out")
        save(*args, **kwargs)

    def guarded_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_replacing = "w" in mode and "b" in mode and not isinstance(file, int) and os.path.isfile(file)
        if is_replacing and seen.training_since and seen.is_script() and os.path.getsize(file):
            seen.stop(f"was stopped before it could overwrite {file}")
        return open_file(file, mode, *args, **kwargs)

    with (
        patch.object(torch, "save", guarded_save),
        patch.object(builtins, "open", guarded_open),
        patch.object(io, "open", guarded_open),
    ):
        yield
