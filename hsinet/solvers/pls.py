"""Partial least squares (PLS1, PLS2 and PLS-DA) for a pack of members, each choosing its count of components.

One pass gives every component count, for many row subsets at once.
The recursion is the improved kernel algorithm of Dayal and MacGregor (1997), J. Chemometrics 11: 73-85, which
gives the same model as NIPALS. Symbols follow that paper: weights w, rotations r, loadings p and q, scores t.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from hsinet.errors import one_of, whole
from hsinet.idle import IdleRule, Use
from hsinet.numerics.arrays import (
    CHOOSING_ROWS,
    TALL_ROWS,
    Moments,
    centre_targets,
    even_slices,
    inverse_sd,
    padded_rows,
    same_moments,
)
from hsinet.numerics.execution import (
    CACHE_FLOATS,
    as_tensor,
    card_bytes,
    group_sums,
    ordinary_autograd,
    side_by_side,
)
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.blend import common_factor
from hsinet.solvers.model import Pack, TorchModel

MAX_COMPONENTS = 200
_CPU_CHUNK_BYTES = 48 * 2**20  # fits are solved a few at a time, so that their arrays stay near the cache
_VECTORS = 96  # enough for a matrix product to run at full speed
Product = Callable[[Tensor], Tensor]  # (fits, vectors, bands) to the same shape
_PIECE_BYTES = 2**30
_MATVEC_COST = 12  # a matrix-vector product waits for memory: so many times a matrix product, per operation


class PLSModel(TorchModel):
    """Partial least squares. :class:`hsinet.models.PLS` describes the arguments."""

    coefficients: Tensor  # (members, outputs, bands)
    intercept: Tensor  # (members, outputs)
    sharpness: Tensor  # (members,) turns PLS-DA's scores into probabilities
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
        self.most = whole("model.max_components", max_components, most=MAX_COMPONENTS)
        if components is not None:
            self.most = whole("model.components", components, most=MAX_COMPONENTS)
        self.joint = one_of("model.joint", joint, (True, False))
        self.choose_by = one_of("model.choose_by", choose_by, ("rows", "groups"))

    @classmethod
    def uses_inner_folds(cls, use: Use) -> bool:
        return use["model.components"] is None

    def solve(self, pack: Pack) -> None:
        shaped = self.preprocess.fit_transform(pack.x, pack.train)
        folds = pack.inner_folds() if self.choose else pack.train.long() - 1
        if self._is_tall(pack):
            self._solve_tall(pack, shaped, folds)
            return
        if self.choose and not pack.samples.known.all():  # rows without one go with their group
            groups = pack.samples.groups
            by_group = np.full((groups.max() + 1, len(folds)), -1)
            np.maximum.at(by_group, groups, folds.T.cpu().numpy())
            folds = torch.where(pack.y.isnan().all(1), as_tensor(by_group[groups].T, folds.device), folds)
        starts = [at for at, (a, b) in enumerate(pairwise(pack.members), 1) if a.outer is not b.outer]
        batches = np.diff([0, *starts, len(pack.members)]).tolist()  # runs of one outer partition's members
        sharing = len(shaped) == 1 and shaped.shape[1] > shaped.shape[2] / 2  # wide tables form no XᵀX
        parts = [
            tuned_pls(
                x,
                pack.y,
                inner_folds,
                min(self.most, x.shape[1], len(x) - 1),
                scale=self.preprocess.scale,
                joint=self.joint or bool(self.task.classes),
                groups=as_tensor(pack.samples.groups, x.device) if self.choose_by == "groups" else None,
                batches=batches if sharing else None,
                inner=pack.samples.inner_fold_count if self.choose else 0,
            )
            for x, inner_folds in zip(shaped, folds.chunk(len(shaped)), strict=True)
        ]
        self.fitted = fitted = TunedPLS.joined(parts)
        self.remember(coefficients=fitted.coefficients, intercept=fitted.intercept)
        if self.task.classes:
            self.remember(sharpness=common_factor(fitted.held_out.mT, pack.y, pack.train))

    def _is_tall(self, pack: Pack) -> bool:
        """Whether the rows are very many. Joint targets with gaps of their own cannot be reduced to a few."""
        if len(pack.x) <= TALL_ROWS:
            return False
        gaps = pack.y.isnan()
        return not self.joint or bool((gaps.any(1) == gaps.all(1)).all())

    def _solve_tall(self, pack: Pack, shaped: Tensor, folds: Tensor) -> None:
        groups = as_tensor(pack.samples.groups, folds.device) if self.choose_by == "groups" else None
        inner, most = pack.samples.inner_fold_count if self.choose else 0, min(self.most, shaped.shape[2])
        targets = [pack.y] if self.joint or self.task.classes else pack.y.split(1, 1)
        members = [
            [
                tall_pls(x, y, its_folds, most, scale=self.preprocess.scale, inner=inner, groups=groups)
                for y in targets
            ]
            for x, its_folds in zip(shaped.expand(len(folds), -1, -1), folds, strict=True)
        ]
        self.fitted = TunedPLS.joined([TunedPLS.joined([fit for fit, _ in fits], 1) for fits in members])
        self.remember(coefficients=self.fitted.coefficients, intercept=self.fitted.intercept)
        if self.task.classes:
            self.remember(sharpness=torch.cat([factor for [(_, factor)] in members]))

    def forward(self, x: Tensor) -> Tensor:
        scores = (self.coefficients @ self.preprocess.transform(x).squeeze(0).mT).mT + self.intercept[:, None]
        return (scores * self.sharpness[:, None, None]).softmax(-1) if self.task.classes else scores

    @ordinary_autograd()
    def linear(self) -> tuple[Tensor, Tensor] | None:
        if self.task.classes or not self.preprocess.linear:
            return None
        zero = self.coefficients.new_zeros(1, len(self.task.bands))
        slopes = torch.autograd.functional.jacobian(lambda x: self.forward(x)[0, 0], zero)
        return slopes[:, 0].T, self.intercept[0]

    def diagnostics(self) -> dict[str, np.ndarray]:
        shown = ("components", "inner_error", "vip", "coefficients", "held_out")
        return {name: getattr(self.fitted, name).cpu().numpy() for name in shown}


class TunedPLS(NamedTuple):
    """A pack's PLS models at their chosen counts. Every field leads with (members, targets)."""

    coefficients: Tensor  # (…, bands) for x as it was given
    intercept: Tensor
    components: Tensor  # those really used: fewer than were chosen, where the spectra's rank runs out
    inner_error: Tensor  # (…, components) RMSE on the inner folds; NaN where the count was fixed
    held_out: Tensor  # (…, rows) the inner folds' predictions; the fit's own if the count was fixed
    vip: Tensor  # (…, bands) for members that train on every row, else zero

    @classmethod
    def joined(cls, parts: list[TunedPLS], dim: int = 0) -> TunedPLS:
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


