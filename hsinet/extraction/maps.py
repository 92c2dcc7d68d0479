"""Pixel maps: a model's prediction, or a vegetation index, at every pixel under a scan's masks.

A model's map ends with the layer ``outside``. It is 1 where a pixel is unlike the training spectra: where
Hotelling's T² or the Q residual exceeds its limit, or the pixel is far too dark.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hsinet.errors import InputError, first_few
from hsinet.evaluation.domain import MAX_SCALE_RATIO
from hsinet.formats.bands import Bands
from hsinet.formats.cubes.envi import open_envi_writer
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.cubes.gdal import envi_georeference_fields, write_geotiff
from hsinet.imaging.indices import INDICES, check_scale, describe_bands, index_bands
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.scan import CACHED_VALUES, Scan, interpolate_missing_bands
from hsinet.inference.input_check import InputCheck, match_bands
from hsinet.parallel.machine import map_in_threads
from hsinet.progress import progress

if TYPE_CHECKING:  # the maps of indices need no torch
    from hsinet.inference.predictor import PixelModel, Predictor

_SAMPLE_LINES = 8  # lines from which pixels are sampled, to check the scan's unit and noise
_FINE_SAMPLE = 10_000  # pixels that are sampled to find some that are like the training spectra
_DENSE_SHARE = 0.15  # if a mask covers more than this share of some lines, it is faster to predict them whole
# Single pixels are noisier than mean spectra. So the limits on T² and Q rise by a multiple of a quantile of the noise.
_NOISE_QUANTILE = 0.75
_NOISE_ALLOWANCE = 4.0
# Q is a difference of two squared norms in float32. This share of the first allows for rounding.
_ROUNDING = 1e-5


def keep_single_tissue_parts(model: Predictor) -> tuple[Predictor, list[str]]:
    """Reduce a model to the targets that are predicted from one tissue's spectrum, since only those can be mapped.

    Also returns a note that names the other targets, in a list. Raises ``InputError`` if no target is left.
    """
    # Each part of the model predicts some of its targets.
    parts = [part for part in model.parts if len(part.input_check.bands.tissues) == 1]
    mapped = [target for part in parts for target in part.model.task.targets]
    others = [target for target in model.targets if target not in mapped]
    if not others:
        return model, []
    note = (
        f"No map of {first_few(others)}: a pixel has one spectrum, but the model needs the spectra of several tissues. "
        f"To map a target, train it on one tissue, as in '+data.tissues.{model.tissues[0]}=[TARGET]'."
    )
    if not parts:
        raise InputError(note)
    return replace(model, parts=parts, targets=mapped), [note]


@dataclass
class Layers:
    """The layers of one scan's map: their names, and a function that computes them for a slice of lines."""

    names: list[str]
    compute_lines: Callable[[slice], np.ndarray]  # gives (lines, samples, layers) float32, NaN off the mask
    notes: list[str]
    models: Sequence[PixelModel] = ()  # the models that give the layers; empty for vegetation indices


def index_layers(names: list[str], scan: Scan, segmentation: Segmentation) -> Layers:
    """The layers of a map of the vegetation indices ``names``, at every labelled pixel of a scan."""
    mask = segmentation.labels > 0
    _check_mask(scan, segmentation, not mask.any())
    bands = [index_bands(name, scan.wavelengths, scan.quantity, scan.file) for name in names]
    pixels = _sample_with_neighbours(scan, mask)[0]
    for name, used in zip(names, bands, strict=True):
        check_scale(name, pixels[:, used], scan.file)

    def compute_lines(lines: slice) -> np.ndarray:
        """The vegetation indices on these lines, as (lines, samples, indices), with NaN off the mask."""
        layers = [
            INDICES[name].compute(scan.read_bands(used, lines))
            for name, used in zip(names, bands, strict=True)
        ]
        values = np.stack(layers, axis=2)
        values[~mask[lines]] = np.nan
        return values

    return Layers(names, compute_lines, [describe_bands(names, scan.wavelengths)])


