from functools import partial

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import GridSearchCV
from torch import nn

import hsinet
from hsinet.building import REGISTERED_SOURCES

pytestmark = pytest.mark.usefixtures("without_pictures")

QUICK = ["trainer.max_epochs=2", "split.folds=2"]


def defined(activation):
    """A class that no import can find, as in a notebook."""

    class Tiny(nn.Sequential):
        def __init__(self, bands, outputs, width=4):
            super().__init__(nn.Linear(bands, width), activation(), nn.Linear(width, outputs))

    return Tiny


@pytest.fixture(autouse=True)
def forgetful():
    yield
    REGISTERED_SOURCES.clear()


def test_a_class_trains_and_its_run_opens_only_with_it(trial_table, tmp_path):
    tiny = defined(nn.Tanh)
    run = hsinet.train(
        trial_table, "lignin", model=tiny, overrides=[*QUICK, "model.module.width=3"], out=tmp_path / "run"
    )
    expected = run.model.predict(trial_table)["lignin"]
    assert list(run.metrics["models"]) == ["Tiny"]
    hsinet.SpectralRegressor(defined(nn.ReLU), QUICK[:1]).fit(
        np.eye(12), np.arange(12)
    )  # the name is used again
    np.testing.assert_array_equal(hsinet.load(tmp_path / "run").predict(trial_table)["lignin"], expected)

    REGISTERED_SOURCES.clear()  # a later session
    with pytest.raises(hsinet.InputError, match=r"give the class to hsinet.load"):
        hsinet.load(tmp_path / "run")
    with pytest.raises(hsinet.InputError, match="not trained with a class called Linear"):
        hsinet.load(tmp_path / "run", model=nn.Linear)
    for model in (tiny, defined(nn.Tanh)):
        np.testing.assert_array_equal(
            hsinet.load(tmp_path / "run", model=model).predict(trial_table)["lignin"], expected
        )


def test_a_benchmark_tells_two_uses_of_a_class_apart(trial_table):
    tiny, settings = defined(nn.Tanh), [*QUICK, "benchmark.inputs=null", "benchmark.reference=null"]
    run = hsinet.benchmark(trial_table, "lignin", model=[tiny, partial(tiny, width=9)], overrides=settings)
    sizes = run.leaderboard.set_index("model")["parameters"]
    assert sizes["Tiny"] < sizes["Tiny_2"]


def test_a_network_that_is_already_made_is_refused(trial_table):
    with pytest.raises(hsinet.InputError, match="each fold needs a network of its own"):
        hsinet.train(trial_table, "lignin", model=nn.Linear(40, 1))


def test_a_grid_search_over_settings_agrees_with_scikit_learns_pls():
    random = np.random.default_rng(0)
    x = random.normal(size=(30, 6))
    y, counts = x[:, 0] + random.normal(size=30), np.array([1, 4])
    estimator = hsinet.SpectralRegressor("pls", ["model.components=2"])
    ours = GridSearchCV(estimator, {"model__components": counts}, cv=2, error_score="raise").fit(x, y)
    peer = GridSearchCV(PLSRegression(), {"n_components": counts}, cv=2).fit(x, y)
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], peer.cv_results_["mean_test_score"])
    assert clone(ours.best_estimator_).get_params()["model__components"] == peer.best_params_["n_components"]
    assert estimator.overrides == ["model.components=2"]
    with pytest.raises(hsinet.InputError, match=r"Did you mean 'model.components'"):
        estimator.set_params(model__component=3).fit(x, y)
