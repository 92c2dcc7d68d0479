"""Find suspect samples after a fit.

A suspect *lab value* has a very large prediction error although its spectrum is ordinary. A suspect *scan* has a
spectrum that is an outlier.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from hsinet.evaluation.held_out import HeldOut

LAB_VALUE = "lab value"
SCAN = "scan"
_FALSE_ALARM_RATE = 5e-4  # the probability that a correct value with a normal error exceeds the limit
# A class label is suspect if its predicted probability is below 2 / rows. That threshold is kept within these bounds.
_PROBABILITY_BOUNDS = (0.005, 0.03)
_MIN_ROWS = 8  # with fewer rows, the SD of the errors is too uncertain to call any value suspect
_COLUMNS = ["target", "suspect", "observed", "predicted", "error_in_sd", "t2", "q", "distance"]


def error_limit(rows: int) -> float:
    """Return the error, in SDs, beyond which a lab value is suspect in a table of this many rows.

    It is a quantile of Student's t: about 3.5 in a large table, and more in a small one, whose SD is less certain.
    """
    return float(-stdtrit(max(rows - 1, 1), _FALSE_ALARM_RATE / 2))


def diagnose_samples(held: HeldOut, distances: np.ndarray, ids: np.ndarray | None) -> pd.DataFrame:
    """Decide for each sample whether its lab value or its scan is suspect.

    Args:
        held: One target's held-out predictions.
        distances: (3, samples) T², Q and the overall distance, each divided by its limit. NaN for unused rows.
        ids: (samples,) sample names. Rows with the same name are repeat scans of one sample.

    Returns:
        A row for each sample that has a distance, indexed by its position. ``suspect`` is ``"lab value"``, ``"scan"``
            or empty. The other columns give the error and the distances.
    """
    frame = pd.DataFrame(dict(zip(("t2", "q", "distance"), distances, strict=True)))
    frame = frame.join(_classification_errors(held) if held.classes else _regression_errors(held))
    frame = frame[frame["distance"].notna()]
    large_error = frame["large_error"].eq(True)
    bad_scan = frame["distance"] > 1
    if ids is not None:
        # If another scan of the sample agrees with the lab value, a large error is the fault of this scan.
        is_confirmed = frame["agrees"].eq(True).groupby(ids[frame.index]).transform("any").eq(True)
        bad_scan |= large_error & is_confirmed
    suspect = pd.array([SCAN, LAB_VALUE, ""], str).take(np.select([bad_scan, large_error], [0, 1], 2))
    return frame.assign(target=held.target, suspect=suspect)[_COLUMNS]


def suspects_table(diagnoses: Sequence[pd.DataFrame], samples: pd.DataFrame) -> pd.DataFrame:
    """Return the table ``outliers.csv``: the suspect lab values, then the suspect scans, each worst first.

    Args:
        diagnoses: The result of :func:`diagnose_samples` for each target. A suspect scan is listed only once.
        samples: The columns that identify each row of the table, such as ``id``.
    """
    flagged = pd.concat([frame[frame["suspect"] != ""] for frame in diagnoses])
    flagged = flagged.sort_values("error_in_sd", key=abs, ascending=False, kind="stable")
    scans = flagged[flagged["suspect"] == SCAN]
    scans = scans[~scans.index.duplicated()].sort_values("distance", ascending=False, kind="stable")
    flagged = pd.concat([flagged[flagged["suspect"] == LAB_VALUE], scans])
    return samples.take(flagged.index).reset_index(drop=True).join(flagged.reset_index(drop=True))


def _regression_errors(held: HeldOut) -> pd.DataFrame:
    """Return each row's prediction error in robust SDs, with repeats of the cross-validation averaged.

    ``large_error`` marks errors beyond :func:`error_limit`, and ``agrees`` marks those within half of that limit.
    """
    frame = pd.DataFrame({"observed": held.observed, "predicted": held.predicted}).groupby(held.rows).mean()
    errors = frame["predicted"] - frame["observed"]
    errors -= errors.median()
    errors /= _error_scale(errors.abs().to_numpy(), frame["predicted"].to_numpy())
    limit = error_limit(len(errors))
    # The SD leaves out errors beyond 3.5 SDs. A first SD to find those comes from the 80% quantile of the absolute
    # errors, which is 1.28 SDs in a normal distribution.
    cutoff = 3.5 * errors.abs().quantile(0.8) / 1.28
    sd = np.sqrt(np.mean(errors[errors.abs() <= cutoff] ** 2))
    has_sd = len(errors) >= _MIN_ROWS and sd > 1e-9 * frame["observed"].abs().max()
    z = errors / sd if has_sd else errors * np.nan
    return frame.assign(error_in_sd=z, large_error=z.abs() > limit, agrees=z.abs() < limit / 2)


def _error_scale(sizes: np.ndarray, predicted: np.ndarray) -> np.ndarray | float:
    """Return each row's expected error as a multiple of the mean error, and at least 1.

    Errors often grow with the value. So the absolute errors ``sizes`` (rows,) are regressed on ``predicted`` (rows,),
    after the extremes of both are clipped.
    """
    sizes = np.minimum(sizes, np.quantile(sizes, 0.98, method="lower"))
    centred = np.clip(predicted, *np.quantile(predicted, [0.01, 0.99]))
    centred -= centred.mean()
    if not (sizes.any() and centred.any()):
        return 1.0
    return np.maximum(1, 1 + centred * (centred @ sizes) / (centred @ centred) / sizes.mean())


def _classification_errors(held: HeldOut) -> pd.DataFrame:
    """Return each row's observed and predicted class, with repeats of the cross-validation averaged.

    ``large_error`` marks rows whose observed class has a very low probability. ``agrees`` marks correct predictions.
    """
    rows, first = np.unique(held.rows, return_index=True)
    probabilities = held.probabilities
    observed = held.observed[first]
    if len(rows) < len(held.rows) or (rows != held.rows).any():
        probabilities = pd.DataFrame(probabilities).groupby(held.rows).mean().to_numpy()
    predicted = probabilities.argmax(1)
    names = pd.array(held.classes, str)
    threshold = np.clip(2 / len(observed), *_PROBABILITY_BOUNDS)
    large_error = probabilities[np.arange(len(observed)), observed] < threshold
    # If over 3% of the rows have such errors, or a class is never predicted right, the fault is the model's.
    are_rare = large_error.sum() <= max(2, 0.03 * len(large_error))
    class_is_recognised = np.isin(observed, observed[observed == predicted])
    large_error &= are_rare & class_is_recognised
    columns = {"observed": names.take(observed), "predicted": names.take(predicted), "error_in_sd": np.nan}
    return pd.DataFrame(columns | {"large_error": large_error, "agrees": observed == predicted}, rows)
