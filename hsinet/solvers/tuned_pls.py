"""PLS for a pack of members, each choosing its component count on its own inner folds."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from hsinet.numerics.arrays import CHOOSING_ROWS, Moments, even_slices, padded_rows, same_moments
from hsinet.numerics.execution import CACHE_FLOATS, card_bytes, group_sums, side_by_side
from hsinet.solvers.pls import Covariances, PLSPath, pls_path, vip
from hsinet.solvers.probabilities import common_factor

_CPU_CHUNK_BYTES = 48 * 2**20  # fits are solved a few at a time, so that their arrays stay near the cache
_VECTORS = 96  # enough for a matrix product to run at full speed


class TunedPLS(NamedTuple):
    """A pack's PLS models at their chosen counts. Every field leads with (members, targets)."""

    coefficients: Tensor  # (…, bands) for x as it was given
    intercept: Tensor
    components: Tensor  # those really used: fewer than were chosen, where the spectra's rank runs out
    inner_error: Tensor  # (…, components) RMSE on the inner folds; NaN where the count was fixed
    held_out: Tensor  # (…, rows) the inner folds' predictions; the fit's own if the count was fixed
    vip: Tensor  # (…, bands) for members that train on every row, else zero

    @classmethod
    def joined(cls, parts: list["TunedPLS"], dim: int = 0) -> "TunedPLS":
        return (
            parts[0]
            if len(parts) == 1
            else cls(*(torch.cat(field, dim) for field in zip(*parts, strict=True)))
        )


def tuned_pls(
    x: Tensor,
    y: Tensor,
    folds: Tensor,
    components: int,
    *,
    scale: bool,
    joint: bool,
    inner: int,
    groups: Tensor | None = None,
    batches: list[int] | None = None,
) -> TunedPLS:
    """Fit PLS1 or, if ``joint``, PLS2.

    Args:
        x: (rows, bands) float64.
        y: (rows, targets), NaN where missing.
        folds: (members, rows) each training row's inner fold, and -1 for the other rows.
        components: The highest count to try.
        inner: How many inner folds there are. With none, every member uses ``components``.
        groups: (rows,) codes. If given, counts are compared by the error of the groups' means.
        batches: Sizes of runs of members that come from one outer partition, and so share cross-products.
    """
    moments, basis, origin = Moments(x), None, x.mean(0)
    if not scale and 2 * len(x) < x.shape[1]:  # without scaling, PLS is the same in any orthonormal basis
        basis, triangle = torch.linalg.qr(moments.x.T)
        moments = Moments(triangle.T)
    solver = _Solver(moments, basis, components, scale, joint, inner, groups)
    known = ~y.isnan()
    gaps = known.any(1, keepdim=True).expand_as(known) if joint else known
    alike: dict[bytes, list[int]] = {}  # targets with the same gaps share their training rows
    for target, rows in enumerate(gaps.T.cpu().numpy()):
        alike.setdefault(rows.tobytes(), []).append(target)
    parts = []
    for targets in alike.values():
        usable, wanted = gaps[:, targets[0]], torch.stack([y[:, target] for target in targets], 1)
        parts.append(solver.solve(wanted, folds, usable, batches or [len(folds)]))
    order = torch.tensor(list(chain(*alike.values())), device=x.device).argsort()
    result = TunedPLS(*(field[:, order] for field in TunedPLS.joined(parts, 1)))
    result.intercept.sub_(result.coefficients @ origin)
    return result


