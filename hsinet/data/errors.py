"""The one check for data errors that every command makes before a fit, and the setting ``outliers``.

What cannot be true is refused. A value that its relatives or its spectrum contradict is named, and stops the run
only if it would change the answer. Nothing is left out unless ``outliers=drop`` asks for it, and what that leaves
out never depends on how well a spectrum predicts a value, so it cannot improve a held-out score by chance.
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
from hsinet.data.copies import crossed
from hsinet.data.spectrum_errors import Fault, find_faulty_spectra, find_stray_readings, neighbours
from hsinet.data.value_errors import Evidence, Finding, judge_values
from hsinet.errors import InputError, one_of, some
from hsinet.formats.numbers import remote_codes
from hsinet.formats.tables import Table

SPECTRA = "spectra"  # their name in ``outliers=keep:spectra``
_MOST_NAMED = 6
_RISE_OF_ERROR = 1.1  # values that raise a calibration's error by this factor change its answer

#: ``refuse``, ``drop`` or ``keep``; ``keep:NAME`` or ``drop:NAME`` for one trait or the spectra; or a list of these.
Outliers = str | Sequence[str]
#: From a table, and the same table without some values: how these change the answer, in words, or None.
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
    """The table with ``outliers`` applied to these numeric columns. A dropped value becomes an empty cell.

    Args:
        group: The columns that together name a row's relatives. Without them, one is looked for.
        places: The columns of sites and blocks.
        influence: Says how values change the command's own answer, such as its list of families.
        calibrates: Whether a calibration's error is part of the answer.
        covariates: Further columns. They may have any distribution, so only codes for missing are looked for.
    """
    table = replace(table, screened=True)
    traits = list(dict.fromkeys(map(table.column, columns)))
    names = list(dict.fromkeys([*traits, *map(table.column, covariates)]))
    _refuse_unknown_names(table, outliers, names)
    groups = _relatives(table, group)
    materials = _codes(table, material_columns(table))
    sites = _codes(table, places) if places else materials
    of_rows = Evidence(groups, sites, table.spectra, materials=materials)
    doubts = []
    for name in names:
        trait = _Trait.of(table, name, of_rows) if name in traits else _Trait.of_covariate(table, name)
        action = action_for(table, outliers, name)
        if action == "keep":
            trait.note(trait.findings >= Finding.CONTRADICTED_BY_SPECTRUM, "Kept, by outliers=keep")
            continue
        trait.note(trait.findings == Finding.UNUSUAL, "Nothing shows an error, so all are used")
        doubted = trait.findings >= Finding.CONTRADICTED_BY_SPECTRUM
        if action == "drop":
            dropped = trait.findings >= Finding.CONTRADICTED
            dropped |= trait.findings == Finding.CONFIRMED_BY_SPECTRUM
            trait.note(dropped, "Left out, by outliers=drop")
            table = trait.emptied(table, dropped)
            doubted &= ~dropped
        elif (trait.findings == Finding.CODE).any():
            raise trait.refusal(doubted, "A code for a missing value cannot be used.")
        if doubted.any():
            doubts.append((trait, doubted))
    for trait, doubted in doubts:
        change = _change(influence, table, trait.emptied(table, doubted)) if influence else None
        if calibrates and not change:
            change = trait.rise_of_error(doubted)
        if change:
            raise trait.refusal(doubted, f"That changes the answer: {change}.")
        trait.note(doubted, "That hardly changes the answer, so all are used. Check")
    return table


def screen_spectra(
    table: Table, outliers: Outliers, used: np.ndarray | bool = True, in_use: np.ndarray | None = None
) -> Table:
    """The table with ``outliers`` applied to its spectra. A dropped one becomes unscanned.

    A single reading that leaps out of its spectrum is named, and replaced by the mean of its neighbours.

    Args:
        used: (rows,) the rows that matter.
        in_use: (bands,) the bands that matter, if not all do.
    """
    action = action_for(table, outliers, SPECTRA)
    table = replace(table, screened=True)
    changes: list[tuple[tuple[Any, Any], float]] = []  # cells, and their new value
    for tissue, part in table.bands.tissues.items() if len(table.bands) else ():
        columns: slice | np.ndarray = part
        if in_use is not None and not in_use[part].all():
            table = _without_unused_gaps(table, part, in_use[part])
            if not len(columns := part.start + np.flatnonzero(in_use[part])):
                continue
        spectra, headers = table.spectra[:, columns], table.bands[columns].headers
        sound, faults = np.full(len(table), used), find_faulty_spectra(spectra)
        faults = {row: fault for row, fault in faults.items() if sound[row]}
        sound[list(faults)] = False
        if faults:
            count = f"{len(faults):,} of {len(table):,} {tissue}".rstrip()
            finding = f"{count} spectra cannot be right{_usual_range(spectra, sound)}"
            places = _first_few(faults.items(), partial(_fault_in_words, table, spectra, headers))
            _report_faults(table, action, finding, places)
            if action == "drop":
                changes.append(((list(faults), part), np.nan))
        if action != "keep" and (strays := list(find_stray_readings(spectra, sound))):
            places = _first_few(strays, partial(_reading_in_words, table, spectra, headers))
            table.note(
                "Single readings that leap out of a smooth spectrum were replaced by the mean of the bands beside "
                f"them: {'; '.join(places)}. If they are true, add {_keep_setting(SPECTRA)}."
            )
            positions = np.arange(len(table.bands))[columns]
            for row, band in strays:
                changes.append(((row, positions[band]), spectra[row, neighbours(band, len(headers))].mean()))
    if changes:
        table = replace(table, spectra=table.spectra.copy())
        for cells, value in changes:
            table.spectra[cells] = value
    return table


def action_for(table: Table, outliers: Outliers, name: str) -> str:
    """What ``outliers`` says for the column with this header, or for ``SPECTRA``: refuse, drop or keep."""
    actions = _actions(outliers)
    for subject, action in actions.items():
        if subject and (table.find(subject) or subject.casefold()) == name:
            return action
    return actions.get("", "refuse")


def _change(influence: Influence, table: Table, without: Table) -> str | None:
    try:
        return influence(table, without)
    except InputError:
        influence(table, table)  # raises again if the table is refused as it stands
        return "without them, the model cannot be fitted"


def _actions(outliers: Outliers) -> dict[str, str]:
    """The setting's actions by what they are for. The one for everything else has the key ``""``."""
    actions = {}
    for item in outliers if isinstance(outliers, list | tuple) else [outliers]:
        action, _, subject = str(item).partition(":")
        actions[subject.strip()] = one_of("outliers", action, ("refuse", "drop", "keep"))
    return actions


