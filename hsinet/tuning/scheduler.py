"""The settings and fits of a search, and the scheduler that groups requested fits into packs and runs them.

A pack is a set of fits (its members) that are trained together. The journal stores the results of finished fits.
"""

import copy
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from hsinet.building import Config
from hsinet.errors import InputError, check_integer
from hsinet.evaluation.comparison import bundled_losses
from hsinet.evaluation.splits import Member, sum_errors
from hsinet.evaluation.study import Samples, Task
from hsinet.progress import progress
from hsinet.solvers.kernel_ridge import SKETCHED_ROWS
from hsinet.training.dispatch import Dispatcher, FitRequest
from hsinet.training.engine import FitResults
from hsinet.training.monitoring import learning_curves, logged_run, make_logger
from hsinet.training.settings import FitSettings
from hsinet.tuning.dimensions import format_value
from hsinet.tuning.journal import Arrays, Journal, canonical_config, canonical_section, digest
from hsinet.tuning.settings import Point

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Setting:
    """One point of a search (a value for each swept key), with the complete config that it gives."""

    point: Point
    config: Config
    per_member: dict[str, Any]  # the model's values that may differ between fits that are trained together
    epochs: int | None = None  # None for a closed-form model
    fault: str = ""  # why the model cannot be built with this config; empty if it can

    @classmethod
    def from_config(cls, point: Point, config: Config, tasks: Sequence[Samples]) -> "Setting":
        """Make the setting for a point (a value for each swept key) and its config.

        If the model cannot be built for the bands and targets of every one of the ``tasks``, ``fault`` says why.
        """
        try:
            settings = FitSettings.from_config(config)
            model, *_ = (settings.spec.build(samples.task) for samples in tasks)
            check_integer("seed", config["seed"], least=0, most=2**32 - 1)
        except InputError as error:
            return cls(point, config, {}, fault=str(error))
        per_member = {name: getattr(model, name) for name in model.per_member}
        epochs = model.epochs(settings.trainer.max_epochs) if model.iterative else None
        return cls(point, config, per_member, epochs)

    @property
    def overrides(self) -> list[str]:
        """The swept values as ``key=value`` overrides."""
        return [f"{key}={format_value(value)}" for key, value in self.point.items()]

    @cached_property
    def pack_key(self) -> str:
        """A hash that is equal for settings whose fits can be trained together, in one batched computation (a pack)."""
        # The values in `per_member`, such as the learning rate, may differ within a pack.
        model = {key: value for key, value in self.config["model"].items() if key not in self.per_member}
        trainer = self.config["trainer"] | ({} if self.epochs else {"max_epochs": None})
        parts = [
            canonical_config(model),
            canonical_config(self.config["preprocess"]),
            canonical_section("trainer", trainer),
        ]
        if self.epochs and self.config.get("callbacks"):
            parts.append(self.config["callbacks"])
        return digest(*parts)

    @cached_property
    def key(self) -> str:
        """A digest that is equal for settings that give identical fits."""
        return digest(self.pack_key, self.per_member, self.config["seed"], self.fault and self.overrides)

    def shortened(self, factor: int) -> "Setting":
        """Return this setting with a network's training length divided by ``factor``, for successive halving."""
        if not self.epochs or factor == 1:
            return self
        config = copy.deepcopy(self.config)
        epochs = ceil(self.epochs / factor)
        if config["trainer"]["max_epochs"] is None and "steps" in config["model"]:
            config["model"]["steps"] = ceil(config["model"]["steps"] / factor)
        else:
            config["trainer"]["max_epochs"] = epochs
        return replace(self, config=config, epochs=epochs)


