"""Linear discriminant analysis with a shrunk covariance (Friedman 1989, JASA 84: 165-175)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import embedding, one_hot

from hsinet.errors import InputError, number
from hsinet.evaluation.study import Task
from hsinet.idle import Use
from hsinet.numerics.arrays import (
    CHOOSING_ROWS,
    PIECE_ROWS,
    TALL_ROWS,
    gram,
    padded_rows,
    same_moments,
    same_products,
    standardised,
)
from hsinet.numerics.execution import CACHE_FLOATS, as_tensor, batches, side_by_side
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import OneByOneModel, State, TrainingSet
from hsinet.solvers.ridge import CHOLESKY_COPIES, ridge_weights, times

SHRINKAGES = (0.9, 0.5, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6, 1e-7)
_CUTS = (0.2, 0.4, 0.6, 0.8)  # the quantiles at which a number is cut into classes
_SINGULAR = 1e-8  # of the mean within-class variance; the square of MASS::lda's tolerance


class LDAModel(OneByOneModel):
    """Linear discriminant analysis. :class:`hsinet.models.LDA` describes the arguments."""

    joint = False
    is_random = False

    def __init__(self, preprocess: Preprocess | None = None, shrinkage: float | None = None) -> None:
        super().__init__(preprocess)
        self.shrinkage = None if shrinkage is None else number("model.shrinkage", shrinkage, below=1)

    @classmethod
    def uses_inner_folds(cls, use: Use) -> bool:
        return use["model.shrinkage"] is None

    def check_for_commands(self, task: Task) -> None:
        if not task.classes:
            raise InputError(
                f"model=lda tells classes apart, but {task.targets[0]!r} holds numbers. "
                "Add task=classification if they are class codes, or choose another model."
            )

    def learn(self, train: TrainingSet) -> State:
        if self.task.classes:
            return self._discriminants(train)
        values = train.y[:, 0].contiguous()
        slices = one_hot(torch.bucketize(values, values.quantile(values.new_tensor(_CUTS))), len(_CUTS) + 1)
        levels = slices.T.to(values.dtype) @ train.y / slices.sum(0).clamp(min=1)[:, None]
        return self._discriminants(replace(train, y=slices.to(values.dtype))) | {"levels": levels}

    def answer(self, state: State, x: Tensor) -> Tensor:
        probabilities = torch.addmm(state["intercepts"], x - state["mean"], state["slopes"]).softmax(1)
        return probabilities if self.task.classes else probabilities @ state["levels"]

    def _discriminants(self, train: TrainingSet) -> State:
        tall, shrinkage = len(train.x) > TALL_ROWS, self.shrinkage
        if shrinkage is None:
            shrinkage = self._chosen(train.sample(CHOOSING_ROWS) if tall else train)
        if tall:
            few = same_moments(train.x.__getitem__, torch.arange(len(train.x), device=train.x.device))
            _, mean, gain = standardised(few, self.preprocess.scale)
            slopes, intercepts = tall_discriminants(train.x, train.y, mean, gain, shrinkage)
        else:
            x, mean, gain = standardised(train.x, self.preprocess.scale)
            slopes, intercepts = discriminants(x, train.y, [shrinkage])
        return {"mean": mean, "slopes": slopes[0] * gain[:, None], "intercepts": intercepts[0]}

    def _chosen(self, train: TrainingSet) -> float:
        if len(train.sizes) < 2:
            return SHRINKAGES[0]
        (rows, bands), device = train.x.shape, train.x.device
        folds = as_tensor(train.folds, device)

        def brier(run: slice) -> Tensor:
            held = folds == folds.unique()[run, None]
            (taught, real), (tested, counted) = padded_rows(~held), padded_rows(held)
            x, mean, gain = standardised(embedding(taught, train.x), self.preprocess.scale, real=real)
            slopes, intercepts = discriminants(x, train.y[taught] * real[..., None], SHRINKAGES)
            new = (embedding(tested, train.x) - mean[:, None]) * gain[:, None]
            errors = (times(new, slopes) + intercepts).softmax(-1) - train.y[tested][:, None]
            return (errors.square() * counted[:, None, :, None]).sum((0, 2, 3))

        fold_bytes = 8 * (CHOLESKY_COPIES * len(SHRINKAGES) * min(rows, bands) ** 2 + 4 * rows * bands)
        runs = batches(len(train.sizes), fold_bytes, device, CACHE_FLOATS // (rows * bands))
        return SHRINKAGES[int(torch.stack(side_by_side(brier, runs, device)).sum(0).argmin())]


def within_classes(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' means (..., bands, classes), and each row's deviation from its own (..., rows, bands)."""
    means = (y.mT @ x).mT / y.sum(-2, keepdim=True).clamp(min=1)
    return means, (y @ -means.mT).add_(x)


