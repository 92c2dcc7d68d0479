"""The index, the gain and forward selection, in trials without spectra."""

import base64
import re

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet import InputError


def test_a_traits_say_falls_with_its_heritability(plots):
    table, _ = plots()
    other, effects = plots(seed=1)
    within = other.y - other.groupby("family").y.transform("mean")
    alone, agreement = hsinet.select(table, "y", "family", "block").ranking.set_index("group")["index"], []
    for size in (1.5, 0.75, 0.55):
        table["z"] = 20 + within + size * effects[table.family].to_numpy()
        result = hsinet.select(table, ["y", "z"], "family", "block")
        assert result.components.var_group[1] > 0
        agreement.append(result.ranking.set_index("group")["index"].corr(alone))
    assert agreement[0] < 0.75 < agreement[1] < 0.97 < agreement[2]


def test_economic_weights_are_per_unit(plots):
    table = plots()[0].assign(z=plots(seed=1)[0].y * 100)
    result = hsinet.select(table, ["y", "z"], "family", "block", economic={"y": 3, "z": 0.02}, lower="z")
    blups = result.blups.pivot(index="group", columns="target", values="blup")
    np.testing.assert_allclose(result.ranking["index"], (blups @ [3, -0.02])[result.ranking.group])
    gain = result.gain.set_index("target")
    np.testing.assert_allclose(gain.gain, blups.loc[result.ranking.group[:8]].mean() - blups.mean())
    np.testing.assert_allclose(gain.percent, 100 * gain.gain / table[["y", "z"]].mean())


def test_the_gain_and_the_intervals_hold_on_average(plots):
    rows = []
    for seed in range(25):
        table, truth = plots(seed)
        result = hsinet.select(table, "y", "family", "block")
        ranking, gain = result.ranking, result.gain.iloc[0]
        values = (truth - truth.mean())[ranking.group].to_numpy()
        realised, inside = values[ranking.selected].mean(), ranking.y_upper - ranking.y
        covered = (np.abs(ranking.y - gain["mean"] - values) <= inside).mean()
        rows.append((gain.gain, realised, gain.gain_lower <= realised <= gain.gain_upper, covered))
    expected, realised, gain_covered, covered = np.mean(rows, 0)
    assert expected == pytest.approx(realised, rel=0.15) and gain_covered >= 0.9 and 0.9 < covered < 0.99


@pytest.mark.parametrize("sired", [False, True])
def test_forward_selection_keeps_the_best_trees_within_the_limit(plots, cli, sired):
    table = plots(families=12)[0].assign(sire=lambda rows: "S" + (rows.index % 3).astype(str))
    table.loc[0, "y"] = np.nan
    table.drop(columns=[] if sired else "sire").to_csv("t.csv", index=False)
    flags = ["--target", "y", "--group", "family", "--block", "block", *(["--sire", "sire"] if sired else [])]
    ended = cli("select", "t.csv", *flags, "--out", "run", "unit=individuals", "keep=7", "max_per_family=2")
    assert ended.status == 0 and "Keep these 7 of 47 individuals" in ended.out and "predict" not in ended.out
    values = pd.read_csv("run/individuals.csv").merge(table.dropna()).set_index("id")
    best = values.sort_values("breeding_value", ascending=False).groupby("family").head(2).head(7)
    assert list(pd.read_csv("run/ranking.csv").query("selected").id) == list(best.index)
    assert pd.read_csv("run/gain.csv").gain[0] == pytest.approx(
        best.breeding_value.mean() - values.breeding_value.mean()
    )
    parents = [best.family, best.sire] if sired else [best.family]
    relationships = sum(np.equal.outer(*[parent.to_numpy()] * 2) / 4 for parent in parents)
    np.fill_diagonal(relationships, 1)
    assert f"status number is {1 / relationships.mean():.1f}" in ended.out
    assert len(pd.read_csv("run/family_ranking.csv")) == 12


