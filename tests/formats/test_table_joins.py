import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsinet.errors import InputError
from hsinet.formats.tables import read_table


def frame(**columns):
    return pd.DataFrame(columns)


def assert_values(table, name, expected):
    np.testing.assert_array_equal(table.numbers(name), np.array(expected, dtype=float))


@given(st.lists(st.integers(0, 12), min_size=1), st.sets(st.integers(0, 12)))
def test_a_join_equals_that_of_pandas(scanned, assayed):
    scans = frame(id=[f"t{i}" for i in scanned])
    sheet = pd.DataFrame([(f"t{i}", i / 2) for i in {scanned[0], *assayed}], columns=["id", "y"])
    assert_values(read_table(scans, join=sheet), "y", scans.merge(sheet, how="left")["y"])


def test_unmatched_and_duplicate_ids_are_reported():
    table = read_table(frame(id=["a1", "007", None]), join=frame(ID=["A1 ", "a1", "8", None], y=[1, 1, 2, 3]))
    assert_values(table, "y", [1, None, None])
    notes = " ".join(table.notes)
    assert (
        "1 of 3 rows matched. Not in the sheet: '007'. Only in the sheet: '8'. Duplicate in the sheet"
        in notes
    )


def test_leading_zeros_count_only_where_one_file_has_both_spellings():
    scans = frame(id=["007", "L08", "09", "009", "1.05"])
    table = read_table(scans, join=frame(id=["7", "l8", "9", "1.5"], y=[1, 2, 3, 4]))
    assert_values(table, "y", [1, 2, None, None, None])
    assert "leading zeros" in " ".join(table.notes)


def test_conflicting_duplicates_are_refused_only_where_used():
    sheet = frame(id=["a", "a", "b"], same=["1.50", "1.5", "2"], split=[None, 4, 5], y=[1, 2, 3])
    table = read_table(frame(id=["a", "b"]), join=sheet)
    assert_values(table, "same", [1.5, 2])
    assert_values(table, "split", [4, 5])
    assert_values(table.take([1]), "y", [3])
    with pytest.raises(InputError, match="row 0 and row 1 share the id 'a', with '1' and '2' as 'y'"):
        table.numbers("y")


def test_a_column_in_both_is_filled_in_or_refused():
    table = read_table(
        frame(id=["a", "b"], family=["007", "2"], y=[1, None]),
        join=[frame(id=["b", "a"], Family=["2", "7"], y=[2, 1])],
    )
    assert_values(table, "y", [1, 2])
    with pytest.raises(InputError, match=r"'family' of 'a' is '007' in .* but '7' in"):
        table.labels("family")


def test_a_stray_word_is_found_in_the_sheet_it_came_from(tmp_path):
    (tmp_path / "lab.csv").write_text("id;y\nb;<0,1\na;1,5\n")
    table = read_table(frame(id=["a", "b"]), join=tmp_path / "lab.csv")
    assert_values(table.take([0]), "y", [1.5])
    with pytest.raises(InputError, match=r"lab.csv, line 2 \(id 'b'\): 'y' holds '<0,1'"):
        table.numbers("y")


def test_repeat_scans_find_their_sample_and_share_its_id():
    table = read_table(frame(id=["a_1", "a_2", "b", "c_1"]), join=frame(id=["a", "b"], y=[1, 2]))
    assert_values(table, "y", [1, 1, 2, None])
    assert table.ids.tolist() == ["a", "a", "b", "c"]


def test_a_sheet_that_names_whole_ids_is_never_matched_by_their_start():
    table = read_table(frame(id=["a_1", "a_2", "a_3"]), join=frame(id=["a", "a_1"], y=[1, 2]))
    assert_values(table, "y", [2, None, None])


def test_a_second_key_that_both_files_have():
    scans = frame(id=["a", "b"], plot=[2, 1])
    table = read_table(scans, id="id=plot", join=[frame(id=["b"], y=[5]), frame(plot=[1, 2], block=[7, 8])])
    assert_values(table, "block", [8, 7])
    assert table.ids.tolist() == ["a", "b"]


def test_spectra_may_be_in_the_joined_file():
    spectra = pd.DataFrame([["b", 1, 2, 3]], columns=["id", 500, 510, 520])
    table = read_table(frame(id=["a", "b"]), join=spectra)
    np.testing.assert_array_equal(table.spectra, [[np.nan] * 3, [1, 2, 3]])


@pytest.mark.parametrize(
    ("scans", "sheet", "message"),
    [
        (frame(tree=["a"]), frame(Tree=["a"]), "needs --id.* shares 'tree'"),
        (frame(id=["a"]), frame(id=["b"]), r"\('a'\) is among .*\('b'\)"),
        (
            frame(id=[1, 2]),
            frame(row=[1, 2], y=[0.5, 0.7]),
            "'row' matches the ids of 2 of 2 rows.*--id id=row",
        ),
        (frame(id=["a"]), frame(y=[1]), "Its columns are 'y'"),
    ],
)
def test_a_join_without_a_key_says_how_to_give_one(scans, sheet, message):
    with pytest.raises(InputError, match=message):
        read_table(scans, join=sheet)


