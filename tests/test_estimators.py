import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.utils.estimator_checks import check_estimator

from hsinet import SpectralClassifier, SpectralRegressor


@pytest.mark.parametrize("estimator", [SpectralRegressor(), SpectralClassifier()], ids=repr)
def test_scikit_learns_own_checks_pass(estimator):
    assert sum(check["status"] == "passed" for check in check_estimator(estimator, on_skip=None)) > 45


def test_column_names_give_the_wavelengths_in_any_order():
    random = np.random.default_rng(0)
    x, y = (
        pd.DataFrame(random.normal(size=(30, 8)), columns=[f"{nm} nm" for nm in range(800, 400, -50)]),
        random.normal(size=30),
    )
    ours = SpectralRegressor("pls", ["model.components=2", "preprocess.keep=[450,600]"]).fit(x, y)
    peer = PLSRegression(2).fit(x.iloc[:, 4:], y)
    np.testing.assert_allclose(ours.predict(x), peer.predict(x.iloc[:, 4:]), atol=1e-10)


def test_groups_are_routed_to_the_inner_folds():
    random = np.random.default_rng(0)
    groups = np.repeat([f"family {n}" for n in range(40)], 4)
    x = np.repeat(random.normal(size=(40, 12)), 4, 0) + random.normal(0, 0.01, (160, 12))
    y = np.repeat(random.normal(size=(40, 4)), 4, 0)
    folds = GroupKFold(2)
    with sklearn.config_context(enable_metadata_routing=True):
        asking = SpectralRegressor().set_fit_request(groups=True)
        routed = cross_val_predict(asking, x, y, cv=folds, params={"groups": groups})
    train, test = next(folds.split(x, y, groups))
    told, untold = (
        SpectralRegressor().fit(x[train], y[train], each).predict(x[test]) for each in (groups[train], None)
    )
    np.testing.assert_array_equal(routed[test], told)
    assert np.mean((told - y[test]) ** 2) < np.mean((untold - y[test]) ** 2)
