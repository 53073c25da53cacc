"""F1, the ROC curve and the majority baseline, against scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from fcnn_lightning import InputError, Run, run_sweep, train

from ..commands import call
from ..recipes import SMALL


def probabilities(run, images):
    return run.model(images).double().softmax(1).numpy()


def rare_shirts(split):
    """All T-shirts, and a fifth of the shirts."""
    is_kept = (split.labels == 0) | ((split.labels == 6) & (torch.arange(len(split)) % 5 == 0))
    return split.images[is_kept], (split.labels[is_kept] == 6).long()


def test_f1_and_the_areas_are_scikit_learns(run, sample):
    scores, labels, said = run.evaluate(), sample.test.labels.numpy(), probabilities(run, sample.test.images)
    assert [c["f1"] for c in scores.classes] == pytest.approx(metrics.f1_score(labels, said.argmax(1), average=None))
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(labels, said.argmax(1), average="macro"))
    assert scores.auroc == pytest.approx(metrics.roc_auc_score(labels, said, multi_class="ovr"))
    printed = json.loads(call("evaluate", run.path, "--json")[1])
    assert (printed["macro_f1"], printed["auroc"]) == (scores.macro_f1, scores.auroc)
    assert "baseline" not in run.summary()


def test_classes_that_the_images_lack_are_treated_as_scikit_learn_does(run, sample):
    images, labels = sample.test.images, sample.test.labels
    scores, said = run.evaluate((images[labels < 3], labels[labels < 3])), probabilities(run, images[labels < 3])
    few = labels[labels < 3].numpy()
    assert scores.macro_f1 == pytest.approx(metrics.f1_score(few, said.argmax(1), average="macro"))
    assert scores.auroc == pytest.approx(np.mean([metrics.roc_auc_score(few == n, said[:, n]) for n in range(3)]))
    one_class = run.evaluate((images[labels == 1], labels[labels == 1]))
    assert (one_class.auroc, one_class.majority_accuracy) == (None, 1) and "AUROC     -" in repr(one_class)


@pytest.mark.slow
def test_an_imbalanced_run_shows_its_baseline_and_macro_f1_beside_its_accuracy(sample):
    images, labels = rare_shirts(sample.test)
    trained = train("cpu", SMALL | {"trainer.max_epochs": 6}, data=(rare_shirts(sample.train), (images, labels)))
    run = Run.open(trained.path)
    said = probabilities(run, images)
    baseline = DummyClassifier().fit(images, labels).score(images, labels)
    macro_f1 = metrics.f1_score(labels, said.argmax(1), average="macro")
    assert run.evaluate().majority_accuracy == pytest.approx(baseline)
    lead = run.report().read_text().split('class="lead"')[1].split("</p>")[0]
    for headline in (run.summary(), lead):
        assert f"{baseline:.2%}" in headline and f"{macro_f1:.2%}" in headline

    false_positives, true_positives, _ = metrics.roc_curve(labels, said[:, 1], drop_intermediate=False)
    curve = run.plot("roc").axes[0].lines[0]
    np.testing.assert_allclose(curve.get_xydata().T, [false_positives, true_positives], atol=1e-6)
    assert curve.get_label().endswith(f"{metrics.roc_auc_score(labels, said[:, 1]):.4f}")


def test_a_net_that_finds_the_rare_class_is_not_called_useless_for_its_low_accuracy(sample):
    data = rare_shirts(sample.train), rare_shirts(sample.test)
    settings = {"model.class_weights": [1, 8], "model.hidden_size": 32, "data.batch_size": 48, "trainer.max_epochs": 8}
    run_sweep({"base": "cpu", "set": settings, "grid": {"model.lr": [0.0, 0.05]}}, "stack", data=data)
    untrained, stacked = (Run.open(folder) for folder in sorted(Path("stack").glob("lr=*")))
    assert "no better than" in untrained.result["warning"]
    for run in (stacked, train("cpu", settings | {"model.lr": 0.05}, data=data)):
        assert run.result["test_accuracy"] < run.evaluate().majority_accuracy + 0.03 and not run.result["warning"]


def test_an_unknown_plot_names_those_that_there_are(run):
    with pytest.raises(InputError, match="mistakes or roc"):
        run.plot("auc")
