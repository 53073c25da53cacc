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


@torch.no_grad()
def start_local(weight: torch.Tensor, image_shape: tuple[int, int], radius: float) -> None:
    """Concentrate each unit's random first-layer weights around a spot of the image.

    The units then start as detectors of edges and texture, which SGD is slow to find from weights spread over the
    whole image. The layer stays fully connected, and every weight is trained.
    """
    height, width = image_shape
    y, x = torch.rand(2, len(weight), 1, 1)
    distance = (torch.arange(height)[:, None] - y * (height - 1)) ** 2 + (torch.arange(width) - x * (width - 1)) ** 2
    # The floor keeps far weights from being denormal numbers, which some CPUs multiply very slowly.
    weight *= torch.exp((-distance / (2 * radius**2)).clamp(min=-20)).flatten(1)
    weight /= weight.norm(dim=1, keepdim=True)
