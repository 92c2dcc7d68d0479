"""Find the outer edge of a disc's wood: first the disc against its background, then the wood against its bark.

The disc is found on a thumbnail. Its colours and its outline are estimated in turn, as in GrabCut (Rother,
Kolmogorov and Blake, 2004). At first, the image's border is taken as background, and the area with growth rings as
disc.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from hsinet.imaging.discs.colour import minimum_wood_sd, robust_whitening
from hsinet.imaging.discs.geometry import (
    downsample,
    outline,
    polygon_mask,
    resample_boundary,
    roundness,
    sample_polar,
    smooth_circular,
    trace_boundary,
    upsample_point,
)

_PALETTE_SIZE = 32  # colours, in the histograms of disc and background
_COLOUR_BANDWIDTH = 0.05  # in log units; the standard deviation of the kernel that smooths those histograms
_HUE_WEIGHT = 3  # a change of hue counts more than one of brightness, which uneven light also causes
_THUMBNAIL_SIDE = 110  # pixels along the longer side
# The log brightness by which bark is darker than the wood beside it. More is needed if the rings are strong.
_BARK_DARKER = 0.28


@dataclass(frozen=True, eq=False)
class Silhouette:
    """A disc's rough outline, including its bark, and the colours that separate it from its background."""

    radii: np.ndarray  # (angles,) in the thumbnail's pixels
    palette: np.ndarray  # (colours, channels)
    evidence: np.ndarray  # (colours,) from −1, background, to 1, disc

    def is_background(self, colours: np.ndarray) -> np.ndarray:
        """A mask of the (..., channels) colours that clearly belong to the background and not to the disc."""
        return self.evidence[_nearest_in_palette(colours, self.palette)] < -0.5


def find_outer_edge(colours: np.ndarray, rings: np.ndarray, pith: complex) -> np.ndarray:
    """Find the boundary between a disc's wood and its bark or background, as (angles,) radii in pixels.

    ``colours`` comes from ``wood_colours``, and ``rings`` from ``ring_strength``. The rays start at ``pith``, which
    may be any point well inside the wood.
    """
    factor = math.ceil(max(rings.shape) / _THUMBNAIL_SIDE)
    texture = np.abs(ndimage.laplace(np.exp(colours[..., 0])))
    layers = (colours, rings, texture)
    silhouette = _find_silhouette(
        upsample_point(pith, 1 / factor), *(downsample(layer, factor) for layer in layers)
    )
    rim = factor * resample_boundary(silhouette.radii, ray_count(factor * silhouette.radii.mean()))
    return _snap_to_edge(colours, pith, _exclude_bark(colours, pith, rim, silhouette))


def ray_count(radius: float) -> int:
    """The number of rays that puts a point about every 3 pixels on a circle of this radius, kept from 64 to 360."""
    return int(np.clip(2 * radius, 64, 360))


