import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hsinet
from hsinet.commands.extract import open_extraction
from hsinet.extraction.batch import Extraction
from hsinet.extraction.scan_rows import ScanReader
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.corrections import Corrections, Stroke, corrections_file, write_corrections

NM = [500, 600, 700, 800]
BANDS = list(map(str, NM))


@pytest.fixture(autouse=True)
def _in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reads(monkeypatch):
    """The stems of the files whose pixels were read."""
    stems, rows = [], ScanReader.rows
    monkeypatch.setattr(
        ScanReader,
        "rows",
        lambda self, source, *rest: stems.append(source.file.stem) or rows(self, source, *rest),
    )
    return stems


def cubes(levels, nm=NM):
    for name, level in levels.items():
        write_envi(f"{name}.hdr", (np.zeros((6, 8, len(nm))) + level).astype(np.uint16), nm)


def levels(table):
    return dict(zip(table["id"], table["600"].round(6), strict=True))


@pytest.mark.parametrize(
    ("scan", "white", "dark"),
    [
        ("{}_Data", "{}_WhiteCalibration", "{}_DarkCalibration"),
        ("{}-Data", "{}-WhiteCalibration", "{}-DarkCalibration"),
        ("{0}/capture/{0}", "{0}/capture/WHITEREF_{0}", "{0}/capture/DARKREF_{0}"),
        ("{0}/{0}", "{}/whiteReference", "{}/darkReference"),
    ],
)
def test_references_are_found_by_name_and_are_not_samples(scan, white, dark):
    for name, bright in (("a", 1100), ("b", 2100)):
        cubes(
            {f"in/{each.format(name)}": level for each, level in ((scan, 600), (white, bright), (dark, 100))}
        )
    for named in ("in", [file for file in sorted(Path("in").rglob("*")) if file.is_file()]):
        table = hsinet.extract(named).table
        assert table["600"].tolist() == pytest.approx([0.5, 0.25])
        assert set(table["quantity"]) == {"reflectance"}


def test_a_days_references_serve_its_folder_but_another_scans_do_not():
    cubes(
        {
            "day/p1_Data": 600,
            "day/p2_Data": 350,
            "day/am_WhiteCalibration": 1100,
            "day/am_DarkCalibration": 100,
        }
    )
    assert levels(hsinet.extract("day").table) == {"p1_Data": 0.5, "p2_Data": 0.25}
    cubes({"own/a": 600, "own/b": 600, "own/WHITEREF_a": 1200, "own/white oak": 600})
    result = hsinet.extract("own")
    assert levels(result.table) == {"a": 0.5}
    assert result.failures.keys() == {"b", "white oak"}
    assert "relative values" in result.failures["b"]


def test_given_references_win_and_a_lone_reference_is_read_as_it_is():
    cubes({"a": 600, "WHITEREF_a": 1200, "tile": 1100, "cap": 100})
    assert levels(hsinet.extract(".", white="tile.img", dark="cap.hdr").table) == {"a": 0.5}
    assert levels(hsinet.extract("WHITEREF_a.hdr").table) == {"WHITEREF_a": 1200}


def test_one_bad_file_does_not_cost_the_others_and_a_rerun_does_what_is_left(cli, reads):
    cubes({"lr=0.1, é/a": 1, "lr=0.1, é/b": 2, "lr=0.1, é/c10": 3, "lr=0.1, é/c9": 4})
    Path("lr=0.1, é/b.img").write_bytes(b"cut short")
    ended = cli("extract", "lr=0.1, é", "roi=whole", "--out", "t.csv")
    assert ended.status == 2
    assert "b.img holds 9 bytes" in ended.err
    sheet = Path("t.csv.scans/masks.html").read_text(encoding="utf-8")
    assert (
        "Before you use the table, see why 1 file is not in it." in sheet and "b.img holds 9 bytes" in sheet
    )
    assert list(levels(pd.read_csv("t.csv")).items()) == [("a", 1), ("c9", 4), ("c10", 3)]
    cubes({"lr=0.1, é/b": 2, "lr=0.1, é/c9": 5, "lr=0.1, é/d": 6})
    reads.clear()
    assert cli("extract", "lr=0.1, é", "--out", "t.csv").status == 0
    assert sorted(reads) == ["b", "c9", "d"]
    assert levels(pd.read_csv("t.csv")) == {"a": 1, "b": 2, "c9": 5, "c10": 3, "d": 6}


