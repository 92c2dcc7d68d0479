"""Which pixels of a tray belong to an object, of any material, and not to the tray or to a shadow.

A shadow is the tray's own spectrum made darker. So an object has another colour than the tray, or is brighter
than it, or is darker than the shadows. How dark the shadows are is measured in each scan, beside its objects.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from hsinet.imaging.foreground import (
    against_rim,
    connected_pieces,
    fit_light,
    is_cut_out,
    measured_area,
    rim_of,
    two_class_threshold,
)

LEAST_PIXELS = 6  # of an object
DEBRIS = 0.12  # of the typical object's area
_NOISE = 3  # times the tray's own scatter, that a pixel must differ from it
_LEAST_DIFFERENCE = 0.04  # of the tray's level
_SHADOW_TINT = 0.15  # the most colour that a shadow has, over its darkening
_PALER = 0.75  # the most that a shadow darkens the tray, over what its grey object does
_FAINTEST = 0.2  # of the threshold that the clear objects pass
_EDGE = 0.45  # of the contrast close by: a pixel with less is mostly tray
_ALIKE = 0.05  # the quartiles of cups' areas differ by less than this share
_SAMPLED_PIXELS = 50_000
_MEASURED_SIDE = 12  # pixels across an object, at least, in the thinned image on which shadows are measured
_LARGEST = 3  # times the typical area: a larger dark or faint patch is a part of the tray
_LONG = 1.2  # times the usual object's length: a thin thing so long is a line on the tray


@dataclass
class ObjectMask:
    """(lines, samples) masks of what lies on a tray."""

    objects: np.ndarray
    unclear: np.ndarray  # shadows and faint patches that are wide enough to be an object that was missed
    tray: np.ndarray  # where objects were sought
    may_be_cups: bool = False  # whether the objects are all of one size, and hold smaller ones


def find_objects(image: np.ndarray, cups: bool | None = None) -> ObjectMask:
    """The objects in a (lines, samples, bins) image, whose rim shows the tray or what the tray stands on.

    With ``cups``, what stands out from the tray is cups, and the objects are sought in those. If that is not
    known, the result says whether it looks so.
    """
    area = measured_area(image)
    if is_cut_out(area):  # the background is transparent, or saturated
        return ObjectMask(area, np.zeros_like(area), np.ones_like(area))
    found = _objects_within(image, area)

    # One piece that holds a good part of the scan may be the tray itself, on a belt or a bench.
    pieces, areas = connected_pieces(found.objects)
    if areas.max() > 0.5 * areas.sum():
        tray = _erode(_fill_holes(pieces == areas.argmax()), 3)
        if tray.mean() > 0.25:
            on_tray = _objects_within(image, tray)
            if _count(on_tray.objects) > _count(found.objects) + 1 and _is_rectangle(tray):
                found = on_tray
                pieces, areas = connected_pieces(found.objects)

    areas = areas[1:]
    alike = len(areas) >= 4 and np.ptp(np.quantile(areas, [0.25, 0.75])) < _ALIKE * np.median(areas)
    if not len(areas) or not (alike if cups is None else cups):
        return found
    within = _objects_within(image, _erode(_fill_holes(found.objects), 2))
    if cups:
        return replace(within, tray=found.tray)
    filled = np.bincount(pieces[within.objects], minlength=len(areas) + 1)[1:] > 0.05 * areas
    return replace(found, may_be_cups=bool(filled.mean() > 0.2))


def typical_area(areas: np.ndarray) -> float:
    """The area of the usual object, among pieces that may include many specks and some clumps."""
    areas = np.sort(areas[areas >= LEAST_PIXELS])
    if not len(areas):
        return 0.0
    # Weighting by width, not by count or by area, lets neither the specks nor one large piece decide.
    widths = np.sqrt(areas).cumsum()
    middle = areas[np.searchsorted(widths, widths[-1] / 2)]
    return float(np.quantile(areas[areas >= DEBRIS * middle], 0.5, method="lower"))


def _objects_within(image: np.ndarray, tray: np.ndarray) -> ObjectMask:
    nothing = ObjectMask(np.zeros_like(tray), np.zeros_like(tray), tray)
    rim = rim_of(tray)
    image, background = against_rim(image, rim)
    level = float(np.linalg.norm(background))
    direction = background / level if level else np.zeros_like(background)
    brightness = image @ direction
    known = tray & np.isfinite(brightness)
    if not (rim & known).any():
        return nothing
    colour = np.sqrt(np.maximum(np.einsum("lsb,lsb->ls", image, image) - brightness**2, 0))
    colour[~known] = 0
    brighter = np.where(known, brightness - level, 0)
    distance = _length(colour, brighter)
    for _ in range(3):  # under very uneven light, objects pass for tray in the first fit
        plain = known & (distance <= np.quantile(distance[rim & known], 0.8))
        light = fit_light(brighter, plain, 0.01 * level) * known
        brighter -= light
        distance = _length(colour, brighter)
        if np.ptp(light) < 0.25 * max(level, float(distance.max()) / 2):
            break
    noise = max(_NOISE * float(np.median(distance[rim & known])), _LEAST_DIFFERENCE * level, 1e-30)

    pieces = _Pieces.of(distance > noise)
    if not pieces.is_solid.any():
        return nothing
    step = max(1, int(np.sqrt(typical_area(pieces.areas)) / _MEASURED_SIDE))
    thinned = np.s_[::step, ::step]
    pieces = pieces.thinned(step)
    shadow, deepest, tint = _measure_shadows(colour[thinned], brighter[thinned], pieces, noise)
    # Darkness beyond that of the shadows counts half, since it is the weakest sign of an object.
    shading = brighter.clip(-shadow, 0)
    contrast = _length((colour + tint * shading).clip(0), np.maximum(brighter, (shading - brighter) / 2))
    threshold = max(pieces.threshold(contrast[thinned]), noise)
    clear = contrast > threshold
    size = typical_area(connected_pieces(clear)[1])
    if not size:
        return nothing
    reach = max(1, round(0.1 * np.sqrt(size)))  # about a fifth of an object's radius

    # Whatever surrounds the clear objects, such as the floor of a well, is not a faint object.
    beside = _dilate(clear, reach + 1)
    around = _dilate(beside, reach) & ~beside & known
    around = around if around.any() else rim
    visible = contrast > max(noise, 2 * np.quantile(contrast[around], 0.75))
    candidates = clear | _open(visible & (contrast > _FAINTEST * threshold), reach)
    # A glint must not raise the contrast that is asked of the pixels round it.
    solid = _least_of_four(contrast) if reach > 1 else contrast.clip(max=2.5 * threshold)
    objects = candidates & (contrast >= _EDGE * _dilate(solid, reach + 1))
    objects |= _erode(candidates, reach + 1)  # a crease or a dark spot is no edge
    if not known.all():  # dead columns and saturated glints
        objects |= ~known & _erode(_dilate(objects, 1), 1)
    objects |= _small_holes(objects, DEBRIS * size) & (candidates | ~known)

    if deepest > shadow + noise:  # then the deeper shadows stand out too, but only by being dark
        patches, areas = connected_pieces(objects)
        unlike = objects & (
            (colour > noise + tint * deepest) | (brighter > 0) | (-brighter > deepest + noise)
        )
        objects &= (np.bincount(patches[unlike], minlength=len(areas)) > 0.2 * areas)[patches]

    # A shadow lies beside its object. A dark patch that lies alone is a grey object.
    dark = -brighter > max(noise, 0.5 * shadow, 1.5 * np.median(-brighter[around]))
    shadows = _open(dark & ~objects, reach + 1)
    if shadows.any():
        patches, areas = connected_pieces(dark | objects)
        alone = np.bincount(patches[objects], minlength=len(areas)) < DEBRIS * size
        alone[patches[rim]] = False  # a dark corner of the scan
        objects |= shadows & (alone & (areas < _LARGEST * size))[patches]
    unclear = shadows & ~objects
    if (faint := _open(visible & ~beside & ~objects, reach)).any():
        patches, areas = connected_pieces(visible & ~beside)
        unclear |= faint & (areas < _LARGEST * size)[patches]
    return ObjectMask(_without_debris(objects, rim, reach), unclear, tray)


@dataclass
class _Pieces:
    """The connected pieces of whatever differs from the tray: each is an object with its shadow, or several."""

    labels: np.ndarray  # (lines, samples)
    areas: np.ndarray  # by label
    is_solid: np.ndarray  # by label: whether it is more than a speck

    @classmethod
    def of(cls, changed: np.ndarray) -> "_Pieces":
        labels, areas = connected_pieces(changed)
        return cls(labels, areas, areas >= max(DEBRIS * typical_area(areas), LEAST_PIXELS))

    def thinned(self, step: int) -> "_Pieces":
        """The same pieces, at every ``step``-th line and sample."""
        return _Pieces(self.labels[::step, ::step].copy(), self.areas / step**2, self.is_solid)

    def greatest(self, values: np.ndarray) -> np.ndarray:
        """The greatest of (lines, samples) values in each piece, and at least 0."""
        greatest = np.zeros(len(self.areas), values.dtype)
        changed = self.labels > 0
        np.maximum.at(greatest, self.labels[changed], values[changed])
        return greatest

    def usual(self, values: np.ndarray) -> float:
        """The value that the stronger pieces reach, whatever a few others hold, such as a white label."""
        return float(np.quantile(self.greatest(values)[self.is_solid], 0.8))

    def threshold(self, values: np.ndarray) -> float:
        """The value that parts the usual objects from the tray."""
        step = 1 + int(np.sqrt(values.size / _SAMPLED_PIXELS))
        return two_class_threshold(values[::step, ::step].ravel().clip(max=self.usual(values)))


def _measure_shadows(
    colour: np.ndarray, brighter: np.ndarray, pieces: _Pieces, noise: float
) -> tuple[float, float, float]:
    """How much the shadows darken the tray, as a rule and at most, and their colour for each unit of that.

    Args:
        colour: (lines, samples) how far each pixel is from every multiple of the tray's spectrum.
        brighter: (lines, samples) how much brighter than the tray it is.
        pieces: Where it differs from the tray by more than ``noise``.
        noise: The least difference that counts.
    """
    darker = -brighter
    if pieces.usual(darker) <= noise:
        return 0.0, 0.0, 0.0
    unlike = _length(colour, brighter.clip(0))
    coloured = unlike > max(noise, pieces.threshold(unlike))
    strongly = coloured & (unlike > _SHADOW_TINT * darker)
    has_colour = np.bincount(pieces.labels[strongly], minlength=len(pieces.areas)) > 0.15 * pieces.areas
    has_colour[0] = True
    darkest_part = darker >= _PALER * pieces.greatest(darker)[pieces.labels]
    beside_objects = ~_fill_holes(np.where(has_colour[pieces.labels], coloured, darkest_part))
    # Only a patch of 2 × 2 pixels counts, which the mixed pixels along an edge do not make.
    patches = _least_of_four(darker * beside_objects)
    depth = pieces.usual(patches)
    shaded = patches > max(depth / 2, noise)
    if not shaded.any():
        return depth, depth, 0.0
    # An object's own colourless parts can be the darkest patch, but they are not most of them.
    usual = min(depth, float(np.quantile(darker[shaded], 0.7)))
    return usual, depth, float(np.median(colour[shaded] / darker[shaded]))


def _without_debris(objects: np.ndarray, rim: np.ndarray, reach: int) -> np.ndarray:
    """Drop specks, lines, and what runs along a whole side, as the tray's edge or a white reference does."""
    pieces, areas = _without_lines(objects, reach)
    on_rim = np.bincount(pieces[rim], minlength=len(areas))
    areas[on_rim >= 0.8 * min(objects.shape)] = 0
    return (areas >= max(LEAST_PIXELS, DEBRIS * typical_area(areas)))[pieces]


