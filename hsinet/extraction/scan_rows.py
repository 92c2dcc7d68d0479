"""The work of ``extract`` on one scan, which any process or machine can do."""

import hashlib
import math
import zlib
from dataclasses import dataclass, replace

import numpy as np

from hsinet.errors import InputError, some
from hsinet.extraction.plots import Field, Plots
from hsinet.extraction.settings import ExtractSettings
from hsinet.extraction.table import WAITING
from hsinet.formats.bands import are_numbered
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.cubes.tiff import files_beside_tiff
from hsinet.formats.polygons import files_beside_polygons
from hsinet.formats.scan_files import ScanFiles, darks_beside
from hsinet.formats.spectrometers import read_spectra
from hsinet.formats.stored.corrections import Corrections
from hsinet.formats.stored.extract_record import ScanRows
from hsinet.imaging.indices import index_bands
from hsinet.imaging.masks import Mask
from hsinet.imaging.reflectance import open_scan
from hsinet.imaging.regions import Roi, Segmentation, thumbnail
from hsinet.imaging.scan import MOST_WHOLE_PIXELS, Means, Scan, Sums, bridge_gaps


@dataclass
class Recipe:
    """What turns a file into rows: the settings, and the ROI that is built from them."""

    settings: ExtractSettings
    roi: Roi

    def open(self, source: ScanFiles) -> Scan:
        if not source.file.is_file():
            raise InputError(f"There is no file {source.file}.")
        scan = open_scan(
            source.file,
            source.white,
            source.dark,
            wavelengths=self.settings.wavelengths,
            saturation=self.settings.saturation,
            scale=self.settings.scale,
            band_axis=self.settings.band_axis,
            band_wavelengths=self.settings.band_wavelengths,
        )
        for name in self.settings.indices or ():  # an index is refused before any pixel is read
            index_bands(name, scan.wavelengths, scan.quantity, source.file)
        return scan

    def roi_for(self, source: ScanFiles) -> Roi:
        """The ROI, with the scan's label image or polygons if it takes any."""
        return replace(self.roi, file=source.mask) if isinstance(self.roi, Mask | Plots) else self.roi

    def segment(self, source: ScanFiles, scan: Scan, corrections: Corrections) -> Segmentation:
        if corrections.shape not in (None, scan.shape):
            raise InputError(
                f"{source.file} is {scan.shape} in lines and samples, but its corrections were made on a "
                f"scan of {corrections.shape}. Delete its file in the table's .corrections folder."
            )
        if math.prod(scan.shape) > MOST_WHOLE_PIXELS:
            raise InputError(
                f"{source.file} has {math.prod(scan.shape):,} pixels, and masks and maps can have "
                f"{MOST_WHOLE_PIXELS:,}. Make a table of its plots with --plots, or cut it into parts."
            )
        found = self.roi_for(source)(scan, corrections)
        if corrections.strokes:
            found = replace(found, labels=found.labels * ~corrections.painted(scan.shape))
        if _has_lapsed(corrections, found):  # a ROI may go by the verdict
            return self.segment(source, scan, replace(corrections, verdict="unreviewed"))
        return found

    def rows(self, source: ScanFiles, corrections: Corrections, draw: bool) -> ScanRows:
        if source.kind == "spectrometer":
            return self._spectrometer_rows(source)
        scan = self.open(source)
        if isinstance(roi := self.roi_for(source), Plots):
            rows = _plot_rows(source, roi.field(scan), self.settings.indices or [], draw)
            if not self.settings.pixels:
                return rows
            return self.with_pixels(rows, scan, self.segment(source, scan, corrections))
        found = self.segment(source, scan, corrections)
        return self.with_pixels(image_rows(source, scan, found, corrections, draw), scan, found)

    def with_pixels(self, rows: ScanRows, scan: Scan, found: Segmentation) -> ScanRows:
        """The rows, with the pixels that the settings ask for."""
        if not self.settings.pixels:
            return rows
        places, spectra = _draw_pixels(scan, found, rows, self.settings.pixels, self.settings.seed)
        return replace(rows, pixel_places=places, pixel_spectra=spectra)

    def _spectrometer_rows(self, source: ScanFiles) -> ScanRows:
        if self.settings.pixels:
            raise InputError(f"{source.file} has no pixels. Extract it on its own, without pixels=.")
        spectra = read_spectra(source.file, joins=self.settings.joins, splice=self.settings.splice)
        first = spectra[0]
        if any(spectrum.quantity != first.quantity for spectrum in spectra):
            raise InputError(f"{source.file} holds spectra of several quantities. Export one to a file.")
        low, high = self.settings.wavelengths or (0, np.inf)
        low = max(low, *(spectrum.wavelengths[0] for spectrum in spectra))
        high = min(high, *(spectrum.wavelengths[-1] for spectrum in spectra))
        wavelengths = first.wavelengths[(first.wavelengths >= low) & (first.wavelengths <= high)]
        if not len(wavelengths):
            raise InputError(
                f"{source.file} runs from {first.wavelengths[0]:g} to {first.wavelengths[-1]:g} nm, and no "
                "band is both within wavelengths= and common to its spectra."
            )
        values = np.array(
            [[np.interp(wavelengths, spectrum.wavelengths, spectrum.values)] for spectrum in spectra]
        )
        facts = [
            {**spectrum.facts, "region": str(i) if len(spectra) > 1 else ""}
            for i, spectrum in enumerate(spectra, 1)
        ]
        notes = list(dict.fromkeys(note for spectrum in spectra for note in spectrum.notes))
        return ScanRows(facts, values, [""], wavelengths, first.quantity, notes)


