"""Write maps of a model's predictions, or of vegetation indices, as ENVI files and as PNG pictures.

The pictures are drawn with Pillow, since laying out a matplotlib figure takes longer than computing the map.
"""

from __future__ import annotations

import io
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import matplotlib
import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageColor, ImageDraw, ImageFont

from hsinet.errors import InputError, first_few
from hsinet.extraction.batch import Extraction
from hsinet.extraction.maps import (
    Layers,
    class_layers,
    index_layers,
    keep_single_tissue_parts,
    model_layers,
    write_map,
)
from hsinet.extraction.table import attribute_notes
from hsinet.formats.atomic import resolve_output_path
from hsinet.formats.cubes.files import check_cube_output, open_cube
from hsinet.formats.scan_files import ScanFiles
from hsinet.imaging.regions import COLOURS, Segmentation
from hsinet.imaging.scan import Scan
from hsinet.progress import log
from hsinet.report.plot import font_for
from hsinet.runs.replacing import Output

if TYPE_CHECKING:  # the maps of indices need no torch
    from hsinet.inference.predictor import PixelModel, Predictor

Limits = tuple[float, float]
_MAX_SIDE = 900  # pixels along the longer side of a map's picture
# The pictures have a palette of 256 colours. The colour scale comes first, then three fixed entries.
_SHADES = 253
_NO_VALUE = 253  # grey
_BACKGROUND = 254  # white
_TEXT = 255  # black
# The layout, in pixels.
_MARGIN = 16
_TITLE_HEIGHT = 40
_LEGEND_WIDTH = 230
_LEGEND_ROW = 22


def write_maps(
    model: Predictor | None,
    extraction: Extraction,
    names: Sequence[str],
    notes: list[str],
    scan_path: Path | str,
    out: Path | str,
    overwrite: bool,
) -> list[Path]:
    """Write an ENVI map of each scan, and a PNG per layer. Returns the files.

    Each target is drawn on its own tissue, and on one colour scale in all the pictures. If some scans fail, the other
    maps are still written, and then ``InputError`` is raised.

    Args:
        model: The model to apply. None maps the ``indices`` of the extraction's settings.
        extraction, names: The scans, with their settings and corrections, and the names of those to map.
        notes: Notes on how the scans are read. The notes on the maps are added to this list, and all are logged.
        scan_path: What the user named as the input, for messages.
        out: The header to write. ``{scan}`` stands for each cube's name.
        overwrite: Also replace files that were edited, or that this command did not write.
    """
    last_notes: list[str] = []
    if model is None:
        make_layers = partial(index_layers, extraction.settings.indices or [])
    else:
        model, last_notes = keep_single_tissue_parts(model)
        make_layers = partial(model_layers, model)
        if not (model.scan_method and model.scan_method.pixels):
            last_notes.append("The model was trained on mean spectra, so it is less exact on single pixels.")
    command = "predict" if model else "extract"
    scans = [name for name in names if extraction.corrections(name).verdict != "rejected"]
    if rejected := [name for name in names if name not in scans]:
        notes.append(f"Scans that were rejected in review get no map: {first_few(rejected)}.")
        if not scans:
            raise InputError(notes[-1])
    outs = _map_files(extraction.record.sources, scans, scan_path, out)
    maps = []
    failures = []
    for name, file in outs.items():
        try:
            maps.append(_write_scan_map(make_layers, extraction, name, file, command, overwrite))
        except InputError as error:
            failures.append(str(error))
    if maps:
        scales = _shared_scales([written.ranges for written in maps])
        scans_by_note = defaultdict(list)
        for written in maps:
            written.write_pictures(scales)
            for note in dict.fromkeys(written.notes):
                scans_by_note[note].append(written.scan)
        notes += [*attribute_notes(scans_by_note, len(outs)), *last_notes]
        for note in dict.fromkeys(notes):
            log.info(note)
    if failures:
        count = [f"{len(failures)} of {len(outs)} scans got no map:"] if len(outs) > 1 else []
        raise InputError("\n  ".join([*count, *dict.fromkeys(failures)]))
    return [file for written in maps for file in written.files]


