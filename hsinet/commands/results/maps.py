"""``hsinet predict RUN cube.hdr --out map.hdr``: a model's answer at every pixel under a mask."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hsinet.commands.extract import File, choose_centroids, scan_settings, scan_use, with_implied_roi
from hsinet.commands.results.outputs import Output
from hsinet.commands.settings.idle import refuse_idle
from hsinet.errors import InputError, some
from hsinet.extraction.batch import Extraction
from hsinet.formats.bands import Bands
from hsinet.formats.cubes.envi import writing_envi
from hsinet.formats.cubes.files import check_free, open_cube
from hsinet.formats.locks import claim
from hsinet.formats.scan_files import Source, find_scans
from hsinet.formats.stored.extract_record import Record, record_folder
from hsinet.imaging.means import bridge_gaps
from hsinet.imaging.pixel_maps import PixelMap
from hsinet.imaging.regions import Segmentation
from hsinet.imaging.scan import Scan
from hsinet.parallel.launcher import cores, local
from hsinet.progress import log, progress
from hsinet.report.maps import SIDE, class_picture, value_picture

if TYPE_CHECKING:
    from hsinet.models.inference.predictor import PixelModel, Predictor

_PLACE_FIELDS = (
    "map info",
    "coordinate system string",
    "projection info",
    "pixel size",
    "x start",
    "y start",
)
_SAMPLE_LINES = 8


def write_maps(
    model: "Predictor",
    scan_path: File,
    out: File,
    *,
    white: File | None = None,
    dark: File | None = None,
    mask: File | None = None,
    centroids: File | None = None,
    overrides: Sequence[str] | None = None,
    overwrite: bool = False,
    config_dir: File | None = None,
) -> list[Path]:
    """Write the ENVI map ``out`` and a PNG per layer, under the mask of ``roi=``. Returns their names.

    ``scan_path`` is a cube, a folder, or a table that ``extract`` wrote, which brings its own settings and
    corrections. ``{scan}`` in ``out`` stands for each cube's name. A model of heartwood or sapwood implies
    ``roi=disc``, and each of its targets is drawn on its own tissue.
    """
    model, left_out = _of_single_tissues(model)
    if Path(scan_path).is_file() and record_folder(Path(scan_path)).is_dir():
        if any((white, dark, mask, centroids, overrides)):
            raise InputError(f"{scan_path} is mapped as it was extracted. Leave out references and settings.")
        with claim(Path(scan_path).resolve()):
            extraction = Extraction.open(scan_path, config_dir)
        scans = [name for name in extraction.scans if extraction.corrections(name).verdict != "rejected"]
        rejected = [name for name in extraction.scans if name not in scans]
        notes = [f"Scans that were rejected in review get no map: {some(rejected)}."] if rejected else []
    else:
        overrides = with_implied_roi(model.tissues, overrides, mask, centroids)
        config = scan_settings(overrides, config_dir, mask, centroids)
        sources, notes = find_scans([scan_path], white, dark, mask)
        refuse_idle(overrides, [scan_use(config, sources.values(), centroids, maps=True)])
        extraction, scans = Extraction(Record(config, sources, notes=notes), None), list(sources)
    outs = _map_files(extraction.record.sources, scans, scan_path, out)
    if extraction.has_centroids and not extraction.table:
        choose_centroids(extraction, centroids)
    files, failures = [], []
    for name, file in outs.items():
        try:
            files += _write_map(model, extraction, name, file, overwrite, notes)
        except InputError as error:
            failures.append(str(error))
    if files:
        notes += [*left_out, "A model that learnt from mean spectra is less exact on single pixels."]
        for note in dict.fromkeys(notes):
            log.info(note)
    if failures:
        count = [f"{len(failures)} of {len(outs)} scans got no map:"] if len(outs) > 1 else []
        raise InputError("\n  ".join([*count, *dict.fromkeys(failures)]))
    return files


def _of_single_tissues(model: "Predictor") -> tuple["Predictor", list[str]]:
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


def _map_files(
    sources: Mapping[str, Source], scans: Sequence[str], named: File, out: File
) -> dict[str, Path]:
    if not scans or any(sources[name].kind != "cube" for name in scans):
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
    if taken := [file for file in files.values() if file.resolve().with_suffix("") in stems]:
        raise InputError(f"{taken[0]} is part of the scan itself. Choose another --out.")
    return files


def _cube_files(source: Source) -> list[Path]:
    return [file for file in (source.file, source.white, source.dark) if file]


def _write_map(
    model: "Predictor", extraction: Extraction, name: str, out: Path, overwrite: bool, notes: list[str]
) -> list[Path]:
    """One scan's map and pictures. What there is to tell of the scan joins ``notes``."""
    source = extraction.record.sources[name]
    cubes = [open_cube(file) for file in _cube_files(source)]
    check_free(out, overwrite=True, sources=cubes)
    output = Output(out, "predict", overwrite, inputs=[source.mask])
    scan = extraction.scan(name)
    found = extraction.recipe.segment(source, scan, extraction.corrections(name))
    models, maps = zip(*_layers(model, scan, found), strict=True)
    names = [name for each in models for name in each.names]
    notes += [*scan.notes, *(f"{name!r}: {note}" for note in found.notes)]
    pictures = _picture_files(out, models)
    output.check([out.with_suffix(".img"), *pictures])
    fields = {key: value for key, value in cubes[0].header.fields.items() if key in _PLACE_FIELDS}
    fields |= {"band names": names, "data ignore value": "nan"}
    with output.writing() as draft:
        with writing_envi(draft, (*scan.shape, len(names)), np.float32, fields) as append:
            for piece in _pieces(scan, maps):
                append(piece)
        step = math.ceil(max(scan.shape) / SIDE)
        shown = np.array(open_cube(draft.with_suffix(".img")).values()[::step, ::step])
        for file, png in zip(pictures, _pictures(shown, models, name), strict=True):
            draft.with_name(file.name).write_bytes(png)
    return [out, *pictures]


