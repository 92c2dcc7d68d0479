"""A network's *recipe*: the learning rate, noise and weight decay that its ``auto`` settings become.

Everything here is computed from one member's own training rows. A *pilot*, which is a quick ridge regression on
inner folds, sets the noise and the weight decay. With ``model.tune``, a few recipes are then compared on one inner
fold: see ``packs.py``. The recipe that was used is recorded for the report.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.nn.network import NetworkModel, SchedulerFactory, budget_epochs
from hsinet.numerics.arrays import fold_sizes, targets_by_known_rows
from hsinet.numerics.execution import as_tensor
from hsinet.solvers.model import Pack
from hsinet.solvers.ridge import DEFAULT_PILOT, PILOT_ROWS, Pilot, fit_pilot
from hsinet.training.optimizer import FUSED, UpdateSettings

#: The learning rates that ``model.tune`` tries. The high one suits most small networks, and the low one large ones.
TRIED_RATES = (0.003, 0.03)
#: The name of the diagnostic that records a member's recipe and errors, as JSON in an array of bytes.
RECIPE_RECORD = "recipe"
_DECAY_PER_ERROR = 6.0  # ``weight_decay=auto`` is this times the pilot's RMSE, in SDs of the target
_CLASS_DECAY = 0.3  # ``weight_decay=auto`` for classes
_UNREGULARISED_DECAY = (
    0.01  # the weight decay of the trial recipes that do not use the pilot's noise and decay
)

Diagnostics = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Recipe:
    """The training settings of one fit's networks, with a number in place of each ``auto``."""

    updates: UpdateSettings
    noise: float  # the SD of the noise that is added to the inputs
    pilot: Pilot | None = None  # the result of a quick ridge regression; None if no setting needed it
    is_regularised: bool = True  # False if it does not use the pilot's noise and decay

    @property
    def name(self) -> str:
        """A short label that tells these settings from the others that are tried: ``lr 0.03, unregularised``."""
        return f"lr {self.updates.lr:g}" + ("" if self.is_regularised else ", unregularised")


def resolve_auto_settings(
    model: NetworkModel,
    pack: Pack,
    member: Member,
    scheduler: str | SchedulerFactory | None,
    inputs: Callable[[Tensor], Tensor],
) -> Recipe:
    """Return one fit's training settings, with a number for each learning rate, decay or noise that is ``auto``.

    The decay and the noise come from a pilot: a quick ridge regression on the training rows of the fit (``member``).
    ``inputs`` maps row numbers to the network's inputs (rows, width), and is called only for the pilot.
    """
    samples = pack.samples
    optimizer, lr, decay = _optimizer_settings(model, member)
    if lr == "auto":
        lr = _auto_learning_rate(model, has_scheduler=scheduler is not None)
    updates = UpdateSettings(optimizer, lr, 0.0 if decay == "auto" else decay, scheduler)
    noise = model.augment.noise
    if not (_has_auto_decay(model, member) or noise == "auto" or model.tune):
        return Recipe(updates, float(noise))

    rows = pilot_rows(samples, member)
    pilot = member_pilot(samples, member, rows, inputs(as_tensor(rows, pack.x.device)))
    if _has_auto_decay(model, member):
        count = int((member.train & samples.known).sum())
        updates = replace(updates, auto_decay=auto_decay(pilot, count, bool(model.task.classes)))
    return Recipe(updates, float(pilot.noise if noise == "auto" else noise), pilot)


def _auto_learning_rate(model: NetworkModel, has_scheduler: bool) -> float:
    """Return the learning rate for ``lr=auto``. It is low unless the dense layers' inputs have a fixed norm."""
    if not model.evenly_scaled:
        lr = 0.001
    elif has_scheduler:
        lr = 0.01
    else:
        lr = 0.003
    return min(lr, model.fine_tuning.highest_lr(model.task)) if model.fine_tuning else lr


