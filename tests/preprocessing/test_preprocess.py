import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import savgol_filter
from scipy.stats import zscore
from sklearn.decomposition import PCA

from hsinet import InputError
from hsinet.formats.bands import Bands
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.step import Layout, Step
from hsinet.preprocessing.treatments import MSC, savitzky_golay

X = np.random.default_rng(0).normal(size=(12, 60)).cumsum(1) + 50
TRAIN = np.arange(12) < np.array([[8], [12]])
BANDS = Bands.from_wavelengths(np.arange(60) * 10 + 1000)


def fitted(bands=BANDS, **settings):
    preprocess = Preprocess(**settings)
    preprocess.bind(bands)
    preprocess.fit(torch.tensor(X), torch.tensor(TRAIN))
    return preprocess


@given(st.integers(2, 18), st.integers(0, 150), st.integers(2, 3), st.integers(0, 2))
def test_savitzky_golay_equals_scipys_edges_included(half, extra, order, derivative):
    x = np.random.default_rng(extra).normal(size=(3, 2 * half + 1 + extra))
    expected = savgol_filter(x, 2 * half + 1, order, derivative)
    np.testing.assert_allclose(
        savitzky_golay(torch.tensor(x), 2 * half + 1, order, derivative), expected, atol=1e-10
    )


@pytest.mark.parametrize("scale", [True, False])
def test_each_member_standardises_by_its_own_rows(scale):
    for member, rows in zip(fitted(scale=scale)(torch.tensor(X)), TRAIN, strict=True):
        expected = (X - X[rows].mean(0)) / (X[rows].std(0, ddof=1) if scale else 1)
        np.testing.assert_allclose(member, expected, atol=1e-11)


@pytest.mark.parametrize(("kept", "components"), [(60, 5), (60, 20), (6, 4)])
def test_principal_components_equal_scikit_learns(kept, components):
    preprocess = fitted(components=components, keep=[0, BANDS.wavelengths[kept - 1]])
    learnt = preprocess.fit(torch.tensor(X), torch.tensor(TRAIN))[0]
    for member, in_fit, rows in zip(preprocess(torch.tensor(X)), learnt, TRAIN, strict=True):
        z, rank = ((X - X[rows].mean(0)) / X[rows].std(0, ddof=1))[:, :kept], min(components, rows.sum() - 1)
        expected = PCA(rank).fit(z[rows]).transform(z) * (components / kept) ** 0.5
        np.testing.assert_allclose(member, np.pad(expected, ((0, 0), (0, components - rank))), atol=1e-5)
        np.testing.assert_allclose(in_fit, member, atol=1e-5)


def test_snv_and_msc():
    np.testing.assert_allclose(
        fitted(scatter="snv").transform(torch.tensor(X))[0], zscore(X, 1, ddof=1), atol=1e-12
    )
    for member, rows in zip(fitted(scatter="msc").transform(torch.tensor(X)), TRAIN, strict=True):
        slope, offset = np.polyfit(X[rows].mean(0), X.T, 1)
        np.testing.assert_allclose(member, (X - offset[:, None]) / slope[:, None], rtol=1e-9)


def test_a_new_step_may_change_the_bands_and_learn_and_is_saved():
    class HalvedOverMaximum(Step):
        def bind(self, layout):
            return Layout(layout.bands[::2], [slice(0, len(layout.bands) // 2)])

        def fit(self, x, train):
            return {"maximum": (x * train[..., None]).amax(1, keepdim=True)}

        def transform(self, x, learnt):
            return (x / learnt["maximum"])[..., ::2]

    preprocess = Preprocess(components=3)
    preprocess.steps += [HalvedOverMaximum(), MSC()]
    preprocess.bind(BANDS)
    train = TRAIN[[1, 0, 1]]
    scores = preprocess.fit(torch.tensor(X), torch.tensor(train))[0]
    assert (preprocess.treated_width, preprocess.per_member, preprocess.linear) == (30, True, False)
    assert list(preprocess.state_dict()) == ["maximum", "reference", "mean", "gain", "axes"]
    np.testing.assert_allclose(scores, preprocess(torch.tensor(X)), atol=1e-5)
    for member, rows in zip(preprocess.transform(torch.tensor(X)), train, strict=True):
        halved = (X / X[rows].max(0))[:, ::2]
        slope, offset = np.polyfit(halved[rows].mean(0), halved.T, 1)
        np.testing.assert_allclose(member, (halved - offset[:, None]) / slope[:, None], rtol=1e-8)


def test_the_filter_crosses_neither_dropped_ranges_nor_tissues():
    def apart(*parts):
        return np.hstack([savgol_filter(X[:, part], 5, 2, 1) for part in parts])

    ranged = fitted(keep=[1050, 1550], drop=[[1200, 1290]], derivative=1, window=5)
    np.testing.assert_allclose(
        ranged.transform(torch.tensor(X))[0], apart(slice(5, 20), slice(30, 56)), atol=1e-11
    )
    tissues = Bands(np.tile(BANDS.wavelengths[:30], 2), np.repeat(["heartwood", "sapwood"], 30))
    holed = Bands.from_wavelengths(BANDS.wavelengths + 200 * (np.arange(60) >= 30))
    for bands in (tissues, holed):
        shaped = fitted(bands, derivative=1, window=5).transform(torch.tensor(X))[0]
        np.testing.assert_allclose(shaped, apart(slice(30), slice(30, 60)), atol=1e-11)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"derivative": 1, "window": 10}, "odd"),
        ({"derivative": 1, "window": 61}, "wider"),
        ({"keep": [[1, 2]]}, "none of the bands"),
        ({"drop": [1, 2, 3]}, "ranges in nm"),
        ({"scatter": "svn"}, "snv"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(InputError, match=words):
        fitted(**settings)
