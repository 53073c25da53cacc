import types

import pytest
import torch
from lightning import Trainer
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from fcnn_lightning import FashionMNISTDataModule, FCNNClassifier, RunFailed, train
from fcnn_lightning.training.cuda_graph import CudaGraph
from fcnn_lightning.training.replay import Replay
from fcnn_lightning.training.timetable import Timetable

from ..recipes import NOISY, SMALL, weights
from .tape import TapeGraph, taping

BATCH, EPOCHS = 200, 2  # 2,750 rows: three whole stretches, then one whole and one ragged batch
TIMETABLE = Timetable(2750, BATCH, 14, 1, 28, 8, 1, (), 0, fast=True)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
RECIPE = {"hidden_size": 16, "lr": 0.1, "nesterov": True, "weight_decay": 1e-3, "schedule": "linear", "warmup": 0.25}
RECIPE |= {"dropout": 0.2, "label_smoothing": 0.1, "pixel_power": 0.5, "fused": True}
TARGETS = [("cpu", TapeGraph), pytest.param("cuda", CudaGraph, marks=pytest.mark.gpu)]


def parts(**changes):
    torch.manual_seed(0)
    return FCNNClassifier(**RECIPE | changes), FashionMNISTDataModule("sample", batch_size=BATCH, flip=0.5, seed=0)


def fit(device="cpu", precision="32-true", fast=True, graph=None, **changes):
    model, data = parts(**changes)
    data.edges = TIMETABLE.edges if fast else None
    strategy = Replay(torch.device("cuda:0" if device == "cuda" else device), TIMETABLE, graph) if fast else "auto"
    options = {"precision": precision, "strategy": strategy, "num_sanity_val_steps": 0}
    trainer = Trainer(accelerator=device, devices=1, max_epochs=EPOCHS, **options, **QUIET)
    trainer.fit(model, data)
    return parameters_to_vector(model.parameters()).detach(), trainer


def by_hand(device, precision):
    model, data = parts()
    net, batches = model.net.to(device), data.train_dataloader()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9, nesterov=True, weight_decay=1e-3, fused=True)
    for epoch in range(EPOCHS):
        batches.steps.set_epoch(epoch)
        for n, (images, labels) in enumerate(batches):
            progress = (epoch * 14 + n + 0.5) / 28
            optimizer.param_groups[0]["lr"] = 0.1 * min(progress / 0.25, (1 - progress) / 0.75)
            inputs = images.to(device).float().sqrt() * (2 / 255**0.5) - 1
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16-mixed"):
                loss = F.cross_entropy(net(inputs), labels.to(device), label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return parameters_to_vector(net.parameters()).detach().cpu()


def assert_same(ones, others, device="cpu", rounding=0):
    torch.testing.assert_close(ones, others, rtol=0, atol=rounding if device == "cpu" else 2e-3)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("device", "graph"), TARGETS)
def test_replay_equals_eager_stock_lightning_and_a_hand_written_loop(device, graph, precision):
    replayed, trainer = fit(device, precision, graph=graph)
    assert trainer.strategy.graphed.trusted
    assert trainer.global_step == 28
    assert trainer.strategy.graphed.graph is None
    assert_same(replayed, fit(device, precision)[0], device)
    assert_same(replayed, fit(device, precision, fast=False)[0], device)
    assert_same(replayed, by_hand(device, precision), device, rounding=1e-6 if precision == "32-true" else 1e-3)


@pytest.mark.parametrize("changes", [{"momentum": 0.0}, {"num_layers": 0}, {"whitening": 1.0, "distance_decay": 0.01}])
def test_every_whole_stretch_after_the_first_is_replayed(changes, even_rounding):
    graph = TapeGraph(None)
    assert_same(fit(graph=lambda _: graph, **changes)[0], fit(fast=False, **changes)[0])
    assert graph.replays == 3 * EPOCHS - 1


class FrozenRate(TapeGraph):
    def capture(self, work):
        outputs = super().capture(work)
        for _, _, kwargs, _ in self.tape.calls:
            if "lr" in kwargs:
                kwargs["lr"] = kwargs["lr"].clone()
        return outputs


