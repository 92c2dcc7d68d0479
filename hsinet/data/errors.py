"""The check for data errors that every command makes before a fit, controlled by the setting ``outliers``.

A value that cannot be true is refused. A value that its relatives or its spectrum contradict is reported, and stops
the run only if it would change the result. Nothing is left out unless the user sets ``outliers=drop``. What is then
left out never depends on how well a spectrum predicts a value, so it cannot improve a held-out score by chance.
"""

import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from hsinet.data.columns import material_columns, relatives_column
from hsinet.data.copies import combination_codes
from hsinet.data.spectrum_errors import Fault, adjacent_bands, find_faulty_spectra, find_spikes
from hsinet.data.value_errors import Evidence, Finding, judge_values
from hsinet.errors import InputError, check_choice, first_few
from hsinet.formats.numbers import find_missing_codes
from hsinet.formats.tables import Table

SPECTRA = "spectra"  # the name of the spectra in ``outliers=keep:spectra``
_MAX_LISTED = 6  # rows that one message lists
_MAX_ERROR_RATIO = 1.1  # values that raise a calibration's RMSE by more than this factor change the result

#: ``refuse``, ``drop`` or ``keep``; ``keep:NAME`` or ``drop:NAME`` for one trait or the spectra; or a list of these.
Outliers = str | Sequence[str]
#: Compares a table with the same table without some values. Returns how the result changes, in words, or None.
Influence = Callable[[Table, Table], str | None]


def screen_values(
    table: Table,
    columns: Iterable[str],
    outliers: Outliers,
    group: Sequence[str] = (),
    places: Sequence[str] = (),
    influence: Influence | None = None,
    calibrates: bool = True,
    covariates: Iterable[str] = (),
) -> Table:
    """Check numeric columns for data errors, and refuse, drop or keep them as ``outliers`` says.

    Suspect values that are dropped or kept are listed in the table's notes. Refused values raise InputError.

    Args:
        table: The table to check.
        columns: The headers of the traits.
        outliers: The setting ``outliers``.
        group: The columns that together name a row's relatives. By default such a column is looked for.
        places: The columns of sites and blocks.
        influence: Says how some values change the command's own result, such as its list of families.
        calibrates: Whether a calibration's error is part of that result.
        covariates: Further columns, which may have any distribution. They are checked only for missing-value codes.

    Returns:
        The table, in which each dropped value is an empty cell.
    """
    table = replace(table, screened=True)
    traits = list(dict.fromkeys(map(table.column, columns)))
    names = list(dict.fromkeys([*traits, *map(table.column, covariates)]))
    _refuse_unknown_names(table, outliers, names)
    groups = _relative_codes(table, group)
    materials = _level_codes(table, material_columns(table))
    sites = _level_codes(table, places) if places else materials
    evidence = Evidence(groups, sites, table.spectra, materials=materials)
    suspects = []
    for name in names:
        trait = (
            _CheckedColumn.from_trait(table, name, evidence)
            if name in traits
            else _CheckedColumn.from_covariate(table, name)
        )
        action = outlier_action(table, outliers, name)
        is_suspect = trait.findings >= Finding.CONTRADICTED_BY_SPECTRUM
        if action == "keep":
            trait.note(is_suspect, "Kept, by outliers=keep")
            continue
        trait.note(trait.findings == Finding.UNUSUAL, "There is no other sign of an error, so all are used")
        if action == "drop":
            dropped = trait.findings >= Finding.CONTRADICTED
            dropped |= trait.findings == Finding.CONFIRMED_BY_SPECTRUM
            trait.note(dropped, "Left out, by outliers=drop")
            table = trait.drop_values(table, dropped)
            is_suspect &= ~dropped
        elif (trait.findings == Finding.CODE).any():
            raise trait.refusal(is_suspect, "A code for a missing value cannot be used as a measurement.")
        if is_suspect.any():
            suspects.append((trait, is_suspect))
    for trait, is_suspect in suspects:
        change = (
            _describe_influence(influence, table, trait.drop_values(table, is_suspect)) if influence else None
        )
        if calibrates and not change:
            change = trait.describe_error_increase(is_suspect)
        if change:
            raise trait.refusal(is_suspect, f"That changes the result: {change}.")
        trait.note(is_suspect, "That hardly changes the result, so all are used. Check these rows")
    return table


