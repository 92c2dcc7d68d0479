"""Score the predictions for held-out families: those from spectra, and those from relatives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.diagnostics import correlation
from hsinet.breeding.mixed_model import TrialFit, mean_group_correlation, member_relationships
from hsinet.breeding.trial import Trial
from hsinet.evaluation.comparison import judge_loss_reduction
from hsinet.evaluation.metrics import regression_scores
from hsinet.evaluation.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_test
from hsinet.evaluation.splits import Member
from hsinet.progress import progress
from hsinet.selection.index import Index
from hsinet.selection.joint_model import JointModel
from hsinet.selection.measures import MEASURES, selection_measures
from hsinet.selection.outer_folds import FoldResults
from hsinet.selection.scans import family_means

MAX_GROUPS_FOR_RELATEDNESS = 8_000  # the matrix of their relationships then takes 0.5 GB


@dataclass(frozen=True)
class HeldOutFamilies:
    """Every model's predictions from spectra for the held-out families, with their observed values, and the scores.

    A predicted value is its fold's ``baseline`` plus a predicted BLUP. Errors are measured on these values. Orders are
    measured on the predicted BLUPs alone: a fold that holds out good families has a low baseline, which would disturb
    an order across folds, whereas a real selection has a single baseline.

    A model's *ensemble* is its predictions averaged over the repeats of the cross-validation.
    """

    families: np.ndarray  # (families,) the names of those that were held out
    traits: Sequence[str]
    observed: np.ndarray  # (families, traits) mean + BLUP from all trees; NaN where a family lacks the trait
    predicted: Mapping[str, np.ndarray]  # by model, BLUPs (repeats, families, traits); NaN where not held out
    baseline: np.ndarray  # (repeats, families, traits) the mean of the training trees in the family's fold
    folds: np.ndarray  # (repeats, families) the fold that held out each family; −1 for none
    index: Index

    @classmethod
    def from_folds(
        cls, trial: Trial, lab_fit: TrialFit, members: Sequence[Member], results: FoldResults, index: Index
    ) -> "HeldOutFamilies":
        """Collect the outer folds' ``results`` for the families that any of the folds (``members``) held out.

        ``lab_fit`` is the mixed model of all trees' lab values. It gives the observed values.
        """
        fold = np.full(results.baseline.shape[:2], -1)
        for member in members:
            fold[member.repeat, ~member.train] = member.fold
        held = (fold >= 0).any(0)
        # Not every family is held out, so a number to keep becomes a share. The 1e-6 keeps that share below 1.
        if index.keep >= 1:
            index = replace(index, keep=index.keep / (len(trial.families) + 1e-6))
        return cls(
            families=trial.families[held],
            traits=trial.traits,
            observed=np.where(trial.assays > 0, lab_fit.mean + lab_fit.merit.value.T, np.nan)[held],
            predicted={name: blups[:, held] for name, blups in results.held_out.items()},
            baseline=results.baseline[:, held],
            folds=fold[:, held],
            index=replace(index, mean=lab_fit.mean, variance=lab_fit.merit.variance.mean(1)),
        )

    def ensemble_values(self, model: str) -> np.ndarray:
        """A model's predicted values (families, traits) in the traits' units, averaged over the repeats."""
        return self._mean_over_repeats(self.predicted[model] + self.baseline)

    def normalised_errors(self, model: str) -> np.ndarray:
        """A model's squared errors (families, traits), divided by the variance of the observed BLUPs.

        The predictions are first averaged over the repeats of the cross-validation.

        They are NaN for a trait without variance between families.
        """
        return (self.ensemble_values(model) - self.observed) ** 2 / self._observed_variance()

    def table(self, models: Sequence[str]) -> pd.DataFrame:
        """The table ``predictions.csv`` for these models: a row for each model, repeat, family and trait."""
        predicted = {model: self.predicted[model] for model in models}
        return _predictions_table(
            self.families, self.traits, self.folds, self.observed, self.baseline, predicted
        )

    def scores(self, model: str, ensemble: bool = False) -> dict[str, dict[str, float]]:
        """A model's scores by trait and by name, averaged over the repeats of the cross-validation.

        With ``ensemble``, the predictions are averaged over the repeats instead, and scored once.

        The RMSE is averaged as the root of the repeats' mean squared error.
        """
        predicted = self.predicted[model]
        baseline = self.baseline
        if ensemble:
            predicted = self._mean_over_repeats(predicted)[None]
            baseline = self._mean_over_repeats(baseline)[None]
        scores = {}
        for column, trait in enumerate(self.traits):
            repeats = [
                self._score_trait(column, blups[:, column], means[:, column])
                for blups, means in zip(predicted, baseline, strict=True)
            ]
            mse = _mean_scores([{"mse": repeat["rmse"] ** 2} for repeat in repeats])["mse"]
            scores[trait] = _mean_scores(repeats) | {"rmse": mse**0.5}
        return scores

    def index_scores(self, model: str, weight_factors: np.ndarray | float = 1.0) -> dict[str, float]:
        """How well a model selects on the index: the selection measures and Spearman's ρ, averaged over the repeats.

        The traits' weights are first multiplied by ``weight_factors``. A trait that a family lacks counts as 0, in both
        its observed and its predicted index.
        """
        index = replace(self.index, weights=self.index.weights * weight_factors)
        repeats = []
        for blups in self.predicted[model]:
            held = ~np.isnan(blups).all(1)
            observed = np.nan_to_num(self.observed[held] - index.mean) @ index.coefficients
            predicted = (
                np.nan_to_num(np.where(np.isnan(self.observed), np.nan, blups)[held]) @ index.coefficients
            )
            measures = selection_measures(observed, predicted, index.number_to_keep(len(observed)))
            repeats.append(measures | {"spearman": correlation(observed, predicted, "spearman")})
        return _mean_scores(repeats)

    def comparison(self, model: str, rival: str, seed: int) -> dict[str, Any]:
        """Test whether ``model`` has less normalised squared error (NSE) than ``rival``, with families as the units.

        Returns:
            An entry of ``comparisons`` in ``metrics.json``: both NSEs, their difference (``reduction``) with a 95%
            bootstrap interval and a sign-flip p-value, and the same test for each trait under ``targets``.
        """
        model_errors = self.normalised_errors(model)
        rival_errors = self.normalised_errors(rival)
        reductions = pd.DataFrame(rival_errors - model_errors).dropna(how="all")  # (families, traits)
        if len(reductions) < 2:
            return dict.fromkeys(("nse", "rival_nse", "reduction", "relative", "lower", "upper", "p"), np.nan)
        traits_per_family = reductions.count(axis=1).to_numpy()
        lower, upper = bootstrap_interval(reductions.mean(axis=1).to_numpy(), traits_per_family, seed=seed)
        p, *p_by_trait = sign_flip_test(np.column_stack([reductions.sum(axis=1), reductions]), seed=seed)
        adjusted_p = benjamini_hochberg(np.where(reductions.count() > 0, p_by_trait, np.nan))
        nse = float(np.nanmean(model_errors))
        rival_nse = float(np.nanmean(rival_errors))
        return {
            "nse": nse,
            "rival_nse": rival_nse,
            "reduction": rival_nse - nse,
            "relative": 1 - nse / rival_nse,
            "lower": float(lower),
            "upper": float(upper),
            "p": float(p),
            "leader_beats_guess": self.beats_training_mean(model if nse <= rival_nse else rival),
            "targets": {
                trait: {"reduction": float(reduction), "p_adjusted": float(trait_p)}
                for trait, reduction, trait_p in zip(self.traits, reductions.mean(), adjusted_p, strict=True)
            },
        }

    def beats_training_mean(self, model: str) -> bool:
        """Whether a model's predictions, averaged over the repeats, are significantly better than the training mean."""
        mean_errors = (
            self._mean_over_repeats(self.baseline) - self.observed
        ) ** 2 / self._observed_variance()
        return judge_loss_reduction(np.nansum(mean_errors - self.normalised_errors(model), 1)) == "better"

    def _mean_over_repeats(self, values: np.ndarray) -> np.ndarray:
        """Average ``values`` (repeats, families, traits) over the repeats in which each family was held out."""
        times_held_out = (self.folds >= 0).sum(0)[:, None]
        return np.nansum(values, 0) / np.where(times_held_out > 0, times_held_out, np.nan)

    def _observed_variance(self) -> np.ndarray:
        """The variance (traits,) of the families' observed BLUPs; NaN for a trait without genetic variance."""
        return np.where(self.index.variance > 0, np.nanvar(self.observed, 0, ddof=1), np.nan)

    def _score_trait(self, column: int, blups: np.ndarray, baseline: np.ndarray) -> dict[str, float]:
        """Score one trait's held-out predictions: their error, their order, and how well they select.

        ``blups`` (families,) are predicted departures from ``baseline``, the training mean of each family's fold.
        ``nse`` is the normalised squared error: the mean squared error divided by the observed variance.
        """
        known = ~np.isnan(self.observed[:, column] + blups)
        if not known.any():
            return dict.fromkeys(("rmse", "r2", "spearman", "nse", *MEASURES), np.nan)
        observed = self.observed[known, column]
        predicted = blups[known]
        regression = regression_scores(observed, predicted + baseline[known])
        sign = np.copysign(1, self.index.weights[column])  # −1 where less is better
        return {
            "rmse": regression["rmse"],
            "r2": regression["r2"],
            "spearman": correlation(observed, predicted, "spearman"),
            "nse": float(regression["rmse"] ** 2 / self._observed_variance()[column]),
            **selection_measures(sign * observed, sign * predicted, self.index.number_to_keep(len(observed))),
        }


