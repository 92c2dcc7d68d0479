"""Gains, exposures and pixels that are no data."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hsinet
from hsinet.errors import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.tables import read_table
from hsinet.imaging.reflectance import open_scan
from hsinet.imaging.scan import ScanSums

NM = [500, 600, 700]
GAINS = {"data gain values": [1e-4, 2e-4, 4e-4], "data offset values": [0.1] * 3}


@pytest.fixture
def cube(tmp_path):
    def write(name, value, fields=None, dtype=np.uint16):
        write_envi(file := tmp_path / f"{name}.hdr", np.full((4, 4, 3), value, dtype), NM, fields)
        return file

    return write


def mean(scan):
    return ScanSums(scan, np.ones(scan.shape, np.uint8), 2).spectra[1]


def extracted(scans):
    return read_table(hsinet.extract(scans, overrides=["roi=whole"]).table)


@pytest.mark.parametrize(
    ("fields", "expected", "quantity"),
    [
        (GAINS, [0.2, 0.3, 0.5], "relative"),
        ({"data gain values": [2, 3, 4], "reflectance scale factor": 1e4}, [0.2, 0.3, 0.4], "reflectance"),
        ({"data gain values": [1e-4] * 3, "reflectance scale factor": 1e4}, [0.1] * 3, "reflectance"),
        (GAINS | {"data reflectance gain values": [3e-4] * 3}, [0.3] * 3, "reflectance"),
        ({"data offset values": [-1, 0, 1]}, [999, 1000, 1001], "relative"),
    ],
)
def test_gains_and_offsets_hold_and_survive_convert(cube, tmp_path, fields, expected, quantity):
    hsinet.convert(file := cube("a", 1000, fields), out=tmp_path / "copy.hdr")
    for scan in map(open_scan, (file, tmp_path / "copy.hdr")):
        assert scan.quantity == quantity
        np.testing.assert_allclose([mean(scan), scan.pixels(np.array([5]))[0]], [expected] * 2, 1e-6)


def test_each_reference_has_its_own_gains(cube):
    white = cube("white", 1000, {"data gain values": [1e-3] * 3})
    dark = cube("dark", 10, {"data gain values": [1e-2] * 3})
    scan = open_scan(cube("a", 1000, GAINS), white, dark)
    np.testing.assert_allclose(mean(scan), (np.array([0.2, 0.3, 0.5]) - 0.1) / 0.9, 1e-5)


def test_a_wrong_count_of_gains_is_refused(cube):
    with pytest.raises(InputError, match="3 data gain"):
        open_scan(cube("a", 1, {"data gain values": [1, 2]}))


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({"tint": 20}, {"tint": 10}, 0.5),
        ({"tint": 20}, {"tint": "20.000000"}, 1),
        (
            {"description": "{\n Frameperiod = 9\n Integration time = 8500\n}"},
            {"integration time": 4250},
            0.5,
        ),
        ({"shutter": 5, "gain": 20}, {"shutter": 10, "gain": 0}, 0.2),
        (
            {"tint1": 2, "tint2": 4, "vimg1": [1, 2], "vimg2": [3, 3]},
            {"tint1": 1, "tint2": 1},
            [0.5, 0.5, 0.25],
        ),
        ({"tint": 20, "description": "{Radiance}"}, {"tint": 10, "description": "{Radiance}"}, 1),
    ],
)
def test_exposures_are_corrected_and_survive_convert(cube, tmp_path, ours, theirs, expected):
    hsinet.convert(file := cube("a", 1000, ours), out=tmp_path / "copy.hdr")
    for scene in (file, tmp_path / "copy.hdr"):
        scan = open_scan(scene, cube("white", 1000, theirs))
        np.testing.assert_allclose(mean(scan), expected, 1e-6)
        assert any("expos" in note for note in scan.notes) == (expected != 1)


def test_scan_and_white_each_take_their_own_dark(cube, tmp_path):
    (
        cube("a", 1200, {"tint": 20}),
        cube("DARKREF_a", 200, {"tint": 20}),
        cube("WHITEREF_a", 1120, {"tint": 10}),
    )
    with pytest.raises(InputError, match=r"tint 20 against 10.*its own dark"):
        extracted(tmp_path)
    cube("WHITEDARKREF_a", 120, {"tint": 10})
    np.testing.assert_allclose(extracted(tmp_path).spectra, [[0.5] * 3])


def test_exposures_that_cannot_be_corrected_are_refused(cube):
    scene = cube("a", 1000, {"tint": 20, "gain": 2})
    with pytest.raises(InputError, match="unit of this camera's gain"):
        open_scan(scene, cube("white", 2000, {"tint": 20, "gain": 1}))
    with pytest.raises(InputError, match="dark reference that was taken with the scan's settings"):
        open_scan(scene, cube("white", 2000), cube("dark", 100, {"tint": 5}))


@pytest.mark.parametrize(
    ("fill", "dtype"),
    [(-9999, "f4"), (-999, "f8"), (-3.4e38, "f4"), (9.97e36, "f4"), (-9999, "i2"), (-32768, "i2")],
)
def test_undeclared_fill_values_are_left_out_and_counted(tmp_path, fill, dtype):
    values = np.full((4, 4, 3), 4, dtype)
    values[0] = fill
    write_envi(tmp_path / "a.hdr", values, NM)
    table = extracted(tmp_path)
    assert table.spectra.tolist() == [[4] * 3]
    assert [table.numbers(name)[0] for name in ("pixels", "dead_pixels")] == [12, 4]


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.tif", "RGBA")])
def test_transparent_pixels_are_left_out_and_counted(tmp_path, name, mode):
    values = np.zeros((4, 4, 4), np.uint8)
    values[1:3] = 102, 102, 102, 255
    Image.fromarray(values).convert(mode).save(tmp_path / name)
    table = extracted(tmp_path)
    np.testing.assert_allclose(table.spectra, 0.4, 1e-6)
    assert table.numbers("dead_pixels")[0] == 8


def test_the_background_lies_inside_a_border_of_no_data(tmp_path):
    values = np.full((12, 12, 3), -9999, np.float32)
    values[1:-1, 1:-1], values[4:8, 4:8] = 0.1, 0.5
    write_envi(tmp_path / "a.hdr", values, NM)
    assert read_table(hsinet.extract(tmp_path, overrides=["roi=foreground"]).table).spectra.tolist() == [
        [0.5] * 3
    ]


def test_a_cut_out_sample_is_the_foreground(tmp_path):
    radius = np.hypot(*np.mgrid[-10:11, -10:11])
    Image.fromarray(np.dstack([np.where(radius < 4, 50, 200), 255 * (radius < 9)]).astype(np.uint8)).save(
        tmp_path / "a.png"
    )
    assert hsinet.extract(tmp_path, overrides=["roi=foreground"]).table["pixels"][0] == (radius < 9).sum()


def test_train_takes_a_table_of_cubes_that_lack_bands(tmp_path):
    levels = np.linspace(0.2, 0.6, 8)
    for number, level in enumerate(levels):
        values = np.full((2, 2, 8), level + np.random.default_rng(number).normal(0, 0.01, 8), np.float32)
        values[..., [2, 5] if number == 3 else 2] = -9999
        write_envi(tmp_path / f"s{number}.hdr", values, np.arange(500, 580, 10))
    result = hsinet.extract(tmp_path, overrides=["roi=whole"])
    assert "2 bands are left out, as scans have no data in them: '520', '550'." in result.notes
    table = pd.concat([result.table, pd.Series(levels, name="y")], axis=1)
    hsinet.train(table, target="y", overrides=["model=pls", "split.folds=2"])
