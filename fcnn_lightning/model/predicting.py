"""From pixels to an answer: shared by the LightningModule and by a trained model that is used without Lightning."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .assembly import make_preprocess, start_net
from .preprocess import Preprocess
from .stack import vote

# What a checkpoint means if it is older than one of these settings.
LATER_SETTINGS: dict[str, Any] = {
    "activation": "relu",
    "batch_norm": False,
    "members": 1,
    "mirror": False,
    "patterns": 0,
}


def views(preprocess: Preprocess, images: Tensor, h: Mapping[str, Any], mirror: bool = True) -> list[Tensor]:
    """What the net is shown of each image when it predicts: the image and, with model.mirror, its mirror image."""
    mirrored = [images.reshape(-1, *h["image_shape"]).flip(2)] if mirror and h["mirror"] else []
    with torch.autocast(images.device.type, enabled=False):  # whitening would magnify bf16's rounding
        return [preprocess(view) for view in (images, *mirrored)]


def judge(net: nn.Module, shown: list[Tensor]) -> Tensor:
    """Logits, for each member if the net is a stack."""
    return net(shown[0]) if len(shown) == 1 else vote(torch.stack([net(view) for view in shown]))


def combined(logits: Tensor) -> Tensor:
    return vote(logits) if logits.ndim == 3 else logits


def image_scores(logits: Tensor, labels: Tensor) -> Tensor:
    """(2, ..., images): each image's plain cross-entropy, and whether it is classified correctly."""
    labels = labels.expand(logits.shape[:-1])
    losses = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
    return torch.stack([losses.view(labels.shape), logits.argmax(-1) == labels])


class Model(nn.Sequential):
    """From raw 0-255 pixels (batch, height, width) to logits."""

    preprocess: Preprocess
    net: nn.Module

    def __init__(self, h: Mapping[str, Any], own: nn.Module | None = None) -> None:
        super().__init__()
        self.h = h = LATER_SETTINGS | dict(h) | {"init_radius": 0, "distance_decay": 0}
        self.preprocess = make_preprocess(h)
        with torch.random.fork_rng([]):
            self.net = (
                start_net(h, self.preprocess, range(h["members"]) if h["members"] > 1 else None)[0]
                if own is None
                else own
            )

    def __getitem__(self, index: Any) -> Any:
        return nn.Sequential(self.preprocess, self.net)[index]

    def forward(self, input: Tensor) -> Tensor:
        warn_if_scaled(input)
        return combined(judge(self.net, views(self.preprocess, input, self.h)))


def warn_if_scaled(images: Tensor) -> None:
    """Bytes pass unseen, and so does whatever an export traces."""
    if not images.is_floating_point() or torch.compiler.is_compiling() or torch.jit.is_tracing() or not images.numel():
        return
    low, high = torch.stack(images.detach().aminmax()).tolist()
    if low < -0.1 or (0 < high < 1.5):
        warnings.warn(
            f"fcnn_lightning got pixels from {low:.1f} to {high:.1f}, but expects raw pixels 0-255 and scales them "
            "itself, so its answers will be wrong. Use PILToTensor() in place of ToTensor() and Normalize().",
            stacklevel=5,
        )
