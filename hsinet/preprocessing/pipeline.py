"""Preprocessing that lives inside a model: band ranges, scatter correction, derivatives, standardising."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from hsinet.errors import InputError, one_of, whole
from hsinet.formats.bands import Bands
from hsinet.numerics.pca import principal_components
from hsinet.numerics.scaling import Moments, inverse_sd

Ranges = Sequence[Sequence[float]] | Sequence[float]
_TILE = 64


def snv(x: Tensor) -> Tensor:
    """Standard normal variate: centre and scale each spectrum, (..., bands), by its own mean and SD (n - 1)."""
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=min(1, x.shape[-1] - 1))
    return (x - mean) * inverse_sd(variance)


def msc(x: Tensor, reference: Tensor) -> Tensor:
    """Multiplicative scatter correction of (rows, bands) against (members, bands): (members, rows, bands)."""
    level = reference.mean(-1, keepdim=True)
    shape, centred = reference - level, x - x.mean(-1, keepdim=True)
    gain = shape.square().sum(-1, keepdim=True) / (shape @ centred.T)
    return torch.addcmul(level[..., None], centred, gain.nan_to_num(0, 0, 0)[..., None])


def savitzky_golay(x: Tensor, window: int, order: int, derivative: int) -> Tensor:
    """Filter (..., bands) as ``scipy.signal.savgol_filter`` does, per band step and with its fitted edges."""
    half, inner = window // 2, x.shape[-1] - window + 1
    fits, tile = (x.new_tensor(each) for each in _savitzky_golay_weights(window, order, derivative))
    # A float64 convolution is slow, so tiles of the spectrum meet one small banded matrix instead.
    tiles = nn.functional.pad(x, (0, -inner % _TILE)).unfold(-1, _TILE + window - 1, _TILE)
    middle = (tiles.reshape(-1, len(tile)) @ tile).view(*x.shape[:-1], -1)[..., :inner]
    return torch.cat([x[..., :window] @ fits[:half].T, middle, x[..., -window:] @ fits[half + 1 :].T], -1)


@lru_cache
def _savitzky_golay_weights(window: int, order: int, derivative: int) -> tuple[np.ndarray, np.ndarray]:
    half = max(window // 2, 1)
    powers = np.vander((np.arange(window) - window // 2) / half, order + 1, increasing=True)
    falling = [math.perm(power, derivative) for power in range(derivative, order + 1)]
    slopes = powers[:, : order + 1 - derivative] * falling / half**derivative
    fits = slopes @ np.linalg.pinv(powers)[derivative:]  # row i gives the derivative at the window's band i
    tile = np.zeros((_TILE + window - 1, _TILE))
    for column in range(_TILE):
        tile[column : column + window, column] = fits[window // 2]
    return fits, tile


class Preprocess(nn.Module):
    """Keep band ranges, correct scatter, differentiate, then centre and scale: in that order.

    Scatter is corrected tissue by tissue. The filter never crosses from one tissue or band range into another.

    Args:
        keep, drop: Ranges in nm, ends included, such as ``[[1100, 1350], [1450, 2400]]``.
        scatter: None, ``snv`` or ``msc``.
        derivative: None for no Savitzky-Golay filter, 0 to smooth only.
        window: An odd count of bands. None takes about 2% of each stretch, and 5 at least; a stretch shorter
            than 20 bands is then left as it is.
        scale: Divide each band by its standard deviation in the training rows.
        components: For networks: go on with so many principal components, if there are more bands than that.
    """

    reference: Tensor  # (members, bands) for MSC
    mean: Tensor  # (members, bands)
    gain: Tensor  # (members, bands)
    axes: Tensor  # (members, bands, components)

    def __init__(
        self,
        keep: Ranges = (),
        drop: Ranges = (),
        scatter: str | None = None,
        derivative: int | None = None,
        window: int | None = 11,
        order: int = 2,
        scale: bool = True,
        components: int | None = None,
    ) -> None:
        super().__init__()
        self.keep, self.drop = _ranges("preprocess.keep", keep), _ranges("preprocess.drop", drop)
        self.scatter = one_of("preprocess.scatter", scatter, (None, "snv", "msc"))
        self.per_member, self.linear = scatter == "msc", scatter is None
        self.scale = one_of("preprocess.scale", scale, (True, False))
        self.components = None if components is None else whole("preprocess.components", components)
        self.order = whole("preprocess.order", order, least=0, most=8)
        self.derivative = None if derivative is None else whole("preprocess.derivative", derivative, 0, order)
        self.window = None if window is None else whole("preprocess.window", window, order + 1, 2001)
        if self.window is not None and self.window % 2 == 0:
            raise InputError(f"preprocess.window must be odd, not {window}.")

    def bind(self, bands: Bands) -> None:
        """Work out which input ``columns`` are kept, their ``bands``, and the unbroken ``stretches`` in them."""
        wanted = _inside(bands, self.keep) if len(self.keep) else np.ones(len(bands), bool)
        self.columns = np.flatnonzero(wanted & ~_inside(bands, self.drop))
        if not len(self.columns):
            span = f"{bands.wavelengths.min():g} to {bands.wavelengths.max():g} nm"
            raise InputError(
                f"preprocess.keep and preprocess.drop leave none of the bands, which span {span}."
            )
        self.inputs, self.bands = len(bands), bands[self.columns]
        self.width = min(self.components or len(self.bands), len(self.bands))  # of the output
        self.tissues = list(self.bands.tissues.values())
        self.stretches = [
            slice(part.start + start, part.start + stop)
            for part in self.tissues
            for start, stop in pairwise(_breaks(self.columns[part], self.bands.wavelengths[part]))
        ]
        shortest = min(part.stop - part.start for part in self.stretches)
        if self.derivative is not None and self.window is not None and shortest < self.window:
            raise InputError(
                f"preprocess.window={self.window} is wider than a stretch of {shortest} bands. "
                "Narrow the window, or use preprocess=autoscale."
            )

    def fit_transform(self, x: Tensor, train: Tensor) -> Tensor:
        """Learn MSC's reference from each member's rows (members, rows), and return :meth:`shape`."""
        if self.scatter == "msc":
            self.register_buffer("reference", train.to(x.dtype) @ self.kept(x) / train.sum(1, keepdim=True))
        return self.transform(x)

    def fit(self, x: Tensor, train: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Learn every step. The output for ``x`` is ``(values - mean) * gain`` of the three that are returned.

        ``values`` is (1 or members, rows, width), so that members need no copies of their own if they can share.
        """
        shaped = self.fit_transform(x, train)
        moments = Moments(shaped.squeeze(0))
        mean, variance = moments(train)
        self.register_buffer("mean", mean + moments.origin.squeeze(-2))
        self.register_buffer("gain", inverse_sd(variance, self.scale))
        if self.width == len(self.bands):
            return shaped, self.mean, self.gain
        _, own = train.unique(dim=0, return_inverse=True)  # the settings of a sweep share their folds
        reduced = {}
        for member, rows in enumerate(own.tolist()):
            if rows not in reduced:
                z = (shaped[member % len(shaped)] - self.mean[member]).mul_(self.gain[member])
                axes = (
                    principal_components(z[train[member]], self.width)[0] * (self.width / z.shape[1]) ** 0.5
                )
                axes = nn.functional.pad(axes, (0, self.width - axes.shape[1]))
                reduced[rows] = axes.float(), (z @ axes).float()
        axes, scores = map(torch.stack, zip(*(reduced[rows] for rows in own.tolist()), strict=True))
        self.register_buffer("axes", axes)
        return scores, torch.zeros_like(scores[:, 0]), torch.ones_like(scores[:, 0])

    def kept(self, x: Tensor) -> Tensor:
        return x if len(self.columns) == self.inputs else x[:, torch.as_tensor(self.columns, device=x.device)]

    def transform(self, x: Tensor) -> Tensor:
        """Every step but standardising: (rows, bands) to (1, rows, kept), or (members, rows, kept) with MSC."""
        x = self.kept(x)
        if self.scatter == "msc":
            x = _joined([msc(x[:, part], self.reference[:, part].to(x.dtype)) for part in self.tissues])
        else:
            x = (_joined([snv(x[:, part]) for part in self.tissues]) if self.scatter else x)[None]
        if self.derivative is None:
            return x
        return _joined([self._filtered(x[..., part], self.derivative) for part in self.stretches])

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """Raw spectra (rows, bands) to standardised ones (members, rows, width)."""
        z = (self.transform(x).to(dtype) - self.mean[:, None].to(dtype)).mul_(self.gain[:, None].to(dtype))
        return z if self.width == len(self.bands) else z @ self.axes.to(dtype)

    def _filtered(self, x: Tensor, derivative: int) -> Tensor:
        if self.window is None and x.shape[-1] < 20:
            return x
        window = self.window or max(5, self.order + 1, x.shape[-1] // 50) | 1
        return savitzky_golay(x, window, self.order, derivative)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _breaks(columns: np.ndarray, wavelengths: np.ndarray) -> list[int]:
    """Where stretches start and end: at dropped ranges, and at holes that the table came with."""
    steps = np.pad(np.diff(wavelengths), 1, constant_values=np.inf)
    holes = steps[1:-1] > 5 * np.maximum(steps[:-2], steps[2:])
    return [0, *(np.flatnonzero((np.diff(columns) > 1) | holes) + 1).tolist(), len(columns)]


def _inside(bands: Bands, ranges: np.ndarray) -> np.ndarray:
    nm = bands.wavelengths[:, None]
    return np.count_nonzero((nm >= ranges[:, 0]) & (nm <= ranges[:, 1]), axis=1) > 0


def _ranges(name: str, ranges: Ranges | None) -> np.ndarray:
    try:
        return np.sort(np.array(ranges or (), dtype=float).reshape(-1, 2))
    except (TypeError, ValueError):
        raise InputError(
            f"{name} takes ranges in nm, such as [[1100,1350],[1450,2400]], not {ranges!r}."
        ) from None
