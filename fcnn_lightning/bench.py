"""Measure this package and its peers side by side, on whatever device there is."""

import argparse

from .benchmark.suite import run_benchmark
from .console import notice, run_command


def main() -> None:
    parser = argparse.ArgumentParser("python -m fcnn_lightning.bench", description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="short epochs on a CPU, one seed, and no full baseline run"
    )
    parser.add_argument("--output", metavar="DIR", default="bench", help="where bench.json and the charts go")
    parser.add_argument("--source", default="fashion-mnist", help="as --data.source of fit")
    parser.add_argument("--rounds", type=int, default=3, help="how often each epoch is timed")
    args = parser.parse_args()
    print(run_benchmark(args.quick, args.output, args.source, args.rounds))
    notice(f"The figures and the charts are in {args.output}.")


if __name__ == "__main__":
    run_command(main)
