import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_squared_error

from hsinet.errors import InputError
from hsinet.evaluation.splits import Splitter, plan_nested_fits, sum_errors


@given(
    st.sampled_from([2, 3, 4, 5, 10, 12, None]),
    st.integers(1, 2),
    st.booleans(),
    st.integers(1, 5),
    st.integers(0, 99),
)
def test_no_fold_has_a_say_in_its_own_setting(folds, repeats, rotate, validating, seed):
    groups = np.r_[np.arange(14), np.random.default_rng(seed).integers(14, size=40)]
    outer = Splitter(folds, repeats, rotate=rotate).members(groups, seed)
    nesting = plan_nested_fits(outer, groups, None, validating, 5)
    assert len(nesting.evidence_of) == len(outer) + 1
    for fold, choice in zip(outer, nesting.evidence_of, strict=False):
        assert 1 <= len(set(nesting.evidence[choice])) == len(nesting.evidence[choice]) <= validating
        for member, side in nesting.evidence[choice]:
            trained, scored = nesting.members[member].train, nesting.sides[member] == side
            assert trained.any() and scored.any()
            assert not ((trained | scored) & ~fold.train).any()
            assert not set(groups[trained]) & set(groups[scored])


@pytest.mark.parametrize(
    ("folds", "validating", "fits"), [(5, 2, 5), (10, 2, 10), (5, 4, 10), (None, 2, 10), (3, 2, 6)]
)
def test_the_count_of_fits_per_setting(folds, validating, fits):
    groups = np.arange(30)
    assert (
        len(plan_nested_fits(Splitter(folds).members(groups, 0), groups, None, validating, 5).members) == fits
    )


def test_two_groups_are_too_few_to_choose_on():
    groups = np.arange(10) % 2
    with pytest.raises(InputError, match="trains on one group"):
        plan_nested_fits(Splitter(2).members(groups, 0), groups, None, 2, 5)


def test_the_tally_gives_the_brier_score_and_skips_gaps():
    rng = np.random.default_rng(0)
    labels, p, sides = rng.integers(3, size=60), rng.dirichlet(np.ones(3), 60), np.arange(60) % 3 - 1
    y = np.eye(3)[labels]
    y[:6] = np.nan
    count, squares, wrong = sum_errors(y, p, sides, classes=True)[1, 0]
    rows = (sides == 1) & (np.arange(60) >= 6)
    assert (count, wrong) == (18, np.sum(p[rows].argmax(1) != labels[rows]))
    assert squares / count == pytest.approx(3 * mean_squared_error(y[rows], p[rows]))
