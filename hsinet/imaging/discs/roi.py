"""``roi=disc``: one row for a stem disc, with a heartwood and a sapwood spectrum."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from hsinet.errors import InputError, check_integer, check_number
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.discs.colour import find_defects, log_brightness, wood_colours
from hsinet.imaging.discs.geometry import (
    cut_rays,
    downsample,
    outline,
    outline_to_radii,
    polygon_mask,
    roundness,
    sample_polar,
    upsample_mask,
    upsample_point,
)
from hsinet.imaging.discs.heartwood import CLEAR_CONTRAST, find_heartwood, judge_heartwood
from hsinet.imaging.discs.outer import find_outer_edge, ray_count
from hsinet.imaging.discs.pith import find_pith, grain_directions, ring_strength
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

# The defaults of configs/roi/disc.yaml, which explains them.
MIN_CONTRAST = 2.0
DEFECT_LIMIT = 4.0
_MIN_RING_STRENGTH = 0.03  # a local mean of ring strength that noise does not reach
_ONE_SIDED = 0.55  # length of the mean unit vector from the pith: 0 for a whole disc, and 0.64 for a half
_MIN_SIDE = 24  # pixels; a smaller image cannot show rings
_MAX_SIDE = 1100  # pixels; a larger scan is searched at reduced size, but its spectra still use every pixel
_BINS = 16  # bands that are used to find the boundaries
_MAX_BINNED_PIXELS = 500_000  # a larger scan is searched on single bands and not on bins, to save memory
_TISSUES = {"heartwood": 1, "sapwood": 2}


@dataclass(frozen=True, eq=False)
class Disc:
    """The pith and outlines found in a stem disc.

    Points are (x, y) = (column, row), and outlines are closed (points, 2) arrays.
    """

    pith: np.ndarray
    outer: np.ndarray
    heartwood: np.ndarray | None  # None where none is visible
    candidate: np.ndarray  # the most likely heartwood boundary, even if it was not accepted
    defects: np.ndarray  # (lines, samples)
    contrast: float  # of the candidate
    cut_off: float  # the share of the outer edge that lies on the image's border
    plausible: bool  # false if the image shows neither rings nor a closed edge
    unsure: bool  # whether it is unclear which wood is heartwood
    confidence: float  # 0 to 1, for ordering a review; not a probability


def find_disc(
    image: np.ndarray,
    pith: np.ndarray | None = None,
    outer: np.ndarray | None = None,
    heartwood: np.ndarray | None = None,
    min_contrast: float = MIN_CONTRAST,
    defect_limit: float | None = DEFECT_LIMIT,
) -> Disc:
    """Find the pith, the outer edge, the heartwood and the defects in an image of a stem disc.

    A pith or outline that is given is kept, and the rest is found from it.

    Args:
        image: (lines, samples, bands) on any scale, with NaN where unusable. 16 bands are enough.
        pith: (x, y) in pixels.
        outer: The (points, 2) outline of the wood.
        heartwood: The (points, 2) outline of the heartwood. An empty outline means that there is no heartwood.
        min_contrast: The change of colour that the heartwood's boundary needs, in standard deviations of the wood's
            other changes.
        defect_limit: How many standard deviations from sound wood make a pixel a defect. None finds no defects.
    """
    image, no_data = _fill_missing(np.asarray(image, np.float32))
    directions = grain_directions(log_brightness(image))
    centre, colours, outer = _find_pith_and_edge(image, directions, pith, outer)
    rings = ring_strength(directions, centre)
    mean_radius = np.linalg.norm(outer - outer.mean(0), axis=1).mean()
    edge = outline_to_radii(outer, centre, ray_count(mean_radius))
    cut = cut_rays(outer, centre, len(edge))
    boundary = find_heartwood(colours, rings, centre, edge, cut)
    candidate = outline(centre, np.minimum(boundary.radii, edge))
    darkening = _core_darkening(colours, centre, edge)
    verdict = judge_heartwood(boundary, edge, cut, darkening, image.shape[2] <= 3, min_contrast)
    if heartwood is None and (verdict == "heartwood" or boundary.contrast >= min_contrast):
        heartwood = candidate
    if heartwood is not None and not len(heartwood):
        heartwood = None

    wood = polygon_mask(outer, image.shape)
    heart = np.zeros_like(wood) if heartwood is None else polygon_mask(heartwood, image.shape) & wood
    defects = np.zeros_like(wood)
    if defect_limit is not None and wood.any():
        defects = find_defects(colours, rings, centre, wood, heart, defect_limit) & ~no_data

    visible_edge, cut_off = _edge_visibility(colours, centre, edge)
    if verdict == "unsure":
        certainty = 0.0
    elif verdict == "heartwood":
        certainty = boundary.support * min(boundary.contrast / CLEAR_CONTRAST, 1)
    else:
        certainty = np.clip(1 - boundary.contrast / max(min_contrast, 1e-9), 0.05, 0.5)
    sound_share = 1 - defects.sum() / max(wood.sum(), 1)
    return Disc(
        pith=np.array([centre.real, centre.imag]),
        outer=outer,
        heartwood=heartwood,
        candidate=candidate,
        defects=defects,
        contrast=boundary.contrast,
        cut_off=cut_off,
        plausible=_shows_grain(directions, rings, wood) or visible_edge > 0.6,
        unsure=verdict == "unsure",
        confidence=float(certainty * visible_edge * (1 + roundness(outer)) / 2 * sound_share),
    )


def _find_pith_and_edge(
    image: np.ndarray, directions: np.ndarray, pith: np.ndarray | None, outer: np.ndarray | None
) -> tuple[complex, np.ndarray, np.ndarray]:
    """Find a disc's pith and its outer outline, unless they are given as ``pith`` and ``outer``.

    On a half disc or a wedge, the pith may lie outside the wood. The nearest pixel of wood then replaces it.

    Returns:
        The pith as x + iy, the image's ``wood_colours``, and the (points, 2) outer outline.
    """
    centre = find_pith(directions) if pith is None else complex(*pith)
    rings = ring_strength(directions, centre)
    middle = _centre_of_partial_disc(rings, centre)
    origin = centre if middle is None else middle
    colours = wood_colours(image, origin)
    edge = outline(origin, find_outer_edge(colours, rings, origin)) if outer is None else outer
    radii = np.abs(edge @ [1, 1j] - centre)
    # Keep the pith if it was given, or if the disc is whole and the pith is not close to the edge.
    if pith is not None or (middle is None and radii.min() >= 0.1 * radii.max()):
        return centre, colours, edge
    wood = ndimage.binary_erosion(polygon_mask(edge, image.shape))
    if not _shows_grain(directions, rings, wood):  # without visible grain, use the outline's middle
        return _find_pith_and_edge(image, directions, (edge.min(0) + edge.max(0)) / 2, outer)
    rows, columns = np.nonzero(wood)
    nearest = np.abs(columns + 1j * rows - centre).argmin()  # rays must start within the wood
    return complex(columns[nearest], rows[nearest]), colours, edge


def _shows_grain(directions: np.ndarray, rings: np.ndarray, wood: np.ndarray) -> bool:
    """Whether the grain under the mask ``wood`` follows rings or rays about the pith more than noise would.

    ``directions`` is the complex direction across the grain at each pixel, from ``grain_directions``. ``rings`` is
    its agreement with circles round the pith: near 1 on growth rings, and near −1 on radial cracks.
    """
    clarity = np.abs(directions[wood]) + 1e-6
    # The first sum responds to rings, and the second to rings and rays alike. In noise, both grow as √pixels.
    evidence = max(rings[wood].sum(), (2 * rings[wood] ** 2 / clarity - clarity).sum())
    return bool(evidence > 3 * np.sqrt(max(wood.sum(), 1)))


def _centre_of_partial_disc(rings: np.ndarray, pith: complex) -> complex | None:
    """The centre of the area with growth rings, if it lies to one side of the pith, as in a half disc or a wedge.

    Returns None for a whole disc. ``rings`` is the image's ``ring_strength``, which is near 1 on growth rings.
    """
    factor = max(1, max(rings.shape) // 64)
    smoothed = ndimage.gaussian_filter(downsample(rings, factor), 1.5)
    rows, columns = np.nonzero(smoothed > max(0.4 * np.quantile(smoothed, 0.98), _MIN_RING_STRENGTH))
    offsets = factor * (columns + 1j * rows) + upsample_point(0, factor) - pith
    if len(offsets) < 20 or abs(np.exp(1j * np.angle(offsets)).mean()) < _ONE_SIDED:
        return None
    return pith + complex(offsets.mean())


def _core_darkening(colours: np.ndarray, pith: complex, edge: np.ndarray) -> float:
    """How much darker a stem disc's inner wood is than its outer wood, in log brightness.

    ``edge`` is the (angles,) radii of the wood's edge. Inner wood lies at 10–35% of the radius, and outer at 65–90%.
    """
    inner, outer = (
        np.median(sample_polar(colours[..., :1], pith, np.outer(edge, shares))[0])
        for shares in (np.linspace(0.1, 0.35, 8), np.linspace(0.65, 0.9, 8))
    )
    return float(outer - inner)


def _fill_missing(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill the NaN of a (lines, samples, bands) image: thin gaps from their neighbours, and wide ones with 0.

    Returns the filled image, and a (lines, samples) mask of the pixels that had no data in any band.
    """
    known = np.isfinite(image)
    if known.all():
        return image, np.zeros(image.shape[:2], bool)
    image = np.where(known, image, 0)
    total, share = (ndimage.uniform_filter(layer, (3, 3, 1), np.float32) for layer in (image, known))
    return np.where(known, image, total / np.maximum(share, 0.1)), ~known.any(axis=2)


