from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.output = nn.Linear(49, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 10)

    def forward(self, x):
        return self.output(self.norm(self.hidden(x.flatten(1))).tanh())