def test_the_published_bundleflower_files_join_into_the_tidy_table(shared):
    folder = shared / "data/tables/bundleflower_nir"
    scans, *sheets = (next(folder.glob(f"original/*{part}*")) for part in ("_1mm", "chem", "yield", "layout"))
    with pytest.raises(InputError, match="--id 'Sample Name=plots'"):
        read_table(scans, id="Sample Name", join=sheets)
    table = read_table(scans, id="Sample Name=plots", join=sheets)
    tidy = pd.read_csv(folder / "data.csv.gz", index_col="id").loc[table.labels("Sample Name")]
    assert table.labels("trts").tolist() == tidy["accession"].tolist()
    assert table.ids.tolist() == [f"LMP-{plot}" for plot in tidy["plot"]]
    for theirs, ours in (
        ("crude_protein_pct", "protein"),
        ("forage_yield_kg_ha", "forage_yield"),
        ("block",) * 2,
    ):
        np.testing.assert_allclose(table.numbers(theirs), tidy[ours], rtol=5.1e-6)


TREES = [f"F{tree // 3 + 1}_{tree + 1}" for tree in range(12)]
SCANS = [f"S{sample}_{scan}" for sample in range(1, 5) for scan in (1, 2, 3)]


@pytest.mark.parametrize(
    ("ids", "sheet_ids", "rows"),
    [
        (TREES, range(12, 0, -1), range(11, -1, -1)),
        ([tree[1:] for tree in TREES], range(1, 13), range(12)),
        (range(1, 13), TREES, range(12)),
        (SCANS, range(1, 6), np.repeat(range(4), 3)),
        (["LMP-102", "LMP-101"], [101, 102, 103], [1, 0]),
        ([102, 101], ["LMP-101", "LMP-102", "LMP-103"], [1, 0]),
        (["102_1", "102_2"], ["LMP-101", "LMP-102", "LMP-103"], [1, 1]),
    ],
)
def test_part_of_an_id_matches_where_it_has_one_reading(ids, sheet_ids, rows):
    assert_values(read_table(frame(id=ids), join=frame(id=sheet_ids, y=range(len(sheet_ids)))), "y", rows)


@pytest.mark.parametrize(
    ("ids", "sheet_ids", "message"),
    [
        (TREES, range(1, 10), "'F1_2' may be a scan of sample '1', or be sample '2'"),
        (TREES, range(1, 5), "may be a scan"),
        (SCANS, range(1, 13), "may be a scan"),
        ([1, 2], ["A-1", "B-1", "A-2"], "is among"),
        (["A-1", "A-2"], ["B-1", "B-2"], "is among"),
    ],
)
def test_part_of_an_id_with_two_readings_is_refused(ids, sheet_ids, message):
    with pytest.raises(InputError, match=message):
        read_table(frame(id=ids), join=frame(id=sheet_ids, y=1))


TRAYS = frame(
    id=["T1_A1", "T1_A11", "T11_A1", "T2_B2"], tray=["T1", "T1", "T11", "T2"], well=["A1", "A11", "A1", "B2"]
)
LAYOUT = frame(tray=["T11", "T1", "T1", "T2"], well=["A1", "A11", "A1", "A1"], y=[3, 2, 1, 9])


@pytest.mark.parametrize(
    ("table", "sheet", "id"),
    [
        (TRAYS, LAYOUT, "tray:well"),
        (TRAYS[["id"]], LAYOUT, "tray:well"),
        (TRAYS.drop(columns="id"), LAYOUT, "Tray:Well"),
        (TRAYS, LAYOUT.assign(well=["a01", "a11", "a01", "a01"], id=list("wxyz")), "tray:well"),
        (TRAYS, LAYOUT.assign(tray=["11.0", "1.0", "1.0", "2.0"]), "tray:well"),
        (TRAYS, LAYOUT.set_axis(["plate", "position", "y"], axis=1), "tray:well=plate:position"),
        (TRAYS, LAYOUT.drop(columns="well").assign(row="A", col=[1, 11, 1, 1]), "tray:well=tray:row:col"),
    ],
)
def test_a_layout_sheet_joins_on_two_columns(table, sheet, id):
    joined = read_table(table, join=sheet, id=id)
    assert_values(joined, "y", [1, 2, 3, None])
    assert joined.ids.tolist() == TRAYS["id"].tolist()
    assert joined.labels("tray").tolist()[:3] == ["T1", "T1", "T11"]


def test_a_layout_sheet_that_is_joined_on_one_column_names_both():
    for id in (None, "well"):
        with pytest.raises(InputError, match="add --id tray:well"):
            read_table(TRAYS, join=LAYOUT, id=id).numbers("y")
    with pytest.raises(InputError, match="joined DataFrame has no column 'well'"):
        read_table(TRAYS, join=LAYOUT.drop(columns="well"), id="tray:well")
    with pytest.raises(InputError, match="no column 'wel'"):
        read_table(TRAYS, id="tray:wel")


WELLS = pd.DataFrame({"tray": [1, 1, 2, 2], "well": ["A1", "A2", "A1", "A2"]})


@pytest.mark.parametrize(
    "text",
    [
        "tray,well,mass\nT1,A-01,1\nT1,a 2,2\nT2,A1,3\nT2,A2,4\n",
        "tray,well,mass\n2,A1,3\n,A2,4\n1,A1,1\n,A2,2\n",  # merged cells, saved as CSV
    ],
)
def test_a_layout_sheet_may_be_written_in_several_ways(text, tmp_path):
    (tmp_path / "layout.csv").write_text(text)
    joined = read_table(WELLS, id="tray:well", join=tmp_path / "layout.csv")
    assert joined.numbers("mass").tolist() == [1, 2, 3, 4]


def test_a_numbered_well_is_not_taken_for_a_scan_number():
    scans = pd.DataFrame({"tray": 1, "well": [1, 2, 3]})
    with pytest.raises(InputError, match="Write the ids the same way"):
        read_table(scans, id="tray:well", join=scans.assign(tray="B", mass=[1, 2, 3]))
