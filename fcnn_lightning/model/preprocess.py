"""From raw pixels to what the net sees."""

import torch
from torch import Tensor, nn

from ..errors import InputError

FIT_ROWS = 10_000
MAX_WHITENED_PIXELS = 10_000  # the matrix has the square of this many entries


class Preprocess(nn.Module):
    """Scale 0-255 pixels to [-1, 1] through a power, then whiten them if `whitening` is above 0.

    Neighbouring pixels are so alike that a few directions dominate the input and cap the learning rate. Soft ZCA
    whitening scales each direction by (variance + whitening) ** -0.5, which evens them out without blowing up noise.
    """

    offset: Tensor
    matrix: Tensor
    fitted: Tensor

    def __init__(self, pixels: int, pixel_power: float, whitening: float) -> None:
        super().__init__()
        self.pixel_power, self.whitening = float(pixel_power), whitening
        self.scale = 2 / 255**pixel_power
        if whitening:
            self.register_buffer("offset", torch.zeros(pixels))
            self.add_matrices(pixels)
            self.register_buffer("fitted", torch.tensor(False))

    def add_matrices(self, pixels: int) -> None:
        if pixels > MAX_WHITENED_PIXELS:
            raise InputError(
                f"images of {pixels:,} pixels are too large to whiten (the limit is {MAX_WHITENED_PIXELS:,}). "
                "Shrink them, set model.separable, or set model.whitening to 0 and model.lr to about 0.01."
            )
        self.register_buffer("matrix", torch.eye(pixels))

    @property
    def needs_fit(self) -> bool:
        return bool(self.whitening and not self.fitted)

    def fit(self, images: Tensor) -> None:
        x = self.curve(images).mul_(self.scale)
        mean = x.mean(0)
        self.fit_centred(x.sub_(mean), mean.cpu())
        self.fitted.fill_(True)

    def fit_centred(self, x: Tensor, mean: Tensor) -> None:
        variances, directions = torch.linalg.eigh((x.T @ x / len(x)).cpu())
        zca = directions * self.gains_for(variances.clamp_(min=0)) @ directions.T
        # Scaling, centring and whitening are all linear, so together they are one matrix product.
        self.matrix.copy_(zca * self.scale)
        self.offset.copy_(-mean @ zca)

    def gains_for(self, variances: Tensor) -> Tensor:
        gains = (variances + self.whitening).rsqrt()
        return gains / (variances * gains**2).mean().sqrt().clamp(min=1e-6)  # unit variance afterwards

    def curve(self, images: Tensor) -> Tensor:
        return images.flatten(1) ** self.pixel_power

    def forward(self, images: Tensor) -> Tensor:
        x = self.curve(images)
        return torch.addmm(self.offset, x, self.matrix) if self.whitening else x * self.scale - 1


class SeparablePreprocess(Preprocess):
    """Takes the directions to be products of a pattern down the image and one across it, as they nearly are.

    So it needs two small matrices in place of a large one: at 28x28, 112 multiply-adds a pixel in place of 784.
    """

    down: Tensor
    across: Tensor
    gains: Tensor

    def __init__(self, shape: tuple[int, int], pixel_power: float, whitening: float) -> None:
        self.shape = shape
        super().__init__(shape[0] * shape[1], pixel_power, whitening)

    def add_matrices(self, pixels: int) -> None:
        self.register_buffer("down", torch.eye(self.shape[0]))
        self.register_buffer("across", torch.eye(self.shape[1]))
        self.register_buffer("gains", torch.ones(self.shape))

    def fit_centred(self, x: Tensor, mean: Tensor) -> None:
        x = x.view(-1, *self.shape)
        down, across = (torch.linalg.eigh((v.T @ v).cpu())[1] for v in (x.mT.flatten(0, 1), x.flatten(0, 1)))
        variances = (down.T.to(x.device) @ x @ across.to(x.device)).square_().mean(0).cpu()
        self.down.copy_(down)
        self.across.copy_(across)
        self.gains.copy_(self.gains_for(variances) * self.scale)
        self.offset.copy_(-self.whiten(mean.to(self.down.device) / self.scale)[0])

    def whiten(self, x: Tensor) -> Tensor:
        amounts = (self.down.T @ (x.view(-1, *self.shape) @ self.across)).mul_(self.gains)
        return (self.down @ amounts @ self.across.T).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.whiten(self.curve(images)).add_(self.offset)
