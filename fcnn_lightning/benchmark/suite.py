"""Running the benchmark: epochs side by side, time to accuracy, and batch sizes."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from ..api import Run
from ..console import notice
from ..data.images import ImageSet
from ..data.sources import load_source
from ..errors import InputError, RunFailed, check_range
from ..hardware import device_name, has_native_bf16, versions
from ..storage import write_json, writing
from . import peers
from .contenders import Contender, contenders, short_run
from .results import Benchmark

QUICK_ROWS = 2560  # on a CPU; a GPU is quick enough for all of them
BATCH_SIZES = (32, 64, 128, 192, 256, 512, 1024, 2048)
FRESH_SEEDS = (20, 21, 22, 23, 24)  # none of which tuned a recipe


def run_benchmark(
    quick: bool = True, output: str | Path = "bench", source: str = "fashion-mnist", rounds: int = 3
) -> Benchmark:
    """Measure this machine, and write bench.json and ladder.png into `output`."""
    check_range("rounds", rounds, 1)
    with writing(folder := Path(output).expanduser()):
        folder.mkdir(parents=True, exist_ok=True)
    images = load_source(source)
    if images.image_shape != (28, 28) or len(images.class_names) != 10:
        raise InputError(f"the benchmark needs 28x28 images in 10 classes, unlike {source}")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    preset = "a100" if has_native_bf16(device) else "t4" if device.type == "cuda" else "cpu"
    is_cut = quick and device.type == "cpu"
    rows = min(len(images.train), QUICK_ROWS) if is_cut else len(images.train)
    # A short epoch, or one on a GPU, would be mostly start-up: there the second epoch is timed.
    epochs = 2 if quick or device.type == "cuda" else 1
    lineup = contenders(images, rows, device, epochs)
    figures = {
        "format": 1,
        "mode": "quick" if quick else "full",
        "hardware": {"device": device.type, "name": device_name(device)},
        "versions": versions(),
        "dataset": images.name,
        "epoch_images": len(images.train),
        "batch_sizes": [batch_size_figures(images, preset, size, device, quick) for size in BATCH_SIZES],
        "epochs": time_epochs(lineup, rounds, len(images.train)),
    }
    write_json(folder / "bench.json", figures)  # kept even if the long runs below fail
    source = "sample" if images.name == "sample" else source
    runs = [(preset, FRESH_SEEDS[:1])] if quick else [(preset, FRESH_SEEDS), ("baseline", FRESH_SEEDS[:1])]
    figures["time_to_accuracy"] = [cold_runs(name, seeds, source) for name, seeds in runs]
    benchmark = Benchmark(figures)
    benchmark.write(folder)
    return benchmark


def time_epochs(lineup: list[Contender], rounds: int, full_rows: int) -> list[dict[str, Any]]:
    """Each round times everyone once, so that a slow minute of the machine does not fall on one contender."""
    seconds: dict[str, list[float]] = {contender.name: [] for contender in lineup}
    not_run = {contender.name: contender.lacking for contender in lineup}
    for number in range(rounds):
        notice(f"Timing epochs, round {number + 1} of {rounds}")
        for contender in lineup:
            try:
                if not not_run[contender.name]:
                    seconds[contender.name].append(contender.measure() * full_rows / contender.rows)
            except RunFailed as error:
                not_run[contender.name], seconds[contender.name] = str(error), []
    return [
        {
            "group": c.group,
            "name": c.name,
            "seconds": seconds[c.name],
            "median": median(seconds[c.name]) if seconds[c.name] else None,
            "extrapolated": c.rows < full_rows,
            "not_run": not_run[c.name],
        }
        for c in lineup
    ]


def batch_size_figures(images: ImageSet, preset: str, size: int, device: torch.device, quick: bool) -> dict[str, Any]:
    notice(f"Timing batch size {size}")
    rows = min(
        len(images.train), len(images.train) if device.type == "cuda" else max(2 * size, 1024) * (1 if quick else 8)
    )
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux's way to reset the process's peak memory
    # A low rate, since only the speed counts here and the preset's would diverge at the small sizes.
    result = short_run(images, rows, preset, {"data.batch_size": size, "model.lr": peers.LR, "trainer.max_epochs": 2})
    rate = rows / result["epoch_seconds"][-1]
    return {"batch_size": size, "images_per_second": rate, "peak_memory_bytes": result["peak_memory_bytes"]}


def cold_runs(preset: str, seeds: tuple[int, ...], source: str) -> dict[str, Any]:
    """Whole `fit` commands, each in a new process."""
    results, wall = [], []
    for seed in seeds:
        notice(f"Training {preset} from a cold start, seed {seed}")
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--config", preset, f"--seed_everything={seed}", f"--data.source={source}", f"--run_dir={folder}"]
            started = time.perf_counter()
            done = subprocess.run([sys.executable, "-m", "fcnn_lightning.fit", *flags], capture_output=True, text=True)
            wall.append(time.perf_counter() - started)
            if done.returncode:
                raise RunFailed(f"the {preset} run failed: {done.stderr[-500:]}")
            results.append(Run.open(folder).result)
    accuracies, seconds = ([result[key] for result in results] for key in ("test_accuracy", "train_seconds"))
    return {
        "preset": preset,
        "seeds": list(seeds),
        "epochs": results[0]["epochs"],
        "test_accuracies": accuracies,
        "mean_test_accuracy": fmean(accuracies),
        "train_seconds": seconds,
        "process_seconds": wall,
    }
