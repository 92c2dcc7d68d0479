"""Spectra as other programs export them: text, JCAMP-DX, SPC, ENVI libraries and MATLAB."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat
from spectral.io.envi import SpectralLibrary

import hsinet
from hsinet.errors import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.scan_files import find_scans
from hsinet.formats.spectrometers import read_spectra
from hsinet.formats.tables import read_table
from hsinet.imaging.reflectance import open_scan
from tests.fuzz.targets import old_spc, spc

NM = np.arange(900.0, 1200, 10)
X = np.random.default_rng(0).uniform(0.2, 0.6, (4, len(NM))).round(4)


def one(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    (spectrum,) = read_spectra(file)
    return spectrum


def lines(form, x=NM, y=X[0]):
    return "".join(form.format(*pair) + "\r\n" for pair in zip(x, y, strict=True))


@pytest.mark.parametrize(
    ("name", "text", "quantity"),
    [
        ("a.tsv", lines("{:,.1f}\t{}", NM[::-1], X[0, ::-1]), "relative"),
        ("a.csv", "absorbance,wavelength\n" + lines("{1},{0}"), "absorbance"),
        ("a.dpt", lines("{:g},{}"), "relative"),
        ("a.txt", "Wavelength;absorbance_1.asd\n" + lines("{:g}; {:E} "), "relative"),
        ("a.csv", "Wellenlänge;Absorbance\n" + lines("{:.1f};{}").replace(".", ","), "absorbance"),
        ("a.txt", "Time: 5\n10 20\n>>>>>Begin<<<<<\n" + lines("{}\t{}") + ">>>>>End<<<<<\n", "relative"),
        ("a.prn", '"Wavelength (µm)" "%R"\n' + lines("  {}  {}", NM / 1000, X[0] * 100), "reflectance"),
        (
            "a.dat",
            "XUNITS\t1/CM\nYUNITS\tABSORBANCE\nN\t30\nXYDATA\n" + lines("{}, {}", 1e7 / NM),
            "absorbance",
        ),
    ],
)
def test_two_columns_of_text(tmp_path, name, text, quantity):
    spectrum = one(tmp_path / name, text)
    np.testing.assert_allclose([spectrum.wavelengths, spectrum.values], [NM, X[0]])
    assert spectrum.quantity == quantity


def test_a_detector_may_start_in_the_far_ultraviolet(tmp_path):
    assert one(tmp_path / "a.txt", lines("{:.2f} {}", NM - 723.28)).wavelengths[0] == 176.72


@pytest.mark.parametrize("spoilt", [1, 12, 29])
def test_a_spoilt_line_is_named(tmp_path, spoilt):
    with pytest.raises(InputError, match=f"line {spoilt + 1} should hold two numbers"):
        one(tmp_path / "a.txt", lines("{} {}").replace(str(X[0, spoilt]), ""))


def test_a_folder_of_text_files_gives_a_row_for_each(tmp_path):
    for number, values in enumerate(X):
        (tmp_path / f"leaf{number}.txt").write_text(lines("{}\t{}", y=values))
    (tmp_path / "lab.csv").write_text("id,lignin\n201,3\n202,4\n203,5\n")
    (tmp_path / "notes.txt").write_text("Scanned on Monday.")
    table = read_table(hsinet.extract(tmp_path).table)
    assert table.ids.tolist() == ["leaf0", "leaf1", "leaf2", "leaf3"]
    np.testing.assert_array_equal(table.spectra, X)
    known = pd.DataFrame(np.vstack([X, X[:, ::-1]]), columns=NM).assign(y=np.arange(8) + 0.5)
    run = hsinet.train(known, target="y", overrides=["model=pls", "split.folds=2"])
    from_files = hsinet.predict(run, sorted(tmp_path.glob("leaf*"))).predictions
    np.testing.assert_allclose(from_files["y"], hsinet.predict(run, known).predictions["y"][:4])


def test_the_makers_text_export_equals_its_binary(shared):
    folder = shared / "data/spectrometers/asd"
    (text,), (binary,) = (read_spectra(folder / name) for name in ("ribb00003.asd.txt", "ribb00003.asd"))
    np.testing.assert_allclose(text.values, binary.values, atol=1e-12)


def test_jcamp_with_repeated_points_or_an_irregular_last_check(tmp_path):
    head = "##TITLE=a\n##XUNITS=Wavelength (nm)\n##YUNITS=ABSORBANCE\n##FIRSTX=500\n##LASTX=530\n"
    points = "".join(f"{nm},1\n{nm},3\n" for nm in range(520, 500, -1))
    repeated = one(tmp_path / "a.jdx", f"{head}##XYPOINTS=(XY..XY)\n{points}##END=")
    assert (repeated.wavelengths.tolist(), set(repeated.values)) == (list(range(501, 521)), {2})
    unchecked = one(
        tmp_path / "a.dx", f"{head}##NPOINTS=4\n##XYDATA=(X++(Y..Y))\n500A0JS\n510A1KT\n530@\n##END="
    )
    assert unchecked.values.tolist() == [10, 11, 13, 15]


def test_spc_in_its_forms(tmp_path):
    file, values = tmp_path / "a.spc", np.array([0.5, 0.25, 0.125, 0.75])
    floats, axis = values.astype("<f4").tobytes(), np.array([900, 950, 1100, 1200], "<f4").tobytes()
    plain = one(file, spc(0, (0, floats)))
    assert (plain.wavelengths.tolist(), plain.quantity) == ([900, 1000, 1100, 1200], "reflectance")
    whole = one(file, spc(0x80, (9, (values * 2**30).astype("<i4").tobytes()), exponent=2, axis=axis))
    own_axis = one(file, spc(0xC4, (0, axis + floats)))
    assert whole.wavelengths[1] == own_axis.wavelengths[1] == 950
    old = one(file, old_spc((values * 2**30).astype(int).tolist(), 2))
    assert (old.wavelengths[[0, -1]].tolist(), old.quantity) == ([2500, 10_000], "absorbance")
    np.testing.assert_array_equal([found.values for found in (plain, whole, own_axis, old)], [values] * 4)
    shorts = (values * 2**15).astype("<i2").tobytes()
    file.write_bytes(spc(0x05, (1, shorts), (0, shorts), exponent=0))
    np.testing.assert_array_equal(read_table(file).spectra, [values, values / 2])
    with pytest.raises(InputError, match="ends after"):
        one(file, spc(0, (0, floats))[:-1])


def test_an_envi_library_gives_its_named_spectra(tmp_path):
    header = {"wavelength": NM / 1000, "wavelength units": "Micrometers", "spectra names": list("abcd")}
    SpectralLibrary(X, header).save(str(tmp_path / "leaves"))
    extracted = (hsinet.extract(named).table for named in (tmp_path, tmp_path / "leaves.sli"))
    for table in map(read_table, (*extracted, tmp_path / "leaves.sli", tmp_path / "leaves.hdr")):
        assert table.ids.tolist() == list("abcd")
        np.testing.assert_allclose(table.bands.wavelengths, NM)
        np.testing.assert_allclose(table.spectra, X, 1e-6)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "wl": NM, "y": [1, 2, 3, 4]},
        {"X": X[:, ::-1].T, "wavenumber": 1e7 / NM[::-1], "y": [[1], [2], [3], [4]]},
        {
            "set": {"data": X, "axisscale": np.array([NM, "nm"], object)},
            "y": [1, 2, 3, 4],
            "id": list("abcd"),
        },
        {"data": np.column_stack([NM, X.T]), "y": [1, 2, 3, 4]},
    ],
)
def test_matlab_matrices_with_their_facts(tmp_path, arrays):
    savemat(file := tmp_path / "a.mat", arrays, do_compression=True)
    for table in map(read_table, (file, hsinet.extract(tmp_path).table)):
        np.testing.assert_allclose(table.bands.wavelengths, NM)
        np.testing.assert_array_equal(table.spectra, X)
        assert table.numbers("y").tolist() == [1, 2, 3, 4]


def test_a_matlab_cube(tmp_path):
    savemat(file := tmp_path / "a.mat", {"cube": X.T.reshape(-1, 2, 2), "wl": NM, "truth": np.eye(2)})
    np.testing.assert_allclose(open_scan(file).pixels(np.arange(4)), X, 1e-6)
    with pytest.raises(InputError, match="is a cube, not a table"):
        read_table(file)


def test_a_matlab_file_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("hsinet.formats.matlab._ALWAYS_ALLOWED_BYTES", 1000)
    savemat(tmp_path / "a.mat", {"X": np.zeros((500, 500))}, do_compression=True)
    with pytest.raises(InputError, match="times its size"):
        read_table(tmp_path / "a.mat")


@pytest.mark.parametrize(
    ("name", "start", "cure"),
    [
        ("a.spa", b"Spectral Data File", "OMNIC file.*Export it as JCAMP-DX"),
        ("a.nir", b"\1", "FOSS file.*WinISI"),
        ("a.spc", b"\xd0\xcf\x11\xe0", "Shimadzu.*Export it as text"),
        ("a.mat", b"MATLAB 7.3 MAT-file", "'-v7'"),
        ("a.xyz", b"\1\2", "Export it as"),
    ],
)
def test_other_formats_are_named_with_what_to_export(tmp_path, name, start, cure):
    (file := tmp_path / name).write_bytes(start + b"\0" * 600 + b"\xff")
    for read in (read_table, hsinet.extract):
        with pytest.raises(InputError, match=cure):
            read(file)


def test_a_mask_that_is_used_is_not_said_to_be_passed_over(tmp_path):
    write_envi(tmp_path / "t0.hdr", np.ones((2, 2, 3)), [500, 600, 700])
    for name in ("t0_mask.png", "t9_mask.png"):
        Image.new("L", (2, 2)).save(tmp_path / name)
    scans, notes = find_scans([tmp_path])
    assert scans["t0"].mask.name == "t0_mask.png"
    assert notes == [f"These files in {tmp_path} are not read as scans: 't9_mask.png'."]
