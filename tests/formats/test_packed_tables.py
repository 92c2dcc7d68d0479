import gzip
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from hsinet.errors import InputError
from hsinet.formats.tables import limits, read_table
from hsinet.formats.tables import limits as packed
from hsinet.imaging.masks import read_labels

NUMBER = 'office:value-type="float" office:value="1"'


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "SMALL", 2**20)
    monkeypatch.setattr(limits, "SMALL_SHEETS", 30_000)
    monkeypatch.setattr(packed, "_PIECE", 2**16)


def ods(path, rows):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        body = "".join(
            f'<table:table-row table:number-rows-repeated="{count}">{cells}</table:table-row>'
            for count, cells in rows
        )
        sheet = f'<table:table table:name="S">{body}</table:table>'
        archive.writestr("content.xml", f"<office:spreadsheet>{sheet}</office:spreadsheet>")
    return path


def cell(attributes="", count=1, text=""):
    return f'<table:table-cell table:number-columns-repeated="{count}" {attributes}>{text}</table:table-cell>'


def words(text, count=1):
    return cell('office:value-type="string"', count, f"<text:p>{text}</text:p>")


@pytest.mark.parametrize(
    "rows",
    [
        [(900, cell(NUMBER, 100))],
        [(1, cell(NUMBER)), (900, cell()), (1, cell(count=100) + cell(NUMBER))],
        [(100, words("a" * 2000, 10))],
        [(1, words('<text:s text:c="2000000"/>'))],
    ],
)
def test_repeats_in_an_open_document_are_counted_first(tmp_path, rows):
    with pytest.raises(InputError, match="its size"):
        read_table(ods(tmp_path / "t.ods", rows))


def test_the_empty_cells_that_pad_an_open_document_do_not_count(tmp_path):
    rows = [
        (1, words("a") + words("b") + cell(count=16382)),
        (3, cell(NUMBER, 2)),
        (1048572, cell(count=16384)),
    ]
    assert read_table(ods(tmp_path / "t.ods", rows)).numbers("b").tolist() == [1, 1, 1]


def xlsx(path, rows, texts=""):
    """A workbook whose stated dimensions are one cell."""
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["xl/worksheets/sheet1.xml"] = (
        f'<worksheet><dimension ref="A1"/><sheetData>{rows}</sheetData></worksheet>'
    )
    parts["xl/sharedStrings.xml"] = f"<sst>{texts}</sst>"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ('<row><c r="A1"><v>1</v></c><c r="ZZ900"><v>1</v></c></row>', ""),
        ("<row>" + "<c><v>1</v></c>" * 300 + "</row>" + "<row><c><v>1</v></c></row>" * 300, ""),
        ('<row><c t="s"><v>0</v></c></row>' * 200, f"<si><t>{'a' * 30_000}</t></si>"),
        ("", "<si><t>a</t></si>" * 200_000),
    ],
    ids=["far cell", "cells without places", "one long text in many cells", "many texts"],
)
def test_an_excel_sheet_is_measured_first(tmp_path, rows, texts):
    with pytest.raises(InputError, match="its size"):
        read_table(xlsx(tmp_path / "t.xlsx", rows, texts))


def test_a_gzip_of_repeats_is_refused_and_one_of_measurements_is_read(tmp_path):
    (file := tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,1\n" * 2**19))
    with pytest.raises(InputError, match="200 times its size"):
        read_table(file)
    file.write_bytes(gzip.compress(b"a,b\n" + b"".join(b"%d,1.5\n" % i for i in range(150_000)), 1))
    assert len(read_table(file)) == 150_000


@pytest.mark.parametrize(
    "column",
    [np.zeros(10**6), ["a" * 10_000] * 1000, [[0] * 300_000]],
    ids=["numbers", "texts", "lists"],
)
def test_repeats_in_parquet_are_counted_first(tmp_path, column):
    pyarrow.parquet.write_table(pa.table({"a": column}), tmp_path / "t.parquet", compression="zstd")
    with pytest.raises(InputError, match="its size"):
        read_table(tmp_path / "t.parquet")


def test_an_array_that_states_more_than_it_holds_is_refused(tmp_path):
    with (tmp_path / "labels.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<i8", "fortran_order": False, "shape": (10**6, 10**6)}
        )
    with pytest.raises(InputError, match="not a plain NumPy array"):
        read_labels(tmp_path / "labels.npy")
