"""The one place where settings become a model, for training and for reading a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, check_range
from .locality import Locality, make_local
from .net import FCNN
from .preprocess import Preprocess


def check_settings(h: Mapping[str, Any]) -> None:
    for name in ("num_layers", "lr", "weight_decay", "whitening", "init_radius", "distance_decay"):
        check_range(f"model.{name}", h[name], 0, 1000)
    for name in ("momentum", "warmup", "label_smoothing", "dropout"):
        check_range(f"model.{name}", h[name], 0, 1, below=True)
    check_range("model.hidden_size", h["hidden_size"], 1, 10**10, below=True)
    check_range("model.pixel_power", h["pixel_power"], 0.01, 4)
    if h["schedule"] not in ("constant", "linear"):
        raise InputError(f"model.schedule is {h['schedule']!r}; it must be constant or linear")


def make_preprocess(h: Mapping[str, Any]) -> Preprocess:
    return Preprocess(math.prod(h["image_shape"]), h["pixel_power"], h["whitening"])


def make_net(h: Mapping[str, Any]) -> FCNN:
    return FCNN(h["num_layers"], h["hidden_size"], h["dropout"], math.prod(h["image_shape"]), h["num_classes"])


def start_net(h: Mapping[str, Any]) -> tuple[FCNN, Locality | None]:
    """The net with its first weights, and what its first layer pays for far ones."""
    net = make_net(h)
    if not (h["num_layers"] and (h["init_radius"] or h["distance_decay"])):
        return net, None
    distances = make_local(net.layers[0], h["image_shape"], h["init_radius"], h["init_waves"])
    return net, Locality(distances, h["distance_decay"])
