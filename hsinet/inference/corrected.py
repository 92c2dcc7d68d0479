"""A fitted model behind the correction that moves it to another instrument."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.evaluation.study import Task
from hsinet.formats.bands import Bands
from hsinet.numerics.execution import group_sums
from hsinet.solvers.model import TorchModel


class Corrected(nn.Module):
    """A model for another instrument: an affine map of its spectra, then the model, then a slope and a bias.

    It answers as a pack of one does, for the other instrument's ``bands`` and for some of the model's ``targets``.
    """

    sources: Tensor  # (terms, model's bands) the columns that each of the model's bands is made from
    weights: Tensor  # (terms, model's bands)
    offset: Tensor  # (model's bands,)
    slope: Tensor  # (outputs,)
    bias: Tensor  # (outputs,)

    def __init__(
        self,
        model: "TorchModel | Corrected",
        bands: Bands,
        targets: Sequence[str],
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__()
        self.model: TorchModel | Corrected = model
        self.task: Task = replace(model.task, bands=bands, targets=tuple(targets))
        numeric = [model.task.targets.index(target) for target in targets]
        self.outputs = list(range(len(model.task.classes))) or numeric
        for name in ("sources", "weights", "offset", "slope", "bias"):
            self.register_buffer(name, torch.from_numpy(np.array(arrays[name])))
        self.eval()

    @classmethod
    def of(
        cls,
        model: "TorchModel | Corrected",
        bands: Bands,
        targets: Sequence[str],
        matrix: Any,
        **vectors: np.ndarray,
    ) -> "Corrected":
        """From a sparse ``matrix`` (bands, model's bands) with few entries in a column, and offset, slope and bias."""
        from scipy.sparse import csc_array  # slow to import, and predicting does not need it

        columns = csc_array(matrix)
        counts = np.diff(columns.indptr)
        filled = np.arange(counts.max()) < counts[:, None]
        sources = np.zeros(filled.shape, np.int64)
        weights = np.zeros(filled.shape)
        sources[filled] = columns.indices
        weights[filled] = columns.data
        return cls(model, bands, targets, {"sources": sources.T, "weights": weights.T, **vectors})

    @property
    def device(self) -> torch.device:
        return self.offset.device

    def forward(self, x: Tensor) -> Tensor:
        """Spectra as the other instrument measures them (rows, bands) to (1, rows, outputs)."""
        return self._answers(self.model.forward(self.spectra(x)))

    def predict(self, x: Tensor) -> Tensor:
        """:meth:`forward` for any number of rows, without gradients."""
        return self._answers(self.model.predict(self.spectra(x)))

    def linear(self) -> tuple[Tensor, Tensor] | None:
        """Coefficients (bands, outputs) and intercepts on the other instrument's spectra, if the model has any."""
        if (linear := self.model.linear()) is None:
            return None
        slopes = linear[0][:, self.outputs] * self.slope
        intercept = self._answers(linear[1]) + self.offset @ slopes
        terms = (self.weights[..., None] * slopes).flatten(0, 1)
        return group_sums(terms, self.sources.flatten(), len(self.task.bands)), intercept

    def spectra(self, x: Tensor) -> Tensor:
        """The other instrument's spectra (rows, bands) as the model takes them."""
        corrected = self.offset.to(x.dtype)
        for sources, weights in zip(self.sources, self.weights.to(x.dtype), strict=True):
            corrected = torch.addcmul(corrected, x.index_select(1, sources), weights)
        return corrected

    def _answers(self, outputs: Tensor) -> Tensor:
        return outputs[..., self.outputs] * self.slope.to(outputs.dtype) + self.bias.to(outputs.dtype)


def unwrapped(model: TorchModel | Corrected) -> tuple[TorchModel, list[Corrected]]:
    """The model that was trained, and its corrections in the order in which they were made."""
    corrections: list[Corrected] = []
    while isinstance(model, Corrected):
        corrections.insert(0, model)
        model = model.model
    return model, corrections
