"""The views that the ``auto`` model blends. A view is one treatment of one range of the spectrum."""

import math
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.execution import parallel_map
from hsinet.preprocessing.step import average_bands, averaging_step, concat_bands
from hsinet.preprocessing.treatments import savitzky_golay, snv

MAX_BANDS = 512  # per tissue; finer spectra are averaged down to this
_WINDOWS = {
    "narrow": (0.01, 5),
    "medium": (0.03, 9),
    "wide": (0.08, 17),
}  # (share of the bands, fewest bands)
_BASES = {"raw": "raw", "snv": "SNV", "log": "logarithm", "fine": "raw at full resolution"}
_FILTERS = [(0, ""), *product((1, 2), _WINDOWS)]  # (derivative, window)
_WINDOWS["broad"] = (0.15, 25)  # for networks on noisy pixels; no view of auto has it
# The halves and quarters of a spectrum, as shares of its columns.
_RANGES = [(0, 0.5), (0.25, 0.75), (0.5, 1), (0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 1)]


class Treatment(NamedTuple):
    """A treatment of the whole spectrum: a base transform, followed by an optional Savitzky-Golay filter."""

    base: str  # raw, snv or log
    derivative: int
    window: str  # a key of _WINDOWS; empty for no filter


FINE = Treatment("fine", 0, "")  # all bands without averaging, in case narrow features matter


class View(NamedTuple):
    """One candidate model: a treatment, the share of its columns from ``start`` to ``stop``, and a kernel."""

    treatment: Treatment
    start: float
    stop: float
    scale: bool  # divide each column by its SD
    curved: bool  # a Matérn kernel, not a linear one
    grouped: bool = False  # model an error that is shared by the rows of a group

    def span(self, width: int) -> slice:
        """Return the slice of this model's range among the ``width`` columns of treated spectra. It is never empty."""
        first = int(self.start * width)
        return slice(first, max(int(self.stop * width), first + 1))

    def columns(self, treated: Tensor) -> Tensor:
        """Return the columns of pretreated spectra (rows, columns) that lie in this model's range."""
        return treated[:, self.span(treated.shape[1])]

    @property
    def seen(self) -> str:
        """This model's pretreatment and range in words, such as ``SNV, narrow first derivative``."""
        base, derivative, window = self.treatment
        words = [_BASES[base]]
        if window:
            filter_name = ("smoothing", "first derivative", "second derivative")[derivative]
            words.append(f"{window} {filter_name}")
        if self.stop - self.start < 1:
            words.append(f"{self.start:.0%} to {self.stop:.0%} of the bands")
        return ", ".join(words)

    def __str__(self) -> str:
        """Describe this candidate model in words: its pretreatment, range, scaling and kernel."""
        words = [self.seen]
        if not self.scale:
            words.append("not scaled")
        words.append("Matérn kernel" if self.curved else "linear")
        if self.grouped:
            words.append("errors shared in groups")
        return ", ".join(words)


