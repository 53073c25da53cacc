"""A callback that acts after every batch, and yet lets FastTrainer skip Lightning's step. See `speed/hooks.py`."""

from typing import Any

from lightning import Callback


class Follower(Callback):
    def after_batch(self, trainer: Any, outputs: Any, batch_idx: int) -> None:
        raise NotImplementedError

    def needs_batch(self, trainer: Any, batch_idx: int) -> bool:
        return False

    def on_skipped_batch(self, trainer: Any, outputs: Any, batch_idx: int) -> None:
        self.after_batch(trainer, outputs, batch_idx)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.after_batch(trainer, outputs, batch_idx)