def recipes_to_try(model: NetworkModel, member: Member, resolved: Recipe) -> list[Recipe]:
    """Return the recipes (combinations of learning rate, noise and weight decay) that ``model.tune`` compares.

    Each learning rate is tried with the noise and decay of ``resolved``, and with no noise and almost no decay. Only
    settings that are ``auto`` vary. Without tuning, or when fine-tuning, the only recipe is ``resolved``.
    """
    if not model.tune or model.fine_tuning:
        return [resolved]
    _, lr, _ = _optimizer_settings(model, member)
    rates = TRIED_RATES if lr == "auto" else (lr,)
    recipes = [resolved]
    has_auto_decay = _has_auto_decay(model, member)
    has_auto_noise = model.augment.noise == "auto"
    if has_auto_decay or has_auto_noise:
        updates = replace(resolved.updates, auto_decay=_UNREGULARISED_DECAY if has_auto_decay else 0.0)
        noise = 0.0 if has_auto_noise else resolved.noise
        recipes.append(replace(resolved, updates=updates, noise=noise, is_regularised=False))
    return [
        replace(recipe, updates=replace(recipe.updates, lr=rate)) for rate, recipe in product(rates, recipes)
    ]


def _optimizer_settings(model: NetworkModel, member: Member) -> list[Any]:
    """Return one fit's ``optimizer``, ``lr`` and ``weight_decay`` as the user set them, which may be ``auto``."""
    return [model.member_setting(member, name) for name in ("optimizer", "lr", "weight_decay")]


def _has_auto_decay(model: NetworkModel, member: Member) -> bool:
    """Return whether hsinet chooses a fit's weight decay: it is ``auto``, and the optimiser is Adam(W) or RMSprop."""
    optimizer, _, decay = _optimizer_settings(model, member)
    return decay == "auto" and optimizer in FUSED  # other optimisers may define weight decay differently


def auto_decay(pilot: Pilot, rows: int, classes: bool) -> float:
    """Return the weight decay for ``auto``: fixed for classes, and otherwise proportional to ``pilot.error``.

    That is the held-out error of a quick ridge regression. The decay is lower for tables of more than ``PILOT_ROWS``
    training ``rows``.
    """
    return (_CLASS_DECAY if classes else _DECAY_PER_ERROR * pilot.error) / table_size_factor(rows) ** 2


def table_size_factor(rows: int) -> float:
    """Return √(rows / ``PILOT_ROWS``), and at least 1. A large table gets more steps and less noise by this factor."""
    return max(1.0, math.sqrt(rows / PILOT_ROWS))


def epoch_steps(steps: int, rows: int) -> int:
    """Return the number of steps in each epoch, for a total of ``steps`` that is increased for a large table."""
    return round(steps * table_size_factor(rows) / budget_epochs(steps))


def pilot_rows(samples: Samples, member: Member) -> np.ndarray:
    """Return the rows for a fit's pilot (a quick ridge regression): at most ``PILOT_ROWS`` random training rows."""
    rows = np.flatnonzero(member.train & samples.known)
    return np.sort(np.random.default_rng([member.seed, PILOT_ROWS]).permutation(rows)[:PILOT_ROWS])


def folds_to_choose_on(samples: Samples, member: Member) -> np.ndarray:
    """Return each row's inner fold for one fit. If it trains on only one group, the folds split that group."""
    folds = samples.inner_folds(member)
    if folds.max() > 0:
        return folds
    return replace(samples, groups=np.arange(len(samples.x))).inner_folds(member)


def member_pilot(samples: Samples, member: Member, rows: np.ndarray, inputs: Tensor) -> Pilot:
    """Run the pilot: a quick ridge regression whose penalty and error set a network's input noise and weight decay.

    ``rows`` are some training rows of one fit (``member``), and ``inputs`` (rows, width) are their network inputs.
    Targets that are missing in different rows get separate pilots, and the result is their geometric mean.
    """
    folds = folds_to_choose_on(samples, member)[rows]
    order = folds.argsort(kind="stable")
    x = inputs[as_tensor(order, inputs.device)]
    y = as_tensor(samples.y[rows[order]], inputs.device)
    by_target = []
    for known, targets in targets_by_known_rows(y):
        sizes = fold_sizes(folds[order][known.cpu().numpy()])
        pilot = fit_pilot(x[known], y[known][:, targets], sizes, bool(samples.task.classes))
        by_target += [pilot] * len(targets)
    noise, error = np.exp(np.log(by_target or [DEFAULT_PILOT]).mean(0)).tolist()
    training_rows = int((member.train & samples.known).sum())
    return Pilot(noise / table_size_factor(training_rows), error)


