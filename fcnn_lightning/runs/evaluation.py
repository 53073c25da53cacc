"""Scoring a trained model on labelled images, through torchmetrics."""

from dataclasses import dataclass
from typing import Any

import torch
from scipy.stats import binomtest
from torch.nn import functional as F
from torchmetrics.functional import classification as metrics

from ..console import text_table
from ..data.images import Split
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
    copies: int | None = None  # of training images among these; None if they were not counted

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
            + f"copies    {self.copies or 0:,} of these images were trained on\n" * bool(self.copies)
            + f"loss      {self.loss:.4f}\n\n{text_table(self.class_table())}\n\n"
            + text_table([["true \\ predicted", *range(len(named))], *named])
        )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def score(trained: Trained, dataset: str, split: Split, copies: int | None = None) -> Evaluation:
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
    upright = split.images.mT if trained.framing.transposed else split.images
    mistakes = [Mistake(upright[n], names[labels[n]], names[predicted[n]], float(confidence[n])) for n in worst]
    correct = int(matrix.trace())
    low, high = map(float, binomtest(correct, len(split)).proportion_ci(method="wilson"))
    loss = float(F.cross_entropy(logits, labels))
    return Evaluation(
        dataset, len(split), correct / len(split), (low, high), loss, classes, matrix.tolist(), mistakes, copies
    )
