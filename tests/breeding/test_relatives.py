"""Pedigrees and marker files, as people have them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hsinet
from hsinet.breeding.relatives import marker_files
from hsinet.breeding.relatives.kinship import read_kinship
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
    monkeypatch.setattr(marker_files, "_CALLS_PER_CHUNK", 40)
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
        ("id,a,b\nL1,0,1\nL2,2\n", "row of 'L2' has 2 cells"),
        ("id,a,b\nL1,0,1\nl1,2,0\n", "two rows for 'l1'"),
        ("id,height,b\nL1,23.5,1\nL2,19,0\n", "'L1' has '23.5' at 'height'"),
        ("id,a,b\nL1,0,1\nL2,2,3\n", "3 may be a count or a missing call"),
        ("id,a,b\nL1,AA,1\nL2,AG,2\n", "'L1' has 1 at 'b'"),
        ("id,a,b\nL1,00,01\nL2,11,00\n", "'L2' has 11 at 'a'"),
        ("*,*,p1,p1\nAlleleID,CallRate,L1,L2\n100|F,1,0,2\n101|F,1,1,0\n", "is a DArT report"),
        ("F1 L1 0 0 1 -9" + " A C" * 9 + "\nF1 L2 0 0 1 -9" + " A A" * 9, "PLINK .ped"),
        ("id,a,b\nL1,1,1\nL2,1,NA\n", "no marker that differs"),
        ("##fileformat=VCFv4.2\n#CHROM\tPOS\n", "no marker calls"),
        ("id,a\n" + "L,1\n" * 8001, "over 8,000 individuals"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_marker_file_is_refused(text, message, tmp_path):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_markers(tmp_path / "m.csv")


WIDE = np.random.default_rng(1).integers(3, size=(30, 40))
LINES = [f"L-{line}" for line in range(30)]
GENOMIC = stats.zscore(WIDE, ddof=1) @ stats.zscore(WIDE, ddof=1).T / 40


@pytest.mark.parametrize("coding", ["0 1 2", "-1 0 1", "0 2 4", "AA AG GG", "A H B", "0 0.5 1"])
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("sex", [1, 2]),
        ("Geschlecht", ["male", "female"]),
        ("family", [0, 1]),
        ("x7", range(12)),
        ("dbh", [23.5, 19]),
    ],
)
def test_a_column_that_is_no_marker_is_named_and_left_out(coding, name, cells):
    frame = pd.DataFrame(np.array(coding.split())[WIDE], LINES).add_prefix("snp")
    frame.insert(len(name) % 2 * 40, name, np.resize(cells, 30))
    genomic, notes = read_markers(frame)
    assert genomic.relationships == pytest.approx(GENOMIC, abs=2e-5)
    assert f"no marker calls, and are left out: {name!r}" in notes[1]


@pytest.mark.parametrize(
    ("coding", "stray"),
    [("-1 0 1", "2"), ("0 1 2", "3"), ("0 1 2", "22"), ("0 1 2", "AG"), ("0 1 2", "0.3"), ("AA AG GG", "0")],
)
def test_a_stray_call_is_named_and_counts_as_missing(coding, stray):
    frame = pd.DataFrame(np.array(coding.split(), object)[WIDE], LINES).add_prefix("snp")
    frame.loc["L-5", "snp7"] = "NA"
    expected = read_markers(frame)[0].relationships
    frame.loc["L-5", "snp7"] = stray
    genomic, notes = read_markers(frame)
    assert (
        genomic.relationships == pytest.approx(expected) and "'L-5' has" in notes[1] and "'snp7'" in notes[1]
    )


def test_imputed_fractions_may_overshoot():
    calls = WIDE + np.random.default_rng(0).normal(0, 0.05, WIDE.shape)
    scaled = stats.zscore(calls, ddof=1)
    assert read_markers(pd.DataFrame(calls, LINES))[0].relationships == pytest.approx(
        scaled @ scaled.T / 40, abs=2e-5
    )


def test_plinks_dominance_columns_are_left_out(tmp_path):
    columns = {"FID": 1, "IID": LINES, "PAT": 0, "MAT": 0, "SEX": 1, "PHENOTYPE": -9}
    for marker, calls in enumerate(WIDE.T):
        columns |= {f"rs{marker}_A": calls, f"rs{marker}_HET": calls % 2}
    pd.DataFrame(columns).to_csv(tmp_path / "a.raw", sep=" ", index=False)
    for source in (tmp_path / "a.raw", pd.DataFrame(columns)):
        genomic, notes = read_markers(source)
        assert genomic.relationships == pytest.approx(GENOMIC, abs=2e-5) and "'rs0_HET'" in notes[1]


MATRIX = pd.DataFrame(GENOMIC, LINES, LINES)
LOWER = np.tri(30, dtype=bool)
RAGGED = "".join(
    "\t".join([name, *map(str, GENOMIC[row, : row + 1])]) + "\n" for row, name in enumerate(LINES)
)
LAYOUTS = {
    "square": MATRIX.to_csv(),
    "title": "Kinship, May 2024;;\n" + MATRIX.to_csv(sep=";"),
    "other order": MATRIX[LINES[::-1]].to_csv(sep=";", decimal=","),
    "R": MATRIX.rename(columns=lambda name: name.replace("-", "."))
    .iloc[:, ::-1]
    .to_csv(sep=" ", index_label=False, quoting=2),
    "unnamed columns": MATRIX.set_axis([f"V{place}" for place in range(30)], axis=1).to_csv(),
    "numbered rows": MATRIX.reset_index().to_csv(),
    "unnamed rows": MATRIX.to_csv(index=False),
    "TASSEL": "##Matrix_Type=Centered_IBS\n30\n" + MATRIX.to_csv(sep="\t", header=False),
    "lower": MATRIX.where(LOWER).to_csv(),
    "upper": MATRIX.where(LOWER.T).to_csv(na_rep="NA"),
    "lower beside zeros": MATRIX.where(LOWER, 0).to_csv(),
    "ragged": RAGGED,
    "ragged under a header": "\t".join(["id", *LINES]) + "\n" + RAGGED,
    "pairs": MATRIX.where(LOWER).stack().dropna().to_csv(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_kinship_matrix_is_read_as_programs_write_it(layout, tmp_path):
    (tmp_path / "k.txt").write_text(LAYOUTS[layout])
    for read in (read_kinship,) if layout == "pairs" else (read_kinship, read_markers):
        genomic, notes = read(tmp_path / "k.txt")
        assert genomic.names.tolist() == LINES and genomic.relationships == pytest.approx(GENOMIC, abs=2e-5)
        assert ("used as --kinship" in notes[0]) == (read is read_markers)


def test_a_kinship_matrix_gives_the_fit_of_its_markers(cli):
    rng = np.random.default_rng(0)
    calls = pd.DataFrame(WIDE[:, :12], LINES)  # fewer markers than lines, so the matrix is singular
    scaled = stats.zscore(calls.to_numpy(), ddof=1)
    matrix = pd.DataFrame(scaled @ scaled.T / 12, LINES, LINES)
    table = pd.DataFrame({"line": LINES[:25] * 2, "site": np.repeat(["N", "S"], 25)})
    table["y"] = np.tile(scaled[:25].sum(1), 2) + rng.normal(0, 2, 50)
    flags = {"table": table, "target": "y", "group": "line", "site": "site"}
    expected = hsinet.select(**flags, markers=calls)
    values = expected.ranking.set_index("group").y
    shuffled = matrix.sample(frac=1, random_state=0)
    for kinship, tolerance in (
        (matrix, 1e-4),
        (shuffled.reset_index(), 1e-4),
        (matrix.round(3), 0.02),
        (matrix / 2, 1e-3),
    ):
        result = hsinet.select(**flags, kinship=kinship)
        assert result.ranking.set_index("group").y[LINES].to_numpy() == pytest.approx(
            values[LINES], abs=tolerance
        )
        assert result.components.h2[0] == pytest.approx(expected.components.h2[0], abs=0.01)
    table.to_csv("t.csv", index=False)
    matrix.to_csv("k.csv")
    done = cli(
        "select",
        *[
            "t.csv",
            "--target",
            "y",
            "--group",
            "line",
            "--site",
            "site",
            "--kinship",
            "k.csv",
            "--out",
            "run",
        ],
    )
    assert "related by the kinship matrix" in done.out
    assert pd.read_csv("run/sources.csv").kinship[0] == pytest.approx(expected.sources.markers[0], abs=1e-4)


@pytest.mark.parametrize(
    ("cells", "value", "message"),
    [
        ([(2, 5)], 0.9, "'L-2' and 'L-5' differs"),
        ([(2, 5), (5, 2)], 25, "'L-2' and 'L-5' is impossibly large"),
        ([(2, 5), (5, 2)], np.nan, "'L-2' and 'L-5' is missing"),
        ([(3, 3)], 0, "'L-3' to itself"),
        ([(3, 4)], "high", "'L-3' has 'high'"),
    ],
)
def test_a_faulty_kinship_matrix_is_refused(cells, value, message):
    matrix = MATRIX.astype(object)
    for cell in cells:
        matrix.iloc[cell] = value
    with pytest.raises(InputError, match=message):
        read_kinship(matrix)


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
        "a model takes only one": {"sire": "sire", "markers": progeny},
        "factor=4 has no effect": {"sire": "sire", "overrides": ["heritability.factor=4"]},
        "families in blocks alone": {"sire": "sire", "overrides": ["heritability.interval=within_families"]},
        "--subject id has no effect": {"subject": "id"},
        "two roles": {"fixed": "sire", "random": "sire"},
    }.items():
        with pytest.raises(InputError, match=message):
            hsinet.blup(progeny, "y", "dam", **flags)


def open_pollinated(mothers, seed=0, trees=8):
    """Trees numbered from 1, in a random order of their mothers."""
    rng = np.random.default_rng(seed)
    family = rng.permutation(np.repeat(np.arange(len(mothers)), trees))
    y = rng.normal(0, 0.35, len(mothers))[family] + rng.normal(size=len(family))
    return pd.DataFrame(
        {"id": np.arange(len(y)) + 1, "mother": np.array(mothers)[family], "sire": "OP", "y": y}
    )


def group_effects(table, **flags):
    return hsinet.blup(table, "y", "mother", **flags).blups.blup.to_numpy()


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_pedigree_of_the_mothers_gives_the_model_of_single_trees(has_ids):
    table = open_pollinated(LINES).assign(id=lambda rows: "T" + rows.id.astype(str))
    table = table if has_ids else table.drop(columns="id")
    pedigree = pd.DataFrame({"id": LINES, "dam": [f"G{line // 3}" for line in range(30)], "sire": None})
    flags = {"pedigree": pedigree, "overrides": ["unit=individuals", "keep=20"]}
    found = hsinet.select(table.drop(columns="sire"), "y", "mother", **flags)
    expected = hsinet.select(table, "y", "mother", sire="sire", **flags)
    assert 0.1 < found.components.h2[0] == pytest.approx(expected.components.h2[0], abs=1e-4)
    assert found.ranking.id.tolist() == expected.ranking.id.tolist()
    assert found.metrics["status_number"] == pytest.approx(expected.metrics["status_number"])
    assert found.metrics["relatedness"] == pytest.approx(expected.metrics["relatedness"])
    ours, theirs = (result.individuals.set_index("id").sort_index() for result in (found, expected))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("header", "calls", "factor"),
    [
        ("Mother tree", WIDE, 4), ("family", WIDE, 4), ("clone", WIDE, 1), ("entry", WIDE, 1),
        ("code", WIDE // 2 * 2, 1), ("code", WIDE, None), ("family", WIDE // 2 * 2, None),
    ],
)  # fmt: skip
def test_genotyped_groups_are_mothers_or_clones_as_the_input_tells(header, calls, factor):
    table = open_pollinated(LINES)[["mother", "y"]].rename(columns={"mother": header})
    flags = {"table": table, "target": "y", "group": header, "markers": pd.DataFrame(calls, LINES)}
    if factor is None:
        with pytest.raises(InputError, match=r"half-sibs, with that parent, set heritability\.factor=4"):
            hsinet.blup(**flags)
    result = hsinet.blup(**flags, overrides=[] if factor else ["heritability.factor=4"])
    genetic, residual = result.variances.variance
    assert 0 < result.components.h2[0] == pytest.approx((factor or 4) * genetic / (genetic + residual))
    assert len(result.individuals) == (30 if factor == 1 else 270)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("given", ["sire", "trees' pedigree", "mothers' pedigree"])
def test_trees_are_not_taken_for_mothers_with_the_same_numbers(seed, given):
    mothers = np.sort(np.random.default_rng(seed).choice(np.arange(1, 400), 30, replace=False))
    table = open_pollinated(mothers, seed)

    def effects(table, **flags):
        if given == "trees' pedigree":
            return group_effects(table, pedigree=table[["id", "mother", "sire"]], **flags)
        if given == "mothers' pedigree":
            flags["pedigree"] = pd.DataFrame({"id": mothers, "dam": 900 + mothers % 7, "sire": None})
        return group_effects(table, sire="sire", **flags)

    expected = pytest.approx(effects(table.assign(id=table.id + 1000)), abs=1e-6)
    assert effects(table, numbering="separate") == expected
    try:
        assert effects(table) == expected
    except InputError as error:
        assert "--numbering separate" in str(error) and given != "mothers' pedigree"


def test_generations_in_one_series_of_numbers_need_no_flag(shared):
    table = open_pollinated(np.arange(1, 31)).assign(id=lambda rows: rows.id + 30)
    table.loc[120:, "mother"] += 40
    named = table.assign(id="T" + table.id.astype(str), mother="T" + table.mother.astype(str))
    assert group_effects(table, sire="sire") == pytest.approx(group_effects(named, sire="sire"))
    folder = shared / "data/trials/gryphon"
    flags = {"id": "animal", "pedigree": folder / "gryphonped.csv", "ignore": ["byear", "sex"]}
    by_mother, by_animal = (
        hsinet.blup(folder / "gryphon.csv", "bwt", group, **flags).components.h2[0]
        for group in ("mother", "animal")
    )
    assert by_mother == pytest.approx(by_animal, abs=1e-5)
    sired = pd.read_csv(folder / "gryphonped.csv").merge(
        pd.read_csv(folder / "gryphon.csv")[["animal", "bwt"]], left_on="id", right_on="animal"
    )
    notes = hsinet.blup(sired.drop(columns="animal"), "bwt", "mother", sire="father").notes
    assert any("trees are also parents" in note for note in notes)


def test_numbered_markers_are_of_the_trees_or_of_the_mothers_as_they_fit():
    table = open_pollinated(np.arange(1, 31), trees=4)
    calls = pd.DataFrame(
        np.random.default_rng(0).integers(3, size=(200, 40)), pd.Index(range(1, 201), name="id")
    )

    def meaning(count, **flags):
        return hsinet.blup(table, "y", "mother", markers=calls[:count], **flags).trial.model.group_is

    assert (meaning(30), meaning(120)) == ("family", "members")
    assert (meaning(200, numbering="separate"), meaning(200, numbering="shared")) == ("family", "members")
    with pytest.raises(InputError, match="both ids and values of 'mother'"):
        meaning(200)


@pytest.mark.parametrize("flag", ["markers", "kinship", "pedigree"])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("{:03}", "{}"), ("L{}", "l{:02}"), ("LMP-{}", "{}"), ("{}", "X{}")]
)
def test_names_are_matched_as_a_lab_sheets_are(flag, ours, theirs):
    table = pd.DataFrame({"line": [ours.format(line + 1) for line in range(25)], "y": WIDE[:25].sum(1)})

    def fit(form):
        names = [form.format(line + 1) for line in range(30)]
        files = {
            "markers": pd.DataFrame(WIDE, names),
            "kinship": pd.DataFrame(GENOMIC, names, names),
            "pedigree": pd.DataFrame({"id": names, "dam": [None] * 5 + names[:5] * 5, "sire": None}),
        }
        return hsinet.blup(table, "y", "line", **{flag: files[flag]})

    found, expected = fit(theirs), fit(ours)
    pd.testing.assert_frame_equal(found.blups, expected.blups)
    assert len(found.individuals) == 30 and set(table.line) < set(found.individuals.id)
    assert f"--{flag} matches 25 of 25 groups ({table.line[0]!r} as {theirs.format(1)!r})." in found.notes


def test_a_pedigree_of_the_trees_may_lack_their_prefix():
    table = open_pollinated(LINES).assign(sire=["S1", "S2", "S3"] * 80)
    pedigree = table[["id", "mother", "sire"]]
    found = group_effects(table.assign(id="T" + table.id.astype(str)), pedigree=pedigree)
    assert found == pytest.approx(group_effects(table, sire="sire"), abs=1e-6)


def test_a_pedigree_beside_a_sire_column_is_counted_or_refused():
    table = open_pollinated(LINES)
    pedigree = pd.DataFrame({"id": LINES, "dam": "G1", "sire": None})
    notes = hsinet.blup(table, "y", "mother", sire="sire", pedigree=pedigree[:10]).notes
    assert any("--pedigree matches 10 of 30 mothers" in note for note in notes)
    pedigree.loc[1:, "id"] = "Plus " + pedigree.id
    with pytest.raises(InputError, match="lacks 29 of the trial's 30 names"):
        hsinet.blup(table, "y", "mother", sire="sire", pedigree=pedigree)


@pytest.mark.parametrize(
    ("cell", "is_list"),
    [
        *[(cell, True) for cell in ("P1,P2,P3", "P1; P2", "P1+P2", "P1/P2/P3", "P1 P2", "P1|K7-3", "7,8,9", "7/8/9")],
        *[(cell, True) for cell in ("P1 or P2", "Anna & Berta", "[P1, P2]", "L-1/L-2")],
        *[(cell, False) for cell in ("101/85", "K12/85", "Red Fife", "Plus 12", "Kew 4, Umeå", "A+", "B73 x Mo17")],
    ],
)  # fmt: skip
def test_a_list_of_fathers_is_an_unknown_father(cell, is_list):
    table = open_pollinated(LINES, trees=4).assign(id=lambda rows: "T" + rows.id.astype(str))
    expected = group_effects(table.assign(sire=["OP" if is_list else "S", "OP"] * 60), sire="sire")
    table["sire"] = [cell, "OP"] * 60
    for flags in ({"sire": "sire"}, {"pedigree": table[["id", "mother", "sire"]]}):
        result = hsinet.blup(table, "y", "mother", **flags)
        assert result.blups.blup.to_numpy() == pytest.approx(expected, abs=1e-6)
        assert any(cell in note and "unknown parent" in note for note in result.notes) == is_list
        assert (cell in set(result.individuals.id)) != is_list
    own_row = pd.concat([table, pd.DataFrame({"id": [cell]})])[["id", "mother", "sire"]]
    assert cell in set(hsinet.blup(table, "y", "mother", pedigree=own_row).individuals.id)


def half_sibs():
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(12), 8)
    y = rng.normal(size=12)[family] + 2 * rng.normal(size=96)
    return pd.DataFrame({"id": [f"T{n}" for n in range(96)], "family": [f"F{n}" for n in family], "y": y})


@pytest.mark.parametrize(
    "headers",
    [
        ["Individuo", "Madre", "Padre"],
        ["progeny name", "female parent accession", "male parent accession"],
        ["ind", "dam_no", "sire_no"],
        ["tree", "Parent 1", "Parent 2", "line"],
        ["id", "mother"],
    ],
)
def test_a_pedigree_has_the_headers_that_a_table_may_have(headers):
    trees = half_sibs()
    pedigree = trees[["id", "family"]].assign(sire=None, other="x").iloc[:, : len(headers)]
    found = hsinet.blup(trees, "y", "family", pedigree=pedigree.set_axis(headers, axis=1)).components.h2
    np.testing.assert_allclose(found, hsinet.blup(trees, "y", "family").components.h2, rtol=1e-3)


@pytest.mark.parametrize("word", ["self", "Polycross", "pollen mix"])
def test_a_word_for_selfing_or_mixed_pollen_is_no_father(word):
    trees = half_sibs()
    spelt, meant = (
        hsinet.blup(trees.assign(sire=np.where(trees.index % 2, "P1", sire)), "y", "family", sire="sire")
        for sire in (word, trees.family if word == "self" else None)
    )
    pd.testing.assert_frame_equal(spelt.blups, meant.blups)


def test_a_dataframes_old_row_numbers_are_no_names():
    calls = pd.DataFrame(np.random.default_rng(0).integers(3, size=(30, 50)), index=range(1, 31))
    shuffled = calls.rename_axis("line").reset_index().sample(frac=1, random_state=0)
    assert read_markers(shuffled)[0].names.tolist() == shuffled.line.astype(str).tolist()
    assert read_markers(calls)[0].names.tolist() == calls.index.astype(str).tolist()
    with pytest.raises(InputError, match="does not name its rows"):
        read_kinship(pd.DataFrame(np.eye(30)))
