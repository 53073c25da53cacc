"""Scoring a trained model on labelled images, through torchmetrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from torch.nn import functional as F
from torchmetrics.functional import classification as metrics

from ..console import text_table
from ..data.images import Split, class_positions
from ..data.reading.assemble import check_same_size, join
from ..data.reading.detect import read_path
from ..data.sources import NAMED_SOURCES, load_source
from ..errors import InputError
from .trained import Trained

MISTAKES = 24


@dataclass(frozen=True)
class Mistake:
    image: torch.Tensor
    true: str
    predicted: str
    probability: float


@dataclass(frozen=True, repr=False)
class Evaluation:
    dataset: str
    count: int
    accuracy: float
    interval: tuple[float, float]  # Wilson's, 95%
    loss: float
    classes: list[dict[str, Any]]  # name, precision, recall and count; None where a figure is 0/0
    confusion_matrix: list[list[int]]  # a row for each true class
    mistakes: list[Mistake]  # the most confident ones

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "mistakes"}

    def class_table(self) -> list[list[str]]:
        rows = [[c["name"], percent(c["precision"]), percent(c["recall"]), f"{c['count']:,}"] for c in self.classes]
        return [["class", "precision", "recall", "images"], *rows]

    def __repr__(self) -> str:
        low, high = self.interval
        named = [[f"{n} {c['name']}", *row] for n, (c, row) in enumerate(zip(self.classes, self.confusion_matrix))]
        return (
            f"data      {self.dataset}, {self.count:,} images\n"
            f"accuracy  {self.accuracy:.2%} (95% interval {low:.2%} to {high:.2%})\n"
            f"loss      {self.loss:.4f}\n\n{text_table(self.class_table())}\n\n"
            + text_table([["true \\ predicted", *range(len(named))], *named])
        )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def test_rows(trained: Trained, config: Mapping[str, Any], data: str | Path | None) -> tuple[str, Split]:
    """The run's own test set; or, of other data, its test split if it has one and else all of it."""

    def as_predict_does(grey: np.ndarray) -> np.ndarray:
        return trained.framing.apply(grey, trained.image_shape, trained.framing.needs_inverting(grey))

    if data is not None and data not in NAMED_SOURCES:
        parts = read_path(Path(data).expanduser(), other_splits=False, adapt=as_predict_does)
        rows = join([part for part in parts if part.split == "test"] or parts)
        check_same_size(rows, trained.image_shape, "the model")
        assert rows.labels is not None
        labels = class_positions(rows.labels, trained.class_names, trained.class_labels, rows.origin)
        return rows.origin, Split(torch.from_numpy(rows.images), labels)

    # The folder may be a stranger's: its mirrors are not used, and its cache folder only if that is there.
    source, root = str(data or config.get("data.source")), str(config.get("data.root") or "")
    advice = "Name the test data with --data."
    try:
        images = load_source(
            source,
            root if Path(root).expanduser().is_dir() else None,
            bool(config.get("data.download")),
            fallback=False,
        )
    except InputError as error:
        raise InputError(f"the test data cannot be read: {error}. {advice}") from error
    if data is None and images.fingerprint != trained.fingerprint:
        raise InputError(f"{source} no longer holds the images that the run was made with. {advice}")
    if images.image_shape != trained.image_shape or list(images.class_labels) != trained.class_labels:
        raise InputError(f"{source} has another image size or other classes than the model")
    return images.name, images.test


def score(trained: Trained, dataset: str, split: Split) -> Evaluation:
    names, labels = trained.class_names, split.labels
    logits = trained.logits(split.images)
    confidence, predicted = logits.softmax(1).max(1)
    matrix = metrics.multiclass_confusion_matrix(predicted, labels, len(names))
    precision = metrics.multiclass_precision(predicted, labels, len(names), average="none")
    recall = metrics.multiclass_recall(predicted, labels, len(names), average="none")
    classes = [
        {
            "name": name,
            "precision": float(precision[n]) if matrix[:, n].sum() else None,
            "recall": float(recall[n]) if matrix[n].sum() else None,
            "count": int(matrix[n].sum()),
        }
        for n, name in enumerate(names)
    ]
    wrong = (predicted != labels).nonzero().flatten()
    worst = wrong[confidence[wrong].argsort(descending=True, stable=True)[:MISTAKES]].tolist()
    mistakes = [Mistake(split.images[n], names[labels[n]], names[predicted[n]], float(confidence[n])) for n in worst]
    correct = int(matrix.trace())
    low, high = map(float, binomtest(correct, len(split)).proportion_ci(method="wilson"))
    loss = float(F.cross_entropy(logits, labels))
    return Evaluation(dataset, len(split), correct / len(split), (low, high), loss, classes, matrix.tolist(), mistakes)
