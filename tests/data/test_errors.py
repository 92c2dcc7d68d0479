import re
import shlex

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.data.errors import screen_spectra, screen_values
from hsinet.formats.tables import read_table
from hsinet.simulation.trial import simulate_trial

PLS = ["model=pls", "model.components=2"]
COMMANDS = {
    "train": PLS,
    "sweep": ["model=pls", "model.components=1,2"],
    "benchmark": PLS,
    "blup": [],
    "select": ["split.repeats=1", "library=[tt_pls]", "comparators=[tt_pls]"],
}


def run(command, table, *overrides):
    return getattr(hsinet, command)(
        table, "lignin", group="family", overrides=[*COMMANDS[command], *overrides]
    )


def bands(table):
    return table.columns[table.columns.str.fullmatch(r"[\d.]+")]


def changed(table, rows, columns, values):
    table = table.copy()
    table.loc[rows, columns] = values
    return table


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_refuses_errors_by_row(trial_table, command):
    with pytest.raises(hsinet.InputError, match=r"(?s)'F01-3'\): 0\n.*'F02-3'\): -9999\n.*outliers=drop"):
        run(command, changed(trial_table, [2, 7], "lignin", [0, -9999]))
    with pytest.raises(hsinet.InputError, match="outliers cannot be 'dorp'"):
        run(command, trial_table, "outliers=dorp")
    if command != "blup":
        with pytest.raises(hsinet.InputError, match=r"(?s)'F01-3'\): 65535 at band .*outliers=drop"):
            run(command, changed(trial_table, 2, bands(trial_table)[4], 65535))


@pytest.mark.parametrize(
    ("command", "result"), [("train", "predictions"), ("blup", "blups"), ("select", "ranking")]
)
def test_dropping_equals_emptying_the_cells(trial_table, command, result):
    wrong = changed(changed(trial_table, [2, 7], "lignin", [0, -9999]), 11, bands(trial_table)[4], -9999)
    emptied = changed(changed(trial_table, [2, 7], "lignin", np.nan), 11, bands(trial_table), np.nan)
    dropped = run(command, wrong, "outliers=drop")
    pd.testing.assert_frame_equal(getattr(dropped, result), getattr(run(command, emptied), result))
    assert wrong.loc[7, "lignin"] == wrong.loc[11, bands(trial_table)[4]] == -9999


def test_keeping_uses_the_values_as_they_stand(trial_table):
    wrong = changed(changed(trial_table, 7, "lignin", -9999), 11, bands(trial_table), 0)
    kept = run("train", wrong, "outliers=keep")
    assert list(kept.predictions["observed"]) == list(wrong["lignin"])
    assert sum("outliers=keep" in note for note in kept.notes) == 2


def test_a_faulty_scan_that_is_not_used_is_not_refused(trial_table):
    table = changed(changed(trial_table, 3, "lignin", np.nan), 3, bands(trial_table), 0)
    assert len(run("train", table).predictions) == len(table) - 1


def test_an_error_in_a_lab_sheet_is_named_by_that_sheet(cli, trial_table):
    trial_table.drop(columns="lignin").to_csv("scans.csv", index=False)
    changed(trial_table, 2, "lignin", 0)[["id", "lignin"]][::-1].to_csv("lab.csv", index=False)
    done = cli("blup", "scans.csv", "--join", "lab.csv", "--target", "lignin", "--group", "family")
    assert done.status == 2
    assert "lab.csv, line 59 (id 'F01-3'): 0" in done.err


def test_no_public_table_is_refused_for_its_values(shared):
    patterns = ("*/*/data*.csv.gz", "tables/*/original/*", "trials/agridat*/*.*.txt")
    files = [file for pattern in patterns for file in (shared / "data").glob(pattern)]
    traits = 0
    for file in files:
        table = read_table(file)
        numeric = [name for name in table.facts if table.is_numeric(name)]
        screened = screen_spectra(screen_values(table, numeric, "refuse"), "refuse")
        assert screened.spectra is table.spectra
        traits += len(numeric)
    assert len(files) >= 29
    assert traits > 140


