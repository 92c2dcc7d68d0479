import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet import InputError
from hsinet.datamodules.table import TableDataModule
from hsinet.simulation.trial import simulate_trial


def train(table, target="lignin", *overrides, **flags):
    return hsinet.train(table, target, overrides=["model=pls", *overrides], **flags)


@pytest.mark.parametrize("dropped", [[], ["family"], ["family", "id"]])
def test_results_do_not_depend_on_the_order_of_rows(trial_table, dropped):
    table, group = trial_table.drop(columns=dropped), None if dropped else "family"
    order = np.random.default_rng(0).permutation(len(table))
    plain, shuffled = (train(each, group=group).predictions for each in (table, table.iloc[order]))
    assert (plain["fold"].to_numpy()[order] == shuffled["fold"]).all()
    np.testing.assert_allclose(plain["predicted"].to_numpy()[order], shuffled["predicted"], rtol=1e-9)


def test_repeat_scans_stay_together_without_a_group(trial_table):
    folds = train(pd.concat([trial_table] * 2), "lignin", "split.repeats=2").predictions
    assert (folds.groupby(["repeat", "id"])["fold"].nunique() == 1).all()


def test_an_id_in_two_groups_is_refused(trial_table):
    with pytest.raises(InputError, match=r"id '0' has 'family' 'F02' here and 'F01'"):
        train(trial_table.assign(id=trial_table.index % 5), group="family")


def test_own_folds_are_held_out_once_and_may_not_cut_a_group(trial_table):
    run = train(trial_table, "lignin", group="family", fold="batch")
    assert run.predictions["fold"].tolist() == trial_table["batch"].tolist()
    with pytest.raises(InputError, match=r"family 'F01' has 'block'.*keep groups"):
        train(trial_table, group="family", fold="block")


def test_a_missing_target_drops_the_row_for_that_target_alone(trial_table):
    table = trial_table.assign(cellulose=trial_table["cellulose"].mask(trial_table.index % 4 == 0))
    both = train(table, ["lignin", "cellulose"], group="family").predictions
    for target, rows in (("lignin", 60), ("cellulose", 45)):
        alone, together = train(table, target, group="family").predictions, both[both["target"] == target]
        assert together["row"].tolist() == alone["row"].tolist() and len(alone) == rows
        np.testing.assert_allclose(together["predicted"], alone["predicted"], rtol=1e-9)


def test_rows_without_a_group_or_a_spectrum_are_counted(trial_table):
    table = trial_table.copy()
    table.loc[:2, "family"] = None
    table.iloc[10:12, 6:46] = np.nan
    run = train(table, group="family")
    assert sorted(set(range(60)) - set(run.predictions["row"])) == [0, 1, 2, 10, 11]
    assert "Left out 2 of 60 rows, which lack a spectrum." in run.notes
    assert "Left out 3 of 60 rows, which lack 'family'." in run.notes


def test_classes_coded_as_numbers_and_mixed_targets(trial_table):
    coded = train(trial_table, "batch", "task=classification")
    assert {"p_0", "p_1", "p_2"} < set(coded.predictions)
    mixed = train(trial_table, ["grade", "lignin"], group="family")
    assert [next(iter(each)) for each in mixed.metrics["models"]["pls"].values()] == ["accuracy", "rmse"]
    columns = ["id", "grade", "p_low", "p_mid", "p_top", "lignin", "lignin_lower", "lignin_upper", "outside"]
    assert list(mixed.model.predict(trial_table)) == [*columns, "distance"]


def test_too_many_classes_are_refused():
    with pytest.raises(InputError, match="2 to 200"):
        train(simulate_trial(families=26, bands=20).table, "id")


def test_a_target_is_predicted_from_its_own_tissue_unless_paired():
    table = simulate_trial(families=8, bands=20).table.rename(columns={"sapwood_lignin": "SWL"})

    def tissues(target, *overrides):
        return train(table, target, *overrides, group="family").model.tissues

    assert tissues("heartwood_lignin") == ["heartwood"]
    assert tissues("SWL", "+data.tissues.sapwood=[SWL]") == ["sapwood"]
    assert tissues("SWL") == tissues("heartwood_lignin", "data=paired") == ["heartwood", "sapwood"]