def relative_error(observed: np.ndarray, predicted: np.ndarray, classes: bool) -> float:
    """Return the RMSE of predictions (rows, outputs) in SDs of the target, or NaN if no target varies.

    Several numeric targets give the geometric mean of their errors. The errors of classes are pooled.
    """
    if not len(observed):
        return math.nan
    values = np.ma.masked_invalid(observed)
    squares = ((values - predicted) ** 2).mean(0).filled(np.nan)
    variances = values.var(0).filled(0)
    varies = variances > 0
    if not varies.any():
        return math.nan
    relative_squares = squares.sum() / variances.sum() if classes else squares[varies] / variances[varies]
    return float(np.exp(np.log(np.maximum(relative_squares, 1e-12)).mean() / 2))


def is_underfitted(training_error: float, pilot_error: float) -> bool:
    """Return whether a network's training error is clearly higher than ridge regression's held-out error.

    Both errors are in SDs of the target. "Clearly" means by 50% or by 0.15 SD, whichever is less.

    >>> is_underfitted(0.4, 0.2), is_underfitted(0.25, 0.2), is_underfitted(1.0, 0.7), is_underfitted(1.0, 0.95)
    (True, False, True, False)
    """
    return training_error > pilot_error + min(0.5 * pilot_error, 0.15)


def as_diagnostic(record: Mapping[str, Any]) -> np.ndarray:
    """Encode one fit's settings and errors as JSON in an array of bytes, since a sweep saves only arrays for a fit.

    A list in ``record`` has one value for each numeric target.
    """
    return np.frombuffer(json.dumps(record).encode(), np.uint8).copy()


def _read_records(diagnostics: Sequence[Diagnostics], column: int) -> list[dict[str, Any]]:
    """Decode the settings and errors that each fit stored as JSON in its diagnostics.

    A list there has one value for each target. Only the value for the target number ``column`` is kept.
    """
    records = [json.loads(fit[RECIPE_RECORD].tobytes()) for fit in diagnostics if RECIPE_RECORD in fit]
    return [
        {name: value[column] if isinstance(value, list) else value for name, value in record.items()}
        for record in records
    ]


def recipe_table(targets: Sequence[str], diagnostics: Sequence[Diagnostics]) -> pd.DataFrame:
    """Return the settings and errors of a network's fits, with a row for each target and fit.

    The table is empty for a model that is not a network.
    """
    return pd.DataFrame(
        {"target": target, **record}
        for column, target in enumerate(targets)
        for record in _read_records(diagnostics, column)
    )


def fit_summary(diagnostics: Sequence[Diagnostics], column: int) -> dict[str, Any]:
    """Summarise a network's folds for the leaderboard, for the task's target number ``column``.

    Returns:
        An empty dict for a model that is not a network. Otherwise ``underfitted``, which is True if most folds are;
        ``made_of``, the mean weights of the network and its ridge regression; ``rmse_alone``, the held-out RMSE
        without that regression (NaN if there is none); and ``recipe``, labels of the training settings used.
    """
    folds = pd.DataFrame(record for record in _read_records(diagnostics, column) if record["fold"] != "refit")
    if folds.empty:
        return {}
    made_of = "network"
    rmse_alone = math.nan
    share = folds["ridge_share"].mean()
    if share > 0:
        made_of = f"network {1 - share:.0%}, ridge {share:.0%}"
        scored = folds[folds["held_out_rows"] > 0]
        rmse_alone = math.sqrt(np.average(scored["rmse_alone"] ** 2, weights=scored["held_out_rows"]))
    counts = Counter(folds["recipe"]).most_common()
    recipes = [name if len(counts) == 1 else f"{name} ({count} of {len(folds)})" for name, count in counts]
    return {
        "underfitted": bool(folds["underfitted"].mean() > 0.5),
        "made_of": made_of,
        "rmse_alone": rmse_alone,
        "recipe": "; ".join(recipes),
    }
