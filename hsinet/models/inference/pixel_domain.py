"""Which pixels are unlike a model's training spectra, by more than a single pixel's noise explains."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from hsinet.evaluation.domain import LEVEL_RATIO
from hsinet.models.inference.input_check import InputCheck, matched
from hsinet.models.inference.predictor import PixelModel

_NOISE_QUANTILE, _NOISE_ALLOWANCE = 0.75, 4.0
_ROUNDING = 1e-5  # of a squared length: Q is a difference of two, in float32


class PixelDomain:
    """The test of ``Domain`` for pixels (..., bands), in float32. It gives true for those outside.

    Args:
        steps: (pairs, bands) differences between neighbouring pixels in the model's unit, which show the noise.
            The limits rise by four times its upper quartile in T² and in Q. None, if the model learnt from pixels.
    """

    def __init__(self, model: PixelModel, steps: np.ndarray | None) -> None:
        self._converted = model.converted
        pairs = zip(model.parts, model.matchings, strict=True)
        self._tests: Sequence[_Test] = [_Test(part.input_check, matching, steps) for part, matching in pairs]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        pixels = self._converted(pixels)
        return np.any([test(pixels) for test in self._tests], axis=0)


class _Test:
    def __init__(self, check: InputCheck, matching: sparse.csr_array, steps: np.ndarray | None) -> None:
        domain, self._matching = check.domain, matching[:, check.used]
        rows, columns = self._matching.nonzero()
        is_run = self._matching.nnz == len(check.used) and (rows - columns == rows[0]).all()
        self._run = slice(rows[0], rows[-1] + 1) if is_run else None
        self._mean, self._gain, self._axes, self._weights = (
            array.astype(np.float32)
            for array in (domain.mean, 1 / domain.std, domain.axes, 1 / domain.variances)
        )
        self._faintest = (np.linalg.norm(domain.mean) / LEVEL_RATIO) ** 2
        self._limits = domain.limits
        if steps is not None and len(steps):
            noise = self._statistics(self._matched(steps) * self._gain / np.float32(np.sqrt(2)))
            self._limits = self._limits + _NOISE_ALLOWANCE * np.quantile(noise, _NOISE_QUANTILE, axis=1)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        z = (x := self._matched(pixels)) - self._mean
        z *= self._gain
        t2, q = self._statistics(z)
        return (t2 > self._limits[0]) | (q > self._limits[1]) | (_squares(x) < self._faintest)

    def _matched(self, pixels: np.ndarray) -> np.ndarray:
        if self._run:
            return pixels[..., self._run]
        return matched(pixels.reshape(-1, pixels.shape[-1]), self._matching).reshape(*pixels.shape[:-1], -1)

    def _statistics(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = z @ self._axes
        return np.square(scores) @ self._weights, (1 - _ROUNDING) * _squares(z) - _squares(scores)


def _squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("...b,...b->...", x, x)