def screen_spectra(
    table: Table, outliers: Outliers, used: np.ndarray | bool = True, in_use: np.ndarray | None = None
) -> Table:
    """Check the spectra for data errors, and refuse, drop or keep them as ``outliers`` says.

    Unless the spectra are kept, a spike in a single band is reported and replaced by the mean of the adjacent bands.

    Args:
        table: The table to check.
        outliers: The setting ``outliers``.
        used: (rows,) mask of the rows to check.
        in_use: (bands,) mask of the bands to check; by default all.

    Returns:
        The table, in which each dropped spectrum is NaN, as if the sample had not been scanned.
    """
    action = outlier_action(table, outliers, SPECTRA)
    table = replace(table, screened=True)
    changes: list[tuple[tuple[Any, Any], float]] = []  # an index into the spectra, and the new value there
    for tissue, part in table.bands.tissues.items() if len(table.bands) else ():
        columns: slice | np.ndarray = part
        if in_use is not None and not in_use[part].all():
            table = _fill_unused_gaps(table, part, in_use[part])
            columns = part.start + np.flatnonzero(in_use[part])
            if not len(columns):
                continue
        spectra = table.spectra[:, columns]
        headers = table.bands[columns].headers
        is_valid = np.full(len(table), used)
        faults = {row: fault for row, fault in find_faulty_spectra(spectra).items() if is_valid[row]}
        is_valid[list(faults)] = False
        if faults:
            count = f"{len(faults):,} of {len(table):,} {tissue}".rstrip()
            finding = f"{count} spectra cannot be right{_describe_usual_range(spectra, is_valid)}"
            places = _describe_first_few(faults.items(), partial(_describe_fault, table, spectra, headers))
            _report_faults(table, action, finding, places)
            if action == "drop":
                changes.append(((list(faults), part), np.nan))
        spikes = [] if action == "keep" else list(find_spikes(spectra, is_valid))
        if spikes:
            places = _describe_first_few(spikes, partial(_describe_spike, table, spectra, headers))
            table.note(
                "Spikes (single readings far from an otherwise smooth spectrum) were replaced by the mean of the "
                f"bands beside them: {'; '.join(places)}. If they are true, add {_keep_setting(SPECTRA)}."
            )
            positions = np.arange(len(table.bands))[columns]
            for row, band in spikes:
                changes.append(
                    ((row, positions[band]), spectra[row, adjacent_bands(band, len(headers))].mean())
                )
    if changes:
        table = replace(table, spectra=table.spectra.copy())
        for cells, value in changes:
            table.spectra[cells] = value
    return table


def outlier_action(table: Table, outliers: Outliers, name: str) -> str:
    """Return ``refuse``, ``drop`` or ``keep``: what ``outliers`` says for the column ``name``, or for ``SPECTRA``."""
    actions = _parse_actions(outliers)
    for subject, action in actions.items():
        if subject and (table.find(subject) or subject.casefold()) == name:
            return action
    return actions.get("", "refuse")


def _describe_influence(influence: Influence, table: Table, without: Table) -> str | None:
    """Describe how a command's result differs between ``table`` and ``without``, which lacks the suspect values.

    Returns None if the result hardly changes.
    """
    try:
        return influence(table, without)
    except InputError:
        influence(table, table)  # raises again if the table is refused as it stands
        return "the model cannot be fitted if these values are left out"


def _parse_actions(outliers: Outliers) -> dict[str, str]:
    """Parse the setting ``outliers`` into ``refuse``, ``drop`` or ``keep`` by column. The key ``""`` is the default."""
    actions = {}
    for item in outliers if isinstance(outliers, list | tuple) else [outliers]:
        action, _, subject = str(item).partition(":")
        actions[subject.strip()] = check_choice("outliers", action, ("refuse", "drop", "keep"))
    return actions


def _refuse_unknown_names(table: Table, outliers: Outliers, traits: Sequence[str]) -> None:
    """Refuse an ``outliers=keep:NAME`` or ``drop:NAME`` whose name is neither one of ``traits`` nor the spectra."""
    checked = [*traits, SPECTRA] if len(table.bands) else list(traits)
    for subject in filter(None, _parse_actions(outliers)):
        if (table.find(subject) or subject.casefold()) not in checked:
            raise InputError(
                f"outliers names {subject!r}, which is not checked in this run. Name one of {first_few(checked)}, "
                "as in outliers=keep:NAME."
            )


def _keep_setting(name: str) -> str:
    """Return ``outliers=keep:NAME`` for a column, quoted so that the user can paste it into a shell."""
    if name.isascii() and name.isidentifier():
        return f"outliers=keep:{name}"
    escaped = name.replace('"', '\\"').replace("${", "\\${")
    return shlex.quote(f'outliers="keep:{escaped}"')


