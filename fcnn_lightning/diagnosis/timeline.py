"""A stopwatch that books every moment to one phase of one update."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import torch

from .measurements import PHASES

WARM_UP = 5
BLOCK = 10


@dataclass
class Update:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    images: int = 0
    host_reads: Counter[str | None] = field(default_factory=Counter)  # by line
    host_read_seconds: float = 0.0
    evaluated: bool = False
    synchronized: bool = False


class Timeline:
    """A GPU runs behind Python, so host time says nothing of a phase unless the host waits at its edges. But waiting
    slows the script down. So blocks of updates alternate: the free ones give the total, and the others its shares.
    """

    def __init__(self) -> None:
        self.updates: list[Update] = []
        self.current = Update()
        self.stack = ["other"]
        self.gpu: torch.device | None = None
        self.mark = time.perf_counter()

    def book(self, wait: bool = False) -> None:
        if self.gpu and (wait or self.current.synchronized):
            torch.cuda.synchronize(self.gpu)
        now = time.perf_counter()
        self.current.seconds[self.stack[-1]] += now - self.mark
        self.mark = now

    def enter(self, phase: str) -> None:
        self.book()
        self.stack.append(phase)

    def leave(self) -> None:
        self.book()
        if len(self.stack) > 1:
            self.stack.pop()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.enter(name)
        try:
            yield
        finally:
            self.leave()

    def end_update(self) -> None:
        synchronize_next = bool(self.gpu) and (len(self.updates) + 1) // BLOCK % 2 == 0
        self.book(wait=synchronize_next)  # the work that a free block has queued is its own
        self.updates.append(self.current)
        self.current = Update(synchronized=synchronize_next)


def steady(updates: list[Update]) -> list[Update]:
    """Without the first updates, which hold the start-up, and those that an evaluation interrupted."""
    later = updates[min(WARM_UP, max(1, len(updates) // 2)) :]
    return [update for update in later if not update.evaluated] or later


def free_running(updates: list[Update]) -> list[Update]:
    return [update for update in updates if not update.synchronized] or updates


def mean_phases(updates: list[Update]) -> dict[str, float]:
    exact = [update for update in updates if update.synchronized] or updates
    phases = {phase: fmean(update.seconds[phase] for update in exact) for phase in PHASES}
    total = fmean(sum(update.seconds.values()) for update in free_running(updates))
    # A free-running GPU computes while the host loads, so only the loading that sticks out costs time.
    rest = sum(phases.values()) - phases["data"]
    data = max(0.0, min(total - rest, fmean(update.seconds["data"] for update in free_running(updates))))
    return {phase: seconds * (total - data) / rest for phase, seconds in phases.items()} | {"data": data}
