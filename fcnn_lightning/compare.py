"""Put runs, or folders of runs, in one table and one figure. Runs that differ only in seed are one row."""

import argparse
from pathlib import Path

from .api import compare_runs
from .console import notice, run_command


def main() -> None:
    parser = argparse.ArgumentParser("python -m fcnn_lightning.compare", description=__doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a run folder, or a folder with runs in it")
    parser.add_argument("--output", metavar="DIR", type=Path, default="comparison", help="for the table and the page")
    parser.add_argument("--net", metavar="MODULE:NAME", help="accepted as elsewhere; comparing needs no net")
    args = parser.parse_intermixed_args()
    comparison = compare_runs(args.paths)
    comparison.write(args.output)
    print(comparison.summary())
    notice(f"summary.csv, summary.md, summary.png and report.html are in {args.output}.")


if __name__ == "__main__":
    run_command(main)