def families(seed, count=24, trees=6):
    rng = np.random.default_rng(seed)
    family = np.repeat(np.arange(count), trees)
    values = 20 * np.exp(0.15 * rng.normal(size=count)[family] + 0.25 * rng.normal(size=len(family)))
    return pd.DataFrame({"family": [f"F{number}" for number in family], "y": values.round(1)})


def tenfold(table, family):
    row = table.index[table["family"] == family][0]
    return changed(table, row, "y", 10 * table.loc[row, "y"])


@pytest.mark.parametrize("seed", range(5))
def test_a_tenfold_value_never_gets_the_worst_family_kept(seed):
    worst = hsinet.select(families(seed), "y", "family").ranking["group"].iloc[-1]
    with pytest.raises(hsinet.InputError, match=r"changes the result: .* would (not )?be kept"):
        hsinet.select(tenfold(families(seed), worst), "y", "family")


def test_an_error_that_changes_nothing_is_named_and_used():
    table = families(0, count=10, trees=3000)
    ranking = hsinet.select(table, "y", "family").ranking
    table = tenfold(table, ranking["group"].iloc[-1])
    for result in (hsinet.select(table, "y", "family"), hsinet.blup(table, "y", "family")):
        assert sum("hardly changes the result" in note for note in result.notes) == 1
        assert result.components["trees"].tolist() == [30_000]


def test_a_covariate_is_checked_only_for_codes_for_missing():
    def checked(covariate, outliers="refuse"):
        table = read_table(families(0).assign(x=np.resize(covariate, 144)))
        return screen_values(table, ["y"], outliers, covariates=["x"]).numbers("x")[: len(covariate)]

    for true_values in ([87, 88, 99], [-9, -4, 0, 7], [1, 2, 3, 5000]):
        assert checked(true_values).tolist() == true_values
    with pytest.raises(hsinet.InputError, match=r"(?s)-9999.*outliers=keep:x"):
        hsinet.blup(families(0).assign(x=np.resize([20, 25, -9999], 144)), "y", "family", covariate="x")
    assert checked([0, 5, -9], "keep:x").tolist() == [0, 5, -9]
    np.testing.assert_array_equal(checked([20, 25, -9999], "drop"), [20, 25, np.nan])


def test_copies_of_a_wrong_value_do_not_confirm_each_other():
    table = tenfold(tenfold(families(1), "F3"), "F9").rename_axis("id").reset_index()
    scans = pd.concat([table] * 3).sample(frac=1, random_state=0)
    with pytest.raises(hsinet.InputError, match="6 values far outside"):
        hsinet.blup(scans, "y", "family")


@pytest.mark.parametrize("name", ["toxin", "dry matter (%)", "干物质", 'a "b", ${c}'])
def test_the_setting_that_the_message_suggests_keeps_one_trait(name):
    table = tenfold(families(2), "F3").rename(columns={"y": name}).assign(height=families(3)["y"])
    with pytest.raises(hsinet.InputError) as refusal:
        hsinet.blup(table, [name, "height"], "family")
    [setting] = shlex.split(re.search(r"out, or (.*) if they are true", str(refusal.value))[1])
    assert len(hsinet.blup(table, [name, "height"], "family", overrides=[setting]).components) == 2
    with pytest.raises(hsinet.InputError, match="'height' runs from"):
        hsinet.blup(changed(table, 4, "height", -99), [name, "height"], "family", overrides=[setting])


@pytest.mark.parametrize("command", ["train", "sweep", "select"])
def test_one_trait_is_kept_while_other_errors_are_dropped(trial_table, command):
    table = changed(changed(trial_table, 7, "lignin", 2980), 11, bands(trial_table), 0)
    notes = " ".join(run(command, table, "outliers=[keep:lignin,drop]").notes)
    assert re.search(r"Kept, by outliers=keep: [^;]*: 2980", notes)
    assert re.search(r"Left out, by outliers=drop: [^;]*: 0 in every band", notes)
    with pytest.raises(hsinet.InputError, match="names 'lignn', which is not checked"):
        run(command, trial_table, "outliers=keep:lignn")


def test_what_is_dropped_does_not_depend_on_the_spectra(trial_table):
    table = changed(trial_table, 7, "lignin", 2980)
    spectrum = table.loc[7, bands(table)].to_numpy(float)
    confirmed = changed(table, 7, bands(table), spectrum + 0.2 * np.sin(np.arange(40) / 3))
    assert len(run("train", confirmed).predictions) == len(table)
    dropped = [run("train", each, "outliers=drop").predictions for each in (table, confirmed)]
    pd.testing.assert_frame_equal(*dropped)
    assert len(dropped[0]) == len(table) - 1