def _without_lines(objects: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """The connected pieces, without what is longer and far thinner than the objects: a grid, a well's rim, a hair."""
    pieces, areas = connected_pieces(objects)
    cores = _open(objects, reach)
    thin_areas = np.bincount(pieces[objects & ~cores], minlength=len(areas))
    size = typical_area(areas)
    is_sizeable = areas >= max(LEAST_PIXELS, DEBRIS * size)
    is_thin = is_sizeable & (thin_areas > np.minimum(areas / 2, size))
    is_thick = is_sizeable & ~is_thin
    if not is_thin.any() or 3 * is_thick.sum() < is_thin.sum():  # the objects may be needles
        return pieces, areas
    lengths = np.array([0, *(max(pieces[box].shape) for box in ndimage.find_objects(pieces))])
    on_line = (is_thin & (lengths > _LONG * np.median(lengths[is_thick])))[pieces]
    # What is thick on a line is an object that touches it or, if it is small, a crossing.
    knots, knot_areas = connected_pieces(cores & on_line)
    return connected_pieces((objects & ~on_line) | (knot_areas > np.median(areas[is_thick]) / 2)[knots])


def _is_rectangle(mask: np.ndarray) -> bool:
    """Whether a mask fills a rectangle at some small angle, unlike a single leaf with spots on it."""
    rows, columns = np.nonzero(rim_of(mask))
    turned = np.outer(columns + 1j * rows, np.exp(1j * np.radians(np.arange(-20, 21))))
    return bool(mask.sum() > 0.96 * np.min(np.ptp(turned.real, axis=0) * np.ptp(turned.imag, axis=0)))


def _count(mask: np.ndarray) -> int:
    return int(ndimage.label(mask)[1])


def _small_holes(mask: np.ndarray, most: float) -> np.ndarray:
    gaps, areas = connected_pieces(~mask)
    return ((areas > 0) & (areas < most))[gaps]


def _fill_holes(mask: np.ndarray) -> np.ndarray:
    gaps = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return (gaps != gaps[0, 0])[1:-1, 1:-1]


def _dilate(image: np.ndarray, reach: int) -> np.ndarray:
    """The greatest value within ``reach`` pixels each way. Shifted copies are far quicker than SciPy's filters."""
    grown = image.copy()
    for view in (grown, grown.T):
        done = 0
        while done < reach:
            step = min(done + 1, reach - done)
            np.maximum(view[step:], view[:-step], out=view[step:])
            np.maximum(view[:-step], view[step:], out=view[:-step])
            done += step
    return grown


def _least_of_four(image: np.ndarray) -> np.ndarray:
    """The least value of each pixel and its three neighbours above and to the left."""
    least = image.copy()
    for view in (least, least.T):
        np.minimum(view[1:], view[:-1], out=view[1:])
    return least


def _erode(mask: np.ndarray, reach: int) -> np.ndarray:
    return ~_dilate(~mask, reach)


def _open(mask: np.ndarray, reach: int) -> np.ndarray:
    """The mask without its parts that are narrower than 2 × ``reach`` + 1 pixels."""
    return _dilate(_erode(mask, reach), reach)


def _length(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.sqrt(first * first + second * second)
