"""auto, kernel ridge, LDA and the forests: what they share, and each against an independent reference."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import hsinet
from hsinet.config.compose import compose_settings
from hsinet.errors import InputError
from hsinet.evaluation.splits import Member, Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.inference.spec import ModelSpec
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

TALL = "auto screen_rows=32 finalists=4 landmarks=16"
REGRESSORS = [
    "auto",
    TALL,
    "kernel_ridge",
    "kernel_ridge landmarks=16",
    "extra_trees trees=30",
    "random_forest trees=30",
]
CLASSIFIERS = ["auto", TALL, "kernel_ridge", "lda", "random_forest trees=30"]
ONE_TREE = "random_forest trees=1 features=1.0 bootstrap=false"


def config(model):
    name, *own = model.split()
    return compose_settings("train", [f"model={name}", *(f"model.{each}" for each in own)])


def samples(x, y, groups=None, bands=None):
    """Whole numbers in ``y`` are classes."""
    bands = bands or Bands.from_wavelengths(np.arange(x.shape[1]) + 400.0)
    groups = np.arange(len(x)) if groups is None else groups
    if y.dtype.kind in "ib":
        one_hot = np.eye(int(y.max()) + 1)[y.astype(int)]
        return Samples(Task(bands, ("kind",), tuple(map(str, range(one_hot.shape[1])))), x, one_hot, groups)
    y = y.reshape(len(x), -1)
    return Samples(Task(bands, tuple(map(str, range(y.shape[1])))), x, y, groups)


def mixtures(rows=90, bands=12, classes=False, noise=0.01):
    random = np.random.default_rng(rows + bands)
    amounts = random.normal(size=(rows, 3))
    peaks = np.exp(-(((np.linspace(0, 1, bands) - np.array([[0.2], [0.5], [0.8]])) / 0.15) ** 2))
    x = 1 + 0.1 * amounts @ peaks + random.normal(0, noise, (rows, bands))
    return samples(x, amounts.argmax(1) if classes else amounts[:, :2].copy(), np.arange(rows) // 3)


def fit(model, data, train):
    return Dispatcher().fit_members(
        FitSettings.from_config(config(model)), data, [Member(train, seed=1)], keep=[0]
    )


def held_out(model, data, rows):
    """Learn from the first rows, and predict the rest."""
    return fit(model, data, np.arange(len(data.x)) < rows).predictions[0, rows:]


def rmse(predicted, y):
    return np.sqrt(np.mean((predicted - y) ** 2))


@pytest.mark.parametrize(
    ("model", "classes"), [*((each, False) for each in REGRESSORS), *((each, True) for each in CLASSIFIERS)]
)
def test_a_member_learns_from_its_own_rows_alone_and_can_be_restored(model, classes):
    data = mixtures(classes=classes)
    members = Splitter(folds=4).members(data.groups, 0, data.labels)[:2]
    out = ~members[1].train
    with torch.device("meta"):
        pack = Dispatcher().fit_members(FitSettings.from_config(config(model)), data, members, keep=[1])
    predicted = pack.predictions[1, out]
    assert rmse(predicted, data.y[out]) < 0.75 * rmse(data.y.mean(0), data.y[out])

    changed = replace(data, y=np.where(out[:, None], data.y[:, ::-1], data.y))
    np.testing.assert_array_equal(
        Dispatcher()
        .fit_members(FitSettings.from_config(config(model)), changed, members)
        .predictions[1, out],
        predicted,
    )

    alone = Dispatcher().fit_members(
        FitSettings.from_config(config(model)),
        replace(data, x=np.where(out[:, None], 9, data.x)),
        members[1:],
        keep=[0],
    )
    for state in (alone.states[0], pack.states[1]):
        restored = (
            ModelSpec.from_config(config(model)).build(data.task, state).predict(torch.tensor(data.x[out]))
        )
        np.testing.assert_allclose(restored[0], predicted, atol=1e-9)


@pytest.mark.parametrize("model", REGRESSORS)
def test_a_missing_value_drops_the_row_for_that_target_alone(model):
    data, train = mixtures(), np.arange(90) < 75
    gap = np.arange(90) % 5 == 0
    y = data.y.copy()
    y[gap, 0] = np.nan
    together = fit(model, replace(data, y=y), train).predictions[0, 75:]
    for column, rows in enumerate([train & ~gap, train]):
        alone = fit(model, samples(data.x, data.y[:, column], data.groups), rows).predictions[0, 75:, 0]
        np.testing.assert_allclose(together[:, column], alone, atol=1e-6)


@pytest.mark.parametrize("model", ["auto", "kernel_ridge", "extra_trees trees=30 joint=true"])
def test_units_do_not_matter(model):
    data = mixtures()
    other = replace(data, x=data.x * 2.0**-20, y=data.y * [2.0**-30, 2.0**10])
    np.testing.assert_allclose(
        held_out(model, other, 60) / [2.0**-30, 2.0**10], held_out(model, data, 60), atol=1e-6
    )


@pytest.mark.parametrize("model", ["auto", "kernel_ridge", "random_forest trees=5"])
def test_with_nothing_to_learn_from_the_mean_is_predicted(model):
    data = mixtures(rows=24)
    np.testing.assert_allclose(held_out(model, replace(data, y=data.y * 0 + 0.1), 18), 0.1)
    np.testing.assert_allclose(held_out(model, data, 1), np.tile(data.y[0], (23, 1)))
    flat = held_out(model, replace(data, x=data.x * 0 + 0.3), 18)
    assert np.ptp(flat, axis=0).max() < 1e-9 and np.abs(flat - data.y[:18].mean(0)).max() < 0.3


@pytest.mark.parametrize("model", ["auto", "kernel_ridge", "lda", "random_forest trees=5"])
def test_a_class_without_training_rows_is_never_predicted(model):
    data = mixtures(rows=30, classes=True)
    predicted = fit(model, data, data.labels != 1).predictions[0, data.labels == 1]
    np.testing.assert_allclose(predicted.sum(1), 1)
    assert predicted[:, 1].max() == 0


@pytest.mark.parametrize("bands", [1, 2, 3, 5, 33])
def test_auto_takes_a_few_rows_of_one_group_with_any_count_of_bands(bands):
    x = np.random.default_rng(0).uniform(size=(30, bands))
    y = x.sum(1)
    predicted = held_out("auto", samples(x, y, np.arange(30) // 20), 20)
    assert bands > 20 or rmse(predicted[:, 0], y[20:]) < 0.02 * y.std()
    assert np.isfinite(predicted).all()


def test_auto_takes_two_tissues_with_holes_in_their_grids():
    nm = np.r_[np.arange(400.0, 440), 900, 1400, 1401]
    data, tissues = mixtures(bands=86), Bands(np.tile(nm, 2), np.repeat(["leaf", "wood"], 43))
    assert rmse(held_out("auto", samples(data.x, data.y, data.groups, tissues), 60), data.y[60:]) < 0.1


@pytest.mark.parametrize("model", ["auto", "auto screen_rows=64 landmarks=100"])
def test_auto_finds_a_curved_relation(model):
    x = np.random.default_rng(0).uniform(-1, 1, size=(400, 4))
    y = np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2]
    curved, straight = (rmse(held_out(each, samples(x, y), 300)[:, 0], y[300:]) for each in (model, "pls"))
    assert curved < straight / 3


def test_auto_keeps_structure_finer_than_its_averaging():
    random = np.random.default_rng(0)
    amount = random.normal(size=60)
    x = amount[:, None] * (-1) ** np.arange(1024) + random.normal(size=(60, 1024))
    assert rmse(held_out("auto", samples(x, amount), 40)[:, 0], amount[40:]) < 0.1


def test_auto_finds_no_skill_in_noise_that_repeat_scans_share():
    random = np.random.default_rng(0)
    x = np.repeat(random.normal(size=(80, 20)), 4, 0) + random.normal(0, 0.01, (320, 20))
    y = np.repeat(random.normal(size=(80, 6)), 4, 0)
    predicted = held_out("auto", samples(x, y, np.arange(320) // 4), 120)
    assert 0.98 < rmse(predicted, y[120:]) / rmse(y[:120].mean(0), y[120:]) < 1.08


def test_auto_beats_pls_on_real_spectra(shared):
    table = (
        pd.read_csv(shared / "data/tables/cassava_ikeogu/data.csv.gz").dropna().sample(frac=1, random_state=0)
    )
    x, y = table.iloc[:, 4::8].to_numpy(), table[["dmc", "tcc"]].to_numpy()
    auto, pls = (held_out(model, samples(x, y), 100) - y[100:] for model in ("auto", "pls"))
    assert rmse(auto, 0) < rmse(pls, 0)


def test_kernel_ridge_equals_scikit_learn():
    data = mixtures()
    z = (data.x - data.x[:60].mean(0)) / data.x[:60].std(0, ddof=1)
    level = data.y[:60].mean(0)
    expected = KernelRidge(alpha=1, kernel="rbf").fit(z[:60], data.y[:60] - level).predict(z[60:]) + level
    np.testing.assert_allclose(held_out("kernel_ridge alpha=1 gamma=auto", data, 60), expected, atol=1e-10)


@pytest.mark.parametrize(("bands", "shrinkage"), [(12, 0), (12, 0.2), (100, 0), (100, 0.2)])
def test_lda_equals_scikit_learn(bands, shrinkage):
    data = mixtures(bands=bands, classes=True, noise=0.2)
    z = StandardScaler().fit(data.x[:60]).transform(data.x)
    peer = LinearDiscriminantAnalysis("lsqr" if shrinkage else "svd", shrinkage=shrinkage or None)
    peer.fit(z[:60], data.labels[:60])
    # Where scikit-learn divides the pooled covariance by n, MASS and hsinet divide by n - classes.
    log_priors = np.log(peer.priors_)
    logits = torch.tensor((peer.decision_function(z[60:]) - log_priors) * 57 / 60 + log_priors)
    np.testing.assert_allclose(held_out(f"lda shrinkage={shrinkage}", data, 60), logits.softmax(1), atol=1e-6)


def test_a_tree_of_best_cuts_equals_scikit_learn():
    random = np.random.default_rng(0)
    x = random.normal(size=(5200, 4)).round(2)  # with ties, and over 4,096 ranks
    y = x[:, :2] * x[:, 2:] + random.normal(size=(5200, 2))
    y = (y - y[:5000].mean(0)) / y[:5000].std(0)
    fitted = fit(f"{ONE_TREE} min_leaf=40 joint=true", samples(x, y), np.arange(5200) < 5000)
    peer = DecisionTreeRegressor(min_samples_leaf=40).fit(x[:5000], y[:5000])
    x[5000:] += 0.001  # off the midpoints
    model = ModelSpec.from_config(config(f"{ONE_TREE} joint=true")).build(
        samples(x, y).task, fitted.states[0]
    )
    np.testing.assert_allclose(model.predict(torch.tensor(x[5000:]))[0], peer.predict(x[5000:]), atol=1e-10)
    np.testing.assert_allclose(fitted.diagnostics[0]["importance"][0], peer.feature_importances_, atol=1e-10)


def test_a_tree_with_class_weights_equals_scikit_learn():
    x = np.random.default_rng(0).normal(size=(700, 5))
    labels = np.digitize(x[:, 0] + x[:, 1] * x[:, 2] + x[::-1, 3], [0.3, 1.8])
    peer = DecisionTreeClassifier(min_samples_leaf=30, class_weight="balanced").fit(x[:600], labels[:600])
    predicted = held_out(f"{ONE_TREE} min_leaf=30", samples(x, labels), 600)
    np.testing.assert_allclose(predicted, peer.predict_proba(x[600:]), atol=1e-10)


def test_extra_trees_differ_from_scikit_learn_no_more_than_its_seeds_do():
    data = mixtures(rows=180)
    y = (data.y - data.y[:90].mean(0)) / data.y[:90].std(0)
    first, second = (
        ExtraTreesRegressor(500, min_samples_leaf=3, max_features=0.6, random_state=seed)
        .fit(data.x[:90], y[:90])
        .predict(data.x[90:])
        for seed in (0, 1)
    )
    assert rmse(held_out("extra_trees joint=true", samples(data.x, y), 90), first) < 1.3 * rmse(second, first)


def test_out_of_bag_rows_come_from_unseen_groups():
    random = np.random.default_rng(0)
    x, labels = np.repeat(random.normal(size=(100, 6)), 5, 0), np.repeat(np.arange(100) % 2, 5)
    grouped, lone = (
        fit("random_forest trees=50", samples(x, labels, groups), np.ones(500, bool)).diagnostics[0]
        for groups in (np.arange(500) // 5, None)
    )
    assert grouped["out_of_bag_accuracy"] < 0.65 and lone["out_of_bag_accuracy"] > 0.95


def table():
    data = mixtures(rows=60, bands=13, classes=True)
    frame = pd.DataFrame(data.x, columns=[str(nm) for nm in range(400, 1001, 50)])
    return frame.assign(origin=np.array(["Decin", "Plasy", "Trebon"])[data.labels], height=data.x[:, 3])


@pytest.mark.parametrize(("model", "target"), [("auto", "height"), ("random_forest", "origin")])
def test_a_saved_model_predicts_as_it_did_in_memory(model, target, tmp_path):
    run = hsinet.train(table(), target, overrides=[f"model={model}", "split.folds=2"], out=tmp_path / "run")
    pd.testing.assert_frame_equal(hsinet.load(tmp_path / "run").predict(table()), run.model.predict(table()))
    assert ("Out of bag" in (tmp_path / "run/report.html").read_text()) == (model == "random_forest")


def test_the_scots_pine_protocol():
    run = hsinet.train(table(), "origin", overrides=["experiment=scots_pine"])
    assert run.config["model"]["shrinkage"] == 0 and run.metrics["models"]["lda"]["origin"]["accuracy"] > 0.8
    assert run.predictions.groupby("repeat").size().tolist() == [12] * 10
    assert run.model.parts[0].model.preprocess.bands.wavelengths[[0, -1]].tolist() == [450, 900]
    forest = compose_settings("train", ["experiment=scots_pine", "model=random_forest"])["model"]
    assert (forest["trees"], forest["features"], forest["class_weight"]) == (1000, "sqrt", "balanced")


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ("lda", "task=classification"),
        ("lda shrinkage=1", "model.shrinkage"),
        ("kernel_ridge alpha=0", "model.alpha"),
        ("kernel_ridge gamma=wide", "model.gamma"),
        ("extra_trees features=20", "model.features"),
        ("auto landmarks=0", "model.landmarks"),
    ],
)
def test_a_bad_setting_is_named(model, named):
    with pytest.raises(InputError, match=named):
        ModelSpec.from_config(config(model)).build(mixtures().task)


def test_auto_names_the_views_that_carry_each_target():
    x = np.random.default_rng(0).normal(size=(60, 64))
    table = pd.DataFrame(x, columns=np.arange(64) + 400).assign(early=x[:, :16].sum(1), late=x[:, 48:].sum(1))
    table.loc[::6, "late"] = np.nan
    run = hsinet.train(table, ["early", "late"], overrides=["split.folds=2"])
    for output, stretch in enumerate(("0% to 25%", "75% to 100%")):
        blend = run.model.parts[0].model.blend(output)
        assert sum(blend.values()) == pytest.approx(1)
        assert max(blend, key=blend.get).startswith(f"raw, {stretch} of the bands, linear")
        assert stretch in run._repr_html_()
