"""The cure for a slow DataLoader of the user's own: read it once, and keep it on the device."""

import os
import random
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from ..errors import InputError
from ..hardware import free_memory

BLOCK = 256
READ_TWICE = 2000  # about this many items, to find randomness that has a generator of its own
RANDOM = (
    "gives other values each time, as random augmentation does, and reading it once would freeze that. Keep the fixed "
    "transforms in the data set, and apply the random ones to each batch in the loop"
)


class ResidentLoader:
    """Asks the loader's own sampler for each epoch's batches, and cuts them from tensors."""

    num_workers = 0

    def __init__(self, loader: Any, columns: list[torch.Tensor], structure: Any) -> None:
        self.columns, self.structure, self.generator = columns, structure, loader.generator
        self.dataset, self.batch_size, self.drop_last = loader.dataset, loader.batch_size, loader.drop_last
        self.sampler, self.batch_sampler = loader.sampler, loader.batch_sampler

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        is_shared = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if is_shared and not isinstance(self.sampler, DistributedSampler):
            raise InputError("resident: every rank would get the same batches. Give the loader a DistributedSampler.")
        # A DataLoader draws its workers' seed here. Doing so too gives the same order for the same seed.
        torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        batches = [np.asarray(batch, dtype=np.int64) for batch in self.batch_sampler]
        rows = torch.from_numpy(np.concatenate([np.empty(0, np.int64), *batches])).to(self.columns[0].device)
        yield from map(self.cut, rows.split([len(batch) for batch in batches]))

    def cut(self, rows: torch.Tensor) -> Any:
        return tree_unflatten([column.index_select(0, rows) for column in self.columns], self.structure)


def resident(loader: Any, device: str | torch.device | None = None) -> ResidentLoader:
    """A loader that yields the same batches from the device: by default the GPU, if there is one.

    The sampler is kept. What reading once would change, such as random augmentation, raises InputError.
    """
    if isinstance(loader, ResidentLoader):
        return loader
    if not device and torch.cuda.is_available():  # under DDP, this may run before the rank has chosen its card
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', torch.cuda.current_device())) % torch.cuda.device_count()}"
    device = torch.device(device or "cpu")
    try:
        check_fit(loader, device)
        return ResidentLoader(loader, *read_once(loader, len(loader.dataset), device))
    except InputError as error:
        raise InputError(f"resident: {error}.") from None


def check_fit(loader: Any, device: torch.device) -> None:
    if not isinstance(loader, DataLoader):
        raise InputError(f"expected a DataLoader, not a {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset) or not isinstance(loader.dataset, Sized) or not len(loader.dataset):
        raise InputError("the data set must be read by index and have a length of at least 1")
    if any("__iter__" in vars(kind) for kind in type(loader).__mro__[: type(loader).__mro__.index(DataLoader)]):
        raise InputError(f"{type(loader).__name__} has an __iter__ of its own, which would be lost. Wrap the result")
    if hasattr(loader.dataset, "set_epoch"):
        raise InputError(f"by its set_epoch, the data set {RANDOM}")
    if loader.batch_sampler is None:
        raise InputError("with batch_size=None the data set makes its own batches, which cannot be cut anew")
    needed = len(loader.dataset) * sum(column.nbytes for column in read(loader, [0])[0])
    if needed > (free := free_memory(device)) / 2:
        raise InputError(
            f"the set takes {needed / 1e9:.1f} GB, more than half of the {free / 1e9:.1f} GB free on {device}"
        )


def read(loader: DataLoader, rows: Any) -> tuple[list[torch.Tensor], Any]:
    before = random_state()
    try:
        fetch = getattr(loader.dataset, "__getitems__", None)  # which a DataLoader prefers
        items = fetch(list(rows)) if fetch else [loader.dataset[row] for row in rows]
    except KeyError as error:
        raise InputError(f"the data set must be read by the numbers from 0 up, but has no item {error}") from error
    if random_state() != before:
        raise InputError(f"the data set {RANDOM}")
    try:
        columns, structure = tree_flatten(loader.collate_fn(items))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"the items cannot be put in one batch ({error})") from error
    if random_state() != before:
        raise InputError(f"the collate function {RANDOM}")
    for column in columns:
        if not isinstance(column, torch.Tensor) or column.shape[:1] != (len(rows),):
            found = (
                f"a tensor of shape {tuple(column.shape)}" if torch.is_tensor(column) else f"a {type(column).__name__}"
            )
            raise InputError(f"a batch holds {found}, and only tensors with a row for each item can be kept")
    return columns, structure


def read_once(loader: DataLoader, count: int, device: torch.device) -> tuple[list[torch.Tensor], Any]:
    """The first `count` items. Some are read again in other company, in which they must come out the same."""
    first, structure = read(loader, [0])
    columns = [column.new_empty((count, *column.shape[1:]), device=device) for column in first]
    stride = max(2, count // READ_TWICE)
    for start in range(0, count, BLOCK):
        rows = range(start, min(start + BLOCK, count))
        block, again = read(loader, rows)[0], read(loader, rows[::-stride])[0]
        for column, part, check in zip(columns, block, again):
            same_kind = (
                (part.shape[1:], part.dtype) == (column.shape[1:], column.dtype) == (check.shape[1:], check.dtype)
            )
            if not (same_kind and torch.allclose(part.flip(0)[::stride], check, 0, 0, equal_nan=True)):
                if loader.collate_fn is default_collate:
                    raise InputError(f"the data set {RANDOM}" if same_kind else "the items differ in shape or type")
                raise InputError("what the collate function makes of an item depends on its batch, or on chance")
            column[rows.start : rows.stop] = part
    return columns, structure


def random_state() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(keys).tobytes(), rest
