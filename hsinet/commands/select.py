"""``hsinet select``: from a trial's lab values, relatives and spectra to a list of what to keep."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.design.factors import group_labels
from hsinet.breeding.from_table import trial_of
from hsinet.breeding.terms import Terms
from hsinet.breeding.trial import Trial
from hsinet.commands.results.blup import BlupResult
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.results.selection import Selection
from hsinet.commands.settings import selection as inputs
from hsinet.commands.settings.base_learners import library_of
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.idle import refuse_idle
from hsinet.commands.settings.trials import analysis_settings, change_of_analysis, names, screen_trial
from hsinet.commands.settings.uses import Use
from hsinet.errors import InputError, some
from hsinet.extraction.method import method_behind
from hsinet.formats.tables import Table
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.selection.decision import Decision, candidates_of, note_on_untested, untested_of
from hsinet.selection.index import Index
from hsinet.selection.relatives import Sources, groups_are_related, relatedness
from hsinet.selection.spectra_study import SpectraStudy
from hsinet.training.dispatch import dispatching
from hsinet.training.settings import TrainerSettings


def select(
    table: Source,
    target: str | Sequence[str],
    group: str,
    block: str | Sequence[str] | None = None,
    *,
    lower: str | Sequence[str] | None = None,
    weight: Mapping[str, float] | None = None,
    economic: Mapping[str, float] | None = None,
    trait_set: inputs.Sets | None = None,
    auxiliary: inputs.Sets | None = None,
    site: str | None = None,
    fixed: str | Sequence[str] | None = None,
    covariate: str | Sequence[str] | None = None,
    random: str | Sequence[str] | None = None,
    population: str | None = None,
    subject: str | None = None,
    sire: str | None = None,
    pedigree: Source | None = None,
    markers: Source | None = None,
    kinship: Source | None = None,
    numbering: str | None = None,
    ignore: str | Sequence[str] | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    fold: str | None = None,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> Selection:
    """Rank the families or trees, say which to keep and what gain to expect, and test any spectra on unseen families.

    Args:
        table: A file or a DataFrame with a row per tree or scan. It needs no spectra.
        target: The traits. Rows without a value are predicted from their spectra and relatives.
        group: The column of families.
        lower: The traits of which less is better.
        weight: Weights in the index by trait, per phenotypic standard deviation; 1 for a trait not named.
        economic: Instead, the worth of one unit of each trait.
        trait_set: Named sets of traits whose weight is doubled in turn, to see whether the choice holds.
        auxiliary: Named sets of other columns, to try beside the spectra.
        block, site, fixed, covariate, random, population, subject, ignore: As for ``blup``.
        sire, pedigree, markers, kinship, numbering: The relatives, as for ``blup``.
        id, join, sheet, where, encoding, fold, overrides, config_dir, out, overwrite: As for ``train``.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> trees = simulate_trial(families=10, trees=8, tissues=(), h2=(2, 2)).table[["family", "lignin"]]
        >>> ranking = select(trees, "lignin", "family", lower="lignin").ranking
        >>> len(ranking), int(ranking.selected.sum())
        (10, 2)
    """
    config = settings("select", overrides, config_dir)
    analysis, policy, method = analysis_settings(config), inputs.policy_of(config), inputs.method_of(config)
    device = TrainerSettings.of(config["trainer"]).device
    given = TableInput(table, id, join, sheet, where, encoding)
    terms = Terms.of(
        group, block, site=site, fixed=fixed, covariate=covariate, random=random, population=population,
        subject=subject, sire=sire, pedigree=pedigree, markers=markers, kinship=kinship, numbering=numbering,
        ignore=ignore, plots=config["plots"], encoding=encoding,
    )  # fmt: skip
    with run_folder(out, overwrite) as run:
        rows = inputs.with_usable_spectra(given.read(lab_only=names(target)), config)
        columns, sets = inputs.auxiliary_sets(rows, auxiliary or {})
        traits = list(dict.fromkeys(map(rows.column, names(target))))
        weights = inputs.trait_weights(rows, traits, names(lower), weight or {}, economic or {})

        def analyse(rows: Table) -> tuple[BlupResult, Index, np.ndarray]:
            """The trial's analysis, the index, and the names of candidates without a row."""
            lab = BlupResult.fit(trial_of(rows, traits, terms, columns), rows, analysis)
            fitted = inputs.fitted_weights(weights, lab.trial)
            index = Index.of(
                lab.trial, lab.effects, fitted, "unit" if economic else policy.index_sd, policy.keep
            )
            untested = untested_of(lab.trial, _names_before_where(given, lab.trial))
            return replace(lab, coefficients=index.coefficients), index, untested

        def without_spectra(rows: Table) -> Decision:
            lab, index, untested = analyse(rows)
            return Decision.of(lab, index, policy, untested, None)

        rows = screen_trial(
            rows, [*traits, *columns], terms, config, without_spectra, _change_of_decision, calibrates=True
        )
        lab, index, untested = analyse(rows)
        trial = lab.trial
        schemes = inputs.weight_schemes(rows, trial, weights, trait_set or {}, config)
        if len(untested):
            rows.note(note_on_untested(trial, policy.unit, untested))
        candidates = candidates_of(lab, policy.unit, untested)
        policy.check(candidates, index)

        has_spectra, related = len(trial.bands) > 0, groups_are_related(trial)
        members = inputs.outer_folds(trial, rows, fold, config) if has_spectra or related else []
        if fold and not members:
            raise InputError(
                "--fold has no effect without spectra or related groups to validate. Leave it out."
            )
        if sets and not has_spectra:
            raise InputError(f"--auxiliary has no effect, since {rows.source} has no spectra. Leave it out.")
        facts: dict[str, Any] = {
            "fold": fold,
            "several_traits": len(trial.traits) > 1,
            "tissue_pairs": lab.tissue_pairs,
        }
        facts |= {"block": terms.block, "economic": economic, "spectra": has_spectra, "folds": members}
        study = None
        if has_spectra:
            library, uses = library_of(config, trial, config_dir, rows.note, facts)
            refuse_idle(overrides, uses)
            by_family = policy.for_families(index, candidates)
            with dispatching(config["launcher"], config_dir, None) as dispatcher:
                study = SpectraStudy.run(
                    trial, lab.effects, by_family, members, library, sets, method, dispatcher
                )
            if stray := [rows.where(row) for row in trial.rows[np.flatnonzero(study.stray)]]:
                rows.note(
                    "The ranking leaves out these odd scans, whose predictions neither the lab nor relatives "
                    f"confirm: {some(stray)}. Scan them again, or assay them."
                )
        else:
            refuse_idle(overrides, [Use("select", config, facts)])

        partition, sources = [member for member in members if member.repeat == 0], None
        if related:
            sources = Sources.of(trial, lab.effects, partition, study.first_partition() if study else ())
        result = Selection(
            lab,
            Decision.of(lab, index, policy, untested, study),
            study,
            sources,
            relatedness(trial, partition, lab.factor) if members else {},
            schemes,
            scan_method=method_behind(given.sources, rows),
        )
        if run:
            result.write(run)
            flags: dict[str, Any] = {
                "target": list(weights.index),
                "lower": lower,
                "weight": weight,
                "economic": economic,
            }
            flags |= (
                terms.flags | {"trait_set": trait_set, "auxiliary": auxiliary, "fold": fold} | given.flags
            )
            run.record("select", config, flags, given.sources + terms.sources, device.type)
    return result


def _change_of_decision(given: Decision, without: Decision) -> str | None:
    """How some values change who is kept, or else the analysis."""
    name = "id" if given.policy.unit == "individuals" else "group"
    kept, otherwise = (set(decision.ranking().query("selected")[name]) for decision in (given, without))
    if kept - otherwise:
        return f"{some(sorted(kept - otherwise), 3)} would be kept"
    if otherwise - kept:
        return f"{some(sorted(otherwise - kept), 3)} would not be kept"
    return change_of_analysis(given.lab, without.lab)


def _names_before_where(given: TableInput, trial: Trial) -> np.ndarray:
    """With ``--where``, the whole table's groups, or its ids if the file of relatives names those."""
    names = None
    if given.where and trial.terms.sources:
        table = replace(given, where=None).read(quiet=True)
        by_group = trial.model.group_is in ("genotype", "family")
        names = group_labels(table, trial.terms.group) if by_group else table.ids
    return np.zeros(0, object) if names is None else pd.unique(names[pd.notna(names)])