def test_the_page_holds_the_whole_list_and_says_how_sure_it_is(plots, tmp_path):
    table, _ = plots(families=130)
    hsinet.select(table, "y", "family", "block", overrides=["unit=individuals"], out=tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    [download] = re.findall(r'download="ranking.csv" href="data:text/csv;base64,([^"]+)"', page)
    assert base64.b64decode(download) == (tmp_path / "run/ranking.csv").read_bytes()
    assert "Showing 200 of 520" in page and "How sure is this list?" in page.split("<h2>")[0]
    assert page.count('<figure class="wide"') == page.count("<source media=") == 2


@pytest.mark.parametrize("unit", ["individuals", "families"])
def test_the_page_locates_candidates_by_columns_that_no_flag_names(plots, without_pictures, unit):
    table = plots()[0].rename(columns={"y": "height"})
    table["sire"] = "S" + (table.index // 40).astype(str)
    table["x"] = 512_000.25 + 3 * table.block
    table["y"] = table.index // 4
    table["tree"] = table.id
    table["diameter"] = table.height / 2
    page = hsinet.select(table, "height", "family", "block", overrides=[f"unit={unit}"]).page()
    shown = page.sections[0].parts[-1].frame
    locating = list(shown.columns[3 : shown.columns.get_loc("assayed")])
    if unit == "families":
        assert locating == ["sire", "y"]
    else:
        assert locating == ["family", "sire", "block", "x", "y"]
        assert shown.set_index("individual").loc["P-146", locating].tolist() == [
            "F11",
            "S1",
            "1",
            "512003.25",
            "11",
        ]


def test_a_trait_called_y_is_no_coordinate(plots):
    table = plots()[0].assign(x=range(160))
    assert list(hsinet.select(table, "y", "family", "block").locations) == ["block"]


def test_the_page_locates_douglas_firs(shared, without_pictures):
    table = pd.read_csv(shared / "data/tables/douglas_progeny/data.csv.gz", dtype=str, keep_default_na=False)
    table = table[table.site == "s3"]
    result = hsinet.select(table, "circumference_2013", "family", "block", overrides=["unit=individuals"])
    shown = result.page().sections[0].parts[-1].frame.set_index("individual")
    locating = ["family", "sire", "origin", "block", "x", "y"]
    assert (
        shown[locating].to_numpy().tolist()
        == table.set_index("id").loc[shown.index, locating].to_numpy().tolist()
    )


@pytest.mark.parametrize("index_sd", ["phenotypic", "blups"])
def test_the_page_says_whether_heritability_weighs_in_the_index(plots, without_pictures, index_sd):
    page = hsinet.select(plots()[0], "y", "family", "block", overrides=[f"index_sd={index_sd}"]).page().html()
    assert ("low heritability has little effect" in page) == (index_sd == "phenotypic")


def test_a_trait_that_cannot_be_fitted_leaves_the_others(plots):
    table = plots()[0].assign(once=lambda rows: rows.y.where(rows.block == 0) + 1)
    result = hsinet.select(
        table, ["once", "y"], "family", "block", weight={"once": 2}, trait_set={"a": "once"}
    )
    assert list(result.gain.target) == ["y"] and "'once' has one tree" in repr(result)
    pd.testing.assert_frame_equal(result.ranking, hsinet.select(table, "y", "family", "block").ranking)


def test_a_repeat_scan_without_a_family_takes_that_of_its_id(plots):
    table, _ = plots()
    again = table[:1].assign(family=None, block=None)
    found = hsinet.select(
        pd.concat([again, table.assign(y=table.y.where(table.index > 0))]), "y", "family", "block"
    )
    pd.testing.assert_frame_equal(found.ranking, hsinet.select(table, "y", "family", "block").ranking)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"overrides": ["max_per_family=2"]}, "Add unit=individuals"),
        ({"overrides": ["unit=individuals", "keep=41", "max_per_family=1"]}, "allows 40"),
        ({"overrides": ["model.components=3"]}, "without spectra"),
        ({"overrides": ["split.folds=3"]}, "related groups"),
        ({"overrides": ["index_sd=blups"], "economic": {"y": 1, "z": 1}}, "with --economic"),
        ({"economic": {"y": 1}}, "lacks 'z'"),
        ({"economic": {"y": 1, "z": 1}, "weight": {"y": 2}}, "one or the other"),
        ({"fold": "block"}, "--fold has no effect"),
    ],
)
def test_mistakes_are_named(plots, flags, message):
    with pytest.raises(InputError, match=message):
        hsinet.select(plots()[0].assign(z=plots(seed=1)[0].y), ["y", "z"], "family", "block", **flags)


