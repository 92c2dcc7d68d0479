"""Validation with a pedigree or markers: how related the held-out groups were, and what each source predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.diagnostics import correlation
from hsinet.breeding.fit import TrialFit
from hsinet.breeding.relatives.relatedness import mean_group_correlation, member_relationships
from hsinet.breeding.trial import Trial
from hsinet.evaluation.splits import Member
from hsinet.progress import progress
from hsinet.selection.genetic_signal import GeneticSignal

MOST_GROUPS_COMPARED = 8_000  # pair by pair


def groups_are_related(trial: Trial) -> bool:
    """Whether one group's lab values can tell of another's effect."""
    everyone = np.ones(len(trial.families), bool)
    return (
        trial.terms.relatives_from != "pedigree"
        or mean_group_correlation(trial.model, everyone) * len(everyone) > 1 + 1e-9
    )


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
    which joins the two as the ranking does: it leaves out the part of a spectrum that relatives do not share.
    """

    families: np.ndarray  # (families,) names
    traits: Sequence[str]
    fold: np.ndarray  # (families,) −1 where not held out
    observed: np.ndarray  # (families, traits) means, clear of the design's effects
    baseline: np.ndarray  # (families, traits) the mean of the fold's training trees
    predicted: Mapping[str, np.ndarray]  # (families, traits) departures from it

    @classmethod
    def of(
        cls, trial: Trial, lab: TrialFit, members: Sequence[Member], spectral: Sequence[np.ndarray] = ()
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
                if spectral:
                    found |= _with_spectra(trial, member.train, fit, spectral[place])
                for source, values in found.items():
                    predicted.setdefault(source, np.full(observed.shape, np.nan))[held] = values[held]
                fold[held], baseline[held] = member.fold, fit.mean
                advance(1)
        return cls(trial.families, trial.traits, fold, observed, baseline, predicted)

    def correlations(self) -> pd.DataFrame:
        """``sources.csv``: a row for each trait, and a column for each source."""
        columns: dict[str, Any] = {
            source: [
                correlation(*pair) for pair in zip(self.observed.T, (self.baseline + values).T, strict=True)
            ]
            for source, values in self.predicted.items()
        }
        return pd.DataFrame({"target": self.traits} | columns)

    def table(self) -> pd.DataFrame:
        """The predictions, in the columns of ``predictions.csv``."""
        cells = family, trait = np.nonzero(~np.isnan(self.observed + self.baseline))
        place = {"group": self.families[family], "repeat": 0, "fold": self.fold[family]}
        known = {"target": np.array(self.traits, dtype=object)[trait], "observed": self.observed[cells]}
        baseline = self.baseline[cells]
        return pd.concat(
            [
                pd.DataFrame(
                    place
                    | {"model": source}
                    | known
                    | {"predicted": baseline + values[cells], "baseline": baseline}
                )
                for source, values in self.predicted.items()
            ],
            ignore_index=True,
        )


def _with_spectra(
    trial: Trial, train: np.ndarray, lab: TrialFit, predicted: np.ndarray
) -> dict[str, np.ndarray]:
    """One fold's predictions (families, traits). For ``both``, relatives predict what the spectra leave unexplained."""
    values = np.where(train[trial.design.family, None], trial.values, np.nan)
    signal = GeneticSignal.of(trial, predicted, values, lab)
    x, y = signal.all_trees.adjusted(), lab.adjusted() - lab.mean
    x = np.where(np.isnan(predicted), np.nan, x - np.nanmean(x + 0 * y, 0))
    explained = x * np.nansum(x * y, 0).clip(0) / np.nansum(x**2 + 0 * y, 0).clip(1e-300)
    spectra = _family_means(trial, explained)
    return {
        "spectra": spectra,
        "both": spectra + trial.fit(y - np.nan_to_num(explained)).merit.value.T,
        "ranking": signal.added_to(lab.merit, (trial.assays > 0).T & train, lambda fit: fit.merit).value.T,
    }


def _family_means(trial: Trial, values: np.ndarray) -> np.ndarray:
    return pd.DataFrame(values).groupby(trial.design.family).mean().to_numpy()
