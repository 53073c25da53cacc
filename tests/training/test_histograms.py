"""`histograms: true`, read back with TensorBoard's own reader."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from fcnn_lightning import FashionMNISTDataModule, FCNNClassifier, train

from ..recipes import NOISY, ONE_SAVE, SMALL, curves, weights

ON = {"histograms": True}
NAMES = [f"layers.{layer}.{kind}" for layer in range(3) for kind in ("weight", "bias")]


def events(run):
    return EventAccumulator(str(run.path), {"histograms": 0}).Reload()


def histograms(run):
    read = events(run)
    return {tag: [(e.step, e.histogram_value) for e in read.Histograms(tag)] for tag in read.Tags()["histograms"]}


def last_dead_shares(run):
    read = events(run)
    return [read.Scalars(tag)[-1].value for tag in sorted(read.Tags()["scalars"]) if tag.startswith("dead_units/")]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return train("cpu", NOISY | ON, run_dir=tmp_path_factory.mktemp("histograms") / "run")


def test_each_validation_point_has_all_weights_and_gradients(watched):
    found = histograms(watched)
    assert set(found) == {f"{kind}/{name}" for kind in ("weights", "gradients") for name in NAMES}
    validated = [point["step"] for point in watched.metrics if "val/acc" in point]
    assert len(validated) == 10 and all([step for step, _ in each] == validated for each in found.values())
    for name, weight in watched.model.net.named_parameters():
        _, last = found[f"weights/{name}"][-1]
        assert (last.num, last.min, last.max) == (weight.numel(), weight.min().item(), weight.max().item())


def test_they_change_neither_the_weights_nor_the_replay(watched):
    plain = train("cpu", NOISY)
    assert torch.equal(weights(watched.path), weights(plain.path))
    assert curves(watched) == curves(plain)
    assert watched.result["replayed_updates"] > 100  # of 116
    assert not histograms(plain)


@pytest.mark.parametrize("execution", ["auto", "eager", "stock"])
def test_the_gradient_is_the_one_that_made_the_update(execution):
    """Plain SGD at a learning rate of 1/8, so the last update moved each weight by an eighth of its gradient."""
    sgd = SMALL | {"model.momentum": 0, "model.lr": 0.125, "execution": execution, "trainer.accelerator": "cpu"}
    before, after = (train(None, sgd | ON | {"trainer.max_steps": steps}) for steps in (19, 20))
    found = histograms(after)
    for name in NAMES:
        gradient = 8 * (before.model.net.get_parameter(name) - after.model.net.get_parameter(name))
        step, last = found[f"gradients/{name}"][-1]
        wanted = 20, gradient.min().item(), gradient.max().item(), gradient.square().sum().item()
        assert (step, last.min, last.max, last.sum_squares) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.slow
def test_a_resumed_run_has_each_histogram_once(watched):
    cut = next(run for _ in range(20) if (run := train("cpu", NOISY | ON | ONE_SAVE, run_dir="cut")).finished)
    assert histograms(cut) == histograms(watched)


def test_an_extended_run_has_those_of_its_own_epochs(watched):
    steps = [step for step, _ in histograms(watched.extend(1))["weights/layers.0.weight"]]
    assert steps == sorted(set(steps)) and steps[-1] == 3 * 58


@pytest.mark.parametrize("changes", [{}, {"model.mirror": True}, {"model.members": 2}])
def test_dead_units_are_those_that_never_fire(changes):
    run = train(None, SMALL | ON | changes | {"model.lr": 0.15, "trainer.max_epochs": 1})
    data = FashionMNISTDataModule("sample")
    x, wanted = run.model.preprocess(data.images.train.images[data.rows.val]), []
    for layer in run.model.net.layers[:-1]:
        x = torch.relu(x @ layer.weight.mT + layer.bias[..., None, :])
        wanted.append((x == 0).all(-2).float().mean().item())
    assert wanted[0] > 0 and last_dead_shares(run) == pytest.approx(wanted)


class OutputFirst(nn.Module):
    """Its layers are not defined in the order of their use. 3 of 8 units are dead, and then 2 of 4."""

    def __init__(self):
        super().__init__()
        self.output, self.second, self.first = nn.Linear(4, 10), nn.Linear(8, 4), nn.Linear(784, 8)
        with torch.no_grad():
            self.first.bias.copy_(torch.tensor([-50] * 3 + [5] * 5))
            self.second.bias.copy_(torch.tensor([-50] * 2 + [20] * 2))

    def forward(self, x):
        return self.output(self.second(self.first(x.flatten(1)).relu()).relu())


class NormalisedFirst(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.BatchNorm1d(784), OutputFirst())


class Subclass(FCNNClassifier):
    def training_step(self, batch, batch_idx):
        return self.objective(self(batch[0]), batch[1])


@pytest.mark.parametrize(("net", "module"), [(OutputFirst, None), (NormalisedFirst, Subclass)])
def test_the_hidden_layers_of_an_own_net_are_counted_in_the_order_of_their_use(net, module):
    run = train("cpu", SMALL | ON | {"model.lr": 0.0, "trainer.max_steps": 8}, net=net, module=module)
    assert last_dead_shares(run) == [3 / 8, 2 / 4]