@dataclass(frozen=True, eq=False)
class Fit:
    """One fit: a setting, trained on one member's rows for one task.

    An inner fit has ``sides`` (rows,), which assigns its held-out rows to parts. The journal then keeps only the
    error sums of each part. For an outer fit it keeps the predictions.
    """

    setting: Setting
    task: int
    member: Member
    sides: np.ndarray | None = None

    @property
    def key(self) -> str:
        """The name under which this fit's results are saved, so that a resumed search can find them."""
        # An inner fit, which has `sides`, is used for judging settings.
        role = "outer" if self.sides is None else "judging"
        if self.setting.config["model"]["name"] == "kernel_ridge" and self.member.train.sum() > SKETCHED_ROWS:
            # With so many rows, the kernel's settings are first screened by an approximation. hsinet 0.1 used
            # none, and its fits must not mix with these.
            role += "-sketched"
        return f"{self.setting.key}.{self.task}.{role}.{self.member.repeat}.{self.member.fold}"


#: A generator that yields the fits that it needs next. When it is resumed, their results are in the journal.
Job: TypeAlias = Generator[list[Fit], None, T]


def run_together(jobs: Sequence[Job[T]]) -> Job[list[T]]:
    """Advance several jobs one step at a time, and return their results.

    A job is a generator that yields the fits that it needs next. The fits of all jobs are yielded in one list, so that
    they can be trained together, and a fit that several jobs need runs only once.
    """
    results: dict[int, T] = {}
    while len(results) < len(jobs):
        wanted = []
        for index in sorted(set(range(len(jobs))) - set(results)):
            try:
                wanted += next(jobs[index])
            except StopIteration as end:
                results[index] = end.value
        yield wanted
    return [results[index] for index in range(len(jobs))]


def read_outer_fit(journal: Journal, fit: Fit) -> FitResults:
    """Read the predictions, diagnostics and any weights of one outer fit from ``journal``, the finished fits."""
    arrays = journal.fits[fit.key]
    diagnostics = _arrays_with_prefix(arrays, "shown/")
    state = _arrays_with_prefix(arrays, "state/")
    states = {0: {name: torch.from_numpy(array) for name, array in state.items()}} if state else {}
    return FitResults(arrays["predictions"][None], [diagnostics], states, float(arrays["seconds"]))


