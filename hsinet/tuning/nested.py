"""Nested validation of a search: each outer fold gets a search of its own, and is predicted by its winner."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import GIVEN_CODE, own_code
from hsinet.errors import InputError
from hsinet.evaluation.comparison import BUNDLES, against_best
from hsinet.evaluation.held_out import HeldOut, held_out
from hsinet.evaluation.splits import Evidence, Member, nest, refit, tally
from hsinet.evaluation.study import Study
from hsinet.inference.spec import ModelSpec
from hsinet.progress import log
from hsinet.training.cross_validation import Validated, diverged
from hsinet.training.dispatch import dispatching
from hsinet.training.engine import Fitted
from hsinet.tuning.dimensions import shown
from hsinet.tuning.journal import (
    Arrays,
    Journal,
    canonical_config,
    canonical_section,
    digest,
    fits_as_of,
    has_journal,
    journal,
)
from hsinet.tuning.scheduler import Fit, Job, Scheduler, Setting, in_step, outer_fit
from hsinet.tuning.search import Candidate, Search, ranked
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
        table = table.join(self._against_best(journal, trials, table)).fillna({"vs_best": ""})
        return points([trial.setting for trial in trials]).join(table).rename_axis("trial").reset_index()

    def _against_best(
        self, journal: Journal, trials: Sequence[Candidate], table: pd.DataFrame
    ) -> pd.DataFrame:
        """``vs_best`` and ``p_vs_best`` of the complete trials in ``table``, as far as the journal can tell."""
        complete = table.index[table["status"] == "complete"]
        losses = pd.DataFrame({row: self._bundles(journal, trials[row].setting) for row in complete}).dropna(
            axis=1
        )
        best = table["best"][losses.columns].to_numpy()
        if not best.any():
            return pd.DataFrame({"vs_best": "", "p_vs_best": np.nan}, table.index)
        return against_best(losses.to_numpy(), int(best.argmax())).set_axis(losses.columns)

    def _bundles(self, journal: Journal, setting: Setting) -> np.ndarray:
        """(bundles,) each set of groups' part of the refit's loss. NaN for fits of 0.2, which kept only their sums."""
        losses = np.zeros(BUNDLES)
        for member in range(len(self.nesting.members)):
            for fit in self._fits(setting, member):
                squares, wrong = journal.fits[fit.key].get("bundles", (np.nan, np.nan))
                losses += wrong if self.counted.any() and self.tasks[fit.task].task.classes else squares
        return losses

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


MAX_FITS = 1_000_000


@dataclass(frozen=True, eq=False)
class Tuned:
    """The result of one search."""

    validated: list[Validated]  # by task: the nested predictions, and the winner's refit
    chosen: list[Setting]  # of each outer fold
    winner: Setting
    trials: pd.DataFrame  # of the search that chose the winner; empty if nothing was swept
    choices: pd.DataFrame  # each outer fold's own winner
    seconds: float  # of all fits
    fold_diagnostics: list[list[Arrays]]  # by task, then by outer fold, whatever setting it chose


class Tuning:
    """The searches of one run. They share the study, the inner validation and the journal."""

    def __init__(
        self, sweep: SweepSettings, study: Study, searches: Sequence[Search], config_dir: Path | str | None
    ) -> None:
        self.sweep, self.study, self.searches, self.config_dir = sweep, study, searches, config_dir
        self.members = [*study.folds, refit(study.folds)]
        settings = sum(search.count for search in searches if search.lines)
        splits = len(self.inner.nesting.members) * len(sweep.seeds or [0]) if settings else 0
        if (fits := settings * splits * len(study.tasks)) > MAX_FITS:
            raise InputError(
                f"{settings:,} settings need {fits:,} fits, and the limit is {MAX_FITS:,}. "
                "Try fewer settings, or lower split.repeats."
            )
        self.first = [[setting.key for setting in search.first] for search in searches]
        grids = (search for search in searches if search.method == "grid" and search.lines)
        settings -= sum(grid.count - len(grid.first) for grid in grids)  # those that repeat another
        self._size = f"{settings:,} settings, each on {splits:,} splits of the training rows" if fits else ""

    @cached_property
    def inner(self) -> InnerValidation:
        return InnerValidation(self.sweep, self.study)

    def journal(self, out: Path | str | None, flags: Mapping[str, Any]) -> AbstractContextManager[Journal]:
        """This job's journal. Other data, rows, settings or code get another one.

        A search that an earlier release began goes on with the defaults that it had then.
        """
        if out is None:
            return journal(None, "")
        if has_journal(out, "*") and not has_journal(out, self.digest(flags)):
            for earlier in self.as_earlier_releases():
                if has_journal(out, earlier.digest(flags)):
                    vars(self).update(vars(earlier))
                    break
        return journal(out, self.digest(flags))

    def as_earlier_releases(self) -> Iterator["Tuning"]:
        """The same searches over the defaults of each earlier release, the latest first. None without networks."""
        if not any(setting.epochs for search in self.searches for setting in search.first):
            return
        for release in ("0.2", "0.1"):
            with suppress(InputError):  # settings that it could not have had
                searches = [
                    Search(old.space.as_release(release), old.models, old.tasks) for old in self.searches
                ]
                yield Tuning(self.sweep, self.study, searches, self.config_dir)

    def run(self, journal: Journal, logs: Path | None) -> list[Tuned | None]:
        """Each search's result, or None if for some fold every setting failed."""
        if self._size:
            log.info(f"Trying {self._size}.")
        if journal.fits:
            log.info(f"Resuming: {len(journal.fits):,} fits were done before.")
        with dispatching(self.sweep.launcher, self.config_dir, logs) as dispatcher:
            scheduler = Scheduler(self.study.tasks, self.sweep.seed, journal, dispatcher)
            return scheduler.run(in_step([self._tune(journal, search) for search in self.searches]))

    def held_out(self, journal: Journal, search: Search) -> Job[tuple[list[HeldOut], list[Setting]]]:
        """The nested predictions and each fold's setting, without a refit. Both are empty if training diverged."""
        folds, held = self.study.folds, []
        _, chosen = yield from self._choose(journal, search, folds)
        for number, samples in enumerate(self.study.tasks if chosen else ()):
            fits = (Fit(setting, number, fold) for setting, fold in zip(chosen, folds, strict=True))
            predictions = Fitted.joined([outer_fit(journal, fit) for fit in fits]).predictions
            held += held_out(samples.task.targets, samples.task.classes, samples.y, folds, predictions)
        return held, chosen

    def _choose(
        self, journal: Journal, search: Search, members: Sequence[Member]
    ) -> Job[tuple[list[list[Candidate]], list[Setting]]]:
        """Each search's trials, and the setting with which each member was fitted; none if one of them failed."""
        found, rankings = [], [search.first] * len(members)
        if search.lines:
            choices = self.inner.nesting.evidence_of[: len(members)]
            evidence = self.inner.nesting.evidence[: max(choices) + 1]
            found = yield from in_step(
                [search.run(partial(self.inner.score, journal, folds)) for folds in evidence]
            )
            orders = [[trial.setting for trial in ranked(trials)] for trials in found]
            rankings = [orders[choice] for choice in choices]
        fitted = yield from in_step(
            [self._outer(journal, *pair) for pair in zip(members, rankings, strict=True)]
        )
        return found, [setting for setting in fitted if setting] if all(fitted) else []

    def _tune(self, journal: Journal, search: Search) -> Job[Tuned | None]:
        found, chosen = yield from self._choose(journal, search, self.members)
        if not chosen:
            return None
        validated = [self._validated(journal, task, chosen) for task in range(len(self.study.tasks))]
        trials, seconds = pd.DataFrame(), sum(task.seconds for task in validated)
        if found:
            trials = self.inner.table(journal, found[-1], chosen)
            seconds += self.inner.seconds(journal, [trial for tried in found for trial in tried])
        places = pd.DataFrame([{"repeat": fold.repeat, "fold": fold.fold} for fold in self.study.folds])
        choices = places.join(points(chosen[:-1]))
        diagnostics = self.fold_diagnostics(journal, chosen)
        return Tuned(validated, chosen[:-1], chosen[-1], trials, choices, seconds, diagnostics)

    def _outer(self, journal: Journal, member: Member, ranking: Sequence[Setting]) -> Job[Setting | None]:
        """Fit the member's best setting or, should that diverge now, the next."""
        for setting in ranking:
            fits = [Fit(setting, task, member) for task in range(len(self.study.tasks))]
            yield fits
            fitted = (outer_fit(journal, fit) for fit in fits)
            if not any(
                diverged(fit.states.get(0, {}), [fit.predictions[0, ~member.train]]) for fit in fitted
            ):
                return setting
        return None

    def _validated(self, journal: Journal, task: int, chosen: Sequence[Setting]) -> Validated:
        fits = [Fit(setting, task, member) for setting, member in zip(chosen, self.members, strict=True)]
        fitted, winner = Fitted.joined([outer_fit(journal, fit) for fit in fits]), chosen[-1]
        # Other settings' learning curves and component counts would not be about the model in the report.
        fitted.diagnostics = [
            fit for fit, setting in zip(fitted.diagnostics, chosen, strict=True) if setting.key == winner.key
        ]
        return Validated.of(ModelSpec.of(winner.config), self.study.tasks[task], self.study.folds, fitted)

    def fold_diagnostics(self, journal: Journal, chosen: Sequence[Setting]) -> list[list[Arrays]]:
        """By task, what each outer fold's fit tells of itself. ``chosen`` begins with the folds' settings."""
        folds = list(zip(chosen, self.study.folds, strict=False))
        return [
            [outer_fit(journal, Fit(setting, task, fold)).diagnostics[0] for setting, fold in folds]
            for task in range(len(self.study.tasks))
        ]

    def digest(self, flags: Mapping[str, Any]) -> str:
        """A name for all that decides the results: the data, rows, settings and code."""
        named = {**flags["table"].flags, **flags}
        rows = [[name, named[name]] for name in ("where", "encoding", "test") if named[name]]
        tasks = self.study.tasks
        data = [part for samples in tasks for part in (samples.x, samples.y, samples.task.bands.wavelengths)]
        data += [samples.unlabelled.x for samples in tasks if samples.unlabelled]
        names = [
            [samples.task.targets, samples.task.classes, repr(samples.task.bands.tissues)]
            for samples in tasks
        ]
        folds = [self.study.groups, *(fold.train for fold in self.study.folds)]
        sweep = {
            key: value for key, value in vars(self.sweep).items() if key not in ("seed", "split", "launcher")
        }
        method = [canonical_section("sweep", sweep), canonical_config(self.sweep.split), self.sweep.seed]
        method += [search.lines for search in self.searches]
        models = (setting.config["model"] for search in self.searches for setting in search.first)
        release = fits_as_of(models, max(len(samples.x) for samples in tasks))
        code = [release, *(file.read_bytes() for file in own_code(self.config_dir))]
        modules = {
            (search.first[0].config["model"].get("module") or {}).get("_target_") for search in self.searches
        }
        code += [source for path, source in sorted(GIVEN_CODE.items()) if path in modules]
        return digest(*data, names, *folds, method, self.first, *code, *rows)