class Views:
    """The candidate views (in ``all``) for one layout of bands, and the methods that treat spectra for them.

    A view is one candidate model of ``model=auto``: a pretreatment, a range of bands and a kernel.

    Args:
        tissues: Each tissue's columns.
        stretches: The unbroken runs of columns, which neither averaging nor a filter crosses.
    """

    def __init__(self, tissues: list[slice], stretches: list[slice]) -> None:
        self.step = averaging_step(tissues, MAX_BANDS)
        self.stretches = stretches
        self.lengths = [math.ceil((part.stop - part.start) / self.step) for part in stretches]
        self.tissue_lengths = [
            sum(
                n
                for n, part in zip(self.lengths, stretches, strict=True)
                if tissue.start <= part.start < tissue.stop
            )
            for tissue in tissues
        ]
        self.all = self._make_views()

    def condense(self, x: Tensor) -> Tensor:
        """Average neighbouring bands of spectra (rows, bands), down to at most ``MAX_BANDS`` in a tissue."""
        return average_bands(x, self.stretches, self.step)

    def treated(self, x: Tensor, treatment: Treatment) -> Tensor:
        """Apply one treatment to spectra (rows, bands) that :meth:`condense` has averaged."""
        return self._apply_filter(self._apply_base(x, treatment.base), treatment)

    def apply_treatments(self, x: Tensor, treatments: Iterable[Treatment]) -> dict[Treatment, Tensor]:
        """Return spectra (rows, bands) under each of the pretreatments, after averaging neighbouring bands.

        The key ``FINE`` always has the unchanged spectra. Each base transform, such as SNV, is computed only once.
        """
        condensed = self.condense(x)
        coarse = sorted(set(treatments) - {FINE})
        names = sorted({treatment.base for treatment in coarse})
        based = parallel_map(lambda base: self._apply_base(condensed, base), names, x.device)
        filtered = parallel_map(
            lambda treatment: self._apply_filter(based[names.index(treatment.base)], treatment),
            coarse,
            x.device,
        )
        return {FINE: x, **dict(zip(coarse, filtered, strict=True))}

    def _apply_base(self, x: Tensor, base: str) -> Tensor:
        """Apply the base transform (``raw``, ``snv`` or ``log``) to each tissue of spectra (rows, bands)."""
        if base == "raw":
            return x
        return concat_bands(
            [(snv if base == "snv" else _soft_log)(part) for part in x.split(self.tissue_lengths, 1)]
        )

    def _apply_filter(self, x: Tensor, treatment: Treatment) -> Tensor:
        """Apply a treatment's Savitzky-Golay filter to each run of bands, and keep one band per quarter window."""
        if not treatment.window:
            return x
        parts = []
        for part in x.split(self.lengths, 1):
            window = min(self._window_bands(treatment.window), part.shape[1] - 1 + part.shape[1] % 2)
            if treatment.derivative:  # a flat stretch then gives exact zeros, not rounding errors
                part = part - part[:, :1]
            filtered = savitzky_golay(part, window, 2, treatment.derivative) if window > 2 else part
            parts.append(filtered[:, :: max(1, window // 4)])
        return torch.cat(parts, 1)

    def _window_bands(self, name: str) -> int:
        """Return the width of a filter window, such as ``narrow``, as an odd number of averaged bands."""
        share, least = _WINDOWS[name]
        return max(least, int(share * max(self.tissue_lengths))) | 1

    def _make_views(self) -> list[View]:
        """Return the candidate models (views), each a combination of a pretreatment, a range of bands and a kernel.

        Not all combinations are used. They form a fractional design, in which each pair of choices occurs about equally
        often.
        """
        longest = max(self.lengths)
        filters = [
            (order, name) for order, name in _FILTERS if not order or 2 * self._window_bands(name) <= longest
        ]
        bases = ["raw", "snv", "log"] if min(self.tissue_lengths) > 2 else ["raw"]
        full_range = [(Treatment(base, *filtering), True) for base, filtering in product(bases[:2], filters)]
        for filtering in filters:
            if filtering in ((0, ""), (1, "medium")):
                full_range += [(Treatment(base, *filtering), False) for base in bases[:2]]
            if filtering in ((0, ""), (1, "narrow"), (2, "medium")):
                full_range += [(Treatment(base, *filtering), True) for base in bases[2:]]
        views = [
            View(treatment, 0, 1, scale, curved, grouped=(number + curved) % 2 == 1)
            for number, (treatment, scale) in enumerate(full_range)
            for curved in (False, True)
        ]
        partial_range = [(Treatment("raw", 0, ""), False), (Treatment("snv", 1, "narrow"), True)]
        partial_range += [(Treatment("snv", 1, "medium"), False), (Treatment("raw", 2, "medium"), True)]
        # Halves and quarters of the spectrum are added only if it has enough bands.
        if longest >= 32:
            views += [
                View(treatment, *span, True, curved, grouped=(number + other // 2) % 2 == 1)
                for number, span in enumerate(_RANGES)
                for other, (treatment, curved) in enumerate(partial_range)
                if treatment[1:] in filters and treatment.base in bases
            ]
        return views if self.step == 1 else [*views, View(FINE, 0, 1, scale=True, curved=False)]


def _soft_log(x: Tensor) -> Tensor:
    """Return a logarithm of spectra, relative to their mean size, that is linear near zero and takes negatives.

    It is asinh(x / s), where s is 5% of the spectrum's mean absolute value.
    """
    return (x / (0.05 * x.abs().mean(1, keepdim=True)).clamp(min=1e-300)).asinh()