def _map_files(
    sources: Mapping[str, ScanFiles], scans: Sequence[str], named: Path | str, out: Path | str
) -> dict[str, Path]:
    """The map's header file for each scan: ``out`` with ``{scan}`` replaced by the scan's name.

    Raises ``InputError`` if the scans cannot be mapped, would share one file, or would be overwritten. ``named`` is
    the user's input, for messages.
    """
    if not scans or any(sources[name].kind == "spectrometer" for name in scans):
        raise InputError(
            f"A map is drawn from one cube, and {named} is not a cube. For a table, use --out FILE.csv."
        )
    if len(scans) > 1 and "{scan}" not in str(out):
        raise InputError(
            f"A map is drawn from one cube, and {named} has {len(scans)}. For a map of each, use "
            "--out 'maps/{scan}.hdr'. For a table, use --out FILE.csv."
        )
    files = {name: Path(str(out).replace("{scan}", name)) for name in scans}
    stems = {file.resolve().with_suffix("") for source in sources.values() for file in _cube_files(source)}
    if taken := [file for file in files.values() if resolve_output_path(file).with_suffix("") in stems]:
        raise InputError(f"{taken[0]} is part of the scan itself. Choose another --out.")
    return files


def _cube_files(source: ScanFiles) -> list[Path]:
    """A scan's own file, and those of its white and dark references."""
    return [file for file in (source.file, source.white, source.dark) if file]


@dataclass
class _WrittenMap:
    """One scan's map, written as ENVI. Its pictures are drawn later, when the whole batch's colour scales are known."""

    scan: str
    output: Output
    names: list[str]
    models: Sequence[PixelModel]
    ranges: np.ndarray  # (layers, 2) the 1st and 99th percentile of each layer
    files: list[Path]
    notes: list[str]

    def write_pictures(self, scales: Sequence[Limits]) -> None:
        """Write a PNG of each of the map's layers, with these (low, high) limits of the colour scales."""
        out = self.output.path
        pngs = _map_pictures(
            open_cube(out.with_suffix(".img")).values(), self.names, self.models, self.scan, scales
        )
        with self.output.writing() as draft:
            for file, png in zip(_picture_files(out, self.names, self.models), pngs, strict=True):
                draft.with_name(file.name).write_bytes(png)


def _write_scan_map(
    make_layers: Callable[[Scan, Segmentation], Layers],
    extraction: Extraction,
    name: str,
    out: Path,
    command: str,
    overwrite: bool,
) -> _WrittenMap:
    """Segment the scan ``name``, compute its map with ``make_layers``, and write the map to ``out`` as ENVI.

    A scan with map coordinates also gets a GeoTIFF. ``command`` and ``overwrite`` decide which existing files may be
    replaced.
    """
    source = extraction.record.sources[name]
    cubes = [open_cube(file) for file in _cube_files(source) if source.kind == "cube"]
    check_cube_output(out, overwrite=True, sources=cubes)
    output = Output(out, command, overwrite, inputs=[source.file, source.mask])
    scan = extraction.scan(name)
    segmentation = extraction.reader.segment(source, scan, extraction.corrections(name))
    layers = make_layers(scan, segmentation)
    pictures = _picture_files(out, layers.names, layers.models)
    geotiff = [out.with_suffix(".tif")] if scan.cube and scan.cube.header.place else []
    output.check([out.with_suffix(".img"), *geotiff, *pictures])
    with output.writing() as draft:
        write_map(draft, scan, layers)
        ranges = _value_ranges(open_cube(draft.with_suffix(".img")).values())
    notes = [*scan.notes, *segmentation.notes, *layers.notes]
    return _WrittenMap(name, output, layers.names, layers.models, ranges, [out, *geotiff, *pictures], notes)


