from torch import nn


class Narrow(nn.Sequential):
    def __init__(self, bands, outputs, width):
        super().__init__(nn.Linear(bands, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, outputs))
