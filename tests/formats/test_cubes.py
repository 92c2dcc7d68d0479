import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from spectral.io import envi

from hsinet import InputError
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.cubes.files import convert, open_cube, read_header
from hsinet.imaging.reflectance import open_scan

VALUES = np.arange(60, dtype="<u2").reshape(3, 4, 5)
NM = [400, 500, 600, 700, 800]
PSI = "31_12_2025-03-12_20-15-47_G8_1x1_square_302_SWIR_DarkCalibration"
LAYOUT = "ENVI\nlines = 3\nsamples = 4\nbands = 5\ndata type = 12\ninterleave = bip\nbyte order = 0\n"


def saved(folder, text=LAYOUT, data=None, encoding="utf-8"):
    (folder / "a.hdr").write_bytes(text.encode(encoding))
    (folder / "a.raw").write_bytes(VALUES.tobytes() if data is None else data)
    return folder / "a.hdr"


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "ends", "at", "value", "mean"),
    [
        (
            "cubes/headwall_dark/darkReference",
            (1, 1600, 978),
            "u2",
            (379.027, 1000.95),
            (0, 800, 489),
            13,
            13.971113,
        ),
        (
            "cubes/aviris_ng/ang20170323t202244_rdn_7000-7010",
            (10, 10, 425),
            "f4",
            (376.86, 2500.54),
            (5, 5, 212),
            0.09264766,
            2.630898,
        ),
        (
            "cubes/specim_fenix/Radiometric_8x2_1x1.hdr",
            (1, 384, 363),
            "f4",
            (379.87, 2503.73),
            (0, 192, 181),
            0.002415883,
            0.106692,
        ),
        (
            "cubes/resonon_pika2/plot_611_mean.spec",
            (1, 1, 240),
            "f4",
            (394.6, 885.2192),
            (0, 0, 120),
            0.02758959,
            0.120770,
        ),
        (
            "cubes/resonon_downwelling/gain.spec.hdr",
            (1, 1, 2048),
            "f8",
            (339.708, 1024.49),
            (0, 0, 1024),
            0.9361824,
            22.214561,
        ),
        (f"psi/{PSI}.bil", (5, 510, 318), "u2", (901.47, 1690.67), (2, 255, 100), 652, 662.2525),
    ],
)
def test_real_cubes_give_their_published_values(shared, name, shape, dtype, ends, at, value, mean):
    cube = open_cube(shared / "data" / name)
    values = cube.values()
    assert (values.shape, values.dtype) == (shape, np.dtype(dtype))
    assert tuple(cube.header.wavelengths[[0, -1]]) == pytest.approx(ends)
    assert values[at] == pytest.approx(value)
    assert values.mean(dtype=float) == pytest.approx(mean, rel=1e-7, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "layout", "ends"),
    [
        ("cubes/headers/specim_fx10e_dark.hdr", (100, 512, 112), "uint16 bil", (398.97, 1002.4)),
        ("cubes/headers/specim_fenix1k.hdr", (1, 1024, 598), "float32 bil", (378.34, 2502.68)),
        ("cubes/headers/resonon_pika2.bip.hdr", (3, 3, 240), "float32 bip", (394.6, 885.2192)),
        ("cubes/headers/hyspex_swir384.hdr", (13, 384, 288), "uint16 bil", (954.982492, 2511.034771)),
        ("cubes/headers/prism.hdr", (2, 1, 246), "float32 bil", (350.554829, 1045.648730)),
        ("cubes/headers/ftir_map.hdr", (30, 14, 1738), "float32 bip", (1e7 / 649.9, 1e7 / 3999.7)),
        ("psi/swir_636_bands.hdr", (540, 510, 636), "uint16 bil", (899.59, 1693.75)),
    ],
)
def test_real_headers(shared, name, shape, layout, ends):
    header = read_header(shared / "data" / name)
    assert (header.shape, f"{header.dtype.name} {header.interleave}") == (shape, layout)
    assert tuple(header.wavelengths[[0, -1]]) == pytest.approx(ends)
    assert (header.offset, header.ignore) == ((2662400, 65535) if "hyspex" in name else (0, None))


