"""What a released version stored must open whole in this one."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import Trainer

import hsinet
from hsinet import models
from hsinet.commands.extract import open_extraction
from hsinet.datamodules import TableDataModule
from hsinet.errors import InputError
from hsinet.extraction.settings import ROI_KINDS
from hsinet.formats.stored.centroids import read_centroids
from hsinet.formats.stored.settings import VERSION_1_KINDS
from hsinet.parallel.launcher import LAUNCHER_KINDS
from hsinet.simulation.trial import simulate_trial
from hsinet.tuning.journal import SWEEP_KINDS, Journal

HERE = Path(__file__).parent
every_release = pytest.mark.parametrize("release", sorted(HERE.glob("[0-9]*")), ids=lambda path: path.name)


def name_of(file):
    return str(file.parent.relative_to(HERE))


def assert_predicts(model, release, expected):
    expected = pd.read_csv(expected)
    predicted = model.predict(release / "new.csv")
    pd.testing.assert_frame_equal(predicted[expected.columns], expected, check_dtype=False, rtol=1e-5)


@pytest.mark.parametrize("file", sorted(HERE.glob("*/*/model.json")), ids=name_of)
def test_a_stored_model_predicts_what_it_did(file):
    assert_predicts(hsinet.load(file.parent), file.parents[1], file.with_name("expected.csv"))


@pytest.mark.parametrize("file", sorted(HERE.glob("*/scans/spectra.csv")), ids=name_of)
def test_a_stored_extraction_opens_with_its_corrections(file, tmp_path):
    extraction = open_extraction(shutil.copytree(file.parent, tmp_path / "moved") / file.name)
    corrections = extraction.corrections("a")
    assert (corrections.verdict, corrections.pith) == ("accepted", (24, 24))
    labels = extraction.measure("a", corrections).segmentation.labels
    assert labels.any() and not labels[20:22, 20:26].any()
    if file.parents[1].name != "0.1":  # which had no stroke that takes pixels back
        assert labels[30, 30] and not labels[30, 32]


@every_release
def test_a_stored_run_folder_predicts_by_its_own_coefficients(release):
    new, line = pd.read_csv(release / "new.csv"), pd.read_csv(release / "run/coefficients.csv", index_col=0)
    expected = line["lignin"].iloc[0] + new[line.index[1:]].to_numpy() @ line["lignin"].iloc[1:].to_numpy()
    np.testing.assert_allclose(
        hsinet.predict(release / "run", new).predictions["lignin"], expected, rtol=1e-5
    )


@every_release
def test_a_stored_run_folder_is_replaced_only_when_asked(release, tmp_path):
    out = shutil.copytree(release / "run", tmp_path / "run", copy_function=shutil.copyfile)
    job = {"group": "family", "overrides": ["model=pls"], "out": out}
    with pytest.raises(InputError, match="holds a finished run"):
        hsinet.train(release / "trial.csv", "cellulose", **job)
    hsinet.train(release / "trial.csv", "cellulose", **job, overwrite=True)
    assert hsinet.load(out).targets == ["cellulose"]


@pytest.mark.parametrize("file", sorted(HERE.glob("*/own/*/model.json")), ids=name_of)
def test_a_stored_module_of_a_user_loads_with_their_configs_alone(file, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "stored_nets", raising=False)  # each release has its own
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = shutil.copytree(file.parents[1], tmp_path / "own")
    folder = own / file.parent.name
    assert_predicts(hsinet.load(folder, own / "configs"), file.parents[2], folder / "expected.csv")
    with pytest.raises(InputError, match=r"stored_nets\.Narrow.*--config-dir"):
        hsinet.load(folder)


@pytest.mark.parametrize("file", sorted(HERE.glob("*/pretrained/model.json")), ids=name_of)
def test_a_stored_network_is_a_start_for_fine_tuning(file):
    """With every layer but the last frozen, the features must be the stored network's."""
    new = file.parents[1] / "new.csv"
    table = simulate_trial(6, 4, bands=8, tissues=(), seed=12).table
    table = table.assign(family="other " + table["family"], id="other " + table["id"])
    overrides = ["model=mlp", "model.hidden=[4]", "model.steps=4", "model.freeze=true"]
    run = hsinet.train(
        table, "lignin", group="family", overrides=[*overrides, f"model.init_from={file.parent}"]
    )
    pd.testing.assert_frame_equal(run.model.embed(new), hsinet.load(file.parent).embed(new), rtol=1e-5)


