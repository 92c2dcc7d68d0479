import numpy as np
import pytest

import hsinet


@pytest.mark.usefixtures("without_pictures")
def test_no_command_names_a_winner_on_noise(trial_table):
    rng = np.random.default_rng(0)
    table = trial_table.copy()
    bands = table.columns[table.columns.str.fullmatch(r"[\d.]+")]
    table[bands] = rng.normal(0.5, 0.05, (len(table), len(bands)))
    flags = {"table": table, "target": "lignin", "group": "family"}
    board = hsinet.benchmark(**flags, model="kernel_ridge", overrides=["model.components=12"])
    assert "there is no winner" in board.answer()[0]
    assert not board.leaderboard.filter(regex="^vs_").isin(["better", "worse"]).any(axis=None)
    assert "no winner" in board.page().html()
    suite = hsinet.benchmark(**flags, model="kernel_ridge", overrides=["model.components=12"], seeds=1)
    assert suite.answer()[0].startswith("There is no winner")
    assert not suite.leaderboard["vs_reference"].isin(["better", "worse"]).any()
    swept = hsinet.sweep(**flags, overrides=["model=pls", "model.components=1,12"])
    assert "there is no winner" in swept.answer()[0]
    chosen = hsinet.select(**flags, overrides=["split.repeats=1", "library=[tt_pls]", "comparators=[tt_pls]"])
    assert not chosen.metrics["comparisons"]["tt_pls"]["leader_beats_guess"]
    assert "did not clearly beat" in chosen.page().html()
