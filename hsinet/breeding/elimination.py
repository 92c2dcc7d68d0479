"""A sparse Cholesky factorisation of a batch of matrices that share one sparsity pattern, in a few vectorised steps.

Equations that are not linked to each other, such as those of plots or of trees without offspring, are absorbed
(eliminated) together in a *stage*. Stages go on while they are cheap. The equations that remain are the dense *core*.
For a pedigree, the first stage is the reduced animal model of Quaas and Pollak (1980). The inverse on the pattern
follows Takahashi et al. (1973).

An *equation* stands for one effect on all the traits that are fitted together, so each entry of a matrix is a
(traits, traits) block. A *slot* is the storage position of one non-zero block. Matrices are stored as (slots, batch,
traits, traits): the diagonal blocks first, then the upper block of each linked pair of equations.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from hsinet.errors import InputError

MAX_CORE = 10_000  # equations × traits; the dense core then takes 800 MB
SINGULAR_MESSAGE = (
    "The model cannot be fitted: two of its terms describe the same differences, or the terms explain the values "
    "exactly. Leave out one of the flags that add a term, such as --random or --fixed."
)
_MAX_PAIRS = 20_000_000  # of links, over all stages; this bounds the memory of the index arrays
_SMALL_CORE = 60  # equations; so few are faster to invert than to absorb
_TILE = 128  # rows that are mirrored together, and fit in the processor's cache
_FLOATS_PER_CHUNK = 2**22  # 32 MB


class TooLarge(InputError):
    """Raised for a model with more effects, traits or covariances than can be fitted."""


def block_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """``left @ right`` for stacks of small matrices. For one trait, plain multiplication is much faster."""
    return left * right if left.shape[-1] == 1 else left @ right


def inverse_and_log_det(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverses and the log determinants of a stack of small positive definite matrices (..., traits, traits)."""
    if matrices.shape[-1] == 1:
        return 1 / matrices, np.log(matrices[..., 0, 0])
    inverse = np.linalg.inv(matrices)
    return (inverse + inverse.mT) / 2, np.linalg.slogdet(matrices)[1]


