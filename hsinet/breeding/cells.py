"""A trial reduced to its family×block cells, which is all that the mixed model needs of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_CHUNK = 2**17  # cells worked on at once: small enough to stay in the processor's cache


@dataclass(frozen=True)
class Cells:
    """A batch of trials: one for each trait, fold, bootstrap draw or wavelength."""

    count: np.ndarray  # (batch, families, blocks) trees
    mean: np.ndarray  # (batch, families, blocks); 0 where there is no tree
    within: np.ndarray  # (batch, families) sum of squares about the cell means

    def __len__(self) -> int:
        return len(self.count)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Cells":
        return Cells(self.count[chosen], self.mean[chosen], self.within[chosen])

    @property
    def at_once(self) -> int:
        """How many of these trials have small working arrays."""
        _, families, blocks = self.count.shape
        return max(1, _CHUNK // (max(families, blocks) * blocks))

    def chunks(self) -> Iterator[slice]:
        return (slice(start, start + self.at_once) for start in range(0, len(self), self.at_once))

    def freedom(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Degrees of freedom (batch,) for families after blocks, for family×block, and within cells."""
        filled = (self.count > 0).astype(float)
        per_family, per_block = filled.sum(2), filled.sum(1)
        # Blocks that share no family, even through other blocks, fall into sets: the Laplacian's null space.
        laplacian = -filled.mT @ (filled / np.maximum(per_family, 1)[..., None])
        np.einsum("nbb->nb", laplacian)[:] += per_block
        links = (np.linalg.eigvalsh(laplacian) > 1e-8).sum(1)
        families, cells = (per_family > 0).sum(1), per_family.sum(1)
        sets = (per_block > 0).sum(1) - links
        return families - sets, cells - families - links, self.count.sum((1, 2)) - cells


@dataclass(frozen=True)
class Design:
    """Where each tree stands."""

    family: np.ndarray  # (trees,) codes from 0
    block: np.ndarray  # (trees,) codes from 0; all 0 in a trial without blocks
    families: int
    blocks: int

    def __getitem__(self, trees: slice | np.ndarray) -> "Design":
        return Design(self.family[trees], self.block[trees], self.families, self.blocks)

    def cells(self, values: np.ndarray) -> Cells:
        """Summarise ``values`` (trees, batch), where NaN marks a missing one."""
        batch, size = values.shape[1], self.families * self.blocks
        known = ~np.isnan(values.T)
        cell = (self.family * self.blocks + self.block + size * np.arange(batch)[:, None])[known]
        measured = values.T[known]
        count = np.bincount(cell, minlength=batch * size).astype(float)
        mean = np.bincount(cell, measured, batch * size) / np.maximum(count, 1)
        within = np.bincount(cell // self.blocks, (measured - mean[cell]) ** 2, batch * self.families)
        shape = (batch, self.families, self.blocks)
        return Cells(count.reshape(shape), mean.reshape(shape), within.reshape(shape[:2]))


def stack(trials: list[Cells]) -> Cells:
    """One batch from several."""
    count, mean, within = zip(*((each.count, each.mean, each.within) for each in trials), strict=True)
    return Cells(np.concatenate(count), np.concatenate(mean), np.concatenate(within))
