"""Train a grid, variants or a search over several seeds, and compare them. Again, it runs only what is missing."""

import argparse
import os

from .console import run_command, shell_quoted
from .sweeps.runner import run_sweep


def main() -> None:
    parser = argparse.ArgumentParser("python -m fcnn_lightning.sweep", description=__doc__)
    parser.add_argument(
        "--config", required=True, help="a sweep file, or the name of a shipped one (depth, course, search)"
    )
    parser.add_argument("--sweep_dir", metavar="DIR", help="by default sweeps/<the file's name>")
    parser.add_argument("--max_seconds", type=float, help="a time budget: the trial that is running is saved")
    args = parser.parse_args()
    sweep = run_sweep(args.config, args.sweep_dir, args.max_seconds)
    if os.environ.get("RANK", "0") == "0":
        folder = shell_quoted(sweep.path)
        print(sweep.summary(), end="\n\n")
        print(f"page    python -m fcnn_lightning.report {folder}\ncurves  tensorboard --logdir {folder}")


if __name__ == "__main__":
    run_command(main)
