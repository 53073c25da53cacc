"""How true the gain is that `diagnose --fix` reports: python tools/diagnoses.py FOLDER

Six scripts are written to the folder and fixed, unless they are there already. Each script and its fixed copy are then
timed in two ways: as `--fix` times them, and alone, where only their own sampler reads the clock.
"""

import argparse
import math
import multiprocessing
import os
import runpy
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from fcnn_lightning.console import notice, text_table
from fcnn_lightning.diagnosis.answer import Diagnosis
from fcnn_lightning.diagnosis.fixing.changes import draft_for
from fcnn_lightning.diagnosis.fixing.trial import Limits, run_trial
from fcnn_lightning.diagnosis.script import as_main
from fcnn_lightning.diagnosis.session import UPDATES, measure
from fcnn_lightning.diagnosis.syntax.source import Source

NETS = {
    "wide": "nn.Flatten(), nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)",
    "small": "nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)",
    "linear": "nn.Flatten(), nn.Linear(784, 10)",
    "convolutional": "nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 13 * 13, 10)",
}
DATA = {
    "pictures": "Subset(Pictures(train), range(12_000))",  # PIL and transforms; a fifth of the set, to start sooner
    "tensors": "TensorDataset(train.images[:12_000, None] / 255, train.labels[:12_000])",
}

HEAD = '''\
import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset

from fcnn_lightning.data.sources import load_source
from fcnn_lightning.examples.slow_script import Pictures

SECONDS, device = float(os.environ.get("ALONE_SECONDS", "inf")), "cuda" if torch.cuda.is_available() else "cpu"


class Stopwatch(RandomSampler):
    """When the script runs alone, this ends it with its speed after a warm-up."""

    drawn, first, warm = 0, None, None

    def __iter__(self):
        rows = list(super().__iter__())
        for start in range(0, len(rows), 32):
            self.first = self.first or time.perf_counter()
            seconds = time.perf_counter() - self.first
            if seconds > SECONDS / 5 and not self.warm:
                self.warm = self.drawn, seconds
            if seconds > SECONDS and self.drawn > self.warm[0]:
                raise SystemExit((self.drawn - self.warm[0]) / (seconds - self.warm[1]))
            yield from rows[start : start + 32]
            self.drawn += 32


train = load_source("fashion-mnist").train
data = {data}
loader = DataLoader(data, batch_size={batch}, sampler=Stopwatch(data), num_workers={workers})
net = nn.Sequential({net})
'''
PLAIN_LOOP = """\
net.to(device)
optimizer = torch.optim.{optimizer}(net.parameters(), lr=0.001)
for epoch in range(1000):
    total = 0.0
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        total += loss.item()
"""
LIGHTNING = """\

import lightning as L


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.{optimizer}(self.parameters(), lr=0.001)


L.Trainer(devices=1, max_epochs=1000, enable_checkpointing=False).fit(Module(), loader)
"""


@dataclass(frozen=True)
class Script:
    net: str
    batch: int
    data: str = "pictures"
    workers: int = 0
    optimizer: str = "SGD"
    loop: str = PLAIN_LOOP

    @property
    def text(self) -> str:
        return (HEAD + self.loop).format(**vars(self) | {"net": NETS[self.net], "data": DATA[self.data]})


SCRIPTS = {
    "batch 1, wide net": Script("wide", 1, workers=2),
    "tutorial loop": Script("small", 64),
    "Lightning tutorial": Script("linear", 32, "tensors", loop=LIGHTNING),
    "Lightning, 4 workers": Script("wide", 128, workers=4, loop=LIGHTNING),
    "small Adam": Script("small", 64, "tensors", optimizer="Adam"),
    "convolutional": Script("convolutional", 64, workers=2, optimizer="Adam"),
}


def silently(function: Callable[..., Any], *args: Any) -> Any:
    with open(os.devnull, "w") as sink, redirect_stdout(sink), redirect_stderr(sink):
        return function(*args)


def in_a_fork(function: Callable[..., Any], *args: Any) -> Any:
    """A process of its own, without the seconds that importing takes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(silently, function, *args).result()


def fixed_text(script: Path) -> str:
    with as_main(script, []) as run:
        diagnosis = Diagnosis(measure(run, UPDATES, 10, 120, estimates_total=False))
    return draft_for(Source(script.read_text(), script.name), diagnosis.measurements, diagnosis.findings).text()


def reported_rate(script: Path, seconds: float) -> float:
    trial = run_trial(script, [], Limits(math.inf, seconds, 120), 1, script.parent)
    if trial.crash or not trial.rate:
        raise RuntimeError(f"{script} {trial.ending}. {trial.crash}")
    return trial.rate


def rate_alone(script: Path, seconds: float) -> float:
    os.environ["ALONE_SECONDS"] = str(seconds)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        return float(str(end.code))
    raise RuntimeError(f"{script} ended before it was timed")


def check(original: Path, fixed: Path, rounds: int, seconds: float) -> list[str]:
    """In each round the four runs follow one another, so that a slow minute of the machine falls on all."""
    reported, real = [], []
    for _ in range(rounds):
        before = [in_a_fork(rate, original, seconds) for rate in (reported_rate, rate_alone)]
        after = [in_a_fork(rate, fixed, seconds) for rate in (reported_rate, rate_alone)]
        reported.append(after[0] / before[0])
        real.append(after[1] / before[1])
    ratios = [said / true for said, true in zip(reported, real)]
    return [*(f"{median(figures):.2f}" for figures in (reported, real, ratios)), f"{min(ratios):.2f}-{max(ratios):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes the scripts")
    parser.add_argument("--seconds", type=float, default=2.5, help="of training in each run")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(args.folder)
    for name in ("torch._dynamo", "torchvision", "lightning", "torch.utils.tensorboard"):
        import_module(name)

    rows = [["script", "reported gain", "gain alone", "ratio", "its range"]]
    for number, (name, script) in enumerate(SCRIPTS.items(), 1):
        notice(f"Checking: {name}")
        original, fixed = Path(f"script_{number}.py"), Path(f"fixed_{number}.py")
        if not fixed.exists():
            original.write_text(script.text)
            fixed.write_text(in_a_fork(fixed_text, original))
        if args.rounds:
            rows.append([name, *check(original, fixed, args.rounds, args.seconds)])
            notice("  ".join(rows[-1]))
    print(text_table(rows))


if __name__ == "__main__":
    main()
