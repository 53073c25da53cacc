import pytest
import torch

from fcnn_lightning import Run, train

from ..commands import python, torchrun
from ..recipes import NOISY, SMALL, flags, weights

FIT = ("-m", "fcnn_lightning.fit", "--config=cpu", "--run_dir=ranks")


@pytest.mark.slow
def test_two_ranks_under_torchrun_match_one():
    settings = SMALL | {"data.flip": 0.5, "data.batch_size": 47, "trainer.max_epochs": 1, "data.resident": False}
    done = torchrun(*FIT, *flags(settings))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("accuracy   test") == done.stderr.count("epoch 1/1") == 1
    assert "Warning" not in done.stderr
    ranks, alone = Run.open("ranks"), train("cpu", settings)
    assert ranks.result["processes"] == 2
    torch.testing.assert_close(weights("ranks"), weights(alone.path), atol=1e-4, rtol=0)
    for tag in ("train/loss", "train/acc", "val/loss"):
        assert [row.get(tag) for row in ranks.metrics] == pytest.approx(
            [row.get(tag) for row in alone.metrics], abs=1e-3
        )


@pytest.mark.slow
@pytest.mark.full_data
def test_three_ranks_score_each_test_image_once_and_survive_a_batch_of_one_row():
    settings = SMALL | {"data.source": "fashion-mnist", "data.val_size": 60_000 - 481, "trainer.max_epochs": 1}
    done = python(*FIT, *flags(settings), "--trainer.devices=3")
    assert done.returncode == 0, done.stderr
    ranks = Run.open("ranks")
    assert ranks.result["test_count"] == 10_000
    assert ranks.result["test_accuracy"] == ranks.evaluate().accuracy
    torch.testing.assert_close(weights("ranks"), weights(train("cpu", settings).path), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_ranks_resume_to_the_same_weights():
    command = (*FIT, *flags(NOISY), "--trainer.devices=2")
    assert "not finished" in python(*command, "--trainer.max_time=00:00:00:00").stdout
    assert "after update 16" in python(*command).stderr
    assert python(*command, "--run_dir=whole").returncode == 0
    assert torch.equal(weights("ranks"), weights("whole"))
