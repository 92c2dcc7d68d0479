"""Refuse a fit that diverged."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from hsinet.building import Config
from hsinet.errors import InputError


def refuse_diverged(config: Config, state: Mapping[str, Tensor], predictions: Sequence[np.ndarray]) -> None:
    """Raise if a fit left weights or predictions that are not numbers."""
    broken = any(weights.isnan().any() for name, weights in state.items() if name.startswith("weights."))
    if broken or not all(np.isfinite(values).all() for values in predictions):
        raise InputError(f"Training {config['model']['name']} diverged. Lower model.lr.")
