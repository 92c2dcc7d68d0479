"""Crosses, checks, candidates, fields and correlated traits, as select decides on them."""

import itertools
import shlex

import numpy as np
import pandas as pd
import pytest

import hsinet


def values_of(result, trait="y"):
    return result.ranking.set_index("group")[trait]


@pytest.fixture(scope="module")
def diallel():
    """Plots of 4 females × 5 males, the parents' general combining abilities, and the crosses' whole values."""
    rng = np.random.default_rng(0)
    gca = pd.Series(rng.normal(size=9), [f"P{number}" for number in range(9)])
    crosses = pd.DataFrame(itertools.product(gca.index[:4], gca.index[4:]), columns=["female", "male"])
    crosses["cross"] = crosses.female + "x" + crosses.male
    whole = gca[crosses.female].to_numpy() + gca[crosses.male].to_numpy() + rng.normal(0, 0.7, 20)
    table = pd.concat([crosses.assign(rep=rep, y=20 + whole + rng.normal(0, 0.4, 20)) for rep in range(3)])
    return table, gca, pd.Series(whole, crosses.cross)


def test_crosses_are_ranked_by_their_whole_value_and_both_kinds_of_parents_by_theirs(diallel):
    table, gca, whole = diallel
    flags = {"table": table, "target": "y", "block": "rep", "parent": ["female", "male"]}
    crosses = hsinet.select(**flags, group="cross")
    assert values_of(crosses).corr(whole) > 0.97 and "Keep these 4 of 20 crosses" in repr(crosses)
    parents = hsinet.select(**flags, overrides=["unit=parents", "keep=3"])
    assert set(parents.ranking.group) == set(gca.index) and values_of(parents).corr(gca) > 0.8
    assert parents.gain.gain[0] == pytest.approx(values_of(parents)[:3].mean() - values_of(parents).mean())
    assert len(parents.family_ranking) == 20 and "Parents to keep" in parents.page().html()
    by_sire = hsinet.select(
        table.drop(columns="cross"), "y", "female", "rep", sire="male", overrides=["keep=3"]
    )
    pd.testing.assert_series_equal(values_of(by_sire), values_of(parents))


def test_crosses_that_differ_only_in_their_specific_value_are_selected(diallel):
    table = diallel[0]
    for parent in ("female", "male"):
        table = table.assign(y=20 + table.y - table.groupby(parent).y.transform("mean"))
    pedigree = table[["cross", "female", "male"]].drop_duplicates().set_axis(["id", "dam", "sire"], axis=1)
    result = hsinet.select(
        table[["cross", "rep", "y"]], "y", "cross", "rep", pedigree=pedigree, random="cross"
    )
    assert set(result.ranking.query("selected").group) == set(
        table.groupby("cross").y.mean().nlargest(4).index
    )
    assert "best guess" not in repr(result)