def _refuse_unknown_names(table: Table, outliers: Outliers, traits: Sequence[str]) -> None:
    checked = [*traits, SPECTRA] if len(table.bands) else list(traits)
    for subject in filter(None, _actions(outliers)):
        if (table.find(subject) or subject.casefold()) not in checked:
            raise InputError(
                f"outliers names {subject!r}, which is not checked here. It can name {some(checked)}."
            )


def _keep_setting(name: str) -> str:
    """The setting that vouches for one column, as a shell and Hydra need it typed."""
    if name.isascii() and name.isidentifier():
        return f"outliers=keep:{name}"
    escaped = name.replace('"', '\\"').replace("${", "\\${")
    return shlex.quote(f'outliers="keep:{escaped}"')


def _relatives(table: Table, group: Sequence[str]) -> np.ndarray | None:
    """(rows,) codes of the named groups. If no two rows share one, those of a column that is named like relatives."""
    codes = _codes(table, group)
    if codes is None or codes.max(initial=0) == len(codes) - 1:
        column = relatives_column(table)
        return None if column is None else _codes(table, [column])
    return codes


def _codes(table: Table, columns: Sequence[str]) -> np.ndarray | None:
    """(rows,) a code from 0 for each combination of these columns' cells. A row with an empty cell has its own."""
    if not columns:
        return None
    cells = [pd.factorize(table.facts[name])[0] for name in columns]
    is_empty = np.min(cells, 0) < 0
    return crossed(*cells, np.where(is_empty, np.arange(len(table)), -1))


