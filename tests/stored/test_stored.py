"""What a released version stored must open whole in this one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.errors import InputError
from hsinet.extraction.batch import Extraction
from hsinet.extraction.settings import ROI_KINDS
from hsinet.formats.stored.centroids import read_centroids
from hsinet.formats.stored.settings import VERSION_1_KINDS
from hsinet.parallel.launcher import LAUNCHER_KINDS
from hsinet.tuning.journal import Journal
from hsinet.tuning.journal_key import SWEEP_KINDS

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
    extraction = Extraction.open(shutil.copytree(file.parent, tmp_path / "moved") / file.name)
    corrections = extraction.corrections("a")
    assert (corrections.verdict, corrections.pith) == ("accepted", (24, 24))
    labels = extraction.measure("a", corrections).segmentation.labels
    assert labels.any() and not labels[20:22, 20:26].any()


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


@every_release
def test_a_stored_module_of_a_user_loads_with_their_configs_alone(release, tmp_path):
    own = shutil.copytree(release / "own", tmp_path / "own")
    assert_predicts(hsinet.load(own, own / "configs"), release, own / "model/expected.csv")
    with pytest.raises(InputError, match=r"stored_nets\.Narrow.*--config-dir"):
        hsinet.load(own)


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


def test_every_kind_of_the_first_release_still_has_a_class():
    lists = (SWEEP_KINDS, ROI_KINDS, LAUNCHER_KINDS)
    assert set(VERSION_1_KINDS.values()) <= {kind for listed in lists for kind in listed.classes}
