"""No stored file can make hsinet call anything, or write outside the place that the user named."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import yaml

import hsinet
from hsinet.commands.extract import open_extraction
from hsinet.commands.review import serve_review
from hsinet.errors import InputError
from hsinet.extraction.settings import ROI_KINDS
from hsinet.formats.stored.corrections import Corrections, write_corrections
from hsinet.formats.stored.extract_record import read_rows
from hsinet.formats.stored.saved_model import SavedModel
from hsinet.inference.saving import serialise_predictor
from hsinet.inference.spec import MODEL_KINDS
from hsinet.kinds import Kinds
from hsinet.models.pls import PLS
from hsinet.parallel.launcher import LAUNCHER_KINDS
from hsinet.runs.folder import run_folder
from hsinet.tuning import journal as journal_key
from hsinet.tuning.journal import SWEEP_KINDS

RELEASED = Path(__file__).parent / "0.1"
CALL = {"_target_": "os.mkdir", "path": "mark"}
OWN_CALL = {"_kind_": "own", "_class_": "os.mkdir", "path": "mark"}
#: Each takes a sound part of the settings, and gives one that tries to run something.
TRICKS = {
    "target": lambda sound: CALL,
    "target beside the rest": lambda sound: sound | CALL,
    "own class": lambda sound: OWN_CALL,
    "kind": lambda sound: {"_kind_": "os.mkdir", "path": "mark"},
    "nested": lambda sound: sound | {"margin": CALL},
    "in a list": lambda sound: sound | {"margin": [[OWN_CALL]]},
    "by position": lambda sound: sound | {"_args_": [CALL]},
    "plain by position": lambda sound: sound | {"_args_": [1]},
    "resolver": lambda sound: sound | {"margin": ["${oc.create:'{_target_: os.mkdir, path: mark}'}"]},
    "environment": lambda sound: sound | {"margin": ["${oc.env:HOME}"]},
}
every_trick = pytest.mark.parametrize("trick", TRICKS.values(), ids=TRICKS)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(RELEASED / "scans", tmp_path / "scans") / "spectra.csv"


def edit_record(table, edit):
    file = table.with_name("spectra.csv.scans") / "record.json"
    edit(record := json.loads(file.read_text()))
    file.write_text(json.dumps(record))


@every_trick
@pytest.mark.parametrize("part", ["roi", "launcher"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_record_calls_nothing(table, version, part, trick):
    def edit(record):
        if version == 2:
            sound = {"roi": {"_kind_": "whole"}, "launcher": {"_kind_": "local"}}
            record.update(format_version=2, settings=record["settings"] | sound)
        record["settings"][part] = trick(record["settings"][part])

    edit_record(table, edit)
    with pytest.raises(InputError, match=r"record\.json.*was not opened"), serve_review(table):
        pass
    assert not Path("mark").exists()


def test_maps_refuse_such_a_record_too(cli, table):
    edit_record(table, lambda record: record["settings"].update(roi=CALL))
    done = cli("predict", RELEASED / "run", table, "--out", "map.hdr")
    assert done.status == 2 and "os.mkdir" in done.err
    assert not Path("mark").exists()


@every_trick
@pytest.mark.parametrize("model", ["pls", "select"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_model_calls_nothing(tmp_path, monkeypatch, version, model, trick):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hsinet.formats.stored.saved_model.FORMAT_VERSION", version)
    saved = SavedModel.read(RELEASED / model)
    described = saved.description
    settings = (described["parts"][0] if model == "pls" else described["library"][0][0]["model"])["settings"]
    settings["preprocess"] = trick(settings["preprocess"])
    saved.write(tmp_path / "model")
    with pytest.raises(InputError, match="was not opened"):
        hsinet.load(tmp_path)
    assert not Path("mark").exists()


def test_a_record_never_starts_a_cluster(table):
    cluster = {"_target_": "hsinet.workflows.launcher.dask", "jobqueue": "slurm", "job": {"python": "mine"}}
    edit_record(table, lambda record: record["settings"].update(launcher=cluster))
    launcher = open_extraction(table).settings.launcher
    assert launcher == {"_target_": LAUNCHER_KINDS.path("local"), "workers": None}


@pytest.mark.parametrize("name", ["../a", "/a", "b/../../a"])
def test_a_scan_name_cannot_lead_its_map_elsewhere(table, name):
    edit_record(table, lambda record: record.update(sources={name: record["sources"]["a"]}))
    with pytest.raises(InputError, match="leads out of its folder"):
        open_extraction(table)


def test_pickled_rows_are_not_unpickled(table):
    class Trap:
        def __reduce__(self):
            return Path("mark").mkdir, ()

    [file] = table.parent.glob("*.scans/rows/*.npz")
    np.savez(file, rest=np.array(Trap()))
    assert read_rows(table, "a") is None and not Path("mark").exists()


def test_corrections_are_not_written_through_a_link(tmp_path):
    write_corrections(elsewhere := tmp_path / "elsewhere.json", Corrections(verdict="rejected"))
    before = elsewhere.read_text()
    for name in ("a.partial", "a.json"):
        (tmp_path / name).symlink_to(elsewhere)
    write_corrections(tmp_path / "a.json", Corrections(verdict="accepted"))
    assert elsewhere.read_text() == before != (tmp_path / "a.json").read_text()


def test_a_link_beside_a_run_cannot_empty_another_folder(tmp_path):
    for name in ("papers", "run"):
        (tmp_path / name).mkdir()
    (notes := tmp_path / "papers/notes.txt").write_text("mine")
    (tmp_path / ".run.replaced").symlink_to(notes.parent)
    with pytest.raises(InputError, match="is a link"), run_folder(tmp_path / "run"):
        pass
    assert notes.read_text() == "mine"


def test_a_roi_of_a_user_reopens_with_their_configs_alone(table):
    Path("mine/roi").mkdir(parents=True)
    Path("mine/roi/all.yaml").write_text("_target_: own_roi.Everything")
    Path("mine/own_roi.py").write_text(
        "from hsinet.imaging.regions import Whole\nclass Everything(Whole): ..."
    )
    hsinet.extract(table.with_name("a.hdr"), out="own.csv", overrides=["roi=all"], config_dir="mine")
    with pytest.raises(InputError, match=r"own_roi\.Everything.*--config-dir"):
        open_extraction("own.csv")
    with serve_review("own.csv", config_dir="mine") as server:
        assert [scan["name"] for scan in server.session.listing()["scans"]] == ["a"]


def test_a_helper_of_hydra_is_trusted_only_with_the_argument_of_the_user(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/own.yaml").write_text("act: {_target_: hydra.utils.get_class, path: torch.nn.GELU}")
    trusting = MODEL_KINDS.with_user_classes(tmp_path)
    stored = {"_kind_": "own", "_class_": "hydra.utils.get_class", "path": "torch.nn.GELU"}
    assert trusting.config(stored, "it")["_target_"] == "hydra.utils.get_class"
    with pytest.raises(InputError, match="not part of hsinet"):
        trusting.config(stored | {"path": "subprocess.Popen"}, "it")


def test_new_files_name_kinds_and_no_class(table):
    hsinet.extract(table.with_name("a.hdr"), out="new.csv")
    serialise_predictor(hsinet.load(RELEASED / "mlp_rank")).write(Path("model"))
    for file in ("new.csv.scans/record.json", "model/model.json"):
        text = Path(file).read_text()
        assert "_kind_" in text and "_target_" not in text and "hsinet." not in text
    assert open_extraction("new.csv").scans and hsinet.load("model").targets == ["lignin"]


@pytest.mark.parametrize(
    ("listed", "groups"),
    [
        (SWEEP_KINDS, ["model", "preprocess", "training", "split"]),
        (ROI_KINDS, ["roi"]),
        (LAUNCHER_KINDS, ["launcher"]),
    ],
)
def test_every_class_in_the_configs_has_a_kind(listed, groups):
    for file in (file for group in groups for file in Path(files("hsinet.configs") / group).glob("*.yaml")):
        stored = listed.stored(yaml.safe_load(file.read_bytes()))
        assert "_class_" not in repr(stored), file


def test_a_journal_key_outlives_a_move_and_a_new_setting(monkeypatch):
    class Moved(PLS):
        def __init__(self, preprocess, sparsity=0, **settings): ...

    moved = Kinds({"pls": Moved})
    monkeypatch.setattr(journal_key, "SWEEP_KINDS", moved)
    today = {"_target_": moved.path("pls"), "name": "pls", "joint": False}
    released = today | {"_target_": "hsinet.models.pls.PLS"}
    assert journal_key.canonical_config(today | {"sparsity": 0}) == released
    assert journal_key.canonical_config(today | {"sparsity": 1}) == released | {"sparsity": 1}
