"""The search that proposes settings: a grid, random draws or Optuna's TPE.

A search learns only from the losses that it is given. A resumed one is replayed from the journal, which also
puts the sampler's random state back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, prod
from typing import TYPE_CHECKING, Any

import numpy as np

from hsinet.errors import InputError
from hsinet.evaluation.study import Samples
from hsinet.tuning.dimensions import MAX_SETTINGS, Dimension, shown
from hsinet.tuning.scheduler import Job, Setting
from hsinet.tuning.settings import Choice, Point, SearchSpace

if TYPE_CHECKING:
    import optuna


_RUNGS = 3

Score = Callable[[Sequence[Setting]], Job[list[float]]]  # gives validation losses; inf for a failure


@dataclass(eq=False)
class Candidate:
    """A setting that a search tried, and how far it got."""

    setting: Setting
    rungs: list[tuple[Setting, float]] = field(default_factory=list)  # as it was trained, and its loss
    dropped: bool = False

    @property
    def loss(self) -> float:
        return self.rungs[-1][1]


def ranked(trials: Sequence[Candidate]) -> list[Candidate]:
    """Those that did not fail, best first. One that trained for longer comes before one that was dropped."""
    sound = [trial for trial in trials if np.isfinite(trial.loss)]
    return sorted(sound, key=lambda trial: (-len(trial.rungs), trial.loss))


def successive_halving(settings: Sequence[Setting], score: Score, factor: int | None) -> Job[list[Candidate]]:
    """Score the settings, keeping one network in ``factor`` at each rung. With None, all train in full."""
    trials = running = [Candidate(setting) for setting in settings]
    networks = sum(bool(setting.epochs) for setting in settings)
    rungs = sum(factor**rung <= max(networks, 1) for rung in range(_RUNGS)) if factor else 1
    factor = factor or 1
    for rung in reversed(range(rungs)):
        tried = [trial.setting.shortened(factor**rung) for trial in running]
        losses = yield from score(tried)
        for trial, setting, loss in zip(running, tried, losses, strict=True):
            trial.rungs.append((setting, loss))
        if rung:
            racing = [trial for trial in running if trial.setting.epochs]
            for trial in ranked(racing)[ceil(len(racing) / factor) :]:
                trial.dropped = True
        running = [trial for trial in running if np.isfinite(trial.loss) and not trial.dropped]
    return trials


_TPE_BATCH = 8  # settings proposed at once, so that they can share packs


class Search:
    """A search over some models' swept settings, as ``configs/sweep.yaml`` describes it."""

    def __init__(self, space: SearchSpace, models: Sequence[Choice], tasks: Sequence[Samples]) -> None:
        self.space, self.models, self.tasks = space, models, tasks
        self.settings = space.sweep
        self.method, trials = self.settings.search, self.settings.trials
        swept = {dimension.line: dimension for model in models for dimension in space.dimensions(model)}
        self.lines = list(swept)
        if len(models) > 1:
            self.lines.insert(0, f"model={','.join(map(str, models))}")
        size = sum(prod(len(dimension.values) for dimension in space.dimensions(model)) for model in models)
        interval = next((dimension for dimension in swept.values() if dimension.interval), None)
        if interval and self.method == "grid":
            raise InputError(f"A grid cannot hold {interval.line}. List values, or use sweep.search=random.")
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
        """The settings that no loss has a say in. A value with which none can be built is the user's mistake."""
        if self.method == "grid":
            settings = [self._setting(*place) for place in self.space.grid(self.models)]
        else:
            settings = self._drawn(self.count if self.method == "random" else min(self.count, _TPE_BATCH))
        sound = {word for setting in settings if not setting.fault for word in setting.overrides}
        for setting in settings:
            if setting.fault and not (setting.overrides and sound.issuperset(setting.overrides)):
                message = setting.fault + (f" (With {' '.join(setting.overrides)}.)" if setting.point else "")
                if "whole number" in setting.fault and "interval(" in "".join(self.lines):
                    message += " Write int(interval(...)) for whole numbers."
                raise InputError(message)
        return list({setting.key: setting for setting in reversed(settings)}.values())[::-1]

    @property
    def has_choice(self) -> bool:
        """Whether the search has two settings that differ. A grid is built only as far as the second."""
        if self.method != "grid":
            return True
        keys = (self._setting(*place).key for place in self.space.grid(self.models))
        first = next(keys)
        return any(key != first for key in keys) or len(self.first) > 1  # which refuses a faulty value

    def run(self, score: Score) -> Job[list[Candidate]]:
        trials = yield from successive_halving(self.first, score, self.settings.halving)
        if self.method == "tpe":
            yield from self._tpe(trials, score)
        return trials

    def _drawn(self, count: int) -> list[Setting]:
        rng, found = np.random.default_rng([self.settings.seed, 4]), {}
        for _ in range(100 * count):
            model = self.models[int(rng.integers(len(self.models)))]
            setting = self._setting(
                model, {dimension.key: dimension.draw(rng) for dimension in self.space.dimensions(model)}
            )
            found[setting.key] = setting
            if len(found) == count:
                break
        return list(found.values())

    def _tpe(self, trials: list[Candidate], score: Score) -> Job[None]:
        study = _study(self.settings.seed)
        for trial in trials:
            model = trial.setting.point.get("model", self.models[0])
            places = {
                f"{model} {dimension.key}": _place(dimension, trial.setting)
                for dimension in self.space.dimensions(model)
                if dimension.key in trial.setting.point
            }
            study.enqueue_trial(places | {"model": self.models.index(model)})
            _tell(study, self._ask(study)[0], trial)
        known = {trial.setting.key: trial for trial in trials}
        for _ in range(self.count):  # a proposal may repeat an earlier one, which costs nothing
            if (wanted := min(_TPE_BATCH, self.count - len(trials))) == 0:
                break
            asked = [self._ask(study) for _ in range(wanted)]
            new = {setting.key: setting for _, setting in asked if setting.key not in known}
            trials += yield from successive_halving(list(new.values()), score, self.settings.halving)
            known = {trial.setting.key: trial for trial in trials}
            for proposal, setting in asked:
                _tell(study, proposal, known[setting.key])

    def _ask(self, study: "optuna.Study") -> tuple["optuna.Trial", Setting]:
        proposal = study.ask()
        model = self.models[proposal.suggest_categorical("model", range(len(self.models)))]
        point = {
            dimension.key: _suggest(proposal, f"{model} {dimension.key}", dimension)
            for dimension in self.space.dimensions(model)
        }
        return proposal, self._setting(model, point)

    def _setting(self, model: Choice, point: Point) -> Setting:
        if (key := f"{model} {shown(point)}") not in self._built:
            point, config = self.space.effective(model, point)
            named = ({"model": model} if len(self.models) > 1 else {}) | point
            self._built[key] = Setting.of(named, config, self.tasks)
        return self._built[key]


