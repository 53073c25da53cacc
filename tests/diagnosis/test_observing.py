import json
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from fcnn_lightning import diagnose_call
from fcnn_lightning.benchmark.peers import UsualModule
from fcnn_lightning.examples import slow_script
from fcnn_lightning.training.cuda_graph import CudaGraph

from ..commands import call


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr("fcnn_lightning.diagnosis.stand_in.SECONDS", 0.01)
    monkeypatch.setattr("fcnn_lightning.diagnosis.probes.ROUNDS", 1)
    monkeypatch.setattr("fcnn_lightning.diagnosis.probes.MAX_BATCH", 32)


class Loop:
    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2)).to(device)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9)
        self.loader = DataLoader(TensorDataset(torch.randn(400, 4), torch.randint(2, (400,))), 4, shuffle=True)
        self.device = device

    def __call__(self, updates=100):
        for _, (x, y) in zip(range(updates), self.loader):
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.net(x.to(self.device)), y.to(self.device)).backward()
            self.optimizer.step()

    def state(self):
        momentum = [entry["momentum_buffer"] for entry in self.optimizer.state.values()]
        return [parameters_to_vector([*self.net.state_dict().values(), *momentum]).tolist(), torch.rand(1).item()]


def test_the_example_is_measured_and_its_lines_are_named():
    arguments = (slow_script.__file__, "--source", "sample", "--batch_size", 2)
    status, out, err = call("diagnose", "--json", "out.json", "--updates", 12, *arguments)
    found = json.loads(Path("out.json").read_text())
    m = found["measurements"]
    assert status == 0 and "really runs" in err and "not a fault" in out
    assert (m["updates"], m["batch_size"], m["workers"], m["host_reads"], m["skipped"]) == (12, 2, 2, 1, [])
    assert m["flops_per_image"] == 2 * (2 * 784 * 1024 + 3 * 1024 * 1024 + 3 * 1024 * 10)
    assert all(seconds > 0 for seconds in m["phases"].values())
    assert list(m["model_rates"])[:2] == ["2", "8"]
    assert "loss.item()" in m["lines"]["host-read"] and "batch_size=batch_size" in m["lines"]["loader"]
    assert {"host-sync", "optimizer"} <= {finding["id"] for finding in found["findings"]}


def test_nothing_of_the_users_changes_and_nothing_stays_patched():
    def patched():
        ours = DataLoader.__init__, DataLoader.__iter__, nn.Module.__call__, torch.autograd.backward, torch.save, open
        return ours, dict(vars(torch.Tensor)), threading.active_count()

    (alone := Loop())(10)
    expected, before = alone.state(), (patched(), random.getstate(), np.random.get_state()[1].tolist())
    m = diagnose_call(watched := Loop(), updates=10).measurements
    assert m.model_rates and m.resident_rate and {"data-bound", "fused"} <= set(m.gains)
    assert watched.state() == expected
    assert (patched(), random.getstate(), np.random.get_state()[1].tolist()) == before


def test_an_epochs_last_batch_is_not_taken_for_the_batch_size():
    loop = Loop()
    loop.loader = DataLoader(loop.loader.dataset, 99)
    m = diagnose_call(lambda: [loop() for _ in range(2)]).measurements
    assert (m.updates, m.batch_size, next(iter(m.model_rates))) == (10, 99, 99)


def test_a_loop_without_a_module_is_diagnosed():
    def script():
        for x, _ in Loop().loader:
            (x @ weights).sum().backward()
            optimizer.step()

    optimizer = torch.optim.SGD([weights := torch.zeros(4, 2, requires_grad=True)], 0.1)
    m = diagnose_call(script, updates=20).measurements
    assert (m.batch_size, m.crash, m.skipped) == (4, None, []) and "data-bound" in m.gains


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_lightning_script_is_seen_through(device, sample):
    loader = DataLoader(TensorDataset(sample.train.images / 255, sample.train.labels), 16)
    m = diagnose_call(
        lambda: Trainer(accelerator=device, devices=1, max_epochs=9).fit(UsualModule(), loader), updates=8
    ).measurements
    assert (m.updates, m.batch_size, m.workers, m.crash, m.skipped) == (8, 16, 0, None, [])
    assert min(m.phases[phase] for phase in ("data", "forward", "backward", "optimizer", "trainer", "logging")) > 0
    assert m.host_reads == 0 and m.suited_net == "model"
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize("updates", [5, 100])
def test_the_script_never_gets_to_save_its_model(updates):
    def script():
        try:
            Loop()(updates)
        finally:
            torch.save({}, "model.pt")

    assert diagnose_call(script, updates=10).measurements.updates == min(updates, 10)
    assert not Path("model.pt").exists()


