"""FastTrainer's choice for each loader: resident where that is safe and pays, and otherwise as it is."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.strategies import SingleDeviceStrategy

from ..errors import InputError
from .guards import Guards
from .hooks import TRANSFER_HOOKS, own_hooks
from .randomness import keeping_random_state
from .reading import Columns, check_fit, check_loader, fetch, read_columns, tensor_dataset
from .resident import ResidentLoader
from .watching import version_of


def fastest_loader(loader: Any, trainer: Any) -> Any:
    if not is_worth_reading(loader, trainer):
        return loader
    device = trainer.strategy.root_device
    guards = Guards({"dataset": loader.dataset, "collate_fn": loader.collate_fn}, ran=None)
    if guards.opaque:  # such as an open file or an iterator, whose position could not be put back
        return loader
    with keeping_random_state(), torch.inference_mode(False):
        try:
            check_fit(loader, device)
            if tensor_dataset(loader) is None and guards.changed():
                raise InputError("reading an item changes the data set")
            columns: Columns | None = read_columns(loader, device)
        except Exception:  # the loader itself will raise it again, if it is more than a refusal
            columns = None
    if columns is None or guards.changed():
        guards.restore()
        return loader
    return GuardedLoader(loader, columns, guards)


def is_worth_reading(loader: Any, trainer: Any) -> bool:
    try:
        check_loader(loader)
    except InputError:
        return False
    if type(trainer.strategy) is not SingleDeviceStrategy or trainer.predicting:
        return False
    if loader.worker_init_fn or hasattr(loader, "state_dict") or any(own_hooks(trainer, TRANSFER_HOOKS[:2])):
        return False  # these expect real workers, or a batch on the host
    if tensor_dataset(loader):
        return True
    # Reading it once is one pass without workers.
    return expected_passes(loader, trainer) >= max(2, loader.num_workers + 1)


def expected_passes(loader: Any, trainer: Any) -> float:
    """About how many times the data set is going to be read."""
    batches = sized_len(loader)
    if trainer.state.fn != "fit" or trainer.fast_dev_run or not batches:
        return 0
    limit = trainer.limit_train_batches if trainer.training else trainer.limit_val_batches
    used = min(limit, batches) if isinstance(limit, int) else limit * batches
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs - trainer.current_epoch
    if trainer.max_steps >= 0:
        per_epoch = used if trainer.training else trainer.num_training_batches
        left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
        epochs = min(epochs, left / max(1, per_epoch))
    if trainer.reload_dataloaders_every_n_epochs:
        epochs = min(epochs, trainer.reload_dataloaders_every_n_epochs)
    if not trainer.training:
        epochs /= trainer.check_val_every_n_epoch or 1
    return epochs * min(1.0, used * (loader.batch_size or math.inf) / len(loader.dataset))


class GuardedLoader(ResidentLoader):
    """Resident for as long as nobody changes the data set, as a callback that raises the noise each epoch would."""

    def __init__(self, loader: Any, columns: Columns, guards: Guards) -> None:
        super().__init__(loader, columns)
        self.guards, self.versions = guards, list(map(version_of, guards.tensors))
        self.is_outdated = False

    def __getattr__(self, name: str) -> Any:
        """This stands in for the user's loader as `trainer.train_dataloader`."""
        if name == "loader":  # not set yet, as during a copy
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        if not (self.loader.persistent_workers and self.has_started):  # whose copy of the data set never changes
            self.check(quickly=False)
        # Not a generator: Lightning starts a loader before its sanity check, and the seed must be drawn at that time.
        return iter(self.loader) if self.is_outdated else map(self.batch, self.start_sampling())

    def batch(self, indices: torch.Tensor) -> Any:
        if self.loader.num_workers == 0:  # workers would not see a change before the next epoch
            self.check(quickly=True)
        if self.is_outdated:
            return self.loader.collate_fn(fetch(self.loader, indices.tolist()))
        return super().batch(indices)

    def check(self, quickly: bool) -> None:
        if not self.is_outdated:
            is_edited = list(map(version_of, self.guards.tensors)) != self.versions
            self.is_outdated = is_edited or self.guards.changed(quickly) is not None
