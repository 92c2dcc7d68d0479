"""The result of a sweep."""

from dataclasses import dataclass, field

import pandas as pd

from hsinet.commands.results.run import Run
from hsinet.report.page import Page
from hsinet.report.sweep import sweep_page, verdict
from hsinet.tuning.nested import Tuned


@dataclass(eq=False, repr=False)
class Sweep(Run):
    """The result of a search over settings, as :func:`hsinet.sweep` returns it.

    ``predictions`` and ``metrics`` are nested. ``model`` is the best setting, refitted on all rows.
    """

    tuned: Tuned = field(kw_only=True)

    @property
    def best(self) -> list[str]:
        """The best setting's swept values, as overrides."""
        return self.tuned.winner.overrides

    @property
    def trials(self) -> pd.DataFrame:
        """A row per setting, with its scores on the folds that chose among them."""
        return self.tuned.trials

    @property
    def choices(self) -> pd.DataFrame:
        """A row per outer fold, with the setting that predicted it."""
        return self.tuned.choices

    def _verdicts(self) -> list[str]:
        skilled = any(found["vs_guess"] == "better" for found in self.metrics["verdicts"].values())
        return [verdict(self.trials, " ".join(self.best), len(self.choices), skilled), *super()._verdicts()]

    def page(self) -> Page:
        counted = self.config["sweep"]["classes_by"] == "accuracy"
        classes = [bool(samples.task.classes) for samples in self.study.tasks]
        loss = "squared error / a guess's"
        if any(classes):
            loss = ("share wrong" if counted else "Brier score / a guess's") if all(classes) else "loss"
        return sweep_page(super().page(), self.trials, self.choices, loss)

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"trials": self.trials, "choices": self.choices}
