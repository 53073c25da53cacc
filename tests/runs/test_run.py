import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics

from fcnn_lightning import InputError, Run

from ..commands import call, python
from ..data.writers import as_text, put, table, write_pictures


def test_evaluate_repeats_the_result_and_agrees_with_scikit_learn(run, sample):
    status, out, _ = call("evaluate", run.path, "--json")
    scores, labels = json.loads(out), sample.test.labels
    chances = run.model(sample.test.images).softmax(1).numpy()
    assert (status, scores["accuracy"]) == (0, run.result["test_accuracy"])
    assert scores["loss"] == pytest.approx(metrics.log_loss(labels, chances), rel=1e-4)
    assert scores["confusion_matrix"] == metrics.confusion_matrix(labels, chances.argmax(1)).tolist()
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels, chances.argmax(1))
    assert [c["precision"] for c in scores["classes"]] == pytest.approx(precision)
    assert [c["recall"] for c in scores["classes"]] == pytest.approx(recall)
    for end in scores["interval"]:  # Wilson's ends lie 1.96 of their own standard errors away
        assert abs(end - scores["accuracy"]) == pytest.approx(1.95996 * (end * (1 - end) / 1000) ** 0.5, rel=1e-4)
    assert "Ankle boot" in call("evaluate", run.path)[1]


def test_other_data_is_matched_by_number_or_by_name(run, sample):
    part = sample.test[sample.test.labels % 9 == 0]
    images, labels = part.images.numpy(), part.labels.tolist()
    expected = (run.model(part.images).argmax(1) == part.labels).sum().item() / len(part)
    write_pictures("named", images, [{0: "t-shirt_top", 9: "Ankle Boot"}[label] for label in labels])
    for path in (put("rows.csv", as_text(table(images, labels))), "named"):
        scores = run.evaluate(path)
        assert (scores.accuracy, scores.classes[1]["recall"]) == (expected, None)
    with pytest.raises(InputError, match="the label 11"):
        run.evaluate(put("odd.csv", as_text(table(images[:1], [11]))))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.slow
def test_a_strangers_folder_runs_no_code(run):
    shutil.copytree(run.path, "theirs")
    with open("theirs/config.yaml", "a") as config:
        config.write("  callbacks: [{class_path: os.mkdir, dict_kwargs: {path: ran}}]\n")
    checkpoint = torch.load("theirs/last.ckpt", weights_only=True)
    checkpoint["hyper_parameters"]["_instantiator"] = "os.mkdir"
    torch.save(checkpoint, "theirs/last.ckpt")
    assert call("report", "theirs")[0] == 0
    torch.save(checkpoint | {"extra": Payload()}, "theirs/last.ckpt")
    status, _, err = call("evaluate", "theirs")
    assert status == 2 and "more than tensors" in err
    assert not Path("ran").exists()


def test_a_newer_format_and_a_wrong_folder_are_refused():
    put("new/run.json", '{"format": 2}')
    for folder, message in (("new", "Upgrade"), (".", "not a run folder"), ("nowhere", "does not exist")):
        with pytest.raises(InputError, match=message):
            Run.open(folder)


LOADERS = {
    "pt2": """import torch
extra = {"class_names.json": ""}
model = torch.export.load("model.pt2", extra_files=extra).module()
logits, names = model(torch.from_numpy(pixels)).numpy(), extra["class_names.json"]""",
    "onnx": """import onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
logits, names = session.run(None, {"pixels": pixels})[0], session.get_modelmeta().custom_metadata_map["class_names"]""",
}


@pytest.mark.slow
@pytest.mark.parametrize("format", LOADERS)
def test_an_export_runs_without_the_package(format, run, sample):
    assert call("export", run.path, "--format", format, "--output", f"model.{format}")[0] == 0
    np.save("pixels.npy", sample.test.images.float().numpy())
    before = "import sys, numpy; sys.modules['fcnn_lightning'] = None; pixels = numpy.load('pixels.npy')\n"
    done = python("-c", before + LOADERS[format] + "\nnumpy.save('logits.npy', logits); print(names)")
    assert json.loads(done.stdout) == run.class_names
    np.testing.assert_allclose(np.load("logits.npy"), run.model(sample.test.images), atol=1e-3)


def test_a_wrong_export_is_not_written(run, monkeypatch):
    wrong = {"pt2": lambda program, names: (b"", lambda pixels: torch.zeros(len(pixels), 10))}
    monkeypatch.setattr("fcnn_lightning.runs.exporting.FORMATS", wrong)
    assert call("export", run.path, "--output", "model.pt2")[0] == 1
    assert not Path("model.pt2").exists()
