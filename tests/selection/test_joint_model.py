"""What spectra and markers are credited with, and what they add to the lab's values."""

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.breeding import elimination
from hsinet.breeding.analysis import AnalysisSettings
from hsinet.breeding.from_table import build_trial
from hsinet.breeding.terms import Terms
from hsinet.formats.tables import read_table
from hsinet.selection.joint_model import JointModel
from hsinet.selection.scans import Scans

QUICK = ["split.repeats=1", "split.folds=3", "comparators=[]", "library=[tt_pls]", "model.components=1"]


BANDS = [str(nm) for nm in range(1000, 1060, 10)]


def laid_out(table, layout):
    """The trial with each family's first spectrum alone: copied to all its rows, on its own row, or beside a mean."""
    if layout == "copied":
        return table.assign(**table.groupby("family")[BANDS].transform("first"))
    if layout == "on one row":
        return table.assign(**table[BANDS].where(table.block == 0))
    means = table.assign(y=table.groupby("family").y.transform("mean"))
    return means[table.block == 0].drop(columns="block")


def selected(table, **flags):
    return hsinet.select(
        table, "y", "family", "block" if "block" in table else None, overrides=QUICK, **flags
    )


def test_the_ranking_is_the_blup_of_a_trait_and_its_prediction_at_the_stated_covariances(plots):
    table, _ = plots(unassayed=10, sees=(1, 1))
    table.loc[::7, "y"] = np.nan
    result = selected(table)
    stated = result.covariances.set_index("term").covariance
    genetic, residual = (stated[term].to_numpy()[[[0, 1], [1, 2]]] for term in ("family", "residual"))
    values = np.r_[table.y, result.study.folds.tree_predictions("frcf_mtr")[:, 0]]
    known = ~np.isnan(values)
    family = np.kron(np.eye(2), np.eye(40).repeat(4, 0))[known]
    blocks = np.kron(np.eye(2), np.tile(np.eye(4), (40, 1)))[known]
    across = np.kron(genetic, np.eye(40)) @ family.T
    precision = np.linalg.inv(family @ across + np.kron(residual, np.eye(160))[known][:, known])
    means = np.linalg.solve(blocks.T @ precision @ blocks, blocks.T @ precision @ values[known])
    expected = means[:4].mean() + (across @ precision @ (values[known] - blocks @ means))[:40]
    np.testing.assert_allclose(
        result.ranking.set_index("group").y[table.family.unique()], expected, atol=1e-3
    )


@pytest.mark.parametrize("layout", ["copied", "on one row", "one row a family"])
def test_one_spectrum_a_family_ranks_the_unassayed_with_intervals_that_hold(plots, layout):
    table, truth = plots(families=120, unassayed=50, sees=(1, 0))
    table[BANDS] += plots(seed=1, families=120, sees=(0, 1))[0][BANDS] - 0.5  # a sample's own error
    result = selected(laid_out(table, layout))
    unassayed = result.ranking.query("not assayed").set_index("group")
    first = table.groupby("family")[BANDS].first()
    assert unassayed.y.corr(truth) > (first @ np.linspace(-1, 1, 6))[unassayed.index].corr(truth) - 0.02
    assert (21.5 + truth[unassayed.index]).between(unassayed.y_lower, unassayed.y_upper).mean() >= 0.9
    assert (unassayed.trees_scanned == 1).all() and result.metrics["spectra_help"]
    assert ("genetic differences cannot be separated" in repr(result)) == (layout == "one row a family")
    later = result.model.predict(laid_out(table, layout), level=0.95).set_index("group").loc[unassayed.index]
    assert (later.y - unassayed.y).std() < 0.2 * unassayed.y.std()
    assert (21.5 + truth[later.index]).between(later.y_lower, later.y_upper).mean() >= 0.9


def test_with_one_row_a_family_the_assumed_share_sets_the_shrinkage(plots):
    table = laid_out(plots(families=60)[0].join(plots(seed=1, families=60, sees=(1, 1))[0][BANDS]), "means")
    result = hsinet.select(table, "y", "family", overrides=[*QUICK, "assumed_share=0.3"])
    values = result.ranking.set_index("group").y[table.family]
    assert np.polyfit(table.y, values, 1)[0] == pytest.approx(0.3, abs=0.03)


def test_a_spectrum_copied_from_one_plot_shares_a_residual_with_that_plot(plots):
    table, _ = plots(families=80, unassayed=20, sees=(0, 1))
    copied, placed = (selected(laid_out(table, layout)) for layout in ("copied", "on one row"))
    assert copied.covariances.query("term == 'residual'").correlation.min() > 0.9
    difference = copied.ranking.set_index("group").y - placed.ranking.set_index("group").y
    assert difference.abs().max() < 0.05
    assert not copied.metrics["spectra_help"]


def test_large_differences_between_unbalanced_sites_do_not_spoil_the_calibration(plots):
    table, truth = plots(families=60, unassayed=20, sees=(1, 0.5))
    table["y"] += 30 * table.block
    table[BANDS] += np.random.default_rng(0).normal(0, 0.1, (4, 6))[table.block]
    table = table.sample(frac=0.7, random_state=0)
    changed = table.assign(y=table.y + 3 * (table.family == "F3"))
    before, after = selected(table), selected(changed)
    assert before.ranking.query("not assayed").set_index("group").y.corr(truth) > 0.85
    hidden = before.predictions.group == "F3"
    np.testing.assert_allclose(
        before.predictions.predicted[hidden], after.predictions.predicted[hidden], rtol=1e-9
    )


