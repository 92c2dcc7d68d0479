"""Every model in a Trainer of the user's own."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.metrics import accuracy_score, r2_score, root_mean_squared_error

from hsinet import models
from hsinet.datamodules import TableDataModule
from hsinet.simulation.trial import simulate_trial

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

BUILT_IN = ["Auto", "Forest", "KernelRidge", "PLS"]


@pytest.fixture(scope="module")
def table():
    table = simulate_trial(families=15, bands=48, tissues=()).table
    return table.assign(grade=np.where(table["lignin"] > table["lignin"].median(), "high", "low"))


def trainer(folder, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**quiet | settings, default_root_dir=folder, accelerator="cpu")


@pytest.mark.parametrize("target", ["lignin", "grade"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_model_fits_tests_and_loads(name, target, table, tmp_path):
    seed_everything(0, verbose=False)
    data = TableDataModule(table, target=target, group="family", test_fold=0, batch_size=32)
    kind, best = getattr(models, name), ModelCheckpoint(monitor="val_loss")
    model, fitter = kind(), trainer(tmp_path, max_epochs=6, callbacks=[EarlyStopping("val_loss"), best])
    fitter.fit(model, datamodule=data)
    (scores,) = fitter.test(model, datamodule=data, ckpt_path="best", verbose=False)

    spectra, observed = data.test_dataloader().dataset.tensors
    loaded = kind.load_from_checkpoint(best.best_model_path, weights_only=True).eval()
    predicted = loaded(spectra).detach()
    assert (predicted.shape, predicted.dtype) == ((len(spectra), 1 + (target == "grade")), torch.float32)
    torch.testing.assert_close(loaded(spectra.double()).detach(), predicted.double(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(torch.cat(fitter.predict(model, datamodule=data)), predicted)
    if target == "grade":
        assert scores["test_accuracy"] == pytest.approx(accuracy_score(observed, predicted.argmax(1)))
    else:
        assert scores["test_rmse"] == pytest.approx(root_mean_squared_error(observed, predicted), rel=1e-4)
        assert scores["test_r2"] == pytest.approx(r2_score(observed, predicted), abs=1e-4)