def _edge_visibility(colours: np.ndarray, pith: complex, edge: np.ndarray) -> tuple[float, float]:
    """Measure how much of a stem disc's outer edge can be seen. ``edge`` is its (angles,) radii from ``pith``.

    Returns two shares of the edge, from 0 to 1: the share where the colour outside clearly differs from the wood
    inside, and the share that lies on the image's border.
    """
    offsets = np.linspace(1, 2 + 0.1 * edge.mean(), 6)
    inner, _ = sample_polar(colours, pith, edge[:, None] - offsets)
    outer, in_image = sample_polar(colours, pith, edge[:, None] + offsets)
    wood = inner.mean(1, keepdims=True)
    change = np.linalg.norm(outer - wood, axis=-1).mean(1)
    scatter = np.median(np.linalg.norm(inner - wood, axis=-1))
    in_view = in_image[:, 1]
    return float(np.mean((change > 0.03 + 1.5 * scatter) & in_view)), float(1 - in_view.mean())


@dataclass(frozen=True)
class DiscRoi:
    """The regions of interest of a stem disc: one row, with a heartwood and a sapwood spectrum.

    ``configs/roi/disc.yaml`` explains the settings.
    """

    min_contrast: float = MIN_CONTRAST
    defect_limit: float | None = DEFECT_LIMIT
    margin: int = 1

    def __post_init__(self) -> None:
        check_number("roi.min_contrast", self.min_contrast)
        check_integer("roi.margin", self.margin, 0, 100)
        if self.defect_limit is not None:
            check_number("roi.defect_limit", self.defect_limit, least=1)

    def __call__(self, scan: Scan, corrections: Corrections) -> Segmentation:
        """Label a disc's heartwood and sapwood, without defects, using any pith or outline that a reviewer moved.

        If it is unclear which wood is heartwood, the scan gives no spectra until a reviewer accepts it or draws the
        heartwood. Raises ``InputError`` if the scan shows no disc.
        """
        image, factor, origin = _search_image(scan)

        def to_image(points: Any) -> np.ndarray | None:
            """Convert (x, y) points from the scan's pixels to those of the reduced image. None stays None."""
            return None if points is None else (np.reshape(points, (-1, 2)) - origin) / factor

        def to_scan(points: np.ndarray | None) -> np.ndarray | None:
            """Convert (x, y) points from the reduced image's pixels to those of the scan. None stays None."""
            return None if points is None else points * factor + origin

        pith = to_image(corrections.pith)
        if pith is not None:
            pith = np.clip(pith[0], 0, [image.shape[1] - 1, image.shape[0] - 1])
        outer = to_image(corrections.outer)
        disc = find_disc(
            image, pith, outer, to_image(corrections.heartwood), self.min_contrast, self.defect_limit
        )
        if not disc.plausible and pith is None and outer is None:
            raise InputError(
                f"{scan.file} shows no stem disc: neither growth rings nor a closed edge were found. "
                "Leave the file out, or choose another region of interest, such as roi=foreground."
            )
        lines: dict[str, Any] = {
            name: to_scan(getattr(disc, name)) for name in ("pith", "outer", "heartwood", "candidate")
        }
        wood = polygon_mask(lines["outer"], scan.shape)
        heart = (
            np.zeros_like(wood)
            if disc.heartwood is None
            else polygon_mask(lines["heartwood"], scan.shape) & wood
        )
        defects = upsample_mask(disc.defects, factor, scan.shape) & wood & ~corrections.restored(scan.shape)
        labels = np.zeros(scan.shape, np.uint8)
        for label, tissue in zip(_TISSUES.values(), (heart, wood & ~heart), strict=True):
            interior = ndimage.binary_erosion(tissue, iterations=self.margin) if self.margin else tissue
            labels[interior & ~defects] = label

        heartwood_area = int(np.count_nonzero(heart))
        wood_area = int(np.count_nonzero(wood))
        facts: dict[str, Any] = {
            "has_heartwood": disc.heartwood is not None,
            "heartwood_share": heartwood_area / max(wood_area, 1),
            "heartwood_area": heartwood_area,
            "sapwood_area": wood_area - heartwood_area,
            "defect_area": int(np.count_nonzero(defects)),
            "pith_x": round(float(lines["pith"][0]), 2),
            "pith_y": round(float(lines["pith"][1]), 2),
        }
        drawn_by_reviewer = corrections.heartwood is not None and not corrections.heartwood_switched
        waits = disc.unsure and not drawn_by_reviewer and corrections.verdict != "accepted"
        if waits:
            # Leave the measurements empty until the scan is reviewed.
            facts = dict.fromkeys(facts)
        notes = []
        if disc.heartwood is None and corrections.heartwood is None and not disc.unsure:
            notes.append("No heartwood is visible, so all the wood counts as sapwood.")
        if disc.cut_off > 0.2:
            notes.append("Part of the disc lies outside the scan, so its areas cover only the part in view.")
        regions = [Region("", _TISSUES, facts)]
        return Segmentation(
            labels, regions, disc.confidence, notes, editable=lines, flagged=defects, waits=waits
        )


