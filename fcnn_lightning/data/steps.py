"""Which rows each step gets, and how they are flipped and shifted. Both batch paths follow this one plan.

The plan is a function of (seed, epoch), so a resumed run needs no stored random state.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler


class Step(NamedTuple):
    picks: np.ndarray  # for each image: its row and, with augmentation, mirrored or not and the offsets down and right
    share: float | None = None  # under DDP, the weight that makes the mean over ranks the mean over the batch

    @property
    def rows(self) -> np.ndarray:
        return self.picks[..., 0]


@dataclass(frozen=True)
class Augmentation:
    flip: float = 0.0
    shift: int = 0
    shift_share: float = 0.0

    def draw(self, count: int, random: np.random.RandomState) -> list[np.ndarray]:
        if not (self.flip or self.shift):
            return []
        flips = random.random_sample((count, 1)) < self.flip
        shifted = random.random_sample((count, 1)) < self.shift_share
        return [flips, shifted * random.randint(-self.shift, self.shift + 1, (count, 2))]


class TrainingSteps(DistributedSampler):
    """Shuffled steps, shared out over the ranks, from wherever `position` says training stands.

    A step is a batch of `size` rows, or the batches between two of `edges`. With the seeds of a stack's `members`, it
    has the rows of each, along a first axis. Being a DistributedSampler tells Lightning not to shard it again.
    """

    def __init__(
        self,
        rows: np.ndarray,
        size: int,
        augmentation: Augmentation,
        seed: int,
        ranks: tuple[int, int],
        position: Callable[[int, int | None], tuple[int, int]] | None,
        edges: Sequence[int] | None = None,
        members: Sequence[int] | None = None,
    ) -> None:
        super().__init__(range(len(rows)), rank=ranks[0], num_replicas=ranks[1], seed=seed)  # type: ignore[arg-type]
        self.rows, self.size, self.augmentation, self.position = rows, size, augmentation, position
        self.members, self.is_told = members, False
        self.edges = edges or range(math.ceil(len(rows) / size) + 1)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.is_told = epoch, True

    def picks(self, seed: int, epoch: int) -> np.ndarray:
        random = np.random.RandomState([seed % 2**32, epoch])
        return np.hstack([random.permutation(self.rows)[:, None], *self.augmentation.draw(len(self.rows), random)])

    def __iter__(self) -> Iterator[Step]:
        epoch, done = (
            self.position(len(self), self.epoch if self.is_told else None) if self.position else (self.epoch, 0)
        )
        picks = (
            np.stack([self.picks(seed, epoch) for seed in self.members])
            if self.members
            else self.picks(self.seed, epoch)
        )
        for start, stop in pairwise(self.edges[done:]):
            step = picks[..., start * self.size : stop * self.size, :]
            mine = step[..., self.rank :: self.num_replicas, :]
            share = mine.size * self.num_replicas / step.size if self.num_replicas > 1 else None
            yield Step(mine if mine.size else step[..., :1, :], share)  # every rank must step; that row's weight is 0


class EvaluationSteps(DistributedSampler):
    """Every row exactly once over all ranks. torch's own sampler would pad the shards with repeats."""

    def __init__(self, rows: np.ndarray, size: int, ranks: tuple[int, int]) -> None:
        super().__init__(range(len(rows)), rank=ranks[0], num_replicas=ranks[1], shuffle=False)  # type: ignore[arg-type]
        mine = rows[self.rank :: self.num_replicas]
        self.steps = [Step(mine[start : start + size, None]) for start in range(0, len(mine), size)]

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)
