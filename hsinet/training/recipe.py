"""A network's recipe: what its ``auto`` settings become, which recipes it tries, and the record of what it got.

Everything here is found from one member's own training rows. A *pilot*, a quick ridge regression on inner folds, sets
the noise and the weight decay. Under ``model.tune`` a few recipes then compete on one inner fold: see ``packs.py``.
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
from hsinet.nn.rank_head import same_gaps
from hsinet.numerics.execution import as_tensor
from hsinet.solvers.model import Pack
from hsinet.solvers.ridge import ROWS, UNKNOWN, Pilot, pilot
from hsinet.training.optimizer import FUSED, UpdateSettings

#: The high rate suits most small networks. The low one protects large ones.
TRIED_RATES = (0.003, 0.03)
#: A member's record is one of its diagnostics, under this name, as JSON in an array of bytes.
RECORD = "recipe"
_DECAY_PER_ERROR = 6.0
_CLASS_DECAY = 0.3
_SLIGHT_DECAY = 0.01  # of the recipes that go without the pilot's noise and decay

Diagnostics = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Recipe:
    """One member's training settings, with a number for each ``auto``."""

    updates: UpdateSettings
    noise: float  # the SD of that on the inputs
    pilot: Pilot | None = None  # None if no setting needed one
    is_regularised: bool = True  # False if it goes without the pilot's noise and decay

    @property
    def name(self) -> str:
        """What tells it from the other recipes that are tried."""
        return f"lr {self.updates.lr:g}" + ("" if self.is_regularised else ", unregularised")


def resolve_auto_settings(
    model: NetworkModel,
    pack: Pack,
    member: Member,
    scheduler: str | SchedulerFactory | None,
    inputs: Callable[[Tensor], Tensor],
) -> Recipe:
    """The recipe of a member that tries no others.

    ``inputs`` gives the network's inputs (rows, width) for the numbers of some rows.
    """
    samples = pack.samples
    optimizer, lr, decay = _given(model, member)
    if lr == "auto":
        lr = (0.003 if scheduler is None else 0.01) if model.evenly_scaled else 0.001
        lr = min(lr, model.fine_tuning.highest_lr(model.task)) if model.fine_tuning else lr
    updates = UpdateSettings(optimizer, lr, 0.0 if decay == "auto" else decay, scheduler)
    noise = model.augment.noise
    if not (_has_auto_decay(model, member) or noise == "auto" or model.tune):
        return Recipe(updates, float(noise))

    rows = pilot_rows(samples, member)
    found = member_pilot(samples, member, rows, inputs(as_tensor(rows, pack.x.device)))
    if _has_auto_decay(model, member):
        count = int((member.train & samples.known).sum())
        updates = replace(updates, auto_decay=auto_decay(found, count, bool(model.task.classes)))
    return Recipe(updates, float(found.noise if noise == "auto" else noise), found)


def recipes_to_try(model: NetworkModel, member: Member, resolved: Recipe) -> list[Recipe]:
    """Each rate, with and without the pilot's noise and decay. Only the settings that are ``auto`` vary."""
    if not model.tune or model.fine_tuning:
        return [resolved]
    _, lr, _ = _given(model, member)
    rates = TRIED_RATES if lr == "auto" else (lr,)
    recipes = [resolved]
    has_auto_decay = _has_auto_decay(model, member)
    has_auto_noise = model.augment.noise == "auto"
    if has_auto_decay or has_auto_noise:
        updates = replace(resolved.updates, auto_decay=_SLIGHT_DECAY if has_auto_decay else 0.0)
        noise = 0.0 if has_auto_noise else resolved.noise
        recipes.append(replace(resolved, updates=updates, noise=noise, is_regularised=False))
    return [
        replace(recipe, updates=replace(recipe.updates, lr=rate)) for rate, recipe in product(rates, recipes)
    ]


def _given(model: NetworkModel, member: Member) -> list[Any]:
    """A member's optimiser, rate and decay, as the user set them."""
    return [member.settings.get(name, getattr(model, name)) for name in ("optimizer", "lr", "weight_decay")]


def _has_auto_decay(model: NetworkModel, member: Member) -> bool:
    optimizer, _, decay = _given(model, member)
    return decay == "auto" and optimizer in FUSED  # other optimisers may mean another thing by decay


def auto_decay(found: Pilot, rows: int, classes: bool) -> float:
    """The less that spectra tell of a trait, the more decay."""
    return (_CLASS_DECAY if classes else _DECAY_PER_ERROR * found.error) / growth(rows) ** 2


def growth(rows: int) -> float:
    """The factor by which a large table lengthens a budget of steps, and weakens the decay."""
    return max(1.0, math.sqrt(rows / ROWS))