def model_layers(model: Predictor, scan: Scan, segmentation: Segmentation) -> Layers:
    """The layers of a map of a model's predictions for a scan, with ``outside`` last.

    Each tissue's model is applied to that tissue's pixels if the segmentation has it, and otherwise to all labelled
    pixels. ``outside`` is 1 where a pixel is unlike the training spectra.
    """
    maps = list(_tissue_maps(model, scan, segmentation))
    _check_mask(scan, segmentation, not any(pixel_map.mask.any() for pixel_map in maps))
    models = [pixel_map.model for pixel_map in maps]

    def compute_lines(lines: slice) -> np.ndarray:
        """All tissues' predictions on these lines, then one layer that is 1 where any model finds an outlier."""
        pieces = [pixel_map(lines) for pixel_map in maps]
        outside = np.fmax.reduce([piece[..., -1:] for piece in pieces])
        return np.concatenate([*(piece[..., :-1] for piece in pieces), outside], axis=2)

    names = [name for pixel_model in models for name in pixel_model.names]
    notes = [pixel_model.conversion.note for pixel_model in models if pixel_model.conversion]
    if trained_on_painted_pixels(model) and any(pixel_model.classes for pixel_model in models):
        notes.append("Pixels that are unlike every class in the training masks, such as soil, get no class.")
    return Layers([*names, "outside"], compute_lines, notes, models)


def _tissue_maps(model: Predictor, scan: Scan, segmentation: Segmentation) -> Iterator[PixelMap]:
    """Yield a ``PixelMap``, which predicts single pixels, for each tissue that the model uses.

    It covers that tissue's pixels of the scan, or all labelled pixels if the segmentation lacks the tissue.
    """
    for tissue in model.tissues or [""]:
        name = tissue.casefold()
        labels = [region.tissues[name] for region in segmentation.regions if name in region.tissues]
        mask = np.isin(segmentation.labels, labels) if labels else segmentation.labels > 0
        pixel_model, pairs = adapt_model_to_scan(model, scan, mask, tissue or None)
        learnt_from_pixels = model.scan_method and model.scan_method.pixels
        # Pixels are noisier than the mean spectra of training. The differences between neighbours measure that noise.
        neighbour_differences = None if learnt_from_pixels else np.subtract(*pixel_model.converted(pairs))
        yield PixelMap(scan, mask, pixel_model, neighbour_differences, trained_on_painted_pixels(model))


def _check_mask(scan: Scan, segmentation: Segmentation, is_empty: bool) -> None:
    """Raise ``InputError`` if a scan cannot be mapped, because its masks need review or are empty."""
    if segmentation.waits:
        raise InputError(
            f"The masks of {scan.file} are uncertain. Run 'hsinet extract SCAN --out spectra.csv', check the masks "
            "with 'hsinet review spectra.csv', and then give that table instead of the scan."
        )
    if is_empty:
        raise InputError(
            f"The mask of {scan.file} is empty, so there is nothing to map. To see the mask, run "
            "'hsinet extract SCAN --out spectra.csv'."
        )


def trained_on_painted_pixels(model: Predictor) -> bool:
    """Whether a model was trained on single pixels from the user's own label images (``roi=mask``).

    Such a model has never seen the pixels that were left unpainted, such as soil.
    """
    return bool(model.scan_method and model.scan_method.pixels and model.scan_method.roi == "mask")


def adapt_model_to_scan(
    model: Predictor, scan: Scan, mask: np.ndarray, tissue: str | None = None
) -> tuple[PixelModel, np.ndarray]:
    """Adapt a model to a scan's bands and unit, judged from a sample of the pixels under ``mask``.

    Returns:
        The model for pixels (of ``tissue``, if given), and (2, pairs, bands) spectra of neighbouring pixels, from
            which the noise can be estimated.
    """
    pixels, pairs = _sample_with_neighbours(scan, mask)
    if trained_on_painted_pixels(model):
        in_domain = _pixels_in_domain(model, scan, mask)
        if len(in_domain):
            pixels = in_domain  # the other pixels may be a dark tray, which would suggest a wrong unit
    return model.for_pixels(Bands.from_wavelengths(scan.wavelengths), pixels, tissue, scan.quantity), pairs


def _pixels_in_domain(model: Predictor, scan: Scan, mask: np.ndarray) -> np.ndarray:
    """Sample pixels under ``mask``, and return the (pixels, bands) spectra that are like the model's training data."""
    step = np.count_nonzero(mask) // _FINE_SAMPLE + 1
    pixels = scan.pixels(step * np.flatnonzero(mask.flat[::step]))
    pixels = pixels[interpolate_missing_bands(pixels, scan.wavelengths)]
    part = model.parts[0]
    # The distance from the training spectra is scaled so that its limit is 1.
    matched = part.matching(Bands.from_wavelengths(scan.wavelengths), "the cube").apply(pixels)
    return pixels[part.input_check.distance(matched) <= 1] if len(pixels) else pixels


