"""``hsinet select``: from a trial's spectra and lab values to a ranked list of families."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hsinet.breeding.diagnostics import cross_block_accuracy
from hsinet.breeding.from_table import trial_of
from hsinet.breeding.reml import FamilyEffects
from hsinet.breeding.trial import Trial
from hsinet.commands.blup import analyse, names
from hsinet.commands.results.run_folder import run_folder
from hsinet.commands.results.selection import Selection
from hsinet.commands.settings import selection as inputs
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.idle import refuse_idle
from hsinet.datamodules.outliers import screen_values
from hsinet.evaluation.resampling import benjamini_hochberg
from hsinet.evaluation.splits import Member
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.models.inference.input_check import InputCheck
from hsinet.selection.base_learners import learner_uses, learners_of
from hsinet.selection.frcf import Stack
from hsinet.selection.model import SelectionModel
from hsinet.selection.outer_folds import FRCF, Folds, run_folds
from hsinet.selection.ranking import Index, combined, ranking
from hsinet.selection.validation import Validation, selection_frequency
from hsinet.training.engine import device


def select(
    table: Source,
    target: str | Sequence[str],
    group: str,
    block: str | None = None,
    *,
    lower: str | Sequence[str] | None = None,
    weight: Mapping[str, float] | None = None,
    trait_set: inputs.Sets | None = None,
    auxiliary: inputs.Sets | None = None,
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
    """Rank every family, and measure on held-out families how far the spectra can be trusted.

    Args:
        table: A file or a DataFrame with a row per tree or scan.
        target: The traits. Rows without a value are predicted from their spectra.
        group: The column of families.
        block: The column of field blocks.
        lower: The traits of which less is better.
        weight: Weights in the index by trait; 1 for a trait not named.
        trait_set: Named sets of traits whose weight is doubled in turn, to see whether the choice holds.
        auxiliary: Named sets of other columns, to try beside the spectra.
        id, join, sheet, where, encoding, fold, overrides, config_dir, out, overwrite: As for ``train``.
    """
    config = settings("select", overrides, config_dir)
    method = inputs.method_of(config)
    given = TableInput(table, id, join, sheet, where, encoding)
    with run_folder(out, overwrite) as run:
        rows = inputs.with_usable_spectra(given.read(), config)
        columns, sets = inputs.auxiliary_sets(rows, auxiliary or {})
        rows = screen_values(rows, [*names(target), *columns], config["outliers"])
        trial = trial_of(rows, names(target), group, block, columns)
        lab = analyse(trial, rows, block, config)
        if not len(rows.bands):
            rows.require_spectra()
        weights = inputs.trait_weights(rows, trial.traits, names(lower), weight or {})
        schemes = inputs.weight_schemes(rows, trial, weights, trait_set or {}, config)
        index = Index.of(lab.effects, trial.cells.count, weights, config["keep"])
        members = inputs.outer_folds(trial, rows, group, fold, config)
        learners = learners_of(config, trial.traits, trial.bands, config_dir, rows.note)
        facts = {"fold": fold, "several_traits": len(trial.traits) > 1, "tissue_pairs": lab.tissue_pairs}
        refuse_idle(overrides, learner_uses(config, learners, facts))

        folds, refit = run_folds(trial, lab.effects, members, learners, sets, method, config)
        validation = _validation(trial, lab.effects, members, folds, index)
        ablation = _ablation(validation, list(sets), config["seed"])
        kept = next((sets[name] for name in ablation.inputs[ablation.kept] if name in sets), [])
        features = np.hstack([refit.features, trial.auxiliary[trial.scanned][:, kept]])
        stack = Stack.fit(features, refit.lesson, method)

        taught = refit.lesson.training[trial.design.family] & trial.scanned
        input_check = InputCheck.fit(
            trial.bands, np.arange(len(trial.bands)), trial.spectra[taught], trial.design.family[taught]
        )
        headers = rows.column(group), block and rows.column(block)
        model = SelectionModel(
            trial.traits, headers, [columns[i] for i in kept], input_check, refit.library, stack, index
        )
        result = Selection(
            ranking=_decide(trial, lab.effects, model, features, folds, config["level"]),
            model=model,
            lab=lab,
            validation=validation,
            models=[name for name in folds.held_out if name not in sets],
            schemes=schemes,
            ablation=ablation,
            cross_block=cross_block_accuracy(trial, folds.by_block),
            gates=pd.concat(folds.gates, ignore_index=True),
            fold_targets=pd.concat(folds.targets, ignore_index=True),
        )
        if run:
            result.write(run)
            flags: dict[str, object] = {
                "target": trial.traits,
                "group": group,
                "block": block,
                "lower": lower,
                "weight": weight,
            }
            flags |= {"trait_set": trait_set, "auxiliary": auxiliary, "fold": fold} | given.flags
            run.record("select", config, flags, given.sources, device(config).type)
    return result


def _validation(
    trial: Trial, reference: FamilyEffects, members: Sequence[Member], folds: Folds, index: Index
) -> Validation:
    fold = np.full(folds.candidates.shape[:2], -1)
    for member in members:
        fold[member.repeat, ~member.train] = member.fold
    held = (fold >= 0).any(0)
    observed = np.where(trial.assays > 0, reference.mean + reference.blup.T, np.nan)
    predicted = {name: each[:, held] for name, each in folds.held_out.items()}
    return Validation(
        trial.families[held],
        trial.traits,
        observed[held],
        predicted,
        folds.baseline[:, held],
        fold[:, held],
        index,
    )


def _ablation(validation: Validation, sets: Sequence[str], seed: int) -> pd.DataFrame:
    """Each auxiliary set against the spectra alone. The best is kept, if chance does not explain its gain."""
    tests = [validation.comparison(name, FRCF, seed) for name in sets]
    table = pd.DataFrame(tests, columns=["nse", "relative", "p"], dtype=float)
    table.insert(0, "inputs", sets)
    table["p_adjusted"] = benjamini_hochberg(table.pop("p").to_numpy())
    skilled = np.array([validation.beats_guess(name) for name in sets], bool)
    helping = table.nse[(table.relative > 0) & (table.p_adjusted < 0.05) & skilled]
    return table.assign(kept=table.index == (helping.idxmin() if len(helping) else -1))


def _decide(
    trial: Trial, lab: FamilyEffects, model: SelectionModel, features: np.ndarray, folds: Folds, level: float
) -> pd.DataFrame:
    """For each trait, join a family's BLUP with what the spectra say of its trees that were not assayed."""
    design, unassayed = trial.design[trial.scanned], np.isnan(trial.values[trial.scanned])
    spectral, reliability = np.zeros((2, *trial.assays.shape))
    for trees in np.unique(unassayed[:, unassayed.any(0)], axis=1).T:
        traits = (unassayed == trees[:, None]).all(0)
        effects, sure = model.stack.effects(features[trees], design[trees])
        spectral[:, traits], reliability[:, traits] = effects[:, traits], sure[:, traits]
    effects, reliability = combined(lab.blup.T, lab.reliability.T, spectral, reliability)

    assayed, held_out = trial.assays.sum(1) > 0, folds.held_out[FRCF]
    elsewhere = np.where(((trial.scans > 0) & ~assayed)[:, None], folds.candidates, effects)
    known, frequency = assayed | (trial.scans > 0), np.zeros(len(assayed))
    repeats = np.where(np.isnan(held_out), elsewhere, held_out)
    frequency[known] = selection_frequency(repeats[:, known], model.index)
    extra = {
        "selection_frequency": frequency,
        "trees_assayed": trial.assays.max(1),
        "trees_scanned": trial.scans,
        "outside": model.outside(trial),
    }
    return ranking(
        trial.families,
        assayed,
        trial.scans > 0,
        trial.traits,
        effects,
        reliability,
        model.index,
        level,
        extra,
    )
