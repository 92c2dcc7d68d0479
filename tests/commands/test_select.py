import json

import numpy as np
import pandas as pd
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import r2_score

import hsinet
from hsinet.simulation.trial import simulate_trial

TRAITS = ["heartwood_lignin", "sapwood_lignin", "heartwood_cellulose"]
QUICK = ["split.repeats=1", "comparators=[]", "model.max_components=8"]
PAPER = ["experiment=slash_pine", "split.repeats=1", "+learners.extra_trees.settings.trees=5"]


def trial(**design):
    return simulate_trial(
        **{"families": 26, "unassayed": 6, "bands": 40, "h2": (1, 1.5), "seed": 2, **design}
    )


def selected(table, overrides=QUICK, target=TRAITS, block="block", **flags):
    return hsinet.select(table, target, "family", block, overrides=overrides, **flags)


@pytest.fixture(scope="module")
def table():
    return trial().table


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("select") / "run"
    return selected(table, ["split.repeats=2"], lower=TRAITS[:2], weight={TRAITS[2]: 2}, out=folder), folder


def test_the_ranking_follows_from_the_blups_the_directions_and_the_weights(run):
    result, folder = run
    ranking = pd.read_csv(folder / "ranking.csv")
    assert "sapwood_lignin (spectra)" in set(pd.read_csv(folder / "covariances.csv").trait_2)
    assert list(ranking)[:8] == ["group", "rank", "index", "selected", "assayed", *TRAITS]
    assert list(ranking["rank"]) == list(range(1, 27)) and ranking["index"].is_monotonic_decreasing
    assert list(ranking.selected) == [True] * 6 + [False] * 20
    blups = ranking[TRAITS] - result.components["mean"].to_numpy()
    sd = result.components[["var_group", "var_group_block", "var_residual"]].sum(axis=1).to_numpy() ** 0.5
    np.testing.assert_allclose(ranking["index"], blups / sd @ [-1, -1, 2] / 4)
    widths = (ranking.index_upper - ranking.index_lower).groupby(ranking.assayed)
    assert 0 < widths.max()[True] < widths.min()[False]
    assert ranking[["selection_frequency", "chance_top"]].sum().tolist() == pytest.approx([6, 6])
    assert ", ".join(ranking.group[:6]) in (folder / "report.html").read_text().split("<h2>")[0]


def test_unassayed_families_are_placed_where_their_lab_values_would_put_them(run):
    everything = hsinet.blup(trial(unassayed=0).table, TRAITS[0], "family", "block")
    expected = everything.blups.set_index("group").blup + everything.components["mean"][0]
    found = run[0].ranking.query("not assayed").set_index("group")[TRAITS[0]]
    assert len(found) == 6 and r2_score(expected[found.index], found) > 0.75


def test_the_metrics_follow_from_the_predictions(run):
    predictions, metrics = (
        pd.read_csv(run[1] / "predictions.csv"),
        json.loads((run[1] / "metrics.json").read_text()),
    )
    assert set(predictions.model) == {"frcf_mtr", "tt_pls", "tt_pls_5", "both_pls", "pls2", "kernel_ridge"}
    errors = {}
    for (model, target), rows in predictions.groupby(["model", "target"]):
        assert metrics["models"][model][target]["r2"] == pytest.approx(
            r2_score(rows.observed, rows.predicted)
        )
        means = rows.groupby("group")[["observed", "predicted"]].mean()
        assert metrics["ensemble"][model][target]["r2"] == pytest.approx(
            r2_score(means.observed, means.predicted)
        )
        errors[model, target] = ((means.observed - means.predicted) ** 2).mean() / means.observed.var()
    nse = pd.Series(errors).groupby(level=0).mean()
    assert metrics["comparisons"]["tt_pls"]["relative"] == pytest.approx(1 - nse.frcf_mtr / nse.tt_pls)
    assert metrics["models"]["frcf_mtr"][TRAITS[0]]["r2"] > 0.7


def test_fold_targets_are_the_blups_of_the_training_families_alone(run, table):
    folds, targets = (
        pd.read_csv(run[1] / f"{name}.csv").query("repeat == 1 and fold == 2")
        for name in ("folds", "fold_targets")
    )
    expected = hsinet.blup(table[~table.family.isin(folds.group)], TRAITS, "family", "block").blups
    both = targets.merge(expected, "outer", ["group", "target"])
    np.testing.assert_allclose(both.blup_x, both.blup_y, atol=1e-6)


