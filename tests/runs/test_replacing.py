"""Nothing that a user made or edited is deleted or replaced unasked."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import hsinet
from hsinet import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import Centroids, read_centroids, write_centroids
from hsinet.runs.folder import run_folder
from hsinet.runs.replacing import Output


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(trial_table, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    return hsinet.train(trial_table, "lignin", group="family", overrides=["model=pls"], out=out)


def put(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def held(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {
        file.relative_to(folder).as_posix(): file.read_text()
        for file in files
        if file.name not in ("provenance.json", "config.yaml")
    }


def finish(files):
    with run_folder("run", overwrite=True) as run:
        put(run.path, files)
        run.record("train", {}, {}, [])


def write(files, command="predict", overwrite=False):
    with Output("map.hdr", command, overwrite).writing() as draft:
        put(draft.parent, files)


def test_a_workbook_of_predictions_is_replaced_only_until_it_is_edited(run, trial_table):
    hsinet.predict(run, trial_table, out="p.xlsx")
    hsinet.predict(run, trial_table[:5], out="p.xlsx")
    book = openpyxl.load_workbook("p.xlsx")
    assert book.active.max_row == 6
    book.create_sheet("notes")
    book.save("p.xlsx")
    with pytest.raises(InputError, match=r"p\.xlsx was changed after predict wrote it.*--overwrite"):
        hsinet.predict(run, trial_table, out="p.xlsx")
    assert "notes" in openpyxl.load_workbook("p.xlsx")
    hsinet.predict(run, trial_table, out="p.xlsx", overwrite=True)
    assert "notes" not in openpyxl.load_workbook("p.xlsx")


def test_predictions_that_predict_did_not_write_there_are_kept(run, trial_table):
    hsinet.predict(run, trial_table, out="p.csv")
    Path("p.csv").rename("last_year.csv")
    for file in (Path("last_year.csv"), run.folder / "predictions.csv"):
        before = file.read_bytes()
        with pytest.raises(InputError, match=r"no record that predict wrote it|is part of a run"):
            hsinet.predict(run, trial_table[:5], out=file)
        assert file.read_bytes() == before


@pytest.mark.parametrize("edited", ["map.hdr", "map.img", "map_lignin.png"])
def test_a_map_is_replaced_only_until_a_part_of_it_is_edited(run, trial_table, edited):
    spectra = trial_table.filter(regex=r"^[\d.]+$")
    write_envi("cube.hdr", spectra.to_numpy(np.float32).reshape(6, 10, -1), spectra.columns.astype(float))
    for _ in range(2):
        hsinet.predict(run, "cube.hdr", out="map.hdr")
    Path(edited).write_text("mine")
    with pytest.raises(InputError, match=f"{edited} was changed"):
        hsinet.predict(run, "cube.hdr", out="map.hdr")
    assert Path(edited).read_text() == "mine"


@pytest.mark.parametrize("receipt", ["", "[]", '{"format_version": 1, "command": "predict", "files": 1}'])
def test_another_commands_receipt_or_a_damaged_one_vouches_for_nothing(receipt):
    write({"map.hdr": "1"})
    with pytest.raises(InputError, match="no record"):
        write({"map.hdr": "2"}, command="export")
    Path(".map.hdr.hsinet").write_text(receipt)
    with pytest.raises(InputError, match="no record"):
        write({"map.hdr": "2"})


def test_an_edit_during_the_work_is_kept():
    write({"map.hdr": "1"})
    with (
        pytest.raises(InputError, match="was changed"),
        Output("map.hdr", "predict", False).writing() as draft,
    ):
        draft.write_text("2")
        Path("map.hdr").write_text("mine")
    assert Path("map.hdr").read_text() == "mine"


def test_overwrite_replaces_no_folder_and_no_input():
    put(".", {"map.hdr/notes.txt": "mine", "in.csv": "mine"})
    with pytest.raises(InputError, match="is a folder"):
        write({"map.hdr": "1"}, overwrite=True)
    with pytest.raises(InputError, match="is an input"):
        Output("in.csv", "predict", True, [Path("in.csv").absolute()])


@pytest.mark.parametrize("stop", range(4))
def test_a_write_that_was_cut_short_needs_no_flag_to_finish(monkeypatch, stop):
    def cut_short(self, target, moves=iter(range(9)), replace=Path.replace):  # noqa: B008
        if next(moves) == stop:
            raise KeyboardInterrupt
        return replace(self, target)

    write({"map.hdr": "1", "map.img": "1"})
    monkeypatch.setattr(Path, "replace", cut_short)
    with pytest.raises(KeyboardInterrupt):
        write({"map.hdr": "2", "map.img": "2"})
    write({"map.hdr": "3", "map.img": "3"})
    assert [file.read_text() for file in Path().glob("map.*")] == ["3", "3"]


def test_overwrite_replaces_what_the_run_wrote_and_keeps_the_rest():
    finish({"a.csv": "old", "edited.csv": "old", "stale.csv": "old", "model/w": "old", "logs/x/y": "old"})
    mine = {"notes.txt": "mine", "scans/a.hdr": "mine", "model/notes.txt": "mine", ".hidden": "mine"}
    put("run", mine | {"edited.csv": "edited", "taken.csv": "mine"})
    put(".", {"elsewhere/b.hdr": "mine"})
    Path("run/link").symlink_to("../elsewhere")
    Path("run/empty").mkdir()
    new = dict.fromkeys(["a.csv", "edited.csv", "taken.csv", "model/w"], "new")
    for _ in range(2):
        finish(new)
        assert held("run") == new | mine | {"edited.kept.csv": "edited", "taken.kept.csv": "mine"}
    assert Path("run/link/b.hdr").exists() and Path("run/empty").is_dir() and not Path("run/logs").exists()
    assert sorted(map(str, Path().iterdir())) == ["elsewhere", "run"]


def test_a_run_without_a_list_of_files_keeps_the_users():
    first = {"format_version": 1, "command": "train", "versions": {"hsinet": "0.1.0"}}
    written = ["coefficients.csv", "predictions.csv", "model/model.json", "logs/a/version_0/metrics.csv"]
    mine = {"trials.csv": "mine", "scans/a.hdr": "mine", "logs/field.txt": "mine"}
    put("run", dict.fromkeys(written, "old") | mine | {"provenance.json": json.dumps(first)})
    os.utime("run/predictions.csv", (2**32, 2**32))  # edited since
    finish({"predictions.csv": "new"})
    assert held("run") == mine | {"predictions.csv": "new", "predictions.kept.csv": "old"}


def test_a_run_that_the_first_release_stored_is_replaced_whole():
    shutil.copytree(Path(__file__).parents[1] / "stored/0.1/run", "run")
    Path("run/provenance.json").touch()  # a checkout gives the files any age
    put("run", {"notes.txt": "mine"})
    finish({"metrics.json": "new"})
    assert held("run") == {"metrics.json": "new", "notes.txt": "mine"}


def test_a_read_only_folder_in_a_run_stays_where_it_is(monkeypatch):
    finish({})
    put("run", {"scans/a.hdr": "mine"})
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "scans")  # chmod does not bind root
    with pytest.raises(InputError, match="scans is read-only"):
        finish({})
    assert held("run") == {"scans/a.hdr": "mine"}


def test_a_list_of_files_cannot_lead_out_of_the_run():
    finish({"a.csv": "same"})
    put(".", {"outside/a.csv": "same"})
    Path("run/link").symlink_to("../outside")
    provenance = json.loads(Path("run/provenance.json").read_text())
    names = ["../outside/a.csv", "link/a.csv", str(Path("outside/a.csv").absolute())]
    provenance["files"] |= dict.fromkeys(names, provenance["files"]["a.csv"])
    put("run", {"provenance.json": json.dumps(provenance)})
    finish({})
    assert held("outside") == {"a.csv": "same"}


@pytest.mark.parametrize(
    ("provenance", "message"),
    [
        ("not JSON", "not an hsinet run"),
        ("[]", "not an hsinet run"),
        ('{"format_version": 1, "command": "train", "versions": {"other": "1"}}', "not an hsinet run"),
        ('{"format_version": 99, "command": "train", "versions": {"hsinet": "9"}}', "newer hsinet"),
    ],
)
def test_another_programs_folder_is_refused(provenance, message):
    put("run", {"provenance.json": provenance, "metrics.json": "theirs"})
    with pytest.raises(InputError, match=message):
        finish({"metrics.json": "new"})
    assert held("run") == {"metrics.json": "theirs"}


def test_other_centroids_do_not_erase_a_persons_labels():
    nm = np.linspace(450, 900, 46)
    spectra = np.stack([np.where(nm > 700, 0.6, 0.05), np.full(46, 0.2)])
    write_envi("pot.hdr", np.repeat(spectra, 200, axis=0).reshape(20, 20, 46).astype(np.float32), nm)
    for name, scale in (("first.json", 1), ("second.json", 1.1)):
        write_centroids(Centroids(nm, spectra * scale, np.array([True, False])), Path(name))
    hsinet.extract("pot.hdr", out="t.csv", centroids="first.json")
    write_centroids(
        Centroids(nm, spectra, np.array([True, False]), {1: True}), Path("t.csv.scans/centroids.json")
    )
    for name in ("first.json", "second.json", "second.json"):
        hsinet.extract("pot.hdr", out="t.csv", centroids=name)
    assert [read_centroids(file).marks for file in Path("t.csv.scans").glob("*.kept*")] == [{1: True}]


def test_an_edited_table_that_is_put_back_after_overwrite_is_still_the_users():
    write_envi("a.hdr", np.full((4, 4, 3), 0.5, np.float32), np.array([500, 600, 700]))
    Path("t.csv").write_text("mine")
    hsinet.extract("a.hdr", out="t.csv", overwrite=True)
    Path("t.csv").write_text("mine")
    with pytest.raises(InputError, match="not as extract left it"):
        hsinet.extract("a.hdr", out="t.csv")


def test_extract_follows_the_same_rule_for_empty_files_and_the_files_of_a_run():
    write_envi("a.hdr", np.full((4, 4, 3), 0.5, np.float32), np.array([500, 600, 700]))
    Path("t.csv").touch()
    hsinet.extract("a.hdr", out="t.csv")
    assert Path("t.csv").read_text("utf-8-sig").startswith("id,")
    finish({"ranking.csv": "the run's"})
    with pytest.raises(InputError, match="is part of a run"):
        hsinet.extract("a.hdr", out="run/ranking.csv", overwrite=True)
