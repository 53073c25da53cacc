import csv
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from fcnn_lightning import InputError, Run, run_sweep, train
from fcnn_lightning.data import sources
from fcnn_lightning.settings.yaml_files import PRESETS, read_yaml
from fcnn_lightning.training.launch import launch

from ..commands import call, torchrun
from ..recipes import SMALL, snapshot, weights

FIXED = SMALL | {"trainer.max_epochs": 1}
SPEC = {"base": "cpu", "set": FIXED, "grid": {"model.num_layers": [1, 2]}, "seeds": [0, 1]}


def trials():
    return sorted(path for path in Path("out").iterdir() if path.is_dir())


def test_trials_are_ordinary_runs_and_the_data_is_read_once(monkeypatch):
    reads, load = [], sources.load_source
    monkeypatch.setattr(sources, "_last", {})
    monkeypatch.setattr(sources, "load_source", lambda *given: reads.append(given) or load(*given))
    Path("mine.yaml").write_text(yaml.safe_dump(SPEC))
    status, out, err = call("sweep", "--config", "mine.yaml", "--sweep_dir", "out")
    assert (status, len(reads), len(trials())) == (0, 1, 4)
    assert "seed noise" in out and "left" in err
    alone = train("cpu", FIXED | {"model.num_layers": 2, "seed_everything": 1})
    assert torch.equal(weights(trials()[3]), weights(alone.path))
    with open("out/summary.csv") as file:
        rows = list(csv.DictReader(file))
    mean = sum(Run.open(path).result["val_accuracy"] for path in trials()[:2]) / 2
    assert (len(rows), float(rows[0]["val_accuracy"])) == (2, pytest.approx(mean))
    assert Path("out/summary.md").read_text().startswith("| model.num_layers | seeds |")
    assert "seed noise" in Path(call("report", "out")[1].strip()).read_text()


def test_again_it_runs_only_what_is_missing():
    run_sweep(SPEC | {"seeds": [0]}, "out")
    kept, broken = trials()
    before, expected = snapshot(kept), weights(broken)
    shutil.move(broken, "old")
    train("old/config.yaml", {"trainer.max_time": "00:00:00:00"}, run_dir=broken)
    sweep = run_sweep(SPEC | {"grid": {"model.num_layers": [0, 1, 2]}}, "out")
    assert snapshot(kept) == before
    assert torch.equal(weights(broken), expected)
    assert [row["seeds"] for row in sweep.rows] == [2, 2, 2]


def test_a_diverged_trial_is_marked_and_a_budget_stops_cleanly():
    spec = SPEC | {"grid": {"model.weight_decay": [1000, 0]}, "seeds": [0]}
    assert "needs a GPU" in run_sweep(SPEC | {"grid": {"trainer.precision": ["bf16"]}, "seeds": [0]}, "other").summary()
    assert "2 trial(s) are unfinished" in run_sweep(spec, "out", max_seconds=0).verdict
    rows = run_sweep(spec, "out").rows
    assert [(row["diverged"], row["winner"], row["val_accuracy_ci95"]) for row in rows] == [
        (1, False, None),
        (0, True, None),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"model.dropout": [0, 2]}}, "model.dropout is 2"),
        ({"grid": {"data.val_size": [10, 9999]}}, "9,999"),
        ({"grid": {"data.val_size": [0]}}, "chosen on validation"),
        ({"grid": {"trainer.limit_val_batches": [0]}}, "chosen on validation"),
        ({"grid": {"trainer.precision": [32, 64]}}, "precision"),
        ({"grid": {"model.dropout": [0.1, "1e-1"]}}, "twice"),
        ({"grid": {"model.dropout": 0.1}}, "must be a list"),
        ({"grid": {"model.lr": [0.1]}}, "both set and grid"),
        ({"grid": {"model.depth": [1]}}, "unknown setting"),
        ({"seeds": 3}, "must be a list"),
        ({"seeds": [1, 1]}, "different"),
        ({"seed": [1]}, "unknown key seed"),
    ],
)
def test_the_whole_grid_is_checked_before_anything_is_written(change, message):
    with pytest.raises(InputError, match=message):
        run_sweep(SPEC | change, "out")
    assert not Path("out").exists()


def test_ranks_share_out_the_trials():
    Path("mine.yaml").write_text(yaml.safe_dump(SPEC | {"seeds": [0, 1, 2]}))
    done = torchrun("-m", "fcnn_lightning.sweep", "--config=mine.yaml", "--sweep_dir=out")
    assert done.returncode == 0, done.stderr
    assert (done.stderr.count(": validation"), done.stdout.count("Best on validation")) == (6, 1)
    assert "unfinished" not in done.stdout
    assert torch.equal(weights(trials()[0]), weights(train("cpu", FIXED | {"model.num_layers": 1}).path))


def test_a_trial_that_another_rank_has_just_finished_is_not_announced_again(monkeypatch, capsys):
    def overtaken(*args, **options):
        launch(*args, **options)
        return launch(*args, **options)

    monkeypatch.setattr("fcnn_lightning.sweeps.runner.launch", overtaken)
    assert [row["seeds"] for row in run_sweep(SPEC | {"seeds": [0]}, "out").rows] == [1, 1]
    assert ": validation" not in capsys.readouterr().err


def test_the_shipped_sweep_gives_a_verdict_on_depth():
    shipped = read_yaml(PRESETS / "sweeps" / "depth.yaml")
    sweep = run_sweep(shipped | {"set": {"data.source": "sample", "model.hidden_size": 16}}, "out")
    assert [(row["model.num_layers"], row["seeds"]) for row in sweep.rows] == [(1, 3), (1, 3), (2, 3), (2, 3)]
    assert "seed noise" in sweep.verdict