@dataclass
class _Solver:
    """What all the fits on one table share."""

    moments: Moments
    basis: Tensor | None
    components: int
    scale: bool
    joint: bool
    inner: int
    groups: Tensor | None

    def solve(self, y: Tensor, folds: Tensor, usable: Tensor, batches: list[int]) -> TunedPLS:
        """Each member becomes its inner fits, then its own. They learn from the ``usable`` rows alone."""
        left_out = torch.arange(self.inner + 1, device=folds.device)[:, None]
        train = usable & (folds[:, None] >= 0) & ((folds[:, None] != left_out) | (left_out == self.inner))
        vectors, parts = 1 if self.joint else y.shape[1], list[TunedPLS]()
        for masks, some in zip(train.split(batches), folds.split(batches), strict=True):
            covariances = Covariances(self.moments, masks.flatten(0, 1), self.components, vectors)
            if covariances.pieces is None and not parts:  # nothing is shared, so all go together
                covariances.train = train.flatten(0, 1)
                return self._in_chunks(covariances, y, folds)
            parts.append(self._in_chunks(covariances, y, some))
        return TunedPLS.joined(parts)

    def _in_chunks(self, covariances: Covariances, y: Tensor, folds: Tensor) -> TunedPLS:
        (rows, bands), targets, inner = self.moments.x.shape, y.shape[1], self.inner
        path_bytes = 16 * targets * self.components * bands + covariances.fit_bytes
        budget = _CPU_CHUNK_BYTES if folds.device.type == "cpu" else card_bytes() // 2
        size = budget // ((inner + 1) * path_bytes + 12 * rows * targets * self.components)
        # Without pieces, every chunk reads all the spectra, which too few vectors cannot repay.
        if covariances.pieces is None:
            size = max(size, min(16 * budget // path_bytes, _VECTORS // targets) // (inner + 1))

        def chunk(run: slice) -> TunedPLS:
            fits = slice(run.start * (inner + 1), run.stop * (inner + 1))
            path = pls_path(self.moments, covariances, fits, y, self.components, self.scale, self.joint)
            return self._finish(path, y, folds[run])

        # A large table's products use all cores. A small one's do not, so each core takes a chunk.
        share = math.ceil(len(folds) / torch.get_num_threads())
        if (
            folds.device.type == "cpu"
            and rows * bands <= CACHE_FLOATS
            and share * (inner + 1) * targets >= _VECTORS // 2
        ):
            runs = even_slices(len(folds), max(1, min(size, share)))
            return TunedPLS.joined(side_by_side(chunk, runs, folds.device))
        return TunedPLS.joined([chunk(run) for run in even_slices(len(folds), max(1, size))])

    def _finish(self, path: PLSPath, y: Tensor, folds: Tensor) -> TunedPLS:
        path = PLSPath(*(field.unflatten(0, (-1, self.inner + 1)) for field in path))
        outer = PLSPath(*(field[:, -1] for field in path))
        chosen = torch.full_like(outer.y_mean, self.components - 1, dtype=torch.long)
        error = torch.full_like(outer.offsets, torch.nan)
        if self.inner:
            predicted = self._inner_predictions(path, folds)
            error = self._error(predicted, y, folds >= 0)
            score = error
            if self.joint:
                weight = outer.variance[..., None] if self.scale else torch.ones_like(error)
                score = (error / weight).nan_to_num(0, 0).sum(1, keepdim=True).expand_as(error)
            chosen = score.argmin(-1)
        used = torch.arange(self.components, device=y.device) <= chosen[..., None]
        coefficients = (used[:, :, None].to(y.dtype) @ outer.steps)[:, :, 0]
        intercept = outer.y_mean - (outer.offsets * used).sum(-1)
        if self.inner:
            held_out = predicted.take_along_dim(chosen[:, None, :, None], -1)[..., 0].mT
        else:
            held_out = coefficients @ self.moments.x.T + intercept[..., None]
        coefficients = self._in_bands(coefficients)
        importance = torch.zeros_like(coefficients)
        whole = ((folds >= 0) | y.isnan().all(1)).all(1)
        if whole.any():
            steps = self._in_bands(outer.steps[whole] * outer.std[whole, None, None])
            importance[whole] = vip(steps, (outer.explained * used)[whole])
        count = (used & (outer.explained > 0)).sum(-1)
        return TunedPLS(coefficients, intercept, count, error.sqrt(), held_out, importance)

    def _inner_predictions(self, path: PLSPath, folds: Tensor) -> Tensor:
        """(members, rows, targets, components): each training row, by the inner fit that left it out."""
        members, rows = folds.shape
        predicted = path.steps.new_zeros(members, rows + 1, *path.offsets.shape[2:])
        member = torch.arange(members, device=folds.device)[:, None]
        x = self.moments.x
        at_once = max(64, CACHE_FLOATS // (members * x.shape[1])) if x.device.type == "cpu" else rows
        for fold in range(self.inner):
            index, real = padded_rows(folds == fold)
            steps = path.steps[:, fold].flatten(1, 2).mT
            pieces = [embedding(some, x) @ steps for some in index.split(at_once, 1)]
            terms = torch.cat(pieces, 1).unflatten(-1, predicted.shape[2:])
            terms -= path.offsets[:, fold, None]
            predicted[member, torch.where(real, index, rows)] = terms.cumsum_(-1).add_(
                path.y_mean[:, fold, None, :, None]
            )
        return predicted[:, :rows]

    def _error(self, predicted: Tensor, y: Tensor, train: Tensor) -> Tensor:
        """Mean squared error (members, targets, components) of rows, or of groups' means."""
        known = (train[..., None] & ~y.isnan())[..., None]
        residual = (predicted - torch.where(known, y[..., None], 0)).mul_(known)
        if self.groups is not None:
            count = int(self.groups.max()) + 1
            total, size = (
                group_sums(values.transpose(0, 1), self.groups, count).transpose(0, 1)
                for values in (residual, known.to(y.dtype))
            )
            residual, known = total / size.clamp(min=1), size > 0
        return residual.square_().sum(1) / known.sum(1).clamp(min=1)

    def _in_bands(self, vectors: Tensor) -> Tensor:
        return vectors if self.basis is None else vectors @ self.basis.T


def tall_pls(
    x: Tensor, y: Tensor, folds: Tensor, components: int, *, scale: bool, inner: int, groups: Tensor | None
) -> tuple[TunedPLS, Tensor]:
    """One member's joint fit, as :func:`tuned_pls` without ``held_out``; and its factor, if ``y`` is one-hot.

    ``folds`` is (rows,). A row must have all the targets or none.
    """
    rows = ((folds >= 0) & ~y[:, 0].isnan()).nonzero()[:, 0]
    order = np.sort(np.random.default_rng(0).permutation(len(rows))[:CHOOSING_ROWS])
    some = rows[torch.as_tensor(order, device=x.device)]
    fit = partial(tuned_pls, scale=scale, joint=True)
    grouped = None if groups is None else groups[some]
    tried = fit(x[some], y[some], folds[None, some], components, inner=inner, groups=grouped)
    factor = common_factor(tried.held_out.mT, y[some], folds[None, some] >= 0)
    few = same_moments(lambda piece: torch.cat([x[piece], y[piece]], 1), rows)
    count = max(1, int(tried.components.max())) if inner else components
    few_x, few_y = few.split([x.shape[1], y.shape[1]], 1)
    final = fit(few_x, few_y, folds.new_zeros(1, len(few)), count, inner=0)
    return final._replace(inner_error=tried.inner_error, held_out=final.held_out[..., :0]), factor
