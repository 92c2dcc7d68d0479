"""The decision: which auxiliary measurements to use, the final model, and the ranking of the trial's families."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hsinet.breeding.reml import FamilyEffects
from hsinet.breeding.trial import Trial
from hsinet.evaluation.resampling import benjamini_hochberg
from hsinet.models.inference.input_check import InputCheck
from hsinet.selection.frcf import Method, Stack
from hsinet.selection.model import SelectionModel
from hsinet.selection.outer_folds import FRCF, FoldResults, Refit
from hsinet.selection.ranking import Index, combined, ranking
from hsinet.selection.validation import Validation, selection_frequency


def ablate(validation: Validation, sets: Sequence[str], seed: int) -> pd.DataFrame:
    """Each auxiliary set against the spectra alone. The best is kept, if chance does not explain its gain."""
    tests = [validation.comparison(name, FRCF, seed) for name in sets]
    table = pd.DataFrame(tests, columns=["nse", "relative", "p"], dtype=float)
    table.insert(0, "inputs", sets)
    table["p_adjusted"] = benjamini_hochberg(table.pop("p").to_numpy())
    skilled = np.array([validation.beats_guess(name) for name in sets], bool)
    helping = table.nse[(table.relative > 0) & (table.p_adjusted < 0.05) & skilled]
    return table.assign(kept=table.index == (helping.idxmin() if len(helping) else -1))


def final_model(
    trial: Trial, refit: Refit, method: Method, index: Index, columns: tuple[str, str | None], kept: list[int]
) -> tuple[SelectionModel, np.ndarray]:
    """FRCF-MTR fitted to all assayed families, and the scanned trees' cross-fitted features.

    ``columns`` name the families and blocks. ``kept`` numbers the auxiliary columns to use.
    """
    features = np.hstack([refit.features, trial.auxiliary[trial.scanned][:, kept]])
    stack = Stack.fit_all([features], [refit.lab], method)[0] if kept else refit.stack
    rows = refit.lab.training[trial.design.family] & trial.scanned
    check = InputCheck.fit(
        trial.bands, np.arange(len(trial.bands)), trial.spectra[rows], trial.design.family[rows]
    )
    auxiliary = [trial.auxiliary_names[place] for place in kept]
    return SelectionModel(trial.traits, columns, auxiliary, check, refit.library, stack, index), features


def rank_families(
    trial: Trial,
    lab: FamilyEffects,
    model: SelectionModel,
    features: np.ndarray,
    folds: FoldResults,
    level: float,
) -> pd.DataFrame:
    """The ranking, which joins a family's BLUPs with what the spectra say of its trees that were not assayed."""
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
