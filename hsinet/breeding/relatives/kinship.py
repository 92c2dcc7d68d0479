"""Additive relationships among individuals, from a pedigree, from markers or as the user gives them."""

from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy import sparse

from hsinet.breeding.general.elimination import invert

RIDGE = 1e-5  # relationships from centred markers are singular
_PAIRS_AT_ONCE = 2_000


class Pedigree:
    """Individuals and their ``parents`` (individuals, 2), −1 where unknown. A ``generation`` follows its parents'.

    The relationships are ``A = TDTᵀ``, where T holds the share of genes from each ancestor and D the variance of
    Mendelian sampling, which allows for inbreeding (Henderson 1976).
    """

    dense = False

    def __init__(self, names: np.ndarray, parents: np.ndarray, generation: np.ndarray) -> None:
        self.names, self.parents = names, parents
        child, side = np.nonzero(parents >= 0)
        halves = np.full(len(child), 0.5), (child, parents[child, side])
        self._halves = sparse.csr_array(halves, (len(names), len(names)))
        identity = sparse.eye_array(len(names), format="csr")
        self._sampling = np.ones(len(names))
        diagonal = np.append(np.ones(len(names)), 0)  # 1 + F; an unknown parent's is the last
        for number in range(1, generation.max(initial=0) + 1):
            born = np.flatnonzero(generation == number)
            self._sampling[born] = (1 - diagonal[parents[born]].sum(1) / 4).clip(1e-6)
            born = born[(parents[born] >= 0).all(1)]
            pairs, cross = np.unique(parents[born] @ [len(names), 1], return_inverse=True)
            crosses = np.column_stack(np.divmod(pairs, len(names)))
            related = np.zeros(len(crosses))
            for start in range(0, len(crosses), _PAIRS_AT_ONCE):
                dams, sires = (
                    self._genes(identity[side]) for side in crosses[start : start + _PAIRS_AT_ONCE].T
                )
                related[start : start + _PAIRS_AT_ONCE] = dams.multiply(sires) @ self._sampling
            diagonal[born] = 1 + related[cross] / 2
        self.diagonal = diagonal[:-1]
        departure = identity - self._halves
        self.precision = sparse.csr_array(departure.T @ sparse.diags_array(1 / self._sampling) @ departure)
        self.log_det = float(np.log(self._sampling).sum())

    def among(self, weights: sparse.csr_array) -> np.ndarray:
        """``WAWᵀ`` for ``weights`` (count, individuals)."""
        genes = self._genes(weights)
        return np.asarray((genes @ sparse.diags_array(self._sampling) @ genes.T).toarray())

    def variances(self, weights: sparse.csr_array) -> np.ndarray:
        """The diagonal of :meth:`among`."""
        return np.asarray(self._genes(weights).power(2) @ self._sampling)

    def _genes(self, weights: sparse.csr_array) -> sparse.csr_array:
        """``WT``."""
        genes = weights
        while (weights := weights @ self._halves).nnz:
            genes = genes + weights
        return genes


class Genomic:
    """Individuals and a dense matrix of their ``relationships`` (individuals, individuals).

    Args:
        markers: How many markers that vary gave the matrix; 0 if the user gave it.
        inbred: Whether the individuals look like inbred lines.
    """

    dense = True

    def __init__(self, names: np.ndarray, relationships: np.ndarray, markers: int, inbred: bool) -> None:
        self.names = names
        self.relationships = relationships
        self.markers = markers
        self.inbred = inbred
        np.einsum("ii->i", relationships)[:] += RIDGE
        self.diagonal = relationships.diagonal()

    @cached_property
    def _inverted(self) -> tuple[np.ndarray, float]:
        inverse = self.relationships.copy()
        return inverse, invert(inverse)

    @property
    def precision(self) -> np.ndarray:
        return self._inverted[0]

    @property
    def log_det(self) -> float:
        return self._inverted[1]

    def among(self, weights: sparse.csr_array) -> np.ndarray:
        """``WGWᵀ`` for ``weights`` (count, individuals)."""
        return np.asarray(weights @ (weights @ self.relationships).T)

    def variances(self, weights: sparse.csr_array) -> np.ndarray:
        """The diagonal of :meth:`among`."""
        return np.asarray(weights.multiply(weights @ self.relationships).sum(1))


Kinship: TypeAlias = Pedigree | Genomic
