from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss

from hsinet.numerics.arrays import gram
from hsinet.numerics.execution import CPU, parallel_map
from hsinet.preprocessing.views import Treatment, View
from hsinet.solvers.blend import calibrate, calibrated_probabilities, exponential_weights, robust_blend
from hsinet.solvers.ridge import dual_path, landmark_basis, primal_path
from hsinet.solvers.views import STRENGTHS, Rows, fit_views, matern

SIZES = [9, 3, 12, 6]
FOLDS = [np.arange(*ends) for ends in pairwise(np.cumsum([0, *SIZES]))]


@pytest.fixture(params=["eigh", "cholesky"])
def factorisation(request, monkeypatch):
    monkeypatch.setattr("hsinet.solvers.ridge.prefers_cholesky", lambda *_: request.param == "cholesky")


def data(bands):
    random = np.random.default_rng(bands)
    x = random.normal(size=(30, bands))
    return x, x[:, :2] + random.normal(size=(30, 2))


@pytest.mark.parametrize("bands", [5, 50])
@pytest.mark.parametrize("route", ["dual", "primal", "landmarks"])
def test_every_route_gives_ridge_and_its_refitted_residuals(route, bands, factorisation):
    x, y = data(bands)
    features, targets, strengths = torch.tensor(x), torch.tensor(y), torch.tensor([0.01, 30.0]).double()
    kernel = features @ features.T
    if route == "primal":
        weights, residuals = primal_path(features, targets, SIZES, strengths)
    else:
        duals, residuals = (
            dual_path(kernel, targets, SIZES, strengths)
            if route == "dual"
            else primal_path(kernel, targets, SIZES, strengths, landmark_basis(kernel))
        )
        weights = features.T @ duals
    for index, alpha in enumerate(strengths.tolist()):
        ridge = Ridge(alpha, fit_intercept=False)
        np.testing.assert_allclose(weights[index].T, ridge.fit(x, y).coef_, atol=1e-8)
        for fold in FOLDS:
            ridge.fit(np.delete(x, fold, 0), np.delete(y, fold, 0))
            np.testing.assert_allclose(residuals[index, fold], y[fold] - ridge.predict(x[fold]), atol=1e-8)


def test_large_folds_are_right_on_several_threads():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(400, 500)), random.normal(size=(400, 1))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        path = dual_path(
            gram(torch.tensor(x)), torch.tensor(y), [200, 200], torch.tensor([1.0, 8.0]).double()
        )
    finally:
        torch.set_num_threads(threads)
    expected = y[:200, 0] - Ridge(8, fit_intercept=False).fit(x[200:], y[200:, 0]).predict(x[:200])
    np.testing.assert_allclose(path.residuals[1, :200, 0], expected, atol=1e-8)


@pytest.mark.parametrize(("bands", "curved"), [(4, False), (50, False), (50, True)])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_view_is_a_gaussian_process_with_group_errors(bands, curved, grouped, factorisation):
    x, y = data(bands)
    groups = np.arange(30) // 3
    z = (x - x.mean(0)) / x.std(0) / bands**0.5
    kernel = 100 + (6 * (Matern(18**0.5, nu=1.5)(z) - 1) if curved else z @ z.T)
    noise = np.eye(30) + grouped * (groups[:, None] == groups)
    residuals, fits = np.zeros((len(STRENGTHS), 30, 2)), []
    for index, alpha in enumerate(STRENGTHS):
        whole = kernel + alpha * noise
        fits.append(kernel @ np.linalg.solve(whole, y))
        for fold in FOLDS:
            rest = np.delete(np.arange(30), fold)
            duals = np.linalg.solve(whole[np.ix_(rest, rest)], y[rest])
            residuals[index, fold] = y[fold] - kernel[np.ix_(fold, rest)] @ duals
    mix = (residuals**2).sum(1, keepdims=True) ** (-0.6 * 30**0.5)
    mix /= mix.sum(0)

    rows = Rows(torch.tensor(y), torch.tensor(groups), SIZES, torch.arange(30), pooled=False)
    view = View(Treatment("raw", 0, ""), 0, 1, True, curved, grouped)
    others = [view._replace(stop=0.9, scale=False), view._replace(grouped=not grouped)]
    fitted = fit_views([*others, view], {view.treatment: torch.tensor(x)}, rows)[-1]
    features = (torch.tensor(x) - fitted.mean) * fitted.gain
    predicted = fitted.offset + (matern(features, features) if curved else features) @ fitted.weights
    np.testing.assert_allclose(fitted.residuals, (residuals * mix).sum(0), atol=1e-5)
    np.testing.assert_allclose(predicted, (np.stack(fits) * mix).sum(0), atol=1e-5)


def test_a_large_gram_matrix_is_pieced_together_rightly():
    x = np.random.default_rng(0).normal(size=(451, 7))
    np.testing.assert_allclose(gram(torch.tensor(x)), x @ x.T, atol=1e-12)


def test_more_rows_sharpen_the_blend():
    few, many = (torch.tensor([1.0, 1.05])[:, None, None].expand(2, rows, 1) for rows in (20, 20_000))
    assert 0.5 < exponential_weights(few, False)[0] < 0.6
    assert exponential_weights(many, False)[0] > 0.999


def test_consensus_is_the_weighted_mean_unless_a_candidate_strays():
    predictions = torch.tensor([[1.0, 1.0], [2.0, 2.0], [3.0, 1e9]])[..., None]
    blended = robust_blend(predictions, torch.tensor([[0.3], [0.5], [0.2]]), torch.tensor([5.0]))
    np.testing.assert_allclose(blended[:, 0], [1.9, 0.3 + 1.0 + 0.2 * 7], rtol=1e-6)


def test_calibration_recovers_the_true_probabilities():
    random = np.random.default_rng(0)
    scores = torch.tensor(random.normal(1 / 3, 0.3, size=(4000, 3)))
    truth = (scores @ torch.tensor([[6.0, 1, 0], [0, 3, 0], [0, 1, 6]]).double()).softmax(1).numpy()
    y = random.multinomial(1, truth).astype(float)
    fitted = calibrated_probabilities(scores, calibrate(scores, torch.tensor(y))).numpy()
    assert np.abs(fitted - truth).mean() < 0.015
    assert log_loss(y, fitted) < log_loss(y, truth) + 0.002


def test_a_few_easy_rows_give_no_certainty_and_an_absent_class_no_chance():
    y = torch.eye(3).double()[[0, 2] * 5]
    fitted = calibrated_probabilities(y, calibrate(y, y))
    assert 0.9 < fitted[0, 0] < 0.97
    assert fitted[:, 1].max() == 0


def test_work_side_by_side_keeps_its_order_and_the_thread_count():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert parallel_map(lambda n: (n, torch.get_num_threads()), range(5), CPU) == [
            (n, 1) for n in range(5)
        ]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
