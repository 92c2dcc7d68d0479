"""Which wavelengths a model's predictions rest on. The model is only asked to predict, so any model will do.

One window of each spectrum is replaced by the mean spectrum, and the prediction moves. The window's importance is the
covariance of that move with the prediction itself, as a share of the prediction's variance. For a linear model this is
coefficient × covariance, summed over the window, and the shares add up to 1.

A plain gradient or permutation would also mark the bands that only cancel an interfering signal, and the noise that a
derivative magnifies. Their moves are large, but do not go with the prediction.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.formats.bands import SURELY_A_SPECTRUM, Bands

#: Raw spectra (rows, bands) to (rows, outputs).
Predict = Callable[[np.ndarray], np.ndarray]

MOST_FOLDS = 10
_WINDOWS = 32  # over the whole spectrum; each of several tissues has at least half as many
# How many spectra are tried, over all folds: a twentieth of the table, within these limits.
_FEWEST_ROWS = 80
_MOST_ROWS = 320
_FEWEST_IN_FOLD = 12
_PIECE_FLOATS = 2**21


def probe_rows(samples: Samples, folds: Sequence[Member]) -> list[np.ndarray]:
    """For each fold, the rows to try: held-out ones, and training rows only where those are too few."""
    total = np.clip(np.count_nonzero(samples.known) // 20, _FEWEST_ROWS, _MOST_ROWS)
    chosen = []
    for fold in folds:
        rows = np.random.default_rng([fold.seed, fold.fold + 1]).permutation(np.flatnonzero(samples.known))
        held_out_first = rows[np.argsort(fold.train[rows], kind="stable")]
        chosen.append(held_out_first[: max(total // len(folds), _FEWEST_IN_FOLD)])
    return chosen


def band_importance(
    predict: Predict, x: np.ndarray, columns: np.ndarray, bands: Bands, classes: bool = False
) -> np.ndarray:
    """Each band's share of the variance of the predictions, (targets, columns).

    Args:
        predict: The model.
        x: (rows, bands) spectra as measured.
        columns: Those that the model reads.
        bands: The wavelengths and tissues of these columns.
        classes: Whether the outputs are the class probabilities of one target.
    """
    deviations = _deviations(x[:, columns], bands)
    windows = _windows(bands)
    none_and_each = np.vstack([np.zeros(len(columns)), windows])
    predicted, *without = _without_windows(predict, x, columns, deviations, none_and_each)
    moves = predicted - np.array(without)  # (windows, rows, outputs)
    moves = _centred(np.nan_to_num(moves), axis=1)
    predicted = _centred(predicted, axis=0)

    covariances = np.einsum("wro,ro->ow", moves, predicted)
    variances = np.square(predicted).sum(0)
    importance = np.zeros((len(variances), len(columns)))
    for number, window in enumerate(windows):
        inside = np.flatnonzero(window)
        shares = _shares_of_window(deviations[:, inside], moves[number], window[inside])
        importance[:, inside] += covariances[:, number, None] * shares
    if classes:
        importance = importance.sum(0, keepdims=True)
        variances = variances.sum(keepdims=True)
    return importance / np.where(variances > 0, variances, np.inf)[:, None]


def importance_rows(target: str, bands: Bands, by_fold: np.ndarray) -> pd.DataFrame:
    """One target's lines of ``importance.csv``, from (folds, bands). A band that only corrects others gets 0."""
    sd = by_fold.std(0, ddof=1) if len(by_fold) > 1 else np.nan
    names = band_columns(bands)
    columns = {"target": target, "wavelength": names.pop("wavelength"), "importance": by_fold.mean(0).clip(0)}
    return pd.DataFrame(columns | {"sd": sd} | names)


def band_columns(bands: Bands) -> dict[str, np.ndarray]:
    """The columns that name bands in a table: ``wavelength`` and, if the spectra have one, ``tissue``."""
    return {"wavelength": bands.wavelengths} | ({"tissue": bands.tissue} if any(bands.tissues) else {})


def _deviations(x: np.ndarray, bands: Bands) -> np.ndarray:
    """Each spectrum less the mean spectrum, which is first given that spectrum's own offset, slope and gain.

    Otherwise a window of the mean would make a step in the spectrum, which no measured spectrum has.
    """
    mean = x.mean(0)
    deviations = x - mean
    for part in bands.tissues.values():
        nm = bands.wavelengths[part]
        if len(nm) >= SURELY_A_SPECTRUM:
            scatter = np.linalg.qr(np.column_stack([np.ones_like(nm), nm - nm.mean(), mean[part]]))[0]
            deviations[:, part] -= deviations[:, part] @ scatter @ scatter.T
    return deviations


def _windows(bands: Bands) -> np.ndarray:
    """Triangles (windows, bands) that add up to 1 at each band. Sharp edges would upset a derivative."""
    windows = []
    for part in bands.tissues.values():
        size = part.stop - part.start
        count = min(size, max(_WINDOWS // len(bands.tissues), _WINDOWS // 2))
        centres = np.linspace(0, size - 1, count)
        for peak in np.eye(count):
            window = np.zeros(len(bands))
            window[part] = np.interp(np.arange(size), centres, peak)
            windows.append(window)
    return np.array(windows)


def _without_windows(
    predict: Predict, x: np.ndarray, columns: np.ndarray, deviations: np.ndarray, windows: np.ndarray
) -> np.ndarray:
    """The predictions (windows, rows, outputs) with each window in turn replaced by the mean spectrum."""
    at_once = max(1, _PIECE_FLOATS // x.size)
    predictions = []
    for start in range(0, len(windows), at_once):
        piece = windows[start : start + at_once]
        spectra = np.repeat(x[None], len(piece), axis=0)
        for changed, window in zip(spectra, piece, strict=True):
            inside = np.flatnonzero(window)
            changed[:, columns[inside]] -= deviations[:, inside] * window[inside]
        predictions.append(predict(spectra.reshape(-1, x.shape[1])).reshape(len(piece), len(x), -1))
    return np.concatenate(predictions)


def _shares_of_window(deviations: np.ndarray, moves: np.ndarray, window: np.ndarray) -> np.ndarray:
    """How a window's importance is divided among its bands, (outputs, bands).

    Most goes to the bands whose deviations (rows, bands), or their squares, follow the moves (rows, outputs) best.
    """
    directions = _unit_columns(moves).T
    linear, quadratic = (directions @ _unit_columns(values) for values in (deviations, deviations**2))
    weights = window * (np.maximum(linear**4, quadratic**4) + 1e-12)
    return weights / weights.sum(1, keepdims=True)


def _unit_columns(values: np.ndarray) -> np.ndarray:
    centred = _centred(values, axis=0)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-150)


def _centred(values: np.ndarray, axis: int) -> np.ndarray:
    """Less their mean. Values that are all equal give exact zeros."""
    shifted = values - values.take([0], axis)
    return shifted - shifted.mean(axis, keepdims=True)
