"""Fits and tests models under DDP with two processes. ``test_distributed.py`` runs it, and checks what it saves."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from hsinet.datamodules import TableDataModule
from hsinet.models import MLP, PLS, OwnModule
from hsinet.models.one_by_one import OneByOne

QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Mean(OneByOne):
    def learn(self, train):
        return {"mean": train.y.mean(0)}

    def answer(self, state, x):
        return state["mean"].expand(len(x), -1)


class Stream(IterableDataset):
    """Serves each process all rows, or only its own share of them."""

    def __init__(self, rows, shared_out):
        self.rows = list(zip(*rows, strict=True))
        self.shared_out = shared_out

    def __iter__(self):
        return iter(self.rows[torch.distributed.get_rank() :: 2] if self.shared_out else self.rows)


def normed(bands, outputs):
    return nn.Sequential(nn.Linear(bands, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, outputs))


def main(folder):
    data = TableDataModule(folder / "trial.csv", target="lignin", group="family", batch_size=8)
    rows, test_rows = data.train_dataloader().dataset, data.test_dataloader().dataset
    plain = DataLoader(torch.utils.data.TensorDataset(*rows.tensors), batch_size=8, shuffle=True)
    cases = {
        "mlp": (MLP(), data),
        "own": (OwnModule(normed), data),
        "pls": (PLS(components=3), data),
        "mean": (Mean(), plain),
        "whole_stream": (Mean(), DataLoader(Stream(rows[:16], shared_out=False), batch_size=8)),
        "shared_stream": (Mean(), DataLoader(Stream(rows[:16], shared_out=True), batch_size=8)),
    }
    results = {}
    for name, (model, training) in cases.items():
        trainer = Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp", **QUIET)
        trainer.fit(model, training)
        (scores,) = trainer.test(model, plain if isinstance(model, Mean) else data, verbose=False)
        trainer.save_checkpoint(folder / f"{name}.ckpt")
        results[name] = scores, model(test_rows.tensors[0]).detach()
    torch.save(results, folder / f"rank{trainer.global_rank}.pt")


def main_with_forks(folder):
    """As in a notebook, where the fit is in other processes than the user's."""
    data = TableDataModule(folder / "trial.csv", target="lignin", group="family", batch_size=8)
    results = {}
    for name, model in {"own": OwnModule(normed), "pls": PLS(components=3)}.items():
        trainer = Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp_fork", **QUIET)
        trainer.fit(model, data)
        (scores,) = trainer.test(model, data, verbose=False)
        results[name] = scores, model(data.test_dataloader().dataset.tensors[0]).detach()
    torch.save(results, folder / "forked.pt")


if __name__ == "__main__":
    (main if sys.argv[2] == "ddp" else main_with_forks)(Path(sys.argv[1]))
