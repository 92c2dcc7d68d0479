"""Learnt metrics and stacking weights, against autograd, scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.gaussian_process.kernels import Matern

from hsinet.preprocessing.views import Treatment
from hsinet.solvers.blend import stacking_weights
from hsinet.solvers.views import (
    LearntProblem,
    LearntView,
    learn_band_weights,
    learn_directions,
    learnt_kernel,
    likelihood_gradient,
)

RAW = Treatment("raw", 0, "")
VIEWS = [LearntView(RAW, curved=False, knots=4), LearntView(RAW, knots=4), LearntView(RAW, components=9)]


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape))


def plain(matrix):
    return matrix


def test_the_kernel_is_scikit_learns_matern():
    x, support = normal(5, 3), normal(4, 3, seed=1)
    np.testing.assert_allclose(
        learnt_kernel(x, support, True) - 1, Matern(3**0.5, nu=1.5)(x.numpy(), support.numpy())
    )


@pytest.mark.parametrize("curved", [False, True])
def test_the_slopes_are_those_of_the_likelihood_with_errors_shared_in_groups(curved):
    x, y, tents = normal(12, 5), normal(12, 2, seed=1), normal(5, 3, seed=2).abs()
    errors = torch.eye(12).double() + torch.block_diag(*[torch.ones(3, 3)] * 4)
    values, vectors = torch.linalg.eigh(errors)
    root = vectors * values.rsqrt() @ vectors.T
    logs = (normal(5, seed=3) - 1).requires_grad_()

    z = x * (tents @ (logs[1] + logs[2:]).exp()).sqrt()
    distance = ((z[:, None] - z).square().sum(2) + 1e-30).sqrt()
    covariance = ((1 + distance) * (-distance).exp() if curved else z @ z.T) + 1 + logs[0].exp() * errors
    (-12 * (y * torch.linalg.solve(covariance, y)).sum().log() - covariance.logdet()).backward()

    slopes = likelihood_gradient(logs.detach(), x, root @ y, lambda matrix: root @ matrix, curved, tents)
    np.testing.assert_allclose(slopes, logs.grad, rtol=1e-5)


@pytest.mark.parametrize("curved", [False, True])
def test_bands_that_tell_nothing_fade(curved):
    x = normal(60, 40) / 40**0.5
    y = x[:, 18:22].sum(1, keepdim=True) + 0.01 * normal(60, 1, seed=1)
    gain = learn_band_weights(x, y - y.mean(), plain, curved, 14).gain
    assert gain[18:22].min() > 10 * torch.cat([gain[:12], gain[28:]]).max()


def test_the_one_direction_that_counts_is_found():
    x, direction = normal(150, 8) / 8**0.5, torch.ones(8, 1).double() / 8**0.5
    y = (x @ direction).square()
    axes = learn_directions(x - x.mean(0), y - y.mean(), plain, 8, 0, 0.3).axes
    assert (torch.linalg.svd(axes).U[:, 0] @ direction).abs() > 0.99


@pytest.mark.parametrize("landmarks", [False, True])
@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_an_inner_folds_targets_reach_neither_its_metric_nor_its_predictions(view, landmarks):
    x, folds = normal(30, 6), np.arange(30) // 10
    y = x[:, :1] + 0.1 * normal(30, 1, seed=1)
    problem = LearntProblem(view, x, y, np.arange(30) // 2, x[::3] if landmarks else None, 16, 0)
    before = problem.predict_held_out(folds)
    after = problem._replace(y=torch.cat([y[:10] * -5, y[10:]])).predict_held_out(folds)
    assert torch.equal(before[:10], after[:10]) and not torch.equal(before[10:], after[10:])
    assert (before - y).std() < 0.5 * y.std()


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_with_every_row_a_landmark_the_fit_is_the_exact_one(view):
    x, new = normal(24, 6), normal(5, 6, seed=2)
    exact = LearntProblem(
        view, x, x[:, :1].sin() + 0.3 * normal(24, 1, seed=1), np.arange(24) // 3, None, 24, 0
    )
    fits = exact.fit(), exact._replace(landmarks=x).fit()
    np.testing.assert_allclose(*(fit.predict(new, x, view.curved) for fit in fits), atol=1e-3)


def test_stacking_weights_are_the_least_squares_on_the_simplex():
    common = normal(1, 50, 1, seed=1)
    residuals = common * torch.tensor([1, -0.5, 0.3, 3])[:, None, None] + normal(4, 50, 1) * 0.5
    residuals[:, 0] *= 30
    misses = np.median(residuals[..., 0].abs(), 0)
    products = (
        residuals[..., 0].numpy()
        * np.minimum(1, 3 * np.median(misses) / misses)
        @ residuals[..., 0].numpy().T
    )
    products += 6 / 25 * np.diag(products.diagonal())
    total = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    best = minimize(lambda w: w @ products @ w, np.full(4, 0.25), bounds=[(0, 1)] * 4, constraints=total).x
    np.testing.assert_allclose(stacking_weights(residuals * 1e-9, 25), best, atol=1e-3)


def test_a_candidate_that_failed_gets_no_weight():
    residuals = normal(3, 20, 2)
    residuals[1, 4] = torch.nan
    assert stacking_weights(residuals, 20)[1] == 0
    assert stacking_weights(residuals * 0, 20).tolist() == [1, 0, 0]
