import csv
import re

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import DeviceStatsMonitor, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import metadata
from torch.nn import functional as F

from fcnn_lightning import train
from fcnn_lightning.data.images import hold_out

from ..recipes import NOISY, SMALL, weights

ONE_EPOCH = SMALL | {"trainer.max_epochs": 1}


def curve(run, tag):
    return {int(row["step"]): row[tag] for row in run.metrics if tag in row}


def test_tensorboard_gets_curves_against_real_updates_and_the_settings(run):
    events = EventAccumulator(str(run.path)).Reload()
    tags = events.Tags()["scalars"]
    assert {"train/acc", "val/loss", "lr", "speed/images_per_s", "system/memory_mb", "system/gflops"} <= set(tags)
    assert [event.step for event in events.Scalars("train/loss")] == list(range(2, 4 * 58 + 1, 2))
    assert {58, 116, 174, 232} < {event.step for event in events.Scalars("val/acc")}
    assert events.Scalars("test/acc")[0].value == pytest.approx(run.result["test_accuracy"])
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(content).hparams["model.lr"].number_value == 0.05


def test_tensorboard_opens_on_accuracy_and_loss_and_charts_both_stages_together(run):
    events = EventAccumulator(str(run.path)).Reload()
    tags = events.Tags()["scalars"]
    assert sorted({tag.partition("/")[0] for tag in tags})[:2] == ["accuracy", "loss"]
    assert events.Scalars("loss/validation") == events.Scalars("val/loss")
    layout = layout_pb2.Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    shown = [
        [t for t in tags if any(re.match(p, t) for p in chart.multiline.tag)] for chart in layout.category[0].chart
    ]
    assert shown == [["train/loss", "val/loss"], ["train/acc", "val/acc"]]


def test_gflops_are_the_speed_times_the_nets_work(run):
    work = 2 * (2 * 784 * 128 + 3 * 128 * 128 + 3 * 128 * 10)
    speeds = [speed * work / 1e9 for speed in curve(run, "speed/images_per_s").values()]
    assert list(curve(run, "system/gflops").values()) == pytest.approx(speeds, rel=1e-2)


@pytest.mark.parametrize(
    "changes",
    [
        *({"trainer.max_epochs": epochs} for epochs in (1, 2, 7, 11)),
        {"trainer.max_epochs": 1, "data.batch_size": 90},
        {"trainer.max_epochs": 3, "trainer.check_val_every_n_epoch": 3},
        {"trainer.max_steps": 40},
        {"trainer.accumulate_grad_batches": 2},
    ],
)
def test_a_run_has_at_least_eight_validation_points(changes):
    run = train("cpu", SMALL | changes)
    steps = [row["step"] for row in run.metrics if "val/acc" in row and "val/loss" in row]
    assert 8 <= len(steps) <= 14 and steps == sorted(set(steps))
    assert steps[-1] == run.result["updates"]


class Watcher(Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        self.seen.append((trainer.global_step, trainer.callback_metrics["val/acc"].item()))


def test_the_points_change_neither_weights_nor_identity_nor_what_callbacks_see():
    with_points = train("cpu", NOISY, callbacks=[one := Watcher()])
    without = train("cpu", NOISY | {"val_points": 0}, callbacks=[other := Watcher()], run_dir="without")
    assert with_points.result["execution"] == "eager" and list(curve(without, "val/acc")) == [58, 116]
    assert torch.equal(weights(with_points.path), weights("without")) and one.seen == other.seen
    assert train("cpu", NOISY | {"val_points": 3}, callbacks=[Watcher()]).path == with_points.path


def test_a_point_scores_the_weights_of_its_update_on_the_first_validation_rows(sample):
    cut = train("cpu", NOISY | {"data.val_size": 1000, "trainer.max_time": "00:00:00:00"})
    point, rows = cut.metrics[-1], hold_out(3000, 1000)[1][:250]
    logits, labels = cut.model(sample.train.images[rows]), sample.train.labels[rows]
    assert (point["step"], point["val/part"]) == (16, 250)
    assert point["val/loss"] == pytest.approx(F.cross_entropy(logits, labels).item())
    assert point["val/acc"] == (logits.argmax(1) == labels).sum().item() / 250


def test_the_training_loss_is_plain_and_the_printed_one_is_the_epochs_mean(sample, capsys):
    run = train("cpu", ONE_EPOCH | {"model.lr": 0, "model.label_smoothing": 0.9, "model.distance_decay": 10})
    part = sample.train[hold_out(3000, 250)[0]]
    expected = F.cross_entropy(run.model(part.images), part.labels).item()
    rows = [row for row in run.metrics if "train/loss" in row]
    assert sum(row["train/loss"] * row["train/images"] for row in rows) / 2750 == pytest.approx(expected)
    assert f"epoch 1/1  loss {expected:.3f}" in capsys.readouterr().err


class Logs(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log_dict({"mine": 7.0 + trainer.current_epoch, "time": 1.0, "=a,b": 2.0})


@pytest.mark.slow
@pytest.mark.parametrize("execution", ["auto", "stock"])
def test_what_callbacks_log_reaches_both_files_and_survives_a_resume(execution):
    callbacks, settings = [Logs(), LearningRateMonitor(), DeviceStatsMonitor(cpu_stats=True)], {"execution": execution}
    while not (
        run := train("cpu", SMALL | settings | {"trainer.max_time": "00:00:00:00"}, callbacks=callbacks)
    ).finished:
        pass
    assert (run.result["execution"] == "stock") == (execution == "stock")
    assert curve(run, "mine") == {58: 7, 116: 8} and len(curve(run, "logged/time")) == len(curve(run, "'=a,b")) == 2
    events = EventAccumulator(str(run.path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("mine")] == [(58, 7), (116, 8)]
    assert any("cpu_percent" in tag for tag in events.Tags()["scalars"])
    rates = curve(run, "lr-SGD")
    expected = [0.05 * min((n + 0.5) / 116 / 0.15, (1 - (n + 0.5) / 116) / 0.85) for n in rates]
    assert len(rates) > 7 and list(rates.values()) == pytest.approx(expected)


@pytest.mark.parametrize("as_object", [False, True])
def test_a_users_logger_gets_the_curves_and_costs_no_fast_path(as_object):
    logger = CSVLogger("logs") if as_object else {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    run = train("cpu", SMALL | {"trainer.logger": logger})
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert run.result["execution"] == "eager"
    assert {int(row["step"]): float(row["train/loss"]) for row in rows if row["train/loss"]} == curve(run, "train/loss")
    steps = [int(row["step"]) for row in rows if row["val/acc"]]
    assert steps == pytest.approx(list(curve(run, "val/acc")), abs=1)  # Lightning counts its own from 0


def test_the_summary_splits_the_time_and_names_the_total_memory(run):
    r = run.result
    assert 0 < r["setup_seconds"] < r["setup_seconds"] + r["update_seconds"] < r["train_seconds"]
    assert re.search(
        r"set-up [\d.]+, updates [\d.]+.*MB at the peak, of the machine's [\d,]+", run.summary(), re.DOTALL
    )
