"""Multiply by the centred XᵀX of many row subsets of one table, by whichever route is cheaper."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.scaling import Moments

Product = Callable[[Tensor], Tensor]  # (fits, vectors, bands) to the same shape
_PIECE_BYTES = 2**30
_MATVEC_COST = 12  # a matrix-vector product waits for memory: so many times a matrix product, per operation


class Covariances:
    """The cross-products of ``moments.x`` under each of the masks ``train`` (fits, rows).

    Wide tables go through the spectra, X(Xᵀv), in two matrix products for all fits. Tall tables are cut into
    pieces that no mask divides. Each piece's XᵀX is computed once, and a fit's is the sum of its pieces'.

    Args:
        products: How many times each fit will be multiplied.
        vectors: By how many vectors at a time.
    """

    def __init__(self, moments: Moments, train: Tensor, products: int, vectors: int) -> None:
        self.x, self.train = moments.x, train
        (fits, rows), bands = train.shape, self.x.shape[1]
        self.pieces: Tensor | None = None
        self.fit_bytes = 16 * vectors * rows
        through_spectra = 2 * fits * products * vectors * rows * (bands + 4 * _MATVEC_COST)
        through_pieces = (rows + fits * products * (vectors + _MATVEC_COST)) * bands**2
        if through_pieces > through_spectra:
            return
        packed = np.ascontiguousarray(np.packbits(train.cpu().numpy(), axis=0).T)
        patterns = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first, piece, sizes = np.unique(
            patterns, return_index=True, return_inverse=True, return_counts=True
        )
        count = len(sizes)
        if through_pieces + fits * count * bands**2 > through_spectra or 8 * count * bands**2 > _PIECE_BYTES:
            return
        self.holds = train[:, torch.as_tensor(first, device=train.device)].to(self.x.dtype)
        self.pieces = self.x.new_empty(count, bands, bands)
        self.fit_bytes = 8 * bands**2
        order = torch.as_tensor(piece.argsort(kind="stable"), device=train.device)
        for total, members in zip(self.pieces, order.split(sizes.tolist()), strict=True):
            block = self.x.index_select(0, members)
            torch.mm(block.T, block, out=total)

    def of(self, fits: slice, mean: Tensor) -> Product:
        """The product for some of the fits, whose column means are ``mean`` (fits, bands)."""
        train = self.train[fits, None].to(self.x.dtype)
        if self.pieces is not None:
            matrices = torch.tensordot(self.holds[fits], self.pieces, 1)
            matrices.baddbmm_(mean[..., None], mean[:, None] * train.sum(-1, keepdim=True), alpha=-1)
            return lambda vectors: torch.bmm(vectors, matrices)

        share, across = (train / train.sum(-1, keepdim=True).clamp(min=1)).mT, self.x.T

        def product(vectors: Tensor) -> Tensor:
            flat = vectors.flatten(0, 1)
            # In the first order of factors, a CPU sums the long axis a third faster.
            scores = (self.x @ flat.T).T.contiguous() if flat.device.type == "cpu" else flat @ across
            by_fit = scores.view(*vectors.shape[:2], -1)
            by_fit.sub_(torch.bmm(by_fit, share)).mul_(train)
            return (scores @ self.x).view_as(vectors)

        return product
