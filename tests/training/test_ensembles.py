import pytest
import torch
from lightning import Trainer

from fcnn_lightning import FashionMNISTDataModule, FCNNClassifier, train

from ..recipes import SMALL, weights
from .test_nets import assert_every_path_agrees

BASE = SMALL | {"trainer.max_epochs": 1, "seed_everything": 5, "model.fused": True}
RICH = {
    "data.flip": 0.5,
    "data.shift": 1,
    "model.distance_decay": 0.01,
    "model.batch_norm": True,
    "model.activation": "gelu",
}


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"model.patterns": 20}, RICH])
def test_an_ensemble_is_the_mean_probability_of_the_runs_of_its_seeds(changes, sample):
    run = assert_every_path_agrees(BASE | changes | {"model.members": 3})
    alone = [train("cpu", BASE | changes | {"seed_everything": seed}) for seed in (5, 6, 7)]
    mean = torch.stack([one.model(sample.test.images).softmax(1) for one in alone]).mean(0)
    torch.testing.assert_close(run.model(sample.test.images).softmax(1), mean, atol=1e-3, rtol=0)
    assert run.evaluate().accuracy == run.result["test_accuracy"]
    for stage in ("val", "test"):
        each = [one.result[f"{stage}_accuracy"] for one in alone]
        assert run.result[f"member_{stage}_accuracies"] == pytest.approx(each, abs=0.005)
    assert run.result["parameters"] == 3 * alone[0].result["parameters"] and "members    3" in run.summary()


@pytest.mark.slow
def test_an_ensemble_gets_the_same_batches_through_a_data_loader():
    settings = BASE | RICH | {"model.members": 2, "data.val_size": 2500}
    train("cpu", settings | {"data.resident": False, "data.num_workers": 0}, run_dir="loader")
    run = train("cpu", settings)
    assert torch.equal(weights("loader"), weights(run.path)) and "An ensemble of 2 nets" in run.report().read_text()


def test_mirror_averages_over_an_image_and_its_mirror_image_and_changes_no_weight(sample):
    plain, mirrored = train("cpu", BASE), train("cpu", BASE | {"model.mirror": True})
    images = sample.test.images
    mean = (plain.model(images).softmax(1) + plain.model(images.flip(2)).softmax(1)) / 2
    torch.testing.assert_close(mirrored.model(images).softmax(1), mean)
    assert mirrored.evaluate().accuracy == mirrored.result["test_accuracy"]


def test_an_ensemble_trains_under_a_users_own_trainer():
    trainer = Trainer(
        accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(FCNNClassifier(hidden_size=16, lr=0.05, members=2), FashionMNISTDataModule("sample"))
    assert trainer.callback_metrics["val/acc"] > 0.5


def test_a_long_run_says_at_the_start_how_long_it_will_take(monkeypatch, capsys):
    monkeypatch.setattr("fcnn_lightning.training.progress.LONG_SECONDS", 0)
    monkeypatch.setattr("fcnn_lightning.training.recorder.READ_SECONDS", 0)
    train("cpu", BASE | {"model.members": 2})
    assert capsys.readouterr().err.partition("epoch 1/1")[0].count("training will take about") == 1
