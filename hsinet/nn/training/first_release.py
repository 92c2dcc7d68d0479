"""Batches as 0.1 drew them, on the host, so that a sweep which it began ends with fits of one kind."""

import numpy as np
import torch
from torch import Tensor

from hsinet.nn.layers import DROPOUT_OFFSETS
from hsinet.nn.training.epoch import Epoch, NetworkPlan


class FirstReleaseEpoch(Epoch):
    """An epoch whose plans have a NumPy generator in place of a key. It cannot be captured."""

    def shuffled(self) -> Tensor:
        drawn = np.stack([self._drawn(plan) for plan in self.plans], 1)
        return torch.as_tensor(drawn, device=self.slots.device)

    def _drawn(self, plan: NetworkPlan) -> np.ndarray:
        assert plan.generator is not None
        rng, rows, draws = plan.generator, np.flatnonzero(plan.rows), np.zeros(len(self.slots), np.int64)
        order = np.resize(rng.permutation(rows), len(self.slots))
        draws[: len(rows)] = DROPOUT_OFFSETS
        if plan.dropout:
            draws[: len(rows)] += rng.integers(DROPOUT_OFFSETS, size=len(rows))
        if hasattr(self.net.body, "training_pass"):  # a user's module had a seed for each step
            draws[: len(rows) : self.batch_size] = rng.integers(1, 2**40, plan.steps)
        return np.stack([order, draws])
