"""The kernel regressions that ``model=auto`` blends, one for each *view*: a pretreatment and range of the spectrum.

An ordinary view is a ridge regression with a linear or a Matérn ("curved") kernel, averaged over its penalties.

``effort=high`` adds *learnt* views: Gaussian processes that also learn their metric, which is either a weight for
each band or a set of directions. Their features are centred and scaled to a mean squared norm of 1, and their
targets are centred. The noise variance is relative to the kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.arrays import gram, principal_components, standardise_columns
from hsinet.numerics.execution import CACHE_FLOATS, batch_slices, group_sums, parallel_map
from hsinet.preprocessing.views import FINE, Treatment, View
from hsinet.solvers.blend import exponential_weights
from hsinet.solvers.ridge import (
    CHOLESKY_COPIES,
    dual_path,
    landmark_basis,
    multiply_each,
    primal_path,
    ridge_solve,
    squared_distances,
)

STRENGTHS = tuple(10.0**power for power in range(-7, 4))  # ridge penalties, for a kernel of unit variance
_INTERCEPT = 100.0  # added to the kernel; a constant this large acts as an almost unpenalised intercept
_MATERN_SCALE = 1 / 6  # multiplies squared distances, which are in units of the total variance
_CPU_BATCH_VIEWS = 8  # the most views in one batch on a CPU
#: How a view is solved: by its kernel among all rows, by its features' XᵀX, or by its kernel against landmark rows.
Form = Literal["dual", "primal", "landmarks"]
#: Multiplies (rows, columns) by the inverse square root of the errors' correlation between rows.
Whiten = Callable[[Tensor], Tensor]

# The search for a learnt view's metric.
_RPROP_STEPS = 20
_INITIAL_STEP = 0.4  # on a logarithmic scale
_MAX_STEP = 1.0
_INITIAL_NOISE = 1e-3
_JITTER = 1e-10  # relative to the kernel's diagonal; keeps its Cholesky factor from failing by rounding
_INITIAL_SQUARED_NORM = 0.3  # the features' mean squared norm when a Matérn kernel starts
_DIRECTION_ROUNDS = 2
_TINY = 1e-300  # a floor that avoids division by zero
_MAX_ROWS_FACTOR = 10  # a learnt view uses at most this many times ``metric_rows``, which bounds its cost


class Rows(NamedTuple):
    """The targets and the layout of one fit's training rows, which are sorted by inner fold."""

    y: Tensor  # (rows, outputs), centred
    groups: Tensor  # (rows,) codes
    sizes: Sequence[int]  # the number of rows in each inner fold
    support: Tensor  # the numbers of the rows against which a Matérn kernel is evaluated
    pooled: bool  # whether the outputs are classes, and so are scored together


class ViewFit(NamedTuple):
    """The fitted regression of one view (a pretreatment and range of the spectrum).

    It predicts ``inputs @ weights + offset``. The inputs are the features ``(x - mean) * gain`` or, for a Matérn
    kernel, their kernel values against the support rows.
    """

    mean: Tensor  # (features,)
    gain: Tensor  # (features,)
    weights: Tensor  # (features or support, outputs)
    offset: Tensor  # (outputs,)
    residuals: Tensor  # (rows, outputs), held out


def matern(x: Tensor, support: Tensor) -> Tensor:
    """Return the Matérn 3/2 kernel minus 1 (rows, support), between the points ``x`` and ``support``.

    The length scale is fixed and long. The fit is then close to a cubic spline, so the scale needs no tuning.
    """
    distance = squared_distances(x, support)
    if x.requires_grad:
        distance = (distance * _MATERN_SCALE + 1e-30).sqrt()
        return (1 + distance) * (-distance).exp() - 1
    distance = distance.mul_(_MATERN_SCALE).sqrt_()
    return distance.neg().exp_().mul_(distance.add_(1)).sub_(1)


