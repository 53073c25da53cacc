"""What is timed side by side: this package's ladder, one change a rung, and the peers."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..api import Run
from ..data.images import ImageSet
from ..errors import RunFailed
from ..hardware import has_native_bf16
from ..settings.parsing import from_python
from ..training.launch import launch
from . import peers
from .floor import matrix_products

NAIVE_ROWS = 300
MEMBERS, STACK_SIZE = (1, 4, 16, 64), 64
OURS = "replayed updates"  # the rung that does the same work as the peers, in fp32


@dataclass(frozen=True)
class Contender:
    group: str
    name: str
    rows: int  # how many images its epoch has
    measure: Callable[[], float]
    lacking: str | None = None  # why it cannot run here


def short_run(images: ImageSet, rows: int, preset: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """The result of a real run on the first rows, in a folder that is thrown away."""
    part = replace(images, train=images.train[:rows], test=images.test[:100])
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux's way to reset the process's peak memory
    with tempfile.TemporaryDirectory() as folder:
        settings = from_python(preset, overrides | {"data.val_size": 0, "run_dir": folder, "checkpoint_seconds": 1e6})
        return Run(launch(settings, part, verbose=False)).result


def contenders(images: ImageSet, rows: int, device: torch.device, epochs: int) -> list[Contender]:
    def rung(
        name: str, preset: str, changes: dict[str, Any], lacking: str | None = None, rows: int = rows
    ) -> Contender:
        def measure() -> float:
            result = short_run(images, rows, preset, changes | {"trainer.max_epochs": epochs})
            if changes.get("execution") == "auto" and not result["replayed_updates"]:
                raise RunFailed("no update was replayed")
            return result["epoch_seconds"][-1]

        return Contender("ladder", name, rows, measure, lacking)

    def peer(name: str, measure: Callable[..., float], lacking: str | None = None) -> Contender:
        return Contender("peers", name, rows, partial(measure, images.train[:rows], device, epochs), lacking)

    resident = {"data.resident": True, "execution": "stock"}
    replayed = resident | {"execution": "auto"}
    lacks_bf16 = None if has_native_bf16(device) else "needs native bf16"
    return [
        rung("naive", "naive", {}, rows=min(rows, NAIVE_ROWS)),
        rung("baseline", "baseline", {}),
        rung("resident data", "baseline", resident),
        rung("fused SGD, fewer Lightning steps", "baseline", resident | {"execution": "eager"}),
        rung(OURS, "baseline", replayed),
        rung("mixed precision", "baseline", replayed | {"trainer.precision": "bf16-mixed"}, lacks_bf16),
        peer("torch loop, DataLoader", peers.loader_loop),
        peer("stock Lightning, DataLoader", peers.stock_lightning),
        peer("torch loop, resident, fused", peers.resident_loop),
        peer("JAX, one jitted scan", peers.jax_scan, None if find_spec("jax") else "JAX is not installed"),
        peer("floor: matrix products alone", partial(matrix_products, dtype=torch.float32)),
        peer("floor in bf16", partial(matrix_products, dtype=torch.bfloat16), lacks_bf16),
    ]


def stack_contenders(images: ImageSet, rows: int, device: torch.device, peaks: dict[str, int]) -> list[Contender]:
    """Nets of width 64 at batch 64, in fp32. Notes each stack's peak memory in `peaks`."""

    def ours(members: int) -> float:
        small = {"model.hidden_size": STACK_SIZE, "data.batch_size": STACK_SIZE, "model.members": members}
        result = short_run(images, rows, "baseline", small | {"data.resident": True, "trainer.max_epochs": 2})
        peaks[f"stack of {members}"] = result["peak_memory_bytes"]
        return result["epoch_seconds"][-1]

    jax = partial(
        peers.jax_scan, images.train[:rows], device, 2, batch=STACK_SIZE, sizes=(784, STACK_SIZE, STACK_SIZE, 10)
    )
    lacking = None if find_spec("jax") else "JAX is not installed"
    return [
        contender
        for members in MEMBERS
        for contender in (
            Contender("stacks", f"stack of {members}", rows, partial(ours, members)),
            Contender("stacks", f"JAX with {members}", rows, partial(jax, members=members), lacking),
        )
    ]
