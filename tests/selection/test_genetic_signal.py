"""What spectra and markers are credited with, and what they add to the lab's values."""

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.breeding.from_table import trial_of
from hsinet.breeding.terms import Terms
from hsinet.formats.tables import read_table
from hsinet.selection.genetic_signal import GeneticSignal, genetic_evidence, genetic_p

QUICK = ["split.repeats=1", "split.folds=3", "comparators=[]", "library=[tt_pls]", "model.components=1"]


def trial_from(table):
    return trial_of(read_table(table), ["y"], Terms.of("family", "block"))


def test_the_genetic_correlation_is_that_of_the_analysis_of_covariance(plots):
    trial = trial_from(plots()[0])
    x = trial.values + plots(seed=1)[0][["y"]].to_numpy()
    both = np.stack([x, trial.values]).reshape(2, 40, 4)
    both -= both.mean(1, keepdims=True)
    left = (both - both.mean(2, keepdims=True)).reshape(2, -1)
    genetic = np.cov(both.mean(2)) - left @ left.T / (39 * 3) / 4
    expected = genetic[0, 1] / np.sqrt(genetic[0, 0] * genetic[1, 1])
    assert genetic_evidence(trial, x, trial.values).estimate[0] == pytest.approx(expected, abs=1e-4)


def test_predictions_of_the_plot_and_of_unrelated_genes_are_seldom_credited(plots):
    credited, weights = [], []
    for seed in range(40):
        table, effects = plots(seed, unassayed=10)
        trial, other_genes = trial_from(table), plots(100 + seed)[1][table.family].to_numpy()
        surroundings = plots(seed)[0].y.to_numpy() - effects[table.family].to_numpy()
        lab, x = trial.fit(), (surroundings + seed % 2 * other_genes)[:, None]
        credited.append(genetic_p(trial, x, lab, np.ones(1)) < 0.05)
        weights.append(GeneticSignal.of(trial, x, trial.values, lab).weight[0])
    assert np.mean(credited) <= 0.1 and np.mean(weights) < 0.15


def test_perfect_predictions_of_unassayed_trees_give_nearly_the_blups_of_all_trees(plots):
    whole = trial_from(plots()[0])
    values = np.where(np.arange(160)[:, None] % 4 < 2, whole.values, np.nan)
    lab, full = whole.fit(values), whole.fit().merit
    joined = GeneticSignal.of(whole, whole.values, values, lab).added_to(
        lab.merit, np.ones((1, 40), bool), lambda fit: fit.merit
    )
    assert np.corrcoef(joined.value, full.value)[0, 1] > 0.99 > np.corrcoef(lab.blup, full.value)[0, 1] + 0.03
    assert joined.reliability.mean() == pytest.approx(full.reliability.mean(), abs=0.06)


@pytest.mark.parametrize("genetic", [0, 1])
def test_the_verdict_the_ranking_and_the_saved_model_follow_the_genetics(plots, tmp_path, genetic):
    table, truth = plots(unassayed=12, sees=(genetic, 1))
    result = hsinet.select(table, "y", "family", "block", overrides=QUICK, out=tmp_path / "run")
    assert result.metrics["spectra_help"] is bool(genetic)
    assert result.metrics["models"]["frcf_mtr"]["y"]["spearman"] > 0.2  # the same plots agree either way
    later = hsinet.load(tmp_path / "run").predict(plots(seed=5, sees=(genetic, 1))[0])
    unassayed = result.ranking.query("not assayed").set_index("group").y
    if genetic:
        assert unassayed.corr(truth) > 0.7 and later.set_index("group").y.corr(plots(seed=5)[1]) > 0.7
    else:
        assert max(unassayed.std(), later.y.std()) < 0.15 and result.ranking.query("selected").assayed.all()


def test_lab_only_rows_count_and_assays_are_counted_by_trait(plots):
    table, _ = plots(sees=(1, 1))
    table["z"] = plots(seed=1)[0].y.where(table.family != "F3")
    scans = table.drop(columns=["family", "block", "y", "z"])[table.index % 5 > 0]
    layout = table[["id", "family", "block"]].assign(id=table.id.str[2:], year=1 + (table.index == 0))
    sheets = [table[["id", "y"]], layout, table[["id", "z"]]]
    result = hsinet.select(scans, ["y", "z"], "family", "block", join=sheets, overrides=QUICK)
    pd.testing.assert_frame_equal(result.blups, hsinet.blup(table, ["y", "z"], "family", "block").blups)
    ranking = result.ranking.set_index("group")
    assert ranking.loc["F3", ["assayed", "y_assays", "z_assays"]].tolist() == [False, 4, 0]
    assert ranking.assayed.sum() == 39 and ranking.trees_scanned.sum() == 128
    assert hsinet.blup(scans, "y", "family", join=sheets, where={"year": 1}).components.trees[0] == 159
    with pytest.raises(hsinet.InputError, match=r"joined DataFrame, row 5 \(id 'P-106'\)"):
        hsinet.blup(scans, "y", "family", join=[sheets[0].replace({table.y[5]: "x"}), layout])


@pytest.fixture(scope="module")
def lines():
    """Lines with one record each, their markers and their true values. The last 20 have only a spectrum."""
    rng = np.random.default_rng(0)
    calls = rng.integers(0, 2, (120, 25)) * 2
    truth, names = (calls - 1) @ rng.normal(0, 0.2, 25), [f"L{number}" for number in range(120)]
    y = 20 + truth + rng.normal(0, 0.8, 120)
    bands = 0.5 + 0.02 * np.outer(y - 20 + rng.normal(0, 0.5, 120), np.linspace(-1, 1, 4))
    table = pd.DataFrame(bands + rng.normal(0, 0.002, bands.shape), columns=["500", "510", "520", "530"])
    table = table.assign(id=names, y=np.where(np.arange(120) < 100, y, np.nan))
    return table, pd.DataFrame(calls).add_prefix("m").assign(id=names).set_index("id").reset_index(), truth


def test_markers_rank_lines_with_one_record_or_none(lines):
    table, markers, truth = lines
    result = hsinet.select(table[["id", "y"]], "y", "id", markers=markers)
    values = result.ranking.set_index("group").y[table.id]
    assert result.ranking["rank"].notna().all() and np.corrcoef(values[100:], truth[100:])[0, 1] > 0.6
    held = result.predictions.query("fold == 0").set_index("group")
    hidden = table[["id", "y"]].assign(y=table.y.where(~table.id.isin(held.index)))
    expected = hsinet.blup(hidden, "y", "id", markers=markers).blups.set_index("group").blup
    np.testing.assert_allclose(held.predicted - held.baseline, expected[held.index], atol=1e-5)
    assert result.sources.markers[0] == pytest.approx(
        result.predictions.observed.corr(result.predictions.predicted)
    )
    assert 0.3 < result.metrics["relatedness"]["closest"] < 0.7 and not result.metrics["spectra_help"]


def test_markers_and_spectra_predict_together_without_the_hidden_values(lines):
    table, markers, _ = lines
    changed = table.assign(y=table.y + 3 * (table.id == "L7"))
    result, other = (
        hsinet.select(rows, "y", "id", markers=markers, overrides=QUICK) for rows in (table, changed)
    )
    found = result.sources.iloc[0]
    assert found.both > found.markers + 0.1 and found.ranking > found.markers
    assert result.metrics["spectra_help"] and "the spectra add" in repr(result)
    assert "closest relative" in result.page().html()
    before, after = (run.held_out_sources.table().query("group == 'L7'").predicted for run in (result, other))
    np.testing.assert_allclose(before, after, rtol=1e-6)
