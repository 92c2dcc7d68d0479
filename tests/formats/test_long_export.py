"""A long export gives the same results as a table with a column for each trait."""

import numpy as np
import pandas as pd
import pytest

import hsinet

TRAITS = ["dry matter", "height"]


@pytest.fixture
def wide():
    rng = np.random.default_rng(0)
    plots = pd.DataFrame({"id": [f"p{row}" for row in range(36)], "rep": np.repeat([1, 2, 3], 12)})
    plots["line"] = [f"L{row % 12}" for row in range(36)]
    values = np.tile(rng.normal(30, 3, (12, 2)), (3, 1)) + rng.normal(size=(36, 2))
    return plots.join(pd.DataFrame(values.round(2), columns=TRAITS))


def long(wide, trait="trait", value="value"):
    rows = wide.melt([name for name in wide if name not in TRAITS], TRAITS, trait, value)
    rows["timestamp"] = pd.Timestamp("2024-05-01") + pd.to_timedelta(rows.index, "min")
    rows["person"] = np.random.default_rng(0).choice(["A", "B"], len(rows))
    rows["unit"] = np.where(rows[trait] == "height", "cm", "%")
    return rows.assign(observationDbId=rows.index + 500)


@pytest.mark.parametrize("headers", [("trait", "value"), ("observationVariableName", "Value")])
def test_the_traits_names_are_targets(wide, headers, tmp_path):
    wide.loc[::7, "height"] = np.nan
    long(wide, *headers).dropna().sample(frac=1, random_state=0).to_csv(tmp_path / "long.csv", index=False)
    found, right = (hsinet.blup(table, TRAITS, "line", "rep") for table in (tmp_path / "long.csv", wide))
    pd.testing.assert_frame_equal(found.blups, right.blups, rtol=1e-5)


def test_a_long_table_may_hold_spectra_or_be_joined(wide):
    spectra = pd.DataFrame(np.random.default_rng(0).random((36, 4)), columns=["500", "510", "520", "530"])
    right = hsinet.read_table(wide.join(spectra))
    for found in (
        hsinet.read_table(long(wide.join(spectra))),
        hsinet.read_table(wide[["id"]].join(spectra), join=long(wide)),
    ):
        np.testing.assert_array_equal(found.spectra, right.spectra)
        np.testing.assert_array_equal(found.numbers("dry matter"), right.numbers("dry matter"))


def test_the_values_of_several_traits_are_not_pooled(wide):
    with pytest.raises(hsinet.InputError, match="column 'trait': 'dry matter', 'height'"):
        hsinet.blup(long(wide), "value", "line", "rep")
    chosen = hsinet.blup(long(wide), "value", "line", "rep", where="trait=height")
    assert chosen.components.h2[0] == pytest.approx(
        hsinet.blup(wide, "height", "line", "rep").components.h2[0]
    )


def test_a_second_reading_is_kept_and_a_bad_cell_is_found(wide, tmp_path):
    rows = long(wide).astype({"value": object})
    assert len(hsinet.read_table(pd.concat([rows, rows[:1].assign(value=1.0, observationDbId=0)]))) == 37
    rows.loc[40, "value"] = "tall"
    rows.to_csv(tmp_path / "long.csv", index=False)
    with pytest.raises(hsinet.InputError, match="line 42"):
        hsinet.blup(tmp_path / "long.csv", "height", "line", "rep")
