"""The interface of a preprocessing step, and the steps that choose, average and standardise bands."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import InputError
from hsinet.formats.bands import Bands
from hsinet.numerics.arrays import Moments, inverse_sd, principal_components

Learnt = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Layout:
    """The bands in the columns of a block of spectra, and their unbroken stretches."""

    bands: Bands
    stretches: list[slice]  # runs of columns that contain no tissue boundary, dropped range or wavelength gap

    @property
    def tissues(self) -> list[slice]:
        """The columns of each tissue."""
        return list(self.bands.tissues.values())


class Step:
    """One preprocessing step. A subclass implements :meth:`transform`, and :meth:`bind` or :meth:`fit` if needed.

    Spectra are (1, rows, bands) while all members (the fits that run together) share them, and (members, rows, bands)
    after a step that learns. :class:`~hsinet.preprocessing.pipeline.Preprocess` stores what is learnt.

    >>> class Absorbance(Step):
    ...     def transform(self, x, learnt):
    ...         return -x.log10()
    >>> Absorbance().transform(torch.tensor([[[0.1, 0.01]]]), {})
    tensor([[[1., 2.]]])
    """

    #: Whether the output is a matrix times the input, so that PLS can export coefficients on raw spectra.
    linear = False

    def bind(self, layout: Layout) -> Layout:
        """Store the input's layout (its bands and their runs without gaps), and return the output's layout.

        It is called before fitting or loading. A subclass may refuse a layout.
        """
        self.layout = layout
        return layout

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        """Learn from each fit's training rows only, which ``train`` (fits, rows) marks.

        Returns:
            Tensors with one entry per fit. Saved models store them under these names, so no two steps may use the
                same name.
        """
        return {}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        """Transform each spectrum independently. Keep the dtype of ``x``, and do not change ``x`` in place."""
        raise NotImplementedError


def concat_bands(parts: list[Tensor]) -> Tensor:
    """Concatenate parts of spectra, such as tissues, along the band axis. A single part is returned without a copy."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


Ranges = Sequence[Sequence[float]] | Sequence[float]
_GAP_FACTOR = 5  # a wavelength step is a gap if it is this many times both of its neighbouring steps


class BandChoice(Step):
    """The first step: it keeps the bands within ``keep`` and outside ``drop``, and finds their unbroken stretches."""

    linear = True

    def __init__(self, keep: Ranges, drop: Ranges) -> None:
        self.keep = _parse_ranges("preprocess.keep", keep)
        self.drop = _parse_ranges("preprocess.drop", drop)

    def bind(self, layout: Layout) -> Layout:
        """Choose the ``columns`` to keep, and return their layout. Raise InputError if no band is left."""
        bands = layout.bands
        wanted = _is_in_ranges(bands, self.keep) if len(self.keep) else np.ones(len(bands), bool)
        self.columns = np.flatnonzero(wanted & ~_is_in_ranges(bands, self.drop))
        if not len(self.columns):
            span = f"{bands.wavelengths.min():g} to {bands.wavelengths.max():g} nm"
            raise InputError(
                f"preprocess.keep and preprocess.drop leave none of the bands, which span {span}."
            )
        kept = bands[self.columns]
        stretches = [
            slice(tissue.start + start, tissue.start + stop)
            for tissue in kept.tissues.values()
            for start, stop in pairwise(_stretch_bounds(self.columns[tissue], kept.wavelengths[tissue]))
        ]
        return Layout(kept, stretches)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        if len(self.columns) == x.shape[-1]:
            return x
        return x[..., torch.as_tensor(self.columns, device=x.device)]


def _stretch_bounds(columns: np.ndarray, wavelengths: np.ndarray) -> list[int]:
    """Return the indices at which runs of adjacent bands start and end: at dropped columns and wavelength gaps."""
    steps = np.pad(np.diff(wavelengths), 1, constant_values=np.inf)
    holes = steps[1:-1] > _GAP_FACTOR * np.maximum(steps[:-2], steps[2:])
    return [0, *(np.flatnonzero((np.diff(columns) > 1) | holes) + 1).tolist(), len(columns)]


def _is_in_ranges(bands: Bands, ranges: np.ndarray) -> np.ndarray:
    """Return a mask (bands,) of the bands within any of the ranges (n, 2), ends included."""
    nm = bands.wavelengths[:, None]
    return np.count_nonzero((nm >= ranges[:, 0]) & (nm <= ranges[:, 1]), axis=1) > 0


def _parse_ranges(name: str, ranges: Ranges | None) -> np.ndarray:
    """Return the setting ``name`` as an array (n, 2) of lower and upper wavelengths in nm."""
    try:
        return np.sort(np.array(ranges or (), dtype=float).reshape(-1, 2))
    except (TypeError, ValueError):
        raise InputError(
            f"{name} takes ranges in nm, such as [[1100,1350],[1450,2400]], not {ranges!r}."
        ) from None