def _picture_files(out: Path, names: list[str], models: Sequence[PixelModel]) -> list[Path]:
    """The distinct PNG files beside the map ``out``, in the order in which ``_map_pictures`` draws them.

    Without models, there is one for each of ``names``. Otherwise each model has one for each layer and one for each
    classification target. The last is ``outside``, which shows the pixels that are unlike the training spectra.
    """
    files = []
    taken = set()
    model_titles = [name for model in models for name in [*model.names, *model.classes]]
    for title in [*model_titles, "outside"] if models else names:
        name = re.sub(r"[^\w.-]+", "_", title).strip("_.")[:60]
        while name.casefold() in taken:
            name += "_"
        taken.add(name.casefold())
        files.append(out.with_name(f"{out.stem}_{name}.png"))
    return files


def _value_ranges(cube: np.ndarray) -> np.ndarray:
    """The 1st and 99th percentile of each layer of a (lines, samples, layers) map, as (layers, 2); NaN if empty."""
    known = (layer[np.isfinite(layer)] for layer in np.moveaxis(_subsample_for_picture(cube), 2, 0))
    thinned = (values[:: len(values) // 20_000 + 1] for values in known)
    return np.array(
        [np.quantile(values, [0.01, 0.99]) if len(values) else [np.nan] * 2 for values in thinned]
    )


def _shared_scales(ranges: Sequence[np.ndarray]) -> list[Limits]:
    """For each layer, the (low, high) limits of a colour scale that covers the (layers, 2) ranges of all maps."""
    lows, highs = np.moveaxis(np.array(ranges), 2, 0)
    return list(zip(np.fmin.reduce(lows), np.fmax.reduce(highs), strict=True))


def _map_pictures(
    cube: np.ndarray, names: list[str], models: Sequence[PixelModel], scan: str, scales: Sequence[Limits]
) -> Iterator[bytes]:
    """Yield the PNGs of a (lines, samples, layers) map, in the order of ``_picture_files``.

    ``scan`` is the scan's name, and ``scales`` has the colour limits of each layer. Probabilities are always drawn from
    0 to 1.
    """
    values = _subsample_for_picture(cube)
    limits = iter(scales)
    if not models:
        for i, name in enumerate(names):
            yield _value_picture(values[..., i], f"{name} in {scan}", scales[i])
        return
    for model in models:
        shown, values = np.split(values, [len(model.names)], axis=2)
        groups = class_layers(model)
        for i, (name, scale) in enumerate(zip(model.names, limits, strict=False)):
            is_probability = any(layers.start <= i < layers.stop for layers in groups.values())
            yield _value_picture(
                shown[..., i], f"{name}, predicted in {scan}", (0, 1) if is_probability else scale
            )
        for target, classes in model.classes.items():
            yield _class_picture(
                shown[..., groups[target]], f"{target}, most likely class in {scan}", classes
            )
    # One layer is left. It marks the pixels that are unlike the training spectra.
    title = f"Pixels of {scan} compared with the training spectra"
    yield _class_picture(
        np.concatenate([1 - values, values], axis=2), title, ["similar", "outside their range"]
    )


def _subsample_for_picture(cube: np.ndarray) -> np.ndarray:
    """Every n-th line and sample of a map, so that its longer side has at most ``_MAX_SIDE`` pixels."""
    step = math.ceil(max(cube.shape[:2]) / _MAX_SIDE)
    return np.array(cube[::step, ::step])


def _value_picture(values: np.ndarray, title: str, limits: Limits) -> bytes:
    """A PNG of (lines, samples) values, with a title and a colour bar between ``limits``. NaN is grey."""
    if not np.isfinite(values).any():
        return _encode_png(
            _draw_map(np.full(values.shape, _NO_VALUE), np.zeros((0, 3)), f"{title}: no pixels", rows=0)[0]
        )
    low, high = MaxNLocator().nonsingular(*map(float, limits))
    shades = np.clip((values - low) * ((_SHADES - 1) / (high - low)), 0, _SHADES - 1)
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 1, _SHADES), bytes=True)[:, :3]
    picture, left = _draw_map(np.nan_to_num(shades, nan=_NO_VALUE), colours, title, rows=12)
    height = min(picture.height - _TITLE_HEIGHT - _MARGIN, 400)
    pen = ImageDraw.Draw(picture)
    scale = np.linspace(_SHADES - 1, 0, height).astype(np.uint8)[:, None].repeat(20, axis=1)
    picture.paste(Image.frombytes("P", (20, height), scale.tobytes()), (left, _TITLE_HEIGHT))
    for tick in MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(low, high):
        if low <= tick <= high:
            y = _TITLE_HEIGHT + (high - tick) / (high - low) * (height - 1)
            pen.line([left + 20, y, left + 25, y], _TEXT)
            _draw_text(pen, left + 29, y, f"{tick:.8g}")
    return _encode_png(picture)


