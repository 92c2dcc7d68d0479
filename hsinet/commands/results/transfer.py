"""The result of ``transfer``, and its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hsinet.calibration.transfer.choice import TargetOutcome
from hsinet.commands.results.run_folder import RunFolder
from hsinet.formats.tables import write_table
from hsinet.models.inference.predictor import Predictor
from hsinet.report.page import Page
from hsinet.report.transfer import answer, methods_table, transfer_page
from hsinet.training.saving import saved_predictor


@dataclass(eq=False, repr=False)
class Transfer:
    """A model for another instrument, and how its correction was chosen. ``predict`` takes it as a run."""

    model: Predictor
    outcomes: Sequence[TargetOutcome]
    paired: bool  # the reference is the old instrument's answer, and not the lab's
    forced: bool  # the user named the method
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.answer())

    def _repr_html_(self) -> str:
        return self.page().frame()

    @property
    def metrics(self) -> dict[str, Any]:
        """By target: the method, and each method's error on standards that were left out."""
        return {
            "reference": "old instrument" if self.paired else "lab",
            "targets": {
                outcome.target: {
                    "method": outcome.method,
                    "standards": outcome.standards,
                    "rmse": {method: outcome.error(method) for method in outcome.left_out},
                    "suspects": outcome.suspects,
                }
                for outcome in self.outcomes
            },
        }

    @property
    def standards(self) -> pd.DataFrame:
        """A row per target and scan: the reference, and the answer without and with the correction."""
        frames = []
        for outcome in self.outcomes:
            answers = {
                "reference": outcome.reference,
                "uncorrected": outcome.left_out["none"],
                "corrected": outcome.left_out[outcome.method],
            }
            columns = {
                name: np.array(outcome.classes)[values.argmax(1)] if outcome.classes else values[:, 0]
                for name, values in answers.items()
            }
            frames.append(pd.DataFrame({"id": outcome.names, "target": outcome.target, **columns}))
        return pd.concat(frames, ignore_index=True)

    def answer(self) -> list[str]:
        """What was done for each target and whether it is enough, in plain words."""
        return answer(self.outcomes, self.paired, self.forced)

    def summary(self) -> pd.DataFrame:
        """Each method's error on standards that were left out."""
        return methods_table(self.outcomes)

    def page(self) -> Page:
        return transfer_page(self.outcomes, self.paired, self.forced, self.notes)

    def write(self, folder: RunFolder) -> None:
        write_table(self.standards, folder.path / "standards.csv")
        if all(part.model.linear() is not None for part in self.model.parts):
            coefficients = self.model.coefficients().reset_index(allow_duplicates=True)
            write_table(coefficients, folder.path / "coefficients.csv")
        folder.write_json("metrics.json", self.metrics)
        saved_predictor(self.model).write(folder.path / "model")
        self.page().write(folder.path / "report.html")
