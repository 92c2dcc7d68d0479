"""The many ways of looking at a spectrum among which ``auto`` blends."""

import math
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from hsinet.numerics.execution import side_by_side
from hsinet.preprocessing.step import averaged, joined, neighbours
from hsinet.preprocessing.treatments import savitzky_golay, snv

MOST_BANDS = 512  # per tissue; finer spectra are averaged down to this
_WINDOWS = {"narrow": (0.01, 5), "medium": (0.03, 9), "wide": (0.08, 17)}  # share of the bands, and the least
_BASES = {"raw": "raw", "snv": "SNV", "log": "logarithm", "fine": "raw at full resolution"}
_FILTERS = [(0, ""), *product((1, 2), _WINDOWS)]
_WINDOWS["broad"] = (0.15, 25)  # for networks on noisy pixels; no view of auto has it
_RANGES = [(0, 0.5), (0.25, 0.75), (0.5, 1), (0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 1)]


class Treatment(NamedTuple):
    """A treatment of the whole spectrum."""

    base: str  # raw, snv or log
    derivative: int
    window: str


FINE = Treatment("fine", 0, "")  # every band as it is, in case averaging loses what matters


class View(NamedTuple):
    """One candidate model: a treatment, a share of its columns, and a kernel on them."""

    treatment: Treatment
    start: float
    stop: float
    scale: bool
    curved: bool  # a Matérn kernel, not a linear one
    grouped: bool = False  # allows for errors that the rows of a group share

    def span(self, width: int) -> slice:
        """Its share of a treatment's columns."""
        first = int(self.start * width)
        return slice(first, max(int(self.stop * width), first + 1))

    def columns(self, treated: Tensor) -> Tensor:
        return treated[:, self.span(treated.shape[1])]

    @property
    def seen(self) -> str:
        """Its treatment and range, in words."""
        base, derivative, window = self.treatment
        words = [
            _BASES[base],
            window and f"{window} {('smoothing', 'first derivative', 'second derivative')[derivative]}",
            self.stop - self.start < 1 and f"{self.start:.0%} to {self.stop:.0%} of the bands",
        ]
        return ", ".join(word for word in words if word)

    def __str__(self) -> str:
        words = [
            self.seen,
            not self.scale and "not scaled",
            "Matérn kernel" if self.curved else "linear",
            self.grouped and "errors shared in groups",
        ]
        return ", ".join(word for word in words if word)


class Views:
    """The candidates for one layout of bands, and their features.

    Args:
        tissues: Each tissue's columns.
        stretches: The unbroken runs of columns, which neither averaging nor a filter crosses.
    """

    def __init__(self, tissues: list[slice], stretches: list[slice]) -> None:
        self.step = neighbours(tissues, MOST_BANDS)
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
        self.all = self._candidates()

    def condense(self, x: Tensor) -> Tensor:
        """Average neighbouring bands of (rows, bands)."""
        return averaged(x, self.stretches, self.step)

    def treated(self, x: Tensor, treatment: Treatment) -> Tensor:
        """Treat condensed spectra (rows, bands)."""
        return self._filtered(self._based(x, treatment.base), treatment)

    def all_treated(self, x: Tensor, treatments: Iterable[Treatment]) -> dict[Treatment, Tensor]:
        """Several treatments of spectra (rows, bands) that are not yet condensed. They share their bases."""
        condensed, coarse = self.condense(x), sorted(set(treatments) - {FINE})
        names = sorted({treatment.base for treatment in coarse})
        based = side_by_side(lambda base: self._based(condensed, base), names, x.device)
        filtered = side_by_side(
            lambda treatment: self._filtered(based[names.index(treatment.base)], treatment), coarse, x.device
        )
        return {FINE: x, **dict(zip(coarse, filtered, strict=True))}

    def _based(self, x: Tensor, base: str) -> Tensor:
        if base == "raw":
            return x
        return joined([(snv if base == "snv" else _log)(part) for part in x.split(self.tissue_lengths, 1)])

    def _filtered(self, x: Tensor, treatment: Treatment) -> Tensor:
        """A wide filter leaves neighbours alike, so some are skipped."""
        if not treatment.window:
            return x
        parts = []
        for part in x.split(self.lengths, 1):
            window = min(self._window(treatment.window), part.shape[1] - 1 + part.shape[1] % 2)
            if treatment.derivative:  # a flat stretch then gives zeros, and no rounding to scale up
                part = part - part[:, :1]
            filtered = savitzky_golay(part, window, 2, treatment.derivative) if window > 2 else part
            parts.append(filtered[:, :: max(1, window // 4)])
        return torch.cat(parts, 1)

    def _window(self, name: str) -> int:
        share, least = _WINDOWS[name]
        return max(least, int(share * max(self.tissue_lengths))) | 1

    def _candidates(self) -> list[View]:
        """A fraction of all combinations, in which every choice meets every other about equally often."""
        longest = max(self.lengths)
        filters = [
            (order, name) for order, name in _FILTERS if not order or 2 * self._window(name) <= longest
        ]
        bases = ["raw", "snv", "log"] if min(self.tissue_lengths) > 2 else ["raw"]
        whole = [(Treatment(base, *filtering), True) for base, filtering in product(bases[:2], filters)]
        for filtering in filters:
            if filtering in ((0, ""), (1, "medium")):
                whole += [(Treatment(base, *filtering), False) for base in bases[:2]]
            if filtering in ((0, ""), (1, "narrow"), (2, "medium")):
                whole += [(Treatment(base, *filtering), True) for base in bases[2:]]
        views = [
            View(treatment, 0, 1, scale, curved, grouped=(number + curved) % 2 == 1)
            for number, (treatment, scale) in enumerate(whole)
            for curved in (False, True)
        ]
        local = [(Treatment("raw", 0, ""), False), (Treatment("snv", 1, "narrow"), True)]
        local += [(Treatment("snv", 1, "medium"), False), (Treatment("raw", 2, "medium"), True)]
        if longest >= 32:
            views += [
                View(treatment, *span, True, curved, grouped=(number + other // 2) % 2 == 1)
                for number, span in enumerate(_RANGES)
                for other, (treatment, curved) in enumerate(local)
                if treatment[1:] in filters and treatment.base in bases
            ]
        return views if self.step == 1 else [*views, View(FINE, 0, 1, scale=True, curved=False)]


def _log(x: Tensor) -> Tensor:
    """The logarithm of spectra over their mean size, which bends to a straight line near and below zero."""
    return (x / (0.05 * x.abs().mean(1, keepdim=True)).clamp(min=1e-300)).asinh()
