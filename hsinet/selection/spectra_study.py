"""What a trial's spectra are worth: their validation, the mixed model that they join, and the model to save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.breeding.diagnostics import cross_block_accuracy
from hsinet.breeding.trial import Trial
from hsinet.evaluation.domain import held_out_distances
from hsinet.evaluation.resampling import benjamini_hochberg
from hsinet.evaluation.splits import Member
from hsinet.inference.input_check import InputCheck
from hsinet.selection.base_learners import Library
from hsinet.selection.frcf import Method, Stack
from hsinet.selection.index import Candidates, Index, membership
from hsinet.selection.joint_model import JointModel, support_of_data
from hsinet.selection.model import SelectionModel
from hsinet.selection.outer_folds import FRCF, FinalFit, FoldResults, run_folds
from hsinet.selection.scans import Scans
from hsinet.selection.validation import HeldOutFamilies
from hsinet.training.dispatch import Dispatcher

_FIFTH = 0.2
_LEAST_ACCURACY = 0.25
_FAR = 3.5  # SDs


@dataclass(frozen=True)
class SpectraStudy:
    """FRCF-MTR and its comparators on held-out families, and the mixed model that holds its predictions."""

    trial: Trial
    learnt: np.ndarray  # (trees,) the rows that the calibrations had a spectrum for
    folds: FoldResults
    validation: HeldOutFamilies
    models: Sequence[str]  # FRCF-MTR, then the comparators
    ablation: pd.DataFrame
    used: str  # the FRCF-MTR that the ranking uses: on the spectra alone, or with an auxiliary set
    joint: JointModel
    model: SelectionModel
    stray: np.ndarray  # (trees,) scans that the ranking does not use; the validation does

    @classmethod
    def run(
        cls,
        lab: TrialAnalysis,
        index: Index,
        members: Sequence[Member],
        library: Library,
        auxiliary: Mapping[str, list[int]],
        method: Method,
        dispatcher: Dispatcher,
    ) -> "SpectraStudy":
        """``members`` mask families, and ``auxiliary`` numbers the columns of each set to try beside the spectra.

        If a stray scan was learnt from, the ranking and the saved model are fitted again without it. The validation
        always keeps it, so that no score gains from this choice.
        """
        trial, scans = lab.trial, Scans.of(lab.trial)
        reference = lab.separate

        def cross_fit(source: Trial) -> tuple[FoldResults, FinalFit]:
            return run_folds(source, reference, members, library, auxiliary, method, dispatcher)

        source = scans.for_calibration(trial) if method.on_trees else trial
        folds, refit = cross_fit(source)
        share = replace(index, keep=index.keep / (len(trial.families) + 1e-6)) if index.keep >= 1 else index
        share = replace(share, mean=reference.mean, variance=reference.merit.variance.mean(1))
        validation = HeldOutFamilies.of(trial, reference, members, folds, share)
        ablation = _ablate(validation, list(auxiliary), members[0].seed)
        used = next(iter(ablation.inputs[ablation.kept]), FRCF)
        columns = auxiliary.get(used, [])

        def predictions(folds: FoldResults, refit: FinalFit) -> tuple[Stack, np.ndarray, np.ndarray]:
            """The final FRCF-MTR, its predictions (trees, traits), and the folds' where they held a tree out."""
            features = np.hstack([refit.features, trial.auxiliary[source.scanned][:, columns]])
            stack = Stack.fit_all([features], [refit.lab], method)[0] if columns else refit.stack
            refitted = stack.for_trees(features, index.mean)
            held_out = folds.trees[used]
            held_out = np.where(np.isnan(held_out), refitted - refitted.mean(0), held_out)
            return stack, _of_all_trees(source.scanned, refitted), _of_all_trees(source.scanned, held_out)

        stack, refitted, predicted = predictions(folds, refit)
        stray = _stray_scans(trial, scans, predicted)
        left_out = np.isin(scans.scan, scans.scan[stray])
        if scans.one_a_family:
            left_out = np.isin(trial.design.family, trial.design.family[stray])
        if not np.isnan(trial.values[left_out]).all():
            typical = trial.spectra[scans.counted & ~stray].mean(0)
            without = replace(
                trial, spectra=np.where((left_out & trial.scanned)[:, None], typical, trial.spectra)
            )
            again, refit = cross_fit(scans.for_calibration(without) if method.on_trees else without)
            stack, refitted, predicted = predictions(again, refit)
        predicted[left_out] = np.nan
        joint = JointModel.of(trial, scans, trial.records, predicted, lab.settings)

        # The saved model is the final fit, whose predictions may spread more than the folds' averages do.
        training = scans.counted & ~left_out & refit.lab.training[trial.design.family]
        spread = refitted[training].std(0)
        scale = predicted[training].std(0) / np.where(spread > 0, spread, np.inf)
        link = joint.link(refitted[training] * scale, scans.design(trial)[training[scans.counted]])
        places = trial.factors.named["site"] + trial.factors.named["block"]
        model = SelectionModel(
            trial.traits,
            (trial.factors.group, ":".join(places) or None),
            [trial.auxiliary_names[place] for place in columns],
            InputCheck.fit(
                trial.bands,
                np.arange(len(trial.bands)),
                trial.spectra[training],
                trial.design.family[training],
            ),
            refit.library,
            stack,
            replace(index, variance=joint.genetic_variance),
            replace(
                link,
                rotation=scale[:, None] * link.rotation,
                slopes=link.slopes * support_of_data(lab, joint),
            ),
        )
        models = [name for name in folds.held_out if name not in auxiliary]
        return cls(trial, source.scanned, folds, validation, models, ablation, used, joint, model, stray)

    @cached_property
    def top_found(self) -> float:
        """The share of the lab's top fifth of the families that spectra found, with the lab values hidden."""
        fifth = replace(self.validation.index, keep=np.array(_FIFTH))
        return replace(self.validation, index=fifth).selection(self.used)["overlap"]

    @cached_property
    def p(self) -> float:
        """That the index from spectra has no genetic covariance with the lab's, in the fit that ranks."""
        return self.joint.p(self.model.index.coefficients)

    @cached_property
    def accuracy(self) -> float:
        """Of genetic values from spectra alone, as a mean over the traits of the index."""
        return float(self.genetic_signal().accuracy[self.model.index.weights != 0].mean())

    @property
    def helps(self) -> bool:
        """The verdict: the spectra see the genetics beyond chance, and enough of them to be of use."""
        return bool(self.p < 0.05 and self.accuracy >= _LEAST_ACCURACY)

    def first_partition(self) -> list[np.ndarray]:
        """The predictions (trees, traits) of each fold of the first repeat, in a trial with relatives."""
        return [_of_all_trees(self.learnt, fold) for fold in self.folds.first_partition[self.used]]

    def described(self, families: Candidates) -> Candidates:
        """The ``families``, with how often the spectra alone chose each, and whether its spectra are unusual."""
        trial, held_out, index = self.trial, self.folds.held_out[FRCF], self.model.index
        count = len(trial.families)  # any other candidates have no row
        known = np.flatnonzero(families.contenders[:count])
        unassayed = (trial.scans > 0) & ~trial.assays.any(1)
        elsewhere = np.where(unassayed[:, None], self.folds.candidates, families.effects.value.T[:count])
        scores = np.where(np.isnan(held_out), elsewhere, held_out)[:, known] @ index.coefficients
        frequency = np.zeros(len(families.known))
        frequency[known] = np.mean([membership(score, index.count(len(score))) for score in scores], 0)
        outside = np.pad(self.model.outside(trial), (0, len(families.untested)))
        facts = {"selection_frequency": frequency, **families.facts, "outside": outside}
        facts["trees_scanned"] = np.pad(self.joint.scans.per_family, (0, len(families.untested)))
        return replace(families, facts=facts)

    def genetic_signal(self) -> pd.DataFrame:
        """``genetic_signal.csv``: what the fit that ranks says of each trait and its prediction."""
        assert self.model.link is not None
        scans = self.joint.scans
        reliability = self.model.link.reliability(scans.design(self.trial))[scans.per_family > 0]
        return pd.DataFrame(
            {
                "target": self.trial.traits,
                "genetic_correlation": self.joint.genetic_correlations(),
                "p": [self.joint.p(weights) for weights in np.eye(len(self.trial.traits))],
                "accuracy": np.sqrt(reliability.mean(0).clip(0, 1)),
            }
        )

    def cross_block(self) -> pd.DataFrame:
        """``cross_block.csv``. It needs each block's own spectra."""
        if self.joint.scans.one_a_family:
            return pd.DataFrame()
        return cross_block_accuracy(self.trial, self.folds.by_block)