def _arrays_with_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Return the arrays whose names start with ``prefix``, under the rest of their names."""
    return {name.removeprefix(prefix): arrays[name] for name in sorted(arrays) if name.startswith(prefix)}


@dataclass
class Scheduler:
    """Runs a job: it groups the fits that the job requests into packs, fits them, and records them in the journal."""

    tasks: Sequence[Samples]
    seed: int  # the seed with which the folds were drawn
    journal: Journal
    dispatcher: Dispatcher
    quiet: bool = False  # show no progress bar
    _logged: set[str] = field(default_factory=set)  # the keys of the settings that were given to the logger

    def run(self, job: Job[T]) -> T:
        """Run a job (a generator that yields the fits that it needs next) to its end, and return its result.

        Each distinct fit runs only once.
        """
        asked: set[str] = set()
        while True:
            try:
                fits = {fit.key: fit for fit in next(job) if fit.key not in asked}
            except StopIteration as end:
                return end.value
            asked.update(fits)
            self._fit(list(fits.values()))

    def _fit(self, fits: Sequence[Fit]) -> None:
        """Run the fits that are not yet in the journal (the store of finished fits), and add their results to it.

        Fits with the same targets and the same ``pack_key`` form a batch, and can be trained together. Learning curves
        go to the user's logger, if there is one.
        """
        by_pack: dict[tuple[str, int], dict[str, list[Fit]]] = {}
        for fit in fits:
            by_pack.setdefault((fit.setting.pack_key, fit.task), {}).setdefault(fit.setting.key, []).append(
                fit
            )
        batches = [[fit for fits in batch.values() for fit in fits] for batch in by_pack.values()]
        batches = [batch for batch in batches if any(fit.key not in self.journal.fits for fit in batch)]
        requests = [self._request(batch) for batch in batches]
        unlogged = self._start_logging(fits)
        if total := sum(len(request.members) - len(request.done) for request in requests):
            with progress(f"Fitting {total:,} models", total, self.quiet) as advance:
                for number, chosen, fitted in self.dispatcher.fit(requests, advance):
                    pack = [batches[number][index] for index in chosen]
                    self.journal.record(
                        {fit.key: self._arrays_to_keep(fit, fitted, n) for n, fit in enumerate(pack)}
                    )
                    self._log_finished(unlogged)
        self._log_finished(unlogged)

    def _start_logging(self, fits: Sequence[Fit]) -> dict[str, list[Fit]]:
        """Return the fits whose learning curves must still go to the user's logger, by their setting's key.

        Those settings are added to ``_logged``, so that each is returned only once.
        """
        unlogged: dict[str, list[Fit]] = {}
        for fit in fits:
            if self._is_logged(fit.setting) and fit.setting.key not in self._logged:
                unlogged.setdefault(fit.setting.key, []).append(fit)
        if unlogged and self.dispatcher.logs and not self._logged:  # report a missing package before training
            make_logger(FitSettings.from_config(fits[0].setting.config), self.dispatcher.logs, "")
        self._logged.update(unlogged)
        return unlogged

    def _is_logged(self, setting: Setting) -> bool:
        """Whether a setting's learning curves go to a logger: it is a network, and the user chose a logger."""
        return bool(self.dispatcher.logs and setting.epochs and setting.config.get("logger"))

    def _log_finished(self, unlogged: dict[str, list[Fit]]) -> None:
        """Log the learning curves of each setting whose fits have all finished, and remove it from ``unlogged``."""
        for key in [key for key in unlogged if all(fit.key in self.journal.fits for fit in unlogged[key])]:
            fits = unlogged.pop(key)
            by_task: dict[Task, list[Arrays]] = {}
            for fit in fits:
                by_task.setdefault(self.tasks[fit.task].task, []).append(
                    _arrays_with_prefix(self.journal.fits[fit.key], "shown/")
                )
            setting = fits[0].setting
            with logged_run(
                FitSettings.from_config(setting.config),
                next(iter(by_task)),
                self.dispatcher.logs,
                setting.overrides,
            ) as log_curves:
                log_curves(by_task)

    def _request(self, batch: Sequence[Fit]) -> FitRequest:
        """Return the request that tells a worker to run a batch of fits. Only a refit on all rows keeps its weights.

        The request also marks the fits that are already finished.
        """
        members = []
        for fit in batch:  # a swept seed changes the starting weights, never the outer folds
            seed = (fit.member.seed + 2 * (fit.setting.config["seed"] - self.seed)) % 2**32
            members.append(replace(fit.member, seed=seed, settings=fit.setting.per_member))
        keep = {index for index, fit in enumerate(batch) if fit.member.train.all()}
        done = {index for index, fit in enumerate(batch) if fit.key in self.journal.fits}
        return FitRequest(
            FitSettings.from_config(batch[0].setting.config), self.tasks[batch[0].task], members, keep, done
        )

    def _arrays_to_keep(self, fit: Fit, fitted: FitResults, index: int) -> Arrays:
        """Return the arrays to save for one fit, which has position ``index`` among the ``fitted`` results.

        An inner fit (one with ``sides``) keeps sums of errors: ``tally`` for each held-out set, and ``bundles`` for
        fixed sets of groups. An outer fit keeps its predictions, and its weights if it has any.
        """
        samples = self.tasks[fit.task]
        predictions = fitted.predictions[index]
        arrays = {"seconds": np.array(fitted.seconds / len(fitted.predictions))}
        diagnostics = fitted.diagnostics[index]
        if fit.sides is not None:
            diagnostics = learning_curves(diagnostics) if self._is_logged(fit.setting) else {}
        arrays |= {f"shown/{name}": np.asarray(array) for name, array in diagnostics.items()}
        if fit.sides is not None:
            return arrays | {
                "tally": sum_errors(samples.y, predictions, fit.sides, bool(samples.task.classes)),
                "bundles": bundled_losses(samples, predictions, fit.sides >= 0),
            }
        arrays |= {f"state/{name}": array.numpy() for name, array in fitted.states.get(index, {}).items()}
        return arrays | {"predictions": predictions}
