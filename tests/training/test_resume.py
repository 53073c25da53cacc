import errno
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fcnn_lightning import InputError, Run, RunFailed, train
from fcnn_lightning.model.preprocess import Preprocess

from ..commands import start_fit, wait_for
from ..recipes import NOISY, ONE_SAVE, SMALL, curves, flags, snapshot, weights

PATHS = {"resident": {}, "loader": {"data.resident": False, "data.num_workers": 2}}
KILLS = int(os.environ.get("KILLS", 2))  # for each path


class Signal(Callback):
    def on_validation_start(self, trainer, pl_module):
        if "SIGNAL" in os.environ:
            os.killpg(0, int(os.environ["SIGNAL"]))


def saved_update(folder):
    path = Path(folder, "last.ckpt")
    return torch.load(path, weights_only=True)["global_step"] if path.exists() else 0


def assert_same_run(folder, whole):
    assert torch.equal(weights(folder), weights(whole.path))
    assert curves(Run.open(folder)) == curves(whole)
    steps = [[e.step for e in EventAccumulator(str(f)).Reload().Scalars("train/loss")] for f in (folder, whole.path)]
    assert steps[0] == steps[1]
    assert len(Run.open(folder).result["epoch_seconds"]) == whole.result["epochs"]


def assert_stops_change_nothing(settings):
    whole = train("cpu", settings, run_dir="whole")
    launches = next(n for n in range(1, 20) if train("cpu", settings | ONE_SAVE, run_dir="cut").finished)
    assert launches >= 4
    assert_same_run("cut", whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        *PATHS.values(),
        {"trainer.accumulate_grad_batches": 3},
        {"trainer.val_check_interval": 16},
        {"trainer.max_steps": 100},
    ],
)
def test_a_run_stopped_at_every_chance_ends_like_an_unbroken_one(changes):
    assert_stops_change_nothing(NOISY | changes)


@pytest.mark.slow
def test_resuming_is_exact_where_rounding_depends_on_the_number_of_rows(monkeypatch):
    forward = Preprocess.forward
    monkeypatch.setattr(Preprocess, "forward", lambda self, images: forward(self, images) + 1e-7 * len(images))
    assert_stops_change_nothing(SMALL)


@pytest.mark.slow
@pytest.mark.usefixtures("even_rounding")
def test_a_run_can_change_path_between_launches():
    fused = NOISY | {"model.fused": True}
    whole = train("cpu", fused, run_dir="whole")
    for path, update in (("resident", 16), ("loader", 32), ("resident", 48)):
        train("cpu", fused | ONE_SAVE | PATHS[path], run_dir="cut")
        assert saved_update("cut") == update
    train("cpu", fused, run_dir="cut")
    assert_same_run("cut", whole)


