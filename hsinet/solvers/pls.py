"""Partial least squares (PLS1, PLS2 and PLS-DA) for many training sets (members), each with its own components.

One pass gives every component count, for many row subsets at once.
The recursion is the improved kernel algorithm of Dayal and MacGregor (1997), J. Chemometrics 11: 73-85, which
gives the same model as NIPALS. Symbols follow that paper: weights w, rotations r, loadings p and q, scores t.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from hsinet.errors import check_choice, check_integer
from hsinet.evaluation.splits import Member
from hsinet.idle import ConfigContext, IdleRule
from hsinet.numerics.arrays import (
    TALL_ROWS,
    TUNING_ROWS,
    Moments,
    centre_targets,
    compress_keeping_moments,
    even_slices,
    inverse_sd,
    padded_rows,
)
from hsinet.numerics.execution import (
    CACHE_FLOATS,
    as_tensor,
    autograd_enabled,
    gpu_batch_bytes,
    group_sums,
    parallel_map,
)
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.blend import fit_inverse_temperature
from hsinet.solvers.model import Pack, TorchModel

MAX_COMPONENTS = 200
_CPU_CHUNK_BYTES = 48 * 2**20  # fits are solved a few at a time, so that their arrays stay near the cache
_FULL_SPEED_VECTORS = 96  # a matrix product with this many vectors runs at full speed
_MAX_BLOCK_BYTES = 2**30  # the memory that the XᵀX matrices of all row blocks may use
_MATVEC_COST = 12  # per operation, a matrix-vector product takes this many times as long as a matrix product
#: Multiplies vectors (fits, vectors, bands) by each fit's centred XᵀX. The shape stays the same.
Product = Callable[[Tensor], Tensor]


class PLSModel(TorchModel):
    """Partial least squares. :class:`hsinet.models.PLS` describes the arguments."""

    coefficients: Tensor  # (members, outputs, bands)
    intercept: Tensor  # (members, outputs)
    sharpness: (
        Tensor  # (members,) the inverse temperature of the softmax that turns class scores into probabilities
    )
    is_random = False
    idle_rules = (
        *TorchModel.idle_rules,
        IdleRule(
            "model.max_components model.choose_by",
            lambda use: use["model.components"] is not None,
            "when the count of components is fixed. Leave it out, or set model.components=null.",
        ),
        IdleRule(
            "model.choose_by",
            lambda use: bool(use.tasks) and len(set(use.tasks[0].groups)) == len(use.tasks[0].groups),
            "when each row is a group of its own. Add --group.",
            unless="model.choose_by=rows",
        ),
    )

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        components: int | None = None,
        max_components: int = 30,
        joint: bool = False,
        choose_by: str = "rows",
    ) -> None:
        super().__init__(preprocess)
        self.choose = components is None
        self.most = check_integer("model.max_components", max_components, most=MAX_COMPONENTS)
        if components is not None:
            self.most = check_integer("model.components", components, most=MAX_COMPONENTS)
        self.joint = check_choice("model.joint", joint, (True, False))
        self.choose_by = check_choice("model.choose_by", choose_by, ("rows", "groups"))

    @classmethod
    def uses_inner_folds(cls, use: ConfigContext) -> bool:
        """Return whether inner folds are needed, which is so if the number of components must be chosen."""
        return use["model.components"] is None

    def solve(self, pack: Pack) -> None:
        """Fit PLS to each training set (member) in ``pack``, and store the coefficients as buffers.

        Unless the number of components is fixed, each member chooses it on its own inner folds.
        """
        spectra = self.preprocess.fit_transform(pack.x, pack.train)
        # With a fixed number of components, all training rows are in fold 0. Other rows are always in fold -1.
        folds = pack.inner_folds() if self.choose else pack.train.long() - 1
        if self._is_tall(pack):
            self._solve_tall(pack, spectra, folds)
            return
        if self.choose and not pack.samples.known.all():
            folds = _fill_folds_of_unlabelled_rows(pack, folds)
        # Members can share XᵀX only if they see the same spectra. A wide table never forms XᵀX.
        can_share = len(spectra) == 1 and spectra.shape[1] > spectra.shape[2] / 2
        parts = [
            fit_tuned_pls(
                x,
                pack.y,
                inner_folds,
                min(self.most, x.shape[1], len(x) - 1),
                scale=self.preprocess.scale,
                joint=self.joint or bool(self.task.classes),
                groups=as_tensor(pack.samples.groups, x.device) if self.choose_by == "groups" else None,
                batches=_partition_sizes(pack.members) if can_share else None,
                inner=pack.samples.inner_fold_count if self.choose else 0,
            )
            for x, inner_folds in zip(spectra, folds.chunk(len(spectra)), strict=True)
        ]
        self.fitted = TunedPLS.concatenate(parts)
        self.remember(coefficients=self.fitted.coefficients, intercept=self.fitted.intercept)
        if self.task.classes:
            self.remember(sharpness=fit_inverse_temperature(self.fitted.held_out.mT, pack.y, pack.train))

    def _is_tall(self, pack: Pack) -> bool:
        """Return whether the table has so many rows that it is compressed before fitting.

        Compression is not possible if ``joint`` targets are missing in different rows.
        """
        if len(pack.x) <= TALL_ROWS:
            return False
        missing = pack.y.isnan()
        return not self.joint or bool((missing.any(1) == missing.all(1)).all())

    def _solve_tall(self, pack: Pack, spectra: Tensor, folds: Tensor) -> None:
        """Fit PLS to a table of very many rows, and store the coefficients as buffers.

        Each training set (member) in ``pack`` is fitted separately. So is each numeric target, unless ``joint`` is set.
        """
        groups = as_tensor(pack.samples.groups, folds.device) if self.choose_by == "groups" else None
        inner = pack.samples.inner_fold_count if self.choose else 0
        components = min(self.most, spectra.shape[2])
        fit = partial(
            fit_tall_pls, components=components, scale=self.preprocess.scale, inner=inner, groups=groups
        )
        targets = [pack.y] if self.joint or self.task.classes else pack.y.split(1, 1)
        by_member = [
            [fit(x, y, member_folds) for y in targets]
            for x, member_folds in zip(spectra.expand(len(folds), -1, -1), folds, strict=True)
        ]
        models = [TunedPLS.concatenate([model for model, _ in fits], dim=1) for fits in by_member]
        self.fitted = TunedPLS.concatenate(models)
        self.remember(coefficients=self.fitted.coefficients, intercept=self.fitted.intercept)
        if self.task.classes:
            self.remember(sharpness=torch.cat([factor for [(_, factor)] in by_member]))

    def forward(self, x: Tensor) -> Tensor:
        """Predict values or class probabilities (fits, rows, outputs) from raw spectra (rows, bands)."""
        scores = (self.coefficients @ self.preprocess.transform(x).squeeze(0).mT).mT + self.intercept[:, None]
        return (scores * self.sharpness[:, None, None]).softmax(-1) if self.task.classes else scores

    @autograd_enabled()
    def linear(self) -> tuple[Tensor, Tensor] | None:
        """Return the first fit's coefficients (bands, outputs) and intercepts on raw spectra.

        The result is None for classes, or if the preprocessing is not linear.
        """
        if self.task.classes or not self.preprocess.linear:
            return None
        zero = self.coefficients.new_zeros(1, len(self.task.bands))
        slopes = torch.autograd.functional.jacobian(lambda x: self.forward(x)[0, 0], zero)
        return slopes[:, 0].T, self.intercept[0]

    def diagnostics(self) -> dict[str, np.ndarray]:
        """Return each fit's chosen components, inner errors, VIP scores, coefficients and inner predictions."""
        shown = ("components", "inner_error", "vip", "coefficients", "held_out")
        return {name: getattr(self.fitted, name).cpu().numpy() for name in shown}


