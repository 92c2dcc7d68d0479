"""Turn one scan's file into table rows. This is the part of ``extract`` that runs in the launcher's workers."""

import hashlib
import math
import zlib
from dataclasses import dataclass, replace

import numpy as np

from hsinet.errors import InputError, first_few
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
from hsinet.imaging.scan import MAX_MASK_PIXELS, LabelSums, Scan, ScanSums, interpolate_missing_bands


@dataclass
class ScanReader:
    """Turns a scan's files into table rows, with the settings of ``extract`` and the ROI that is built from them."""

    settings: ExtractSettings
    roi: Roi

    def open(self, source: ScanFiles) -> Scan:
        """Open a scan with its references, and check that it has the bands for the requested vegetation indices."""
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

    def roi_for_scan(self, source: ScanFiles) -> Roi:
        """The region of interest for one scan. ``Mask`` and ``Plots`` get that scan's label image or polygons."""
        return replace(self.roi, file=source.mask) if isinstance(self.roi, Mask | Plots) else self.roi

    def segment(self, source: ScanFiles, scan: Scan, corrections: Corrections) -> Segmentation:
        """Find a scan's regions, apply the reviewer's corrections, and remove the pixels that were painted out."""
        if corrections.shape not in (None, scan.shape):
            raise InputError(
                f"{source.file} is {scan.shape} in lines and samples, but its corrections were made on a "
                f"scan of {corrections.shape}. Delete this scan's corrections from the .corrections folder beside "
                "the table."
            )
        if math.prod(scan.shape) > MAX_MASK_PIXELS:
            raise InputError(
                f"{source.file} has {math.prod(scan.shape):,} pixels, but masks and maps can have at most "
                f"{MAX_MASK_PIXELS:,}. Extract one spectrum for each field plot instead, for example with "
                "--plots plots.geojson, or cut the image into parts."
            )
        segmentation = self.roi_for_scan(source)(scan, corrections)
        if corrections.strokes:
            segmentation = replace(
                segmentation, labels=segmentation.labels * ~corrections.painted(scan.shape)
            )
        # If the masks have changed since they were accepted, segment again without that verdict. The scan may then
        # need review.
        if _acceptance_is_outdated(corrections, segmentation):
            return self.segment(source, scan, replace(corrections, verdict="unreviewed"))
        return segmentation

    def rows(self, source: ScanFiles, corrections: Corrections, for_saving: bool) -> ScanRows:
        """Read one cube, photograph, mosaic or spectrometer file into its table rows.

        With ``for_saving``, the rows also get a thumbnail and checksums.
        """
        if source.kind == "spectrometer":
            return self._spectrometer_rows(source)
        scan = self.open(source)
        roi = self.roi_for_scan(source)
        if isinstance(roi, Plots):
            rows = _plot_rows(source, roi.field(scan), self.settings.indices or [], for_saving)
            if not self.settings.pixels:
                return rows
            return self.add_sampled_pixels(rows, scan, self.segment(source, scan, corrections))
        segmentation = self.segment(source, scan, corrections)
        return self.add_sampled_pixels(
            image_rows(source, scan, segmentation, corrections, for_saving), scan, segmentation
        )

    def add_sampled_pixels(self, rows: ScanRows, scan: Scan, segmentation: Segmentation) -> ScanRows:
        """Return a scan's rows with a random sample of each region's pixel spectra.

        The setting ``pixels`` gives the size of the sample. Without it, the rows are returned unchanged.
        """
        if not self.settings.pixels:
            return rows
        places, spectra = _sample_pixels(scan, segmentation, rows, self.settings.pixels, self.settings.seed)
        return replace(rows, pixel_places=places, pixel_spectra=spectra)

    def _spectrometer_rows(self, source: ScanFiles) -> ScanRows:
        """Read a spectrometer file into one row for each spectrum, on the wavelengths that all its spectra cover."""
        if self.settings.pixels:
            raise InputError(
                f"{source.file} is a spectrometer file and has no pixels. Extract it on its own, without pixels=."
            )
        spectra = read_spectra(source.file, joins=self.settings.joins, splice=self.settings.splice)
        first = spectra[0]
        if any(spectrum.quantity != first.quantity for spectrum in spectra):
            raise InputError(
                f"{source.file} holds spectra of several quantities, such as reflectance and absorbance. "
                "Export each quantity to its own file."
            )
        low, high = self.settings.wavelengths or (0, np.inf)
        low = max(low, *(spectrum.wavelengths[0] for spectrum in spectra))
        high = min(high, *(spectrum.wavelengths[-1] for spectrum in spectra))
        wavelengths = first.wavelengths[(first.wavelengths >= low) & (first.wavelengths <= high)]
        if not len(wavelengths):
            raise InputError(
                f"{source.file} runs from {first.wavelengths[0]:g} to {first.wavelengths[-1]:g} nm, and no "
                "band is both within wavelengths= and common to its spectra. Give a wider range in nm, as in "
                "'wavelengths=[350,2500]'."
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


def _acceptance_is_outdated(corrections: Corrections, segmentation: Segmentation) -> bool:
    """Whether a reviewer accepted this scan, but its masks have changed since then."""
    return (
        corrections.verdict == "accepted"
        and bool(corrections.seen)
        and corrections.seen != segmentation.digest()  # `seen` is the checksum of the accepted masks
    )


def image_rows(
    source: ScanFiles, scan: Scan, segmentation: Segmentation, corrections: Corrections, for_saving: bool
) -> ScanRows:
    """Average a scan's pixels in each region of ``segmentation``, and return the table rows with their notes.

    A scan that was rejected, or that needs review, gets rows without spectra. With ``for_saving``, the rows also get
    a thumbnail and checksums.
    """
    tissues = list(segmentation.regions[0].tissues)
    labels = np.array([[region.tissues[tissue] for tissue in tissues] for region in segmentation.regions])
    means = ScanSums(
        scan, segmentation.labels, max(int(segmentation.labels.max()), labels.max()) + 1, segmentation.read
    )
    spectra = means.spectra[labels]
    notes = [*scan.notes, *segmentation.notes]
    facts = []
    if _acceptance_is_outdated(corrections, segmentation):
        corrections = replace(corrections, verdict="unreviewed")
        notes.append(
            "The masks have changed since they were accepted, and need a new verdict in hsinet review."
        )
    for region, region_labels in zip(segmentation.regions, labels, strict=True):
        row = {"region": region.name, **region.facts}
        for tissue, count in zip(tissues, means.pixels[region_labels], strict=True):
            row[f"{tissue}_pixels".lstrip("_")] = int(count)
        row["saturated_pixels"] = int(means.saturated[region_labels].sum())
        row["dead_pixels"] = int(means.dead[region_labels].sum())
        if segmentation.confidence is not None:
            row["confidence"] = round(float(segmentation.confidence), 3)
        # `sizes` has columns that say how far the reviewer's corrections are from the automatic result.
        facts.append(row | {"review": corrections.verdict} | corrections.sizes)
    notes += _left_out_notes(means)
    if corrections.verdict == "rejected":
        spectra[:] = np.nan
        notes.append("A scan that was rejected in review keeps its row, with no spectrum.")
    elif segmentation.waits:
        spectra[:] = np.nan
        notes.append(WAITING)
    elif (means.pixels[labels] == 0).any():
        notes.append("A region with no usable pixel keeps its row, with empty cells for its spectrum.")
    rows = ScanRows(facts, spectra, tissues, scan.wavelengths, scan.quantity, notes, segmentation.confidence)
    rows.band_names = _band_names(scan)
    if for_saving:
        rows.thumbnail = thumbnail(scan, segmentation)
        rows.content = content_digest(source)
        rows.masks = segmentation.digest()
        rows.plants = [[number, *box] for number, box in segmentation.editable.get("plants", {}).items()]
    return rows


def _plot_rows(source: ScanFiles, plots: Field, indices: list[str], for_saving: bool) -> ScanRows:
    """Average a mosaic's pixels in each plot, and return the table rows with their notes.

    ``indices`` names the vegetation indices, whose columns are added later. With ``for_saving``, the rows also get a
    picture of the field and a checksum.
    """
    scan = plots.scan
    picture = plots.picture() if for_saving else None
    sums = plots.measure(picture)
    means = sums.means
    facts = plots.facts(sums, indices)
    for row, *counts in zip(facts, means.pixels, means.saturated, means.dead, strict=True):
        row |= dict(zip(("pixels", "saturated_pixels", "dead_pixels"), map(int, counts), strict=True))
        row |= {"region": "", "review": "unreviewed"}
    notes = [*scan.notes, *plots.notes, *_left_out_notes(means)]
    if empty := [name for name, count in zip(plots.ids, means.pixels, strict=True) if not count]:
        notes.append(f"Plots with no pixel to average keep their rows, with no spectrum: {first_few(empty)}.")
    rows = ScanRows(facts, means.spectra[:, None], [""], scan.wavelengths, scan.quantity, notes)
    rows.band_names = _band_names(scan)
    if picture:
        rows.thumbnail = picture.jpeg()
        rows.content = content_digest(source)
    return rows


def _left_out_notes(means: LabelSums) -> list[str]:
    """Notes for the user about any saturated or dead pixels that were left out of the mean spectra."""
    notes = []
    if means.saturated.any():
        notes.append("Saturated pixels are left out, and counted in saturated_pixels.")
    if means.dead.any():
        notes.append(
            "Dead, transparent or missing pixels are left out of the bands that they lack, and counted in dead_pixels."
        )
    return notes


def _band_names(scan: Scan) -> list[str]:
    """The band names in a scan's header if it gives no wavelengths, else an empty list.

    They are used to check that all scans of a table have their bands in the same order.
    """
    if not (scan.cube and are_numbered(scan.wavelengths)):
        return []
    names = scan.cube.header.fields.get("band names", [])
    return list(names) if len(names) == len(scan.wavelengths) else []


def _sample_pixels(
    scan: Scan, segmentation: Segmentation, rows: ScanRows, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw up to ``count`` random usable pixels from each region and tissue that has a mean spectrum.

    The draw depends on ``seed`` and on the scan's file name, and not on the other scans.

    Returns:
        Each pixel's table row, tissue, line and sample, as (pixels, 4); and the (pixels, bands) spectra.
    """
    from scipy import ndimage

    random = np.random.default_rng([seed, zlib.crc32(scan.file.stem.encode(errors="replace"))])
    places = [np.empty((0, 4), np.int32)]
    spectra = [np.empty((0, len(scan.wavelengths)), np.float32)]
    boxes = ndimage.find_objects(
        segmentation.labels, max(max(region.tissues.values()) for region in segmentation.regions)
    )
    for row, tissue in np.argwhere(np.isfinite(rows.spectra).any(axis=2)):
        label = segmentation.regions[row].tissues[rows.tissues[tissue]]
        box = boxes[label - 1]
        if box is None:  # a plot that is completely covered by other plots
            continue
        lines, samples = np.nonzero(segmentation.labels[box] == label)
        candidates = random.permutation((lines + box[0].start) * scan.shape[1] + samples + box[1].start)
        where, values = _first_usable_pixels(scan, candidates, count, np.isfinite(rows.spectra[row, tissue]))
        columns = np.broadcast_arrays(row, tissue, *np.divmod(where, scan.shape[1]))
        places.append(np.column_stack(columns).astype(np.int32))
        spectra.append(values)
    return np.concatenate(places), np.concatenate(spectra)


def _first_usable_pixels(
    scan: Scan, candidates: np.ndarray, count: int, needed_bands: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Read the first ``count`` usable pixels among ``candidates``, which are flat positions in the scan.

    A pixel is usable if it has the bands in the mask ``needed_bands``, after small gaps are interpolated. Returns
    the pixels' positions, ascending, and their (pixels, bands) spectra.
    """
    taken = count
    while True:
        where = np.sort(candidates[:taken])
        values = scan.pixels(where)
        filled = values[:, needed_bands]
        usable = interpolate_missing_bands(filled, scan.wavelengths[needed_bands])
        values[:, needed_bands] = filled
        if usable.sum() >= count or taken >= len(candidates):
            earliest = candidates[:taken][np.isin(candidates[:taken], where[usable])][:count]
            kept = np.isin(where, earliest)
            return where[kept], values[kept]
        taken *= 2


def content_digest(source: ScanFiles) -> str:
    """A checksum of 256 KB from the middle of a scan's data file, which tells apart two scans of the same name."""
    file = open_cube(source.file).data if source.kind == "cube" else source.file
    with file.open("rb") as handle:
        handle.seek(file.stat().st_size // 2)
        return hashlib.sha256(handle.read(1 << 18)).hexdigest()


def file_states(source: ScanFiles) -> list[tuple[str, int, int]]:
    """The name, size and modification time of every file that a scan's rows depend on, such as its references."""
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


def try_read_rows(
    reader: ScanReader, source: ScanFiles, corrections: Corrections, for_saving: bool
) -> ScanRows | str:
    """Read a scan into its rows, or return the error's message. One bad file must not stop the rest of the batch.

    With ``for_saving``, the rows also get a thumbnail and checksums.
    """
    try:
        return reader.rows(source, corrections, for_saving)
    except Exception as error:
        reason = str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
        return reason if source.file.stem in reason else f"{source.file}: {reason}"
