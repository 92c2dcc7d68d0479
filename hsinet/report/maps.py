"""Maps: a model's answer, or an index, at every pixel under a mask, as an ENVI file and as pictures.

The pictures are painted directly, since laying out a figure takes longer than the map itself.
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

from hsinet.errors import InputError, some
from hsinet.extraction.batch import Extraction
from hsinet.extraction.maps import (
    Layers,
    class_layers,
    index_layers,
    model_layers,
    of_single_tissues,
    write_map,
)
from hsinet.extraction.table import told_once
from hsinet.formats.atomic import destination
from hsinet.formats.cubes.files import check_free, open_cube
from hsinet.formats.scan_files import ScanFiles
from hsinet.imaging.regions import COLOURS, Segmentation
from hsinet.imaging.scan import Scan
from hsinet.progress import log
from hsinet.report.plot import font_for
from hsinet.runs.replacing import Output

if TYPE_CHECKING:  # the maps of indices need no torch
    from hsinet.inference.predictor import PixelModel, Predictor

Limits = tuple[float, float]
SIDE = 900  # the most pixels of a map's longer side
_SHADES, _BLANK, _PAPER, _INK = 253, 253, 254, 255  # palette entries: the scale's come first
_MARGIN, _TITLE, _KEY, _ROW = 16, 40, 230, 22  # pixels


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

    Each target is drawn on its own tissue, and on one colour scale in all the pictures.

    Args:
        model: The model to apply. None maps the ``indices`` of the extraction's settings.
        extraction, names: The scans, with their settings and corrections, and the names of those to map.
        notes: What there is to say about the scans. It is logged with the notes on the maps.
        scan_path: What the user named as the input, for messages.
        out: The header to write. ``{scan}`` stands for each cube's name.
        overwrite: Replace files that are not as this command wrote them.
    """
    last_notes: list[str] = []
    if model is None:
        layers_of = partial(index_layers, extraction.settings.indices or [])
    else:
        model, last_notes = of_single_tissues(model)
        layers_of = partial(model_layers, model)
        if not (model.scan_method and model.scan_method.pixels):
            last_notes.append("A model that learnt from mean spectra is less exact on single pixels.")
    command = "predict" if model else "extract"
    scans = [name for name in names if extraction.corrections(name).verdict != "rejected"]
    if rejected := [name for name in names if name not in scans]:
        notes.append(f"Scans that were rejected in review get no map: {some(rejected)}.")
        if not scans:
            raise InputError(notes[-1])
    outs = _map_files(extraction.record.sources, scans, scan_path, out)
    maps, failures = [], []
    for name, file in outs.items():
        try:
            maps.append(_map_scan(layers_of, extraction, name, file, command, overwrite))
        except InputError as error:
            failures.append(str(error))
    if maps:
        scales = shared_scales([written.ranges for written in maps])
        said = defaultdict(list)
        for written in maps:
            written.draw(scales)
            for note in dict.fromkeys(written.notes):
                said[note].append(written.scan)
        notes += [*told_once(said, len(outs)), *last_notes]
        for note in dict.fromkeys(notes):
            log.info(note)
    if failures:
        count = [f"{len(failures)} of {len(outs)} scans got no map:"] if len(outs) > 1 else []
        raise InputError("\n  ".join([*count, *dict.fromkeys(failures)]))
    return [file for written in maps for file in written.files]


def _map_files(
    sources: Mapping[str, ScanFiles], scans: Sequence[str], named: Path | str, out: Path | str
) -> dict[str, Path]:
    if not scans or any(sources[name].kind == "spectrometer" for name in scans):
        raise InputError(
            f"A map is drawn from one cube, and {named} is not one. For a table, use --out FILE.csv."
        )
    if len(scans) > 1 and "{scan}" not in str(out):
        raise InputError(
            f"A map is drawn from one cube, and {named} has {len(scans)}. For a map of each, use "
            "--out 'maps/{scan}.hdr'. For a table, use --out FILE.csv."
        )
    files = {name: Path(str(out).replace("{scan}", name)) for name in scans}
    stems = {file.resolve().with_suffix("") for source in sources.values() for file in _cube_files(source)}
    if taken := [file for file in files.values() if destination(file).with_suffix("") in stems]:
        raise InputError(f"{taken[0]} is part of the scan itself. Choose another --out.")
    return files


