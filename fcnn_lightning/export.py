"""Write a run as one file that maps raw 0-255 float pixels (batch, height, width) to logits."""

import argparse

from .api import Run
from .console import run_command
from .own_code.importing import add_own_code_flags


def main() -> None:
    parser = argparse.ArgumentParser("python -m fcnn_lightning.export", description=__doc__)
    parser.add_argument("run", help="a run folder, or a checkpoint")
    parser.add_argument("--format", choices=["onnx", "pt2"], help="by default, the ending of the output")
    parser.add_argument("--output", metavar="FILE", required=True)
    add_own_code_flags(parser)
    args = parser.parse_args()
    print(Run.open(args.run, args.net, args.module).export(args.output, args.format))


if __name__ == "__main__":
    run_command(main)
