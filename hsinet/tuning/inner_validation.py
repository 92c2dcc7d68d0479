"""Inner validation: settings' losses on folds of the training rows, and the table of a search's trials."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hsinet.errors import InputError
from hsinet.evaluation.nesting import Evidence, nest, tally
from hsinet.models.data.study import Study
from hsinet.tuning.dimensions import shown
from hsinet.tuning.halving import Candidate, ranked
from hsinet.tuning.journal import Journal
from hsinet.tuning.scheduler import Fit, Job, Setting
from hsinet.tuning.settings import SweepSettings

_DIVERGED = 1e4  # a network's squared error, as a multiple of a guess's


class InnerValidation:
    """The folds within the training rows on which settings are compared."""

    def __init__(self, sweep: SweepSettings, study: Study) -> None:
        self.tasks, self.seeds = study.tasks, sweep.seeds
        self._repeats: dict[str, list[Setting]] = {}
        self.targets = [
            (name, bool(samples.task.classes)) for samples in self.tasks for name in samples.task.targets
        ]
        self.counted = np.array([classes and sweep.classes_by == "accuracy" for _, classes in self.targets])
        labels = next((samples.labels for samples in self.tasks if samples.task.classes), None)
        folds = sweep.judging_folds
        self.nesting = nest(study.folds, study.groups, labels, folds, self.tasks[0].inner_fold_count)
        self.guesses = [self._guess(index) for index in range(len(self.nesting.members))]

    def score(self, journal: Journal, evidence: Evidence, settings: Sequence[Setting]) -> Job[list[float]]:
        members = dict.fromkeys(member for member, _ in evidence)
        sound = [setting for setting in settings if not setting.fault]
        yield [fit for setting in sound for member in members for fit in self._fits(setting, member)]
        return [np.inf if setting.fault else self._loss(journal, evidence, setting) for setting in settings]

    def seconds(self, journal: Journal, trials: Sequence[Candidate]) -> float:
        members = range(len(self.nesting.members))
        settings = {setting.key: setting for trial in trials for setting, _ in trial.rungs}.values()
        keys = (fit.key for setting in settings for member in members for fit in self._fits(setting, member))
        return sum(float(journal.fits[key]["seconds"]) for key in keys if key in journal.fits)

    def table(self, journal: Journal, trials: Sequence[Candidate], chosen: Sequence[Setting]) -> pd.DataFrame:
        """The refit's trials. ``chosen`` holds each outer fold's setting, and then the refit's."""
        votes = Counter(setting.key for setting in chosen[:-1])
        order = [trial for trial in ranked(trials) if not (trial.setting.epochs and trial.loss > _DIVERGED)]
        ranks = {trial: rank for rank, trial in enumerate(order, 1)}
        evidence, halved, rows = self.nesting.evidence[-1], any(trial.dropped for trial in trials), []
        for trial in trials:
            setting, failed = trial.rungs[-1][0], trial not in ranks
            row: dict[str, Any] = {
                "status": "failed" if failed else "dropped" if trial.dropped else "complete",
                "rank": ranks.get(trial),
                "best": trial.setting.key == chosen[-1].key,
                "folds_won": votes[trial.setting.key],
                "loss": np.nan if failed else trial.loss,
            }
            if halved:
                row |= {"epochs": setting.epochs, "first_round_loss": np.nan if failed else trial.rungs[0][1]}
            sums = (
                np.full((len(self.targets), 3), np.nan) if failed else self._sums(journal, evidence, setting)
            )
            for (target, classes), (count, squares, wrong) in zip(self.targets, sums, strict=True):
                name = "inner_accuracy" if classes else "inner_rmse"
                name += f"_{target}" if len(self.targets) > 1 else ""
                row[name] = (
                    np.nan if not count else 1 - wrong / count if classes else (squares / count) ** 0.5
                )
            rows.append(row | {"reason": (setting.fault or "diverged") if failed else ""})
        table = pd.DataFrame(rows).astype({"rank": "Int64"})
        return points([trial.setting for trial in trials]).join(table).rename_axis("trial").reset_index()

    def _fits(self, setting: Setting, member: int) -> list[Fit]:
        """For each seed, a fit per task."""
        if setting.key not in self._repeats:
            repeats = [replace(setting, config=setting.config | {"seed": seed}) for seed in self.seeds or ()]
            self._repeats[setting.key] = repeats or [setting]
        place = self.nesting.members[member], self.nesting.sides[member]
        return [
            Fit(repeat, task, *place)
            for repeat in self._repeats[setting.key]
            for task in range(len(self.tasks))
        ]

    def _sums(self, journal: Journal, evidence: Evidence, setting: Setting) -> np.ndarray:
        """(targets, 3): the tally of all the evidence, as a mean over the seeds."""
        tallies = [
            np.concatenate([journal.fits[fit.key]["tally"][side] for fit in self._fits(setting, member)])
            for member, side in evidence
        ]
        return np.sum(tallies, 0).reshape(-1, len(self.targets), 3).mean(0)

    def _loss(self, journal: Journal, evidence: Evidence, setting: Setting) -> float:
        """The mean over targets of the squared error as a share of a guess's, or of the share of wrong classes."""
        count, squares, wrong = self._sums(journal, evidence, setting).T
        if not np.isfinite(squares).all():
            return np.inf
        guess = np.sum([self.guesses[member][side] for member, side in evidence], 0)
        shares = np.divide(squares, guess, np.zeros_like(squares), where=guess > 0)
        return float(
            np.where(self.counted, wrong / count.clip(1) + 1e-9 * shares, shares).mean()
        )  # ties: Brier

    def _guess(self, member: int) -> np.ndarray:
        """(sides, targets): the squared errors of the mean of the member's training rows."""
        train, sides, squares = self.nesting.members[member].train, self.nesting.sides[member], []
        for samples in self.tasks:
            if (lacking := np.isnan(samples.y[train]).all(0)).any():
                raise InputError(
                    f"{samples.task.targets[lacking.argmax()]!r} has values in too few groups to choose a setting "
                    "on some and learn from others. Leave it out, or use train."
                )
            mean = np.broadcast_to(np.nanmean(samples.y[train], 0), samples.y.shape)
            squares.append(tally(samples.y, mean, sides, bool(samples.task.classes))[..., 1])
        return np.hstack(squares)


def points(settings: Sequence[Setting]) -> pd.DataFrame:
    """A column per swept key: numbers if it has only those, and otherwise text as an override spells it."""
    worded = {
        key for setting in settings for key, value in setting.point.items() if type(value) not in (int, float)
    }
    rows = [
        {key: shown(v) if key in worded else v for key, v in setting.point.items()} for setting in settings
    ]
    return pd.DataFrame(rows, index=range(len(rows)))
