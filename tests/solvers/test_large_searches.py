"""The short cuts for many rows must choose what a search of every setting would."""

import numpy as np
import pytest
import torch

from hsinet.solvers import kernel_ridge
from hsinet.solvers import ridge as lanczos
from hsinet.solvers.kernel_ridge import GaussianRidge
from hsinet.solvers.ridge import dual_path, landmark_basis, squared_distances, squared_errors


def never(*_):
    pytest.fail("the short cut was not taken")


@pytest.mark.parametrize(("components", "short"), [(5, True), (60, True), (300, False)])
def test_lanczos_steps_find_the_best_strength_also_for_a_trait_in_the_faintest_component(
    components, short, monkeypatch
):
    random = np.random.default_rng(components)
    amounts = random.normal(size=(500, components))
    x = (amounts / np.arange(1, components + 1)) @ random.normal(size=(components, 600))
    x = torch.tensor(x + random.normal(0, 1e-3, x.shape))
    y = torch.tensor(amounts[:, -1:] + random.normal(0, 0.1, (500, 1)))
    kernel, sizes = x @ x.T, [90, 110, 100, 80, 120]
    strengths = kernel.trace() * torch.logspace(-9, 1, 11).double()
    expected = squared_errors(dual_path(kernel, y, sizes, strengths).residuals, False)
    if short:
        monkeypatch.setattr(lanczos, "dual_path", never)
    errors = lanczos.kernel_errors(kernel, y, sizes, strengths)
    assert errors.argmin() == expected.argmin()
    np.testing.assert_allclose(errors[expected.argmin() :], expected[expected.argmin() :], rtol=1e-3)


def test_lanczos_steps_stop_for_a_constant_trait_and_a_kernel_of_low_rank(monkeypatch):
    x = torch.tensor(np.random.default_rng(0).normal(size=(400, 3)))
    y, strengths = torch.stack([0 * x[:, 0], x[:, 0] + x[:, 1] ** 2], 1), torch.logspace(-4, 3, 8).double()
    expected = squared_errors(dual_path(x @ x.T, y, [200, 200], strengths).residuals, False)
    monkeypatch.setattr(lanczos, "dual_path", never)
    np.testing.assert_allclose(lanczos.kernel_errors(x @ x.T, y, [200, 200], strengths), expected, rtol=1e-6)


@pytest.mark.parametrize("curved", [False, True])
def test_a_sketch_serves_a_smooth_trait_and_gives_way_for_a_curved_one(curved, monkeypatch):
    random = np.random.default_rng(0)
    x = torch.tensor(random.uniform(-1, 1, (240, 6)))
    y = (x**2).sum(1) * x[:, 0] if curved else x.sum(1) + torch.tensor(random.normal(0, 0.5, 240))
    ridge = GaussianRidge(
        squared_distances(x, x), torch.arange(240), (y - y.mean())[:, None], [48] * 5, False
    )
    grid = torch.tensor([1 / 512, 1 / 64, 1 / 8, 1 / 2, 2]).double(), torch.logspace(-7, 2, 10).double()
    least = ridge.tune(*grid)[2].square().sum().item()
    monkeypatch.setattr(kernel_ridge, "_SKETCH_LANDMARKS", 40)
    monkeypatch.setattr(kernel_ridge, "SKETCHED_ROWS", 100)
    if not curved:
        monkeypatch.setattr(GaussianRidge, "_search_grid", never)
    assert ridge.tune(*grid)[2].square().sum().item() == pytest.approx(least, rel=1e-9 if curved else 5e-3)


@pytest.mark.parametrize("rank", [3, 20])
def test_landmark_features_give_back_the_kernel_whether_or_not_it_is_singular(rank):
    x = torch.tensor(np.random.default_rng(0).normal(size=(2, 8, rank)))
    features = (kernel := x @ x.mT) @ landmark_basis(kernel)
    assert features.shape == (2, 8, min(rank, 8))
    np.testing.assert_allclose(features @ features.mT, kernel, atol=1e-10)