def _fill_folds_of_unlabelled_rows(pack: Pack, folds: Tensor) -> Tensor:
    """Return each fit's inner folds (fits, rows), with each row that has no target put in the fold of its group."""
    groups = pack.samples.groups
    by_group = np.full((groups.max() + 1, len(folds)), -1)
    np.maximum.at(by_group, groups, folds.T.cpu().numpy())
    return torch.where(pack.y.isnan().all(1), as_tensor(by_group[groups].T, folds.device), folds)


def _partition_sizes(members: Sequence[Member]) -> list[int]:
    """Return the lengths of the runs of consecutive fits (members) that share one division into outer folds."""
    starts = [index for index, (a, b) in enumerate(pairwise(members), 1) if a.outer is not b.outer]
    return np.diff([0, *starts, len(members)]).tolist()


class TunedPLS(NamedTuple):
    """PLS models at their chosen numbers of components. Every field starts with the axes (models, targets)."""

    coefficients: Tensor  # (…, bands) for x as it was given
    intercept: Tensor
    components: Tensor  # the number used, which is below the chosen one if the spectra have a lower rank
    inner_error: Tensor  # (…, components) RMSE on the inner folds; NaN where the count was fixed
    held_out: Tensor  # (…, rows) the inner folds' predictions; the fit's own if the count was fixed
    vip: Tensor  # (…, bands) for members that train on every row, else zero

    @classmethod
    def concatenate(cls, parts: list[TunedPLS], dim: int = 0) -> TunedPLS:
        """Join several results along the axis of training sets (``dim=0``) or the target axis (``dim=1``)."""
        if len(parts) == 1:
            return parts[0]
        return cls(*(torch.cat(field, dim) for field in zip(*parts, strict=True)))


