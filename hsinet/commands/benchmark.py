"""``hsinet benchmark``: several models on identical folds, and whether their differences are more than noise."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.commands.results.run import Run
from hsinet.commands.results.run_folder import RunFolder, run_folder
from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.space import Space
from hsinet.errors import InputError, suggest
from hsinet.evaluation.comparison import compare, overall_order
from hsinet.formats.tables import write_table
from hsinet.formats.tables.conditions import Conditions, spelt
from hsinet.formats.tables.read import Source
from hsinet.formats.tables.table_input import TableInput
from hsinet.models.inference.predictor import Predictor
from hsinet.models.study import Study
from hsinet.report.leaderboard import leaderboard_page, leaderboard_table, verdicts
from hsinet.report.page import Page
from hsinet.training.cross_validation import read_study
from hsinet.training.saving import saved_predictor
from hsinet.tuning.nested import Tuned, Tuning
from hsinet.tuning.scheduler import Setting
from hsinet.tuning.search import Search
from hsinet.tuning.ties import refuse_ties


@dataclass(eq=False, repr=False)
class Benchmark(Run):
    """``predictions`` and ``metrics`` cover every model. ``model`` is the best over all targets."""

    tuned: Mapping[str, Tuned] = field(kw_only=True)

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """A row per target and model: see :func:`hsinet.evaluation.comparison.compare`."""
        held, reference = (
            {name: self.held_out(name) for name in self.models},
            self.config["benchmark"]["reference"],
        )
        boards = [
            compare(dict(zip(held, target, strict=True)), self.study.groups, reference, self.config["seed"])
            for target in zip(*held.values(), strict=True)
        ]
        board = pd.concat(boards, ignore_index=True)
        sizes = {name: sum(each.model.parameter_count() for each in own) for name, own in self.models.items()}
        seconds = {name: each.seconds for name, each in self.tuned.items()}
        return board.assign(seconds=board["model"].map(seconds), parameters=board["model"].map(sizes))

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

    def answer(self) -> list[str]:
        paragraphs = verdicts(self.leaderboard, self._guesses, self.config["benchmark"]["reference"])
        if len(self.study.targets) == 1:
            return paragraphs
        skill = self.leaderboard.loc[self.leaderboard["model"] == self.name, "vs_guess"]
        outcome = f"{self.name} comes first" if (skill == "better").any() else "there is no winner"
        return [f"Over all targets, {outcome}.", *paragraphs]

    def page(self) -> Page:
        winners = {
            name: " ".join(each.winner.overrides) for name, each in self.tuned.items() if len(each.trials)
        }
        groups = len(np.unique(self.study.groups[self.held_out()[0].rows]))
        best = super().page()
        return leaderboard_page(
            best, self.name, self.leaderboard, self.answer(), self._guesses, groups, winners
        )

    def write(self, folder: RunFolder, command: str, flags: Mapping[str, Any]) -> None:
        write_table(self.leaderboard, folder.path / "leaderboard.csv")
        if len(self.trials):
            write_table(self.trials, folder.path / "trials.csv")
            write_table(self._of_swept("choices"), folder.path / "choices.csv")
        (folder.path / "models").mkdir()
        for name in self.models:
            saved_predictor(self.predictor(name)).write(folder.path / "models" / name)
        super().write(folder, command, flags)

    @property
    def _guesses(self) -> dict[str, float]:
        return {
            each.target: each.baseline.scores()["accuracy" if each.classes else "rmse"]
            for each in self.held_out()
        }

    def _of_swept(self, table: str) -> pd.DataFrame:
        tables = {name: getattr(each, table) for name, each in self.tuned.items() if len(each.trials)}
        return (
            pd.concat(tables, names=["model"]).reset_index(0).reset_index(drop=True)
            if tables
            else pd.DataFrame()
        )


def benchmark(
    table: Source | None = None,
    target: str | Sequence[str] = (),
    *,
    model: str | Sequence[str] | None = None,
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
) -> Benchmark:
    """Validate several models on the same folds, and rank them.

    ``model`` names files of ``configs/model``, or of ``config_dir/model``. A ``model.*`` override applies to the
    models that have the setting; if it is a sweep, they are tuned inside each fold. The other arguments are those
    of :func:`hsinet.train`.
    """
    given = TableInput(table, id, join, sheet, where, encoding)
    flags = {
        "table": given,
        "target": target,
        "group": group,
        "fold": fold,
        "test": spelt("--test", test) or None,
    }
    space = Space("benchmark", overrides, config_dir)
    config = space.base
    named = [*([model] if isinstance(model, str) else model or ()), *filter(None, space.models)]
    names = _names(space, named or config["benchmark"]["models"], config["benchmark"]["reference"])
    with ExitStack() as until_published, run_folder(out, overwrite) as folder:
        study = read_study(config, flags)
        names = names if named else _suited(space, names, study)
        space.refuse_idle(names, flags | {"out": out, "model": named}, study.tasks)
        searches = {name: Search(space, [name], study.tasks) for name in names}
        tuning = Tuning(config, study, list(searches.values()), config_dir)
        journal = until_published.enter_context(tuning.journal(out, flags))
        results = dict(
            zip(
                searches,
                tuning.run(journal, folder.path / "logs" if folder else None),
                strict=True,
            )
        )
        if not (tuned := {name: each for name, each in results.items() if each}):
            journal.discard()
            raise InputError(f"Training {', '.join(results)} diverged. Lower model.lr.")
        refuse_ties([each.trials for each in tuned.values()], study.table.note, journal)
        for name in sorted(results.keys() - tuned.keys()):
            study.table.note(f"{name} failed: its training diverged, so it is left out. Lower model.lr.")
        order = overall_order(
            {name: [h for task in each.validated for h in task.held_out] for name, each in tuned.items()}
        )
        own = {
            name: {key: tuned[name].winner.config[key] for key in ("model", "preprocess")} for name in order
        }
        config = tuned[order[0]].winner.config | {"benchmark": config["benchmark"] | {"models": own}}
        models = {name: tuned[name].validated for name in order}
        run = Benchmark(config, study, models, Path(out) if out else None, tuned=tuned)
        if folder:
            run.write(folder, "benchmark", flags | {"model": named})
    return run


def _names(space: Space, given: str | Sequence[str], reference: str | None) -> list[str]:
    listed = [*(given if isinstance(given, list) else [given]), *([reference] if reference else [])]
    names = list(dict.fromkeys(name.strip() for each in listed for name in str(each).split(",")))
    for name in names:
        if name not in (known := space.options("model")):
            raise InputError(f"There is no model {name!r}. {suggest(name, known)}")
    if not names:
        raise InputError("Name the models to compare with --model.")
    space.check(names)
    return names


def _suited(space: Space, names: Sequence[str], study: Study) -> list[str]:
    """Those of the default models that can take these targets."""
    reasons = {name: _unsuited(space, name, study) for name in names}
    for name in filter(reasons.get, names):
        study.table.note(f"{name} is left out. {reasons[name]}")
    return [name for name in names if not reasons[name]]


def _unsuited(space: Space, name: str, study: Study) -> str:
    """Why the model fails even without the user's settings, if it does."""
    if not Setting.of({}, space.config(name, {}), study.tasks).fault:
        return ""
    return Setting.of({}, settings("train", [f"model={name}"], space.config_dir), study.tasks).fault
