"""What the tests of the user's own code share."""

from torch import nn
from torch.nn import functional as F

from ..recipes import SMALL

SHORT = SMALL | {"data.val_size": 2039, "model.whitening": 0.0, "model.lr": 0.01}  # its last batch has one image
PAUSED = SHORT | {"trainer.max_time": "00:00:00:00"}


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(784, 16), nn.Linear(16, 10)

    def forward(self, x):
        return self.out(F.dropout(self.hidden(x.view(-1, 784)).relu(), 0.2, self.training))


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 5, 3), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(128), nn.LazyLinear(10))
