"""The result of a suite."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import Config
from hsinet.commands.results.run_folder import RunFolder
from hsinet.commands.settings.inputs import tallied
from hsinet.commands.suites.plan import Plan, Published
from hsinet.evaluation.across_tables import AcrossTables, across_tables
from hsinet.evaluation.comparison import LEVEL
from hsinet.evaluation.resampling import benjamini_hochberg, sign_flip_test
from hsinet.formats.tables import write_table
from hsinet.report.page import Page
from hsinet.report.suite.report import SuiteReport
from hsinet.report.suite.tables import SuiteTables
from hsinet.training.settings import TrainerSettings

RESULTS = "results1"  # the run's folder that --reuse reads; the number is its format's version


@dataclass(frozen=True, eq=False)
class Outcome:
    """One model's held-out errors for one target, with one seed."""

    table: str
    target: str
    model: str
    seed: int
    classes: bool
    counts: np.ndarray  # (groups,) of held-out rows
    losses: np.ndarray  # (groups,) their summed squared errors, or their wrong classes
    inputs: list[str]  # by fold
    seconds: float  # for all of the table's targets
    published: Published | None
    place: tuple[int, int]  # of the table and the target, as the user listed them

    @property
    def metric(self) -> str:
        return "accuracy" if self.classes else "rmse"

    @property
    def score(self) -> float:
        loss = float(self.losses.sum() / self.counts.sum())
        return 1 - loss if self.classes else loss**0.5


