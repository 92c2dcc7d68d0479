"""A run whose families are named by two columns serves the commands that follow it."""

import hsinet
from hsinet.simulation.trial import simulate_trial


def test_sample_finds_the_families_of_two_columns():
    trees = simulate_trial(families=10, trees=8, tissues=(), h2=(2, 2)).table
    number = trees.groupby("family").ngroup()
    trees = trees.assign(valley=number // 5 + 1, family=number % 5 + 1)
    run = hsinet.select(trees[["valley", "family", "lignin"]], "lignin", "valley:family")
    picks = hsinet.sample(trees, n=4, model=run).picks
    assert len(run.ranking) == 10 and set(picks.group) <= set(run.ranking.group)
