import numpy as np
import pandas as pd
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression

import hsinet
from hsinet.config.compose import compose_settings
from hsinet.evaluation.splits import Splitter, refit_member
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

WIDE, TALL = (45, 200), (900, 25)


def problem(rows, bands):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, bands)).cumsum(1) + 100
    return x, (x[:, [3, 11, 20]] + 2 * rng.normal(size=(rows, 3))) * [1, 100, 0.01]


def fit(x, y, *overrides, classes=()):
    task = Task(
        Bands.from_wavelengths(np.arange(x.shape[1]) + 400),
        tuple("abc")[: 1 if classes else y.shape[1]],
        classes,
    )
    samples = Samples(task, x, y, np.arange(len(x)) // 3)
    members = Splitter(3).members(samples.groups, 0)
    fitted = Dispatcher().fit_members(
        FitSettings.from_config(compose_settings("train", ["model=pls", *overrides])),
        samples,
        [*members, refit_member(members)],
    )
    return samples, members, fitted


def reference(components, scale=True):
    return PLSRegression(components, scale=scale, tol=1e-28, max_iter=20_000)


@pytest.mark.parametrize("shape", [WIDE, TALL])
@pytest.mark.parametrize("preprocess", ["center", "autoscale"])
@pytest.mark.parametrize("joint", [False, True])
def test_predictions_equal_scikit_learns(shape, preprocess, joint):
    x, y = problem(*shape)
    _, members, fitted = fit(x, y, "model.components=12", f"preprocess={preprocess}", f"model.joint={joint}")
    for member, predicted in zip(members, fitted.predictions, strict=False):
        model, rows = reference(12, preprocess == "autoscale"), member.train
        parts = [y] if joint else np.hsplit(y, 3)
        expected = np.hstack([model.fit(x[rows], each[rows]).predict(x[~rows]) for each in parts])
        np.testing.assert_allclose(predicted[~rows], expected, rtol=0, atol=1e-8)


def test_real_spectra_with_many_components_equal_scikit_learn(shared):
    table = pd.read_csv(shared / "data/tables/ely_crops_leaf/data.csv.gz")
    x, y = table.iloc[:, 8:].to_numpy(), table[["nitrogen"]].to_numpy()
    for preprocess in ("center", "autoscale"):
        _, members, fitted = fit(x, y, "model.components=30", f"preprocess={preprocess}")
        rows = members[0].train
        expected = reference(30, preprocess == "autoscale").fit(x[rows], y[rows]).predict(x[~rows])
        np.testing.assert_allclose(fitted.predictions[0, ~rows], expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("shape", [WIDE, TALL])
@pytest.mark.parametrize("choose_by", ["rows", "groups"])
def test_the_count_is_that_of_a_plain_inner_loop(shape, choose_by):
    x, y = problem(*shape)
    y[::7, 0] = np.nan
    samples, members, fitted = fit(x, y, "model.max_components=8", f"model.choose_by={choose_by}")
    member, known = members[1], ~np.isnan(y[:, 0])
    folds = np.where(known, samples.inner_folds(member), -1)
    residuals = np.full((len(x), 8), np.nan)
    for fold, count in np.ndindex(5, 8):
        train, check = (folds >= 0) & (folds != fold), folds == fold
        residuals[check, count] = (
            reference(count + 1).fit(x[train], y[train, 0]).predict(x[check]) - y[check, 0]
        )
    units = samples.groups if choose_by == "groups" else np.arange(len(x))
    errors = (pd.DataFrame(residuals).groupby(units).mean() ** 2).mean().to_numpy() ** 0.5
    np.testing.assert_allclose(fitted.diagnostics[1]["inner_error"][0], errors, rtol=1e-9)
    expected = reference(errors.argmin() + 1).fit(x[folds >= 0], y[folds >= 0, 0]).predict(x[~member.train])
    np.testing.assert_allclose(fitted.predictions[1, ~member.train, 0], expected, rtol=0, atol=1e-8)


def test_pls_da_picks_the_class_of_scikit_learns_largest_score():
    x, y = problem(*WIDE)
    one_hot = np.eye(3)[np.digitize(y[:, 0], np.quantile(y[:, 0], [0.3, 0.6]))]
    _, (member, *_), fitted = fit(x, one_hot, "model.components=4", classes=tuple("xyz"))
    scores = reference(4).fit(x[member.train], one_hot[member.train]).predict(x[~member.train])
    assert (fitted.predictions[0, ~member.train].argsort(1) == scores.argsort(1)).all()
    np.testing.assert_allclose(fitted.predictions[0, ~member.train].sum(1), 1)


@pytest.mark.parametrize("joint", [False, True])
def test_more_components_than_the_rank_give_least_squares_on_each_targets_own_rows(joint):
    x, y = problem(90, 25)
    x = x[:, :4] @ np.random.default_rng(1).normal(size=(4, 25))
    y[::3, 1] = np.nan
    _, (member, *_), fitted = fit(x, y, "model.components=20", f"model.joint={joint}")
    for target in range(3):
        rows = member.train & ~np.isnan(y[:, target])
        expected = LinearRegression().fit(x[rows, :4], y[rows, target]).predict(x[~member.train, :4])
        np.testing.assert_allclose(fitted.predictions[0, ~member.train, target], expected, rtol=1e-8)


def test_vip_follows_its_definition():
    x, y = problem(*WIDE)
    for preprocess in ("center", "autoscale"):
        model = reference(4, preprocess == "autoscale").fit(x, y[:, 0])
        explained = model.y_loadings_[0] ** 2 * (model.x_scores_**2).sum(0)
        expected = np.sqrt(x.shape[1] * model.x_weights_**2 @ explained / explained.sum())
        _, _, fitted = fit(x, y, "model.components=4", f"preprocess={preprocess}")
        np.testing.assert_allclose(fitted.diagnostics[-1]["vip"][0], expected, rtol=1e-7)


def test_a_constant_band_changes_nothing():
    x, y = problem(20, 25)
    with_constant = fit(np.insert(x[:, :10], 4, 0.1, axis=1), y)[2].predictions
    np.testing.assert_allclose(with_constant, fit(x[:, :10], y)[2].predictions, rtol=1e-8)


def test_a_trait_that_is_constant_in_a_training_fold_gives_its_mean_and_a_note(trial_table):
    table = trial_table.assign(score=np.where(trial_table["batch"] == 2, trial_table["lignin"], 0.1))
    run = hsinet.train(table, "score", group="family", fold="batch", overrides=["model=pls"])
    np.testing.assert_allclose(run.predictions.query("fold == 2")["predicted"], 0.1)
    assert any("'score' is constant" in note and "fold 2" in note for note in run.notes)


@pytest.mark.parametrize("preprocess", ["autoscale", "savgol1"])
def test_exported_coefficients_reproduce_predict(preprocess, tmp_path):
    x, y = problem(*WIDE)
    table = pd.DataFrame(x * np.geomspace(1, 1000, x.shape[1]), columns=np.arange(x.shape[1]) + 400)
    overrides = ["model=pls", f"preprocess={preprocess}", "preprocess.drop=[450,460]"]
    run = hsinet.train(table.assign(y=y[:, 0]), "y", overrides=overrides, out=tmp_path / "run")
    intercept, *slopes = pd.read_csv(tmp_path / "run/coefficients.csv")["y"]
    np.testing.assert_allclose(
        table.to_numpy() @ slopes + intercept, run.model.predict(table)["y"], rtol=1e-9
    )
