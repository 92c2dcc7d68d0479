"""One small table, saved in many ways, gives the same values."""

import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsinet.errors import InputError
from hsinet.formats.tables import limits, read_table
from hsinet.formats.text import decode

CLEAN = """id,family,lignin,500.5,510,520
007,NA,25.5,0.1,0.2,0.3
7,Peña,,0.4,0.5,0.6
8,F 2,1234.5,0.7,0.8,0.9
"""
HEADER, *BODY = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
CELLS = [line.split(",") for line in CLEAN.splitlines()]


def text_of(rows):
    return "".join(",".join(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, **options)

    return read


def assert_clean(table):
    assert table.ids.tolist() == ["007", "7", "8"]
    assert table.rows.tolist() == [0, 1, 2]
    assert table.labels("family").tolist() == ["NA", "Peña", "F 2"]
    np.testing.assert_array_equal(table.numbers("lignin"), [25.5, np.nan, 1234.5])
    assert table.bands.wavelengths.tolist() == [500.5, 510, 520]
    assert table.spectra.tolist() == [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]]
    assert table.spectra.flags.c_contiguous


SAVED = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": HEADER + BODY[0].replace("\n", "\r") + BODY[1].replace("\n", "\r\n") + BODY[2].strip(),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": text_of([f'"{cell.replace(".", ",")}"' for cell in row] for row in CELLS),
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace(",F 2", ', "F 2"'),
    "capitals": HEADER.upper() + "".join(BODY),
    "decomposed accents": CLEAN.replace("ñ", "n\u0303"),
    "title": "Trial 4, autumn\n\n" + CLEAN,
    "title with separators": "Versuch 4;;;;;\nDatum:;1.5.2024;;;;\n;;;;;\n" + GERMAN,
    "sep line": "sep=;\n" + GERMAN,
    "group names": "Design,,Lab,Spectrum,,\n" + CLEAN,
    "units": HEADER + ",,%,[-],[-],[-]\n" + "".join(BODY),
    "blank rows": HEADER + BODY[0] + "\n,,,,,\n" + BODY[1] + BODY[2] + "\n\n,,,,,\n",
    "line of spaces": HEADER + BODY[0] + "  \n" + BODY[1] + BODY[2],
    "header again": HEADER + BODY[0] + HEADER + BODY[1] + BODY[2],
    "totals": CLEAN + "Mean,,630,0.4,0.5,0.6\nSD,,1,0.3,0.3,0.3\n",
    "footnote": CLEAN + "\nMeasured on dry wood,,,,,\n",
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "leading column": text_of(["", *row] for row in CELLS),
    "falling bands": text_of(row[::-1] for row in CELLS),
    "in columns": text_of(zip(*CELLS, strict=True)),
    "in columns, named": text_of(zip(*CELLS, strict=True)).replace("id", "Wavelength (nm)"),
    **{f"missing as {word}": CLEAN.replace("a,,", f"a,{word},") for word in ("NA", "n/a", "-", ".", "#N/A")},
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_table(read, way):
    assert_clean(read(SAVED[way]))


def test_notes_say_what_was_read_and_left_out(read):
    notes = " ".join(read("Trial 4\n" + SAVED["totals"]).notes)
    assert "3 rows, 3 bands (500–520 nm)" in notes
    assert "line 1 (above the header), lines 6 to 7 (below the data)" in notes


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("Title\n\n" + HEADER + BODY[0] + "\n" + BODY[1], 6),
        (HEADER + BODY[0].replace("NA", '"N\nA"') + BODY[1], 4),
    ],
)
def test_where_counts_the_lines_of_the_file(read, content, line):
    assert read(content).take([1]).where(0).endswith(f"t.csv, line {line} (id '7')")


def test_a_sample_called_max_is_no_statistic(read):
    assert read(CLEAN.replace("\n8,", "\nMax,")).ids[-1] == "Max"


