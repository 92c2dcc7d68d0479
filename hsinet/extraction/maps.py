"""Pixel maps: a model's prediction at every pixel under a scan's masks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hsinet.errors import InputError, some
from hsinet.formats.bands import Bands
from hsinet.formats.cubes.cube import Header
from hsinet.formats.cubes.envi import PLACE_FIELDS, writing_envi
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.cubes.tiff import write_geotiff
from hsinet.imaging.means import bridge_gaps
from hsinet.imaging.pixel_maps import PixelMap
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.scan import Scan
from hsinet.models.inference.pixel_domain import PixelDomain
from hsinet.models.inference.predictor import PixelModel, Predictor
from hsinet.parallel.launcher import local
from hsinet.parallel.machine import cores
from hsinet.progress import progress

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