def _of_all_trees(scanned: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The ``predicted`` (scanned trees, traits), with NaN for the trees that are not ``scanned`` (trees,)."""
    of_all = np.full((len(scanned), predicted.shape[1]), np.nan)
    of_all[scanned] = predicted
    return of_all


def _stray_scans(trial: Trial, scans: Scans, predicted: np.ndarray) -> np.ndarray:
    """(trees,) scans whose predictions (trees, traits) lie far out, while neither the lab nor the relatives agree.

    One such prediction would pass for a large residual variance, and so make all spectra count for less. It must lie
    well beyond every lab value, or else come from an odd spectrum.
    """
    predicted = np.where(scans.counted[:, None], predicted, np.nan)
    departures, family = predicted - np.nanmedian(predicted, 0), trial.design.family
    sizes, lab = np.abs(departures), trial.values - np.nanmedian(trial.values, 0)
    sd = np.nanquantile(sizes, 0.8, axis=0) / 1.28
    far = (sizes > _FAR * sd) & ~(lab * departures > departures**2 / 2)
    totals = pd.DataFrame(departures).groupby(family).transform("sum").to_numpy()
    relatives = (totals - departures) / np.maximum(scans.per_family[family, None] - 1, 1)
    far &= ~(relatives * departures > departures**2 / 4)
    if not far.any():
        return far.any(1)
    is_odd = np.zeros(len(far), bool)
    is_odd[scans.counted] = held_out_distances(trial.spectra[scans.counted], family[scans.counted])[2] > 1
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
