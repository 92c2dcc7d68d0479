"""Nested validation: each outer fold gets its own search, and is predicted with that search's best settings.

A *member* is one set of training rows. A search's *evidence* is the inner folds on which it compares settings, as
pairs of a member and the part (*side*) of that member's held-out rows that may be used.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hsinet.building import REGISTERED_SOURCES, user_python_files
from hsinet.errors import InputError
from hsinet.evaluation.comparison import BUNDLES, compare_with_best
from hsinet.evaluation.held_out import HeldOut, collect_held_out
from hsinet.evaluation.splits import Member, ValidationSets, plan_nested_fits, refit_member, sum_errors
from hsinet.evaluation.study import Study
from hsinet.inference.spec import ModelSpec
from hsinet.progress import log
from hsinet.training.cross_validation import CrossValidation, has_diverged
from hsinet.training.dispatch import open_dispatcher
from hsinet.training.engine import FitResults
from hsinet.tuning.dimensions import format_value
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
from hsinet.tuning.scheduler import Fit, Job, Scheduler, Setting, read_outer_fit, run_together
from hsinet.tuning.search import Candidate, Search, rank_trials
from hsinet.tuning.settings import SweepSettings

_DIVERGED = 1e4  # a network has diverged if its squared error is this many times that of the training mean
MAX_FITS = 1_000_000  # in one run; more is most likely a mistake


class InnerValidation:
    """The inner folds on which a search compares settings, and each setting's loss on them."""

    def __init__(self, sweep: SweepSettings, study: Study) -> None:
        self.tasks = study.tasks
        self.seeds = sweep.seeds
        self._repeats: dict[str, list[Setting]] = {}
        self.targets = [
            (name, bool(samples.task.classes)) for samples in self.tasks for name in samples.task.targets
        ]
        self.uses_accuracy = np.array(
            [classes and sweep.classes_by == "accuracy" for _, classes in self.targets]
        )
        labels = next((samples.labels for samples in self.tasks if samples.task.classes), None)
        folds = sweep.judging_folds
        self.nesting = plan_nested_fits(
            study.folds, study.groups, labels, folds, self.tasks[0].inner_fold_count
        )
        self.baseline_errors = [self._baseline_errors(index) for index in range(len(self.nesting.members))]

    def score(
        self, journal: Journal, evidence: ValidationSets, settings: Sequence[Setting]
    ) -> Job[list[float]]:
        """Yield the inner fits that these settings need and, once they have run, return each setting's loss.

        An invalid setting gets infinity.

        Args:
            journal: The store of finished fits, from which the results are read.
            evidence: The validation folds, as pairs of an inner fit's number and one of its held-out sets.
            settings: The combinations of values to score.
        """
        members = dict.fromkeys(member for member, _ in evidence)
        valid = [setting for setting in settings if not setting.fault]
        yield [fit for setting in valid for member in members for fit in self._inner_fits(setting, member)]
        return [np.inf if setting.fault else self._loss(journal, evidence, setting) for setting in settings]

    def seconds(self, journal: Journal, trials: Sequence[Candidate]) -> float:
        """Return the total seconds of the trials' inner fits, as the ``journal`` (the finished fits) gives them."""
        members = range(len(self.nesting.members))
        settings = {setting.key: setting for trial in trials for setting, _ in trial.rungs}.values()
        keys = (
            fit.key for setting in settings for member in members for fit in self._inner_fits(setting, member)
        )
        return sum(float(journal.fits[key]["seconds"]) for key in keys if key in journal.fits)

    def table(self, journal: Journal, trials: Sequence[Candidate], chosen: Sequence[Setting]) -> pd.DataFrame:
        """Return the table for ``trials.csv``: each trial's swept values, status, rank and inner scores.

        Args:
            journal: The finished fits.
            trials: The trials of the search that chose the settings for the refit on all rows.
            chosen: The settings of each outer fold, followed by those of the refit.
        """
        times_chosen = Counter(setting.key for setting in chosen[:-1])
        order = [
            trial for trial in rank_trials(trials) if not (trial.setting.epochs and trial.loss > _DIVERGED)
        ]
        ranks = {trial: rank for rank, trial in enumerate(order, 1)}
        was_halved = any(trial.dropped for trial in trials)
        rows = []
        for trial in trials:
            # A rung is one round of successive halving, as (the setting that was trained, its loss).
            setting = trial.rungs[-1][0]
            failed = trial not in ranks
            status = "dropped" if trial.dropped else "complete"
            row: dict[str, Any] = {
                "status": "failed" if failed else status,
                "rank": ranks.get(trial),
                "best": trial.setting.key == chosen[-1].key,
                "folds_won": times_chosen[trial.setting.key],
                "loss": np.nan if failed else trial.loss,
            }
            if was_halved:
                row |= {"epochs": setting.epochs, "first_round_loss": np.nan if failed else trial.rungs[0][1]}
            if failed:
                sums = np.full((len(self.targets), 3), np.nan)
            else:
                sums = self._error_sums(journal, self.nesting.evidence[-1], setting)
            row |= self._score_columns(sums)
            rows.append(row | {"reason": (setting.fault or "diverged") if failed else ""})
        table = pd.DataFrame(rows).astype({"rank": "Int64"})
        table = table.join(self._against_best(journal, trials, table)).fillna({"vs_best": ""})
        return (
            _points_table([trial.setting for trial in trials]).join(table).rename_axis("trial").reset_index()
        )

    def _score_columns(self, sums: np.ndarray) -> dict[str, float]:
        """Return each target's inner accuracy or RMSE by column name, from :meth:`_error_sums`."""
        columns = {}
        for (target, has_classes), (count, squares, wrong) in zip(self.targets, sums, strict=True):
            name = "inner_accuracy" if has_classes else "inner_rmse"
            if len(self.targets) > 1:
                name += f"_{target}"
            if not count:
                columns[name] = np.nan
            else:
                columns[name] = 1 - wrong / count if has_classes else (squares / count) ** 0.5
        return columns

    def _against_best(
        self, journal: Journal, trials: Sequence[Candidate], table: pd.DataFrame
    ) -> pd.DataFrame:
        """Test each complete trial against the best one, and return the columns ``vs_best`` and ``p_vs_best``.

        ``table`` has a row for each trial. The errors come from ``journal``, the store of finished fits.
        """
        complete = table.index[table["status"] == "complete"]
        losses = pd.DataFrame(
            {row: self._bundle_losses(journal, trials[row].setting) for row in complete}
        ).dropna(axis=1)
        best = table["best"][losses.columns].to_numpy()
        if not best.any():
            return pd.DataFrame({"vs_best": "", "p_vs_best": np.nan}, table.index)
        return compare_with_best(losses.to_numpy(), int(best.argmax())).set_axis(losses.columns)

    def _bundle_losses(self, journal: Journal, setting: Setting) -> np.ndarray:
        """Return a setting's inner loss (bundles,) in each bundle: a fixed set of whole groups.

        The losses are summed over the finished fits in ``journal``. They are NaN if hsinet 0.2 made a fit, because it
        stored no such losses.
        """
        losses = np.zeros(BUNDLES)
        for member in range(len(self.nesting.members)):
            for fit in self._inner_fits(setting, member):
                squares, wrong = journal.fits[fit.key].get("bundles", (np.nan, np.nan))
                losses += wrong if self.uses_accuracy.any() and self.tasks[fit.task].task.classes else squares
        return losses

    def _inner_fits(self, setting: Setting, member: int) -> list[Fit]:
        """Return the fits of one setting on the inner training set number ``member``: one for each seed and task.

        A task is a set of targets that one model predicts.
        """
        if setting.key not in self._repeats:
            repeats = [replace(setting, config=setting.config | {"seed": seed}) for seed in self.seeds or ()]
            self._repeats[setting.key] = repeats or [setting]
        place = self.nesting.members[member], self.nesting.sides[member]
        return [
            Fit(repeat, task, *place)
            for repeat in self._repeats[setting.key]
            for task in range(len(self.tasks))
        ]

    def _error_sums(self, journal: Journal, evidence: ValidationSets, setting: Setting) -> np.ndarray:
        """Return each target's row count, squared error and number of wrong classes, (targets, 3).

        They are read from ``journal`` (the finished fits), summed over the validation folds in ``evidence``, and
        averaged over the seeds. A fold is a pair of an inner fit's number and one of its two held-out sets (sides).
        """
        tallies = [
            np.concatenate(
                [journal.fits[fit.key]["tally"][side] for fit in self._inner_fits(setting, member)]
            )
            for member, side in evidence
        ]
        return np.sum(tallies, 0).reshape(-1, len(self.targets), 3).mean(0)

    def _loss(self, journal: Journal, evidence: ValidationSets, setting: Setting) -> float:
        """Return the loss by which settings are compared, as a mean over the targets.

        A target's loss is its squared error divided by that of the training mean. With ``sweep.classes_by=accuracy``,
        a class target's loss is the share of wrong classes instead, and the Brier score only breaks ties.

        The errors are those of the finished fits in ``journal``, on the validation folds that ``evidence`` lists.
        """
        count, squares, wrong = self._error_sums(journal, evidence, setting).T
        if not np.isfinite(squares).all():
            return np.inf
        baseline = np.sum([self.baseline_errors[member][side] for member, side in evidence], 0)
        relative_error = np.divide(squares, baseline, np.zeros_like(squares), where=baseline > 0)
        error_rate = wrong / count.clip(1) + 1e-9 * relative_error
        return float(np.where(self.uses_accuracy, error_rate, relative_error).mean())

    def _baseline_errors(self, member: int) -> np.ndarray:
        """Return the squared errors (2, targets) of predicting the training mean, in the inner fit number ``member``.

        There is a row for each of the fit's two sets of held-out rows (its sides). Raise InputError if a target has no
        value in the training rows.
        """
        train = self.nesting.members[member].train
        sides = self.nesting.sides[member]
        squares = []
        for samples in self.tasks:
            lacking = np.isnan(samples.y[train]).all(0)
            if lacking.any():
                raise InputError(
                    f"{samples.task.targets[lacking.argmax()]!r} has values in too few groups: a search needs some "
                    "groups to train on and others to compare settings on. "
                    "Leave this target out, or use hsinet train."
                )
            mean = np.broadcast_to(np.nanmean(samples.y[train], 0), samples.y.shape)
            squares.append(sum_errors(samples.y, mean, sides, bool(samples.task.classes))[..., 1])
        return np.hstack(squares)


