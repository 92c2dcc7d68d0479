"""Random changes to a network's training spectra (after Bjerrum, Glahder and Skov 2017, arXiv:1710.01927)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hsinet.errors import InputError, check_number
from hsinet.formats.bands import Bands
from hsinet.idle import IdleRule

Auto = Literal["auto"]
#: A function that returns raw spectra (rows, bands) with random changes, drawn from torch's generator.
Change = Callable[[Tensor], Tensor]
_CORRECTIONS = ("snv", "msc", "emsc")  # each of these scatter corrections removes any offset and gain


def number_or_auto(name: str, value: float | Auto, below: float = float("inf")) -> float | Auto:
    """Return the setting ``name`` if it is ``auto`` or a number from 0 to ``below``. Else raise InputError."""
    return "auto" if value == "auto" else check_number(name, value, below=below)


@dataclass(frozen=True)
class Augment:
    """Random changes to a network's training rows. Each argument is the size of one change, and 0 turns it off.

    Args:
        noise: The standard deviation (SD) of Gaussian noise on the network's inputs. ``auto`` derives it from a ridge
            regression on the training rows.
        offset: The SD of a constant added to a spectrum, as a multiple of the median band's SD in the training rows.
        slope: The SD of an added straight line at the ends of the spectrum, in the same unit as ``offset``.
        scatter: The SD of the logarithm of a factor on the spectrum; 0.02 is about 2%.
        shift: The SD of a shift along the wavelengths, in bands.
        mixup: The largest share, up to 1, of another row and its target that is mixed into a row. ``auto`` is 0.5 for
            classes, and 0 for numbers.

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
        """Raise InputError for a size that is negative, not a number, or (for ``mixup``) above 1."""
        number_or_auto("augment.noise", self.noise)
        mixup = number_or_auto("augment.mixup", self.mixup)
        if mixup != "auto" and mixup > 1:
            raise InputError(f"augment.mixup is a share, from 0 to 1, not {mixup:g}.")
        for name in ("offset", "slope", "scatter", "shift"):
            check_number(f"augment.{name}", getattr(self, name))

    @property
    def changes_spectra(self) -> bool:
        """Whether any change applies to the raw spectra: an offset, slope, scatter or shift."""
        return bool(self.offset or self.slope or self.scatter or self.shift)

    def change(self, bands: Bands, training: Tensor) -> Change:
        """Return a function that perturbs raw spectra, tissue by tissue.

        The offset and the slope are scaled by the band SDs of the ``training`` spectra (rows, bands).
        """
        band_sds = training.std(0, correction=0)

        def perturb(x: Tensor) -> Tensor:
            parts = bands.tissues.values()
            return torch.cat([self._perturb(x[:, part], band_sds[part].median()) for part in parts], 1)

        return perturb

    def _perturb(self, x: Tensor, typical_sd: Tensor) -> Tensor:
        """Return one tissue's spectra (rows, bands), each with a random shift, gain, offset and slope."""
        offset, slope, gain, shift = torch.randn(4, len(x), 1, device="cpu").to(x)
        last = x.shape[1] - 1
        if self.shift:
            positions = (torch.arange(last + 1, device=x.device) + self.shift * shift).clamp(0, last)
            left = positions.long()
            x = x.gather(1, left).lerp(x.gather(1, (left + 1).clamp(max=last)), positions - left)
        line = torch.linspace(-1, 1, last + 1, dtype=x.dtype, device=x.device)
        return x * (self.scatter * gain).exp() + typical_sd * (
            self.offset * offset + self.slope * slope * line
        )
