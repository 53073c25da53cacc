"""What identifies a net of the user's own, beside its code."""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import blaming
from ..model.own_net import OwnNet
from .attributes import stored_attributes
from .fingerprint import digest, summary_of
from .probing import keeping_state, seeded


class Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        numbers = [value for value in tree_leaves((args, kwargs)) if type(value) in (int, float, str)]
        self.seen.append((getattr(func, "__name__", ""), *numbers))
        return func(*args, **(kwargs or {}))


def describe_net(net: OwnNet) -> str:
    """Its name, and a hash of its shapes and of the calls in its forward pass. Released folders are named by this."""
    own, x, name = net.own, torch.zeros(3, 1, *net.image_shape), type(net.own).__name__
    with blaming(f"{name} failed in training mode"), seeded(0), keeping_state(own), torch.no_grad():
        own.train()
        with Calls() as calls:
            own(x)
    shapes = [(key, tuple(p.shape), p.requires_grad) for key, p in own.named_parameters()]
    steps = [call for call in calls.seen if call[0] not in ("__get__", "dim", "size", "__len__")]
    return f"{name}-{hashlib.sha256(repr((shapes, steps)).encode()).hexdigest()[:8]}"


def fixed_weights(net: OwnNet, again: OwnNet) -> str:
    """A hash of the initial weights that the seed does not decide, from the net as it is built under two seeds.

    Those are all the weights of an instance, and those that a class sets to constants or loads from a file.
    """
    first, second = summaries(net), summaries(again)
    return digest([(name, summary) for name, summary in first.items() if summary == second.get(name)])


def summaries(net: OwnNet) -> dict[str, Any]:
    tensors = net.state_dict() | {path: value for path, (_, value) in stored_attributes(net).items()}
    return {name: summary_of(tensor) for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
