import numpy as np

from hsinet.breeding.mixed_model import Estimates
from hsinet.selection.index import Candidates


def test_a_full_family_is_passed_over_and_trees_of_unknown_mothers_are_not():
    score, family = np.array([9.0, 8, 7, 6, 5, 4, 3, 10]), np.array([0, 0, 0, -1, -1, -1, 1, 1])
    effects = Estimates(score, score, score)
    candidates = Candidates(
        {}, family, score > 0, score < 10, effects, {}, is_eligible=score > 0, is_check=score < 0
    )
    assert np.flatnonzero(candidates.choose_best(score, 5, max_per_family=2)).tolist() == [0, 1, 3, 4, 5]
    assert not candidates.choose_best(0 * score, 5).any()
