"""Scans are read for a model as its training table was; the default region; pixels as rows; maps of a batch."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hsinet
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.cubes.files import open_cube
from hsinet.formats.stored.corrections import Corrections, Stroke, corrections_file, write_corrections
from hsinet.report import maps

NM = np.arange(1000, 1120, 10)
PLS = ["model=pls", "model.components=2", "split.folds=3"]
SETTINGS = ["roi=foreground", "scale=100"]


def seed_scan(random, oil, side):
    cube = np.full((16, 16, len(NM)), 0.1)
    cube[2 : 2 + side, 3 : 3 + side] = 0.5 + 0.02 * oil * np.sin(NM / 20) + random.normal(0, 0.002, len(NM))
    return (100 * (cube + random.normal(0, 0.005, cube.shape))).astype("f4")


@pytest.fixture
def lab(monkeypatch, tmp_path):
    """Of ``scans/``: seeds of several sizes on a dark belt, stored in percent."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    lab = pd.DataFrame({"id": [f"s{i:02}" for i in range(12)], "oil": random.uniform(1, 5, 12)})
    for i, (name, oil) in enumerate(lab.itertuples(index=False)):
        write_envi(f"scans/{name}.hdr", seed_scan(random, oil, 5 + i % 7), NM)
    lab.to_csv("lab.csv", index=False)
    return lab


def trained(table, **flags):
    return hsinet.train(table, "oil", join="lab.csv", overrides=PLS, **flags)


def test_a_saved_model_reads_cubes_with_the_settings_and_corrections_of_its_table(lab):
    hsinet.extract("scans", out="t.csv", overrides=SETTINGS)
    painted = Corrections(
        (16, 16), strokes=(Stroke(((4, 4),), 2),), plants={10: (0, 1, 0, 1), 9: (0, 1, 0, 1)}
    )
    for name, made in {"s01": painted, "s02": Corrections(verdict="rejected")}.items():
        write_corrections(corrections_file(Path("t.csv"), name), made, "foreground")
    hsinet.extract("scans", out="t.csv", overrides=SETTINGS)
    trained("t.csv", out="run")
    expected = hsinet.predict("run", "t.csv").predictions
    for folder in ("t.csv.scans", "t.csv.corrections"):
        shutil.rmtree(folder)
    pd.testing.assert_frame_equal(hsinet.predict("run", "scans").predictions, expected)
    assert expected["oil"].isna().tolist() == [i == 2 for i in range(12)]
    hsinet.predict("run", "scans", out="maps/{scan}.hdr")
    assert len(list(Path("maps").glob("*.hdr"))) == 11
    assert np.isnan(open_cube("maps/s01.hdr").values()[4, 4]).all()

    # Another scan of the same name is not the rejected one, and what is typed prevails.
    write_envi("new/s02.hdr", seed_scan(np.random.default_rng(1), 3, 8), NM)
    assert hsinet.predict("run", "new").predictions["oil"][0] == pytest.approx(3, abs=0.3)
    assert hsinet.predict("run", "new", overrides=["roi=whole"]).predictions["outside"][0]


@pytest.mark.parametrize("form", ["frame", "edited", "copied"])
def test_the_method_is_told_of_a_frame_and_of_an_edited_or_copied_table(lab, form):
    hsinet.extract("scans", out="a_whole.csv", overrides=["roi=whole", "scale=100"])
    table = hsinet.extract("scans", out="t.csv", overrides=SETTINGS).table
    if form != "frame":
        edited = table.round(4).assign(site="North").drop(columns=["review", "file"])[::-1]
        edited.to_csv(table := "t.csv" if form == "edited" else "copy.csv", index=False)
    predicted = hsinet.predict(trained(table), "scans").predictions
    np.testing.assert_allclose(predicted["oil"], lab["oil"], atol=0.3)


def test_the_columns_tell_the_region_where_no_record_is_left(lab):
    for roi in ("auto", "foreground", "whole"):
        hsinet.extract("scans", overrides=[f"roi={roi}"]).table.to_csv("t.csv", index=False)
        assert trained("t.csv").model.scan_method.roi == roi


def test_validate_and_transfer_take_scans(lab):
    run = trained(hsinet.extract("scans", overrides=SETTINGS).table)
    random = np.random.default_rng(2)
    for name, oil in lab.itertuples(index=False):
        write_envi(f"new/{name}.hdr", seed_scan(random, oil + 2, 6), NM)
    lab.assign(oil=lab["oil"] + 2).to_csv("later.csv", index=False)
    held = hsinet.validate(run, "new", join="later.csv").checks[0].held
    np.testing.assert_allclose(held.predicted, held.observed, atol=0.4)
    moved = hsinet.transfer(run, "new", join="lab.csv", method="bias")
    np.testing.assert_allclose(hsinet.predict(moved, "new").predictions["oil"], lab["oil"], atol=0.4)


def test_a_run_of_select_remembers_the_region_and_the_pattern_of_names(lab):
    random, names = np.random.default_rng(3), [f"F{i // 3}_t{i}" for i in range(24)]
    oil = random.uniform(1, 5, 8).repeat(3) + random.normal(0, 0.3, 24)
    for i, name in enumerate(names):
        write_envi(f"trial/{name}.hdr", seed_scan(random, oil[i], 5 + i % 7), NM)
    hsinet.extract("trial", out="t.csv", overrides=SETTINGS, id_pattern="{family}_{id}")
    sheet = pd.DataFrame({"id": [f"t{i}" for i in range(24)], "oil": oil})
    quick = ["split.folds=2", "library=[pls2]", "comparators=[]", "gate.most=0"]
    hsinet.select("t.csv", "oil", group="family", join=sheet, overrides=quick).model.saved().write(
        Path("model")
    )
    expected = hsinet.predict("model", "t.csv").predictions
    pd.testing.assert_frame_equal(hsinet.predict("model", "trial").predictions, expected)


