"""List the commands."""

import sys

COMMANDS = """\
usage: python -m fcnn_lightning.COMMAND [--help]

  fit       train a net; run it again to resume
  evaluate  score a run: accuracy, loss, per-class figures, confusion matrix
  predict   classify pictures or a data set
  export    write a run as one ONNX or PT2 file
  report    write an HTML page about a run or a sweep
  sweep     train a grid or a search of settings over several seeds, and compare them
  compare   put any runs in one table and one figure
  diagnose  say why your own training script is slow
  bench     measure this machine against the alternatives"""

if __name__ == "__main__":
    misused = sys.argv[1:] not in ([], ["-h"], ["--help"])
    print(COMMANDS, file=sys.stderr if misused else sys.stdout)
    sys.exit(2 if misused else 0)