class WrongBias(TapeGraph):
    """Only the ten biases of the output layer go wrong."""

    def replay(self):
        super().replay()
        next(args[0][-1] for op, args, _, _ in self.tape.calls if "fused_sgd" in str(op)).add_(1e-3)


class FailingTwice(TapeGraph):
    def capture(self, work):
        try:
            raise RuntimeError("the cause")
        finally:
            raise RuntimeError("a previous error during capture")


def failing(base):
    class Failing(base):
        def capture(self, work):
            return super().capture(lambda: work()[0].sum().item())

    return Failing


@pytest.mark.parametrize(
    ("device", "graph", "message"),
    [
        ("cpu", FrozenRate, "gave other weights"),
        ("cpu", WrongBias, "gave other weights"),
        ("cpu", FailingTwice, "could not be captured (the cause)"),
        ("cpu", failing(TapeGraph), "could not be captured"),
        pytest.param(
            "cuda",
            failing(CudaGraph),
            "could not be captured (CUDA error: operation not permitted",
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_a_faulty_graph_is_dropped_and_the_run_goes_on_unharmed(device, graph, message, capsys):
    found, trainer = fit(device, graph=graph)
    assert message in capsys.readouterr().err
    assert not trainer.strategy.graphed.trusted
    assert_same(found, fit(device)[0], device)


def test_a_resumed_run_captures_again_and_ends_with_the_same_weights():
    whole = train("cpu", NOISY, run_dir="whole")
    with taping():
        assert not train("cpu", NOISY | {"trainer.max_time": "00:00:00:00"}, run_dir="cut").finished
        assert train("cpu", NOISY, run_dir="cut").result["execution"] == "graph"
    assert torch.equal(weights("cut"), weights(whole.path))


def test_divergence_is_not_blamed_on_the_graph(capsys):
    with taping(), pytest.raises(RunFailed, match="diverged"):
        train("cpu", NOISY | {"model.lr": 1000, "model.weight_decay": 1000, "model.warmup": 0})
    assert "CUDA graph" not in capsys.readouterr().err


def test_python_sends_at_most_20_of_the_quick_recipes_updates(monkeypatch):
    sent, loss = [], FCNNClassifier.objective
    monkeypatch.setattr(FCNNClassifier, "objective", lambda *given: sent.append(1) or loss(*given))
    with taping():  # 287 updates, the last of them ragged, as on the full set
        result = train(
            "cpu", SMALL | {"data.batch_size": 9, "data.val_size": 420, "trainer.max_epochs": 1, "model.lr": 0.01}
        ).result
    assert (result["updates"], result["execution"], len(sent)) == (287, "graph", 15)


def test_the_speed_leaves_out_the_warm_up_and_the_capture(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now

    class Slow(TapeGraph):
        def capture(self, work):
            clock.now += 1000
            return super().capture(work)

        def replay(self):
            clock.now += 1
            super().replay()

    monkeypatch.setattr("fcnn_lightning.training.meter.time", clock)
    with taping(Slow):
        result = train("cpu", SMALL | {"trainer.max_epochs": 1, "val_points": 0}).result
    assert (result["setup_seconds"], result["update_seconds"]) == (1003, 10)
    assert result["images_per_second"] == (2750 - 16 * 48) / 10


@pytest.mark.gpu
@pytest.mark.parametrize(("flag", "execution"), [("auto", "graph"), ("eager", "eager")])
def test_a_gpu_run_replays_unless_told_not_to(flag, execution):
    result = train("a100", NOISY | {"execution": flag}).result
    assert (result["device"], result["execution"]) == ("cuda", execution)
    assert result["test_accuracy"] > 0.6


@pytest.mark.gpu
def test_a_run_begun_on_a_gpu_resumes_on_the_cpu():
    assert not train("a100", NOISY | {"trainer.max_time": "00:00:00:00"}, run_dir="run").finished
    assert train("cpu", NOISY, run_dir="run").result["updates"] == 116
