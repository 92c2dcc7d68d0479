"""Settings, their fits, and the loop that packs whatever fits a search asks for."""

import copy
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from hsinet.building import Config
from hsinet.errors import InputError, whole
from hsinet.evaluation.comparison import bundled_losses
from hsinet.evaluation.splits import Member, tally
from hsinet.evaluation.study import Samples, Task
from hsinet.progress import progress
from hsinet.solvers.kernel_ridge import SKETCHED_ROWS
from hsinet.training.dispatch import Dispatcher, FitRequest
from hsinet.training.engine import Fitted
from hsinet.training.monitoring import curves_of, logged_run, make_logger
from hsinet.training.settings import FitSettings
from hsinet.tuning.dimensions import shown
from hsinet.tuning.journal import Arrays, Journal, canonical_config, canonical_section, digest
from hsinet.tuning.settings import Point

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Setting:
    """One point of a search, and the whole config that it stands for."""

    point: Point
    config: Config
    per_member: dict[str, Any]  # the values in which it may differ from the rest of its pack
    epochs: int | None = None  # None for a closed-form model
    fault: str = ""  # why it cannot be built

    @classmethod
    def of(cls, point: Point, config: Config, tasks: Sequence[Samples]) -> "Setting":
        try:
            settings = FitSettings.of(config)
            model, *_ = (settings.spec.build(samples.task) for samples in tasks)
            whole("seed", config["seed"], least=0, most=2**32 - 1)
        except InputError as error:
            return cls(point, config, {}, fault=str(error))
        per_member = {name: getattr(model, name) for name in model.per_member}
        return cls(
            point, config, per_member, model.epochs(settings.trainer.max_epochs) if model.iterative else None
        )

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={shown(value)}" for key, value in self.point.items()]

    @cached_property
    def pack_key(self) -> str:
        """The same for settings that can share a pack."""
        model = {key: value for key, value in self.config["model"].items() if key not in self.per_member}
        trainer = self.config["trainer"] | ({} if self.epochs else {"max_epochs": None})
        parts = [
            canonical_config(model),
            canonical_config(self.config["preprocess"]),
            canonical_section("trainer", trainer),
        ]
        if self.epochs and (callbacks := self.config.get("callbacks")):
            parts.append(callbacks)
        return digest(*parts)

    @cached_property
    def key(self) -> str:
        """The same for settings that give the same fits."""
        return digest(self.pack_key, self.per_member, self.config["seed"], self.fault and self.overrides)

    def shortened(self, factor: int) -> "Setting":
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
    """One member of one setting on one task. With ``sides`` only its errors' sums are kept, else all of it."""

    setting: Setting
    task: int
    member: Member
    sides: np.ndarray | None = None

    @property
    def key(self) -> str:
        role = "outer" if self.sides is None else "judging"
        if self.setting.config["model"]["name"] == "kernel_ridge" and self.member.train.sum() > SKETCHED_ROWS:
            role += "-sketched"  # 0.1 searched such a kernel in full, and its fits must not mix with these
        return f"{self.setting.key}.{self.task}.{role}.{self.member.repeat}.{self.member.fold}"


#: Work that yields the fits that it needs next, and finds them in the journal when it is resumed.
Job: TypeAlias = Generator[list[Fit], None, T]


def in_step(jobs: Sequence[Job[T]]) -> Job[list[T]]:
    """Advance the jobs together, so that their fits share packs and those that they have in common run once."""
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


def outer_fit(journal: Journal, fit: Fit) -> Fitted:
    """A finished fit without ``sides``, as a pack of one."""
    arrays = journal.fits[fit.key]
    diagnostics, state = _part(arrays, "shown/"), _part(arrays, "state/")
    states = {0: {name: torch.from_numpy(array) for name, array in state.items()}} if state else {}
    return Fitted(arrays["predictions"][None], [diagnostics], states, float(arrays["seconds"]))


def _part(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): arrays[name] for name in sorted(arrays) if name.startswith(prefix)}


