"""to_torch, embed and export, against predict."""

import json
import logging
import pickle
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule

import hsinet
from hsinet.config.compose import compose_settings, group_options
from hsinet.inference.exporting import onnx_graph
from hsinet.inference.saving import serialise_predictor
from hsinet.simulation.trial import simulate_trial

STORED = Path(__file__).parents[1] / "stored" / "0.1"
FORESTS = ("extra_trees", "random_forest")
QUICK = {
    "finalists": "model.screen_rows=32 model.finalists=2",
    "lr": "trainer.max_epochs=2",
    "ranges": "model.steps=5 split.inner_folds=2",
}
# One config of each class. Those that only add a head differ in nothing that the exporter sees.
BY_CLASS = {
    compose_settings("train", [f"model={name}"])["model"]["_target_"]: name
    for name in group_options("model")[::-1]
}
MODULES = """
import torch
from torch import nn

class Normed(nn.Module):
    def __init__(self, bands, outputs):
        super().__init__()
        self.last = nn.Linear(5, outputs)
        self.first = nn.Sequential(nn.Linear(bands, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.2))

    def forward(self, x):
        return self.last(self.first(x.view(len(x), -1)))

class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.abs().max().item() < 1e6 else x.tanh())
"""


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine")
    (folder / "exported_nets.py").write_text(MODULES)
    (folder / "model").mkdir()
    for name in ("Normed", "Branching"):
        (folder / "model" / f"{name.lower()}.yaml").write_text(
            f"defaults: [/training/module, _self_]\nname: {name}\nmodule:\n  _target_: exported_nets.{name}\n"
        )
    return folder


def saved(folder, table, target, overrides, config_dir=None):
    """The folder of a quickly trained model."""
    model = compose_settings("train", overrides, config_dir)["model"]
    quick = [line for key, lines in QUICK.items() if key in model for line in lines.split()]
    run = hsinet.train(
        table, target, test="batch=0", overrides=[*overrides, *quick], config_dir=config_dir, group="family"
    )
    serialise_predictor(run.model).write(folder / "model")
    return folder / "model"


def assert_exports(run, table, out, config_dir=None):
    """The file alone says which columns it takes and gives, and answers as predict does for any count of rows."""
    with patch.object(logging.getLogger("torch.__trace"), "handlers", []):  # pytest's would slow the tracer
        hsinet.export(run, out, config_dir=config_dir)
    session = onnxruntime.InferenceSession(out)
    named = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    read = hsinet.read_table(table)
    spectra = pd.DataFrame(read.spectra.astype(np.float32), columns=read.bands.headers)[named["bands"]]
    model = hsinet.load(run, config_dir)
    expected = model.predict(spectra.astype(float))[named["outputs"]].to_numpy(float)
    assert expected.std(0).min() > 1e-4
    for count in (1, 2, len(spectra)):
        (answers,) = session.run(None, {"spectra": spectra.to_numpy()[:count]})
        np.testing.assert_allclose(answers, expected[:count], rtol=0, atol=1e-4)
    module = model.to_torch()
    np.testing.assert_allclose(module(torch.tensor(spectra.to_numpy())).detach(), expected, rtol=0, atol=1e-4)
    assert named["wavelengths"] == module.bands.wavelengths.tolist()
    return named


@pytest.mark.parametrize("name", sorted(set(BY_CLASS.values()) - set(FORESTS)))
def test_every_model_exports(name, trial_table, tmp_path):
    target = "grade" if name in ("lda", "conv1d") else "lignin"
    table = trial_table
    if name in ("auto", "mlp_blend"):  # few bands and many rows leave few views to trace
        table = simulate_trial(families=20, trees=5, bands=8, tissues=()).table
        table["batch"] = table.index // 10
    lines = [
        f"model={name}",
        *["model.effort=high"] * (name == "auto"),
    ]  # which blends the normal effort's too
    assert_exports(saved(tmp_path, table, target, lines), table, tmp_path / "a.onnx")


def test_float64_is_kept_where_onnxruntime_or_the_exporter_would_lose_it():
    class Treating(torch.nn.Module):
        def forward(self, x):
            return torch.avg_pool1d((x * 0.1 - 1 / 3).asinh(), 3, ceil_mode=True)

    x = torch.linspace(-30, 30, 56, dtype=torch.float64).view(7, 8)
    session = onnxruntime.InferenceSession(onnx_graph(Treating(), x[:3]).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"spectra": x.numpy()})[0], Treating()(x), rtol=1e-12)


