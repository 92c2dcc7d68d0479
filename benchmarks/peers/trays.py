"""What a skilled user would write for trays of seeds with scikit-image. It also runs as a script.

It thresholds a few bands, splits by watershed, and takes each seed's well from its centre. It reads only the
seeds' pixels, and checks nothing.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.feature import peak_local_max
from skimage.filters import threshold_otsu
from skimage.measure import regionprops
from skimage.segmentation import watershed
from spectral.io import envi

ROWS, COLUMNS = 8, 12


def mapped(header):
    return envi.open(header).open_memmap(interleave="bip")


def extract(folder):
    white, dark = (mapped(folder / f"{role}REF.hdr").mean(0, dtype=np.float32) for role in ("WHITE", "DARK"))
    gain, spectra, sizes = 1 / (white - dark), [], []
    for header in sorted(folder.glob("tray*.hdr")):
        cube = mapped(header)
        bands = np.linspace(0.3 * cube.shape[2], cube.shape[2] - 1, 4).astype(int)
        grey = ((cube[..., bands] - dark[:, bands]) * gain[:, bands]).mean(2)
        mask = grey > threshold_otsu(grey)
        depth = ndimage.distance_transform_edt(mask)
        peaks = peak_local_max(depth, min_distance=cube.shape[1] // COLUMNS // 3, exclude_border=False)
        markers = np.zeros(mask.shape, int)
        markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
        seeds = regionprops(watershed(-depth, markers, mask=mask))
        centres = np.array([seed.centroid for seed in seeds])
        places = np.rint((centres - centres.min(0)) / np.ptp(centres, axis=0) * [ROWS - 1, COLUMNS - 1])
        for index in np.lexsort(places.T[::-1]):
            seed = seeds[index]
            lines, samples = seed.coords.T
            spectra.append(((cube[lines, samples] - dark[samples]) * gain[samples]).mean(0))
            sizes.append([seed.area, seed.axis_major_length, seed.axis_minor_length])
    np.savetxt(folder / "peer.csv", spectra, delimiter=",")
    np.savetxt(folder / "sizes.csv", sizes, delimiter=",")


if __name__ == "__main__":
    extract(Path(sys.argv[1]))
