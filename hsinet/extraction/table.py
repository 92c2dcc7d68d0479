"""Join the rows of many scans into one table, on one scale and one wavelength axis."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.errors import InputError, first_few
from hsinet.formats.bands import Bands, are_numbered
from hsinet.formats.scan_files import IdPattern
from hsinet.formats.stored.extract_record import Record, ScanRows
from hsinet.imaging.indices import INDICES, check_scale, describe_bands, index_bands
from hsinet.imaging.regions import SAMPLE_KEPT, WHOLE_KEPT

_MIN_OVERLAP = 0.9  # of the table's bands: a scan with other wavelengths must cover this share

# The note of a scan that gives no spectra until it is reviewed.
WAITING = "The masks are a guess, so the spectra stay empty until the scan is reviewed."


@dataclass
class Extracted:
    """The result of ``extract``.

    Attributes:
        table: One row for each region: ``id``, the other columns, then the bands.
        failures: For each scan that is not in the table, the reason.
        notes: What was read, and what was left out.
        contact_sheet: The HTML page that shows every scan with its masks, if the table was written.
        maps: The files of the vegetation indices' maps, if those were asked for.
    """

    table: pd.DataFrame
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    contact_sheet: Path | None = None
    maps: list[Path] = field(default_factory=list)

    def _repr_html_(self) -> str:
        """The start of the table, the failures and the notes, as HTML for a notebook."""
        from markupsafe import Markup

        lines = (Markup("<p>{}</p>").format(line) for line in [*self.failures.values(), *self.notes])
        table = self.table.to_html(max_rows=12, max_cols=14, index=False, show_dimensions=True)
        return table + "".join(lines)

    def failure_message(self) -> str:
        """One message that lists why each failed file could not be used."""
        reasons = list(self.failures.values())
        if len(reasons) == 1 and self.table.empty:
            return reasons[0]
        return "\n  ".join([f"{len(reasons)} file{'s' * (len(reasons) > 1)} could not be used:", *reasons])


def join_rows(
    record: Record, done: Mapping[str, ScanRows], failed: Mapping[str, str], every_band: bool = False
) -> Extracted:
    """Join the rows of many scans into one table, with vegetation indices and notes.

    A scan whose scale or wavelengths do not fit those of most others is left out, and counted as a failure.

    Args:
        record: The extraction's files and settings, which give the order of the rows.
        done: The rows of each scan that was read, by name.
        failed: The reason for each scan that could not be read, by name.
        every_band: Keep the bands in which scans have no data.
    """
    failures = dict(failed)
    scans = {name: done[name] for name in record.sources if name in done}
    pattern = IdPattern(record.id_pattern) if record.id_pattern else None
    name_parts = {}
    for name in list(scans):
        try:
            name_parts[name] = pattern.parts(record.sources[name].file) if pattern else {}
        except InputError as error:
            failures[name] = str(error)
            del scans[name]
    if not scans:
        return Extracted(pd.DataFrame(), failures, list(record.notes))
    wavelengths, mismatched = _common_wavelengths(record, scans)
    failures |= mismatched
    scans = {name: rows for name, rows in scans.items() if name not in mismatched}
    facts = _region_facts(record, scans, name_parts)

    scans_by_note = defaultdict(list)
    blocks = []
    for name, rows in scans.items():
        values = rows.spectra if rows.pixel_spectra is None else rows.pixel_spectra[:, None]
        if not len(values):
            values = np.empty((0, 1, len(wavelengths)), values.dtype)
        elif not np.array_equal(rows.wavelengths, wavelengths):
            values = np.apply_along_axis(partial(np.interp, wavelengths, rows.wavelengths), 2, values)
            scans_by_note["Spectra are interpolated to the wavelengths that the scans share."].append(name)
        blocks.append(values)
        for note in rows.notes:
            scans_by_note[note].append(name)
    spectra = np.concatenate(blocks)  # (rows, tissues, bands)
    if not len(spectra):
        raise InputError(
            "No scan has a usable pixel to sample. Extract without pixels=, and check the masks."
        )
    if not every_band and (missing := _missing_bands(spectra)).any():
        listed = first_few(Bands.from_wavelengths(wavelengths[missing]).headers)
        scans_by_note[f"{missing.sum()} bands are left out, as scans have no data in them: {listed}."] = list(
            scans
        )
        spectra = spectra[..., ~missing]
        wavelengths = wavelengths[~missing]

    first = next(iter(scans.values()))
    tissues = first.tissues
    if all(rows.pixel_spectra is not None for rows in scans.values()):
        tissues = [""]
        facts = _pixel_facts(facts, scans)
    if indices := record.settings.get("indices"):
        source = record.sources[next(iter(scans))].file if len(scans) == 1 else "the scans"
        facts = facts.assign(**_index_columns(indices, spectra, tissues, wavelengths, first.quantity, source))
        scans_by_note[describe_bands(indices, wavelengths)] = list(scans)
    headers = [header for tissue in tissues for header in Bands.from_wavelengths(wavelengths, tissue).headers]
    table = pd.concat([facts, pd.DataFrame(spectra.reshape(len(spectra), -1), columns=headers)], axis=1)
    summary = (
        f"Read {len(scans)} of {len(record.sources)} files into {len(table)} row{'s' * (len(table) != 1)}: "
        f"{first.quantity}, {len(wavelengths)} bands from {wavelengths[0]:g} to {wavelengths[-1]:g}"
        f"{'' if are_numbered(wavelengths) else ' nm'}."
    )
    return Extracted(table, failures, [summary, *record.notes, *_batch_notes(scans_by_note, len(scans))])


def _region_facts(
    record: Record, scans: Mapping[str, ScanRows], name_parts: Mapping[str, Mapping[str, str]]
) -> pd.DataFrame:
    """The table's columns other than the bands, with a row for each region of each scan.

    ``name_parts`` holds, for each scan, the columns that ``--id-pattern`` took from its file's name.
    """
    root = os.path.commonpath([source.file.parent for source in record.sources.values()])
    # If two colours in one mask share a name, they get longer names, such as green_22b14c. Use those in all scans.
    every_row = (row for rows in scans.values() for row in rows.facts)
    long_names = {row["paint"]: row["label"] for row in every_row if "paint" in row and "_" in row["region"]}
    facts = []
    for name, rows in scans.items():
        parts = dict(name_parts[name])
        scan_id = parts.pop("id", name)
        file = record.sources[name].file.relative_to(root).as_posix()
        for row in map(dict, rows.facts):
            if row.get("paint") in long_names:
                row["region"] = row["label"] = long_names[row["paint"]]
            region = row.pop("region")
            if "well" in row:  # the scan is a tray of objects, so its id is also the default name of the tray
                parts.setdefault("tray", scan_id)
            if clash := parts.keys() & {"file", "quantity", *row, *record.settings.get("indices", ())}:
                raise InputError(
                    f"--id-pattern names {first_few(clash)}, a column that extract writes itself. "
                    "Use another name between the braces in the pattern."
                )
            row_id = f"{scan_id}_{region}" if region else scan_id
            facts.append({"id": row_id, "file": file, **parts, **row, "quantity": rows.quantity})
    return pd.DataFrame(facts)


def _batch_notes(scans_by_note: Mapping[str, list[str]], count: int) -> list[str]:
    """The notes for the user on a batch of ``count`` scans.

    The scans' own notes come first. Then one note says if ``roi=auto`` found a sample in some scans and used others
    whole, and one says how many scans still need review.
    """
    notes = attribute_notes(scans_by_note, count)
    if SAMPLE_KEPT in scans_by_note and WHOLE_KEPT in scans_by_note:
        notes.append(
            f"The scans differ: the background is left out in {len(scans_by_note[SAMPLE_KEPT]):,} and every pixel is "
            f"used in {len(scans_by_note[WHOLE_KEPT]):,}, as the column roi shows. If all should be treated alike, "
            "check the masks, and set roi=foreground or roi=whole."
        )
    if WAITING in scans_by_note:
        notes.append(f"Waiting for hsinet review: {len(scans_by_note[WAITING]):,} of {count:,} scans.")
    return notes


def _index_columns(
    names: list[str],
    spectra: np.ndarray,
    tissues: list[str],
    wavelengths: np.ndarray,
    quantity: str,
    source: object,
) -> dict[str, np.ndarray]:
    """The table's columns for the vegetation indices ``names``, by header: one for each index and tissue.

    ``spectra`` is (rows, tissues, bands). ``source`` names the scans in error messages.
    """
    columns = {}
    for name in names:
        values = spectra[..., index_bands(name, wavelengths, quantity, source)]
        check_scale(name, values, source)
        for tissue, column in zip(tissues, INDICES[name].compute(values).T, strict=True):
            columns[f"{tissue}_{name}" if tissue else name] = column
    return columns


def _pixel_facts(regions: pd.DataFrame, scans: Mapping[str, ScanRows]) -> pd.DataFrame:
    """Expand the columns of ``regions`` to one row for each sampled pixel, and add the pixel's scan and position.

    Columns that count a region's pixels are dropped.
    """
    count_columns = [name for name in regions if name == "pixels" or name.endswith("_pixels")]
    sampled: Sequence[np.ndarray] = [rows.pixel_places for rows in scans.values()]  # type: ignore[misc]
    sizes = list(map(len, sampled))
    row, tissue, line, sample = np.concatenate(sampled).T
    first_rows = np.cumsum([0, *(len(rows.facts) for rows in scans.values())])[:-1]
    facts = regions.drop(columns=count_columns).take(row + first_rows.repeat(sizes)).reset_index(drop=True)
    tissues = next(iter(scans.values())).tissues
    if any(tissues):
        facts["tissue"] = pd.array(tissues, str).take(tissue)
    scan = pd.array(list(scans), str).repeat(sizes)
    return facts.assign(pixel_scan=scan, pixel_line=line, pixel_sample=sample)


def attribute_notes(scans_by_note: Mapping[str, list[str]], count: int) -> list[str]:
    """List each note once, with the names of the scans that it applies to before it.

    A note that applies to all ``count`` scans gets no names.
    """
    return [
        note if len(names) == count else f"{first_few(names)}: {note}"
        for note, names in scans_by_note.items()
    ]


def _missing_bands(spectra: np.ndarray) -> np.ndarray:
    """A mask of the bands to drop from (rows, tissues, bands) spectra: those that are NaN in any non-empty spectrum.

    If that would be over half of the bands, only those that are NaN in every spectrum are dropped.
    """
    gaps = np.isnan(spectra).reshape(-1, spectra.shape[2])
    gaps = gaps[~gaps.all(axis=1)]
    return gaps.any(axis=0) if gaps.any(axis=0).mean() <= 0.5 else gaps.all(axis=0)


def _common_wavelengths(record: Record, scans: Mapping[str, ScanRows]) -> tuple[np.ndarray, dict[str, str]]:
    """Choose the table's wavelengths: the most common set among the scans, cut to the range that the others cover.

    Also returns, by name, the reason for each scan that cannot join the table: it has another quantity, another
    order of bands, or too little overlap.
    """

    def describe_values(name: str) -> str:
        """What a scan's spectra hold, in words, such as "reflectance of heartwood and sapwood"."""
        rows = scans[name]
        tissues = f" of {' and '.join(rows.tissues)}" if any(rows.tissues) else ""
        return rows.quantity.replace("relative", "relative values") + tissues

    kinds = Counter(map(describe_values, scans))
    # Calibrated values are preferred to relative ones. Then the majority decides, and in a tie, reflectance.
    table_kind = max(
        kinds, key=lambda text: (not text.startswith("relative"), kinds[text], text.startswith("reflectance"))
    )
    mismatched = {
        name: f"{record.sources[name].file} gives {describe_values(name)}, and other scans give {table_kind}. "
        "A table must have one scale: extract this file on its own, or supply any references that are missing."
        for name in scans
        if describe_values(name) != table_kind
    }
    first_with: dict[frozenset[str], str] = {}  # a set of names, and the first scan that has it
    for name, rows in scans.items():
        first = first_with.setdefault(frozenset(rows.band_names), name)
        if rows.band_names != scans[first].band_names:
            mismatched[name] = (
                f"{record.sources[name].file} has the bands {first_few(rows.band_names)}, and {first} has them in "
                "another order. Extract each on its own, and give its bands' wavelengths in its own order, as in "
                "'band_wavelengths=[475,560,668,717,842]'."
            )
    axes = {name: rows.wavelengths for name, rows in scans.items() if name not in mismatched}
    axis = np.frombuffer(Counter(nm.tobytes() for nm in axes.values()).most_common(1)[0][0])
    common = np.ones(len(axis), bool)
    for name, nm in axes.items():
        covered = common & (axis >= nm[0]) & (axis <= nm[-1])
        if covered.mean() >= _MIN_OVERLAP:
            common = covered
        else:
            mismatched[name] = (
                f"{record.sources[name].file} runs from {nm[0]:g} to {nm[-1]:g} nm, and other scans from "
                f"{axis[0]:g} to {axis[-1]:g} nm. Extract it on its own, or keep only a range that all "
                "scans share, with 'wavelengths=[LOW,HIGH]'."
            )
    return axis[common], mismatched