def test_an_existing_model_file_is_not_emptied():
    def script():
        Loop()(5)
        with open("model.pt", "wb") as file:
            torch.save({}, file)

    Path("model.pt").write_text("trained for a week")
    assert "before it could overwrite model.pt" in str(diagnose_call(script))
    assert Path("model.pt").read_text() == "trained for a week"


def test_a_frozen_part_counts_as_work():
    def script():
        while True:
            with torch.no_grad():
                features = frozen(torch.ones(3, 100))
            head(features).sum().backward()
            optimizer.step()

    frozen, head = nn.Linear(100, 10), nn.Linear(10, 2)
    optimizer = torch.optim.Adam(head.parameters())
    assert diagnose_call(script, updates=10).measurements.flops_per_image == 2 * (100 * 10 + 2 * 10 * 2)


def test_accumulation_and_a_loop_without_loader_or_optimizer():
    def script(optimizer):
        for n in range(1, 1000):
            net(torch.ones(3, 4)).sum().backward()
            if optimizer and n % 4 == 0:
                optimizer.step()

    net = nn.Linear(4, 2)
    m = diagnose_call(lambda: script(torch.optim.Adam(net.parameters())), updates=10).measurements
    assert (m.batch_size, m.images_per_update, m.workers, m.plain_sgd) == (3, 12, None, False)
    by_hand = diagnose_call(lambda: script(None), updates=10)
    assert by_hand.measurements.images_per_update == 3 and "no plain DataLoader" in str(by_hand)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_crash_in_evaluation_is_explained_at_its_line(device):
    def script():
        (loop := Loop(device))(3)
        with torch.no_grad():
            loop.net(torch.ones(2, 4))

    finding = diagnose_call(script).findings[0]
    assert finding.id == "device" and "in evaluation" in finding.message
    assert finding.line.endswith("loop.net(torch.ones(2, 4))")


@pytest.mark.gpu
def test_a_gpu_loop_is_timed():
    m = diagnose_call(Loop("cuda"), updates=50).measurements
    assert (m.device, m.skipped) == ("cuda:0", [])
    assert min(m.phases.values()) > 0


@pytest.mark.gpu
def test_a_script_may_capture_a_graph_of_its_own():
    def script():
        def update():
            net(x).sum().backward()
            optimizer.step()

        (graph := CudaGraph(x.device)).warm_up(update)
        graph.capture(update)
        graph.replay()

    net, x = nn.Linear(4, 2).cuda(), torch.ones(3, 4, device="cuda")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    assert diagnose_call(script).measurements.crash is None


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("import sys; assert sys.argv[1:] == ['--json', 'x']", 0, "No training was seen"),
        ("x = 1\n1 / 0", 1, "script.py:2: 1 / 0"),
        ("!pip install x\nif True:\n    %time 1\nx = (7\n% 4)\nassert x == 3", 0, "No training was seen"),
        ("get_ipython().system('pip install x')", 0, "No training was seen"),
        ("def (", 1, "SyntaxError"),
        ("raise SystemExit(3)", 1, "exited with 3"),
    ],
)
def test_scripts_that_do_not_train(source, status, words):
    Path("script.py").write_text(source)
    found, out, _ = call("diagnose", "script.py", "--json", "x")
    assert found == status and words in out


def test_a_script_that_hangs_is_stopped():
    assert "stopped after 0.2 seconds" in str(diagnose_call(lambda: time.sleep(600), seconds=0.1, timeout=0.1))
