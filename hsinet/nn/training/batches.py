"""The training data of a pack of networks, and batches drawn from it by index."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_GATHERED_FLOATS, _PIECE_FLOATS = 2**17, 2**20  # what suits a CPU's cache
_GPU_FACTOR = 64  # a GPU prefers few, large calls


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The spectra and targets of a pack of networks. All but ``spectra`` have the network axis first."""

    spectra: Tensor  # (copies × rows, bands), not yet standardised; one copy unless members' spectra differ
    first_row: Tensor  # (networks, 1) where each one's copy starts
    gain: Tensor  # (networks, 1, bands)
    shift: Tensor  # (networks, 1, bands) added after the gain
    target: Tensor  # (networks, rows, outputs) standardised, zero where unknown
    weight: Tensor  # (networks, rows, outputs) zero where unknown
    variants: int = 0  # each copy is followed by so many augmented ones, which training draws its rows from

    def __getitem__(self, networks: slice | Tensor) -> "TrainingData":
        tensors = (self.first_row, self.gain, self.shift, self.target, self.weight)
        first_row, gain, shift, target, weight = (tensor[networks] for tensor in tensors)
        return TrainingData(self.spectra, first_row, gain, shift, target, weight, self.variants)

    def inputs(self, rows: Tensor) -> Tensor:
        """The standardised spectra (..., networks, batch, bands) of rows (..., networks, batch)."""
        x = self.spectra.index_select(0, (rows + self.first_row).flatten()).view(*rows.shape, -1)
        return torch.addcmul(self.shift, x, self.gain, out=x)

    def inputs_of(self, network: int, rows: Tensor) -> Tensor:
        """One network's :meth:`inputs` (rows, bands)."""
        return self[network : network + 1].inputs(rows[None])[0]

    def batches(self, rows: Tensor, draws: Tensor) -> Iterator[Tensor]:
        """:meth:`inputs` of rows (steps, networks, batch), step by step. A row's draw picks its variant."""
        if self.variants:
            rows = rows + (1 + (draws >> 8) % self.variants) * self.target.shape[1]
        ahead = max(1, self._at_once(_GATHERED_FLOATS) // (rows[0].numel() * self.spectra.shape[1]))
        return (batch for some in rows.split(ahead) for batch in self.inputs(some))

    def pieces(self, rows: Tensor, floats: int) -> Iterator[Tensor]:
        """:meth:`inputs` of many rows (networks, rows), a few at a time, if each takes so many floats."""
        return map(self.inputs, rows.split(max(8, self._at_once(_PIECE_FLOATS) // (len(rows) * floats)), 1))

    def targets(self, rows: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """The rows' targets, and each entry's share of its batch's weight: none unless ``real``."""
        network = torch.arange(len(self.target), device=rows.device)[:, None]
        weight = self.weight[network, rows] * real[..., None]
        return self.target[network, rows], shares(weight)

    def _at_once(self, floats: int) -> int:
        return floats if self.spectra.is_cpu else _GPU_FACTOR * floats


def shares(weight: Tensor) -> Tensor:
    """Each entry's share of its batch's weight, for ``weight`` (..., batch, outputs)."""
    return weight / weight.sum((-2, -1), keepdim=True).clamp(min=1e-30)
