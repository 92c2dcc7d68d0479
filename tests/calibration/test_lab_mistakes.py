import shutil
from pathlib import Path

import numpy as np
import pytest

import hsinet
from hsinet import InputError
from hsinet.simulation.trial import simulate_trial

TABLE = simulate_trial(families=24, trees=4, bands=20, tissues=()).table
OLD, NEW = TABLE[:48], TABLE[48:]


@pytest.fixture(scope="module")
def run():
    return hsinet.train(OLD, "lignin", overrides=["model=pls", "split.folds=3"])


def test_a_check_never_replaces_a_saved_model(run, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/0.1/run", tmp_path, dirs_exist_ok=True)
    with pytest.raises(InputError, match="contains a saved model"):
        hsinet.validate(run, NEW, out=tmp_path, overwrite=True)


@pytest.mark.parametrize("factor", [10, 0.01])
def test_lab_values_in_another_unit_are_not_sent_to_the_training_table(run, factor):
    answer = hsinet.validate(run, NEW.assign(lignin=factor * NEW["lignin"])).answer()[0]
    assert f"about {factor} times the predictions" in answer


def test_shuffled_lab_values_point_to_the_ids(run):
    shuffled = np.random.default_rng(0).permutation(NEW["lignin"])
    assert "ids name the right samples" in hsinet.validate(run, NEW.assign(lignin=shuffled)).answer()[0]


@pytest.mark.parametrize("names", [np.arange(1, 49), np.char.add("disc ", np.arange(48).astype(str))])
def test_picks_carry_the_labs_own_names(names):
    picks = hsinet.sample(OLD.drop(columns="id").assign(**{"Sample No": names}), 5).picks
    assert list(picks["id"]) == list(names[picks["row"]].astype(str))


def test_picks_say_when_their_ids_are_only_row_numbers():
    assert "from 0" in hsinet.sample(OLD.drop(columns="id"), 5).notes[-1]
