import numpy as np
import pytest

from hsinet.evaluation.domain import Domain
from hsinet.formats.bands import Bands
from hsinet.inference.input_check import InputCheck

NM = np.arange(1000.0, 1200, 10)


def cubic(nm):
    return np.polynomial.Polynomial([0.4, 0.1, -0.3, 0.2])((nm - 1000) / 200)


@pytest.mark.parametrize("used", [np.arange(20), np.r_[2:6, 11:18]])
@pytest.mark.parametrize(
    "given", [NM, np.arange(980.0, 1250, 10), np.arange(990.0, 1210, 5), np.arange(993.0, 1210, 7)]
)
def test_matching_is_exact_for_a_cubic_and_gives_zero_for_unused_bands(given, used):
    x = np.random.default_rng(0).random((30, len(NM)))
    matching = InputCheck.fit(Bands.from_wavelengths(NM), used, x, np.arange(30)).matching(
        Bands.from_wavelengths(given), "the table"
    )
    spectra = np.full((1, len(given)), np.nan)
    spectra[0, matching.bands_read] = cubic(given[matching.bands_read])
    expected = np.zeros((1, len(NM)))
    expected[0, used] = cubic(NM[used])
    np.testing.assert_allclose(matching.apply(spectra), expected, atol=1e-12)


@pytest.mark.parametrize("order", "CF")
def test_distances_follow_their_definitions_over_several_blocks(order):
    random = np.random.default_rng(0)
    domain = Domain.fit(random.random((60, 300)), np.arange(60))
    x = np.array(random.random((2000, 300)) * random.uniform(0.001, 2, (2000, 1)), order=order)
    z = (x - domain.mean) / domain.std
    scores = z @ domain.axes
    t2 = (scores**2 / domain.variances).sum(1) / domain.limits[0]
    q = ((z - scores @ domain.axes.T) ** 2).sum(1) / domain.limits[1]
    faintness = np.linalg.norm(domain.mean) / 25 / np.linalg.norm(x, axis=1)
    np.testing.assert_allclose(domain.distances(x), [t2, q, np.max([t2, q, faintness], axis=0)])
