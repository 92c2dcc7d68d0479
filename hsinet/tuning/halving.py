"""Successive halving: networks first train for a part of their epochs, and only the best go on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from hsinet.tuning.scheduler import Job, Setting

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
