"""What held-out families say of each model: scores, paired comparisons and the worth of its selection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.diagnostics import correlation
from hsinet.breeding.mixed_model import TrialFit, mean_group_correlation, member_relationships
from hsinet.breeding.trial import Trial
from hsinet.evaluation.comparison import verdict_of_gains
from hsinet.evaluation.metrics import regression_scores
from hsinet.evaluation.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_test
from hsinet.evaluation.splits import Member
from hsinet.progress import progress
from hsinet.selection.index import MEASURES, Index, selection_measures
from hsinet.selection.joint_model import JointModel
from hsinet.selection.outer_folds import FoldResults

MOST_GROUPS_COMPARED = 8_000  # pair by pair


@dataclass(frozen=True)
class HeldOutFamilies:
    """Every model's predictions for the held-out families, beside their observed values.

    Errors are measured on the traits' scale, and orders on the predicted BLUPs alone.
    A prediction is its fold's ``baseline`` plus a BLUP. A fold that holds out good families has a low baseline, which
    would scramble an order across folds. A real selection has one baseline.
    """

    families: np.ndarray  # (families,) the names of those with lab values and spectra
    traits: Sequence[str]
    observed: np.ndarray  # (families, traits) mean + BLUP from all trees; NaN where a family lacks the trait
    predicted: Mapping[str, np.ndarray]  # BLUPs by model, (repeats, families, traits); NaN where not held out
    baseline: np.ndarray  # (repeats, families, traits) the mean of the fold's training trees
    folds: np.ndarray  # (repeats, families); −1 where not held out
    index: Index

    @classmethod
    def of(
        cls, trial: Trial, lab: TrialFit, members: Sequence[Member], folds: FoldResults, index: Index
    ) -> "HeldOutFamilies":
        """Of the families that were ever held out. ``lab`` is the mixed model of all trees."""
        fold = np.full(folds.candidates.shape[:2], -1)
        for member in members:
            fold[member.repeat, ~member.train] = member.fold
        held = (fold >= 0).any(0)
        observed = np.where(trial.assays > 0, lab.mean + lab.merit.value.T, np.nan)[held]
        predicted = {name: blups[:, held] for name, blups in folds.held_out.items()}
        families, baseline = trial.families[held], folds.baseline[:, held]
        return cls(families, trial.traits, observed, predicted, baseline, fold[:, held], index)

    def ensemble(self, model: str) -> np.ndarray:
        """Each family's predicted BLUPs, averaged over the repeats (families, traits)."""
        return self._averaged(self.predicted[model])

    def values(self, model: str) -> np.ndarray:
        """The ensemble on the traits' scale."""
        return self._averaged(self.predicted[model] + self.baseline)

    def normalised_errors(self, model: str) -> np.ndarray:
        """The ensemble's squared error over the variance of the BLUPs (families, traits); NaN if that is 0."""
        return (self.values(model) - self.observed) ** 2 / self._variance()

    def table(self, models: Sequence[str]) -> pd.DataFrame:
        """``predictions.csv``."""
        predicted = {model: self.predicted[model] for model in models}
        return _predictions_table(
            self.families, self.traits, self.folds, self.observed, self.baseline, predicted
        )

    def scores(self, model: str, ensemble: bool = False) -> dict[str, dict[str, float]]:
        """By trait: the mean over the repeats, or the score of the ensemble. The RMSE is a root mean square."""
        runs = np.stack([self.predicted[model], self.baseline], 1)
        if ensemble:
            runs = np.stack([self.ensemble(model), self._averaged(self.baseline)])[None]
        scores = {}
        for column, trait in enumerate(self.traits):
            repeats = [self._scores(column, *run[..., column]) for run in runs]
            rmse = _means([{"mse": repeat["rmse"] ** 2} for repeat in repeats])["mse"] ** 0.5
            scores[trait] = _means(repeats) | {"rmse": rmse}
        return scores

    def indices(self, predicted: np.ndarray, index: Index | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The true and the predicted index of the families that were predicted, from their assayed traits."""
        index, held = index or self.index, ~np.isnan(predicted).all(1)
        pair = self.observed[held] - index.mean, np.where(np.isnan(self.observed), np.nan, predicted)[held]
        truth, guess = (np.nan_to_num(effects) @ index.coefficients for effects in pair)
        return truth, guess

    def selection(self, model: str, emphasis: np.ndarray | float = 1.0) -> dict[str, float]:
        """The measures of selecting on the index, its weights times ``emphasis``, as a mean over the repeats."""
        index = replace(self.index, weights=self.index.weights * emphasis)
        repeats = []
        for run in self.predicted[model]:
            truth, guess = self.indices(run, index)
            measures = selection_measures(truth, guess, index.count(len(truth)))
            repeats.append(measures | {"spearman": correlation(truth, guess, "spearman")})
        return _means(repeats)

    def comparison(self, model: str, rival: str, seed: int) -> dict[str, Any]:
        """How much less normalised error ``model`` makes than ``rival``, with whole families as the units."""
        ours, theirs = self.normalised_errors(model), self.normalised_errors(rival)
        saved = pd.DataFrame(theirs - ours).dropna(how="all")
        if len(saved) < 2:
            return dict.fromkeys(("nse", "rival_nse", "reduction", "relative", "lower", "upper", "p"), np.nan)
        cells = saved.count(axis=1).to_numpy()
        lower, upper = bootstrap_interval(saved.mean(axis=1).to_numpy(), cells, seed=seed)
        p, *by_trait = sign_flip_test(np.column_stack([saved.sum(axis=1), saved]), seed=seed)
        adjusted = benjamini_hochberg(np.where(saved.count() > 0, by_trait, np.nan))
        nse, rival_nse = float(np.nanmean(ours)), float(np.nanmean(theirs))
        return {
            "nse": nse,
            "rival_nse": rival_nse,
            "reduction": rival_nse - nse,
            "relative": 1 - nse / rival_nse,
            "lower": float(lower),
            "upper": float(upper),
            "p": float(p),
            "leader_beats_guess": self.beats_guess(model if nse <= rival_nse else rival),
            "targets": {
                trait: {"reduction": float(reduction), "p_adjusted": float(p_adjusted)}
                for trait, reduction, p_adjusted in zip(self.traits, saved.mean(), adjusted, strict=True)
            },
        }

    def beats_guess(self, model: str) -> bool:
        """Whether the ensemble comes clearly closer to the families' values than the training trees' mean does."""
        guess = (self._averaged(self.baseline) - self.observed) ** 2 / self._variance()
        return verdict_of_gains(np.nansum(guess - self.normalised_errors(model), 1)) == "better"

    def _averaged(self, repeats: np.ndarray) -> np.ndarray:
        times = (self.folds >= 0).sum(0)[:, None]
        return np.nansum(repeats, 0) / np.where(times > 0, times, np.nan)

    def _variance(self) -> np.ndarray:
        return np.where(self.index.variance > 0, np.nanvar(self.observed, 0, ddof=1), np.nan)

    def _scores(self, column: int, predicted: np.ndarray, baseline: np.ndarray) -> dict[str, float]:
        known = ~np.isnan(self.observed[:, column] + predicted)
        if not known.any():
            return dict.fromkeys(("rmse", "r2", "spearman", "nse", *MEASURES), np.nan)
        truth, guess = self.observed[known, column], predicted[known]
        fit = regression_scores(truth, guess + baseline[known])
        sign = np.copysign(1, self.index.weights[column])
        return {
            **{name: fit[name] for name in ("rmse", "r2")},
            "spearman": correlation(truth, guess, "spearman"),
            "nse": float(fit["rmse"] ** 2 / self._variance()[column]),
            **selection_measures(sign * truth, sign * guess, self.index.count(len(truth))),
        }


def _predictions_table(
    families: np.ndarray,
    traits: Sequence[str],
    folds: np.ndarray,
    observed: np.ndarray,
    baseline: np.ndarray,
    predicted: Mapping[str, np.ndarray],
) -> pd.DataFrame:
    """``predictions.csv``, from arrays with the shapes of :class:`HeldOutFamilies`' fields."""
    cells = repeat, family, trait = np.nonzero((folds >= 0)[..., None] & ~np.isnan(observed))
    place = {"group": families[family], "repeat": repeat, "fold": folds[repeat, family]}
    known = {"target": np.array(traits, dtype=object)[trait], "observed": observed[family, trait]}
    frames = []
    for model, departures in predicted.items():
        values = {"predicted": baseline[cells] + departures[cells], "baseline": baseline[cells]}
        frames.append(pd.DataFrame({**place, "model": model, **known, **values}))
    return pd.concat(frames, ignore_index=True)


def _means(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    defined = {name: [score[name] for score in scores if not np.isnan(score[name])] for name in scores[0]}
    return {name: float(np.mean(values)) if values else np.nan for name, values in defined.items()}


# What relatives predict of held-out groups


def groups_are_related(trial: Trial) -> bool:
    """Whether one group's lab values can tell of another's effect."""
    if trial.terms.relatives_from != "pedigree":
        return True
    everyone = np.ones(len(trial.families), bool)
    return mean_group_correlation(trial.model, everyone) * len(everyone) > 1 + 1e-9


def relatedness(trial: Trial, members: Sequence[Member], factor: float) -> dict[str, float]:
    """A held-out group's relationship to its ``closest`` training group, and its ``mean`` one; as means over those."""
    if not trial.model.related or len(trial.families) > MOST_GROUPS_COMPARED:
        return {}
    relationships, assayed = member_relationships(trial.model, factor), trial.assays.any(1)
    across = [relationships[np.ix_(~member.train, member.train & assayed)] for member in members]
    return {
        "closest": float(np.concatenate([fold.max(1) for fold in across]).mean()),
        "mean": float(np.concatenate([fold.mean(1) for fold in across]).mean()),
    }


@dataclass(frozen=True)
class Sources:
    """Held-out groups' own lab values, and their predictions from each source, on one partition.

    The sources are ``markers``, ``kinship`` or ``pedigree``; with spectra also ``spectra``, ``both``, and ``ranking``,
    which is the model that ranks: it predicts the genetic value, without the plot's environment that ``both`` has.
    """

    families: np.ndarray  # (families,) names
    traits: Sequence[str]
    fold: np.ndarray  # (families,) −1 where not held out
    observed: np.ndarray  # (families, traits) means, clear of the design's effects
    baseline: np.ndarray  # (families, traits) the mean of the fold's training trees
    predicted: Mapping[str, np.ndarray]  # (families, traits) departures from it

    @classmethod
    def of(
        cls,
        trial: Trial,
        lab: TrialFit,
        members: Sequence[Member],
        joint: JointModel | None = None,
        spectral: Sequence[np.ndarray] = (),
    ) -> "Sources":
        """``spectral`` holds each member's predictions (trees, traits), which never saw its held-out families."""
        relatives = trial.terms.relatives_from
        observed = _family_means(trial, lab.adjusted())
        fold, baseline = np.full(len(observed), -1), np.full(observed.shape, np.nan)
        predicted: dict[str, np.ndarray] = {}
        with progress(f"Validating the {relatives}", len(members)) as advance:
            for place, member in enumerate(members):
                held, [fit] = ~member.train, trial.refits(member.train[None])
                found = {relatives: fit.merit.value.T}
                if joint:
                    found |= _with_spectra(trial, member.train, fit, joint, spectral[place])
                for source, values in found.items():
                    predicted.setdefault(source, np.full(observed.shape, np.nan))[held] = values[held]
                fold[held], baseline[held] = member.fold, fit.mean
                advance(1)
        return cls(trial.families, trial.traits, fold, observed, baseline, predicted)

    def correlations(self) -> pd.DataFrame:
        """``sources.csv``: a row for each trait, and a column for each source."""
        columns: dict[str, Any] = {"target": self.traits}
        for source, values in self.predicted.items():
            columns[source] = list(map(correlation, self.observed.T, (self.baseline + values).T))
        return pd.DataFrame(columns)

    def table(self) -> pd.DataFrame:
        """The predictions, in the columns of ``predictions.csv``."""
        folds = self.fold[None]
        predicted = {source: values[None] for source, values in self.predicted.items()}
        return _predictions_table(
            self.families, self.traits, folds, self.observed, self.baseline[None], predicted
        )


def _with_spectra(
    trial: Trial, train: np.ndarray, lab: TrialFit, joint: JointModel, predicted: np.ndarray
) -> dict[str, np.ndarray]:
    """One fold's predictions (families, traits). For ``both``, relatives predict what the spectra leave unexplained."""
    values = np.where(np.append(train, True)[trial.model.design.family, None], trial.records, np.nan)
    # A hidden group has no lab value at all, so other traits would add little to repay their time.
    ranking = JointModel.of(trial, joint.scans, values, predicted, replace(joint.settings, traits="separate"))
    y = lab.adjusted() - lab.mean
    x = predicted if joint.scans.one_a_family else trial.fit(predicted).adjusted()
    x = x - np.nanmean(x + 0 * y, 0)
    explained = x * np.nansum(x * y, 0).clip(0) / np.nansum(x**2 + 0 * y, 0).clip(1e-300)
    spectra = _family_means(trial, explained)
    return {
        "spectra": spectra,
        "both": spectra + trial.fit(y - np.nan_to_num(explained)).merit.value.T,
        "ranking": ranking.estimates(lambda fit: fit.merit).value.T,
    }


def _family_means(trial: Trial, values: np.ndarray) -> np.ndarray:
    return pd.DataFrame(values).groupby(trial.design.family).mean().to_numpy()
