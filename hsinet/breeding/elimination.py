"""A sparse Cholesky factorisation for a batch of matrices with one pattern, in a few large steps.

Equations that do not touch one another, such as those of plots or of trees without offspring, are absorbed together
in a *stage*. Stages go on while they are cheap, and what is left is a dense *core*. For a pedigree the first stage is
the reduced animal model of Quaas and Pollak (1980). The inverse on the pattern follows Takahashi et al. (1973).

An *equation* stands for one effect on all the traits that are fitted together. So a matrix is held as
(slots, batch, traits, traits): its diagonal blocks first, then the upper block of each pair of equations that touch.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from hsinet.errors import InputError

MOST_CORE = 10_000
SINGULAR = "The design's terms cannot be told apart, or explain the values exactly. Leave a term out."
_MOST_PAIRS = 20_000_000
_SMALL_CORE = 60
_TILE = 128
_FLOATS_AT_ONCE = 2**22


class TooLarge(InputError):
    """A model that is past the limits of the equations."""


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """``left @ right`` for stacks of small matrices. For one trait, plain multiplication is much faster."""
    return left * right if left.shape[-1] == 1 else left @ right


def inverse_and_log_det(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a stack of small positive definite matrices (..., traits, traits)."""
    if matrices.shape[-1] == 1:
        return 1 / matrices, np.log(matrices[..., 0, 0])
    inverse = np.linalg.inv(matrices)
    return (inverse + inverse.mT) / 2, np.linalg.slogdet(matrices)[1]