@dataclass
class Scheduler:
    """The loop that runs a job: it packs the fits that the job asks for, and records them in the journal."""

    tasks: Sequence[Samples]
    seed: int  # that of the folds
    journal: Journal
    dispatcher: Dispatcher
    quiet: bool = False  # show no progress bar
    _logged: set[str] = field(default_factory=set)  # the settings' keys

    def run(self, job: Job[T]) -> T:
        asked: set[str] = set()
        while True:
            try:
                fits = {fit.key: fit for fit in next(job) if fit.key not in asked}
            except StopIteration as end:
                return end.value
            asked.update(fits)
            self._fit(list(fits.values()))

    def _fit(self, fits: Sequence[Fit]) -> None:
        alike: dict[tuple[str, int], dict[str, list[Fit]]] = {}
        for fit in fits:
            alike.setdefault((fit.setting.pack_key, fit.task), {}).setdefault(fit.setting.key, []).append(fit)
        batches = [[fit for fits in batch.values() for fit in fits] for batch in alike.values()]
        batches = [batch for batch in batches if any(fit.key not in self.journal.fits for fit in batch)]
        requests = [self._request(batch) for batch in batches]
        unlogged = self._unlogged(fits)
        if total := sum(len(request.members) - len(request.done) for request in requests):
            with progress(f"Fitting {total:,} models", total, self.quiet) as advance:
                for number, chosen, fitted in self.dispatcher.fit(requests, advance):
                    pack = [batches[number][index] for index in chosen]
                    self.journal.record({fit.key: self._kept(fit, fitted, n) for n, fit in enumerate(pack)})
                    self._log_finished(unlogged)
        self._log_finished(unlogged)

    def _unlogged(self, fits: Sequence[Fit]) -> dict[str, list[Fit]]:
        """By key, the fits of the networks' settings that are tried for the first time: each is a logger's run."""
        unlogged: dict[str, list[Fit]] = {}
        for fit in fits:
            if self._logs(fit.setting) and fit.setting.key not in self._logged:
                unlogged.setdefault(fit.setting.key, []).append(fit)
        if unlogged and self.dispatcher.logs and not self._logged:  # a missing package shows before the work
            make_logger(FitSettings.of(fits[0].setting.config), self.dispatcher.logs, "")
        self._logged.update(unlogged)
        return unlogged

    def _logs(self, setting: Setting) -> bool:
        return bool(self.dispatcher.logs and setting.epochs and setting.config.get("logger"))

    def _log_finished(self, unlogged: dict[str, list[Fit]]) -> None:
        for key in [key for key in unlogged if all(fit.key in self.journal.fits for fit in unlogged[key])]:
            fits = unlogged.pop(key)
            by_task: dict[Task, list[Arrays]] = {}
            for fit in fits:
                by_task.setdefault(self.tasks[fit.task].task, []).append(
                    _part(self.journal.fits[fit.key], "shown/")
                )
            setting = fits[0].setting
            with logged_run(
                FitSettings.of(setting.config), next(iter(by_task)), self.dispatcher.logs, setting.overrides
            ) as log_curves:
                log_curves(by_task)

    def _request(self, batch: Sequence[Fit]) -> FitRequest:
        members = []
        for fit in batch:  # a swept seed changes the starting weights, never the outer folds
            seed = (fit.member.seed + 2 * (fit.setting.config["seed"] - self.seed)) % 2**32
            members.append(replace(fit.member, seed=seed, settings=fit.setting.per_member))
        keep = {index for index, fit in enumerate(batch) if fit.member.train.all()}
        done = {index for index, fit in enumerate(batch) if fit.key in self.journal.fits}
        return FitRequest(
            FitSettings.of(batch[0].setting.config), self.tasks[batch[0].task], members, keep, done
        )

    def _kept(self, fit: Fit, fitted: Fitted, index: int) -> Arrays:
        samples, predictions = self.tasks[fit.task], fitted.predictions[index]
        arrays = {"seconds": np.array(fitted.seconds / len(fitted.predictions))}
        shown = fitted.diagnostics[index]
        if fit.sides is not None:
            shown = curves_of(shown) if self._logs(fit.setting) else {}
        arrays |= {f"shown/{name}": np.asarray(array) for name, array in shown.items()}
        if fit.sides is not None:
            return arrays | {
                "tally": tally(samples.y, predictions, fit.sides, bool(samples.task.classes)),
                "bundles": bundled_losses(samples, predictions, fit.sides >= 0),
            }
        arrays |= {f"state/{name}": array.numpy() for name, array in fitted.states.get(index, {}).items()}
        return arrays | {"predictions": predictions}
