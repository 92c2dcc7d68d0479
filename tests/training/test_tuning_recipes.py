"""A network's own recipe, its ridge regression, and what a run records of both."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import hsinet
from hsinet import InputError
from hsinet.config.compose import compose_settings
from hsinet.evaluation.splits import Member, Splitter
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.models import OwnModule
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.blend import is_significant_gain, ridge_on_views
from hsinet.training.dispatch import Dispatcher
from hsinet.training.recipe import fit_summary, recipe_table, relative_error
from hsinet.training.settings import FitSettings

RNG = np.random.default_rng(0)
PEAKS = np.exp(-(((np.arange(40) - np.linspace(4, 36, 5)[:, None]) / 6) ** 2))
AMOUNTS = RNG.normal(size=(120, 5))
X = 9 + AMOUNTS @ PEAKS + RNG.normal(0, 0.01, (120, 40))
BANDS, GROUPS = Bands.from_wavelengths(np.arange(40) + 400), np.arange(120) // 2
LINEAR = Samples(Task(BANDS, ("y",)), X, AMOUNTS[:, [2]], GROUPS)
FOLDS = Splitter(3).members(GROUPS, 0)


class Scaled(nn.Linear):
    """A line whose slopes are multiplied by a factor, and so need a rate to suit it."""

    def __init__(self, bands, outputs, factor):
        super().__init__(bands, outputs, bias=False)
        nn.init.zeros_(self.weight)
        self.factor = factor

    def forward(self, x):
        return super().forward(x) * self.factor


def fitted(*overrides, factor=None, samples=LINEAR, members=FOLDS[:1]):
    config = compose_settings(
        "train", [f"model={'mlp' if factor is None else 'gru'}", "model.steps=30", *overrides]
    )
    if factor is not None:
        config["model"]["module"] = {"_target_": f"{__name__}.Scaled", "_partial_": True, "factor": factor}
    return Dispatcher().fit_members(FitSettings.from_config(config), samples, members)


def recipes(fit):
    return recipe_table(["y"], fit.diagnostics)


def rmse(fit, samples=LINEAR):
    return np.sqrt(np.nanmean((fit.predictions - samples.y) ** 2))


@pytest.mark.parametrize(("factor", "lr"), [(0.05, 0.03), (30, 0.003)])
def test_a_module_gets_the_rate_that_suits_it_and_the_recorded_recipe_gives_the_same_fit(factor, lr):
    tuned = fitted(factor=factor)
    ((_, recipe),) = recipes(tuned).iterrows()
    assert recipe["lr"] == lr and recipe["inner_losses"].count(":") == 4
    given = [f"model.weight_decay={recipe['weight_decay']}", f"augment.noise={recipe['noise']}"]
    np.testing.assert_allclose(
        fitted(*given, f"model.lr={lr}", factor=factor).predictions, tuned.predictions, atol=1e-3
    )
    assert rmse(tuned) < 0.7 * rmse(fitted(*given, f"model.lr={0.033 - lr}", factor=factor))


@pytest.mark.parametrize(
    ("given", "trials", "kept"),
    [
        ("model.lr=0.007", 2, {"lr": 0.007}),
        ("model.weight_decay=0.2", 4, {"weight_decay": 0.2}),
        ("model.weight_decay=0.2 augment.noise=0.3", 2, {"weight_decay": 0.2, "noise": 0.3}),
        ("model.lr=0.007 model.weight_decay=0 augment=none", 0, {"lr": 0.007, "weight_decay": 0, "noise": 0}),
    ],
)
def test_a_given_setting_is_kept(given, trials, kept):
    ((_, recipe),) = recipes(fitted(*given.split(), "model.steps=2", factor=1)).iterrows()
    assert recipe["inner_losses"].count(":") == trials
    assert recipe[list(kept)].to_dict() == kept


def test_another_members_choice_of_rate_leaves_a_member_exactly_as_it_was():
    """The first member alone learns from the changed rows, and noise makes it choose the lower rate."""
    members = [Member(np.arange(120) < 50), Member(np.arange(120) >= 70), Member(np.arange(120) >= 60)]
    noise = replace(LINEAR, y=np.r_[np.random.default_rng(1).normal(size=(50, 1)), LINEAR.y[50:]])
    odd = "preprocess.keep=[400,422]"  # the end of an odd-sized tensor is rounded in another way
    before, after = (fitted(odd, factor=1, samples=samples, members=members) for samples in (LINEAR, noise))
    assert recipes(before)["lr"][0] != recipes(after)["lr"][0]
    np.testing.assert_array_equal(before.predictions[1:], after.predictions[1:])


def test_a_network_that_learns_nothing_is_marked_unless_there_is_nothing_to_learn():
    noise = replace(LINEAR, y=np.random.default_rng(2).normal(size=(120, 1)))
    marks = [
        fit_summary(fitted(factor=1e-6, samples=samples).diagnostics, 0)["underfitted"]
        for samples in (LINEAR, noise)
    ]
    assert marks == [True, False]
    rough = replace(LINEAR, y=LINEAR.y + 0.3 * noise.y)
    assert not fit_summary(fitted(factor=1, samples=rough).diagnostics, 0)["underfitted"]


def test_the_relative_error_skips_gaps_and_constant_targets():
    observed = np.array([[1, 1, 5], [3, np.nan, 5], [5, 5, 5.0]])
    predicted = np.nan_to_num(observed) + np.array([1, 4, 9])
    assert relative_error(observed, predicted, False) == pytest.approx((1 / np.std([1, 3, 5]) * 4 / 2) ** 0.5)


def test_mlp_falls_back_to_ridge_on_a_small_linear_table_and_says_so():
    few = [Member(np.arange(120) < 40)]
    blended, alone = (fitted(*more, members=few) for more in ([], ["model.ridge_blend=false"]))
    pls = Dispatcher().fit_members(
        FitSettings.from_config(compose_settings("train", ["model=pls"])), LINEAR, few
    )
    assert rmse(blended) < 1.2 * rmse(pls) < rmse(alone) / 2
    summary = fit_summary(blended.diagnostics, 0)
    assert recipes(blended)["ridge_share"][0] > 0.9 and "ridge" in summary["made_of"]
    assert summary["rmse_alone"] > 2 * rmse(blended)
    assert fit_summary(alone.diagnostics, 0)["made_of"] == "network"
    assert recipes(alone)["rmse_alone"][0] == pytest.approx(rmse(alone))


def test_each_target_has_its_own_share_and_another_loss_has_no_ridge():
    y = np.c_[LINEAR.y, np.abs(AMOUNTS.sum(1))]
    y[::5, 0] = np.nan
    both = replace(LINEAR, task=Task(BANDS, ("line", "bend")), y=y)
    shares = recipe_table(both.task.targets, fitted("model.steps=150", samples=both).diagnostics)[
        "ridge_share"
    ]
    assert shares[0] > 0.9 and shares[1] < 0.2
    assert recipes(fitted("model.loss=mae", "model.steps=2"))["ridge_share"][0] == 0


def test_ridge_on_views_is_scikit_learns_on_the_view_that_tells():
    rng = np.random.default_rng(3)
    telling, useless = rng.normal(5, [1, 10, 0.1], (200, 3)), rng.normal(size=(200, 4))
    y = telling @ [[1], [0.1], [-10]] + rng.normal(0, 0.05, (200, 1))
    fit = ridge_on_views([torch.tensor(useless), torch.tensor(telling)], torch.tensor(y), [50] * 4)
    expected = Ridge(1e-9).fit(telling, y[:, 0])
    np.testing.assert_allclose(fit.weights[:, 0], np.r_[np.zeros(4), expected.coef_], rtol=5e-3, atol=1e-6)
    assert fit.residuals.std() == pytest.approx(0.05, rel=0.15)


def test_a_gain_is_clear_only_if_many_groups_share_it():
    rows = np.arange(60)
    gains = np.random.default_rng(0).normal(0.3, 0.1, 60) * np.where(rows // 20 == 2, -0.5, 1)
    y, before = torch.zeros(60, 1), torch.ones(60, 1)
    after = before - torch.tensor(gains)[:, None]
    assert is_significant_gain(y, before, after, rows, False)
    assert not is_significant_gain(y, before, after, rows // 20, False)
    assert not is_significant_gain(y, before, before, rows, False)


class Positioned(nn.Linear):
    def __init__(self, bands, outputs, wavelengths):
        super().__init__(bands, outputs)
        self.wavelengths = wavelengths

    def forward(self, x):
        return super().forward(x * self.wavelengths / 1000)


def test_a_module_may_ask_for_the_wavelengths_of_its_inputs():
    model = OwnModule(Positioned, preprocess=Preprocess(keep=[410, 419], scatter="both", max_bands=5))
    model.bind(LINEAR.task)
    assert model.body.module.wavelengths.tolist() == [410.5, 412.5, 414.5, 416.5, 418.5] * 2
    given = OwnModule(partial(Positioned, wavelengths=7))
    given.bind(LINEAR.task)
    assert given.body.module.wavelengths == 7
    with pytest.raises(InputError, match="principal components have none"):
        OwnModule(Positioned, preprocess=Preprocess(components=3)).bind(LINEAR.task)


def test_a_run_records_each_folds_recipe_and_its_module_gets_the_wavelengths_again(trial_table, tmp_path):
    run = hsinet.train(
        trial_table, "lignin", model=Positioned, fold="batch", overrides=["model.steps=2"], out=tmp_path
    )
    written = pd.read_csv(tmp_path / "recipes.csv")
    assert written["fold"].tolist() == [*map(str, sorted(set(run.predictions["fold"]))), "refit"]
    assert written["lr"].isin([0.003, 0.03]).all() and (written["steps"] == 2).all()
    pd.testing.assert_frame_equal(hsinet.load(tmp_path).predict(trial_table), run.model.predict(trial_table))
