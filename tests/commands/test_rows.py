"""Which rows the commands use, hold out and count."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hsinet

pytestmark = pytest.mark.usefixtures("without_pictures")

PLS = ["model=pls", "model.max_components=4"]


def test_spectra_that_only_tell_the_family_do_not_pass_for_a_model():
    rng, family = np.random.default_rng(0), np.arange(144) // 6
    table = pd.DataFrame(
        rng.normal(size=(24, 40))[family] + rng.normal(0, 0.6, (144, 40)), columns=range(400, 440)
    )
    table = table.assign(y=rng.normal(size=24)[family] + rng.normal(0, 0.1, 144), fam_no=family)
    found, named, rows = (
        hsinet.train(table, "y", group=g, overrides=["model=pls"]) for g in (None, "fam_no", "none")
    )
    assert found.metrics == named.metrics
    assert found.metrics["models"]["pls"]["y"]["r2"] < 0.2 < 0.6 < rows.metrics["models"]["pls"]["y"]["r2"]


@pytest.mark.parametrize(
    ("command", "overrides"),
    [("train", PLS), ("sweep", ["model=pls", "model.components=1,2,3,6"]), ("benchmark", PLS)],
)
def test_the_test_rows_are_the_one_fold_and_choose_nothing(trial_table, command, overrides):
    spoilt = trial_table.assign(lignin=trial_table["lignin"].mask(trial_table["batch"] == 1, np.arange(60.0)))
    one, other = (
        getattr(hsinet, command)(table, "lignin", group="family", test={"batch": 1}, overrides=overrides)
        for table in (trial_table, spoilt)
    )
    assert one.predictions["row"].tolist() == list(range(20, 40))
    assert one.predictions["predicted"].tolist() == pytest.approx(other.predictions["predicted"].tolist())
    assert one.metrics["counts"]["pls"]["lignin"].items() >= {"rows": 20, "groups": 4}.items()
    if command == "sweep":
        assert one.trials["loss"].tolist() == pytest.approx(other.trials["loss"].tolist())


def test_where_and_encoding_on_the_command_line(cli, trial_table):
    table = trial_table.drop(columns="id").assign(site=np.where(trial_table["batch"] > 0, "Süd", "Nord"))
    table.to_csv("t.csv", index=False, encoding="cp1252")
    flags, south = ["--where", "site=Süd", "--encoding", "cp1252"], list(range(20, 60))
    done = cli("train", "t.csv", "--target", "lignin", *flags, *PLS, "--out", "run")
    assert "'family' is used" in done.out + done.err
    assert pd.read_csv("run/predictions.csv")["row"].tolist() == south
    assert json.loads(Path("run/provenance.json").read_bytes())["flags"]["where"] == ["site=Süd"]

    assert cli("predict", "run", "t.csv", *flags, "--out", "p.csv").status == 0
    assert pd.read_csv("p.csv")["id"].tolist() == south
    assert "--where is for tables" in cli("predict", "run", "a.hdr", *flags, "--out", "map.hdr").err
    for command in ("sweep", "benchmark", "blup", "select"):
        words = ["model=pls", "model.components=1,2"] * (command == "sweep")
        done = cli(
            command, "t.csv", "--target", "lignin", "--group", "family", *words, *flags, "--where", "site=Ost"
        )
        assert (done.status, "'site' holds 'Nord', 'Süd'" in done.err) == (2, True)


def test_where_is_the_same_as_deleting_rows(trial_table):
    kept = hsinet.blup(trial_table, "lignin", "family", where=["batch=0", "batch=2"])
    assert kept.blups.equals(hsinet.blup(trial_table[trial_table["batch"] != 1], "lignin", "family").blups)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_the_counts_are_those_really_used(task):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(50, 2))
    table = pd.DataFrame(scores @ rng.normal(size=(2, 12)), columns=range(400, 412))
    settings = ["model=pls", "model.components=5", "split=holdout", "split.repeats=1", f"task={task}"]
    run = hsinet.train(table.assign(y=1 * (scores[:, 0] > 0)), "y", overrides=settings)
    assert run.metrics["counts"] == {"pls": {"y": {"rows": 10, "groups": 10, "components": 2}}}
    assert run.summary().loc[0, ["rows", "components"]].tolist() == [10, 2]
    assert "uses 2 of the 5 components" in run.notes[-1]
    page = run.page().html()
    assert "10 of 50 rows were held out, in 1 fold." in page
    assert "components used: 2 in the refit, and 2 in the folds" in page


def test_one_held_out_family_proves_nothing_of_others(trial_table):
    run = hsinet.benchmark(trial_table, "lignin", test={"family": trial_table["family"][0]}, overrides=PLS)
    assert "within noise of a guess" in run.page().html()
    assert run.summary()["95% interval"].tolist() == ["undefined"]


def test_a_journal_belongs_to_its_choice_of_rows(trial_table, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("hsinet.commands.sweep.Sweep.write", interrupt)
    settings = {"overrides": ["model=pls", "model.components=1,2"], "out": tmp_path / "run"}
    for where in (None, "site=A", {"site": "A"}):
        with pytest.raises(KeyboardInterrupt):
            hsinet.sweep(trial_table.assign(site="A"), "lignin", where=where, **settings)
    assert len(list(tmp_path.glob(".journal*"))) == 2