class PLSPath(NamedTuple):
    """PLS fits at every component count. With a components: ``y_mean + Σ_{i<a} (x · steps[i] - offsets[i])``."""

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
    """Fit some of the masks in ``covariances``.

    Args:
        y: (rows, targets). Only ``joint`` fits may have gaps (NaN) in their training rows.
        scale: Autoscale spectra and targets, as scikit-learn's ``scale=True`` does.
        joint: One set of components for all targets (PLS2), rather than one each (PLS1).
    """
    x, train = moments.x, covariances.train[fits]
    mean, variance = moments(train)
    gain = inverse_sd(variance, scale)[:, None]
    deviations, y_mean, y_variance = centre_targets(y, train)
    y_gain = inverse_sd(y_variance, scale)
    xy = (deviations @ x) * gain * y_gain[..., None]
    product = covariances.of(fits, mean)
    total = (variance * gain[:, 0].square()).sum(-1) * (train.sum(-1) - 1)
    rotations, q, tt = _components(
        lambda r: product(r * gain).mul_(gain), xy[:, None] if joint else xy[:, :, None], components, total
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
        offsets, explained = torch.einsum("ftab,fb->fta", steps, mean), q.square() * tt
    return PLSPath(steps, offsets, y_mean, explained, inverse_sd(gain[:, 0].square()), y_variance)


def _components(product: Product, xy: Tensor, count: int, total: Tensor) -> tuple[Tensor, ...]:
    """Rotations (fits, models, count, bands), q (fits, models, count, targets) and tᵀt (fits, models, count).

    ``xy`` is (fits, models, targets, bands) and is deflated in place. ``total`` (fits,) is the trace of XᵀX.
    Once a model has used up the rank of its spectra or all its covariance, its further q and tᵀt are zero.
    """
    fits, models, targets, bands = xy.shape
    xy, least = xy.flatten(0, 1), (1e-15 * total[:, None]).expand(-1, models).reshape(-1, 1, 1)
    rotations, loadings = (xy.new_empty(len(xy), count, bands) for _ in range(2))
    by_fit, columns, yx = rotations.unflatten(0, (fits, models)).unbind(2), loadings.mT, xy.mT
    qs, tts = [], []
    for a, (r, loading) in enumerate(zip(rotations.split(1, 1), loadings.split(1, 1), strict=True)):
        w = xy if targets == 1 else torch.bmm(torch.linalg.eigh(torch.bmm(xy, yx))[1][..., -1:].mT, xy)
        size = torch.linalg.vector_norm(w, dim=-1, keepdim=True)
        if a == 0:
            floor, spent = 1e-14 * size, size == 0
        torch.div(w, size.masked_fill_(size <= floor, torch.inf), out=r)
        if a:
            r -= torch.bmm(torch.bmm(r, columns[..., :a]), rotations[:, :a])
        p, across = product(by_fit[a]).view_as(r), r.mT
        tt = torch.bmm(p, across)
        spent |= tt <= least
        tts.append(tt.masked_fill_(spent, torch.inf))
        qs.append(torch.bmm(xy, across).div_(tt))
        xy.addcmul_(qs[-1], p, value=-1)
        torch.div(p, tt, out=loading)
    q, tt = torch.cat(qs, -1).mT, torch.cat(tts, -1).nan_to_num(torch.nan, 0)[:, 0]
    return tuple(field.unflatten(0, (fits, models)) for field in (rotations, q, tt))


def _regress_on_own_rows(
    x: Tensor, rotations: Tensor, deviations: Tensor, known: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """PLS2 with gaps: the components are shared, and each target meets them on its own rows alone.

    The scores are not orthogonal on those rows. A Cholesky factor makes them so, one component after another.
    """
    scores, known = (rotations @ x.T)[:, None], known[:, :, None]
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
    """Variable importance in projection (..., bands), from steps (..., components, bands) in scaled units.

    The rotations span the weights one by one, so orthonormalising the steps gives the weights back.
    """
    weights = torch.linalg.qr(steps.mT).Q
    share = explained / explained.sum(-1, keepdim=True).clamp(min=1e-300)
    return (steps.shape[-1] * (weights.square() @ share[..., None])[..., 0]).sqrt()
