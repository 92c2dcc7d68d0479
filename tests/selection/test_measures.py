import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from hsinet.selection.index import share_to_count
from hsinet.selection.measures import selection_measures, top_membership


def test_a_worked_example():
    truth, predicted = (
        np.array([5.0, 4, 3, 2, 1]),
        np.array([9.0, 1, 8, 2, 3]),
    )  # chooses 5 and 3, not 5 and 4
    assert selection_measures(truth, predicted, 2) == pytest.approx(
        {
            "overlap": 1 / 2,
            "capture": (4 - 3) / (4.5 - 3),
            "regret": 0.5 / 2.5**0.5,
            "ndcg": (4 + 2 / np.log2(3)) / (4 + 3 / np.log2(3)),
        }
    )


@given(st.integers(0, 999), st.integers(1, 8), st.integers(0, 2))
def test_ndcg_matches_scikit_learn_with_and_without_ties(seed, count, digits):
    truth, predicted = np.random.default_rng(seed).normal(size=(2, 12)).round(digits)
    expected = ndcg_score([truth - truth.min()], [predicted], k=count)
    assert selection_measures(truth, predicted, count)["ndcg"] == pytest.approx(expected)


def test_a_flat_prediction_gains_nothing_whatever_the_order_of_the_families():
    measures = selection_measures(np.arange(10.0)[::-1], np.zeros(10), 2)
    assert (measures["capture"], measures["overlap"]) == pytest.approx((0, 0.2))
    assert np.isnan(selection_measures(np.zeros(10), np.arange(10.0), 2)["capture"])
    assert top_membership(np.array([3, 1, 1, 0]), 2).tolist() == [1, 0.5, 0.5, 0]


def test_a_fifth_is_rounded_up_without_rounding_error():
    assert [share_to_count(families, 0.2) for families in (3, 15, 24, 35)] == [1, 3, 5, 7]