def _study(seed: int) -> "optuna.Study":
    import optuna

    sampler = optuna.samplers.TPESampler(n_startup_trials=_TPE_BATCH // 2, seed=seed, constant_liar=True)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _tell(study: "optuna.Study", proposal: "optuna.Trial", trial: Candidate) -> None:
    from optuna.trial import TrialState

    if trial.dropped:
        proposal.report(trial.loss, len(trial.rungs))
    study.tell(proposal, *((None, TrialState.PRUNED) if trial.dropped else (trial.loss, None)))


def _suggest(proposal: "optuna.Trial", name: str, dimension: Dimension) -> Any:
    if span := dimension.interval:
        if isinstance(span.low, int):
            return proposal.suggest_int(name, span.low, int(span.high), log=span.log)
        return dimension.rounded(proposal.suggest_float(name, span.low, span.high, log=span.log))
    if dimension.ordered:
        return dimension.values[proposal.suggest_int(name, 0, len(dimension.values) - 1)]
    return dimension.values[proposal.suggest_categorical(name, range(len(dimension.values)))]


def _place(dimension: Dimension, setting: Setting) -> Any:
    """What :func:`_suggest` must be told in order to give the setting's value."""
    value = setting.point[dimension.key]
    return value if dimension.interval else list(dimension.values).index(value)
