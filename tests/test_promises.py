"""What was released keeps working. The files in `stored` were written by a release, and are never made anew."""

import inspect
import json
import re
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch

import fcnn_lightning
from fcnn_lightning import Run, hardware, run_sweep, train
from fcnn_lightning.settings.identity import identity_of, short_hash
from fcnn_lightning.settings.parsing import from_python

from .commands import call
from .recipes import snapshot, weights

STORED = Path(__file__).parent / "stored"
RELEASED = json.loads((STORED / "released.json").read_text())


@pytest.fixture
def stored(sample):
    """A copy of the format-1 folders, and the 7x7 images that the whitened ones were trained on."""
    train, test = sample.train, sample.test
    x_train, x_test = train.images[:, 2::4, 2::4], test.images[:, 2::4, 2::4]
    np.savez("small.npz", x_train=x_train, y_train=train.labels, x_test=x_test, y_test=test.labels)
    return shutil.copytree(STORED / "format-1", Path("stored"))


@pytest.mark.parametrize("name", RELEASED["names"])
def test_released_names_take_their_arguments_as_before(name):
    found, before = attrgetter(name)(fcnn_lightning), RELEASED["names"][name]
    assert name.partition(".")[0] in fcnn_lightning.__all__
    if before is None:  # a property or an exception
        return
    parameters = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
    now = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
    positional = [entry for entry in before if entry[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert all(entry in now for entry in before)
    assert all(entry[2] is not None for entry in now if entry not in before)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_released_flags_are_still_there(command):
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"--[\w.]*\w", call(command, "--help")[1]))


def test_released_defaults_keep_their_values():
    assert from_python(None, {}).values.items() >= RELEASED["defaults"].items()


@pytest.mark.parametrize("preset", RELEASED["presets"])
def test_released_presets_keep_their_values_and_their_folders(preset, sample):
    settings = from_python(preset, {})
    assert settings.values == from_python(None, {}).values | RELEASED["presets"][preset]
    assert short_hash(identity_of(settings, sample)) == RELEASED["folders_on_the_sample"][preset]


@pytest.mark.parametrize("name", ["finished", "whitened", "waves-finished", "decay-finished"])
def test_a_finished_run_of_format_1_opens_whole_and_is_left_as_it_is(name, stored):
    source = "sample" if name == "finished" else "small.npz"
    before, run = snapshot(stored / name), Run.open(stored / name)
    assert run.evaluate(source).accuracy == run.result["test_accuracy"] > 0.3
    assert run.metrics[-1]["test/acc"] == run.result["test_accuracy"]
    assert train(run.path / "config.yaml", {"data.source": source}, run_dir=run.path).result == run.result
    assert run.export("model.pt2").exists() and run.plot().axes[0].lines
    assert snapshot(stored / name) == before


@pytest.mark.parametrize("prefix", ["", "waves-", "decay-"])
def test_an_interrupted_run_of_format_1_resumes_to_the_weights_that_its_release_reached(prefix, stored, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: False)  # that release ran bf16-mixed in fp32
    finished, interrupted = stored / f"{prefix}finished", stored / f"{prefix}interrupted"
    source = {"data.source": "small.npz" if prefix else "sample"}
    for folder in (interrupted, "afresh"):
        assert train(finished / "config.yaml", source, run_dir=folder).report().exists()
        torch.testing.assert_close(weights(folder), weights(finished), atol=1e-3, rtol=0)


def test_a_run_that_began_in_fp32_for_want_of_bf16_goes_on_in_it(stored, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: True)
    finished, folder = stored / "decay-finished", stored / "decay-interrupted"
    assert (
        train(finished / "config.yaml", {"data.source": "small.npz"}, run_dir=folder).result["precision"]
        == "bf16-mixed"
    )
    torch.testing.assert_close(weights(folder), weights(finished), atol=0.05, rtol=0)


def test_a_sweep_of_format_1_needs_no_new_trial(stored):
    (trial,) = (path for path in (stored / "sweep").iterdir() if path.is_dir())
    before = snapshot(trial)
    assert call("report", stored / "sweep")[0] == 0
    assert run_sweep(stored / "sweep.yaml", stored / "sweep").rows[0]["seeds"] == 1
    assert [snapshot(path) for path in (stored / "sweep").iterdir() if path.is_dir()] == [before]