def test_a_model_keeps_the_centroids_of_its_seedlings(pots):
    from hsinet.config.scans import ScanFlags, model_extraction
    from hsinet.extraction.method import find_scan_method
    from hsinet.formats.stored.saved_model import ScanMethod
    from hsinet.formats.tables import read_table
    from hsinet.inference.predictor import Predictor

    stored = json.dumps(find_scan_method([pots], table := read_table(pots)).to_json())
    model = Predictor([], [], ScanMethod.from_json(json.loads(stored)))
    extraction = model_extraction(model, sorted(pots.parent.glob("*.hdr")), ScanFlags())
    assert extraction.reader.roi.centroids.plant.tolist() == [True, True, False]
    np.testing.assert_allclose(read_table(extraction.refresh().table).spectra, table.spectra)


def test_a_table_of_whole_scans_goes_on_so_and_its_corrections_serve_the_default(lab):
    hsinet.extract("scans", out="t.csv", overrides=["roi=whole"])
    write_corrections(corrections_file(Path("t.csv"), "s00"), Corrections(verdict="rejected"), "whole")
    assert set(hsinet.extract("scans", out="t.csv").table["pixels"]) == {256}
    table = hsinet.extract("scans", out="t.csv", overwrite=True).table
    assert table["pixels"].tolist() == [(5 + i % 7) ** 2 for i in range(12)]
    assert table["review"][0] == "rejected"


def test_maps_share_a_scale_mark_what_is_outside_and_finish_after_a_kill(lab, monkeypatch):
    run = trained(hsinet.extract("scans", overrides=SETTINGS).table)
    random = np.random.default_rng(4)
    for name, oil in {"low": 1, "high": 5}.items():
        write_envi(f"two/{name}.hdr", seed_scan(random, oil, 12), NM)
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(maps, "_shared_scales", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        hsinet.predict(run, "two", out="two/maps/{scan}.hdr")
    hsinet.predict(run, "two", out="two/maps/{scan}.hdr")
    low, high = (np.array(Image.open(f"two/maps/{name}_oil.png")) for name in ("low", "high"))
    np.testing.assert_array_equal(low[40:, -200:], high[40:, -200:])
    assert np.median(low[200:700, 200:700]) < 60 < 190 < np.median(high[200:700, 200:700])

    hsinet.predict(run, "two/low.hdr", out="whole.hdr", overrides=["roi=whole"])
    outside = np.array(open_cube("whole.hdr").values()[..., -1])
    assert outside[2:14, 3:15].mean() < 0.05
    assert outside[:2].all()


def test_pixels_are_drawn_by_the_seed_and_a_classifier_of_them_maps_new_scans(lab):
    random, labels = np.random.default_rng(5), np.zeros((16, 16), np.uint8)
    labels[3:9, 4:10], labels[14:] = 1, 2
    for name in lab["id"]:
        write_envi(f"scans/{name}.hdr", seed_scan(random, 3, 8), NM)
    cube = np.array(open_cube("scans/s00.hdr").values())
    cube[3:7] = np.nan
    write_envi("scans/s00.hdr", cube, NM)
    Image.fromarray(labels).save("labels.png")
    table, again, other = (
        hsinet.extract(
            "scans", mask="labels.png", out=f"{seed}.csv", overrides=["pixels=20", f"seed={seed}"]
        ).table
        for seed in (0, 0, 1)
    )
    assert table.equals(again)
    assert not table.equals(other)
    assert table.groupby("id").size().tolist() == [12] + [20] * 23
    first = table[table["pixel_scan"] == "s00"]
    np.testing.assert_array_equal(first.iloc[:, -12:], cube[first["pixel_line"], first["pixel_sample"]])
    np.testing.assert_array_equal(table["label"], labels[table["pixel_line"], table["pixel_sample"]])

    run = hsinet.train("0.csv", "label", overrides=["model=lda", "task=classification"])
    assert run.predictions.groupby(table["pixel_scan"])["fold"].nunique().max() == 1
    hsinet.predict(run, "scans/s01.hdr", out="map.hdr")
    seed = open_cube("map.hdr").values()[..., 0] > 0.5
    assert seed.sum() == seed[2:10, 3:11].sum() == 64


def test_a_loop_of_links_and_a_full_disk_name_the_file(lab, monkeypatch):
    run, table = trained(table := hsinet.extract("scans").table), table
    Path("loop").symlink_to("loop")
    for command in (
        lambda: hsinet.extract("scans", out="loop/t.csv"),
        lambda: hsinet.predict(run, table, out="loop/t.csv"),
        lambda: hsinet.predict(run, "scans/s00.hdr", out="loop/t.hdr"),
        lambda: hsinet.transfer(run, table, out="loop"),
        lambda: trained(table, out="loop/run"),
    ):
        with pytest.raises(hsinet.InputError, match=r"--out loop.*loop of links"):
            command()

    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    for step in ("xlsxwriter.packager.Packager._create_package", "pathlib.Path.write_bytes"):
        with monkeypatch.context() as patch:
            patch.setattr(step, full)
            with pytest.raises(OSError, match=r"No space.*'p\.xlsx'"):
                hsinet.predict(run, table, out="p.xlsx")