def test_a_class_called_average_is_no_statistic(read):
    assert len(read("vigour,y\naverage,1\ngood,2\naverage,3\n")) == 3


def test_short_rows_between_semicolons(read):
    table = read("id;y, %;z\na;1,5\nb;2,5;3\nc;3,5\n")
    np.testing.assert_array_equal(table.numbers("z"), [np.nan, 3, np.nan])
    assert "2 rows end early" in table.notes[-1]


def test_many_samples_in_columns_below_many_facts(read):
    frame = pd.DataFrame(
        np.random.default_rng(0).random((300, 40)), columns=[*"abcdefghijkl", *range(500, 528)]
    )
    table = read(frame.assign(a="F1").T.to_csv())
    np.testing.assert_array_equal(table.spectra, frame.iloc[:, 12:])
    assert table.where(0).endswith("column 2 (id '0')")


def test_the_text_export_of_an_asd_file(shared):
    table = read_table(shared / "data/spectrometers/asd/ribb00003.asd.txt")
    assert table.spectra.shape == (1, 2151)
    assert table.spectra[0, 200] == pytest.approx(0.068890, abs=5e-7)


def test_row_names_of_r_have_no_header(read):
    table = read('"family" "height"\n"1" "a b" 2.5\n"2" "c" 3\n')
    assert table.labels("family").tolist() == ["a b", "c"]
    assert table.numbers("height").tolist() == [2.5, 3]


def test_plot_numbers_are_not_wavelengths_in_a_column(read):
    heights = np.random.default_rng(0).normal(20, 3, 60).round(1)
    table = read("id,height\n" + "".join(f"{401 + i},{height}\n" for i, height in enumerate(heights)))
    assert (len(table), len(table.bands)) == (60, 0)


