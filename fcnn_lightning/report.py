"""Write one self-contained HTML page about a run or a sweep, and its figures as PNG."""

import argparse
from pathlib import Path

from .api import Run
from .console import run_command
from .sweeps.results import SWEEP_MANIFEST, Sweep


def main() -> None:
    parser = argparse.ArgumentParser("python -m fcnn_lightning.report", description=__doc__)
    parser.add_argument("folder", metavar="RUN_OR_SWEEP", type=Path)
    parser.add_argument("--output", metavar="FILE", help="by default report.html in that folder")
    args = parser.parse_args()
    subject = Sweep.open(args.folder) if (args.folder / SWEEP_MANIFEST).exists() else Run.open(args.folder)
    print(subject.report(args.output))


if __name__ == "__main__":
    run_command(main)