def _class_picture(probabilities: np.ndarray, title: str, classes: Sequence[str]) -> bytes:
    """A PNG of the most likely class at each pixel of (lines, samples, classes), with a legend. NaN is grey."""
    colours = np.array([ImageColor.getrgb(colour) for colour in COLOURS[:7]])
    if len(classes) > len(colours):
        shades = np.linspace(0, 1, min(len(classes), _SHADES))
        colours = matplotlib.colormaps["turbo"](shades, bytes=True)[:, :3]
    best = np.where(np.isnan(probabilities[..., 0]), _NO_VALUE, probabilities.argmax(axis=2) % _SHADES)
    picture, left = _draw_map(best, colours, title, rows=len(classes))
    pen = ImageDraw.Draw(picture)
    for i, name in enumerate(classes):
        y = _TITLE_HEIGHT + i * _LEGEND_ROW
        pen.rectangle([left, y, left + 16, y + 16], i % _SHADES)
        _draw_text(pen, left + 24, y + 8, " ".join(name.split()))
    return _encode_png(picture)


def _draw_map(entries: np.ndarray, colours: np.ndarray, title: str, rows: int) -> tuple[Image.Image, int]:
    """Draw a map under its title, with room on the right for a legend of ``rows`` rows.

    ``entries`` is (lines, samples) indices into the palette, which begins with the (n, 3) ``colours``. Returns the
    picture, and the x at which the legend starts.
    """
    title = " ".join(title.split())
    zoom = max(1, _MAX_SIDE // max(entries.shape))
    entries = entries.astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1)
    height, width = entries.shape
    shown, font = _text_and_font(title)
    size = (
        max(width + _LEGEND_WIDTH, round(font.getlength(shown))) + 2 * _MARGIN,
        max(height, rows * _LEGEND_ROW) + _TITLE_HEIGHT + _MARGIN,
    )
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(colours)] = colours
    palette[_NO_VALUE] = 225
    palette[_BACKGROUND] = 255
    picture = Image.new("P", size, _BACKGROUND)
    picture.putpalette(palette.tobytes())
    picture.paste(Image.frombytes("P", (width, height), entries.tobytes()), (_MARGIN, _TITLE_HEIGHT))
    _draw_text(ImageDraw.Draw(picture), _MARGIN, _TITLE_HEIGHT / 2, title)
    return picture, width + 2 * _MARGIN


def _draw_text(pen: ImageDraw.ImageDraw, x: float, y: float, text: str) -> None:
    """Write black text that starts at ``x`` and is vertically centred on ``y``."""
    shown, font = _text_and_font(text)
    pen.text((x, y), shown, _TEXT, font, anchor="lm")


@lru_cache(maxsize=256)
def _text_and_font(text: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text and a font that can draw it. If no installed font can, the non-ASCII characters are escaped."""
    if font := font_for(text):
        return text, ImageFont.truetype(font, 15)
    return _text_and_font(text.encode("ascii", "backslashreplace").decode())


def _encode_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