@every_release
def test_a_stored_centroid_set_keeps_its_marks(release):
    centroids = read_centroids(release / "centroids.json")
    assert centroids.labelled.tolist() == [True, False, False]
    assert centroids.plant.tolist() == [True, False, True]
    assert centroids.spectra[0].tolist() == [0.04, 0.1, 0.05, 0.5]


@every_release
def test_a_stored_journal_resumes_without_fitting_again(release, tmp_path, monkeypatch):
    """If this fails after a change to the configs, see "Change a stored format" in docs/architecture.md."""
    folder = shutil.copytree(release / "sweep", tmp_path / "sweep")
    monkeypatch.setattr(Journal, "record", lambda _, pack: pytest.fail(f"fitted again: {list(pack)}"))
    overrides = json.loads((folder / "overrides.json").read_text())
    run = hsinet.sweep(
        release / "trial.csv", "lignin", group="family", overrides=overrides, out=folder / "run"
    )
    np.testing.assert_allclose(run.trials["loss"], pd.read_csv(folder / "trials.csv")["loss"], rtol=1e-5)
    assert_predicts(hsinet.load(folder / "run"), release, folder / "expected.csv")
    assert not list(folder.glob(".journal*"))


@pytest.mark.parametrize("file", sorted(HERE.glob("*/suite/flags.json")), ids=name_of)
@pytest.mark.parametrize("source", ["journal", "reuse"])
def test_a_stored_suite_resumes_or_is_reused_without_fitting_again(file, source, tmp_path, monkeypatch):
    folder = shutil.copytree(file.parent, tmp_path / "suite")
    monkeypatch.setattr(Journal, "record", lambda _, pack: pytest.fail(f"fitted again: {list(pack)}"))
    flags = json.loads(file.read_text())
    flags |= {"out": folder / "run"} if source == "journal" else {"reuse": folder / "finished"}
    suite = hsinet.benchmark(file.parents[1] / "trial.csv", "lignin", group="family", **flags)
    expected = pd.read_csv(folder / "expected.csv").drop(columns="seconds")
    pd.testing.assert_frame_equal(suite.scores[expected.columns], expected, check_dtype=False)


@pytest.mark.parametrize("folder", sorted(HERE.glob("*/receipts")), ids=lambda path: path.parent.name)
def test_a_stored_receipt_lets_its_command_replace_an_unchanged_file(folder, tmp_path):
    release = folder.parent
    copy = shutil.copytree(folder, tmp_path / "receipts", copy_function=shutil.copyfile)
    hsinet.predict(release / "run", release / "trial.csv", out=copy / "predictions.csv")
    assert len(pd.read_csv(copy / "predictions.csv")) == len(pd.read_csv(release / "trial.csv"))
    hsinet.sample(release / "trial.csv", 5, out=copy / "picks.csv")
    assert len(pd.read_csv(copy / "picks.csv")) == 5


@pytest.mark.parametrize(
    "file", sorted(HERE.glob("*/checkpoints/*.ckpt")), ids=lambda file: f"{name_of(file)}/{file.stem}"
)
def test_a_stored_checkpoint_answers_what_it_did(file):
    model = getattr(models, file.stem).load_from_checkpoint(file, weights_only=True).eval()
    answers = model(hsinet.read_table(file.parents[1] / "new.csv").spectra).detach()
    expected = np.loadtxt(file.with_suffix(".csv"), delimiter=",", ndmin=2)
    np.testing.assert_allclose(answers, expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("file", sorted(HERE.glob("*/checkpoints/MLP.ckpt")), ids=name_of)
def test_training_resumes_from_a_stored_checkpoint(file):
    data = TableDataModule(file.parents[1] / "trial.csv", target="lignin", group="family")
    trainer = Trainer(max_epochs=3, accelerator="cpu", barebones=True)
    trainer.fit(models.MLP.load_from_checkpoint(file), datamodule=data, ckpt_path=file)
    optimizer_steps = {int(state["step"]) for state in trainer.optimizers[0].state.values()}
    assert optimizer_steps == {trainer.global_step} == {3 * len(data.train_dataloader())}


def test_every_kind_of_the_first_release_still_has_a_class():
    lists = (SWEEP_KINDS, ROI_KINDS, LAUNCHER_KINDS)
    assert set(VERSION_1_KINDS.values()) <= {kind for listed in lists for kind in listed.classes}
