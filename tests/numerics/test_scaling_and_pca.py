import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from hsinet.numerics.arrays import Moments, centre_targets, principal_components, standardise_columns


@pytest.mark.parametrize(("rows", "bands", "count"), [(50, 90, 2), (90, 50, 2), (30, 8, 5), (5, 30, 9)])
def test_principal_components_equal_scikit_learns_up_to_the_rank(rows, bands, count):
    x = np.random.default_rng(0).normal(size=(rows, bands)).cumsum(1)
    axes, variances = principal_components(torch.tensor(x - x.mean(0)), count)
    expected = PCA(min(count, rows - 1), svd_solver="full").fit(x)
    np.testing.assert_allclose(axes.T, expected.components_, atol=1e-9)
    np.testing.assert_allclose(variances, expected.explained_variance_)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_every_scaler_calls_the_same_columns_constant(unit):
    noise = np.random.default_rng(0).normal(size=(300, 4))
    x = torch.tensor(unit * (0.1 + noise * [0, 1e-14, 1e-10, 1e-2]))
    train, varies = torch.ones(1, 300, dtype=torch.bool), [False, False, True, True]
    assert (standardise_columns(x)[2] > 0).tolist() == varies
    assert (Moments(x)(train)[1][0] > 0).tolist() == varies
    assert (centre_targets(x, train)[2][0] > 0).tolist() == varies
