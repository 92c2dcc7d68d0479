"""``hsinet sample``: choose the scans to send to the lab. Without a ``train`` run, it needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.sampling import (
    MOST_PICKS,
    Guide,
    pick,
    sample_pool,
    usable_scans,
)
from hsinet.commands import model_of
from hsinet.config import as_list
from hsinet.data.columns import relatives_column
from hsinet.errors import InputError, some, whole
from hsinet.formats.tables import write_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.formats.tables.write import check_suffix
from hsinet.runs.folder import read_ranking, run_files
from hsinet.runs.replacing import Output, read_provenance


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
    count = whole("-n", n, most=MOST_PICKS)
    given = TableInput(table, id, join, sheet, where, encoding)
    output = None
    if out is not None:
        check_suffix(out)
        output = Output(out, "sample", overwrite, [*given.sources, *run_files(model)])
    guide = _guide(model, config_dir)
    scans = given.read()
    column = (
        guide.group_column(scans, group) if guide.ranking is not None or group else relatives_column(scans)
    )
    scans = usable_scans(scans)
    samples, pool = sample_pool(scans, guide, column, group, as_list(target))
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


def _guide(run: Any, config_dir: Path | str | None) -> Guide:
    is_folder = isinstance(run, str | Path)
    if config_dir is not None and not is_folder:
        raise InputError("--config-dir is for the run folder of --model. Leave it out.")
    if run is None:
        return Guide()
    if is_folder and (ranking := read_ranking(Path(run))) is not None:
        flags = (read_provenance(Path(run)) or {}).get("flags", {})
        return Guide(None, ranking, flags.get("group"), as_list(flags.get("target")))
    if hasattr(run, "ranking"):
        ranking = run.family_ranking if len(run.family_ranking) else run.ranking
        return Guide(None, ranking.set_index("group"), run.lab.trial.factors.group, run.lab.trial.traits)
    from hsinet.inference.predictor import Predictor

    model = model_of(run, config_dir)
    if not isinstance(model, Predictor):
        raise InputError(
            "This model of select comes without its ranking.csv. Give --model the whole run folder."
        )
    return Guide(model, targets=model.targets)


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