def test_an_interrupted_batch_resumes(reads, monkeypatch):
    cubes({"a": 1, "b": 2})
    with monkeypatch.context() as broken, pytest.raises(KeyboardInterrupt):
        broken.setattr(Extraction, "_write_table", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        hsinet.extract(".", out="t.csv")
    assert not Path("t.csv").exists()
    assert levels(hsinet.extract(".", out="t.csv").table) == {"a": 1, "b": 2}
    assert sorted(reads) == ["a", "b"]


def test_a_table_is_never_replaced_unasked():
    cubes({"a": 1, "b": 2})
    Path("mine.csv").write_text("my work")
    hsinet.extract(["a.hdr", "b.hdr"], out="t.csv")
    for scans, options, message in [
        ("a.hdr", {"out": "mine.csv"}, "not as extract left it"),
        ("a.hdr", {"out": "t.csv"}, "that this command was not given"),
        (".", {"out": "t.csv", "overrides": ["scale=10"]}, "other settings"),
        (".", {"out": "a.img"}, "should end in"),
    ]:
        with pytest.raises(hsinet.InputError, match=message):
            hsinet.extract(scans, **options)
    assert Path("mine.csv").read_text() == "my work"
    assert levels(hsinet.extract("a.hdr", out="t.csv", overrides=["scale=10"], overwrite=True).table) == {
        "a": 0.1
    }
    opened = open_extraction("t.csv")
    pd.read_csv("t.csv").assign(mine=1).to_csv("t.csv")
    with pytest.raises(hsinet.InputError, match="changes would be lost"):
        opened.update("a")


@pytest.mark.parametrize("out", ["t.csv.gz", "t.parquet", "t.xlsx"])
def test_ids_come_from_names_and_join_a_lab_sheet(out):
    cubes({"B1/F07_012_top": 1, "B2/F08_013_top": 2, "B2/odd": 3})
    result = hsinet.extract(["B1", "B2"], id_pattern="{block}/{family name}_{id}_*", out=out)
    assert result.table[["id", "block", "family name"]].to_numpy().tolist() == [
        ["012", "B1", "F07"],
        ["013", "B2", "F08"],
    ]
    assert "does not fit" in result.failures["odd"]
    table = hsinet.read_table(out, join=pd.DataFrame({"id": ["013", "012"], "lignin": [28, 27]}))
    assert (table.bands.wavelengths.tolist(), table.numbers("lignin").tolist()) == (NM, [27, 28])
    assert hsinet.extract("B1", id_pattern=r"F(?P<id>\d+)").table["id"].tolist() == ["07"]


def test_scans_of_one_name_in_two_folders_keep_apart():
    cubes({"may/pot": 1, "june/pot": 2})
    assert levels(hsinet.extract(["may", "june"]).table) == {"may/pot": 1, "june/pot": 2}


def test_a_label_image_gives_a_row_per_label():
    labels = np.zeros((6, 8), np.uint8)
    labels[:2], labels[4:, 5:] = 7, 200
    cubes({"in/a": labels[..., None] + np.arange(4) - 1 + (labels[..., None] == 0), "in/b": 5})
    Image.fromarray(labels).convert("RGB").save("in/a_mask.png")
    Image.fromarray(255 * (labels == 7).astype(np.uint8)).save("in/b_mask.png")
    table = hsinet.extract("in/*", overrides=["roi=mask"]).table
    assert (levels(table), table["pixels"].tolist()) == ({"a_7": 7, "a_200": 200, "b": 5}, [16, 6, 16])
    np.save("turned.npy", labels.T)
    with pytest.raises(hsinet.InputError, match=r"\(8, 6\).*\(6, 8\)"):
        hsinet.extract("in/a.hdr", mask="turned.npy")


def test_shifted_wavelengths_are_interpolated_and_another_camera_is_named():
    nm = np.arange(500, 800, 10)
    cubes({"a": nm, "b": nm}, nm)
    cubes({"shifted": nm + 3}, nm + 3)
    cubes({"swir": 1}, nm + 1000)
    result = hsinet.extract(".")
    assert result.failures.keys() == {"swir"}
    np.testing.assert_allclose(result.table.loc[:, "510":], [nm[1:]] * 3)


def test_spectrometer_files_share_a_table_on_one_scale(shared):
    from hsinet.formats.spectrometers import read_spectra

    folder = shared / "data/spectrometers"
    result = hsinet.extract([folder / "asd", folder / "svc", folder / "sed"])
    assert result.failures.keys() == {"v7sample00000"}  # counts, with no white reference
    for row in result.table.set_index("file")[["555", "2200"]].itertuples():
        spectrum = read_spectra(folder / row.Index)[0]
        assert row[1:] == pytest.approx(np.interp([555, 2200], spectrum.wavelengths, spectrum.values))
    assert len(result.table) >= 12


def test_corrections_change_the_table_and_survive_a_move_and_a_new_extract():
    stained = np.full((6, 8, 1), 10)
    stained[2, 3] = 490
    cubes({"old/in/a": stained, "old/in/b": 2})
    assert levels(hsinet.extract("old/in", out="old/t.csv").table) == {"a": 20, "b": 2}
    shutil.move("old", "new")
    table = Path("new/t.csv")
    write_corrections(corrections_file(table, "a"), Corrections((6, 8), strokes=(Stroke(((3, 2),), 0.5),)))
    assert levels(open_extraction(table).update("a").rows) == {"a": 10}
    assert levels(pd.read_csv(table)) == {"a": 10, "b": 2}
    write_corrections(corrections_file(table, "b"), Corrections((6, 8), "rejected"))
    again = hsinet.extract("new/in", out=table, overrides=["scale=10"], overwrite=True).table.set_index("id")
    assert again.loc["a", "600"] == pytest.approx(1)
    assert again.loc["b", BANDS].isna().all()
    cubes({"other/a": 3, "other/c": 4})
    assert "made for another scan" in hsinet.extract("other", out=table, overwrite=True).failures["a"]


def test_a_newer_record_is_refused():
    cubes({"a": 1})
    hsinet.extract("a.hdr", out="t.csv")
    Path("t.csv.scans/record.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(hsinet.InputError, match="newer hsinet"):
        open_extraction("t.csv")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.hdr"], "no file"),
        (["a.hdr", "--white", "missing.hdr"], "--white missing.hdr"),
        (["a.hdr", "roi=mask"], "--mask"),
        (["a.hdr", "roi=whole", "--mask", "a.hdr"], "--mask is for roi=mask"),
        (["a.hdr", "wavelengths=[900,950]"], "no good band"),
        (["a.hdr", "wavelengths=600"], "rising wavelengths"),
        (["a.hdr", "scale=0"], "scale must be"),
        (["a.hdr", "roi=seedlings"], "needs bands near 556"),
        (["a.hdr", "roi=seedlings", "roi.sections=3"], "roi.sections=3"),
        (["a.hdr", "--id-pattern", "{pixels}"], "a column that extract writes"),
        (["a.hdr", "--id-pattern", "(?P<id>"], "regular expression"),
    ],
)
def test_a_mistake_ends_with_its_cure_and_no_table(cli, words, message):
    cubes({"a": 1})
    ended = cli("extract", *words, "--out", "t.csv")
    assert (ended.status, Path("t.csv").exists()) == (2, False)
    assert message in ended.err


