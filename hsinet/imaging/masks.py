"""``roi=mask``: the user's own label image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.pictures import read_labels
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

MOST_LABELS = 10_000


@dataclass
class Mask:
    """The ROI that a label image draws.

    One row for each label above 0. The row of a black and white mask keeps the scan's plain id.
    """

    file: Path | None = None

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        if self.file is None:
            raise InputError(f"{scan.file} has no label image. Name one, or a folder of them, with --mask.")
        given = read_labels(self.file)
        if given.shape != scan.shape:
            turned = " It looks turned by a quarter." if given.shape == scan.shape[::-1] else ""
            raise InputError(
                f"{self.file} is {given.shape} in lines and samples, but {scan.file} is "
                f"{scan.shape}.{turned} Draw the labels on a picture of the scan's own size."
            )
        values = np.union1d(np.unique(given), np.zeros(1, given.dtype))
        if not 1 < len(values) <= MOST_LABELS + 1:
            raise InputError(
                f"{self.file} has {len(values) - 1:,} labels above 0. It needs 1 to {MOST_LABELS:,}."
            )
        labels = np.empty(scan.shape, np.uint16)
        for lines in scan.spans():
            labels[lines] = np.searchsorted(values, given[lines])
        binary = values.tolist() in ([0, 255], [0, 65535])
        regions = [
            Region("" if binary else str(value), {"": label}, {"label": value})
            for label, value in enumerate(values[1:].tolist(), 1)
        ]
        return Segmentation(labels, regions)
