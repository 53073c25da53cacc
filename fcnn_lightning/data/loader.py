"""The usual way to make batches: a DataLoader whose workers convert one PIL image at a time."""

import os
import signal
import warnings
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import functional as transforms

from .augment import Augmentation
from .images import Split
from .steps import EvaluationSteps, Step, TrainingSteps

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
HAS_PROCESS_GROUPS = hasattr(os, "setpgrp") and hasattr(signal, "pthread_sigmask")  # Windows has neither


class StepDataset(Dataset):
    def __init__(self, split: Split, augmentation: Augmentation) -> None:
        self.split, self.augmentation = split, augmentation

    def __getitem__(self, step: Step) -> tuple[Any, ...]:
        flat = torch.tensor(step.indices).flatten(0, -2)
        images = torch.cat([self.decode(sample) for sample in flat[:, 0].tolist()])
        images = self.augmentation.apply(images, flat[:, 1:]).unflatten(0, step.rows.shape)
        labels = self.split.labels[step.rows]
        return (images, labels) if step.share is None else (images, labels, step.share)

    def decode(self, sample: int) -> torch.Tensor:
        return transforms.pil_to_tensor(Image.fromarray(self.split.images[sample].numpy()))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ShelteredLoader(DataLoader):
    """Ctrl-C or SIGTERM to the whole process group must not kill the workers while the main process saves its state.

    So the workers are born with those signals blocked, and leave the group before they take any. On Windows they
    ignore Ctrl-C.
    """

    def __iter__(self) -> Any:
        if not HAS_PROCESS_GROUPS:
            return super().__iter__()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shelter_worker(worker: int) -> None:
    if not HAS_PROCESS_GROUPS:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return
    os.setpgrp()
    for number in signal.sigpending() & STOP_SIGNALS:
        signal.sigwait({number})
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def make_loader(dataset: StepDataset, steps: TrainingSteps | EvaluationSteps, workers: int, pin: bool) -> DataLoader:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores, as asked
        return ShelteredLoader(
            dataset,
            sampler=steps,
            batch_size=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pin,
            worker_init_fn=shelter_worker,
            generator=torch.Generator(),  # or starting the loader would draw from dropout's random stream
        )
