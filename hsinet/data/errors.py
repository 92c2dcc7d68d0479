"""The setting ``outliers``: refuse, drop or keep the slips in a table's lab values and spectra."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hsinet.data.spectrum_errors import spectrum_slips
from hsinet.data.value_errors import value_slips
from hsinet.errors import InputError, one_of
from hsinet.formats.tables import Table

_MOST_NAMED = 6


def screen_values(table: Table, columns: Iterable[str], outliers: str) -> Table:
    """The table, with ``outliers`` applied to these numeric columns. A dropped value becomes an empty cell."""
    table = _screened(table, outliers)
    for name in dict.fromkeys(map(table.column, columns)):
        values = table.numbers(name)
        if not (slips := value_slips(values)).any():
            continue
        origin, rows = table.joined.get(name, table.origin), np.flatnonzero(slips)
        places = [f"{origin.where(row)}{table.named(row)}: {values[row]:g}" for row in rows[:_MOST_NAMED]]
        _report(
            table,
            outliers,
            f"{name!r} runs from {np.nanmin(values[~slips]):g} to {np.nanmax(values[~slips]):g}, but for "
            f"{len(rows):,} {'value' if len(rows) == 1 else 'values'} far outside",
            _with_rest(places, len(rows)),
            "Is it a code for a missing value, a lost decimal point or another unit? Correct or empty such cells.",
        )
        if outliers == "drop":
            table = replace(table, facts=table.facts.assign(**{name: np.where(slips, np.nan, values)}))
    return table


def screen_spectra(
    table: Table, outliers: str, used: np.ndarray | bool = True, in_use: np.ndarray | None = None
) -> Table:
    """The table, with ``outliers`` applied to its spectra. A dropped one becomes unscanned.

    Args:
        used: (rows,) the rows that matter.
        in_use: (bands,) the bands that matter, if not all do.
    """
    table, dropped = _screened(table, outliers), []
    for tissue, part in table.bands.tissues.items() if len(table.bands) else ():
        columns: slice | np.ndarray = part
        if in_use is not None and not in_use[part].all():
            table = _without_unused_gaps(table, part, in_use[part])
            if not len(columns := part.start + np.flatnonzero(in_use[part])):
                continue
        spectra, headers = table.spectra[:, columns], table.bands[columns].headers
        slips, bands = spectrum_slips(spectra)
        if not len(rows := np.flatnonzero(slips & used)):
            continue
        places = [
            f"{table.where(row)}: {_fault(spectra[row], bands[row], headers)}" for row in rows[:_MOST_NAMED]
        ]
        sound = spectra[np.flatnonzero(~slips)[:1000]]
        usual = "" if np.isnan(sound).all() else _usual_range(sound)
        _report(
            table,
            outliers,
            f"{len(rows):,} of {len(table):,} {tissue + ' ' if tissue else ''}spectra cannot be right{usual}",
            _with_rest(places, len(rows)),
            "Is it a dead scan, a code for a missing value or another unit? Correct or delete such rows or bands.",
        )
        dropped.append((rows, part))
    if outliers == "drop" and dropped:
        table = replace(table, spectra=table.spectra.copy())
        for rows, part in dropped:
            table.spectra[rows, part] = np.nan
    return table


def _without_unused_gaps(table: Table, tissue: slice, in_use: np.ndarray) -> Table:
    """The table with 0 for gaps and infinities in a tissue's unused bands. Those in use say if a row was scanned."""
    spectra = table.spectra[:, tissue]
    if np.isfinite(spectra).all():
        return table
    table = replace(table, spectra=table.spectra.copy())
    table.spectra[:, tissue][~np.isfinite(spectra) & ~in_use] = 0
    if in_use.any():
        table.spectra[np.isnan(spectra[:, in_use]).all(1), tissue] = np.nan
    return table


def _screened(table: Table, outliers: str) -> Table:
    one_of("outliers", outliers, ("refuse", "drop", "keep"))
    return replace(table, screened=True)


def _usual_range(spectra: np.ndarray) -> str:
    low, high = np.nanquantile(spectra, [0.01, 0.99])
    return f", where the others run from about {low:.3g} to {high:.3g}"


def _fault(spectrum: np.ndarray, band: int, headers: Sequence[str]) -> str:
    if np.nanmin(spectrum) == np.nanmax(spectrum):
        return f"{np.nanmax(spectrum):g} in every band"
    return f"{spectrum[band]:g} at band {headers[band]}"


def _with_rest(places: list[str], count: int) -> list[str]:
    return [*places, f"and {count - len(places):,} more"] if count > len(places) else places


def _report(table: Table, outliers: str, finding: str, places: Sequence[str], cure: str) -> None:
    if outliers == "refuse":
        choices = "Or add outliers=drop to leave them out, or outliers=keep if they are true."
        raise InputError("\n  ".join([f"{finding}:", *places]) + f"\n{cure} {choices}")
    done = "Left out" if outliers == "drop" else "Kept"
    table.note(f"{finding}. {done}, by outliers={outliers}: {'; '.join(places)}.")
