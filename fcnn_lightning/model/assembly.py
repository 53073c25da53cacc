"""The one place where settings become a model, for training and for reading a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from ..errors import InputError, check_range
from .locality import Locality, make_local
from .net import ACTIVATIONS, FCNN
from .preprocess import Patterns, Preprocess
from .stack import Stack

MAX_WIDTH = 10**10
CHOICES = {
    "schedule": ("constant", "linear", "cosine"),
    "optimizer": ("sgd", "adam", "adamw"),
    "activation": tuple(ACTIVATIONS),
}


def check_settings(h: Mapping[str, Any]) -> None:
    for name in ("num_layers", "lr", "weight_decay", "whitening", "init_radius", "distance_decay", "output_lr"):
        check_range(f"model.{name}", h[name], 0, 1000)
    for name in ("momentum", "warmup", "label_smoothing", "dropout"):
        check_range(f"model.{name}", h[name], 0, 1, below=True)
    check_range("model.hidden_size", h["hidden_size"], 1, MAX_WIDTH, below=True)
    check_range("the length of model.hidden_sizes", len(widths(h)), 0, 1000)
    for width in h["hidden_sizes"] or []:
        check_range("a width in model.hidden_sizes", width, 1, MAX_WIDTH, below=True)
    check_range("model.pixel_power", h["pixel_power"], 0.01, 4)
    check_range("model.patterns", h["patterns"], 0, 10_000)
    if h["patterns"] and (h["distance_decay"] or not h["whitening"]):
        raise InputError("model.patterns needs model.whitening above 0, and no model.distance_decay. Set it to 0.")
    check_range("model.members", h["members"], 1, 10_000)
    for name, choices in CHOICES.items():
        if h[name] not in choices:
            raise InputError(f"model.{name} is {h[name]!r}; it must be one of {', '.join(choices)}")


def widths(h: Mapping[str, Any]) -> list[int]:
    return [h["hidden_size"]] * h["num_layers"] if h.get("hidden_sizes") is None else list(h["hidden_sizes"])


def input_size(h: Mapping[str, Any]) -> int:
    return math.prod(min(side, h["patterns"] or side) for side in h["image_shape"])


def layer_weights(h: Mapping[str, Any]) -> list[int]:
    """How many weights each layer of one member has."""
    return [a * b for a, b in pairwise([input_size(h), *widths(h), h["num_classes"]])]


def make_preprocess(h: Mapping[str, Any]) -> Preprocess:
    if h["patterns"]:
        return Patterns(h["image_shape"], h["pixel_power"], h["whitening"], h["patterns"])
    return Preprocess(math.prod(h["image_shape"]), h["pixel_power"], h["whitening"])


def start_one(h: Mapping[str, Any], preprocess: Preprocess, seed: int | None) -> tuple[FCNN, Any]:
    if seed is not None:
        torch.default_generator.manual_seed(seed)
    shape = {"input_size": input_size(h), "num_classes": h["num_classes"], "hidden_sizes": widths(h)}
    net = FCNN(dropout=h["dropout"], activation=h["activation"], batch_norm=h["batch_norm"], **shape)
    if not (widths(h) and (h["init_radius"] or h["distance_decay"])):
        return net, None
    first: Any = net.layers[0]
    local = h["image_shape"], h["init_radius"], h["init_waves"], h["activation"] not in ("abs", "tanh", "sigmoid")
    if not isinstance(preprocess, Patterns):
        return net, make_local(first, *local)
    if not preprocess.needs_fit:  # patches of pixels can be put in terms of the patterns only once those are known
        make_local(on_pixels := nn.Linear(math.prod(h["image_shape"]), first.out_features), *local)
        first.load_state_dict({"weight": F.normalize(preprocess.project(on_pixels.weight)), "bias": on_pixels.bias})
    return net, None


def start_net(
    h: Mapping[str, Any], preprocess: Preprocess, seeds: Sequence[int] | None = None
) -> tuple[FCNN, Locality | None]:
    """The net with its first weights, and what its first layer pays for far ones. With `seeds`, a stack of such."""
    if seeds:
        with torch.random.fork_rng([]):
            nets, each = zip(*(start_one(h, preprocess, seed) for seed in seeds))
        stack = Stack(nets)
        return stack, Locality(torch.stack(each), h["distance_decay"]) if each[0] is not None else None
    net, distances = start_one(h, preprocess, torch.initial_seed() if h["patterns"] else None)
    return net, None if distances is None else Locality(distances, h["distance_decay"])


def training_flops(net: nn.Module, image_shape: tuple[int, int]) -> int:
    """For one image: each layer's product, its weights' gradient and, but for the first, its input's gradient."""
    if isinstance(net, FCNN):
        weights = [layer.weight.numel() for layer in net.layers]  # type: ignore[operator]
        return 2 * (3 * sum(weights) - weights[0])
    with FlopCounterMode(display=False) as counter, torch.random.fork_rng([]):
        deepcopy(net)(torch.zeros(2, *image_shape)).sum().backward()
    return counter.get_total_flops() // 2
