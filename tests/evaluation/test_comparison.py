from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from hsinet.evaluation.comparison import compare_models, compare_with_best
from hsinet.evaluation.held_out import HeldOut
from hsinet.report.grades import Skill
from hsinet.report.leaderboard import leaderboard_answer


def held(errors):
    zeros = np.zeros(len(errors))
    return HeldOut(
        "y", (), np.arange(len(errors)), zeros, zeros, zeros, errors, zeros + 3, np.zeros((len(errors), 0))
    )


def test_intervals_and_tests_match_scipy():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(12), np.arange(12) + 2)
    errors = {
        name: scale * rng.normal(size=len(groups)) for name, scale in {"pls": 1.1, "a": 1, "b": 3}.items()
    }
    board = compare_models({name: held(each) for name, each in errors.items()}, groups, "pls", 0).set_index(
        "model"
    )
    sums = {name: np.bincount(groups, each**2) for name, each in errors.items()}
    pairs = list(combinations(board.index, 2))
    p = [
        stats.permutation_test([sums[a] - sums[b]], np.sum, permutation_type="samples").pvalue
        for a, b in pairs
    ]
    assert list(board["p_vs_best"][1:]) == pytest.approx(p[:2], abs=0.01)
    assert list(board["q_vs_best"][1:]) == pytest.approx(stats.false_discovery_control(p)[:2], abs=0.01)
    assert list(board["vs_best"]) == ["", "within noise", "worse"]
    assert board.loc["b", "vs_pls"] == "worse"
    rmse = lambda total, count, axis: np.sqrt(total.sum(axis) / count.sum(axis))  # noqa: E731
    interval = stats.bootstrap(
        [sums["b"], np.bincount(groups)], rmse, paired=True, method="percentile", random_state=0
    )
    assert list(board.loc["b", ["lower", "upper"]]) == pytest.approx(interval.confidence_interval, rel=0.02)


@pytest.mark.parametrize(("error", "skill"), [(3.2, "no better"), (2.95, "within noise"), (1, "better")])
def test_only_a_model_that_beats_the_guess_wins(error, skill):
    spread = np.sqrt(np.linspace(0.2, 1.8, 40))  # the guess is always 3 off
    models = {"auto": held(error * spread), "pls": held(5 * spread)}
    board = compare_models(models, np.arange(40), "pls", 0)
    assert board["q_vs_pls"][0] < 0.001
    assert board["vs_guess"][0] == skill
    assert board["vs_pls"][0] == ("better" if skill == "better" else "no winner")
    assert board["vs_best"][1] == ("worse" if skill == "better" else "no winner")
    [said] = leaderboard_answer(board, "auto", [Skill(models["auto"], np.arange(40), None, skill)], "pls")
    assert ("comes first" in said) == ("clearly ahead" in said) == (skill == "better")


def test_equal_models_are_seldom_told_apart_although_errors_cluster_in_groups():
    rng, groups = np.random.default_rng(2), np.repeat(np.arange(15), 20)
    boards = [
        compare_models(
            {name: held(rng.normal(size=15)[groups] + rng.normal(size=300) / 4) for name in "abcd"},
            groups,
            None,
            0,
        )
        for _ in range(60)
    ]
    assert np.mean([(each["vs_best"] == "worse").any() for each in boards]) <= 0.1


def test_tied_settings_are_seldom_called_worse_and_a_real_difference_is_found():
    rng = np.random.default_rng(0)
    worse = []
    for _ in range(60):
        errors = rng.normal(size=(25, 4, 1)) + 0.5 * rng.normal(size=(25, 4, 21)) * [*[1] * 20, 3]
        losses = np.square(errors).sum(1) * rng.lognormal(size=(25, 1))
        worse.append(compare_with_best(losses, losses.sum(0).argmin())["vs_best"] == "worse")
    assert np.mean(worse, 0)[:20].mean() < 0.05 and np.mean(worse, 0)[20] > 0.8


def test_a_steady_but_tiny_difference_is_a_tie_and_one_wild_group_hides_no_real_one():
    best = np.random.default_rng(0).chisquare(4, 20)
    wild = np.r_[1e6, 2 * best[1:]]
    found = compare_with_best(np.column_stack([best, best * (1 + 1e-7), best, wild]), 0)
    assert found["vs_best"].tolist() == ["", "within noise", "within noise", "worse"]
