import json
from pathlib import Path

import torch
from PIL import Image

from fcnn_lightning import FCNN
from fcnn_lightning.benchmark import checkup, contenders, peers, suite
from fcnn_lightning.benchmark.contenders import Contender

from ..commands import call
from ..recipes import SMALL


def test_the_command_writes_every_part(monkeypatch):
    monkeypatch.setattr(suite, "QUICK_ROWS", 256)
    monkeypatch.setattr(suite, "QUICK_MODULE_ROWS", 320)
    monkeypatch.setattr(suite, "BATCH_SIZES", (256,))
    monkeypatch.setattr(contenders, "NAIVE_ROWS", 4)
    monkeypatch.setattr("fcnn_lightning.benchmark.race.QUICK_SECONDS", 0.1)
    for module in (suite, contenders):
        monkeypatch.setattr(module, "MEMBERS", (1, 4))
    status, out, _ = call("bench", "--quick", "--source=sample", "--rounds=1")
    figures = json.loads(Path("bench/bench.json").read_text())
    epochs = {entry["name"]: entry for entry in figures["epochs"]}
    assert status == 0 and len(epochs) == 11
    assert epochs["naive"]["extrapolated"] and "extrapolated" in out
    assert bool(epochs["graph replay"]["not_run"]) != torch.cuda.is_available()
    assert all(bool(entry["not_run"]) != bool(entry["seconds"]) for entry in epochs.values())
    assert figures["time_to_accuracy"][0]["mean_test_accuracy"] > 0.7
    assert figures["versions"]["torch"] in torch.__version__
    assert [stack["members"] for stack in figures["stacks"] if stack["nets_per_second"]] == [1, 4]
    assert out.index("Time to 90%") < out.index("An epoch of") and "cut short" in out
    assert Image.open("bench/ladder.png").format == Image.open("bench/time-to-90.png").format == "PNG"


def test_rounds_are_interleaved_and_short_epochs_are_scaled():
    clock = iter([1, 10, 9, 20, 2, 30])
    lineup = [Contender("peers", name, rows, lambda: next(clock)) for name, rows in (("a", 100), ("b", 50))]
    found = suite.time_epochs(lineup, 3, 100)
    assert [(entry["median"], entry["extrapolated"]) for entry in found] == [(2, False), (40, True)]


def test_the_peers_train_the_same_net():
    assert [p.shape for p in peers.make_net().parameters()] == [p.shape for p in FCNN().parameters()]


def test_the_checkup_is_one_table_that_names_a_failed_test(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["checkup", "tests.xml"])
    cases = '<testcase name="a"/><testcase name="b"><failure/></testcase><testcase name="c"><skipped/></testcase>'
    Path("tests.xml").write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    assert checkup.main() == 1
    lines = [[cell.strip() for cell in line.split("|")[1:3]] for line in capsys.readouterr().out.splitlines()]
    assert lines[3:5] == [["gpu tests", "1 passed, 1 failed, 1 skipped"], ["failed", "b"]]
    assert "nothing was checked" in lines[2][1]
    assert "of sample in" in checkup.measure("cpu", SMALL)
