"""The loss, the optimizers, and the learning rate over a run."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def optimizer_options(h: Mapping[str, Any]) -> dict[str, Any]:
    options = {"lr": h["lr"], "weight_decay": h["weight_decay"], "fused": h["fused"] or None}
    if h["optimizer"] == "sgd":
        return options | {"momentum": h["momentum"], "nesterov": h["nesterov"] and h["momentum"] > 0}
    return options | {"capturable": False}


def scheduled(h: Mapping[str, Any], peak: float, update: int, updates: float) -> float:
    progress = min(1.0, (update + 0.5) / updates)
    if progress < h["warmup"]:
        return peak * progress / h["warmup"]
    if h["schedule"] == "cosine":
        return peak * (1 + math.cos(math.pi * (progress - h["warmup"]) / (1 - h["warmup"]))) / 2
    return peak * (1 - progress) / (1 - h["warmup"]) if h["schedule"] == "linear" else peak


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: Any) -> Tensor:
    """torch's, which with label smoothing takes 22 operations where this takes 10.

    For a stack it is the sum over the members, so that each gets the gradient that it would get alone. `smoothing` may
    then be a tensor (members, 1, 1).
    """
    *_, batch, classes = logits.shape
    if logits.ndim == 2 and (not smoothing or labels.is_floating_point()):
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)
    is_right = labels[..., None] == torch.arange(classes, device=labels.device)
    weights = is_right * ((smoothing - 1) / batch) - smoothing / (classes * batch)
    return (logits.float().log_softmax(-1) * weights).sum()
