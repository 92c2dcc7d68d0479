"""Numbers, wavelengths, names and fill values mean the same in every reader."""

import numpy as np
import pytest
import scipy.io

import hsinet
from hsinet.formats.numbers import find_missing_codes, missing_values
from hsinet.formats.spectrometers import read_spectra

NM = 400.5 + np.arange(24)
VALUES = 0.25 + np.arange(24) / 100
SPELLINGS = {
    "plain": "{:.4f}".format,
    "decimal comma": lambda value: f"{value:.4f}".replace(".", ","),
    "exponent": lambda value: f"{value:.4E}".replace("E+0", "E").replace("E-0", "E-"),
    "exponent and comma": lambda value: f"{value:.4e}".replace(".", ","),
}


def jcamp(form, lines, nm):
    return (
        f"##TITLE=a\n##XUNITS=NANOMETERS\n##YUNITS=ABSORBANCE\n##FIRSTX={nm[0]}\n##LASTX={nm[-1]}\n"
        f"##NPOINTS={len(nm)}\n{form}\n" + "\n".join(lines) + "\n##END=\n"
    )


def rows(nm, values, separator):
    return "".join(f"{band}{separator}{value}\n" for band, value in zip(nm, values, strict=True))


INSTRUMENTS = {
    "two columns.txt": lambda nm, values: "wavelength\tleaf\n" + rows(nm, values, "\t"),
    "points.jdx": lambda nm, values: jcamp("##XYPOINTS=(XY..XY)", rows(nm, values, ", ").splitlines(), nm),
    "lines.jdx": lambda nm, values: jcamp(
        "##XYDATA=(X++(Y..Y))", [" ".join([nm[i], *values[i : i + 4]]) for i in range(0, len(nm), 4)], nm
    ),
    "leaf.sed": lambda nm, values: "Data:\nWvl\tReflect. [1.0]\n" + rows(nm, values, "\t"),
}
TABLES = {
    "in columns.txt": INSTRUMENTS["two columns.txt"],
    "in rows.csv": lambda nm, values: f"id;{';'.join(nm)}\nleaf;{';'.join(values)}\n",
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_every_reader_takes_every_spelling_of_a_number(tmp_path, spell):
    for name, text in (INSTRUMENTS | TABLES).items():
        file = tmp_path / name
        file.write_text(text(list(map(spell, NM)), list(map(spell, VALUES))))
        if name in TABLES:
            table = hsinet.read_table(file)
            found = table.bands.wavelengths, table.spectra[0]
        else:
            (spectrum,) = read_spectra(file)
            found = spectrum.wavelengths, spectrum.values
        np.testing.assert_allclose(found, [NM, VALUES], err_msg=name)


@pytest.mark.parametrize("name", INSTRUMENTS)
def test_every_instrument_tells_a_fill_value_from_a_low_reading(tmp_path, name):
    def read(values):
        (tmp_path / name).write_text(INSTRUMENTS[name](list(map(str, NM)), list(map(str, values))))
        return read_spectra(tmp_path / name)[0].values

    for fill in ["-9999", "-999.9", "-1.23e+34", "NaN", "?"]:
        np.testing.assert_allclose(
            read([*VALUES[:5], fill, *VALUES[6:]]), np.where(NM[5] == NM, np.nan, VALUES)
        )
    derivative = -999.0 - 750 * np.arange(-1, 23)  # passes through -999 and -9999
    np.testing.assert_array_equal(read(derivative), derivative)


@pytest.mark.parametrize("dtype", ["i2", "i4", "f4", "f8"])
def test_fill_values_are_found_in_noisy_readings(dtype):
    readings = np.random.default_rng(0).normal(0, 4000, 2000).astype(dtype)
    assert readings.min() < -9999
    assert missing_values(readings) is None
    readings[:50] = -32768
    readings[50:400] = -9999
    assert np.flatnonzero(missing_values(readings)).tolist() == list(range(400))


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([21.5, 30, -9, -3.4e38], [-3.4e38, -9]),
        ([1, 5, 9, 99], [99]),
        ([80, 95, 99], []),
        ([87, 88, 99], []),
        ([1012, 1013, 999], []),
        ([-60, -99, -140], []),
        ([400, 999, 9999, 7000], []),
    ],
)
def test_a_code_is_missing_only_if_it_lies_clear_of_the_other_values(values, codes):
    assert find_missing_codes(np.array(values)).tolist() == codes


def test_decimal_commas_need_no_count_of_points_and_no_spaces(tmp_path):
    nm = ["400", "410", "420"]
    texts = {
        "uncounted.jdx": jcamp("##XYDATA=(X++(Y..Y))", ["400 0,1 -0,2 0,3"], nm).replace("##NPOINTS=3", ""),
        "packed.jdx": jcamp("##XYDATA=(X++(Y..Y))", ["400+0,1-0,2+0,3"], nm),
        "quoted.csv": 'nm,absorbance\n"400","0,1"\n"410","−0,2"\n"420","0,3"\n',
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        assert read_spectra(tmp_path / name)[0].values.tolist() == [0.1, -0.2, 0.3], name


def test_compressed_jcamp_may_have_decimal_commas(tmp_path):
    (tmp_path / "a.jdx").write_text(
        jcamp("##XYDATA=(X++(Y..Y))", ["400,5E2J1K"], ["400,5", "401,5", "402,5"])
    )
    (spectrum,) = read_spectra(tmp_path / "a.jdx")
    assert (spectrum.wavelengths.tolist(), spectrum.values.tolist()) == ([400.5, 401.5, 402.5], [52, 63, 65])


def test_a_library_in_a_windows_code_page_keeps_its_unit_and_its_names(tmp_path):
    header = (
        "ENVI\nsamples = 3\nlines = 2\nbands = 1\nfile type = ENVI Spectral Library\ndata type = 4\nbyte order = 0\n"
        "wavelength units = μm\nwavelength = {0.4, 0.5, 0.6}\nspectra names = {松树1, 桦树1}\n"
    )
    (tmp_path / "a.hdr").write_bytes(header.encode("gbk"))
    np.arange(6, dtype="<f4").tofile(tmp_path / "a.sli")
    table = hsinet.read_table(tmp_path / "a.sli")
    assert table.bands.wavelengths.tolist() == [400, 500, 600]
    assert len(set(table.ids)) == 2
    assert "--encoding" in " ".join(table.notes)
    assert hsinet.read_table(tmp_path / "a.sli", encoding="gbk").ids.tolist() == ["松树1", "桦树1"]


def test_a_nircal_project_is_not_called_a_foss_file(tmp_path):
    for start, maker in [(b"NIRCAL Project File Version 2.23\n", "BÜCHI NIRCal"), (b"\1\0", "FOSS")]:
        (tmp_path / "a.nir").write_bytes(start + bytes(400))
        with pytest.raises(hsinet.InputError, match=f"is a {maker} file"):
            read_spectra(tmp_path / "a.nir")


def test_standards_in_a_matlab_file_do_not_share_ids_with_the_samples(tmp_path):
    random = np.random.default_rng(0)
    blocks = {"glass": random.random((2, 24)), "m5": random.random((3, 24)), "mp6": random.random((3, 24))}
    scipy.io.savemat(tmp_path / "corn.mat", blocks | {"wavelengths": NM})
    ids = hsinet.read_table(tmp_path / "corn.mat").ids.tolist()
    assert ids == ["corn_glass_1", "corn_glass_2", *["corn_1", "corn_2", "corn_3"] * 2]
