"""Sweeps over the data, over nets of the user's own, and over ensembles."""

import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from torch import nn

from fcnn_lightning import InputError, run_sweep, train
from fcnn_lightning.settings.identity import short_hash
from fcnn_lightning.sweeps.results import Sweep

from ..recipes import weights
from .test_stacks import FIXED, no_pictures, table, trials  # noqa: F401

QUICK = {"base": "cpu", "set": FIXED | {"data.batch_size": 250, "model.lr": 0.05}}
TWO_RATES = {"base": "cpu", "set": FIXED | {"data.batch_size": 250}, "grid": {"model.lr": [0.02, 0.05]}}


def usual():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 16), nn.ReLU(), nn.Linear(16, 10))


def zeroed():
    net = usual()
    nn.init.zeros_(net[1].weight)
    nn.init.zeros_(net[1].bias)
    return net


def drawn_lines(sweep):
    axes = sweep.plot().axes[-1]
    return axes, {bars.get_label(): bars.lines[0].get_xydata().T.tolist() for bars in axes.containers}


def test_folds_give_one_row_a_setting_with_the_mean_and_spread_of_its_folds():
    sweep = run_sweep(TWO_RATES | {"folds": 3}, "out")
    scores = {(run.config["model.lr"], run.config["data.fold"]): run.result["val_accuracy"] for run in trials()}
    assert len(scores) == 6
    for row in sweep.rows:
        each = [scores[row["model.lr"], fold] for fold in range(3)]
        assert (row["folds"], row["seeds"], row["val_accuracy_ci95"]) == (3, 1, None)
        assert (row["val_accuracy"], row["val_accuracy_sd"]) == pytest.approx((fmean(each), stdev(each)))
    assert "Folds are not independent" in str(sweep) and "of 3 folds" in sweep.verdict
    assert "different images" not in str(sweep)
    assert table(Sweep.open("out")) == table(sweep)
    alone = train("cpu", TWO_RATES["set"] | {"model.lr": 0.05, "data.folds": 3, "data.fold": 2})
    torch.testing.assert_close(weights(trials()[-1].path), weights(alone.path), atol=1e-4, rtol=0)


def test_a_sweep_over_the_training_size_is_a_learning_curve():
    sweep = run_sweep(QUICK | {"grid": {"data.train_size": [0.2, None, 100]}}, "out")
    axes, lines = drawn_lines(sweep)
    share, whole, count = (100 * row["val_accuracy"] for row in sweep.rows)
    assert axes.get_xlabel() == "training images"
    assert lines["validation"] == [[100, 550, 2750], pytest.approx([count, share, whole])]
    assert lines["training"][0] == [100, 550, 2750]
    assert "different images" not in str(sweep)


def test_a_numeric_setting_gets_a_line_for_each_value_of_another():
    grid = {"model.weight_decay": [0, 1e-4, 1e-2], "model.activation": ["relu", "tanh"]}
    sweep = run_sweep(QUICK | {"grid": grid}, "out")
    axes, lines = drawn_lines(sweep)
    tanh = [100 * row["val_accuracy"] for row in sweep.rows if row["model.activation"] == "tanh"]
    assert (axes.get_xlabel(), axes.get_xscale()) == ("model.weight_decay", "symlog")
    assert list(lines) == ["activation=relu", "activation=tanh"]
    assert lines["activation=tanh"] == [[0, 1e-4, 1e-2], pytest.approx(tanh)]


def test_a_value_that_diverged_is_named_on_the_axis():
    spec = {"base": "cpu", "set": FIXED | {"model.lr": 0.05}, "grid": {"model.weight_decay": [0, 0.01, 1000]}}
    axes, lines = drawn_lines(run_sweep(spec, "out"))
    assert lines["validation"][0] == [0, 0.01] and "weight_decay=1000.0 diverged" in axes.get_xlabel()


