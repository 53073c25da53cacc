"""A trained model, rebuilt from a checkpoint without Lightning, which takes seconds to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..console import notice, option
from ..data.appearance import Appearance
from ..errors import InputError
from ..model.own_net import NetMaker, OwnNet, describe, make_own
from ..model.predicting import Model
from .folder import DATA_KEY, RUN_KEY, read_checkpoint

BATCH = 500


@dataclass(frozen=True)
class Trained:
    model: nn.Module  # raw 0-255 pixels (batch, height, width) to logits
    image_shape: tuple[int, int]
    class_names: list[str]
    class_labels: list[int]
    appearance: Appearance
    fingerprint: str

    @classmethod
    def load(cls, path: Path, net: NetMaker | None = None) -> "Trained":
        """A net of the user's own must be passed in: no code that a checkpoint names is ever run."""
        checkpoint = read_checkpoint(path, of_a_run=False)
        try:
            h, data, weights = checkpoint["hyper_parameters"], checkpoint[DATA_KEY], checkpoint["state_dict"]
            own = None
            if any(name.startswith("net.own.") for name in weights):
                own = own_net_for(path, checkpoint, net)
            elif net is not None:
                raise InputError(f"{path} holds the built-in net, so leave {option('--net', 'net=')} out")
            model = Model(h, own)
            model.load_state_dict({name: value for name, value in weights.items() if not name.startswith("locality.")})
            classes = data["class_names"], data["class_labels"]
            model.eval().requires_grad_(False)
            appearance = Appearance.from_stored(data["framing"])
            return cls(model, tuple(h["image_shape"]), *classes, appearance, data["fingerprint"])
        except (KeyError, TypeError, RuntimeError) as error:
            problem = "does not hold a whole model" if net is None else "holds the weights of another net than this"
            raise InputError(f"the checkpoint {path} {problem}: {' '.join(str(error).split())[:300]}") from error

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.model(batch) for batch in images.split(BATCH)])


def own_net_for(path: Path, checkpoint: dict[str, Any], net: NetMaker | None) -> OwnNet:
    h, stored = checkpoint["hyper_parameters"], checkpoint.get(RUN_KEY, {}).get("identity", {}).get("net", "")
    if net is None:
        name = stored.rpartition("-")[0] or "Name"
        how = option(f"add --net module:{name}", f"Run.open(path, net={name})")
        raise InputError(f"{path} holds a net of your own ({name}), and its code is not stored. Pass it again: {how}")
    with torch.random.fork_rng([]):
        own = make_own(net, h["image_shape"], h["num_classes"])
    if stored and (found := describe(own)).rpartition("-")[2] != stored.rpartition("-")[2]:
        notice(f"WARNING: {path} was trained as {stored}, and this {found} computes something else. Was it edited?")
    return own
