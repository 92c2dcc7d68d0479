import numpy as np
import openpyxl
import pandas as pd
import pytest

from hsinet.breeding.from_table import build_trial
from hsinet.breeding.terms import Terms
from hsinet.errors import InputError
from hsinet.formats.tables import read_table

NAMED, COUNTED = [f"F{i}" for i in range(1, 7)], list(range(1, 7))
BANDS = ["500", "510", "520"]


def families(names, code, count=3, header="family"):
    cells = [*np.repeat(names, 3).tolist(), *[code] * count]
    return read_table(pd.DataFrame({header: cells, "y": np.arange(len(cells)) / 7}))


@pytest.mark.parametrize("names", [NAMED, [101, 102, 205, 310]])
@pytest.mark.parametrize("code", [0, "00", "Unknown", "unk.", "??", "-", "NA", "n.d.", "(blank)", -9, 9999])
def test_an_unknown_mother_is_no_family(names, code):
    table = families(names, code)
    assert build_trial(table, ["y"], Terms("family")).families.tolist() == list(map(str, names))
    assert "Left out 3 rows" in " ".join(table.notes)


@pytest.mark.parametrize(
    ("names", "code"), [(COUNTED, 0), (["EU", "SA", "AF", "OC"], "NA"), ([997, 998], 999)]
)
def test_a_code_that_carries_on_the_other_names_is_a_family(names, code):
    assert families(names, code).groups("family")[-1] == str(code)


def test_zero_is_unknown_in_a_column_of_parents():
    assert families(COUNTED, 0, header="Mother ID").groups("Mother ID")[-1] is None


@pytest.mark.parametrize(
    ("names", "code", "count"), [(COUNTED, 0, 9), ([2, 9, 17, 40], 0, 3), (["Ash", "Elm"], "Mean", 1)]
)
def test_a_name_that_may_be_no_family_is_refused(names, code, count):
    table = read_table(pd.DataFrame({"family": [*[code] * count, *np.repeat(names, 3).tolist()], "y": 1.5}))
    with pytest.raises(InputError, match=f"'{code}' in {count} rows, which may be"):
        table.groups("family")


def trees(total):
    rows = [[f"T{i}", f"F{i // 2}", 20 + i, 0.1, 0.2, 0.3] for i in range(4)]
    return [["id", "family", "y", *BANDS], *rows[:2], total, *rows[2:]]


def save(rows, path):
    if path.suffix == ".csv":
        pd.DataFrame(rows).to_csv(path, header=False, index=False)
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    "label",
    [
        (None, "F0 Average"),
        ("Total F0", "F0"),
        ("Mean", "F0"),
        (None, "Grand Total"),
        (None, "F0 Max"),
        ("SD", None),
    ],
)
def test_totals_between_the_rows_are_left_out(tmp_path, suffix, label):
    table = read_table(save(trees([*label, 20.5, 0.1, 0.2, 0.3]), tmp_path / f"t{suffix}"))
    assert table.numbers("y").tolist() == [20, 21, 22, 23]
    assert "Left out 1 rows of totals" in " ".join(table.notes)


def test_a_total_is_known_by_its_formula(tmp_path):
    table = read_table(save(trees([None, "F0", "=SUBTOTAL(1,C2:C3)"]), tmp_path / "t.xlsx"))
    assert table.ids.tolist() == ["T0", "T1", "T2", "T3"]


@pytest.mark.parametrize(
    "cells",
    [
        ["good", "average", "below average", "poor"],
        ["Zea mays", "Glycine max", "Glycine max", "Zea mays"],
        ["Sum_1", "Sum_2", "Win_1", "Win_2"],
        ["T1_mean", "T2_mean", "T3", "T4"],
        [None, "average", None, None],
    ],
)
def test_a_word_alone_does_not_make_a_total(cells):
    assert len(read_table(pd.DataFrame({"id": list("abcd"), "kind": cells, "y": [1, 2, 3, 4]}))) == 4


def test_a_column_without_any_family_has_no_groups():
    assert families(["?"], None).groups("family").tolist() == [None] * 6
    assert families([0], "unknown").groups("family").tolist() == [None] * 6