def _points_table(settings: Sequence[Setting]) -> pd.DataFrame:
    """Return a table with a row for each setting and a column for each swept key.

    A column holds numbers if all its values are numbers, and otherwise text as in an override.
    """
    text_keys = {
        key for setting in settings for key, value in setting.point.items() if type(value) not in (int, float)
    }
    rows = [
        {key: format_value(value) if key in text_keys else value for key, value in setting.point.items()}
        for setting in settings
    ]
    return pd.DataFrame(rows, index=range(len(rows)))


@dataclass(frozen=True, eq=False)
class Tuned:
    """The result of one search with its nested validation."""

    validated: list[CrossValidation]  # by task: the nested predictions, and the winner's refit
    chosen: list[Setting]  # the settings that each outer fold chose
    winner: Setting  # the settings of the refit on all rows
    trials: pd.DataFrame  # of the search that chose the winner; empty if nothing was swept
    choices: pd.DataFrame  # the swept values of `chosen`, with the repeat and the fold
    seconds: float  # of all fits
    fold_diagnostics: list[list[Arrays]]  # by task, then by outer fold, whatever setting it chose


class Tuning:
    """Runs the searches of one command with nested validation. They share the data, folds and fits."""

    def __init__(
        self, sweep: SweepSettings, study: Study, searches: Sequence[Search], config_dir: Path | str | None
    ) -> None:
        """Prepare the searches, and raise InputError if they need more than ``MAX_FITS`` fits."""
        self.sweep = sweep
        self.study = study
        self.searches = searches
        self.config_dir = config_dir
        # The training sets: one for each outer fold, and then all rows.
        self.members = [*study.folds, refit_member(study.folds)]
        # A search's `lines` are its swept overrides. Without any, it needs no inner fits.
        settings = sum(search.count for search in searches if search.lines)
        splits = len(self.inner.nesting.members) * len(sweep.seeds or [0]) if settings else 0
        fits = settings * splits * len(study.tasks)
        if fits > MAX_FITS:
            raise InputError(
                f"{settings:,} settings need {fits:,} fits, and the limit is {MAX_FITS:,}. "
                "Try fewer settings, or lower split.repeats."
            )
        self.first = [[setting.key for setting in search.first] for search in searches]
        grids = (search for search in searches if search.method == "grid" and search.lines)
        settings -= sum(grid.count - len(grid.first) for grid in grids)  # duplicates are fitted only once
        self._size_in_words = (
            f"{settings:,} settings, each on {splits:,} splits of the training rows" if fits else ""
        )

    @cached_property
    def inner(self) -> InnerValidation:
        """The inner validation. It is built on first use, since a search without swept settings needs none."""
        return InnerValidation(self.sweep, self.study)

    def journal(self, out: Path | str | None, flags: Mapping[str, Any]) -> AbstractContextManager[Journal]:
        """Return a context manager for the journal: the fits saved beside ``out``, from which these searches resume.

        Other data, settings or code get another journal.
        If an earlier release began the search, this object switches to the defaults of that release.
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
        """Yield these searches with the defaults of hsinet 0.2, then of 0.1. Yield nothing if no model is a network."""
        if not any(setting.epochs for search in self.searches for setting in search.first):
            return
        for release in ("0.2", "0.1"):
            with suppress(InputError):  # that release lacked one of these settings
                searches = [
                    Search(old.space.as_release(release), old.models, old.tasks) for old in self.searches
                ]
                yield Tuning(self.sweep, self.study, searches, self.config_dir)

    def run(self, journal: Journal, logs: Path | None) -> list[Tuned | None]:
        """Run all searches, and return each one's result. A result is None if all settings failed in some fold.

        Finished fits are added to ``journal``, and fits that it already has are not run again.
        """
        if self._size_in_words:
            log.info(f"Trying {self._size_in_words}.")
        if journal.fits:
            log.info(f"Resuming: {len(journal.fits):,} fits were done before the interruption.")
        with open_dispatcher(self.sweep.launcher, self.config_dir, logs) as dispatcher:
            scheduler = Scheduler(self.study.tasks, self.sweep.seed, journal, dispatcher)
            return scheduler.run(run_together([self._tune(journal, search) for search in self.searches]))

    def held_out(self, journal: Journal, search: Search) -> Job[tuple[list[HeldOut], list[Setting]]]:
        """Run one search without a refit, and return the held-out predictions and each fold's chosen settings.

        Both lists are empty if training diverged. This generator yields the fits that it needs, and then reads their
        results from ``journal``.
        """
        folds = self.study.folds
        held = []
        _, chosen = yield from self._search_and_fit(journal, search, folds)
        for number, samples in enumerate(self.study.tasks if chosen else ()):
            fits = (Fit(setting, number, fold) for setting, fold in zip(chosen, folds, strict=True))
            predictions = FitResults.concatenate([read_outer_fit(journal, fit) for fit in fits]).predictions
            held += collect_held_out(
                samples.task.targets, samples.task.classes, samples.y, folds, predictions
            )
        return held, chosen

    def _search_and_fit(
        self, journal: Journal, search: Search, members: Sequence[Member]
    ) -> Job[tuple[list[list[Candidate]], list[Setting]]]:
        """Run the search within each member (a set of training rows), and fit those rows with the best settings.

        This generator yields the fits that it needs, and then reads their results from ``journal``.

        Returns:
            The trials of each distinct search, and each member's settings. The second list is empty if a member could
                not be fitted with any settings.
        """
        all_trials = []
        rankings = [search.first] * len(members)
        if search.lines:
            # The evidence of a search is its validation folds. Members with the same folds share one search.
            choices = self.inner.nesting.evidence_of[: len(members)]
            evidence = self.inner.nesting.evidence[: max(choices) + 1]
            all_trials = yield from run_together(
                [search.run(partial(self.inner.score, journal, folds)) for folds in evidence]
            )
            orders = [[trial.setting for trial in rank_trials(trials)] for trials in all_trials]
            rankings = [orders[choice] for choice in choices]
        fitted = yield from run_together(
            [self._fit_outer(journal, *pair) for pair in zip(members, rankings, strict=True)]
        )
        return all_trials, [setting for setting in fitted if setting] if all(fitted) else []

    def _tune(self, journal: Journal, search: Search) -> Job[Tuned | None]:
        """Run one search with nested validation and a refit on all rows. Return None if training diverged.

        This generator yields the fits that it needs, and then reads their results from ``journal``.
        """
        all_trials, chosen = yield from self._search_and_fit(journal, search, self.members)
        if not chosen:
            return None
        validated = [self._collect_task(journal, task, chosen) for task in range(len(self.study.tasks))]
        trials = pd.DataFrame()
        seconds = sum(task.seconds for task in validated)
        if all_trials:
            trials = self.inner.table(journal, all_trials[-1], chosen)
            seconds += self.inner.seconds(journal, [trial for tried in all_trials for trial in tried])
        fold_numbers = pd.DataFrame([{"repeat": fold.repeat, "fold": fold.fold} for fold in self.study.folds])
        choices = fold_numbers.join(_points_table(chosen[:-1]))
        diagnostics = self.fold_diagnostics(journal, chosen)
        return Tuned(validated, chosen[:-1], chosen[-1], trials, choices, seconds, diagnostics)

    def _fit_outer(self, journal: Journal, member: Member, ranking: Sequence[Setting]) -> Job[Setting | None]:
        """Fit one set of training rows (``member``) with the first setting in ``ranking`` that does not diverge.

        Return that setting, or None if all diverge. This generator yields the fits that it needs, and then reads their
        results from ``journal``.
        """
        for setting in ranking:
            fits = [Fit(setting, task, member) for task in range(len(self.study.tasks))]
            yield fits
            fitted = (read_outer_fit(journal, fit) for fit in fits)
            if not any(
                has_diverged(fit.states.get(0, {}), [fit.predictions[0, ~member.train]]) for fit in fitted
            ):
                return setting
        return None

    def _collect_task(self, journal: Journal, task: int, chosen: Sequence[Setting]) -> CrossValidation:
        """Collect the outer fits and the refit of one task (the targets of one model) from the finished fits.

        ``journal`` stores those fits. ``chosen`` has the settings of each outer fold, followed by those of the refit.
        """
        fits = [Fit(setting, task, member) for setting, member in zip(chosen, self.members, strict=True)]
        fitted = FitResults.concatenate([read_outer_fit(journal, fit) for fit in fits])
        winner = chosen[-1]
        # The report describes the refit's settings, so it shows no learning curves or component counts of others.
        fitted.diagnostics = [
            fit for fit, setting in zip(fitted.diagnostics, chosen, strict=True) if setting.key == winner.key
        ]
        return CrossValidation.from_fits(
            ModelSpec.from_config(winner.config), self.study.tasks[task], self.study.folds, fitted
        )

    def fold_diagnostics(self, journal: Journal, chosen: Sequence[Setting]) -> list[list[Arrays]]:
        """Return each outer fit's diagnostics, such as learning curves, by task (one model's targets) and by fold.

        ``journal`` stores the finished fits, and ``chosen`` has each fold's settings.
        """
        folds = list(zip(chosen, self.study.folds, strict=False))
        return [
            [read_outer_fit(journal, Fit(setting, task, fold)).diagnostics[0] for setting, fold in folds]
            for task in range(len(self.study.tasks))
        ]

    def digest(self, flags: Mapping[str, Any]) -> str:
        """Return a digest of everything that determines the results: the data, folds, settings and user's code."""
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
        code = [release, *(file.read_bytes() for file in user_python_files(self.config_dir))]
        modules = {
            (search.first[0].config["model"].get("module") or {}).get("_target_") for search in self.searches
        }
        code += [source for path, source in sorted(REGISTERED_SOURCES.items()) if path in modules]
        return digest(*data, names, *folds, method, self.first, *code, *rows)
