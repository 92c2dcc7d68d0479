"""Which settings one judge tries: a grid, random draws or Optuna's TPE, with successive halving if asked.

A search learns only from the losses that it is given. A resumed one is replayed from the journal, which also
puts the sampler's random state back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hsinet.commands.settings.space import Choice, Point, Space
from hsinet.errors import InputError, one_of, whole
from hsinet.models.samples import Samples
from hsinet.tuning.dimensions import MAX_SETTINGS, Dimension, shown
from hsinet.tuning.scheduler import Job, Setting

if TYPE_CHECKING:
    import optuna

_TPE_BATCH = 8  # settings proposed at once, so that they can share packs
_RUNGS = 3

Examine = Callable[[Sequence[Setting]], Job[list[float]]]  # gives the judge's losses; inf for a failure


@dataclass(eq=False)
class Candidate:
    setting: Setting
    rungs: list[tuple[Setting, float]] = field(default_factory=list)  # as it was trained, and its loss
    dropped: bool = False

    @property
    def loss(self) -> float:
        return self.rungs[-1][1]


def ranked(trials: Sequence[Candidate]) -> list[Candidate]:
    """Those that did not fail, best first. One that trained for longer comes before one that was dropped."""
    sound = [each for each in trials if np.isfinite(each.loss)]
    return sorted(sound, key=lambda each: (-len(each.rungs), each.loss))


class Search:
    """A search over some models' swept settings, as ``configs/sweep.yaml`` describes it."""

    def __init__(self, space: Space, models: Sequence[Choice], tasks: Sequence[Samples]) -> None:
        self.space, self.models, self.tasks = space, models, tasks
        config = space.base
        self.seed, own = config["seed"], config["sweep"]
        self.method = one_of("sweep.search", own["search"], ("auto", "grid", "random", "tpe"))
        self.halving = None if own["halving"] is None else whole("sweep.halving", own["halving"], 2, 10)
        trials = whole("sweep.trials", own["trials"], most=MAX_SETTINGS)
        swept = {each.line: each for model in models for each in space.dimensions(model)}
        self.lines = [f"model={','.join(map(str, models))}"] * (len(models) > 1) + list(swept)
        interval = next((each for each in swept.values() if each.interval), None)
        if interval and self.method == "grid":
            raise InputError(f"A grid cannot hold {interval.line}. List values, or use sweep.search=random.")
        if self.method == "auto":
            self.method = "random" if interval else "grid"
        elif not interval and space.size(models) <= trials:
            self.method = "grid"
        self.count = space.size(models) if self.method == "grid" else trials
        if self.count > MAX_SETTINGS:
            raise InputError(
                f"The grid has {self.count:,} settings, and the limit is {MAX_SETTINGS:,}. List fewer values, "
                "or try a sample of them with sweep.search=random sweep.trials=100."
            )
        self._settings: dict[str, Setting] = {}

    @cached_property
    def first(self) -> list[Setting]:
        """The settings that no loss has a say in. A value with which none can be built is the user's mistake."""
        if self.method == "grid":
            settings = [self._setting(*each) for each in self.space.grid(self.models)]
        else:
            settings = self._drawn(self.count if self.method == "random" else min(self.count, _TPE_BATCH))
        sound = {word for each in settings if not each.fault for word in each.overrides}
        for each in settings:
            if each.fault and not (each.overrides and sound.issuperset(each.overrides)):
                where = f" (With {' '.join(each.overrides)}.)" if each.point else ""
                whole_wanted = "whole number" in each.fault and "interval(" in "".join(self.lines)
                raise InputError(
                    each.fault + where + " Write int(interval(...)) for whole numbers." * whole_wanted
                )
        return list({each.key: each for each in reversed(settings)}.values())[::-1]

    def run(self, examine: Examine) -> Job[list[Candidate]]:
        trials = yield from self._race(self.first, examine)
        if self.method == "tpe":
            yield from self._tpe(trials, examine)
        return trials

    def _race(self, settings: Sequence[Setting], examine: Examine) -> Job[list[Candidate]]:
        """Networks first train for a part of their epochs, and only the best go on."""
        trials = running = [Candidate(each) for each in settings]
        factor = self.halving or 1
        networks = sum(bool(each.epochs) for each in settings)
        rungs = sum(factor**rung <= max(networks, 1) for rung in range(_RUNGS)) if self.halving else 1
        for rung in reversed(range(rungs)):
            tried = [each.setting.shortened(factor**rung) for each in running]
            losses = yield from examine(tried)
            for trial, setting, loss in zip(running, tried, losses, strict=True):
                trial.rungs.append((setting, loss))
            racing = [each for each in running if each.setting.epochs]
            for trial in ranked(racing)[-(-len(racing) // factor) :] if rung else ():
                trial.dropped = True
            running = [each for each in running if np.isfinite(each.loss) and not each.dropped]
        return trials

    def _drawn(self, count: int) -> list[Setting]:
        rng, found = np.random.default_rng([self.seed, 4]), {}
        for _ in range(100 * count):
            model = self.models[int(rng.integers(len(self.models)))]
            setting = self._setting(
                model, {each.key: each.draw(rng) for each in self.space.dimensions(model)}
            )
            found[setting.key] = setting
            if len(found) == count:
                break
        return list(found.values())

    def _tpe(self, trials: list[Candidate], examine: Examine) -> Job[None]:
        study = _study(self.seed)
        for trial in trials:
            model = trial.setting.point.get("model", self.models[0])
            places = {
                f"{model} {each.key}": _place(each, trial.setting)
                for each in self.space.dimensions(model)
                if each.key in trial.setting.point
            }
            study.enqueue_trial(places | {"model": self.models.index(model)})
            _tell(study, self._ask(study)[0], trial)
        known = {each.setting.key: each for each in trials}
        for _ in range(self.count):  # a proposal may repeat an earlier one, which costs nothing
            if (wanted := min(_TPE_BATCH, self.count - len(trials))) == 0:
                break
            asked = [self._ask(study) for _ in range(wanted)]
            new = {each.key: each for _, each in asked if each.key not in known}
            trials += yield from self._race(list(new.values()), examine)
            known = {each.setting.key: each for each in trials}
            for proposal, setting in asked:
                _tell(study, proposal, known[setting.key])

    def _ask(self, study: "optuna.Study") -> tuple["optuna.Trial", Setting]:
        proposal = study.ask()
        model = self.models[proposal.suggest_categorical("model", range(len(self.models)))]
        point = {
            each.key: _suggest(proposal, f"{model} {each.key}", each) for each in self.space.dimensions(model)
        }
        return proposal, self._setting(model, point)

    def _setting(self, model: Choice, point: Point) -> Setting:
        if (key := f"{model} {shown(point)}") not in self._settings:
            point = self.space.effective(model, point)
            named = ({"model": model} if len(self.models) > 1 else {}) | point
            self._settings[key] = Setting.of(named, self.space.config(model, point), self.tasks)
        return self._settings[key]


def _study(seed: int) -> "optuna.Study":
    import optuna

    sampler = optuna.samplers.TPESampler(n_startup_trials=_TPE_BATCH // 2, seed=seed, constant_liar=True)
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler)
    finally:
        optuna.logging.set_verbosity(level)


def _tell(study: "optuna.Study", proposal: "optuna.Trial", trial: Candidate) -> None:
    from optuna.trial import TrialState

    if trial.dropped:
        proposal.report(trial.loss, len(trial.rungs))
    study.tell(proposal, *((None, TrialState.PRUNED) if trial.dropped else (trial.loss, None)))


def _suggest(proposal: "optuna.Trial", name: str, each: Dimension) -> Any:
    if span := each.interval:
        if isinstance(span.low, int):
            return proposal.suggest_int(name, span.low, int(span.high), log=span.log)
        return each.rounded(proposal.suggest_float(name, span.low, span.high, log=span.log))
    if each.ordered:
        return each.values[proposal.suggest_int(name, 0, len(each.values) - 1)]
    return each.values[proposal.suggest_categorical(name, range(len(each.values)))]


def _place(each: Dimension, setting: Setting) -> Any:
    """What :func:`_suggest` must be told in order to give the setting's value."""
    value = setting.point[each.key]
    return value if each.interval else list(each.values).index(value)
