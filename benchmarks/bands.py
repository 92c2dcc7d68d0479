"""Choosing 8 bands inside each of 5 folds, and on all rows, beside scikit-learn's forward selection."""

from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import hsinet
from benchmarks.checks import LikeError
from benchmarks.harness import Answered, Case, Contenders, Sampled
from benchmarks.held_out import of_peer
from benchmarks.peers.pls import gathered, outer_folds
from benchmarks.trials import arrays, trial

PEER = "scikit-learn"


def forward_selection(x: np.ndarray, y: np.ndarray, groups: np.ndarray, most: int) -> np.ndarray:
    """The held-out predictions in the first ``most`` folds, for one ridge penalty and 8 bands."""
    from sklearn.feature_selection import SequentialFeatureSelector
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GroupKFold

    folds = []
    for train, test in islice(outer_folds(groups, 5, 1), most):
        z = (x - x[train].mean(0)) / x[train].std(0)
        ridge = Ridge(1e-4 * len(train))
        inner = list(GroupKFold(5).split(train, groups=groups[train]))
        search = SequentialFeatureSelector(
            ridge, n_features_to_select=8, scoring="neg_mean_squared_error", cv=inner
        )
        chosen = z[:, search.fit(z[train], y[train]).get_support()]
        folds.append((test, ridge.fit(chosen[train], y[train]).predict(chosen[test])))
    return gathered(len(y), folds)


def choose(folder: Path, rows: int, bands: int) -> Contenders:
    table = trial(rows, bands)
    x, y, groups = arrays(table)
    work = partial(hsinet.bands, table, "lignin", 8, group="family")
    return {
        "hsinet": Answered(work, lambda found: np.abs(found.chosen[-1].held_out[0].predicted - y)),
        PEER: Sampled(of_peer(partial(forward_selection, x, y, groups, 1), y), 1 / 6),
    }


CASES = [
    Case("bands", "500 × 100", partial(choose, rows=500, bands=100), {PEER: 10}, check=LikeError(1.5)),
    Case("bands", "1,000 × 2,150", partial(choose, rows=1000, bands=2150)),
    Case("bands", "100,000 × 200", partial(choose, rows=100_000, bands=200)),
]
