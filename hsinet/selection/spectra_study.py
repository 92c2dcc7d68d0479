"""What a trial's spectra are worth: their validation, the weight that they earn, and the model to save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from hsinet.breeding.diagnostics import cross_block_accuracy
from hsinet.breeding.mixed_model import TrialFit
from hsinet.breeding.trial import Trial
from hsinet.evaluation.domain import held_out_distances
from hsinet.evaluation.resampling import benjamini_hochberg
from hsinet.evaluation.splits import Member
from hsinet.inference.input_check import InputCheck
from hsinet.selection.base_learners import Library
from hsinet.selection.family_scale import Calibration, block_effects, variance_ratios
from hsinet.selection.frcf import Method, Stack
from hsinet.selection.genetic_signal import GeneticSignal, genetic_p
from hsinet.selection.index import Candidates, Index, how_many, membership
from hsinet.selection.model import GeneticLink, SelectionModel
from hsinet.selection.outer_folds import FRCF, FoldResults, run_folds
from hsinet.selection.validation import HeldOutFamilies
from hsinet.training.dispatch import Dispatcher

_FIFTH = 0.2
_FAR = 3.5  # SDs


@dataclass(frozen=True)
class SpectraStudy:
    """FRCF-MTR and its comparators on held-out families, and what its predictions add to the lab's."""

    trial: Trial
    folds: FoldResults
    validation: HeldOutFamilies
    models: Sequence[str]  # FRCF-MTR, then the comparators
    ablation: pd.DataFrame
    used: str  # the FRCF-MTR that the ranking uses: on the spectra alone, or with an auxiliary set
    signal: GeneticSignal
    p: float  # that spectra do not predict other trees of a family
    model: SelectionModel
    stray: np.ndarray  # (trees,) scans that the ranking does not use; the validation does

    @classmethod
    def run(
        cls,
        trial: Trial,
        lab: TrialFit,
        index: Index,
        members: Sequence[Member],
        library: Library,
        auxiliary: Mapping[str, list[int]],
        method: Method,
        dispatcher: Dispatcher,
        stray: np.ndarray | None = None,
    ) -> "SpectraStudy":
        """``members`` mask families, and ``auxiliary`` numbers the columns of each set to try beside the spectra.

        If a stray scan was learnt from, the ranking and the saved model are fitted again without it. The validation
        always keeps it, so that no score gains from this choice. ``stray`` (trees,) is given in that second fit.
        """
        is_second_fit = stray is not None
        folds, refit = run_folds(trial, lab, members, library, auxiliary, method, dispatcher)
        share = replace(index, keep=index.keep / (len(trial.families) + 1e-6)) if index.keep >= 1 else index
        validation = HeldOutFamilies.of(trial, lab, members, folds, share)
        ablation = _ablate(validation, list(auxiliary), members[0].seed)
        used = next(iter(ablation.inputs[ablation.kept]), FRCF)
        columns = auxiliary.get(used, [])
        features = np.hstack([refit.features, trial.auxiliary[trial.scanned][:, columns]])
        stack = Stack.fit_all([features], [refit.lab], method)[0] if columns else refit.stack

        refitted = stack.for_trees(features, lab.mean)
        predicted = _of_all_trees(trial, np.where(np.isnan(folds.trees[used]), refitted, folds.trees[used]))
        if stray is None:
            stray = _stray_scans(trial, predicted)
        predicted[stray] = np.nan
        signal = GeneticSignal.of(trial, predicted, trial.values, lab)
        rows = refit.lab.training[trial.design.family] & trial.scanned
        ratios, training = variance_ratios(signal.all_trees), rows[trial.scanned]
        blocks = block_effects(refitted[training], trial.design[rows], ratios)
        ones = np.ones(len(trial.traits))
        model = SelectionModel(
            trial.traits,
            (
                trial.factors.group,
                ":".join(trial.factors.named["site"] + trial.factors.named["block"]) or None,
            ),
            [trial.auxiliary_names[place] for place in columns],
            InputCheck.fit(
                trial.bands, np.arange(len(trial.bands)), trial.spectra[rows], trial.design.family[rows]
            ),
            refit.library,
            stack,
            index,
            GeneticLink(Calibration(signal.slope, 0 * ones, ratios, ones, blocks), signal.weight),
        )
        models = [name for name in folds.held_out if name not in auxiliary]
        p = genetic_p(trial, predicted, lab, index.coefficients)
        study = cls(trial, folds, validation, models, ablation, used, signal, p, model, stray)
        if is_second_fit or np.isnan(trial.values[stray]).all():
            return study
        typical = trial.spectra[trial.scanned & ~stray].mean(0)
        without = replace(trial, spectra=np.where(stray[:, None], typical, trial.spectra))
        again = cls.run(without, lab, index, members, library, auxiliary, method, dispatcher, stray)
        return replace(study, signal=again.signal, p=again.p, model=again.model)

    @cached_property
    def top_found(self) -> float:
        """The share of the lab's top fifth of the families that spectra found, with the lab values hidden."""
        fifth = replace(self.validation.index, keep=np.array(_FIFTH))
        return replace(self.validation, index=fifth).selection(self.used)["overlap"]

    @property
    def helps(self) -> bool:
        """The verdict: spectra predict other trees of a family, and find the top by an SD more than chance does."""
        families = len(self.validation.families)
        share = how_many(families, _FIFTH) / families
        return bool(self.p < 0.05 and self.top_found > share + (1 - share) / max(families - 1, 1) ** 0.5)

    def first_partition(self) -> list[np.ndarray]:
        """The predictions (trees, traits) of each fold of the first repeat, in a trial with relatives."""
        return [_of_all_trees(self.trial, fold) for fold in self.folds.first_partition[self.used]]

    def described(self, families: Candidates) -> Candidates:
        """The ``families``, with how often the spectra alone chose each, and whether its spectra are unusual."""
        trial, held_out, index = self.trial, self.folds.held_out[FRCF], self.model.index
        count = len(trial.families)  # any other candidates have no row
        known = np.flatnonzero(families.known[:count])
        unassayed = (trial.scans > 0) & ~trial.assays.any(1)
        elsewhere = np.where(unassayed[:, None], self.folds.candidates, families.effects.value.T[:count])
        scores = np.where(np.isnan(held_out), elsewhere, held_out)[:, known] @ index.coefficients
        frequency = np.zeros(len(families.known))
        frequency[known] = np.mean([membership(score, index.count(len(score))) for score in scores], 0)
        outside = np.pad(self.model.outside(trial), (0, len(families.untested)))
        facts = {"selection_frequency": frequency, **families.facts, "outside": outside}
        return replace(families, facts=facts)

    def genetic_signal(self) -> pd.DataFrame:
        """``genetic_signal.csv``: the evidence for each trait, and the weight that follows from it."""
        evidence = self.signal.evidence
        estimate = np.where(evidence.error < 1e100, evidence.estimate.clip(-1, 1), np.nan)
        columns = {"genetic_correlation": estimate, "p": evidence.p, "weight": self.signal.weight}
        return pd.DataFrame({"target": self.trial.traits} | columns)

    def cross_block(self) -> pd.DataFrame:
        return cross_block_accuracy(self.trial, self.folds.by_block)