@dataclass
class Average(Step):
    """Averaging of neighbouring bands, so that the longest tissue keeps about ``most``. No mean spans a gap."""

    most: int
    linear = True

    def bind(self, layout: Layout) -> Layout:
        """Return the layout of the averaged bands. Each has the mean wavelength of the bands that it replaces."""
        self.layout = layout
        self.step = averaging_step(layout.tissues, self.most)
        first_columns = [np.arange(part.start, part.stop, self.step) for part in layout.stretches]
        bounds = pairwise([0, *accumulate(map(len, first_columns))])
        centres = average_bands(
            torch.tensor(layout.bands.wavelengths[None], device="cpu"), layout.stretches, self.step
        )
        bands = Bands(centres[0].numpy(), layout.bands.tissue[np.concatenate(first_columns)])
        return Layout(bands, [slice(*pair) for pair in bounds])

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return average_bands(x, self.layout.stretches, self.step)


def averaging_step(tissues: list[slice], most: int) -> int:
    """Return how many neighbouring bands to average, so that no tissue keeps more than ``most`` bands."""
    return math.ceil(max(part.stop - part.start for part in tissues) / most)


def average_bands(x: Tensor, stretches: list[slice], step: int) -> Tensor:
    """Return the mean of every ``step`` neighbouring bands of spectra (..., bands), within each stretch.

    A stretch is a run of bands without a gap.
    """
    if step == 1:
        return x
    return concat_bands([torch.avg_pool1d(x[..., part], step, ceil_mode=True) for part in stretches])


# Partial whitening divides each principal component by its SD to this power: 0 is none, and 1 is full whitening.
WHITENING = 0.2  # for components that are the network's inputs
SPECTRA_WHITENING = 0.5  # for components from which spectra are rebuilt
INPUT_NORM = 4.0  # the root mean square norm of whitened inputs; a fixed norm makes a high learning rate safe


@dataclass
class Standardise(Step):
    """Centring of each band and, with ``scale``, division by its SD. A constant band becomes zero."""

    scale: bool

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        """Return each fit's training ``mean`` and ``gain`` (fits, bands). The gain is 1 / SD if ``scale`` is set."""
        # Remove held-out rows: they would affect the rounding errors, which whitening magnifies.
        if len(train) == 1 and not train.all():
            x, train = x[:, train[0]], train[:, train[0]]
        moments = Moments(x.squeeze(0))
        mean, variance = moments(train)
        return {"mean": mean + moments.origin.squeeze(-2), "gain": inverse_sd(variance, self.scale)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return (x - learnt["mean"][:, None].to(x.dtype)).mul_(learnt["gain"][:, None].to(x.dtype))


@dataclass
class PrincipalComponents(Step):
    """Projection of standardised spectra onto ``count`` principal axes. Scores beyond the data's rank are zero.

    Normally all scores are scaled by one factor, so that their mean variance is that of the bands. If ``whitened``,
    they are scaled as :func:`whitening_gains` describes.
    """

    count: int
    whitened: bool = False
    linear = True

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        """Return the scaled principal ``axes`` (fits, bands, count) of each fit's training rows."""
        axes = x.new_zeros(len(train), x.shape[-1], self.count)
        for member, rows in enumerate(train):
            member_axes, variances = principal_components(x[member, rows], self.count)
            gains = whitening_gains(variances) if self.whitened else (self.count / x.shape[-1]) ** 0.5
            axes[member, :, : member_axes.shape[1]] = member_axes * gains
        return {"axes": axes}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return x @ learnt["axes"].to(x.dtype)


@dataclass
class WhitenedSpectra(Step):
    """Standardised spectra rebuilt from ``count`` partly whitened principal components, with a mean variance of 1.

    Weak components become large enough to learn from, and the bands keep their order for convolutions.
    """

    count: int
    linear = True

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        """Return each fit's principal ``axes`` (fits, bands, count) and their whitening ``axis_gains``."""
        axes = x.new_zeros(len(train), x.shape[-1], self.count)
        gains = x.new_zeros(len(train), 1, self.count)
        for member, rows in enumerate(train):
            member_axes, variances = principal_components(x[member, rows], self.count)
            axes[member, :, : len(variances)] = member_axes
            gains[member, 0, : len(variances)] = whitening_gains(variances, SPECTRA_WHITENING)
        return {"axes": axes, "axis_gains": gains * (x.shape[-1] ** 0.5 / INPUT_NORM)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        """Project spectra onto the axes, scale the scores, and project them back onto the bands."""
        axes = learnt["axes"].to(x.dtype)
        return (x @ axes * learnt["axis_gains"].to(x.dtype)) @ axes.mT


def whitening_gains(variances: Tensor, power: float = WHITENING) -> Tensor:
    """Return the factor for each principal component that partly whitens scores with these variances.

    Each score is divided by its SD to the ``power``. All are then scaled to a root mean square norm of ``INPUT_NORM``.
    """
    gains = variances ** (-power / 2)
    return gains * INPUT_NORM / (variances * gains.square()).sum().sqrt()