def test_predict_ranks_next_years_families(run, cli):
    later = trial(seed=9, unassayed=0, blocks=3, trees=12)
    later.table.drop(columns=later.traits).rename(columns={"family": "mother"}).to_csv(
        "later.csv", index=False
    )
    assert "--group" in cli("predict", run[1], "later.csv", "--out", "new.csv").err
    assert cli("predict", run[1], "later.csv", "--group", "mother", "--out", "new.csv").status == 0
    ranked = pd.read_csv("new.csv").set_index("group")
    assert ranked[TRAITS[0]].corr(later.effects[TRAITS[0]]) > 0.75 and ranked.selected.sum() == 6
    np.testing.assert_allclose(run[0].model.predict(later.table)["index"], ranked["index"])


@pytest.mark.parametrize(
    "overrides", [QUICK, [*PAPER, "blups=refit", "head.loss=logistic", "head.alphas=[10]"]]
)
def test_a_held_out_familys_lab_values_never_reach_its_prediction(table, overrides):
    table = table.copy()
    table.loc[::5, TRAITS[1]] = np.nan
    changed = table.copy()
    changed.loc[table.family == "F03", TRAITS] = np.arange(24).reshape(8, 3) * 50.0
    before, after = (selected(rows, [*overrides, "outliers=keep"]).predictions for rows in (table, changed))
    hidden = before.group == "F03"
    np.testing.assert_allclose(before.predicted[hidden], after.predicted[hidden], rtol=1e-9)
    assert not np.allclose(before.predicted[~hidden], after.predicted[~hidden])


def test_with_lab_values_shuffled_between_families_nothing_is_predicted():
    table = trial(families=60, unassayed=0).table
    table[TRAITS] = (
        table[TRAITS].to_numpy().reshape(60, 8, 3)[np.random.default_rng(0).permutation(60)].reshape(-1, 3)
    )
    result = selected(table)
    assert max(scores["r2"] for scores in result.metrics["models"]["frcf_mtr"].values()) < 0.05
    assert "Spectra cannot rank families" in repr(result)


def test_the_papers_anchor_matches_a_scikit_learn_loop_and_its_run_can_be_loaded(table, tmp_path):
    result = selected(table, PAPER, out=tmp_path / "run")
    assert len(result.model.library) == 9 and result.gates.weight.max() <= 0.75
    assayed = result.ranking[result.ranking.assayed][TRAITS]
    blups = result.blups.pivot(index="group", columns="target", values="blup").loc[
        result.ranking.group[assayed.index]
    ]
    np.testing.assert_allclose(assayed, blups[TRAITS] + result.components["mean"].to_numpy())
    scaled = (assayed - result.components["mean"].to_numpy()) / assayed.std()
    np.testing.assert_allclose(result.ranking["index"][assayed.index], scaled.mean(axis=1))
    pd.testing.assert_frame_equal(hsinet.load(tmp_path / "run").predict(table), result.model.predict(table))

    from hsinet.evaluation.splits import Splitter

    assayed = table.dropna()
    family, x, y = (
        np.arange(160) // 8,
        assayed.filter(regex=r"heartwood_\d").to_numpy(),
        assayed[TRAITS[0]].to_numpy(),
    )
    member = Splitter().members(family, seed=0)[0]
    inner, trees = member.inner_folds(family, 4), np.zeros(160)
    for fold in range(-1, 4):
        training = member.train & (inner != fold)
        trees[inner == fold] = PLSRegression(5).fit(x[training], y[training]).predict(x[inner == fold])
    means, train = trees.reshape(20, 8).mean(1), member.train[::8]
    blups = result.blups.blup[:20].to_numpy() + result.components["mean"][0]
    found = result.predictions.query("model == 'tt_pls' and fold == 0 and target == @TRAITS[0]").predicted
    np.testing.assert_allclose(found, np.polyval(np.polyfit(means[train], blups[train], 1), means[~train]))


