"""Search methods that propose settings: a grid, random draws, or Optuna's TPE (tree-structured Parzen estimator).

A search depends only on its seed and the losses that it receives. So a resumed search is replayed from the journal,
which also restores the sampler's random state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, prod
from typing import TYPE_CHECKING, Any

import numpy as np

from hsinet.errors import InputError
from hsinet.evaluation.study import Samples
from hsinet.tuning.dimensions import MAX_SETTINGS, Dimension, format_value
from hsinet.tuning.scheduler import Job, Setting
from hsinet.tuning.settings import Choice, Point, SearchSpace

if TYPE_CHECKING:
    import optuna


_MAX_RUNGS = 3  # rounds of successive halving; with more, the first round would be too short to judge

Score = Callable[[Sequence[Setting]], Job[list[float]]]  # gives validation losses; inf for a failure


@dataclass(eq=False)
class Candidate:
    """One trial of a search: a setting, and its loss in each round (rung) of successive halving."""

    setting: Setting
    # For each round: the shortened setting, and its loss.
    rungs: list[tuple[Setting, float]] = field(default_factory=list)
    dropped: bool = False  # whether successive halving stopped it early

    @property
    def loss(self) -> float:
        """The loss in the last round that the trial reached."""
        return self.rungs[-1][1]


def rank_trials(trials: Sequence[Candidate]) -> list[Candidate]:
    """Return the trials that did not fail, best first. A trial that reached a later round always ranks higher."""
    valid = [trial for trial in trials if np.isfinite(trial.loss)]
    return sorted(valid, key=lambda trial: (-len(trial.rungs), trial.loss))


def successive_halving(settings: Sequence[Setting], score: Score, factor: int | None) -> Job[list[Candidate]]:
    """Score the settings by successive halving, and return a trial for each.

    Each round keeps the best 1 / ``factor`` of the networks, and trains them ``factor`` times as long. Closed-form
    models are never dropped. With ``factor=None``, all settings are trained in full.
    """
    trials = running = [Candidate(setting) for setting in settings]
    networks = sum(bool(setting.epochs) for setting in settings)
    rungs = sum(factor**rung <= max(networks, 1) for rung in range(_MAX_RUNGS)) if factor else 1
    factor = factor or 1
    for rung in reversed(range(rungs)):
        tried = [trial.setting.shortened(factor**rung) for trial in running]
        losses = yield from score(tried)
        for trial, setting, loss in zip(running, tried, losses, strict=True):
            trial.rungs.append((setting, loss))
        if rung:
            networks_left = [trial for trial in running if trial.setting.epochs]
            for trial in rank_trials(networks_left)[ceil(len(networks_left) / factor) :]:
                trial.dropped = True
        running = [trial for trial in running if np.isfinite(trial.loss) and not trial.dropped]
    return trials


_TPE_BATCH = 8  # settings proposed at once, so that they can be trained together


class Search:
    """A search over the swept settings of one or more models, configured by ``configs/sweep.yaml``.

    Attributes:
        method: ``grid``, ``random`` or ``tpe``. A space with no more than ``sweep.trials`` points becomes a grid.
        count: The number of settings to try.
        lines: The swept overrides, as they were typed.
    """

    def __init__(self, space: SearchSpace, models: Sequence[Choice], tasks: Sequence[Samples]) -> None:
        """Choose the search method and the number of settings. Raise InputError for a grid that cannot be run."""
        self.space = space
        self.models = models
        self.tasks = tasks
        self.settings = space.sweep
        self.method = self.settings.search
        trials = self.settings.trials
        swept = {dimension.line: dimension for model in models for dimension in space.dimensions(model)}
        self.lines = list(swept)
        if len(models) > 1:
            self.lines.insert(0, f"model={','.join(map(str, models))}")
        size = sum(prod(len(dimension.values) for dimension in space.dimensions(model)) for model in models)
        interval = next((dimension for dimension in swept.values() if dimension.interval), None)
        if interval and self.method == "grid":
            raise InputError(
                f"A grid search cannot use the interval in {interval.line}. "
                "List the values with commas between them, or use sweep.search=random."
            )
        if self.method == "auto":
            self.method = "random" if interval else "grid"
        elif not interval and size <= trials:
            self.method = "grid"
        self.count = size if self.method == "grid" else trials
        if self.count > MAX_SETTINGS:
            raise InputError(
                f"The grid has {self.count:,} settings, and the limit is {MAX_SETTINGS:,}. List fewer values, "
                "or try a sample of them with sweep.search=random sweep.trials=100."
            )
        self._built: dict[str, Setting] = {}

    @cached_property
    def first(self) -> list[Setting]:
        """The distinct settings to try before any loss is known: all of them, or the first batch of TPE.

        Raises InputError if a swept value is invalid in every setting that has it.
        """
        if self.method == "grid":
            settings = [self._make_setting(*place) for place in self.space.grid(self.models)]
        else:
            settings = self._draw_settings(
                self.count if self.method == "random" else min(self.count, _TPE_BATCH)
            )
        valid = {word for setting in settings if not setting.fault for word in setting.overrides}
        for setting in settings:
            if setting.fault and not (setting.overrides and valid.issuperset(setting.overrides)):
                message = setting.fault + (f" (With {' '.join(setting.overrides)}.)" if setting.point else "")
                if "whole number" in setting.fault and "interval(" in "".join(self.lines):
                    message += " Write int(interval(...)) for whole numbers."
                raise InputError(message)
        # Of equal settings, the earliest is kept.
        distinct = {setting.key: setting for setting in reversed(settings)}
        return list(distinct.values())[::-1]

    @property
    def has_choice(self) -> bool:
        """Whether the search has two settings that differ. A grid is built only as far as the second."""
        if self.method != "grid":
            return True
        keys = (self._make_setting(*place).key for place in self.space.grid(self.models))
        first = next(keys)
        # Reading `self.first` raises InputError if a value is invalid.
        return any(key != first for key in keys) or len(self.first) > 1

    def run(self, score: Score) -> Job[list[Candidate]]:
        """Run the search, with ``score`` to get the settings' losses, and return all its trials."""
        trials = yield from successive_halving(self.first, score, self.settings.halving)
        if self.method == "tpe":
            yield from self._run_tpe(trials, score)
        return trials

    def _draw_settings(self, count: int) -> list[Setting]:
        """Draw up to ``count`` distinct settings at random."""
        rng = np.random.default_rng([self.settings.seed, 4])
        found = {}
        # Draws may repeat, so make up to 100 for each setting that is wanted.
        for _ in range(100 * count):
            model = self.models[int(rng.integers(len(self.models)))]
            setting = self._make_setting(
                model, {dimension.key: dimension.draw(rng) for dimension in self.space.dimensions(model)}
            )
            found[setting.key] = setting
            if len(found) == count:
                break
        return list(found.values())

    def _run_tpe(self, trials: list[Candidate], score: Score) -> Job[None]:
        """Tell Optuna the first ``trials``, then append batches of its proposals until ``count`` trials are done."""
        study = _make_optuna_study(self.settings.seed)
        for trial in trials:
            model = trial.setting.point.get("model", self.models[0])
            params = {
                f"{model} {dimension.key}": _optuna_value(dimension, trial.setting)
                for dimension in self.space.dimensions(model)
                if dimension.key in trial.setting.point
            }
            study.enqueue_trial(params | {"model": self.models.index(model)})
            _report_to_optuna(study, self._ask(study)[0], trial)
        known = {trial.setting.key: trial for trial in trials}
        for _ in range(self.count):  # a proposal may repeat an earlier one, which costs nothing
            wanted = min(_TPE_BATCH, self.count - len(trials))
            if wanted == 0:
                break
            asked = [self._ask(study) for _ in range(wanted)]
            new = {setting.key: setting for _, setting in asked if setting.key not in known}
            trials += yield from successive_halving(list(new.values()), score, self.settings.halving)
            known = {trial.setting.key: trial for trial in trials}
            for proposal, setting in asked:
                _report_to_optuna(study, proposal, known[setting.key])

    def _ask(self, study: "optuna.Study") -> tuple["optuna.Trial", Setting]:
        """Ask Optuna for its next proposal, and return it with the setting that it describes."""
        proposal = study.ask()
        model = self.models[proposal.suggest_categorical("model", range(len(self.models)))]
        point = {
            dimension.key: _suggest(proposal, f"{model} {dimension.key}", dimension)
            for dimension in self.space.dimensions(model)
        }
        return proposal, self._make_setting(model, point)

    def _make_setting(self, model: Choice, point: Point) -> Setting:
        """Return the cached setting of a model at a point (a value for each swept key).

        Values that have no effect at that point are removed.
        """
        key = f"{model} {format_value(point)}"
        if key not in self._built:
            point, config = self.space.effective(model, point)
            named = ({"model": model} if len(self.models) > 1 else {}) | point
            self._built[key] = Setting.from_config(named, config, self.tasks)
        return self._built[key]