def test_a_run_can_change_precision_between_launches(monkeypatch, capsys):
    monkeypatch.setattr("fcnn_lightning.hardware.has_native_bf16", lambda device: True)
    train("cpu", NOISY | ONE_SAVE | {"trainer.precision": "bf16-mixed"}, run_dir="cut")
    for _ in range(2):  # the second finds it finished
        assert train("cpu", NOISY, run_dir="cut").result["precision"] == "32-true"
    assert "Changed from here on: trainer.precision" in capsys.readouterr().err
    torch.testing.assert_close(weights("cut"), weights(train("cpu", NOISY).path), atol=0.1, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_kill_9_at_random_moments_loses_nothing_that_was_saved(path, capsys):
    settings = NOISY | PATHS[path] | {"checkpoint_seconds": 0, "trainer.max_epochs": 5}
    whole, chance, killed = train("cpu", settings, run_dir="whole"), random.Random(0), 0
    for attempt in range(5 * KILLS):
        folder = Path(f"run{attempt}")
        process = start_fit(["--config=cpu", *flags(settings), f"--run_dir={folder}"])
        wait_for((folder / "last.ckpt").exists)
        time.sleep(chance.uniform(0, whole.result["update_seconds"]))
        process.kill()
        process.join()
        update, cut_short = saved_update(folder), not (folder / "result.json").exists()
        capsys.readouterr()
        train("cpu", settings, run_dir=folder)
        assert (f"after update {update}." in capsys.readouterr().err) == cut_short
        assert_same_run(folder, whole)
        assert not cut_short or not list(folder.glob(".*"))
        if (killed := killed + cut_short) == KILLS:
            break
    assert killed == KILLS


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_to_the_whole_group_saves_a_state_that_resumes(number, status, path, capsys):
    settings = NOISY | PATHS[path] | {"trainer.callbacks": [{"class_path": f"{__name__}.Signal"}]}
    process = start_fit(["--config=cpu", *flags(settings), "--run_dir=cut"], {"SIGNAL": str(int(number))})
    process.join()
    assert (process.exitcode, saved_update("cut")) == (status, 58)
    train("cpu", settings, run_dir="cut")
    assert "after update 58." in capsys.readouterr().err
    assert_same_run("cut", train("cpu", settings, run_dir="whole"))


def test_a_run_that_lacks_only_its_result_finishes():
    whole = train("cpu", NOISY, run_dir="whole")
    expected = train("cpu", NOISY, run_dir="cut").result
    Path("cut/result.json").unlink()
    assert train("cpu", NOISY, run_dir="cut").result["val_accuracy"] == expected["val_accuracy"]
    assert_same_run("cut", whole)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_failing_disk_keeps_the_previous_checkpoint(code, monkeypatch):
    train("cpu", NOISY | ONE_SAVE, run_dir="run")
    before = Path("run/last.ckpt").read_bytes()

    def refuse(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(RunFailed, match=f"last.ckpt: {os.strerror(code)}"):
        train("cpu", NOISY, run_dir="run")
    assert Path("run/last.ckpt").read_bytes() == before
    assert not list(Path("run").glob(".*"))


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:99_999] + b"\xff" * 9 + b[100_008:]])
def test_a_damaged_checkpoint_is_named_and_kept(damage):
    train("cpu", NOISY | ONE_SAVE, run_dir="run")
    Path("run/last.ckpt").write_bytes(damage(Path("run/last.ckpt").read_bytes()))
    before = snapshot("run")
    with pytest.raises(InputError, match=r"run/last\.ckpt is damaged"):
        train("cpu", NOISY, run_dir="run")
    assert snapshot("run") == before


@pytest.mark.slow
def test_ckpt_path_applies_a_change_or_refuses_it():
    train("cpu", NOISY, run_dir="first")
    onward = NOISY | {"ckpt_path": "first/last.ckpt", "trainer.max_epochs": 3}
    frozen = train("cpu", onward | {"model.lr": 0.0})
    assert frozen.result["updates"] == 3 * 58
    assert torch.equal(weights(frozen.path), weights("first"))
    plain, decayed = (weights(train("cpu", onward | {"model.weight_decay": decay}).path) for decay in (0, 0.5))
    assert decayed.norm() < 0.9 * plain.norm()
    with pytest.raises(InputError, match="hidden_size: 32 there, 8 here"):
        train("cpu", onward | {"model.hidden_size": 8})
    with pytest.raises(InputError, match="init_waves: True there, False here"):
        train("cpu", onward | {"model.init_waves": False})
    with pytest.raises(InputError, match=r"Raise trainer\.max_epochs"):
        train("cpu", onward | {"model.lr": 0.3, "trainer.max_epochs": 2})


def test_a_users_checkpoint_from_any_batch_resumes_exactly():
    fused = NOISY | {"model.fused": True, "model.dropout": 0}
    whole = train("cpu", fused, callbacks=[ModelCheckpoint("mine", "{step}", every_n_train_steps=21, save_top_k=-1)])
    assert torch.equal(weights(train("cpu", fused | {"ckpt_path": "mine/step=21.ckpt"}).path), weights(whole.path))