def test_the_maize_kernels_reflectance(shared):
    files = [shared / f"data/cubes/maize_kernel/{name}.hdr" for name in ("kernel", "white", "dark")]
    counts = [open_cube(file).values()[15, 21, [100, 290, 450]].tolist() for file in files]
    assert counts == [[155, 2478, 1028], [770, 2962, 1179], [15, 12, 13]]
    values = open_scan(*files).image(np.arange(580))
    assert values[15, 21, [100, 290, 450]] == pytest.approx([0.179719, 0.838325, 0.886615], abs=1e-6)
    assert (values.min(), values.max()) == pytest.approx((-1.44, 2.14), abs=0.005)


def test_psi_converts_to_envi_that_spectral_reads(shared, cli, tmp_path):
    assert cli("convert", shared / f"data/psi/{PSI}.hdr", "--out", "dark.hdr").status == 0
    image = envi.open(tmp_path / "dark.hdr")
    values = image.open_memmap()
    assert values[2, 255, [0, 100, 317]].tolist() == [748, 652, 648]
    assert (values.min(), values.max()) == (0, 23738)
    means = values.mean(axis=(0, 1))
    assert (means.min(), means.max()) == pytest.approx((328.574902, 815.006667))
    assert image.bands.centers[:2] == [901.47, 903.97]
    with pytest.raises(InputError, match="--overwrite"):
        convert(shared / f"data/psi/{PSI}.hdr", out=tmp_path / "dark.hdr")
    with pytest.raises(InputError, match="the scan itself"):
        convert(tmp_path / "dark.img", out=tmp_path / "dark.hdr", overwrite=True)


@pytest.mark.parametrize(("order", "dtype", "bits"), [("I", "<u2", 16), ("M", ">u2", 12)])
def test_psi_values_are_unsigned_in_either_byte_order(tmp_path, order, dtype, bits):
    text = f"BYTEORDER {order}\r\nLAYOUT BIL\r\nNROWS 3\r\nNCOLS 4\r\nNBANDS 5\r\nNBITS {bits}\r\nWAVELENGTHS\r\n"
    text += "".join(f"{nm},5\r\n" for nm in NM) + "WAVELENGTHS_END"
    cube = open_cube(saved(tmp_path, text, (VALUES + 40_000).transpose(0, 2, 1).astype(dtype).tobytes()))
    assert np.array_equal(cube.values(), VALUES + 40_000)
    assert (cube.header.wavelengths[0], cube.header.ceiling) == (400.5, 2**bits - 1)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["bil", "BSQ", "Bip", "BIL", "bsq"]),
    st.sampled_from(["u1", "i2", "i4", "f4", "f8", "u2", "u4", "i8", "u8"]),
    st.integers(0, 1),
    st.sampled_from([0, 7, 128]),
)
def test_every_layout_that_spectral_writes_gives_the_same_array(tmp_path, interleave, dtype, order, offset):
    header, data = tmp_path / "a.hdr", tmp_path / "a.img"
    envi.save_image(
        str(header), VALUES, interleave=interleave.lower(), dtype=dtype, byteorder=order, force=True
    )
    text = header.read_text().replace(interleave.lower(), interleave)
    header.write_text(text.replace("header offset = 0", f"header offset = {offset}"))
    data.write_bytes(b"x" * offset + data.read_bytes())
    assert np.array_equal(open_scan(header).image(np.arange(5)), VALUES)


