"""Random changes to training images. They are drawn for a whole epoch on the host, and applied on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import check_range


@dataclass(frozen=True)
class Augmentation:
    """The `data.` settings of these names."""

    flip: float = 0.0
    shift: int = 0
    shift_share: float = 0.0

    def __post_init__(self) -> None:
        check_range("data.flip", self.flip, 0, 1)
        check_range("data.shift", self.shift, 0)
        check_range("data.shift_share", self.shift_share, 0, 1)

    def draw(self, count: int, random: np.random.RandomState) -> np.ndarray:
        """What is to be done to each of `count` images, as whole numbers (count, choices). No choices means nothing."""
        if not (self.flip or self.shift):
            return np.empty((count, 0), np.int64)
        is_flipped = random.random_sample((count, 1)) < self.flip
        is_shifted = random.random_sample((count, 1)) < self.shift_share
        down_and_right = is_shifted * random.randint(-self.shift, self.shift + 1, (count, 2))
        return np.hstack([is_flipped, down_and_right])

    def apply(self, images: Tensor, choices: Tensor) -> Tensor:
        """`images` is (count, height, width). Nothing here may read a value, or updates could not be replayed."""
        if not choices.numel():
            return images
        count, height, width = images.shape
        is_flipped, down, right = choices.unbind(1)
        images = torch.where(is_flipped.bool()[:, None, None], images.flip(2), images)
        padded = F.pad(images, (self.shift,) * 4)
        every_shift = padded.unfold(1, height, 1).unfold(2, width, 1)  # a view: (count, down, right, height, width)
        return every_shift[torch.arange(count, device=images.device), down + self.shift, right + self.shift]
