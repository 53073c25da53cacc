"""Say why a PyTorch or Lightning training script is slow. The script really runs, and is stopped after a while."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from .console import run_command
from .diagnosis.script import run_script
from .diagnosis.session import diagnose_call
from .errors import InputError
from .storage import write_json


def main() -> int:
    parser = argparse.ArgumentParser("python -m fcnn_lightning.diagnose", description=__doc__)
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the findings and measurements here")
    parser.add_argument("--updates", type=int, default=200, help="stop after this many updates")
    parser.add_argument("--seconds", type=float, default=10, help="or after this many seconds of training")
    parser.add_argument("--timeout", type=float, default=120, help="seconds allowed besides, for starting up")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    args = parser.parse_args()
    if not args.script.is_file():
        raise InputError(f"there is no script at {args.script}")
    if args.script.suffix == ".ipynb":
        raise InputError(f"{args.script} is a notebook. Inside it, use fcnn_lightning.diagnose_call(your_function).")
    script, output = args.script.absolute(), args.json and args.json.absolute()  # the script may change folder
    sys.argv = [str(args.script), *args.arguments]
    sys.path.insert(0, str(script.parent))
    with redirect_stdout(sys.stderr):
        diagnosis = diagnose_call(lambda: run_script(script), args.updates, args.seconds, args.timeout)
    print(diagnosis)
    if output:
        write_json(output, diagnosis.as_dict())
    return 1 if diagnosis.measurements.crash else 0


if __name__ == "__main__":
    run_command(main)