def block_matrix(
    blocks: np.ndarray, row: np.ndarray, column: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """Assemble a sparse matrix from ``blocks`` (count, traits, traits), each at its block ``row`` and ``column``.

    ``row`` must be ascending. ``shape`` counts blocks, not single entries.
    """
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
    """One set of equations, the *pivots*, that are absorbed together.

    A *link* joins a pivot to an equation that stays.
    """

    pivots: np.ndarray  # (pivots,) the equations that are absorbed
    pivot: np.ndarray  # (links,) each link's position in ``pivots``, ascending
    neighbour: np.ndarray  # (links,) the equation at the link's other end
    slot: np.ndarray  # (links,) where the link's block is stored
    left: np.ndarray  # (pairs,) the first of each pair of links that share a pivot
    right: np.ndarray  # (pairs,) the second
    target: np.ndarray  # (pairs,) the slot between the pair's two neighbours, which the absorption changes

    def orient(self, blocks: np.ndarray) -> np.ndarray:
        """Transpose the links' stored ``blocks`` where needed, so that the pivot's traits are in the rows.

        Only the upper triangle is stored. Applying this twice gives the stored blocks again. A link is the block
        between a pivot (an equation that is being eliminated) and another equation.
        """
        if blocks.shape[-1] == 1:
            return blocks
        is_lower = self.pivots[self.pivot] > self.neighbour
        return np.where(is_lower[:, None, None, None], blocks.mT, blocks)


class EliminationPlan:
    """The order in which the equations of a sparse symmetric matrix are absorbed (eliminated), stage by stage.

    Args:
        pattern: (equations, equations) non-zero where two equations are linked.
        dense: (equations,) true for those that must stay in the core (the equations that are solved densely).
        traits: How many traits are fitted together.

    Raises:
        TooLarge: If the core has too many equations.
    """

    def __init__(self, pattern: sparse.sparray, dense: np.ndarray, traits: int) -> None:
        size = len(dense)
        self.size = size
        self._max_pairs = min(_MAX_PAIRS, 2 * _MAX_PAIRS // traits**2)
        upper = sparse.triu(pattern, 1, "coo")
        keys = np.sort(upper.row.astype(np.int64) * size + upper.col)  # a link's key is row × size + column
        self._keys = keys
        slots = size + np.arange(len(keys))
        self.slots = size + len(keys)
        self.stages: list[Stage] = []
        self.pairs = 0
        remaining = np.ones(size, bool)
        while True:
            chosen = self._choose_pivots(*np.divmod(keys, size), remaining, dense)
            if not chosen.any():
                break
            keys, slots = self._add_stage(chosen, keys, slots)
            remaining &= ~chosen
        self.core = np.flatnonzero(remaining)
        if len(self.core) * traits > MAX_CORE:
            each = f" for each of {traits} traits" if traits > 1 else ""
            advice = "Set traits=separate, or analyse" if traits > 1 else "Analyse"
            raise TooLarge(
                f"This model is too large: it must solve for {len(self.core):,} effects together{each} (blocks, "
                f"parents, genotyped lines and other levels), and the limit is {MAX_CORE:,}. {advice} fewer sites or "
                "generations at once."
            )
        row, column = np.searchsorted(self.core, np.divmod(keys, size))
        diagonal = np.arange(len(self.core))
        self.core_slots = np.r_[self.core, slots]
        self.core_cells = (np.r_[diagonal, row], np.r_[diagonal, column])

    def slots_of(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The storage positions (slots) of the entries at ``row`` and ``column`` in the matrix's upper triangle."""
        off_diagonal = self.size + np.searchsorted(self._keys, row.astype(np.int64) * self.size + column)
        return np.where(row == column, row, off_diagonal)

    def _choose_pivots(
        self, row: np.ndarray, column: np.ndarray, remaining: np.ndarray, dense: np.ndarray
    ) -> np.ndarray:
        """A mask of the equations to absorb (eliminate) next in a sparse Cholesky factorisation.

        ``row`` and ``column`` list the links, which are the non-zero entries off the diagonal. Equations with few links
        are chosen; of two such equations that are linked, only the one with fewer links. The mask is all false when a
        further stage of elimination would cost more than it saves.
        """
        count = remaining.sum()
        degree = np.bincount(np.r_[row, column], minlength=self.size)
        chosen = remaining & ~dense & (degree <= max(4, min(count, MAX_CORE) / 16))
        both_chosen = chosen[row] & chosen[column]
        row = row[both_chosen]
        column = column[both_chosen]
        order = degree + np.arange(self.size) * 0.618034 % 1  # the golden ratio spreads ties evenly
        chosen[np.where(order[row] > order[column], row, column)] = False
        candidates = np.flatnonzero(chosen)[np.argsort(degree[chosen], kind="stable")]
        pairs = np.cumsum(degree[candidates] * (degree[candidates] - 1) // 2)
        chosen[candidates[self.pairs + pairs > self._max_pairs]] = False
        # Stop if few equations remain, or if this stage would absorb under 3% of them.
        return np.asarray(chosen & (count > _SMALL_CORE and chosen.sum() >= 0.03 * count))

    def _add_stage(
        self, chosen: np.ndarray, keys: np.ndarray, slots: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Append to ``stages`` the step that absorbs (eliminates) the ``chosen`` equations.

        A link is a non-zero entry off the diagonal, with a key (row × size + column) and a slot (storage position).
        Absorbing an equation links all its neighbours to each other. Each new link (fill-in) gets a new slot. Returns
        the keys and slots of the links that remain.
        """
        row, column = np.divmod(keys, self.size)
        linked = chosen[row] | chosen[column]
        pivot, neighbour = np.where(chosen[row], (row, column), (column, row))[:, linked]
        order = np.argsort(pivot * self.size + neighbour, kind="stable")
        pivot = (np.cumsum(chosen) - 1)[pivot[order]]
        neighbour = neighbour[order]
        slot = slots[linked][order]
        # For each link, how many links of the same pivot follow it.
        later_links = np.cumsum(np.bincount(pivot))[pivot] - np.arange(len(pivot)) - 1
        left = np.repeat(np.arange(len(pivot)), later_links)
        right = left + 1 + np.arange(len(left)) - (np.cumsum(later_links) - later_links)[left]

        fill_in_keys = neighbour[left] * self.size + neighbour[right]
        keys, key_index = np.unique(np.r_[keys[~linked], fill_in_keys], return_inverse=True)
        kept_slots = slots[~linked]
        new_slots = np.full(len(keys), -1)
        new_slots[key_index[: len(kept_slots)]] = kept_slots
        unassigned = np.flatnonzero(new_slots < 0)
        new_slots[unassigned] = self.slots + np.arange(len(unassigned))
        self.slots = self.slots + len(unassigned)
        self.pairs = self.pairs + len(left)
        target = new_slots[key_index[len(kept_slots) :]]
        self.stages.append(Stage(np.flatnonzero(chosen), pivot, neighbour, slot, left, right, target))
        return keys, new_slots


class SparseFactorisation:
    """The factorisation of a batch of sparse positive definite matrices, which solves equations and gives inverses.

    A matrix that rounding has made singular gets an infinite ``log_det``, so that a search steps back from it.

    Args:
        plan: The order of absorption.
        matrices: (slots, batch, traits, traits) the non-zero blocks. They are overwritten.
        dense: A matrix (size, size) and blocks (batch, traits, traits), whose Kronecker product is added to the
            core's last equations. None if there is no such part.
    """

    def __init__(
        self, plan: EliminationPlan, matrices: np.ndarray, dense: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        _, batch, traits, _ = matrices.shape
        self.plan = plan
        self.traits = traits
        self.log_det = np.zeros(batch)
        # Each stage, with the inverses of its pivots' blocks and the multipliers of its links.
        self.steps: list[tuple[Stage, np.ndarray, np.ndarray]] = []
        for stage in plan.stages:
            pivot_inverse, log_det = inverse_and_log_det(matrices[stage.pivots])
            links = stage.orient(matrices[stage.slot])
            multiplier = block_product(pivot_inverse[stage.pivot], links)
            matrices[: plan.size] -= _sum_by(stage.neighbour, block_product(links.mT, multiplier), plan.size)
            fill_in = block_product(links[stage.left].mT, multiplier[stage.right])
            matrices -= _sum_by(stage.target, fill_in, plan.slots)
            self.log_det += log_det.sum(0)
            self.steps.append((stage, pivot_inverse, multiplier))

        size = len(plan.core)
        self.core_blocks = np.zeros((batch, size, traits, size, traits))
        self.core_inverse = self.core_blocks.reshape(batch, size * traits, size * traits)
        row, column = plan.core_cells
        self.core_blocks[:, row, :, column] = matrices[plan.core_slots]
        for item, core in enumerate(self.core_blocks):
            if dense is not None:
                start = size - len(dense[0])
                for (first, second), multiple in np.ndenumerate(dense[1][item]):
                    core[start:, first, start:, second] += dense[0] * multiple
            try:
                self.log_det[item] += invert_in_place(self.core_inverse[item])
            except InputError:
                self.log_det[item] = np.inf
                core[:] = 0

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Solve each matrix's equations for the right-hand sides ``right`` (equations, batch, traits, count)."""
        result = right.copy()
        for stage, _, multiplier in self.steps:
            update = block_product(multiplier.mT, result[stage.pivots][stage.pivot])
            result -= _sum_by(stage.neighbour, update, len(result))
        core = result[self.plan.core].swapaxes(0, 1)
        solved = self.core_inverse @ core.reshape(len(core), -1, right.shape[-1])
        result[self.plan.core] = solved.reshape(core.shape).swapaxes(0, 1)
        for stage, pivot_inverse, multiplier in reversed(self.steps):
            update = _sum_by(
                stage.pivot, block_product(multiplier, result[stage.neighbour]), len(pivot_inverse)
            )
            result[stage.pivots] = block_product(pivot_inverse, result[stage.pivots]) - update
        return result

    def inverse(self) -> np.ndarray:
        """The blocks (slots, batch, traits, traits) of each inverse matrix, at the pattern's non-zero positions.

        A slot is the storage position of one non-zero block. The method is that of Takahashi et al. (1973).
        """
        inverse = np.zeros((self.plan.slots, len(self.log_det), self.traits, self.traits))
        row, column = self.plan.core_cells
        inverse[self.plan.core_slots] = self.core_blocks[:, row, :, column]
        for stage, pivot_inverse, multiplier in reversed(self.steps):
            between = inverse[stage.target]
            links = block_product(multiplier, inverse[stage.neighbour])
            links += _sum_by(stage.left, block_product(multiplier[stage.right], between.mT), len(links))
            links += _sum_by(stage.right, block_product(multiplier[stage.left], between), len(links))
            inverse[stage.slot] = -stage.orient(links)
            inverse[stage.pivots] = pivot_inverse + _sum_by(
                stage.pivot, block_product(links, multiplier.mT), len(pivot_inverse)
            )
        return inverse

    def covariances(self, contrasts: sparse.csr_array) -> np.ndarray:
        """The error covariances ``KC⁻¹Kᵀ`` (units, traits, traits) of each unit's contrasts K.

        C is the batch's first matrix. ``contrasts`` is (units × traits, equations × traits), where the trait changes
        fastest.
        """
        traits = self.traits
        total = np.zeros((contrasts.shape[0] // traits, traits, traits))
        if traits > 1 and len(total) > len(self.plan.core):
            from_diagonal = self._single_effect_covariances(contrasts)
            if from_diagonal is not None:
                return from_diagonal
        for stage, pivot_inverse, multiplier in self.steps:
            count = len(stage.pivots)
            absorbed = contrasts[:, self._trait_columns(stage.pivots)]
            if not absorbed.nnz:
                continue
            weighted = absorbed @ block_matrix(
                pivot_inverse[:, 0], np.arange(count), np.arange(count), (count, count)
            )
            total += self._inner_products(absorbed, weighted)
            links = block_matrix(multiplier[:, 0], stage.pivot, stage.neighbour, (count, self.plan.size))
            contrasts = contrasts - absorbed @ links
        contrasts = contrasts[:, self._trait_columns(self.plan.core)]
        chunk_size = max(1, _FLOATS_PER_CHUNK // max(1, contrasts.shape[1] * traits))
        for start in range(0, len(total), chunk_size):
            rows = contrasts[start * traits : (start + chunk_size) * traits]
            total[start : start + chunk_size] += self._inner_products(rows, rows @ self.core_inverse[0])
        return total

    def _single_effect_covariances(self, contrasts: sparse.csr_array) -> np.ndarray | None:
        """A fast path of :meth:`covariances`, which reads the error covariances from the inverse's diagonal blocks.

        Returns None unless each unit's contrast is a multiple of a single effect.
        """
        cells = contrasts.tocoo()
        unit, trait = np.divmod(cells.row, self.traits)
        equation = np.zeros(contrasts.shape[0] // self.traits, int)
        equation[unit] = cells.col // self.traits
        if not np.array_equal(cells.col, equation[unit] * self.traits + trait):
            return None
        weights = contrasts.sum(1).reshape(-1, self.traits)
        return np.asarray(self.inverse()[equation, 0] * weights[:, :, None] * weights[:, None, :])

    def _trait_columns(self, equations: np.ndarray) -> np.ndarray:
        """The matrix columns (equations × traits,) of the given ``equations``, with the trait changing fastest."""
        return (equations[:, None] * self.traits + np.arange(self.traits)).ravel()

    def _inner_products(self, rows: sparse.csr_array, others: sparse.csr_array | np.ndarray) -> np.ndarray:
        """The inner products (units, traits, traits) between each unit's rows in ``rows`` and its rows in ``others``.

        Both matrices are (units × traits, columns). A unit, such as a family, has one row for each trait.
        """
        cells = rows.tocoo()
        products = np.zeros((rows.shape[0], self.traits))
        first_of_unit = cells.row - cells.row % self.traits
        for trait in range(self.traits if cells.nnz else 0):
            terms = cells.data * others[first_of_unit + trait, cells.col]
            products[:, trait] = np.bincount(cells.row, terms, len(products))
        return products.reshape(-1, self.traits, self.traits)


def invert_in_place(matrix: np.ndarray) -> float:
    """Overwrite a positive definite matrix with its inverse, and return the log determinant of the original.

    Only the upper triangle is read. A matrix that is not positive definite raises ``InputError``.
    """
    if not matrix.size:
        return 0.0
    root, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        raise InputError(SINGULAR_MESSAGE)
    log_det = 2 * float(np.log(root.diagonal()).sum())
    lower = lapack.dpotri(root, lower=True, overwrite_c=True)[0]
    matrix[:] = lower.T
    # The lower triangle is mirrored in tiles, which stay in the processor's cache.
    for start in range(0, len(matrix), _TILE):
        rows = slice(start, start + _TILE)
        matrix[rows.stop :, rows] = matrix[rows, rows.stop :].T
        matrix[rows, rows] += np.triu(matrix[rows, rows], 1).T
    return log_det