def epoch_steps(steps: int, rows: int) -> int:
    """The steps in each epoch of a budget."""
    return round(steps * growth(rows) / budget_epochs(steps))


def pilot_rows(samples: Samples, member: Member) -> np.ndarray:
    """The training rows that a member's pilot sees."""
    rows = np.flatnonzero(member.train & samples.known)
    return np.sort(np.random.default_rng([member.seed, ROWS]).permutation(rows)[:ROWS])


def folds_to_choose_on(samples: Samples, member: Member) -> np.ndarray:
    """A member's inner folds (rows,). With one group to learn from, only its rows can be held out."""
    folds = samples.inner_folds(member)
    if folds.max() > 0:
        return folds
    return replace(samples, groups=np.arange(len(samples.x))).inner_folds(member)


def member_pilot(samples: Samples, member: Member, rows: np.ndarray, inputs: Tensor) -> Pilot:
    """The pilot of a member whose :func:`pilot_rows` have these inputs (rows, width)."""
    folds = folds_to_choose_on(samples, member)[rows]
    order = folds.argsort(kind="stable")
    x, y = inputs[as_tensor(order, inputs.device)], as_tensor(samples.y[rows[order]], inputs.device)
    found = []
    for known, targets in same_gaps(y):
        sizes = np.unique(folds[order][known.cpu().numpy()], return_counts=True)[1].tolist()
        found += [pilot(x[known], y[known][:, targets], sizes, bool(samples.task.classes))] * len(targets)
    noise, error = np.exp(np.log(found or [UNKNOWN]).mean(0)).tolist()
    return Pilot(noise / growth(int((member.train & samples.known).sum())), error)


def relative_error(observed: np.ndarray, predicted: np.ndarray, classes: bool) -> float:
    """The RMSE of (rows, outputs) in SDs of the target, measured as a pilot's is. NaN if no target varies."""
    if not len(observed):
        return math.nan
    values = np.ma.masked_invalid(observed)
    squares = ((values - predicted) ** 2).mean(0).filled(np.nan)
    variances = values.var(0).filled(0)
    varies = variances > 0
    if not varies.any():
        return math.nan
    shares = squares.sum() / variances.sum() if classes else squares[varies] / variances[varies]
    return float(np.exp(np.log(np.maximum(shares, 1e-12)).mean() / 2))


def is_underfitted(training_error: float, pilot_error: float) -> bool:
    """Whether a network fits its own training rows clearly worse than ridge regression fits held-out ones.

    Both errors are in SDs of the target. "Clearly" is by half, or by 0.15 SD where spectra tell little.

    >>> is_underfitted(0.4, 0.2), is_underfitted(0.25, 0.2), is_underfitted(1.0, 0.7), is_underfitted(1.0, 0.95)
    (True, False, True, False)
    """
    return training_error > pilot_error + min(0.5 * pilot_error, 0.15)


def as_diagnostic(record: Mapping[str, Any]) -> np.ndarray:
    """A member's record in the form that a journal can hold. A list in it has a value for each numeric target."""
    return np.frombuffer(json.dumps(record).encode(), np.uint8).copy()


def _records(diagnostics: Sequence[Diagnostics], column: int) -> list[dict[str, Any]]:
    """The members' records, for the target at this place in their task."""
    records = [json.loads(fit[RECORD].tobytes()) for fit in diagnostics if RECORD in fit]
    return [
        {name: value[column] if isinstance(value, list) else value for name, value in record.items()}
        for record in records
    ]


def recipe_table(targets: Sequence[str], diagnostics: Sequence[Diagnostics]) -> pd.DataFrame:
    """A row for each target and member, with every ``auto`` setting as it was resolved. Empty unless of a network."""
    return pd.DataFrame(
        {"target": target, **record}
        for column, target in enumerate(targets)
        for record in _records(diagnostics, column)
    )


def fit_summary(diagnostics: Sequence[Diagnostics], column: int) -> dict[str, Any]:
    """What a leaderboard says of a network's folds, for the target at this place in their task.

    Returns:
        Nothing for a model that is no network. Otherwise ``underfitted``, if it is so in most folds; ``made_of``, the
        mean shares of the network and of its ridge regression; ``rmse_alone``, the network's held-out RMSE without
        that regression, or NaN if there is none; and ``recipe``, which recipes the folds got.
    """
    folds = pd.DataFrame(record for record in _records(diagnostics, column) if record["fold"] != "refit")
    if folds.empty:
        return {}
    made_of = "network"
    rmse_alone = math.nan
    if (share := folds["ridge_share"].mean()) > 0:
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