@pytest.mark.parametrize("command", ["train", "select"])
def test_a_half_dead_scan_is_refused(trial_table, command):
    with pytest.raises(hsinet.InputError, match=r"'F01-3'\): it stays at 0 from band"):
        run(command, changed(trial_table, 2, bands(trial_table)[20:], 0))


def test_a_stray_reading_is_named_and_mended(trial_table):
    before, at, after = bands(trial_table)[9:12]
    mended = changed(trial_table, 2, at, trial_table.loc[2, [before, after]].mean())
    result = run("train", changed(trial_table, 2, at, -7))
    pd.testing.assert_frame_equal(result.predictions, run("train", mended).predictions)
    assert f"(id 'F01-3'): -7 at band {at}" in " ".join(result.notes)


@pytest.mark.parametrize("row", [3, 100], ids=["unassayed", "assayed"])
def test_no_single_scan_switches_off_the_spectra(row):
    table = simulate_trial(families=30, trees=6, bands=30, tissues=(), h2=(2, 2), seed=1).table
    table.loc[:35, "lignin"] = np.nan
    spectra, known = table[bands(table)].to_numpy(), table["lignin"].notna()
    signal = np.polyfit(table["lignin"][known], spectra[known], 1)[0]
    odd = changed(table, row, bands(table), spectra[row] + 60 * table["lignin"].std() * signal)
    clean, result = run("select", changed(table, row, bands(table), np.nan)), run("select", odd)
    assert result.genetic_signal.accuracy[0] == pytest.approx(clean.genetic_signal.accuracy[0], abs=0.05)
    assert clean.genetic_signal.accuracy[0] > 0.5
    values = [each.ranking.set_index("group")["lignin"].sort_index()[:6] for each in (clean, result)]
    assert np.abs(values[0] - values[1]).max() < 0.2 * values[0].std()
    assert repr(table.loc[row, "id"]) in result.notes[-1]


def measured_repeatedly(column, factors):
    """One table for each of the ``factors``, in which the trait is so many times as large."""
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(20), 6)
    trees = pd.DataFrame({"tree": np.arange(120), "family": family})
    own = 20 + rng.normal(size=20)[family] + rng.normal(size=120)
    tables = [
        trees.assign(**{column: f"level {factor}"}, y=factor * (own + rng.normal(size=120)))
        for factor in factors
    ]
    return pd.concat(tables, ignore_index=True)


@pytest.mark.parametrize("column", ["year", "tissue", "species"])
@pytest.mark.parametrize("factors", [(1, 10), (1, 1.2, 9), (1, 3, 10, 30)])
def test_a_trait_may_be_ten_times_as_large_at_another_age_or_in_another_material(column, factors):
    table = measured_repeatedly(column, factors)
    screened = screen_values(read_table(table), ["y"], "drop", ["family"])
    np.testing.assert_allclose(screened.numbers("y"), table.y)


@pytest.mark.parametrize(("row", "factor"), [(5, 10), (250, 0.1)])
def test_a_wrong_value_cannot_hide_among_those_of_another_year(row, factor):
    table = measured_repeatedly("year", (1, 3, 10))
    table.loc[row, "y"] *= factor
    screened = screen_values(read_table(table), ["y"], "drop", ["family"], ["year"])
    assert np.flatnonzero(np.isnan(screened.numbers("y"))).tolist() == [row]


def test_values_without_which_nothing_can_be_fitted_are_named():
    table = measured_repeatedly("lab", (1, 10))
    with pytest.raises(hsinet.InputError, match=r"(?s)120 values far outside.*cannot be fitted"):
        hsinet.blup(table, "y", "family", subject="tree", fixed="lab")


def test_grey_pixels_of_a_photograph_are_no_errors():
    pixels = pd.DataFrame(np.random.default_rng(0).integers(20, 250, (200, 3)), columns=["460", "550", "640"])
    pixels.iloc[:5] = 128
    assert np.isfinite(screen_spectra(read_table(pixels), "drop").spectra).all()