def _predictions_table(
    families: np.ndarray,
    traits: Sequence[str],
    folds: np.ndarray,
    observed: np.ndarray,
    baseline: np.ndarray,
    predicted: Mapping[str, np.ndarray],
) -> pd.DataFrame:
    """The table ``predictions.csv``: a row for each model, repeat, held-out family and trait with an observed value.

    Args:
        folds: (repeats, families) the fold that held out each family; −1 for none.
        observed: (families, traits).
        baseline: (repeats, families, traits) the training means.
        predicted: By model, the predicted departures (repeats, families, traits) from the baseline.
    """
    cells = np.nonzero((folds >= 0)[..., None] & ~np.isnan(observed))
    repeat, family, trait = cells
    tables = []
    for model, departures in predicted.items():
        columns = {
            "group": families[family],
            "repeat": repeat,
            "fold": folds[repeat, family],
            "model": model,
            "target": np.array(traits, dtype=object)[trait],
            "observed": observed[family, trait],
            "predicted": baseline[cells] + departures[cells],
            "baseline": baseline[cells],
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def _mean_scores(repeats: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over the repeats in which it is not NaN; NaN if there is no such repeat."""
    means = {}
    for name in repeats[0]:
        defined = [scores[name] for scores in repeats if not np.isnan(scores[name])]
        means[name] = float(np.mean(defined)) if defined else np.nan
    return means


# Predictions from relatives


def groups_are_related(trial: Trial) -> bool:
    """Whether any of a trial's groups are related, so that one's lab values help to predict another's."""
    if trial.terms.relatives_from != "pedigree":  # markers or a kinship matrix relate all groups
        return True
    # Among n unrelated groups, the mean correlation (each with itself included) is 1/n.
    all_groups = np.ones(len(trial.families), bool)
    return mean_group_correlation(trial.model, all_groups) * len(all_groups) > 1 + 1e-9


def relatedness_to_training(trial: Trial, members: Sequence[Member], factor: float) -> dict[str, float]:
    """How related the held-out groups are to the assayed training groups of their folds (``members``).

    Args:
        factor: The additive variance over the genetic term's variance, such as 4 for half-sib families.

    Returns:
        A held-out group's additive relationship to its ``closest`` training group, and its ``mean`` relationship to all
        of them, both averaged over the held-out groups. It is empty without relatives, or with too many groups.
    """
    if not trial.model.related or len(trial.families) > MAX_GROUPS_FOR_RELATEDNESS:
        return {}
    relationships = member_relationships(trial.model, factor)
    is_assayed = trial.assays.any(1)
    by_fold = [relationships[np.ix_(~member.train, member.train & is_assayed)] for member in members]
    return {
        "closest": float(np.concatenate([fold.max(1) for fold in by_fold]).mean()),
        "mean": float(np.concatenate([fold.mean(1) for fold in by_fold]).mean()),
    }


@dataclass(frozen=True)
class HeldOutBySource:
    """Held-out groups' mean lab values, and their predictions from each source of information, in one round of folds.

    The first source is the relatives: ``markers``, ``kinship`` or ``pedigree``. A trial with spectra has three more:

    - ``spectra``: the spectra alone.
    - ``both``: the spectra, plus the relatives' prediction of what the spectra leave unexplained.
    - ``ranking``: the joint model. It predicts the genetic value, while the other two include the plot's environment.
    """

    families: np.ndarray  # (families,) names
    traits: Sequence[str]
    fold: np.ndarray  # (families,) the fold that held out each family; −1 for none
    observed: np.ndarray  # (families, traits) means of the lab values, adjusted for the design's effects
    baseline: np.ndarray  # (families, traits) the mean of the training trees in the family's fold
    predicted: Mapping[str, np.ndarray]  # by source, departures (families, traits) from the baseline

    @classmethod
    def cross_validate(
        cls,
        trial: Trial,
        lab_fit: TrialFit,
        members: Sequence[Member],
        joint: JointModel | None = None,
        spectral_predictions: Sequence[np.ndarray] = (),
    ) -> "HeldOutBySource":
        """Refit the mixed model without each fold's lab values, and predict that fold's groups from each source.

        The sources are the relatives and, with ``joint``, the spectra alone, both together, and the model that ranks.

        Args:
            lab_fit: The mixed model of all lab values. It adjusts the observed values.
            members: The folds of one repeat. Their ``train`` masks are over the families.
            joint: The model with spectra, if the trial has any. Its settings are used for each fold.
            spectral_predictions: For each fold, predictions (trees, traits) that did not see its held-out families.
        """
        relatives = trial.terms.relatives_from
        observed = family_means(trial, lab_fit.adjusted_values())
        fold = np.full(len(observed), -1)
        baseline = np.full(observed.shape, np.nan)
        predicted: dict[str, np.ndarray] = {}
        with progress(f"Validating the {relatives}", len(members)) as advance:
            for position, member in enumerate(members):
                [fit] = trial.fit_folds(member.train[None])
                by_source = {relatives: fit.merit.value.T}
                if joint:
                    by_source |= _predict_with_spectra(
                        trial, member.train, fit, joint, spectral_predictions[position]
                    )
                held = ~member.train
                for source, values in by_source.items():
                    predicted.setdefault(source, np.full(observed.shape, np.nan))[held] = values[held]
                fold[held] = member.fold
                baseline[held] = fit.mean
                advance(1)
        return cls(trial.families, trial.traits, fold, observed, baseline, predicted)

    def correlations(self) -> pd.DataFrame:
        """The table ``sources.csv``: the correlation of observed and predicted values, by trait (row) and source."""
        columns: dict[str, Any] = {"target": self.traits}
        for source, departures in self.predicted.items():
            columns[source] = list(map(correlation, self.observed.T, (self.baseline + departures).T))
        return pd.DataFrame(columns)

    def table(self) -> pd.DataFrame:
        """The held-out predictions in the form of ``predictions.csv``, with each source as a model."""
        predicted = {source: departures[None] for source, departures in self.predicted.items()}
        return _predictions_table(
            self.families, self.traits, self.fold[None], self.observed, self.baseline[None], predicted
        )


def _predict_with_spectra(
    trial: Trial, is_training: np.ndarray, fold_fit: TrialFit, joint: JointModel, spectral: np.ndarray
) -> dict[str, np.ndarray]:
    """One fold's predictions (families, traits) of departures from the mean, in three ways.

    ``spectra`` uses the spectra alone. ``both`` adds the relatives' BLUP of what the spectra leave unexplained.
    ``ranking`` is the mixed model of lab values and spectra that ranks the candidates.

    Args:
        is_training: (families,) those whose lab values the fold may use.
        fold_fit: The mixed model of those lab values.
        spectral: (trees, traits) the fold's predictions from spectra.
    """
    # Records without a family have the code −1, which picks the appended True: they are never held out.
    is_training_record = np.append(is_training, True)[trial.model.design.family]
    values = np.where(is_training_record[:, None], trial.records, np.nan)
    # A held-out group lacks all its lab values, so a fit of all traits together would add little, and be much slower.
    ranking = JointModel.fit(trial, joint.scans, values, spectral, replace(joint.settings, traits="separate"))

    # Regress the training trees' lab values on their predictions, with a slope that is not negative.
    y = fold_fit.adjusted_values() - fold_fit.mean
    x = spectral if joint.scans.one_per_family else trial.fit(spectral).adjusted_values()
    x = x - np.nanmean(np.where(np.isnan(y), np.nan, x), 0)
    x_squares = np.nansum(np.where(np.isnan(y), np.nan, x**2), 0)
    explained = x * np.nansum(x * y, 0).clip(0) / x_squares.clip(1e-300)
    from_spectra = family_means(trial, explained)
    return {
        "spectra": from_spectra,
        "both": from_spectra + trial.fit(y - np.nan_to_num(explained)).merit.value.T,
        "ranking": ranking.estimates(lambda fit: fit.merit).value.T,
    }
