import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression

from hsinet import SpectralClassifier, SpectralRegressor
from hsinet.errors import InputError

NM = np.arange(800, 400, -50)
X, Y = np.random.default_rng(0).normal(size=(30, 8)), np.random.default_rng(1).normal(size=30)
RANGE = ["model.components=2", "preprocess.keep=[[440,610]]"]


@pytest.mark.parametrize(
    ("x", "wavelengths"),
    [
        (pd.DataFrame(X, columns=NM), None),
        (pd.DataFrame(X, columns=NM + 0.5), None),
        (X, NM),
        (pd.DataFrame(X), NM),
    ],
)
def test_a_range_is_in_the_nm_of_numeric_names_or_of_wavelengths(x, wavelengths):
    ours = clone(SpectralRegressor("pls", RANGE, wavelengths=wavelengths)).fit(x, Y)
    np.testing.assert_allclose(
        ours.predict(x), PLSRegression(2).fit(X[:, 4:], Y).predict(X[:, 4:]), atol=1e-10
    )


@pytest.mark.parametrize("setting", ["preprocess.keep=[[2,5]]", "preprocess.drop=[[2,5]]"])
@pytest.mark.parametrize("x", [X, pd.DataFrame(X), pd.DataFrame(X, columns=["age", *map(str, NM[1:])])])
def test_a_range_without_wavelengths_is_refused(x, setting):
    with pytest.raises(InputError, match="Give wavelengths="):
        SpectralRegressor("pls", [setting]).fit(x, Y)


@pytest.mark.parametrize("wavelengths", [NM[1:], [500] * 8, [np.nan, *NM[1:]], NM + 10, NM[::-1]])
def test_wavelengths_that_do_not_suit_the_columns_are_refused(wavelengths):
    with pytest.raises(InputError, match="wavelengths="):
        SpectralRegressor("pls", wavelengths=wavelengths).fit(pd.DataFrame(X, columns=NM), Y)


def test_other_numeric_names_than_in_fit_are_refused():
    model = SpectralRegressor("pls", RANGE).fit(pd.DataFrame(X, columns=NM), Y)
    with pytest.raises(InputError, match="same order"):
        model.predict(pd.DataFrame(X, columns=NM[::-1]))


@pytest.mark.parametrize(
    ("setting", "cure"),
    [
        ("seed=1", "random_state="),
        ("split.folds=3", "cv="),
        ("split=holdout", "cv="),
        ("task=classification", "SpectralClassifier"),
        ("launcher=dask", "no effect"),
        ("logger=csv", "no effect"),
        ("data=paired", "no effect"),
        ("model=mlp", "Keep one"),
    ],
)
def test_a_setting_that_one_fit_ignores_is_refused(setting, cure):
    with pytest.raises(InputError, match=cure):
        SpectralRegressor("pls", [setting]).fit(X, Y)


@pytest.mark.parametrize(("estimator", "y"), [(SpectralClassifier, Y > 0), (SpectralRegressor, Y)])
def test_a_diverged_network_is_refused(estimator, y):
    with pytest.raises(InputError, match=r"Training mlp diverged: .* Lower model\.lr, as in"):
        estimator("mlp", ["model.lr=1e30", "trainer.max_epochs=3"]).fit(X, y)
