import csv
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from fcnn_lightning import InputError, Run, run_sweep, train
from fcnn_lightning.data import sources
from fcnn_lightning.settings.parsing import parse_once
from fcnn_lightning.settings.yaml_files import PRESETS, read_yaml
from fcnn_lightning.sweeps.plan import Planner
from fcnn_lightning.sweeps.spec import check_spec
from fcnn_lightning.training.launch import launch_trials

from ..commands import call, torchrun
from ..recipes import SMALL, snapshot, weights

FIXED = SMALL | {"trainer.max_epochs": 1}
SPEC = {"base": "cpu", "set": FIXED, "grid": {"model.num_layers": [1, 2]}, "seeds": [0, 1]}


def trials():
    return sorted(path for path in Path("out").iterdir() if path.is_dir())


@pytest.mark.slow
def test_trials_are_ordinary_runs_and_the_data_is_read_once(monkeypatch):
    reads, load = [], sources.load_source
    monkeypatch.setattr(sources, "_last", {})
    monkeypatch.setattr(sources, "load_source", lambda *given: reads.append(given) or load(*given))
    Path("mine.yaml").write_text(yaml.safe_dump(SPEC))
    status, out, err = call("sweep", "--config", "mine.yaml", "--sweep_dir", "out")
    assert (status, len(reads), len(trials())) == (0, 1, 4)
    assert "seed noise" in out and "left" in err
    alone = train("cpu", FIXED | {"model.num_layers": 2, "seed_everything": 1})
    torch.testing.assert_close(weights(trials()[3]), weights(alone.path), atol=1e-4, rtol=0)
    with open("out/summary.csv") as file:
        rows = list(csv.DictReader(file))
    mean = sum(Run.open(path).result["val_accuracy"] for path in trials()[:2]) / 2
    assert (len(rows), float(rows[0]["val_accuracy"])) == (2, pytest.approx(mean))
    assert Path("out/summary.md").read_text().startswith("| model.num_layers | seeds |")
    assert "seed noise" in Path(call("report", "out")[1].strip()).read_text()


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_diverged_trial_is_marked_and_a_budget_stops_cleanly():
    spec = SPEC | {"grid": {"model.weight_decay": [1000, 0]}, "seeds": [0]}
    assert (
        "needs a GPU"
        in run_sweep(SPEC | {"grid": {"trainer.precision": ["16-mixed"]}, "seeds": [0]}, "other").summary()
    )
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
        ({"base": None}, "base is empty"),
        ({"seeds": list(range(100_000))}, "number of trials"),
        ({"grid": {"model.num_layers": [1]}, "set": {"model.hidden_size": 10**10}}, "model.hidden_size"),
        ({"grid": {"trainer.max_time": ["soon"]}}, "DD:HH:MM:SS"),
        ({"variants": {"a": {"model.num_layers": 3}}}, "both the variant a and grid"),
        ({"variants": {"a": None, "b": {"model.lr": 0.05}}}, "twice"),
        ({"variants": {"a": {"base": "nothing"}}}, "neither a file nor a preset"),
        ({"folds": 1}, "folds is 1"),
        ({"folds": 2.5}, "whole number"),
        ({"folds": 10**9}, "number of trials"),
        ({"folds": 2, "grid": {"data.fold": [0, 1]}}, "chosen by the sweep"),
        ({"folds": 2, "grid": {"data.val_size": [100]}}, "does not go with data.folds"),
        ({"stack": 0}, "stack is 0"),
        ({"keep": "none"}, "all or best"),
        ({"search": {"trials": 2, "space": {"model.dropout": [0]}}}, "in place of grid"),
        ({"grid": None, "search": {"trials": 2, "space": {"model.dropout": {"low": 0, "high": 2}}}}, "dropout is 2"),
        ({"grid": None, "search": {"trials": 2, "space": {"model.warmup": {"low": 0.2, "high": 0.1}}}}, "high end"),
        ({"seed": [1]}, "unknown key seed"),
    ],
)
def test_the_whole_grid_is_checked_before_anything_is_written(change, message):
    with pytest.raises(InputError, match=message):
        run_sweep(SPEC | change, "out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_ranks_share_out_the_trials():
    Path("mine.yaml").write_text(yaml.safe_dump(SPEC | {"seeds": [0, 1, 2]}))
    done = torchrun("-m", "fcnn_lightning.sweep", "--config=mine.yaml", "--sweep_dir=out")
    assert done.returncode == 0, done.stderr
    assert (done.stderr.count(": validation"), done.stdout.count("Best on validation")) == (6, 1)
    assert "unfinished" not in done.stdout
    alone = train("cpu", FIXED | {"model.num_layers": 1})
    torch.testing.assert_close(weights(trials()[0]), weights(alone.path), atol=1e-4, rtol=0)
    assert Run.open(trials()[0]).result["stacked"] == 3


def test_a_trial_that_another_rank_has_just_finished_is_not_announced_again(monkeypatch, capsys):
    def overtaken(*args, **options):
        launch_trials(*args, **options)
        return launch_trials(*args, **options)

    monkeypatch.setattr("fcnn_lightning.sweeps.runner.launch_trials", overtaken)
    assert [row["seeds"] for row in run_sweep(SPEC | {"seeds": [0]}, "out").rows] == [1, 1]
    assert ": validation" not in capsys.readouterr().err


@pytest.mark.slow
def test_the_shipped_sweep_gives_a_verdict_on_depth():
    shipped = read_yaml(PRESETS / "sweeps" / "depth.yaml")
    sweep = run_sweep(shipped | {"set": {"data.source": "sample", "model.hidden_size": 16}}, "out")
    assert [(row["model.num_layers"], row["seeds"]) for row in sweep.rows] == [(1, 3), (1, 3), (2, 3), (2, 3)]
    assert "seed noise" in sweep.verdict


def test_two_grids_in_one_folder_each_get_their_own_table(monkeypatch):
    def meanwhile(*given):
        monkeypatch.undo()
        monkeypatch.chdir(folder)
        run_sweep(SPEC | {"grid": {"model.num_layers": [0]}, "seeds": [0]}, "out")
        return launch_trials(*given)

    folder = Path.cwd()
    monkeypatch.setattr("fcnn_lightning.sweeps.runner.launch_trials", meanwhile)
    assert [row["model.num_layers"] for row in run_sweep(SPEC | {"seeds": [0]}, "out").rows] == [1, 2]


def test_a_trial_that_runs_out_of_memory_is_named_and_tried_again(capsys):
    spec = {"base": "cpu", "set": FIXED, "variants": {"huge": {"model.hidden_size": 10**9}, "small": None}}
    for _ in range(2):
        sweep = run_sweep(spec, "out")
        assert [(row["failed"], row["seeds"]) for row in sweep.rows] == [(1, 0), (0, 1)]
        assert re.search(r"variant=huge\S+: out of memory", capsys.readouterr().err)
    assert "out of memory" in Path("out/summary.md").read_text()


@pytest.mark.slow
def test_variants_may_be_presets_and_users_names_stay_text():
    name = "=$a$ _b_ ~c~ <i>"
    variants = {name: {"model.hidden_sizes": [16, 8]}, "usual": {"base": "baseline", "data.num_workers": 0}}
    sweep = run_sweep({"base": "cpu", "set": FIXED, "variants": variants, "grid": {"model.dropout": [0, 0.1]}}, "out")
    assert [(row["variant"], row["parameters"]) for row in sweep.rows] == [(name, 12_786)] * 2 + [("usual", 26_506)] * 2
    assert Run.open(trials()[-1]).config["model.whitening"] == 0 and "whitening=0.0" in sweep.summary()
    assert r"=\$a\$ \_b\_ \~c\~ \<i\>" in Path("out/summary.md").read_text()
    assert f"'{name}," in Path("out/summary.csv").read_text() and "<i>" not in sweep.report().read_text()


@pytest.mark.slow
def test_ten_thousand_trials_are_planned_without_the_parser_or_a_trainer_for_each(monkeypatch):
    calls = []
    monkeypatch.setattr("fcnn_lightning.sweeps.plan.make_trainer", lambda *given: calls.append("trainer"))
    grid = {"model.label_smoothing": [n / 2500 for n in range(2500)], "model.num_layers": [1, 2]}
    misses = parse_once.cache_info().misses
    planned = Planner(check_spec(SPEC | {"grid": grid}), Path(), Path("out"), 0).grid()
    assert len({trial.run_folder.path.name[-8:] for trial in planned}) == 10_000
    assert calls == ["trainer"] and parse_once.cache_info().misses <= misses + 1


def test_more_ranks_than_gpus_share_them(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert Planner(check_spec({}), Path(), Path("out"), gpu=3).settings({})["trainer.devices"] == [1]


@pytest.mark.slow
def test_the_course_assignment_answers_its_four_questions():
    shipped = read_yaml(PRESETS / "sweeps" / "course.yaml")
    small = {"data.source": "sample", "data.val_size": 2800, "trainer.max_epochs": 1}
    sweep = run_sweep(shipped | {"set": shipped["set"] | small, "seeds": [0]}, "out")
    assert [row["seeds"] for row in sweep.rows] == [1] * 5
    for words in ("hidden_sizes=", "activation=tanh", "optimizer=adam", "batch_norm=True"):
        assert words in sweep.summary()
