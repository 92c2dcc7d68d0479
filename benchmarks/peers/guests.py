"""Networks as researchers often write them, with global pooling, a class token or batch norm."""

import torch
from torch import nn


def pooled_cnn(bands, outputs):
    return nn.Sequential(
        nn.Unflatten(1, (1, bands)),
        nn.Conv1d(1, 8, 15, stride=8, padding=7),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.Conv1d(8, 16, 7, stride=2, padding=3),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(16, outputs),
    )


def normed_mlp(bands, outputs):
    return nn.Sequential(
        nn.Linear(bands, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, outputs)
    )


class ClassToken(nn.Module):
    def __init__(self, bands, outputs, patches=10, width=16):
        super().__init__()
        self.embedding = nn.Conv1d(1, width, bands // patches, stride=bands // patches)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.position = nn.Parameter(0.02 * torch.randn(1 + bands // (bands // patches), width))
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.last = nn.Linear(width, outputs)

    def forward(self, spectra):
        tokens = self.embedding(spectra[:, None]).mT
        tokens = torch.cat([self.token.expand(len(tokens), -1, -1), tokens], 1) + self.position
        return self.last(self.encoder(tokens)[:, 0])


class LastState(nn.Module):
    def __init__(self, bands, outputs, patches=10, width=16):
        super().__init__()
        self.patch = bands // patches
        self.memory = nn.GRU(self.patch, width, batch_first=True)
        self.last = nn.Linear(width, outputs)

    def forward(self, spectra):
        return self.last(self.memory(spectra.unfold(1, self.patch, self.patch))[0][:, -1])
