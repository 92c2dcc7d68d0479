"""Join the rows of many scans into one table, on one scale and one wavelength axis."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.errors import InputError, some
from hsinet.formats.bands import Bands, are_numbered
from hsinet.formats.scan_files import IdPattern
from hsinet.formats.stored.extract_record import Record, ScanRows
from hsinet.imaging.indices import INDICES, check_scale, describe_bands, index_bands
from hsinet.imaging.regions import SAMPLE_KEPT, WHOLE_KEPT

_LEAST_OVERLAP = 0.9  # of the table's range, that a scan with other wavelengths must cover

WAITING = "The masks are a guess, so the spectra stay empty until the scan is reviewed."


@dataclass
class Extracted:
    """The result of ``extract``. ``failures`` holds the reason for each scan that is not in ``table``."""

    table: pd.DataFrame
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    contact_sheet: Path | None = None
    maps: list[Path] = field(default_factory=list)  # the indices' maps, if they were asked for

    def _repr_html_(self) -> str:
        from markupsafe import Markup

        lines = (Markup("<p>{}</p>").format(line) for line in [*self.failures.values(), *self.notes])
        table = self.table.to_html(max_rows=12, max_cols=14, index=False, show_dimensions=True)
        return table + "".join(lines)

    def failure_list(self) -> str:
        reasons = list(self.failures.values())
        if len(reasons) == 1 and self.table.empty:
            return reasons[0]
        return "\n  ".join([f"{len(reasons)} file{'s' * (len(reasons) > 1)} could not be used:", *reasons])


def joined(
    record: Record, done: Mapping[str, ScanRows], failed: Mapping[str, str], every_band: bool = False
) -> Extracted:
    """One table of the rows of all scans. A scan that cannot share it with most others counts as a failure.

    Bands that hold no data are left out, unless ``every_band`` is asked for.
    """
    failures = dict(failed)
    scans = {name: done[name] for name in record.sources if name in done}
    pattern = IdPattern(record.id_pattern) if record.id_pattern else None
    parts = {}
    for name in list(scans):
        try:
            parts[name] = pattern.parts(record.sources[name].file) if pattern else {}
        except InputError as error:
            failures[name] = str(error)
            del scans[name]
    if not scans:
        return Extracted(pd.DataFrame(), failures, list(record.notes))
    wavelengths, odd = _common_axis(record, scans)
    failures |= odd
    scans = {name: rows for name, rows in scans.items() if name not in odd}
    root = os.path.commonpath([record.sources[name].file.parent for name in record.sources])
    of_pixels = all(rows.pixel_spectra is not None for rows in scans.values())
    facts = []
    spectra = []
    said = defaultdict(list)  # for each note, the scans that have it
    # A colour that shares its plain name with another in one mask has its full name in all.
    every_row = (row for rows in scans.values() for row in rows.facts)
    full_names = {row["paint"]: row["label"] for row in every_row if "paint" in row and "_" in row["region"]}
    for name, rows in scans.items():
        named = dict(parts[name])
        scan_id = named.pop("id", name)
        file = record.sources[name].file.relative_to(root).as_posix()
        for row in map(dict, rows.facts):
            if row.get("paint") in full_names:
                row["region"] = row["label"] = full_names[row["paint"]]
            region = row.pop("region")
            if "well" in row:
                named.setdefault("tray", scan_id)
            if clash := named.keys() & {"file", "quantity", *row, *record.settings.get("indices", ())}:
                raise InputError(
                    f"--id-pattern names {some(clash)}, a column that extract writes. Rename the part."
                )
            row_id = f"{scan_id}_{region}" if region else scan_id
            facts.append({"id": row_id, "file": file, **named, **row, "quantity": rows.quantity})
        values = rows.spectra if rows.pixel_spectra is None else rows.pixel_spectra[:, None]
        if not len(values):
            values = np.empty((0, 1, len(wavelengths)), values.dtype)
        elif not np.array_equal(rows.wavelengths, wavelengths):
            values = np.apply_along_axis(partial(np.interp, wavelengths, rows.wavelengths), 2, values)
            said["Spectra are interpolated to the wavelengths that the scans share."].append(name)
        spectra.append(values)
        for note in rows.notes:
            said[note].append(name)
    block = np.concatenate(spectra)
    if not len(block):
        raise InputError("No scan has a pixel to draw. Extract without pixels=, and check the masks.")
    if not every_band and (lacking := _lacking_bands(block)).any():
        listed = some(Bands.of(wavelengths[lacking]).headers)
        said[f"{lacking.sum()} bands are left out, as scans have no data in them: {listed}."] = list(scans)
        block = block[..., ~lacking]
        wavelengths = wavelengths[~lacking]
    first = next(iter(scans.values()))
    tissues = [""] if of_pixels else first.tissues
    headers = [header for tissue in tissues for header in Bands.of(wavelengths, tissue).headers]
    described = _pixel_facts(pd.DataFrame(facts), scans) if of_pixels else pd.DataFrame(facts)
    if indices := record.settings.get("indices"):
        source = record.sources[next(iter(scans))].file if len(scans) == 1 else "the scans"
        described = described.assign(
            **_index_columns(indices, block, tissues, wavelengths, first.quantity, source)
        )
        said[describe_bands(indices, wavelengths)] = list(scans)
    table = pd.concat([described, pd.DataFrame(block.reshape(len(block), -1), columns=headers)], axis=1)
    summary = (
        f"Read {len(scans)} of {len(record.sources)} files into {len(table)} row{'s' * (len(table) != 1)}: "
        f"{first.quantity}, {len(wavelengths)} bands from {wavelengths[0]:g} to {wavelengths[-1]:g}"
        f"{'' if are_numbered(wavelengths) else ' nm'}."
    )
    notes = told_once(said, len(scans))
    if SAMPLE_KEPT in said and WHOLE_KEPT in said:
        notes.append(
            f"The scans differ: {len(said[SAMPLE_KEPT]):,} are cut from their background and "
            f"{len(said[WHOLE_KEPT]):,} are whole, as the column roi says. If they should be alike, check the "
            "masks, and name roi=foreground or roi=whole."
        )
    if waiting := len(said.get(WAITING, ())):
        notes.append(f"Waiting for hsinet review: {waiting:,} of {len(scans):,} scans.")
    return Extracted(table, failures, [summary, *record.notes, *notes])


def _index_columns(
    names: list[str],
    spectra: np.ndarray,
    tissues: list[str],
    wavelengths: np.ndarray,
    quantity: str,
    source: object,
) -> dict[str, np.ndarray]:
    """Each index of each tissue's spectrum, by its header. ``spectra`` is (rows, tissues, bands)."""
    columns = {}
    for name in names:
        values = spectra[..., index_bands(name, wavelengths, quantity, source)]
        check_scale(name, values, source)
        for tissue, column in zip(tissues, INDICES[name].of(values).T, strict=True):
            columns[f"{tissue}_{name}" if tissue else name] = column
    return columns