@pytest.mark.parametrize("corner", ["", "id", "wavelength"])
def test_smooth_columns_are_spectra(read, corner):
    nm = np.arange(400, 700)
    frame = pd.DataFrame({corner: nm, "a": np.sin(nm / 50), "b": np.cos(nm / 40)})
    table = read(frame.to_csv(index=False))
    assert table.ids.tolist() == ["a", "b"]
    np.testing.assert_array_equal(table.spectra[1], frame["b"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows of data"),
        (CLEAN.replace("25.5", "25,5"), "line 2 has 7 cells, but the header has 6"),
        (CLEAN.replace("Peña", '"Peña'), "line 3: a quotation mark"),
        (CLEAN.replace("0.5,0.6", "sat,0.6"), "line 3: band 510 holds 'sat'"),
        (CLEAN.replace("520", "510.0"), "band '510' twice"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged gzip"),
        (b"PK\x03\x04 nothing", "cannot be read as a workbook"),
        (b"PAR1 nothing", "damaged Parquet"),
        ("a" * 1001 + ",b\n1,2\n", "over 1,000 letters"),
        ("a," * 100_001 + "\n1\n", "over 100,000 columns"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_faulty_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(("limit", "message"), [("ROWS", "rows"), ("CELLS", "cells"), ("BYTES", "unpacked")])
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 500)
    with pytest.raises(InputError, match=f"over 500 .*{message}"):
        read(gzip.compress((HEADER + BODY[0] * 600).encode()))


@given(st.text(st.characters(codec="utf-8"), max_size=40), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_unicode_text_is_decoded(text, encoding):
    assert decode(f"id,{text}".encode(encoding), "") == f"id,{text}"


def workbook(sheets, change=lambda book: None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


SCANS = [
    ["id", "family", "lignin", 500.5, 510, 520],
    ["007", "NA", 25.5, 0.1, 0.2, 0.3],
    [7, "Peña", None, 0.4, "0,5", 0.6],
    [8, "F 2", "1234,5", 0.7, 0.8, 0.9],
]
LAB = [["ID", "ash"], [8, 1.5], ["007", 2.5]]
NOTES = [["About this file"], ["Author", "the lab"], ["Year", 2024], ["Site", "north"]]


def test_the_sheet_with_spectra_is_found_and_its_lab_sheet_joined(read, tmp_path):
    book = workbook({"Notes": NOTES, "Scans": [["Title"], [], *SCANS], "Lab": LAB, "Empty": []})
    table = read(book, "t.xlsx", join=tmp_path / "t.xlsx")
    assert_clean(table)
    np.testing.assert_array_equal(table.numbers("ash"), [2.5, np.nan, 1.5])
    assert table.where(2).endswith("t.xlsx (sheet 'Scans'), row 6 (id '8')")
    assert read(workbook({"Notes": NOTES, "Lab": LAB}), "t.xlsx").ids.tolist() == ["8", "007"]


def test_two_sheets_of_spectra_need_a_choice(read):
    book = workbook({"2023": SCANS[:3], "2024": SCANS})
    with pytest.raises(InputError, match=r"'2023', '2024'. Choose one, as in --sheet '2023'"):
        read(book, "t.xlsx")
    assert_clean(read(book, "t.xlsx", sheet="2024"))
    with pytest.raises(InputError, match="no sheet '2025'"):
        read(book, "t.xlsx", sheet="2025")


def test_a_faulty_sheet_does_not_stop_the_others(read):
    assert_clean(read(workbook({"Scans": SCANS, "Notes": [["Title"], ["a", "b"]]}), "t.xlsx"))


def test_a_family_merged_down_its_rows_belongs_to_each(read):
    rows = [["family", "height"], ["A", 1], [None, 2], ["B", 3]]
    book = workbook({"S": rows}, lambda book: book["S"].merge_cells("A2:A3"))
    assert read(book, "t.xlsx").labels("family").tolist() == ["A", "A", "B"]


def test_a_stray_cell_in_the_far_corner_does_not_fill_the_memory(read):
    book = workbook({"S": SCANS}, lambda book: book["S"].cell(20_000, 16_000, "x"))
    with pytest.raises(InputError, match="cells in a sheet"):
        read(book, "t.xlsx")


@pytest.mark.parametrize(
    ("folder", "original", "tidy", "traits"),
    [
        ("ely_crops_leaf", "ely_plsr_data.csv", "data", {"N_g_m2": "nitrogen"}),
        ("lemon_myrtle_rust", "data.wo.out.binned.cut.csv", "data", {}),
        ("white_pine_progeny", "WWP_phenotype_data.txt", "data", {"d13c": "d13c", "family": "family"}),
        ("cassava_ikeogu", "C16Mcal.xlsx", "data", {"DMLAB": "dmc", "TCCLAB": "tcc"}),
        ("cassava_ikeogu", "C16Mval.xlsx", "data", {"DMLAB": "dmc", "TCCLAB": "tcc"}),
        ("bundleflower_nir", "lumpkin_ibf_nir_spectra_1mm.csv", "data", {}),
        ("bundleflower_nir", "lumpkin_ibf_nir_spectra_10mm.csv", "data_10mm", {}),
    ],
)
def test_published_files_match_their_tidy_tables(shared, folder, original, tidy, traits):
    table = read_table(shared / "data/tables" / folder / "original" / original)
    expected = pd.read_csv(shared / "data/tables" / folder / f"{tidy}.csv.gz")
    if key := table.find("Sampleid") or table.find("Sample Name"):
        expected = expected.set_index("id").loc[table.labels(key)]
    bands = expected.filter(regex=r"^[\d.]+$")
    np.testing.assert_allclose(table.bands.wavelengths, bands.columns.astype(float), rtol=5e-6)  # six digits
    np.testing.assert_allclose(table.spectra, bands, rtol=5.1e-6)
    for theirs, ours in traits.items():
        np.testing.assert_allclose(table.numbers(theirs), expected[ours], rtol=5.1e-6)