def fit_views(views: Sequence[View], treated: Mapping[Treatment, Tensor], rows: Rows) -> list[ViewFit]:
    """Fit a ridge regression for each view (a pretreatment and range of the spectra), and return the fits in order.

    ``treated`` holds the training spectra (rows, columns) after each pretreatment. Similar views are solved in batches.
    """
    device = rows.y.device
    treatments = list(dict.fromkeys(view.treatment for view in views))
    # The table has a row for each feature, so that a batch gathers its features in one call. Row 0 is for padding.
    table = torch.cat([rows.y.new_zeros(1, len(rows.y)), *(treated[treatment].T for treatment in treatments)])
    first_features = accumulate((treated[treatment].shape[1] for treatment in treatments), initial=1)
    starts = dict(zip(treatments, first_features, strict=False))
    features = []  # each view's rows of the table
    for view in views:
        width = treated[view.treatment].shape[1]
        features.append(starts[view.treatment] + np.arange(width)[view.span(width)])

    def fit(batch: _ViewBatch) -> list[tuple[int, ViewFit]]:
        """Gather a batch's features, padded to its widest view, and return each view's number with its fit."""
        widths = [len(features[number]) for number in batch.numbers]
        index = np.zeros((len(widths), widths[0]), np.int64)
        for padded, number, width in zip(index, batch.numbers, widths, strict=True):
            padded[:width] = features[number]
        x = torch.nn.functional.embedding(torch.as_tensor(index, device=device), table).mT
        fits = _fit_batch([views[number] for number in batch.numbers], x, widths, batch.form, rows)
        return list(zip(batch.numbers, fits, strict=True))

    batches = _plan_batches(views, [len(columns) for columns in features], rows)
    fitted = dict(chain.from_iterable(parallel_map(fit, batches, device)))
    return [fitted[number] for number in range(len(views))]


class _ViewBatch(NamedTuple):
    """Views (pretreatments and ranges of the spectra) whose regressions are solved in one call."""

    numbers: list[int]  # their positions in the list of all views, with the widest view first
    form: Form
    cost: int  # roughly the number of operations


