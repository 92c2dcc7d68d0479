"""What a study checks: the bands that its models use, and groups too few to validate by."""

import numpy as np
import pandas as pd
import pytest

import hsinet

pytestmark = pytest.mark.usefixtures("without_pictures")

NM = [str(nm) for nm in range(1000, 1120, 10)]
DROP = "preprocess.drop=[[1035,1055]]"
COMMANDS = {
    "train": ["model=pls", "model.components=2"],
    "sweep": ["model=pls", "model.components=1,2"],
    "benchmark": ["model=pls", "model.components=2"],
}


@pytest.fixture
def table():
    spectra = np.random.default_rng(0).uniform(0.3, 0.6, (40, len(NM)))
    return pd.DataFrame(spectra, columns=NM).assign(y=spectra[:, :3].sum(1), family=np.arange(40) // 4)


@pytest.mark.parametrize("command", COMMANDS)
def test_junk_in_dropped_bands_changes_nothing(table, command):
    table.loc[9, NM] = np.nan  # never scanned
    junk = table.copy()
    junk.loc[[1, 3, 5, 7, 9], "1040"] = [65535, -9999, np.nan, np.inf, 0]
    clean, dirty = (
        getattr(hsinet, command)(rows, "y", overrides=[*COMMANDS[command], DROP]) for rows in (table, junk)
    )
    pd.testing.assert_frame_equal(dirty.predictions, clean.predictions)


@pytest.mark.parametrize(
    ("value", "message"), [(65535, "65535 at band 1060"), (np.nan, "band 1060 .* no value")]
)
def test_a_band_that_any_setting_uses_is_checked(table, value, message):
    table.loc[1, "1060"] = value
    for command, drop in (("train", DROP), ("sweep", "preprocess.drop=[[1055,1065]],[[1035,1055]]")):
        with pytest.raises(hsinet.InputError, match=message):
            getattr(hsinet, command)(table, "y", overrides=["model=pls", drop])


@pytest.mark.parametrize("model", ["pls", "auto"])
def test_two_families_get_a_note_with_a_cure_that_works(table, model):
    table["family"] = np.where(table["family"] < 5, "A", "B")
    notes = hsinet.train(table, "y", overrides=[f"model={model}"]).notes
    assert any("--group family split.folds=2" in note for note in notes)
    run = hsinet.train(table, "y", group="family", overrides=[f"model={model}", "split.folds=2"])
    assert list(run.predictions.groupby("fold")["group"].nunique()) == [1, 1]