def _pixel_facts(regions: pd.DataFrame, scans: Mapping[str, ScanRows]) -> pd.DataFrame:
    """A row for each drawn pixel, from the facts of the scans' regions. What counts a region's pixels is dropped."""
    counts = [name for name in regions if name == "pixels" or name.endswith("_pixels")]
    drawn: Sequence[np.ndarray] = [rows.pixel_places for rows in scans.values()]  # type: ignore[misc]
    sizes = list(map(len, drawn))
    places = np.concatenate(drawn)
    firsts = np.cumsum([0, *(len(rows.facts) for rows in scans.values())])[:-1]
    facts = regions.drop(columns=counts).take(places[:, 0] + firsts.repeat(sizes)).reset_index(drop=True)
    if any(tissues := next(iter(scans.values())).tissues):
        facts["tissue"] = pd.array(tissues, str).take(places[:, 1])
    scan = pd.array(list(scans), str).repeat(sizes)
    return facts.assign(pixel_scan=scan, pixel_line=places[:, 2], pixel_sample=places[:, 3])


def told_once(said: Mapping[str, list[str]], scans: int) -> list[str]:
    """Each note, after the names of the scans that it is about, unless those are all."""
    return [note if len(names) == scans else f"{some(names)}: {note}" for note, names in said.items()]


def _lacking_bands(spectra: np.ndarray) -> np.ndarray:
    """Of (rows, tissues, bands), the bands that any spectrum lacks; if those are over half, that all lack."""
    gaps = np.isnan(spectra).reshape(-1, spectra.shape[2])
    gaps = gaps[~gaps.all(axis=1)]
    return gaps.any(axis=0) if gaps.any(axis=0).mean() <= 0.5 else gaps.all(axis=0)


def _common_axis(record: Record, scans: Mapping[str, ScanRows]) -> tuple[np.ndarray, dict[str, str]]:
    """The commonest wavelengths, cut to what the rest cover, and why some scans cannot be put on them."""

    def kind(name: str) -> str:
        rows = scans[name]
        tissues = f" of {' and '.join(rows.tissues)}" if any(rows.tissues) else ""
        return rows.quantity.replace("relative", "relative values") + tissues

    kinds = Counter(map(kind, scans))
    usual = max(
        kinds, key=lambda text: (not text.startswith("relative"), kinds[text], text.startswith("reflectance"))
    )
    odd = {
        name: f"{record.sources[name].file} gives {kind(name)}, and other scans give {usual}. "
        "One table holds one scale: extract this file on its own, or supply any references that are missing."
        for name in scans
        if kind(name) != usual
    }
    first_with: dict[frozenset[str], str] = {}  # a set of names, and the first scan that has it
    for name, rows in scans.items():
        first = first_with.setdefault(frozenset(rows.band_names), name)
        if rows.band_names != scans[first].band_names:
            odd[name] = (
                f"{record.sources[name].file} has the bands {some(rows.band_names)}, and {first} has them in "
                "another order. Extract each on its own, with band_wavelengths=."
            )
    axes = {name: rows.wavelengths for name, rows in scans.items() if name not in odd}
    axis = np.frombuffer(Counter(nm.tobytes() for nm in axes.values()).most_common(1)[0][0])
    common = np.ones(len(axis), bool)
    for name, nm in axes.items():
        covered = common & (axis >= nm[0]) & (axis <= nm[-1])
        if covered.mean() >= _LEAST_OVERLAP:
            common = covered
        else:
            odd[name] = (
                f"{record.sources[name].file} runs from {nm[0]:g} to {nm[-1]:g} nm, and other scans from "
                f"{axis[0]:g} to {axis[-1]:g} nm. Extract it on its own, or keep a shared range with "
                "wavelengths=."
            )
    return axis[common], odd
