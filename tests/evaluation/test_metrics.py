import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from hsinet.evaluation.metrics import classification_scores, confusion_matrix, regression_scores


@pytest.mark.parametrize(
    ("matrix", "accuracy", "kappa", "macro_f1"),
    [  # from the Scots pine paper
        ([[29, 10, 6], [8, 49, 4], [2, 2, 51]], 0.8012, 0.6985, 0.791),
        ([[60, 11], [8, 80]], 0.8805, 0.7573, 0.8786),
        ([[81, 86, 30], [43, 232, 29], [19, 43, 244]], 0.6902, 0.5203, 0.6585),
        ([[56, 16], [21, 68]], 0.7702, 0.5383, 0.7689),
    ],
)
def test_published_confusion_matrices(matrix, accuracy, kappa, macro_f1):
    scores = classification_scores(np.array(matrix))
    assert [round(scores[key], 4) for key in ("accuracy", "kappa", "macro_f1")] == [accuracy, kappa, macro_f1]


@given(st.integers(0, 999))
def test_class_scores_equal_scikit_learns(seed):
    observed, predicted = np.random.default_rng(seed).integers(4, size=(2, 60))
    matrix = confusion_matrix(observed, predicted, 5)
    scores = classification_scores(matrix)
    assert (matrix == metrics.confusion_matrix(observed, predicted, labels=range(5))).all()
    assert scores["kappa"] == pytest.approx(metrics.cohen_kappa_score(observed, predicted))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(observed, predicted, average="macro"))
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(observed, predicted))


@given(st.integers(-12, 12), st.sampled_from([0, 1e3, -1e6]))
def test_scores_hold_in_any_unit_and_at_any_offset(power, offset):
    observed, noise = np.random.default_rng(0).normal(size=(2, 50))
    predicted, unit = observed + noise / 2, 10.0**power
    scores = regression_scores((observed + offset) * unit, (predicted + offset) * unit)
    assert scores["r2"] == pytest.approx(metrics.r2_score(observed, predicted), abs=1e-9)
    assert scores["rmse"] / unit == pytest.approx(metrics.root_mean_squared_error(observed, predicted))
    assert scores["pearson"] == pytest.approx(stats.pearsonr(observed, predicted).statistic)


def test_small_units_in_reverse_order():
    observed = np.array([0.001, 0.002, 0.003, 0.004])
    assert regression_scores(observed, observed[::-1])["r2"] == pytest.approx(-3)


def test_spearman_with_ties_and_constant_scores():
    predicted = np.array([1.0, 2, 3, 4])
    assert round(regression_scores(np.array([1.0, 2, 2, 3]), predicted)["spearman"], 4) == 0.9487
    constant = regression_scores(np.full(4, 0.1), predicted)
    assert np.isnan([constant["spearman"], constant["r2"]]).all()
