"""Suspect samples: a doubtful lab value has a wild error and an ordinary spectrum; a doubtful scan is itself odd."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hsinet.evaluation.held_out import HeldOut

LAB_VALUE = "lab value"
SCAN = "scan"
_CHANCE = 5e-4  # that a sound row's normal error passes the limit
_RULED_OUT = (0.005, 0.03)  # a class is ruled out below a probability of 2 / rows, within these bounds
_LEAST_ROWS = 8
_COLUMNS = ["target", "suspect", "observed", "predicted", "error_in_sd", "t2", "q", "distance"]


def error_limit(rows: int) -> float:
    """The error, in SDs, beyond which a value is doubtful: 3.5 in a large table, and more where the SD is unsure."""
    return float(-stdtrit(max(rows - 1, 1), _CHANCE / 2))


def diagnose(held: HeldOut, distances: np.ndarray, ids: np.ndarray | None) -> pd.DataFrame:
    """A line for each sample with a distance, under its position; ``suspect`` is empty for the sound ones.

    Args:
        distances: (3, samples) T², Q and the distance, each over its limit. NaN for rows that were not used.
        ids: (samples,) rows that share one are scans of one sample.
    """
    frame = pd.DataFrame(dict(zip(("t2", "q", "distance"), distances, strict=True)))
    frame = frame.join(_class_errors(held) if held.classes else _value_errors(held))
    frame = frame[frame["distance"].notna()]
    wild = frame["wild"].eq(True)
    odd = frame["distance"] > 1
    if ids is not None:  # the lab value is confirmed if another scan of the sample agrees with it
        odd |= wild & frame["agrees"].eq(True).groupby(ids[frame.index]).transform("any").eq(True)
    suspect = pd.array([SCAN, LAB_VALUE, ""], str).take(np.select([odd, wild], [0, 1], 2))
    return frame.assign(target=held.target, suspect=suspect)[_COLUMNS]


def suspects(diagnoses: Sequence[pd.DataFrame], samples: pd.DataFrame) -> pd.DataFrame:
    """The doubtful lab values, worst first, then the doubtful scans, each once. ``samples`` names the rows."""
    named = pd.concat([frame[frame["suspect"] != ""] for frame in diagnoses])
    named = named.sort_values("error_in_sd", key=abs, ascending=False, kind="stable")
    scans = named[named["suspect"] == SCAN]
    scans = scans[~scans.index.duplicated()].sort_values("distance", ascending=False, kind="stable")
    named = pd.concat([named[named["suspect"] == LAB_VALUE], scans])
    return samples.take(named.index).reset_index(drop=True).join(named.reset_index(drop=True))


def _value_errors(held: HeldOut) -> pd.DataFrame:
    frame = pd.DataFrame({"observed": held.observed, "predicted": held.predicted}).groupby(held.rows).mean()
    errors = frame["predicted"] - frame["observed"]
    errors -= errors.median()
    errors /= _widening(errors.abs().to_numpy(), frame["predicted"].to_numpy())
    limit = error_limit(len(errors))
    # The SD of the errors that are not wild. The 80th percentile, 1.28 SD, tells which those are.
    sd = np.sqrt(np.mean(errors[errors.abs() <= 3.5 * errors.abs().quantile(0.8) / 1.28] ** 2))
    usable = len(errors) >= _LEAST_ROWS and sd > 1e-9 * frame["observed"].abs().max()
    size = errors / sd if usable else errors * np.nan
    return frame.assign(error_in_sd=size, wild=size.abs() > limit, agrees=size.abs() < limit / 2)


def _widening(sizes: np.ndarray, predicted: np.ndarray) -> np.ndarray | float:
    """How many times the usual error is to be expected of each row, at least 1. Errors often grow with the value."""
    sizes = np.minimum(sizes, np.quantile(sizes, 0.98, method="lower"))
    place = np.clip(predicted, *np.quantile(predicted, [0.01, 0.99]))
    place -= place.mean()
    if not (sizes.any() and place.any()):
        return 1.0
    return np.maximum(1, 1 + place * (place @ sizes) / (place @ place) / sizes.mean())


def _class_errors(held: HeldOut) -> pd.DataFrame:
    rows, first = np.unique(held.rows, return_index=True)
    probabilities = held.probabilities
    observed = held.observed[first]
    if len(rows) < len(held.rows) or (rows != held.rows).any():
        probabilities = pd.DataFrame(probabilities).groupby(held.rows).mean().to_numpy()
    predicted = probabilities.argmax(1)
    names = pd.array(held.classes, str)
    wild = probabilities[np.arange(len(observed)), observed] < np.clip(2 / len(observed), *_RULED_OUT)
    # A model that often rules out the true class, or never finds that class, is the one in doubt.
    wild &= (wild.sum() <= max(2, 0.03 * len(wild))) & np.isin(observed, observed[observed == predicted])
    columns = {"observed": names.take(observed), "predicted": names.take(predicted), "error_in_sd": np.nan}
    return pd.DataFrame(columns | {"wild": wild, "agrees": observed == predicted}, rows)
