"""Wavelength importance: which bands a model's predictions depend on. It works for any model that can predict.

One window of each spectrum is replaced by the mean spectrum, which changes the prediction. The window's importance is
the covariance of that change with the prediction itself, divided by the prediction's variance. For a linear model this
is coefficient × covariance, summed over the window, and the importances add up to 1.

A gradient or a permutation importance would also mark bands that only cancel an interfering signal, and noise that a
derivative magnifies. Such bands change the prediction much, but the change is not correlated with the prediction.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.formats.bands import MIN_SPECTRUM_BANDS, Bands

#: A function from raw spectra (rows, bands) to predictions (rows, outputs).
Predict = Callable[[np.ndarray], np.ndarray]

MAX_IMPORTANCE_FOLDS = 10  # importance is averaged over at most this many folds, to bound the time
_WINDOWS = 32  # windows over the whole spectrum; with several tissues, each has at least half as many
# Importance is measured on a twentieth of the table's rows, summed over all folds, and within these bounds.
_MIN_ROWS = 80
_MAX_ROWS = 320
_MIN_ROWS_PER_FOLD = 12
_CHUNK_FLOATS = 2**21  # values of altered spectra that are predicted at once


def choose_importance_rows(samples: Samples, folds: Sequence[Member]) -> list[np.ndarray]:
    """Choose for each fold the row numbers on which wavelength importance is measured.

    Held-out rows are chosen first. Training rows are added only if a fold holds out too few.
    """
    total = np.clip(np.count_nonzero(samples.known) // 20, _MIN_ROWS, _MAX_ROWS)
    chosen = []
    for fold in folds:
        rows = np.random.default_rng([fold.seed, fold.fold + 1]).permutation(np.flatnonzero(samples.known))
        held_out_first = rows[np.argsort(fold.train[rows], kind="stable")]
        chosen.append(held_out_first[: max(total // len(folds), _MIN_ROWS_PER_FOLD)])
    return chosen


def band_importance(
    predict: Predict, x: np.ndarray, columns: np.ndarray, bands: Bands, classes: bool = False
) -> np.ndarray:
    """Return each band's share of the variance of a model's predictions, as (targets, columns).

    Args:
        predict: The model, as a function from raw spectra to predictions.
        x: (rows, bands) raw spectra.
        columns: The columns of ``x`` that the model uses.
        bands: The wavelengths and tissues of these columns.
        classes: Whether the outputs are the class probabilities of one target.
    """
    deviations = _deviations_from_mean(x[:, columns], bands)
    windows = _triangular_windows(bands)
    with_empty_window = np.vstack([np.zeros(len(columns)), windows])
    predicted, *without = _predict_without_windows(predict, x, columns, deviations, with_empty_window)
    changes = predicted - np.array(without)  # (windows, rows, outputs)
    changes = _subtract_mean(np.nan_to_num(changes), axis=1)
    predicted = _subtract_mean(predicted, axis=0)

    covariances = np.einsum("wro,ro->ow", changes, predicted)
    variances = np.square(predicted).sum(0)
    importance = np.zeros((len(variances), len(columns)))
    for number, window in enumerate(windows):
        inside = np.flatnonzero(window)
        shares = _band_shares(deviations[:, inside], changes[number], window[inside])
        importance[:, inside] += covariances[:, number, None] * shares
    if classes:
        importance = importance.sum(0, keepdims=True)
        variances = variances.sum(keepdims=True)
    return importance / np.where(variances > 0, variances, np.inf)[:, None]


def importance_rows(target: str, bands: Bands, by_fold: np.ndarray) -> pd.DataFrame:
    """Return one target's rows of ``importance.csv``: each band's mean importance and its SD over the folds.

    ``by_fold`` (folds, bands) holds each fold's importances. A negative mean, which marks a band that only corrects
    other bands, is shown as 0.
    """
    sd = by_fold.std(0, ddof=1) if len(by_fold) > 1 else np.nan
    names = band_columns(bands)
    columns = {"target": target, "wavelength": names.pop("wavelength"), "importance": by_fold.mean(0).clip(0)}
    return pd.DataFrame(columns | {"sd": sd} | names)


def band_columns(bands: Bands) -> dict[str, np.ndarray]:
    """Return the columns that identify bands in an output table: ``wavelength``, and ``tissue`` if named."""
    return {"wavelength": bands.wavelengths} | ({"tissue": bands.tissue} if any(bands.tissues) else {})


def _deviations_from_mean(x: np.ndarray, bands: Bands) -> np.ndarray:
    """Return spectra (rows, bands) minus the mean spectrum, with each one's offset, slope and gain removed.

    Subtracting a window of these deviations replaces that window by a mean spectrum that matches the spectrum's own
    brightness. The plain mean would leave a step in the spectrum, which no measured spectrum has.
    """
    mean = x.mean(0)
    deviations = x - mean
    for part in bands.tissues.values():
        nm = bands.wavelengths[part]
        if len(nm) >= MIN_SPECTRUM_BANDS:
            scatter = np.linalg.qr(np.column_stack([np.ones_like(nm), nm - nm.mean(), mean[part]]))[0]
            deviations[:, part] -= deviations[:, part] @ scatter @ scatter.T
    return deviations


def _triangular_windows(bands: Bands) -> np.ndarray:
    """Return overlapping triangular weights (windows, bands) that add up to 1 at each band.

    Rectangular windows would have sharp edges, which a model that takes derivatives would react to.
    """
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


def _predict_without_windows(
    predict: Predict, x: np.ndarray, columns: np.ndarray, deviations: np.ndarray, windows: np.ndarray
) -> np.ndarray:
    """Predict the spectra ``x`` once per window, with that window replaced by the mean spectrum.

    ``deviations`` (rows, columns) and ``windows`` (windows, columns) cover the ``columns`` of ``x`` that the model
    uses. The result is (windows, rows, outputs).
    """
    chunk_size = max(1, _CHUNK_FLOATS // x.size)
    predictions = []
    for start in range(0, len(windows), chunk_size):
        chunk = windows[start : start + chunk_size]
        spectra = np.repeat(x[None], len(chunk), axis=0)
        for changed, window in zip(spectra, chunk, strict=True):
            inside = np.flatnonzero(window)
            changed[:, columns[inside]] -= deviations[:, inside] * window[inside]
        predictions.append(predict(spectra.reshape(-1, x.shape[1])).reshape(len(chunk), len(x), -1))
    return np.concatenate(predictions)


def _band_shares(deviations: np.ndarray, changes: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Divide one window's importance among its bands. Returns shares (outputs, bands) that add up to 1.

    A band gets a large share if its deviation, or the square of its deviation, is strongly correlated with the change
    in the prediction.

    Args:
        deviations: (rows, bands) the deviations from the mean spectrum inside the window.
        changes: (rows, outputs) how much the predictions change when the window is replaced.
        window: (bands,) the window's weights.
    """
    directions = _standardise_columns(changes).T
    linear, quadratic = (directions @ _standardise_columns(values) for values in (deviations, deviations**2))
    weights = window * (np.maximum(linear**4, quadratic**4) + 1e-12)
    return weights / weights.sum(1, keepdims=True)


def _standardise_columns(values: np.ndarray) -> np.ndarray:
    """Centre each column and scale it to length 1, so that dot products of columns are correlations."""
    centred = _subtract_mean(values, axis=0)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-150)


def _subtract_mean(values: np.ndarray, axis: int) -> np.ndarray:
    """Subtract the mean along ``axis``. Values that are all equal give exact zeros, with no rounding error."""
    shifted = values - values.take([0], axis)
    return shifted - shifted.mean(axis, keepdims=True)