def test_names_stay_text_on_the_contact_sheet():
    cubes({"a&lt;b": 1})
    assert "<b>a&amp;lt;b</b>" in hsinet.extract(".", out="t.csv").contact_sheet.read_text(encoding="utf-8")


def test_dask_gives_the_same_table_and_nothing_imports_torch():
    cubes({"a": 1, "b": 2})
    script = (
        "import hsinet, sys; hsinet.extract('.', out='t.csv', overrides=['launcher=dask', "
        "'launcher.workers=1']);hsinet.extract('.'); assert not {'torch', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert levels(pd.read_csv("t.csv")) == {"a": 1, "b": 2}


def test_rows_outlive_their_scans_and_a_failed_scan_stays_out_during_review():
    cubes({"a": 1, "b": 2, "c": 3})
    hsinet.extract(".", out="t.csv")
    Path("c.img").write_bytes(b"")
    hsinet.extract(".", out="t.csv")
    opened = open_extraction("t.csv")
    opened.update("a")
    assert list(opened.scans) == pd.read_csv("t.csv")["id"].tolist() == ["a", "b"]
    Path("b.hdr").unlink(), Path("b.img").unlink()
    with pytest.raises(hsinet.InputError, match="have moved"):
        open_extraction("t.csv")
    with pytest.raises(hsinet.InputError, match=r"that this command was not given \('b'\)"):
        hsinet.extract(".", out="t.csv")


def test_a_calibrated_cube_beside_raw_references_is_not_calibrated_again():
    cubes({"a_Data": 600, "day_WhiteCalibration": 1200})
    write_envi("b_ref.hdr", np.full((6, 8, 4), 2500, np.uint16), NM, {"reflectance scale factor": 10_000})
    assert levels(hsinet.extract(".").table) == {"a_Data": 0.5, "b_ref": 0.25}
    with pytest.raises(hsinet.InputError, match="calibrated already"):
        hsinet.extract("b_ref.hdr", white="day_WhiteCalibration.hdr")


def test_whole_scans_and_their_table_need_no_other_readers_or_regions(tmp_path):
    write_envi(tmp_path / "a.hdr", np.ones((4, 4, 3), np.uint16), [500, 600, 700])
    extract = "hsinet.extract('a.hdr', out='t.csv', overrides=['roi=whole'])"
    read = "import hsinet.extraction.method; from hsinet.formats.tables import *"
    read += "; write_table(read_table('t.csv').facts, 'u.csv')"
    unused = {
        "scipy",
        "skimage",
        "torch",
        "tifffile",
        "rasterio",
        "spectral",
        "python_calamine",
        "xlsxwriter",
        "hsinet.imaging.discs",
    }
    for job, others in ((extract, {"hsinet.imaging.seedlings"}), (read, {"PIL"})):
        program = f"import sys, hsinet; {job}; print(*sys.modules)"
        modules = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split()
        assert not (unused | others).intersection(modules)
