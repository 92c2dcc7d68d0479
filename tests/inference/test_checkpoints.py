"""Into and out of a user's own training: checkpoints as models, and checkpoints or weights as starts."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hsinet
from hsinet.datamodules import TableDataModule
from hsinet.models import LDA, MLP, PLS, OwnModule
from hsinet.nn.reference import WideCNN

STORED = Path(__file__).parents[1] / "stored" / "0.2"
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
STILL = ["model.steps=1", "model.lr=1e-12", "model.ensemble=1", "split.folds=2"]


class Net(nn.Module):
    def __init__(self, bands, outputs, width=3):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(bands, width), nn.BatchNorm1d(width))
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        return self.head(self.encoder(x))


class WithHook(MLP):
    def __init__(self, width):
        super().__init__(hidden=[width], ensemble=2)


def checkpoint(model, table, file, target="lignin"):
    trainer = Trainer(max_epochs=1, enable_model_summary=False, **QUIET)
    data = TableDataModule(table, target=target, group="family", test_fold=None, validate=False)
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(file)
    return file


@pytest.mark.parametrize(
    ("make", "target", "code"),
    [
        (PLS, "lignin", None),
        (LDA, "grade", None),
        (partial(WithHook, 4), "lignin", None),
        (partial(OwnModule, partial(Net, width=4), ensemble=2), "grade", Net),
    ],
)
def test_a_checkpoint_predicts_as_its_model_does(make, target, code, trial_table, tmp_path):
    model = make()
    loaded = hsinet.load(checkpoint(model, trial_table, tmp_path / "a.ckpt", target), model=code)
    found = loaded.predict(trial_table)
    if target == "lignin":
        with pytest.raises(hsinet.InputError, match="no held-out errors"):
            hsinet.validate(loaded, trial_table)
    expected = model.eval()(torch.tensor(hsinet.read_table(trial_table).spectra)).detach()
    np.testing.assert_allclose(found.filter(regex="^lignin$|^p_"), expected, rtol=1e-5, atol=1e-6)
    assert found["outside"].mean() < 0.2
    bands = trial_table.filter(regex=r"^\d").columns
    with pytest.raises(hsinet.InputError, match=r"unit|percent|scale"):
        loaded.predict(trial_table.assign(**{band: 100 * trial_table[band] for band in bands}))


def test_a_checkpoint_refuses_spectra_that_are_too_coarse_for_it(trial_table, tmp_path):
    loaded = hsinet.load(checkpoint(PLS(), trial_table, tmp_path / "a.ckpt"))
    with pytest.raises(hsinet.InputError, match="The detail that is lost"):
        loaded.predict(trial_table.filter(regex=r"^\d").iloc[:, [0, 13, 26, 39]])


@pytest.mark.parametrize("name", ["PLS", "MLP", "Conv1D"])
def test_a_released_checkpoint_predicts_as_it_did(name):
    found = hsinet.load(STORED / "checkpoints" / f"{name}.ckpt").predict(STORED / "new.csv")
    expected = np.loadtxt(STORED / "checkpoints" / f"{name}.csv", delimiter=",")
    np.testing.assert_allclose(found.filter(regex="^lignin$|^p_").squeeze(), expected, rtol=1e-5)


def test_the_command_takes_a_checkpoint_and_runs_none_of_its_code(cli, trial_table, tmp_path):
    trial_table.to_csv(tmp_path / "trial.csv", index=False)
    checkpoint(PLS(), trial_table, tmp_path / "pls.ckpt")
    assert cli("predict", "pls.ckpt", "trial.csv", "--out", "found.csv").status == 0

    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    (tmp_path / "code.ckpt").write_bytes(pickle.dumps({"hsinet": Touch()}))
    named = torch.load(tmp_path / "pls.ckpt")
    named["hsinet"]["model"] = {"_kind_": "own", "_class_": "pathlib.Path.touch"}
    torch.save(named, tmp_path / "named.ckpt")
    torch.save(Net(3, 1).state_dict(), tmp_path / "bare.pt")
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "pls.ckpt").read_bytes()[:999])
    words = {
        "code.ckpt": "pickled",
        "named.ckpt": "--config-dir",
        "bare.pt": "init_from",
        "cut.ckpt": "not a run",
        "missing.ckpt": "There is no file",
    }
    for file, word in words.items():
        done = cli("predict", file, "trial.csv", "--out", "other.csv")
        assert (done.status, word in done.err) == (2, True), done.err
    assert not (tmp_path / "marker").exists()


def test_a_checkpoint_is_a_start_but_not_for_its_own_groups(trial_table, tmp_path):
    early, late = trial_table[:30], trial_table[30:]
    model = MLP(hidden=[4], ensemble=1)
    start = checkpoint(model, early, tmp_path / "mlp.ckpt")
    torch.save(model.state_dict(), tmp_path / "mlp.pt")
    for file in (start, tmp_path / "mlp.pt"):
        overrides = [*STILL, "model.hidden=[4]", f"model.init_from={file}"]
        tuned = hsinet.train(late, "lignin", model="mlp", overrides=overrides).model.parts[0].model
        x = torch.tensor(hsinet.read_table(late).spectra)
        assert np.corrcoef(tuned.predict(x)[0, :, 0], model(x).detach()[:, 0])[0, 1] > 0.9999
    with pytest.raises(hsinet.InputError, match="was trained on the groups"):
        hsinet.train(early, "lignin", model="mlp", overrides=[*overrides[:-1], f"model.init_from={start}"])


def test_a_reference_network_from_a_plain_dataloader_loads_and_is_a_start(trial_table, tmp_path):
    x = torch.tensor(hsinet.read_table(trial_table).spectra)
    y = torch.tensor(trial_table[["lignin"]].to_numpy())
    model = OwnModule(partial(WideCNN, filters=2), ensemble=1)
    trainer = Trainer(max_epochs=1, enable_model_summary=False, **QUIET)
    trainer.fit(model, DataLoader(TensorDataset(x[:30], y[:30]), 15))
    trainer.save_checkpoint(start := tmp_path / "cnn.ckpt")
    assert torch.equal(OwnModule.load_from_checkpoint(start).eval()(x), model.eval()(x))
    overrides = [*STILL, "model.module.filters=2", "model.pca=auto", f"model.init_from={start}"]
    tuned = hsinet.train(trial_table[30:], "lignin", model="wide_cnn", overrides=overrides).model
    first_layers = [next(network.parameters()) for network in (*tuned.to_torch().networks, model.network_0)]
    torch.testing.assert_close(*first_layers)
    with pytest.raises(hsinet.InputError, match="was trained on 30 of the samples"):
        hsinet.train(trial_table, "lignin", model="wide_cnn", overrides=overrides)


@pytest.mark.parametrize("form", ["state_dict", "safetensors", "in a checkpoint", "encoder alone"])
def test_a_module_starts_from_a_file_of_weights(form, trial_table, tmp_path):
    source, file = Net(40, 2), tmp_path / "weights.pt"  # its last layer is for other targets
    if form == "safetensors":
        save_file(source.state_dict(), file := tmp_path / "weights.safetensors")
    elif form == "in a checkpoint":
        torch.save({"epoch": 3, "state_dict": nn.ModuleDict({"net": source}).state_dict()}, file)
    else:
        torch.save((source if form == "state_dict" else source.encoder).state_dict(), file)
    overrides = [
        "model.steps=3",
        "split.folds=2",
        "model.pca=false",
        "model.freeze=true",
        f"model.init_from={file}",
    ]
    run = hsinet.train(trial_table, "lignin", model=Net, overrides=[*overrides, "preprocess=autoscale"])
    for network in run.model.to_torch().networks:
        assert torch.equal(network.encoder[0].weight, source.encoder[0].weight)
    if form == "state_dict":
        with pytest.raises(hsinet.InputError, match=r"'encoder\.0\.weight' has another shape"):
            hsinet.train(trial_table, "lignin", model=Net, overrides=overrides)
