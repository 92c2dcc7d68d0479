"""Pixel maps: a model's prediction at every pixel under a scan's masks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from hsinet.errors import InputError, some
from hsinet.evaluation.domain import LEVEL_RATIO
from hsinet.formats.bands import Bands
from hsinet.formats.cubes.cube import Header
from hsinet.formats.cubes.envi import PLACE_FIELDS, writing_envi
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.cubes.tiff import write_geotiff
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.scan import CACHED_VALUES, Scan, bridge_gaps
from hsinet.inference.input_check import InputCheck, matched
from hsinet.inference.predictor import PixelModel, Predictor
from hsinet.parallel.launcher import local
from hsinet.parallel.machine import cores
from hsinet.progress import progress


class PixelMap:
    """A model's predictions for the masked pixels of a scan, made as lines are asked for.

    ``predict`` takes (pixels, bands) to (pixels, layers). ``linear`` is its weights and intercepts.
    ``outside`` says which pixels (..., bands) are unlike the training spectra, and makes one more layer.
    """

    def __init__(
        self,
        scan: Scan,
        mask: np.ndarray,
        predict: Callable[[np.ndarray], np.ndarray],
        outside: Callable[[np.ndarray], np.ndarray],
        layers: int,
        linear: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.scan, self.mask, self.predict, self.layers, self.linear = scan, mask, predict, layers, linear
        self.outside = outside
        if linear:
            weights, intercepts = linear
            self.predict = lambda pixels: pixels @ weights + intercepts
            self._weights = np.ascontiguousarray(weights.T, np.float32)

    def __call__(self, lines: slice) -> np.ndarray:
        """(lines, samples, layers + 1) float32; NaN off the mask, and where a pixel cannot be used."""
        wanted = self.mask[lines]
        values = np.full((*wanted.shape, self.layers + 1), np.nan, np.float32)
        if self.linear and wanted.mean() > 0.15:
            self._fill_linear(self.scan.raw(lines), values)
            values[~wanted] = np.nan
        rows, samples = np.nonzero(wanted & ~np.isfinite(values[..., 0]))
        if len(rows):
            values[rows, samples] = np.nan
            pixels = self.scan.calibrated(self.scan.raw(lines, rows, samples), samples)
            if (whole := bridge_gaps(pixels, self.scan.wavelengths)).any():
                pixels = pixels if whole.all() else pixels[whole]
                values[rows[whole], samples[whole]] = np.column_stack(
                    [self.predict(pixels), self.outside(pixels)]
                )
        return values

    def _fill_linear(self, raw: np.ndarray, values: np.ndarray) -> None:
        """Whole lines, in pieces that stay in the cache. Pixels with any unusable value come out as NaN."""
        usable, intercepts = self.scan.usable(raw), self.predict(np.zeros(raw.shape[2]))
        step = max(1, CACHED_VALUES // raw[0].size)
        scratch = np.empty_like(raw[:step], np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, len(raw), step):
                piece = scratch[: len(raw) - start]
                piece[:] = raw[start : start + step]
                self.scan.scaled(piece)
                products = (self._weights @ piece.transpose(0, 2, 1)).transpose(0, 2, 1)
                values[start : start + step, :, :-1] = products + intercepts
                values[start : start + step, :, -1] = self.outside(piece)
        if not isinstance(usable, bool):
            values[~usable.all(axis=2)] = np.nan


_NOISE_QUANTILE, _NOISE_ALLOWANCE = 0.75, 4.0
_ROUNDING = 1e-5  # of a squared length: Q is a difference of two, in float32


class PixelDomain:
    """The test of ``Domain`` for pixels (..., bands), in float32. It gives true for those outside.

    Args:
        steps: (pairs, bands) differences between neighbouring pixels in the model's unit, which show the noise.
            The limits rise by four times its upper quartile in T² and in Q. None, if the model learnt from pixels.
    """

    def __init__(self, model: PixelModel, steps: np.ndarray | None) -> None:
        self._converted = model.converted
        pairs = zip(model.parts, model.matchings, strict=True)
        self._tests: Sequence[_Test] = [_Test(part.input_check, matching, steps) for part, matching in pairs]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        pixels = self._converted(pixels)
        return np.any([test(pixels) for test in self._tests], axis=0)


class _Test:
    def __init__(self, check: InputCheck, matching: sparse.csr_array, steps: np.ndarray | None) -> None:
        domain, self._matching = check.domain, matching[:, check.used]
        rows, columns = self._matching.nonzero()
        is_run = self._matching.nnz == len(check.used) and (rows - columns == rows[0]).all()
        self._run = slice(rows[0], rows[-1] + 1) if is_run else None
        self._mean, self._gain, self._axes, self._weights = (
            array.astype(np.float32)
            for array in (domain.mean, 1 / domain.std, domain.axes, 1 / domain.variances)
        )
        self._faintest = (np.linalg.norm(domain.mean) / LEVEL_RATIO) ** 2
        self._limits = domain.limits
        if steps is not None and len(steps):
            noise = self._statistics(self._matched(steps) * self._gain / np.float32(np.sqrt(2)))
            self._limits = self._limits + _NOISE_ALLOWANCE * np.quantile(noise, _NOISE_QUANTILE, axis=1)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        z = (x := self._matched(pixels)) - self._mean
        z *= self._gain
        t2, q = self._statistics(z)
        return (t2 > self._limits[0]) | (q > self._limits[1]) | (_squares(x) < self._faintest)

    def _matched(self, pixels: np.ndarray) -> np.ndarray:
        if self._run:
            return pixels[..., self._run]
        return matched(pixels.reshape(-1, pixels.shape[-1]), self._matching).reshape(*pixels.shape[:-1], -1)

    def _statistics(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = z @ self._axes
        return np.square(scores) @ self._weights, (1 - _ROUNDING) * _squares(z) - _squares(scores)


def _squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("...b,...b->...", x, x)


_SAMPLE_LINES = 8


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


def tissue_maps(model: Predictor, scan: Scan, found: Segmentation) -> Iterator[tuple[PixelModel, PixelMap]]:
    """Each tissue's model, on that tissue where the regions have it and else on the whole mask."""
    if found.waits:
        raise InputError(
            f"It is unclear which wood is heartwood in {scan.file}. Extract and review it, then map the table."
        )
    drawn = False
    for tissue in model.tissues or [""]:
        name = tissue.casefold()
        labels = [region.tissues[name] for region in found.regions if name in region.tissues]
        mask = np.isin(found.labels, labels) if labels else found.labels > 0
        drawn |= bool(mask.any())
        pixels, pairs = _sample(scan, mask)
        pixel_model = model.for_pixels(Bands.of(scan.wavelengths), pixels, tissue or None, scan.quantity)
        steps = np.subtract(*pixel_model.converted(pairs))
        domain = PixelDomain(pixel_model, None if model.scan_method and model.scan_method.pixels else steps)
        yield (
            pixel_model,
            PixelMap(scan, mask, pixel_model, domain, len(pixel_model.names), pixel_model.linear),
        )
    if not drawn:
        raise InputError(
            f"The mask of {scan.file} is empty, so there is nothing to map. Check it with extract."
        )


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


