"""``pixels=N``: a random sample of each region's pixels, as rows from which a model of pixels can learn."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import ndimage

from hsinet.formats.stored.extract_record import ScanRows
from hsinet.imaging.means import bridge_gaps
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.scan import Scan


def draw_pixels(
    scan: Scan, found: Segmentation, rows: ScanRows, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to ``count`` usable pixels of each region and tissue that has a mean, as ``ScanRows`` keeps them."""
    random = np.random.default_rng([seed, zlib.crc32(scan.file.stem.encode(errors="replace"))])
    places, spectra = [np.empty((0, 4), np.int32)], [np.empty((0, len(scan.wavelengths)), np.float32)]
    boxes = ndimage.find_objects(found.labels)
    for row, tissue in np.argwhere(np.isfinite(rows.spectra).any(axis=2)):
        label = found.regions[row].tissues[rows.tissues[tissue]]
        box = boxes[label - 1]
        lines, samples = np.nonzero(found.labels[box] == label)
        candidates = random.permutation((lines + box[0].start) * scan.shape[1] + samples + box[1].start)
        where, values = _first_usable(scan, candidates, count, np.isfinite(rows.spectra[row, tissue]))
        columns = np.broadcast_arrays(row, tissue, *np.divmod(where, scan.shape[1]))
        places.append(np.column_stack(columns).astype(np.int32))
        spectra.append(values)
    return np.concatenate(places), np.concatenate(spectra)


def _first_usable(
    scan: Scan, candidates: np.ndarray, count: int, live: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The places and spectra of the first ``count`` that are not saturated, with gaps in ``live`` bands bridged."""
    taken = count
    while True:
        where = np.sort(candidates[:taken])
        values = scan.pixels(where)
        usable = bridge_gaps(bridged := values[:, live], scan.wavelengths[live])
        values[:, live] = bridged
        if usable.sum() >= count or taken >= len(candidates):
            earliest = candidates[:taken][np.isin(candidates[:taken], where[usable])][:count]
            kept = np.isin(where, earliest)
            return where[kept], values[kept]
        taken *= 2


def pixel_facts(regions: pd.DataFrame, scans: Mapping[str, ScanRows]) -> pd.DataFrame:
    """A row for each drawn pixel, from the facts of the scans' regions. What counts a region's pixels is dropped."""
    counts = [name for name in regions if name == "pixels" or name.endswith("_pixels")]
    drawn: Sequence[np.ndarray] = [rows.pixel_places for rows in scans.values()]  # type: ignore[misc]
    sizes, places = list(map(len, drawn)), np.concatenate(drawn)
    firsts = np.cumsum([0, *(len(rows.facts) for rows in scans.values())])[:-1]
    facts = regions.drop(columns=counts).take(places[:, 0] + firsts.repeat(sizes)).reset_index(drop=True)
    if any(tissues := next(iter(scans.values())).tissues):
        facts["tissue"] = pd.array(tissues, str).take(places[:, 1])
    scan = pd.array(list(scans), str).repeat(sizes)
    return facts.assign(pixel_scan=scan, pixel_line=places[:, 2], pixel_sample=places[:, 3])
