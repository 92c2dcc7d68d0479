"""What a region of interest (``roi=``) is: a rule that turns one scan into labelled pixels."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.scan import Pixels, Scan


@dataclass
class Region:
    """One row of the table.

    A disc is ``Region("", {"heartwood": 1, "sapwood": 2}, {"heartwood_share": 0.4})``, and a seedling is
    ``Region("A1", {"": 1})``. A tissue whose label has no usable pixel gets empty cells, never a guess.
    """

    name: str  # added to the scan's id; "" where the scan gives one row
    tissues: Mapping[str, int]  # prefix of the band columns -> the label whose pixels are averaged
    facts: Mapping[str, Any] = field(default_factory=dict)  # further columns: numbers, text or booleans


@dataclass
class Segmentation:
    """What a ROI finds in a scan: a label for each pixel, and the regions that the labels make."""

    labels: np.ndarray  # (lines, samples) integers; 0 is left out, and the rest count from 1
    regions: list[Region]
    confidence: float | None = None  # 0 to 1; None where the rule has nothing to be unsure of
    notes: list[str] = field(default_factory=list)
    editable: dict[str, Any] = field(default_factory=dict)  # what review draws and edits; never stored
    flagged: np.ndarray | None = None  # (lines, samples) true for pixels that the contact sheet marks in red
    read: list[Pixels] = field(default_factory=list)  # what the rule has read already, to spare a second pass
    waits: bool = False  # whether the labels are a guess, which gives no spectra until it is reviewed

    def digest(self) -> str:
        """A checksum of which pixels go to which row."""
        checksum = hashlib.sha256(np.ascontiguousarray(self.labels, "<u2").data)
        checksum.update("/".join(region.name for region in self.regions).encode())
        return checksum.hexdigest()[:16]


class Roi(Protocol):
    """A rule that finds the regions of interest in a scan.

    Built by Hydra from ``configs/roi/``. It is sent to worker processes, so it holds only settings.
    """

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Apply the corrections particular to this rule. The caller clears painted pixels afterwards."""
        ...


class Whole:
    """Every pixel of the scan, as one row."""

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        return Segmentation(np.broadcast_to(np.uint8(1), scan.shape), [Region("", {"": 1})])
