import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hsinet
from hsinet.simulation.trial import simulate_trial

TRAITS = ["heartwood_lignin", "sapwood_lignin"]


@pytest.fixture
def table():
    return simulate_trial(bands=6, seed=1).table


def fitted(table, **flags):
    return hsinet.blup(table, TRAITS, "family", **{"block": "block", **flags})


def said(result, words):
    return any(words in note for note in result.notes)


def test_the_command_writes_its_run_and_never_loads_torch(table, tmp_path):
    table.rename(columns={"heartwood_lignin": "N (%) <b>"}).to_csv(tmp_path / "essai 1,2.csv", index=False)
    script = "import sys, hsinet.cli as c;c.app(sys.argv[1:], standalone_mode=False); assert 'torch' not in sys.modules"
    words = ["blup", "essai 1,2.csv", "--target", "N (%) <b>", "--group", "family", "--block", "block"]
    subprocess.run([sys.executable, "-c", script, *words, "--out", "run"], cwd=tmp_path, check=True)
    components, blups = (pd.read_csv(tmp_path / "run" / f"{name}.csv") for name in ("components", "blups"))
    assert components.h2[0] == pytest.approx(fitted(table).components.h2[0])
    assert components.h2_lower[0] < components.h2[0] < components.h2_upper[0]
    np.testing.assert_allclose(blups.reliability, 1 - blups.pev / components.var_group[0])
    page = (tmp_path / "run" / "report.html").read_text()
    assert "Along the spectrum" in page and "<b>" not in page


def test_equal_families_give_zeros_and_a_boundary_notice():
    result = hsinet.blup(pd.DataFrame({"f": np.repeat(list("abcdef"), 3), "y": [9, 10, 11] * 6}), "y", "f")
    components = result.components.iloc[0]
    assert (components["mean"], components.var_group, components.h2) == (pytest.approx(10), 0, 0)
    assert not result.blups[["blup", "pev", "reliability"]].any(axis=None)
    assert said(result, "boundary") and "cannot be ranked" in result.page().html()


@pytest.mark.parametrize(
    ("families", "blocks", "message"),
    [
        (list("abcdefghij"), ["x"] * 10, "family and residual variance cannot be separated"),
        (list("aabbccddee"), list("vvwwxxyyzz"), "too few families that share a block"),
        (["a"] * 10, ["x"] * 10, "at least 2"),
    ],
)
def test_a_design_that_cannot_separate_the_variances_is_refused(cli, families, blocks, message):
    pd.DataFrame({"f": families, "b": blocks, "y": np.arange(10) ** 2}).to_csv("t.csv", index=False)
    ended = cli("blup", "t.csv", "--target", "y", "--group", "f", "--block", "b")
    assert ended.status == 2 and message in ended.err


def test_terms_that_the_design_cannot_estimate_are_left_out_and_named(table):
    constant = fitted(table.assign(block="x"))
    assert said(constant, "'block' has one value")
    pd.testing.assert_frame_equal(constant.components, fitted(table, block=None).components)
    assert said(fitted(table.assign(block=np.arange(192) % 8)), "single-tree plots")
    nested = fitted(table.assign(block=np.arange(192) // 64))
    assert said(nested, "too few families share two blocks") and not nested.components.var_group_block.any()


@pytest.mark.parametrize("block", ["block", None])
@pytest.mark.parametrize("own_ids", [False, True])
def test_repeat_scans_count_once_whether_or_not_they_share_an_id(table, own_ids, block):
    repeats = pd.concat([table, table.iloc[:150]]).sample(frac=1, random_state=0)
    result = fitted(repeats.assign(id=range(len(repeats))) if own_ids else repeats, block=block)
    pd.testing.assert_frame_equal(result.blups, fitted(table, block=block).blups, atol=1e-6)


def test_scores_that_agree_by_chance_are_not_taken_for_copies(table):
    scores = table.assign(score=(table.heartwood_lignin / 20).round())
    assert hsinet.blup(scores, "score", "family", "block").components.trees[0] == 192


def test_one_id_in_two_families_is_refused(table):
    with pytest.raises(hsinet.InputError, match="another family or block"):
        fitted(table.assign(id=np.arange(192) % 8))


def test_rows_without_a_family_or_block_are_counted(table):
    table.loc[:2, "family"] = None
    table.loc[10, "block"] = None
    result = fitted(table)
    assert said(result, "3 rows with no 'family'") and said(result, "1 rows with no 'block'")
    assert list(result.components.trees) == [188, 188]


def test_the_diagnostics_agree_with_their_definitions(table):
    result = fitted(table)
    means = table.pivot_table(TRAITS[0], "family", "block")
    assert result.concordance.spearman[0] == pytest.approx(stats.spearmanr(means.B1, means.B2).statistic)
    contrast = result.tissue_contrasts.iloc[0]
    assert contrast.difference == pytest.approx((table[TRAITS[0]] - table[TRAITS[1]]).mean())
    assert contrast.lower < contrast.difference < contrast.upper and contrast.p_adjusted < 0.001
    assert contrast.blup_pearson == pytest.approx(np.corrcoef(result.effects.blup)[0, 1])
    band = hsinet.blup(table.assign(y=table["heartwood_1069.5"]), "y", "family", "block")
    assert result.band_heritability.h2[0] == pytest.approx(band.components.h2[0])


def test_the_heritability_settings(table):
    halves, clones = (
        fitted(table).components,
        fitted(table, overrides=["heritability.factor=1"]).components,
    )
    np.testing.assert_allclose(halves[["h2", "h2_upper"]], 4 * clones[["h2", "h2_upper"]])
    with pytest.raises(hsinet.InputError, match="at least 1"):
        fitted(table, overrides=["heritability.factor=many"])


def test_the_papers_bootstrap_agrees_with_anova_on_resampled_trees(table):
    rng = np.random.default_rng(0)
    trees = table[TRAITS[0]].to_numpy().reshape(1, 24, 8)
    draws = np.take_along_axis(trees, rng.integers(8, size=(4000, 24, 8)), 2)
    within = draws.var(2, ddof=1).mean(1)
    among = draws.mean(2).var(1, ddof=1) - within / 8
    papers = fitted(
        table, block=None, overrides=["heritability.interval=within_families", "heritability.draws=2000"]
    )
    expected = np.quantile(4 * among / (among + within), [0.025, 0.975])
    np.testing.assert_allclose(
        papers.components.loc[0, ["h2_lower", "h2_upper"]].astype(float), expected, atol=0.05
    )
