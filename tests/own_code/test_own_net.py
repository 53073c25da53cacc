import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fcnn_lightning import InputError, Run, run_sweep, train

from ..commands import call
from ..recipes import flags
from .nets import SHORT, Flat, convolutional


def test_an_own_net_on_the_command_line_is_never_imported_by_a_folder():
    Path("mine.py").write_text(
        "from torch import nn\nopen('imported', 'a').write('x')\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
    )
    assert call("fit", "--config=cpu", *flags(SHORT), "--net=mine:net", "--run_dir=run")[0] == 0
    del sys.modules["mine"]
    status, _, err = call("evaluate", "run")
    assert (status, Path("imported").read_text()) == (2, "x") and "--net module:" in err
    assert "What the first layer looks for" in Path(call("report", "run", "--net", "mine:net")[1].strip()).read_text()
    assert run_sweep({"base": "run/config.yaml", "seeds": [0, 1]}, "out").best_run.evaluate().count == 1000
    del sys.modules["mine"]


def test_an_edited_net_is_another_run(capsys):
    def make(activation):
        return type("Mine", (Flat,), {"forward": lambda self, x: self.out(activation(self.hidden(x.flatten(1))))})

    first, again, edited = (train("cpu", SHORT, net=make(f)) for f in (torch.relu, torch.relu, torch.tanh))
    assert first.path == again.path != edited.path
    Run.open(first.path, net=make(torch.tanh)).evaluate()
    assert "computes something else" in capsys.readouterr().err
    with pytest.raises(InputError, match="another net"):
        Run.open(first.path, net=convolutional).evaluate()


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (
            lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 7)),
            r"the shape \(3, 7\) for 3 images; expected \(3, 10\)",
        ),
        (lambda: nn.Linear(784, 10), r"failed on floats of shape \(batch, 1, height, width\)"),
        (nn.Linear, "without arguments"),
        (lambda: 3, "expected a torch.nn.Module"),
        ("nowhere:Net", "cannot be imported"),
    ],
)
def test_a_wrong_net_is_refused_before_anything_is_written(net, message):
    with pytest.raises(InputError, match=message):
        train("cpu", SHORT, net=net, run_dir="run")
    assert not Path("run").exists()
