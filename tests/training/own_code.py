"""What the tests of the user's modules and callbacks share."""

import pytest
import torch
from lightning import Trainer

from fcnn_lightning import FashionMNISTDataModule, FCNNClassifier, train

from ..recipes import ONE_SAVE, curves, weights

MODEL = {"num_layers": 1, "hidden_size": 16, "lr": 0.02}
DATA = {"source": "sample", "batch_size": 24, "train_size": 470, "val_size": 100}
BATCHES, EPOCHS = 20, 3  # a run can be saved before an epoch's first batch, and before its 17th
TINY = (
    {f"model.{name}": value for name, value in MODEL.items()}
    | {f"data.{name}": value for name, value in DATA.items()}
    | {"trainer.max_epochs": EPOCHS, "trainer.accelerator": "cpu", "trainer.precision": "32-true"}
)


def fit(changes=None, model=None, **options):
    changed = {f"model.{name}": value for name, value in (model or {}).items()}
    return train(None, TINY | changed | (changes or {}), **options)


def column(run, name):
    return {row["step"]: row[name] for row in run.metrics if row.get(name) is not None}


def under_lightning(module=FCNNClassifier, callbacks=(), model=None):
    """The same training under a plain Trainer, with none of a run's callbacks. Returns the module."""
    torch.manual_seed(0)
    trained = module(**MODEL | (model or {}))
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=list(callbacks), num_sanity_val_steps=0, **off)
    trainer.fit(trained, datamodule=FashionMNISTDataModule(**DATA, seed=0))
    return trained


def assert_has_weights_of(run, module):
    """Up to the rounding of a fused optimizer."""
    stored = torch.load(run.path / "last.ckpt", weights_only=True)["state_dict"]
    for name, expected in module.net.state_dict().items():
        torch.testing.assert_close(stored[f"net.{name}"], expected, atol=2e-5, rtol=1e-3)
    assert run.evaluate().accuracy == pytest.approx(run.result["test_accuracy"], abs=0.002)


def validation_accuracy(run):
    """Of the model that is loaded from the run."""
    data = FashionMNISTDataModule(**DATA)
    held_out = data.images.train[data.rows.val]
    return run.model(held_out.images).argmax(1).eq(held_out.labels).float().mean().item()


def assert_resumes_exactly(whole, make_callbacks=list, changes=None, **options):
    """Stop at every chance, and go on with new callbacks, as a new process would."""
    changes, launches = (changes or {}) | ONE_SAVE, 1
    while not (cut := fit(changes, run_dir="cut", callbacks=make_callbacks(), **options)).finished:
        launches += 1
        assert launches <= 2 * EPOCHS
    assert launches >= 3
    assert torch.equal(weights(cut.path), weights(whole.path))
    for name in {name for row in curves(whole) for name in row}:
        assert column(cut, name) == pytest.approx(column(whole, name), rel=1e-6), name
