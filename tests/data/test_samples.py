"""Repeat scans and copies are one sample, and distinct samples stay apart."""

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet import InputError
from hsinet.data.samples import RepeatFinder
from hsinet.datamodules.table import TableDataModule
from hsinet.estimators import SpectralRegressor

NM = np.arange(1000, 1800, 20)
PEAKS = np.exp(-(((NM - np.c_[1050:1800:100]) / 50) ** 2))


def scans(repeats=3, noise=0.05, decimals=3, samples=60, seed=0):
    """Shuffled scans and each one's sample. ``noise`` is the scans' spread over the samples'. ``y`` is not in them."""
    rng = np.random.default_rng(seed)
    sample = rng.permutation(np.repeat(np.arange(samples), repeats))
    amounts = rng.normal(size=(samples, len(PEAKS)))[sample] + noise * rng.normal(
        size=(len(sample), len(PEAKS))
    )
    spectra = (np.linspace(0.3, 0.8, len(NM)) + 0.02 * amounts @ PEAKS) * rng.normal(
        1, 0.03, (len(sample), 1)
    )
    table = pd.DataFrame(spectra + rng.normal(0, 2e-4, spectra.shape), columns=NM.astype(str))
    table["y"] = rng.normal(25, 2, samples).round(decimals)[sample]
    table["kind"] = rng.choice(["sound", "sick"], samples)[sample]
    return table, sample


def study(table, target="y", **flags):
    data = TableDataModule(table, target=target, **flags)
    data.setup()
    return data.study


def are_whole(units, parts):
    return (pd.Series(parts).groupby(units).nunique() == 1).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("y", {}),
        ("kind", {}),
        ("y", {"decimals": 0}),
        ("kind", {"repeats": [3] * 5 + [1] * 55}),
        ("kind", {"repeats": [1, 2, 4, 9] * 15}),
        ("y", {"noise": 2, "decimals": 5}),
        ("y", {"noise": 0.4, "decimals": 5, "repeats": [2, 1, 1] * 20}),
        ("kind", {"noise": 0.12}),
    ],
)
def test_the_groups_are_the_samples(target, settings, ids, seed):
    table, sample = scans(**settings, seed=seed)
    groups = study(table.assign(id=range(len(table))) if ids else table, target).groups
    assert are_whole(sample, groups) and are_whole(groups, sample)


