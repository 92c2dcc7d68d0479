"""What clustering by spectrum alone gets wrong: it loses the edges of thin needles, and keeps green specks."""

import numpy as np
from scipy import ndimage

from hsinet.imaging.means import bridge_gaps
from hsinet.imaging.scan import Scan

_BANDS = 12
_LOOKS = ((0, 0), (4, 0), (-4, 0), (0, 4), (0, -4))  # pixels; the background may change under a needle
_BLOCK = 20_000
_JOINED = 5  # pixels; a gap narrower than this does not part a needle from its plant
_SPECK = 0.05  # of the largest piece in its section


def specks(plant: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Small pieces of ``plant`` that lie apart, such as moss. ``place`` numbers each pixel's section."""
    piece = ndimage.label(ndimage.maximum_filter(plant, _JOINED))[0][plant]
    size, largest = np.bincount(piece)[piece], np.zeros(int(place.max()) + 1, int)
    # Only pixels within the section count here, or a neighbour's reaching needle would dwarf a small plant.
    _, pair, within = np.unique(
        piece.astype(int) * len(largest) + place[plant], return_inverse=True, return_counts=True
    )
    np.maximum.at(largest, place[plant], within[pair])
    found = np.zeros(plant.shape, bool)
    found[plant] = size < _SPECK * largest[place[plant]]
    return found


def plant_edges(
    scan: Scan, plant: np.ndarray, allowed: np.ndarray, spectra: np.ndarray, bands: slice
) -> np.ndarray:
    """Which ``allowed`` pixels that touch ``plant`` are at least half plant. All three are (lines, samples).

    Each is fitted as ``cover · p + (1 − cover) · b``, for every plant centroid p in (k, bands) ``spectra``
    and for a few nearby pixels b of clear background. The closest fit gives its cover.
    """
    near, edges = ndimage.maximum_filter(plant, 3), np.zeros(plant.shape, bool)
    candidates = np.flatnonzero(near & ~plant & allowed)
    if near.all() or not len(candidates):
        return edges
    clear = ndimage.distance_transform_cdt(near, return_distances=False, return_indices=True)
    few = np.unique(np.linspace(0, spectra.shape[1] - 1, _BANDS).round().astype(int))
    for start in range(0, len(candidates), _BLOCK):
        block = candidates[start : start + _BLOCK]
        spots = np.array(np.unravel_index(block, plant.shape))[:, None] + np.transpose(_LOOKS)[..., None]
        rows, samples = (places.clip(0, size - 1) for places, size in zip(spots, plant.shape, strict=True))
        around = np.ravel_multi_index(tuple(clear[:, rows, samples]), plant.shape)
        where, order = np.unique(np.vstack([block, around]), return_inverse=True)
        values = scan.pixels(where, bands.start + few)
        bridge_gaps(values, scan.wavelengths[bands][few])
        values = values[order.reshape(-1, len(block))]
        edges.flat[block] = _cover(values[0], values[1:], spectra[:, few].astype(np.float32)) >= 0.5
    return edges


def _cover(pixels: np.ndarray, backgrounds: np.ndarray, plants: np.ndarray) -> np.ndarray:
    """(n,) cover of (n, bands) pixels, given (looks, n, bands) backgrounds and (k, bands) plants."""
    best, cover, columns = np.full(len(pixels), np.inf), np.zeros(len(pixels)), np.arange(len(pixels))
    for background in backgrounds:
        excess = pixels - background
        along = plants @ excess.T - np.vecdot(background, excess)
        length = (
            np.vecdot(plants, plants)[:, None] - 2 * plants @ background.T + np.vecdot(background, background)
        )
        share = (along / length.clip(1e-6)).clip(0, 1)
        errors = share * (share * length - 2 * along)
        closest = errors.argmin(axis=0)
        error = errors[closest, columns] + np.vecdot(excess, excess)
        cover, best = np.where(error < best, share[closest, columns], cover), np.fmin(error, best)
    return cover
