"""Pedigrees and marker files, as people have them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hsinet
from hsinet.breeding.relatives import markers
from hsinet.breeding.relatives.markers import read_markers
from hsinet.errors import InputError

CALLS = np.random.default_rng(0).integers(3, size=(12, 9))
NAMES = [f"L{line}" for line in range(12)]
GAP = np.arange(CALLS.size).reshape(CALLS.shape) % 13 == 0


def written(folder, coding, missing="NA", **options):
    cells = np.where(GAP, missing, np.array(coding.split())[CALLS])
    frame = pd.DataFrame(cells, pd.Index(NAMES, name="id")).add_prefix("X")
    frame.to_csv(folder / "markers.csv", **options)
    return folder / "markers.csv"


def expected():
    calls = np.where(GAP, np.nanmean(np.where(GAP, np.nan, CALLS), 0), CALLS)
    scaled = stats.zscore(calls, ddof=1)
    return pytest.approx(scaled @ scaled.T / 9, abs=2e-5)


@pytest.mark.parametrize(
    ("coding", "missing", "options"),
    [
        ("0 1 2", "NA", {}), ("0 1 2", "", {"sep": ";"}), ("0 1 2", "-9", {"sep": " "}), ("0 1 2", "5", {}),
        ("0 1 2", "-1", {"sep": "\t"}), ("2 1 0", "9", {"index_label": False}), ("-1 0 1", ".", {"quoting": 1}),
        ("0,0 0,5 1,0", "NA", {"sep": ";"}), ("0 2 4", "nan", {"encoding": "utf-16"}), ("AA AG GG", "--", {}),
        ("C/C T/C T/T", "N/N", {"lineterminator": "\r\n"}), ("0/0 0|1 1/1", "./.", {}), ("A R G", "N", {}),
        ("A H B", "-", {}), ("AA AB BB", "NC", {}),
    ],
)  # fmt: skip
def test_every_coding_gives_the_same_relationships(coding, missing, options, tmp_path, monkeypatch):
    monkeypatch.setattr(markers, "_CALLS_AT_ONCE", 40)
    genomic, notes = read_markers(written(tmp_path, coding, missing, **options))
    assert genomic.names.tolist() == NAMES and genomic.relationships == expected()
    assert "8.33% of the calls" in notes[1]


def test_plink_files_row_numbers_and_data_frames(tmp_path):
    frame = pd.read_csv(written(tmp_path, "0 1 2")).assign(flat=1)
    frame.to_csv(tmp_path / "numbered.csv")
    plink = pd.DataFrame(
        {"FID": "a", "IID": frame.id, "PAT": 0, "MAT": 0, "SEX": 1, "PHENOTYPE": frame.index}
    )
    plink.join(frame.iloc[:, 1:]).to_csv(tmp_path / "a.raw", sep=" ", na_rep="NA", index=False)
    for source in (frame, frame.set_index("id"), tmp_path / "numbered.csv", tmp_path / "a.raw"):
        genomic = read_markers(source)[0]
        assert genomic.names.tolist() == NAMES and genomic.relationships == expected()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,a,b\nL1,0,1\nL2,2\n", "row of 'L2' has 1 calls"),
        ("id,a,b\nL1,0,1\nl1,2,0\n", "two rows for 'l1'"),
        ("id,height,b\nL1,23.5,1\nL2,19,0\n", "'L1' has '23.5' at 'height'"),
        ("id,a,b\nL1,0,1\nL2,2,3\n", "3 may be a count or a missing call"),
        ("id,a,b\nL1,AA,1\nL2,AG,2\n", "mixes alleles with numbers"),
        ("id,a,b\nL1,00,01\nL2,11,00\n", "which are no counts"),
        ("id,a,b\nL1,0,1\nL2,1,1\nTotal,1,2\n", "'Total' sums up others"),
        ("Chip 3,,\nid,a,b\nL1,0,1\nL2,1,1\n", "Delete any title"),
        ("id,a,b\nL1,1,1\nL2,1,NA\n", "no marker that differs"),
        ("##fileformat=VCFv4.2\n#CHROM\tPOS\n", "plink --recode A"),
        ("id,a\n" + "L,1\n" * 8001, "over 8,000 rows"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_marker_file_is_refused(text, message, tmp_path):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_markers(tmp_path / "m.csv")


def test_lines_with_one_record_are_ranked_and_those_without_get_predictions(tmp_path, cli):
    table = pd.DataFrame({"line": [*NAMES[:10], "check"], "y": np.r_[CALLS[:10].sum(1), 9]})
    table.to_csv("t.csv", index=False)
    flags = ("blup", "t.csv", "--target", "y", "--group", "line")
    assert "--markers or --pedigree" in cli(*flags).err
    done = cli(*flags, "--markers", written(tmp_path, "0 1 2"), "--out", "run")
    assert done.status == 0 and "lacks 'check'" in done.out + done.err
    values = pd.read_csv("run/individuals.csv").set_index("id")
    assert values.index.tolist() == [*NAMES, "check"] and (values.reliability[["L10", "L11"]] > 0).all()
    assert values.breeding_value[:10].corr(table.set_index("line").y) > 0.9
    assert pd.read_csv("run/variances.csv").term.tolist() == ["additive", "residual"]
    with pytest.raises(InputError, match="lacks 11 of the trial's 11 names"):
        hsinet.blup(table.assign(line="x" + table.line), "y", "line", markers=tmp_path / "markers.csv")


@pytest.fixture
def progeny():
    rng, tree = np.random.default_rng(0), np.arange(60)
    table = pd.DataFrame({"id": tree + 101, "dam": tree % 6 + 1, "sire": np.where(tree % 4, tree % 5 + 7, 0)})
    return table.assign(y=rng.normal(0, 0.6, 7)[table.dam] + rng.normal(size=60))


def test_a_sire_column_a_pedigree_and_separate_numbering_agree(progeny):
    values = hsinet.blup(progeny, "y", "dam", sire="sire").blups.blup.to_numpy()
    assert values.any()
    pedigree = progeny[["id", "dam", "sire"]]
    for table, flags in (
        (progeny, {"pedigree": pedigree[::-1]}),
        (progeny.rename(columns={"sire": "padre"}), {"sire": "padre"}),
        (progeny, {"pedigree": pedigree[:9], "sire": "sire"}),
        (progeny.assign(id=progeny.id - 100), {"sire": "sire"}),
        (progeny.replace({"sire": {0: "OP"}}), {"sire": "sire"}),
        (progeny.drop(columns="id"), {"sire": "sire"}),
    ):
        assert hsinet.blup(table, "y", "dam", **flags).blups.blup.to_numpy() == pytest.approx(
            values, abs=1e-6
        )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(1, 101, 0)], r"'101' is its own ancestor, through '1'"),
        ([(7, 7, 0)], "'7' is its own parent"),
        ([(101, 2, 0)], "'101' has dam '.' in .*, and '.' in"),
        ([(f"a{number}", f"a{number + 1}", 0) for number in range(101)], "over 100 generations"),
    ],
)
def test_loops_and_conflicts_are_refused(rows, message, progeny):
    pedigree = pd.concat([progeny.iloc[:, :3], pd.DataFrame(rows, columns=["id", "dam", "sire"])])
    with pytest.raises(InputError, match=message):
        hsinet.blup(progeny, "y", "dam", pedigree=pedigree)


def test_flags_that_cannot_take_effect_are_refused(progeny):
    for message, flags in {
        "one column each named id, dam and sire": {"pedigree": progeny.set_axis(list("abcd"), axis=1)},
        "one or the other": {"sire": "sire", "markers": progeny},
        "factor=4 has no effect": {"sire": "sire", "overrides": ["heritability.factor=4"]},
        "families in blocks alone": {"sire": "sire", "overrides": ["heritability.interval=within_families"]},
        "--subject id has no effect": {"subject": "id"},
        "two roles": {"fixed": "sire", "random": "sire"},
    }.items():
        with pytest.raises(InputError, match=message):
            hsinet.blup(progeny, "y", "dam", **flags)
