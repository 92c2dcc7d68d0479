"""Find slips among spectra: dead scans, codes such as 65535, and rows or bands on another scale."""

from collections.abc import Iterator

import numpy as np

_BAND_CODES = (-9, -99, -999, -9999, -99999, 999, 9999, 99999, -32768, 32767, 65535)
_BLOCK = 2**17  # cells that are read at a time


def spectrum_slips(spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(rows,) which spectra are slips, and each one's band that shows it best. Empty rows are none.

    A slip is flat, holds a code such as 65535, or is on another scale than the rest, or has one band far off.
    """
    calm = _calm_bands(spectra)
    low, high, peak = _extremes(spectra, calm)
    scanned = np.isfinite(low) & np.isfinite(high)
    flat = scanned & (low == high) & (spectra.shape[1] > 2)
    if flat.sum() == scanned.sum():
        flat[:] = False
    suspects = scanned & ~flat & (np.isin(low, _BAND_CODES) | np.isin(high, _BAND_CODES))
    ordinary, slips = scanned & ~flat & ~suspects & (peak > 0), flat
    if ordinary.sum() >= 4:
        centred = np.median(low[ordinary]) < -0.5 * np.median(high[ordinary])
        least, most = _sound_peaks(np.sort(peak[ordinary]))
        slips |= ordinary & ((peak > most) | ((peak < least) & ~centred))
    ordinary &= ~slips
    codes = _remote_codes(
        np.r_[low[ordinary], high[ordinary], spectra[np.flatnonzero(suspects)[:64]].ravel()]
    )
    coded = suspects & (np.isin(low, codes) | np.isin(high, codes))
    slips |= coded
    bands = np.zeros(len(spectra), int)
    for row in np.flatnonzero(slips).tolist():
        telling = np.isin(spectra[row], codes) if coded[row] else calm
        bands[row] = np.nan_to_num(np.abs(spectra[row]) * telling).argmax()
    for row, band in _spikes(spectra, scanned & ~slips, calm):
        slips[row], bands[row] = True, band
    return slips, bands


def _spikes(spectra: np.ndarray, sound: np.ndarray, calm: np.ndarray) -> Iterator[tuple[int, int]]:
    """The rows and bands at which one value leaps out of a smooth spectrum, as 0, -1 or a lost decimal point does.

    It is far from the other rows' values there, unlike its neighbours in size, and the row's only such leap.
    """
    sample = spectra[np.flatnonzero(sound)[:: max(1, sound.sum() // 64)]]
    sample = sample[np.isfinite(sample).all(1)]
    if len(calm) < 20 or len(sample) < 8:
        return
    usual = np.median(sample, 0)
    reach = np.where(calm, 8 * np.median(np.abs(sample - usual), 0), np.inf)
    reach[reach == 0] = reach[[0, -1]] = np.inf
    low, high, step = usual - reach, usual + reach, max(1, _BLOCK // len(calm))
    for start in range(0, len(spectra), step):
        block = spectra[start : start + step]
        far = (block < low) | (block > high)
        for row in np.flatnonzero((far.sum(1) == 1) & sound[start : start + step]):
            band, steps = int(far[row].argmax()), np.abs(np.diff(block[row] - usual))
            leap, others = steps[band - 1 : band + 1].min(), np.delete(steps, [band - 1, band])
            size = max(*np.abs(block[row, [band - 1, band + 1]]), np.abs(usual).mean() / 3)
            if leap > 10 * others.max() and leap > 0.75 * size:
                yield start + int(row), band


def _calm_bands(spectra: np.ndarray) -> np.ndarray:
    """(bands,) all but those that are mostly noise, as where water vapour leaves a field spectrometer no light."""
    calm = np.ones(spectra.shape[1], bool)
    sample = spectra[:: max(1, len(spectra) // 64)]
    sample = sample[np.isfinite(sample).all(1)]
    if len(calm) >= 20 and len(sample):
        bends = np.diff(sample, 2)
        roughness = np.median(np.abs(bends - np.median(bends, 0)), 0)
        rough = roughness > 10 * np.median(roughness)
        calm = ~np.pad(rough, 1, "edge")
    return calm


def _extremes(spectra: np.ndarray, calm: np.ndarray) -> np.ndarray:
    """(3, rows) each row's least and greatest value, and its greatest size in a calm band."""
    extremes = np.empty((3, len(spectra)))
    step = max(1, _BLOCK // spectra.shape[1])
    for start in range(0, len(spectra), step):
        block = spectra[start : start + step]
        low, high = np.fmin.reduce(block, 1), np.fmax.reduce(block, 1)
        peak = np.fmax(-low, high) if calm.all() else np.fmax.reduce(np.abs(block), 1, where=calm, initial=0)
        extremes[:, start : start + step] = low, high, peak
    return extremes


def _remote_codes(values: np.ndarray) -> list[int]:
    """The codes that lie clear of all these values."""
    others = values[np.isfinite(values) & ~np.isin(values, _BAND_CODES)]
    if not len(others):
        return []
    least, most = others.min(), others.max()
    margin = 0.5 * (most - least)
    return [code for code in _BAND_CODES if code < 0 <= least or not least - margin <= code <= most + margin]


def _sound_peaks(peaks: np.ndarray) -> tuple[float, float]:
    """The least and greatest of the sorted peaks that are on the table's scale.

    Water is twenty times darker than a leaf, so only a few bright rows are slips at less than forty times.
    """
    middle = len(peaks) // 2
    least, most = 0.0, np.inf
    for first in np.flatnonzero(peaks[1:] > 4 * peaks[:-1]) + 1:
        if first <= middle:
            least = peaks[first] if np.median(peaks[first:]) > 40 * np.median(peaks[:first]) else least
        else:
            few = len(peaks) - first <= min(3, len(peaks) / 20)
            if np.median(peaks[first:]) > (8 if few else 40) * peaks[middle]:
                most = min(most, peaks[first - 1])
    return least, most
