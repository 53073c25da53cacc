import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import fcnn_lightning

from .nets import SHORT

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def train_briefly(train, config, overrides=None, **given):
    return train(config, SHORT | (overrides or {}), **given)


@pytest.mark.slow
def test_the_examples_of_the_manual_learn_and_give_the_net_back(monkeypatch, capsys):
    page = PAGE.read_text().partition("## Under your own Trainer")[0]
    Path("examples.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    monkeypatch.setattr(fcnn_lightning, "train", partial(train_briefly, fcnn_lightning.train))
    made = runpy.run_path("examples.py")
    for name in ("run", "focal", "mixup", "one_cycle"):
        assert made[name].result["test_accuracy"] > 0.3
    assert any("train/acc" in point for point in made["mixup"].metrics)
    assert isinstance(made["my_net"], made["MyNet"]) and torch.equal(made["logits"], made["same_logits"])
    assert not re.search("WARNING: (MyNet|Focal|Mixup|OneCycle)", capsys.readouterr().err)