def fit_tuned_pls(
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
    """Fit PLS to many training sets (members) at once, each with the best number of components on its inner folds.

    Args:
        x: (rows, bands) float64.
        y: (rows, targets), NaN where missing.
        folds: (members, rows) each training row's inner fold, and -1 for the other rows.
        components: The largest number of components to try.
        scale: Whether to autoscale spectra and targets.
        joint: Whether all targets share their components (PLS2), rather than each having its own (PLS1).
        inner: The number of inner folds. If it is 0, every member uses exactly ``components``.
        groups: (rows,) codes. If given, the choice minimises the error of the groups' means instead of the rows'.
        batches: The sizes of runs of members that come from one outer partition, and so share cross-products.
    """
    moments = Moments(x)
    origin = x.mean(0)
    basis = None
    if not scale and 2 * len(x) < x.shape[1]:  # without scaling, PLS is the same in any orthonormal basis
        basis, triangle = torch.linalg.qr(moments.x.T)
        moments = Moments(triangle.T)
    solver = _Solver(moments, basis, components, scale, joint, inner, groups)
    known = ~y.isnan()
    usable = known.any(1, keepdim=True).expand_as(known) if joint else known
    target_sets: dict[bytes, list[int]] = {}  # targets that can use the same rows are solved together
    for target, rows in enumerate(usable.T.cpu().numpy()):
        target_sets.setdefault(rows.tobytes(), []).append(target)
    parts = []
    for targets in target_sets.values():
        usable_rows = usable[:, targets[0]]
        values = torch.stack([y[:, target] for target in targets], 1)
        parts.append(solver.solve(values, folds, usable_rows, batches or [len(folds)]))
    order = torch.tensor(list(chain(*target_sets.values())), device=x.device).argsort()
    result = TunedPLS(*(field[:, order] for field in TunedPLS.concatenate(parts, 1)))
    result.intercept.sub_(result.coefficients @ origin)
    return result


@dataclass
class _Solver:
    """The table and the settings that all PLS fits of one :func:`fit_tuned_pls` call share."""

    moments: Moments
    # (bands, rows) if ``moments`` holds the spectra's coordinates in this orthonormal basis.
    basis: Tensor | None
    components: int
    scale: bool
    joint: bool
    inner: int
    groups: Tensor | None

    def solve(self, y: Tensor, folds: Tensor, usable: Tensor, batches: list[int]) -> TunedPLS:
        """Fit and tune PLS for every training set (member), on those of its rows that ``usable`` (rows,) marks.

        Each member needs ``inner + 1`` fits: one without each inner fold, and last one on all its training rows.
        ``folds`` (members, rows) has each training row's inner fold, and -1 for other rows. ``batches`` has the sizes
        of the runs of members that share cross-products.
        """
        left_out = torch.arange(self.inner + 1, device=folds.device)[:, None]
        train = usable & (folds[:, None] >= 0) & ((folds[:, None] != left_out) | (left_out == self.inner))
        vectors = 1 if self.joint else y.shape[1]
        parts: list[TunedPLS] = []
        for masks, batch_folds in zip(train.split(batches), folds.split(batches), strict=True):
            covariances = Covariances(self.moments, masks.flatten(0, 1), self.components, vectors)
            # Nothing is shared, so solve all members together.
            if covariances.block_products is None and not parts:
                covariances.train = train.flatten(0, 1)
                return self._solve_in_chunks(covariances, y, folds)
            parts.append(self._solve_in_chunks(covariances, y, batch_folds))
        return TunedPLS.concatenate(parts)

    def _solve_in_chunks(self, covariances: Covariances, y: Tensor, folds: Tensor) -> TunedPLS:
        """Fit and tune PLS for chunks of training sets that suit the device's cache or memory, and join the results."""
        rows, bands = self.moments.x.shape
        targets = y.shape[1]
        inner = self.inner
        path_bytes = 16 * targets * self.components * bands + covariances.fit_bytes
        budget = _CPU_CHUNK_BYTES if folds.device.type == "cpu" else gpu_batch_bytes() // 2
        chunk_size = budget // ((inner + 1) * path_bytes + 12 * rows * targets * self.components)
        # Without precomputed XᵀX, every chunk reads all the spectra. That is efficient only for enough vectors.
        if covariances.block_products is None:
            chunk_size = max(
                chunk_size, min(16 * budget // path_bytes, _FULL_SPEED_VECTORS // targets) // (inner + 1)
            )

        def solve_chunk(members: slice) -> TunedPLS:
            fits = slice(members.start * (inner + 1), members.stop * (inner + 1))
            path = pls_path(self.moments, covariances, fits, y, self.components, self.scale, self.joint)
            return self._choose_components(path, y, folds[members])

        # A large table's products use all cores. A small one's do not, so each core takes a chunk.
        members_per_thread = math.ceil(len(folds) / torch.get_num_threads())
        if (
            folds.device.type == "cpu"
            and rows * bands <= CACHE_FLOATS
            and members_per_thread * (inner + 1) * targets >= _FULL_SPEED_VECTORS // 2
        ):
            chunks = even_slices(len(folds), max(1, min(chunk_size, members_per_thread)))
            return TunedPLS.concatenate(parallel_map(solve_chunk, chunks, folds.device))
        return TunedPLS.concatenate(
            [solve_chunk(members) for members in even_slices(len(folds), max(1, chunk_size))]
        )

    def _choose_components(self, path: PLSPath, y: Tensor, folds: Tensor) -> TunedPLS:
        """Choose the number of components for each training set (member) by its inner folds, and return the models.

        ``path`` holds ``inner + 1`` fits for each member, of which the last is on all its training rows.
        """
        path = PLSPath(*(field.unflatten(0, (-1, self.inner + 1)) for field in path))
        full_fit = PLSPath(*(field[:, -1] for field in path))
        chosen = torch.full_like(full_fit.y_mean, self.components - 1, dtype=torch.long)
        error = torch.full_like(full_fit.offsets, torch.nan)
        if self.inner:
            predicted = self._inner_predictions(path, folds)
            error = self._mean_squared_error(predicted, y, folds >= 0)
            score = error
            if self.joint:
                weight = full_fit.variance[..., None] if self.scale else torch.ones_like(error)
                score = (error / weight).nan_to_num(0, 0).sum(1, keepdim=True).expand_as(error)
            chosen = score.argmin(-1)
        used = torch.arange(self.components, device=y.device) <= chosen[..., None]
        coefficients = (used[:, :, None].to(y.dtype) @ full_fit.steps)[:, :, 0]
        intercept = full_fit.y_mean - (full_fit.offsets * used).sum(-1)
        if self.inner:
            held_out = predicted.take_along_dim(chosen[:, None, :, None], -1)[..., 0].mT
        else:
            held_out = coefficients @ self.moments.x.T + intercept[..., None]
        coefficients = self._to_bands(coefficients)
        importance = torch.zeros_like(coefficients)
        uses_all_rows = ((folds >= 0) | y.isnan().all(1)).all(1)
        if uses_all_rows.any():
            steps = self._to_bands(full_fit.steps[uses_all_rows] * full_fit.std[uses_all_rows, None, None])
            importance[uses_all_rows] = vip(steps, (full_fit.explained * used)[uses_all_rows])
        count = (used & (full_fit.explained > 0)).sum(-1)
        return TunedPLS(coefficients, intercept, count, error.sqrt(), held_out, importance)

    def _inner_predictions(self, path: PLSPath, folds: Tensor) -> Tensor:
        """Predict each training row by the inner fit that left it out, at every number of components.

        The result is (members, rows, targets, components). A member is one training set, with its own inner ``folds``.
        """
        members, rows = folds.shape
        predicted = path.steps.new_zeros(members, rows + 1, *path.offsets.shape[2:])
        member = torch.arange(members, device=folds.device)[:, None]
        x = self.moments.x
        chunk_rows = max(64, CACHE_FLOATS // (members * x.shape[1])) if x.device.type == "cpu" else rows
        for fold in range(self.inner):
            index, real = padded_rows(folds == fold)
            steps = path.steps[:, fold].flatten(1, 2).mT
            chunks = [embedding(chunk, x) @ steps for chunk in index.split(chunk_rows, 1)]
            terms = torch.cat(chunks, 1).unflatten(-1, predicted.shape[2:])
            terms -= path.offsets[:, fold, None]
            terms.cumsum_(-1).add_(path.y_mean[:, fold, None, :, None])
            predicted[member, torch.where(real, index, rows)] = (
                terms  # an extra last row receives the padding
            )
        return predicted[:, :rows]

    def _mean_squared_error(self, predicted: Tensor, y: Tensor, train: Tensor) -> Tensor:
        """Return the mean squared error (training sets, targets, components) of the rows that ``train`` marks.

        If ``self.groups`` is set, it is the error of the groups' means.
        """
        known = (train[..., None] & ~y.isnan())[..., None]
        residual = (predicted - torch.where(known, y[..., None], 0)).mul_(known)
        if self.groups is not None:
            count = int(self.groups.max()) + 1
            total, size = (
                group_sums(values.transpose(0, 1), self.groups, count).transpose(0, 1)
                for values in (residual, known.to(y.dtype))
            )
            residual = total / size.clamp(min=1)
            known = size > 0
        return residual.square_().sum(1) / known.sum(1).clamp(min=1)

    def _to_bands(self, vectors: Tensor) -> Tensor:
        """Convert vectors from the solver's reduced basis, if it has one, back to one value per band."""
        return vectors if self.basis is None else vectors @ self.basis.T


def fit_tall_pls(
    x: Tensor, y: Tensor, folds: Tensor, components: int, *, scale: bool, inner: int, groups: Tensor | None
) -> tuple[TunedPLS, Tensor]:
    """Fit one PLS2 model to a table of very many rows, without copying the table.

    The number of components is chosen on a sample of the rows. The final fit is exact: it uses a few synthetic rows
    with the means and covariances of all training rows. The arguments are those of :func:`fit_tuned_pls`, but ``folds``
    is (rows,), and a row must have either all targets or none.

    Returns:
        The model, with an empty ``held_out``, and the factor on its class scores before the softmax (for classes).
    """
    rows = ((folds >= 0) & ~y[:, 0].isnan()).nonzero()[:, 0]
    drawn = np.sort(np.random.default_rng(0).permutation(len(rows))[:TUNING_ROWS])
    sample = rows[torch.as_tensor(drawn, device=x.device)]
    fit = partial(fit_tuned_pls, scale=scale, joint=True)
    sample_groups = None if groups is None else groups[sample]
    tuned = fit(x[sample], y[sample], folds[None, sample], components, inner=inner, groups=sample_groups)
    inverse_temperature = fit_inverse_temperature(tuned.held_out.mT, y[sample], folds[None, sample] >= 0)

    compressed = compress_keeping_moments(lambda chunk: torch.cat([x[chunk], y[chunk]], 1), rows)
    count = max(1, int(tuned.components.max())) if inner else components
    compressed_x, compressed_y = compressed.split([x.shape[1], y.shape[1]], 1)
    final = fit(compressed_x, compressed_y, folds.new_zeros(1, len(compressed)), count, inner=0)
    final = final._replace(inner_error=tuned.inner_error, held_out=final.held_out[..., :0])
    return final, inverse_temperature


class Covariances:
    """Multiplies vectors by the centred XᵀX of many subsets of one table's rows, in the quicker of two ways.

    For a wide table, Xᵀ(Xv) is computed from the spectra, in two matrix products for all fits. A tall table is cut
    into blocks of rows that are all inside or all outside each subset. Each block's XᵀX is computed once, and a
    fit's XᵀX is the sum over its blocks.

    Args:
        moments: Holds the spectra X.
        train: (fits, rows) bool, the subsets.
        products: How many multiplications each fit will need.
        vectors: How many vectors each multiplication has.
    """

    def __init__(self, moments: Moments, train: Tensor, products: int, vectors: int) -> None:
        """Precompute XᵀX for blocks of rows, if that is estimated to be quicker than computing Xᵀ(Xv) each time."""
        self.x = moments.x
        self.train = train
        fits, rows = train.shape
        bands = self.x.shape[1]
        self.block_products: Tensor | None = None
        self.fit_bytes = 16 * vectors * rows
        spectra_cost = 2 * fits * products * vectors * rows * (bands + 4 * _MATVEC_COST)
        blocks_cost = (rows + fits * products * (vectors + _MATVEC_COST)) * bands**2
        if blocks_cost > spectra_cost:
            return
        # Rows that are in exactly the same subsets form a block.
        packed = np.ascontiguousarray(np.packbits(train.cpu().numpy(), axis=0).T)
        patterns = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first_rows, block_of_row, sizes = np.unique(
            patterns, return_index=True, return_inverse=True, return_counts=True
        )
        count = len(sizes)
        if blocks_cost + fits * count * bands**2 > spectra_cost or 8 * count * bands**2 > _MAX_BLOCK_BYTES:
            return
        self.uses_block = train[:, torch.as_tensor(first_rows, device=train.device)].to(self.x.dtype)
        self.block_products = self.x.new_empty(count, bands, bands)
        self.fit_bytes = 8 * bands**2
        order = torch.as_tensor(block_of_row.argsort(kind="stable"), device=train.device)
        for block_product, block_rows in zip(self.block_products, order.split(sizes.tolist()), strict=True):
            block = self.x.index_select(0, block_rows)
            torch.mm(block.T, block, out=block_product)

    def product_for(self, fits: slice, mean: Tensor) -> Product:
        """Return the function that multiplies vectors by the centred XᵀX of these fits.

        ``mean`` (fits, bands) holds each fit's column means.
        """
        train = self.train[fits, None].to(self.x.dtype)
        if self.block_products is not None:
            matrices = torch.tensordot(self.uses_block[fits], self.block_products, 1)
            matrices.baddbmm_(mean[..., None], mean[:, None] * train.sum(-1, keepdim=True), alpha=-1)
            return lambda vectors: torch.bmm(vectors, matrices)

        row_weights = (train / train.sum(-1, keepdim=True).clamp(min=1)).mT
        x_transposed = self.x.T

        def product(vectors: Tensor) -> Tensor:
            """Return Xᵀ(Xv) for each fit's vectors v, with the scores Xv centred on that fit's training rows."""
            flat = vectors.flatten(0, 1)
            # Both forms give the same scores. The first is a third faster on a CPU.
            scores = (self.x @ flat.T).T.contiguous() if flat.device.type == "cpu" else flat @ x_transposed
            by_fit = scores.view(*vectors.shape[:2], -1)
            by_fit.sub_(torch.bmm(by_fit, row_weights)).mul_(train)
            return (scores @ self.x).view_as(vectors)

        return product


class PLSPath(NamedTuple):
    """PLS fits at every number of components.

    The prediction with ``a`` components is ``y_mean + Σ_{i<a} (x · steps[i] - offsets[i])``.
    """

    steps: Tensor  # (fits, targets, components, bands), in the units of x and y
    offsets: Tensor  # (fits, targets, components)
    y_mean: Tensor  # (fits, targets)
    explained: Tensor  # (fits, targets, components) each component's sum of squares
    std: Tensor  # (fits, bands) what each band was divided by
    variance: Tensor  # (fits, targets)


def pls_path(
    moments: Moments,
    covariances: Covariances,
    fits: slice,
    y: Tensor,
    components: int,
    scale: bool,
    joint: bool,
) -> PLSPath:
    """Fit PLS at every number of components up to ``components``, on several subsets of the rows.

    Args:
        moments: Holds the spectra.
        covariances: Holds the subsets, as ``train``.
        fits: Which of the subsets to fit.
        y: (rows, targets). Only ``joint`` fits may have missing values (NaN) in their training rows.
        scale: Autoscale spectra and targets, as scikit-learn's ``scale=True`` does.
        joint: One set of components for all targets (PLS2), rather than one each (PLS1).
    """
    x = moments.x
    train = covariances.train[fits]
    mean, variance = moments(train)
    gain = inverse_sd(variance, scale)[:, None]
    deviations, y_mean, y_variance = centre_targets(y, train)
    y_gain = inverse_sd(y_variance, scale)
    xy = (deviations @ x) * gain * y_gain[..., None]
    product = covariances.product_for(fits, mean)
    trace = (variance * gain[:, 0].square()).sum(-1) * (train.sum(-1) - 1)
    rotations, q, tt = _extract_components(
        lambda r: product(r * gain).mul_(gain), xy[:, None] if joint else xy[:, :, None], components, trace
    )
    rotations *= gain[:, None]
    known = train[:, None] & ~y.T.isnan()
    if joint and (known != train[:, None]).any():
        steps, offsets, explained = _regress_on_own_rows(
            x, (rotations * (tt > 0)[..., None])[:, 0], deviations, known
        )
    else:
        q = q.mT.flatten(1, 2) * inverse_sd(y_gain.square())[..., None]  # (fits, targets, components)
        steps = rotations * q[..., None] if joint else rotations.mul_(q[..., None])
        offsets = torch.einsum("ftab,fb->fta", steps, mean)
        explained = q.square() * tt
    return PLSPath(steps, offsets, y_mean, explained, inverse_sd(gain[:, 0].square()), y_variance)


def _extract_components(product: Product, xy: Tensor, count: int, trace: Tensor) -> tuple[Tensor, ...]:
    """Compute ``count`` PLS components one after another, by the kernel algorithm of Dayal and MacGregor.

    Args:
        product: Multiplies vectors by each fit's XᵀX.
        xy: (fits, models, targets, bands) the cross-products YᵀX. It is deflated in place. PLS1 has one model for
            each target, and PLS2 has one model for all.
        trace: (fits,) the trace of XᵀX.

    Returns:
        The rotations r (fits, models, count, bands), the target loadings q (fits, models, count, targets) and the
        scores' sums of squares tᵀt (fits, models, count). Once a model has used up the rank of its spectra or all
        its covariance, its further q and tᵀt are zero.
    """
    fits, models, targets, bands = xy.shape
    xy = xy.flatten(0, 1)
    min_tt = (1e-15 * trace[:, None]).expand(-1, models).reshape(-1, 1, 1)  # less is rounding error
    rotations, loadings = (xy.new_empty(len(xy), count, bands) for _ in range(2))
    # These three are views, so they follow the changes that the loop makes in place.
    rotations_by_fit = rotations.unflatten(0, (fits, models)).unbind(2)
    loading_columns = loadings.mT
    yx = xy.mT
    qs, tts = [], []
    for a, (r, loading) in enumerate(zip(rotations.split(1, 1), loadings.split(1, 1), strict=True)):
        # For several targets, w is the leading singular vector of the cross-products.
        w = xy if targets == 1 else torch.bmm(torch.linalg.eigh(torch.bmm(xy, yx))[1][..., -1:].mT, xy)
        norm = torch.linalg.vector_norm(w, dim=-1, keepdim=True)
        if a == 0:
            min_norm = 1e-14 * norm  # less is rounding error
            exhausted = norm == 0
        torch.div(w, norm.masked_fill_(norm <= min_norm, torch.inf), out=r)
        if a:
            r -= torch.bmm(torch.bmm(r, loading_columns[..., :a]), rotations[:, :a])
        p = product(rotations_by_fit[a]).view_as(r)  # not yet divided by tᵀt
        r_column = r.mT
        tt = torch.bmm(p, r_column)
        exhausted |= tt <= min_tt
        tts.append(tt.masked_fill_(exhausted, torch.inf))
        qs.append(torch.bmm(xy, r_column).div_(tt))
        xy.addcmul_(qs[-1], p, value=-1)
        torch.div(p, tt, out=loading)
    q = torch.cat(qs, -1).mT
    tt = torch.cat(tts, -1).nan_to_num(torch.nan, 0)[:, 0]
    return tuple(field.unflatten(0, (fits, models)) for field in (rotations, q, tt))


def _regress_on_own_rows(
    x: Tensor, rotations: Tensor, deviations: Tensor, known: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Regress each target on the shared PLS2 scores, using only the rows where that target is ``known``.

    The scores are not orthogonal on those rows. A Cholesky factor makes them so, one component after another.
    ``rotations`` turn the spectra ``x`` into scores, and ``deviations`` are the centred targets.

    Returns:
        The fields ``steps``, ``offsets`` and ``explained`` of a :class:`PLSPath`.
    """
    scores = (rotations @ x.T)[:, None]
    known = known[:, :, None]
    centre = (scores * known).sum(-1, keepdim=True) / known.sum(-1, keepdim=True).clamp(min=1)
    scores = (scores - centre) * known
    gram = scores @ scores.mT
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal.copy_(torch.where(diagonal > 0, diagonal * (1 + 1e-12), 1))
    factor = torch.linalg.cholesky(gram)
    q, rotations, centre = (
        torch.linalg.solve_triangular(factor, right, upper=False)
        for right in (scores @ deviations[..., None], rotations[:, None], centre)
    )
    return rotations * q, (centre * q)[..., 0], q[..., 0].square()


def vip(steps: Tensor, explained: Tensor) -> Tensor:
    """Return each band's variable importance in projection (VIP), of shape (..., bands).

    ``steps`` (..., components, bands) are each component's coefficients on the scaled bands, and ``explained`` (...,
    components) is the sum of squares that it explains. Orthonormalising the steps gives PLS's weights.
    """
    weights = torch.linalg.qr(steps.mT).Q
    share = explained / explained.sum(-1, keepdim=True).clamp(min=1e-300)
    return (steps.shape[-1] * (weights.square() @ share[..., None])[..., 0]).sqrt()
