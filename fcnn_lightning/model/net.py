"""The net itself."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


class FCNN(nn.Module):
    """Fully connected: `num_layers` hidden layers with ReLU, then one logit a class."""

    def __init__(
        self,
        num_layers: int = 2,
        hidden_size: int = 1024,
        dropout: float = 0.0,
        input_size: int = 784,
        num_classes: int = 10,
    ) -> None:
        super().__init__()
        sizes = [input_size, *[hidden_size] * num_layers, num_classes]
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.dropout = dropout

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        *hidden, head = self.layers
        x = x.flatten(1)
        for layer in hidden:
            x = F.dropout(layer(x).relu_(), self.dropout, self.training)
        return head(x)


def training_flops(net: nn.Module) -> int:
    """For one image: each layer's product, its weights' gradient and, but for the first, its input's gradient."""
    weights = [parameter.numel() for name, parameter in net.named_parameters() if name.endswith("weight")]
    return 2 * (3 * sum(weights) - weights[0])