def _relative_codes(table: Table, group: Sequence[str]) -> np.ndarray | None:
    """Return a code (rows,) for each row's group of relatives, or None if the table shows no relatives.

    The columns in ``group`` are used if some rows share a group. Otherwise a column named like relatives is used.
    """
    codes = _level_codes(table, group)
    if codes is None or codes.max(initial=0) == len(codes) - 1:
        column = relatives_column(table)
        return None if column is None else _level_codes(table, [column])
    return codes


def _level_codes(table: Table, columns: Sequence[str]) -> np.ndarray | None:
    """Give each combination of the cells in ``columns`` a code from 0, shape (rows,); None without columns.

    A row with an empty cell gets a code of its own.
    """
    if not columns:
        return None
    cells = [pd.factorize(table.facts[name])[0] for name in columns]
    is_empty = np.min(cells, 0) < 0
    return combination_codes(*cells, np.where(is_empty, np.arange(len(table)), -1))


@dataclass(frozen=True, eq=False)
class _CheckedColumn:
    """A numeric column, the verdict on each of its values (such as ordinary or wrong), and the messages about them."""

    table: Table
    name: str
    values: np.ndarray  # (rows,)
    findings: np.ndarray  # (rows,) a `Finding` for each value
    samples: np.ndarray  # (samples,) the first row of each sample
    evidence: Evidence  # with one entry for each sample

    @classmethod
    def from_trait(cls, table: Table, name: str, row_evidence: Evidence) -> "_CheckedColumn":
        """Judge the values of the trait ``name``, given the relatives and spectra of all rows in ``row_evidence``.

        Repeat scans hold copies of one lab value. That value is judged once, so that the copies cannot confirm each
        other.
        """
        values = table.numbers(name)
        # Adjacent rows of one group with the same non-zero value count as one sample, and so do rows of one id.
        keys = np.cumsum(np.r_[True, (values[1:] != values[:-1]) | (values[1:] == 0)])
        groups = row_evidence.groups
        if groups is not None:
            keys += np.cumsum(np.r_[False, groups[1:] != groups[:-1]])
        if table.ids is not None and not pd.Index(table.ids).is_unique:
            by_id = pd.Series(keys).groupby([table.ids, values]).transform("first").to_numpy(float)
            keys = np.where(np.isnan(by_id), keys, by_id)
        _, first, sample = np.unique(keys, return_index=True, return_inverse=True)
        evidence = row_evidence.select_rows(first)
        return cls(table, name, values, judge_values(values[first], evidence)[sample], first, evidence)

    @classmethod
    def from_covariate(cls, table: Table, name: str) -> "_CheckedColumn":
        """Check the column ``name`` only for missing-value codes, such as -9999."""
        values = table.numbers(name)
        findings = np.where(np.isin(values, find_missing_codes(values)), Finding.CODE, Finding.ORDINARY)
        return cls(table, name, values, findings, np.arange(len(values)), Evidence())

    def drop_values(self, table: Table, rows: np.ndarray) -> Table:
        """Return ``table`` with this trait set to NaN where the mask ``rows`` is true."""
        if not rows.any():
            return table
        values = np.where(rows, np.nan, table.numbers(self.name))
        return replace(table, facts=table.facts.assign(**{self.name: values}))

    def describe_error_increase(self, rows: np.ndarray) -> str | None:
        """Say in words how much the values under the mask ``rows`` raise the RMSE of a quick calibration.

        Returns None if they raise it by 10% or less.
        """
        values = self.values[self.samples]
        is_suspect = rows[self.samples]
        others = np.where(self.findings[self.samples] > Finding.UNUSUAL, np.nan, values)
        expected = self.evidence.predict_from_spectra(others)
        squares = (values - np.where(np.isnan(expected), np.nanmean(others), expected)) ** 2
        known = np.isfinite(others)
        error_ratio = np.sqrt(squares[known | is_suspect].mean() / max(squares[known].mean(), 1e-300))
        words = f"a calibration's error would be about {error_ratio:.1f} times as large"
        return words if error_ratio > _MAX_ERROR_RATIO else None

    def note(self, rows: np.ndarray, outcome: str) -> None:
        """Add a note to the table that lists the values under the mask ``rows``. ``outcome`` says what was done."""
        if rows.any():
            self.table.note(
                f"{self._describe_finding(rows)}. {outcome}: {'; '.join(self._describe_rows(rows))}."
            )

    def refusal(self, rows: np.ndarray, reason: str) -> InputError:
        """Build the error that lists the values under the mask ``rows``, the ``reason`` and what the user can do."""
        can_drop = (self.findings[rows] >= Finding.CONTRADICTED).all()
        drop = "outliers=drop to leave them out, or " if can_drop else ""
        return InputError(
            "\n  ".join([f"{self._describe_finding(rows)}:", *self._describe_rows(rows)])
            + f"\n{reason} Look for a code for a missing value, a lost decimal point or another unit, and correct or "
            f"empty such cells. Or add {drop}{_keep_setting(self.name)} if they are true."
        )

    def _describe_finding(self, rows: np.ndarray) -> str:
        """Say how many values are under the mask ``rows``, and what they are far from."""
        count = int(rows.sum())
        values = f"{count:,} {'value' if count == 1 else 'values'}"
        if (self.findings[rows] == Finding.CONTRADICTED_BY_SPECTRUM).all():
            return f"{self.name!r} has {values} far from what the spectra predict"
        others = self.values[~rows & (self.findings <= Finding.UNUSUAL)]
        low, high = np.nanmin(others), np.nanmax(others)
        if ((self.values[rows] >= low) & (self.values[rows] <= high)).any():
            return f"{self.name!r} has {values} far from those of relatives and neighbours"
        return f"{self.name!r} runs from {low:g} to {high:g}, except for {values} far outside that range"

    def _describe_rows(self, rows: np.ndarray) -> list[str]:
        """List the file, line and value of the first few rows under the mask ``rows``."""
        origin = self.table.joined.get(self.name, self.table.origin)
        found = list(zip(np.flatnonzero(rows), self.values[rows], strict=True))
        return _describe_first_few(
            found, lambda row, value: f"{origin.where(row)}{self.table.named(row)}: {value:g}"
        )


