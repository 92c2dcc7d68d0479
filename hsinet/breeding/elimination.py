"""A sparse Cholesky factorisation for a batch of matrices with one pattern, in a few large steps.

Equations that do not touch one another, such as those of plots or of trees without offspring, are absorbed together
in a *stage*. Stages go on while they are cheap, and what is left is a dense *core*. For a pedigree the first stage is
the reduced animal model of Quaas and Pollak (1980). The inverse on the pattern follows Takahashi et al. (1973).

A matrix is held as (slots, batch): its diagonal first, then one slot for each pair of equations that touch.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from hsinet.errors import InputError

MOST_CORE = 10_000
_MOST_PAIRS = 20_000_000
_SMALL_CORE = 60
_FLOATS_AT_ONCE = 2**22


def _sum_by(index: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """The sums (size, ...) of the rows of ``values`` that share an ``index``."""
    flat = values.reshape(len(index), int(np.prod(values.shape[1:])))
    if flat.shape[1] == 1:
        return np.bincount(index, flat[:, 0], size).reshape(size, *values.shape[1:])
    scatter = sparse.csc_array((np.ones(len(index)), index, np.arange(len(index) + 1)), (size, len(index)))
    return np.asarray(scatter @ flat).reshape(size, *values.shape[1:])


@dataclass(frozen=True)
class Stage:
    """Equations that are absorbed together. A *link* joins one of them to an equation that stays."""

    pivots: np.ndarray
    pivot: np.ndarray  # (links,) into pivots, ascending
    neighbour: np.ndarray  # (links,)
    slot: np.ndarray  # (links,)
    left: np.ndarray  # (pairs,) two links of one pivot
    right: np.ndarray
    target: np.ndarray  # (pairs,) the slot of their two neighbours


class Absorption:
    """The order of absorption for a symmetric ``pattern``. Equations under the mask ``dense`` stay in the core."""

    def __init__(self, pattern: sparse.sparray, dense: np.ndarray) -> None:
        self.size = size = len(dense)
        upper = sparse.triu(pattern, 1, "coo")
        keys = self._keys = np.sort(upper.row.astype(np.int64) * size + upper.col)
        slots, self.slots = size + np.arange(len(keys)), size + len(keys)
        self.stages: list[Stage] = []
        self.pairs = 0
        remaining = np.ones(size, bool)
        while (chosen := self._pivots(*np.divmod(keys, size), remaining, dense)).any():
            keys, slots = self._absorb(chosen, keys, slots)
            remaining &= ~chosen
        self.core = np.flatnonzero(remaining)
        if len(self.core) > MOST_CORE:
            raise InputError(
                f"This design ties {len(self.core):,} effects together (blocks, parents, genotyped lines and other "
                f"levels), and the limit is {MOST_CORE:,}. Analyse fewer sites or generations at once."
            )
        row, column = np.searchsorted(self.core, np.divmod(keys, size))
        diagonal = np.arange(len(self.core))
        self.core_slots, self.core_cells = (
            np.r_[self.core, slots],
            (np.r_[diagonal, row], np.r_[diagonal, column]),
        )

    def entries(self, matrix: sparse.sparray, offset: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The slots and values of a symmetric matrix within the pattern, whose first equation is ``offset``."""
        upper = sparse.triu(matrix, format="coo")
        row, column = upper.row.astype(np.int64) + offset, upper.col + offset
        found = self.size + np.searchsorted(self._keys, row * self.size + column)
        return np.where(row == column, row, found), upper.data

    def _pivots(
        self, row: np.ndarray, column: np.ndarray, remaining: np.ndarray, dense: np.ndarray
    ) -> np.ndarray:
        """Equations with fewer links than all their neighbours, if absorbing them is cheaper than keeping them."""
        count, degree = remaining.sum(), np.bincount(np.r_[row, column], minlength=self.size)
        chosen = remaining & ~dense & (degree <= max(4, min(count, MOST_CORE) / 16))
        rivals = chosen[row] & chosen[column]
        row, column = row[rivals], column[rivals]
        order = degree + np.arange(self.size) * 0.618034 % 1  # ties fall evenly along a chain
        chosen[np.where(order[row] > order[column], row, column)] = False
        candidates = np.flatnonzero(chosen)[np.argsort(degree[chosen], kind="stable")]
        pairs = np.cumsum(degree[candidates] * (degree[candidates] - 1) // 2)
        chosen[candidates[self.pairs + pairs > _MOST_PAIRS]] = False
        return np.asarray(chosen & (count > _SMALL_CORE and chosen.sum() >= 0.03 * count))

    def _absorb(
        self, chosen: np.ndarray, keys: np.ndarray, slots: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add a stage, and give the keys and slots of what then touches."""
        row, column = np.divmod(keys, self.size)
        linked = chosen[row] | chosen[column]
        pivot, neighbour = np.where(chosen[row], (row, column), (column, row))[:, linked]
        order = np.argsort(pivot * self.size + neighbour, kind="stable")
        pivot, neighbour, slot = (np.cumsum(chosen) - 1)[pivot[order]], neighbour[order], slots[linked][order]
        later = np.cumsum(np.bincount(pivot))[pivot] - np.arange(len(pivot)) - 1  # links of the same pivot
        left = np.repeat(np.arange(len(pivot)), later)
        right = left + 1 + np.arange(len(left)) - (np.cumsum(later) - later)[left]

        filled = neighbour[left] * self.size + neighbour[right]
        keys, place = np.unique(np.r_[keys[~linked], filled], return_inverse=True)
        kept, numbers = slots[~linked], np.full(len(keys), -1)
        numbers[place[: len(kept)]] = kept
        new = np.flatnonzero(numbers < 0)
        numbers[new] = self.slots + np.arange(len(new))
        self.slots, self.pairs = self.slots + len(new), self.pairs + len(left)
        target = numbers[place[len(kept) :]]
        self.stages.append(Stage(np.flatnonzero(chosen), pivot, neighbour, slot, left, right, target))
        return keys, numbers


class Factor:
    """The factorisation of positive definite ``matrices`` (slots, batch), which are overwritten.

    ``dense`` adds to the core's last equations: a matrix, and its multiple (batch,) for each trial.
    """

    def __init__(
        self, plan: Absorption, matrices: np.ndarray, dense: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        self.plan, self.log_det = plan, np.zeros(matrices.shape[1])
        self.steps: list[tuple[Stage, np.ndarray, np.ndarray]] = []  # with pivots' values, links' multipliers
        for stage in plan.stages:
            diagonal, links = matrices[stage.pivots], matrices[stage.slot]
            multiplier = links / diagonal[stage.pivot]
            matrices[: plan.size] -= _sum_by(stage.neighbour, links * multiplier, plan.size)
            matrices -= _sum_by(stage.target, links[stage.left] * multiplier[stage.right], plan.slots)
            self.log_det += np.log(diagonal).sum(0)
            self.steps.append((stage, diagonal, multiplier))
        self.core_inverse = np.zeros((matrices.shape[1], len(plan.core), len(plan.core)))
        self.core_inverse[:, *plan.core_cells] = matrices[plan.core_slots].T
        for trial, core in enumerate(self.core_inverse):
            if dense is not None:
                core[-len(dense[0]) :, -len(dense[0]) :] += dense[0] * dense[1][trial]
            self.log_det[trial] += invert(core)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Solutions for the right-hand sides (equations, batch, count)."""
        result, core = right.copy(), self.plan.core
        for stage, _, multiplier in self.steps:
            passed = multiplier[..., None] * result[stage.pivots][stage.pivot]
            result -= _sum_by(stage.neighbour, passed, len(result))
        result[core] = (self.core_inverse @ result[core].swapaxes(0, 1)).swapaxes(0, 1)
        for stage, diagonal, multiplier in reversed(self.steps):
            passed = _sum_by(stage.pivot, multiplier[..., None] * result[stage.neighbour], len(diagonal))
            result[stage.pivots] = result[stage.pivots] / diagonal[..., None] - passed
        return result

    def inverse(self) -> np.ndarray:
        """The inverses' values on the pattern (slots, batch)."""
        inverse = np.zeros((self.plan.slots, len(self.log_det)))
        inverse[self.plan.core_slots] = self.core_inverse[:, *self.plan.core_cells].T
        for stage, diagonal, multiplier in reversed(self.steps):
            between, links = inverse[stage.target], multiplier * inverse[stage.neighbour]
            links += _sum_by(stage.left, between * multiplier[stage.right], len(links))
            links += _sum_by(stage.right, between * multiplier[stage.left], len(links))
            inverse[stage.slot] = -links
            inverse[stage.pivots] = 1 / diagonal + _sum_by(stage.pivot, multiplier * links, len(diagonal))
        return inverse

    def variances(self, trial: int, contrasts: sparse.csr_array) -> np.ndarray:
        """``kC⁻¹kᵀ`` for each row k of ``contrasts`` (count, equations), with one trial's matrix C."""
        total = np.zeros(contrasts.shape[0])
        for stage, diagonal, multiplier in self.steps:
            absorbed = contrasts[:, stage.pivots]
            total += absorbed.power(2) @ (1 / diagonal[:, trial])
            links = multiplier[:, trial], (stage.pivot, stage.neighbour)
            contrasts = contrasts - absorbed @ sparse.csr_array(links, (len(diagonal), self.plan.size))
        contrasts = contrasts[:, self.plan.core]
        at_once = max(1, _FLOATS_AT_ONCE // max(1, len(self.plan.core)))
        for start in range(0, len(total), at_once):
            rows = contrasts[start : start + at_once]
            total[start : start + at_once] += rows.multiply(rows @ self.core_inverse[trial]).sum(1)
        return total


def invert(matrix: np.ndarray) -> float:
    """Replace a positive definite matrix, given by its upper triangle, with its inverse. Gives log|matrix|."""
    if not matrix.size:
        return 0.0
    root, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        raise InputError(
            "The design's terms cannot be told apart, or explain the values exactly. Leave a term out."
        )
    log_det = 2 * float(np.log(root.diagonal()).sum())
    lower = lapack.dpotri(root, lower=True, overwrite_c=True)[0]
    matrix[:] = lower + lower.T
    np.einsum("ii->i", matrix)[:] /= 2
    return log_det