def test_noisy_scans_with_rounded_values_are_told_by_their_ids_or_other_values():
    table, sample = scans(noise=2, decimals=1)
    number = pd.Series(sample).groupby(sample).cumcount()
    named = table.assign(id=[f"S{each}_{scan}" for each, scan in zip(sample, number, strict=True)])
    weighed = table.assign(weight=np.random.default_rng(1).normal(80, 9, 60).round(2)[sample])
    for rows in (named, weighed):
        groups = study(rows).groups
        assert are_whole(sample, groups) and are_whole(groups, sample)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "rounded",
    [
        lambda y: y.round(),
        lambda y: y.round(1),
        lambda y: y.round(2),
        lambda y: np.log(y.round(1) - 15),
        lambda y: (y - 25).clip(0),
        lambda y: y.round() / (20 + y.index % 7),
        lambda y: y.where(y.index >= 70, y.round()),
        lambda y: y.where(y.index % 2 == 0, y.round()),
    ],
)
def test_values_that_tie_by_rounding_join_nothing(rounded, seed):
    table = scans(repeats=1, samples=200, seed=seed)[0]
    table = table.assign(id=[f"F{row // 5}_{row % 5}" for row in table.index], y=rounded(table.y))
    table = table.assign(dry=100 - table.y, family=1 + table.index // 5)
    assert len(set(study(table, group="none").groups)) == 200
    assert len(set(study(table, "kind", group="none").groups)) == 200
    assert hsinet.blup(table, "y", "family", overrides=["outliers=keep"]).components.trees[0] == 200


def test_tight_classes_and_coarse_pixels_are_no_samples():
    table, sample = scans(repeats=8, samples=12)
    assert len(set(study(table.assign(kind="k" + pd.Series(sample).astype(str)), "kind").groups)) == 96
    pixels = np.random.default_rng(0).integers(0, 40, (5000, 3)).astype(float)
    regions = (np.arange(5000) // 50).astype(str).astype(object)
    assert RepeatFinder(pixels, ids=regions).samples().max() == 99


def test_a_large_table_is_searched_where_some_rows_show_repeats():
    table, sample = scans(repeats=2, samples=2000)
    found = RepeatFinder(table[NM.astype(str)].to_numpy()).samples()
    assert are_whole(sample, found) and are_whole(found, sample)


def test_a_partly_filled_group_keeps_every_scan_with_its_sample():
    table, sample = scans()
    table["family"] = np.where((sample < 40) & (table.index % 2 == 0), 1 + sample // 4, np.nan)
    found = study(table)
    assert (
        len(found.table) == 180 and are_whole(sample, found.groups) and are_whole(table.family, found.groups)
    )


def test_groups_that_share_a_sample_are_held_out_together():
    table, sample = scans()
    table["family"] = 1 + sample // 4
    table.loc[np.argmax(sample == 0), "family"] = 9
    found = study(table, group="family")
    assert are_whole(sample, found.groups) and are_whole(table.family, found.groups)
    assert len(set(found.groups)) == 14 and len(found.table) == 180


def test_many_shared_samples_do_not_chain_the_groups():
    table, sample = scans()
    table["family"] = 1 + sample // 4
    table.loc[[np.argmax(sample == each) for each in range(4, 60, 4)], "family"] -= 1
    found = study(table, group="family")
    assert len(set(found.groups)) == 15 and are_whole(sample[found.table.rows], found.groups)
    assert len(study(table).table) == 180 and are_whole(sample, study(table).groups)


@pytest.mark.parametrize("flags", [{"test": "part=1"}, {"fold": "part"}])
def test_no_sample_lies_on_both_sides_of_the_users_folds(flags):
    table, sample = scans()
    table["part"] = np.where(table.index < 10, 1, sample % 3)
    found = study(table, **flags)
    assert 150 < len(found.table) < 180 and set(sample[found.table.rows]) == set(sample)
    assert all(are_whole(sample[found.table.rows], fold.train) for fold in found.folds)
    with pytest.raises(InputError, match="Scans of the same samples lie in different parts"):
        study(table.assign(part=pd.Series(sample).groupby(sample).cumcount()), **flags)


def test_an_estimator_does_not_tune_itself_on_repeat_scans():
    table, sample = scans(samples=30)
    x = table[NM.astype(str)]
    found, told = (
        SpectralRegressor("pls").fit(x, table.y, groups) for groups in (None, pd.factorize(sample)[0])
    )
    np.testing.assert_array_equal(found.predict(x), told.predict(x))


def test_validate_and_sample_count_samples():
    table, sample = scans()
    picks = hsinet.sample(table.drop(columns=["y", "kind"]), 40).picks
    assert len(set(sample[picks["row"]])) == 40
    run = hsinet.train(scans(repeats=1, seed=1)[0], "y", overrides=["model=pls"])
    assert hsinet.validate(run, table).metrics["counts"]["pls"]["y"]["groups"] == 60


@pytest.mark.parametrize("decimals", [0, 2])
def test_a_trial_counts_each_tree_once_and_each_plot_of_a_line(decimals):
    table, sample = scans(decimals=decimals)
    table = table.assign(family=1 + sample // 4, id=range(180))
    assert hsinet.blup(table, "y", "family").components.trees[0] == 60
    lines = table.groupby(sample).transform("first").assign(family=1 + sample, id=range(180))
    lines["y"] += np.random.default_rng(0).normal(size=180).round(decimals)
    assert hsinet.blup(lines, "y", "family").components.trees[0] == 180


@pytest.mark.parametrize(
    ("file", "target", "samples"),
    [
        ("benchmarks/corn", "oil", 80),
        ("benchmarks/tablets_idrc2002", "assay", 655),
        ("benchmarks/nirsoil", "CEC", 447),
        ("tables/bundleflower_nir", "protein", 74),
        ("tables/ely_crops_leaf", "cn_ratio", 178),
    ],
)
def test_real_tables_have_their_known_samples(shared, file, target, samples):
    table = hsinet.read_table(shared / "data" / file / "data.csv.gz")
    values = table.numbers(target)
    assert len(set(RepeatFinder.from_table(table, [values]).samples()[~np.isnan(values)])) == samples


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("kind", {"repeats": 50, "samples": 40}),
        ("kind", {"noise": 0.4}),
        ("y", {"repeats": 50, "samples": 20, "decimals": 0}),
        ("y", {"repeats": 12, "samples": 8, "noise": 0.4}),
    ],
)
def test_scans_that_follow_each_other_stay_together_however_many_they_are(target, settings):
    table, sample = scans(**settings)
    order = np.argsort(sample)
    assert are_whole(sample[order], study(table.iloc[order], target).groups)


@pytest.mark.parametrize("order", ["sorted", "alternating"])
def test_distinct_samples_in_the_order_of_what_their_spectra_show_stay_apart(order):
    table, _ = scans(repeats=1, samples=240)
    level = np.arange(240) // 20 if order == "sorted" else np.arange(240) // 5 % 8
    table.iloc[:, : len(NM)] += 0.2 * np.random.default_rng(0).normal(size=(12, len(PEAKS)))[level] @ PEAKS
    assert len(set(study(table.assign(kind=[f"kind {each}" for each in level]), "kind").groups)) == 240


def test_real_leaves_of_one_species_that_were_scanned_in_turn_stay_apart(shared):
    assert len(set(study(shared / "data/tables/ely_crops_leaf/data.csv.gz", "species").groups)) == 178
