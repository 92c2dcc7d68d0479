import numpy as np
import pytest
from scipy.stats import linregress
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hsinet.breeding.family_model import Design, fit_reml
from hsinet.selection.base_learners import FamilySpectra
from hsinet.selection.family_scale import Calibration, FoldTargets, fit_line, means_and_contrasts
from hsinet.selection.frcf import Gate
from hsinet.selection.head import HeadSearch, fit_heads


def test_blocks_count_equally_and_a_missing_contrast_is_zero():
    design = Design(np.array([0, 0, 0, 0, 1]), np.array([0, 0, 0, 1, 1]), 2, 2)
    features = means_and_contrasts(np.array([[1.0], [2], [3], [10], [7]]), design, np.arange(2), True)
    assert features.tolist() == [[6, -8], [7, 0]]


def test_with_more_blocks_the_contrasts_are_deviations():
    design = Design(np.zeros(3, int), np.arange(3), 1, 3)
    assert means_and_contrasts(np.array([[1.0], [2], [6]]), design, np.arange(3), True).tolist() == [
        [3, -2, -1, 3]
    ]


@pytest.mark.parametrize("same_blocks", [True, False])
def test_perfect_predictions_give_the_blups_in_an_unbalanced_trial(same_blocks):
    rng = np.random.default_rng(0)
    design = Design(rng.integers(12, size=70), rng.integers(4, size=70), 12, 4)
    values = rng.normal(size=(70, 2)) + rng.normal(size=(12, 2))[design.family] + 5 * design.block[:, None]
    fit = fit_reml(design.cells(values))
    ratios = fit.variances[:, :2] / fit.variances[:, 2:]
    fold = FoldTargets(design, np.ones(12, bool), values, fit.blup.T, fit.mean, ratios, 0, np.zeros(12, int))
    calibration = Calibration.fit(values, fold, as_blup=True)
    np.testing.assert_allclose(calibration(values, design, same_blocks), fit.blup.T, atol=1e-9)


def test_the_line_matches_polyfit_and_never_reverses_an_order():
    x = np.arange(6.0)
    y = np.column_stack([x**2, -x])
    y[2, 0] = np.nan
    slope, intercept = fit_line(np.column_stack([x, x]), y)
    np.testing.assert_allclose([slope[0], intercept[0]], np.polyfit(np.delete(x, 2), np.delete(x, 2) ** 2, 1))
    assert (slope[1], intercept[1]) == (0, -2.5)


def test_the_papers_gate():
    targets = np.zeros((4, 4))
    anchor = np.ones((3, 4, 4))
    head = np.ones((3, 4, 4)) * [0, -1, 0.999, 1.1]  # perfect; best halfway; a gain under 0.5%; worse
    head[0, :, 3] = 0  # but much better in one partition of the three
    assert Gate().choose_weights(anchor, head, targets).weight.tolist() == [0.75, 0.5, 0, 0]


def test_trust_in_the_head_gives_way_to_many_families():
    gate = Gate(improved=0, gain=None, most=1, trust=10)
    weights = [
        gate.choose_weights(np.ones((3, n, 1)), np.full((3, n, 1), 1.2), np.zeros((n, 1))).weight[0]
        for n in (10, 1000)
    ]
    assert weights[0] > 0.7 and weights[1] == 0


def test_the_head_is_ridge_on_standardised_features_and_holds_out_whole_folds():
    rng = np.random.default_rng(0)
    x, folds = rng.normal(3, 9, (40, 4)), np.tile(np.arange(40) % 4, (2, 1))
    y = x @ rng.normal(size=(4, 2)) + rng.normal(size=(40, 2))
    search = HeadSearch("squared", 0.5, [0.5, 1000], [0], [None], 0.35)
    [(head, held_out)] = fit_heads([x], [y], [folds], search)
    z = (x - x.mean(0)) / x.std(0, ddof=1)
    np.testing.assert_allclose(head(x), Ridge(0.5).fit(z, y).predict(z))
    np.testing.assert_allclose(
        held_out[0, ::4], Ridge(0.5).fit(z[folds[0] > 0], y[folds[0] > 0]).predict(z[::4])
    )


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_a_head_ends_as_it_would_alone_and_takes_no_bit_from_the_others(loss):
    rng = np.random.default_rng(1)
    x, folds = rng.normal(size=(3, 40, 4)), np.tile(np.arange(40) % 4, (3, 2, 1))
    y = x @ rng.normal(size=(4, 3)) + rng.normal(size=(3, 40, 3))
    y[0, 30:], y[1, :4], y[2, ::7, 1] = np.nan, np.nan, np.nan
    search = HeadSearch(loss, 0.5, [0.5, 30], [0, 0.5], [1, None], 0.35)
    together = fit_heads(x, y, folds, search)
    for at, (head, held_out) in enumerate(together):
        [(alone, expected)] = fit_heads(x[at, None], y[at, None], folds[at, None], search)
        np.testing.assert_allclose(head(x[at]), alone(x[at]), atol=1e-9)
        np.testing.assert_allclose(held_out, expected, atol=1e-9)
    y[1:] = y[1:] * 0 + x[1:, :, :1] + rng.normal(0, 2, (2, 40, 3))
    changed = fit_heads(x, y, folds, search)
    assert changed[1][0].setting[2] != together[1][0].setting[2]
    np.testing.assert_array_equal(changed[0][0](x[0]), together[0][0](x[0]))
    np.testing.assert_array_equal(changed[0][1], together[0][1])


def test_the_family_spectrum_learner_matches_scikit_learn():
    rng = np.random.default_rng(0)
    spectra, blups, new = rng.normal(size=(15, 30)), rng.normal(size=(15, 2)), rng.normal(size=(3, 30))
    line = FamilySpectra().fit(spectra, blups)
    expected = make_pipeline(StandardScaler(), PCA(4), Ridge(10)).fit(spectra, blups).predict(new)
    np.testing.assert_allclose(line[0] + new @ line[1:], expected)


def test_the_slope_of_calibrated_predictions_leaves_one_only_on_clear_evidence():
    rng = np.random.default_rng(0)
    design, x = Design(np.arange(20), np.zeros(20, int), 20, 1), rng.normal(size=(20, 2))
    targets = x * [1, 2] + rng.normal(0, 0.3, (20, 2))
    fold = FoldTargets(
        design, np.ones(20, bool), targets, targets, np.zeros(2), np.ones((2, 2)), 0, np.zeros(20, int)
    )
    slopes = Calibration.fit(x, fold, as_blup=False, prefer_unit_slope=True).slope
    line = linregress(x[:, 1], targets[:, 1])
    assert slopes == pytest.approx([1, line.slope - (2.5 * line.stderr) ** 2 / (line.slope - 1)])
