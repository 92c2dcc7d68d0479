"""--where and --encoding, as read_table takes them."""

import gzip

import numpy as np
import pandas as pd
import pytest

from hsinet import InputError, read_table

TEXT = """id;site;year;dose;code;a=b;400;500;600
a;North;2020;0,50;7;x=1;0,1;0,2;0,3
b;north;2021;1,00;007;x=2;0,2;0,2;0,3
c;Süd;2020.0;1;08;x=1;0,3;0,2;0,3
d;;2021;2,5;9;x=2;0,4;0,2;0,3
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "t.csv").write_text(TEXT, encoding="utf-8")
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("Site=NORTH", [0, 1]),
        (["site=Süd", "SITE=north"], [0, 1, 2]),
        (["site=North", "year=2021"], [1]),
        ({"year": 2020}, [0, 2]),
        ({"dose": np.array([0.5, 2.5])}, [0, 3]),
        ("dose=1", [1, 2]),
        ("code=7", [0]),
        ("code=007", [1]),
        ("code=8", [2]),
        ("site=", [3]),
        ("a=b=x=2", [1, 3]),
    ],
)
def test_where_keeps_rows_under_their_numbers(file, where, rows):
    table = read_table(file, where=where)
    assert table.rows.tolist() == rows
    assert table.spectra[:, 0] == pytest.approx((np.array(rows) + 1) / 10)
    assert f"line {rows[0] + 2}" in table.where(0)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (["site=North", "site=West"], "site=West matches no row .* 'North', 'north', 'Süd'"),
        ("site=North,Süd", "Repeat --where"),
        (["dose=0.5", "year=2021"], "meets all of"),
        ("sites=North", "Did you mean 'site'"),
        ("North", "a column and a value"),
    ],
)
def test_a_condition_that_fits_nothing_is_refused(file, where, message):
    with pytest.raises(InputError, match=message):
        read_table(file, where=where)


def test_where_matches_typed_columns():
    days = pd.to_datetime(["2021-05-01", "2021-06-01"])
    frame = pd.DataFrame({"ok": [True, False], "day": days, "dose": np.float32([0.1, 0.2])})
    for where in ("ok=false", {"ok": False}, "day=2021-06-01", "dose=0.2"):
        assert read_table(frame, where=where).rows.tolist() == [1]


def test_where_chooses_among_a_lab_sheets_rows(file):
    lab = pd.DataFrame({"id": list("aabbcc"), "run": [1, 2, 2, 1, 1, 3], "lignin": np.arange(6.0)})
    table = read_table(file, join=lab, where="run=2")
    assert (table.rows.tolist(), table.numbers("lignin").tolist()) == ([0, 1], [1, 2])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("name", "encoding"), [("Peña", "cp1252"), ("湿地松1", "gbk"), ("Łódź", "cp1250")])
def test_text_that_is_not_unicode_needs_its_encoding(file, name, encoding, pack):
    file.write_bytes(pack(TEXT.replace("Süd", name).encode(encoding)))
    with pytest.raises(
        InputError, match=f"line 4 has '{name.encode(encoding).decode('cp1252')}'.*--encoding"
    ):
        read_table(file)
    assert read_table(file, encoding=encoding).labels("site")[2] == name


def test_the_encoding_covers_lab_sheets_and_yields_to_a_mark(file, tmp_path):
    file.write_text(TEXT, encoding="utf-8-sig")
    (tmp_path / "lab.csv").write_bytes("id,family\na,湿地松\nb,火炬松\n".encode("gbk"))
    table = read_table(file, join=tmp_path / "lab.csv", encoding="gbk")
    assert (table.labels("site")[2], table.labels("family")[0]) == ("Süd", "湿地松")


def test_an_encoding_takes_effect_or_is_refused(file):
    file.write_bytes(TEXT.replace("ü", "u").encode("utf-16-le"))
    assert read_table(file, encoding="utf-16-le").labels("site")[2] == "Sud"
    for name in ("klingon", "hex", ""):
        with pytest.raises(InputError, match="is not known"):
            read_table(file, encoding=name)
    with pytest.raises(InputError, match="is for text files"):
        read_table(pd.DataFrame({"id": ["a"]}), encoding="gbk")