def _describe_spike(table: Table, spectra: np.ndarray, headers: Sequence[str], row: int, band: int) -> str:
    """Describe one spike for a message: its file and line, its value and its band."""
    return f"{table.where(row)}: {spectra[row, band]:g} at band {headers[band]}"


def _describe_fault(table: Table, spectra: np.ndarray, headers: Sequence[str], row: int, fault: Fault) -> str:
    """Describe one faulty spectrum for a message: its file and line, and what is wrong with it."""
    return f"{table.where(row)}: {fault.describe(spectra[row], headers)}"


def _report_faults(table: Table, action: str, finding: str, places: list[str]) -> None:
    """Raise an error about faulty spectra if ``action`` is ``refuse``; otherwise note what was done with them."""
    if action == "refuse":
        raise InputError(
            "\n  ".join([f"{finding}:", *places])
            + "\nLook for a failed scan, a code for a missing value or another unit, and correct or delete such rows "
            f"or bands. Or add outliers=drop to leave the spectra out, or {_keep_setting(SPECTRA)} if they are true."
        )
    done = "Left out" if action == "drop" else "Kept"
    table.note(f"{finding}. {done}, by outliers={action}: {'; '.join(places)}.")


def _fill_unused_gaps(table: Table, tissue: slice, in_use: np.ndarray) -> Table:
    """Return the table with NaN and infinity set to 0 in those bands of one tissue that are not ``in_use``.

    A row that has no value in any band in use becomes NaN in all the tissue's bands: it is treated as not scanned.
    """
    spectra = table.spectra[:, tissue]
    if np.isfinite(spectra).all():
        return table
    table = replace(table, spectra=table.spectra.copy())
    table.spectra[:, tissue][~np.isfinite(spectra) & ~in_use] = 0
    if in_use.any():
        table.spectra[np.isnan(spectra[:, in_use]).all(1), tissue] = np.nan
    return table


def _describe_usual_range(spectra: np.ndarray, is_valid: np.ndarray) -> str:
    """Describe the range of the spectra under the mask ``is_valid``, to end a message; "" if there are none."""
    sample = spectra[np.flatnonzero(is_valid)[:1000]]
    if np.isnan(sample).all():
        return ""
    low, high = np.nanquantile(sample, [0.01, 0.99])
    return f", where the others run from about {low:.3g} to {high:.3g}"


def _describe_first_few(found: Collection[tuple], describe: Callable[..., str]) -> list[str]:
    """Describe the first few tuples of ``found`` with ``describe``, and add "and N more" for the rest."""
    places = [describe(*each) for each in islice(found, _MAX_LISTED)]
    return [*places, f"and {len(found) - len(places):,} more"] if len(found) > len(places) else places
