"""A user's LightningModule in hsinet's commands."""

import sys

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import Trainer

import hsinet
from hsinet import InputError
from hsinet.datamodules import TableDataModule
from hsinet.inference.saving import serialise_predictor
from hsinet.models import OwnModule

CODE = """
import torch
from lightning.pytorch import LightningModule
from torch import nn


class Level(LightningModule):
    '''Learns nothing but a constant, which its own loss pulls to the given level.'''

    def __init__(self, bands, outputs, level):
        super().__init__()
        self.bias, self.level = nn.Parameter(torch.zeros(1)), level

    def forward(self, x):
        return self.bias.expand(len(x))

    def training_step(self, batch, batch_idx):
        assert batch[1].shape == self(batch[0]).shape
        return (self.bias - self.level).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


class Shifted(Level):
    '''Learns to cancel a random constant that is in no state dict.'''

    def __init__(self, bands, outputs):
        super().__init__(bands, outputs, 0.0)
        self.shift = 10 * torch.randn(1)

    def forward(self, x):
        return super().forward(x) + self.shift

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()


class Net(LightningModule):
    def __init__(self, bands, outputs, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(bands, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, outputs))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return (nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy)(self(x), y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(abs(self.current_epoch - 1)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)
"""
MODELS = {
    "level": "{_target_: my_lit.Level, level: 2.0}",
    "net": "{_target_: my_lit.Net, lr: 0.02}",
    "shifted": "{_target_: my_lit.Shifted}",
}


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    (tmp_path / "my_lit.py").write_text(CODE)
    (tmp_path / "model").mkdir()
    for name, module in MODELS.items():
        text = f"defaults: [/training/module, _self_]\nname: {name}\nmodule: {module}"
        (tmp_path / f"model/{name}.yaml").write_text(text)
    yield tmp_path
    sys.modules.pop("my_lit", None)


def run(command, table, mine, words, target="lignin", **flags):
    overrides = ["trainer.max_epochs=2", *words.split()]
    return command(table, target, group="family", fold="batch", config_dir=mine, overrides=overrides, **flags)


def test_its_own_loss_and_optimiser_train_it_on_each_folds_rows(trial_table, mine):
    predictions = run(hsinet.train, trial_table, mine, "model=level").predictions
    for fold, held in predictions.groupby("fold"):
        learnt = trial_table["lignin"][trial_table["batch"] != fold]
        np.testing.assert_allclose(held["predicted"], learnt.mean() + 2 * learnt.std(), rtol=1e-6)


@pytest.mark.parametrize("target", ["lignin", "grade"])
def test_it_is_saved_and_never_sees_held_out_targets(target, trial_table, mine):
    first = run(hsinet.train, trial_table, mine, "model=net", target)
    (mine / "run").mkdir()
    serialise_predictor(first.model).write(mine / "run/model")
    assert (
        hsinet.load(mine / "run", config_dir=mine)
        .predict(trial_table)
        .equals(first.model.predict(trial_table))
    )
    changed, held = trial_table.copy(), trial_table["batch"] == 1
    changed.loc[held, target] = changed.loc[held, target].to_numpy()[::-1]
    second = run(hsinet.train, changed, mine, "model=net", target)
    before, after = (one.predictions.drop(columns="observed").set_index("fold") for one in (first, second))
    pd.testing.assert_frame_equal(before.loc[1], after.loc[1], check_exact=True)
    assert not before.loc[0].equals(after.loc[0])


@pytest.mark.parametrize(
    "words",
    [
        "model.patience=2",
        "model.patience=null +callbacks.best._target_=lightning.pytorch.callbacks.ModelCheckpoint "
        "+callbacks.best.monitor=val_loss",
    ],
)
def test_its_own_val_loss_chooses_the_epoch(words, trial_table, mine):
    longer = run(hsinet.train, trial_table, mine, f"model=net trainer.max_epochs=4 {words}")
    assert longer.predictions.equals(run(hsinet.train, trial_table, mine, "model=net").predictions)


def test_its_log_names_only_the_settings_that_it_uses(trial_table, mine, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    run(hsinet.train, trial_table, mine, "model=net logger=csv", out=mine / "run")
    logged = (mine / "run/logs/csv/version_0/hparams.yaml").read_text()
    assert "model.module.lr: 0.02" in logged and "model.batch_size" in logged
    assert "model.lr" not in logged and "model.optimizer" not in logged


def test_it_is_tuned_in_a_benchmark(trial_table, mine):
    board = run(
        hsinet.benchmark, trial_table, mine, "model.module.level=0.0,3.0 trainer.max_epochs=1", model="level"
    )
    assert board.tuned["level"].winner.point["model.module.level"] == 0


@pytest.mark.parametrize(
    ("words", "target", "message"),
    [
        ("model.lr=0.1", "lignin", r"model\.lr has no effect on Net"),
        ("model.ensemble=2", "lignin", r"model\.ensemble has no effect"),
        ("model.module.lr=1e30", "lignin", "diverged"),
        ("", ["lignin", "gappy"], "some rows lack a target"),
    ],
)
def test_what_cannot_work_is_refused(words, target, message, trial_table, mine):
    table = trial_table.assign(gappy=trial_table["cellulose"].mask(trial_table.index % 4 == 0))
    with pytest.raises(InputError, match=message):
        run(hsinet.train, table, mine, f"model=net {words}", target)


def test_a_sweep_of_a_replaced_setting_is_refused(trial_table, mine):
    with pytest.raises(InputError, match=r"model\.lr has no effect on Net"):
        run(hsinet.sweep, trial_table, mine, "model=net model.lr=0.001,0.01")


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_users_trainer_does_not_replace_its_steps_either(trial_table, mine):
    from my_lit import Level

    model, data = OwnModule(lambda *shape: Level(*shape, 1.0)), TableDataModule(trial_table, target="lignin")
    with pytest.raises(InputError, match=r"Pass it directly to trainer\.fit"):
        Trainer(logger=False, enable_checkpointing=False, accelerator="cpu").fit(model, data)


def test_the_saved_model_has_the_random_constants_that_it_was_trained_with(trial_table, mine):
    model = run(hsinet.train, trial_table, mine, "model=shifted").model
    np.testing.assert_allclose(model.predict(trial_table)["lignin"], trial_table["lignin"].mean(), rtol=1e-5)
