"""Pixel maps: a model's prediction, or a vegetation index, at every pixel under a scan's masks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hsinet.errors import InputError, some
from hsinet.evaluation.domain import LEVEL_RATIO
from hsinet.formats.bands import Bands
from hsinet.formats.cubes.envi import writing_envi
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.cubes.gdal import envi_place_fields, write_geotiff
from hsinet.imaging.indices import INDICES, check_scale, describe_bands, index_bands
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.scan import CACHED_VALUES, Scan, bridge_gaps
from hsinet.inference.input_check import InputCheck, match_bands
from hsinet.parallel.machine import in_threads
from hsinet.progress import progress

if TYPE_CHECKING:  # the maps of indices need no torch
    from hsinet.inference.predictor import PixelModel, Predictor

_SAMPLE_LINES = 8
_FINE_SAMPLE = 10_000  # pixels
_DENSE_SHARE = 0.15  # of masked pixels, from which it is faster to compute whole lines
_NOISE_QUANTILE = 0.75
_NOISE_ALLOWANCE = 4.0
_ROUNDING = 1e-5  # of a squared length: Q is a difference of two, in float32


def of_single_tissues(model: Predictor) -> tuple[Predictor, list[str]]:
    """The parts of the model that a pixel can serve, and a note on the others."""
    single = [part for part in model.parts if len(part.input_check.bands.tissues) == 1]
    drawn = [target for part in single for target in part.model.task.targets]
    if not (others := [target for target in model.targets if target not in drawn]):
        return model, []
    note = (
        f"No map of {some(others)}: a pixel has one spectrum, and the model needs several tissues together. "
        f"To map it, train with a setting such as '+data.tissues.{model.tissues[0]}=[TARGET]'."
    )
    if not single:
        raise InputError(note)
    return replace(model, parts=single, targets=drawn), [note]


@dataclass
class Layers:
    """The layers of one scan's map."""

    names: list[str]
    of_lines: Callable[[slice], np.ndarray]  # gives (lines, samples, layers) float32, NaN where there is none
    notes: list[str]
    models: Sequence[PixelModel] = ()  # whose outputs they are, with ``outside`` last; none for indices


def index_layers(names: list[str], scan: Scan, found: Segmentation) -> Layers:
    """Vegetation indices, on the whole mask."""
    mask = found.labels > 0
    _check_mask(scan, found, not mask.any())
    bands = [index_bands(name, scan.wavelengths, scan.quantity, scan.file) for name in names]
    pixels = _sample(scan, mask)[0]
    for name, its_bands in zip(names, bands, strict=True):
        check_scale(name, pixels[:, its_bands], scan.file)

    def of_lines(lines: slice) -> np.ndarray:
        layers = [
            INDICES[name].of(scan.few_bands(its, lines)) for name, its in zip(names, bands, strict=True)
        ]
        values = np.stack(layers, axis=2)
        values[~mask[lines]] = np.nan
        return values

    return Layers(names, of_lines, [describe_bands(names, scan.wavelengths)])


def model_layers(model: Predictor, scan: Scan, found: Segmentation) -> Layers:
    """Each tissue's model, on that tissue where the regions have it and else on the whole mask."""
    maps = list(_tissue_maps(model, scan, found))
    _check_mask(scan, found, not any(pixel_map.mask.any() for pixel_map in maps))
    models = [pixel_map.model for pixel_map in maps]

    def of_lines(lines: slice) -> np.ndarray:
        pieces = [pixel_map(lines) for pixel_map in maps]
        outside = np.fmax.reduce([piece[..., -1:] for piece in pieces])
        return np.concatenate([*(piece[..., :-1] for piece in pieces), outside], axis=2)

    names = [name for pixel_model in models for name in pixel_model.names]
    notes = [pixel_model.conversion.note for pixel_model in models if pixel_model.conversion]
    if is_painted(model) and any(pixel_model.classes for pixel_model in models):
        notes.append("Pixels that are unlike every painted class, such as soil, get no class.")
    return Layers([*names, "outside"], of_lines, notes, models)


