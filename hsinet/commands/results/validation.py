"""The result of checking a saved model against new lab values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.external import Check
from hsinet.calibration.suspects import suspects
from hsinet.commands.results.prediction_table import prediction_rows, sample_names
from hsinet.commands.results.run_folder import RunFolder
from hsinet.data.columns import lab_names
from hsinet.formats.tables import Table, write_table
from hsinet.report.page import Page
from hsinet.report.suspects import suspects_section, suspects_sentence
from hsinet.report.validation import shifted_spectra, summary_table, validation_page, verdict


@dataclass(eq=False, repr=False)
class Validation:
    """A saved model against new lab values, as :func:`hsinet.validate` returns it."""

    name: str  # the model's
    table: Table
    group_names: np.ndarray
    checks: Sequence[Check]  # by target
    folder: Path | None = None

    def __repr__(self) -> str:
        return "\n".join([*self.answer(), "", self.summary().to_string(index=False)])

    def _repr_html_(self) -> str:
        return self.page().frame()

    @property
    def notes(self) -> list[str]:
        return self.table.notes

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The figures and counts by model and target; and by target ``holds``, ``faults`` and ``confusion``."""
        checks = {check.held.target: check for check in self.checks}
        counts = {
            target: {
                "rows": len(check.held.rows),
                "groups": check.samples,
                "training_rows": check.training_rows,
                "rescans": check.rescans,
            }
            for target, check in checks.items()
        }
        return {
            "models": {self.name: {target: check.figures for target, check in checks.items()}},
            "counts": {self.name: counts},
            "holds": {target: check.holds for target, check in checks.items()},
            "faults": {target: check.faults for target, check in checks.items()},
            "confusion": {
                target: check.held.named_confusion() for target, check in checks.items() if check.held.classes
            },
        }

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row per target and sample, with the lab's value and the model's."""
        frames = [
            prediction_rows(self._samples, self.name, check.held).assign(
                distance=check.diagnosis["distance"].to_numpy()
            )
            for check in self.checks
        ]
        return pd.concat(frames, ignore_index=True).drop(columns=["repeat", "fold"])

    @cached_property
    def outliers(self) -> pd.DataFrame:
        """The doubtful lab values and scans."""
        return suspects(
            [check.diagnosis for check in self.checks], self._samples.assign(id=lab_names(self.table))
        )

    def answer(self) -> list[str]:
        """Whether the calibration holds and what to do, in paragraphs."""
        return [
            *map(verdict, self.checks),
            *(shifted_spectra(self.checks) or suspects_sentence(self.outliers)),
        ]

    def summary(self) -> pd.DataFrame:
        return summary_table(self.checks)

    def page(self) -> Page:
        diagnoses = [check.diagnosis for check in self.checks]
        section = suspects_section(self.outliers, diagnoses, lab_names(self.table))
        return validation_page(self.name, self.checks, self.answer(), section, self.notes)

    def write(self, folder: RunFolder) -> None:
        write_table(self.predictions, folder.path / "predictions.csv")
        write_table(self.outliers, folder.path / "outliers.csv")
        folder.write_json("metrics.json", self.metrics)
        self.page().write(folder.path / "report.html")

    @cached_property
    def _samples(self) -> pd.DataFrame:
        return sample_names(self.table, self.group_names)
