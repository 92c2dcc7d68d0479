"""Designs are noticed, and reported in words."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.breeding import elimination
from hsinet.errors import InputError
from hsinet.report.blup import sites_answer


def trial(seed=0, **sizes):
    """Every combination of these columns' levels, with family effects and noise."""
    rng = np.random.default_rng(seed)
    table = pd.MultiIndex.from_product([range(1, size + 1) for size in sizes.values()], names=sizes).to_frame(
        False
    )
    return table.assign(y=effects(table, 0.5, "family", seed=seed) + rng.normal(size=len(table)))


def effects(table, spread, *columns, seed=0):
    codes = table.groupby(list(columns)).ngroup()
    return np.random.default_rng([seed, len(columns), codes.max()]).normal(0, spread, codes.max() + 1)[codes]


def cure(table, **flags):
    """The flags that the refusal names, once both they and the way to decline them are seen to be accepted."""
    with pytest.raises(InputError) as refusal:
        hsinet.blup(table, "y", "family", **flags)
    lines = re.search(r"Add (.*?)(?: in place .*?)?\. To fit .*, add (.*)\.", str(refusal.value)).groups()
    for words in map(shlex.split, lines):
        added = pd.Series(words[1::2]).groupby([word[2:] for word in words[::2]]).agg(list)
        added = {flag: names if len(names) > 1 else names[0] for flag, names in added.items()}
        hsinet.blup(table, "y", **{"group": "family"} | flags | added)
    return lines[0]


def test_repeated_measures_are_noticed():
    table = trial(block=3, family=10, tree=2, month=4)
    table["y"] += effects(table, 1.5, "block", "family", "tree") + table.month
    assert cure(table, block="block") == "--subject block:family:tree --fixed month"
    table["tree"] = table.groupby(["block", "family", "tree"]).ngroup()
    assert cure(table, block="block") == "--subject tree --fixed month"
    assert (
        cure(table.rename(columns={"tree": "kennung"}).drop(columns="month"), block="block")
        == "--random kennung"
    )
    result = hsinet.blup(table, "y", "family", "block", subject="tree", fixed="month")
    assert result.components.trees[0] == 60 and set(result.blups.trees) == {6}
    with pytest.raises(InputError, match="name the column of ids with --subject"):
        hsinet.blup(table, "y", "family", "block", id="tree", fixed="month")
    by_id = hsinet.blup(table, "y", "family", "block", id="tree", subject="tree", fixed="month")
    pd.testing.assert_frame_equal(by_id.variances, result.variances)


def monthly(seed=0):
    """Single-tree plots that were measured in each of five months."""
    table = trial(seed, block=6, family=10, month=5)
    table["kennung"] = table.groupby(["block", "family"]).ngroup()
    return table.assign(y=table.y + effects(table, 2, "kennung", seed=seed) + table.month)


def test_months_are_not_mistaken_for_sites():
    table = monthly()
    assert cure(table, block="block") == "--subject kennung --fixed month"
    assert cure(table.drop(columns="kennung"), block="block") == "--fixed month"


def test_the_same_trees_do_not_pass_for_new_ones_at_each_site():
    table = monthly()
    for block in ("block", None):
        with pytest.raises(InputError, match=r"out of --site.*\nAdd --subject tree --fixed month"):
            hsinet.blup(table.rename(columns={"kennung": "tree"}), "y", "family", block, site="month")
    assert cure(table, block="block", site="month") == "--random kennung"
    table, flags = table.drop(columns="kennung"), {"block": "block", "site": "month"}
    assert cure(table, **flags) == "--random family:block"
    cured = hsinet.blup(table, "y", "family", random="family:block", **flags).components
    right = hsinet.blup(table, "y", "family", "block", fixed="month").components
    assert cured.reliability[0] == pytest.approx(right.reliability[0], abs=0.05)


def test_occasions_are_not_averaged_where_some_trees_missed_one():
    table = monthly().rename(columns={"kennung": "id"})
    notes = hsinet.blup(table, "y", "family", "block").notes
    assert any("Consider adding --subject id --fixed month" in note for note in notes)
    assert cure(table.sample(frac=0.7, random_state=0), block="block") == "--subject id --fixed month"


@pytest.mark.parametrize("seed", range(4))
def test_true_sites_with_strong_plots_are_not_refused(seed):
    table = trial(seed, site=3, block=3, family=12, tree=3)
    table["y"] += effects(table, 2, "site", "block", "family") + effects(table, 2, "site", "family")
    assert hsinet.blup(table, "y", "family", "block", site="site").components.trees[0] == 324


def test_the_years_of_a_location_are_sites_too():
    table = trial(location=2, year=2, block=2, family=12)
    table["y"] += 3 * table.location + 3 * table.year
    assert cure(table, block="block") == "--site location:year"
    assert cure(table, block="block", site="location") == "--site location:year"


def test_families_that_are_numbered_within_populations_are_told_apart():
    table = trial(block=6, origin=5, family=8)
    table["y"] += effects(table, 1, "origin", "family")
    assert cure(table, block="block", population="origin") == "--group origin:family"
    assert cure(table, block="block") == "--group origin:family --population origin"
    named = table.assign(family=table.origin.astype(str) + ":" + table.family.astype(str))
    found, right = (
        hsinet.blup(rows, "y", group, "block", population="origin").blups
        for rows, group in ((table, "origin:family"), (named, "family"))
    )
    pd.testing.assert_frame_equal(found, right)


def test_the_answer_names_a_site_on_another_scale():
    table = trial(site=2, block=4, family=10)
    table["cm"] = table.y * 10 ** (table.site - 1)
    answer = " ".join(sites_answer(hsinet.blup(table, ["y", "cm"], "family", "block", site="site")))
    assert "times as widely at '2' as at '1'" in answer and "'y' varies" not in answer


