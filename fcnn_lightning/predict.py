"""Classify pictures, folders of them, or data files. Prints CSV: input,label,class,probability."""

import argparse
import json
from collections.abc import Iterable

from .api import Run
from .console import csv_text, notice, run_command, spreadsheet_text
from .errors import InputError
from .own_code.importing import add_own_code_flags
from .runs.prediction import Prediction, predictions

COLUMNS = ("input", "label", "class", "probability")


def print_csv(rows: Iterable[Prediction]) -> None:
    print(csv_text([COLUMNS]), end="")
    for row in rows:
        cells = [spreadsheet_text(row.input), row.label, spreadsheet_text(row.class_name), row.probability]
        print(csv_text([cells]), end="")


def print_json(rows: Iterable[Prediction]) -> None:
    print("[", end="")
    for n, row in enumerate(rows):
        print("," * bool(n) + "\n" + json.dumps(dict(zip(COLUMNS, vars(row).values()))), end="")
    print("\n]")


def main() -> int:
    parser = argparse.ArgumentParser("python -m fcnn_lightning.predict", description=__doc__)
    parser.add_argument("run", help="a run folder, or a checkpoint")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a picture, a folder, or anything that --data.source reads"
    )
    parser.add_argument("--top_k", type=int, default=1, help="rows for each input, the likeliest class first")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--invert", choices=["auto", "yes", "no"], default="auto", help="swap dark and light")
    add_own_code_flags(parser)
    args = parser.parse_intermixed_args()
    status = 0

    def skip(error: InputError) -> None:
        nonlocal status
        notice(f"error: {error}")
        status = 2

    trained = Run.open(args.run, args.net, args.module).trained
    rows = predictions(trained, args.inputs, args.top_k, args.invert, skip)
    (print_json if args.json else print_csv)(rows)
    return status


if __name__ == "__main__":
    run_command(main)