def test_a_net_and_data_from_python_serve_every_trial(sample, capsys):
    data = (sample.train.images[:600], sample.train.labels[:600]), (sample.test.images[:99], sample.test.labels[:99])
    sweep = run_sweep(TWO_RATES, "out", net=usual, data=data)
    assert "do not apply to your own: model.hidden_size" in capsys.readouterr().err
    best = sweep.best_run
    alone = train("cpu", TWO_RATES["set"] | {"model.lr": best.config["model.lr"]}, net=usual, data=data)
    torch.testing.assert_close(weights(best.path), weights(alone.path), atol=1e-5, rtol=0)
    assert best.evaluate().count == 99
    capsys.readouterr()
    run_sweep(TWO_RATES, "out", net=usual, data=data)
    assert "0 to run" in capsys.readouterr().err
    run_sweep(TWO_RATES, "out", net=usual, data=(data[0][0][:500], data[0][1][:500]), max_seconds=0)
    assert "2 to run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"model.dropout": [0, 0.2]}}, "model.dropout describes the built-in net and does not apply"),
        ({"variants": {"a": None, "b": {"model.activation": "tanh"}}}, "model.activation describes the built-in"),
        ({"search": {"trials": 2, "space": {"model.dropout": {"low": 0, "high": 0.5}}}}, "does not apply"),
        ({"grid": {"net": ["a:B", "a:C"]}}, "net= sets it for every trial"),
    ],
)
def test_a_setting_that_an_own_net_ignores_cannot_be_swept(change, message):
    with pytest.raises(InputError, match=message):
        run_sweep(QUICK | change, "out", net=usual)
    assert not Path("out").exists()


def test_nets_that_differ_only_in_their_initial_weights_are_two_rows_in_any_order():
    nets = [f"{__name__}:usual", f"{__name__}:zeroed"]
    sweep = run_sweep(QUICK | {"grid": {"net": nets}}, "out")
    learns, is_stuck = sweep.rows
    assert learns["val_accuracy"] > 0.4 and is_stuck["val_accuracy"] < 0.2
    assert "has a warning" in str(sweep) and "zeroed: WARNING: this is no better than" in str(sweep)
    assert table(run_sweep(QUICK | {"grid": {"net": nets[::-1]}}, "out")) == table(sweep)[::-1]


def test_an_own_nets_trial_is_found_under_the_name_that_the_second_release_gave_it(capsys):
    spec = QUICK | {"grid": {"net": [f"{__name__}:usual"]}}
    run_sweep(spec, "out")
    (trial,) = trials()
    identity = torch.load(trial.path / "last.ckpt")["fcnn_lightning"]["identity"]
    shutil.move(trial.path, f"out/net=usual,seed=0-{short_hash(identity)}")
    capsys.readouterr()
    run_sweep(spec, "out")
    assert "0 to run" in capsys.readouterr().err


@pytest.mark.parametrize(("seeds", "share"), [([0, 1], True), ([0, 2], False)])
def test_ensembles_that_share_members_get_no_interval_and_the_seeds_to_use(seeds, share, capsys):
    sweep = run_sweep(TWO_RATES | {"set": TWO_RATES["set"] | {"model.members": 2}, "seeds": seeds}, "out")
    for text in (capsys.readouterr().err, sweep.summary()):
        assert ("share members" in text and "Use the seeds [0, 2]" in text) == share
    assert [row["val_accuracy_ci95"] is None for row in sweep.rows] == [share, share]
    assert ("no verdict" in sweep.verdict) == share


def test_advice_that_concerns_many_trials_is_given_once(capsys):
    fixed = {key: value for key, value in FIXED.items() if key != "data.batch_size"} | {"model.optimizer": "adam"}
    grid = {"data.batch_size": [500, 1000], "model.lr": [0.1, 0.2]}
    run_sweep({"base": "cpu", "set": fixed, "grid": grid}, "out", max_seconds=0)
    said = capsys.readouterr().err
    assert [said.count(words) for words in ("too few to learn", "suits SGD", "SAMPLE")] == [1, 1, 1]
