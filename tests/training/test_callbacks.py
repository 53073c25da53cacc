"""Callbacks do in a run what they do under Lightning's own Trainer, or are refused at the start."""

import inspect
import logging
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelPruning
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fcnn_lightning import FCNNClassifier, InputError, run_sweep

from ..recipes import weights
from .own_code import (
    BATCHES,
    EPOCHS,
    TINY,
    assert_has_weights_of,
    assert_resumes_exactly,
    fit,
    under_lightning,
    validation_accuracy,
)


class ThawInSecondEpoch(stock.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.first_layer)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.first_layer, optimizer)


class WithBackbone(FCNNClassifier):
    @property
    def backbone(self):
        return self.first_layer


def in_second_epoch(action):
    return LambdaCallback(on_train_epoch_start=lambda trainer, module: trainer.current_epoch == 1 and action(module))


def set_learning_rate(module, rate=0.004):
    module.trainer.optimizers[0].param_groups[0]["lr"] = rate


def pruning(**options):
    return ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False, **options)


# Each changes the weights. With it stand the model's settings that make it a harder case.
MEDDLERS = {
    "EarlyStopping": (lambda: EarlyStopping("val/loss", min_delta=9, patience=1), {}),
    "BaseFinetuning": (ThawInSecondEpoch, {"schedule": "linear"}),
    "ModelPruning": (pruning, {"members": 2}),
    "pruning after validation": (lambda: pruning(use_global_unstructured=False, prune_on_train_epoch_end=False), {}),
    "WeightAveraging": (stock.WeightAveraging, {"batch_norm": True}),
    "EMAWeightAveraging": (lambda: stock.EMAWeightAveraging(decay=0.9), {"whitening": 1.0}),
    "a learning rate": (lambda: in_second_epoch(set_learning_rate), {"schedule": "linear"}),
    "a frozen layer": (lambda: in_second_epoch(lambda module: module.first_layer.requires_grad_(False)), {}),
    "eval mode": (lambda: in_second_epoch(lambda module: module.net.eval()), {"batch_norm": True}),
}
WATCHERS = {
    "Callback": Callback,
    "Checkpoint": stock.Checkpoint,
    "DeviceStatsMonitor": stock.DeviceStatsMonitor,
    "LambdaCallback": LambdaCallback,
    "LearningRateMonitor": lambda: stock.LearningRateMonitor(log_momentum=True),
    "ModelCheckpoint": lambda: stock.ModelCheckpoint(monitor="train/loss", every_n_train_steps=7, save_last=True),
    "ModelSummary": stock.ModelSummary,
    "ProgressBar": stock.ProgressBar,
    "BasePredictionWriter": stock.BasePredictionWriter,
    "SpikeDetection": lambda: stock.SpikeDetection(atol=9),
    "ThroughputMonitor": lambda: stock.ThroughputMonitor(lambda batch: len(batch[1]), window_size=3),
    "Timer": lambda: stock.Timer("01:00:00:00"),
    "TQDMProgressBar": stock.TQDMProgressBar,
}
REFUSED = {
    "BackboneFinetuning": stock.BackboneFinetuning,
    "BatchSizeFinder": stock.BatchSizeFinder,
    "GradientAccumulationScheduler": lambda: stock.GradientAccumulationScheduler({1: 2}),
    "LearningRateFinder": stock.LearningRateFinder,
    "OnExceptionCheckpoint": lambda: stock.OnExceptionCheckpoint("."),
    "StochasticWeightAveraging": lambda: stock.StochasticWeightAveraging(0.01),
}
NEED_RICH = {"RichModelSummary", "RichProgressBar"}  # which we do not install; their base classes are tested


def test_every_callback_that_lightning_ships_is_tried_here():
    assert set(stock.__all__) <= {*MEDDLERS, *WATCHERS, *REFUSED, *NEED_RICH}


@pytest.mark.parametrize("name", MEDDLERS)
def test_a_callback_changes_the_weights_as_under_lightning(name):
    make, model = MEDDLERS[name]
    run = fit(model=model, callbacks=[make()])
    assert_has_weights_of(run, under_lightning(callbacks=[make()], model=model))
    assert not torch.equal(weights(run.path), weights(fit(model=model).path))
    assert run.result["val_accuracy"] == pytest.approx(validation_accuracy(run))


