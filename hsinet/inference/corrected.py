"""A fitted model wrapped in the correction that transfers it to another instrument."""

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


class CorrectedModel(nn.Module):
    """A model transferred to a new instrument. It computes ``model(x @ matrix + offset) * slope + bias``.

    The sparse matrix is stored as ``sources`` and ``weights``. The output has the shape (1, rows, outputs), as that of
    any saved model has.

    Args:
        model: The model for the old instrument, which may itself be a transferred model.
        bands: The new instrument's bands.
        targets: The targets to predict, which are some or all of the model's.
        arrays: The values of the five buffers below, by name.
    """

    sources: Tensor  # (terms, model's bands) the columns that each of the model's bands is made from
    weights: Tensor  # (terms, model's bands)
    offset: Tensor  # (model's bands,)
    slope: Tensor  # (outputs,)
    bias: Tensor  # (outputs,)

    def __init__(
        self,
        model: "TorchModel | CorrectedModel",
        bands: Bands,
        targets: Sequence[str],
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__()
        self.model: TorchModel | CorrectedModel = model
        self.task: Task = replace(model.task, bands=bands, targets=tuple(targets))
        if model.task.classes:
            self.outputs = list(range(len(model.task.classes)))
        else:
            self.outputs = [model.task.targets.index(target) for target in targets]
        for name in ("sources", "weights", "offset", "slope", "bias"):
            self.register_buffer(name, torch.from_numpy(np.array(arrays[name])))
        self.eval()

    @classmethod
    def from_matrix(
        cls,
        model: "TorchModel | CorrectedModel",
        bands: Bands,
        targets: Sequence[str],
        matrix: Any,
        **vectors: np.ndarray,
    ) -> "CorrectedModel":
        """Build the transferred model from a sparse ``matrix`` (new instrument's bands, model's bands).

        Each column of the matrix should have few entries. ``vectors`` are ``offset``, ``slope`` and ``bias``.
        """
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
        """Map the new instrument's raw spectra (rows, bands) to predictions (1, rows, outputs)."""
        return self._correct_outputs(self.model.forward(self.correct_spectra(x)))

    def predict(self, x: Tensor) -> Tensor:
        """Predict (1, rows, outputs) from any number of the new instrument's raw spectra, without gradients."""
        return self._correct_outputs(self.model.predict(self.correct_spectra(x)))

    def linear(self) -> tuple[Tensor, Tensor] | None:
        """Return coefficients (bands, outputs) and intercepts for the new instrument, or None if nonlinear."""
        linear = self.model.linear()
        if linear is None:
            return None
        old_coefficients, old_intercept = linear
        coefficients = old_coefficients[:, self.outputs] * self.slope
        intercept = self._correct_outputs(old_intercept) + self.offset @ coefficients
        # Each old band is a weighted sum of new bands, so its coefficient is divided among those by the weights.
        terms = (self.weights[..., None] * coefficients).flatten(0, 1)
        return group_sums(terms, self.sources.flatten(), len(self.task.bands)), intercept

    def correct_spectra(self, x: Tensor) -> Tensor:
        """Convert the new instrument's spectra (rows, bands) to the old instrument's, which the model takes."""
        corrected = self.offset.to(x.dtype)
        for sources, weights in zip(self.sources, self.weights.to(x.dtype), strict=True):
            corrected = torch.addcmul(corrected, x.index_select(1, sources), weights)
        return corrected

    def _correct_outputs(self, outputs: Tensor) -> Tensor:
        """Select this model's targets from the wrapped model's outputs, and apply the slope and the bias."""
        return outputs[..., self.outputs] * self.slope.to(outputs.dtype) + self.bias.to(outputs.dtype)


def unwrap_corrections(model: TorchModel | CorrectedModel) -> tuple[TorchModel, list[CorrectedModel]]:
    """Split a model into the originally trained model and its instrument corrections, oldest first."""
    corrections: list[CorrectedModel] = []
    while isinstance(model, CorrectedModel):
        corrections.insert(0, model)
        model = model.model
    return model, corrections
