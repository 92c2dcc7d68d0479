"""Score settings on the judging folds, and tabulate a search's trials."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import Config
from hsinet.errors import InputError, one_of, whole
from hsinet.evaluation.nesting import Evidence, nest, tally
from hsinet.models.study import Study
from hsinet.tuning.dimensions import shown
from hsinet.tuning.journal import Journal
from hsinet.tuning.scheduler import Fit, Job, Setting
from hsinet.tuning.search import Candidate, ranked

_DIVERGED = 1e4  # a network's squared error, as a multiple of a guess's


class InnerValidation:
    """``config`` is the ``sweep`` part of the settings."""

    def __init__(self, config: Config, study: Study) -> None:
        self.tasks = study.tasks
        self.targets = [(name, bool(each.task.classes)) for each in self.tasks for name in each.task.targets]
        by = one_of("sweep.classes_by", config["classes_by"], ("brier", "accuracy"))
        self.counted = np.array([classes and by == "accuracy" for _, classes in self.targets])
        labels = next((each.labels for each in self.tasks if each.task.classes), None)
        folds = whole("sweep.judging_folds", config["judging_folds"], most=100)
        self.nesting = nest(study.folds, study.groups, labels, folds, self.tasks[0].inner_fold_count)
        self.guesses = [self._guess(index) for index in range(len(self.nesting.members))]

    def examine(self, journal: Journal, evidence: Evidence, settings: Sequence[Setting]) -> Job[list[float]]:
        members = dict.fromkeys(member for member, _ in evidence)
        yield [fit for each in settings if not each.fault for m in members for fit in self._fits(each, m)]
        return [np.inf if each.fault else self._loss(journal, evidence, each) for each in settings]

    def seconds(self, journal: Journal, trials: Sequence[Candidate]) -> float:
        members = range(len(self.nesting.members))
        settings = {setting.key: setting for each in trials for setting, _ in each.rungs}.values()
        keys = (fit.key for each in settings for member in members for fit in self._fits(each, member))
        return sum(float(journal.fits[key]["seconds"]) for key in keys if key in journal.fits)

    def table(self, journal: Journal, trials: Sequence[Candidate], chosen: Sequence[Setting]) -> pd.DataFrame:
        """The refit's trials. ``chosen`` holds each outer fold's setting, and then the refit's."""
        votes = Counter(each.key for each in chosen[:-1])
        order = [each for each in ranked(trials) if not (each.setting.epochs and each.loss > _DIVERGED)]
        ranks = {each: rank for rank, each in enumerate(order, 1)}
        evidence, halved, rows = self.nesting.evidence[-1], any(each.dropped for each in trials), []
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
                name = ("inner_accuracy" if classes else "inner_rmse") + f"_{target}" * (
                    len(self.targets) > 1
                )
                row[name] = (
                    np.nan if not count else 1 - wrong / count if classes else (squares / count) ** 0.5
                )
            rows.append(row | {"reason": (setting.fault or "diverged") if failed else ""})
        table = pd.DataFrame(rows).astype({"rank": "Int64"})
        return points([each.setting for each in trials]).join(table).rename_axis("trial").reset_index()

    def _fits(self, setting: Setting, member: int) -> list[Fit]:
        place = self.nesting.members[member], self.nesting.sides[member]
        return [Fit(setting, task, *place) for task in range(len(self.tasks))]

    def _sums(self, journal: Journal, evidence: Evidence, setting: Setting) -> np.ndarray:
        """(targets, 3): the tally of all the evidence."""
        tallies = [
            np.concatenate([journal.fits[fit.key]["tally"][side] for fit in self._fits(setting, member)])
            for member, side in evidence
        ]
        return np.sum(tallies, 0)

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
        for each in self.tasks:
            if (lacking := np.isnan(each.y[train]).all(0)).any():
                raise InputError(
                    f"{each.task.targets[lacking.argmax()]!r} has values in too few groups to choose a setting "
                    "on some and learn from others. Leave it out, or use train."
                )
            mean = np.broadcast_to(np.nanmean(each.y[train], 0), each.y.shape)
            squares.append(tally(each.y, mean, sides, bool(each.task.classes))[..., 1])
        return np.hstack(squares)


def points(settings: Sequence[Setting]) -> pd.DataFrame:
    """A column per swept key: numbers if it has only those, and otherwise text as an override spells it."""
    worded = {
        key for each in settings for key, value in each.point.items() if type(value) not in (int, float)
    }
    rows = [{key: shown(v) if key in worded else v for key, v in each.point.items()} for each in settings]
    return pd.DataFrame(rows, index=range(len(rows)))
