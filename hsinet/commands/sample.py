"""``hsinet sample``: choose the scans to send to the lab. Without a ``train`` run, it needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.terms import group_labels
from hsinet.calibration.sampling import MOST_PICKS, Pool, pick, spectral_scores
from hsinet.data.columns import guessed_groups, lab_names, relatives_column
from hsinet.data.copies import first_rows
from hsinet.data.samples import Rows, complete_rows, group_names, note_repeats, shared_by_scans
from hsinet.data.spectrum_errors import find_faulty_spectra
from hsinet.errors import InputError, some, whole
from hsinet.formats.tables import Table, write_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.formats.tables.write import check_suffix
from hsinet.runs.guide import Guide
from hsinet.runs.replacing import Output


@dataclass
class Sampled:
    """The result of ``sample``. ``picks`` has a row for each sample to assay, the most useful first."""

    picks: pd.DataFrame
    summary: str
    notes: list[str]

    def _repr_html_(self) -> str:
        return self.picks.to_html(index=False)


def sample(
    table: Source,
    n: int = 20,
    *,
    model: Any = None,
    target: str | Sequence[str] | None = None,
    group: str | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> Sampled:
    """Choose the samples whose lab values would teach a calibration most.

    Args:
        table: The scans to choose from. Repeat scans count as one sample.
        n: How many samples.
        model: A run or its folder. With one of ``train``, spectra unlike its training spectra are preferred; with
            one of ``select``, the families whose place is in doubt.
        target: Lab values that the table already has; by default the model's, or else those of
            ``join``. Those samples are not picked again.
        group: The column of groups to spread the picks over; by default one named like family or clone. Or ``"none"``.
        id, join, sheet, where, encoding: As for ``train``.
        config_dir: The configs of your own model.
        out: The table to write.
        overwrite: Replace a file at ``out`` even if it is not exactly what ``sample`` wrote there.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=6, trees=4, bands=20).table
        >>> sample(table, 6).picks["group"].nunique()
        6
    """
    count, given = whole("-n", n, most=MOST_PICKS), TableInput(table, id, join, sheet, where, encoding)
    output = None
    if out is not None:
        check_suffix(out)
        output = Output(out, "sample", overwrite, [*given.sources, *Guide.files(model)])
    guide = Guide.of(model, config_dir)
    scans = given.read()
    column = (
        guide.group_column(scans, group) if guide.ranking is not None or group else relatives_column(scans)
    )
    scans = _usable(scans)
    samples, pool = _pool(scans, guide, column, group, target)
    if count > len(samples):
        raise InputError(
            f"-n {count} is more than the {len(samples):,} samples in {scans.source}. Ask for fewer."
        )
    picked, lone = pick(pool, count)
    if len(lone):
        scans.note(
            f"Passed over as unlike any other, so look at their scans: {some(samples['id'].iloc[lone])}."
        )
    if again := np.count_nonzero(pool.assayed[picked]):
        scans.note(
            f"Too few samples are new: the last {again:,} picks have lab values already, or were trained on."
        )
    picks = samples.iloc[picked].reset_index(drop=True)
    picks.insert(1, "order", np.arange(1, count + 1))
    if output:
        with output.writing() as draft:
            write_table(picks, draft)
    return Sampled(picks, _summary(picks, samples, column), scans.notes)


def _usable(table: Table) -> Table:
    """The rows with a whole, sound spectrum. A band that most rows lack is passed over."""
    if not len(table.bands):
        table.require_spectra()
    present = np.isfinite(table.spectra)
    if not (bands := present.sum(0) > present.any(1).sum() / 2).any():
        raise InputError(f"{table.source}: no band has a value in most rows.")
    if not bands.all():
        table.note(f"Passed over {(~bands).sum():,} bands that most rows lack.")
        table, present = (
            replace(table, spectra=table.spectra[:, bands], bands=table.bands[bands]),
            present[:, bands],
        )
    faulty = np.zeros(len(table), bool)
    for part in table.bands.tissues.values():
        faulty[list(find_faulty_spectra(table.spectra[:, part]))] = True
    faults = {
        "lack a whole spectrum": ~present.all(1),
        "are dead, coded as missing or on another scale": faulty,
    }

    def wording(fault: str, rows: np.ndarray) -> str:
        return f"Left out {rows.sum():,} rows that {fault}; the first is {table.where(int(rows.argmax()))}."

    if not (usable := complete_rows(table, faults, wording)).any():
        raise InputError(f"{table.source}: no row has a whole spectrum. Delete the bands that have gaps.")
    return replace(table.take(usable), screened=True)


def _pool(
    table: Table, guide: Guide, column: str | None, group: str | None, target: str | Sequence[str] | None
) -> tuple[pd.DataFrame, Pool]:
    """The samples, as the picks' table shows them and as they are picked from. Repeat scans are averaged."""
    assayed, values = guide.assayed(table, target)
    groups = None
    if column is not None:
        guessed = group is None and guide.ranking is None
        groups = guessed_groups(table, column) if guessed else _named_groups(table, column)
    codes = Rows.of(table, values).samples(groups)
    note_repeats(table, codes)
    first = first_rows(codes)

    def by_sample(values: np.ndarray) -> np.ndarray:
        return values if len(first) == len(codes) else pd.DataFrame(values).groupby(codes).mean().to_numpy()

    samples = pd.DataFrame({"id": lab_names(table)[first], "row": table.rows[first]})
    if table.ids is None and (samples["id"] == samples["row"].astype(str)).all():
        table.note("No column names the samples, so id is the row's number, from 0. Name one with --id.")
    group_codes, novelty, doubt = np.zeros(len(first), int), None, None
    if groups is not None:
        samples["group"] = shared_by_scans(groups, codes)[first]
        group_codes = pd.factorize(samples["group"], use_na_sentinel=False)[0]
    if guide.ranking is not None:
        samples["chance_top"], doubt = guide.doubt(table, samples["group"])
    elif guide.predictor is not None:
        distance, seen = guide.novelty(table)
        samples["distance"] = novelty = by_sample(distance).ravel()
        assayed |= seen
    scores = by_sample(spectral_scores(table.spectra, table.bands))
    return samples, Pool(scores, group_codes, np.bincount(codes, assayed) > 0, novelty, doubt)


def _named_groups(table: Table, column: str) -> np.ndarray:
    return group_names(table, column) if table.find(column) else group_labels(table, column)


def _summary(picks: pd.DataFrame, samples: pd.DataFrame, column: str | None) -> str:
    words = f"Picked {len(picks):,} of {len(samples):,} samples"
    if column is not None:
        words += f", from {picks['group'].nunique():,} of the {samples['group'].nunique():,} in {column!r}"
    if "distance" in picks:
        outside = [(frame["distance"] > 1).sum() for frame in (picks, samples)]
        share = f"They include {outside[0]:,} of the {outside[1]:,} that are" if outside[1] else "None is"
        words += f". {share} unlike the model's training spectra"
    if "chance_top" in picks and picks["chance_top"].notna().any():
        chances = picks["chance_top"]
        words += f". Their chances of belonging among those kept run from {chances.min():.0%} to {chances.max():.0%}"
    return f"{words}. The most useful come first."
