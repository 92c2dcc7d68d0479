"""The results of a run of ``select``, as tables."""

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
from hsinet.selection.validation import HeldOutBySource, HeldOutFamilies


@dataclass(repr=False)
class Findings:
    """A selection decision and its validation, as the tables that ``select`` writes. docs/selection.md describes them.

    A table is empty if the trial lacks the spectra or the relatives that it needs.
    """

    lab: TrialAnalysis  # the analysis of the lab values alone
    decision: Decision
    study: SpectraStudy | None  # None without spectra
    held_out_sources: HeldOutBySource | None  # None without related groups
    relatedness: Mapping[str, float]  # of held-out groups to the training groups
    weight_schemes: Mapping[str, np.ndarray]  # by name, factors (traits,) on the weights, for ``sensitivity``
    advice: Sequence[str]  # paragraphs that suggest --check or --candidates
    locations: pd.DataFrame  # (records, columns) each record's parents, origin and place, for the report

    @property
    def notes(self) -> list[str]:
        """Remarks on what was read, left out or assumed."""
        return self.lab.notes

    @property
    def components(self) -> pd.DataFrame:
        """Each trait's variance components and heritability, from its own lab values."""
        return self.lab.components

    @property
    def variances(self) -> pd.DataFrame:
        """The variance of each random term for each trait, with its standard error."""
        return self.lab.variances

    @cached_property
    def covariances(self) -> pd.DataFrame:
        """The estimated covariances among the traits and their predictions from spectra, for each random term."""
        return self.study.joint.covariance_table(self.lab) if self.study else self.lab.covariances

    @property
    def blups(self) -> pd.DataFrame:
        """The families' BLUPs from lab values, without the spectra."""
        return self.lab.blups

    @property
    def individuals(self) -> pd.DataFrame:
        """The individuals' breeding values from lab values, without the spectra."""
        return self.lab.individuals

    @property
    def model(self) -> SelectionModel:
        """The model that ranks new families from their spectra. A trial without spectra has none."""
        return self._require_study().model

    @property
    def models(self) -> Sequence[str]:
        """The names of the validated models of spectra: the main one (FRCF-MTR), then those it is compared with."""
        return self.study.models if self.study else ()

    @property
    def validation(self) -> HeldOutFamilies:
        """The predictions from spectra for held-out families. A trial without spectra has none."""
        return self._require_study().validation

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """A row for each candidate, the best first. The column ``selected`` marks those to keep."""
        return self.decision.ranking()

    @cached_property
    def family_ranking(self) -> pd.DataFrame:
        """The ranking of the families or crosses, if ``ranking`` lists individuals or parents. Otherwise empty."""
        decision = self.decision
        if decision.settings.keeps_groups:
            return pd.DataFrame()
        settings = replace(decision.settings, unit="families", max_per_family=None)
        by_family = Decision.from_analysis(
            self.lab, decision.family_index, settings, decision.untested, self.study
        )
        return by_family.ranking()

    @cached_property
    def gain(self) -> pd.DataFrame:
        """The expected gain in each trait from keeping the selected candidates, with its interval."""
        return self.decision.gain()

    @cached_property
    def genetic_signal(self) -> pd.DataFrame:
        """Each trait's genetic correlation with its prediction from spectra, and the accuracy of spectra alone."""
        return self.study.genetic_signal() if self.study else pd.DataFrame()

    @cached_property
    def sources(self) -> pd.DataFrame:
        """The correlations of held-out groups' lab values with predictions from relatives, from spectra, and both."""
        return self.held_out_sources.correlations() if self.held_out_sources else pd.DataFrame()

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The predictions for held-out families: a row for each model, repeat, family and trait."""
        if self.study:
            return self.validation.table(self.models)
        return self.held_out_sources.table() if self.held_out_sources else pd.DataFrame()

    @cached_property
    def folds(self) -> pd.DataFrame:
        """The fold in which each family was held out, for each repeat."""
        return self.predictions.filter(["group", "repeat", "fold"]).drop_duplicates(ignore_index=True)

    @cached_property
    def fold_targets(self) -> pd.DataFrame:
        """The training families' BLUPs that each outer fold learnt from. Empty without spectra."""
        return pd.concat(self.study.folds.target_tables, ignore_index=True) if self.study else pd.DataFrame()

    @cached_property
    def gates(self) -> pd.DataFrame:
        """For each outer fold and trait, the weight and settings of the *head*, a regression on several calibrations.

        The prediction from spectra blends the head with plain PLS, which has the rest of the weight. Empty without
        spectra.
        """
        return pd.concat(self.study.folds.gate_tables, ignore_index=True) if self.study else pd.DataFrame()

    @cached_property
    def cross_block(self) -> pd.DataFrame:
        """How well the trees of one block predict their family's lab values in the other blocks."""
        return self.study.cross_block() if self.study else pd.DataFrame()

    @property
    def ablation(self) -> pd.DataFrame:
        """How much each set of ``--auxiliary`` columns lowers the held-out error, and which set is used."""
        return self.study.ablation if self.study else pd.DataFrame()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of ``metrics.json``: whether spectra help, and the scores on held-out families.

        ``models`` and ``index`` average the scores over the repeats. ``ensemble`` and ``comparisons`` average the
        predictions first, and then score them.
        """
        metrics: dict[str, Any] = {"spectra_help": bool(self.study and self.study.spectra_help)}
        if self.decision.settings.unit == "individuals":
            metrics["status_number"] = self.decision.status_number()
        if self.relatedness:
            metrics["relatedness"] = dict(self.relatedness)
        if len(self.sources):
            metrics["sources"] = self.sources.set_index("target").to_dict()
        if not self.study:
            return metrics
        validation = self.validation
        seed = self.lab.settings.seed
        return metrics | {
            "spectra_p": self.study.index_p_value,
            "models": {name: validation.scores(name) for name in self.models},
            "ensemble": {name: validation.scores(name, ensemble=True) for name in self.models},
            "index": {name: validation.index_scores(name) for name in self.models},
            "comparisons": {name: validation.comparison(FRCF, name, seed) for name in self.models[1:]},
        }

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        """How many of the selected candidates stay selected if the weight of one set of traits is doubled.

        With spectra, each set has two rows of held-out scores on that index: one for the main model of spectra
        (``FRCF``), and one for plain PLS (``ANCHOR``).
        """
        selected = self.decision.selected
        if not selected.any():
            return pd.DataFrame()
        rows = []
        for name, factors in self.weight_schemes.items():
            still_selected = selected & self.decision.select_with_weights(factors)
            row = {"doubled": name, "still_selected": int(still_selected.sum())}
            if self.study:
                for model in (FRCF, ANCHOR):
                    rows.append(row | {"model": model} | self.validation.index_scores(model, factors))
            else:
                rows.append(row)
        return pd.DataFrame(rows)

    def _require_study(self) -> SpectraStudy:
        """The analysis of the spectra. Raises an ``InputError`` if the trial had none."""
        if self.study is None:
            raise InputError(
                "This selection was made without spectra, so it has no model of spectra and no validation of one. "
                "Run select on a table that has spectra."
            )
        return self.study
