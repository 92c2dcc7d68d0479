"""Linear discriminant analysis with a shrunk covariance (Friedman 1989, JASA 84: 165-175)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import embedding, one_hot

from hsinet.errors import InputError, check_number
from hsinet.evaluation.study import Task
from hsinet.idle import ConfigContext
from hsinet.numerics.arrays import (
    CHUNK_ROWS,
    TALL_ROWS,
    TUNING_ROWS,
    compress_keeping_moments,
    compress_keeping_products,
    gram,
    padded_rows,
    standardise_columns,
)
from hsinet.numerics.execution import CACHE_FLOATS, as_tensor, batch_slices, parallel_map
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import OneByOneModel, State, TrainingSet
from hsinet.solvers.ridge import CHOLESKY_COPIES, multiply_each, ridge_weights

#: The shrinkages that are tried: the weight of the identity matrix in the covariance.
SHRINKAGES = (0.9, 0.5, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6, 1e-7)
_CLASS_QUANTILES = (0.2, 0.4, 0.6, 0.8)  # the quantiles at which a numeric target is cut into classes
#: A variance below this fraction of the mean within-class variance counts as zero. It is MASS::lda's tolerance squared.
_SINGULAR_VARIANCE = 1e-8


class LDAModel(OneByOneModel):
    """Linear discriminant analysis. :class:`hsinet.models.LDA` describes the arguments."""

    joint = False
    is_random = False

    def __init__(self, preprocess: Preprocess | None = None, shrinkage: float | None = None) -> None:
        super().__init__(preprocess)
        self.shrinkage = None if shrinkage is None else check_number("model.shrinkage", shrinkage, below=1)

    @classmethod
    def uses_inner_folds(cls, use: ConfigContext) -> bool:
        """Return whether inner folds are needed, which is so if the shrinkage must be chosen."""
        return use["model.shrinkage"] is None

    def check_for_commands(self, task: Task) -> None:
        """Raise ``InputError`` if the target holds numbers, since choosing LDA for those is probably a mistake."""
        if not task.classes:
            raise InputError(
                f"model=lda predicts classes, but {task.targets[0]!r} holds numbers. "
                "Add task=classification if they are class codes, or choose another model."
            )

    def learn(self, train: TrainingSet) -> State:
        """Fit LDA. A numeric target is first cut into five classes, whose mean values are stored as ``levels``."""
        if self.task.classes:
            return self._fit_classes(train)
        values = train.y[:, 0].contiguous()
        classes = one_hot(
            torch.bucketize(values, values.quantile(values.new_tensor(_CLASS_QUANTILES))),
            len(_CLASS_QUANTILES) + 1,
        )
        levels = classes.T.to(values.dtype) @ train.y / classes.sum(0).clamp(min=1)[:, None]
        return self._fit_classes(replace(train, y=classes.to(values.dtype))) | {"levels": levels}

    def answer(self, state: State, x: Tensor) -> Tensor:
        """Predict class probabilities or, for a numeric target, the classes' mean values weighted by them."""
        probabilities = torch.addmm(state["intercepts"], x - state["mean"], state["slopes"]).softmax(1)
        return probabilities if self.task.classes else probabilities @ state["levels"]

    def _fit_classes(self, train: TrainingSet) -> State:
        """Fit LDA to one-hot targets, and return the spectra's mean with the classes' slopes and intercepts."""
        tall = len(train.x) > TALL_ROWS
        shrinkage = self.shrinkage
        if shrinkage is None:
            shrinkage = self._choose_shrinkage(train.sample(TUNING_ROWS) if tall else train)
        if tall:
            compressed = compress_keeping_moments(
                train.x.__getitem__, torch.arange(len(train.x), device=train.x.device)
            )
            _, mean, gain = standardise_columns(compressed, self.preprocess.scale)
            slopes, intercepts = tall_discriminants(train.x, train.y, mean, gain, shrinkage)
        else:
            x, mean, gain = standardise_columns(train.x, self.preprocess.scale)
            slopes, intercepts = discriminants(x, train.y, [shrinkage])
        return {"mean": mean, "slopes": slopes[0] * gain[:, None], "intercepts": intercepts[0]}

    def _choose_shrinkage(self, train: TrainingSet) -> float:
        """Return the shrinkage with the lowest Brier score on the inner folds, or the largest if there is one fold."""
        if len(train.sizes) < 2:
            return SHRINKAGES[0]
        rows, bands = train.x.shape
        device = train.x.device
        folds = as_tensor(train.folds, device)

        def brier_scores(batch: slice) -> Tensor:
            """Return each shrinkage's Brier score, summed over the held-out rows of a batch of folds."""
            held_out = folds == folds.unique()[batch, None]
            train_rows, is_train = padded_rows(~held_out)
            test_rows, is_test = padded_rows(held_out)
            x, mean, gain = standardise_columns(
                embedding(train_rows, train.x), self.preprocess.scale, real=is_train
            )
            slopes, intercepts = discriminants(x, train.y[train_rows] * is_train[..., None], SHRINKAGES)
            test_x = (embedding(test_rows, train.x) - mean[:, None]) * gain[:, None]
            errors = (multiply_each(test_x, slopes) + intercepts).softmax(-1) - train.y[test_rows][:, None]
            return (errors.square() * is_test[:, None, :, None]).sum((0, 2, 3))

        fold_bytes = 8 * (CHOLESKY_COPIES * len(SHRINKAGES) * min(rows, bands) ** 2 + 4 * rows * bands)
        batches = batch_slices(len(train.sizes), fold_bytes, device, CACHE_FLOATS // (rows * bands))
        scores = torch.stack(parallel_map(brier_scores, batches, device)).sum(0)
        return SHRINKAGES[int(scores.argmin())]


def _split_by_class(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the class means (..., bands, classes), and each row minus its class's mean (..., rows, bands)."""
    means = (y.mT @ x).mT / y.sum(-2, keepdim=True).clamp(min=1)
    return means, (y @ -means.mT).add_(x)


def discriminants(x: Tensor, y: Tensor, shrinkages: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Fit LDA at each shrinkage s, and return the slopes and intercepts of the classes' log posteriors.

    The covariance is ``(1 - s) W + s mean(diag W) I``, with W pooled within classes (n - classes). Priors are the
    classes' shares of the rows. At s = 0, directions in which no class varies are ignored.

    Args:
        x: (..., rows, bands), centred.
        y: (..., rows, classes), one-hot. A row that pads a batch is zero in both ``x`` and ``y``.

    Returns:
        Slopes (..., shrinkages, bands, classes) and intercepts (..., shrinkages, 1, classes).
    """
    return _discriminants_from_deviations(*_split_by_class(x, y), y, shrinkages)


def tall_discriminants(
    x: Tensor, y: Tensor, mean: Tensor, gain: Tensor, shrinkage: float
) -> tuple[Tensor, Tensor]:
    """Return LDA's slopes and intercepts for ``(x - mean) * gain``, without copying the very many rows of ``x``.

    The shapes are those of :func:`discriminants`, with one shrinkage.
    """
    means = (y.T @ x) / y.sum(0).clamp(min=1)[:, None]
    chunks = zip(x.split(CHUNK_ROWS), y.split(CHUNK_ROWS), strict=True)
    within = compress_keeping_products((spectra - classes @ means) * gain for spectra, classes in chunks)
    centred = ((means - mean) * gain).T * y.any(0)
    return _discriminants_from_deviations(centred, within, y, [shrinkage])


def _discriminants_from_deviations(
    means: Tensor, within: Tensor, y: Tensor, shrinkages: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return LDA's slopes and intercepts, from the class means and the rows' deviations from them.

    ``means`` is (..., bands, classes). The deviations ``within`` (..., rows, bands) may be overwritten. The one-hot
    ``y`` gives the class sizes.
    """
    counts = y.sum(-2, keepdim=True)
    rows = counts.sum(-1, keepdim=True)
    unshrunk = max(shrinkages) == 0
    if unshrunk:  # scale as MASS::lda does, which matters only if the covariance is singular
        within, _, gain = standardise_columns(within)
        means = means * gain[..., None]
    degrees_of_freedom = (rows - (counts > 0).sum(-1, keepdim=True)).clamp(min=1)
    variance = torch.linalg.matrix_norm(within, keepdim=True).square() / (
        degrees_of_freedom * within.shape[-1]
    )
    between = means.square().mean((-2, -1), keepdim=True).clamp(min=1e-300)
    # If the classes have no variance within them, the variance between them sets the scale.
    variance = torch.where(variance > 1e-20 * between, variance, between)
    within /= (degrees_of_freedom * variance).sqrt()
    slopes = _solve_unshrunk(within, means / variance, y) if unshrunk else None
    if slopes is None:
        solve = _solve_shrunk if min(shrinkages) >= _SINGULAR_VARIANCE else _solve_by_eigenvectors
        slopes = solve(within, means / variance, within.new_tensor(shrinkages))
    log_priors = (counts / rows).log().clamp(min=-1e300)
    intercepts = log_priors[..., None, :, :] - (slopes * means[..., None, :, :]).sum(-2, keepdim=True) / 2
    return slopes * gain[..., None, :, None] if unshrunk else slopes, intercepts


def _solve_shrunk(within: Tensor, means: Tensor, shrinkages: Tensor) -> Tensor:
    """Return ``((1 - s) withinᵀ within + s I)⁻¹ means`` for each shrinkage s.

    This is a ridge solve. With more bands than rows, Woodbury's identity reduces it to a rows × rows system.
    """
    strengths = shrinkages / (1 - shrinkages)
    shrinkages = shrinkages[:, None, None]
    if within.shape[-2] >= within.shape[-1]:
        return ridge_weights(gram(within.mT), means, strengths)[0] / (1 - shrinkages)
    duals = ridge_weights(gram(within), within @ means, strengths)[0]
    return (means[..., None, :, :] - multiply_each(within.mT, duals)) / shrinkages


def _solve_unshrunk(within: Tensor, means: Tensor, y: Tensor) -> Tensor | None:
    """Return the pseudo-inverse of ``withinᵀ within`` times ``means``, by a Cholesky factor.

    ``within`` has the rows' deviations from their class means, and ``y`` the one-hot classes. The result is None if
    ``within`` has a lower rank than its shape and the number of classes allow.
    """
    wide = within.shape[-2] < within.shape[-1]
    # Each class's deviations sum to zero. Adding y yᵀ fills that null space, and keeps the solution.
    products = gram(within).add_(y @ y.mT) if wide else gram(within.mT)
    floor = torch.diag(products.new_full(products.shape[-1:], _SINGULAR_VARIANCE))
    if torch.linalg.cholesky_ex(products - floor).info.any():
        return None
    factor = torch.linalg.cholesky(products)
    if not wide:
        return torch.cholesky_solve(means, factor)[..., None, :, :]
    duals = torch.cholesky_solve(torch.cholesky_solve(within @ means, factor), factor)
    return (within.mT @ duals)[..., None, :, :]


def _solve_by_eigenvectors(within: Tensor, means: Tensor, shrinkages: Tensor) -> Tensor:
    """Return ``((1 - s) withinᵀ within + s I)⁻¹ means`` for each shrinkage s, which may be tiny or zero.

    Principal axes whose variance is only rounding error count as having none. At s = 0 they are ignored.
    """
    wide = within.shape[-2] < within.shape[-1]
    shrinkages = shrinkages[:, None, None]
    values, vectors = torch.linalg.eigh(gram(within if wide else within.mT))
    kept = values > _SINGULAR_VARIANCE
    # If wide, the axes are withinᵀ @ vectors, which is never formed.
    vectors = vectors * torch.where(kept, values.rsqrt() if wide else 1, 0)[..., None, :]
    rotated = (vectors.mT @ (within @ means if wide else means))[..., None, :, :]
    null_precision = torch.where(shrinkages > 0, 1 / shrinkages, 0)  # along axes without variance
    variances = (1 - shrinkages) * values.clamp(min=_SINGULAR_VARIANCE)[..., None, :, None] + shrinkages
    coordinates = multiply_each(vectors, rotated * (1 / variances - null_precision))
    return (multiply_each(within.mT, coordinates) if wide else coordinates) + means[
        ..., None, :, :
    ] * null_precision
