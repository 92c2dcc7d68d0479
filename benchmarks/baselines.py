"""``train`` with auto and the baselines. Every contender does five grouped folds and the refit."""

import sys
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np

import hsinet
from benchmarks import held_out
from benchmarks.harness import Case, Sampled, hsinet_command, process
from benchmarks.peers import pls
from benchmarks.trials import arrays, trial, trial_file

FITS = 6
CLASSIFIERS = ("lda", "random_forest")
LANDMARKS = 1000


def own(table, target, *overrides):
    return held_out.of_run(lambda: hsinet.train(table, target, group="family", overrides=overrides))


def treatments(x):
    """Raw and SNV, as they are or differentiated once or twice at three widths."""
    from scipy.signal import savgol_filter

    windows = [max(least, int(share * x.shape[1])) | 1 for share, least in ((0.01, 5), (0.03, 9), (0.08, 17))]
    for base in (x, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)):
        yield base
        for window, order in product(windows, (1, 2)):
            yield savgol_filter(base, window, 2, order)


def pls_search(x, y, groups, nested, most, fits):
    """PLS with up to 30 components on the first ``most`` of 14 treatments, centred and autoscaled."""
    from sklearn.cross_decomposition import PLSRegression

    found = []
    for treated, scale in product(islice(treatments(x), most), (False, True)):
        if nested:
            found.append(pls.with_sklearn(treated, y, groups, 5, 1, 30, scale, most=fits))
            continue
        folds = [
            (
                test,
                pls.by_count(
                    PLSRegression(30, scale=scale, copy=False).fit(treated[train], y[train]), treated[test]
                ),
            )
            for train, test in islice(pls.outer_folds(groups, 5, 1), fits)
        ]
        found += list(pls.gathered((len(y), 30), folds).T)
    return min(found, key=lambda predicted: np.nanmean((predicted - y) ** 2))


def auto(rows, bands, folder: Path):
    """The flat search has no inner folds: it chooses on the test rows, so its score flatters it."""
    table = trial(rows, bands)
    x, y, groups = arrays(table)
    search, fits = partial(pls_search, x, y, groups), FITS if rows * bands < 10**6 else 1
    return {
        "hsinet": own(table, "lignin", "model=auto"),
        "scikit-learn, nested": Sampled(
            held_out.of_peer(partial(search, True, 1, fits), y), fits / FITS / 14
        ),
        "scikit-learn, flat": Sampled(
            held_out.of_peer(partial(search, False, 4, fits), y), 4 * fits / FITS / 14
        ),
    }


def peer(model, rows, share):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
    from sklearn.kernel_approximation import Nystroem
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.linear_model import Ridge, RidgeCV
    from sklearn.pipeline import make_pipeline

    trees = {"n_estimators": int(500 * share), "n_jobs": -1}
    nystroem = make_pipeline(Nystroem(n_components=LANDMARKS, random_state=0), Ridge(fit_intercept=False))
    return {
        "kernel_ridge": nystroem if rows > 2 * LANDMARKS else KernelRidge(kernel="rbf"),  # as hsinet chooses
        "rank_head": RidgeCV(np.logspace(-3, 7, 21)),  # the squared pair loss is a ridge
        "lda": LinearDiscriminantAnalysis("svd" if rows < 5000 else "lsqr"),
        "random_forest": RandomForestClassifier(**trees, class_weight="balanced", oob_score=True),
        "extra_trees": ExtraTreesRegressor(**trees, min_samples_leaf=3, max_features=0.6),
    }[model]


def baseline(model, rows, bands, folder: Path):
    from sklearn.preprocessing import StandardScaler

    table = trial(rows, bands)
    x, y, groups = arrays(table)
    if model in CLASSIFIERS:
        y = np.digitize(y, np.quantile(y, [0.3, 0.7]))
        table["lignin"] = np.array(["low", "middle", "high"])[y]
    large, forest = rows * bands > 10**6, model in ("random_forest", "extra_trees")
    fits, share = 1 if large else FITS, 0.2 if large and forest else 1

    def with_sklearn():
        predicted = []
        for train, test in islice(pls.outer_folds(groups, 5, 1), fits):
            z = x if forest else StandardScaler().fit(x[train]).transform(x)
            level = 0 if model in CLASSIFIERS else y[train].mean()  # KernelRidge has no intercept
            fitted = peer(model, len(train), share).fit(z[train], y[train] - level)
            predicted.append((test, fitted.predict(z[test]) + level))
        return pls.gathered(rows, predicted)

    fixed = {
        "kernel_ridge": ["model.alpha=1", "model.gamma=auto", f"model.landmarks={LANDMARKS}"],
        "lda": ["model.shrinkage=0"],
    }
    return {
        "hsinet": own(table, "lignin", f"model={model}", *fixed.get(model, ())),
        "scikit-learn": Sampled(held_out.of_peer(with_sklearn, y), fits / FITS * share),
    }


def auto_command(rows, bands, folder: Path):
    flags = ["--target", "lignin", "--group", "family", "--out", folder / "run", "--overwrite", "model=auto"]
    return {
        "hsinet": hsinet_command("train", trial_file(folder, rows, bands), *flags),
        "imports alone": process(sys.executable, "-c", "import lightning, hydra, pandas, matplotlib.figure"),
    }


SIZES = ((200, 181), (1000, 2150), (10_000, 300))
CASES = [
    *(
        Case(
            "train auto",
            f"{rows:,} × {bands:,}",
            partial(auto, rows, bands),
            {"scikit-learn, nested": 2, "scikit-learn, flat": None},
            check=held_out.ROUGH,
        )
        for rows, bands in ((300, 2150), *SIZES)
    ),
    *(
        Case(
            f"train {model}",
            f"{rows:,} × {bands:,}",
            partial(baseline, model, rows, bands),
            {"scikit-learn": 2},
            check=held_out.ROUGH if model in CLASSIFIERS else held_out.CLOSE,
        )
        for model in ("rank_head", "kernel_ridge", "lda", "random_forest", "extra_trees")
        for rows, bands in SIZES
    ),
    Case("train auto", "300 × 2,150", partial(auto_command, 300, 2150), {"imports alone": None}, "command"),
]