def test_related_mothers_are_validated_and_unrelated_ones_are_not(plots):
    table = plots(families=12)[0].assign(sire=lambda rows: "S" + (rows.index % 2).astype(str))
    flags = {"table": table, "target": "y", "group": "family", "block": "block", "sire": "sire"}
    assert hsinet.select(**flags).sources.empty
    pedigree = pd.DataFrame({"id": table.family.unique(), "dam": "grandmother", "sire": None})
    result = hsinet.select(**flags, pedigree=pedigree)
    # Two families' trees have half-sib mothers, and the same father half of the time.
    assert result.metrics["relatedness"] == pytest.approx({"closest": 1 / 16 + 1 / 8, "mean": 1 / 16 + 1 / 8})
    assert list(result.sources) == ["target", "pedigree"] and len(result.predictions) == 12


@pytest.fixture
def genotyped():
    """Markers of 60 lines, and a table with a value for each."""
    rng = np.random.default_rng(0)
    calls = pd.DataFrame(rng.integers(3, size=(60, 15)), [f"L{line}" for line in range(60)])
    y = calls.to_numpy() @ rng.normal(size=15) + rng.normal(size=60)
    return pd.DataFrame({"line": calls.index, "y": 30 + y}), calls


@pytest.mark.parametrize("unit", ["families", "individuals"])
@pytest.mark.parametrize("flag", ["markers", "pedigree"])
def test_lines_without_a_row_are_ranked_like_those_with_an_empty_one(genotyped, unit, flag):
    table, calls = genotyped
    dams = "P" + (table.y.rank() // 8).astype(int).astype(str)
    file = calls if flag == "markers" else pd.DataFrame({"id": table.line, "dam": dams, "sire": None})
    found, expected = (
        hsinet.select(rows, "y", "line", overrides=[f"unit={unit}", "keep=45"], **{flag: file})
        for rows in (table[:40], table.assign(y=table.y[:40]))
    )
    name = found.ranking.columns[0]
    ours, theirs = (result.ranking.set_index(name).loc[table.line] for result in (found, expected))
    pd.testing.assert_frame_equal(ours.filter(regex="^y|index"), theirs.filter(regex="^y|index"), atol=1e-5)
    pd.testing.assert_frame_equal(found.gain, expected.gain, atol=1e-3)
    assert len(found.ranking) == 60 and ours.selected[40:].any()
    assert any(note.startswith("20 individuals") for note in found.notes)


def test_lines_that_where_left_out_do_not_return_as_candidates(genotyped):
    table, calls = genotyped
    rows = table[:50].assign(kind=["check"] * 5 + ["new"] * 45)
    ranking = hsinet.select(rows, "y", "line", markers=calls, where={"kind": "new"}).ranking
    assert set(ranking.group) == set(table.line[5:])


def test_genotyped_trees_without_a_row_are_candidates_and_their_mothers_are_not(genotyped):
    table, calls = genotyped
    trees = table[5:45].rename(columns={"line": "id"}).assign(family=np.tile(table.line[:5], 8))
    result = hsinet.select(trees, "y", "family", markers=calls, overrides=["unit=individuals"])
    assert set(result.ranking.dropna(subset="rank").id) == set(table.line[5:])
    assert len(result.family_ranking) == 5
    few_trees = pd.concat([calls[:10], calls[45:]])
    ranking = hsinet.select(trees, "y", "family", markers=few_trees).ranking
    assert set(ranking.group) == {*table.line[:5], *table.line[45:]}


@pytest.mark.parametrize(
    "goal",
    [{"lower": "y", "weight": {"z": 0}}, {"lower": "y", "weight": {"z": 2}}, {"economic": {"y": -3, "z": 1}}],
)
def test_what_is_said_of_sites_follows_the_index(plots, goal, tmp_path):
    shared = plots(seed=9)[1].repeat(4).to_numpy()
    sites = [plots(seed)[0].assign(site=seed, z=plots(seed + 4)[0].y + shared) for seed in range(3)]
    table = pd.concat([rows.assign(y=rows.y + shared) for rows in sites]).drop(columns="id")
    result = hsinet.select(table, ["y", "z"], "family", "block", site="site", out=tmp_path / "run", **goal)
    values = pd.read_csv(tmp_path / "run/sites.csv")
    assert (values.query("target == 'y' and rank == 1").value < 0).all()
    index = (
        values.pivot(index=["site", "group"], columns="target", values="value")
        @ result.decision.index.coefficients
    )
    page, shares = (tmp_path / "run/report.html").read_text(), []
    for site in range(3):
        best = index[site].nlargest(8).index
        assert ", ".join(best[:5]) in page
        shares.append(best.isin(result.ranking.group[:8]).mean())
    [verdict] = [text for text in result.answer() if "between sites" in text]
    assert f"At '{np.argmin(shares)}', {min(shares):.0%} of the best 20%" in verdict