def discriminants(x: Tensor, y: Tensor, shrinkages: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Slopes (..., shrinkages, bands, classes) and intercepts (..., shrinkages, 1, classes) of the log posteriors.

    The covariance is ``(1 - s) W + s mean(diag W) I``, with W pooled within classes (n - classes). Priors are the
    classes' shares of the rows. At s = 0, directions in which no class varies are ignored.

    Args:
        x: (..., rows, bands), centred.
        y: (..., rows, classes), one-hot. A row that pads a batch is zero in both.
    """
    return _from_deviations(*within_classes(x, y), y, shrinkages)


def tall_discriminants(
    x: Tensor, y: Tensor, mean: Tensor, gain: Tensor, shrinkage: float
) -> tuple[Tensor, Tensor]:
    """:func:`discriminants` of ``(x - mean) * gain``, for very many rows, of which no copy is made."""
    means = (y.T @ x) / y.sum(0).clamp(min=1)[:, None]
    pieces = zip(x.split(PIECE_ROWS), y.split(PIECE_ROWS), strict=True)
    within = same_products((spectra - classes @ means) * gain for spectra, classes in pieces)
    centred = ((means - mean) * gain).T * y.any(0)
    return _from_deviations(centred, within, y, [shrinkage])


def _from_deviations(
    means: Tensor, within: Tensor, y: Tensor, shrinkages: Sequence[float]
) -> tuple[Tensor, Tensor]:
    counts = y.sum(-2, keepdim=True)
    rows = counts.sum(-1, keepdim=True)
    if (
        unshrunk := max(shrinkages) == 0
    ):  # as in MASS::lda; the scale matters only where the covariance is singular
        within, _, gain = standardised(within)
        means = means * gain[..., None]
    freedom = (rows - (counts > 0).sum(-1, keepdim=True)).clamp(min=1)
    variance = torch.linalg.matrix_norm(within, keepdim=True).square() / (freedom * within.shape[-1])
    between = means.square().mean((-2, -1), keepdim=True).clamp(min=1e-300)
    variance = torch.where(variance > 1e-20 * between, variance, between)
    within /= (freedom * variance).sqrt()
    slopes = _unshrunk(within, means / variance, y) if unshrunk else None
    if slopes is None:
        solve = _shrunk if min(shrinkages) >= _SINGULAR else _along_axes
        slopes = solve(within, means / variance, within.new_tensor(shrinkages))
    priors = (counts / rows).log().clamp(min=-1e300)
    intercepts = priors[..., None, :, :] - (slopes * means[..., None, :, :]).sum(-2, keepdim=True) / 2
    return slopes * gain[..., None, :, None] if unshrunk else slopes, intercepts


def _shrunk(within: Tensor, means: Tensor, shrinkages: Tensor) -> Tensor:
    """``((1 - s) withinᵀ within + s I)⁻¹ means``: a ridge, which on wide tables goes by Woodbury's identity."""
    strengths, shrinkages = shrinkages / (1 - shrinkages), shrinkages[:, None, None]
    if within.shape[-2] >= within.shape[-1]:
        return ridge_weights(gram(within.mT), means, strengths)[0] / (1 - shrinkages)
    duals = ridge_weights(gram(within), within @ means, strengths)[0]
    return (means[..., None, :, :] - times(within.mT, duals)) / shrinkages


def _unshrunk(within: Tensor, means: Tensor, y: Tensor) -> Tensor | None:
    """The pseudo-inverse of ``withinᵀ within`` times the means, if ``within`` has all the rank that it can have."""
    wide = within.shape[-2] < within.shape[-1]
    # Each class's deviations sum to zero. Filling that gap in a wide table's products changes no answer.
    products = gram(within).add_(y @ y.mT) if wide else gram(within.mT)
    floor = torch.diag(products.new_full(products.shape[-1:], _SINGULAR))
    if torch.linalg.cholesky_ex(products - floor).info.any():
        return None
    factor = torch.linalg.cholesky(products)
    if not wide:
        return torch.cholesky_solve(means, factor)[..., None, :, :]
    return (within.mT @ torch.cholesky_solve(torch.cholesky_solve(within @ means, factor), factor))[
        ..., None, :, :
    ]


def _along_axes(within: Tensor, means: Tensor, shrinkages: Tensor) -> Tensor:
    """:func:`_shrunk` along the principal axes, of which those that hold only rounding count as having no variance."""
    wide, shrinkages = within.shape[-2] < within.shape[-1], shrinkages[:, None, None]
    values, vectors = torch.linalg.eigh(gram(within if wide else within.mT))
    kept = values > _SINGULAR
    # If wide, the axes are withinᵀ @ vectors, which is never formed.
    vectors = vectors * torch.where(kept, values.rsqrt() if wide else 1, 0)[..., None, :]
    rotated = (vectors.mT @ (within @ means if wide else means))[..., None, :, :]
    beyond = torch.where(shrinkages > 0, 1 / shrinkages, 0)  # the inverse variance in directions that W lacks
    variances = (1 - shrinkages) * values.clamp(min=_SINGULAR)[..., None, :, None] + shrinkages
    along = times(vectors, rotated * (1 / variances - beyond))
    return (times(within.mT, along) if wide else along) + means[..., None, :, :] * beyond
