import numpy as np
import pytest
import torch
from numpy.polynomial import Polynomial

from hsinet import InputError
from hsinet.formats.bands import Bands
from hsinet.preprocessing.pipeline import Preprocess

X = np.random.default_rng(0).normal(size=(12, 50)).cumsum(1) + 50
TRAIN = np.arange(12) < np.array([[8], [12]])
NM = np.r_[1e7 / np.linspace(9000, 4000, 30), np.linspace(400, 900, 20)]  # the first are not evenly spaced
BANDS = Bands(NM, np.repeat(["bark", "wood"], [30, 20]))


def treated(**settings):
    preprocess = Preprocess(**settings)
    preprocess.bind(BANDS)
    return preprocess.fit_transform(torch.tensor(X), torch.tensor(TRAIN)).numpy()


@pytest.mark.parametrize("degree", [0, 1, 2, 6])
def test_detrending_leaves_the_residuals_of_numpys_polynomial_fit(degree):
    for tissue in BANDS.tissues.values():
        expected = [row - Polynomial.fit(NM[tissue], row, degree)(NM[tissue]) for row in X[:, tissue]]
        np.testing.assert_allclose(treated(detrend=degree)[0, :, tissue], expected, atol=1e-9)


def test_emsc_equals_least_squares_on_each_members_own_reference():
    for member, rows in zip(treated(scatter="emsc"), TRAIN, strict=True):
        for tissue in BANDS.tissues.values():
            x, baseline = X[:, tissue], np.vander(NM[tissue] / 1000, 3)
            fit = np.linalg.lstsq(np.c_[x[rows].mean(0), baseline], x.T)[0]
            np.testing.assert_allclose(member[:, tissue], ((x.T - baseline @ fit[1:]) / fit[0]).T, rtol=1e-7)


@pytest.mark.parametrize("settings", [{"scatter": "emsc"}, {"detrend": 2}])
def test_a_baseline_that_would_leave_nothing_is_refused(settings):
    with pytest.raises(InputError, match="needs 5 bands"):
        Preprocess(**settings).bind(Bands.from_wavelengths([500, 600, 700]))