def _make_optuna_study(seed: int) -> "optuna.Study":
    """Create a seeded Optuna study with the TPE sampler, without Optuna's log line about it."""
    import optuna

    sampler = optuna.samplers.TPESampler(n_startup_trials=_TPE_BATCH // 2, seed=seed, constant_liar=True)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _report_to_optuna(study: "optuna.Study", proposal: "optuna.Trial", trial: Candidate) -> None:
    """Report a trial's loss to Optuna, as pruned if successive halving dropped the trial."""
    from optuna.trial import TrialState

    if trial.dropped:
        proposal.report(trial.loss, len(trial.rungs))
        study.tell(proposal, state=TrialState.PRUNED)
    else:
        study.tell(proposal, trial.loss)


def _suggest(proposal: "optuna.Trial", name: str, dimension: Dimension) -> Any:
    """Let Optuna choose a value for one swept setting (``dimension``), as its parameter ``name``."""
    span = dimension.interval
    if span:
        if isinstance(span.low, int):
            return proposal.suggest_int(name, span.low, int(span.high), log=span.log)
        return dimension.rounded(proposal.suggest_float(name, span.low, span.high, log=span.log))
    if dimension.ordered:
        return dimension.values[proposal.suggest_int(name, 0, len(dimension.values) - 1)]
    return dimension.values[proposal.suggest_categorical(name, range(len(dimension.values)))]


def _optuna_value(dimension: Dimension, setting: Setting) -> Any:
    """Return a setting's value as Optuna sees it: the number in an interval, or else the index in the list."""
    value = setting.point[dimension.key]
    return value if dimension.interval else list(dimension.values).index(value)
