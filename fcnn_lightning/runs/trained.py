"""A trained model, rebuilt from a checkpoint without Lightning, which takes seconds to import."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ..data.framing import Framing
from ..errors import InputError
from ..model.assembly import make_net, make_preprocess
from .folder import DATA_KEY, read_checkpoint

BATCH = 500


@dataclass(frozen=True)
class Trained:
    model: nn.Module  # raw 0-255 pixels (batch, height, width) to logits
    image_shape: tuple[int, int]
    class_names: list[str]
    class_labels: list[int]
    framing: Framing
    fingerprint: str

    @classmethod
    def load(cls, path: Path) -> "Trained":
        checkpoint = read_checkpoint(path)
        try:
            h, data = checkpoint["hyper_parameters"], checkpoint[DATA_KEY]
            model = nn.Sequential()
            model.preprocess, model.net = make_preprocess(h), make_net(h)
            model.load_state_dict({name: checkpoint["state_dict"][name] for name in model.state_dict()})
            classes = data["class_names"], data["class_labels"]
            model.eval().requires_grad_(False)
            return cls(model, tuple(h["image_shape"]), *classes, Framing(**data["framing"]), data["fingerprint"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"the checkpoint {path} does not hold a whole model: {error!r}") from error

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.model(batch) for batch in images.split(BATCH)])
