"""Which samples each step gets, and how they are augmented. Resident batches and the DataLoader follow this one plan.

The plan is a function of (seed, epoch), so a resumed run needs no stored random state.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from .augment import Augmentation

Place = Callable[[np.ndarray], Any]  # puts indices where they are needed, such as on a GPU


class Step(NamedTuple):
    indices: Any  # (batch, 1 + choices): each sample's number, then what the augmentation does to it
    share: float | None = None  # under DDP, the weight that makes the mean over ranks the mean over the batch

    @property
    def rows(self) -> Any:
        return self.indices[..., 0]


class TrainingSteps(DistributedSampler):
    """Shuffled batches, shared out over the ranks, from wherever `position` says training stands.

    With the seeds of a stack's `members`, a step has the samples of each, along a first axis. Being a
    DistributedSampler tells Lightning not to share the steps out again.
    """

    def __init__(
        self,
        rows: np.ndarray,
        batch_size: int,
        augmentation: Augmentation,
        seed: int,
        ranks: tuple[int, int],
        position: Callable[[int, int | None], tuple[int, int]] | None,
        members: Sequence[int] | None = None,
    ) -> None:
        super().__init__(range(len(rows)), rank=ranks[0], num_replicas=ranks[1], seed=seed)  # type: ignore[arg-type]
        self.rows, self.batch_size, self.augmentation = rows, batch_size, augmentation
        self.position, self.members = position, members
        self.told_epoch: int | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.told_epoch = epoch

    def order(self, seed: int, epoch: int) -> np.ndarray:
        random = np.random.RandomState([seed % 2**32, epoch])
        shuffled = random.permutation(self.rows)
        return np.hstack([shuffled[:, None], self.augmentation.draw(len(self.rows), random)])

    def __iter__(self) -> Iterator[Step]:
        return self.placed(np.asarray)

    def placed(self, place: Place) -> Iterator[Step]:
        """The whole epoch is placed at once, and each step is a slice of it."""
        epoch, done = self.position(len(self), self.told_epoch) if self.position else (self.epoch, 0)
        if self.members:
            order = place(np.stack([self.order(seed, epoch) for seed in self.members]))
        else:
            order = place(self.order(self.seed, epoch))
        for start in range(done * self.batch_size, len(self.rows), self.batch_size):
            batch = order[..., start : start + self.batch_size, :]
            yield Step(batch) if self.num_replicas == 1 else self.part_of(batch)

    def part_of(self, batch: Any) -> Step:
        mine = batch[..., self.rank :: self.num_replicas, :]
        share = mine.shape[-2] * self.num_replicas / batch.shape[-2]
        return Step(mine if share else batch[..., :1, :], share)  # every rank must step, if only with a weight of 0


class EvaluationSteps(DistributedSampler):
    """Every sample exactly once over all ranks. torch's own sampler would pad the ranks' shares with repeats."""

    def __init__(self, rows: np.ndarray, batch_size: int, ranks: tuple[int, int]) -> None:
        super().__init__(range(len(rows)), rank=ranks[0], num_replicas=ranks[1], shuffle=False)  # type: ignore[arg-type]
        self.mine, self.batch_size = rows[self.rank :: self.num_replicas, None], batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.mine) / self.batch_size)

    def __iter__(self) -> Iterator[Step]:
        return self.placed(np.asarray)

    def placed(self, place: Place) -> Iterator[Step]:
        mine = place(self.mine)
        return (Step(mine[start : start + self.batch_size]) for start in range(0, len(mine), self.batch_size))
