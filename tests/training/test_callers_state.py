"""The global generators belong to the caller, and a run is the same whatever ran before it or beside it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import Dataset

from fcnn_lightning import FCNNClassifier, Run, run_sweep

from ..own_code.nets import Flat
from ..recipes import ONE_SAVE
from .own_code import TINY, fit

ONE_EPOCH = {"trainer.max_epochs": 1}


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def assert_leaves_the_generators_alone(action):
    seed_all(123)
    expected = draws(), draws()
    seed_all(123)
    first = draws()
    action()
    assert (first, draws()) == expected and torch.initial_seed() == 123


class Noisy(Dataset):
    """Reading it draws, as a Dataset with random transforms does."""

    def __init__(self, split):
        self.split = split

    def __len__(self):
        return 700

    def __getitem__(self, row):
        time.sleep(0)  # lets another thread run
        return self.split.images[row].roll(int(torch.randint(2, ())), 1), self.split.labels[row]


def fail(*_):
    raise ZeroDivisionError


def failing_run():
    with pytest.raises(ZeroDivisionError):
        fit(ONE_EPOCH, callbacks=[LambdaCallback(on_train_epoch_end=fail)])


def sweep(**options):
    run_sweep({"base": "cpu", "set": TINY | ONE_EPOCH, "seeds": [0, 1]}, "out", **options)


ACTIONS = {
    "a run, and finding it finished": lambda: [fit(ONE_EPOCH, {"dropout": 0.2}) for _ in range(2)],
    "a pause and a resume": lambda: [fit(ONE_EPOCH | ONE_SAVE, net=Flat) for _ in range(2)],
    "a DataLoader": lambda: fit(ONE_EPOCH | {"data.resident": False, "data.num_workers": 0}),
    "a failure": failing_run,
    "a stacked sweep": sweep,
    "a sweep of an own net": lambda: sweep(net=Flat),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_training_leaves_the_generators_alone(name):
    assert_leaves_the_generators_alone(ACTIONS[name])


@pytest.mark.parametrize(
    ("model", "net"),
    [({}, None), ({"members": 2}, None), ({"patterns": 4, "whitening": 1.0}, None), ({}, Flat)],
)
def test_loading_and_using_a_model_leaves_the_generators_alone(model, net, sample):
    folder = fit(ONE_EPOCH, model, net=net).path

    def use():
        run = Run.open(folder, net=net)
        run.evaluate(), run.predict(sample.test.images[:2]), run.summary()

    assert_leaves_the_generators_alone(use)


@pytest.mark.parametrize("model", [{}, {"members": 2}, {"patterns": 4, "whitening": 1.0}])
def test_building_a_model_never_makes_the_generators_repeat_themselves(model):
    seed_all(0)
    seen = [draws()]
    for _ in range(3):
        FCNNClassifier(hidden_size=4, **model)
        seen.append(draws())
    assert len({draw for three in seen for draw in three}) == 12


def test_a_run_is_the_same_whatever_the_caller_has_seeded():
    def checksum_after(seed):
        seed_all(seed)
        return fit(ONE_EPOCH, net=Flat, run_dir=str(seed)).result["checksum"]

    assert checksum_after(1) == checksum_after(2)


@pytest.mark.slow
def test_runs_in_threads_end_as_they_do_alone(sample):
    def checksum(folder, lr):
        options = {"data": Noisy(sample.train)} if lr > 0.02 else {"net": Flat}
        run = fit(ONE_EPOCH, {"lr": lr}, run_dir=f"{folder}/{lr}", verbose=False, **options)
        return run.result["checksum"], run.evaluate().accuracy

    rates = [0.01, 0.03, 0.02, 0.04]
    seed_all(0)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(checksum, ["together"] * 4, rates))
    assert together == [checksum("alone", lr) for lr in rates]


@pytest.fixture
def slow_whitening(monkeypatch):
    """By the data module's clock, fitting it takes 1,000 seconds. Returns the readings of that clock."""
    readings = []

    def perf_counter():
        readings.append(1000.0 * len(readings))
        return readings[-1]

    monkeypatch.setattr("fcnn_lightning.data.datamodule.time", SimpleNamespace(perf_counter=perf_counter))
    return readings


def test_whitening_that_an_earlier_run_fitted_counts_once_in_a_later_runs_seconds(slow_whitening):
    whitened = {"whitening": 0.123}  # which no other test has fitted
    fit(ONE_EPOCH, whitened)
    later = fit(ONE_EPOCH, whitened | {"lr": 0.01})
    while not (resumed := fit(ONE_EPOCH | ONE_SAVE, whitened | {"lr": 0.03}, callbacks=[LambdaCallback()])).finished:
        pass
    assert len(slow_whitening) == 2, "it was fitted again"
    for run in (later, resumed):
        assert 1000 < run.result["setup_seconds"] < run.result["train_seconds"] < 2000
    assert fit(ONE_EPOCH).result["train_seconds"] < 1000
