"""Nested validation of a search: each outer fold gets a search of its own, and is predicted by its winner."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import Config, own_code
from hsinet.errors import InputError
from hsinet.evaluation.splits import Member, refit
from hsinet.models.spec import ModelSpec
from hsinet.models.study import Study
from hsinet.progress import log
from hsinet.training.cross_validation import Validated
from hsinet.training.dispatch import dispatching
from hsinet.training.engine import Fitted
from hsinet.tuning.inner_validation import InnerValidation, points
from hsinet.tuning.journal import Journal, digest, journal
from hsinet.tuning.journal_key import FITS_AS_OF, spelt, spelt_section
from hsinet.tuning.scheduler import Fit, Fitter, Job, Setting, in_step, outer_fit
from hsinet.tuning.search import Search, ranked

MAX_FITS = 1_000_000


@dataclass(frozen=True, eq=False)
class Tuned:
    validated: list[Validated]  # by task: the nested predictions, and the winner's refit
    winner: Setting
    trials: pd.DataFrame  # of the search that chose the winner; empty if nothing was swept
    choices: pd.DataFrame  # each outer fold's own winner
    seconds: float  # of all fits


class Tuning:
    """The searches of one run. They share the study, the judging folds and the journal."""

    def __init__(
        self, config: Config, study: Study, searches: Sequence[Search], config_dir: Path | str | None
    ) -> None:
        self.config, self.study, self.searches, self.config_dir = config, study, searches, config_dir
        self.members = [*study.folds, refit(study.folds)]
        settings = sum(each.count for each in searches if each.lines)
        splits = len(self.judging.nesting.members) if settings else 0
        if (fits := settings * splits * len(study.tasks)) > MAX_FITS:
            raise InputError(
                f"{settings:,} settings need {fits:,} fits, and the limit is {MAX_FITS:,}. "
                "Try fewer settings, or lower split.repeats."
            )
        self.first = [[each.key for each in search.first] for search in searches]
        if fits:
            grids = (each for each in searches if each.method == "grid" and each.lines)
            settings -= sum(each.count - len(each.first) for each in grids)  # those that repeat another
            log.info(f"Trying {settings:,} settings, each on {splits:,} splits of the training rows.")

    @cached_property
    def judging(self) -> InnerValidation:
        return InnerValidation(self.config["sweep"], self.study)

    def journal(self, out: Path | str | None, flags: Mapping[str, Any]) -> AbstractContextManager[Journal]:
        """This job's journal. Other data, rows, settings or code get another one."""
        named = {**flags["table"].flags, **flags}
        rows = [[name, named[name]] for name in ("where", "encoding", "test") if named[name]]
        return journal(out, self._digest(rows) if out else "")

    def run(self, journal: Journal, logs: Path | None) -> list[Tuned | None]:
        """Each search's result, or None if for some fold every setting failed."""
        if journal.fits:
            log.info(f"Resuming: {len(journal.fits):,} fits were done before.")
        with dispatching(self.config["launcher"], self.config_dir, logs) as dispatch:
            fitter = Fitter(self.study.tasks, self.config["seed"], journal, dispatch)
            return fitter.run(in_step([self._tune(journal, each) for each in self.searches]))

    def _tune(self, journal: Journal, search: Search) -> Job[Tuned | None]:
        found, rankings = [], [search.first] * len(self.members)
        if search.lines:
            nesting = self.judging.nesting
            examiners = [partial(self.judging.examine, journal, each) for each in nesting.evidence]
            found = yield from in_step([search.run(each) for each in examiners])
            orders = [[trial.setting for trial in ranked(each)] for each in found]
            rankings = [orders[choice] for choice in nesting.evidence_of]
        fitted = yield from in_step(
            [self._outer(journal, *pair) for pair in zip(self.members, rankings, strict=True)]
        )
        if len(chosen := [each for each in fitted if each]) < len(fitted):
            return None
        validated = [self._validated(journal, task, chosen) for task in range(len(self.study.tasks))]
        trials, seconds = pd.DataFrame(), sum(each.seconds for each in validated)
        if found:
            trials = self.judging.table(journal, found[-1], chosen)
            seconds += self.judging.seconds(journal, [trial for each in found for trial in each])
        places = pd.DataFrame([{"repeat": each.repeat, "fold": each.fold} for each in self.study.folds])
        return Tuned(validated, chosen[-1], trials, places.join(points(chosen[:-1])), seconds)

    def _outer(self, journal: Journal, member: Member, ranking: Sequence[Setting]) -> Job[Setting | None]:
        """Fit the member's best setting or, should that diverge now, the next."""
        for setting in ranking:
            fits = [Fit(setting, task, member) for task in range(len(self.study.tasks))]
            yield fits
            if all(_sound(outer_fit(journal, each), member) for each in fits):
                return setting
        return None

    def _validated(self, journal: Journal, task: int, chosen: Sequence[Setting]) -> Validated:
        fits = [Fit(setting, task, member) for setting, member in zip(chosen, self.members, strict=True)]
        fitted, winner = Fitted.joined([outer_fit(journal, each) for each in fits]), chosen[-1]
        # Other settings' learning curves and component counts would not be about the model in the report.
        fitted.diagnostics = [
            each for each, own in zip(fitted.diagnostics, chosen, strict=True) if own.key == winner.key
        ]
        return Validated.of(ModelSpec.of(winner.config), self.study.tasks[task], self.study.folds, fitted)

    def _digest(self, rows: Sequence[Any]) -> str:
        tasks = self.study.tasks
        data = [part for each in tasks for part in (each.x, each.y, each.task.bands.wavelengths)]
        names = [[each.task.targets, each.task.classes, repr(each.task.bands.tissues)] for each in tasks]
        folds = [self.study.groups, *(each.train for each in self.study.folds)]
        method = [
            spelt_section("sweep", self.config["sweep"]),
            spelt(self.config["split"]),
            self.config["seed"],
        ]
        method += [each.lines for each in self.searches]
        code = [FITS_AS_OF, *(file.read_bytes() for file in own_code(self.config_dir))]
        return digest(*data, names, *folds, method, self.first, *code, *rows)


def _sound(fitted: Fitted, member: Member) -> bool:
    weights = [each for name, each in fitted.states.get(0, {}).items() if name.startswith("weights.")]
    return bool(np.isfinite(fitted.predictions[0, ~member.train]).all()) and not any(
        each.isnan().any() for each in weights
    )
