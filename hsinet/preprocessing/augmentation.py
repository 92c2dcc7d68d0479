"""Random changes to a network's training spectra (after Bjerrum, Glahder and Skov 2017, arXiv:1710.01927)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hsinet.errors import InputError, number
from hsinet.formats.bands import Bands
from hsinet.idle import IdleRule

Auto = Literal["auto"]
#: Takes spectra as measured (rows, bands), and gives them changed at random, by torch's generator.
Change = Callable[[Tensor], Tensor]
_CORRECTIONS = ("snv", "msc", "emsc")  # of scatter; each removes any offset and gain


def number_or_auto(name: str, value: float | Auto, below: float = float("inf")) -> float | Auto:
    """A setting that hsinet suits to the data unless it is a number."""
    return "auto" if value == "auto" else number(name, value, below=below)


@dataclass(frozen=True)
class Augment:
    """How a network's training rows are varied. Each change has its own size, and zero leaves it out.

    Args:
        noise: The SD of normal noise on the network's inputs. ``auto`` takes the SD that suits ridge regression.
        offset: The SD of a constant added to a spectrum, in SDs of a typical band among the training rows.
        slope: The same for a straight line, at the spectrum's ends.
        scatter: The SD of a spectrum's log gain; 0.02 is about 2%.
        shift: The SD of a shift along the wavelengths, in bands.
        mixup: The most that a row and its target take on of another's, up to 1. ``auto`` is 0.5 for classes, else 0.

    Example:
        >>> Augment(noise="auto", shift=0.5).changes_spectra
        True
    """

    noise: float | Auto = 0.0
    offset: float = 0.0
    slope: float = 0.0
    scatter: float = 0.0
    shift: float = 0.0
    mixup: float | Auto = 0.0
    idle_rules = (
        IdleRule(
            "augment=offset augment.offset",
            lambda use: (
                bool(use["preprocess.derivative"])
                or use["preprocess.scatter"] in _CORRECTIONS
                or use["preprocess.detrend"] is not None
            ),
            "since the preprocessing removes any offset. Add preprocess=autoscale.",
            unless="augment.offset=0",
        ),
        IdleRule(
            "augment=slope augment.slope",
            lambda use: (
                use["preprocess.scatter"] == "emsc"
                or (
                    not use["preprocess.scatter"]
                    and (use["preprocess.detrend"] or (use["preprocess.derivative"] or 0) > 1)
                )
            ),
            "since the preprocessing removes any slope. Add preprocess=autoscale.",
            unless="augment.slope=0",
        ),
        IdleRule(
            "augment=scatter augment.scatter",
            lambda use: use["preprocess.scatter"] in _CORRECTIONS,
            "since the preprocessing removes any gain. Add preprocess=autoscale.",
            unless="augment.scatter=0",
        ),
    )

    def __post_init__(self) -> None:
        number_or_auto("augment.noise", self.noise)
        if (mixup := number_or_auto("augment.mixup", self.mixup)) != "auto" and mixup > 1:
            raise InputError(f"augment.mixup is a share, from 0 to 1, not {mixup:g}.")
        for name in ("offset", "slope", "scatter", "shift"):
            number(f"augment.{name}", getattr(self, name))

    @property
    def changes_spectra(self) -> bool:
        """Whether it has changes that come before the preprocessing."""
        return bool(self.offset or self.slope or self.scatter or self.shift)

    def change(self, bands: Bands, training: Tensor) -> Change:
        """Those changes, tissue by tissue, at the size that suits these training spectra (rows, bands)."""
        spreads = training.std(0, correction=0)

        def changed(x: Tensor) -> Tensor:
            parts = bands.tissues.values()
            return torch.cat([self._changed(x[:, part], spreads[part].median()) for part in parts], 1)

        return changed

    def _changed(self, x: Tensor, spread: Tensor) -> Tensor:
        offset, slope, gain, shift = torch.randn(4, len(x), 1, device="cpu").to(x)
        last = x.shape[1] - 1
        if self.shift:
            places = (torch.arange(last + 1, device=x.device) + self.shift * shift).clamp(0, last)
            left = places.long()
            x = x.gather(1, left).lerp(x.gather(1, (left + 1).clamp(max=last)), places - left)
        line = torch.linspace(-1, 1, last + 1, dtype=x.dtype, device=x.device)
        return x * (self.scatter * gain).exp() + spread * (self.offset * offset + self.slope * slope * line)
