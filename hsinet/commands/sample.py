"""``hsinet sample``: choose the samples to send to the lab. It imports torch only to load a model of ``train``."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.sampling import (
    MOST_PICKS,
    SamplingGuide,
    pick_samples,
    sample_pool,
    usable_scans,
)
from hsinet.commands import get_model
from hsinet.config import as_list
from hsinet.data.columns import relatives_column
from hsinet.errors import InputError, check_integer, first_few
from hsinet.formats.tables import write_table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.formats.tables.write import check_suffix
from hsinet.runs.folder import read_ranking, run_files
from hsinet.runs.replacing import Output, read_provenance


@dataclass
class Sampled:
    """The result of :func:`hsinet.sample`.

    Attributes:
        picks: A row for each sample to send to the lab, the most useful first.
        summary: A few sentences that describe the picks.
        notes: Messages about how the table was read, and about samples that were left out.
    """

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
    """Choose the samples whose lab values would improve a calibration most.

    Args:
        table: The scans to choose from, as a file or a DataFrame. Repeat scans count as one sample.
        n: The number of samples to pick.
        model: An earlier run, or its folder. With a run of ``train``, spectra unlike its training spectra are
            preferred. With a run of ``select``, families that are near the cut-off for selection are preferred.
        target: The columns of lab values that the table already has. By default they are the model's targets, or else
            the columns of ``join``. Samples with those values are picked only if no others are left.
        group: The column of groups to spread the picks over. By default it is a column named like family or clone.
            ``"none"`` ignores groups.
        id, join, sheet, where, encoding: How the table is read, as for :func:`hsinet.train`.
        config_dir: A folder of your own Hydra configs, if the model is your own.
        out: The table of picks to write.
        overwrite: Whether a file at ``out`` may be replaced even if it is not exactly what ``sample`` wrote.

    Returns:
        The result, whose ``.picks`` has a row for each chosen sample, the most useful first.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=6, trees=4, bands=20).table
        >>> sample(table, 6).picks["group"].nunique()
        6
    """
    count = check_integer("-n", n, most=MOST_PICKS)
    given = TableInput(table, id, join, sheet, where, encoding)
    output = None
    if out is not None:
        check_suffix(out)
        output = Output(out, "sample", overwrite, [*given.sources, *run_files(model)])
    guide = _read_guide(model, config_dir)
    scans = given.read()
    is_guessed = guide.ranking is None and not group
    column = relatives_column(scans) if is_guessed else guide.group_column(scans, group)
    scans = usable_scans(scans)
    samples, pool = sample_pool(scans, guide, column, group, as_list(target))
    if count > len(samples):
        raise InputError(f"-n {count} is more than the {len(samples):,} samples in {scans.source}. Lower -n.")
    picked, isolated = pick_samples(pool, count)
    if len(isolated):
        scans.note(
            "These samples were not picked, because their spectra are unlike any other. Check their scans: "
            f"{first_few(samples['id'].iloc[isolated])}."
        )
    repeated = np.count_nonzero(pool.assayed[picked])
    if repeated:
        scans.note(
            f"Too few samples are new: the last {repeated:,} picks have lab values already, or were trained on."
        )
    picks = samples.iloc[picked].reset_index(drop=True)
    picks.insert(1, "order", np.arange(1, count + 1))
    if output:
        with output.writing() as draft:
            write_table(picks, draft)
    return Sampled(picks, _summary_sentences(picks, samples, column), scans.notes)


def _read_guide(run: Any, config_dir: Path | str | None) -> SamplingGuide:
    """Return what steers the picks: the ranking of a ``select`` run, the model of a ``train`` run, or nothing."""
    is_folder = isinstance(run, str | Path)
    if config_dir is not None and not is_folder:
        raise InputError("--config-dir is for the run folder of --model. Leave it out.")
    if run is None:
        return SamplingGuide()
    ranking = read_ranking(Path(run)) if is_folder else None
    if ranking is not None:
        flags = (read_provenance(Path(run)) or {}).get("flags", {})
        return SamplingGuide(None, ranking, flags.get("group"), as_list(flags.get("target")))
    if hasattr(run, "ranking"):
        ranking = run.family_ranking if len(run.family_ranking) else run.ranking
        return SamplingGuide(
            None, ranking.set_index("group"), run.lab.trial.factors.group, run.lab.trial.traits
        )
    from hsinet.inference.predictor import Predictor

    model = get_model(run, config_dir)
    if not isinstance(model, Predictor):
        raise InputError(
            "This model of select comes without its ranking.csv. Give --model the whole run folder, as in "
            "--model runs/select."
        )
    return SamplingGuide(model, targets=model.targets)


def _summary_sentences(picks: pd.DataFrame, samples: pd.DataFrame, column: str | None) -> str:
    """Describe the ``picks`` among all ``samples`` in a few sentences. ``column`` is the column of groups, if any."""
    words = f"Picked {len(picks):,} of {len(samples):,} samples"
    if column is not None:
        words += f", from {picks['group'].nunique():,} of the {samples['group'].nunique():,} in {column!r}"
    if "distance" in picks:
        # A distance above 1 means that a spectrum is unlike the model's training spectra.
        picked_outside = (picks["distance"] > 1).sum()
        all_outside = (samples["distance"] > 1).sum()
        subject = (
            f"They include {picked_outside:,} of the {all_outside:,} that are" if all_outside else "None is"
        )
        words += f". {subject} unlike the model's training spectra"
    if "chance_top" in picks and picks["chance_top"].notna().any():
        chances = picks["chance_top"]
        words += f". Their families' chances of being among the best are {chances.min():.0%} to {chances.max():.0%}"
    return f"{words}. The most useful come first."
