"""Matching what was asked for with the hardware that is there."""

import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError

COLAB_MENU = "On Colab: Runtime > Change runtime type > A100 GPU."
PRECISIONS = {None: "32-true", "32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


@dataclass(frozen=True)
class Hardware:
    device: torch.device  # the first of them
    devices: int | list[int]
    precision: str
    fallback: str | None = None  # what was asked for and is not there

    @property
    def count(self) -> int:
        return self.devices if isinstance(self.devices, int) else len(self.devices)


def has_native_bf16(device: torch.device) -> bool:
    # is_bf16_supported() counts emulation, and says yes on a T4. On most CPUs bf16 is many times slower than fp32.
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def choose_hardware(accelerator: Any, devices: Any, precision: Any, strict: bool = False) -> Hardware:
    if accelerator not in ("auto", "cpu", "gpu", "cuda"):
        raise InputError(f"trainer.accelerator is {accelerator!r}; it must be auto, cpu or gpu")
    precision = PRECISIONS.get(precision and str(precision), precision)
    if precision not in PRECISIONS.values():
        raise InputError(f"trainer.precision is {precision!r}; it must be 32-true, bf16-mixed or 16-mixed")
    cards = torch.cuda.device_count() if accelerator != "cpu" and torch.cuda.is_available() else 0
    chosen = parse_devices(devices, cards)
    device = torch.device("cuda", chosen[0]) if cards else torch.device("cpu")

    lack = None
    if not cards and accelerator in ("gpu", "cuda"):
        lack = "No CUDA GPU was found", "the CPU in fp32"
    elif not cards and precision != "32-true":
        lack = f"{precision} needs a GPU", "fp32 on the CPU"
    elif precision == "bf16-mixed" and not has_native_bf16(device):
        lack = f"{device_name(device)} has no native bf16", "fp32"
    if lack and strict:
        raise InputError(f"{lack[0]}, and strict is set. {COLAB_MENU}")
    fallback = lack and f"{lack[0]}: using {lack[1]}. {COLAB_MENU}"
    return Hardware(device, chosen if cards else len(chosen), "32-true" if lack else precision, fallback)


def parse_devices(devices: Any, cards: int) -> list[int]:
    """Lightning's spellings of `devices`, as a list of device numbers."""
    text = ",".join(map(str, devices)) + "," if isinstance(devices, list) else str(devices)
    numbers = [part.strip() for part in text.split(",") if part.strip()]
    if text in ("auto", "-1"):
        return list(range(max(cards, 1)))
    if not numbers or not all(number.isdecimal() for number in numbers) or text == "0":
        raise InputError(f"trainer.devices is {devices!r}; it must be a count of at least 1, a list of GPUs, or auto")
    chosen = [int(number) for number in numbers] if "," in text else list(range(int(text)))
    if cards and max(chosen) >= cards:
        raise InputError(f"trainer.devices is {devices!r}, but this machine has {cards} GPU(s)")
    return chosen


def torchrun_layout() -> tuple[int, int] | None:
    """Processes on this machine and the number of machines, if torchrun started this one."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    return local, int(os.environ["WORLD_SIZE"]) // local


def uses_tf32() -> bool:
    try:
        return torch.backends.cuda.matmul.allow_tf32
    except RuntimeError:  # torch refuses to read this switch once its newer one, fp32_precision, has been set
        return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def tf32(wanted: bool) -> Iterator[None]:
    """Let fp32 products use tensor cores, if wanted and not so already."""
    if not wanted or uses_tf32():
        yield
        return
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return f"{models[0].partition(': ')[2] if models else platform.machine()}, {torch.get_num_threads()} thread(s)"


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the peak of the process that started this one
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("fcnn_lightning", "torch", "lightning", "numpy"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found
