"""``hsinet predict RUN cube.hdr --out map.hdr``: a model's answer at every pixel under a mask."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hsinet.commands.extract import open_extraction
from hsinet.commands.model_scans import model_extraction
from hsinet.config.scans import File, ScanFlags
from hsinet.errors import InputError, some
from hsinet.extraction.batch import Extraction
from hsinet.extraction.maps import of_single_tissues, tissue_maps, write_map
from hsinet.extraction.table import told_once
from hsinet.formats.atomic import claim, destination
from hsinet.formats.cubes.files import check_free, open_cube
from hsinet.formats.scan_files import ScanFiles
from hsinet.formats.stored.extract_record import record_folder
from hsinet.inference.predictor import PixelModel, Predictor
from hsinet.progress import log
from hsinet.report.maps import Limits, map_pictures, picture_files, shared_scales, value_ranges
from hsinet.runs.replacing import Output


@dataclass
class _Map:
    """One scan's map on disk. Its pictures wait until the colour scales of the batch are known."""

    scan: str
    output: Output
    models: Sequence[PixelModel]
    ranges: np.ndarray
    files: list[Path]
    notes: list[str]

    def draw(self, scales: Sequence[Limits]) -> None:
        out = self.output.path
        pngs = map_pictures(open_cube(out.with_suffix(".img")).values(), self.models, self.scan, scales)
        with self.output.writing() as draft:
            for file, png in zip(picture_files(out, self.models), pngs, strict=True):
                draft.with_name(file.name).write_bytes(png)


def write_maps(model: Predictor, scan_path: File, out: File, flags: ScanFlags, overwrite: bool) -> list[Path]:
    """Write the ENVI map ``out`` and a PNG per layer. Returns their names.

    ``scan_path`` is a cube, a folder, or a table that ``extract`` wrote, which brings its own settings and
    corrections. Cubes are read as the model's training scans were. ``{scan}`` in ``out`` stands for each
    cube's name. Each target is drawn on its own tissue, and on one colour scale in all the pictures.
    """
    model, left_out = of_single_tissues(model)
    if Path(scan_path).is_file() and record_folder(Path(scan_path)).is_dir():
        if any((flags.white, flags.dark, flags.mask, flags.centroids, flags.overrides)):
            raise InputError(f"{scan_path} is mapped as it was extracted. Leave out references and settings.")
        with claim(Path(scan_path).resolve()):
            extraction = open_extraction(scan_path, flags.config_dir)
        names, notes = list(extraction.scans), []
    else:
        extraction = model_extraction(model, [scan_path], flags, maps=True)
        names, notes = list(extraction.record.sources), extraction.record.notes
    scans = [name for name in names if extraction.corrections(name).verdict != "rejected"]
    if rejected := [name for name in names if name not in scans]:
        notes.append(f"Scans that were rejected in review get no map: {some(rejected)}.")
        if not scans:
            raise InputError(notes[-1])
    outs = _map_files(extraction.record.sources, scans, scan_path, out)
    maps, failures = [], []
    for name, file in outs.items():
        try:
            maps.append(_map_scan(model, extraction, name, file, overwrite))
        except InputError as error:
            failures.append(str(error))
    if maps:
        scales = shared_scales([written.ranges for written in maps])
        said = defaultdict(list)
        for written in maps:
            written.draw(scales)
            for note in dict.fromkeys(written.notes):
                said[note].append(written.scan)
        notes += [*told_once(said, len(outs)), *left_out]
        if not (model.scan_method and model.scan_method.pixels):
            notes.append("A model that learnt from mean spectra is less exact on single pixels.")
        for note in dict.fromkeys(notes):
            log.info(note)
    if failures:
        count = [f"{len(failures)} of {len(outs)} scans got no map:"] if len(outs) > 1 else []
        raise InputError("\n  ".join([*count, *dict.fromkeys(failures)]))
    return [file for written in maps for file in written.files]


def _map_files(
    sources: Mapping[str, ScanFiles], scans: Sequence[str], named: File, out: File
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
    if taken := [file for file in files.values() if destination(file).with_suffix("") in stems]:
        raise InputError(f"{taken[0]} is part of the scan itself. Choose another --out.")
    return files


def _cube_files(source: ScanFiles) -> list[Path]:
    return [file for file in (source.file, source.white, source.dark) if file]


def _map_scan(model: Predictor, extraction: Extraction, name: str, out: Path, overwrite: bool) -> _Map:
    """Write one scan's map."""
    source = extraction.record.sources[name]
    cubes = [open_cube(file) for file in _cube_files(source)]
    check_free(out, overwrite=True, sources=cubes)
    output = Output(out, "predict", overwrite, inputs=[source.mask])
    scan = extraction.scan(name)
    found = extraction.recipe.segment(source, scan, extraction.corrections(name))
    models, maps = zip(*tissue_maps(model, scan, found), strict=True)
    names = [name for pixel_model in models for name in pixel_model.names]
    pictures = picture_files(out, models)
    geotiff = [out.with_suffix(".tif")] if cubes[0].header.geotags else []
    output.check([out.with_suffix(".img"), *geotiff, *pictures])
    with output.writing() as draft:
        write_map(draft, scan, maps, names, cubes[0].header)
        ranges = value_ranges(open_cube(draft.with_suffix(".img")).values())
    notes = [*scan.notes, *found.notes]
    notes += [pixel_model.conversion.note for pixel_model in models if pixel_model.conversion]
    return _Map(name, output, models, ranges, [out, *geotiff, *pictures], notes)
