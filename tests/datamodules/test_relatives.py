"""The group that is used when none is named."""

import numpy as np
import pandas as pd
import pytest

from hsinet import InputError
from hsinet.data.columns import RELATIVES, REPEATS, role_of_header
from hsinet.datamodules.table import TableDataModule

ROW = np.arange(72)


def study(columns, target="y", **flags):
    values = np.random.default_rng(0).normal(size=(len(ROW), 4))
    table = pd.DataFrame(values, columns=["y", "400", "500", "600"]).assign(**columns)
    data = TableDataModule(table, target=target, **flags)
    data.setup()
    return data.study


def test_headers_as_people_write_them():
    grouping = (
        "Family ID|fam_no|FAMILY|familyid|ID_family|Half-sib family|Family (OP)|Tree No.|tree#|mother_tree"
        "|germplasmName|Name of variety|Genotypes|inbred line|CloneID|Accession number|cultivar|家系"
    )
    others = (
        "tree_height|family_mean|trees per family|n_trees|baseline|scan_line|famine|planting|id|block|street"
    )
    assert [name for name in grouping.split("|") if role_of_header(name) not in (*RELATIVES, *REPEATS)] == []
    assert [name for name in others.split("|") if role_of_header(name) in (*RELATIVES, *REPEATS)] == []


@pytest.mark.parametrize(
    ("columns", "used"),
    [
        ({"Family ID": ROW // 6}, "Family ID"),
        ({"tree": ROW % 6, "family": ROW // 6}, "family"),
        ({"clone": ROW // 2, "fam_no": ROW // 6, "provenance": ROW // 12}, "fam_no"),
        ({"family": ROW // 6, "mother": 1 + ROW // 12}, "mother"),
        ({"variety": ROW // 36, "tree": ROW // 3}, "tree"),
        ({"line": ROW, "CV": np.sqrt(ROW // 1.2 + 0.5), "family": None}, None),
        ({"family": "F1"}, None),
        ({"id": ROW // 3, "sample": ROW % 3}, None),
    ],
)
def test_the_column_that_is_used(columns, used):
    found = study(columns)
    assert found.group_column == used
    if used:
        assert any(f"{used!r} is used" in note for note in found.table.notes)
        for fold in found.folds:
            assert not set(columns[used][fold.train]) & set(columns[used][~fold.train])


def test_a_target_or_its_twin_is_not_the_group():
    names = np.array(list("ABCD"))[ROW // 18]
    assert (
        study({"variety": names, "variety_code": ROW // 18, "tree": ROW // 3}, "variety").group_column
        == "tree"
    )


def test_few_families_make_few_folds():
    assert [np.flatnonzero(~fold.train).size for fold in study({"family": ROW // 24}).folds] == [24] * 3


@pytest.mark.parametrize(
    ("columns", "used", "note"),
    [
        ({"genotype": 1 + ROW // 6, "variety": 1 + ROW % 6}, "genotype", "'genotype' is used"),
        ({"family": np.where(ROW < 20, 1 + ROW // 4, np.nan)}, "family", "52 rows have no 'family'"),
        ({"variety": np.array(["AA", "Aa", "b", "Mean"])[ROW % 4]}, "variety", "'variety' is used"),
        ({"family": ROW // 36}, None, "fewer than three values"),
        ({"family": ROW // 36, "id": ROW // 2}, None, "fewer than three values"),
    ],
)
def test_a_guess_refuses_nothing_and_leaves_out_no_row(columns, used, note):
    found = study(columns)
    assert found.group_column == used and len(found.table) == len(ROW)
    assert any(note in each for each in found.table.notes)


def test_a_tree_stays_whole_where_its_family_is_not_known():
    tree = 1 + ROW // 3
    found = study({"family": np.where((ROW < 36) & (ROW % 3 > 0), 1 + ROW // 9, np.nan), "tree": tree})
    assert (pd.Series(found.groups).groupby(tree).nunique() == 1).all() and len(set(found.groups)) == 4 + 12


@pytest.mark.parametrize("flags", [{"fold": "year"}, {"test": "year=1"}])
def test_own_folds_may_cut_only_a_group_that_was_not_named(flags):
    columns = {"family": ROW // 6, "year": ROW % 2}
    found = study(columns, **flags)
    assert found.group_column is None
    assert any(
        "12 of its groups have both training rows and held-out rows" in note for note in found.table.notes
    )
    with pytest.raises(InputError, match="family '0'"):
        study(columns, group="family", **flags)


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"id": ROW // 2, "set": ROW % 2}, {"test": "set=1"}, "its id"),
        ({"set": ROW % 2}, {"test": {"set": [0, 1]}}, "leaves none"),
        ({"set": ROW % 2}, {"test": "set=2"}, "'set' holds '0', '1'"),
        ({"set": ROW % 2}, {"test": "set=1", "fold": "set"}, "Leave one of them out"),
        ({"set": ROW % 2, "y": np.where(ROW % 2, np.nan, ROW)}, {"test": "set=1"}, "none of the rows"),
    ],
)
def test_a_test_set_that_cannot_be_honest_is_refused(columns, flags, message):
    with pytest.raises(InputError, match=message):
        study(columns, **flags)
