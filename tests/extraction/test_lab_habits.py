"""Files and commands of a scanning lab that used to give a wrong answer or a wrong account."""

import numpy as np
import pandas as pd
import pytest
import rasterio

import hsinet
from hsinet.errors import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.pictures import read_photograph
from hsinet.formats.tables import read_table
from hsinet.formats.tables.read import TableInput
from hsinet.report.masks import Tile
from hsinet.simulation.trial import simulate_trial
from hsinet.tuning.journal import fits_as_of

NM = [500, 600, 700]


def spectrum(scans):
    return read_table(hsinet.extract(scans).table).spectra[0]


@pytest.mark.parametrize(
    "lines",
    [
        (";Exposure (ms) = 20", ";Exposure (ms) = 10"),
        ("integration_time = 20", "integration_time = 10"),
        ("exposure time = 20 ms", "exposure time = 10000 us"),
        ("exposure (s) = 0.02", "exposure (ms) = 10"),
    ],
)
def test_exposure_is_corrected_however_it_is_spelt(tmp_path, lines):
    for name, line in zip(("a", "WHITEREF_a"), lines, strict=True):
        write_envi(file := tmp_path / f"{name}.hdr", np.full((4, 4, 3), 1000, np.uint16), NM)
        file.write_text(f"{file.read_text()}\n{line}\n")
    assert spectrum(tmp_path) == pytest.approx([0.5] * 3)


@pytest.mark.parametrize("fill", [0, -1, 9999, 65535])
def test_padding_in_a_corner_is_not_the_sample(tmp_path, fill):
    cube = np.random.default_rng(0).normal(0.4, 0.002, (20, 20, 3)).astype(np.float32)
    cube[np.add(*np.mgrid[:20, :20]) < 9] = fill
    write_envi(tmp_path / "plot.hdr", cube, NM)
    assert spectrum(tmp_path) == pytest.approx([0.4] * 3, abs=1e-3)


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_png_keeps_its_sixteen_bits(tmp_path, channels):
    stored = np.random.default_rng(0).integers(1000, size=(3, 5, channels), dtype=np.uint16)
    expected = stored[..., [0] if channels == 2 else [2, 1, 0]].astype(int)
    if channels != 3:
        stored[..., -1], stored[0, 0, -1], expected[0, 0] = 65535, 0, -9999
    with rasterio.open(tmp_path / "a.png", "w", "PNG", 5, 3, channels, dtype="uint16") as png:
        png.write(stored.transpose(2, 0, 1))
    values, white = read_photograph(tmp_path / "a.png")
    assert (values.tolist(), white) == (expected.tolist(), 65535)


def test_wn_names_wavenumbers_but_makes_no_spectrum_of_traits():
    table = read_table(pd.DataFrame([[1, 2, 3]], columns=["wn1000", "wn1250", "wn1600"]))
    assert table.bands.wavelengths.tolist() == [6250, 8000, 10000] and table.spectra.tolist() == [[3, 2, 1]]
    assert not len(read_table(pd.DataFrame([[1, 2, 3]], columns=["WN_1", "WN_2", "WN_3"])).bands)


def test_a_waiting_disc_is_not_said_to_lack_heartwood():
    tile = Tile("oak", b"", 0, [{"heartwood_pixels": 0}], waits=True)
    assert [remark.partition(":")[0] for remark in tile.remarks] == ["waits for review"]
    rows = [
        ["oak", "unreviewed", None, None],
        ["rotten", "rejected", None, None],
        ["pine", "unreviewed", False, 0.4],
    ]
    frame = pd.DataFrame(rows, columns=["id", "review", "has_heartwood", "500"])
    notes = TableInput(frame.assign(**dict.fromkeys(["600", "700"], frame["500"]))).read().notes
    assert notes[-1].startswith("1 of 3 discs ('oak') have no spectra until you check their masks.")


def test_no_flag_replaces_a_file_of_a_run(tmp_path):
    table, run = simulate_trial(families=6, trees=4, bands=20, tissues=()).table, tmp_path / "run"
    model = hsinet.train(table, "lignin", group="family", overrides=["model=pls"], out=run)
    write_envi(tmp_path / "a.hdr", np.ones((4, 4, 3), np.float32), NM)
    before = (own := run / "predictions.csv").read_bytes()
    with pytest.raises(InputError, match="part of a run of train"):
        hsinet.predict(model, table, out=own, overwrite=True)
    with pytest.raises(InputError, match="part of a run of train"):
        hsinet.extract(tmp_path / "a.hdr", out=own, overwrite=True)
    with pytest.raises(InputError, match="treats a file as a folder"):
        hsinet.predict(model, table, out=own / "new.csv")
    assert own.read_bytes() == before
    for _ in range(2):
        assert hsinet.predict(model, table, out=run / "new.csv").files == [run / "new.csv"]


def test_fits_that_sample_a_tall_table_do_not_mix_with_those_that_did_not():
    pls, mlp = {"_target_": "hsinet.models.pls.PLS"}, {"_target_": "hsinet.models.mlp.MLP"}
    assert fits_as_of([pls], 200_000) == fits_as_of([mlp], 200_001) == "0.1.0"
    assert fits_as_of([mlp, pls], 200_001) != "0.1.0"


def test_maps_tell_each_note_once_and_validate_names_a_cure_that_it_takes(tmp_path, caplog):
    for name in range(6):
        write_envi(tmp_path / f"{name}.hdr", np.full((4, 4, 3), [0.1, 0.2, 0.3 + name / 99], np.float32), NM)
    table = hsinet.extract(tmp_path).table.assign(lignin=np.arange(20.0, 26))
    run = hsinet.train(table, "lignin", overrides=["model=pls", "split.folds=3"])
    caplog.clear()
    with caplog.at_level("INFO", "hsinet"):
        hsinet.predict(run, tmp_path, out=tmp_path / "maps/{scan}.hdr")
    assert caplog.text.count("No sample stands out") == 1
    (tmp_path / "0.img").write_bytes(b"")
    with pytest.raises(InputError, match="extract them first"):
        hsinet.validate(run, tmp_path / "0.hdr")


def test_a_remembered_range_does_not_cut_what_the_model_needs_of_another_grid(tmp_path):
    def scan(name, nm, level):
        write_envi(tmp_path / f"{name}.hdr", np.full((4, 4, len(nm)), level + nm / 5000, np.float32), nm)

    nm = np.arange(500.0, 700, 10)
    for level in range(6):
        scan(f"old/{level}", nm, level / 20)
    scan("new", nm + 7, 0.125)
    table = hsinet.extract(tmp_path / "old", overrides=["wavelengths=[550,650]"]).table
    run = hsinet.train(table.assign(y=np.arange(20.0, 26)), "y", overrides=["model=pls", "split.folds=3"])
    assert hsinet.predict(run, tmp_path / "new.hdr").predictions["y"][0] == pytest.approx(22.5, abs=0.01)
    assert "11 bands from 550 to 650" in hsinet.predict(run, tmp_path / "old").notes[0]
