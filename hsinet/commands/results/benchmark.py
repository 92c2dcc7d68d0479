"""The result of a benchmark."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hsinet.commands.results.run import Run
from hsinet.commands.results.run_folder import RunFolder
from hsinet.commands.settings.inputs import inputs_used
from hsinet.commands.settings.study import StudyInput
from hsinet.evaluation.comparison import compare
from hsinet.evaluation.held_out import HeldOut
from hsinet.models.inference.predictor import Predictor
from hsinet.report.leaderboard import leaderboard_page, leaderboard_table, verdicts
from hsinet.report.page import Page, listed
from hsinet.training.saving import saved_predictor
from hsinet.tuning.nested import Tuned


@dataclass(eq=False, repr=False)
class Benchmark(Run):
    """The result of comparing models, as :func:`hsinet.benchmark` returns it.

    ``predictions`` and ``metrics`` cover every model. ``model`` is the best over all targets.
    """

    tuned: Mapping[str, Tuned] = field(kw_only=True)

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """A row per target and model: see :func:`hsinet.evaluation.comparison.compare`."""
        held = {name: self.held_out(name) for name in self.models}
        boards = [
            self._board(dict(zip(held, target, strict=True))) for target in zip(*held.values(), strict=True)
        ]
        board = pd.concat(boards, ignore_index=True)
        sizes = {
            name: sum(task.model.parameter_count() for task in tasks) for name, tasks in self.models.items()
        }
        seconds = {name: tuned.seconds for name, tuned in self.tuned.items()}
        inputs = {name: inputs_used(tuned.chosen) for name, tuned in self.tuned.items()}
        board = board.assign(inputs=board["model"].map(inputs))
        return board.assign(seconds=board["model"].map(seconds), parameters=board["model"].map(sizes))

    def _board(self, models: Mapping[str, HeldOut]) -> pd.DataFrame:
        """One target's rows. The order and the tests are those within its batches; ``score`` is over all rows."""
        settings = self.study.groups, self.config["benchmark"]["reference"], self.config["seed"]
        board = compare(models, *settings)
        batches = self.batches[board["target"][0]]
        if not batches.names:
            return board
        within = {name: batches.within(held) for name, held in models.items()}
        ranked = compare(within, *settings)
        overall = ["metric", "score", "lower", "upper"]
        ranked[overall] = board.set_index("model").loc[ranked["model"], overall].reset_index(drop=True)
        r2 = [within[name].scores()["r2"] for name in ranked["model"]]
        return ranked.assign(within=listed(batches.names), r2_within=r2)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """The trials of those models that had settings to sweep."""
        return self._of_swept("trials")

    def predictor(self, name: str) -> Predictor:
        """Any of the models, refitted on all rows."""
        return (
            self.model if name == self.name else Run(self.config, self.study, {name: self.models[name]}).model
        )

    def summary(self) -> pd.DataFrame:
        return leaderboard_table(self.leaderboard)

    def _verdicts(self) -> list[str]:
        paragraphs = verdicts(self.leaderboard, self._guesses, self.config["benchmark"]["reference"])
        if len(self.study.targets) == 1:
            return paragraphs
        skill = self.leaderboard.loc[self.leaderboard["model"] == self.name, "vs_guess"]
        outcome = f"{self.name} comes first" if (skill == "better").any() else "there is no winner"
        return [f"Over all targets, {outcome}.", *paragraphs]

    def page(self) -> Page:
        winners = {
            name: " ".join(tuned.winner.overrides) for name, tuned in self.tuned.items() if len(tuned.trials)
        }
        groups = len(np.unique(self.study.groups[self.held_out()[0].rows]))
        best = super().page()
        return leaderboard_page(
            best, self.name, self.leaderboard, self.answer(), self._guesses, groups, winners
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        swept = {"trials": self.trials, "choices": self._of_swept("choices")} if len(self.trials) else {}
        return super().tables() | {"leaderboard": self.leaderboard} | swept

    def write(self, folder: RunFolder, command: str, given: StudyInput, **flags: Any) -> None:
        (folder.path / "models").mkdir()
        for name in self.models:
            saved_predictor(self.predictor(name)).write(folder.path / "models" / name)
        super().write(folder, command, given, **flags)

    @property
    def _guesses(self) -> dict[str, float]:
        return {
            held.target: held.baseline.scores()["accuracy" if held.classes else "rmse"]
            for held in self.held_out()
        }

    def _of_swept(self, table: str) -> pd.DataFrame:
        tables = {name: getattr(tuned, table) for name, tuned in self.tuned.items() if len(tuned.trials)}
        return (
            pd.concat(tables, names=["model"]).reset_index(0).reset_index(drop=True)
            if tables
            else pd.DataFrame()
        )
