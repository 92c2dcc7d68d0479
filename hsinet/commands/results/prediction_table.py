"""The lines of ``predictions.csv``."""

import numpy as np
import pandas as pd

from hsinet.evaluation.held_out import HeldOut
from hsinet.formats.tables import Table


def sample_names(table: Table, groups: np.ndarray) -> pd.DataFrame:
    """The ``row``, ``id`` and ``group`` of each sample."""
    ids = table.rows.astype(str) if table.ids is None else table.ids
    return pd.DataFrame({"row": table.rows, "id": ids, "group": groups})


def prediction_rows(samples: pd.DataFrame, model: str, held: HeldOut) -> pd.DataFrame:
    """One target's lines of ``predictions.csv``."""
    values = {"observed": held.observed, "predicted": held.predicted}
    if held.classes:
        values = {key: pd.array(held.classes, str).take(codes) for key, codes in values.items()}
        values |= {f"p_{label}": p for label, p in zip(held.classes, held.probabilities.T, strict=True)}
    place = {"repeat": held.repeat, "fold": held.fold, "model": model, "target": held.target}
    named = samples if np.array_equal(held.rows, samples.index) else samples.take(held.rows)
    return pd.concat([named.reset_index(drop=True), pd.DataFrame(place | values, copy=False)], axis=1)
