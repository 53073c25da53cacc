import sys
from pathlib import Path

import pytest
import torch
from lightning import LightningModule

from fcnn_lightning import FCNNClassifier, InputError, Run, run_sweep, train

from ..commands import call
from ..recipes import flags, weights
from .nets import SHORT, Flat


class Doubled(FCNNClassifier):
    def objective(self, logits, labels):
        return 2 * super().objective(logits, labels)


PLAIN_SGD = SHORT | {"model.weight_decay": 0.0}


def test_a_doubled_loss_trains_as_a_doubled_learning_rate_does_and_is_extended_so():
    mine, plain = train("cpu", PLAIN_SGD, module=Doubled), train("cpu", PLAIN_SGD | {"model.lr": 0.02})
    torch.testing.assert_close(weights(mine.path), weights(plain.path))
    torch.testing.assert_close(weights(mine.extend(1).path), weights(plain.extend(1).path))
    with pytest.raises(InputError, match=r"Run.open\(path, module=Doubled\)"):
        Run.open(mine.path).extend(2)


def test_a_module_on_the_command_line_and_in_a_sweep():
    Path("doubling.py").write_text(f"from {__name__} import Doubled")
    assert call("fit", "--config=cpu", *flags(SHORT), "--module=doubling.py:Doubled", "--run_dir=run")[0] == 0
    del sys.modules["doubling"]
    assert call("evaluate", "run")[0] == 0 and "doubling" not in sys.modules
    sweep = run_sweep({"base": "cpu", "set": SHORT, "seeds": [0, 1]}, "out", module=Doubled)
    assert sweep.best_run.result.get("stacked", 1) == 1
    assert torch.equal(weights(sweep.best_run.path), weights("run"))


class NoKeywords(FCNNClassifier):
    def __init__(self):
        super().__init__()


class NoDefault(FCNNClassifier):
    def __init__(self, alpha, **settings):
        super().__init__(**settings)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Flat, "not a subclass of FCNNClassifier. Pass a plain nn.Module as the net"),
        (LightningModule, "FastTrainer"),
        (Doubled(hidden_size=4), "Pass the class itself"),
        (NoKeywords, r"cannot take them .* \*\*settings"),
        (NoDefault, "alpha"),
        ("nowhere:Mine", "module nowhere:Mine cannot be imported"),
    ],
)
def test_a_wrong_module_is_refused_before_anything_is_written(module, message):
    with pytest.raises(InputError, match=message):
        train("cpu", SHORT, module=module, run_dir="run")
    assert not Path("run").exists()
