"""The outer edge of the xylem: first the disc against its background, then the wood against its bark.

The disc is found on a thumbnail. Its colours and its outline are learnt in turn, as in GrabCut (Rother, Kolmogorov
and Blake, 2004). The first guess at the background is the rim of the frame, and at the disc, where rings circle
the pith.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from hsinet.imaging.discs.colour import whitening, wood_floor
from hsinet.imaging.discs.geometry import (
    around,
    enlarged,
    follow,
    inside,
    outline,
    resampled,
    roundness,
    shrink,
    unfold,
)

_COLOURS = 32
_ALIKE = 0.05  # colours this close share their evidence
_HUE_WEIGHT = 3  # a change of hue says more than one of brightness, which the light also changes
_THUMBNAIL = 110  # pixels along the longer side
_BARK_DARKER = 0.28  # in log brightness, against the wood further in; more where the rings are strong


@dataclass(frozen=True, eq=False)
class Silhouette:
    """A disc's rough outline, and the colours that tell it from its background."""

    radii: np.ndarray  # (angles,) in the thumbnail's pixels
    palette: np.ndarray  # (colours, channels)
    evidence: np.ndarray  # (colours,) from −1, background, to 1, disc

    def is_background(self, colours: np.ndarray) -> np.ndarray:
        return self.evidence[_nearest(colours, self.palette)] < -0.5


def find_outer(colours: np.ndarray, rings: np.ndarray, pith: complex) -> np.ndarray:
    """(angles,) radii of the xylem's edge, from ``wood_colours`` and ``ring_strength``.

    The rays start at ``pith``, for which any point well inside the wood will do.
    """
    factor = math.ceil(max(rings.shape) / _THUMBNAIL)
    layers = (colours, rings, np.abs(ndimage.laplace(np.exp(colours[..., 0]))))
    silhouette = _find_silhouette(enlarged(pith, 1 / factor), *(shrink(layer, factor) for layer in layers))
    rim = factor * resampled(silhouette.radii, ray_count(factor * silhouette.radii.mean()))
    return _sharpened(colours, pith, _under_bark(colours, pith, rim, silhouette))


def ray_count(radius: float) -> int:
    """Enough rays for a point every three pixels or so."""
    return int(np.clip(2 * radius, 64, 360))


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


def _find_silhouette(
    pith: complex, colours: np.ndarray, rings: np.ndarray, texture: np.ndarray
) -> Silhouette:
    """Takes thumbnails of the wood's colours, of the strength of its rings and of its fine detail."""
    y, x = np.indices(rings.shape)
    distance = np.abs(x + 1j * y - pith) / min(rings.shape)
    rings = ndimage.gaussian_filter(rings, 1)
    clarity = max(float(np.quantile(rings[distance < 0.25], 0.6)), 0.05)
    smooth = ndimage.maximum_filter(texture, 3) < 0.15 * np.median(texture[distance < 0.25])
    scene = _Scene(pith, colours, np.clip(rings / clarity, 0, 1), clarity, smooth, distance)
    found = scene.search(np.ones(rings.shape, bool))

    # An angular shape with no rings at its rim may be a tray, with the disc on it.
    shape = outline(pith, found.radii)
    if roundness(shape) < 0.7:
        tray = ndimage.binary_erosion(inside(shape, rings.shape), iterations=2)
        if tray.any() and abs(rings[_rim(tray)].mean()) < 0.3 * clarity:
            again = scene.search(tray)
            shape = outline(pith, again.radii)
            if roundness(shape) >= 0.7 and inside(shape, rings.shape)[_rim(tray)].mean() < 0.2:
                return again
    return found


