import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.simulation.trial import simulate_trial

PLS = ["model=pls", "split.folds=3"]


def trial(seed=0):
    return simulate_trial(families=30, trees=4, bands=30, tissues=(), seed=seed).table


def test_a_wrong_value_is_told_from_a_wrong_scan(tmp_path):
    table = trial()
    table.loc[7, "lignin"] += 5 * table["lignin"].std()
    table.loc[[20, 41], table.filter(regex=r"^\d").columns[10:15]] *= 1.1
    hsinet.train(table, ["lignin", "cellulose"], overrides=PLS, out=tmp_path / "run")
    named = pd.read_csv(tmp_path / "run/outliers.csv")
    assert dict(zip(named["row"], named["suspect"], strict=True)) == {7: "lab value", 20: "scan", 41: "scan"}
    assert len(named) == 3 and named["id"][0] == table["id"][7]
    assert f"Check the lab value of &#39;{table['id'][7]}" in (tmp_path / "run/report.html").read_text()


def test_a_lab_value_that_another_scan_bears_out_is_not_blamed():
    table = trial()
    table["lignin"] = hsinet.train(table, "lignin", overrides=PLS).model.predict(table)["lignin"]
    table["lignin"] += np.random.default_rng(0).normal(0, 0.1 * table["lignin"].std(), len(table))
    low, high = table["lignin"].sort_values().index[[10, -10]]
    mixed_up = table.loc[[high]].assign(**table.loc[low, ["id", "family", "block", "lignin"]])
    named = hsinet.train(pd.concat([table, mixed_up]), "lignin", overrides=PLS).outliers
    assert named[["row", "suspect"]].to_numpy().tolist() == [[120, "scan"]]
    assert named["distance"][0] < 1


def test_a_wrong_class_is_named():
    table = trial()
    kind = np.arange(120) % 2
    table[table.filter(regex=r"^\d").columns[5:9]] += 0.05 * kind[:, None]
    kind[11] = 0
    named = hsinet.train(table.assign(kind=np.array(["ash", "oak"])[kind]), "kind", overrides=PLS).outliers
    assert named[["row", "observed", "predicted"]].to_numpy().tolist() == [[11, "ash", "oak"]]


def test_clean_tables_have_hardly_any_suspects():
    named = [hsinet.train(trial(seed), "lignin", overrides=PLS).outliers for seed in range(6)]
    assert sum(map(len, named)) <= 0.01 * 6 * 120


@pytest.mark.parametrize(("target", "column"), [("lignin", "distance"), ("distance", "spectral_distance")])
def test_the_distance_orders_rows_and_its_limit_is_outside(target, column):
    model = hsinet.train(trial().rename(columns={"lignin": target}), target, overrides=PLS).model
    new = trial(1).loc[[0] * 6].reset_index(drop=True)
    new[new.columns[20]] += [0, 0.01, 0.02, 0.04, 0.08, 0.16]
    predicted = model.predict(new)
    assert predicted[column].is_monotonic_increasing
    assert predicted["outside"].equals(predicted[column] > 1) and predicted["outside"].nunique() == 2