def test_a_prediction_never_counts_against_its_own_trait(plots):
    table, _ = plots(unassayed=10, sees=(-0.5, 1))
    result = selected(table)
    predicted = pd.Series(result.study.folds.tree_predictions("frcf_mtr")[:, 0]).groupby(table.family).mean()
    assert result.covariances.query("term == 'family'").correlation.min() < 0
    assert result.ranking.query("not assayed").set_index("group").y.corr(predicted) > 0.99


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


def joint_model_of(table, predicted):
    """The model that ranks, with these predictions (trees,) in place of a calibration's."""
    trial = build_trial(read_table(table), ["y"], Terms.from_flags("family", "block"))
    settings = AnalysisSettings("auto", "profile", 0.95, 100, [], 0, traits="joint")
    return JointModel.fit(trial, Scans.from_trial(trial), trial.records, np.c_[predicted], settings)


def test_predictions_of_the_plot_and_of_unrelated_genes_are_seldom_credited(plots):
    credited, weights = [], []
    for seed in range(40):
        table, effects = plots(seed, unassayed=10, sees=(0, 1))
        surroundings = plots(seed)[0].y.to_numpy() - effects[table.family].to_numpy()
        other_genes = plots(100 + seed)[1][table.family].to_numpy()
        joint = joint_model_of(table, surroundings + seed % 2 * other_genes)
        credited.append(joint.spectra_p_value(np.ones(1)) < 0.05)
        weights.append(joint.correlations_with_predictions()[0])
    assert np.mean(credited) <= 0.1 and np.mean(weights) < 0.15


def test_perfect_predictions_of_unassayed_trees_give_nearly_the_blups_of_all_trees(plots):
    whole, _ = plots(sees=(1, 1))
    half = whole.assign(y=whole.y.where(whole.block < 2))
    full, lab = (
        hsinet.blup(table[["family", "block", "y"]], "y", "family", "block") for table in (whole, half)
    )
    joined = joint_model_of(half, whole.y).estimates(lambda fit: fit.merit)
    truth = full.effects.merit
    assert np.corrcoef(joined.value, truth.value)[0, 1] > 0.99
    assert np.corrcoef(lab.effects.blup, truth.value)[0, 1] < 0.96
    assert joined.reliability.mean() == pytest.approx(truth.reliability.mean(), abs=0.06)


def test_lab_only_rows_count_and_assays_are_counted_by_trait(plots):
    table, _ = plots(sees=(1, 1))
    table["z"] = plots(seed=1)[0].y.where(table.family != "F3")
    scans = table.drop(columns=["family", "block", "y", "z"])[table.index % 5 > 0]
    layout = table[["id", "family", "block"]].assign(id=table.id.str[2:], year=1 + (table.index == 0))
    sheets = [table[["id", "y"]], layout, table[["id", "z"]]]
    result = hsinet.select(scans, ["y", "z"], "family", "block", join=sheets, overrides=QUICK)
    pd.testing.assert_frame_equal(
        result.blups,
        hsinet.blup(table, ["y", "z"], "family", "block", overrides=["traits=joint", "shrinkage=2"]).blups,
    )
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


@pytest.mark.parametrize("copies", [1, 2])
def test_lines_that_are_too_many_for_a_joint_fit_still_gain_from_spectra(monkeypatch, tmp_path, copies):
    rng = np.random.default_rng(0)
    calls = rng.integers(0, 2, (120, 60)) * 2
    truth = 20 + (calls - 1) @ rng.normal(0, 60**-0.5, 60)
    markers = pd.DataFrame(calls).add_prefix("m").rename("L{}".format).reset_index(names="id")
    bands = 0.5 + 0.02 * np.outer(truth - 20 + rng.normal(0, 0.5, 120), np.linspace(-1, 1, 6))
    table = pd.DataFrame(bands + rng.normal(0, 0.002, bands.shape), columns=BANDS).assign(line=markers.id)
    tested = np.where(np.arange(120) < 80, truth, np.nan)
    table = pd.concat([table.assign(y=tested + rng.normal(size=120)) for _ in range(copies)])

    monkeypatch.setattr(elimination, "MAX_CORE", 150)
    result = hsinet.select(table, "y", "line", markers=markers, overrides=QUICK, out=tmp_path / "run")
    assert "the ranking uses an approximation" in " ".join(result.notes) and result.metrics["spectra_help"]
    untested = result.ranking.set_index("group").loc[markers.id[80:]]
    later = hsinet.load(tmp_path / "run").predict(table).set_index("group").y[untested.index]
    of_markers = result.lab.effects.merit.value[0, 80:]
    ours, saved, without = np.corrcoef([truth[80:], untested.y, later, of_markers])[0, 1:]
    assert min(ours, saved) > without + 0.1
    assert ((untested.y_lower < truth[80:]) & (truth[80:] < untested.y_upper)).mean() >= 0.9


def test_spectra_add_the_genetics_that_markers_miss(lines):
    table, markers, truth = lines
    result = hsinet.select(
        table.assign(y=table.y[:80]), "y", "id", markers=markers.iloc[:, :13], overrides=QUICK
    )
    [both] = result.study.joint.fits
    ours, of_markers = (
        np.corrcoef(fit.merit.value[0, 80:], truth[80:])[0, 1]
        for fit in (both.ranking_fit, both.estimated_fit)
    )
    assert ours > of_markers + 0.03