def test_tissues_and_classes_export_in_the_users_order(tmp_path):
    table = simulate_trial(families=9, trees=4, bands=30, seed=1).table
    table = table.assign(
        batch=table.index // 12, grade=np.where(table["sapwood_lignin"].rank() > 18, "a", "b")
    )
    targets = ["sapwood_lignin", "grade", "heartwood_lignin"]
    run = saved(tmp_path, table, targets, ["model=pls", "preprocess=msc", "preprocess.drop=[[1400,1500]]"])
    named = assert_exports(run, table, tmp_path / "a.onnx")
    assert named["outputs"] == ["sapwood_lignin", "p_a", "p_b", "heartwood_lignin"]


def test_a_model_of_the_first_release_exports_after_a_transfer(tmp_path):
    new = pd.read_csv(STORED / "trial.csv")
    bands = hsinet.read_table(new).bands.headers
    moved = new.assign(**{band: new[band] * 1.02 + 0.01 for band in bands})
    result = hsinet.transfer(STORED / "mlp", new=moved, old=new, method="pds")
    serialise_predictor(result.model).write(tmp_path / "model")
    assert_exports(tmp_path / "model", moved, tmp_path / "a.onnx")
    assert len(result.model.embed(moved)) == len(moved)


def test_a_users_module_comes_out_trained(mine, trial_table, tmp_path):
    run = saved(tmp_path, trial_table, "lignin", ["model=normed", "model.ensemble=2"], mine)
    assert_exports(run, trial_table, tmp_path / "a.onnx", mine)
    model = hsinet.load(run, mine)
    module, predicted = pickle.loads(pickle.dumps(model.to_torch())), model.predict(trial_table)["lignin"]
    assert not isinstance(module, LightningModule) and not module.training
    assert [type(network).__name__ for network in module.networks] == ["Normed", "Normed"]
    assert all(network.first[1].num_batches_tracked > 0 for network in module.networks)

    # The features are what the last layers are given: through those, they give the predictions again.
    features = torch.tensor(model.embed(trial_table).to_numpy()).split(5, 1)
    scores = sum(network.last(x) for network, x in zip(module.networks, features, strict=True))
    assert np.corrcoef(scores.detach()[:, 0], predicted)[0, 1] > 1 - 1e-6

    module = model.to_torch()
    module(torch.tensor(hsinet.read_table(trial_table).spectra)).sum().backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    assert all(weight.grad is not None for weight in module.parameters())
    pd.testing.assert_series_equal(model.predict(trial_table)["lignin"], predicted)  # it was a copy


def test_features_are_the_last_layers_input_and_need_a_network():
    model, table = hsinet.load(STORED / "mlp"), pd.read_csv(STORED / "new.csv")
    features = model.embed(table)
    network = model.parts[0].model
    weights = {name: tensor[0].detach().numpy() for name, tensor in network.named_weights().items()}
    width = len(weights["head_weight"])
    scores = features.to_numpy()[:, :width] @ weights["head_weight"] + weights["head_bias"]
    expected = model.predict(table)
    answers = scores * network.target_std.numpy() + network.target_mean.numpy()
    np.testing.assert_allclose(answers, expected[list(network.task.targets)], atol=1e-4)
    assert list(features.index) == list(expected["id"])
    with pytest.raises(hsinet.InputError, match="Only a network"):
        hsinet.load(STORED / "pls").embed(table)
    with pytest.raises(hsinet.InputError, match=r"shape \(rows, \d+\), not \(2, 3\)"):
        model.to_torch()(torch.zeros(2, 3))


def test_what_cannot_be_exported_says_so(cli, mine, trial_table, tmp_path, monkeypatch):
    branching = saved(tmp_path, trial_table, "lignin", ["model=branching"], mine)
    for run, reason in [
        (STORED / "extra_trees", "trees"),
        (STORED / "select", "selection"),
        (branching, "ONNX ("),
    ]:
        result = cli("export", run, "--out", "a.onnx", "--config-dir", mine)
        assert result.status == 2 and "cannot be exported" in result.err and reason in result.err
    command = import_module("hsinet.commands.export")
    monkeypatch.setattr(command, "_in_onnxruntime", lambda _, spectra: np.zeros((len(spectra) + 1, 1)))
    assert "differ from predict's" in cli("export", STORED / "pls", "--out", "a.onnx").err
    monkeypatch.setattr(command, "find_spec", lambda _: None)
    assert "hsinet[onnx]" in cli("export", STORED / "pls", "--out", "a.onnx").err
    assert not (tmp_path / "a.onnx").exists()