def block_matrix(
    blocks: np.ndarray, row: np.ndarray, column: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """A sparse matrix of ``blocks`` (count, traits, traits). Rows, which ascend, columns and shape count blocks."""
    traits = blocks.shape[-1]
    starts = np.r_[0, np.cumsum(np.bincount(row, minlength=shape[0]))]
    matrix = sparse.bsr_array((blocks, column, starts), (shape[0] * traits, shape[1] * traits))
    return matrix.tocsr()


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

    def turned(self, blocks: np.ndarray) -> np.ndarray:
        """The links' blocks with the pivot's traits in the rows, from those of their slots, or back again."""
        if blocks.shape[-1] == 1:
            return blocks
        is_lower = self.pivots[self.pivot] > self.neighbour
        return np.where(is_lower[:, None, None, None], blocks.mT, blocks)


class Absorption:
    """The order of absorption for a symmetric ``pattern``. Equations under the mask ``dense`` stay in the core."""

    def __init__(self, pattern: sparse.sparray, dense: np.ndarray, traits: int) -> None:
        self.size = size = len(dense)
        self._most_pairs = min(_MOST_PAIRS, 2 * _MOST_PAIRS // traits**2)
        upper = sparse.triu(pattern, 1, "coo")
        keys = self._keys = np.sort(upper.row.astype(np.int64) * size + upper.col)
        slots = size + np.arange(len(keys))
        self.slots = size + len(keys)
        self.stages: list[Stage] = []
        self.pairs = 0
        remaining = np.ones(size, bool)
        while (chosen := self._pivots(*np.divmod(keys, size), remaining, dense)).any():
            keys, slots = self._absorb(chosen, keys, slots)
            remaining &= ~chosen
        self.core = np.flatnonzero(remaining)
        if len(self.core) * traits > MOST_CORE:
            each = f" for each of {traits} traits" if traits > 1 else ""
            cure = "Set traits=separate, or analyse" if traits > 1 else "Analyse"
            raise TooLarge(
                f"This design ties {len(self.core):,} effects together{each} (blocks, parents, genotyped lines and "
                f"other levels), and the limit is {MOST_CORE:,}. {cure} fewer sites or generations at once."
            )
        row, column = np.searchsorted(self.core, np.divmod(keys, size))
        diagonal = np.arange(len(self.core))
        self.core_slots = np.r_[self.core, slots]
        self.core_cells = (np.r_[diagonal, row], np.r_[diagonal, column])

    def slots_of(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The slots of cells in the pattern's upper triangle."""
        found = self.size + np.searchsorted(self._keys, row.astype(np.int64) * self.size + column)
        return np.where(row == column, row, found)

    def _pivots(
        self, row: np.ndarray, column: np.ndarray, remaining: np.ndarray, dense: np.ndarray
    ) -> np.ndarray:
        """Equations with fewer links than all their neighbours, if absorbing them is cheaper than keeping them."""
        count = remaining.sum()
        degree = np.bincount(np.r_[row, column], minlength=self.size)
        chosen = remaining & ~dense & (degree <= max(4, min(count, MOST_CORE) / 16))
        rivals = chosen[row] & chosen[column]
        row = row[rivals]
        column = column[rivals]
        order = degree + np.arange(self.size) * 0.618034 % 1  # ties fall evenly along a chain
        chosen[np.where(order[row] > order[column], row, column)] = False
        candidates = np.flatnonzero(chosen)[np.argsort(degree[chosen], kind="stable")]
        pairs = np.cumsum(degree[candidates] * (degree[candidates] - 1) // 2)
        chosen[candidates[self.pairs + pairs > self._most_pairs]] = False
        return np.asarray(chosen & (count > _SMALL_CORE and chosen.sum() >= 0.03 * count))

    def _absorb(
        self, chosen: np.ndarray, keys: np.ndarray, slots: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add a stage, and give the keys and slots of what then touches."""
        row, column = np.divmod(keys, self.size)
        linked = chosen[row] | chosen[column]
        pivot, neighbour = np.where(chosen[row], (row, column), (column, row))[:, linked]
        order = np.argsort(pivot * self.size + neighbour, kind="stable")
        pivot = (np.cumsum(chosen) - 1)[pivot[order]]
        neighbour = neighbour[order]
        slot = slots[linked][order]
        later = np.cumsum(np.bincount(pivot))[pivot] - np.arange(len(pivot)) - 1  # links of the same pivot
        left = np.repeat(np.arange(len(pivot)), later)
        right = left + 1 + np.arange(len(left)) - (np.cumsum(later) - later)[left]

        filled = neighbour[left] * self.size + neighbour[right]
        keys, place = np.unique(np.r_[keys[~linked], filled], return_inverse=True)
        kept = slots[~linked]
        numbers = np.full(len(keys), -1)
        numbers[place[: len(kept)]] = kept
        new = np.flatnonzero(numbers < 0)
        numbers[new] = self.slots + np.arange(len(new))
        self.slots = self.slots + len(new)
        self.pairs = self.pairs + len(left)
        target = numbers[place[len(kept) :]]
        self.stages.append(Stage(np.flatnonzero(chosen), pivot, neighbour, slot, left, right, target))
        return keys, numbers


class Factor:
    """The factorisation of positive definite ``matrices`` (slots, batch, traits, traits), which are overwritten.

    ``dense`` adds a Kronecker product to the core's last equations: of a matrix, and of (batch, traits, traits).
    A matrix that rounding has made singular gets an infinite ``log_det``, so that a search steps back from it.
    """

    def __init__(
        self, plan: Absorption, matrices: np.ndarray, dense: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        _, batch, traits, _ = matrices.shape
        self.plan = plan
        self.traits = traits
        self.log_det = np.zeros(batch)
        # Each stage, with the inverses of its pivots' blocks and the multipliers of its links.
        self.steps: list[tuple[Stage, np.ndarray, np.ndarray]] = []
        for stage in plan.stages:
            reciprocal, log_det = inverse_and_log_det(matrices[stage.pivots])
            links = stage.turned(matrices[stage.slot])
            multiplier = product(reciprocal[stage.pivot], links)
            matrices[: plan.size] -= _sum_by(stage.neighbour, product(links.mT, multiplier), plan.size)
            filled = product(links[stage.left].mT, multiplier[stage.right])
            matrices -= _sum_by(stage.target, filled, plan.slots)
            self.log_det += log_det.sum(0)
            self.steps.append((stage, reciprocal, multiplier))

        size = len(plan.core)
        self.core_blocks = np.zeros((batch, size, traits, size, traits))
        self.core_inverse = self.core_blocks.reshape(batch, size * traits, size * traits)
        row, column = plan.core_cells
        self.core_blocks[:, row, :, column] = matrices[plan.core_slots]
        for trial, core in enumerate(self.core_blocks):
            if dense is not None:
                start = size - len(dense[0])
                for (first, second), multiple in np.ndenumerate(dense[1][trial]):
                    core[start:, first, start:, second] += dense[0] * multiple
            try:
                self.log_det[trial] += invert(self.core_inverse[trial])
            except InputError:
                self.log_det[trial] = np.inf
                core[:] = 0

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Solutions for the right-hand sides (equations, batch, traits, count)."""
        result = right.copy()
        for stage, _, multiplier in self.steps:
            passed = product(multiplier.mT, result[stage.pivots][stage.pivot])
            result -= _sum_by(stage.neighbour, passed, len(result))
        core = result[self.plan.core].swapaxes(0, 1)
        solved = self.core_inverse @ core.reshape(len(core), -1, right.shape[-1])
        result[self.plan.core] = solved.reshape(core.shape).swapaxes(0, 1)
        for stage, reciprocal, multiplier in reversed(self.steps):
            passed = _sum_by(stage.pivot, product(multiplier, result[stage.neighbour]), len(reciprocal))
            result[stage.pivots] = product(reciprocal, result[stage.pivots]) - passed
        return result

    def inverse(self) -> np.ndarray:
        """The inverses' blocks on the pattern (slots, batch, traits, traits)."""
        inverse = np.zeros((self.plan.slots, len(self.log_det), self.traits, self.traits))
        row, column = self.plan.core_cells
        inverse[self.plan.core_slots] = self.core_blocks[:, row, :, column]
        for stage, reciprocal, multiplier in reversed(self.steps):
            between = inverse[stage.target]
            links = product(multiplier, inverse[stage.neighbour])
            links += _sum_by(stage.left, product(multiplier[stage.right], between.mT), len(links))
            links += _sum_by(stage.right, product(multiplier[stage.left], between), len(links))
            inverse[stage.slot] = -stage.turned(links)
            inverse[stage.pivots] = reciprocal + _sum_by(
                stage.pivot, product(links, multiplier.mT), len(reciprocal)
            )
        return inverse

    def covariances(self, contrasts: sparse.csr_array) -> np.ndarray:
        """``KC⁻¹Kᵀ`` (units, traits, traits) for each unit's rows K, with the batch's first matrix C.

        ``contrasts`` is (units × traits, equations × traits), where the trait changes fastest.
        """
        traits = self.traits
        total = np.zeros((contrasts.shape[0] // traits, traits, traits))
        if (
            traits > 1
            and len(total) > len(self.plan.core)
            and (single := self._of_single_effects(contrasts)) is not None
        ):
            return single
        for stage, reciprocal, multiplier in self.steps:
            count = len(stage.pivots)
            absorbed = contrasts[:, self._columns(stage.pivots)]
            if not absorbed.nnz:
                continue
            weighted = absorbed @ block_matrix(
                reciprocal[:, 0], np.arange(count), np.arange(count), (count, count)
            )
            total += self._products(absorbed, weighted)
            links = block_matrix(multiplier[:, 0], stage.pivot, stage.neighbour, (count, self.plan.size))
            contrasts = contrasts - absorbed @ links
        contrasts = contrasts[:, self._columns(self.plan.core)]
        at_once = max(1, _FLOATS_AT_ONCE // max(1, contrasts.shape[1] * traits))
        for start in range(0, len(total), at_once):
            rows = contrasts[start * traits : (start + at_once) * traits]
            total[start : start + at_once] += self._products(rows, rows @ self.core_inverse[0])
        return total

    def _of_single_effects(self, contrasts: sparse.csr_array) -> np.ndarray | None:
        """The same from the inverse's diagonal, which is faster, if each unit is a multiple of one equation."""
        cells = contrasts.tocoo()
        unit, trait = np.divmod(cells.row, self.traits)
        equation = np.zeros(contrasts.shape[0] // self.traits, int)
        equation[unit] = cells.col // self.traits
        if not np.array_equal(cells.col, equation[unit] * self.traits + trait):
            return None
        weights = contrasts.sum(1).reshape(-1, self.traits)
        return np.asarray(self.inverse()[equation, 0] * weights[:, :, None] * weights[:, None, :])

    def _columns(self, equations: np.ndarray) -> np.ndarray:
        return (equations[:, None] * self.traits + np.arange(self.traits)).ravel()

    def _products(self, rows: sparse.csr_array, others: sparse.csr_array | np.ndarray) -> np.ndarray:
        """The inner products (units, traits, traits) of each unit's ``rows`` with its ``others``."""
        cells = rows.tocoo()
        products = np.zeros((rows.shape[0], self.traits))
        first_of_unit = cells.row - cells.row % self.traits
        for trait in range(self.traits if cells.nnz else 0):
            terms = cells.data * others[first_of_unit + trait, cells.col]
            products[:, trait] = np.bincount(cells.row, terms, len(products))
        return products.reshape(-1, self.traits, self.traits)


def invert(matrix: np.ndarray) -> float:
    """Replace a positive definite matrix, given by its upper triangle, with its inverse. Gives log|matrix|."""
    if not matrix.size:
        return 0.0
    root, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        raise InputError(SINGULAR)
    log_det = 2 * float(np.log(root.diagonal()).sum())
    lower = lapack.dpotri(root, lower=True, overwrite_c=True)[0]
    matrix[:] = lower.T
    # The lower triangle is mirrored in tiles, which stay in the processor's cache.
    for start in range(0, len(matrix), _TILE):
        rows = slice(start, start + _TILE)
        matrix[rows.stop :, rows] = matrix[rows, rows.stop :].T
        matrix[rows, rows] += np.triu(matrix[rows, rows], 1).T
    return log_det
