"""The verdicts, on made-up measurements. No figure here was measured, and no test here depends on a clock."""

from dataclasses import replace

import pytest

from fcnn_lightning.diagnosis.answer import Diagnosis
from fcnn_lightning.diagnosis.findings import findings_of
from fcnn_lightning.diagnosis.measurements import PHASES, Measurements
from fcnn_lightning.diagnosis.timeline import Update, mean_phases, steady


def phases(**milliseconds):
    return {phase: milliseconds.get(phase, 0) / 1000 for phase in PHASES}


GPU = {"device": "cuda:0", "input_device": "cuda:0", "gpu": "A100", "tensor_cores": True, "native_bf16": True}
TUNED = Measurements(
    **GPU, updates=200, phases=phases(forward=1, backward=1), batch_size=512, images_per_update=512, tf32=True
)


def verdicts(**changes):
    return [(finding.id, finding.severity) for finding in findings_of(replace(TUNED, **changes))]


def test_a_tuned_script_gets_no_major_finding_even_if_larger_batches_are_quicker():
    assert verdicts() == []
    assert verdicts(best_batch=4096, best_batch_rate=1e6) == [("small-batch", "minor")]


def test_the_students_script_on_an_a100():
    slow = {"batch_size": 1, "images_per_update": 1, "phases": phases(data=0.4, forward=0.5, backward=1, other=0.1)}
    slow |= {"best_batch": 1024, "best_batch_rate": 10_000, "workers": 2, "plain_sgd": True, "tf32": False}
    slow |= {"host_reads": 1, "host_read_seconds": 1e-4, "model_rates": {1: 600}, "other_precision_rate": 550}
    found = findings_of(replace(TUNED, **slow))
    assert [finding.id for finding in found] == ["small-batch", "data-bound", "host-sync", "precision", "optimizer"]
    assert [finding.severity for finding in found] == ["major", "minor", "minor", "note", "note"]
    assert found[0].speedup == pytest.approx(2e-3 / (1e-4 + 1e-4 / 1024))
    assert "not measured" in found[-1].message


def test_waiting_for_data_names_the_better_worker_count():
    m = replace(TUNED, phases=phases(data=8, forward=2), workers=0, loader_rates={0: 100, 2: 190}, resident_rate=1e6)
    (finding,) = findings_of(m)
    assert (finding.id, finding.severity, finding.cost) == ("data-bound", "major", pytest.approx(0.8))
    assert "num_workers=2" in finding.change and "on the device" in finding.change


def test_host_reads_cost_only_on_a_gpu_and_only_where_work_could_overlap():
    assert verdicts(host_reads=1, host_read_seconds=1e-3) == [("host-sync", "major")]
    assert verdicts(host_reads=1, host_read_seconds=1.9e-3) == [("host-sync", "minor")]
    assert verdicts(host_reads=1, host_read_seconds=1e-3, device="cpu", gpu=None) == [("host-sync", "note")]


def test_precision():
    quicker = {"model_rates": {512: 1e5}, "other_precision_rate": 4e5}
    assert verdicts(tf32=False, **quicker) == [("precision", "major")]
    assert verdicts(tf32=False, tensor_cores=False) == verdicts(tf32=False, dtype="bfloat16") == []
    assert verdicts(dtype="bfloat16", native_bf16=False, **quicker) == [("precision", "major")]


def test_the_wrong_device_comes_first():
    assert verdicts(device="cpu", input_device="cpu", plain_sgd=True) == [("device", "major"), ("optimizer", "note")]
    crash = {"crash": "RuntimeError: Expected all tensors to be on the same device", "crash_line": "a.py:9: model(x)"}
    text = str(Diagnosis(replace(TUNED, input_device="cpu", crash_in_evaluation=True, **crash)))
    assert "in evaluation because the model is on cuda:0 but its input is on cpu" in text
    assert "Where: a.py:9" in text
    assert verdicts(crash="ValueError: something else") == []


def test_on_a_gpu_synchronized_updates_give_the_shares_and_free_ones_the_total():
    exact, free = Update(phases(forward=1, backward=3), synchronized=True), Update(phases(other=2))
    evaluation = Update(phases(forward=900), evaluated=True)
    assert mean_phases(steady([evaluation] * 5 + [exact, free, evaluation] * 2)) == pytest.approx(
        phases(forward=0.5, backward=1.5)
    )


def test_loading_that_a_gpu_hides_is_not_counted():
    exact, free = Update(phases(data=25, backward=30), synchronized=True), Update(phases(data=25, transfer=7))
    assert mean_phases([exact, free]) == pytest.approx(phases(data=2, backward=30))


def test_making_batches_by_hand_is_not_blamed_on_the_batch_size():
    slow = {"batch_size": 8, "images_per_update": 8, "best_batch": 1024, "best_batch_rate": 1e6}
    m = replace(TUNED, phases=phases(forward=1, other=16), **slow)
    assert findings_of(m) == [] and "outside the model" in str(Diagnosis(m))
