import numpy as np
import pandas as pd
import pytest

from hsinet.formats.spectrometers import read_spectra
from hsinet.formats.tables import read_table

NM = 400.5 + 10 * np.arange(30)


def saved(tmp_path, headers, *below):
    rows = [["id", "y", *headers], *below, *([f"s{row}", row + 0.5, *(NM / 1000 + row)] for row in range(4))]
    (file := tmp_path / "table.csv").write_text("\n".join(",".join(map(str, row)) for row in rows), "utf-8")
    return file


@pytest.mark.parametrize(
    "form",
    ["Band {0} ({1} nm)", "Band {0}: {1} Nanometers", "Band {0:03} ({1} Nanometers)", "{1}纳米", "x{2}_5"],
)
def test_wavelengths_are_read_as_other_programs_spell_them(tmp_path, form):
    table = read_table(saved(tmp_path, [form.format(band + 1, nm, int(nm)) for band, nm in enumerate(NM)]))
    assert list(table.bands.wavelengths) == list(NM)


@pytest.mark.parametrize(
    "row", [("string", "continuous", "c"), ("text", "%", "nm"), ("Nominal", "Scale", "Scale")]
)
def test_a_row_that_mixes_types_and_units_is_left_out(tmp_path, row):
    table = read_table(saved(tmp_path, NM, [*row[:2], *[row[2]] * len(NM)]))
    assert list(table.numbers("y")) == [0.5, 1.5, 2.5, 3.5]


def test_a_zero_with_a_decimal_point_is_no_family():
    table = read_table(pd.DataFrame({"family": ["F1", "F1", "0.0", "F2", "F2"], "y": range(5)}))
    assert list(pd.isna(table.groups("family"))) == [False, False, True, False, False]


def test_a_unit_on_a_line_of_its_own_names_the_axis(tmp_path):
    points = "".join(f"{2500 - 20 * step}\t0.5\n" for step in range(30))
    (file := tmp_path / "wood.asc").write_text(f"#GR\nCM-1\nA\n1.0\n0.0\n#DATA\n{points}")
    assert read_spectra(file)[0].wavelengths[0] == 4000
