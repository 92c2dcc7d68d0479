import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsinet.errors import InputError
from hsinet.formats.atomic import atomic_write
from hsinet.formats.tables import read_table, write, write_table

TEXTS = ["=1+1", "+a", "-a", "@a", "'=b", "'c", "-1.5", 'a,"b"\nc', "007", "Peña"]


@pytest.mark.parametrize("suffix", write.SUFFIXES)
def test_text_and_every_digit_come_back(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(write, "_CELLS_AT_ONCE", 12)
    values = np.random.default_rng(0).normal(size=(len(TEXTS), 3)) * [1, 1e-300, 1e300]
    values[0, 0] = np.nan
    frame = pd.DataFrame(values, columns=[500, 510, 520]).assign(**{"=name": TEXTS, "n": range(len(TEXTS))})
    write_table(frame, path := tmp_path / f"t{suffix}")
    table = read_table(path)
    assert table.facts["=name"].tolist() == TEXTS
    np.testing.assert_array_equal(table.spectra, values)
    assert table.numbers("n").tolist() == list(range(len(TEXTS)))


@given(st.lists(st.text("ab'=+-@ 1.,\t\n\"", min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_no_cell_starts_a_formula(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "formulas.csv"
    write_table(pd.DataFrame({"-x": range(len(texts)), "t": texts, "y": -1.5}), path)
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header[0] == "'-x"
    for _, text, y in rows:
        assert y == "-1.5"
        assert text.lstrip()[0] not in "=+-@" or np.isfinite(float(text))
    assert read_table(path).facts["t"].str.strip().tolist() == [text.strip() for text in texts]


def test_a_workbook_holds_text_not_formulas(tmp_path):
    write_table(pd.DataFrame({"=a": ["=1+1"]}), tmp_path / "t.xlsx")
    assert [cell.data_type for cell in openpyxl.load_workbook(tmp_path / "t.xlsx").active["A"]] == ["s", "s"]


def test_pandas_reads_back_the_same_types(tmp_path):
    frame = pd.DataFrame({"flag": [True, False], "n": [1, 2], "text": ["a", None], "x": [0.5, np.nan]})
    write_table(frame, tmp_path / "t.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "t.csv"), frame)


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"should end in .csv"):
        write_table(pd.DataFrame({"a": [1]}), tmp_path / "t.doc")


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    (path := tmp_path / "t.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
