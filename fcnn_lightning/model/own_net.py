"""A net of the user's own, in place of the built-in one."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import InputError

NetMaker = nn.Module | Callable[[], nn.Module]
BUILT_IN_SETTINGS = (
    *("num_layers", "hidden_size", "hidden_sizes", "activation", "batch_norm", "dropout"),
    *("init_radius", "init_waves", "distance_decay", "output_lr", "patterns"),
)


class OwnNet(nn.Module):
    """Hands the user's net its inputs as (batch, 1, height, width)."""

    def __init__(self, own: nn.Module, image_shape: tuple[int, int]) -> None:
        super().__init__()
        self.own, self.image_shape = own, tuple(image_shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.own(x.view(-1, 1, *self.image_shape).clone())  # a copy, as the net may change it in place


def make_own(maker: NetMaker, image_shape: tuple[int, int], classes: int) -> OwnNet:
    """Build the net, or copy the instance, and try it on a batch."""
    shape = (3, 1, *image_shape)
    with blaming("the net could not be made. It must be a class or a function without arguments, or an instance"):
        own = deepcopy(maker) if isinstance(maker, nn.Module) else maker()
    if not isinstance(own, nn.Module):
        raise InputError(f"the net is a {type(own).__name__}; expected a torch.nn.Module")
    with blaming(f"{type(own).__name__} failed on floats of shape (batch, 1, height, width), here {shape}"):
        net = OwnNet(own.cpu().float(), image_shape).eval()
        with torch.no_grad():
            output = net(torch.zeros(shape))
    found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    if not isinstance(output, Tensor) or output.shape != (3, classes):
        raise InputError(f"{type(own).__name__} gives {found} for 3 images; expected (3, {classes}), a logit a class")
    if not any(parameter.requires_grad for parameter in net.parameters()):
        raise InputError(f"{type(own).__name__} has no weights to train. Keep layers as attributes or in a ModuleList.")
    return net.train()


@contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{what}. {type(error).__name__}: {error}") from error


class Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        numbers = [value for value in tree_leaves((args, kwargs)) if type(value) in (int, float, str)]
        self.seen.append((getattr(func, "__name__", ""), *numbers))
        return func(*args, **(kwargs or {}))


def describe(net: OwnNet) -> str:
    """Its name, and a hash of its shapes and of the calls in its forward pass: an edited net is another run."""
    copy, x = deepcopy(net.own).train(), torch.zeros(3, 1, *net.image_shape)
    with blaming(f"{type(copy).__name__} failed in training mode"), torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        with Calls() as calls:
            copy(x)
    shapes = [(name, tuple(p.shape), p.requires_grad) for name, p in copy.named_parameters()]
    steps = [call for call in calls.seen if call[0] not in ("__get__", "dim", "size", "__len__")]
    return f"{type(copy).__name__}-{hashlib.sha256(repr((shapes, steps)).encode()).hexdigest()[:8]}"