def _of_all_trees(trial: Trial, scanned: np.ndarray) -> np.ndarray:
    predicted = np.full(trial.values.shape, np.nan)
    predicted[trial.scanned] = scanned
    return predicted


def _stray_scans(trial: Trial, predicted: np.ndarray) -> np.ndarray:
    """(trees,) scans whose predictions (trees, traits) lie far out, while neither the lab nor the relatives agree.

    One such prediction would pass for a large residual variance, and so take the weight from all spectra. It must lie
    well beyond every lab value, or else come from an odd spectrum.
    """
    departures, family = predicted - np.nanmedian(predicted, 0), trial.design.family
    sizes, lab = np.abs(departures), trial.values - np.nanmedian(trial.values, 0)
    sd = np.nanquantile(sizes, 0.8, axis=0) / 1.28
    far = (sizes > _FAR * sd) & ~(lab * departures > departures**2 / 2)
    totals = pd.DataFrame(departures).groupby(family).transform("sum").to_numpy()
    relatives = (totals - departures) / np.maximum(trial.scans[family, None] - 1, 1)
    far &= ~(relatives * departures > departures**2 / 4)
    if not far.any():
        return far.any(1)
    is_odd = np.zeros(len(far), bool)
    is_odd[trial.scanned] = held_out_distances(trial.spectra[trial.scanned], family[trial.scanned])[2] > 1
    return np.asarray((far & (is_odd[:, None] | (sizes > 1.5 * np.nanmax(np.abs(lab), 0)))).any(1))


def _ablate(validation: HeldOutFamilies, sets: Sequence[str], seed: int) -> pd.DataFrame:
    """Each auxiliary set against the spectra alone. The best is kept, if chance does not explain its gain."""
    tests = [validation.comparison(name, FRCF, seed) for name in sets]
    table = pd.DataFrame(tests, columns=["nse", "relative", "p"], dtype=float)
    table.insert(0, "inputs", sets)
    table["p_adjusted"] = benjamini_hochberg(table.pop("p").to_numpy())
    skilled = np.array([validation.beats_guess(name) for name in sets], bool)
    helping = table.nse[(table.relative > 0) & (table.p_adjusted < 0.05) & skilled]
    return table.assign(kept=table.index == (helping.idxmin() if len(helping) else -1))
