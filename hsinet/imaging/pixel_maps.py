"""Apply a model to every pixel under a mask, one run of lines at a time."""

from collections.abc import Callable

import numpy as np

from hsinet.imaging.means import bridge_gaps
from hsinet.imaging.scan import CACHED_VALUES, Scan


class PixelMap:
    """A model's predictions for the masked pixels of a scan, made as lines are asked for.

    ``predict`` takes (pixels, bands) to (pixels, layers). ``linear`` is its weights and intercepts.
    ``outside`` says which pixels (..., bands) are unlike the training spectra, and makes one more layer.
    """

    def __init__(
        self,
        scan: Scan,
        mask: np.ndarray,
        predict: Callable[[np.ndarray], np.ndarray],
        outside: Callable[[np.ndarray], np.ndarray],
        layers: int,
        linear: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.scan, self.mask, self.predict, self.layers, self.linear = scan, mask, predict, layers, linear
        self.outside = outside
        if linear:
            weights, intercepts = linear
            self.predict = lambda pixels: pixels @ weights + intercepts
            self._weights = np.ascontiguousarray(weights.T, np.float32)

    def __call__(self, lines: slice) -> np.ndarray:
        """(lines, samples, layers + 1) float32; NaN off the mask, and where a pixel cannot be used."""
        wanted = self.mask[lines]
        values = np.full((*wanted.shape, self.layers + 1), np.nan, np.float32)
        if self.linear and wanted.mean() > 0.15:
            self._fill_linear(self.scan.raw(lines), values)
            values[~wanted] = np.nan
        rows, samples = np.nonzero(wanted & ~np.isfinite(values[..., 0]))
        if len(rows):
            values[rows, samples] = np.nan
            pixels = self.scan.calibrated(self.scan.raw(lines, rows, samples), samples)
            if (whole := bridge_gaps(pixels, self.scan.wavelengths)).any():
                pixels = pixels if whole.all() else pixels[whole]
                values[rows[whole], samples[whole]] = np.column_stack(
                    [self.predict(pixels), self.outside(pixels)]
                )
        return values

    def _fill_linear(self, raw: np.ndarray, values: np.ndarray) -> None:
        """Whole lines, in pieces that stay in the cache. Pixels with any unusable value come out as NaN."""
        usable, intercepts = self.scan.usable(raw), self.predict(np.zeros(raw.shape[2]))
        step = max(1, CACHED_VALUES // raw[0].size)
        scratch = np.empty_like(raw[:step], np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, len(raw), step):
                piece = scratch[: len(raw) - start]
                piece[:] = raw[start : start + step]
                self.scan.scaled(piece)
                products = (self._weights @ piece.transpose(0, 2, 1)).transpose(0, 2, 1)
                values[start : start + step, :, :-1] = products + intercepts
                values[start : start + step, :, -1] = self.outside(piece)
        if not isinstance(usable, bool):
            values[~usable.all(axis=2)] = np.nan