def write_map(file: Path, scan: Scan, maps: Sequence[PixelMap], names: list[str], header: Header) -> None:
    """Write the layers, and ``outside`` last, as an ENVI cube that lies where ``header`` says the scan does.

    A GeoTIFF's map is also written as one, since ENVI's header cannot name every coordinate system.
    """
    names = [*names, "outside"]
    fields = {key: value for key, value in header.fields.items() if key in PLACE_FIELDS}
    fields |= {"band names": names, "data ignore value": "nan"}

    def layers(lines: slice) -> np.ndarray:
        pieces = [pixel_map(lines) for pixel_map in maps]
        outside = np.fmax.reduce([piece[..., -1:] for piece in pieces])
        return np.concatenate([*(piece[..., :-1] for piece in pieces), outside], axis=2)

    # A network spreads over the cores by itself; a linear model is given one thread for each.
    spans, threads = scan.spans(), min(8, cores()) if all(pixel_map.linear for pixel_map in maps) else 1
    writing = writing_envi(file, (*scan.shape, len(names)), np.float32, fields)
    with writing as append, local(threads) as pool, progress("Mapping", len(spans)) as advance:
        for piece in pool.map(layers, spans):
            advance(1)
            append(piece)
    if header.geotags:
        values = open_cube(file.with_suffix(".img")).values()
        write_geotiff(file.with_suffix(".tif"), values, names, header.geotags)