def _layers(model: "Predictor", scan: Scan, found: Segmentation) -> Iterator[tuple["PixelModel", PixelMap]]:
    """Each tissue's model, on that tissue where the regions have it and else on the whole mask."""
    drawn = False
    for tissue in model.tissues or [""]:
        own = [
            label
            for each in found.regions
            for name, label in each.tissues.items()
            if name == tissue.casefold()
        ]
        mask = np.isin(found.labels, own) if own else found.labels > 0
        lines = np.flatnonzero(mask.any(axis=1))
        drawn |= len(lines) > 0
        sample = [np.empty((0, len(scan.wavelengths)), np.float32)]
        for line in lines[len(lines) // _SAMPLE_LINES // 2 :: len(lines) // _SAMPLE_LINES + 1]:
            samples = np.flatnonzero(mask[line])[:: np.count_nonzero(mask[line]) // 32 + 1]
            sample.append(scan.calibrated(scan.raw(slice(line, line + 1))[0, samples], samples))
        pixels = np.concatenate(sample)
        pixel_model = model.for_pixels(
            Bands.of(scan.wavelengths), pixels[bridge_gaps(pixels, scan.wavelengths)], tissue or None
        )
        yield pixel_model, PixelMap(scan, mask, pixel_model, len(pixel_model.names), pixel_model.linear)
    if not drawn:
        raise InputError(
            f"The mask of {scan.file} is empty, so there is nothing to map. Check it with extract."
        )


def _pieces(scan: Scan, maps: Sequence[PixelMap]) -> Iterator[np.ndarray]:
    """A network spreads over the cores by itself; a linear model is given one thread for each."""
    spans, threads = scan.spans(), min(8, cores()) if all(each.linear for each in maps) else 1
    with local(threads) as pool, progress("Mapping", len(spans)) as advance:
        for piece in pool.map(lambda lines: np.concatenate([each(lines) for each in maps], axis=2), spans):
            advance(1)
            yield piece


def _picture_files(out: Path, models: Sequence["PixelModel"]) -> list[Path]:
    """One for each layer, then one for each class target."""
    files, taken = [], set()
    for title in [name for each in models for name in [*each.names, *each.classes]]:
        name = re.sub(r"[^\w.-]+", "_", title).strip("_.")[:60]
        while name.casefold() in taken:
            name += "_"
        taken.add(name.casefold())
        files.append(out.with_name(f"{out.stem}_{name}.png"))
    return files


def _pictures(values: np.ndarray, models: Sequence["PixelModel"], scan: str) -> Iterator[bytes]:
    for model in models:
        own, values = np.split(values, [len(model.names)], axis=2)
        groups = _class_layers(model)
        for i, name in enumerate(model.names):
            chance = any(layers.start <= i < layers.stop for layers in groups.values())
            yield value_picture(own[..., i], f"{name}, predicted in {scan}", (0, 1) if chance else None)
        for target, classes in model.classes.items():
            yield class_picture(own[..., groups[target]], f"{target}, likeliest in {scan}", classes)


def _class_layers(model: "PixelModel") -> dict[str, slice]:
    tasks = [part.model.task for part in model.parts]
    ends = np.cumsum([task.outputs for task in tasks])
    return {
        task.targets[0]: slice(end - task.outputs, end)
        for task, end in zip(tasks, ends, strict=True)
        if task.classes
    }
