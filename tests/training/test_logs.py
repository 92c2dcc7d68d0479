"""Each setting is one run of the logger, with its own hyperparameters and curves."""

import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest
import yaml

import hsinet
from hsinet import InputError

SHORT = ["model=mlp", "trainer.max_epochs=3", "split.folds=2"]


def runs(out):
    return [
        (yaml.safe_load((run / "hparams.yaml").read_text()), pd.read_csv(run / "metrics.csv"))
        for run in sorted(out.glob("logs/csv/*"))
    ]


def sweep(table, out, *overrides):
    overrides = [*SHORT, "model.lr=0.0001,0.03", *overrides]
    return hsinet.sweep(table, "lignin", group="family", overrides=overrides, out=out)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Plots take longer than all the rest."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def test_train_logs_the_mean_curve_of_its_folds(trial_table, tmp_path):
    run = hsinet.train(trial_table, "lignin", group="family", overrides=[*SHORT, "logger=csv"], out=tmp_path)
    ((settings, curve),) = runs(tmp_path)
    assert (settings["model.lr"], settings["split.folds"], settings["seed"]) == ("auto", 2, 0)
    losses = np.mean([fit["losses"] for fit in run.models["mlp"][0].diagnostics], 0)
    np.testing.assert_allclose(curve[["training_loss", "validation_loss"]], losses, rtol=1e-6)


def test_settings_that_share_a_pack_are_logged_apart(trial_table, tmp_path):
    sweep(trial_table, tmp_path, "logger=csv")
    last = {settings["model.lr"]: curve["training_loss"].iloc[-1] for settings, curve in runs(tmp_path)}
    assert len(runs(tmp_path)) == 2
    assert last[0.03] < 0.8 * last[0.0001]


@pytest.fixture
def wandb(monkeypatch):
    """As much of the package as Lightning's logger touches. Like the real one, it has one open run."""
    package = MagicMock(spec=ModuleType, run=None, runs=[])

    def init(**settings):
        package.run = run = MagicMock(settings=settings)
        run.finish.side_effect = lambda **_: setattr(package, "run", None)
        package.runs.append(run)
        return run

    package.init = init
    monkeypatch.setitem(sys.modules, "wandb", package)
    for name in ("wandb.sdk.lib", "wandb.wandb_run"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(Run=int, RunDisabled=int))
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", True)
    return package


def test_wandb_gets_a_named_run_for_each_setting(trial_table, tmp_path, wandb):
    sweep(trial_table, tmp_path, "logger=wandb", "logger.project=pines")
    assert [run.settings["name"] for run in wandb.runs] == ["mlp model.lr=0.0001", "mlp model.lr=0.03"]
    for run, lr in zip(wandb.runs, (0.0001, 0.03), strict=True):
        assert (run.settings["project"], run.log.call_count) == ("pines", 3)
        assert run.config.update.call_args.args[0]["model.lr"] == lr
    assert wandb.run is None


def test_the_callers_wandb_run_is_left_alone(trial_table, tmp_path, wandb):
    wandb.init()
    with pytest.raises(InputError, match=r"wandb\.finish"):
        sweep(trial_table, tmp_path, "logger=wandb")
    assert not wandb.run.method_calls


def test_a_logger_without_its_package_is_refused(trial_table, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loggers.mlflow._MLFLOW_AVAILABLE", False)
    with pytest.raises(InputError, match="not installed"):
        sweep(trial_table, tmp_path, "logger=mlflow")
