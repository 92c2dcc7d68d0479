"""All that a run of ``select`` found, as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.analysis import TrialAnalysis
from hsinet.errors import InputError
from hsinet.selection.base_learners import ANCHOR
from hsinet.selection.decision import Decision
from hsinet.selection.model import SelectionModel
from hsinet.selection.outer_folds import FRCF
from hsinet.selection.spectra_study import SpectraStudy
from hsinet.selection.validation import HeldOutFamilies, Sources


@dataclass(repr=False)
class Findings:
    """The decision and its validation. A table is empty where the trial lacks the spectra or relatives for it."""

    lab: TrialAnalysis
    decision: Decision
    study: SpectraStudy | None
    held_out_sources: Sources | None
    relatedness: Mapping[str, float]  # of held-out groups to training ones
    schemes: Mapping[str, np.ndarray]  # factors on the traits' weights
    advice: Sequence[str]  # on checks and candidates that no flag names

    @property
    def notes(self) -> list[str]:
        return self.lab.notes

    @property
    def components(self) -> pd.DataFrame:
        return self.lab.components

    @property
    def variances(self) -> pd.DataFrame:
        return self.lab.variances

    @cached_property
    def covariances(self) -> pd.DataFrame:
        """Between the traits, and with their predictions from spectra, in the model that ranks."""
        return self.study.joint.covariances(self.lab) if self.study else self.lab.covariances

    @property
    def blups(self) -> pd.DataFrame:
        return self.lab.blups

    @property
    def individuals(self) -> pd.DataFrame:
        return self.lab.individuals

    @property
    def level(self) -> float:
        """Of the intervals."""
        return self.decision.policy.level

    @property
    def model(self) -> SelectionModel:
        return self._spectra.model

    @property
    def models(self) -> Sequence[str]:
        """FRCF-MTR, then the comparators."""
        return self.study.models if self.study else ()

    @property
    def validation(self) -> HeldOutFamilies:
        return self._spectra.validation

    @cached_property
    def ranking(self) -> pd.DataFrame:
        return self.decision.ranking()

    @cached_property
    def family_ranking(self) -> pd.DataFrame:
        """The ranking of the families, where ``ranking`` is of individuals or parents."""
        index, policy = self.decision.family_index, self.decision.policy
        if policy.keeps_groups:
            return pd.DataFrame()
        policy = replace(policy, unit="families", max_per_family=None)
        return Decision.of(self.lab, index, policy, self.decision.untested, self.study).ranking()

    @cached_property
    def gain(self) -> pd.DataFrame:
        return self.decision.gain()

    @cached_property
    def genetic_signal(self) -> pd.DataFrame:
        return self.study.genetic_signal() if self.study else pd.DataFrame()

    @cached_property
    def sources(self) -> pd.DataFrame:
        """Held-out correlations of the relatives, the spectra and both."""
        return self.held_out_sources.correlations() if self.held_out_sources else pd.DataFrame()

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """Held-out predictions: a row per model, repeat, family and trait."""
        if self.study:
            return self.validation.table(self.models)
        return self.held_out_sources.table() if self.held_out_sources else pd.DataFrame()

    @cached_property
    def folds(self) -> pd.DataFrame:
        return self.predictions.filter(["group", "repeat", "fold"]).drop_duplicates(ignore_index=True)

    @cached_property
    def fold_targets(self) -> pd.DataFrame:
        return pd.concat(self.study.folds.targets, ignore_index=True) if self.study else pd.DataFrame()

    @cached_property
    def gates(self) -> pd.DataFrame:
        return pd.concat(self.study.folds.gates, ignore_index=True) if self.study else pd.DataFrame()

    @cached_property
    def cross_block(self) -> pd.DataFrame:
        return self.study.cross_block() if self.study else pd.DataFrame()

    @property
    def ablation(self) -> pd.DataFrame:
        return self.study.ablation if self.study else pd.DataFrame()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """``models`` holds means over the repeats; ``ensemble`` and ``comparisons`` average the predictions first."""
        metrics: dict[str, Any] = {"spectra_help": bool(self.study and self.study.helps)}
        if self.decision.policy.unit == "individuals":
            metrics["status_number"] = self.decision.status_number()
        if self.relatedness:
            metrics["relatedness"] = dict(self.relatedness)
        if len(self.sources):
            metrics["sources"] = self.sources.set_index("target").to_dict()
        if not self.study:
            return metrics
        held, seed = self.validation, self.lab.settings.seed
        return metrics | {
            "spectra_p": self.study.p,
            "models": {name: held.scores(name) for name in self.models},
            "ensemble": {name: held.scores(name, ensemble=True) for name in self.models},
            "index": {name: held.selection(name) for name in self.models},
            "comparisons": {name: held.comparison(FRCF, name, seed) for name in self.models[1:]},
        }

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        """With each set of traits weighted double: how many of those kept stay, and the held-out measures."""
        rows, kept = [], self.decision.selected
        for name, factors in self.schemes.items() if kept.any() else ():
            row = {"doubled": name, "still_selected": int((kept & self.decision.chosen(factors)).sum())}
            if self.study:
                rows += [
                    row | {"model": model} | self.validation.selection(model, factors)
                    for model in (FRCF, ANCHOR)
                ]
            else:
                rows.append(row)
        return pd.DataFrame(rows)

    @property
    def _spectra(self) -> SpectraStudy:
        if self.study is None:
            raise InputError("This selection was made without spectra, so it has no model of them.")
        return self.study
