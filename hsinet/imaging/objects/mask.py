"""Find which pixels of a tray's scan belong to objects, of any material, and not to the tray or to shadows.

A shadow has the tray's own spectrum, only darker. So an object differs from the tray in colour, or is brighter than
the tray, or is darker than the shadows. How dark the shadows are is measured in each scan, beside its objects.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hsinet.imaging.foreground import (
    area_with_data,
    border_pixels,
    connected_components,
    estimate_background,
    fit_illumination,
    is_cut_out,
    two_class_threshold,
)

MIN_OBJECT_PIXELS = 6  # anything smaller is noise
DEBRIS_SHARE = 0.12  # of the typical object's area; anything smaller is debris
_NOISE_FACTOR = 3  # a pixel differs from the tray beyond this many times the median deviation on the rim
_MIN_DIFFERENCE = 0.04  # of the tray's brightness; the floor of that limit, for scans with little noise
_MAX_SHADOW_TINT = 0.15  # a shadow's change of colour is at most this share of its darkening
_MAX_SHADOW_DEPTH = 0.75  # a shadow darkens the tray by at most this share of what its grey object does
_FAINTEST = 0.2  # of the threshold for clear objects; the least contrast of a faint object
_EDGE_CONTRAST = 0.45  # of the highest contrast nearby; an edge pixel with less is mostly tray
_CUP_AREA_SPREAD = 0.05  # interquartile range / median; manufactured cups vary less in area than seeds
_SAMPLED_PIXELS = 50_000  # enough to estimate a threshold
_MIN_SUBSAMPLED_WIDTH = 12  # pixels across an object in the subsampled image on which shadows are measured
_MAX_PATCH_AREA = 3  # times the typical area; a larger dark or faint patch is part of the tray
_MIN_LINE_LENGTH = 1.2  # times the median object's length; a longer thin shape is a line on the tray


@dataclass
class ObjectMask:
    """The result of finding the objects on a tray, as (lines, samples) masks."""

    objects: np.ndarray
    unclear: np.ndarray  # shadows and faint patches that are wide enough to be an object that was missed
    tray: np.ndarray  # the area that was searched
    may_be_cups: bool = False  # whether the objects are all of one size, and contain smaller ones


def find_objects(image: np.ndarray, cups: bool | None = None) -> ObjectMask:
    """Find the objects in a (lines, samples, bins) image whose border shows the tray, or the surface under it.

    Args:
        image: The scan, reduced to a few bins of bands.
        cups: True if the shapes that differ from the tray are cups, inside which the objects are then sought.
            If None, the result's ``may_be_cups`` says whether they look like cups.
    """
    area = area_with_data(image)
    if is_cut_out(area):  # the background is transparent, or saturated
        return ObjectMask(area, np.zeros_like(area), np.ones_like(area))
    found = _objects_within(image, area)

    # One component that covers much of the scan may be the tray itself, on a belt or a bench.
    components, areas = connected_components(found.objects)
    if areas.max() > 0.5 * areas.sum():
        tray = _erode(_fill_holes(components == areas.argmax()), 3)
        if tray.mean() > 0.25:
            on_tray = _objects_within(image, tray)
            if _count_components(on_tray.objects) > _count_components(found.objects) + 1 and _is_rectangle(
                tray
            ):
                found = on_tray
                components, areas = connected_components(found.objects)

    areas = areas[1:]
    # Four or more shapes of nearly equal area may be manufactured cups.
    same_size = len(areas) >= 4 and np.ptp(np.quantile(areas, [0.25, 0.75])) < _CUP_AREA_SPREAD * np.median(
        areas
    )
    search_inside = same_size if cups is None else cups
    if not len(areas) or not search_inside:
        return found
    in_cups = _objects_within(image, _erode(_fill_holes(found.objects), 2))
    if cups:
        return replace(in_cups, tray=found.tray)
    # The shapes may be cups if over 20% of them contain something that covers over 5% of their area.
    is_filled = np.bincount(components[in_cups.objects], minlength=len(areas) + 1)[1:] > 0.05 * areas
    return replace(found, may_be_cups=bool(is_filled.mean() > 0.2))


def typical_area(areas: np.ndarray) -> float:
    """A robust median of object areas in pixels, which ignores specks and a few large clumps. 0 if all are specks."""
    areas = np.sort(areas[areas >= MIN_OBJECT_PIXELS])
    if not len(areas):
        return 0.0
    # Weight each object by its width. Equal weights would favour specks, and weights by area one large clump.
    widths = np.sqrt(areas).cumsum()
    middle = areas[np.searchsorted(widths, widths[-1] / 2)]
    return float(np.quantile(areas[areas >= DEBRIS_SHARE * middle], 0.5, method="lower"))


class _TrayDifference(NamedTuple):
    """How each pixel's spectrum differs from the tray's. The arrays are (lines, samples), and 0 where not ``known``."""

    colour: np.ndarray  # the distance from the nearest multiple of the tray's spectrum
    brighter: np.ndarray  # how much brighter than the tray, after correcting uneven light; negative if darker
    distance: np.ndarray  # both differences together
    known: np.ndarray  # true for the pixels on the tray that have data
    noise: float  # a smaller difference is taken as noise


class _Shadows(NamedTuple):
    """How the shadows in a scan differ from the tray, in the units of ``_TrayDifference``."""

    typical_depth: float  # how much most shadows darken the tray
    max_depth: float  # how much the deepest ones do
    tint: float  # their change of colour per unit of darkening


def _objects_within(image: np.ndarray, tray: np.ndarray) -> ObjectMask:
    """Find the objects of a (lines, samples, bins) image inside the mask ``tray``, whose border is the background.

    An object differs from the tray in a way that a shadow cannot. Objects with clear contrast are found first, then
    faint ones, and then dark grey ones. Debris is removed. Doubtful patches are returned as ``unclear``.
    """
    nothing = ObjectMask(np.zeros_like(tray), np.zeros_like(tray), tray)
    rim = border_pixels(tray)
    difference = _compare_with_tray(image, tray, rim)
    if difference is None:
        return nothing
    colour, brighter, distance, known, noise = difference

    components = _Components.from_mask(distance > noise)
    if not components.is_solid.any():
        return nothing
    step = max(1, int(np.sqrt(typical_area(components.areas)) / _MIN_SUBSAMPLED_WIDTH))
    subsample = np.s_[::step, ::step]
    components = components.subsample(step)
    shadows = _measure_shadows(colour[subsample], brighter[subsample], components, noise)

    # The contrast is what shadows cannot explain. Extra darkness has half the weight, as the weakest sign of an object.
    shading = brighter.clip(-shadows.typical_depth, 0)
    contrast = _hypot(
        (colour + shadows.tint * shading).clip(0), np.maximum(brighter, (shading - brighter) / 2)
    )
    threshold = max(components.threshold(contrast[subsample]), noise)
    clear = contrast > threshold
    object_area = typical_area(connected_components(clear)[1])
    if not object_area:
        return nothing
    reach = max(1, round(0.1 * np.sqrt(object_area)))  # about a fifth of an object's radius

    # A faint object must have more contrast than what surrounds the clear ones, such as the floor of a well.
    near_clear = _dilate(clear, reach + 1)
    surroundings = _dilate(near_clear, reach) & ~near_clear & known
    if not surroundings.any():
        surroundings = rim
    visible = contrast > max(noise, 2 * np.quantile(contrast[surroundings], 0.75))
    candidates = clear | _open(visible & (contrast > _FAINTEST * threshold), reach)

    # Trim the mixed pixels along the edges. A glint must not raise the contrast that its neighbours need.
    without_glints = _minimum_2x2(contrast) if reach > 1 else contrast.clip(max=2.5 * threshold)
    objects = candidates & (contrast >= _EDGE_CONTRAST * _dilate(without_glints, reach + 1))
    objects |= _erode(candidates, reach + 1)  # a crease or a dark spot inside an object is not an edge
    if not known.all():  # close the gaps that dead columns and saturated glints leave
        objects |= ~known & _erode(_dilate(objects, 1), 1)
    objects |= _small_holes(objects, DEBRIS_SHARE * object_area) & (candidates | ~known)
    if shadows.max_depth > shadows.typical_depth + noise:
        objects = _remove_deep_shadows(objects, difference, shadows)

    dark = -brighter > max(noise, 0.5 * shadows.typical_depth, 1.5 * np.median(-brighter[surroundings]))
    dark_patches = _open(dark & ~objects, reach + 1)
    if dark_patches.any():
        objects |= dark_patches & _grey_objects(dark, objects, rim, object_area)

    unclear = dark_patches & ~objects
    faint = _open(visible & ~near_clear & ~objects, reach)
    if faint.any():
        patches, areas = connected_components(visible & ~near_clear)
        unclear |= faint & (areas < _MAX_PATCH_AREA * object_area)[patches]
    return ObjectMask(_remove_debris(objects, rim, reach), unclear, tray)


def _compare_with_tray(image: np.ndarray, tray: np.ndarray, rim: np.ndarray) -> _TrayDifference | None:
    """Split each pixel's difference from the tray's spectrum into colour and brightness.

    ``image`` is (lines, samples, bins). The tray's spectrum is the median under the mask ``rim`` (the tray's
    border), and only pixels under the mask ``tray`` are compared. Returns None if the rim has no data.
    """
    image, background = estimate_background(image, rim)
    level = float(np.linalg.norm(background))
    direction = background / level if level else np.zeros_like(background)
    brightness = image @ direction
    known = tray & np.isfinite(brightness)
    known_rim = rim & known
    if not known_rim.any():
        return None
    colour = np.sqrt(np.maximum(np.einsum("lsb,lsb->ls", image, image) - brightness**2, 0))
    colour[~known] = 0
    brighter = np.where(known, brightness - level, 0)
    distance = _hypot(colour, brighter)
    for _ in range(3):  # under very uneven light, the first fit mistakes some objects for tray
        bare_tray = known & (distance <= np.quantile(distance[known_rim], 0.8))
        light = fit_illumination(brighter, bare_tray, 0.01 * level) * known
        brighter -= light
        distance = _hypot(colour, brighter)
        if np.ptp(light) < 0.25 * max(level, float(distance.max()) / 2):
            break
    noise = max(_NOISE_FACTOR * float(np.median(distance[known_rim])), _MIN_DIFFERENCE * level, 1e-30)
    return _TrayDifference(colour, brighter, distance, known, noise)


def _remove_deep_shadows(objects: np.ndarray, difference: _TrayDifference, shadows: _Shadows) -> np.ndarray:
    """Remove from the mask ``objects`` each component of which at least 80% could be a deep shadow."""
    noise = difference.noise
    not_shadow = (
        (difference.colour > noise + shadows.tint * shadows.max_depth)
        | (difference.brighter > 0)
        | (-difference.brighter > shadows.max_depth + noise)
    )
    patches, areas = connected_components(objects)
    is_object = np.bincount(patches[objects & not_shadow], minlength=len(areas)) > 0.2 * areas
    return objects & is_object[patches]


def _grey_objects(dark: np.ndarray, objects: np.ndarray, rim: np.ndarray, object_area: float) -> np.ndarray:
    """A mask of the ``dark`` patches that are grey objects and not shadows, because they touch no other object.

    A patch that touches ``rim`` (the tray's border), or is far larger than the typical ``object_area``, is part of
    the tray.
    """
    patches, areas = connected_components(dark | objects)
    is_alone = np.bincount(patches[objects], minlength=len(areas)) < DEBRIS_SHARE * object_area
    is_alone[patches[rim]] = False
    return (is_alone & (areas < _MAX_PATCH_AREA * object_area))[patches]


@dataclass
class _Components:
    """The connected components of the pixels that differ from the tray. Each is one or more objects with shadows."""

    labels: np.ndarray  # (lines, samples)
    areas: np.ndarray  # by label
    is_solid: np.ndarray  # by label: whether it is more than a speck

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "_Components":
        """Label a mask's connected components, and mark those that are too large to be specks."""
        labels, areas = connected_components(mask)
        return cls(labels, areas, areas >= max(DEBRIS_SHARE * typical_area(areas), MIN_OBJECT_PIXELS))

    def subsample(self, step: int) -> "_Components":
        """These components at every ``step``-th line and sample, with their areas scaled to match."""
        return _Components(self.labels[::step, ::step].copy(), self.areas / step**2, self.is_solid)

    def maxima(self, values: np.ndarray) -> np.ndarray:
        """The maximum of a (lines, samples) image within each component, by label, and at least 0."""
        maxima = np.zeros(len(self.areas), values.dtype)
        labelled = self.labels > 0
        np.maximum.at(maxima, self.labels[labelled], values[labelled])
        return maxima

    def typical_maximum(self, values: np.ndarray) -> float:
        """The 80th percentile of the components' maxima of an image, which ignores outliers such as a white label."""
        return float(np.quantile(self.maxima(values)[self.is_solid], 0.8))

    def threshold(self, values: np.ndarray) -> float:
        """The threshold on a (lines, samples) image of contrast that separates typical objects from the tray."""
        step = 1 + int(np.sqrt(values.size / _SAMPLED_PIXELS))
        return two_class_threshold(values[::step, ::step].ravel().clip(max=self.typical_maximum(values)))


def _measure_shadows(
    colour: np.ndarray, brighter: np.ndarray, components: _Components, noise: float
) -> _Shadows:
    """Measure how dark and how tinted the shadows are, on the dark pixels beside the objects.

    Args:
        colour: (lines, samples) each pixel's distance from the nearest multiple of the tray's spectrum.
        brighter: (lines, samples) how much brighter than the tray each pixel is.
        components: Where the image differs from the tray by more than ``noise``.
        noise: The noise level. A smaller difference is ignored.
    """
    darker = -brighter
    if components.typical_maximum(darker) <= noise:
        return _Shadows(0.0, 0.0, 0.0)
    # An object is the coloured or bright part of its component. In a grey component, it is the darkest part.
    unlike_shadow = _hypot(colour, brighter.clip(0))
    coloured = unlike_shadow > max(noise, components.threshold(unlike_shadow))
    strongly_coloured = coloured & (unlike_shadow > _MAX_SHADOW_TINT * darker)
    coloured_areas = np.bincount(components.labels[strongly_coloured], minlength=len(components.areas))
    # A component is coloured if over 15% of it is strongly coloured. Label 0, the tray, is treated as coloured.
    has_colour = coloured_areas > 0.15 * components.areas
    has_colour[0] = True
    darkest_part = darker >= _MAX_SHADOW_DEPTH * components.maxima(darker)[components.labels]
    beside_objects = ~_fill_holes(np.where(has_colour[components.labels], coloured, darkest_part))

    # Only patches of at least 2 × 2 pixels are used, which leaves out the mixed pixels along an edge.
    patches = _minimum_2x2(darker * beside_objects)
    max_depth = components.typical_maximum(patches)
    shaded = patches > max(max_depth / 2, noise)
    if not shaded.any():
        return _Shadows(max_depth, max_depth, 0.0)
    # The darkest patch may be a grey part of an object, but most shaded pixels are true shadow.
    typical_depth = min(max_depth, float(np.quantile(darker[shaded], 0.7)))
    return _Shadows(typical_depth, max_depth, float(np.median(colour[shaded] / darker[shaded])))


def _remove_debris(objects: np.ndarray, rim: np.ndarray, reach: int) -> np.ndarray:
    """Remove specks, thin lines and long strips at the tray's border from the mask ``objects``.

    ``rim`` is the mask of that border. A strip along a whole side of it is the tray's edge or a white reference. A line
    is at most 2 × ``reach`` pixels wide.
    """
    components, areas = _remove_lines(objects, reach)
    on_rim = np.bincount(components[rim], minlength=len(areas))
    areas[on_rim >= 0.8 * min(objects.shape)] = 0
    return (areas >= max(MIN_OBJECT_PIXELS, DEBRIS_SHARE * typical_area(areas)))[components]


def _remove_lines(objects: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """Remove lines from the mask ``objects``, such as a printed grid, the rim of a well or a hair.

    A line is longer than the objects, and at most 2 × ``reach`` pixels wide. Returns the label image and the areas
    of the remaining components.
    """
    components, areas = connected_components(objects)
    thick_parts = _open(objects, reach)
    thin_areas = np.bincount(components[objects & ~thick_parts], minlength=len(areas))
    object_area = typical_area(areas)
    is_sizeable = areas >= max(MIN_OBJECT_PIXELS, DEBRIS_SHARE * object_area)
    is_thin = is_sizeable & (thin_areas > np.minimum(areas / 2, object_area))
    is_thick = is_sizeable & ~is_thin
    if not is_thin.any() or 3 * is_thick.sum() < is_thin.sum():  # the objects may be needles
        return components, areas
    lengths = np.array([0, *(max(components[box].shape) for box in ndimage.find_objects(components))])
    on_line = (is_thin & (lengths > _MIN_LINE_LENGTH * np.median(lengths[is_thick])))[components]
    # A large blob on a line is an object that touches it, and is kept. A small one is a crossing of lines.
    blobs, blob_areas = connected_components(thick_parts & on_line)
    return connected_components((objects & ~on_line) | (blob_areas > np.median(areas[is_thick]) / 2)[blobs])


def _is_rectangle(mask: np.ndarray) -> bool:
    """Whether a mask is a filled rectangle, rotated by at most 20°. A tray is one, and a leaf with spots is not."""
    rows, columns = np.nonzero(border_pixels(mask))
    rotated = np.outer(columns + 1j * rows, np.exp(1j * np.radians(np.arange(-20, 21))))
    # The mask must fill over 96% of its smallest rotated bounding box.
    return bool(mask.sum() > 0.96 * np.min(np.ptp(rotated.real, axis=0) * np.ptp(rotated.imag, axis=0)))


def _count_components(mask: np.ndarray) -> int:
    return int(ndimage.label(mask)[1])


def _small_holes(mask: np.ndarray, max_area: float) -> np.ndarray:
    """The holes in a mask that have fewer than ``max_area`` pixels, as a mask."""
    gaps, areas = connected_components(~mask)
    return ((areas > 0) & (areas < max_area))[gaps]


def _fill_holes(mask: np.ndarray) -> np.ndarray:
    """A mask with its enclosed holes filled. It is faster than ``ndimage.binary_fill_holes``."""
    gaps = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return (gaps != gaps[0, 0])[1:-1, 1:-1]


def _dilate(image: np.ndarray, reach: int) -> np.ndarray:
    """Dilate a mask or grey image: each pixel becomes the maximum of the square within ``reach`` pixels of it.

    Taking maxima of shifted copies is much faster than SciPy's filters.
    """
    dilated = image.copy()
    for view in (dilated, dilated.T):
        done = 0
        while done < reach:
            step = min(done + 1, reach - done)
            np.maximum(view[step:], view[:-step], out=view[step:])
            np.maximum(view[:-step], view[step:], out=view[:-step])
            done += step
    return dilated


def _minimum_2x2(image: np.ndarray) -> np.ndarray:
    """Replace each pixel by the minimum of itself and its three neighbours above and to the left."""
    least = image.copy()
    for view in (least, least.T):
        np.minimum(view[1:], view[:-1], out=view[1:])
    return least


def _erode(mask: np.ndarray, reach: int) -> np.ndarray:
    """Erode a mask by a square: keep the pixels that have only true pixels within ``reach`` of them."""
    return ~_dilate(~mask, reach)


def _open(mask: np.ndarray, reach: int) -> np.ndarray:
    """Morphological opening: remove the parts of a mask that are narrower than 2 × ``reach`` + 1 pixels."""
    return _dilate(_erode(mask, reach), reach)


def _hypot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """``np.hypot``, but faster, since it has no guard against overflow."""
    return np.sqrt(first * first + second * second)