def _exclude_bark(colours: np.ndarray, pith: complex, rim: np.ndarray, silhouette: Silhouette) -> np.ndarray:
    """Move a disc's boundary ``rim`` inwards past the bark, and return the new (angles,) radii.

    Bark is whatever is much darker than the wood just inside it, or has another hue. ``silhouette`` says which colours
    belong to the background.
    """
    mean_radius = rim.mean()
    # Sample each ray from 60% of its radius to just beyond the rim.
    shares = np.linspace(0.6, 1.06 + 1 / mean_radius, int(np.clip(0.7 * mean_radius, 32, 128)))
    radii = rim[:, None] * shares
    values, in_image = sample_polar(colours, pith, radii)

    # The colour of the outer wood in each direction, and how much it varies.
    outer_wood = values[:, (shares > 0.66) & (shares < 0.86)]
    ray_medians = np.median(outer_wood[:, ::2], axis=1)
    wood = smooth_circular(ndimage.median_filter(ray_medians, (len(ray_medians) // 5, 1), mode="wrap"), 8)[
        :, None
    ]
    channels = colours.shape[2]
    deviations = (outer_wood - wood).reshape(-1, channels)
    matrix = robust_whitening(deviations[:: 1 + len(deviations) // 2000], minimum_wood_sd(channels))
    matrix = matrix / (math.sqrt(channels) + 3)
    # Both measures are scaled so that a value above 1 means bark.
    darker = (wood - values)[..., 0] / max(_BARK_DARKER, 3.5 * np.median(np.abs(deviations[:, 0])))
    unlike_wood = np.linalg.norm((values - wood) @ matrix, axis=-1)

    # A pale rim is normally thin sapwood. It can be bark only in the infrared, where wet sapwood is dark, and
    # the outer wood then differs from the wood near the pith.
    core_samples, _ = sample_polar(colours, pith, np.outer(rim[::4], np.linspace(0.1, 0.3, 6)))
    core = np.median(core_samples, axis=(0, 1))
    pale = darker < -0.3
    if channels <= 3 or np.linalg.norm((np.median(ray_medians, axis=0) - core) @ matrix) < 0.5:
        unlike_wood[pale] = 0

    # Each sample votes from −1 (not wood) to 1 (wood), and the boundary encloses the highest total.
    score = np.clip(2 * (1 - np.maximum(darker, unlike_wood)), -1, np.where(pale, 0.2, 1))
    score = np.where(shares > 1 + 1 / mean_radius, np.minimum(score, 0.2) - 0.3, score)
    score[(silhouette.is_background(values) & (shares > 0.9)) | ~in_image] = -1
    return trace_boundary(radii, score.cumsum(1) - score / 2, stiffness=0.6, reach=4)


def _snap_to_edge(colours: np.ndarray, pith: complex, boundary: np.ndarray) -> np.ndarray:
    """Move a boundary's (angles,) radii by at most 1.5 pixels, to the steepest change of colour.

    A change that is darker outwards is preferred, to find the edge from wood to bark and not from bark to a white tray.
    """
    radii = smooth_circular(boundary, 1.5)[:, None] + np.linspace(-2, 2, 17)
    values, _ = sample_polar(colours, pith, radii)
    values[..., 0] = np.exp(values[..., 0])
    change = values[:, 4:] - values[:, :-4]
    steepness = np.linalg.norm(change, axis=-1) * np.where(change[..., 0] > 0, 0.2, 1)
    steepness /= steepness.max(1, keepdims=True) + 0.05
    return smooth_circular(
        trace_boundary(radii[:, 2:-2], steepness - 0.02 * np.abs(np.arange(-6, 7)), stiffness=0.03), 1
    )


def _find_silhouette(
    pith: complex, colours: np.ndarray, rings: np.ndarray, texture: np.ndarray
) -> Silhouette:
    """Separate a disc, with its bark, from the background in a thumbnail.

    Args:
        pith: A point well inside the wood, as x + iy in the thumbnail's pixels.
        colours: The thumbnail of ``wood_colours``.
        rings: The thumbnail of ``ring_strength``, which is near 1 on growth rings.
        texture: The thumbnail of the amount of fine detail.
    """
    y, x = np.indices(rings.shape)
    distance = np.abs(x + 1j * y - pith) / min(rings.shape)
    rings = ndimage.gaussian_filter(rings, 1)
    # The wood near the pith sets the scale for ring strength and for fine detail.
    clarity = max(float(np.quantile(rings[distance < 0.25], 0.6)), 0.05)
    smooth = ndimage.maximum_filter(texture, 3) < 0.15 * np.median(texture[distance < 0.25])
    cues = _SilhouetteCues(pith, colours, np.clip(rings / clarity, 0, 1), clarity, smooth, distance)
    found = cues.search(np.ones(rings.shape, bool))

    # An angular shape with no rings at its rim may be a tray, with the disc on it.
    polygon = outline(pith, found.radii)
    if roundness(polygon) < 0.7:
        tray = ndimage.binary_erosion(polygon_mask(polygon, rings.shape), iterations=2)
        if tray.any() and abs(rings[_border_band(tray)].mean()) < 0.3 * clarity:
            on_tray = cues.search(tray)
            polygon = outline(pith, on_tray.radii)
            if (
                roundness(polygon) >= 0.7
                and polygon_mask(polygon, rings.shape)[_border_band(tray)].mean() < 0.2
            ):
                return on_tray
    return found


@dataclass(frozen=True, eq=False)
class _SilhouetteCues:
    """The thumbnail images from which a disc is separated from its background."""

    pith: complex
    colours: np.ndarray
    ring_score: np.ndarray  # 0 to 1: how clearly growth rings circle the pith at each pixel
    ring_clarity: float  # the strength of the rings near the pith
    smooth: np.ndarray  # true where there is far less detail than in wood
    distance: np.ndarray  # from the pith, as a share of the image's shorter side

    def search(self, search_area: np.ndarray) -> Silhouette:
        """Find a stem disc's outline, bark included, in the mask ``search_area``, whose border is mostly background.

        As in GrabCut, two steps alternate for up to three rounds: estimate the colour histograms of disc and
        background, and trace the closed outline that separates them best. On a cluttered background, growth rings are
        evidence too.
        """
        shape = search_area.shape
        rim = _border_band(search_area)
        # A smooth area that touches the border is surely background. Without one, the growth rings are used.
        plain = ndimage.binary_propagation(self.smooth & rim, mask=self.smooth)
        uncertainty = max(1 - plain[rim].mean() / 0.08, 0)
        clutter = uncertainty * _border_clutter(self.colours, rim)
        # The first weights of each pixel as an example of disc and of background.
        disc = search_area * (self.ring_score**2 + (1 - uncertainty) * ~plain) / (self.distance + 0.1) + 1e-9
        background = (
            plain + (uncertainty + 0.01) * (rim | ~search_area) * (1.001 - clutter * self.ring_score) ** 2
        )
        ring_evidence = clutter * min(3 * self.ring_clarity, 1.4) * (2 * self.ring_score - 0.8)

        rays = int(np.clip(1.2 * max(shape), 48, 120))
        radii = np.tile(np.geomspace(0.06 * min(shape), math.hypot(*shape), rays + 20), (rays, 1))
        values, in_image = sample_polar(_weight_hues(self.colours), self.pith, radii)
        edges = np.minimum(np.linalg.norm(np.gradient(values, axis=1), axis=-1) / 0.2, 1)
        palette = _choose_palette(self.colours)
        nearest = _nearest_in_palette(self.colours, palette)
        squared_distances = ((_weight_hues(palette)[:, None] - _weight_hues(palette)) ** 2).sum(-1)
        kernel = np.exp(-squared_distances / (2 * _COLOUR_BANDWIDTH**2))

        def colour_density(weights: np.ndarray) -> np.ndarray:
            """The smoothed histogram of the palette's colours, with a weight for each pixel."""
            histogram = np.bincount(nearest.ravel(), weights.ravel(), _PALETTE_SIZE)
            return kernel @ histogram / histogram.sum()

        for _ in range(3):
            evidence = np.tanh(
                np.log((colour_density(disc) + 0.002) / (colour_density(background) + 0.001)) / 2
            )
            polar_evidence = sample_polar(evidence[nearest] + ring_evidence, self.pith, radii)[0][..., 0]
            score = np.where(in_image, polar_evidence, -1).cumsum(1) + 2 * edges
            boundary = trace_boundary(radii, score, stiffness=0.25 + 0.75 * clutter, reach=10)
            within = polygon_mask(outline(self.pith, boundary), shape)
            if np.mean(within != (disc > 0.5)) < 0.01 and not clutter:
                break
            disc = within + 1e-9
            background = ~ndimage.binary_dilation(within) + 1e-9
        return Silhouette(smooth_circular(boundary, 2), palette, evidence)


def _border_band(search_area: np.ndarray) -> np.ndarray:
    """The outermost two pixels of a mask, as a mask."""
    return search_area & ~ndimage.binary_erosion(search_area, iterations=2)


def _border_clutter(colours: np.ndarray, rim: np.ndarray) -> float:
    """How cluttered the background is under the mask ``rim``: 0 for one material, rising to 1 for many.

    It is measured by the residuals of a quadratic surface fitted to the log brightness, which allows for uneven
    light.
    """
    y, x = np.nonzero(rim)
    design = np.column_stack([np.ones(len(x)), x, y, x * x, x * y, y * y])
    brightness = colours[rim][:, 0]
    residuals = np.abs(brightness - design @ np.linalg.lstsq(design, brightness)[0])
    return float(np.clip(np.quantile(residuals, 0.8) / 0.1 - 1, 0, 1))


def _weight_hues(colours: np.ndarray) -> np.ndarray:
    """Multiply the hue channels of (..., channels) colours by ``_HUE_WEIGHT``. Channel 0, brightness, is unchanged.

    Uneven light changes the brightness too, so a change of hue is the better evidence of another material.
    """
    return colours * np.array([1, *[_HUE_WEIGHT] * (colours.shape[-1] - 1)], np.float32)


def _nearest_in_palette(colours: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """For each of (..., channels) colours, the index of the nearest palette colour, with hues weighted more."""
    return (colours @ _weight_hues(_weight_hues(palette)).T - (_weight_hues(palette) ** 2).sum(1) / 2).argmax(
        -1
    )


def _choose_palette(colours: np.ndarray) -> np.ndarray:
    """Choose (palette size, channels) pixels that span an image's colours, by k-means++ seeding with a fixed seed."""
    pixels = colours.reshape(-1, colours.shape[2])
    pixels = pixels[:: 1 + len(pixels) // 1500]
    weighted = _weight_hues(pixels)
    squared_distance = np.full(len(pixels), np.inf)  # to the nearest chosen pixel
    chosen = [len(pixels) // 2]
    for draw in np.random.default_rng(0).uniform(0, 0.999, _PALETTE_SIZE - 1):
        squared_distance = np.minimum(squared_distance, ((weighted - weighted[chosen[-1]]) ** 2).sum(1))
        chosen.append(int(np.searchsorted(squared_distance.cumsum(), draw * squared_distance.sum())))
    return pixels[chosen]
