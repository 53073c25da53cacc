from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr("fcnn_lightning.diagnosis.stand_in.SECONDS", 0.003)
    monkeypatch.setattr("fcnn_lightning.diagnosis.probes.ROUNDS", 1)
    monkeypatch.setattr("fcnn_lightning.diagnosis.probes.MAX_BATCH", 32)
    monkeypatch.setattr("fcnn_lightning.diagnosis.probes.MATRIX_SIDE", 64)


@pytest.fixture
def clock(monkeypatch):
    """The clock of the phases. It stands still until a test adds to `now`."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("fcnn_lightning.diagnosis.timeline.time", clock)
    return clock