def _search_image(scan: Scan) -> tuple[np.ndarray, int, float]:
    """Reduce a scan to an image that is small enough to search for a disc: at most 16 bands and 1,100 pixels a side.

    Raises ``InputError`` if the image would be too small to show growth rings.

    Returns:
        The image, a factor and an origin. The image's pixel p lies at ``p · factor + origin`` in the scan.
    """
    factor = math.ceil(max(scan.shape) / _MAX_SIDE)
    # Averaging blocks keeps fine rings from aliasing, but only a photograph is cheap to read whole.
    block = min(factor, 3) if len(scan.wavelengths) <= 3 else 1
    step = math.ceil(factor / block)
    if min(scan.shape) < _MIN_SIDE * step * block:
        raise InputError(
            f"{scan.file} is {scan.shape[0]} × {scan.shape[1]} pixels, too small or too narrow for a disc. "
            f"roi=disc needs at least {_MIN_SIDE * step * block} pixels in both height and width for this scan."
        )
    if step == 1 and math.prod(scan.shape) <= _MAX_BINNED_PIXELS:
        image = scan.binned(_BINS)
    else:
        bands = np.unique(np.linspace(0, len(scan.wavelengths) - 1, _BINS).round().astype(int))
        image = scan.image(bands, step)
    return downsample(image, block), step * block, step * (block - 1) / 2
