"""`final_weights: best`. The reference is a run that ends at the best epoch, and so has its weights as its last."""

from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping

from fcnn_lightning import FCNNClassifier, InputError, Run, train
from fcnn_lightning.training.checkpoints import Checkpoints

from ..recipes import ONE_SAVE, weights

EPOCHS = 4


class Forgets(FCNNClassifier):
    """From the third epoch on, it is taught the wrong classes."""

    def is_misled(self):
        return self.current_epoch >= 2

    def objective(self, logits, labels):
        return super().objective(logits, (labels + 1) % 10 if self.is_misled() else labels)


class ForgetsAtOnce(Forgets):
    def is_misled(self):
        return self.global_step >= 9


LAST = {
    "module": f"{__name__}:Forgets",
    "data.source": "sample",
    "data.train_size": 480,
    "data.batch_size": 24,
    "model.hidden_sizes": [16],
    "model.batch_norm": True,
    "model.lr": 0.03,
    "trainer.accelerator": "cpu",
    "trainer.max_epochs": EPOCHS,
}
BEST = LAST | {"final_weights": "best"}


def validated(run):
    return [point for point in run.metrics if "val/acc" in point and "val/part" not in point]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("final_weights")


@pytest.fixture(scope="module")
def last(folder):
    return train(None, LAST, run_dir=folder / "last")


@pytest.fixture(scope="module")
def best(folder):
    return train(None, BEST, run_dir=folder / "best")


@pytest.fixture(scope="module")
def reference(folder):
    return train(None, LAST | {"trainer.max_epochs": 2}, run_dir=folder / "reference")


def assert_same_model(run, reference):
    assert torch.equal(weights(run.path), weights(reference.path))
    assert run.result["best_epoch"] == reference.result["epochs"]
    for key in ("val_accuracy", "test_accuracy", "checksum"):
        assert run.result[key] == reference.result[key]


def test_the_best_epoch_gives_the_scores_and_the_predictions(best, last, reference, sample):
    assert_same_model(best, reference)
    assert best.result["epochs"] == EPOCHS
    assert [point["val/acc"] for point in validated(best)] == [point["val/acc"] for point in validated(last)]
    opened, images = Run.open(best.path), sample.test.images[:50]
    assert opened.evaluate().accuracy == reference.result["test_accuracy"] != last.result["test_accuracy"]
    assert opened.predict(images) == reference.predict(images) != last.predict(images)


@pytest.mark.slow
def test_the_best_epoch_is_reported_and_exported(best, reference, sample):
    page = best.report("report.html").read_text()
    assert f"classifies {reference.result['test_accuracy']:.2%}" in page
    assert f"with the weights of epoch {reference.result['epochs']}" in page
    pixels = sample.test.images[:50].float()
    best.export("model.pt2", "pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(pixels), reference.model(pixels))


def test_under_the_default_the_summary_names_the_best_epoch_and_the_setting(last, reference):
    peak = f"Epoch {reference.result['epochs']} was the best on validation, at {reference.result['val_accuracy']:.2%}"
    assert peak in last.summary() and "set final_weights to best" in last.summary()


@pytest.mark.slow
def test_it_survives_a_stop_at_every_chance(reference):
    launches = next(n for n in range(1, 30) if train(None, BEST | ONE_SAVE, run_dir="cut").finished)
    assert launches > EPOCHS
    assert_same_model(Run.open("cut"), reference)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_saved", [False, True])
def test_it_survives_a_kill_before_or_after_the_last_checkpoint(is_saved, reference, monkeypatch):
    save_finished = Checkpoints.save_finished

    def die(self, trainer):
        if is_saved:
            save_finished(self, trainer)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Checkpoints, "save_finished", die)
        train(None, BEST | {"checkpoint_seconds": 0}, run_dir="cut")
    assert not Path("cut/result.json").exists()
    assert_same_model(train(None, BEST, run_dir="cut"), reference)


def test_more_epochs_go_on_from_the_last_weights_and_keep_the_best_of_all(best, last, reference):
    longer = best.extend(1)
    assert validated(longer)[-1]["val/loss"] == validated(last.extend(1))[-1]["val/loss"]
    assert_same_model(longer, reference)
    assert_same_model(train(None, BEST | {"trainer.max_epochs": 1}).extend(2), reference)


def test_a_better_epoch_from_before_the_setting_is_not_passed_over_in_silence(last):
    run = train(None, BEST | {"trainer.max_epochs": EPOCHS + 1, "ckpt_path": str(last.path / "last.ckpt")})
    assert "those of epoch 5. Epoch 2 was better" in run.summary()


def test_early_stopping_ends_with_its_best_epoch(reference):
    run = train(None, BEST, callbacks=[EarlyStopping("val/acc", mode="max", patience=1)])
    assert_same_model(run, reference)
    assert "stopped early, after epoch 3 of 4. The model and its scores are those of epoch 2" in run.summary()


def test_the_best_validation_may_lie_within_an_epoch():
    run = train(None, BEST | {"trainer.val_check_interval": 3, "trainer.max_epochs": 2}, module=ForgetsAtOnce)
    peak = max(validated(run), key=lambda point: point["val/acc"])
    ended_there = train(None, LAST | {"trainer.max_steps": int(peak["step"])}, module=ForgetsAtOnce)
    assert peak["step"] < 18 and torch.equal(weights(run.path), weights(ended_there.path))
    star = run.plot().axes[1].lines[-1]
    assert star.get_xydata().tolist() == [[peak["step"] / 20, run.result["val_accuracy"]]]


class Wipe(Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 2:
            for weight in pl_module.parameters():
                torch.nn.init.zeros_(weight)


def test_an_ensembles_members_are_scored_at_its_best_epoch():
    ensemble = {"model.members": 2, "module": None}
    run = train(None, BEST | ensemble, callbacks=[Wipe()])
    reference = train(None, LAST | ensemble | {"trainer.max_epochs": 2})
    assert_same_model(run, reference)
    for key in ("member_val_accuracies", "member_test_accuracies"):
        assert run.result[key] == reference.result[key]


def test_without_validation_images_there_is_no_best():
    with pytest.raises(InputError, match="no validation images"):
        train(None, BEST | {"data.val_size": 0})