def test_spectra_add_to_a_family_with_few_assays():
    whole = trial(families=60, unassayed=0, trees=12)
    table = whole.table.copy()
    table.loc[table.index % 12 >= 3, TRAITS] = np.nan
    result, truth = selected(table, target=TRAITS[0]), whole.effects[TRAITS[0]]
    lab, both = result.blups.set_index("group").blup, result.ranking.set_index("group")[TRAITS[0]]
    assert both.corr(truth) > lab.corr(truth) + 0.1


def test_families_without_spectra_or_without_anything(table):
    table = table.copy()
    table.loc[table.family.isin(["F01", "F26"]), table.columns[9:]] = np.nan
    table.loc[table.family == "F25", "block"] = None
    table.loc[::3, table.columns[9:49]] = np.nan  # discs without heartwood
    result = selected(table)
    ranking = result.ranking.set_index("group")
    assert "F01" not in set(result.predictions.group) and ranking["rank"].drop("F26").notna().all()
    assert pd.isna(ranking["rank"]["F26"]) and not ranking.selected["F26"]
    assert result.model.predict(table)["rank"].notna().sum() == 24


def test_equal_families_cannot_be_ranked(cli):
    table = simulate_trial(families=6, trees=3, bands=5, tissues=()).table.assign(y=[9, 10, 11] * 6)
    table.to_csv("t.csv", index=False)
    ended = cli("select", "t.csv", "--target", "y", "--group", "family", "--out", "run", "split.repeats=1")
    assert ended.status == 0 and "cannot be ranked" in ended.out
    assert not pd.read_csv("run/ranking.csv").selected.any()
    assert hsinet.load("run").predict(table)["rank"].isna().all()


def test_an_auxiliary_set_is_kept_only_if_it_helps():
    table = trial(families=40, unassayed=0).table
    rng = np.random.default_rng(0)
    table = table.assign(hint=table[TRAITS[2]] + rng.normal(size=320), noise=rng.normal(size=320))
    table.loc[::50, "hint"] = np.nan
    result = selected(
        table, [*QUICK, "blups=fixed"], TRAITS[2], auxiliary={"good": ["hint"], "idle": "noise"}
    )
    assert not result.ablation.kept[1] and "hint" in result.model.auxiliary
    assert "Do other measurements help?" in result.page().html()
    assert len(result.model.predict(table)) == 40


def test_own_folds_leave_one_family_out_and_any_model_in_the_library(table):
    small = table[table.family <= "F09"]
    result = selected(small.assign(site=small.family.str[2].astype(int) % 3), QUICK, fold="site")
    assert result.folds.groupby("fold").group.apply(list)[0] == ["F03", "F06", "F09"]
    result = selected(small, [*QUICK, "split=leave_group_out", "library=[rank_head]"], block=None)
    assert sorted(result.folds.fold) == list(range(9)) and len(result.model.library) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lower", "sapwood_lignin"], "not a --target"),
        (["--weight", "heartwood_lignin"], "a trait and a number"),
        (["--fold", "block"], "never splits a family"),
        (["keep=2.5"], "keep must be"),
        (["keep=27"], "more than the 26 families"),
        (["model=mlp"], "library="),
        (["library=[both_plz]"], "both_pls"),
        (["split.folds=30"], "only 20"),
    ],
)
def test_mistakes_are_named(cli, table, words, message):
    table.to_csv("t.csv", index=False)
    ended = cli("select", "t.csv", "--target", TRAITS[0], "--group", "family", *words)
    assert ended.status == 2 and message in ended.err


def test_the_public_trials(shared):
    tables = shared / "data" / "tables"
    flags = {"overrides": ["split.repeats=1"], "block": "block"}
    result = hsinet.select(
        tables / "bundleflower_nir/data.csv.gz", ["protein", "adf", "ndf"], "accession", **flags
    )
    assert (len(result.ranking), result.ranking.assayed.sum()) == (79, 54)
    assert result.ranking["rank"].notna().all() and result.ranking["index"].is_unique
    assert "cannot be ranked on 'protein', 'adf'" in repr(result)
    assert result.components.h2[:2].tolist() == result.gain.gain[:2].tolist() == [0, 0]
    july = pd.read_csv(tables / "slash_pine_uav/data.csv.gz").query("month == 7")
    result = hsinet.select(july, ["height", "crown_area"], "family", **flags)
    assert len(result.ranking) == 20 and np.isfinite(result.predictions.predicted).all()