@pytest.fixture(scope="module")
def augmented():
    """Three checks in each of 6 blocks, of which C2 is far the best, beside 60 new lines with two plots each."""
    rng = np.random.default_rng(0)
    checks = pd.DataFrame(
        {"line": ["C0", "C1", "C2"] * 6, "block": np.arange(18) // 3, "y": [19.0, 20, 26] * 6}
    )
    new = pd.DataFrame(
        {"line": [f"L{number}" for number in range(60)] * 2, "y": np.tile(rng.normal(20, 1, 60), 2)}
    )
    new["block"] = np.r_[np.arange(60) % 3, 3 + np.arange(60) // 20]
    table = pd.concat([checks.assign(kind="Check", entry=checks.line), new.assign(kind="new", entry="new")])
    return table.assign(y=table.y + table.block / 10 + rng.normal(0, 0.3, len(table)))


def test_checks_have_their_own_values_and_are_compared_with_but_never_kept(augmented):
    result = hsinet.select(augmented, "y", "line", "block", fixed="entry", check={"kind": "Check"})
    ranking, gain = result.ranking.set_index("group"), result.gain.iloc[0]
    checks, new = ranking[ranking.check], ranking[~ranking.check]
    np.testing.assert_allclose(checks.y, augmented.groupby("line").y.mean()[checks.index], atol=0.02)
    assert ranking["rank"]["C2"] == 1 and list(ranking.index[ranking.selected]) == list(new.index[:12])
    assert gain.gain == pytest.approx(new.y[:12].mean() - new.y.mean())
    assert gain.over_checks == pytest.approx(new.y[:12].mean() - checks.y.mean())
    assert gain.over_checks_lower < gain.over_checks < gain.over_checks_upper
    assert new.chance_top.sum() == pytest.approx(12) and "Over the checks: y" in repr(result)


@pytest.mark.parametrize("columns", [["kind"], []])
def test_the_advice_on_checks_can_be_followed(augmented, columns):
    table = augmented[["line", "block", "y", *columns]]
    [advice] = hsinet.select(table, "y", "line", "block").advice
    result = hsinet.select(
        table, "y", "line", "block", check=shlex.split(advice.split(" add ")[1][:-1])[1::2]
    )
    assert set(result.ranking.query("check").group) == {"C0", "C1", "C2"} and not result.advice


def test_only_candidates_are_kept_and_the_gain_is_over_them(cli):
    rng = np.random.default_rng(0)
    variety, age = np.divmod(np.arange(120), 3)
    table = pd.DataFrame(
        {"variety": [f"V{number}" for number in variety], "year": 2008 + variety // 10 + age}
    )
    table["y"] = 50 + rng.normal(0, 2, 40)[variety] + rng.normal(size=120)
    table.to_csv("t.csv", index=False)
    flags = ["select", "t.csv", "--target", "y", "--group", "variety", "--block", "year"]
    assert "add --candidates year=2013" in cli(*flags).out
    ended = cli(*flags, "--candidates", "year=2013", "--out", "run")
    assert "Keep these 2 of 10 varieties" in ended.out and "--candidates" not in ended.out
    ranking = pd.read_csv("run/ranking.csv")
    last = ranking[ranking.group.isin(table.query("year == 2013").variety)]
    assert list(ranking.query("selected").group) == list(last.group[:2])
    assert pd.read_csv("run/gain.csv").gain[0] == pytest.approx(last.y[:2].mean() - last.y.mean())


def test_a_fields_trend_is_fitted_unasked_and_drawn():
    rng = np.random.default_rng(0)
    row, col = np.divmod(np.arange(120), 10)
    line, truth = (
        rng.permutation(120) % 40,
        pd.Series(rng.normal(size=40), [f"L{number}" for number in range(40)]),
    )
    y = 30 + truth.to_numpy()[line] + 5 * np.sin(row / 2.5) * np.cos(col / 3) + rng.normal(0, 0.4, 120)
    table = pd.DataFrame({"line": truth.index[line], "row": row, "col": col, "y": y})
    result = hsinet.select(table, "y", "line")
    assert values_of(result).corr(truth) > 0.9 > 0.7 > table.groupby("line").y.mean().corr(truth)
    page = result.page().html()
    assert "trend" in page and "lines" in page and "between trees" not in page


def test_a_trait_without_weight_helps_a_scarce_one_and_its_gain_is_stated(plots):
    table, truth = plots(families=80)
    noise = np.random.default_rng(1).normal(0, 0.5, (2, 320))
    table["height"] = 10 + truth[table.family].to_numpy() + noise[0]
    table["y"] = np.where(table.index < 120, 20 + truth[table.family].to_numpy() + 2 * noise[1], np.nan)
    result = hsinet.select(table, ["y", "height"], "family", "block", weight={"height": 0})
    assert values_of(result)[truth.index[30:]].corr(truth) > 0.9
    assert result.gain.gain[1] == pytest.approx(
        truth[result.ranking.group[:16]].mean() - truth.mean(), rel=0.15
    )
    assert "not selected for change too: height +" in repr(result)
    assert result.covariances.query("term == 'family'").correlation.min() > 0.7


@pytest.mark.parametrize("weight", [1, 0])
def test_no_heritability_or_gain_is_stated_that_only_the_prior_supports(plots, weight):
    table, truth = plots(seed=2)
    table["protein"] = table.y - truth[table.family].to_numpy()  # the plots' environment alone
    result = hsinet.select(table, ["protein", "y"], "family", "block", weight={"y": weight})
    own = hsinet.blup(table, ["protein", "y"], "family", "block").components
    pd.testing.assert_frame_equal(result.components, own)
    assert own.h2[0] == 0 and result.gain.gain[0] == 0 and result.ranking.protein.std() < 1e-3
    assert result.gain.gain_lower[0] < 0 < result.gain.gain_upper[0] and "protein +" not in repr(result)
    assert ("No gain can be promised" in repr(result)) == (weight == 0)
    assert "and not from the shrunk variances" in result.page().html()


def test_the_interval_of_a_share_stays_within_0_and_1(plots):
    table, truth = plots()
    table["state"] = np.where(2 * truth[table.family].to_numpy() + table.y > 21, "alive", "dead")
    ranking = hsinet.select(table, "state", "family", "block").ranking.set_index("group")
    assert (ranking.state_lower.min(), ranking.state_upper.max()) == (0, 1)
    assert ranking.state.corr((table.state == "alive").groupby(table.family).mean()) == pytest.approx(1)


def test_trees_that_lack_the_trait_are_said_to_lack_that_trait(plots):
    table = plots()[0].assign(height=3.0)
    table.loc[:2, "y"] = np.nan
    result = hsinet.select(table, "y", "family", "block", overrides=["unit=individuals"])
    assert "3 more cannot be ranked: they have no value of 'y'" in result.answer()[0]
