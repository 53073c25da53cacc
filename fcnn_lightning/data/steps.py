"""Which rows each step gets, and how they are flipped and shifted. Both batch paths follow this one plan.

The plan is a function of (seed, epoch), so a resumed run needs no stored random state.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler


class Step(NamedTuple):
    rows: np.ndarray
    moves: np.ndarray | None = None  # for each row: mirrored or not, then the window's offset down and right
    share: float | None = None  # under DDP, the weight that makes the mean over ranks the mean over the batch


@dataclass(frozen=True)
class Augmentation:
    flip: float = 0.0
    shift: int = 0
    shift_share: float = 0.0

    def draw(self, count: int, random: np.random.RandomState) -> np.ndarray | None:
        if not (self.flip or self.shift):
            return None
        flips = random.random_sample((count, 1)) < self.flip
        shifted = random.random_sample((count, 1)) < self.shift_share
        return np.hstack([flips, shifted * random.randint(-self.shift, self.shift + 1, (count, 2))])


class TrainingSteps(DistributedSampler):
    """Shuffled steps of `size` rows, shared out over the ranks, from wherever `position` says training stands.

    Being a DistributedSampler tells Lightning not to shard it again.
    """

    def __init__(
        self,
        rows: np.ndarray,
        size: int,
        augmentation: Augmentation,
        seed: int,
        ranks: tuple[int, int],
        position: Callable[[int], tuple[int, int]] | None,
    ) -> None:
        super().__init__(range(len(rows)), rank=ranks[0], num_replicas=ranks[1], seed=seed)  # type: ignore[arg-type]
        self.rows, self.size, self.augmentation, self.position = rows, size, augmentation, position

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    def __iter__(self) -> Iterator[Step]:
        epoch, done = self.position(len(self)) if self.position else (self.epoch, 0)
        random = np.random.RandomState([self.seed, epoch])
        order = random.permutation(self.rows)
        moves = self.augmentation.draw(len(order), random)
        for start in range(done * self.size, len(order), self.size):
            batch = np.arange(start, min(start + self.size, len(order)))
            mine = batch[self.rank :: self.num_replicas]
            share = len(mine) * self.num_replicas / len(batch) if self.num_replicas > 1 else None
            mine = mine if len(mine) else batch[:1]  # every rank must step; this row's weight is 0
            yield Step(order[mine], None if moves is None else moves[mine], share)


class EvaluationSteps(DistributedSampler):
    """Every row exactly once over all ranks. torch's own sampler would pad the shards with repeats."""

    def __init__(self, rows: np.ndarray, size: int, ranks: tuple[int, int]) -> None:
        super().__init__(range(len(rows)), rank=ranks[0], num_replicas=ranks[1], shuffle=False)  # type: ignore[arg-type]
        mine = rows[self.rank :: self.num_replicas]
        self.steps = [Step(mine[start : start + size]) for start in range(0, len(mine), size)]

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)
