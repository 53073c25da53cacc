"""How true the diagnosis is: python -m fcnn_lightning.benchmark.diagnoses

Scripts of several shapes are diagnosed, run alone, and run with each piece of advice followed.
"""

import os
import tempfile
import time
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from ..console import hushed, notice, run_command, text_table
from ..data.sources import remembered_source
from ..diagnosis.session import diagnose_call
from ..speed.resident import resident
from ..training.progress import quiet_lightning
from .peers import Pictures

ROUNDS, SECONDS = 5, 1.5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Script:
    net: str
    batch: int
    workers: int = 0
    tensors: bool = False  # a TensorDataset, in place of PIL and transforms
    adam: bool = False
    lightning: bool = False
    # The advice:
    resident: bool = False
    fused: bool = False
    quiet: bool = False
    reads: bool = True
    bf16: bool = False


SCRIPTS = {
    "batch 1, wide net": Script("wide", 1, workers=2),
    "tutorial loop": Script("small", 64),
    "Lightning tutorial": Script("linear", 32, tensors=True, lightning=True),
    "Lightning, 4 workers": Script("wide", 128, workers=4, lightning=True),
    "small Adam": Script("small", 64, tensors=True, adam=True, resident=True),
    "convolutional": Script("convolutional", 64, workers=2, adam=True),
}


def make_net(kind: str) -> nn.Module:
    if kind == "convolutional":
        return nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 13 * 13, 10))
    width = {"wide": 1024, "small": 128, "linear": 0}[kind]
    hidden = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()] if width else []
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width or 784, 10))


@cache
def data_set(tensors: bool, kept: bool) -> Any:
    if kept:  # read once for all the runs
        return TensorDataset(*resident(DataLoader(data_set(tensors, False)), "cpu").columns.tensors)
    train = remembered_source("fashion-mnist", None, True, None).train
    return TensorDataset(train.images[:, None] / 255, train.labels) if tensors else Pictures(train)


class Enough(Exception):
    """The script has been timed."""


def run(script: Script, seconds: float) -> float:
    """Images a second, after a warm-up."""
    loader: Any = DataLoader(data_set(script.tensors, script.resident), script.batch, True, num_workers=script.workers)
    loader, net = resident(loader) if script.resident else loader, make_net(script.net).to(DEVICE)
    kind: Any = torch.optim.Adam if script.adam else torch.optim.SGD
    optimizer, times = kind(net.parameters(), 1e-3, fused=script.fused or None), []

    def loss_of(batch: Any) -> torch.Tensor:
        times.append(time.perf_counter())
        if len(times) > 30 and times[-1] - times[15] > seconds:
            raise Enough
        with torch.autocast(DEVICE, torch.bfloat16) if script.bf16 else nullcontext():
            return F.cross_entropy(net(batch[0].to(DEVICE)), batch[1].to(DEVICE))

    class Module(LightningModule):
        def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
            loss = loss_of(batch)
            if not script.quiet or batch_idx % 50 == 0:
                self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self) -> Any:
            return optimizer

    with (
        suppress(Enough),
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as sink,
        redirect_stdout(sink),
    ):
        if script.lightning:
            (module := Module()).net = net
            flags: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": not script.quiet}
            Trainer(devices=1, max_epochs=-1, default_root_dir=folder, **flags).fit(module, loader)
        while True:
            for batch in loader:
                optimizer.zero_grad()
                (loss := loss_of(batch)).backward()
                optimizer.step()
                if script.reads:
                    loss.item()
    return script.batch * (len(times) - 16) / (times[-1] - times[15])


def check(name: str, script: Script) -> list[list[str]]:
    """Medians over rounds, in each of which the diagnosis and the runs follow one another."""
    figures: dict[str, list[tuple[float, float]]] = {}
    for _ in range(ROUNDS):
        with hushed():
            found = diagnose_call(lambda: run(script, 1e6))
        m, alone = found.measurements, run(script, SECONDS)
        advice: dict[str, dict[str, Any]] = {"small-batch": {"batch": m.best_batch}, "data-bound": {"resident": True}}
        advice |= {
            "fused": {"fused": True},
            "trainer": {"quiet": True},
            "host-sync": {"reads": False},
            "precision": {"bf16": True},
        }
        promised = {finding.id: finding.speedup for finding in found.findings if finding.speedup}
        if len(promised) > 1 and found.speedup:
            advice["all"] = {key: value for id in promised for key, value in advice[id].items()}
            promised["all"] = found.speedup
        figures.setdefault("images/s", []).append((m.rate, alone))
        for id, gain in promised.items():
            before, advised, alone = alone, run(replace(script, **advice[id]), SECONDS), run(script, SECONDS)
            figures.setdefault(id, []).append((gain, 2 * advised / (before + alone)))
    rows = []
    for what, pairs in figures.items():
        said, real = (f"{median(side):,.{0 if what == 'images/s' else 2}f}" for side in zip(*pairs))
        rows.append([name, what, str(len(pairs)), said, real, f"{median(a / b for a, b in pairs):.2f}"])
    return rows


def main() -> None:
    rows = [["script", "figure", "rounds", "said", "real", "ratio"]]
    with quiet_lightning():
        for name, script in SCRIPTS.items():
            notice(f"Checking: {name}")
            rows += check(name, script)
    print(text_table(rows, left=2))


if __name__ == "__main__":
    run_command(main)
