"""A checkpoint of version 1, in which each tensor of a user's module held the whole ensemble.

To write the stored files, run this file with hsinet 0.2.0.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hsinet.models import OwnModule
from hsinet.nn.rank_head import LowRankHead

CHECKPOINT = Path(__file__).with_name("own_module_version_1.ckpt")
X = torch.tensor(np.random.default_rng(0).normal(size=(24, 6)).cumsum(1))
LOADER = DataLoader(TensorDataset(X, X[:, 2] - X[:, 4].abs()), batch_size=8)


def normed(bands, outputs):
    return nn.Sequential(nn.Linear(bands, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, outputs))


def fit(epochs, checkpoint=None):
    trainer = Trainer(max_epochs=epochs, accelerator="cpu", barebones=True)
    model = OwnModule(normed, head=LowRankHead(), ensemble=2, lr=0.05)
    trainer.fit(model, LOADER, ckpt_path=checkpoint)
    return trainer, model(X).detach()[:, 0].numpy()


@pytest.mark.filterwarnings("ignore:::lightning")
def test_it_predicts_and_resumes_as_it_did():
    saved, resumed = np.loadtxt(CHECKPOINT.with_suffix(".csv"), delimiter=",").T
    loaded = OwnModule.load_from_checkpoint(CHECKPOINT, weights_only=True, module=normed)
    np.testing.assert_allclose(loaded(X).detach()[:, 0], saved, atol=1e-5)
    np.testing.assert_allclose(fit(4, CHECKPOINT)[1], resumed, atol=1e-4)


if __name__ == "__main__":
    trainer, answers = fit(2)
    trainer.save_checkpoint(CHECKPOINT)
    np.savetxt(CHECKPOINT.with_suffix(".csv"), np.c_[answers, fit(4, CHECKPOINT)[1]], "%.8g", ",")
