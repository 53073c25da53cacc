"""Telling the first layer that near pixels belong together. It stays fully connected, and every weight is trained."""

import torch
from torch import nn

FAR = 10  # pixels; the penalty grows no further beyond this distance


class Locality(nn.Module):
    """Gives each unit a random spot of the image.

    With a `radius`, a unit's weights start concentrated around its spot, as a detector of edges or texture, which
    SGD is slow to find from weights spread over the whole image. With a `decay`, weights far from it cost more.
    """

    cost: torch.Tensor

    @torch.no_grad()
    def __init__(self, weight: torch.Tensor, image_shape: tuple[int, int], radius: float, decay: float) -> None:
        super().__init__()
        height, width = image_shape
        y, x = torch.rand(2, len(weight), 1, 1)
        rows, columns = torch.arange(height)[:, None] - y * (height - 1), torch.arange(width) - x * (width - 1)
        squared_distance = (rows**2 + columns**2).flatten(1)
        if radius:
            # The floor keeps far weights from being denormal numbers, which some CPUs multiply very slowly.
            weight *= torch.exp((-squared_distance / (2 * radius**2)).clamp(min=-20))
            weight /= weight.norm(dim=1, keepdim=True)
        if decay:
            self.register_buffer("cost", decay / 2 * (squared_distance / FAR**2).clamp(max=1))

    def penalty(self, weight: torch.Tensor) -> torch.Tensor:
        return (self.cost * weight.square()).sum()
