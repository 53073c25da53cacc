"""Telling the first layer that near pixels belong together. It stays fully connected, and every weight is trained."""

from typing import Any

import torch
from torch import nn

FAR = 10  # pixels; the penalty grows no further beyond this distance
SLOWEST, FASTEST = 0.25, 3.0  # radians a pixel: stripes that repeat every 25 to every 2 pixels
THRESHOLD = 0.3  # with ReLU and its like, a Gabor filter's unit stays silent on a weaker match than this


@torch.no_grad()
def make_local(layer: Any, shape: tuple[int, int], radius: float, gabor: bool, rectifies: bool) -> torch.Tensor:
    """Give each unit a random spot of the image, and return each weight's squared distance from it.

    With a `radius`, a unit's weights start concentrated around its spot. With `gabor` they also start as stripes of a
    random direction and spacing (a Gabor filter): a detector of edges or texture, which SGD is slow to find from noise.
    """
    weight, (height, width) = layer.weight, shape
    y, x = torch.rand(2, len(weight), 1, 1)
    rows, columns = torch.arange(height)[:, None] - y * (height - 1), torch.arange(width) - x * (width - 1)
    squared_distance = (rows**2 + columns**2).flatten(1)
    if radius:
        if gabor:
            weight.copy_(random_stripes(rows, columns).flatten(1))
            layer.bias.sub_(THRESHOLD * rectifies)
        # The floor keeps far weights from being denormal numbers, which some CPUs multiply very slowly.
        weight *= (squared_distance / (-2 * radius**2)).clamp_(min=-20).exp_()
        weight /= weight.norm(dim=1, keepdim=True)
    return squared_distance


def random_stripes(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    angle, phase, frequency = torch.rand(3, len(rows), 1, 1)
    across = rows * torch.cos(angle * torch.pi) + columns * torch.sin(angle * torch.pi)
    return across.mul_(SLOWEST + frequency * (FASTEST - SLOWEST)).add_(phase * 2 * torch.pi).cos_()


class Locality(nn.Module):
    """Distance decay: weights far from their unit's spot cost more."""

    cost: torch.Tensor

    def __init__(self, squared_distance: torch.Tensor, decay: float) -> None:
        super().__init__()
        if decay:
            self.register_buffer("cost", decay / 2 * (squared_distance / FAR**2).clamp(max=1))

    def penalty(self, weight: torch.Tensor) -> torch.Tensor:
        return (self.cost * weight.square()).sum()
