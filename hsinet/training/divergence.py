"""The test for a fit that diverged."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from hsinet.errors import InputError


def diverged(state: Mapping[str, Tensor], predictions: Sequence[np.ndarray]) -> bool:
    """Whether a fit left weights or predictions that are not numbers."""
    broken = any(weights.isnan().any() for name, weights in state.items() if name.startswith("weights."))
    return broken or not all(np.isfinite(values).all() for values in predictions)


def refuse_diverged(name: str, state: Mapping[str, Tensor], predictions: Sequence[np.ndarray]) -> None:
    if diverged(state, predictions):
        raise InputError(f"Training {name} diverged. Lower model.lr.")
