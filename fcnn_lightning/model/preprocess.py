"""From raw pixels to what the net sees."""

import torch
from torch import nn

from ..errors import InputError

FIT_ROWS = 10_000
MAX_WHITENED_PIXELS = 10_000  # the matrix has the square of this many entries


class Preprocess(nn.Module):
    """Scale 0-255 pixels to [-1, 1] through a power, then whiten them if `whitening` is above 0.

    Neighbouring pixels are so alike that a few directions dominate the input and cap the learning rate. Soft ZCA
    whitening scales each direction by (variance + whitening) ** -0.5, which evens them out without blowing up noise.
    """

    offset: torch.Tensor
    matrix: torch.Tensor
    fitted: torch.Tensor

    def __init__(self, pixels: int, pixel_power: float, whitening: float) -> None:
        super().__init__()
        self.pixel_power, self.whitening = float(pixel_power), whitening
        self.scale = 2 / 255**pixel_power
        if whitening:
            if pixels > MAX_WHITENED_PIXELS:
                raise InputError(
                    f"images of {pixels:,} pixels are too large to whiten (the limit is {MAX_WHITENED_PIXELS:,}). "
                    "Shrink them, or set model.whitening to 0 and model.lr to about 0.01."
                )
            self.register_buffer("offset", torch.zeros(pixels))
            self.register_buffer("matrix", torch.eye(pixels))
            self.register_buffer("fitted", torch.tensor(False))

    @property
    def needs_fit(self) -> bool:
        return bool(self.whitening and not self.fitted)

    def fit(self, images: torch.Tensor) -> None:
        x = self.curve(images).mul_(self.scale)
        mean = x.mean(0)
        x -= mean
        variances, directions = torch.linalg.eigh((x.T @ x / len(x)).cpu())
        gains = (variances.clamp_(min=0) + self.whitening).rsqrt()
        gains /= (variances * gains**2).mean().sqrt().clamp(min=1e-6)  # unit variance afterwards
        zca = directions * gains @ directions.T
        # Scaling, centring and whitening are all linear, so together they are one matrix product.
        self.matrix.copy_(zca * self.scale)
        self.offset.copy_(-mean.cpu() @ zca)
        self.fitted.fill_(True)

    def curve(self, images: torch.Tensor) -> torch.Tensor:
        return images.flatten(1) ** self.pixel_power

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.curve(images)
        return torch.addmm(self.offset, x, self.matrix) if self.whitening else x * self.scale - 1