@pytest.mark.parametrize("name", ["site", "Standort"])
def test_blocks_that_recur_across_sites_are_noticed(name):
    table = trial(site=3, block=3, family=12)
    table["y"] += effects(table, 2, "site", "block")
    table = table.rename(columns={"site": name}).sample(frac=1, random_state=0)
    assert cure(table, block="block") == f"--site {name}"


def test_blocks_that_recur_across_replicates_are_noticed():
    table = trial(rep=3, family=24)
    table["block"] = table.groupby("rep").y.transform(
        lambda y: np.random.default_rng(y.name).permutation(24) // 4
    )
    table["y"] += effects(table, 2, "rep", "block")
    assert cure(table, block="block") == "--block rep --block block"
    assert "Fixed: rep." in hsinet.blup(table, "y", "family", "rep").model_in_words


def test_populations_are_noticed_and_count_in_the_rank_alone():
    table = trial(block=6, family=30)
    table["valley"] = table.family % 5
    plain = hsinet.blup(table, "y", "family", "block")
    table["y"] += 2 * table.valley
    assert cure(table, block="block") == "--population valley"
    result = hsinet.blup(table, "y", "family", "block", population="valley")
    assert result.components.h2[0] == pytest.approx(plain.components.h2[0], abs=0.15)
    assert result.blups.with_population.corr(table.valley[:30]) > 0.95
    assert "4 × family / (family + residual)" in result.model_in_words and "half-sib" in result.model_in_words


@pytest.mark.parametrize("name", ["colour score", "harvest_date", "Farbe", "pulp 1-3|CO_334:0000021"])
def test_a_trait_of_whole_families_is_no_population(name):
    table = trial(block=6, family=30)
    plain = table.assign(y=table.y + 2 * (table.family % 5))
    result = hsinet.blup(plain.assign(**{name: table.family % 5}), "y", "family", "block")
    pd.testing.assert_frame_equal(result.blups, hsinet.blup(plain, "y", "family", "block").blups)


@pytest.mark.parametrize("seed", range(8))
def test_an_ordinary_trial_with_other_columns_is_not_refused(seed):
    table = trial(seed, block=4, family=15, tree=3)
    table["y"] += effects(table, 1, "block") + effects(table, 1, "block", "family")
    table["plot"], table["row"] = table.index // 3, table.index % 45 // 9
    table["score"] = pd.qcut(table.y, 4, labels=False)
    table["health"], table["fold"] = np.where(table.y > 0, "sound", "weak"), table.family % 3
    assert hsinet.blup(table, "y", "family", "block").components.trees[0] == 180


def test_real_trials_without_their_terms_are_refused(shared):
    for file, flags, words in [
        ("tables/slash_pine_uav/data.csv.gz", ("height", "family"), "594 individuals.*\nAdd --subject tree"),
        (
            "trials/agridat/besag.met.txt",
            ("yield", "gen", "block"),
            "--site county --block rep --block block",
        ),
        ("trials/agridat/john.alpha.txt", ("yield", "gen", "block"), "Add --block rep --block block"),
        ("tables/white_pine_progeny/data.csv.gz", ("d13c", "family", "block"), "--population population"),
        (
            "tables/globulus_progeny/data.csv.gz",
            ("phenotype", "family", "block"),
            "--population genetic_group",
        ),
    ]:
        with pytest.raises(InputError, match=words):
            hsinet.blup(shared / "data" / file, *flags)


@pytest.mark.parametrize("flags", [{}, {"population": "valley"}, {"random": "valley"}])
def test_a_trait_measured_once_per_family_leaves_the_others_to_be_fitted(flags):
    table = trial(block=4, family=10).assign(valley=lambda rows: rows.family % 3)
    table["bulk"] = table.y.where(table.block == 1)
    result = hsinet.blup(table, ["bulk", "y"], "family", "block", **flags)
    pd.testing.assert_frame_equal(
        result.components, hsinet.blup(table, "y", "family", "block", **flags).components
    )
    assert any("left out: 'bulk' has one tree in each" in note for note in result.notes)


@pytest.mark.usefixtures("without_pictures")
def test_the_report_says_where_the_best_families_differ(cli):
    table = trial(site=3, block=6, family=30)
    local = effects(table, 1, "site", "family")
    table.assign(steady=table.y + effects(table, 1, "family"), y=table.y + local).to_csv("t.csv", index=False)
    flags = "--target y --target steady --group family --site site --block block --out run"
    done = cli("blup", "t.csv", *flags.split())
    assert "differ between sites for 'y'" in done.out and "differ between sites for 'steady'" not in done.out
    variances = pd.read_csv("run/variances.csv").set_index(["target", "term"]).variance["y"]
    correlation = pd.read_csv("run/site_agreement.csv").genetic_correlation
    assert correlation[0] == pytest.approx(
        variances["family"] / (variances["family"] + variances["family:site"])
    )
    assert correlation[0] < 0.5 < 0.9 < correlation[1]
    values = pd.read_csv("run/sites.csv").query("target == 'y'").value
    assert np.corrcoef(values, local[table.block == 1])[0, 1] > 0.7
    page = Path("run/report.html").read_text("utf-8")
    assert "highest families differ" in page and "Fixed: block within site" in page


def test_a_design_past_the_limits_is_refused(monkeypatch):
    table = trial(block=201, family=10)
    with pytest.raises(InputError, match="2,010 levels, and the limit is 2,000"):
        hsinet.blup(table, "y", "family", fixed="block:family")
    monkeypatch.setattr(elimination, "MAX_CORE", 100)
    with pytest.raises(InputError, match="solve for 212 effects together"):
        hsinet.blup(table, "y", "family", random="block")
