import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.data.errors import screen_spectra, screen_values
from hsinet.formats.tables import read_table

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
def test_every_command_refuses_slips_by_row(trial_table, command):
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
    slipped = changed(changed(trial_table, [2, 7], "lignin", [0, -9999]), 11, bands(trial_table)[4], -9999)
    emptied = changed(changed(trial_table, [2, 7], "lignin", np.nan), 11, bands(trial_table), np.nan)
    dropped = run(command, slipped, "outliers=drop")
    pd.testing.assert_frame_equal(getattr(dropped, result), getattr(run(command, emptied), result))
    assert slipped.loc[7, "lignin"] == slipped.loc[11, bands(trial_table)[4]] == -9999


def test_keeping_uses_the_values_as_they_stand(trial_table):
    slipped = changed(changed(trial_table, 7, "lignin", -9999), 11, bands(trial_table), 0)
    kept = run("train", slipped, "outliers=keep")
    assert list(kept.predictions["observed"]) == list(slipped["lignin"])
    assert sum("outliers=keep" in note for note in kept.notes) == 2


def test_a_faulty_scan_that_is_not_used_is_not_refused(trial_table):
    table = changed(changed(trial_table, 3, "lignin", np.nan), 3, bands(trial_table), 0)
    assert len(run("train", table).predictions) == len(table) - 1


def test_a_slip_in_a_lab_sheet_is_named_by_that_sheet(cli, trial_table):
    trial_table.drop(columns="lignin").to_csv("scans.csv", index=False)
    changed(trial_table, 2, "lignin", 0)[["id", "lignin"]][::-1].to_csv("lab.csv", index=False)
    done = cli("blup", "scans.csv", "--join", "lab.csv", "--target", "lignin", "--group", "family")
    assert done.status == 2
    assert "lab.csv, line 59 (id 'F01-3'): 0" in done.err


def test_no_public_table_is_refused_for_its_values(shared):
    patterns = ("*/*/data*.csv.gz", "tables/*/original/*", "trials/agridat/*.*.txt")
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
