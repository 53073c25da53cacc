"""The training loss."""

import torch
from torch import Tensor
from torch.nn import functional as F


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float | Tensor, class_weights: Tensor | None) -> Tensor:
    """The same value as torch's cross-entropy, which with label smoothing takes 22 operations where this takes 10.

    `logits` is (batch, classes), or (members, batch, classes) for a stack. A stack's loss is the sum over its members,
    so that each gets the gradient that it would get alone. `smoothing` may then be a tensor (members, 1, 1).
    """
    *_, batch, classes = logits.shape
    if logits.ndim == 2 and (not smoothing or labels.is_floating_point()):
        return F.cross_entropy(logits, labels, class_weights, label_smoothing=float(smoothing))

    # The loss is minus the mean over the batch of sum(target * log(probability)). `factors` is all but the logarithm.
    # It is all shaped (classes, batch), since a CPU's softmax is ten times as slow along a last axis of only ten.
    is_right = labels.unsqueeze(-2) == torch.arange(classes, device=labels.device)[:, None]
    factors = is_right * ((smoothing - 1) / batch) - smoothing / (classes * batch)
    if class_weights is not None:
        mean_weight = class_weights[labels].mean(-1)[..., None, None]
        factors = factors * class_weights[:, None] / mean_weight
    return (logits.mT.float().log_softmax(-2) * factors).sum()


def balanced_weights(labels: Tensor, classes: int) -> Tensor:
    """Weights with which every class counts equally, however few samples it has."""
    counts = labels.bincount(minlength=classes).clamp(min=1)
    return len(labels) / (classes * counts)