@dataclass(frozen=True, eq=False)
class _Trait:
    """A numeric column with what was found about its values, and the words to report that."""

    table: Table
    name: str
    values: np.ndarray  # (rows,)
    findings: np.ndarray  # (rows,)
    samples: np.ndarray  # (samples,) the first row of each
    evidence: Evidence  # of the samples

    @classmethod
    def of(cls, table: Table, name: str, of_rows: Evidence) -> "_Trait":
        """Repeat scans hold copies of one value. It is judged once, so that the copies cannot confirm each other."""
        values = table.numbers(name)
        keys = np.cumsum(np.r_[True, (values[1:] != values[:-1]) | (values[1:] == 0)])
        if (groups := of_rows.groups) is not None:
            keys += np.cumsum(np.r_[False, groups[1:] != groups[:-1]])
        if table.ids is not None and not pd.Index(table.ids).is_unique:
            by_id = pd.Series(keys).groupby([table.ids, values]).transform("first").to_numpy(float)
            keys = np.where(np.isnan(by_id), keys, by_id)
        _, first, sample = np.unique(keys, return_index=True, return_inverse=True)
        evidence = of_rows.of_samples(first)
        return cls(table, name, values, judge_values(values[first], evidence)[sample], first, evidence)

    @classmethod
    def of_covariate(cls, table: Table, name: str) -> "_Trait":
        """A column whose only findings are codes for missing."""
        values = table.numbers(name)
        findings = np.where(np.isin(values, remote_codes(values)), Finding.CODE, Finding.ORDINARY)
        return cls(table, name, values, findings, np.arange(len(values)), Evidence())

    def emptied(self, table: Table, rows: np.ndarray) -> Table:
        """The table without this trait's values in the rows under the mask."""
        if not rows.any():
            return table
        values = np.where(rows, np.nan, table.numbers(self.name))
        return replace(table, facts=table.facts.assign(**{self.name: values}))

    def rise_of_error(self, rows: np.ndarray) -> str | None:
        """By how much these values would raise the error of a rough calibration, if that matters."""
        values, doubted = self.values[self.samples], rows[self.samples]
        others = np.where(self.findings[self.samples] > Finding.UNUSUAL, np.nan, values)
        expected = self.evidence.from_spectra(others)
        squares = (values - np.where(np.isnan(expected), np.nanmean(others), expected)) ** 2
        known = np.isfinite(others)
        rise = np.sqrt(squares[known | doubted].mean() / max(squares[known].mean(), 1e-300))
        words = f"a calibration's error would be about {rise:.1f} times as large"
        return words if rise > _RISE_OF_ERROR else None

    def note(self, rows: np.ndarray, outcome: str) -> None:
        if rows.any():
            self.table.note(f"{self._finding(rows)}. {outcome}: {'; '.join(self._places(rows))}.")

    def refusal(self, rows: np.ndarray, reason: str) -> InputError:
        can_drop = (self.findings[rows] >= Finding.CONTRADICTED).all()
        drop = "outliers=drop to leave them out, or " if can_drop else ""
        return InputError(
            "\n  ".join([f"{self._finding(rows)}:", *self._places(rows)])
            + f"\n{reason} Is it a code for a missing value, a lost decimal point or another unit? Correct or empty "
            f"such cells. Or add {drop}{_keep_setting(self.name)} if they are true."
        )

    def _finding(self, rows: np.ndarray) -> str:
        count = int(rows.sum())
        values = f"{count:,} {'value' if count == 1 else 'values'}"
        if (self.findings[rows] == Finding.CONTRADICTED_BY_SPECTRUM).all():
            return f"{self.name!r} has {values} far from what the spectra show"
        others = self.values[~rows & (self.findings <= Finding.UNUSUAL)]
        low, high = np.nanmin(others), np.nanmax(others)
        if ((self.values[rows] >= low) & (self.values[rows] <= high)).any():
            return f"{self.name!r} has {values} far from those of relatives and neighbours"
        return f"{self.name!r} runs from {low:g} to {high:g}, but for {values} far outside"

    def _places(self, rows: np.ndarray) -> list[str]:
        origin = self.table.joined.get(self.name, self.table.origin)
        found = list(zip(np.flatnonzero(rows), self.values[rows], strict=True))
        return _first_few(found, lambda row, value: f"{origin.where(row)}{self.table.named(row)}: {value:g}")


def _reading_in_words(table: Table, spectra: np.ndarray, headers: Sequence[str], row: int, band: int) -> str:
    return f"{table.where(row)}: {spectra[row, band]:g} at band {headers[band]}"


def _fault_in_words(table: Table, spectra: np.ndarray, headers: Sequence[str], row: int, fault: Fault) -> str:
    return f"{table.where(row)}: {fault.in_words(spectra[row], headers)}"


def _report_faults(table: Table, action: str, finding: str, places: list[str]) -> None:
    if action == "refuse":
        raise InputError(
            "\n  ".join([f"{finding}:", *places])
            + "\nIs it a dead scan, a code for a missing value or another unit? Correct or delete such rows or bands. "
            f"Or add outliers=drop to leave them out, or {_keep_setting(SPECTRA)} if they are true."
        )
    done = "Left out" if action == "drop" else "Kept"
    table.note(f"{finding}. {done}, by outliers={action}: {'; '.join(places)}.")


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


def _usual_range(spectra: np.ndarray, sound: np.ndarray) -> str:
    sample = spectra[np.flatnonzero(sound)[:1000]]
    if np.isnan(sample).all():
        return ""
    low, high = np.nanquantile(sample, [0.01, 0.99])
    return f", where the others run from about {low:.3g} to {high:.3g}"


def _first_few(found: Collection[tuple], in_words: Callable[..., str]) -> list[str]:
    """The first few things that were found, in words, and how many more there are."""
    places = [in_words(*each) for each in islice(found, _MOST_NAMED)]
    return [*places, f"and {len(found) - len(places):,} more"] if len(found) > len(places) else places
