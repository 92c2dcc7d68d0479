"""Nested PLS validation with ikpls and with scikit-learn. Run as a script, it is the whole job on one CSV file."""

import contextlib
import io
import sys
from itertools import islice

import numpy as np
from sklearn.model_selection import GroupKFold


def outer_folds(groups, folds, repeats):
    """Training and test rows of every fold, and last all rows for the refit."""
    for repeat in range(repeats):
        yield from GroupKFold(folds, shuffle=True, random_state=repeat).split(groups, groups=groups)
    yield np.arange(len(groups)), np.arange(1)


def gathered(shape, folds):
    """Each row's first prediction among the folds' (test rows, predictions), and NaN where it has none."""
    predicted = np.full(shape, np.nan)
    for test, values in reversed(folds):
        predicted[test] = values
    return predicted


def by_count(model, x):
    """A scikit-learn PLS model's predictions with 1, 2, 3 and more components: (rows, components)."""
    return (model.transform(x) * model.y_loadings_[0] * model._y_std).cumsum(1) + model.intercept_


def with_ikpls(x, y, groups, folds, repeats, components, scale=True, most=None):
    """Algorithm 1 for wide tables and 2 for tall ones, as its authors advise."""
    from ikpls.fast_cross_validation.numpy import PLS as FastCV
    from ikpls.numpy import PLS

    options = {
        "algorithm": 1 if len(x) < 3 * x.shape[1] else 2,
        "scale_X": scale,
        "scale_Y": scale,
        "copy": False,
    }
    predicted = []
    for train, test in islice(outer_folds(groups, folds, repeats), most):
        inner = np.unique(groups[train], return_inverse=True)[1] % 5
        own_x, own_y = x[train], y[train]
        with contextlib.redirect_stdout(io.StringIO()):
            errors = FastCV(**options).cross_validate(
                own_x, own_y, components, inner, lambda y, p: ((p - y) ** 2).sum((1, 2)), n_jobs=1, verbose=0
            )
        best = int(sum(errors.values()).argmin()) + 1
        model = PLS(**options)
        model.fit(own_x, own_y, best)
        predicted.append((test, model.predict(x[test], n_components=best)[:, 0]))
    return gathered(len(y), predicted), model


def with_sklearn(x, y, groups, folds, repeats, components, scale=True, most=None):
    """One fit per inner fold gives every component count."""
    from sklearn.cross_decomposition import PLSRegression

    predicted = []
    for train, test in islice(outer_folds(groups, folds, repeats), most):
        errors = np.zeros(components)
        for fit, check in GroupKFold(5).split(train, groups=groups[train]):
            model = PLSRegression(components, scale=scale, copy=False).fit(x[train[fit]], y[train[fit]])
            errors += ((by_count(model, x[train[check]]) - y[train[check], None]) ** 2).sum(0)
        model = PLSRegression(int(errors.argmin()) + 1, scale=scale, copy=False).fit(x[train], y[train])
        predicted.append((test, model.predict(x[test])))
    return gathered(len(y), predicted)


if __name__ == "__main__":
    import pandas as pd
    from matplotlib.figure import Figure

    from benchmarks.trials import arrays

    x, y, groups = arrays(pd.read_csv(sys.argv[1], engine="pyarrow"))
    predicted, model = with_ikpls(x, y, groups, folds=5, repeats=1, components=30)
    pd.DataFrame({"observed": y, "predicted": predicted}).to_csv(f"{sys.argv[1]}.out.csv")
    figure = Figure()
    left, right = figure.subplots(1, 2)
    left.plot(y, predicted, ".")
    right.plot(model.B[-1])
    figure.savefig(f"{sys.argv[1]}.png")