def _has_lapsed(corrections: Corrections, found: Segmentation) -> bool:
    """Whether the scan was accepted under other masks than these."""
    return corrections.verdict == "accepted" and bool(corrections.seen) and corrections.seen != found.digest()


def image_rows(
    source: ScanFiles, scan: Scan, found: Segmentation, corrections: Corrections, draw: bool
) -> ScanRows:
    """Average a scan under its labels."""
    tissues = list(found.regions[0].tissues)
    labels = np.array([[region.tissues[tissue] for tissue in tissues] for region in found.regions])
    means = Means(scan, found.labels, max(int(found.labels.max()), labels.max()) + 1, found.read)
    spectra = means.spectra[labels]
    notes = [*scan.notes, *found.notes]
    facts = []
    if _has_lapsed(corrections, found):
        corrections = replace(corrections, verdict="unreviewed")
        notes.append("The masks have changed since they were accepted, and need a new verdict in review.")
    for region, region_labels in zip(found.regions, labels, strict=True):
        row = {"region": region.name, **region.facts}
        for tissue, count in zip(tissues, means.pixels[region_labels], strict=True):
            row[f"{tissue}_pixels".lstrip("_")] = int(count)
        row["saturated_pixels"] = int(means.saturated[region_labels].sum())
        row["dead_pixels"] = int(means.dead[region_labels].sum())
        if found.confidence is not None:
            row["confidence"] = round(float(found.confidence), 3)
        facts.append(row | {"review": corrections.verdict} | corrections.sizes)
    notes += _left_out_notes(means)
    if corrections.verdict == "rejected":
        spectra[:] = np.nan
        notes.append("A scan that was rejected in review keeps its row, with no spectrum.")
    elif found.waits:
        spectra[:] = np.nan
        notes.append(WAITING)
    elif (means.pixels[labels] == 0).any():
        notes.append("A region with no usable pixel keeps its row, with empty cells for its spectrum.")
    rows = ScanRows(facts, spectra, tissues, scan.wavelengths, scan.quantity, notes, found.confidence)
    rows.band_names = _band_names(scan)
    if draw:
        rows.thumbnail = thumbnail(scan, found)
        rows.content = content_digest(source)
        rows.masks = found.digest()
        rows.plants = [[number, *box] for number, box in found.editable.get("plants", {}).items()]
    return rows


def _plot_rows(source: ScanFiles, plots: Field, indices: list[str], draw: bool) -> ScanRows:
    """Average a mosaic under its polygons."""
    scan = plots.scan
    picture = plots.picture() if draw else None
    sums = plots.measure(picture)
    means = sums.means
    facts = plots.facts(sums, indices)
    for row, *counts in zip(facts, means.pixels, means.saturated, means.dead, strict=True):
        row |= dict(zip(("pixels", "saturated_pixels", "dead_pixels"), map(int, counts), strict=True))
        row |= {"region": "", "review": "unreviewed"}
    notes = [*scan.notes, *plots.notes, *_left_out_notes(means)]
    if empty := [name for name, count in zip(plots.ids, means.pixels, strict=True) if not count]:
        notes.append(f"Plots with no pixel to average keep their rows, with no spectrum: {some(empty)}.")
    rows = ScanRows(facts, means.spectra[:, None], [""], scan.wavelengths, scan.quantity, notes)
    rows.band_names = _band_names(scan)
    if picture:
        rows.thumbnail = picture.jpeg()
        rows.content = content_digest(source)
    return rows


