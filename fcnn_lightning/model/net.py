"""The net itself."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "abs": torch.abs,
}


class FCNN(nn.Module):
    """Fully connected: `num_layers` hidden layers of `hidden_size`, or those of `hidden_sizes`, then the logits."""

    def __init__(
        self,
        num_layers: int = 2,
        hidden_size: int = 1024,
        dropout: float = 0.0,
        input_size: int = 784,
        num_classes: int = 10,
        *,
        hidden_sizes: Sequence[int] | None = None,
        activation: str = "relu",
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        hidden = [hidden_size] * num_layers if hidden_sizes is None else hidden_sizes
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([input_size, *hidden, num_classes]))
        self.norms = nn.ModuleList(nn.BatchNorm1d(size) for size in hidden if batch_norm)
        self.activation, self.dropout = activation, dropout

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """From inputs (batch, ...) to logits (batch, classes)."""
        return self.through_layers(x.flatten(1))

    def through_layers(self, x: torch.Tensor) -> torch.Tensor:
        *hidden_layers, output_layer = self.layers
        for number, layer in enumerate(hidden_layers):
            x = layer(x)
            if self.norms:
                x = self.norms[number](x)
            x = ACTIVATIONS[self.activation](x)
            x = self.drop_units(x)
        return output_layer(x)

    def drop_units(self, x: torch.Tensor) -> torch.Tensor:
        return F.dropout(x, self.dropout, self.training)
