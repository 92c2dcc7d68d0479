import numpy as np
import pandas as pd
import pytest

import hsinet

PLS = ["model=pls", "model.components=4", "split.folds=3"]
ROWS = 240
BATCH, SITE = np.arange(ROWS) % 4, np.arange(ROWS) // 4 % 3


def batched(own=0.0, site=0.0):
    """Spectra that show the batch, the site and, by ``own``, the sample."""
    random = np.random.default_rng(0)
    sample = random.normal(size=ROWS)
    shown = np.column_stack([BATCH, SITE, own * sample])
    spectra = 5 + 0.1 * shown @ random.normal(size=(3, 10)) + random.normal(0, 0.02, (ROWS, 10))
    facts = {"family": np.arange(ROWS) // 12 + 1, "y": 20 + 1.5 * BATCH + site * SITE + sample}
    return pd.DataFrame(facts).join(pd.DataFrame(spectra, columns=np.arange(900, 1000, 10).astype(str)))


def trained(table, target="y", **flags):
    return hsinet.train(table, target, overrides=PLS, **{"group": "family"} | flags)


def test_batches_count_however_they_are_written_and_traits_do_not():
    table, hours = batched(), np.arange(ROWS) / 300
    stamps = pd.Timestamp("2024-05-01") + pd.to_timedelta(7 * BATCH + hours, "D")
    batches = {
        "block": BATCH + 1,
        "Scan Date": 45_000 + BATCH + hours,
        "when": stamps,
        "gemessen": stamps.strftime("%d.%m.%Y %H:%M"),
        "stamp": 20_240_501 + BATCH,
        "Labor": np.array(list("wxyz"))[BATCH],
        "oven": BATCH + 1,
    }
    others = {
        "id": np.arange(ROWS),
        "ratio": np.inf,
        "tags": [["a"]] * ROWS,
        "cellulose": table["y"] * 2,
        "size": pd.qcut(table["y"], 3, labels=["s", "m", "l"]).astype(str),
        "quartile": pd.qcut(table["y"], 4, labels=False),
        "rust": (table["y"] + np.random.default_rng(1).normal(size=ROWS)).round(),
        "heading date": BATCH + 120,
        "site": SITE,  # it explains nothing here
    }
    run = trained(table.assign(**batches, **others))
    assert set(run.metrics["within"]) == set(batches)
    assert run.metrics["models"]["pls"]["y"]["r2"] > 0.6
    assert run.answer()[0].startswith("These spectra do not predict y within the same block.")


def test_the_score_is_that_of_deviations_from_the_batch_and_real_skill_is_credited():
    run = trained(batched(own=1).assign(block=BATCH))
    held = run.predictions[["observed", "predicted"]]
    observed, predicted = (held - held.groupby(BATCH).transform("mean")).to_numpy().T
    r2 = 1 - np.sum((observed - predicted) ** 2) / np.sum(observed**2)
    assert run.metrics["within"]["block"]["y"]["r2"] == pytest.approx(r2)
    assert run.answer()[0].startswith("For y within the same block, this model is good")


def test_two_columns_cannot_cover_for_each_other():
    metrics = trained(batched(site=2).assign(month=BATCH, site=SITE)).metrics
    assert all(metrics["within"][column]["y"]["r2"] > 0.5 for column in ("month", "site"))
    assert metrics["verdicts"]["y"]["vs_guess"] == "no better"


def test_held_out_families_are_no_batch_but_held_out_dates_are():
    table = batched().assign(family=BATCH + 1, date=BATCH)
    assert trained(table).metrics["within"] == {}
    assert list(trained(table, group="date").metrics["within"]) == ["date"]
    assert list(trained(table, group="none").metrics["within"]) == ["family", "date"]


def test_classes_that_go_with_the_batch():
    table = batched()
    state = np.where(table["y"] > table["y"].median(), "sick", "well")
    run = trained(table.assign(state=state, sick=state == "sick", tray=BATCH), "state")
    assert run.metrics["models"]["pls"]["state"]["accuracy"] > 0.75
    assert list(run.metrics["within"]) == ["tray"]
    assert run.metrics["verdicts"]["state"]["vs_guess"] != "better"


def test_no_model_or_setting_wins_by_the_batch():
    table, quick = batched().assign(block=BATCH), ["split.folds=2", "split.inner_folds=2"]
    board = hsinet.benchmark(table, "y", model="kernel_ridge", group="family", overrides=quick)
    assert "within the same block, there is no winner" in board.answer()[0]
    assert (
        board.leaderboard["r2_within"].is_monotonic_decreasing and board.name == board.leaderboard["model"][0]
    )
    assert board.leaderboard["score"][0] == pytest.approx(board.metrics["models"][board.name]["y"]["rmse"])
    swept = hsinet.sweep(table, "y", group="family", overrides=[*quick, "model=pls", "model.components=1,2"])
    assert "there is no winner" in swept.answer()[0] and "block" in swept.metrics["within"]
