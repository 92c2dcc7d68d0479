"""``roi=disc``: one row for a stem disc, with a heartwood and a sapwood spectrum."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from hsinet.errors import InputError, number, whole
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.discs.finder import DEFECT_LIMIT, MIN_CONTRAST, Disc, find_disc
from hsinet.imaging.discs.outlines import inside
from hsinet.imaging.discs.pyramid import grown, shrink
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

_SMALLEST = 24  # pixels each way
_LARGEST = 1100  # a larger scan is searched at reduced size; its spectra still come from every pixel
_BINS = 16
_MOST_BINNED = 500_000  # pixels; a larger scan gives single bands, to spare memory
_TISSUES = {"heartwood": 1, "sapwood": 2}


@dataclass(frozen=True)
class DiscRoi:
    """The ROI that splits a stem disc into heartwood and sapwood.

    The settings are described in ``configs/roi/disc.yaml``.
    """

    min_contrast: float = MIN_CONTRAST
    defect_limit: float | None = DEFECT_LIMIT
    margin: int = 1

    def __post_init__(self) -> None:
        number("roi.min_contrast", self.min_contrast)
        whole("roi.margin", self.margin, 0, 100)
        if self.defect_limit is not None:
            number("roi.defect_limit", self.defect_limit, least=1)

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        image, factor, origin = _reduced(scan)
        pith, outer, heartwood = (
            None if points is None else (np.reshape(points, (-1, 2)) - origin) / factor
            for points in (corrections.pith, corrections.outer, corrections.heartwood)
        )
        pith = None if pith is None else np.clip(pith[0], 0, [image.shape[1] - 1, image.shape[0] - 1])
        disc = find_disc(image, pith, outer, heartwood, self.min_contrast, self.defect_limit)
        if not disc.plausible and pith is None and outer is None:
            raise InputError(
                f"{scan.file} shows no stem disc: neither rings nor a closed edge were found. "
                "Leave the file out, or choose another roi."
            )
        drawn: dict[str, Any] = {
            name: None if (points := getattr(disc, name)) is None else points * factor + origin
            for name in ("pith", "outer", "heartwood", "candidate")
        }
        wood = inside(drawn["outer"], scan.shape)
        heart = (
            np.zeros_like(wood) if disc.heartwood is None else inside(drawn["heartwood"], scan.shape) & wood
        )
        defects = grown(disc.defects, factor, scan.shape) & wood & ~corrections.restored(scan.shape)
        labels = np.zeros(scan.shape, np.uint8)
        for label, tissue in zip(_TISSUES.values(), (heart, wood & ~heart), strict=True):
            core = ndimage.binary_erosion(tissue, iterations=self.margin) if self.margin else tissue
            labels[core & ~defects] = label

        areas = [int(np.count_nonzero(mask)) for mask in (heart, wood, defects)]
        facts: dict[str, Any] = {
            "has_heartwood": disc.heartwood is not None,
            "heartwood_share": areas[0] / max(areas[1], 1),
            "heartwood_area": areas[0],
            "sapwood_area": areas[1] - areas[0],
            "defect_area": areas[2],
            "pith_x": round(float(drawn["pith"][0]), 2),
            "pith_y": round(float(drawn["pith"][1]), 2),
        }
        if waits := disc.unsure and corrections.verdict != "accepted":
            facts |= dict.fromkeys(["has_heartwood", "heartwood_share", "heartwood_area", "sapwood_area"])
        notes, regions = self._notes(disc, corrections), [Region("", _TISSUES, facts)]
        return Segmentation(labels, regions, disc.confidence, notes, drawn, defects, waits=waits)

    def _notes(self, disc: Disc, corrections: Corrections) -> list[str]:
        notes = []
        if disc.heartwood is None and corrections.heartwood is None and not disc.unsure:
            notes.append("No heartwood is visible, so all the wood counts as sapwood.")
        if disc.cut_off > 0.2:
            notes.append("The disc runs off the frame, so the areas are those of the part in view.")
        return notes


def _reduced(scan: Scan) -> tuple[np.ndarray, int, float]:
    """A few bands at a workable size. Its pixel p lies at ``p · factor + origin`` in the scan."""
    factor = math.ceil(max(scan.shape) / _LARGEST)
    # Averaging blocks keeps fine rings from aliasing, but only a photograph is cheap to read whole.
    block = min(factor, 3) if len(scan.wavelengths) <= 3 else 1
    step = math.ceil(factor / block)
    if min(scan.shape) < _SMALLEST * step * block:
        raise InputError(
            f"{scan.file} is {scan.shape[0]} × {scan.shape[1]} pixels, too small or too narrow for a disc. "
            f"roi=disc needs at least {_SMALLEST * step * block} pixels each way here."
        )
    bands = np.unique(np.linspace(0, len(scan.wavelengths) - 1, _BINS).round().astype(int))
    image = (
        scan.binned(_BINS) if step == 1 and math.prod(scan.shape) <= _MOST_BINNED else scan.image(bands, step)
    )
    return shrink(image, block), step * block, step * (block - 1) / 2
