"""auto with effort=high, on a few small parts: it keeps every promise of the other models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import hsinet
from hsinet.datamodules import TableDataModule
from hsinet.errors import InputError
from hsinet.evaluation.splits import Member
from hsinet.formats.bands import Bands
from hsinet.inference.spec import ModelSpec
from hsinet.models import Auto
from hsinet.nn import auto
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings
from tests.models.test_auto_and_baselines import config, mixtures, rmse, samples
from tests.models.test_plain_trainer import trainer

HIGH = "auto effort=high"


@pytest.fixture(autouse=True)
def one_part_of_each_kind(monkeypatch):
    monkeypatch.setattr(auto, "LEARNT", [auto.LEARNT[number] for number in (0, 3, 5)])
    monkeypatch.setattr(auto, "NETWORKS", {"hidden": (8,), "steps": 20, "ranges": 0})


def fitted(data, *trains, model=HIGH):
    members = [Member(train) for train in trains]
    return Dispatcher().fit_members(
        FitSettings.from_config(config(model)), replace(data, inner_fold_count=2), members, [0]
    )


@pytest.mark.parametrize(("classes", "model"), [(False, HIGH), (True, f"{HIGH} landmarks=16")])
def test_a_member_learns_from_its_own_rows_alone_and_can_be_restored(classes, model):
    data, rows = mixtures(rows=60, classes=classes), np.arange(60)
    tissues = Bands(np.tile(np.arange(6.0) + 400, 2), np.repeat(["leaf", "wood"], 6))
    data = replace(data, task=replace(data.task, bands=tissues))
    if not classes:
        data.y[::7, 0] = np.nan
    with torch.device("meta"):
        pack = fitted(data, rows < 42, rows > 5, model=model)
    predicted, known = pack.predictions[0, 42:], ~np.isnan(data.y[42:, 0])
    assert rmse(predicted[known], data.y[42:][known]) < 0.75 * np.nanstd(data.y)

    changed = replace(data, x=np.r_[data.x[:42], data.x[42:] * 9], y=np.r_[data.y[:42], data.y[42:, ::-1]])
    alone = fitted(changed, rows < 42, model=model)
    for state in (pack.states[0], alone.states[0]):
        restored = ModelSpec.from_config(config(model)).build(data.task, state)
        np.testing.assert_allclose(restored.predict(torch.tensor(data.x[42:]))[0], predicted, atol=1e-6)


def test_a_narrow_range_among_noisy_bands_is_found_named_and_saved(tmp_path):
    x = np.random.default_rng(0).normal(size=(70, 160))
    table = pd.DataFrame(x, columns=(np.arange(160) + 400).astype(str)).assign(oil=x[:, 78:82].sum(1))
    table["part"] = np.arange(70) // 50
    normal, high = (
        hsinet.train(
            table, "oil", test="part=1", overrides=["split.inner_folds=3", f"model.effort={effort}"], out=out
        )
        for effort, out in (("normal", None), ("high", tmp_path))
    )
    errors = [rmse(run.predictions["predicted"], run.predictions["observed"]) for run in (normal, high)]
    assert errors[1] < errors[0] / 10
    assert "raw, linear, learnt band weights" in (tmp_path / "report.html").read_text()
    pd.testing.assert_frame_equal(
        hsinet.load(tmp_path).predict(table), high.model.predict(table), check_exact=True
    )


@pytest.mark.filterwarnings("ignore:::lightning")
def test_it_fits_in_a_plain_trainer_and_loads_from_the_checkpoint(trial_table, tmp_path):
    data, model = (
        TableDataModule(trial_table, target="grade", group="family", test_fold=0),
        Auto(effort="high"),
    )
    fitter = trainer(tmp_path, max_epochs=1)
    fitter.fit(model, datamodule=data)
    loaded = Auto.load_from_checkpoint(fitter.checkpoint_callback.best_model_path, weights_only=True)
    spectra, _ = data.test_dataloader().dataset.tensors
    assert loaded.effort == "high" and torch.equal(loaded(spectra), model(spectra))


def test_each_of_the_three_blends_is_named_and_reaches_the_prediction():
    data = mixtures(rows=30, bands=6, classes=True)
    state, seen = fitted(data, np.arange(30) < 24).states[0], []
    for number, word in enumerate(["linear", "learnt", "MLP"]):
        state["stack_shares"][0, 0] = torch.eye(3)[number]
        model = ModelSpec.from_config(config(HIGH)).build(data.task, state)
        assert any(word in name for name in model.blend(0))
        assert sum(model.blend(0).values()) == pytest.approx(1, abs=0.02)
        seen.append(model.predict(torch.tensor(data.x))[0])
        np.testing.assert_allclose(seen[-1].sum(1), 1)
    assert len(torch.stack(seen).unique(dim=0)) == 3


def test_with_nothing_to_learn_from_the_mean_is_predicted():
    data, rows = mixtures(rows=24, bands=2), np.arange(24)
    data = samples(data.x, data.y[:, 0], data.groups)
    np.testing.assert_allclose(fitted(replace(data, y=data.y * 0 + 0.1), rows < 18).predictions[0, 18:], 0.1)
    np.testing.assert_allclose(fitted(data, rows < 1).predictions[0, 1:], data.y[0, 0])
    flat = fitted(replace(data, x=data.x * 0 + 0.3), rows < 18).predictions[0, 18:]
    assert np.ptp(flat) < 1e-6 and np.abs(flat - data.y[:18].mean()).max() < 0.3


def test_an_unknown_effort_is_refused():
    with pytest.raises(InputError, match=r"model\.effort cannot be 'hihg'"):
        Auto(effort="hihg")
