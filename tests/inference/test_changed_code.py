"""A saved model with code of the user's checks that code when it is loaded."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import hsinet
from hsinet import InputError
from hsinet.formats.stored.saved_model import SavedModel
from hsinet.inference.saving import serialise_predictor
from hsinet.simulation.trial import simulate_trial

pytestmark = pytest.mark.usefixtures("without_pictures")

TABLE = simulate_trial(families=10, trees=4, bands=20, tissues=()).table
TABLE["grade"] = np.where(TABLE["lignin"] > TABLE["lignin"].median(), "high", "low")
CODE = """
import torch
from torch import nn

from hsinet.models.one_by_one import OneByOne
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.preprocessing.step import Step

UNSEEDED = torch.Generator().manual_seed(7)  # it goes on from call to call


class Net(nn.Module):
    def __init__(self, bands, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(bands, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.last = nn.Linear(8, outputs)

    def forward(self, x):
        return self.last(torch.tanh(self.body(x)))


class Ridge(OneByOne):
    def learn(self, lesson):
        x, mean = lesson.x - lesson.x.mean(0), lesson.y.mean(0)
        slopes = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ (lesson.y - mean))
        return {"slopes": slopes, "intercept": mean - lesson.x.mean(0) @ slopes}

    def answer(self, state, x):
        return x @ state["slopes"] + state["intercept"]


class Random(Ridge):
    def answer(self, state, x):
        exact = super().answer(state, x)
        return exact + torch.randn(exact.shape, generator=UNSEEDED)


class Root(Step):
    def transform(self, x, learnt):
        return x.abs() ** 0.5


class Rooted(Preprocess):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.steps.append(Root())
"""
CONFIGS = {
    "model/net": "defaults: [/training/module, _self_]\nname: net\nmodule:\n  _target_: edited_code.Net\nsteps: 20\n",
    "model/ridge": "_target_: edited_code.Ridge\nname: ridge\n",
    "model/random": "_target_: edited_code.Random\nname: random\n",
    "preprocess/rooted": "_target_: edited_code.Rooted\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in CONFIGS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    edit(tmp_path, "", "")
    yield tmp_path
    sys.modules.pop("edited_code", None)


def edit(project, old, new):
    assert old in CODE
    (project / "edited_code.py").write_text(CODE.replace(old, new))
    sys.modules.pop("edited_code", None)


def saved(project, *overrides, target="lignin"):
    lines = [*overrides, "split.folds=2"]
    model = hsinet.train(TABLE, target, group="family", overrides=lines, config_dir=project).model
    serialise_predictor(model).write(project / "saved")
    return model


@pytest.mark.parametrize(
    ("overrides", "target", "old", "new"),
    [
        (["model=net"], "lignin", "torch.tanh(", "torch.relu("),
        (["model=net"], "lignin", "self.body(x)))", "self.body(x))) * 1.02"),
        (["model=net"], "grade", "self.body(x)", "self.body(-x)"),
        (["model=net"], "lignin", "nn.Dropout(0.3)", "nn.Linear(8, 8)"),
        (["model=ridge"], "lignin", '+ state["intercept"]', '+ state["intercept"] + 1'),
        (["model=pls", "preprocess=rooted"], "lignin", "** 0.5", "** 0.6"),
    ],
)
def test_an_edit_that_changes_the_answers_is_refused(project, overrides, target, old, new):
    saved(project, *overrides, target=target)
    edit(project, old, new)
    with pytest.raises(InputError, match=r"edited_code\..* has changed since this model was saved"):
        hsinet.predict(project / "saved", TABLE, config_dir=project)


def test_harmless_edits_and_other_arithmetic_pass(project):
    expected = saved(project, "model=net").predict(TABLE)["lignin"]
    for old, new in [
        ("Dropout(0.3)", "Dropout(0.6)"),
        ("torch.tanh(self.body(x))", "2 * torch.sigmoid(2 * self.body(x)) - 1"),
    ]:
        edit(project, old, new)
        with torch.autocast("cpu"):
            model = hsinet.load(project / "saved", project)
        np.testing.assert_allclose(model.predict(TABLE)["lignin"], expected, rtol=1e-5)


def test_code_that_draws_random_numbers_passes(project):
    saved(project, "model=random")
    assert hsinet.load(project / "saved", project).targets == ["lignin"]


def test_a_transferred_model_checks_the_code_too(project):
    new = TABLE.assign(**{band: TABLE[band] + 0.01 for band in hsinet.read_table(TABLE).bands.headers})
    moved = hsinet.transfer(saved(project, "model=ridge"), new, TABLE, method="offset").model
    serialise_predictor(moved).write(project / "moved")
    assert hsinet.load(project / "moved", project).targets == ["lignin"]
    edit(project, 'x @ state["slopes"]', '-x @ state["slopes"]')
    with pytest.raises(InputError, match="has changed"):
        hsinet.load(project / "moved", project)


def test_no_training_spectrum_is_stored_and_older_models_open_unchecked(project):
    saved(project, "model=ridge")
    stored, spectra = SavedModel.read(project / "saved"), hsinet.read_table(TABLE).spectra
    gaps = np.abs(stored.arrays["0/model/self_check/spectra"][:, None] - spectra).max(-1)
    assert gaps.min() > 0.05 * spectra.std(0).mean()
    arrays = {name: array for name, array in stored.arrays.items() if "self_check" not in name}
    replace(stored, arrays=arrays).write(project / "older")
    assert hsinet.load(project / "older", project).targets == ["lignin"]


def test_hsinets_own_kinds_store_no_answers(project):
    saved(project, "model=pls")
    assert not SavedModel.read(project / "saved").arrays_with_prefix("0/model/self_check/")