def _tissue_maps(model: Predictor, scan: Scan, found: Segmentation) -> Iterator[PixelMap]:
    for tissue in model.tissues or [""]:
        name = tissue.casefold()
        labels = [region.tissues[name] for region in found.regions if name in region.tissues]
        mask = np.isin(found.labels, labels) if labels else found.labels > 0
        pixel_model, pairs = pixel_model_for(model, scan, mask, tissue or None)
        learnt_from_pixels = model.scan_method and model.scan_method.pixels
        steps = None if learnt_from_pixels else np.subtract(*pixel_model.converted(pairs))
        yield PixelMap(scan, mask, pixel_model, steps, is_painted(model))


def _check_mask(scan: Scan, found: Segmentation, is_empty: bool) -> None:
    if found.waits:
        raise InputError(f"The masks of {scan.file} are a guess. Extract and review it, then map the table.")
    if is_empty:
        raise InputError(
            f"The mask of {scan.file} is empty, so there is nothing to map. Check it with extract."
        )


def is_painted(model: Predictor) -> bool:
    """Whether the model learnt from pixels under the user's masks, which leave out whatever was not painted."""
    return bool(model.scan_method and model.scan_method.pixels and model.scan_method.roi == "mask")


def pixel_model_for(
    model: Predictor, scan: Scan, mask: np.ndarray, tissue: str | None = None
) -> tuple[PixelModel, np.ndarray]:
    """The model on the scan's bands and unit, and (2, pairs, bands) some neighbouring pixels under the mask."""
    pixels, pairs = _sample(scan, mask)
    if is_painted(model) and len(familiar := _like_training_pixels(model, scan, mask)):
        pixels = familiar  # the rest may be a dark tray, which tells nothing of the unit
    return model.for_pixels(Bands.of(scan.wavelengths), pixels, tissue, scan.quantity), pairs


def _like_training_pixels(model: Predictor, scan: Scan, mask: np.ndarray) -> np.ndarray:
    """(pixels, bands) those of a fine sample under the mask that are not outside, in the scan's own unit."""
    step = np.count_nonzero(mask) // _FINE_SAMPLE + 1
    pixels = scan.pixels(step * np.flatnonzero(mask.flat[::step]))
    pixels = pixels[bridge_gaps(pixels, scan.wavelengths)]
    part = model.parts[0]
    matched = part.matching(Bands.of(scan.wavelengths), "the cube").apply(pixels)
    return pixels[part.input_check.distance(matched) <= 1] if len(pixels) else pixels


def class_layers(model: PixelModel) -> dict[str, slice]:
    """For each target of classes, the layers of its probabilities."""
    tasks = [part.model.task for part in model.parts]
    ends = np.cumsum([task.outputs for task in tasks])
    return {
        task.targets[0]: slice(end - task.outputs, end)
        for task, end in zip(tasks, ends, strict=True)
        if task.classes
    }


