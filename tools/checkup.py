"""The end of `make gpu`: the tests' outcome and a short benchmark, as tables to paste into a bug report."""

import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch
from tabulate import tabulate

from fcnn_lightning.api import Run
from fcnn_lightning.benchmark.trainers import compare_trainers, trainers_table
from fcnn_lightning.console import hushed, run_command
from fcnn_lightning.data.sources import load_source
from fcnn_lightning.errors import InputError, RunFailed
from fcnn_lightning.hardware import device_name, versions
from fcnn_lightning.settings.parsing import from_python
from fcnn_lightning.training.launch import launch

RUNS: dict[str, tuple[str, dict[str, object]]] = {
    "a100, first in the process": ("a100", {}),
    "a100": ("a100", {}),
    "a100, no replay": ("a100", {"execution": "eager"}),
    "a100, stock Lightning": ("a100", {"execution": "stock"}),
    "a100, 32 members": ("a100", {"model.members": 32}),
    "sprint": ("sprint", {}),
}
MODULE_SAMPLES = 32_000


def test_rows(report: Path) -> tuple[list[list[str]], bool]:
    """From pytest's JUnit file. Also whether all went well."""
    if not report.exists():
        return [["gpu tests", "did not run"]], False
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case.attrib["name"] for case in cases if {"failure", "error"} & {part.tag for part in case}]
    skipped = sum(case.find("skipped") is not None for case in cases)
    counts = f"{len(cases) - len(failed) - skipped} passed, {len(failed)} failed, {skipped} skipped"
    return [["gpu tests", counts], *(["failed", name] for name in failed)], not failed


def measure(preset: str, overrides: dict[str, object]) -> str:
    with tempfile.TemporaryDirectory() as folder, hushed():
        r = Run(launch(from_python(preset, overrides | {"run_dir": folder}), verbose=False)).result
    return (
        f"{r['test_accuracy']:.2%} of {r['dataset']} in {r['train_seconds']:.3f} s "
        f"(updates {r['update_seconds']:.3f}); {r['images_per_second']:,.0f} images/s, "
        f"{r['peak_memory_bytes'] / 1e6:,.0f} MB, {r['precision']}, "
        f"{r['execution']}"
    )


def main() -> int:
    rows, is_well = test_rows(Path(sys.argv[1]))
    if torch.cuda.is_available():
        rows.insert(0, ["GPU", f"{device_name(torch.device('cuda'))}, CUDA {torch.version.cuda}"])
        for name, run in RUNS.items():
            try:
                rows.append([name, measure(*run)])
            except (InputError, RunFailed, RuntimeError) as error:
                rows.append([name, f"failed: {str(error).splitlines()[0]}"])
                is_well = False
    else:
        rows.insert(0, ["GPU", "none was found, so nothing was checked or measured"])
    rows.append(["CPU", device_name(torch.device("cpu"))])
    rows.append(["versions", ", ".join(f"{name} {version}" for name, version in versions().items())])
    print(tabulate(rows, ["item", "result"], "github"))
    if torch.cuda.is_available():
        samples = load_source("fashion-mnist").train[:MODULE_SAMPLES]
        print()
        print(trainers_table(compare_trainers(samples, torch.device("cuda", 0), rounds=3, compiles=True)))
    return 0 if is_well else 1


if __name__ == "__main__":
    run_command(main)
