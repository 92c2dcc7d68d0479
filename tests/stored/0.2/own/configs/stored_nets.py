import torch
from lightning.pytorch import LightningModule
from torch import nn


class Narrow(nn.Sequential):
    def __init__(self, bands, outputs, width):
        super().__init__(nn.Linear(bands, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, outputs))


class NarrowWithSteps(LightningModule):
    def __init__(self, bands, outputs, width):
        super().__init__()
        self.layers = Narrow(bands, outputs, width)

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