@pytest.mark.parametrize(
    "lines",
    [
        "; made by hand = yes\nwavelength units =\nwavelength = {400, 500, 600, 700, 800}",
        "12 = x\nWavelength = {400, 500, 600, 700, 800,}\n",
        "wavelength =\n{\n400\n  ; a remark\n,500\n,600,\n\n700, 800\n} ; nm\n",
        "description = {Peña, 20 °C}\nWavelength  Units = µm\nwavelength = {0.4, 0.5, 0.6, 0.7, 0.8}",
        "wavelength units = Micrometers\nwavelength = {0.4, 0.5, 0.6, 0.7, 0.8}",
        "wavelength units = Unknown\nwavelength = {0.4, 0.5, 0.6, 0.7, 0.8}",
    ],
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("cp1252", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.filterwarnings("error")
def test_untidy_headers_read_as_clean_ones(tmp_path, lines, encoding, newline):
    scan = open_scan(saved(tmp_path, (LAYOUT + lines).replace("\n", newline), encoding=encoding))
    assert scan.wavelengths.tolist() == NM
    assert np.array_equal(scan.image(np.arange(5)), VALUES)
    assert any("are assumed" in note for note in scan.notes) == ("µm" not in lines and "Micro" not in lines)


def test_bad_bands_ignore_value_scale_and_falling_wavelengths(tmp_path):
    text = "wavelength = {800, 700, 600, 500, 400}\nbbl = {1, 0, 1.0, 1, 1}\n"
    scan = open_scan(saved(tmp_path, LAYOUT + text + "data ignore value = 7\nreflectance scale factor = 100"))
    assert (scan.wavelengths.tolist(), scan.quantity) == ([400, 500, 600, 800], "reflectance")
    expected = np.where(VALUES == 7, np.nan, VALUES / 100)[..., [4, 3, 2, 0]]
    np.testing.assert_allclose(scan.image(np.arange(4)), expected, rtol=1e-6)


def test_a_short_data_file_is_refused_with_both_sizes(tmp_path):
    text = "ENVI\nlines = 4\nsamples = 5\nbands = 6\ndata type = 12\ninterleave = bil"
    with pytest.raises(InputError, match=r"a\.raw holds 200 bytes.* 240 "):
        open_cube(saved(tmp_path, text, bytes(200)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lines = 3", "lines = 2", "holds 120 bytes, but its header implies 80"),
        ("lines = 3", "lines = 0", "declares 0 lines"),
        ("lines = 3", "lines = many", "lines must hold numbers"),
        ("lines = 3", "lines = 1e12", "The limits are"),
        ("bands = 5", "bands = 999999999999", "The limits are"),
        ("samples = 4\n", "", "'samples'"),
        ("bip", "bib", "interleave 'bib'"),
        ("interleave = bip\n", "", "no interleave"),
        ("type = 12", "type = 6", "data type 6"),
        ("order = 0", "order = 0\nwavelength = {1, 2", "never closed"),
        ("order = 0", "order = 0\nwavelength = {400, 500}", "lists 2 wavelengths"),
        ("order = 0", "order = 0\nbbl = {1, 0}", "2 entries in bbl"),
        ("order = 0", "order = 0\nreflectance scale factor = 0", "above zero"),
        pytest.param("order = 0", "order = 0\n" + "x" * 1_000_000, "a header may hold", id="huge"),
        ("ENVI", "Analyze", "not an ENVI or PSI header"),
    ],
)
def test_a_wrong_header_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message) as refusal:
        open_cube(saved(tmp_path, LAYOUT.replace(old, new)))
    assert "a.hdr" in str(refusal.value)


@pytest.mark.parametrize(
    ("data", "header"),
    [("a.bil", "a.bil.hdr"), ("b.raw", "b.hdr"), ("c 1.5", "c 1.5.hdr"), ("D.RAW", "D.HDR")],
)
def test_either_file_of_a_pair_names_the_cube(tmp_path, data, header):
    write_envi(tmp_path / "made.hdr", VALUES, NM)
    shutil.move(tmp_path / "made.hdr", tmp_path / header)
    shutil.move(tmp_path / "made.img", tmp_path / data)
    for name in (data, header):
        assert np.array_equal(open_cube(tmp_path / name).values(), VALUES)
    (tmp_path / data).unlink()
    with pytest.raises(InputError, match=r"no data file.*Tried .*\.raw.*\.img"):
        open_cube(tmp_path / header)


def test_a_header_keeps_foreign_names_and_decimal_commas(tmp_path):
    lines = "wavelength units = μm\nwavelength = {0,4, 0,5, 6,0E-1, 0,7, 0,8}\nclass names = {杉1, 松1}\ntint = 1,5"
    file = saved(tmp_path, LAYOUT + lines)
    program = f"from hsinet.formats.cubes.files import *; print(ascii(read_header({str(file)!r}).fields))"
    in_ascii = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert ascii(["杉1", "松1"]) in subprocess.check_output(
        [sys.executable, "-c", program], env=in_ascii, text=True
    )
    assert read_header(file).wavelengths.tolist() == NM