def _left_out_notes(means: Sums) -> list[str]:
    notes = []
    if means.saturated.any():
        notes.append("Saturated pixels are left out, and counted in saturated_pixels.")
    if means.dead.any():
        notes.append(
            "Dead, transparent or missing pixels are left out of the bands that they lack, and counted in dead_pixels."
        )
    return notes


def _band_names(scan: Scan) -> list[str]:
    """The names of bands that have only numbers for wavelengths, so that their order can be checked."""
    names = (
        scan.cube.header.fields.get("band names", []) if scan.cube and are_numbered(scan.wavelengths) else []
    )
    return list(names) if len(names) == len(scan.wavelengths) else []


def _draw_pixels(
    scan: Scan, found: Segmentation, rows: ScanRows, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to ``count`` usable pixels of each region and tissue that has a mean, as ``ScanRows`` keeps them."""
    from scipy import ndimage

    random = np.random.default_rng([seed, zlib.crc32(scan.file.stem.encode(errors="replace"))])
    places = [np.empty((0, 4), np.int32)]
    spectra = [np.empty((0, len(scan.wavelengths)), np.float32)]
    boxes = ndimage.find_objects(found.labels, max(max(region.tissues.values()) for region in found.regions))
    for row, tissue in np.argwhere(np.isfinite(rows.spectra).any(axis=2)):
        label = found.regions[row].tissues[rows.tissues[tissue]]
        if (box := boxes[label - 1]) is None:  # a plot that lies under others
            continue
        lines, samples = np.nonzero(found.labels[box] == label)
        candidates = random.permutation((lines + box[0].start) * scan.shape[1] + samples + box[1].start)
        where, values = _first_usable(scan, candidates, count, np.isfinite(rows.spectra[row, tissue]))
        columns = np.broadcast_arrays(row, tissue, *np.divmod(where, scan.shape[1]))
        places.append(np.column_stack(columns).astype(np.int32))
        spectra.append(values)
    return np.concatenate(places), np.concatenate(spectra)


def _first_usable(
    scan: Scan, candidates: np.ndarray, count: int, live: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The places and spectra of the first ``count`` that are not saturated, with gaps in ``live`` bands bridged."""
    taken = count
    while True:
        where = np.sort(candidates[:taken])
        values = scan.pixels(where)
        bridged = values[:, live]
        usable = bridge_gaps(bridged, scan.wavelengths[live])
        values[:, live] = bridged
        if usable.sum() >= count or taken >= len(candidates):
            earliest = candidates[:taken][np.isin(candidates[:taken], where[usable])][:count]
            kept = np.isin(where, earliest)
            return where[kept], values[kept]
        taken *= 2


def content_digest(source: ScanFiles) -> str:
    """A checksum of a stretch from the middle of the scan's data."""
    file = open_cube(source.file).data if source.kind == "cube" else source.file
    with file.open("rb") as handle:
        handle.seek(file.stat().st_size // 2)
        return hashlib.sha256(handle.read(1 << 18)).hexdigest()


def file_states(source: ScanFiles) -> list[tuple[str, int, int]]:
    """The name, size and time of every file that the scan's rows depend on."""
    files = []
    darks = [file for _, file in darks_beside(source.white) if file != source.dark] if source.white else []
    for file in (source.file, source.white, source.dark, source.mask, *darks):
        if file and file.is_file():
            try:
                cube = open_cube(file)
                files += [cube.header.file, cube.data]
            except (InputError, OSError):
                files.append(file)
    files += [part for file in files for part in (*files_beside_tiff(file), *files_beside_polygons(file))]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def attempt(recipe: Recipe, source: ScanFiles, corrections: Corrections, draw: bool) -> ScanRows | str:
    """The scan's rows, or why it has none: whatever goes wrong in one file must not cost the others."""
    try:
        return recipe.rows(source, corrections, draw)
    except Exception as error:
        reason = str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
        return reason if source.file.stem in reason else f"{source.file}: {reason}"
