"""The global random generators of Python, NumPy and torch: whether something drew from them, and putting them back."""

import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_one_thread_at_a_time = threading.RLock()


def host_random_state() -> tuple[Any, bytes]:
    """Of Python's and NumPy's generators. A replay would freeze their draws, since it passes them on as numbers."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


@dataclass(frozen=True)
class RandomState:
    host: tuple[Any, bytes]
    cpu: bytes
    cuda: tuple[bytes, ...]

    @classmethod
    def now(cls) -> "RandomState":
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return cls(host_random_state(), as_bytes(torch.get_rng_state()), tuple(map(as_bytes, cuda)))

    def restore(self) -> None:
        random.setstate(self.host[0])
        np.random.set_state(pickle.loads(self.host[1]))
        torch.set_rng_state(as_tensor(self.cpu))
        for device, state in enumerate(self.cuda):
            torch.cuda.set_rng_state(as_tensor(state), device)


def as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """What is seeded or drawn inside leaves no trace. All threads share the generators, so others wait here."""
    with _one_thread_at_a_time:
        before = RandomState.now()
        try:
            yield
        finally:
            before.restore()


def seed_generators(seed: int, device: torch.device) -> None:
    """Unlike torch.manual_seed, this leaves the generators of other GPUs alone."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
