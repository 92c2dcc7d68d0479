"""The parts of a network's training that are suited to each member's own rows: its steps, noise and decay."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.nn.rank_head import same_gaps
from hsinet.numerics.execution import as_tensor
from hsinet.solvers.ridge import ROWS, UNKNOWN, Pilot, pilot

BUDGET_EPOCHS = 50  # a budget of steps is cut into so many epochs
PATIENCE = 30  # of a network that trains by passes over its rows
CLASS_MIXUP = 0.5
_DECAY_PER_ERROR, _CLASS_DECAY = 6.0, 0.3


def growth(rows: int) -> float:
    """The factor by which a large table lengthens a budget of steps, and weakens the decay."""
    return max(1.0, math.sqrt(rows / ROWS))


def budget_epochs(steps: int) -> int:
    return min(steps, BUDGET_EPOCHS)


def epoch_steps(steps: int, rows: int) -> int:
    """The steps in each epoch of a budget."""
    return round(steps * growth(rows) / budget_epochs(steps))


def variant_count(rows: int) -> int:
    """How many augmented copies of a table a network draws its rows from."""
    return min(16, math.ceil(2**15 / rows))


def suited_lr(evenly_scaled: bool, scheduled: bool) -> float:
    return (0.01 if scheduled else 0.003) if evenly_scaled else 0.001


def suited_decay(found: Pilot, rows: int, classes: bool) -> float:
    """The less that spectra tell of a trait, the more decay."""
    return (_CLASS_DECAY if classes else _DECAY_PER_ERROR * found.error) / growth(rows) ** 2


def pilot_rows(samples: Samples, member: Member) -> np.ndarray:
    """The training rows that a member's pilot sees."""
    rows = np.flatnonzero(member.train & samples.known)
    return np.sort(np.random.default_rng([member.seed, ROWS]).permutation(rows)[:ROWS])


def member_pilot(samples: Samples, member: Member, rows: np.ndarray, inputs: Tensor) -> Pilot:
    """The pilot of a member whose :func:`pilot_rows` have these inputs (rows, width)."""
    if np.ptp(samples.groups[rows]) == 0:  # with one group to learn from, only its rows can be held out
        samples = replace(samples, groups=np.arange(len(samples.x)))
    folds = samples.inner_folds(member)[rows]
    order = folds.argsort(kind="stable")
    x, y = inputs[as_tensor(order, inputs.device)], as_tensor(samples.y[rows[order]], inputs.device)
    found = []
    for known, targets in same_gaps(y):
        sizes = np.unique(folds[order][known.cpu().numpy()], return_counts=True)[1].tolist()
        found += [pilot(x[known], y[known][:, targets], sizes, bool(samples.task.classes))] * len(targets)
    noise, error = np.exp(np.log(found or [UNKNOWN]).mean(0)).tolist()
    return Pilot(noise / growth(int((member.train & samples.known).sum())), error)