def _sample(scan: Scan, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some usable pixels (pixels, bands) under the mask, and pairs of neighbours under it (2, pairs, bands)."""
    lines, places = np.flatnonzero(mask.any(axis=1)), [np.empty(0, int)]
    for line in lines[len(lines) // _SAMPLE_LINES // 2 :: len(lines) // _SAMPLE_LINES + 1]:
        samples = np.flatnonzero(mask[line])
        places.append(line * mask.shape[1] + samples[:: len(samples) // 32 + 1])
    where = np.concatenate(places)
    beside = np.minimum(where + 1, mask.size - 1)
    pixels, neighbours = scan.pixels(where), scan.pixels(beside)
    usable = bridge_gaps(pixels, scan.wavelengths)
    paired = usable & bridge_gaps(neighbours, scan.wavelengths) & mask.flat[beside]
    return pixels[usable], np.stack([pixels[paired], neighbours[paired]])


def write_map(file: Path, scan: Scan, layers: Layers) -> None:
    """Write the layers as an ENVI cube that lies where the scan does.

    A GeoTIFF's map is also written as one, since ENVI's header cannot name every coordinate system.
    """
    names = layers.names
    header = scan.cube.header if scan.cube else None
    fields = envi_place_fields(header) if header else {}
    fields |= {"band names": names, "data ignore value": "nan"}

    spans = scan.spans()
    # A network spreads over the cores by itself; a linear model is given one thread for each.
    is_linear = all(model.linear for model in layers.models)
    with (
        writing_envi(file, (*scan.shape, len(names)), np.float32, fields) as append,
        in_threads(layers.of_lines, spans)
        if is_linear
        else nullcontext(map(layers.of_lines, spans)) as pieces,
        progress("Mapping", len(spans)) as advance,
    ):
        for piece in pieces:
            advance(1)
            append(piece)
    if header and header.place:
        values = open_cube(file.with_suffix(".img")).values()
        write_geotiff(file.with_suffix(".tif"), values, names, header.place)


class PixelMap:
    """A model's predictions for the masked pixels of a scan, made as lines are asked for.

    Args:
        scan: The cube.
        mask: (lines, samples) true for the pixels to predict.
        model: The model, on the cube's bands.
        steps: (pairs, bands) differences between neighbouring pixels in the model's unit, which show the noise.
            The limits rise by four times its upper quartile in T² and in Q. None, if the model learnt from pixels.
        is_painted: Whether a pixel that is outside gets no class, as it shows something that nobody painted.
    """

    def __init__(
        self,
        scan: Scan,
        mask: np.ndarray,
        model: PixelModel,
        steps: np.ndarray | None,
        is_painted: bool = False,
    ) -> None:
        self._hidden_outside = list(class_layers(model).values()) if is_painted else []
        self.scan = scan
        self.mask = mask
        self.model = model
        unit = float(model.converted(np.ones(1))[0]) if model.linear else 1.0
        self._projections = [
            _Projection(scan, part.input_check, steps, model.linear[number] if model.linear else None, unit)
            for number, part in enumerate(model.parts)
        ]
        zero_line = np.zeros((scan.shape[1], len(scan.wavelengths)), np.float32)
        self._live_samples = np.isfinite(scan.scaled(zero_line)).all(axis=1)

    def __call__(self, lines: slice) -> np.ndarray:
        """(lines, samples, layers + 1) float32, with ``outside`` last. NaN off the mask and at unusable pixels."""
        wanted = self.mask[lines]
        plain = wanted & self._live_samples
        if self.model.linear and plain.mean() > _DENSE_SHARE:
            values = self._whole_lines(self.scan.raw(lines))
            values[~plain] = np.nan
        else:
            values = np.full((*wanted.shape, len(self.model.names) + 1), np.nan, np.float32)
        if (left := wanted & ~np.isfinite(values[..., 0])).any():
            rows, samples = np.nonzero(left)
            values[left] = np.nan
            pixels = self.scan.calibrated(self.scan.raw(lines, rows, samples), samples)
            if (whole := bridge_gaps(pixels, self.scan.wavelengths)).any():
                values[rows[whole], samples[whole]] = self._pixels(pixels if whole.all() else pixels[whole])
        for layers in self._hidden_outside:
            values[values[..., -1] == 1, layers] = np.nan
        return values

    def _whole_lines(self, raw: np.ndarray) -> np.ndarray:
        """A linear model's layers for stored lines. Pixels that need a closer look come out as NaN."""
        usable = self.scan.usable(raw)
        with np.errstate(invalid="ignore", over="ignore"):
            outputs, outside, may_be_faint = zip(
                *(part.of_lines(raw) for part in self._projections), strict=True
            )
        is_outside = np.any(outside, axis=0)
        values = np.concatenate([*outputs, is_outside[:, None]], axis=1).transpose(0, 2, 1)
        values[np.any(may_be_faint, axis=0) & ~is_outside] = np.nan
        if not isinstance(usable, bool):
            values[~usable.all(axis=2)] = np.nan
        return values

    def _pixels(self, pixels: np.ndarray) -> np.ndarray:
        """The layers (pixels, layers + 1) for calibrated pixels without gaps."""
        converted = self.model.converted(pixels)
        outputs, outside = zip(*(part.of_pixels(converted) for part in self._projections), strict=True)
        layers = outputs if self.model.linear else [self.model(converted)]
        return np.column_stack([*layers, np.any(outside, axis=0)])


class _Projection:
    """The test of one task's ``Domain`` for pixels, and its outputs if it is linear, in float32.

    One matrix product of the autoscaled pixels gives their scores on the domain's axes, their length along the
    training mean, and the outputs.

    Args:
        scan: The cube.
        check: The task's bands and domain.
        steps: As for ``PixelMap``.
        linear: The task's weights (used bands, outputs) and intercepts, if it has any.
        unit: The factor from the scan's unit to the model's, for :meth:`of_lines`.
    """

    def __init__(
        self,
        scan: Scan,
        check: InputCheck,
        steps: np.ndarray | None,
        linear: tuple[np.ndarray, np.ndarray] | None,
        unit: float,
    ) -> None:
        domain = check.domain
        self._scan = scan
        self._unit = unit
        self._matching = match_bands(Bands.of(scan.wavelengths), check.bands[check.used], "the cube")
        self._mean = domain.mean.astype(np.float32)
        self._gain = (1 / domain.std).astype(np.float32)
        self._score_weights = np.stack([1 / domain.variances, np.ones_like(domain.variances)]).astype(
            np.float32
        )

        length = np.linalg.norm(domain.mean)
        self._faintest = length / LEVEL_RATIO
        weights, intercepts = linear or (np.empty((len(domain.mean), 0)), np.empty(0))
        directions = np.vstack([domain.mean / (length or 1), weights.T])
        self._matrix = np.vstack([domain.axes.T, directions * domain.std]).astype(np.float32)
        self._offsets = (directions @ domain.mean + [0, *intercepts]).astype(np.float32)[:, None]

        self._limits = domain.limits
        if steps is not None and len(steps):
            noise = self._matching.apply(steps) * self._gain / np.float32(np.sqrt(2))
            statistics = np.vstack(self._statistics(*self._products(noise[None])))
            self._limits = self._limits + _NOISE_ALLOWANCE * np.quantile(statistics, _NOISE_QUANTILE, axis=1)

        # The references and the autoscaling together, as one subtraction and one product on the stored values.
        if (bands := self._matching.selection) is not None:
            gain = unit * (np.ones(len(domain.mean)) if scan.gain is None else scan.gain[:, bands])
            dark = 0 if scan.dark is None else scan.dark[:, bands]
            self._stored_mean = (dark + domain.mean / gain).astype(np.float32)
            self._stored_gain = (gain / domain.std).astype(np.float32)

    def of_pixels(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For pixels (pixels, bands) in the model's unit: the outputs (pixels, outputs), and which are outside."""
        x = self._matching.apply(pixels)
        outputs, outside, _ = self._results(*self._products(self._autoscaled(x)[None]))
        return outputs[0].T, outside[0] | (_squares(x) < self._faintest**2)

    def of_lines(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What :meth:`_results` gives, for stored (lines, samples, bands), in pieces that stay in the cache."""
        step = max(1, CACHED_VALUES // raw[0].size)
        pieces = (self._autoscaled_lines(raw[start : start + step]) for start in range(0, len(raw), step))
        products, squares = zip(*map(self._products, pieces), strict=True)
        return self._results(np.concatenate(products), np.concatenate(squares))

    def _autoscaled(self, x: np.ndarray) -> np.ndarray:
        z = x - self._mean
        z *= self._gain
        return z

    def _autoscaled_lines(self, raw: np.ndarray) -> np.ndarray:
        if self._matching.selection is None:
            pixels = self._scan.scaled(raw.astype(np.float32)).reshape(-1, raw.shape[2])
            return self._autoscaled(self._unit * self._matching.apply(pixels)).reshape(*raw.shape[:2], -1)
        z = raw[..., self._matching.selection].astype(np.float32)
        z -= self._stored_mean
        z *= self._stored_gain
        return z

    def _products(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of autoscaled (lines, samples, bands): the products (lines, rows, samples), and the squared lengths."""
        return self._matrix @ z.transpose(0, 2, 1), _squares(z)

    def _statistics(self, products: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """T² and Q, each (lines, samples)."""
        sums = self._score_weights @ np.square(products[:, : -len(self._offsets)])
        return sums[:, 0], (1 - _ROUNDING) * squares - sums[:, 1]

    def _results(
        self, products: np.ndarray, squares: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The outputs (lines, outputs, samples); which pixels fail T² or Q; and which may be too faint.

        A pixel is at least as long as it is along the training mean, so most need no test of their own length.
        """
        t2, q = self._statistics(products, squares)
        along = products[:, -len(self._offsets) :] + self._offsets
        return along[:, 1:], (t2 > self._limits[0]) | (q > self._limits[1]), along[:, 0] < self._faintest


def _squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("...b,...b->...", x, x)
