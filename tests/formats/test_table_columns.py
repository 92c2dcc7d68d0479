"""Which columns are bands, and how the others read as names, classes and numbers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsinet.errors import InputError
from hsinet.formats.tables import read_table

NM = [1069.5, 1075, 1080.5, 1086, 1091.5]


def with_headers(*headers):
    return read_table(pd.DataFrame([np.arange(len(headers))], columns=headers))


def column(*cells):
    return read_table(pd.DataFrame({"id": [f"s{i}" for i in range(len(cells))], "y": cells}))


@pytest.mark.parametrize("form", ["{}", "X{}", "Wave_{}", "{} nm", "{}nm", "nir.{}", "R{} (nm)", "leaf_{}"])
@pytest.mark.parametrize("mark", ".,")
def test_forms_of_a_band_header(form, mark):
    table = with_headers("id", *(form.format(str(nm).replace(".", mark)) for nm in NM))
    assert table.bands.wavelengths.tolist() == NM
    assert list(table.bands.tissues) == [""]


@pytest.mark.parametrize(
    ("headers", "nm"),
    [
        (["999", "1,000", "1,001"], [999, 1000, 1001]),
        (["999.5", "1,000.5", "1,001.5"], [999.5, 1000.5, 1001.5]),
        (["999,5", "1.000,5", "1 001,5"], [999.5, 1000.5, 1001.5]),
        (["0.45 µm", "0.56 µm"], [450, 560]),
        (np.arange(40, 240) / 100, np.arange(400, 2400, 10)),
        (["2500 cm-1", "2000 cm-1"], [4000, 5000]),
        (np.arange(4000, 10001, 500), 1e7 / np.arange(10000, 3999, -500)),
        (1e7 / np.arange(4000, 599, -100), 1e7 / np.arange(4000, 599, -100)),
    ],
)
def test_units_and_thousands_in_headers(headers, nm):
    np.testing.assert_allclose(with_headers(*headers).bands.wavelengths, nm)


@pytest.mark.parametrize(
    "traits",
    [
        ["2021"],
        ["2019", "2020", "2021"],
        [f"height_{year}" for year in range(2000, 2025)],
        ["N_200", "N_300", "N_400"],
    ],
)
@pytest.mark.parametrize("nm", [[], [450, 560, 650, 730, 840], range(350, 2501), range(2500, 999, -10)])
@pytest.mark.parametrize("first", [True, False])
def test_years_and_numbered_traits_are_not_bands(traits, nm, first):
    table = with_headers(*(traits + list(nm) if first else list(nm) + traits))
    assert list(table.facts) == traits
    assert table.bands.wavelengths.tolist() == sorted(nm)


def test_a_stray_number_does_not_spoil_the_spectrum():
    table = with_headers("1", *range(400, 1000, 50), "5000", "20240501")
    assert table.bands.wavelengths.tolist() == list(range(400, 1000, 50))


def test_a_real_999_is_a_number():
    assert column(850, 999, 700).numbers("y").tolist() == [850, 999, 700]


def test_names_that_differ_in_marks_are_kept_apart_with_a_note():
    table = column("F-07", "F7", "1-12", "11-2")
    assert len(set(table.labels("y"))) == 4
    assert "the similar names 'F-07' and 'F7' are kept apart" in table.notes[-1]


def test_markers_are_not_bands():
    assert not len(with_headers(*(f"snp_{i}" for i in range(1, 900))).bands)


@given(st.permutations(range(1850, 2200, 10)))
def test_bands_in_any_order_keep_their_values(nm):
    table = with_headers(*nm)
    assert table.spectra[0].tolist() == np.argsort(nm).tolist()


def test_tissues_are_gathered():
    table = with_headers(
        "heartwood_lignin", *(f"{part}_{nm}" for nm in NM for part in ("sapwood", "heartwood"))
    )
    assert table.bands.tissues == {"sapwood": slice(0, 5), "heartwood": slice(5, 10)}
    assert table.spectra[0].tolist() == [1, 3, 5, 7, 9, 2, 4, 6, 8, 10]


def test_a_mistyped_band_is_reported():
    assert (
        "These columns are not read as wavelengths, so they are not in the spectra: '5l0'."
        in with_headers("500", "5l0", "520", "530").notes
    )


def test_column_names_are_forgiven_or_suggested():
    table = with_headers("Dry Matter ", "pH", "PH")
    assert [table.column(name) for name in ("dry_matter", "PH")] == ["Dry Matter", "PH"]
    with pytest.raises(InputError, match="could mean 'pH', 'PH'"):
        table.column("ph")
    with pytest.raises(InputError, match="Did you mean 'Dry Matter'"):
        table.column("Dry Mater")


def test_two_columns_of_one_name_are_refused_when_used():
    table = with_headers("y", "y", "z")
    assert table.numbers("z").tolist() == [2]
    with pytest.raises(InputError, match="two different columns named 'y'"):
        table.numbers("y")


def test_names_stay_text_and_twins_become_one():
    table = column("007", 7.0, "F12", "f12 ", "F12", "NA", None, "-")
    assert table.labels("y").tolist() == ["007", "7", "F12", "F12", "F12", "NA", None, None]
    assert "In 'y', 'f12' is read as 'F12'." in table.notes


def test_twins_that_could_be_genotypes_are_refused():
    with pytest.raises(InputError, match="holds 'Aa', and other rows 'AA'"):
        column("AA", "Aa").classes("y")


def test_missing_classes():
    assert column("none", "NA", "n/a", "-", ".").classes("y").tolist() == ["none", None, None, None, None]
    assert column("+", "-", "NA").classes("y").tolist() == ["+", "-", None]


@pytest.mark.parametrize(
    ("cells", "numeric"),
    [
        (["1.5", "<0.1", "<0.1", "<0.1"], True),
        (["1.5", "2.5", "3.5", *["ND"] * 9], True),
        (["healthy", "rust", "2"], False),
        (["2n", "4n"], False),
        (["10 days", "20 days"], False),
        ([True, False], False),
    ],
)
def test_what_counts_as_a_numeric_trait(cells, numeric):
    assert column(*cells).is_numeric("y") is numeric


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "<0.1"], r"row 1 \(id 's1'\): 'y' holds '<0.1', which is not a number"),
        (["1.5", "2,5", "3.5"], "holds '2,5', but other numbers have '.'"),
        (["1,234", "987"], "may be a decimal mark or may separate thousands"),
        (["1.25", "1,234", "1.31"], "holds '1,234', where"),
        (["12%", "0.13"], "other cells may be fractions"),
        ([21.5, -9999, 30], "row 1 .* is -9999, which looks like a code"),
        ([21.5, 999, 30], "is 999, which looks like a code"),
        ([1.0, np.inf], "row 1 .* is infinite"),
    ],
)
def test_a_doubtful_number_is_named(cells, message):
    with pytest.raises(InputError, match=message):
        column(*cells).numbers("y")


def test_a_point_between_semicolons_needs_evidence(tmp_path):
    (path := tmp_path / "t.csv").write_text("id;y\na;1.234\nb;987\n")
    with pytest.raises(InputError, match="decimal mark or may separate thousands"):
        read_table(path).numbers("y")
    for other, value in ("0,5", 1234), ("0.5", 1.234):
        path.write_text(f"id;y;z\na;1.234;{other}\nb;987;1\n")
        assert read_table(path).numbers("y")[0] == value


@given(st.lists(st.floats(-1e7, 1e7), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_in_any_locale(values, marks):
    cells = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    table = replace(column(*cells), screened=True)  # 99 or 999 may be drawn
    assert table.numbers("y").tolist() == [round(value, 2) for value in values]


def test_a_gap_in_a_spectrum_is_refused_only_in_the_rows_taken():
    frame = pd.DataFrame(np.ones((3, 5)), columns=NM, index=pd.Index(["a", "b", "c"], name="id"))
    frame.iloc[1, 2] = np.nan
    table = read_table(frame)
    table.take(np.array([True, False, True])).require_spectra()
    with pytest.raises(InputError, match=r"row 1 \(id 'b'\): at band 1080.5 the spectrum has no value"):
        table.take([2, 1]).require_spectra()
    with pytest.raises(InputError, match="has no spectra"):
        column(1, 2).require_spectra()
    table.spectra[:] = 0
    assert frame.iloc[0, 0] == 1
