"""The result of ``select``, and its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hsinet.breeding.diagnostics import correlation
from hsinet.commands.results.blup import BlupResult
from hsinet.commands.results.run_folder import RunFolder
from hsinet.formats.tables import write_table
from hsinet.report.page import Page
from hsinet.report.select import selection_page
from hsinet.report.select_answer import Findings, answer
from hsinet.selection.base_learners import ANCHOR
from hsinet.selection.measures import membership
from hsinet.selection.model import SelectionModel
from hsinet.selection.outer_folds import FRCF
from hsinet.selection.validation import Validation

_TABLES = (
    "ranking",
    "predictions",
    "folds",
    "fold_targets",
    "gates",
    "sensitivity",
    "cross_block",
    "ablation",
)


@dataclass(repr=False)
class Selection:
    """What ``select`` returns. Each of its tables is the file of the same name in the run folder."""

    ranking: pd.DataFrame
    level: float  # of the ranking's intervals
    model: SelectionModel
    lab: BlupResult
    validation: Validation
    models: Sequence[str]  # FRCF-MTR, then the comparators
    schemes: Mapping[str, np.ndarray]  # factors on the traits' weights
    ablation: pd.DataFrame
    cross_block: pd.DataFrame
    gates: pd.DataFrame
    fold_targets: pd.DataFrame

    def __repr__(self) -> str:
        return "\n\n".join(self.answer())

    def _repr_html_(self) -> str:
        return self.page().frame()

    @property
    def notes(self) -> list[str]:
        return self.lab.notes

    @property
    def components(self) -> pd.DataFrame:
        return self.lab.components

    @property
    def blups(self) -> pd.DataFrame:
        return self.lab.blups

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """Held-out predictions: a row per model, repeat, family and trait."""
        return self.validation.table(self.models)

    @cached_property
    def folds(self) -> pd.DataFrame:
        return self.predictions[["group", "repeat", "fold"]].drop_duplicates(ignore_index=True)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """``models`` holds means over the repeats; ``ensemble`` and ``comparisons`` average the predictions first."""
        held, seed = self.validation, self.lab.settings.seed
        return {
            "models": {name: held.scores(name) for name in self.models},
            "ensemble": {name: held.scores(name, ensemble=True) for name in self.models},
            "index": {name: held.selection(name) for name in self.models},
            "comparisons": {name: held.comparison(FRCF, name, seed) for name in self.models[1:]},
        }

    @cached_property
    def sensitivity(self) -> pd.DataFrame:
        """With each set of traits weighted double: how many selected families stay, and the held-out measures."""
        index, ranked = self.model.index, self.ranking[self.ranking["rank"].notna()]
        effects, count = (
            ranked.iloc[:, 5 : 5 + len(index.mean)].to_numpy() - index.mean,
            ranked.selected.sum(),
        )
        rows = [
            {
                "doubled": name,
                "still_selected": round(
                    membership(effects @ (index.coefficients * factors), count)[:count].sum()
                ),
                "model": model,
                **self.validation.selection(model, factors),
            }
            for name, factors in (self.schemes if count else {}).items()
            for model in (FRCF, ANCHOR)
        ]
        return pd.DataFrame(rows)

    def answer(self) -> list[str]:
        """Which families to keep and how sure that is, in plain words."""
        return answer(self._findings)

    def page(self) -> Page:
        return selection_page(
            self._findings, self.lab.concordance, self.lab.tissue_contrasts, self.lab.band_heritability
        )

    def write(self, run: RunFolder) -> None:
        self.lab.write_tables(run.path)
        for name in _TABLES:
            if len(table := getattr(self, name)):
                write_table(table, run.path / f"{name}.csv")
        run.write_json("metrics.json", self.metrics)
        self.model.saved().write(run.path / "model")
        self.page().write(run.path / "report.html")

    @cached_property
    def _findings(self) -> Findings:
        held = self.validation
        return Findings(
            ranking=self.ranking,
            components=self.components.assign(weight=self.model.index.weights),
            metrics=self.metrics,
            observed=held.observed,
            predicted=held.values(FRCF),
            index_correlation=correlation(*held.indices(held.ensemble(FRCF))),
            repeats=len(held.folds),
            level=self.level,
            sensitivity=self.sensitivity,
            cross_block=self.cross_block,
            ablation=self.ablation,
            gates=self.gates,
            notes=self.notes,
        )
