"""Rows without a target: they are served, and never those of a held-out group."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

import hsinet
from hsinet.datamodules import TableDataModule
from hsinet.models import PLS

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


@pytest.fixture(scope="module")
def table(trial_table):
    """Two trees of each family lack their targets, and so does all of the last family."""
    lacking = (trial_table.index % 5 >= 3) | (trial_table.index >= 55)
    return trial_table.assign(**{name: trial_table[name].mask(lacking) for name in ("lignin", "grade")})


def rows_of(loader, table):
    spectra = torch.tensor(hsinet.read_table(table).spectra).float()
    return table.iloc[[int((spectra == x).all(1).nonzero()) for x in loader.dataset.tensors[0]]]


@pytest.mark.parametrize(
    "flags",
    [{"target": "lignin"}, {"target": "grade", "test_fold": 2}, {"target": "lignin", "test": "batch=2"}],
)
def test_unlabelled_rows_are_those_of_the_training_groups(table, flags):
    plain, data = (TableDataModule(table, group="family", unlabelled=on, **flags) for on in (False, True))
    held = {
        *rows_of(data.test_dataloader(), table)["family"],
        *rows_of(data.val_dataloader(), table)["family"],
    }
    held |= set(table["family"][table["batch"] == 2]) if "test" in flags else set()
    served = rows_of(data.train_dataloader(), table)
    assert set(served["id"]) == set(table["id"][~table["family"].isin(held)])
    assert served.dropna()["id"].tolist() == rows_of(plain.train_dataloader(), table)["id"].tolist()
    y = data.train_dataloader().dataset.tensors[1].flatten()
    assert np.array_equal(y.isnan() | (y == -1), served["lignin"].isna())


def test_a_table_without_a_target_is_served_whole(table):
    model, trainer = PLS(), Trainer(enable_model_summary=False, **QUIET)
    trainer.fit(model, datamodule=TableDataModule(table, target="lignin", unlabelled=True))
    new = table.filter(regex=r"^\d")[:3]
    predicted = torch.cat(trainer.predict(model, datamodule=TableDataModule(new)))
    np.testing.assert_allclose(predicted, model(new.to_numpy()), rtol=1e-5)
    data = TableDataModule(table)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    families = [set(rows_of(loader, table)["family"]) for loader in loaders]
    assert sum(map(len, families)) == 12 == len(set().union(*families))


class SemiSupervised(LightningModule):
    def __init__(self, bands, outputs):
        super().__init__()
        self.line = torch.nn.Linear(bands, outputs)

    def forward(self, x):
        return self.line(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return (self(x) - y.nan_to_num()).square().mean()  # unlabelled rows are drawn to the mean

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_a_training_step_sees_no_unlabelled_row_of_a_held_out_group(table):
    def predicted(changed):
        bands = table.filter(regex=r"^\d").columns
        given = table.copy()
        given.loc[changed & table["lignin"].isna(), bands] *= 1.02
        overrides = ["data.unlabelled=true", "trainer.max_epochs=1", "model.patience=null"]
        run = hsinet.train(given, "lignin", model=SemiSupervised, test="batch=0", overrides=overrides)
        return run.predictions["predicted"]

    before = predicted(table["batch"] < 0)
    assert before.equals(predicted(table["batch"] == 0))
    assert not before.equals(predicted(table["batch"] == 1))
    with pytest.raises(hsinet.InputError, match="has no effect"):
        hsinet.train(table, "lignin", model="pls", overrides=["data.unlabelled=true"])
