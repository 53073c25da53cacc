"""Write one self-contained HTML page about a run or a sweep, and its figures as PNG."""

import argparse
from pathlib import Path

from .api import Run
from .console import run_command
from .own_code.importing import add_own_code_flags
from .runs.folder import MANIFEST, SWEEP_MANIFEST
from .sweeps.results import Sweep


def main() -> None:
    parser = argparse.ArgumentParser("python -m fcnn_lightning.report", description=__doc__)
    parser.add_argument("folder", metavar="RUN_OR_SWEEP", type=Path)
    parser.add_argument("--output", metavar="FILE", help="by default report.html in that folder")
    add_own_code_flags(parser)
    args = parser.parse_args()
    is_sweep = (args.folder / SWEEP_MANIFEST).exists() or any(args.folder.glob(f"*seed=*/{MANIFEST}"))
    subject = (
        Sweep.open(args.folder, args.net, args.module) if is_sweep else Run.open(args.folder, args.net, args.module)
    )
    print(subject.report(args.output))


if __name__ == "__main__":
    run_command(main)
