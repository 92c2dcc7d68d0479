"""``hsinet benchmark``: compare several models on identical folds, and test their differences."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.commands.suite import Suite, run_suite
from hsinet.commands.train import Run
from hsinet.config.given_modules import ModelChoice, register_models
from hsinet.config.space import BenchmarkSpace, model_names, suitable_models, summarise_names, treatment_name
from hsinet.config.study import StudyInput, band_choices
from hsinet.config.suite import suite_plan
from hsinet.errors import InputError
from hsinet.evaluation.comparison import compare_models
from hsinet.evaluation.held_out import HeldOut
from hsinet.evaluation.within import subtract_batch_means
from hsinet.formats.tables.conditions import Conditions
from hsinet.formats.tables.read import Source, TableInput
from hsinet.inference.predictor import Predictor
from hsinet.inference.saving import serialise_predictor
from hsinet.report.grades import Skill
from hsinet.report.leaderboard import leaderboard_answer, leaderboard_page, leaderboard_table
from hsinet.report.page import Page, join_names
from hsinet.runs.call import repeatable
from hsinet.runs.folder import RunFolder, run_folder
from hsinet.tuning.nested import Tuned, Tuning
from hsinet.tuning.search import Search
from hsinet.tuning.standings import rank_models


@dataclass(eq=False, repr=False)
class Benchmark(Run):
    """The result of comparing models, as :func:`hsinet.benchmark` returns it.

    ``predictions`` and ``metrics`` cover every model. ``model`` is the best over all targets.
    """

    tuned: Mapping[str, Tuned] = field(kw_only=True)

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """A table with one row for each target and model: its score, its interval and its tests against other models.

        :func:`hsinet.evaluation.comparison.compare_models` describes those columns. The others give each model's
        preprocessing, fit time and number of parameters, and how a network was trained.
        """
        held = {name: self.held_out(name) for name in self.models}
        boards = [
            self._rank_on_target(dict(zip(held, target, strict=True)))
            for target in zip(*held.values(), strict=True)
        ]
        board = pd.concat(boards, ignore_index=True)
        sizes = {
            name: sum(task.model.parameter_count() for task in tasks) for name, tasks in self.models.items()
        }
        seconds = {name: tuned.seconds for name, tuned in self.tuned.items()}
        inputs = {
            name: summarise_names([treatment_name(setting.config) for setting in tuned.chosen])
            for name, tuned in self.tuned.items()
        }
        board = board.assign(inputs=board["model"].map(inputs))
        board = board.assign(seconds=board["model"].map(seconds), parameters=board["model"].map(sizes))
        summaries = {name: self._fit_summaries(name) for name in self.models}
        return board.join(pd.DataFrame([summaries[row.model][row.target] for row in board.itertuples()]))

    def _rank_on_target(self, models: Mapping[str, HeldOut]) -> pd.DataFrame:
        """Return the leaderboard's rows for one target.

        If a column such as the date explains the target without spectra, the order and the tests use the errors within
        its batches (the rows of one date). ``score`` is always over all rows.
        """
        settings = self.study.groups, self.config["benchmark"]["reference"], self.config["seed"]
        board = compare_models(models, *settings)
        batches = self.batches[board["target"][0]]
        if not batches.names:
            return board
        within = {name: batches.within(held) for name, held in models.items()}
        ranked = compare_models(within, *settings)
        overall = ["metric", "score", "lower", "upper"]
        ranked[overall] = board.set_index("model").loc[ranked["model"], overall].reset_index(drop=True)
        r2 = [within[name].scores()["r2"] for name in ranked["model"]]
        return ranked.assign(within=join_names(batches.names), r2_within=r2)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """A table with a row for each combination of settings that was tried, for all models that were tuned."""
        return self._concat_swept_tables("trials")

    def predictor(self, name: str) -> Predictor:
        """Return the model with this name, refitted on all rows."""
        return (
            self.model if name == self.name else Run(self.config, self.study, {name: self.models[name]}).model
        )

    def summary(self) -> pd.DataFrame:
        """Return the leaderboard as a short table for the terminal."""
        return leaderboard_table(self.leaderboard)

    def _verdicts(self) -> list[str]:
        """Return the report's opening statements: the best model for each target, and how good it is."""
        winners = []
        for place, first in enumerate(self.leaderboard.drop_duplicates("target").itertuples()):
            held = self.held_out(first.model)[place]
            winners.append(Skill(held, self.study.groups, self.batches[held.target], first.vs_guess))
        return leaderboard_answer(self.leaderboard, self.name, winners, self.config["benchmark"]["reference"])

    def _fold_diagnostics(self, name: str) -> Sequence[Sequence[dict[str, np.ndarray]]]:
        """Return the arrays that describe each outer fold's fit of the named model, such as its learning curve.

        They are listed by task (the targets that are fitted together), and then by fold.
        """
        return self.tuned[name].fold_diagnostics

    def page(self) -> Page:
        """Return the report: the leaderboard, followed by the report of the best model."""
        winners = {
            name: " ".join(tuned.winner.overrides) for name, tuned in self.tuned.items() if len(tuned.trials)
        }
        groups = len(np.unique(self.study.groups[self.held_out()[0].rows]))
        best = super().page()
        return leaderboard_page(
            best, self.name, self.leaderboard, self.answer(), self._baseline_scores, groups, winners
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that are written as CSV files, by name."""
        swept = (
            {"trials": self.trials, "choices": self._concat_swept_tables("choices")}
            if len(self.trials)
            else {}
        )
        return super().tables() | {"leaderboard": self.leaderboard} | swept

    def write(self, folder: RunFolder, command: str, given: StudyInput, **flags: Any) -> None:
        """Fill the run folder, and save every model under ``models/``."""
        (folder.path / "models").mkdir()
        for name in self.models:
            serialise_predictor(self.predictor(name)).write(folder.path / "models" / name)
        super().write(folder, command, given, **flags)

    @property
    def _baseline_scores(self) -> dict[str, float]:
        """By target, the RMSE or accuracy of predicting the training mean or the commonest class."""
        return {
            held.target: held.baseline.scores()["accuracy" if held.classes else "rmse"]
            for held in self.held_out()
        }

    def _concat_swept_tables(self, table: str) -> pd.DataFrame:
        """Concatenate the ``trials`` or ``choices`` tables of all tuned models, with a ``model`` column.

        ``trials`` lists the settings that were tried, and ``choices`` the setting that each outer fold chose.
        """
        tables = {name: getattr(tuned, table) for name, tuned in self.tuned.items() if len(tuned.trials)}
        if not tables:
            return pd.DataFrame()
        return pd.concat(tables, names=["model"]).reset_index(0).reset_index(drop=True)


@repeatable
def benchmark(
    table: Source | None = None,
    target: str | Sequence[str] = (),
    *,
    model: ModelChoice | Sequence[ModelChoice] | None = None,
    group: str | None = None,
    id: str | None = None,
    join: Source | Sequence[Source] | None = None,
    sheet: str | None = None,
    where: Conditions | None = None,
    encoding: str | None = None,
    fold: str | None = None,
    test: Conditions | None = None,
    overrides: Sequence[str] | None = None,
    config_dir: Path | str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
    suite: Path | str | None = None,
    seeds: int | None = None,
    reuse: Path | str | Sequence[Path | str] | None = None,
) -> Benchmark | Suite:
    """Validate several models on the same folds, and rank them.

    Args:
        table: A file or a DataFrame with a row per sample and a column per band.
        target: The columns to predict.
        model: The models' names (files of ``configs/model`` or ``config_dir/model``), or your own ``torch.nn.Module``
            classes. By default PLS is added, as the reference.
        overrides: Settings. A ``model.*`` setting applies to the models that have it. If it has several values, those
            models are tuned inside each fold.
        group, id, join, sheet, where, encoding, fold, test, config_dir, overwrite: As for :func:`hsinet.train`.
        out: The run folder. If one is given, repeating an interrupted call resumes the work.
        suite: A YAML file of several tables, each with its own flags, in place of ``table``.
        seeds: The number of seeds with which to repeat the comparison.
        reuse: Run folders of earlier suites. Their results for the same data and settings are not fitted again.

    Returns:
        A :class:`Benchmark`. With ``suite`` or ``seeds`` it is a :class:`Suite`, which has each score's mean and
            standard deviation, and no saved model.

    Example:
        >>> from hsinet.simulation.trial import simulate_trial
        >>> table = simulate_trial(families=10, trees=4, bands=20).table
        >>> run = benchmark(table, "heartwood_lignin", model="kernel_ridge", group="family")
        >>> sorted(run.leaderboard["model"])
        ['kernel_ridge', 'pls']
    """
    given = StudyInput(TableInput(table, id, join, sheet, where, encoding), target, group, fold, test)
    space = BenchmarkSpace(overrides, config_dir)
    named = [*register_models(model, config_dir), *filter(None, space.models)]
    if suite is not None or seeds is not None or space.seeds:
        plan = suite_plan(suite, given, named, overrides, seeds, config_dir)
        return run_suite(plan, suite, reuse, config_dir, out, overwrite)
    if reuse:
        raise InputError(
            "--reuse takes results from an earlier benchmark that had --suite or --seeds, and needs one of those "
            "flags too. Add one, such as --seeds 3, or leave out --reuse."
        )
    config = space.base
    names = model_names(space, named or config["benchmark"]["models"], config["benchmark"]["reference"])
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        study = given.read(config, band_choices(space, names))
        names = names if named else suitable_models(space, names, study)
        # Refuse any setting that the user gave and that has no effect on these models.
        space.refuse_idle(names, given.flags | {"out": out, "model": named}, study.tasks)
        tuning = Tuning(
            space.sweep, study, [Search(space, [name], study.tasks) for name in names], config_dir
        )
        # The journal stores finished fits, so that an interrupted call can resume. It is deleted after the run folder
        # is complete.
        journal = until_published.enter_context(tuning.journal(out, given.flags))
        results = dict(zip(names, tuning.run(journal, folder.logs if folder else None), strict=True))
        order = rank_models(results, study.table.note, journal, partial(subtract_batch_means, study))
        tuned = {name: result for name, result in results.items() if result}
        chosen = {
            name: {key: tuned[name].winner.config[key] for key in ("model", "preprocess")} for name in order
        }
        config = tuned[order[0]].winner.config | {"benchmark": config["benchmark"] | {"models": chosen}}
        models = {name: tuned[name].validated for name in order}
        run = Benchmark(config, study, models, Path(out) if out else None, tuned=tuned)
        if folder:
            run.write(folder, "benchmark", given, model=named)
    return run