def class_layers(model: PixelModel) -> dict[str, slice]:
    """For each classification target of a model, the slice of the map's layers that holds its class probabilities."""
    tasks = [part.model.task for part in model.parts]  # each is some numeric targets, or one with classes
    ends = np.cumsum([task.outputs for task in tasks])
    return {
        task.targets[0]: slice(end - task.outputs, end)
        for task, end in zip(tasks, ends, strict=True)
        if task.classes
    }


def _sample_with_neighbours(scan: Scan, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sample usable pixels under ``mask`` from a few lines of a scan.

    Returns:
        Their (pixels, bands) spectra, and (2, pairs, bands) pairs of spectra. A pair is a sampled pixel and its right
            neighbour, if that neighbour is also usable and under the mask.
    """
    lines = np.flatnonzero(mask.any(axis=1))
    places = [np.empty(0, int)]
    for line in lines[len(lines) // _SAMPLE_LINES // 2 :: len(lines) // _SAMPLE_LINES + 1]:
        samples = np.flatnonzero(mask[line])
        places.append(line * mask.shape[1] + samples[:: len(samples) // 32 + 1])
    where = np.concatenate(places)
    beside = np.minimum(where + 1, mask.size - 1)
    pixels = scan.pixels(where)
    neighbours = scan.pixels(beside)
    usable = interpolate_missing_bands(pixels, scan.wavelengths)
    paired = usable & interpolate_missing_bands(neighbours, scan.wavelengths) & mask.flat[beside]
    return pixels[usable], np.stack([pixels[paired], neighbours[paired]])


def write_map(file: Path, scan: Scan, layers: Layers) -> None:
    """Compute a map's layers, and write them to ``file`` as an ENVI cube with the scan's georeference.

    The map of a GeoTIFF is also written as a GeoTIFF, since an ENVI header cannot name every coordinate system.
    """
    names = layers.names
    header = scan.cube.header if scan.cube else None
    fields = envi_georeference_fields(header) if header else {}
    fields |= {"band names": names, "data ignore value": "nan"}

    spans = scan.line_slices()
    # A network uses all cores by itself. Linear models and indices are run on one thread per core.
    is_linear = all(model.linear for model in layers.models)
    with (
        open_envi_writer(file, (*scan.shape, len(names)), np.float32, fields) as append,
        map_in_threads(layers.compute_lines, spans)
        if is_linear
        else nullcontext(map(layers.compute_lines, spans)) as pieces,
        progress("Mapping", len(spans)) as advance,
    ):
        for piece in pieces:
            advance(1)
            append(piece)
    if header and header.place:
        values = open_cube(file.with_suffix(".img")).values()
        write_geotiff(file.with_suffix(".tif"), values, names, header.place)


class PixelMap:
    """Predicts the masked pixels of a scan. Call it with a slice of lines to get that part of the map.

    Args:
        scan: The cube.
        mask: (lines, samples) true for the pixels to predict.
        model: The model, adapted to the cube's bands.
        neighbour_differences: (pairs, bands) differences between neighbouring pixels in the model's unit. They show
            the noise, by which the limits on T² and Q are raised. None if the model was trained on pixels.
        hide_outliers: Give no class to a pixel that is unlike the training spectra, since it belongs to no painted
            class.
    """

    def __init__(
        self,
        scan: Scan,
        mask: np.ndarray,
        model: PixelModel,
        neighbour_differences: np.ndarray | None,
        hide_outliers: bool = False,
    ) -> None:
        """Prepare the outlier test for each part of the model, and find the columns without dead detector elements."""
        self._class_layers_to_hide = list(class_layers(model).values()) if hide_outliers else []
        self.scan = scan
        self.mask = mask
        self.model = model
        unit = float(model.converted(np.ones(1))[0]) if model.linear else 1.0
        self._projections = [
            _Projection(
                scan,
                part.input_check,
                neighbour_differences,
                model.linear[number] if model.linear else None,
                unit,
            )
            for number, part in enumerate(model.parts)
        ]
        zero_line = np.zeros((scan.shape[1], len(scan.wavelengths)), np.float32)
        self._complete_columns = np.isfinite(scan.apply_references(zero_line)).all(axis=1)

    def __call__(self, lines: slice) -> np.ndarray:
        """Predict these lines, as (lines, samples, layers + 1) float32 with the layer ``outside`` last.

        ``outside`` is 1 for a pixel that is unlike the training spectra. Pixels that are off the mask or unusable are
        NaN.
        """
        wanted = self.mask[lines]
        complete = wanted & self._complete_columns
        # A linear model predicts whole lines at once if the mask covers enough of them. The rest is done by pixel.
        if self.model.linear and complete.mean() > _DENSE_SHARE:
            values = self._predict_lines(self.scan.raw(lines))
            values[~complete] = np.nan
        else:
            values = np.full((*wanted.shape, len(self.model.names) + 1), np.nan, np.float32)
        remaining = wanted & ~np.isfinite(values[..., 0])
        if remaining.any():
            rows, samples = np.nonzero(remaining)
            values[remaining] = np.nan
            pixels = self.scan.calibrated(self.scan.raw(lines, rows, samples), samples)
            usable = interpolate_missing_bands(pixels, self.scan.wavelengths)
            if usable.any():
                values[rows[usable], samples[usable]] = self._predict_pixels(
                    pixels if usable.all() else pixels[usable]
                )
        for layers in self._class_layers_to_hide:
            values[values[..., -1] == 1, layers] = np.nan
        return values

    def _predict_lines(self, raw: np.ndarray) -> np.ndarray:
        """The fast path for a linear model: the map's layers for stored (lines, samples, bands) values.

        Pixels that are unusable, or that may be too dark, are NaN. The caller predicts those one by one.
        """
        usable = self.scan.usable(raw)
        with np.errstate(invalid="ignore", over="ignore"):
            outputs, outside, may_be_faint = zip(
                *(part.compute_lines(raw) for part in self._projections), strict=True
            )
        is_outside = np.any(outside, axis=0)
        values = np.concatenate([*outputs, is_outside[:, None]], axis=1).transpose(0, 2, 1)
        values[np.any(may_be_faint, axis=0) & ~is_outside] = np.nan
        if not isinstance(usable, bool):
            values[~usable.all(axis=2)] = np.nan
        return values

    def _predict_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Predict (pixels, bands) calibrated spectra that lack no band, and return (pixels, layers + 1) values.

        The last column is 1 for a pixel that is unlike the training spectra, and otherwise 0.
        """
        converted = self.model.converted(pixels)
        outputs, outside = zip(*(part.compute_pixels(converted) for part in self._projections), strict=True)
        layers = outputs if self.model.linear else [self.model(converted)]
        return np.column_stack([*layers, np.any(outside, axis=0)])


class _Projection:
    """Tests whether pixels are like a model's training spectra and, for a linear model, predicts them, in float32.

    One matrix product of the autoscaled pixels gives their principal component scores, their projection on the
    training mean, and the predictions.

    Args:
        scan: The cube.
        check: The model's bands and the domain of its training spectra.
        neighbour_differences: (pairs, bands) differences that show the pixels' noise, or None.
        linear: The model's weights (used bands, outputs) and intercepts, if it is linear.
        unit: The factor from the scan's unit to the model's, for :meth:`compute_lines`.
    """

    def __init__(
        self,
        scan: Scan,
        check: InputCheck,
        neighbour_differences: np.ndarray | None,
        linear: tuple[np.ndarray, np.ndarray] | None,
        unit: float,
    ) -> None:
        """Build the projection matrix and the limits on T² and Q. The limits are raised by the pixels' noise."""
        domain = check.domain
        self._scan = scan
        self._unit = unit
        self._matching = match_bands(
            Bands.from_wavelengths(scan.wavelengths), check.bands[check.used], "the cube"
        )
        self._mean = domain.mean.astype(np.float32)
        self._gain = (1 / domain.std).astype(np.float32)
        # Applied to the squared scores, the first row gives T², and the second their plain sum.
        score_weights = np.stack([1 / domain.variances, np.ones_like(domain.variances)])
        self._score_weights = score_weights.astype(np.float32)

        length = np.linalg.norm(domain.mean)
        self._min_norm = length / MAX_SCALE_RATIO  # a pixel with a smaller norm is too dark
        weights, intercepts = linear or (np.empty((len(domain.mean), 0)), np.empty(0))
        directions = np.vstack([domain.mean / (length or 1), weights.T])
        self._matrix = np.vstack([domain.axes.T, directions * domain.std]).astype(np.float32)
        self._offsets = (directions @ domain.mean + [0, *intercepts]).astype(np.float32)[:, None]

        self._limits = domain.limits
        if neighbour_differences is not None and len(neighbour_differences):
            # The difference of two pixels has √2 times the noise of one.
            noise = self._matching.apply(neighbour_differences) * self._gain / np.float32(np.sqrt(2))
            statistics = np.vstack(self._t2_and_q(*self._project(noise[None])))
            self._limits = self._limits + _NOISE_ALLOWANCE * np.quantile(statistics, _NOISE_QUANTILE, axis=1)

        # The references and the autoscaling together, as one subtraction and one product on the stored values.
        bands = self._matching.selection
        if bands is not None:
            gain = unit * (np.ones(len(domain.mean)) if scan.gain is None else scan.gain[:, bands])
            dark = 0 if scan.dark is None else scan.dark[:, bands]
            self._stored_mean = (dark + domain.mean / gain).astype(np.float32)
            self._stored_gain = (gain / domain.std).astype(np.float32)

    def compute_pixels(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Predict (pixels, bands) spectra that are in the model's unit, and find the outliers among them.

        Returns the (pixels, outputs) predictions, and a mask of the pixels that exceed the limit on T² or Q or are too
        dark. A model that is not linear has no outputs here.
        """
        x = self._matching.apply(pixels)
        outputs, outside, _ = self._outputs_and_flags(*self._project(self._autoscale(x)[None]))
        return outputs[0].T, outside[0] | (_squared_norms(x) < self._min_norm**2)

    def compute_lines(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Predict and test stored (lines, samples, bands) values, in pieces that fit the CPU's cache.

        Returns the (lines, outputs, samples) predictions, a mask of the pixels over the limit on T² or Q, and a mask
        of those that may be too dark.
        """
        step = max(1, CACHED_VALUES // raw[0].size)
        pieces = (self._autoscale_stored(raw[start : start + step]) for start in range(0, len(raw), step))
        products, squares = zip(*map(self._project, pieces), strict=True)
        return self._outputs_and_flags(np.concatenate(products), np.concatenate(squares))

    def _autoscale(self, x: np.ndarray) -> np.ndarray:
        """Centre and scale (..., bands) spectra by the training mean and standard deviation of each band."""
        z = x - self._mean
        z *= self._gain
        return z

    def _autoscale_stored(self, raw: np.ndarray) -> np.ndarray:
        """Calibrate stored (lines, samples, bands) values, match them to the model's bands, and autoscale them."""
        if self._matching.selection is None:
            pixels = self._scan.apply_references(raw.astype(np.float32)).reshape(-1, raw.shape[2])
            return self._autoscale(self._unit * self._matching.apply(pixels)).reshape(*raw.shape[:2], -1)
        # The model's bands are among the scan's. So calibration and autoscaling are one subtraction and one product.
        z = raw[..., self._matching.selection].astype(np.float32)
        z -= self._stored_mean
        z *= self._stored_gain
        return z

    def _project(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Project autoscaled (lines, samples, bands) pixels on the principal components, training mean and weights.

        Returns the (lines, directions, samples) products, and each pixel's squared norm.
        """
        return self._matrix @ z.transpose(0, 2, 1), _squared_norms(z)

    def _t2_and_q(self, products: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Hotelling's T² and the Q residual of each pixel, as (lines, samples), from the results of ``_project``."""
        # The first rows of `products` are the principal component scores. `squares` is each pixel's squared norm.
        sums = self._score_weights @ np.square(products[:, : -len(self._offsets)])
        return sums[:, 0], (1 - _ROUNDING) * squares - sums[:, 1]

    def _outputs_and_flags(
        self, products: np.ndarray, squares: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Turn the results of ``_project`` into predictions and outlier flags.

        Returns:
            The (lines, outputs, samples) predictions; a (lines, samples) mask of the pixels over the limit on T² or
                Q; and a mask of those that may be too dark. The last uses the projection on the training mean, which
                is a lower bound on a pixel's norm, so most pixels need no further test.
        """
        t2, q = self._t2_and_q(products, squares)
        projections = products[:, -len(self._offsets) :] + self._offsets
        is_outside = (t2 > self._limits[0]) | (q > self._limits[1])
        return projections[:, 1:], is_outside, projections[:, 0] < self._min_norm


def _squared_norms(x: np.ndarray) -> np.ndarray:
    """The squared Euclidean norm along the last axis."""
    return np.einsum("...b,...b->...", x, x)
