"""Which wavelengths matter, and the scores by scan."""

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.evaluation.importance import band_importance
from hsinet.formats.bands import Bands

NM = np.arange(1000, 2200, 15)


def peak(centre, width):
    return np.exp(-0.5 * ((NM - centre) / width) ** 2)


@pytest.fixture(scope="module")
def table():
    """``a`` absorbs at 1300 nm and ``b`` at 1900 nm, under scatter and beside stronger peaks of other things."""
    rng = np.random.default_rng(1)
    amounts = rng.normal(size=(100, 5))
    peaks = [0.03 * peak(1300, 25), 0.03 * peak(1900, 25), 0.05 * peak(1400, 40), 0.08 * peak(1650, 30)]
    x = 0.5 + 0.2 * np.sin(NM / 200) + amounts[:, :4] @ peaks
    x = x * (1 + 0.05 * amounts[:, 4:]) + 0.001 * rng.normal(size=x.shape)
    traits = {"a": amounts[:, 0], "b": amounts[:, 1], "grade": np.where(amounts[:, 1] > 0, "high", "low")}
    return pd.DataFrame(x, columns=NM.astype(str)).assign(**traits)


def test_a_linear_models_importance_is_coefficient_times_covariance():
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=(50, 6)) @ rng.normal(size=(6, 6)), rng.normal(size=(6, 2))
    slopes[:, 1] = 0  # a constant prediction rests on nothing
    found = band_importance(
        lambda spectra: spectra @ slopes + 0.1, x, np.arange(6), Bands.from_wavelengths(NM[:6])
    )
    covariance = np.cov(x.T) @ slopes[:, 0]
    np.testing.assert_allclose(found, [slopes[:, 0] * covariance / (slopes[:, 0] @ covariance), np.zeros(6)])


def test_one_band_among_many_is_found_though_its_effect_is_not_monotonic():
    x = np.random.default_rng(0).normal(size=(120, 500))
    found = band_importance(
        lambda x: x[:, [123]] ** 2, x, np.arange(500), Bands.from_wavelengths(np.arange(500) + 400)
    )
    assert found.argmax() == 123


@pytest.mark.parametrize(
    "overrides",
    [
        "model=pls preprocess=savgol2",
        "model=pls preprocess=snv preprocess.drop=[1500,1700]",
        "model=extra_trees model.trees=20 preprocess=savgol1 preprocess.window=5",
        "model=mlp model.steps=100 model.ensemble=1",
    ],
)
def test_importance_peaks_at_each_targets_own_band(table, overrides):
    run = hsinet.train(table, ["grade", "a", "b"], overrides=[*overrides.split(), "split.folds=3"])
    found = run.importance
    assert list(found) == ["target", "wavelength", "importance", "sd"]
    peaks = found.loc[found.groupby("target", sort=False)["importance"].idxmax()]
    np.testing.assert_allclose(peaks["wavelength"], [1900, 1300, 1900], atol=30)
    assert (peaks["importance"] > peaks["sd"]).all()
    assert (peaks["sd"] > 0).all()


def test_pixels_are_also_scored_by_scan(table):
    rng = np.random.default_rng(0)
    pixels = table[:30].assign(scan=[f"s{n}" for n in range(30)]).loc[np.repeat(range(30), 4)]
    pixels[NM.astype(str)] += 0.02 * rng.normal(size=(120, len(NM)))
    pixels["own"] = rng.normal(size=120)
    run = hsinet.train(
        pixels, ["a", "grade", "own"], model="pls", group="scan", overrides=["split.repeats=2"]
    )
    by_scan = run.metrics["by_scan"]["pls"]
    assert list(by_scan) == ["a", "grade"]
    rows = dict(list(run.predictions.groupby("target")))
    means = rows["a"].astype({"observed": float, "predicted": float}).groupby(["repeat", "group"])
    errors = means["predicted"].mean() - means["observed"].mean()
    assert (by_scan["a"]["count"], by_scan["a"]["rmse"]) == (30, pytest.approx((errors**2).mean() ** 0.5))
    votes = rows["grade"].groupby(["repeat", "group"])
    is_right = (votes["p_high"].mean() > 0.5) == (votes["observed"].first() == "high")
    assert by_scan["grade"]["accuracy"] == pytest.approx(is_right.mean())
    assert "For grade, the mean prediction of each scan is right" in " ".join(run.answer())