class Suite:
    """Models compared over tables and seeds, as :func:`hsinet.benchmark` returns them with ``suite`` or ``seeds``.

    A model's *error* is its RMSE, or its share of wrong classes.
    """

    def __init__(
        self, plan: Plan, outcomes: Sequence[Outcome], notes: list[str], folder: Path | None
    ) -> None:
        self.plan, self.notes, self.folder = plan, notes, folder
        self.models = [entrant.name for entrant in plan.entrants]
        self._outcomes = sorted(outcomes, key=lambda one: (one.place, self.models.index(one.model), one.seed))

    def __repr__(self) -> str:
        return self.summary().to_string(index=False)

    def _repr_html_(self) -> str:
        return self.page().frame()

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row per table, target, model and seed."""
        columns = ("table", "target", "model", "seed", "metric", "score", "seconds")
        return pd.DataFrame(
            {name: getattr(outcome, name) for name in columns} | {"inputs": tallied(outcome.inputs)}
            for outcome in self._outcomes
        )

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """A row per table, target and model, with the mean and SD over seeds."""
        tasks = groupby(self._outcomes, lambda outcome: outcome.place)
        boards = [board for _, outcomes in tasks if len(board := self._board(list(outcomes)))]
        return pd.concat(boards, ignore_index=True)

    def _board(self, outcomes: Sequence[Outcome]) -> pd.DataFrame:
        by_model = {name: list(seeds) for name, seeds in groupby(outcomes, lambda outcome: outcome.model)}
        # A mean over only the seeds that did not diverge would flatter.
        by_model = {name: seeds for name, seeds in by_model.items() if len(seeds) == len(self.plan.seeds)}
        if not by_model:
            return pd.DataFrame()
        first, reference = outcomes[0], self.plan.reference
        scores = pd.DataFrame({name: [outcome.score for outcome in by_model[name]] for name in by_model})
        error = 1 - scores.mean() if first.classes else scores.mean()
        board = pd.DataFrame(
            {"table": first.table, "target": first.target, "model": scores.columns}, scores.columns
        )
        board = board.assign(
            rank=error.rank(), metric=first.metric, score=scores.mean(), sd=scores.std(), error=error
        )
        board[["ratio", "q_vs_reference", "vs_reference"]] = np.nan, np.nan, ""
        if reference in by_model:
            tested = sum(outcome.counts for outcome in by_model[reference]) > 0
            losses = pd.DataFrame(
                {name: np.sum([one.losses for one in by_model[name]], 0)[tested] for name in by_model}
            )
            gaps = losses.drop(columns=reference).sub(losses[reference], axis=0)
            board["ratio"] = error / (error[reference] or np.nan)
            if len(gaps.columns):
                q = pd.Series(benjamini_hochberg(sign_flip_test(gaps.to_numpy(), 20_000)), gaps.columns)
                verdicts = (
                    (gaps.sum() < 0).map({True: "better", False: "worse"}).mask(q > LEVEL, "within noise")
                )
                board = board.assign(
                    q_vs_reference=q, vs_reference=verdicts.reindex(board.index, fill_value="")
                )
        figure = first.published or Published(np.nan, "")
        return board.assign(
            published=figure.score,
            ratio_to_published=error / ((1 - figure.score if first.classes else figure.score) or np.nan),
            citation=figure.citation,
            inputs=[tallied([name for one in seeds for name in one.inputs]) for seeds in by_model.values()],
            seconds=[sum(one.seconds for one in seeds) for seeds in by_model.values()],
        )

    @cached_property
    def _across(self) -> AcrossTables:
        """Of the models that have a score for every target."""
        errors = self.leaderboard.pivot(index=["table", "target"], columns="model", values="error")
        return across_tables(errors.dropna(axis=1), self.plan.reference)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """A row per model, best first. The ratios are geometric means over the numeric targets."""
        numeric, across = self.leaderboard[self.leaderboard["metric"] == "rmse"], self._across
        with np.errstate(divide="ignore"):
            means = np.exp(np.log(numeric[["ratio", "ratio_to_published"]]).groupby(numeric["model"]).mean())
        tests = {"p_vs_reference": across.p_vs_reference, "q_vs_reference": across.q_vs_reference}
        table = pd.DataFrame({"mean_rank": across.mean_ranks, **means, **tests})
        table = table.reindex([name for name in self.models if name in set(self.leaderboard["model"])])
        return table.sort_values("mean_rank", kind="stable").rename_axis("model").reset_index()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The seeds, and the test across tables."""
        across = self._across
        return {
            "seeds": list(self.plan.seeds),
            "reference": self.plan.reference,
            "tables": across.tables,
            "mean_ranks": across.mean_ranks.to_dict(),
            "friedman": {"statistic": across.friedman, "p": across.p},
            "critical_difference": across.critical_difference,
        }

    @cached_property
    def _report(self) -> SuiteReport:
        models = [name for name in self.models if name in set(self.ranks["model"])]
        tables = SuiteTables(self.leaderboard, self.ranks, models, self.plan.reference, len(self.plan.seeds))
        return SuiteReport(tables, self._across)

    def answer(self) -> list[str]:
        return self._report.answer()

    def summary(self) -> pd.DataFrame:
        return self._report.tables.by_name["scores"].cells

    def page(self) -> Page:
        return self._report.page(self.notes)

    def write(self, folder: RunFolder, file: Path | str | None, config: Config) -> None:
        """Fill the run folder. ``config`` is that of any one of the fits."""
        for name in ("scores", "leaderboard", "ranks"):
            write_table(getattr(self, name), folder.path / f"{name}.csv")
        folder.write_json("metrics.json", self.metrics)
        self.page().write(folder.path / "report.html")
        self._report.write_paper(folder.path / "paper")
        tables = [
            {
                "name": table.name,
                **table.given.flags,
                **table.given.table.flags,
                "overrides": list(table.overrides),
            }
            | {"table": source if isinstance(source := table.given.table.table, str | Path) else None}
            for table in self.plan.tables
        ]
        settings = {
            "seeds": list(self.plan.seeds),
            "reference": self.plan.reference,
            "overrides": list(self.plan.overrides),
            "models": {
                one.name: {"model": one.model, "overrides": list(one.overrides)} for one in self.plan.entrants
            },
        }
        sources = [file, *(source for table in self.plan.tables for source in table.given.table.sources)]
        device = TrainerSettings.of(config["trainer"]).device_type
        folder.record("benchmark", settings, {"suite": file, "tables": tables}, sources, device)
