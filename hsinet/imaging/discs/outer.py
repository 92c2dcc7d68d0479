"""The outer edge of the xylem: first the disc against its background, then the wood against its bark."""

import math

import numpy as np
from scipy import ndimage

from hsinet.imaging.discs.colour import whitening, wood_floor
from hsinet.imaging.discs.polar import around, follow, resampled, unfold
from hsinet.imaging.discs.pyramid import enlarged, shrink
from hsinet.imaging.discs.silhouette import Silhouette, find_silhouette

_THUMBNAIL = 110  # pixels along the longer side
_BARK_DARKER = 0.28  # in log brightness, against the wood further in; more where the rings are strong


def ray_count(radius: float) -> int:
    """Enough rays for a point every three pixels or so."""
    return int(np.clip(2 * radius, 64, 360))


def find_outer(colours: np.ndarray, rings: np.ndarray, pith: complex) -> np.ndarray:
    """(angles,) radii of the xylem's edge, from ``wood_colours`` and ``ring_strength``.

    The rays start at ``pith``, for which any point well inside the wood will do.
    """
    factor = math.ceil(max(rings.shape) / _THUMBNAIL)
    layers = (colours, rings, np.abs(ndimage.laplace(np.exp(colours[..., 0]))))
    silhouette = find_silhouette(enlarged(pith, 1 / factor), *(shrink(layer, factor) for layer in layers))
    rim = factor * resampled(silhouette.radii, ray_count(factor * silhouette.radii.mean()))
    return _sharpened(colours, pith, _under_bark(colours, pith, rim, silhouette))


def _under_bark(colours: np.ndarray, pith: complex, rim: np.ndarray, silhouette: Silhouette) -> np.ndarray:
    """Move in from the rim past whatever is much darker than the wood beside it, or of another hue."""
    size = rim.mean()
    depths = np.linspace(0.6, 1.06 + 1 / size, int(np.clip(0.7 * size, 32, 128)))
    radii = rim[:, None] * depths
    values, framed = unfold(colours, pith, radii)
    beside = values[:, (depths > 0.66) & (depths < 0.86)]
    spokes = np.median(beside[:, ::2], axis=1)
    wood = around(ndimage.median_filter(spokes, (len(spokes) // 5, 1), mode="wrap"), 8)[:, None]
    usual = (beside - wood).reshape(-1, colours.shape[2])
    matrix = whitening(usual[:: 1 + len(usual) // 2000], wood_floor(usual.shape[1])) / (
        math.sqrt(colours.shape[2]) + 3
    )
    darker = (wood - values)[..., 0] / max(_BARK_DARKER, 3.5 * np.median(np.abs(usual[:, 0])))
    odd = np.linalg.norm((values - wood) @ matrix, axis=-1)

    # A pale rim is thin sapwood. Only beyond the visible is bark paler than wet sapwood, and then the wood
    # beside it is unlike the core.
    core = np.median(unfold(colours, pith, np.outer(rim[::4], np.linspace(0.1, 0.3, 6)))[0], axis=(0, 1))
    pale = darker < -0.3
    if colours.shape[2] <= 3 or np.linalg.norm((np.median(spokes, axis=0) - core) @ matrix) < 0.5:
        odd[pale] = 0
    score = np.clip(2 * (1 - np.maximum(darker, odd)), -1, np.where(pale, 0.2, 1))
    score = np.where(depths > 1 + 1 / size, np.minimum(score, 0.2) - 0.3, score)
    score[silhouette.is_background(values) & (depths > 0.9) | ~framed] = -1
    return follow(radii, score.cumsum(1) - score / 2, stiffness=0.6, reach=4)


def _sharpened(colours: np.ndarray, pith: complex, boundary: np.ndarray) -> np.ndarray:
    """Settle on the steepest change within 1.5 pixels, preferring wood to bark over bark to a white tray."""
    radii = around(boundary, 1.5)[:, None] + np.linspace(-2, 2, 17)
    values, _ = unfold(colours, pith, radii)
    values[..., 0] = np.exp(values[..., 0])
    change = values[:, 4:] - values[:, :-4]
    steepness = np.linalg.norm(change, axis=-1) * np.where(change[..., 0] > 0, 0.2, 1)
    steepness /= steepness.max(1, keepdims=True) + 0.05
    return around(follow(radii[:, 2:-2], steepness - 0.02 * np.abs(np.arange(-6, 7)), stiffness=0.03), 1)
