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
    """What the columns of a block of spectra hold."""

    bands: Bands
    stretches: list[slice]  # unbroken runs of columns: no tissue's end, dropped range or hole lies within one

    @property
    def tissues(self) -> list[slice]:
        return list(self.bands.tissues.values())


class Step:
    """One treatment of spectra. A subclass implements :meth:`transform`, and the others where it needs them.

    Spectra are (1, rows, bands) while the members of a pack share them, and (members, rows, bands) once a step has
    learnt something. :class:`~hsinet.preprocessing.pipeline.Preprocess` keeps and saves what is learnt.

    >>> class Absorbance(Step):
    ...     def transform(self, x, learnt):
    ...         return -x.log10()
    >>> Absorbance().transform(torch.tensor([[[0.1, 0.01]]]), {})
    tensor([[[1., 2.]]])
    """

    #: Whether the output is a matrix times the input, so that PLS can export coefficients on raw spectra.
    linear = False

    def bind(self, layout: Layout) -> Layout:
        """Take note of the input's layout, or refuse it, and return the output's. Called before fitting or loading."""
        self.layout = layout
        return layout

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        """Learn from each member's training rows alone, marked in ``train`` (members, rows).

        Returns:
            Tensors with the member axis first. Saved models hold them by these names, which no other step may use.
        """
        return {}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        """Treat each spectrum by itself, in the dtype of ``x`` and without changing ``x``."""
        raise NotImplementedError


def joined(parts: list[Tensor]) -> Tensor:
    """Tissues or stretches side by side again. A single one is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


Ranges = Sequence[Sequence[float]] | Sequence[float]


class BandChoice(Step):
    """The first step: keeps the ``columns`` within ``keep`` and outside ``drop``, and finds their stretches."""

    linear = True

    def __init__(self, keep: Ranges, drop: Ranges) -> None:
        self.keep, self.drop = _ranges("preprocess.keep", keep), _ranges("preprocess.drop", drop)

    def bind(self, layout: Layout) -> Layout:
        bands = layout.bands
        wanted = _inside(bands, self.keep) if len(self.keep) else np.ones(len(bands), bool)
        self.columns = np.flatnonzero(wanted & ~_inside(bands, self.drop))
        if not len(self.columns):
            span = f"{bands.wavelengths.min():g} to {bands.wavelengths.max():g} nm"
            raise InputError(
                f"preprocess.keep and preprocess.drop leave none of the bands, which span {span}."
            )
        kept = bands[self.columns]
        stretches = [
            slice(tissue.start + start, tissue.start + stop)
            for tissue in kept.tissues.values()
            for start, stop in pairwise(_breaks(self.columns[tissue], kept.wavelengths[tissue]))
        ]
        return Layout(kept, stretches)

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        if len(self.columns) == x.shape[-1]:
            return x
        return x[..., torch.as_tensor(self.columns, device=x.device)]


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


@dataclass
class Average(Step):
    """Means of as many neighbours as leave the longest tissue about ``most`` bands. No mean crosses a stretch's end."""

    most: int
    linear = True

    def bind(self, layout: Layout) -> Layout:
        self.layout, self.step = layout, neighbours(layout.tissues, self.most)
        firsts = [np.arange(part.start, part.stop, self.step) for part in layout.stretches]
        ends = pairwise([0, *accumulate(map(len, firsts))])
        centres = averaged(
            torch.tensor(layout.bands.wavelengths[None], device="cpu"), layout.stretches, self.step
        )
        bands = Bands(centres[0].numpy(), layout.bands.tissue[np.concatenate(firsts)])
        return Layout(bands, [slice(*pair) for pair in ends])

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return averaged(x, self.layout.stretches, self.step)


def neighbours(tissues: list[slice], most: int) -> int:
    """How many bands make one, so that no tissue keeps more than ``most``."""
    return math.ceil(max(part.stop - part.start for part in tissues) / most)


def averaged(x: Tensor, stretches: list[slice], step: int) -> Tensor:
    """The means of every ``step`` bands of (..., bands), stretch by stretch."""
    if step == 1:
        return x
    return joined([torch.avg_pool1d(x[..., part], step, ceil_mode=True) for part in stretches])


WHITENING, SPECTRA_WHITENING, LENGTH = 0.2, 0.5, 4.0


@dataclass
class Standardise(Step):
    """Centring of each band and, with ``scale``, division by its SD. A constant band becomes zero."""

    scale: bool

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        if (
            len(train) == 1 and not train.all()
        ):  # other rows would touch the rounding, which whitening magnifies
            x, train = x[:, train[0]], train[:, train[0]]
        moments = Moments(x.squeeze(0))
        mean, variance = moments(train)
        return {"mean": mean + moments.origin.squeeze(-2), "gain": inverse_sd(variance, self.scale)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return (x - learnt["mean"][:, None].to(x.dtype)).mul_(learnt["gain"][:, None].to(x.dtype))


@dataclass
class PrincipalComponents(Step):
    """The scores of standardised spectra on ``count`` principal axes; zero beyond the training rows' rank.

    The axes share one length, at which the scores' mean variance is that of the bands. If ``whitened``, each score
    is instead divided by a power of its SD, and all are scaled together to a root mean square length of 4.
    """

    count: int
    whitened: bool = False
    linear = True

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        axes = x.new_zeros(len(train), x.shape[-1], self.count)
        for member, rows in enumerate(train):
            found, variances = principal_components(x[member, rows], self.count)
            gains = whitening(variances) if self.whitened else (self.count / x.shape[-1]) ** 0.5
            axes[member, :, : found.shape[1]] = found * gains
        return {"axes": axes}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return x @ learnt["axes"].to(x.dtype)


@dataclass
class WhitenedSpectra(Step):
    """Standardised spectra rebuilt from ``count`` partly whitened principal components, with a mean variance of 1.

    Faint components become large enough to learn from, while neighbouring bands stay neighbours.
    """

    count: int
    linear = True

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        axes, gains = x.new_zeros(len(train), x.shape[-1], self.count), x.new_zeros(len(train), 1, self.count)
        for member, rows in enumerate(train):
            found, variances = principal_components(x[member, rows], self.count)
            axes[member, :, : len(variances)] = found
            gains[member, 0, : len(variances)] = whitening(variances, SPECTRA_WHITENING)
        return {"axes": axes, "axis_gains": gains * (x.shape[-1] ** 0.5 / LENGTH)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        axes = learnt["axes"].to(x.dtype)
        return (x @ axes * learnt["axis_gains"].to(x.dtype)) @ axes.mT


def whitening(variances: Tensor, power: float = WHITENING) -> Tensor:
    """The factors on scores of these variances that even them out in part, and give them a length of ``LENGTH``."""
    gains = variances ** (-power / 2)
    return gains * LENGTH / (variances * gains.square()).sum().sqrt()