def _cube_files(source: ScanFiles) -> list[Path]:
    return [file for file in (source.file, source.white, source.dark) if file]


@dataclass
class _Map:
    """One scan's map on disk. Its pictures wait until the colour scales of the batch are known."""

    scan: str
    output: Output
    names: list[str]
    models: Sequence[PixelModel]
    ranges: np.ndarray
    files: list[Path]
    notes: list[str]

    def draw(self, scales: Sequence[Limits]) -> None:
        out = self.output.path
        pngs = _map_pictures(
            open_cube(out.with_suffix(".img")).values(), self.names, self.models, self.scan, scales
        )
        with self.output.writing() as draft:
            for file, png in zip(_picture_files(out, self.names, self.models), pngs, strict=True):
                draft.with_name(file.name).write_bytes(png)


def _map_scan(
    layers_of: Callable[[Scan, Segmentation], Layers],
    extraction: Extraction,
    name: str,
    out: Path,
    command: str,
    overwrite: bool,
) -> _Map:
    """Write one scan's map."""
    source = extraction.record.sources[name]
    cubes = [open_cube(file) for file in _cube_files(source) if source.kind == "cube"]
    check_free(out, overwrite=True, sources=cubes)
    output = Output(out, command, overwrite, inputs=[source.file, source.mask])
    scan = extraction.scan(name)
    found = extraction.recipe.segment(source, scan, extraction.corrections(name))
    layers = layers_of(scan, found)
    pictures = _picture_files(out, layers.names, layers.models)
    geotiff = [out.with_suffix(".tif")] if scan.cube and scan.cube.header.place else []
    output.check([out.with_suffix(".img"), *geotiff, *pictures])
    with output.writing() as draft:
        write_map(draft, scan, layers)
        ranges = _value_ranges(open_cube(draft.with_suffix(".img")).values())
    notes = [*scan.notes, *found.notes, *layers.notes]
    return _Map(name, output, layers.names, layers.models, ranges, [out, *geotiff, *pictures], notes)


def _picture_files(out: Path, names: list[str], models: Sequence[PixelModel]) -> list[Path]:
    """The pictures' names: one for each layer, then one for each class target, and last ``outside``."""
    files, taken = [], set()
    of_models = [name for model in models for name in [*model.names, *model.classes]]
    for title in [*of_models, "outside"] if models else names:
        name = re.sub(r"[^\w.-]+", "_", title).strip("_.")[:60]
        while name.casefold() in taken:
            name += "_"
        taken.add(name.casefold())
        files.append(out.with_name(f"{out.stem}_{name}.png"))
    return files