@dataclass(frozen=True, eq=False)
class _Scene:
    """The cues from which a silhouette is sought."""

    pith: complex
    colours: np.ndarray
    ringed: np.ndarray  # 0 to 1
    clarity: float  # the strength of the rings near the pith
    smooth: np.ndarray  # true where there is far less detail than in wood
    distance: np.ndarray  # from the pith, in widths of the image

    def search(self, field: np.ndarray) -> Silhouette:
        """The disc within the mask ``field``."""
        shape, rim = field.shape, _rim(field)
        plain = ndimage.binary_propagation(self.smooth & rim, mask=self.smooth)
        unsure = max(1 - plain[rim].mean() / 0.08, 0)  # a plain stretch of rim is surely the background
        clutter = unsure * _clutter(self.colours, rim)
        disc = field * (self.ringed**2 + (1 - unsure) * ~plain) / (self.distance + 0.1) + 1e-9
        background = plain + (unsure + 0.01) * (rim | ~field) * (1.001 - clutter * self.ringed) ** 2
        by_rings = clutter * min(3 * self.clarity, 1.4) * (2 * self.ringed - 0.8)

        count = int(np.clip(1.2 * max(shape), 48, 120))
        radii = np.tile(np.geomspace(0.06 * min(shape), math.hypot(*shape), count + 20), (count, 1))
        values, framed = unfold(_weighted(self.colours), self.pith, radii)
        edges = np.minimum(np.linalg.norm(np.gradient(values, axis=1), axis=-1) / 0.2, 1)
        palette = _palette(self.colours)
        nearest = _nearest(self.colours, palette)
        gaps = ((_weighted(palette)[:, None] - _weighted(palette)) ** 2).sum(-1)
        alike = np.exp(-gaps / (2 * _ALIKE**2))
        for _ in range(3):
            counts = (np.bincount(nearest.ravel(), part.ravel(), _COLOURS) for part in (disc, background))
            for_disc, against = (alike @ count / count.sum() for count in counts)
            evidence = np.tanh(np.log((for_disc + 0.002) / (against + 0.001)) / 2)
            belief = unfold(evidence[nearest] + by_rings, self.pith, radii)[0][..., 0]
            score = np.where(framed, belief, -1).cumsum(1) + 2 * edges
            boundary = follow(radii, score, stiffness=0.25 + 0.75 * clutter, reach=10)
            within = inside(outline(self.pith, boundary), shape)
            if np.mean(within != (disc > 0.5)) < 0.01 and not clutter:
                break
            disc, background = within + 1e-9, ~ndimage.binary_dilation(within) + 1e-9
        return Silhouette(around(boundary, 2), palette, evidence)


def _rim(field: np.ndarray) -> np.ndarray:
    return field & ~ndimage.binary_erosion(field, iterations=2)


def _clutter(colours: np.ndarray, rim: np.ndarray) -> float:
    """0 for a rim of one evenly lit material, and 1 for one of many."""
    y, x = np.nonzero(rim)
    design = np.column_stack([np.ones(len(x)), x, y, x * x, x * y, y * y])
    seen = colours[rim][:, 0]
    miss = np.abs(seen - design @ np.linalg.lstsq(design, seen)[0])
    return float(np.clip(np.quantile(miss, 0.8) / 0.1 - 1, 0, 1))


def _weighted(colours: np.ndarray) -> np.ndarray:
    return colours * np.array([1, *[_HUE_WEIGHT] * (colours.shape[-1] - 1)], np.float32)


def _nearest(colours: np.ndarray, palette: np.ndarray) -> np.ndarray:
    return (colours @ _weighted(_weighted(palette)).T - (_weighted(palette) ** 2).sum(1) / 2).argmax(-1)


def _palette(colours: np.ndarray) -> np.ndarray:
    """Pixels spread over the colours present, drawn as k-means++ draws its seeds."""
    pixels = colours.reshape(-1, colours.shape[2])
    pixels = pixels[:: 1 + len(pixels) // 1500]
    weighted, gap, chosen = _weighted(pixels), np.full(len(pixels), np.inf), [len(pixels) // 2]
    for draw in np.random.default_rng(0).uniform(0, 0.999, _COLOURS - 1):
        gap = np.minimum(gap, ((weighted - weighted[chosen[-1]]) ** 2).sum(1))
        chosen.append(int(np.searchsorted(gap.cumsum(), draw * gap.sum())))
    return pixels[chosen]
