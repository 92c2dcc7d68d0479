"""Any number of bands, on any scale, as a brightness and a hue measured against the disc's own wood."""

import numpy as np

_FLOOR = 0.1  # of the wood's level, added before the logarithm so that noise in the dark stays small


def log_brightness(image: np.ndarray) -> np.ndarray:
    """(lines, samples) from (lines, samples, bands), before anything is known about the wood."""
    total = np.maximum(image @ np.ones(image.shape[2], np.float32), 0)
    return np.log(total + np.float32(_FLOOR * np.quantile(total[::2, ::2], 0.9) + 1e-30))


def wood_colours(image: np.ndarray, pith: complex) -> np.ndarray:
    """(lines, samples, bands) float32: channel 0 is log brightness, and the others span the hue.

    The wood round the pith is 0 in all of them, so the lamp's spectrum and the detector's gain drop out. A
    distance between hues is the root mean square difference of the log spectra, brightness aside.
    """
    reach, row, column = max(2, min(image.shape[:2]) // 8), round(pith.imag), round(pith.real)
    near = image[max(0, row - reach) : row + reach, max(0, column - reach) : column + reach]
    step = 1 + reach // 16
    median = np.median(near[::step, ::step], axis=(0, 1))
    median = np.maximum(median, 0.05 * median.max() + 1e-30)
    logs = np.log(np.maximum(image / median, 0) + np.float32(_FLOOR))
    count = len(median)
    cosines = np.cos(np.pi * np.outer(np.arange(count) + 0.5, np.arange(count)) / count) / count
    cosines[:, 1:] *= np.sqrt(2)
    return logs @ cosines.astype(np.float32)


def wood_floor(channels: int) -> np.ndarray:
    """The least that sound wood is taken to vary by, in each channel."""
    return np.array([0.04, *[0.01] * (channels - 1)])


def whitening(deviations: np.ndarray, floor: np.ndarray | float) -> np.ndarray:
    """A matrix that turns (samples, channels) deviations into independent units of their usual size.

    The furthest samples are set aside, three times over. No channel's unit is smaller than its ``floor``.
    """
    least = np.diag(np.broadcast_to(floor, deviations.shape[1]) ** 2)
    covariance = np.diag((1.48 * np.median(np.abs(deviations), axis=0)) ** 2)
    for _ in range(3):
        matrix = np.linalg.inv(np.linalg.cholesky(covariance + least)).T
        distance = ((deviations @ matrix) ** 2).sum(1)
        usual = deviations[distance <= np.median(distance) * (1 + 5 / np.sqrt(len(least)))]
        covariance = usual.T @ usual / len(usual)
    return np.linalg.inv(np.linalg.cholesky(covariance + least)).T.astype(np.float32)
