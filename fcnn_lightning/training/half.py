"""Mixed precision with two casts an update, where autocast makes two for each weight and bias."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ..model.net import FCNN


class HalfCopy:
    """A bf16 copy of the net does the products, and gives the very numbers that autocast would."""

    def __init__(self, net: nn.Module) -> None:
        self.copy = deepcopy(net).bfloat16()
        self.weights, self.halves = list(net.parameters()), list(self.copy.parameters())
        self.gradients = [torch.empty_like(weight) for weight in self.weights]

    @staticmethod
    def suits(module: Any) -> bool:
        """Batch norm and distance decay work on the weights in fp32, and a user's net may do anything."""
        is_plain = isinstance(module.net, FCNN) and not module.net.norms and not module.hparams.distance_decay
        return is_plain and module.trainer.precision == "bf16-mixed"

    def __call__(self, x: Tensor) -> Tensor:
        for half in self.halves:
            half.grad = None
        with torch.no_grad():
            torch._foreach_copy_(self.halves, self.weights)  # type: ignore[arg-type]
        return self.copy(x)

    def hand_back(self) -> None:
        torch._foreach_copy_(self.gradients, [half.grad for half in self.halves])  # type: ignore[misc]
        for weight, gradient in zip(self.weights, self.gradients):
            weight.grad = gradient
