"""``roi=disc``: one row for a stem disc, with a heartwood and a sapwood spectrum."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from hsinet.errors import InputError, number, whole
from hsinet.formats.stored.corrections import Corrections
from hsinet.imaging.discs.colour import find_defects, log_brightness, wood_colours
from hsinet.imaging.discs.geometry import (
    cut_rays,
    enlarged,
    grown,
    inside,
    outline,
    radii_of,
    roundness,
    shrink,
    unfold,
)
from hsinet.imaging.discs.heartwood import CLEAR_CONTRAST, find_heartwood, verdict
from hsinet.imaging.discs.outer import find_outer, ray_count
from hsinet.imaging.discs.pith import find_pith, grain, ring_strength
from hsinet.imaging.regions import Region, Segmentation
from hsinet.imaging.scan import Scan

MIN_CONTRAST = 2.0
DEFECT_LIMIT = 4.0
_RINGED = 0.03  # a mean ring strength that noise does not reach
_ONE_SIDED = 0.55  # the mean of unit vectors from the pith: 0 over a disc, and 0.64 over a half
_SMALLEST = 24  # pixels each way
_LARGEST = 1100  # a larger scan is searched at reduced size; its spectra still come from every pixel
_BINS = 16
_MOST_BINNED = 500_000  # pixels; a larger scan gives single bands, to spare memory
_TISSUES = {"heartwood": 1, "sapwood": 2}


@dataclass(frozen=True, eq=False)
class Disc:
    """The pith and outlines found in a stem disc.

    Points are (x, y) = (column, row), and outlines are closed (points, 2) arrays.
    """

    pith: np.ndarray
    outer: np.ndarray
    heartwood: np.ndarray | None  # None where none is visible
    candidate: np.ndarray  # the likeliest heartwood boundary, whether believed or not
    defects: np.ndarray  # (lines, samples)
    contrast: float  # of the candidate
    cut_off: float  # the share of the outer edge that lies on the frame
    plausible: bool  # false if the image shows neither rings nor a closed edge
    unsure: bool  # whether the finder cannot say which wood is heartwood
    confidence: float  # 0 to 1, for ordering a review; not a probability


def find_disc(
    image: np.ndarray,
    pith: np.ndarray | None = None,
    outer: np.ndarray | None = None,
    heartwood: np.ndarray | None = None,
    min_contrast: float = MIN_CONTRAST,
    defect_limit: float | None = DEFECT_LIMIT,
) -> Disc:
    """``image`` is (lines, samples, bands) on any scale, with NaN where unusable; 16 bands are plenty.

    A pith or outline that is given is kept, and what depends on it is found from it. A ``heartwood`` of no
    points says that there is none.
    """
    image, blind = _filled(np.asarray(image, np.float32))
    directions = grain(log_brightness(image))
    centre, colours, outer = _located(image, directions, pith, outer)
    rings = ring_strength(directions, centre)
    edge = radii_of(outer, centre, ray_count(np.linalg.norm(outer - outer.mean(0), axis=1).mean()))
    cut = cut_rays(outer, centre, len(edge))
    found = find_heartwood(colours, rings, centre, edge, cut)
    candidate = outline(centre, np.minimum(found.radii, edge))
    judged = verdict(found, edge, cut, _darkening(colours, centre, edge), image.shape[2] <= 3, min_contrast)
    unsure = judged == "unsure"
    if heartwood is None and (judged == "heartwood" or found.contrast >= min_contrast):
        heartwood = candidate
    if heartwood is not None and not len(heartwood):
        heartwood = None

    wood = inside(outer, image.shape)
    heart = np.zeros_like(wood) if heartwood is None else inside(heartwood, image.shape) & wood
    defects = np.zeros_like(wood)
    if defect_limit is not None and wood.any():
        defects = find_defects(colours, rings, centre, wood, heart, defect_limit) & ~blind

    pixels = max(wood.sum(), 1)
    seen, cut_off = _edge_seen(colours, centre, edge)
    if unsure:
        sure = 0.0
    elif judged == "heartwood":
        sure = found.support * min(found.contrast / CLEAR_CONTRAST, 1)
    else:
        sure = np.clip(1 - found.contrast / max(min_contrast, 1e-9), 0.05, 0.5)
    confidence = float(sure * seen * (1 + roundness(outer)) / 2 * (1 - defects.sum() / pixels))
    point = np.array([centre.real, centre.imag])
    plausible = _grained(directions, rings, wood) or seen > 0.6
    return Disc(
        point, outer, heartwood, candidate, defects, found.contrast, cut_off, plausible, unsure, confidence
    )


def _located(
    image: np.ndarray, directions: np.ndarray, pith: np.ndarray | None, outer: np.ndarray | None
) -> tuple[complex, np.ndarray, np.ndarray]:
    """The pith, the colours against the wood round it, and the outer outline."""
    centre = find_pith(directions) if pith is None else complex(*pith)
    rings = ring_strength(directions, centre)
    middle = _middle_of_a_piece(rings, centre)
    origin = centre if middle is None else middle
    colours = wood_colours(image, origin)
    edge = outline(origin, find_outer(colours, rings, origin)) if outer is None else outer
    radii = np.abs(edge @ [1, 1j] - centre)
    if pith is not None or (middle is None and radii.min() >= 0.1 * radii.max()):
        return centre, colours, edge
    wood = ndimage.binary_erosion(inside(edge, image.shape))
    if not _grained(directions, rings, wood):  # with no grain to see, the vote went to the edge
        return _located(image, directions, (edge.min(0) + edge.max(0)) / 2, outer)
    rows, columns = np.nonzero(wood)
    nearest = np.abs(columns + 1j * rows - centre).argmin()  # rays must start within the wood
    return complex(columns[nearest], rows[nearest]), colours, edge


def _grained(directions: np.ndarray, rings: np.ndarray, wood: np.ndarray) -> bool:
    """Whether rings circle the pith, or rings and rays together do, more than noise would have them."""
    clear = np.abs(directions[wood]) + 1e-6
    evidence = max(rings[wood].sum(), (2 * rings[wood] ** 2 / clear - clear).sum())
    return bool(evidence > 3 * np.sqrt(max(wood.sum(), 1)))


def _middle_of_a_piece(rings: np.ndarray, pith: complex) -> complex | None:
    """The middle of the ringed wood, if that lies to one side of the pith, as in a half disc or a wedge."""
    factor = max(1, max(rings.shape) // 64)
    ringed = ndimage.gaussian_filter(shrink(rings, factor), 1.5)
    rows, columns = np.nonzero(ringed > max(0.4 * np.quantile(ringed, 0.98), _RINGED))
    offsets = factor * (columns + 1j * rows) + enlarged(0, factor) - pith
    if len(offsets) < 20 or abs(np.exp(1j * np.angle(offsets)).mean()) < _ONE_SIDED:
        return None
    return pith + complex(offsets.mean())


def _darkening(colours: np.ndarray, pith: complex, edge: np.ndarray) -> float:
    """How much darker the inner wood is than the outer, in log brightness."""
    inner, outer = (
        np.median(unfold(colours[..., :1], pith, np.outer(edge, depths))[0])
        for depths in (np.linspace(0.1, 0.35, 8), np.linspace(0.65, 0.9, 8))
    )
    return float(outer - inner)


def _filled(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill thin gaps, such as a dead column, from beside them, and wide ones with black. Also, where."""
    known = np.isfinite(image)
    if known.all():
        return image, np.zeros(image.shape[:2], bool)
    image = np.where(known, image, 0)
    total, share = (ndimage.uniform_filter(layer, (3, 3, 1), np.float32) for layer in (image, known))
    return np.where(known, image, total / np.maximum(share, 0.1)), ~known.any(axis=2)


def _edge_seen(colours: np.ndarray, pith: complex, edge: np.ndarray) -> tuple[float, float]:
    """The shares of the outer edge across which the colour changes, and that lie on the frame."""
    steps = np.linspace(1, 2 + 0.1 * edge.mean(), 6)
    (within, _), (without, framed) = (
        unfold(colours, pith, edge[:, None] + offsets) for offsets in (-steps, steps)
    )
    change = np.linalg.norm(without - within.mean(1, keepdims=True), axis=-1).mean(1)
    scatter = np.median(np.linalg.norm(within - within.mean(1, keepdims=True), axis=-1))
    return float(np.mean((change > 0.03 + 1.5 * scatter) & framed[:, 1])), float(1 - framed[:, 1].mean())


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
        is_traced = corrections.heartwood is not None and not corrections.heartwood_switched
        waits = disc.unsure and not is_traced and corrections.verdict != "accepted"
        if waits:
            facts = dict.fromkeys(facts)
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