def _plan_batches(views: Sequence[View], widths: Sequence[int], rows: Rows) -> list[_ViewBatch]:
    """Group the views (pretreatments and ranges of the spectra) into batches that are solved in one call each.

    ``widths`` are the views' numbers of features. The batches suit the device's memory, and the most costly is first.
    """
    device = rows.y.device
    row_count = len(rows.y)
    similar: dict[tuple[Form, bool, object], list[int]] = {}
    for number, (view, width) in enumerate(zip(views, widths, strict=True)):
        form = _choose_form(view, width, rows)
        is_fine = view.treatment == FINE
        # Padding costs a GPU almost nothing. On a CPU it costs as much as real work, so batches are more uniform.
        kind = (is_fine, view.grouped, form == "primal" and width) if device.type == "cpu" else is_fine
        similar.setdefault((form, view.curved, kind), []).append(number)

    batches = []
    for (form, _, _), numbers in similar.items():
        numbers.sort(key=lambda number: -widths[number])
        width = widths[numbers[0]]
        matrix_size = {"dual": row_count, "primal": width + 1, "landmarks": len(rows.support)}[form]
        floats = matrix_size**2 * (1 if form == "dual" else len(rows.sizes) + 1)
        view_bytes = 8 * (CHOLESKY_COPIES * len(STRENGTHS) * floats + 4 * row_count * (width + matrix_size))
        cpu_batch_size = min(_CPU_BATCH_VIEWS, CACHE_FLOATS // max(floats, row_count * matrix_size))
        for part in batch_slices(len(numbers), view_bytes, device, cpu_batch_size):
            batches.append(_ViewBatch(numbers[part], form, len(numbers[part]) * floats * matrix_size))
    return sorted(batches, key=lambda batch: -batch.cost)  # so that the threads finish at about the same time


def _choose_form(view: View, width: int, rows: Rows) -> Form:
    """Return the quickest way to solve the ridge regression of a view that has ``width`` features.

    A view is one pretreatment and range of the spectra. ``primal`` solves by XᵀX, ``dual`` by the kernel among all
    rows, and ``landmarks`` by the kernel against a sample of the rows.
    """
    row_count = len(rows.y)
    has_landmarks = len(rows.support) < row_count
    if view.curved:
        return "landmarks" if has_landmarks else "dual"
    # A GPU is quicker with all views in one dual batch, also the narrow ones.
    is_narrow = rows.y.device.type == "cpu" and (len(rows.sizes) + 1) * width**3 < row_count**3
    return "primal" if has_landmarks or is_narrow else "dual"


def _fit_batch(views: Sequence[View], x: Tensor, widths: list[int], form: Form, rows: Rows) -> list[ViewFit]:
    """Fit a batch of views at every ridge penalty, and average each view's fits by their held-out errors.

    A view is one pretreatment and range of the spectra. ``x`` is (views, rows, features), padded with zeros beyond each
    view's entry in ``widths``. The views must all have a Matérn kernel (``curved``), or all a linear kernel.
    """
    curved = views[0].curved
    strengths = x.new_tensor(STRENGTHS)
    x, mean, gain = standardise_columns(x, x.new_tensor([[view.scale] for view in views]))
    to_unit_variance = (x.square().sum((1, 2), keepdim=True) / x.shape[1]).clamp(min=_TINY).rsqrt()
    x.mul_(to_unit_variance)
    gain = gain * to_unit_variance[:, 0]
    by_group = GroupWhitening(rows.groups, [view.grouped for view in views], x)
    y = by_group.whiten(rows.y.expand(len(views), -1, -1))
    if form == "landmarks":
        kernel = matern(x, x[:, rows.support]).add_(1)
        basis = landmark_basis(kernel[:, rows.support])
        weights, residuals = primal_path(
            by_group.whiten(kernel), y, rows.sizes, strengths * _MATERN_SCALE, basis
        )
        offset = weights.sum(2)
    elif form == "primal":
        features = torch.nn.functional.pad(x, (0, 1), value=_INTERCEPT**0.5)
        weights, residuals = primal_path(by_group.whiten(features), y, rows.sizes, strengths)
        offset = weights[:, :, -1] * _INTERCEPT**0.5
        weights = weights[:, :, :-1]
    else:
        kernel = (matern(x, x).div_(_MATERN_SCALE) if curved else gram(x)).add_(_INTERCEPT)
        duals, residuals = dual_path(by_group.whiten(by_group.whiten(kernel).mT), y, rows.sizes, strengths)
        duals = by_group.whiten(duals)
        weights = duals / _MATERN_SCALE if curved else multiply_each(x.mT, duals)
        offset = duals.sum(2) * _INTERCEPT
    residuals = by_group.unwhiten(residuals)
    strength_weights = exponential_weights(residuals, rows.pooled)
    offset = (offset * strength_weights).sum(1)
    weights, residuals = (
        (path * strength_weights[:, :, None]).sum(1) for path in (weights, residuals.nan_to_num(0, 0, 0))
    )
    by_view = weights.unbind() if curved else _remove_padding(weights, widths)
    means = _remove_padding(mean, widths)
    gains = _remove_padding(gain, widths)
    return list(map(ViewFit, means, gains, by_view, offset.unbind(), residuals.unbind()))


def _remove_padding(padded: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """Split ``padded`` (fits, features, ...) into one tensor per fit, cut to that fit's entry in ``widths``."""
    lengths = [length for width in widths for length in (width, padded.shape[1] - width)]
    return padded.flatten(0, 1).split(lengths)[::2]


class GroupWhitening:
    """The whitening of generalised least squares, for errors that have a correlation of 0.5 within each group.

    Args:
        groups: (rows,) codes from 0.
        grouped: For each view (version of the spectra) in a batch, whether to whiten it or leave it unchanged.
        like: A tensor with the dtype and device to use.
    """

    def __init__(self, groups: Tensor, grouped: list[bool], like: Tensor) -> None:
        self.groups = groups
        # For each power, the factors (groups, views) on the groups' sums. Empty if there is nothing to whiten.
        self.factors: dict[float, Tensor] = {}
        if not any(grouped):
            return
        sizes = groups.bincount().to(like.dtype)[:, None]
        if len(sizes) < len(groups):
            per_row = like.new_tensor(grouped) / sizes
            self.factors = {power: ((1 + sizes) ** power - 1) * per_row for power in (-0.5, 0.5)}

    def whiten(self, x: Tensor) -> Tensor:
        """Transform the rows of ``x`` (batch, ..., rows, columns) so that their errors become uncorrelated."""
        return self._scale_means(x, -0.5)

    def unwhiten(self, x: Tensor) -> Tensor:
        """Undo :meth:`whiten`: restore the correlation between the errors of a group's rows."""
        return self._scale_means(x, 0.5)

    def _scale_means(self, x: Tensor, power: float) -> Tensor:
        """Multiply (batch, ..., rows, columns) by (I + ZZᵀ) to this power, where Z marks each row's group."""
        if not self.factors:
            return x
        factors = self.factors[power]
        sums = group_sums(x.movedim(-2, 0), self.groups, len(factors))
        sums.mul_(factors.view(*factors.shape, *[1] * (x.ndim - 2)))
        return sums.index_select(0, self.groups).movedim(0, -2).add_(x)


class Metric(NamedTuple):
    """A learnt distance between spectra: the Euclidean distance between their ``(features * gain) @ axes``.

    If ``axes`` has no columns, only ``gain`` is applied.
    """

    gain: Tensor  # (features,)
    axes: Tensor  # (features, directions)
    noise: Tensor  # the noise variance, relative to the kernel


def learnt_kernel(x: Tensor, support: Tensor, curved: bool) -> Tensor:
    """Return the kernel matrix (rows, support) between points that a learnt metric has already scaled.

    The kernel is Matérn 3/2 if ``curved``, and otherwise the dot product. 1 is added to both, as an intercept.
    """
    return _matern_with_decay(x, support)[0] if curved else (x @ support.T).add_(1)


def learn_band_weights(x: Tensor, y: Tensor, whiten: Whiten, curved: bool, knots: int) -> Metric:
    """Learn a weight for each band by maximising a Gaussian process's likelihood: automatic relevance determination.

    The method is MacKay's (1994). The weights are interpolated linearly between ``knots`` evenly spaced bands, so whole
    ranges gain or lose weight. The logarithms of the weights, of their common scale and of the noise are optimised by a
    fixed number of Rprop steps (Riedmiller and Braun 1993). ``whiten`` removes the correlation between the errors of a
    group's rows. The kernel is Matérn 3/2 if ``curved``, and otherwise linear.
    """
    knots = min(knots, x.shape[1])
    position = torch.linspace(0, knots - 1, x.shape[1], dtype=x.dtype, device=x.device)
    interpolation = (1 - (position[:, None] - torch.arange(knots, device=x.device)).abs()).clamp(min=0)
    logs = x.new_tensor([_INITIAL_NOISE, _INITIAL_SQUARED_NORM if curved else 1, *[1] * knots]).log()
    steps = torch.full_like(logs, _INITIAL_STEP)
    last_signs = torch.zeros_like(logs)
    y = whiten(y)
    for _ in range(_RPROP_STEPS):
        signs = likelihood_gradient(logs, x, y, whiten, curved, interpolation).nan_to_num(0).sign()
        # A step grows while its gradient keeps its sign, and is halved when the sign changes.
        change = torch.where(signs * last_signs > 0, 1.3, torch.where(signs * last_signs < 0, 0.5, 1))
        steps = (steps * change).clamp(max=_MAX_STEP)
        logs = logs + signs * steps
        last_signs = signs
    gain = (interpolation @ (logs[1] + logs[2:]).exp()).sqrt()
    return Metric(gain, x.new_zeros(x.shape[1], 0), logs[0].exp())


def likelihood_gradient(
    logs: Tensor, x: Tensor, y: Tensor, whiten: Whiten, curved: bool, interpolation: Tensor
) -> Tensor:
    """Return the gradient of a Gaussian process's log likelihood with respect to ``logs``, up to a positive factor.

    The signal variance is profiled out.

    Args:
        logs: The logarithms of the noise, of the band weights' common scale, and of the weight at each knot.
        x: (rows, bands).
        y: (rows, outputs), already whitened.
        whiten: Removes the correlation between the errors of a group's rows.
        curved: Whether the kernel is Matérn 3/2 rather than linear.
        interpolation: (bands, knots), which turns weights at the knots into weights of the bands.
    """
    noise = logs[0].exp()
    knot_weights = (logs[1] + logs[2:]).exp()
    z = x * (interpolation @ knot_weights).sqrt()
    kernel, decay = _matern_with_decay(z, z) if curved else (gram(z).add_(1), None)
    inverse = torch.cholesky_solve(_identity(kernel), _noisy_cholesky(whiten(whiten(kernel).T), noise))
    duals = inverse @ y
    # Rasmussen and Williams (2006), equation 5.9: the gradient with respect to the kernel's entries.
    by_kernel = (duals @ duals.T).mul_(len(x) / (duals * y).sum().clamp(min=_TINY)).sub_(inverse)
    by_noise = by_kernel.diagonal().sum() * noise
    by_kernel = whiten(whiten(by_kernel).T)
    if decay is None:
        by_band = (x * (by_kernel @ x)).sum(0)
    else:
        by_kernel = by_kernel * decay
        by_band = (x * (by_kernel @ x)).sum(0) - by_kernel.sum(1) @ x.square()
    by_knot = (by_band @ interpolation) * knot_weights
    return torch.cat([by_noise[None], by_knot.sum()[None], by_knot])


def learn_directions(
    x: Tensor, y: Tensor, whiten: Whiten, components: int, whitening: float, reach: float
) -> Metric:
    """Learn a metric that stretches the principal components along the directions in which the targets change most.

    This is the recursive feature machine of Radhakrishnan et al. (2024), Science 383: 1461-1467. It fits a Matérn
    kernel regression, takes the square root of the mean outer product of its gradients as the metric, and repeats.
    Each fit uses the noise level on a grid that has the highest likelihood.

    Args:
        x: (rows, features), centred.
        y: (rows, outputs), centred.
        whiten: Removes the correlation between the errors of a group's rows.
        components: The number of principal components to start from.
        whitening: How far the components are first scaled to equal variance, from 0 (not at all) to 1 (fully).
        reach: The mean squared norm to which the points are scaled before each fit.
    """
    axes, variances = principal_components(x, components)
    if not len(variances):
        return Metric(torch.ones_like(x[0]), x.new_zeros(x.shape[1], 1), x.new_ones(()))
    axes = axes * variances ** (-whitening / 2)
    y = whiten(y)
    scores = x @ axes
    stretch = _identity(axes.T)
    noises = torch.logspace(-8, 0, 17, dtype=x.dtype, device=x.device)
    for iteration in range(_DIRECTION_ROUNDS + 1):
        stretch = stretch * (reach / (scores @ stretch).square().sum(1).mean().clamp(min=_TINY)).sqrt()
        z = scores @ stretch
        kernel, decay = _matern_with_decay(z, z)
        values, vectors = torch.linalg.eigh(whiten(whiten(kernel).T))
        inverses = (values.clamp(min=0) + noises[:, None]).reciprocal()
        rotated_y = vectors.T @ y
        deviance = len(x) * (inverses @ rotated_y.square().sum(1)).log() - inverses.log().sum(1)
        best = deviance.argmin()
        if iteration < _DIRECTION_ROUNDS:
            duals = whiten(vectors @ (inverses[best, :, None] * rotated_y))
            gradients = (decay @ (dual[:, None] * z) - (decay @ dual)[:, None] * z for dual in duals.T)
            outer = stretch @ torch.stack([gram(gradient.T) for gradient in gradients]).sum(0) @ stretch.T
            values, vectors = torch.linalg.eigh(outer / outer.diagonal().sum().clamp(min=_TINY))
            stretch = vectors * values.clamp(min=1e-12) ** 0.25
    return Metric(torch.ones_like(x[0]), axes @ stretch, noises[best])


def _noisy_cholesky(kernel: Tensor, noise: Tensor) -> Tensor:
    """Return the Cholesky factor of ``kernel + noise · I``, with a little more on the diagonal against rounding."""
    noisy = kernel + (noise + _JITTER * kernel.diagonal().mean()) * _identity(kernel)
    return torch.linalg.cholesky_ex(noisy).L


def _matern_with_decay(x: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Matérn 3/2 kernel plus 1 (rows, support), and ``exp(-distance)``.

    The second result is -2 times the kernel's derivative with respect to the squared distance.
    """
    distance = (squared_distances(x, support) + 1e-30).sqrt()
    decay = (-distance).exp()
    return torch.addcmul(decay + 1, distance, decay), decay


def _identity(like: Tensor) -> Tensor:
    """Return an identity matrix with the number of rows, the dtype and the device of ``like``."""
    return torch.eye(len(like), dtype=like.dtype, device=like.device)


class LearntView(NamedTuple):
    """A pretreatment of the spectrum, and the kind of metric that is learnt for it.

    With ``knots``, band weights are learnt by :func:`learn_band_weights`. Otherwise directions are learnt by
    :func:`learn_directions`, which describes ``components``, ``whitening`` and ``reach``.
    """

    treatment: Treatment
    curved: bool = True  # whether the kernel is Matérn 3/2 rather than linear
    knots: int = 0
    components: int = 0
    whitening: float = 0
    reach: float = 0.3

    def __str__(self) -> str:
        learnt = "band weights" if self.knots else f"directions among {self.components} components"
        return f"{View(self.treatment, 0, 1, scale=True, curved=self.curved)}, learnt {learnt}"


class LearntFit(NamedTuple):
    """A fitted Gaussian process: its learnt distance metric, and its weights on the kernel's training rows."""

    mean: Tensor  # (features,)
    gain: Tensor  # (features,)
    axes: Tensor  # (features, components); it has no columns if only band weights were learnt
    weights: Tensor  # (support, outputs)
    offset: Tensor  # (outputs,)

    def points(self, treated: Tensor) -> Tensor:
        """Map pretreated spectra (rows, features) to the space in which the kernel measures distances."""
        scaled = (treated - self.mean) * self.gain
        return scaled @ self.axes if self.axes.shape[1] else scaled

    def predict(self, treated: Tensor, support: Tensor, curved: bool) -> Tensor:
        """Predict (rows, outputs) from pretreated spectra, given the pretreated ``support`` spectra.

        The kernel compares each row with the ``support``. It is Matérn 3/2 if ``curved``, and otherwise linear.
        """
        kernel = learnt_kernel(self.points(treated), self.points(support), curved)
        return torch.addmm(self.offset, kernel, self.weights)


class LearntProblem(NamedTuple):
    """A Gaussian process that learns its distance metric, with its pretreated training data, ready to be fitted."""

    view: LearntView
    x: Tensor  # (rows, features), treated
    y: Tensor  # (rows, outputs)
    groups: np.ndarray  # (rows,) codes
    # Pretreated spectra against which the kernel is evaluated; None means all of ``x``.
    landmarks: Tensor | None
    metric_rows: int  # the metric is learnt from at most this many rows
    seed: int

    def predict_held_out(self, folds: np.ndarray) -> Tensor:
        """Predict each fold (rows, outputs) by a model whose metric and weights were both fitted without that fold.

        ``folds`` (rows,) must be in ascending order.
        """
        predictions = []
        for fold in np.unique(folds):
            rest = self._subset(folds != fold)
            held = self._subset(folds == fold)
            if not len(rest.x):  # there is only one row
                return self.y
            support = rest.x if self.landmarks is None else self.landmarks
            predictions.append(rest.fit().predict(held.x, support, self.view.curved))
        return torch.cat(predictions)

    def fit(self) -> LearntFit:
        """Learn the metric from a sample of the rows, and then fit the Gaussian process with that metric."""
        if len(self.x) > _MAX_ROWS_FACTOR * self.metric_rows:
            return self._sample(_MAX_ROWS_FACTOR * self.metric_rows).fit()
        view = self.view
        offset = self.y.mean(0)
        x, mean, gain = standardise_columns(self.x)
        to_unit_norm = x.square().sum(1).mean().clamp(min=_TINY).rsqrt()
        scaled = self._replace(x=x.mul_(to_unit_norm), y=self.y - offset)
        sample = scaled._sample(self.metric_rows)
        if view.knots:
            metric = learn_band_weights(sample.x, sample.y, sample._whitener(), view.curved, view.knots)
        else:
            metric = learn_directions(
                sample.x, sample.y, sample._whitener(), view.components, view.whitening, view.reach
            )
        axes = torch.nn.functional.pad(metric.axes, (0, view.components - metric.axes.shape[1]))
        fit = LearntFit(mean, gain * to_unit_norm * metric.gain, axes, x[:0], offset)
        return fit._replace(weights=self._solve_weights(fit, scaled.y, metric.noise))

    def _solve_weights(self, fit: LearntFit, y: Tensor, noise: Tensor) -> Tensor:
        """Return the Gaussian process's weights (support, outputs) for centred ``y``, using the metric of ``fit``.

        The *support* is the spectra that the kernel compares a new spectrum with: the landmarks, or else all training
        rows. ``noise`` is the noise variance, relative to the kernel.
        """
        points = fit.points(self.x)
        whiten = self._whitener()  # removes the correlation between the errors of a group's rows
        curved = self.view.curved  # whether the kernel is Matérn 3/2 rather than linear
        if self.landmarks is None:
            factor = _noisy_cholesky(whiten(whiten(learnt_kernel(points, points, curved)).T), noise)
            return whiten(torch.cholesky_solve(whiten(y), factor))
        support = fit.points(self.landmarks)
        basis = landmark_basis(learnt_kernel(support, support, curved))
        features = whiten(learnt_kernel(points, support, curved) @ basis)
        return basis @ ridge_solve(gram(features.T), features.T @ whiten(y), noise)

    def _sample(self, most: int) -> "LearntProblem":
        """Return this problem with a random sample of at most ``most`` of its rows."""
        return self._subset(np.random.default_rng([self.seed, most]).permutation(len(self.x)) < most)

    def _subset(self, mask: np.ndarray) -> "LearntProblem":
        """Return this problem with only the rows that the boolean ``mask`` marks."""
        index = torch.as_tensor(np.flatnonzero(mask), device=self.x.device)
        return self._replace(x=self.x[index], y=self.y[index], groups=self.groups[mask])

    def _whitener(self) -> Whiten:
        """Return the function that removes the within-group correlation from a matrix (rows, columns)."""
        codes = torch.as_tensor(np.unique(self.groups, return_inverse=True)[1], device=self.x.device)
        by_group = GroupWhitening(codes, [True], self.x)
        return lambda matrix: by_group.whiten(matrix[None])[0]