def test_the_simulated_trial_needs_no_table():
    run = hsinet.train(overrides=["data=simulated", "model=pls", "data.design.bands=60"])
    assert len(run.metrics["models"]["pls"]) == 6
    assert min(each["r2"] for each in run.metrics["models"]["pls"].values()) > 0.3


def test_dataloaders_serve_a_fold_to_any_lightning_module(trial_table):
    data = TableDataModule(
        trial_table, target="lignin", group="family", fold="batch", test_fold=2, validate=False
    )
    ((x, y),) = data.test_dataloader()
    np.testing.assert_allclose(y[:, 0], trial_table["lignin"][40:], rtol=1e-6)
    assert (x.shape, len(data.train_dataloader().dataset)) == ((20, 40), 40)


@pytest.fixture(scope="module")
def discs():
    """A trial, and the same with no heartwood spectrum for every fifth disc."""
    table = simulate_trial(families=8, trees=5, bands=20).table
    lacking = table.copy()
    lacking.loc[::5, table.columns.str.match(r"heartwood_\d")] = np.nan
    return table, lacking


@pytest.mark.parametrize("model", ["pls", "kernel_ridge"])
def test_a_disc_without_heartwood_still_counts_for_its_sapwood(discs, model):
    whole, lacking = discs
    references = {"heartwood_lignin": whole[whole.index % 5 > 0], "sapwood_lignin": whole}
    run = train(lacking, list(references), f"model={model}", group="family")
    assert "8 rows lack the heartwood spectrum, so their 'heartwood_lignin' is not used." in run.notes
    new = run.model.predict(lacking)
    for target, table in references.items():
        alone = train(table, target, f"model={model}", group="family")
        held = run.predictions[run.predictions["target"] == target]
        assert held["row"].tolist() == table.index.tolist()
        np.testing.assert_allclose(held["predicted"], alone.predictions["predicted"], rtol=1e-7)
        expected = alone.model.predict(table).set_index(table.index).reindex(whole.index)
        np.testing.assert_allclose(new[target], expected[target], rtol=1e-7)
    assert not new["outside"][::5].all()
    pd.testing.assert_frame_equal(run.model.predict(lacking[:1]), new[:1])


def test_a_model_of_both_tissues_leaves_out_rows_that_lack_one(discs):
    run = train(discs[1], "sapwood_lignin", "data=paired", group="family")
    assert run.predictions["row"].tolist() == [row for row in range(40) if row % 5]
    assert run.model.predict(discs[1])["sapwood_lignin"].isna().tolist() == [
        row % 5 == 0 for row in range(40)
    ]
    with pytest.raises(InputError, match="no row has the spectra"):
        run.model.predict(discs[1][::5])
    with pytest.raises(InputError, match="no row has both"):
        train(discs[1][::5], "heartwood_lignin", group="family")


def test_one_unnamed_spectrum_does_not_stand_for_two_tissues(discs):
    model = train(discs[0], ["heartwood_lignin", "sapwood_lignin"], group="family").model
    unnamed = discs[0].filter(regex=r"sapwood_\d").rename(columns=lambda name: name.removeprefix("sapwood_"))
    with pytest.raises(InputError, match="without a tissue's name"):
        model.predict(unnamed)


@pytest.mark.parametrize("name", ["outside", "lignin_lower", "p_low"])
def test_a_target_named_like_an_output_column_is_refused(trial_table, name):
    with pytest.raises(InputError, match=f"two columns named '{name}'"):
        train(trial_table.rename(columns={"cellulose": name}), ["lignin", "grade", name], group="family")


def test_classes_that_are_the_groups_are_refused(trial_table):
    with pytest.raises(InputError, match="lies within one group"):
        train(trial_table, "family", group="family")