@pytest.mark.slow
@pytest.mark.parametrize("name", MEDDLERS)
def test_a_run_with_a_callback_resumes_exactly(name):
    make, model = MEDDLERS[name]
    assert_resumes_exactly(fit(model=model, callbacks=[make()]), lambda: [make()], model=model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EarlyStopping", "BaseFinetuning", "ModelPruning", "WeightAveraging"])
def test_a_used_callback_acts_as_a_new_one(name):
    make, model = MEDDLERS[name]
    used = make()
    first, again = (fit(model=model, callbacks=[used], run_dir=folder) for folder in ("first", "again"))
    assert torch.equal(weights(first.path), weights(again.path))


def test_an_early_stopping_from_another_trainer_starts_afresh():
    used = EarlyStopping("val/loss", patience=1)
    under_lightning(callbacks=[used])
    assert fit(callbacks=[used]).result["epochs"] == EPOCHS


def test_a_used_timer_times_the_new_run():
    timer = stock.Timer()
    fit(callbacks=[timer], run_dir="first")
    elapsed = []
    look = LambdaCallback(on_train_epoch_end=lambda *_: elapsed.append(timer.time_elapsed()))
    fit(callbacks=[timer, look])
    assert 0 < elapsed[0] < elapsed[1]


def test_a_used_callback_of_the_users_keeps_its_state_with_a_notice(capsys):
    class Counting(Callback):
        def __init__(self):
            self.epochs = 0

        def on_train_epoch_end(self, trainer, pl_module):
            self.epochs += 1

    counting = Counting()
    for folder in ("first", "again"):
        fit(callbacks=[counting], run_dir=folder)
    assert counting.epochs == 2 * EPOCHS
    assert "Your Counting has served an earlier run, which changed its epochs" in capsys.readouterr().err


def test_callbacks_that_only_watch_do_their_work_and_change_nothing(caplog, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    watchers = {name: make() for name, make in WATCHERS.items() if name != "ProgressBar"}  # only one bar is allowed
    run = fit(callbacks=list(watchers.values()))
    assert torch.equal(weights(run.path), weights(fit().path))
    logged = {name for row in run.metrics for name, value in row.items() if value is not None}
    assert {"lr-SGD", "lr-SGD-momentum", "train/device/samples_per_sec"} <= logged
    assert any(name.startswith("DeviceStatsMonitor") for name in logged)
    assert torch.load(watchers["ModelCheckpoint"].best_model_path, weights_only=True)["global_step"] % 7 == 0
    assert "Trainable params" in caplog.text and "GPU available" not in caplog.text
    assert f"{BATCHES}/{BATCHES}" in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["Checkpoint", "ProgressBar"])
def test_a_base_class_alone_is_accepted(name):
    assert fit(callbacks=[WATCHERS[name]()]).finished


def test_a_verbose_callback_is_heard(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    fit(callbacks=[EarlyStopping("val/loss", verbose=True), stock.ModelCheckpoint(monitor="val/loss", verbose=True)])
    assert "Metric val/loss improved" in caplog.text and "saving model to" in caplog.text


@pytest.mark.parametrize("name", REFUSED)
def test_a_callback_that_cannot_work_is_refused_before_anything_is_written(name):
    with pytest.raises(InputError, match=f"{name} is not supported here: .*FastTrainer"):
        fit(callbacks=[REFUSED[name]()], run_dir="run")
    assert not Path("run").exists()


def test_backbone_finetuning_works_with_a_module_that_has_a_backbone():
    run = fit(module=WithBackbone, callbacks=[stock.BackboneFinetuning(1)])
    assert_has_weights_of(run, under_lightning(WithBackbone, [stock.BackboneFinetuning(1)]))


def test_pruning_with_its_default_resets_is_as_under_lightning():
    make = partial(ModelPruning, "l1_unstructured", amount=0.2)
    assert_has_weights_of(fit(callbacks=[make()]), under_lightning(callbacks=[make()]))


def test_weight_averaging_copies_a_model_that_is_fitted_to_the_data():
    run = fit(model={"whitening": 1.0, "class_weights": "balanced"}, callbacks=[stock.WeightAveraging()])
    assert run.result["val_accuracy"] == pytest.approx(validation_accuracy(run))
    assert run.result["test_accuracy"] > 0.4


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("execution", ["auto", "stock"])
def test_a_learning_rate_of_0_from_a_callback_halts_training(hook, execution):
    def halt(trainer, module, *_):
        if trainer.global_step >= BATCHES:
            set_learning_rate(module, 0.0)

    halted = fit({"execution": execution}, callbacks=[LambdaCallback(**{hook: halt})])
    assert torch.equal(weights(halted.path), weights(fit({"execution": execution, "trainer.max_epochs": 1}).path))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_a_learning_rate_that_is_set_for_every_batch_overrules_the_schedule(hook):
    steady = LambdaCallback(**{hook: lambda trainer, module, *_: set_learning_rate(module)})
    run = fit(model={"schedule": "linear"}, callbacks=[steady])
    rates = [row["lr"] for row in run.metrics if row.get("lr") is not None]
    assert rates[1:] == pytest.approx([0.004] * (BATCHES * EPOCHS - 1))


@pytest.mark.parametrize(
    "hook",
    [
        name
        for name in inspect.signature(LambdaCallback).parameters
        if "batch" in name or "before" in name or "after" in name
    ],
)
def test_each_batch_hook_of_a_lambda_callback_is_called_as_under_lightning(hook):
    calls = Counter()
    fit(callbacks=[LambdaCallback(**{hook: lambda *_: calls.update(["run"])})])
    trained = under_lightning(callbacks=[LambdaCallback(**{hook: lambda *_: calls.update(["Lightning"])})])
    trained.trainer.test(trained, datamodule=trained.trainer.datamodule, verbose=False)
    assert calls["run"] == calls["Lightning"]


def test_a_frozen_layer_stays_as_it_is_in_bf16(monkeypatch):
    monkeypatch.setattr("fcnn_lightning.hardware.has_native_bf16", lambda device: True)
    bf16 = {"trainer.precision": "bf16-mixed"}
    frozen, one_epoch = fit(bf16, callbacks=[MEDDLERS["a frozen layer"][0]()]), fit(bf16 | {"trainer.max_epochs": 1})
    first, last = zip(*(run.model.net.layers for run in (frozen, one_epoch)))
    assert torch.equal(first[0].weight, first[1].weight) and not torch.equal(last[0].weight, last[1].weight)


def test_draws_at_the_start_of_an_epoch_are_repeated_by_a_resumed_run():
    def make():
        return [LambdaCallback(on_train_epoch_start=lambda _, module: set_learning_rate(module, np.random.rand() / 50))]

    assert_resumes_exactly(fit(callbacks=make()), make)


def test_the_loggers_experiment_is_tensorboards_writer():
    def draw(trainer, module):
        writer, step = trainer.logger.experiment, trainer.global_step
        writer.add_histogram("weights", module.first_layer.weight, step)
        writer.add_image("unit", module.first_layer.weight[0].view(1, 28, 28), step)
        writer.add_scalar("mine", trainer.current_epoch, step)
        writer.add_text("note", "fine", step)
        writer.flush()

    run = fit(callbacks=[LambdaCallback(on_train_epoch_end=draw)])
    events = EventAccumulator(str(run.path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("mine")] == [(20, 0), (40, 1), (60, 2)]
    assert events.Histograms("weights") and events.Images("unit") and events.Tensors("note/text_summary")


@pytest.mark.parametrize(
    ("monitor", "mode", "advice"), [("val/acc", "min", "max"), ("val/loss", "max", "min"), ("val/acc", "max", None)]
)
def test_a_mode_that_prefers_worse_scores_gets_a_warning(monitor, mode, advice, capsys):
    fit({"trainer.max_epochs": 1}, callbacks=[EarlyStopping(monitor, mode=mode)])
    said = capsys.readouterr().err
    assert f'Give it mode="{advice}"' in said if advice else "mode=" not in said


def test_a_sweep_gets_that_warning_too(capsys):
    stopping = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/acc"}}
    run_sweep(
        {"base": "cpu", "set": TINY | {"trainer.max_epochs": 1, "trainer.callbacks": [stopping]}, "seeds": [0, 1]},
        "out",
    )
    assert capsys.readouterr().err.count('Give it mode="max"') == 1


def test_a_state_that_could_not_be_loaded_again_is_named():
    class Remembering(Callback):
        def state_dict(self):
            return {"losses": np.zeros(3)}

    with pytest.raises(InputError, match=r"the state of .*Remembering holds more than tensors"):
        fit(callbacks=[Remembering()])


def test_extending_without_the_callback_that_changed_the_optimizer_gets_a_message():
    with pytest.raises(InputError, match="callback"):
        fit(callbacks=[ThawInSecondEpoch()]).extend(1)


def test_model_checkpoint_knows_its_best_file_when_the_run_is_found_finished():
    used, new = (stock.ModelCheckpoint(monitor="val/loss") for _ in range(2))
    run = fit(callbacks=[used])
    best = used.best_model_path, used.best_model_score
    assert Path(best[0]).resolve().parent == run.path.resolve() / "checkpoints"
    for saver in (used, new):
        assert fit(callbacks=[saver]).path == run.path
        assert (saver.best_model_path, saver.best_model_score) == best
    fit(callbacks=[new], run_dir="other")
    assert Path(best[0]).exists() and Path(new.best_model_path).parent.parent.name == "other"


def test_the_trainers_log_dir_is_the_run_folder():
    write = LambdaCallback(on_train_end=lambda trainer, _: Path(trainer.log_dir, "mine.txt").touch())
    assert (fit(callbacks=write).path / "mine.txt").exists()


def test_a_callback_that_the_module_brings_is_checked_too():
    class Accumulating(FCNNClassifier):
        def configure_callbacks(self):
            return REFUSED["GradientAccumulationScheduler"]()

    with pytest.raises(InputError, match="GradientAccumulationScheduler is not supported"):
        fit(module=Accumulating)


@pytest.mark.parametrize(
    ("callback", "message"),
    [(EarlyStopping, "Pass an instance"), (stock.Timer({"seconds": 0}), "before its first update")],
)
def test_a_callback_with_which_nothing_can_train_gets_a_message(callback, message):
    with pytest.raises(InputError, match=message):
        fit(callbacks=[callback])
