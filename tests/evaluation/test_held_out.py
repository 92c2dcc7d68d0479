from types import SimpleNamespace

import numpy as np

from hsinet.evaluation.held_out import collect_held_out


def test_the_guess_at_a_class_is_never_worse_than_chance():
    """Each fold's training rows have most of the class that its held-out rows lack."""
    y = np.eye(2)[[0, 0, 1, 1, 0, 0, 1, 1, 1]]
    groups = np.array([0, 0, 1, 1, 2, 2, 3, 3, 3])
    folds = [SimpleNamespace(train=groups != each, repeat=0, fold=each) for each in range(4)]
    (held,) = collect_held_out(["kind"], ("a", "b"), y, folds, np.zeros((4, 9, 2)))
    assert held.baseline.loss.sum() == 4
