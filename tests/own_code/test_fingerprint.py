"""What counts as an edit of the user's code, and what does not."""

import ast
import itertools
import linecache
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from torch import nn

from fcnn_lightning.own_code.fingerprint import fingerprint

SOURCE = '''
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

SCALE, UNUSED, DEVICE = 2.0, 1, "cpu"
WEIGHTS = torch.tensor([1.0, 2.0])
OPTIONS = {"noise": 0.1}
seen, calls = [], 0


@dataclass
class Config:
    shift: float = 0.5
    folder: str = "logs"


config = Config(0.25, "here")


def bend(x, slope=0.1, power=1):
    return torch.where(x > 0, x, slope * x) ** power


@torch.no_grad()
def noise(x):
    return torch.randn_like(x) * OPTIONS["noise"]


squash = partial(bend, power=3)
first, second = lambda x: x + 1, lambda x: x - 1


class Block(nn.Module):
    gain = 1.5

    @staticmethod
    def mix(a, b):
        return a + b

    def forward(self, x):
        return self.mix(x, squash(x)) * self.gain


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.block, self.drop, self.width = Block(), nn.Dropout(0.3), width

    def forward(self, x):
        """The logits."""
        global calls
        calls += 1
        seen.append(len(x))
        if self.training and calls > 100:
            x = x + noise(x)
        rows = [first(row) for row in x.to(DEVICE) if row.dtype in {torch.half, torch.float}]
        return self.block(torch.stack(rows)) * SCALE * WEIGHTS + config.shift
'''
EDITS = [
    *[("2.0, 1,", "3.0, 1,"), ("[1.0, 2.0]", "[2.0, 1.0]"), ('"noise": 0.1', '"noise": 0.2'), ("0.25", "0.75")],
    *[("slope=0.1", "slope=0.2"), ("x > 0", "x < 0"), ("randn_like", "rand_like"), ("power=3", "power=5")],
    *[("gain = 1.5", "gain = 2.5"), ("a + b", "a - b"), ("width=8", "width=9"), ("0.3", "0.4"), ("> 100", "> 200")],
    *[("first, second =", "second, first ="), ("x + 1", "x + 2")],
]
NO_EDITS = [
    *[("\nfrom data", "# A comment\n\n\nfrom data"), ("The logits.", "Scores."), ("2.0, 1,", "2.0, 5,")],
    *[('"cpu"', '"cuda:0"'), ("[], 0", "[7], 12"), ('"here"', '"there"'), ("return a + b", "return (a +  # sum\n b)")],
]
numbers = itertools.count()


def without_a_file(source):
    exec(source, names := {"__name__": "__main__"})
    return names["Net"]


def from_a_notebook(source):
    """IPython keeps a cell's text in linecache, and compiles each statement by itself."""
    name, names = f"<ipython-input-{next(numbers)}>", {"__name__": "__main__"}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), name, "exec"), names)
    return names["Net"]


def imported(source):
    (path := Path(f"mine{next(numbers)}.py").absolute()).write_text(source)
    exec(compile(source, path, "exec"), names := {"__name__": "__main__"})
    return names["Net"]


@pytest.mark.parametrize("load", [imported, without_a_file, from_a_notebook])
def test_edits_change_the_fingerprint_and_comments_and_state_do_not(load):
    original = fingerprint(load(SOURCE))
    changed = [(old, new) for old, new in EDITS + NO_EDITS if fingerprint(load(SOURCE.replace(old, new))) != original]
    assert all(old in SOURCE for old, _ in EDITS + NO_EDITS)
    assert changed == EDITS


def test_it_is_the_same_in_every_python_and_in_a_notebook():
    assert fingerprint(imported(SOURCE)) == fingerprint(from_a_notebook(SOURCE)) == "28494601"


def test_a_file_that_was_edited_but_not_imported_again_is_not_taken_for_the_code_that_runs():
    old_text, new_text = SOURCE.replace("a + b", "a * b"), SOURCE.replace("a + b", "a / b")
    running = imported(old_text)
    Path(running.forward.__code__.co_filename).write_text(new_text)
    assert fingerprint(running) != fingerprint(imported(new_text))


def test_the_arguments_of_an_instance_count():
    net = imported(SOURCE)
    assert fingerprint(net(4)) == fingerprint(net(4)) != fingerprint(net(5))
    assert len({fingerprint(nn.Sequential(nn.Linear(2, 2), nn.Dropout(p))) for p in (0.1, 0.1, 0.2)}) == 2
    assert len({fingerprint(LambdaCallback(on_fit_end=lambda *_, n=n: n)) for n in (1, 1, 2)}) == 2
    used = EarlyStopping("val/loss", patience=2)
    used.wait_count = 2
    assert fingerprint(used) == fingerprint(EarlyStopping("val/loss", patience=2))
    assert fingerprint(used) != fingerprint(EarlyStopping("val/loss"))