def _value_ranges(cube: np.ndarray) -> np.ndarray:
    """(layers, 2) the middle 98% of each layer of a (lines, samples, layers) map; NaN for an empty one."""
    known = (layer[np.isfinite(layer)] for layer in np.moveaxis(_shown(cube), 2, 0))
    thinned = (values[:: len(values) // 20_000 + 1] for values in known)
    return np.array(
        [np.quantile(values, [0.01, 0.99]) if len(values) else [np.nan] * 2 for values in thinned]
    )


def shared_scales(ranges: Sequence[np.ndarray]) -> list[Limits]:
    """For each layer, the colour scale that holds the ``_value_ranges`` of all the maps."""
    lows, highs = np.moveaxis(np.array(ranges), 2, 0)
    return list(zip(np.fmin.reduce(lows), np.fmax.reduce(highs), strict=True))


def _map_pictures(
    cube: np.ndarray, names: list[str], models: Sequence[PixelModel], scan: str, scales: Sequence[Limits]
) -> Iterator[bytes]:
    """The PNGs of a (lines, samples, layers) map, in the order of ``_picture_files``."""
    values, limits = _shown(cube), iter(scales)
    if not models:
        for i, name in enumerate(names):
            yield _value_picture(values[..., i], f"{name} in {scan}", scales[i])
        return
    for model in models:
        shown, values = np.split(values, [len(model.names)], axis=2)
        groups = class_layers(model)
        for i, (name, scale) in enumerate(zip(model.names, limits, strict=False)):
            chance = any(layers.start <= i < layers.stop for layers in groups.values())
            yield _value_picture(shown[..., i], f"{name}, predicted in {scan}", (0, 1) if chance else scale)
        for target, classes in model.classes.items():
            yield _class_picture(shown[..., groups[target]], f"{target}, likeliest in {scan}", classes)
    title = f"Pixels of {scan} against the training spectra"
    yield _class_picture(np.concatenate([1 - values, values], axis=2), title, ["like them", "outside"])


def _shown(cube: np.ndarray) -> np.ndarray:
    step = math.ceil(max(cube.shape[:2]) / SIDE)
    return np.array(cube[::step, ::step])


def _value_picture(values: np.ndarray, title: str, limits: Limits) -> bytes:
    """A PNG of (lines, samples) values, grey where NaN."""
    if not np.isfinite(values).any():
        return _png(
            _framed(np.full(values.shape, _BLANK), np.zeros((0, 3)), f"{title}: no pixels", rows=0)[0]
        )
    low, high = MaxNLocator().nonsingular(*map(float, limits))
    shades = np.clip((values - low) * ((_SHADES - 1) / (high - low)), 0, _SHADES - 1)
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 1, _SHADES), bytes=True)[:, :3]
    picture, left = _framed(np.nan_to_num(shades, nan=_BLANK), colours, title, rows=12)
    height, pen = min(picture.height - _TITLE - _MARGIN, 400), ImageDraw.Draw(picture)
    scale = np.linspace(_SHADES - 1, 0, height).astype(np.uint8)[:, None].repeat(20, axis=1)
    picture.paste(Image.frombytes("P", (20, height), scale.tobytes()), (left, _TITLE))
    for tick in MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(low, high):
        if low <= tick <= high:
            y = _TITLE + (high - tick) / (high - low) * (height - 1)
            pen.line([left + 20, y, left + 25, y], _INK)
            _write(pen, left + 29, y, f"{tick:.8g}")
    return _png(picture)


def _class_picture(probabilities: np.ndarray, title: str, classes: Sequence[str]) -> bytes:
    """A PNG of the likeliest class at each pixel of (lines, samples, classes), grey where NaN."""
    colours = np.array([ImageColor.getrgb(colour) for colour in COLOURS[:7]])
    if len(classes) > len(colours):
        shades = np.linspace(0, 1, min(len(classes), _SHADES))
        colours = matplotlib.colormaps["turbo"](shades, bytes=True)[:, :3]
    best = np.where(np.isnan(probabilities[..., 0]), _BLANK, probabilities.argmax(axis=2) % _SHADES)
    picture, left = _framed(best, colours, title, rows=len(classes))
    pen = ImageDraw.Draw(picture)
    for i, name in enumerate(classes):
        y = _TITLE + i * _ROW
        pen.rectangle([left, y, left + 16, y + 16], i % _SHADES)
        _write(pen, left + 24, y + 8, " ".join(name.split()))
    return _png(picture)


def _framed(entries: np.ndarray, colours: np.ndarray, title: str, rows: int) -> tuple[Image.Image, int]:
    """The map under its title, with room for a key of so many rows, and where that key starts."""
    zoom, title = max(1, SIDE // max(entries.shape)), " ".join(title.split())
    entries = entries.astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1)
    height, width = entries.shape
    shown, font = _lettered(title)
    size = (
        max(width + _KEY, round(font.getlength(shown))) + 2 * _MARGIN,
        max(height, rows * _ROW) + _TITLE + _MARGIN,
    )
    picture, palette = Image.new("P", size, _PAPER), np.zeros((256, 3), np.uint8)
    palette[: len(colours)], palette[_BLANK], palette[_PAPER] = colours, 225, 255
    picture.putpalette(palette.tobytes())
    picture.paste(Image.frombytes("P", (width, height), entries.tobytes()), (_MARGIN, _TITLE))
    _write(ImageDraw.Draw(picture), _MARGIN, _TITLE / 2, title)
    return picture, width + 2 * _MARGIN


def _write(pen: ImageDraw.ImageDraw, x: float, y: float, text: str) -> None:
    shown, font = _lettered(text)
    pen.text((x, y), shown, _INK, font, anchor="lm")


@lru_cache(maxsize=256)
def _lettered(text: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text and a font for it. Where this machine has none, the letters' codes tell names apart."""
    if font := font_for(text):
        return text, ImageFont.truetype(font, 15)
    return _lettered(text.encode("ascii", "backslashreplace").decode())


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
